//! Checks that each node that was bought can take the pods that its group's shape promised room to.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::memory::{BACKOFF_RESET, Dud, GroupMemory};
use super::shape::NEW_NODE;
use super::{Fleet, Group, Member, Memory, Shape, Stage};
use crate::cluster::{Cluster, HOSTNAME_LABEL, Name, Node, Phase, Pod};
use crate::fit::{Board, Probe, Slot};
use crate::spec::ScaleUp;
use crate::time::{Timestamp, after, elapsed};

/// After this many duds in a row the group backs off, and then grows by one node at a time.
pub(super) const MAX_DUDS: usize = 3;
/// A node is compared with its shape for this many kinds of pod.
const MAX_KINDS: usize = 50;

/// What the trials of one pass have changed.
#[derive(Default)]
pub(crate) struct Verdicts {
    /// Each with the reason.
    pub duds: Vec<(Name, String)>,
    /// The fleet was surveyed before them, and no longer holds.
    pub outdate_fleet: bool,
}

struct Trial<'a> {
    group: &'a Group,
    member: &'a Member,
    node: &'a Arc<Node>,
    bought_at: Timestamp,
}

pub(crate) fn judge(
    fleet: &Fleet,
    cluster: &Cluster,
    pending: &[Arc<Pod>],
    memory: &mut Memory,
    now: Timestamp,
) -> Verdicts {
    let (settings, mut verdicts) = (&fleet.settings.scale_up, Verdicts::default());
    let trials = trials(fleet);
    let pods = pods_on(&trials, cluster);
    let probes = LazyCell::new(|| probes(cluster, pending));
    for trial in &trials {
        let Some(memory) = memory.get_mut(&trial.group.cloud.name) else { continue };
        let pods = pods.get(&*trial.node.name).map_or(&[][..], Vec::as_slice);
        if pods.iter().any(|pod| pod.is_workload() && !pod.is_pinned) {
            verdicts.outdate_fleet |= !memory.duds.is_empty();
            trial.end(memory);
            memory.helped_at = memory.helped_at.max(Some(trial.bought_at));
            memory.acquit(trial.bought_at, now);
            continue;
        }
        if trial.member.sighting.is_dud {
            continue;
        }
        if elapsed(trial.node.ready_changed, now) > settings.max_node_provision_time.max(super::SETTLING * 3)
        {
            trial.end(memory);
            continue;
        }
        let Some(shape) = trial.group.shape_of(trial.member) else { continue };
        if pending.is_empty() || trial.member.sighting.outdated {
            continue;
        }
        let real = trial.real_slot(shape, pods, cluster, settings);
        if is_as_promised(&real, &shape.slot) {
            continue;
        }
        let mut promised =
            probes.iter().filter(|(_, probe)| probe.check_new(cluster, &shape.slot).is_ok()).peekable();
        let Some((pod, probe)) = promised.peek().copied() else { continue };
        if let Err(misfit) = probe.check_new(cluster, &real)
            && promised.all(|(_, probe)| probe.check_new(cluster, &real).is_err())
        {
            let reason = format!("{} cannot take {pod}: {misfit}", trial.node.name);
            trial.fail(memory, reason.clone(), settings, now);
            verdicts.duds.push((trial.node.name.clone(), reason));
            verdicts.outdate_fleet = true;
        }
    }
    for memory in memory.values_mut() {
        memory.duds.retain(|dud| now < after(dud.found_at, BACKOFF_RESET));
    }
    verdicts
}

fn trials(fleet: &Fleet) -> Vec<Trial<'_>> {
    let mut trials = Vec::new();
    for group in &fleet.groups {
        for (member, node) in group.nodes().filter(|(member, _)| member.stage == Stage::Ready) {
            if let Some(bought_at) = member.sighting.on_trial_since {
                trials.push(Trial { group, member, node, bought_at });
            }
        }
    }
    trials
}

fn pods_on<'a>(trials: &[Trial<'a>], cluster: &'a Cluster) -> HashMap<&'a str, Vec<&'a Arc<Pod>>> {
    let mut by_node: HashMap<&str, Vec<_>> =
        trials.iter().map(|trial| (&*trial.node.name, Vec::new())).collect();
    if !by_node.is_empty() {
        for pod in cluster.pods.values().filter(|pod| pod.phase != Phase::Finished) {
            if let Some(pods) = pod.node.as_deref().and_then(|node| by_node.get_mut(node)) {
                pods.push(pod);
            }
        }
    }
    by_node
}

/// For the oldest pod of each kind.
fn probes<'p>(cluster: &Cluster, pending: &'p [Arc<Pod>]) -> Vec<(&'p Arc<Pod>, Probe)> {
    let mut pods: Vec<_> = pending.iter().collect();
    pods.sort_unstable_by_key(|pod| (pod.created, &pod.uid));
    let (board, mut kinds) = (Board::new(cluster), HashSet::new());
    let samples = pods.into_iter().filter(|pod| kinds.insert((&pod.needs, &pod.claims))).take(MAX_KINDS);
    samples.map(|pod| (pod, Probe::new(&board, pod))).collect()
}

/// Spares most nodes the full comparison.
fn is_as_promised(real: &Slot, shape: &Slot) -> bool {
    let ports = |slot: &Slot| slot.pods.iter().map(|pod| pod.needs.host_ports.len()).sum::<usize>();
    let has_label =
        |(key, value): (&String, &String)| key == HOSTNAME_LABEL || real.node.label(key) == Some(value);
    !real.node.cordoned
        && real.node.taints.iter().all(|taint| shape.node.taints.contains(taint))
        && shape.node.labels.iter().all(has_label)
        && real.shortage(&shape.free).is_none()
        && ports(real) <= ports(shape)
        && real.pods.iter().all(|pod| pod.needs.anti_affinity.is_empty())
}

impl Trial<'_> {
    /// Under the shape's name, so that nothing but what the node is sets the two apart.
    fn real_slot(&self, shape: &Shape, pods: &[&Arc<Pod>], cluster: &Cluster, settings: &ScaleUp) -> Slot {
        let node = if self.member.sighting.is_settling {
            Arc::new(self.group.completed(self.node, shape, settings))
        } else {
            self.node.clone()
        };
        let limits = cluster.attach_limits.get(&node.name).cloned().unwrap_or_default();
        let mut slot = Slot::new(node, limits).named(NEW_NODE);
        for pod in pods {
            slot.push(cluster, pod);
        }
        slot
    }

    fn end(&self, memory: &mut GroupMemory) {
        if let Some(sighting) = memory.instances.get_mut(&self.member.instance.id) {
            sighting.on_trial_since = None;
        }
    }

    fn fail(&self, memory: &mut GroupMemory, reason: String, settings: &ScaleUp, now: Timestamp) {
        if let Some(sighting) = memory.instances.get_mut(&self.member.instance.id) {
            sighting.is_dud = true;
        }
        // It says nothing of the group if a node that was bought with it, or since, has helped.
        if memory.helped_at >= Some(self.bought_at) {
            return;
        }
        if memory.duds.len() + 1 >= MAX_DUDS {
            memory.back_off(format!("{MAX_DUDS} new nodes in a row were of no use; {reason}"), settings, now);
        }
        if memory.duds.len() >= MAX_DUDS {
            memory.duds.remove(0);
        }
        memory.duds.push(Dud { bought_at: self.bought_at, found_at: now, reason });
    }
}
