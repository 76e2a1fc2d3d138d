//! The pods that have waited long with no node coming.

use std::sync::Arc;
use std::time::Duration;

use super::Plans;
use super::refusals::Refusals;
use crate::cluster::Pod;
use crate::time::{Timestamp, Wake, after};

const PATIENCE: Duration = Duration::from_secs(60);
/// Alerts and metrics name this many pods, and count the rest.
pub const MAX_NAMED_PODS: usize = 50;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StuckPod {
    pub pod: Arc<Pod>,
    pub reason: Arc<str>,
}

/// The longest waiting first. A pod that a group in dry run would take is left to the autoscaler in charge.
pub(super) fn pods(plans: &Plans, refusals: &Refusals, now: Timestamp, wake: &mut Wake) -> Vec<StuckPod> {
    let plan = plans.shadow.as_ref().unwrap_or(&plans.up);
    let waiting_since = |pod: &Pod| pod.unschedulable_since.unwrap_or(pod.created);
    let mut stuck = Vec::new();
    for pod in plans.demand.pending.iter().filter(|pod| pod.unschedulable) {
        if let Some(cause) = plan.causes.get(&pod.uid) {
            if wake.reached(after(waiting_since(pod), PATIENCE), now) {
                stuck.push(StuckPod { pod: pod.clone(), reason: cause.clone() });
            }
        } else if refusals.room_since(pod).is_some_and(|since| wake.reached(after(since, PATIENCE), now)) {
            let reason = "a node has room for it, but the scheduler has not placed it; check the scheduler";
            stuck.push(StuckPod { pod: pod.clone(), reason: reason.into() });
        }
    }
    stuck.sort_unstable_by(|a, b| {
        (waiting_since(&a.pod), &a.pod.uid).cmp(&(waiting_since(&b.pod), &b.pod.uid))
    });
    stuck
}
