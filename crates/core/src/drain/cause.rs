//! The drains that the Engine steers pod by pod.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{ANNOTATION, Reason, Record};
use crate::cluster::{Name, Node};

/// Why the Engine steers a drain. It stands beside the `reason` in the drain's record, so a release of
/// Slipway that does not know it sees a drain that somebody has asked for, and finishes that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    Consolidation,
    Outdated,
    Aged,
    Interruption,
}

impl Cause {
    pub fn of(node: &Node) -> Option<Cause> {
        Record::of(node)?;
        serde_json::from_str::<Stored>(node.annotation(ANNOTATION)?).ok()?.cause
    }

    pub(crate) fn reason(self) -> Reason {
        let by = match self {
            Cause::Consolidation => "consolidation",
            Cause::Outdated => "replaceOutdated",
            Cause::Aged => "maxNodeAge",
            Cause::Interruption => "a notice from AWS",
        };
        Reason::Requested(by.to_owned())
    }
}

/// The value of the annotation.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    #[serde(flatten)]
    pub record: Record,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
}

/// How far a drain that has a [`Cause`] may go for now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Clearance {
    /// The UIDs of the pods that may be evicted.
    pub pods: BTreeSet<Name>,
    /// Those of them whose time is up. Only a protection annotation or a disruption budget still keeps one.
    pub overdue: BTreeSet<Name>,
    /// The instance may be terminated once its node is empty.
    pub may_finish: bool,
}
