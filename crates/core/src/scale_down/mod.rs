//! Which nodes to remove, and why each of the others stays.

mod headroom;
mod simulation;
mod stay;

pub use stay::Stay;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::capacity::Spare;
use crate::cluster::{GPU, Name, Node, Pod};
use crate::drain::{Reason, Record, Rules, Step, node_protection};
use crate::fit::Slot;
use crate::fleet::{Fleet, Group, Member, Proof, Stage, taints};
use crate::gate::Judge;
use crate::time::{Timestamp, Wake, after};
use simulation::Simulation;

/// Instances that never registered are removed at most this many at a time, once a minute.
const MAX_REAPED: usize = 5;

#[derive(Clone, Debug)]
pub struct Removal {
    pub node: Arc<Node>,
    pub record: Record,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub removals: Vec<Removal>,
    /// Nodes that the headroom policy taints, with their NodeGroups.
    pub retirements: Vec<(String, Arc<Node>)>,
    /// Instances that were launched for us and never registered, with their NodeGroups.
    pub strays: Vec<(String, String)>,
    /// A node with no provider id, which keeps such instances because it may be one of them.
    pub anonymous: Option<Name>,
    /// By instance id, since when each unneeded node has been so.
    pub unneeded: BTreeMap<String, Timestamp>,
    pub stays: BTreeMap<Name, Stay>,
    pub wake: Wake,
}

/// `wanted` are the nodes that waiting pods are expected to take.
pub fn plan(fleet: &Fleet, judge: &Judge<'_>, wanted: &BTreeSet<Name>) -> Plan {
    plan_around(fleet, judge, wanted, &BTreeMap::new())
}

/// `resting` are the nodes that could not be written to, each with until when it is left alone.
pub(crate) fn plan_around(
    fleet: &Fleet,
    judge: &Judge<'_>,
    wanted: &BTreeSet<Name>,
    resting: &BTreeMap<Name, Timestamp>,
) -> Plan {
    let rules = Rules::new(&fleet.settings, judge);
    let mut planner = Planner::new(fleet, Simulation::new(judge.cluster, &rules), judge.now);
    // Their room is spoken for.
    wanted.iter().for_each(|node| {
        planner.simulation.board.find(node).into_iter().for_each(|slot| planner.simulation.close(slot))
    });
    let mut candidates = Vec::new();
    for (index, group) in fleet.groups.iter().enumerate() {
        planner.reap(group);
        let mut open = Vec::new();
        for (member, node) in group.nodes() {
            let Some(slot) = planner.simulation.board.find(&node.name) else { continue };
            let candidate = Candidate { index, group, member, node, slot };
            match planner.screen(&candidate, wanted, resting.get(&node.name).copied()) {
                Ok(()) => open.push(candidate),
                Err(stay) => planner.stay(&candidate, stay),
            }
        }
        planner.trim_to_max_size(group, &mut open);
        match &group.spec.headroom {
            Some(policy) => planner.retire(group, policy, open),
            None => candidates.append(&mut open),
        }
    }
    planner.consolidate(candidates);
    planner.plan
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    index: usize,
    group: &'a Group,
    member: &'a Member,
    node: &'a Arc<Node>,
    slot: usize,
}

