//! The reasons for which a node stays or goes, as operators read them.

use crate::drain::{Blocker, Reason, Step};
use crate::fleet::HandsOff;
use crate::time::Timestamp;

fn clock(time: &Timestamp) -> String {
    time.strftime("%H:%M:%S UTC").to_string()
}

/// What a plan says of one node.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Stay {
    #[error("it goes, because {0}")]
    Removed(Reason),
    #[error("it is being drained ({0:?}), because {1}")]
    Draining(Step, Reason),
    #[error("its group is left alone: {0}")]
    HandsOff(HandsOff),
    #[error("it is protected by {0}")]
    Protected(&'static str),
    #[error("scale-down is turned off for its group")]
    Disabled,
    #[error("its group's Terminate process is suspended")]
    Suspended,
    #[error("too much of the cluster is unready for anything to be removed")]
    ClusterUnready,
    #[error("another autoscaler has marked it for removal")]
    OthersTaint,
    #[error("it failed its canary, but so did the nodes before it, so the probe is suspected")]
    ProbeSuspect,
    #[error("it is still starting")]
    Starting,
    #[error("it is unready, and goes at {} unless it recovers", clock(.0))]
    Unready(Timestamp),
    #[error("a waiting or held pod is expected on it")]
    Wanted,
    #[error("{:.0}% of it is requested, which is not below {:.0}%", used * 100.0, threshold * 100.0)]
    Busy { used: f64, threshold: f64 },
    #[error("its group is at its minimum size")]
    MinSize,
    #[error("the pod {0} keeps it: {1}")]
    Blocked(String, Blocker),
    #[error("the pod {0} fits no other node that stays")]
    NoPlace(String),
    #[error("it is to take pods from another node")]
    Destination,
    #[error("it is unneeded, and goes at {} if it stays so", clock(.0))]
    Unneeded(Timestamp),
    #[error("{0} recently, so nothing goes before {time}", time = clock(.1))]
    CoolingDown(&'static str, Timestamp),
    #[error("it waits for other drains to finish")]
    Queued,
    #[error("its group needs it for headroom: {0:.0}% of the group is requested")]
    Headroom(f64),
    #[error("it is retired, and goes once it is empty after {} or in any case at {}", clock(.0), clock(.1))]
    Retiring(Timestamp, Timestamp),
    #[error("it is cordoned, which the headroom policy leaves alone")]
    Cordoned,
}

impl Stay {
    /// One word, for tables and programs.
    pub fn word(&self) -> &'static str {
        match self {
            Stay::Removed(_) => "Removable",
            Stay::Draining(..) => "Draining",
            Stay::HandsOff(HandsOff::Paused) => "Paused",
            Stay::HandsOff(HandsOff::Rival(_)) | Stay::OthersTaint => "Rival",
            Stay::Protected(_) => "Protected",
            Stay::Disabled => "Disabled",
            Stay::Suspended => "Suspended",
            Stay::ClusterUnready => "Outage",
            Stay::ProbeSuspect => "ProbeSuspect",
            Stay::Starting => "Starting",
            Stay::Unready(_) => "Unready",
            Stay::Wanted => "Wanted",
            Stay::Busy { .. } => "Busy",
            Stay::MinSize => "MinSize",
            Stay::Blocked(..) => "Blocked",
            Stay::NoPlace(_) => "NoPlace",
            Stay::Destination => "Destination",
            Stay::Unneeded(_) => "Unneeded",
            Stay::CoolingDown(..) => "CoolingDown",
            Stay::Queued => "Queued",
            Stay::Headroom(_) => "Headroom",
            Stay::Retiring(..) => "Retiring",
            Stay::Cordoned => "Cordoned",
        }
    }
}
