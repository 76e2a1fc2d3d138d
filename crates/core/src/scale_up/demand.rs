//! Which pods are a reason to have nodes.

use std::sync::Arc;

use crate::annotations::SCALE_UP_DELAY;
use crate::cluster::{Cluster, Name, Pod};
use crate::gate::{GATE, Hold, Judge, RESERVED_NODE, Verdict};
use crate::spec::AutoscalerSpec;
use crate::time::{Timestamp, Wake, after, parse_duration};

#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// Pods that a scheduler could not place.
    pub pending: Vec<Arc<Pod>>,
    /// Pods for which room is being made or kept on a node.
    pub nominated: Vec<(Arc<Pod>, Name)>,
    /// Pods that only we hold, while their checks run.
    pub held: Vec<Arc<Pod>>,
    /// The nodes on which held pods have a permit reservation.
    pub reserved_for_held: Vec<Name>,
    pub wake: Wake,
}

impl Demand {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.nominated.is_empty() && self.held.is_empty()
    }

    pub fn gather(cluster: &Cluster, settings: &AutoscalerSpec, judge: &Judge<'_>, now: Timestamp) -> Demand {
        let mut demand = Demand::default();
        let counts = |pod: &&Arc<Pod>| {
            pod.is_waiting()
                && !pod.is_daemon()
                && pod.needs.priority >= settings.scale_up.priority_cutoff
                && pod.scheduling_gates.iter().all(|gate| gate == GATE)
        };
        for pod in cluster.pods.values().filter(counts) {
            let (is_gated, is_permit) = (!pod.scheduling_gates.is_empty(), judge.is_permit(pod));
            let assessment = (is_gated || is_permit).then(|| judge.assess(pod));
            let verdict = assessment.as_ref().map_or(&Verdict::Free, |assessment| &assessment.verdict);
            let reserved =
                pod.annotation(RESERVED_NODE).filter(|_| is_permit && !pod.unschedulable).map(Name::from);
            if let Some(node) = reserved
                .clone()
                .or(pod.nominated_node.clone())
                .filter(|node| cluster.nodes.contains_key(node))
            {
                let held_on = reserved.filter(|_| matches!(verdict, Verdict::Held(_)));
                if held_on.is_none()
                    || !demand.wake.reached(after(pod.created, settings.prewarm.max_hold), now)
                {
                    demand.reserved_for_held.extend(held_on);
                    demand.nominated.push((pod.clone(), node));
                }
                continue;
            }
            let own_delay =
                pod.annotation(SCALE_UP_DELAY).and_then(|text| parse_duration(text).ok()).unwrap_or_default();
            let delay = own_delay.max(settings.scale_up.new_pod_delay);
            if !delay.is_zero() && !demand.wake.reached(after(pod.created, delay), now) {
                continue;
            }
            match verdict {
                Verdict::Held(Hold::Waiting(_)) => {
                    let may_prewarm = assessment.as_ref().is_some_and(|assessment| assessment.prewarm)
                        && settings.prewarm.max_nodes > 0;
                    if may_prewarm && !demand.wake.reached(after(pod.created, settings.prewarm.max_hold), now)
                    {
                        demand.held.push(pod.clone());
                    }
                }
                Verdict::Held(_) => {}
                // A pod that is about to lose its gate goes on counting, so that its node is not let go meanwhile.
                _ if pod.unschedulable || is_gated => demand.pending.push(pod.clone()),
                _ => {}
            }
        }
        demand
    }
}
