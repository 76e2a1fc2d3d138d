//! What each reason for a drain allows, and what it depends on.

use super::Reason;

/// What becomes of the workloads on the node. A protection annotation keeps the node in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workloads {
    /// There are none, and one that appears ends the drain.
    Absent,
    /// They are evicted, and one that cannot be keeps the node.
    Evicted,
    /// They are evicted, and those that cannot be go with the node.
    EvictedIfPossible,
    /// No kubelet would act on an eviction, so they go with the node.
    Abandoned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    pub workloads: Workloads,
    /// It goes at its group's minimum too, where AWS launches another.
    pub is_replaced_at_minimum: bool,
    /// Pods that wait for a node call the drain off.
    pub yields_to_demand: bool,
    /// It rests on where the plan put the pods, which a new leader cannot know before the evictions begin.
    pub needs_its_plan: bool,
    pub needs_scale_down: bool,
    pub needs_headroom_policy: bool,
    pub needs_oversized_group: bool,
    pub needs_unready_node: bool,
}

impl Reason {
    pub fn terms(&self) -> Terms {
        let usual = Terms {
            workloads: Workloads::Evicted,
            is_replaced_at_minimum: false,
            yields_to_demand: false,
            needs_its_plan: false,
            needs_scale_down: true,
            needs_headroom_policy: false,
            needs_oversized_group: false,
            needs_unready_node: false,
        };
        match self {
            Reason::Empty => Terms { workloads: Workloads::Absent, yields_to_demand: true, ..usual },
            Reason::Unneeded => Terms { yields_to_demand: true, needs_its_plan: true, ..usual },
            Reason::Unready => Terms {
                workloads: Workloads::Abandoned,
                is_replaced_at_minimum: true,
                needs_unready_node: true,
                ..usual
            },
            Reason::AboveMaxSize => Terms { needs_oversized_group: true, ..usual },
            Reason::FailedProof | Reason::Requested(_) => {
                Terms { is_replaced_at_minimum: true, needs_scale_down: false, ..usual }
            }
            Reason::Retired => Terms {
                workloads: Workloads::Absent,
                yields_to_demand: true,
                needs_headroom_policy: true,
                ..usual
            },
            Reason::Deadline => {
                Terms { workloads: Workloads::EvictedIfPossible, needs_headroom_policy: true, ..usual }
            }
        }
    }

    /// The node was chosen for having no workloads.
    pub fn expects_empty(&self) -> bool {
        self.terms().workloads == Workloads::Absent
    }

    /// The node goes even if its pods do not.
    pub fn is_forced(&self) -> bool {
        match self.terms().workloads {
            Workloads::EvictedIfPossible | Workloads::Abandoned => true,
            Workloads::Absent | Workloads::Evicted => false,
        }
    }
}
