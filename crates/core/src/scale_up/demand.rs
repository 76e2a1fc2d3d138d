//! Which pods are a reason to have nodes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Party;
use crate::annotations::SCALE_UP_DELAY;
use crate::cluster::{Cluster, Name, Pod};
use crate::gate::{GATE, Hold, Judge, RESERVED_NODE, Verdict};
use crate::spec::AutoscalerSpec;
use crate::time::{Timestamp, Wake, after, parse_duration};

const FARGATE_SCHEDULER: &str = "fargate-scheduler";
const FARGATE_LABEL: &str = "eks.amazonaws.com/fargate-profile";

#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// Pods that a scheduler could not place.
    pub pending: Vec<Arc<Pod>>,
    /// Pods for which room is being made or kept on a node.
    pub nominated: Vec<(Arc<Pod>, Name)>,
    /// Pods that only we hold, while their checks run.
    pub held: Vec<Arc<Pod>>,
    /// Pods that still run, on nodes that AWS is about to take back.
    pub displaced: Vec<Arc<Pod>>,
    /// The nodes on which held pods have a permit reservation.
    pub reserved_for_held: Vec<Name>,
    /// By UID, the waiting pods that are none of the above.
    pub exempt: HashMap<Name, Exemption>,
    pub bans: Bans,
    /// The pods that the last plan put on each new node.
    pub parties: Vec<Party>,
    pub wake: Wake,
}

/// By pod UID.
pub type Bans = HashMap<Name, Arc<Ban>>;

/// Where the scheduler has shown that it will not put a pod, although `fit` finds room.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Ban {
    pub nodes: Arc<BTreeSet<Name>>,
    /// The NodeGroups whose new nodes would be refused too.
    pub groups: BTreeSet<String>,
    /// What the scheduler said.
    pub message: Name,
}

/// Why a waiting pod calls for no node.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Exemption {
    #[error("it is a DaemonSet's, and can run on its own node only")]
    Daemon,
    #[error("it runs on Fargate")]
    Fargate,
    #[error("its priority of {priority} is below priorityCutoff ({cutoff})")]
    LowPriority { priority: i32, cutoff: i32 },
    #[error("it has the scheduling gate {0}")]
    OtherGate(String),
    #[error("its scale-up delay lasts until {}", .0.strftime("%H:%M:%S UTC"))]
    Delayed(Timestamp),
    #[error("it has been held for longer than prewarm.maxHold")]
    HeldTooLong,
    #[error("it is held, and pre-warming is off for it")]
    NoPrewarming,
    #[error("it is held, and no check that could release it is running")]
    Held,
    #[error("no scheduler has refused it")]
    NotRefused,
}

fn exemption_by_kind(pod: &Pod, cutoff: i32) -> Option<Exemption> {
    if pod.is_daemon() {
        Some(Exemption::Daemon)
    } else if &*pod.scheduler == FARGATE_SCHEDULER || pod.labels.contains_key(FARGATE_LABEL) {
        Some(Exemption::Fargate)
    } else if pod.needs.priority < cutoff {
        Some(Exemption::LowPriority { priority: pod.needs.priority, cutoff })
    } else {
        pod.scheduling_gates.iter().find(|gate| *gate != GATE).cloned().map(Exemption::OtherGate)
    }
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
            && self.nominated.is_empty()
            && self.held.is_empty()
            && self.displaced.is_empty()
    }

    pub fn gather(cluster: &Cluster, settings: &AutoscalerSpec, judge: &Judge<'_>, now: Timestamp) -> Demand {
        let mut demand = Demand::default();
        for pod in cluster.pods.values().filter(|pod| pod.is_waiting()) {
            let exemption = exemption_by_kind(pod, settings.scale_up.priority_cutoff)
                .or_else(|| demand.admit(pod, cluster, settings, judge, now));
            if let Some(exemption) = exemption {
                demand.exempt.insert(pod.uid.clone(), exemption);
            }
        }
        demand
    }

    /// Adds the pods that will need a place once these nodes have gone. A released pod has a successor to speak for it.
    pub(crate) fn displace(&mut self, nodes: &BTreeSet<&Name>, cluster: &Cluster, settings: &AutoscalerSpec) {
        if nodes.is_empty() {
            return;
        }
        for pod in
            cluster.pods.values().filter(|pod| pod.node.as_ref().is_some_and(|node| nodes.contains(node)))
        {
            let counts = pod.needs.priority >= settings.scale_up.priority_cutoff;
            if counts && pod.is_workload() && pod.deleted.is_none() && !pod.is_released() {
                self.displaced.push(pod.clone());
            }
        }
    }

    /// Counts the pod, or returns why it does not count yet.
    fn admit(
        &mut self,
        pod: &Arc<Pod>,
        cluster: &Cluster,
        settings: &AutoscalerSpec,
        judge: &Judge<'_>,
        now: Timestamp,
    ) -> Option<Exemption> {
        let (is_gated, is_permit) = (!pod.scheduling_gates.is_empty(), judge.is_permit(pod));
        let assessment = (is_gated || is_permit).then(|| judge.assess(pod));
        let verdict = assessment.as_ref().map_or(&Verdict::Free, |assessment| &assessment.verdict);
        let hold_ends = after(pod.created, settings.prewarm.max_hold);
        let may_be_reserved = is_permit && !pod.unschedulable;
        let reserved = if may_be_reserved { pod.annotation(RESERVED_NODE).map(Name::from) } else { None };
        let schedulers_choice = if pod.is_nominated_by_us { None } else { pod.nominated_node.clone() };
        let nominated = reserved.clone().or(schedulers_choice);
        if let Some(node) = nominated.filter(|node| cluster.nodes.contains_key(node)) {
            if let Some(held_on) = reserved
                && matches!(verdict, Verdict::Held(_))
            {
                if self.wake.reached(hold_ends, now) {
                    return Some(Exemption::HeldTooLong);
                }
                self.reserved_for_held.push(held_on);
            }
            self.nominated.push((pod.clone(), node));
            return None;
        }
        let own_delay =
            pod.annotation(SCALE_UP_DELAY).and_then(|text| parse_duration(text).ok()).unwrap_or_default();
        let delay = own_delay.max(settings.scale_up.new_pod_delay);
        if !delay.is_zero() && !self.wake.reached(after(pod.created, delay), now) {
            return Some(Exemption::Delayed(after(pod.created, delay)));
        }
        match verdict {
            Verdict::Held(Hold::Waiting(_)) => {
                let may_prewarm = assessment.as_ref().is_some_and(|assessment| assessment.prewarm);
                if !may_prewarm || settings.prewarm.max_nodes == 0 {
                    return Some(Exemption::NoPrewarming);
                }
                if self.wake.reached(hold_ends, now) {
                    return Some(Exemption::HeldTooLong);
                }
                self.held.push(pod.clone());
            }
            Verdict::Held(_) => return Some(Exemption::Held),
            // A pod that is about to lose its gate goes on counting, so that its node is not let go meanwhile.
            _ if pod.unschedulable || is_gated => self.pending.push(pod.clone()),
            _ => return Some(Exemption::NotRefused),
        }
        None
    }
}
