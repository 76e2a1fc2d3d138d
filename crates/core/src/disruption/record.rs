//! What the memory holds of moves. It is JSON, so a field may be added but never renamed.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cloud::Selection;
use crate::drain::Cause;
use crate::spec::{DisruptionCause, ScaleUp};
use crate::text::count;
use crate::time::{Timestamp, after, backoff};

const DAY: Duration = Duration::from_secs(24 * 3600);
const FIRST_BAR: Duration = Duration::from_secs(3600);
/// Each pause is this many times the one before.
const GROWTH: u32 = 4;
/// After this many failures in a row, outdated and aged nodes are tried once a day.
const MAX_SETBACKS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Move {
    /// The name of its first node.
    pub id: String,
    pub cause: Cause,
    /// What it does and why, as one sentence.
    pub summary: String,
    pub since: Timestamp,
    /// The instances that are to go and have not yet.
    pub nodes: Vec<String>,
    pub replacements: Vec<Replacement>,
    /// How many of its nodes it drains at once, and so takes from the budgets.
    pub width: u32,
    /// It is the first onto a new template or image, so its node is kept until the pods are Ready again.
    pub is_trial: bool,
    /// When its replacements were Ready, and drains could begin.
    pub began: Option<Timestamp>,
    /// By a controller's UID, as they were then.
    pub workloads: BTreeMap<String, Workload>,
    /// Why it has been called off, while the pods that it had evicted by then are not Ready.
    pub stopped: Option<String>,
}

impl Move {
    /// How far it has come, for people.
    pub fn stage(&self) -> String {
        match &self.stopped {
            Some(why) => format!("called off, because {why}"),
            None if self.began.is_none() => "waiting for its room to be Ready".to_owned(),
            None if self.nodes.is_empty() => "waiting for the moved pods to be Ready".to_owned(),
            None => format!("draining, with {} left", count(self.nodes.len(), "node")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replacement {
    pub auto_scaling_group: String,
    /// The one that AWS is expected to choose.
    pub zone: String,
    pub instance: Option<String>,
    /// In a fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selection: Option<Selection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Workload {
    pub name: String,
    pub ready: u32,
    pub replicas: Option<u32>,
}

/// A group's moves of one kind are paused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Setback {
    pub count: u32,
    pub until: Timestamp,
    pub reason: String,
}

impl Setback {
    pub(super) fn after(
        last: Option<&Setback>,
        cause: Cause,
        reason: String,
        settings: &ScaleUp,
        now: Timestamp,
    ) -> Setback {
        let earlier = last.filter(|last| now < after(last.until, DAY)).map_or(0, |last| last.count);
        let count = earlier.saturating_add(1);
        let pause = if cause == Cause::Consolidation {
            backoff(settings.initial_backoff, settings.max_backoff.max(settings.initial_backoff), earlier)
        } else if count < MAX_SETBACKS {
            settings.initial_backoff.saturating_mul(GROWTH.pow(earlier))
        } else {
            DAY
        };
        Setback { count, until: after(now, pause), reason }
    }
}

/// The pods of a workload, or those that share a node, are not moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Bar {
    pub count: u32,
    pub until: Timestamp,
    pub reason: String,
}

impl Bar {
    pub(super) fn after(last: Option<&Bar>, reason: String, now: Timestamp) -> Bar {
        let earlier = last.map_or(0, |last| last.count);
        let pause = FIRST_BAR.saturating_mul(GROWTH.saturating_pow(earlier)).min(DAY * 7);
        Bar { count: earlier.saturating_add(1), until: after(now, pause), reason }
    }

    /// It is remembered for a while after it has ended, so that the next one is longer.
    pub(super) fn is_forgotten(&self, now: Timestamp) -> bool {
        now >= after(self.until, DAY)
    }
}

impl Cause {
    /// `None` for what no budget binds.
    pub(super) fn budgeted(self) -> Option<DisruptionCause> {
        match self {
            Cause::Consolidation => Some(DisruptionCause::Consolidation),
            Cause::Outdated => Some(DisruptionCause::Outdated),
            Cause::Aged => Some(DisruptionCause::Aged),
            Cause::Interruption => None,
        }
    }
}
