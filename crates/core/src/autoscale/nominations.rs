//! Has kube-scheduler follow the plan for new nodes.
//!
//! It spreads pods and does not pack them, so on its own it leaves gaps in a tight plan and no place for the
//! last pods. But it tries a pod's `status.nominatedNodeName` first, and keeps other pods out of that room.
//! It clears a nomination whenever it fails to place the pod, and is free to choose another node.
//!
//! Even the smallest pods are nominated. For each that is not, the scheduler copies the nominated pods of every
//! node that it tries, which in a burst of thousands takes it a tenth of a second.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Effect, Plans};
use crate::cluster::{Cluster, Name, Node, Pod, Resources};
use crate::decision::{Alert, Subject};
use crate::fit::admits;
use crate::scale_up::Party;
use crate::taint::TaintEffect;
use crate::time::{Timestamp, Wake, after};

/// The field manager by which our nominations are told from the scheduler's own.
pub const NOMINATOR: &str = "slipway-nominator";
const DEFAULT_SCHEDULER: &str = "default-scheduler";
/// One step nominates at most this many pods. A new plan chooses the next ones.
const MAX_AT_ONCE: usize = 500;
/// How often one pod is nominated before its node takes pods, and how often in all.
const EARLY_TRIES: u32 = 2;
const TRIES: u32 = 4;
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nomination {
    pub pod: Arc<Pod>,
    pub node: Name,
}

struct Tries {
    count: u32,
    /// Of the pod that was last written to. While the index has the same, it does not show that write.
    resource_version: String,
}

#[derive(Default)]
pub(super) struct Nominations {
    /// By a pod's UID.
    tries: HashMap<Name, Tries>,
    is_under_way: bool,
    failure: Option<(Timestamp, String)>,
}

impl Nominations {
    pub fn begin(
        &mut self,
        plans: &Plans,
        cluster: &Cluster,
        now: Timestamp,
        wake: &mut Wake,
    ) -> Option<Effect> {
        self.tries.retain(|uid, _| cluster.pods.get(uid).is_some_and(|pod| pod.is_waiting()));
        let is_pausing =
            self.failure.as_ref().is_some_and(|(at, _)| !wake.reached(after(*at, PAUSE_AFTER_ERROR), now));
        if !plans.fleet.settings.scale_up.nominate {
            self.failure = None;
            return None;
        }
        if self.is_under_way || is_pausing {
            return None;
        }
        let mut due = wanted(plans, cluster);
        due.retain(|(pod, node)| self.is_due(pod, node));
        // The largest have the fewest other places, and the scheduler may not wait for the rest.
        due.sort_by_key(|(pod, _)| (Reverse(pod.needs.requests.weight()), &pod.uid));
        let mut nominations = Vec::new();
        for (pod, node) in due.into_iter().take(MAX_AT_ONCE) {
            let count = self.tries.get(&pod.uid).map_or(0, |tries| tries.count) + 1;
            self.tries
                .insert(pod.uid.clone(), Tries { count, resource_version: pod.resource_version.clone() });
            nominations.push(Nomination { pod: pod.clone(), node: node.name.clone() });
        }
        self.is_under_way = !nominations.is_empty();
        self.is_under_way.then_some(Effect::Nominate(nominations))
    }

    fn is_due(&self, pod: &Pod, node: &Node) -> bool {
        if pod.nominated_node.as_ref() == Some(&node.name) {
            return false;
        }
        let Some(tries) = self.tries.get(&pod.uid) else { return true };
        let most = if admits(&pod.needs, node).is_ok() { TRIES } else { EARLY_TRIES };
        tries.count < most && tries.resource_version != pod.resource_version
    }

    pub fn end(&mut self, result: Result<(), String>, now: Timestamp) {
        self.is_under_way = false;
        self.failure = result.err().map(|error| (now, error));
    }

    pub fn note(&self) -> Option<Alert> {
        let (_, error) = self.failure.as_ref()?;
        let message = format!(
            "cannot nominate nodes for pods, so a burst may need a second boot; allow it to patch pods/status, or turn \
             scaleUp.nominate off ({error})"
        );
        Some(Alert { subject: Subject::Autoscaler, message, advisory: true })
    }
}

/// The scheduler has refused it, has not nominated it itself, and has no preferences of its own to weigh.
fn may_be_steered(pod: &Pod) -> bool {
    pod.unschedulable
        && pod.node.is_none()
        && (pod.scheduler.is_empty() || &*pod.scheduler == DEFAULT_SCHEDULER)
        && (pod.nominated_node.is_none() || pod.is_nominated_by_us)
        && !pod.needs.has_preferences()
}

/// Each pod that should be nominated, with its node.
fn wanted<'a>(plans: &'a Plans, cluster: &'a Cluster) -> Vec<(&'a Arc<Pod>, &'a Node)> {
    let parties = &plans.up.parties;
    let all = || parties.iter().flat_map(|party| &party.pods);
    if parties.len() < 2 {
        return Vec::new();
    }
    let Some(first) = all().next() else { return Vec::new() };
    // Pods of one kind fill the nodes the same in any order.
    if all().all(|pod| pod.needs == first.needs && pod.nominated_node.is_none()) {
        return Vec::new();
    }
    let mut leeway = Resources::default();
    for pod in all().filter(|pod| pod.needs.has_preferences()) {
        leeway.raise_to(&pod.needs.requests);
    }
    let mut wanted = Vec::new();
    for party in parties.iter().filter(|party| plans.group(&party.group).is_some_and(|group| group.is_live()))
    {
        let Some(node) = party.node.as_ref().and_then(|node| cluster.nodes.get(node)) else { continue };
        if node.taints.iter().any(|taint| taint.effect == TaintEffect::PreferNoSchedule) {
            continue;
        }
        wanted.extend(steered_pods(party, &leeway).into_iter().map(|pod| (pod, node.as_ref())));
    }
    wanted
}

/// Room for a pod of the size `leeway` is left unreserved, so that one with preferences still has the choice.
fn steered_pods<'p>(party: &'p Party, leeway: &Resources) -> Vec<&'p Arc<Pod>> {
    let (mut unreserved, mut steered) = (party.free.clone(), Vec::new());
    for pod in &party.pods {
        if may_be_steered(pod) {
            steered.push(pod);
        } else {
            unreserved.add(&pod.needs.requests);
        }
    }
    steered.sort_by_key(|pod| Reverse(pod.needs.requests.weight()));
    while leeway.iter().any(|(name, amount)| unreserved.get(name) < amount)
        && let Some(pod) = steered.pop()
    {
        unreserved.add(&pod.needs.requests);
    }
    steered
}
