//! What is recorded of a revision, and the only ways in which that record may change.

use std::collections::BTreeMap;

use super::identity::Identity;
use super::owner::{ANY_JOB, ANY_POD};
use super::{AGENT, Action, CHECK_JOB_PREFIX, Grant, Owner, Release, Run, RunRole, RunState};
use crate::text::digest;
use crate::time::Timestamp;
use crate::trace::Context;

/// Owners of one revision that get a record. Further ones start on its runs alone.
const MAX_OWNERS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    pub id: String,
    pub identity: Identity,
    pub traceparent: String,
    pub created_at: Timestamp,
    /// The first release since the last revocation.
    pub released_at: Option<Timestamp>,
    pub revocations: u32,
    pub runs: BTreeMap<String, Run>,
    /// Under `revision: template`, the template's digest. Otherwise empty.
    pub template: String,
    /// The image that `${image}` stands for. Empty means the first.
    pub image: String,
    /// By `KIND/NAME`.
    pub owners: BTreeMap<String, Owner>,
    /// `owners` says whom it is released for. Otherwise a release is one of the whole revision.
    pub is_released_by_owner: bool,
    /// Set once it has been revoked. Pods that were made up to this time started on a release.
    pub released_until: Option<Timestamp>,
    /// The app that its pods name, and the version that they give it. Either may be empty.
    pub app: String,
    pub app_version: String,
}

impl Revision {
    pub fn new(cluster: &str, identity: Identity, now: Timestamp) -> Revision {
        Revision {
            id: identity.id(cluster),
            identity,
            traceparent: String::new(),
            created_at: now,
            released_at: None,
            revocations: 0,
            runs: BTreeMap::new(),
            template: String::new(),
            image: String::new(),
            owners: BTreeMap::new(),
            is_released_by_owner: false,
            released_until: None,
            app: String::new(),
            app_version: String::new(),
        }
    }

    pub fn with_template(cluster: &str, identity: Identity, template: &str, now: Timestamp) -> Revision {
        let id = identity.id_with_template(cluster, template);
        Revision { id, template: template.to_owned(), ..Revision::new(cluster, identity, now) }
    }

    pub fn main_image(&self) -> &str {
        match self.identity.images.first() {
            Some(first) if self.image.is_empty() => first,
            _ => &self.image,
        }
    }

    /// Whether pods of the controller with this UID have run on a release that still stands.
    pub fn has_run_under(&self, controller: &str) -> bool {
        self.owners.values().any(|owner| owner.controllers.iter().any(|uid| uid == controller))
    }

    /// Whether only bare pods and Jobs have used it. Each may come under a name that never returns.
    pub fn is_one_off(&self) -> bool {
        !self.owners.is_empty()
            && self.owners.keys().all(|owner| [ANY_POD, ANY_JOB].contains(&owner.as_str()))
    }

    /// Whether any owner has pods of it, or a preflight.
    pub fn has_pods(&self) -> bool {
        self.owners.values().any(|owner| owner.is_present)
    }

    /// Whether an owner that has pods of it still needs a release, whether or not another has had one.
    pub fn awaits_release(&self) -> bool {
        self.owners.values().any(|owner| owner.is_present && !owner.needs.is_empty())
    }

    /// When a revocation ended its release, unless it has never had one or has had another since.
    pub fn release_revoked_at(&self) -> Option<Timestamp> {
        match (self.released_at, self.released_until) {
            (None, Some(until)) if until != Timestamp::UNIX_EPOCH => Some(until),
            _ => None,
        }
    }

    pub fn has_cleared(&self, check: &str) -> bool {
        self.runs.get(check).is_some_and(|run| run.state.clears())
    }

    /// How the names of a check's Jobs begin.
    pub fn job_prefix(&self, check: &str) -> String {
        format!("{CHECK_JOB_PREFIX}{}-", digest([&self.id, check], 16))
    }

    pub fn trace(&self) -> Context {
        Context::of_revision(&self.id, &self.traceparent)
    }

    pub fn trace_id(&self) -> String {
        self.trace().trace_id()
    }

    /// Opens a run unless there is one, and notes what it is now needed for. One that has been required stays so.
    pub fn expect(&mut self, check: &str, role: RunRole) {
        let run = self.runs.entry(check.to_owned()).or_insert_with(|| Run::pending(check, role));
        if run.role != RunRole::Required {
            run.role = role;
        }
    }

    /// Takes the agent's account of the revision's pods: the runs that they call for, and their owners.
    pub fn observe(&mut self, seen: &Revision) {
        for run in seen.runs.values() {
            self.expect(&run.check, run.role);
        }
        if self.image.is_empty() {
            self.image.clone_from(&seen.image);
        }
        if self.app.is_empty() {
            self.app.clone_from(&seen.app);
            self.app_version.clone_from(&seen.app_version);
        }
        for (name, sighting) in &seen.owners {
            if let Some(owner) = self.owner_mut(name) {
                owner.observe(sighting);
            }
        }
    }

