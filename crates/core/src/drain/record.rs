//! What a drain writes on its Node: why it began, and which step it has reached.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::Node;
use crate::config::Config;
use crate::time::Timestamp;

pub const ANNOTATION: &str = "slipway.dev/drain";
pub const LOAD_BALANCER_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    /// Tainted; pods that were already on their way may still land.
    Settling,
    Evicting,
    Detaching,
    /// The call to AWS may have been made.
    Terminating,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Empty,
    Unneeded,
    Unready,
    AboveMaxSize,
    FailedProof,
    /// The headroom policy's soft period is over and the node is empty.
    Retired,
    /// Its hard period is over.
    Deadline,
    Requested(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Reason::Empty => "it has been empty for its unneeded time",
            Reason::Unneeded => "it has been underused for its unneeded time, and its pods fit elsewhere",
            Reason::Unready => "it has been unready for too long",
            Reason::AboveMaxSize => "its group is above maxSize",
            Reason::FailedProof => "it failed its canary before any workload used it",
            Reason::Retired => "it was retired and is empty",
            Reason::Deadline => "it was retired and its hard grace period is over",
            Reason::Requested(by) => return write!(f, "{by} asked for it"),
        })
    }
}

/// All that another leader needs to finish or undo a drain. It is JSON in an annotation, so a field
/// may be added but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub step: Step,
    /// When the step began.
    pub since: Timestamp,
    pub reason: Reason,
    pub group: String,
    pub auto_scaling_group: String,
    pub instance: String,
    /// False at the group's minimum, where AWS is to replace the instance.
    pub decrement: bool,
    /// The label was not there before, so undoing removes it.
    pub added_label: bool,
    /// The PersistentVolumes of the evicted pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
}

impl Record {
    /// A record that names another instance was not written for this node, and is not acted on.
    pub fn of(node: &Node) -> Option<Record> {
        let record: Record = serde_json::from_str(node.annotation(ANNOTATION)?).ok()?;
        (node.instance.as_ref() == Some(&record.instance)).then_some(record)
    }

    /// Whether the node has a record that is damaged, or that only a later release understands.
    pub fn is_unreadable(node: &Node) -> bool {
        node.annotation(ANNOTATION).is_some_and(|json| serde_json::from_str::<Record>(json).is_err())
    }

    pub fn may_be_reclaimed(&self) -> bool {
        self.step != Step::Terminating && self.reason.terms().yields_to_demand
    }

    /// Why the config no longer allows this drain. It needs nothing from AWS, which may be slow to answer.
    pub fn objection(&self, config: &Config) -> Option<&'static str> {
        let mut specs = config.node_groups.values().map(|group| &group.spec);
        let Some(spec) = specs.find(|spec| spec.auto_scaling_group == self.auto_scaling_group) else {
            return Some("its NodeGroup has gone");
        };
        let (settings, terms) = (config.settings(), self.reason.terms());
        if spec.is_dry_run(&settings) {
            Some("its group is in dry run")
        } else if terms.needs_scale_down && !spec.may_scale_down(&settings) {
            Some("scale-down was turned off")
        } else if terms.needs_headroom_policy && spec.headroom.is_none() {
            Some("its group has no headroom policy")
        } else {
            None
        }
    }
}
