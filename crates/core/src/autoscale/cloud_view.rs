//! What is known of the Auto Scaling groups, and how soon to ask again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cloud::{CloudError, Look, ScalingGroup};
use crate::ids::ScalingGroupName;
use crate::time::backoff;

const FAST_POLL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct CloudView {
    wanted: Vec<ScalingGroupName>,
    groups: BTreeMap<String, Arc<ScalingGroup>>,
    /// When the latest call that was answered began, even if it found no such group.
    asked_at: BTreeMap<String, Instant>,
    /// Groups whose size is being changed. They are shown as if it had been.
    resizing: BTreeSet<String>,
    error: Option<CloudError>,
    failed_polls: u32,
}

impl CloudView {
    pub fn groups(&self) -> &BTreeMap<String, Arc<ScalingGroup>> {
        &self.groups
    }

    pub fn error(&self) -> Option<&CloudError> {
        self.error.as_ref()
    }

    pub fn wanted(&self) -> &[ScalingGroupName] {
        &self.wanted
    }

    /// Forgets all groups but these.
    pub fn want(&mut self, wanted: Vec<ScalingGroupName>) {
        let names: BTreeSet<&str> = wanted.iter().map(ScalingGroupName::as_str).collect();
        self.groups.retain(|name, _| names.contains(name.as_str()));
        self.asked_at.retain(|name, _| names.contains(name.as_str()));
        self.wanted = wanted;
    }

    pub fn has_seen(&self, group: &str) -> bool {
        self.asked_at.contains_key(group)
    }

    pub fn has_seen_all(&self) -> bool {
        self.wanted.iter().all(|group| self.has_seen(group.as_str()))
    }

    pub fn is_resizing(&self, group: &str) -> bool {
        self.resizing.contains(group)
    }

    pub fn begin_resize(&mut self, group: &ScalingGroup, desired: u32) {
        self.resizing.insert(group.name.clone());
        self.groups.insert(group.name.clone(), Arc::new(ScalingGroup { desired, ..group.clone() }));
    }

    pub fn end_resize(&mut self, look: Look) {
        self.resizing.remove(look.group.as_str());
        self.take(look);
    }

    /// Drops an answer that was overtaken, by a later one or by a write of ours. Returns whether it is news.
    pub fn take(&mut self, look: Look) -> bool {
        let name = look.group.as_str();
        if self.is_resizing(name) || self.asked_at.get(name).is_some_and(|latest| *latest > look.asked_at) {
            return false;
        }
        let is_first = self.asked_at.insert(name.to_owned(), look.asked_at).is_none();
        let is_news = is_first || self.groups.get(name).map(Arc::as_ref) != look.found.as_ref();
        match look.found {
            Some(group) => self.groups.insert(name.to_owned(), Arc::new(group)),
            None => self.groups.remove(name),
        };
        is_news
    }

    /// Returns whether anything has changed.
    pub fn polled(&mut self, looks: Vec<Look>) -> bool {
        self.failed_polls = 0;
        let mut has_changed = self.error.take().is_some();
        for look in looks {
            has_changed |= self.take(look);
        }
        has_changed
    }

    /// Returns whether the error is a new one.
    pub fn poll_failed(&mut self, error: CloudError) -> bool {
        self.failed_polls = self.failed_polls.saturating_add(1);
        self.error.replace(error.clone()) != Some(error)
    }

    pub fn poll_pause(&self, scan_interval: Duration, awaits_instances: bool) -> Duration {
        if self.failed_polls > 0 {
            backoff(FAST_POLL, LONGEST_PAUSE, self.failed_polls - 1)
        } else if !self.has_seen_all() {
            Duration::ZERO
        } else if awaits_instances {
            FAST_POLL.min(scan_interval)
        } else {
            scan_interval
        }
    }
}