    pub fn has_room_for(&self, owner: &str) -> bool {
        self.owners.len() < MAX_OWNERS
            || self.owners.contains_key(owner)
            || self.owners.values().any(|other| !other.is_present)
    }

    fn owner_mut(&mut self, name: &str) -> Option<&mut Owner> {
        if !self.owners.contains_key(name) && self.owners.len() >= MAX_OWNERS {
            let absent = self.owners.iter().filter(|(_, owner)| !owner.is_present);
            let (oldest, _) =
                absent.min_by_key(|(_, owner)| owner.releases.last().map(|release| release.at))?;
            self.owners.remove(&oldest.clone());
        }
        Some(self.owners.entry(name.to_owned()).or_default())
    }

    pub fn decide(
        &mut self,
        check: &str,
        action: Action,
        reason: &str,
        by: &str,
        now: Timestamp,
    ) -> Result<(), String> {
        // A run that no pod has called for holds nothing, until one does.
        let mut run = self.runs.get(check).cloned().unwrap_or_else(|| Run::pending(check, RunRole::Audit));
        if matches!(action, Action::Retry | Action::Revoke) && !self.runs.contains_key(check) {
            return Err(format!("{check} has not run for this revision"));
        }
        if action == Action::Revoke && run.role != RunRole::Required && self.released_at.is_some() {
            return Err(format!("{check} does not hold this revision; revoke a check that does"));
        }
        let was = run.state;
        run.decide(action, reason, by, self.released_at.is_some(), now)?;
        if action == Action::Revoke && (was != RunState::Revoked || self.released_at.is_some()) {
            self.take_back_releases(now);
        }
        self.runs.insert(check.to_owned(), run);
        Ok(())
    }

    pub(super) fn take_back_releases(&mut self, now: Timestamp) {
        self.released_until = match self.released_at.take() {
            Some(_) => Some(now),
            None => self.released_until.or(Some(Timestamp::UNIX_EPOCH)),
        };
        self.revocations = self.revocations.saturating_add(1);
        self.is_released_by_owner = false;
        for owner in self.owners.values_mut() {
            owner.take_back_releases();
        }
    }

    /// Takes back the releases because a post-check has failed. That check holds the revision from now on.
    pub fn revoke_after(&mut self, check: &str, now: Timestamp) -> Result<(), String> {
        let run = self.runs.get_mut(check).ok_or("the revision has no such run")?;
        if run.role == RunRole::Required {
            return Ok(());
        }
        if !run.state.has_failed() {
            return Err(format!("{check} has not failed"));
        }
        run.role = RunRole::Required;
        self.take_back_releases(now);
        // Its pods may have needed no release to start.
        self.released_until = Some(now);
        for owner in self.owners.values_mut().filter(|owner| owner.post_checks.contains(check)) {
            owner.needs.insert(check.to_owned());
        }
        Ok(())
    }

    /// Takes an agent's account of a run. A `momentary` check may lose its pass while a pod needs it.
    pub fn progress(&mut self, report: Run, momentary: bool) -> Result<(), String> {
        let is_needed = self.still_needs(&report.check);
        let run = self.runs.get_mut(&report.check).ok_or("the revision has no such run")?;
        let may_reopen = momentary && is_needed && run.state == RunState::Passed;
        if matches!(report.state, RunState::Overridden | RunState::Adopted | RunState::Revoked) {
            return Err(format!("an agent cannot report {}", report.state));
        }
        if report.generation != run.generation || report.attempts < run.attempts {
            return Err("this is a late result of an earlier attempt".into());
        }
        if !run.state.is_open() && !may_reopen {
            return if report.state == run.state {
                Ok(())
            } else {
                Err(format!("the run has ended as {}", run.state))
            };
        }
        let decided_by = if report.state.is_open() { "" } else { AGENT };
        *run = Run { role: run.role, lead: run.lead.clone(), decided_by: decided_by.to_owned(), ..report };
        Ok(())
    }

    /// Whether a release that depends on this check is still to come.
    pub fn still_needs(&self, check: &str) -> bool {
        self.released_at.is_none()
            || self.owners.values().any(|owner| owner.is_present && owner.needs.contains(check))
    }

