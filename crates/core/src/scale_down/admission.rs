//! The one step that every removal passes, whichever method proposes it.

use super::{Candidate, Planner, Remark, Removal, Stay, record};
use crate::drain::Reason;
use crate::fleet::Group;
use crate::spec::{DisruptionCause, ScaleDown};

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

    /// Takes a turn for a removal. Returns whether one was left.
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
        let keeps_base = group.needs_for_its_base(member, &self.leaving(group));
        if keeps_base && !reason.terms().is_replaced_at_minimum {
            let remark = Remark::new("MinSize", "its group would fall below its on-demand base capacity");
            self.plan.remarks.insert(node.name.clone(), remark);
            return Admission::Keep(Stay::MinSize);
        }
        if let Err(stay) = self.simulation.provide_for(slot, &reason) {
            return Admission::Keep(stay);
        }
        let decrement = !keeps_base && self.spare[index].take(weight);
        if let Some(stay) = wait.or_else(|| self.after_failure(group)) {
            return Admission::Wait(stay);
        }
        if let Some(cause) = budgeted(&reason)
            && !member.sighting.is_released
            && !self.has_budget(candidate, cause)
        {
            return Admission::Wait(Stay::Queued);
        }
        // Dry runs take no turn from live groups.
        if !group.dry_run {
            if !self.turns.take(&reason) {
                return Admission::Wait(Stay::Queued);
            }
            self.allowance.disrupt(index);
        }
        self.simulation.close(slot);
        let record = record(group, member, reason.clone(), decrement, self.now);
        self.plan.removals.push(Removal { node: node.clone(), record });
        Admission::Remove(reason)
    }

    /// The group's instances that this plan removes, where that can matter to its on-demand base.
    fn leaving(&self, group: &Group) -> Vec<&str> {
        if group.cloud.launch.as_ref().is_ok_and(|launch| launch.mix.is_none()) {
            return Vec::new();
        }
        self.plan.removals.iter().map(|removal| removal.record.instance.as_str()).collect()
    }

    /// Whether the budgets let the node go. If they do not, the plan gets a remark on the node.
    pub(super) fn has_budget(&mut self, candidate: &Candidate<'_>, cause: DisruptionCause) -> bool {
        let has_budget = self.allowance.left_for_removals(candidate.index, cause) > 0;
        if !has_budget {
            self.plan.remarks.insert(candidate.node.name.clone(), Remark::over_budget(cause));
        }
        has_budget
    }
}

/// Broken nodes, `maxSize` and an operator's request come before any budget.
fn budgeted(reason: &Reason) -> Option<DisruptionCause> {
    match reason {
        Reason::Empty | Reason::Retired => Some(DisruptionCause::Empty),
        Reason::Unneeded | Reason::Deadline => Some(DisruptionCause::Consolidation),
        Reason::Unready | Reason::AboveMaxSize | Reason::FailedProof | Reason::Requested(_) => None,
    }
}
