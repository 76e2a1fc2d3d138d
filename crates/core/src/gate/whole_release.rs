//! Releases that name no owner, as those of Slipway 0.1 do.
//!
//! Nothing records what such a release was for, so it keeps the meaning that it had when it was made,
//! which goes by time stamps. An upgrade then neither holds nor frees a pod.

use std::collections::BTreeSet;

use super::{AGENT, Assessment, Judge, Revision, Run, RunRole};
use crate::cluster::Pod;
use crate::time::Timestamp;

impl Judge<'_> {
    /// The checks that the release does not stand for: those that other pods of the revision needed
    /// then, and not those that a Gate or an owner has gained since.
    pub(super) fn owed_after_whole_release(
        &self,
        assessment: &Assessment,
        revision: &Revision,
        released_at: Timestamp,
    ) -> BTreeSet<String> {
        let mut owed = BTreeSet::new();
        let is_outstanding = |check: &str| {
            assessment.checks.get(check) == Some(&RunRole::Required) && !revision.has_cleared(check)
        };
        let is_under_way = |check: &String| {
            let chain = self.with_predecessors([check]);
            let mut runs = chain.iter().filter_map(|check| revision.runs.get(check));
            runs.any(|run| run.holds_after(released_at))
        };
        for gate in self.gates_of(assessment).filter(|gate| gate.spec.is_enforced()) {
            for check in gate.spec.checks.iter().filter(|check| is_outstanding(check)) {
                if gate.stamp.updated_at <= released_at || is_under_way(check) {
                    owed.extend(self.with_predecessors([check]));
                }
            }
        }
        let lineage = &assessment.lineage;
        let has_new_owner = lineage.owner_created.is_some_and(|created| created > released_at);
        for (name, is_own) in &lineage.checks {
            let check = self.resolve(lineage, name);
            // The name may have meant the other Check at the time.
            let has_passed = || {
                revision.has_cleared(name)
                    || lineage.local_name(name).is_some_and(|local| revision.has_cleared(&local))
            };
            if !is_outstanding(&check) || has_passed() {
                continue;
            }
            let is_owed = match revision.runs.get(&check) {
                Some(run) if run.role == RunRole::Required => true,
                // It was only audited then. A person's rejection is never passed over.
                Some(run)
                    if run.started_at < Some(released_at)
                        && (run.state.is_open() || run.decided_by == AGENT) =>
                {
                    false
                }
                _ => *is_own || has_new_owner,
            };
            if is_owed {
                owed.extend(self.with_predecessors([&check]));
            }
        }
        owed
    }

    /// Whether other pods of the revision still wait for a check that this one does not need.
    pub fn holds_others(&self, revision: &Revision) -> bool {
        let enforcing = self.config.gates.values().filter(|gate| {
            gate.spec.is_enforced() && gate.spec.covers_namespace(&revision.identity.namespace)
        });
        let mut runs =
            enforcing.flat_map(|gate| &gate.spec.checks).filter_map(|check| revision.runs.get(check));
        runs.any(Run::is_outstanding)
    }

    /// Whether a pod that is already on a node would be adopted if its namespace's Gates had just arrived.
    pub fn predates_gate(&self, pod: &Pod, assessment: &Assessment) -> bool {
        self.may_adopt(&super::adoption::Candidate::running(pod, assessment), None)
    }
}
