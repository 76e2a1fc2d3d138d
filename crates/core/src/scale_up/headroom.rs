//! Growth by Escalator's formula.

use std::collections::HashSet;
use std::sync::Arc;

use super::Cause;
use super::classes::classify;
use super::placement::{GroupSlot, Planner};
use crate::capacity::Offer;
use crate::cluster::{Name, Pod, Resources};
use crate::drain::node_protection;
use crate::fit::{Board, Probe, Slot};
use crate::fleet::{Group, Stage};
use crate::spec::ScaleUp;
use crate::time::{Timestamp, after};

/// A group's requests, and the nodes that are open to them. A tainted node is left out together
/// with its pods, so that tainting one does not make the rest look busier.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub requests: Resources,
    /// Allocatable, less DaemonSets.
    pub capacity: Resources,
    pub nodes: u32,
    /// Pods below this priority are no load: they fill whatever room is bought.
    pub priority_cutoff: i32,
}

impl Load {
    /// Nodes on their way count, so that capacity which is late is not asked for again.
    pub fn of(group: &Group, board: &Board<'_>, settings: &ScaleUp) -> Load {
        let mut load = Load { priority_cutoff: settings.priority_cutoff, ..Load::default() };
        for member in group
            .members
            .iter()
            .filter(|member| matches!(member.stage, Stage::Starting | Stage::Ready | Stage::Unready))
        {
            let slot =
                member.node.as_ref().and_then(|node| board.find(&node.name)).map(|slot| &board.slots()[slot]);
            let slot = slot.or_else(|| Some(&group.shape_of(member)?.slot));
            if let Some(slot) = slot.filter(|slot| !slot.node.cordoned) {
                load.add(slot);
            }
        }
        for shape in group.unlaunched_shapes() {
            load.add(&shape.slot);
        }
        load
    }

    pub fn add(&mut self, slot: &Slot) {
        self.nodes += 1;
        self.capacity.add(&Load::space(slot));
        for pod in &slot.pods {
            if pod.is_workload() && pod.needs.priority >= self.priority_cutoff {
                self.requests.add(&pod.needs.requests);
            }
        }
    }

    /// What a node has for workloads.
    pub fn space(slot: &Slot) -> Resources {
        let mut space = slot.free.clone();
        for pod in slot.pods.iter().filter(|pod| pod.is_workload()) {
            space.add(&pod.needs.requests);
        }
        space
    }

    /// The larger of CPU and memory.
    pub fn percent(&self) -> f64 {
        let share = |requested: i64, capacity: i64| {
            if requested == 0 { 0.0 } else { 100.0 * requested as f64 / capacity.max(0) as f64 }
        };
        share(self.requests.cpu, self.capacity.cpu).max(share(self.requests.memory, self.capacity.memory))
    }
}

/// The requests of those of `pods` that do not end by themselves, and so need room elsewhere if their node goes.
pub(crate) fn replica_requests<'p>(
    pods: impl Iterator<Item = &'p Arc<Pod>>,
    settings: &ScaleUp,
) -> Resources {
    let mut requests = Resources::default();
    for pod in pods {
        let is_replicated = pod.owner.as_ref().is_some_and(|owner| {
            matches!(&*owner.kind, "ReplicaSet" | "ReplicationController" | "StatefulSet")
        });
        if is_replicated
            && pod.is_workload()
            && pod.deleted.is_none()
            && pod.needs.priority >= settings.priority_cutoff
        {
            requests.add(&pod.needs.requests);
        }
    }
    requests
}

/// How many nodes bring the load down to `threshold` percent. From zero, `one_node` gives their size.
fn nodes_for(load: &Load, threshold: u32, one_node: &Resources) -> u32 {
    // ceil(N (u - T) / T) with u = 100 R / A, in integers.
    let (nodes, capacity) = if load.nodes == 0 { (1, one_node) } else { (load.nodes, &load.capacity) };
    let needed = |requested: i64, capacity: i64| {
        (u128::from(requested.unsigned_abs()) * 100 * u128::from(nodes))
            .div_ceil(u128::from(capacity.max(1).unsigned_abs()) * u128::from(threshold))
    };
    let total = needed(load.requests.cpu, capacity.cpu).max(needed(load.requests.memory, capacity.memory));
    u32::try_from(total).unwrap_or(u32::MAX).saturating_sub(load.nodes)
}

/// The same where new nodes are of the size `unit`, whatever the others are.
fn units_for(load: &Load, threshold: u32, unit: &Resources) -> u32 {
    let beyond =
        |requested: i64, capacity: i64| (requested - capacity.saturating_mul(threshold.into()) / 100).max(0);
    let requests = Resources {
        cpu: beyond(load.requests.cpu, load.capacity.cpu),
        memory: beyond(load.requests.memory, load.capacity.memory),
        ..Resources::default()
    };
    nodes_for(&Load { requests, ..Load::default() }, threshold, unit)
}

/// Pods that a plan left without a node, and by group whether it had no room for more.
#[derive(Default)]
pub struct Overflow {
    pods: HashSet<Name>,
    is_full: Vec<bool>,
}

