//! Which nodes to remove, and why each of the others stays. Each way of choosing a node has a file, and
//! all of them pass one step of admission.

mod admission;
mod broken;
mod headroom;
mod oversized;
mod remark;
mod simulation;
mod stay;
mod strays;
mod underused;

pub use remark::Remark;
pub use stay::Stay;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::capacity::Spare;
use crate::cluster::{Name, Node};
use crate::disruption::Allowance;
use crate::drain::{Blocker, Cause, Reason, Record, Rules, Step, node_protection, protected_until};
use crate::fit::Slot;
use crate::fleet::{Fleet, Group, Member, Proof, Stage, taints};
use crate::gate::Judge;
use crate::time::{Timestamp, Wake, after};
use admission::Turns;
use simulation::Simulation;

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
    /// Retired nodes whose taint becomes `NoExecute`.
    pub evacuations: Vec<Arc<Node>>,
    /// Those whose taint goes back to `NoSchedule`.
    pub reprieves: Vec<Arc<Node>>,
    /// Instances that never registered, with their NodeGroups.
    pub strays: Vec<(String, String)>,
    /// A node with no provider id, which keeps such instances because it may be one of them.
    pub anonymous: Option<Name>,
    /// By instance id, since when each unneeded node has been so.
    pub unneeded: BTreeMap<String, Timestamp>,
    /// The same for those that only their pods' disruption budgets keep.
    pub held_up: BTreeMap<String, Timestamp>,
    pub stays: BTreeMap<Name, Stay>,
    /// By a disruption budget's namespace and name, the nodes whose removal draws on it.
    pub budget_claims: BTreeMap<Name, BTreeSet<Name>>,
    /// For the nodes of which there is more to say than their stay.
    pub remarks: BTreeMap<Name, Remark>,
    /// The nodes in ordinary service that this plan neither removes nor retires, and that a move may empty.
    pub movable: BTreeSet<Name>,
    pub wake: Wake,
}

/// `wanted` are the nodes that waiting pods are expected to take.
pub fn plan(fleet: &Fleet, judge: &Judge<'_>, wanted: &BTreeSet<Name>) -> Plan {
    plan_around(fleet, judge, Claims { wanted: wanted.clone(), ..Claims::default() })
}

/// The nodes that others have a say about.
#[derive(Default)]
pub(crate) struct Claims {
    /// Waiting pods are expected to take them.
    pub wanted: BTreeSet<Name>,
    /// They could not be written to. Each has until when it is left alone.
    pub resting: BTreeMap<Name, Timestamp>,
    /// Moves under way count on them. By name or instance id.
    pub reserved: BTreeSet<String>,
    /// They are empty, and planned moves are to fill them.
    pub awaited: BTreeSet<Name>,
}

pub(crate) fn plan_around(fleet: &Fleet, judge: &Judge<'_>, claims: Claims) -> Plan {
    let Claims { wanted, resting, reserved, awaited } = claims;
    let rules = Rules::for_fleet(fleet, judge);
    let mut planner = Planner::new(fleet, Simulation::new(judge.cluster, &rules), judge.now);
    // Nodes whose room is kept for waiting pods or for moves take no pods from a removal.
    let is_reserved = |node: &Node| {
        reserved.contains(&*node.name) || node.instance.as_ref().is_some_and(|id| reserved.contains(id))
    };
    for slot in 0..planner.simulation.board.slots().len() {
        let node = &planner.simulation.board.slots()[slot].node;
        if wanted.contains(&node.name) || is_reserved(node) {
            planner.simulation.close(slot);
        }
    }
    let mut without_policy = Vec::new();
    for (index, group) in fleet.groups.iter().enumerate() {
        strays::reap(&mut planner, group);
        let mut in_service = Vec::new();
        for (member, node) in group.nodes() {
            let Some(slot) = planner.simulation.board.find(&node.name) else { continue };
            let candidate = Candidate { index, group, member, node, slot };
            headroom::reprieve(&mut planner, &candidate);
            let stay = planner.screen(&candidate, resting.get(&node.name).copied());
            if stay.is_none() || (stay == Some(Stay::Disabled) && group.memory.rollout_until.is_none()) {
                planner.plan.movable.insert(node.name.clone());
            }
            match stay {
                Some(stay) => planner.stay(&candidate, stay),
                None if is_reserved(node) => planner.stay(&candidate, Stay::Destination),
                None if wanted.contains(&node.name) => planner.stay(&candidate, Stay::Wanted),
                None => in_service.push(candidate),
            }
        }
        let within_bounds = oversized::trim(&mut planner, group, in_service);
        match &group.spec.headroom {
            Some(policy) => headroom::retire(&mut planner, group, policy, within_bounds),
            None => without_policy.extend(within_bounds),
        }
    }
    underused::remove(&mut planner, without_policy, &awaited);
    let mut plan = Plan { budget_claims: planner.simulation.budget_claims, ..planner.plan };
    let retired = plan.retirements.iter().map(|(_, node)| node);
    for node in plan.removals.iter().map(|removal| &removal.node).chain(retired) {
        plan.movable.remove(&node.name);
    }
    plan
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    /// Its group's place in the fleet.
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
    turns: Turns,
    allowance: Allowance,
    is_cluster_unready: bool,
    now: Timestamp,
    plan: Plan,
}

