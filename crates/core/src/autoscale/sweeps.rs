//! When to list the instances that have been launched for a group and still have the tag that says so.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Effect, Inquiry};
use crate::cloud::CloudError;
use crate::time::{Timestamp, Wake, after, backoff};

const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// How much is at stake.
#[derive(Clone, Copy)]
pub(super) enum Pace {
    /// An instance or an order waits for the next sweep.
    Urgent,
    /// Some instances are known to run, and are not attached yet.
    Watchful,
    /// There could only be an instance that no memory has.
    Idle,
}

impl Pace {
    fn pause(self) -> Duration {
        Duration::from_secs(match self {
            Pace::Urgent => 1,
            Pace::Watchful => 30,
            Pace::Idle => 300,
        })
    }
}

pub(super) struct Sweep {
    /// Auto Scaling groups.
    pub groups: BTreeSet<String>,
    pub began: Timestamp,
}

#[derive(Default)]
pub(super) struct Sweeps {
    under_way: Option<Sweep>,
    /// The groups of the last one that ended, and when it did.
    last: Option<(BTreeSet<String>, Timestamp)>,
    /// When the last one that succeeded began.
    swept_at: Option<Timestamp>,
    failures: u32,
    error: Option<CloudError>,
}

impl Sweeps {
    pub fn begin(
        &mut self,
        groups: BTreeSet<String>,
        pace: Pace,
        now: Timestamp,
        wake: &mut Wake,
    ) -> Option<Effect> {
        if groups.is_empty() {
            self.error = None;
        }
        if groups.is_empty() || self.under_way.is_some() {
            return None;
        }
        let pause = match self.failures.checked_sub(1) {
            Some(earlier) => backoff(Pace::Urgent.pause(), LONGEST_RETRY, earlier),
            None => pace.pause(),
        };
        if let Some((last_groups, ended)) = &self.last
            && groups.is_subset(last_groups)
            && !wake.reached(after(*ended, pause), now)
        {
            return None;
        }
        let inquiry = Inquiry::Tagged(groups.iter().cloned().collect());
        self.under_way = Some(Sweep { groups, began: now });
        Some(Effect::Inquire(inquiry))
    }

    pub fn end(&mut self, error: Option<&CloudError>, now: Timestamp) -> Option<Sweep> {
        let sweep = self.under_way.take()?;
        self.last = Some((sweep.groups.clone(), now));
        self.error = error.cloned();
        if error.is_some() {
            self.failures = self.failures.saturating_add(1);
        } else {
            (self.failures, self.swept_at) = (0, Some(sweep.began));
        }
        Some(sweep)
    }

    pub fn swept_at(&self) -> Option<Timestamp> {
        self.swept_at
    }

    pub fn error(&self) -> Option<&CloudError> {
        self.error.as_ref()
    }

    /// Whether the first answer for some group is still to come.
    pub fn is_awaited(&self) -> bool {
        let is_known =
            |sweep: &Sweep| self.last.as_ref().is_some_and(|(groups, _)| sweep.groups.is_subset(groups));
        self.under_way.as_ref().is_some_and(|sweep| !is_known(sweep))
    }
}
