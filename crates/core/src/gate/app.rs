//! Checks that run once for an app.
//!
//! Each of the app's revisions still has a run of its own, so verdicts and releases work as for any check. Runs
//! that name the same lead form a round: the agent carries out the lead's, and the server keeps all of them equal.

use std::collections::{BTreeMap, BTreeSet};

use super::attempt::blocker;
use super::{Judge, Readiness, Revision, Run, RunRole, RunState};
use crate::spec::CheckSpec;
use crate::time::Timestamp;

impl Revision {
    /// What it goes by in its app: the version that is given for that, or else its own.
    pub fn version_in_app(&self) -> &str {
        if self.app_version.is_empty() { &self.identity.version } else { &self.app_version }
    }

    /// Whether it is another revision of the same workload, with an owner in common.
    fn replaces(&self, other: &Revision) -> bool {
        self.id != other.id
            && self.identity.workload == other.identity.workload
            && self.owners.keys().any(|owner| other.owners.contains_key(owner))
    }

    fn lead_of(&self, check: &str) -> Option<&str> {
        self.runs.get(check).map(|run| run.lead.as_str()).filter(|lead| !lead.is_empty())
    }

    /// Takes over a run of its round. One that has released all that it can is changed only by a revocation.
    pub fn follow(&mut self, shared: &Run, now: Timestamp) {
        let Some(own) = self.runs.get(&shared.check) else { return };
        let is_revoked = shared.state == RunState::Revoked && own.state != RunState::Revoked;
        let is_spent = own.role == RunRole::Required && own.state.clears() && !self.still_needs(&own.check);
        if shared.state == RunState::Adopted || own.state == RunState::Adopted || (is_spent && !is_revoked) {
            return;
        }
        let role = own.role;
        if is_revoked && role == RunRole::Required {
            self.take_back_releases(now);
        }
        self.runs.insert(shared.check.clone(), Run { role, ..shared.clone() });
    }

    /// Puts its new run into a round of its app, or opens one. `others` are the app's revisions, newest first.
    /// Returns those of them that have changed.
    pub fn join_round(&mut self, check: &str, others: &[Revision], now: Timestamp) -> Vec<Revision> {
        let Some(own) = self.runs.get(check).cloned() else { return Vec::new() };
        match self.round_to_join(check, others) {
            Some(shared) if own.state.is_open() || shared.is_rejected() => {
                self.follow(shared, now);
                Vec::new()
            }
            // This revision got a verdict before its pods came. The round takes that verdict if it has none
            // yet, and always takes a rejection.
            Some(shared) if shared.state.is_open() || own.is_rejected() => {
                let verdict = Run { lead: shared.lead.clone(), generation: shared.generation, ..own };
                self.runs.insert(check.to_owned(), verdict.clone());
                let members = others.iter().filter(|other| other.lead_of(check) == Some(&shared.lead));
                members.map(|member| followed(member, &verdict, now)).collect()
            }
            Some(_) => Vec::new(),
            None => {
                let opened = Run { lead: self.id.clone(), ..own };
                self.runs.insert(check.to_owned(), opened.clone());
                self.left_behind(check, others).map(|member| followed(member, &opened, now)).collect()
            }
        }
    }

    fn round_to_join<'o>(&self, check: &str, others: &'o [Revision]) -> Option<&'o Run> {
        let mut rounds: BTreeMap<&str, Vec<&Revision>> = BTreeMap::new();
        for other in others {
            if let Some(lead) = other.lead_of(check) {
                rounds.entry(lead).or_default().push(other);
            }
        }
        // A chart may keep one version across many images. A round of that version is then about other code.
        let is_version_reused = others
            .iter()
            .any(|other| self.replaces(other) && other.version_in_app() == self.version_in_app());
        let may_join = |lead: &&Revision| {
            let Some(members) = rounds.get(lead.id.as_str()) else { return false };
            let has_begun = lead.runs.get(check).is_none_or(|run| run.state != RunState::Pending);
            let is_same_version = lead.version_in_app() == self.version_in_app();
            let is_version_given = !self.app_version.is_empty() || !lead.app_version.is_empty();
            // A tag says little: `latest` is no version, and `1.0` may be that of an app which has gone.
            let is_version_meaningful = is_version_given
                || (self.identity.version != "latest" && members.iter().any(|member| member.has_pods()));
            let fits = if has_begun {
                is_same_version && is_version_meaningful && !is_version_reused
            } else {
                is_same_version || !is_version_given
            };
            fits && !members.iter().any(|member| self.replaces(member))
        };
        others.iter().find(may_join)?.runs.get(check)
    }

    /// The workloads that still wait in the round of the revision which this one replaces. The app's new
    /// version includes them, so a mended migration frees them all.
    fn left_behind<'o>(&self, check: &str, others: &'o [Revision]) -> impl Iterator<Item = &'o Revision> {
        let old_round =
            others.iter().find(|other| self.replaces(other)).and_then(|other| other.lead_of(check));
        // After a rejection a person must decide anew. Only an admin undoes a revocation.
        let is_undecided = self.runs.get(check).is_some_and(|run| run.state.is_open());
        let may_move =
            move |run: &Run| !run.is_rejected() || (is_undecided && run.state != RunState::Revoked);
        others.iter().filter(move |other| {
            let waits = other.runs.get(check).is_some_and(|run| !run.state.clears() && may_move(run));
            old_round.is_some()
                && other.lead_of(check) == old_round
                && waits
                && other.has_pods()
                && other.app_version == self.app_version
                && !self.replaces(other)
        })
    }
}

/// A copy of `member` that has taken over the shared run.
fn followed(member: &Revision, shared: &Run, now: Timestamp) -> Revision {
    let mut member = member.clone();
    member.follow(shared, now);
    member
}

impl<'a> Judge<'a> {
    /// The revision for which this one's open run is carried out.
    pub fn runner(&self, revision: &'a Revision, run: &Run) -> &'a Revision {
        let is_alike = |lead: &&Revision| {
            let theirs = lead.runs.get(&run.check);
            theirs.is_some_and(|it| {
                it.state.is_open() && (it.generation, &it.lead) == (run.generation, &run.lead)
            })
        };
        self.revisions.get(&run.lead).map(AsRef::as_ref).filter(is_alike).unwrap_or(revision)
    }

    /// The ids of the revisions with pods that share the run.
    pub fn round(&self, run: &Run) -> BTreeSet<&'a str> {
        let members =
            self.revisions_with_pods().into_iter().filter(|it| it.lead_of(&run.check) == Some(&run.lead));
        members.map(|member| member.id.as_str()).collect()
    }

    /// Why the other workloads of its app keep a shared run from starting.
    pub fn obstacle_in_app(&self, runner: &Revision, run: &Run, spec: &CheckSpec) -> Option<String> {
        if run.lead.is_empty() {
            return None;
        }
        let is_of_app =
            |it: &&Revision| (&it.app, &it.identity.namespace) == (&runner.app, &runner.identity.namespace);
        for other in self.revisions_with_pods().into_iter().filter(is_of_app) {
            if other.lead_of(&run.check) == Some(&run.lead)
                && let Some(first) = blocker(spec, other)
            {
                return Some(format!("runs after {first} of {}", other.identity));
            }
            let is_starting = other.owners.values().any(|owner| {
                owner.is_present
                    && owner.post_checks.contains(&run.check)
                    && owner.readiness == Readiness::Waiting
            });
            if run.role == RunRole::Post
                && run.state == RunState::Pending
                && is_starting
                && !other.has_cleared(&run.check)
            {
                return Some(format!("runs once {} is Ready", other.identity));
            }
        }
        None
    }
}