/// An outage shows in every node of the cluster, whoever manages it.
fn is_cluster_unready(fleet: &Fleet, slots: &[Slot]) -> bool {
    let limits = &fleet.settings.scale_down;
    let nodes = fleet.groups.iter().flat_map(Group::nodes);
    let booting = nodes.filter(|(member, node)| member.stage == Stage::Starting && !node.ready).count();
    let unready = slots.iter().filter(|slot| !slot.node.ready).count().saturating_sub(booting);
    unready > limits.ok_unready_count as usize
        && unready * 100 > slots.len() * limits.max_unready_percent as usize
}

/// The slots of the nodes whose timers are running.
fn longest_unneeded_first(fleet: &Fleet, simulation: &Simulation<'_>) -> Vec<usize> {
    let mut timers = Vec::new();
    for (member, node) in fleet.groups.iter().flat_map(Group::nodes) {
        if let Some(since) = member.sighting.unneeded_since
            && let Some(slot) = simulation.board.find(&node.name)
        {
            timers.push((since, slot));
        }
    }
    timers.sort_unstable();
    timers.into_iter().map(|(_, slot)| slot).collect()
}

impl<'a> Planner<'a> {
    fn new(fleet: &'a Fleet, mut simulation: Simulation<'a>, now: Timestamp) -> Planner<'a> {
        let mut turns = Turns::new(&fleet.settings.scale_down);
        // A node that is given the pods of a drain under way loses its timer.
        simulation.spare_last(longest_unneeded_first(fleet, &simulation).into_iter());
        for (_, node) in fleet.groups.iter().flat_map(Group::nodes) {
            if let Some(record) = Record::of(node)
                && let Some(slot) = simulation.board.find(&node.name)
            {
                turns.take(&record.reason);
                // The room for the pods of such a drain is reserved, or wanted by the plan for growth.
                if Cause::of(node).is_some() {
                    simulation.charge_for_drain(slot);
                } else {
                    simulation.account_for_drain(slot);
                }
            }
        }
        let mut plan = Plan::default();
        Planner {
            allowance: Allowance::new(fleet, now, &mut plan.wake),
            is_cluster_unready: is_cluster_unready(fleet, simulation.board.slots()),
            spare: fleet.groups.iter().map(Spare::of).collect(),
            fleet,
            simulation,
            turns,
            now,
            plan,
        }
    }

    fn slot(&self, candidate: &Candidate<'_>) -> &Slot {
        &self.simulation.board.slots()[candidate.slot]
    }

    /// How many of its pods are workloads at or above the priority cut-off.
    fn pods_that_count(&self, candidate: &Candidate<'_>) -> usize {
        let cutoff = self.fleet.settings.scale_up.priority_cutoff;
        let pods = self.slot(candidate).pods.iter();
        pods.filter(|pod| pod.is_workload() && pod.needs.priority >= cutoff).count()
    }

    fn stay(&mut self, candidate: &Candidate<'_>, stay: Stay) {
        if matches!(stay, Stay::Blocked(_, Blocker::Protected(_)) | Stay::Retiring(..)) {
            let pods = &self.simulation.board.slots()[candidate.slot].pods;
            for end in pods.iter().filter_map(|pod| protected_until(pod)) {
                self.plan.wake.reached(end, self.now);
            }
        }
        self.plan.stays.insert(candidate.node.name.clone(), stay);
    }

    /// The end of a wait that began at `since`, while it lasts.
    fn waiting(&mut self, since: Option<Timestamp>, wait: Duration) -> Option<Timestamp> {
        let end = after(since?, wait);
        if self.plan.wake.reached(end, self.now) { None } else { Some(end) }
    }

    fn cool_down(&mut self, since: Option<Timestamp>, wait: Duration, event: &'static str) -> Option<Stay> {
        self.waiting(since, wait).map(|until| Stay::CoolingDown(event, until))
    }

    fn after_failure(&mut self, group: &Group) -> Option<Stay> {
        self.cool_down(group.memory.drain_failed_at, group.scale_down.delay_after_failure, "a drain failed")
    }

    /// Deals with a node that is not in ordinary service. `None` leaves it to its group's policy.
    fn screen(&mut self, candidate: &Candidate<'_>, rests_until: Option<Timestamp>) -> Option<Stay> {
        let Candidate { group, member, node, .. } = *candidate;
        if let Some(record) = Record::of(node) {
            return Some(Stay::Draining(record.step, record.reason));
        }
        if let Some(why) = &group.hands_off {
            return Some(Stay::HandsOff(why.clone()));
        }
        if let Some(annotation) = node_protection(node) {
            return Some(Stay::Protected(annotation));
        }
        if let Some(stay) = self.cool_down(rests_until, Duration::ZERO, "a write to it failed") {
            return Some(stay);
        }
        let patience = self.fleet.settings.scale_up.max_node_provision_time;
        let event = "AWS launched an instance ahead of ending another";
        if let Some(stay) = self.cool_down(group.memory.launched_ahead_at, patience, event) {
            return Some(stay);
        }
        if group.cloud.is_suspended("Terminate") {
            Some(Stay::Suspended)
        } else if self.is_cluster_unready {
            Some(Stay::ClusterUnready)
        } else if node.taint(taints::DRAINING).is_some() {
            Some(Stay::OthersTaint)
        } else if group.proof(node) == Proof::Failed {
            Some(broken::failed_proof(self, candidate))
        } else if member.stage == Stage::Starting {
            Some(Stay::Starting)
        } else if !group.scale_down.enabled {
            Some(Stay::Disabled)
        } else if member.stage == Stage::Unready {
            Some(broken::unready(self, candidate))
        } else {
            self.cool_down(group.memory.rollout_until, Duration::ZERO, "AWS worked on an update of its group")
        }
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
