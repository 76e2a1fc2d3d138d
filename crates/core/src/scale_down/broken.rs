//! Removes nodes that failed their canary, or have long been unready.

use std::time::Duration;

use super::{Candidate, Planner, Stay};
use crate::drain::Reason;

pub(super) fn failed_proof(planner: &mut Planner<'_>, candidate: &Candidate<'_>) -> Stay {
    if candidate.group.suspects_probe() {
        return Stay::ProbeSuspect;
    }
    planner.admit(candidate, Reason::FailedProof, None).into_stay()
}

pub(super) fn unready(planner: &mut Planner<'_>, candidate: &Candidate<'_>) -> Stay {
    let is_unwanted = candidate.member.sighting.is_released && !planner.slot(candidate).has_workloads();
    let patience = if is_unwanted { Duration::ZERO } else { candidate.group.scale_down.unready_time };
    match planner.waiting(Some(candidate.node.ready_changed), patience) {
        Some(until) => Stay::Unready(until),
        None => planner.admit(candidate, Reason::Unready, None).into_stay(),
    }
}
