//! How far a revision has come, from its record alone. This is what `slipway wait` waits for.

use std::collections::BTreeSet;

use super::{Owner, Readiness, Revision, Run, RunRole};
use crate::schema::choice;

choice! {
    #[non_exhaustive]
    pub enum Milestone {
        /// Its pods may start.
        Released = "released",
        /// One of them has been Ready.
        Ready = "ready",
        /// Its post-checks have passed too.
        Verified = "verified",
    }
}

/// Ordered from the worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Standing {
    /// It will not get there until someone acts. The text goes on from the revision's name.
    Failed(String),
    Waiting,
    Reached,
    /// Nothing has released it, and no check holds it.
    Unheld,
}

impl Standing {
    /// The revisions that a name stands for: the newest, and the newest of each other owner that has pods.
    /// One that was given up while it was held, for an earlier one, does not count.
    pub fn current<'r>(revisions: impl IntoIterator<Item = &'r Revision>) -> Vec<&'r Revision> {
        let mut newest_first: Vec<&Revision> = revisions.into_iter().collect();
        let with_pods: BTreeSet<&String> = newest_first
            .iter()
            .flat_map(|revision| &revision.owners)
            .filter_map(|(name, owner)| owner.is_present.then_some(name))
            .collect();
        newest_first.retain(|revision| {
            let is_given_up =
                |(name, owner): (&String, &Owner)| !owner.needs.is_empty() && with_pods.contains(name);
            revision.has_pods() || !revision.owners.iter().any(is_given_up)
        });
        newest_first.sort_by_key(|revision| std::cmp::Reverse(revision.created_at));
        let mut owners = BTreeSet::new();
        let mut current = Vec::new();
        for revision in newest_first {
            let mut counts = current.is_empty();
            for (name, owner) in &revision.owners {
                let is_owners_newest = owners.insert(name);
                counts |= is_owners_newest && owner.is_present;
            }
            if counts {
                current.push(revision);
            }
        }
        current
    }
}

impl Revision {
    /// That of its worst owner, among those that have pods if any has.
    pub fn standing(&self, milestone: Milestone) -> Standing {
        let has_pods = self.has_pods();
        let owners = self.owners.values().filter(|owner| owner.is_present || !has_pods);
        match owners.map(|owner| self.standing_of_owner(owner, milestone)).min() {
            Some(worst) => worst,
            None => match self.standing_of_whole() {
                Standing::Reached | Standing::Unheld if milestone != Milestone::Released => Standing::Waiting,
                standing => standing,
            },
        }
    }

    pub fn standing_of_owner(&self, owner: &Owner, milestone: Milestone) -> Standing {
        let failed = |checks: &BTreeSet<String>| {
            checks.iter().filter_map(|check| self.runs.get(check)).find(|run| run.state.has_failed())
        };
        if let Some(run) = failed(&owner.needs) {
            return held_by(run);
        }
        if let Some(run) = self.rejection_of(owner) {
            return Standing::Failed(format!("was rejected: {} ended as {}", run.check, run.state));
        }
        if !owner.needs.is_empty() {
            return Standing::Waiting;
        }
        if milestone == Milestone::Released {
            let is_released =
                !owner.releases.is_empty() || (self.released_at.is_some() && !self.is_released_by_owner);
            return if is_released { Standing::Reached } else { Standing::Unheld };
        }
        if milestone == Milestone::Verified
            && let Some(run) = failed(&owner.post_checks)
        {
            return Standing::Failed(format!("failed a post-check: {} ended as {}", run.check, run.state));
        }
        let is_verified = owner.post_checks.iter().all(|check| self.has_cleared(check));
        match owner.readiness {
            Readiness::Overdue => Standing::Failed("did not become Ready in time".into()),
            Readiness::Ready if is_verified || milestone == Milestone::Ready => Standing::Reached,
            Readiness::Ready | Readiness::Waiting => Standing::Waiting,
        }
    }

    /// A person's no to a check that the owner had to pass. It stands while no Gate enforces that check.
    pub fn rejection_of(&self, owner: &Owner) -> Option<&Run> {
        owner.required.iter().filter_map(|check| self.runs.get(check)).find(|run| run.is_rejected())
    }

    /// For a record with no owners, as Slipway 0.1 made them.
    fn standing_of_whole(&self) -> Standing {
        let required = || self.runs.values().filter(|run| run.role == RunRole::Required);
        if self.released_at.is_some_and(|at| !self.runs.values().any(|run| run.holds_after(at))) {
            return Standing::Reached;
        }
        match required().find(|run| run.state.has_failed()) {
            Some(run) => held_by(run),
            None if required().next().is_none() => Standing::Unheld,
            None => Standing::Waiting,
        }
    }
}

fn held_by(run: &Run) -> Standing {
    Standing::Failed(format!("is held: {} ended as {}", run.check, run.state))
}