impl Planner<'_> {
    /// The pods that full groups have left without a node, if a group that grows by its formula alone has
    /// room and could take them as its load.
    pub fn overflow(&self) -> Option<Overflow> {
        let is_full: Vec<bool> = self.quota.by_group.iter().map(|room| *room == 0).collect();
        let has_taker = self.fleet.groups.iter().zip(&is_full).any(|(group, is_full)| {
            !is_full && group.spec.headroom.as_ref().is_some_and(|policy| !policy.scale_on_starve)
        });
        let pods = self.plan.unplaced.iter().flat_map(|class| &class.pods).map(|pod| pod.uid.clone());
        (has_taker && is_full.contains(&true) && !self.plan.unplaced.is_empty())
            .then(|| Overflow { pods: pods.collect(), is_full })
    }

    pub fn keep_headroom(&mut self, pending: &[Arc<Pod>], overflow: &Overflow, now: Timestamp) {
        let fleet = self.fleet;
        if fleet.groups.iter().all(|group| group.spec.headroom.is_none()) {
            return;
        }
        // A waiting pod is the load of the first headroom group that it fits, unless a plain group would do.
        let mut waiting = vec![Resources::default(); fleet.groups.len()];
        for class in classify(&self.board, pending, &self.demand.bans) {
            let probe = Probe::new(&self.board, &class.sample);
            let fits = |(index, group): &(usize, &Group)| {
                let mut shapes = self.shapes_of(*index).iter();
                !class.avoids_group(&group.name)
                    && shapes.any(|shape| probe.check_new(self.board.cluster, &shape.slot).is_ok())
            };
            let mut fitting: Vec<_> = fleet.groups.iter().enumerate().filter(fits).collect();
            fitting.sort_by_key(|(_, group)| (group.no_growth.is_some(), group.spec.headroom.is_some()));
            let with_room = fitting.iter().find(|(index, _)| overflow.is_full.get(*index) == Some(&false));
            for pod in &class.pods {
                let has_overflowed = with_room.is_some() && overflow.pods.contains(&pod.uid);
                let taker = if has_overflowed { with_room } else { fitting.first() };
                if let Some((index, _)) = taker {
                    waiting[*index].add(&pod.needs.requests);
                }
            }
        }
        for ((index, group), waiting) in fleet.groups.iter().enumerate().zip(waiting) {
            let (Some(policy), Some(shape)) = (&group.spec.headroom, group.shapes.first()) else { continue };
            let mut load = Load::of(group, &self.board, &fleet.settings.scale_up);
            load.requests.add(&waiting);
            for offer in self.bought.values().filter(|offer| offer.group == index) {
                load.add(&offer.shape.slot);
            }
            let is_short = nodes_for(&load, policy.scale_up_percent, &shape.slot.free) > 0;
            let unit = if group.is_fleet() && is_short { self.unit_of(index) } else { None };
            let lacking = |load: &Load| {
                let nodes = match unit {
                    Some(unit) => units_for(load, policy.scale_up_percent, &unit.shape.slot.free),
                    None => nodes_for(load, policy.scale_up_percent, &shape.slot.free),
                };
                nodes.max(group.spec.min_size.saturating_sub(load.nodes))
            };
            while let Some(&GroupSlot { slot, .. }) = self.leaving.iter().find(|node| node.group == index)
                && lacking(&load) > 0
            {
                self.untaint(slot);
                self.keep(slot);
                load.add(&self.board.slots()[slot]);
            }
            let mut has_old_node = false;
            if let Some(age) = policy.max_node_age {
                for (_, node) in group.nodes().filter(|(_, node)| node_protection(node).is_none()) {
                    has_old_node |= self.plan.wake.reached(after(node.created, age), now);
                }
            }
            let rests_at_minimum =
                group.size() == group.spec.min_size && group.count(Stage::Ready) == group.size();
            match lacking(&load) {
                0 if rests_at_minimum && has_old_node => self.buy_for_group(index, 1, Cause::NodeAge),
                nodes => self.buy_for_group(index, nodes, Cause::Headroom),
            }
        }
    }

    fn buy_for_group(&mut self, group: usize, nodes: u32, cause: Cause) {
        for _ in 0..nodes {
            let unit = if self.fleet.groups[group].is_fleet() { self.unit_of(group) } else { None };
            let is_like_unit = |offer: &Offer<'_>| {
                unit.is_none_or(|unit| offer.shape.slot.free.covers(&unit.shape.slot.free))
            };
            let Some(offer) = self.emptiest(|_, offer| offer.group == group && is_like_unit(offer)) else {
                return;
            };
            let slot = self.buy(offer, cause);
            self.board.add(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(millis: i64) -> Resources {
        Resources { cpu: millis, ..Resources::default() }
    }

    #[test]
    fn the_formula_gives_escalators_figures() {
        assert_eq!(
            nodes_for(
                &Load { requests: cpu(5000), capacity: cpu(2000), nodes: 2, ..Load::default() },
                70,
                &cpu(1000)
            ),
            6
        );
        assert_eq!(nodes_for(&Load { requests: cpu(1800), ..Load::default() }, 70, &cpu(1000)), 3);
        assert_eq!(
            nodes_for(
                &Load { requests: cpu(1400), capacity: cpu(2000), nodes: 2, ..Load::default() },
                70,
                &cpu(1000)
            ),
            0
        );
    }
}
