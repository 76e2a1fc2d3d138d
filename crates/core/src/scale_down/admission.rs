//! The one step that every removal passes, whichever method proposes it.

use super::{Candidate, Planner, Removal, Stay, record};
use crate::drain::Reason;
use crate::spec::ScaleDown;

pub(super) enum Admission {
    Remove(Reason),
    /// It may go later, so its share of the spare nodes, the room and the budgets is set aside.
    Wait(Stay),
    Keep(Stay),
}

impl Admission {
    pub fn into_stay(self) -> Stay {
        match self {
            Admission::Remove(reason) => Stay::Removed(reason),
            Admission::Wait(stay) | Admission::Keep(stay) => stay,
        }
    }
}

/// How many more removals may start.
pub(super) struct Turns {
    empty: u32,
    others: u32,
}

impl Turns {
    pub fn new(settings: &ScaleDown) -> Turns {
        Turns { empty: settings.max_empty_bulk, others: settings.max_parallel_drains }
    }

    /// Returns whether there was one.
    pub fn take(&mut self, reason: &Reason) -> bool {
        let left = if reason.expects_empty() { &mut self.empty } else { &mut self.others };
        let had_one = *left > 0;
        *left = left.saturating_sub(1);
        had_one
    }
}

impl Planner<'_> {
    /// `wait` is the method's own reason not to begin yet.
    pub(super) fn admit(
        &mut self,
        candidate: &Candidate<'_>,
        reason: Reason,
        wait: Option<Stay>,
    ) -> Admission {
        let Candidate { index, group, member, node, slot } = *candidate;
        let weight = member.instance.weight;
        if !self.spare[index].covers(weight) && !reason.terms().is_replaced_at_minimum {
            return Admission::Keep(Stay::MinSize);
        }
        if let Err(stay) = self.simulation.provide_for(slot, &reason) {
            return Admission::Keep(stay);
        }
        let decrement = self.spare[index].take(weight);
        if let Some(stay) = wait.or_else(|| self.after_failure(group)) {
            return Admission::Wait(stay);
        }
        // Dry runs take no turn from live groups.
        if !group.dry_run && !self.turns.take(&reason) {
            return Admission::Wait(Stay::Queued);
        }
        self.simulation.close(slot);
        let record = record(group, member, reason.clone(), decrement, self.now);
        self.plan.removals.push(Removal { node: node.clone(), record });
        Admission::Remove(reason)
    }
}
