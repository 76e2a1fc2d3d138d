//! Drains a group down to `maxSize`, whether or not the pods fit elsewhere.

use super::admission::Admission;
use super::{Candidate, Planner};
use crate::drain::Reason;
use crate::fleet::Group;

/// Chooses the nodes with the fewest workloads. Returns the others.
pub(super) fn trim<'a>(
    planner: &mut Planner<'_>,
    group: &Group,
    mut nodes: Vec<Candidate<'a>>,
) -> Vec<Candidate<'a>> {
    let mut excess = group.excess();
    if excess == 0 || planner.after_failure(group).is_some() {
        return nodes;
    }
    nodes.sort_by_key(|candidate| planner.pods_that_count(candidate));
    let mut others = Vec::new();
    for candidate in nodes {
        if excess == 0 {
            others.push(candidate);
            continue;
        }
        match planner.admit(&candidate, Reason::AboveMaxSize, None) {
            Admission::Keep(_) => others.push(candidate),
            chosen @ (Admission::Remove(_) | Admission::Wait(_)) => {
                excess -= 1;
                planner.stay(&candidate, chosen.into_stay());
            }
        }
    }
    others
}
