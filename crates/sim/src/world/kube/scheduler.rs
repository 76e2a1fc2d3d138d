//! kube-scheduler's queues and its cycle.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IndexedRandom;
use slipway_core::cluster::{Name, Pod};
use slipway_core::time::{Timestamp, after};

use super::api::{Api, Change, Host};
use super::filter::Filter;
use super::score::scores;
use crate::agenda::earliest;
use crate::world::env::Env;

const LATENCY: Duration = Duration::from_millis(10);
/// A pod that was refused is tried again this long after a change that could help it.
const BACKOFF: Duration = Duration::from_secs(1);
const BINDS_A_SECOND: usize = 100;

/// Oldest first.
type Queue = BTreeSet<(Timestamp, Name)>;

#[derive(Default)]
pub struct Scheduler {
    active: Queue,
    refused: Queue,
    cycle_at: Option<Timestamp>,
    retry_at: Option<Timestamp>,
    /// Where the next search of a large cluster begins.
    next_host: usize,
    /// By node, the waiting pods that are nominated for it.
    nominated: HashMap<Name, BTreeMap<Name, Arc<Pod>>>,
}

/// In a large cluster the search stops once this many nodes have passed.
fn enough_candidates(hosts: usize) -> usize {
    let percent = 50usize.saturating_sub(hosts / 125).max(5);
    (hosts * percent / 100).max(100)
}

impl Scheduler {
    pub fn next_due(&self) -> Option<Timestamp> {
        earliest([self.cycle_at, self.retry_at])
    }

    pub fn observe(&mut self, change: &Change, now: Timestamp) {
        if let Change::Pod { old, new } = change {
            self.note_nomination(old.as_ref(), new.as_ref());
        }
        let may_help = match change {
            Change::Pod { old: None, new: Some(pod) } if pod.node.is_none() => {
                self.active.insert((pod.created, pod.uid.clone()));
                self.cycle_at.get_or_insert(after(now, LATENCY));
                false
            }
            Change::Pod { old: Some(old), new: Some(new) } => {
                old.node != new.node || old.deleted != new.deleted
            }
            Change::Pod { .. } | Change::Node { .. } => true,
            Change::Controller { .. } | Change::Budget { .. } => false,
        };
        if may_help && !self.refused.is_empty() {
            self.retry_at.get_or_insert(after(now, BACKOFF));
        }
    }

    fn note_nomination(&mut self, old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>) {
        if let Some((pod, node)) = old.and_then(|pod| Some((pod, pod.nominated_node.as_ref()?))) {
            self.nominated.entry(node.clone()).or_default().remove(&pod.uid);
            self.nominated.retain(|_, pods| !pods.is_empty());
        }
        if let Some((pod, node)) = new.and_then(|pod| Some((pod, pod.nominated_node.as_ref()?))) {
            self.nominated.entry(node.clone()).or_default().insert(pod.uid.clone(), pod.clone());
        }
    }

    /// The room of the other pods that are nominated for the node counts as taken.
    fn passes(&self, filter: &Filter<'_>, pod: &Pod, host: &Host) -> bool {
        if !filter.passes(host) {
            return false;
        }
        let Some(nominated) = self.nominated.get(&host.node.name) else { return true };
        let mut host = host.clone();
        for other in nominated.values().filter(|other| other.uid != pod.uid) {
            host.add(other);
        }
        filter.passes(&host)
    }

    pub fn run(&mut self, api: &mut Api, env: &mut Env) {
        if self.retry_at.take_if(|at| *at <= env.now).is_some() {
            self.active.append(&mut self.refused);
            self.cycle_at.get_or_insert(env.now);
        }
        if self.cycle_at.take_if(|at| *at <= env.now).is_none() {
            return;
        }
        // Pods of one owner are alike, so one refusal stands for all until something is bound.
        let mut refused_owners = HashSet::new();
        let mut binds = 0;
        while let Some((created, uid)) = self.active.pop_first() {
            let Some(pod) = api.pods().get(&uid).cloned() else { continue };
            let owner = pod.owner.as_ref().map_or(&pod.uid, |owner| &owner.uid);
            let is_hopeless = refused_owners.contains(owner) && pod.nominated_node.is_none();
            let choice = if is_hopeless { None } else { self.choose(&pod, api, env) };
            // Every try ends a nomination, whatever comes of it.
            if pod.nominated_node.is_some() {
                self.note_nomination(Some(&pod), None);
                api.edit_pod(&uid, |pod| (pod.nominated_node, pod.is_nominated_by_us) = (None, false));
                refused_owners.clear();
            }
            let Some(node) = choice else {
                refused_owners.insert(owner.clone());
                if !pod.unschedulable {
                    api.edit_pod(&uid, |pod| {
                        (pod.unschedulable, pod.unschedulable_since) = (true, Some(env.now))
                    });
                }
                self.refused.insert((created, uid));
                continue;
            };
            api.edit_pod(&uid, |pod| (pod.node, pod.unschedulable) = (Some(node), false));
            refused_owners.clear();
            binds += 1;
            if binds == BINDS_A_SECOND {
                self.cycle_at = Some(after(env.now, Duration::from_secs(1)));
                return;
            }
        }
    }

    fn choose(&mut self, pod: &Pod, api: &Api, env: &mut Env) -> Option<Name> {
        let (hosts, filter) = (api.hosts(), Filter::new(pod, api.hosts().values()));
        let nominated = pod.nominated_node.as_ref().and_then(|node| hosts.get(node));
        if let Some(host) = nominated.filter(|host| self.passes(&filter, pod, host)) {
            return Some(host.node.name.clone());
        }
        let mut candidates: Vec<&Host> = Vec::new();
        let first = self.next_host % hosts.len().max(1);
        for host in hosts.values().cycle().skip(first).take(hosts.len()) {
            self.next_host += 1;
            if self.passes(&filter, pod, host) {
                candidates.push(host);
            }
            if candidates.len() == enough_candidates(hosts.len()) {
                break;
            }
        }
        let scores = scores(pod, &candidates, api);
        let best = scores.iter().max()?;
        let winners: Vec<_> = candidates.iter().zip(&scores).filter(|(_, score)| *score == best).collect();
        winners.choose(&mut env.random).map(|(host, _)| host.node.name.clone())
    }
}
