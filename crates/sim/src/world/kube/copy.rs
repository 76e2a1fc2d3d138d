//! The controllers and the scheduler of a real cluster's copy.
//!
//! Real pods have affinities and volumes that the simulator's own scheduler knows nothing of, so this one
//! filters with Slipway's `fit`. It ranks as the other does.

use std::collections::BTreeMap;
use std::sync::Arc;

use slipway_core::cluster::{Budget, Name, Node, Phase, Pod};
use slipway_core::fit::{Board, Probe, admits};
use slipway_core::time::Timestamp;

use super::api::{Api, Change, Host, is_daemon};
use super::score::scores;

/// As in kube-scheduler, the search stops once this many nodes have passed.
const ENOUGH_CANDIDATES: usize = 100;

pub struct StandIn {
    /// The pods that have just left their controllers, as they were before.
    lost: Vec<Arc<Pod>>,
    new_nodes: Vec<Arc<Node>>,
    /// Pods that have become healthy or have stopped being so, each with 1 or -1.
    health: Vec<(Arc<Pod>, i64)>,
    waiting: BTreeMap<Name, Arc<Pod>>,
    may_schedule: bool,
    made: u32,
}

fn is_healthy(pod: Option<&Arc<Pod>>) -> bool {
    pod.is_some_and(|pod| pod.ready && pod.deleted.is_none())
}

fn is_counted(pod: &Pod) -> bool {
    pod.deleted.is_none() && !pod.is_released()
}

impl StandIn {
    /// Pods that the real scheduler has refused are tried again only when a node comes.
    pub fn new(api: &Api) -> StandIn {
        let waiting =
            api.pods().iter().filter(|(_, pod)| pod.is_waiting() && pod.unschedulable && !is_daemon(pod));
        StandIn {
            lost: Vec::new(),
            new_nodes: Vec::new(),
            health: Vec::new(),
            waiting: waiting.map(|(uid, pod)| (uid.clone(), pod.clone())).collect(),
            may_schedule: false,
            made: 0,
        }
    }

    pub fn observe(&mut self, change: &Change) {
        match change {
            Change::Pod { old, new } => {
                if let (Some(old), Some(new)) = (old, new)
                    && is_counted(old)
                    && !is_counted(new)
                    && old.owner.is_some()
                    && !is_daemon(old)
                {
                    self.lost.push(old.clone());
                }
                let gain = i64::from(is_healthy(new.as_ref())) - i64::from(is_healthy(old.as_ref()));
                if gain != 0
                    && let Some(pod) = new.as_ref().or(old.as_ref())
                {
                    self.health.push((pod.clone(), gain));
                }
            }
            Change::Node { old: None, new: Some(node) } => self.new_nodes.push(node.clone()),
            Change::Node { .. } => self.may_schedule = true,
            Change::Controller { .. } | Change::Budget { .. } => {}
        }
    }

    pub fn run(&mut self, api: &mut Api, now: Timestamp) {
        for (pod, gain) in std::mem::take(&mut self.health) {
            let covering = api.budgets().iter().filter(|(_, budget)| budget.covers(&pod));
            let covering: Vec<_> = covering.map(|(key, budget)| (key.clone(), budget.clone())).collect();
            for (key, budget) in covering {
                let current_healthy = budget.current_healthy + gain;
                let disruptions_allowed = (current_healthy - budget.desired_healthy).max(0);
                api.put_budget(
                    &key,
                    Some(Budget { current_healthy, disruptions_allowed, ..Budget::clone(&budget) }),
                );
            }
        }
        for node in std::mem::take(&mut self.new_nodes) {
            let daemons = api.controllers().values().filter_map(|controller| controller.daemon.clone());
            for daemon in daemons.filter(|daemon| admits(&daemon.needs, &node).is_ok()).collect::<Vec<_>>() {
                api.put_pod(Pod { node: Some(node.name.clone()), ..self.successor(&daemon, now) });
            }
            self.may_schedule = true;
        }
        for pod in std::mem::take(&mut self.lost) {
            let successor = self.successor(&pod, now);
            self.waiting.insert(successor.uid.clone(), Arc::new(successor.clone()));
            api.put_pod(successor);
            self.may_schedule = true;
        }
        if std::mem::take(&mut self.may_schedule) && !self.waiting.is_empty() {
            self.schedule(api, now);
        }
    }

    fn successor(&mut self, pod: &Pod, now: Timestamp) -> Pod {
        self.made += 1;
        Pod {
            uid: format!("copy-{:07}", self.made).into(),
            node: None,
            nominated_node: None,
            phase: Phase::Pending,
            ready: false,
            started: None,
            created: now,
            ..pod.clone()
        }
    }

    fn schedule(&mut self, api: &mut Api, now: Timestamp) {
        let cluster = api.list();
        let mut board = Board::new(&cluster);
        for (uid, pod) in std::mem::take(&mut self.waiting) {
            let probe = Probe::new(&board, &pod);
            let fitting = board.slots().iter().filter(|slot| slot.node.ready && probe.fits(slot));
            let candidates: Vec<&Host> =
                fitting.filter_map(|slot| api.hosts().get(&slot.node.name)).take(ENOUGH_CANDIDATES).collect();
            let ranked = candidates.iter().zip(scores(&pod, &candidates, api));
            let best = ranked.max_by_key(|(host, score)| (pod.needs.liking(&host.node), *score));
            match best.and_then(|(host, _)| Some((host.node.name.clone(), board.find(&host.node.name)?))) {
                Some((node, slot)) => {
                    board.place(&pod, slot);
                    api.edit_pod(&uid, |pod| (pod.node, pod.unschedulable) = (Some(node), false));
                }
                None => {
                    if !api.pods().get(&uid).is_some_and(|pod| pod.unschedulable) {
                        api.edit_pod(&uid, |pod| {
                            (pod.unschedulable, pod.unschedulable_since) = (true, Some(now))
                        });
                    }
                    self.waiting.insert(uid, pod);
                }
            }
        }
    }
}
