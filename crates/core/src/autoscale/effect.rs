//! What the Engine asks for, and what it is told afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{
    Abandon, Abandoning, Attach, FleetLaunch, HookCompletion, Inquiry, Nomination, Reap, Reply, Resize,
};
use crate::cloud::{CloudError, FleetReply, LaunchFailure, Look, Message};
use crate::cluster::{Name, Node, Pod};
use crate::config::Config;
use crate::decision::Decision;
use crate::drain::surge::PodEdit;
use crate::drain::{Clearance, Drain, Ending};
use crate::fleet::Memory;
use crate::ids::ScalingGroupName;
use crate::node_change::NodeChange;
use crate::time::Timestamp;

/// Each write follows a check of the Lease, and writes to one group are made one at a time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Effect {
    /// Keeps the memory in the cluster. There is never more than one under way.
    Save(Arc<Memory>),
    Resize(Resize),
    Reap(Reap),
    Launch(Box<FleetLaunch>),
    Attach(Attach),
    Abandon(Abandon),
    /// Takes the tag that says where to attach them off these instances. It has no outcome.
    Untag(Vec<String>),
    /// To be made in this order, several at a time, each only if the pod has not changed.
    Nominate(Vec<Nomination>),
    Drain(Box<Drain>),
    /// To be passed to the node's [`Drain::call_off`]. It has no outcome.
    CallOff {
        node: Name,
        why: String,
    },
    /// To be passed to the node's [`Drain::clear`]. It has no outcome.
    Clear {
        node: Name,
        clearance: Clearance,
    },
    EditNode {
        node: Arc<Node>,
        change: NodeChange,
    },
    DeleteNode(Arc<Node>),
    EditPod {
        pod: Arc<Pod>,
        edit: PodEdit,
    },
    Inquire(Inquiry),
    /// From the interruption queue, by their receipts. It has no outcome.
    DeleteMessages(Vec<String>),
    CompleteHook(HookCompletion),
    /// It has no outcome.
    Record(Box<Decision>),
}

impl From<Decision> for Effect {
    fn from(decision: Decision) -> Effect {
        Effect::Record(Box::new(decision))
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    Polled {
        looks: Vec<Look>,
        failures: Vec<(ScalingGroupName, LaunchFailure)>,
    },
    PollFailed(CloudError),
    Saved(Result<(), String>),
    /// After an error, `look` is what AWS has since said of the group.
    Resized {
        resize: Resize,
        look: Look,
        error: Option<CloudError>,
    },
    Reaped {
        reap: Reap,
        look: Look,
        has_registered: bool,
    },
    Launched {
        launch: Box<FleetLaunch>,
        result: Result<FleetReply, CloudError>,
    },
    Attached {
        attach: Attach,
        result: Result<(), CloudError>,
    },
    /// `None` if a call has failed.
    Abandoned {
        abandon: Abandon,
        verdict: Option<Abandoning>,
    },
    /// A pod that has changed or gone is no error.
    Nominated(Result<(), String>),
    Drained {
        drain: Box<Drain>,
        ending: Ending,
    },
    /// A change to a node that has gone counts as made.
    NodeEdited {
        node: Name,
        change: NodeChange,
        result: Result<(), String>,
    },
    NodeDeleted {
        node: Name,
        result: Result<(), String>,
    },
    /// By its UID. A change to a pod that has gone counts as made.
    PodEdited {
        pod: Name,
        result: Result<(), String>,
    },
    Answered(Reply),
    /// Whoever drives the Engine reads the interruption queue unasked, if there is one.
    Received(Result<Vec<Message>, CloudError>),
    HookCompleted {
        completion: HookCompletion,
        result: Result<(), CloudError>,
    },
}

/// A read of every group.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Poll {
    pub groups: Vec<ScalingGroupName>,
    /// The groups that wait for capacity, each with since when. Their failed launches are read too.
    pub short_since: BTreeMap<ScalingGroupName, Timestamp>,
}

impl Poll {
    /// Of the Auto Scaling groups that NodeGroups name.
    pub fn of(config: &Config) -> Poll {
        let specs = config.node_groups.values().map(|group| &group.spec);
        let mut groups: Vec<_> = specs.map(|spec| ScalingGroupName::new(&spec.auto_scaling_group)).collect();
        groups.sort();
        groups.dedup();
        Poll { groups, short_since: BTreeMap::new() }
    }
}