    /// Why pods that run may not be let off these checks, if there is a reason.
    pub fn bar_to_adoption<'c>(&self, checks: impl IntoIterator<Item = &'c String>) -> Option<String> {
        if self.revocations > 0 && self.released_at.is_none() {
            return Some("it has been revoked".into());
        }
        if let Some(run) = self.runs.values().find(|run| run.is_rejected()) {
            return Some(format!("it was rejected under {}", run.check));
        }
        let mut runs = checks.into_iter().filter_map(|check| self.runs.get(check));
        runs.find(|run| run.is_outstanding()).map(|run| format!("it has already been held for {}", run.check))
    }

    /// Records the release of one owner's pods, if the runs allow it.
    pub fn grant(&mut self, grant: &Grant, now: Timestamp) -> Result<(), String> {
        let checks = &grant.release.checks;
        if grant.revocations != self.revocations {
            return Err("the revision has been revoked since".into());
        }
        if checks.is_empty() {
            return Err("a release needs a check".into());
        }
        if !self.has_room_for(&grant.owner) {
            return Err(format!("the revision has {MAX_OWNERS} owners already"));
        }
        if grant.release.is_adoption {
            if let Some(why) = self.bar_to_adoption(checks) {
                return Err(format!("the revision is not adopted: {why}"));
            }
            self.mark_adopted(checks, now);
        }
        if let Some(check) = checks.iter().find(|check| !self.has_cleared(check)) {
            return Err(format!("{check} has not passed"));
        }
        for check in checks {
            self.expect(check, RunRole::Required);
        }
        // The Gate of an outstanding check may be off for a moment. When it is back, the check must not
        // count as one that came only after this release.
        let outstanding = self.runs.values().filter(|run| run.is_outstanding());
        let outstanding: Vec<String> = outstanding.map(|run| run.check.clone()).collect();
        if let Some(owner) = self.owner_mut(&grant.owner) {
            owner.required.extend(outstanding);
            owner.add_release(Release { at: now, ..grant.release.clone() });
        }
        if self.released_at.is_none() {
            self.released_at = Some(now);
            self.is_released_by_owner = true;
        }
        Ok(())
    }

    fn mark_adopted<'c>(&mut self, checks: impl IntoIterator<Item = &'c String>, now: Timestamp) {
        for check in checks {
            let run =
                self.runs.entry(check.clone()).or_insert_with(|| Run::pending(check, RunRole::Required));
            run.role = RunRole::Required;
            if !run.state.clears() {
                run.finish(RunState::Adopted, "it was there before this check was enforced", AGENT, now);
            }
        }
    }

    /// Records a release of the whole revision, as an agent of Slipway 0.1 asks for it.
    pub fn release(&mut self, checks: &[String], revocations: u32, now: Timestamp) -> Result<(), String> {
        if revocations != self.revocations {
            return Err("the revision has been revoked since".into());
        }
        if checks.is_empty() && self.runs.values().any(Run::is_outstanding) {
            return Err("a check that is no longer enforced releases nothing".into());
        }
        let outstanding = checks.iter().find(|check| !self.has_cleared(check));
        if self.released_at.is_none()
            && let Some(check) = outstanding
        {
            return Err(format!("{check} has not passed"));
        }
        self.released_at.get_or_insert(now);
        Ok(())
    }

    /// Records a release of the whole revision because it was running before `checks` applied to it.
    pub fn adopt(&mut self, checks: &[String], now: Timestamp) -> Result<(), String> {
        if self.revocations > 0 {
            return Err("a revoked revision is not adopted".into());
        }
        self.mark_adopted(checks, now);
        self.released_at.get_or_insert(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn waiting() -> Revision {
        let mut revision = Revision::new("c", Identity::default(), NOW);
        revision.expect("a", RunRole::Required);
        revision
    }

    fn result(state: RunState, generation: u32, attempts: u32) -> Run {
        Run { state, generation, attempts, ..Run::pending("a", RunRole::Required) }
    }

    #[test]
    fn only_a_pass_an_override_or_adoption_allows_a_release() {
        for &state in RunState::ALL {
            let mut revision = waiting();
            revision.runs.insert("a".into(), result(state, 1, 1));
            let expected = [RunState::Passed, RunState::Overridden, RunState::Adopted].contains(&state);
            assert_eq!(revision.release(&["a".into()], 0, NOW).is_ok(), expected, "{state}");
        }
    }

    #[test]
    fn a_result_from_before_a_retry_is_refused() {
        let mut revision = waiting();
        revision.progress(result(RunState::TimedOut, 1, 3), false).unwrap();
        revision.decide("a", Action::Retry, "", "ci", NOW).unwrap();
        assert!(revision.progress(result(RunState::Passed, 1, 4), false).is_err());
        assert_eq!(revision.runs["a"].state, RunState::Pending);
        revision.progress(result(RunState::Running, 2, 2), false).unwrap();
        assert!(revision.progress(result(RunState::Passed, 2, 1), false).is_err());
    }

    #[test]
    fn a_finished_run_is_final_unless_it_describes_the_present() {
        let mut revision = waiting();
        revision.progress(result(RunState::Passed, 1, 1), false).unwrap();
        assert!(revision.progress(result(RunState::Running, 1, 2), false).is_err());
        revision.progress(result(RunState::Running, 1, 2), true).unwrap();
    }

    #[test]
    fn a_revocation_outlasts_a_release_in_flight_and_adoption() {
        let mut revision = waiting();
        revision.decide("a", Action::Approve, "", "ci", NOW).unwrap();
        revision.release(&["a".into()], 0, NOW).unwrap();
        assert!(revision.decide("a", Action::Reject, "", "ci", NOW).is_err());
        revision.decide("a", Action::Revoke, "bad build", "admin", NOW).unwrap();
        assert!(revision.release(&[], 0, NOW).is_err());
        assert!(revision.adopt(&["a".into()], NOW).is_err());
        assert!(revision.decide("a", Action::Approve, "", "ci", NOW).is_err());
        assert_eq!(revision.released_at, None);
    }
}
