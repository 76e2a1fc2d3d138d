//! Finds the underused nodes that can all go together, and removes those that have waited long enough.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::admission::Admission;
use super::{Candidate, Planner, Remark, Stay};
use crate::cluster::{Name, Pod, accelerator_family};
use crate::drain::{Blocker, Reason};
use crate::fleet::Stage;
use crate::time::Timestamp;

const SHORTEST_WAIT_FOR_A_MOVE: Duration = Duration::from_secs(60);

struct Utilization {
    /// The share of the node that is requested.
    used: f64,
    threshold: f64,
}

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_dry_run: bool,
    has_workloads: bool,
    /// Running timers keep their turn, so that the choice does not wander from one plan to the next.
    unneeded_since: Timestamp,
    price: Reverse<u64>,
    /// How many nodes its zone has by its turn, so that the fullest zone gives first.
    zone_size: Reverse<u32>,
    used: u64,
}

/// `awaited` are the empty nodes that planned moves are to fill.
pub(super) fn remove<'a>(
    planner: &mut Planner<'a>,
    candidates: Vec<Candidate<'a>>,
    awaited: &BTreeSet<Name>,
) {
    let mut ranked = Vec::new();
    for candidate in candidates {
        let Utilization { used, threshold } = utilization(planner, &candidate);
        let has_workloads = planner.slot(&candidate).has_workloads();
        let is_underused = used < threshold || (planner.pods_that_count(&candidate) == 0 && threshold > 0.0);
        let consolidates = candidate.group.consolidates(&planner.fleet.settings);
        // Such a group's pods leave their nodes by moves alone.
        if consolidates && planner.pods_that_count(&candidate) > 0 {
            planner.plan.remarks.insert(candidate.node.name.clone(), Remark::needed());
            planner.stay(&candidate, Stay::Busy { used, threshold: 0.0 });
            continue;
        }
        let may_go = is_underused || consolidates || is_unwanted(planner, &candidate);
        if !may_go {
            planner.stay(&candidate, Stay::Busy { used, threshold });
            continue;
        }
        // Numbers that are not negative are in the same order as their bits.
        let rank = Rank {
            is_dry_run: candidate.group.dry_run,
            has_workloads,
            unneeded_since: candidate.member.sighting.unneeded_since.unwrap_or(Timestamp::MAX),
            price: Reverse(
                planner.fleet.tariff(candidate.group).of_member(candidate.member).per_hour.to_bits(),
            ),
            zone_size: Reverse(0),
            used: used.to_bits(),
        };
        ranked.push((rank, candidate));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    rank_by_zone(planner, &mut ranked);
    ranked.sort_by_key(|(rank, _)| *rank);

    planner.simulation.spare_last(ranked.iter().map(|(_, candidate)| candidate.slot));
    for (_, candidate) in ranked {
        let stay = consider(planner, &candidate, awaited.contains(&candidate.node.name));
        planner.stay(&candidate, stay);
    }
}

fn rank_by_zone<'a>(planner: &Planner<'a>, ranked: &mut [(Rank, Candidate<'a>)]) {
    let mut sizes: BTreeMap<(usize, &str), u32> = BTreeMap::new();
    for (index, group) in planner.fleet.groups.iter().enumerate() {
        for member in group.members.iter().filter(|member| member.stage != Stage::Draining) {
            *sizes.entry((index, &member.instance.zone)).or_default() += 1;
        }
    }
    for (rank, candidate) in ranked {
        let size = sizes.entry((candidate.index, &candidate.member.instance.zone)).or_default();
        rank.zone_size = Reverse(*size);
        *size = size.saturating_sub(1);
    }
}

fn utilization(planner: &Planner<'_>, candidate: &Candidate<'_>) -> Utilization {
    let (slot, settings) = (planner.slot(candidate), &candidate.group.scale_down);
    let cutoff = planner.fleet.settings.scale_up.priority_cutoff;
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
    let accelerators =
        slot.node.allocatable.extended.keys().filter(|name| accelerator_family(name).is_some());
    if let Some(used) = accelerators.map(|name| share(name)).reduce(f64::max) {
        Utilization { used, threshold: settings.gpu_utilization_threshold }
    } else {
        Utilization { used: share("cpu").max(share("memory")), threshold: settings.utilization_threshold }
    }
}

fn consider(planner: &mut Planner<'_>, candidate: &Candidate<'_>, is_awaited: bool) -> Stay {
    let Candidate { group, member, .. } = *candidate;
    let (memory, waits) = (&group.memory, &group.scale_down);
    let reason = if planner.slot(candidate).has_workloads() { Reason::Unneeded } else { Reason::Empty };
    let since = member.sighting.unneeded_since.unwrap_or(planner.now);
    // A node that a planned move is to fill would only be bought again, and AWS may have no other.
    let patience = waits.unneeded_time.saturating_mul(2).max(SHORTEST_WAIT_FOR_A_MOVE);
    let is_kept_for_a_move = is_awaited && planner.waiting(Some(since), patience).is_some();
    let for_a_move = if is_kept_for_a_move { Some(Stay::Destination) } else { None };
    let wait = for_a_move
        .or_else(|| planner.waiting(Some(since), waits.unneeded_time).map(Stay::Unneeded))
        .or_else(|| planner.cool_down(memory.grew_at, waits.delay_after_add, "its group grew"))
        .or_else(|| planner.cool_down(memory.shrank_at, waits.delay_after_delete, "its group lost a node"));
    let admission =
        planner.admit(candidate, reason, if is_unwanted(planner, candidate) { None } else { wait });
    match admission {
        Admission::Remove(_) | Admission::Wait(_) => {
            planner.plan.unneeded.insert(member.instance.id.clone(), since);
        }
        // Its timer runs meanwhile, so that it goes as soon as the budget has room.
        Admission::Keep(Stay::Blocked(_, Blocker::Budget(_)))
            if planner.simulation.waits_for_budgets_alone(candidate.slot) =>
        {
            planner.plan.held_up.insert(member.instance.id.clone(), since);
        }
        Admission::Keep(_) => {}
    }
    admission.into_stay()
}

/// It was bought for a move that has been called off, and has found no other use.
fn is_unwanted(planner: &Planner<'_>, candidate: &Candidate<'_>) -> bool {
    candidate.member.sighting.is_released && !planner.slot(candidate).has_workloads()
}
