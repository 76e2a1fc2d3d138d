//! What is known of the Auto Scaling groups, and how soon to ask again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cloud::{AWS_LAG, CloudError, Look, ScalingGroup};
use crate::ids::ScalingGroupName;
use crate::time::backoff;

const FAST_POLL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A write of ours that AWS's reads may not show yet.
struct Write {
    group: String,
    at: Instant,
    desired_before: u32,
    terminated: Option<String>,
}

#[derive(Default)]
pub struct CloudView {
    wanted: Vec<ScalingGroupName>,
    groups: BTreeMap<String, Arc<ScalingGroup>>,
    /// When the latest call that was answered began, even if it found no such group.
    asked_at: BTreeMap<String, Instant>,
    /// Groups whose size is being changed, each with its size before. They are shown as if it had been.
    resizing: BTreeMap<String, u32>,
    recent_writes: Vec<Write>,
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
        self.resizing.contains_key(group)
    }

    pub fn begin_resize(&mut self, group: &ScalingGroup, desired: u32) {
        self.resizing.insert(group.name.clone(), group.desired);
        self.groups.insert(group.name.clone(), Arc::new(ScalingGroup { desired, ..group.clone() }));
    }

    /// `look` is the group as the write has left it.
    pub fn resized(&mut self, look: Look) {
        if let Some(desired_before) = self.resizing.remove(look.group.as_str()) {
            self.wrote(look, desired_before, None);
        }
    }

    /// `look` is what AWS has said since. Returns the desired capacity as it is now known.
    pub fn resize_failed(&mut self, look: Look) -> Option<u32> {
        let name = look.group.to_string();
        if let (Some(before), Some(group)) = (self.resizing.remove(&name), self.groups.get_mut(&name)) {
            Arc::make_mut(group).desired = before;
        }
        self.take(look);
        self.groups.get(&name).map(|group| group.desired)
    }

    /// `look` is the group as the termination has left it.
    pub fn terminated(&mut self, instance: &str, look: Look) {
        let name = look.group.as_str();
        let known = self.resizing.get(name).copied().or(self.groups.get(name).map(|group| group.desired));
        if let Some(desired_before) = known {
            self.wrote(look, desired_before, Some(instance.to_owned()));
        }
    }

    fn wrote(&mut self, look: Look, desired_before: u32, terminated: Option<String>) {
        let write = Write { group: look.group.to_string(), at: look.asked_at, desired_before, terminated };
        self.recent_writes.retain(|earlier| write.at < earlier.at + AWS_LAG);
        self.recent_writes.push(write);
        self.store(look);
    }

    /// Whether it shows the group as it was before a recent write of ours.
    fn is_behind(&self, look: &Look) -> bool {
        let name = look.group.as_str();
        let (Some(found), Some(known)) = (&look.found, self.groups.get(name)) else { return false };
        let mut recent = self
            .recent_writes
            .iter()
            .filter(|write| write.group == name && look.asked_at < write.at + AWS_LAG);
        recent.any(|write| {
            (found.desired == write.desired_before && found.desired != known.desired)
                || found.live().any(|instance| write.terminated.as_ref() == Some(&instance.id))
        })
    }

    /// Drops an answer that lags behind a write of ours. Returns whether it is news.
    pub fn take(&mut self, look: Look) -> bool {
        !self.is_behind(&look) && self.store(look)
    }

    /// Drops an answer that was overtaken, by a later one or by a write under way.
    fn store(&mut self, look: Look) -> bool {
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
