//! What is recorded of each top owner that has used a revision.
//!
//! Owners share a revision's runs and not its releases: a hook Job and a Deployment with the same labels
//! and image may need different checks, and the first to pass must not free the other.

use std::collections::BTreeSet;

use super::Soak;
use crate::schema::{Labels, choice};
use crate::time::Timestamp;

/// Pods with no owner share one record, and so do Jobs with none: each comes once, under a new name.
pub const ANY_POD: &str = "Pod";
pub const ANY_JOB: &str = "Job";

/// Whether the pods of the owner with this key end by themselves.
pub(super) fn runs_to_completion(owner: &str) -> bool {
    owner == ANY_JOB || owner.starts_with("CronJob/")
}

const MAX_RELEASES: usize = 8;
const MAX_CONTROLLERS: usize = 16;

choice! {
    #[non_exhaustive]
    pub enum Readiness {
        Waiting = "Waiting",
        /// One of its pods has been Ready, or has succeeded.
        Ready = "Ready",
        /// None has, and the time for that is over.
        Overdue = "Overdue",
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Owner {
    /// The checks that stand between its pods and a release, as the agent last saw it.
    pub needs: BTreeSet<String>,
    pub post_checks: BTreeSet<String>,
    /// It has pods of the revision, or a preflight is asking for it.
    pub is_present: bool,
    pub readiness: Readiness,
    /// Every check that it has ever needed. No edit of a Gate takes one out.
    pub required: BTreeSet<String>,
    pub releases: Vec<Release>,
    /// The UIDs of the controllers whose pods have run on one of those releases.
    pub controllers: Vec<String>,
    /// `None` before its pods are Ready, and while they are broken.
    pub soak: Option<Soak>,
}

impl Default for Owner {
    fn default() -> Owner {
        Owner {
            needs: BTreeSet::new(),
            post_checks: BTreeSet::new(),
            is_present: false,
            readiness: Readiness::Waiting,
            required: BTreeSet::new(),
            releases: Vec::new(),
            controllers: Vec::new(),
            soak: None,
        }
    }
}

/// What released an owner's pods, and what those pods looked like.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Release {
    pub at: Timestamp,
    pub is_adoption: bool,
    /// The checks that they cleared.
    pub checks: BTreeSet<String>,
    /// The checks that they named by annotation, audited ones too.
    pub named_checks: BTreeSet<String>,
    pub labels: Labels,
}

impl Owner {
    pub fn is_released_from(&self, check: &str) -> bool {
        self.releases.iter().any(|release| release.checks.contains(check))
    }

    /// Takes the agent's account of the owner. One that is absent keeps what it needed last.
    pub(super) fn observe(&mut self, seen: &Owner) {
        let has_come_back = seen.is_present && !self.is_present;
        let may_change = seen.is_present && self.readiness != Readiness::Ready;
        if has_come_back || may_change || seen.readiness == Readiness::Ready {
            self.readiness = seen.readiness;
        }
        self.is_present = seen.is_present;
        self.soak.clone_from(&seen.soak);
        if !seen.is_present {
            return;
        }
        // A release may have been recorded while the report was on its way.
        self.needs = seen.needs.iter().filter(|check| !self.is_released_from(check)).cloned().collect();
        self.required.extend(self.needs.iter().cloned());
        self.post_checks.clone_from(&seen.post_checks);
        if !self.releases.is_empty() && seen.controllers.iter().any(|uid| !self.controllers.contains(uid)) {
            self.controllers.retain(|uid| !seen.controllers.contains(uid));
            self.controllers.extend(seen.controllers.iter().cloned());
            keep_last(&mut self.controllers, MAX_CONTROLLERS);
        }
    }

    pub(super) fn add_release(&mut self, release: Release) {
        self.needs.retain(|check| !release.checks.contains(check));
        self.required.extend(release.checks.iter().cloned());
        if !self.releases.iter().any(|earlier| earlier.checks.is_superset(&release.checks)) {
            self.releases.push(release);
            keep_last(&mut self.releases, MAX_RELEASES);
        }
    }

    pub fn take_back_releases(&mut self) {
        self.needs.extend(self.releases.drain(..).flat_map(|release| release.checks));
        self.controllers.clear();
    }
}

fn keep_last<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}
