//! The pods that have no node, summed up by controller and reason.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Plans, explain_pod};
use crate::cluster::{Cluster, Pod};
use crate::text::shorten;

const MAX_ENTRIES: usize = 100;
/// A hold may end in the tail of a log.
const MAX_HOLD_CHARS: usize = 160;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WaitingPods {
    /// The one that has waited longest.
    pub first: Arc<Pod>,
    pub count: u32,
    /// One word, for programs.
    pub state: &'static str,
    pub reason: String,
}

/// Pods that agree in this wait for the same reason, so one answer serves them all.
#[derive(PartialEq, Eq, Hash)]
struct Plight<'a> {
    controller: &'a str,
    hold: Option<&'a str>,
    cause: Option<&'a str>,
}

/// Those that no node can take come first, and then the longest waiting.
pub fn waiting_pods(plans: &Plans, cluster: &Cluster) -> Vec<WaitingPods> {
    let mut alike: HashMap<Plight<'_>, (&Arc<Pod>, u32)> = HashMap::new();
    for pod in cluster.pods.values().filter(|pod| pod.is_waiting()) {
        let plight = Plight {
            controller: pod.owner.as_ref().map_or(&pod.uid, |owner| &owner.uid),
            hold: hold_of(pod),
            cause: plans.up.causes.get(&pod.uid).map(AsRef::as_ref),
        };
        let (first, count) = alike.entry(plight).or_insert((pod, 0));
        *count += 1;
        if (pod.created, &pod.name) < (first.created, &first.name) {
            *first = pod;
        }
    }
    let mut entries = Vec::from_iter(alike);
    entries.sort_by_key(|(plight, (first, _))| (plight.cause.is_none(), first.created, first.uid.clone()));
    entries.truncate(MAX_ENTRIES);

    let mut waiting = Vec::new();
    for (plight, (first, count)) in entries {
        let answer = explain_pod(first, plans);
        let (state, reason) = match plight.hold {
            Some(hold) => {
                let hold = format!("The pod is held: {}.", hold.trim_end_matches('.'));
                ("Held", format!("{} {}", shorten(&hold, MAX_HOLD_CHARS), answer.summary))
            }
            None => (answer.state, answer.summary),
        };
        waiting.push(WaitingPods { first: first.clone(), count, state, reason });
    }
    waiting
}

/// What the scheduler agent has written on a pod that it holds.
fn hold_of(pod: &Pod) -> Option<&str> {
    match pod.checks_condition.as_deref() {
        Some(condition) if !condition.holds => Some(&condition.message),
        _ if pod.is_gated() => Some("it has Slipway's scheduling gate"),
        _ => None,
    }
}
