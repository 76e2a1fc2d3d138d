//! Shrinking in Escalator's way: taint the oldest nodes, and let their jobs finish.

use std::time::Duration;

use super::{Candidate, Planner, Stay};
use crate::cluster::Resources;
use crate::drain::{Reason, node_protection};
use crate::fleet::{Group, Stage, taints};
use crate::scale_up::{Load, replica_requests};
use crate::spec::{DisruptionCause, Headroom};
use crate::taint::{Taint, TaintEffect};
use crate::time::{Timestamp, after};

pub(super) fn retire(
    planner: &mut Planner<'_>,
    group: &Group,
    policy: &Headroom,
    mut nodes: Vec<Candidate<'_>>,
) {
    nodes.sort_by_key(|candidate| (candidate.node.created, &candidate.node.name));
    let mut load = Load::of(group, &planner.simulation.board, &planner.fleet.settings.scale_up);
    let percent = load.percent();
    load.requests.add(&returning(planner, group));
    let mut rate = removal_rate(planner, group, policy, percent);
    let cooling = planner.cool_down(group.memory.grew_at, policy.scale_up_cool_down, "its group grew");
    let pacing = planner.cool_down(group.memory.retired_at, policy.removal_interval, "a node was retired");
    let floor = group.spec.min_size.max(group.cloud.min.div_ceil(group.cloud.unit()));

    for candidate in &nodes {
        let mut rest = load.clone();
        rest.capacity.subtract(&Load::space(planner.slot(candidate)));
        let stay = if candidate.node.cordoned {
            Stay::Cordoned
        } else if let Some(stay) = &cooling {
            stay.clone()
        } else if candidate.member.stage == Stage::Retiring {
            expire(planner, candidate, policy)
        } else if load.nodes <= floor {
            Stay::MinSize
        } else if rate == 0 || rest.percent() > policy.scale_up_percent.into() {
            // Without the node the group would be over its threshold, and would take it straight back.
            Stay::Headroom(percent)
        } else if let Some(stay) = &pacing {
            stay.clone()
        } else if !planner.has_budget(candidate, cause(planner, candidate, policy)) {
            Stay::Queued
        } else {
            rate -= 1;
            load = Load { nodes: load.nodes - 1, ..rest };
            planner.simulation.close(candidate.slot);
            planner.plan.retirements.push((group.name.clone(), candidate.node.clone()));
            let now = planner.now;
            Stay::Retiring(
                after(now, policy.soft_delete_grace_period),
                after(now, policy.hard_delete_grace_period),
            )
        };
        planner.stay(candidate, stay);
    }
}

fn cause(planner: &Planner<'_>, candidate: &Candidate<'_>, policy: &Headroom) -> DisruptionCause {
    if policy.max_node_age.is_some_and(|age| planner.now >= after(candidate.node.created, age)) {
        DisruptionCause::Aged
    } else if planner.slot(candidate).has_workloads() {
        DisruptionCause::Consolidation
    } else {
        DisruptionCause::Empty
    }
}

/// The replicas on the nodes that we are removing, and on those whose instances something else has ended.
fn returning(planner: &Planner<'_>, group: &Group) -> Resources {
    let leaving =
        group.nodes().filter(|(member, _)| matches!(member.stage, Stage::Retiring | Stage::Draining));
    let board = &planner.simulation.board;
    let slots = leaving.filter_map(|(_, node)| board.find(&node.name));
    let pods = slots.flat_map(|slot| &board.slots()[slot].pods);
    let mut requests = replica_requests(pods, &planner.fleet.settings.scale_up);
    for departure in group.memory.departed.values() {
        requests.add(&departure.replicas);
    }
    requests
}

fn removal_rate(planner: &Planner<'_>, group: &Group, policy: &Headroom, percent: f64) -> u32 {
    let awaits_pods =
        group.nodes().any(|(_, node)| planner.plan.stays.get(&node.name) == Some(&Stay::Wanted));
    // The pods that the new nodes are for are not in the load yet.
    if awaits_pods || group.count(Stage::Starting) + group.unlaunched > 0 {
        0
    } else if percent < policy.fast_removal_below_percent.into() {
        policy.fast_removal_rate
    } else if percent < policy.slow_removal_below_percent.into() {
        policy.slow_removal_rate
    } else {
        0
    }
}

fn expire(planner: &mut Planner<'_>, candidate: &Candidate<'_>, policy: &Headroom) -> Stay {
    let since = candidate.node.taint(taints::RETIRING).and_then(taints::stamp_of).unwrap_or(planner.now);
    let (soft, hard) =
        (after(since, policy.soft_delete_grace_period), after(since, policy.hard_delete_grace_period));
    if policy.taint_effect == TaintEffect::NoExecute && !candidate.group.dry_run {
        evacuate(planner, candidate, since);
    }
    let (deadline, reason) = if !planner.slot(candidate).has_workloads() {
        (soft, Reason::Retired)
    } else if planner.pods_that_count(candidate) == 0 && !planner.plan.wake.reached(hard, planner.now) {
        (soft, Reason::Unneeded)
    } else {
        (hard, Reason::Deadline)
    };
    if !planner.plan.wake.reached(deadline, planner.now) {
        return Stay::Retiring(soft, hard);
    }
    planner.admit(candidate, reason, None).into_stay()
}

fn is_evacuated(candidate: &Candidate<'_>) -> bool {
    candidate.node.taint(taints::RETIRING).is_some_and(|taint| taint.effect == TaintEffect::NoExecute)
}

fn may_evacuate(planner: &Planner<'_>, candidate: &Candidate<'_>) -> bool {
    let evicting = Taint::new(taints::RETIRING, "", TaintEffect::NoExecute);
    let mut pods = planner.slot(candidate).pods.iter();
    node_protection(candidate.node).is_none()
        && pods.all(|pod| planner.simulation.rules.allows_deletion(pod, &evicting))
}

fn evacuate(planner: &mut Planner<'_>, candidate: &Candidate<'_>, retired_at: Timestamp) {
    // The taint's time is rounded down to a second.
    let settle_time = planner.fleet.settings.drain.settle_time + Duration::from_secs(1);
    if !is_evacuated(candidate)
        && planner.waiting(Some(retired_at), settle_time).is_none()
        && may_evacuate(planner, candidate)
        && planner.has_budget(candidate, DisruptionCause::Consolidation)
    {
        planner.plan.evacuations.push(candidate.node.clone());
    }
}

/// A pod that tolerates `NoExecute` for a while may gain a protection or a budget meanwhile.
pub(super) fn reprieve(planner: &mut Planner<'_>, candidate: &Candidate<'_>) {
    if is_evacuated(candidate) && candidate.group.is_live() && !may_evacuate(planner, candidate) {
        planner.plan.reprieves.push(candidate.node.clone());
    }
}