struct Planner<'a> {
    fleet: &'a Fleet,
    simulation: Simulation<'a>,
    /// By group.
    spare: Vec<Spare>,
    /// How many more removals may start, of empty nodes and of others.
    empty_slots: u32,
    drain_slots: u32,
    too_many_unready: bool,
    now: Timestamp,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn new(fleet: &'a Fleet, mut simulation: Simulation<'a>, now: Timestamp) -> Planner<'a> {
        let limits = &fleet.settings.scale_down;
        let (mut empty_slots, mut drain_slots) = (limits.max_empty_bulk, limits.max_parallel_drains);
        let mut spare = Vec::new();
        for group in &fleet.groups {
            spare.push(Spare::of(group));
            for (node, record) in
                group.nodes().map(|(_, node)| node).filter_map(|node| Some((node, Record::of(node)?)))
            {
                let slots = if record.reason.expects_empty() { &mut empty_slots } else { &mut drain_slots };
                *slots = slots.saturating_sub(1);
                simulation.account_for_drain(&node.name);
            }
        }
        // An outage shows in every node of the cluster, whoever manages it.
        let slots = simulation.board.slots();
        let booting = fleet.groups.iter().flat_map(Group::nodes);
        let booting = booting.filter(|(member, node)| member.stage == Stage::Starting && !node.ready).count();
        let unready = slots.iter().filter(|slot| !slot.node.ready).count().saturating_sub(booting);
        let too_many_unready = unready > limits.ok_unready_count as usize
            && unready * 100 > slots.len() * limits.max_unready_percent as usize;
        Planner {
            fleet,
            simulation,
            spare,
            empty_slots,
            drain_slots,
            too_many_unready,
            now,
            plan: Plan::default(),
        }
    }

    fn slot(&self, candidate: &Candidate<'_>) -> &Slot {
        &self.simulation.board.slots()[candidate.slot]
    }

    fn stay(&mut self, candidate: &Candidate<'_>, stay: Stay) {
        self.plan.stays.insert(candidate.node.name.clone(), stay);
    }

    /// The end of a wait that began at `since`, while it lasts.
    fn waiting(&mut self, since: Option<Timestamp>, wait: Duration) -> Option<Timestamp> {
        since.map(|since| after(since, wait)).filter(|end| !self.plan.wake.reached(*end, self.now))
    }

    fn reap(&mut self, group: &Group) {
        let is_stray = |member: &&Member| member.stage == Stage::Lost && member.sighting.awaited;
        let may_act =
            group.hands_off.is_none() && group.memory.has_joined && !group.cloud.is_suspended("Terminate");
        if !may_act || self.too_many_unready || !group.members.iter().any(|member| is_stray(&member)) {
            return;
        }
        let mut nodes = self.simulation.board.slots().iter().map(|slot| &slot.node);
        let asked_at = group.members.iter().filter(is_stray).map(|member| member.sighting.asked_at).min();
        let is_new =
            |node: &Node| asked_at.flatten().is_none_or(|at| node.created.as_second() >= at.as_second());
        if let Some(node) = nodes.find(|node| node.anonymous && node.ready && is_new(node)) {
            self.plan.anonymous = Some(node.name.clone());
        } else if self.waiting(group.memory.reaped_at, Duration::from_secs(60)).is_none() {
            self.plan.strays.extend(
                group
                    .members
                    .iter()
                    .filter(is_stray)
                    .take(MAX_REAPED)
                    .map(|member| (group.name.clone(), member.instance.id.clone())),
            );
        }
    }

    /// Deals with a node that is not in ordinary service. `Ok` leaves it to its group's policy.
    fn screen(
        &mut self,
        candidate: &Candidate<'_>,
        wanted: &BTreeSet<Name>,
        rests_until: Option<Timestamp>,
    ) -> Result<(), Stay> {
        let Candidate { group, member, node, .. } = *candidate;
        if let Some(record) = Record::of(node) {
            return Err(Stay::Draining(record.step, record.reason));
        }
        if let Some(why) = &group.hands_off {
            return Err(Stay::HandsOff(why.clone()));
        }
        if let Some(annotation) = node_protection(node) {
            return Err(Stay::Protected(annotation));
        }
        self.cool_down(rests_until, Duration::ZERO, "a write to it failed")?;
        let failed_proof = group.proof(node) == Proof::Failed;
        match member.stage {
            _ if group.cloud.is_suspended("Terminate") => Err(Stay::Suspended),
            _ if self.too_many_unready => Err(Stay::ClusterUnready),
            _ if node.taint(taints::DRAINING).is_some() => Err(Stay::OthersTaint),
            _ if failed_proof && group.suspects_probe() => Err(Stay::ProbeSuspect),
            _ if failed_proof => self.replace(candidate, Reason::FailedProof),
            Stage::Starting => Err(Stay::Starting),
            _ if !group.scale_down.enabled => Err(Stay::Disabled),
            Stage::Unready => match self.waiting(Some(node.ready_changed), group.scale_down.unready_time) {
                Some(until) => Err(Stay::Unready(until)),
                None => self.replace(candidate, Reason::Unready),
            },
            _ if wanted.contains(&node.name) => Err(Stay::Wanted),
            _ => Ok(()),
        }
    }

    /// Removes a broken node. At its group's minimum AWS replaces it.
    fn replace(&mut self, candidate: &Candidate<'_>, reason: Reason) -> Result<(), Stay> {
        self.after_failure(candidate.group)?;
        self.simulation.check_pods(candidate.slot, &reason)?;
        let decrement = self.take_spare(candidate).is_ok();
        Err(self.remove(candidate, reason, decrement))
    }

    fn cool_down(
        &mut self,
        since: Option<Timestamp>,
        wait: Duration,
        event: &'static str,
    ) -> Result<(), Stay> {
        self.waiting(since, wait).map_or(Ok(()), |until| Err(Stay::CoolingDown(event, until)))
    }

    fn after_failure(&mut self, group: &Group) -> Result<(), Stay> {
        self.cool_down(group.memory.drain_failed_at, group.scale_down.delay_after_failure, "a drain failed")
    }

    fn has_spare(&self, candidate: &Candidate<'_>) -> Result<(), Stay> {
        if self.spare[candidate.index].covers(candidate.member.instance.weight) {
            Ok(())
        } else {
            Err(Stay::MinSize)
        }
    }

    fn take_spare(&mut self, candidate: &Candidate<'_>) -> Result<(), Stay> {
        if self.spare[candidate.index].take(candidate.member.instance.weight) {
            Ok(())
        } else {
            Err(Stay::MinSize)
        }
    }

    /// Starts a removal, or says that it must queue. Dry runs take no turn from live groups.
    fn remove(&mut self, candidate: &Candidate<'_>, reason: Reason, decrement: bool) -> Stay {
        let Candidate { group, member, node, .. } = *candidate;
        let slots = if reason.expects_empty() { &mut self.empty_slots } else { &mut self.drain_slots };
        if !group.dry_run {
            let Some(left) = slots.checked_sub(1) else { return Stay::Queued };
            *slots = left;
        }
        self.simulation.close(candidate.slot);
        self.plan.removals.push(Removal {
            node: node.clone(),
            record: record(group, member, reason.clone(), decrement, self.now),
        });
        Stay::Removed(reason)
    }

    fn trim_to_max_size(&mut self, group: &Group, open: &mut Vec<Candidate<'a>>) {
        let mut excess = group.excess();
        if excess == 0 || self.after_failure(group).is_err() {
            return;
        }
        open.sort_by_key(|candidate| {
            self.slot(candidate).pods.iter().filter(|pod| pod.is_workload()).count()
        });
        open.retain(|candidate| {
            if excess == 0
                || self.simulation.check_pods(candidate.slot, &Reason::AboveMaxSize).is_err()
                || self.take_spare(candidate).is_err()
            {
                return true;
            }
            excess -= 1;
            self.simulation.account_for_drain(&candidate.node.name);
            let stay = self.remove(candidate, Reason::AboveMaxSize, true);
            self.stay(candidate, stay);
            false
        });
    }

    /// Finds the underused nodes that can all go together, and removes those that have waited long enough.
    fn consolidate(&mut self, mut candidates: Vec<Candidate<'a>>) {
        candidates.retain(|candidate| match self.utilization(candidate) {
            (used, threshold)
                if used < threshold || !self.slot(candidate).has_workloads() && threshold > 0.0 =>
            {
                true
            }
            (used, threshold) => {
                self.stay(candidate, Stay::Busy { used, threshold });
                false
            }
        });
        // Running timers keep their turn, so that the choice does not wander from one plan to the next.
        let order = |candidate: &Candidate<'_>| {
            let since = candidate.member.sighting.unneeded_since.unwrap_or(Timestamp::MAX);
            (
                candidate.group.dry_run,
                self.slot(candidate).has_workloads(),
                since,
                Reverse(candidate.group.price.to_bits()),
            )
        };
        candidates
            .sort_by_cached_key(|candidate| (order(candidate), self.utilization(candidate).0.to_bits()));
        // Each zone's nodes are ranked by how many the zone would still have, so the fullest zone gives first.
        let mut zone_sizes: BTreeMap<(usize, &str), u32> = BTreeMap::new();
        for (index, group) in self.fleet.groups.iter().enumerate() {
            group
                .members
                .iter()
                .filter(|member| member.stage != Stage::Draining)
                .for_each(|member| *zone_sizes.entry((index, &member.instance.zone)).or_default() += 1);
        }
        let rank = |candidate: Candidate<'a>| {
            let size = zone_sizes.entry((candidate.index, &candidate.member.instance.zone)).or_default();
            (order(&candidate), Reverse(std::mem::replace(size, size.saturating_sub(1))), candidate)
        };
        let mut ranked: Vec<_> = candidates.into_iter().map(rank).collect();
        ranked.sort_by_key(|(order, zone, _)| (*order, *zone));

        self.simulation.spare_last(ranked.iter().map(|(.., candidate)| candidate.slot));
        for (.., candidate) in ranked {
            let (Ok(stay) | Err(stay)) = self.consider(&candidate);
            self.stay(&candidate, stay);
        }
    }

    /// The share of a node that is requested, and the threshold that applies to it.
    fn utilization(&self, candidate: &Candidate<'_>) -> (f64, f64) {
        let (slot, settings) = (self.slot(candidate), &candidate.group.scale_down);
        let cutoff = self.fleet.settings.scale_up.priority_cutoff;
        let share = |resource: &str| {
            let requested = |by: &dyn Fn(&Pod) -> bool| -> i64 {
                slot.pods.iter().filter(|pod| by(pod)).map(|pod| pod.needs.requests.get(resource)).sum()
            };
            let allocatable = slot.node.allocatable.get(resource)
                - requested(&|pod| settings.ignore_daemon_sets_utilization && pod.is_daemon());
            let free =
                slot.free.get(resource) + requested(&|pod| pod.needs.priority < cutoff && pod.is_workload());
            (allocatable - free).max(0) as f64 / allocatable.max(1) as f64
        };
        if slot.node.allocatable.get(GPU) > 0 {
            (share(GPU), settings.gpu_utilization_threshold)
        } else {
            (share("cpu").max(share("memory")), settings.utilization_threshold)
        }
    }

    fn consider(&mut self, candidate: &Candidate<'_>) -> Result<Stay, Stay> {
        let Candidate { group, member, .. } = *candidate;
        let reason = if self.slot(candidate).has_workloads() { Reason::Unneeded } else { Reason::Empty };
        self.has_spare(candidate)?;
        self.simulation.vacate(candidate.slot)?;
        self.take_spare(candidate)?;
        let since = member.sighting.unneeded_since.unwrap_or(self.now);
        self.plan.unneeded.insert(member.instance.id.clone(), since);

        let (memory, waits) = (&group.memory, &group.scale_down);
        self.waiting(Some(since), waits.unneeded_time).map_or(Ok(()), |until| Err(Stay::Unneeded(until)))?;
        self.cool_down(memory.grew_at, waits.delay_after_add, "its group grew")?;
        self.cool_down(memory.shrank_at, waits.delay_after_delete, "its group lost a node")?;
        self.after_failure(group)?;
        Ok(self.remove(candidate, reason, true))
    }
}

/// The record with which a drain starts.
pub fn record(group: &Group, member: &Member, reason: Reason, decrement: bool, now: Timestamp) -> Record {
    Record {
        step: Step::Settling,
        since: now,
        reason,
        group: group.name.clone(),
        auto_scaling_group: group.cloud.name.clone(),
        instance: member.instance.id.clone(),
        decrement,
        added_label: false,
        volumes: Vec::new(),
    }
}
