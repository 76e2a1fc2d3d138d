//! The autoscaler's view of AWS, and the order of its writes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use slipway_core::cloud::{Cloud, CloudError, LaunchFailure, ScalingGroup};
use slipway_core::time::Timestamp;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

const FAST_POLL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Every group's news waits this long at most for the activities of one.
const ACTIVITIES_LIMIT: Duration = Duration::from_secs(3);

/// Shared with the tasks that write.
pub struct Access {
    pub cloud: Arc<dyn Cloud>,
    locks: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl Access {
    /// Writes to one group are made one at a time, each after a look of its own.
    pub async fn lock(&self, group: &str) -> OwnedMutexGuard<()> {
        let lock = self.locks.lock().entry(group.to_owned()).or_default().clone();
        lock.lock_owned().await
    }

    /// Looks at a group until AWS answers.
    pub async fn look(&self, group: &str) -> Look {
        let mut pause = Duration::from_millis(250);
        loop {
            let at = Instant::now();
            match self.cloud.refresh(group).await {
                Ok(found) => return Look { name: group.to_owned(), at, found },
                Err(error) => tracing::warn!(group, "{error}"),
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// What AWS said of a group, to a call that began at `at`.
#[derive(Clone)]
pub struct Look {
    pub name: String,
    pub at: Instant,
    pub found: Option<ScalingGroup>,
}

pub type Poll = Result<(Vec<Look>, Vec<(String, LaunchFailure)>), CloudError>;

pub struct CloudView {
    pub access: Arc<Access>,
    pub groups: BTreeMap<String, Arc<ScalingGroup>>,
    /// Groups whose size is being changed. They are shown as if it had been.
    pub busy: BTreeSet<String>,
    pub error: Option<CloudError>,
    looked_at: HashMap<String, Instant>,
    scan_interval: Duration,
    last_poll: Option<Instant>,
    is_polling: bool,
    failures: u32,
}

impl CloudView {
    pub fn new(cloud: Arc<dyn Cloud>, scan_interval: Duration) -> CloudView {
        let access = Arc::new(Access { cloud, locks: Mutex::default() });
        let (groups, busy, looked_at) = Default::default();
        CloudView {
            access,
            groups,
            busy,
            error: None,
            looked_at,
            scan_interval,
            last_poll: None,
            is_polling: false,
            failures: 0,
        }
    }

    /// Whether AWS has answered for this group, even if only to say that there is none.
    pub fn has_seen(&self, group: &str) -> bool {
        self.looked_at.contains_key(group)
    }

    pub fn retain(&mut self, wanted: &BTreeSet<String>) {
        self.groups.retain(|name, _| wanted.contains(name));
        self.looked_at.retain(|name, _| wanted.contains(name));
        self.access.locks.lock().retain(|_, lock| Arc::strong_count(lock) > 1);
    }

    /// An answer that was overtaken, by a later one or by a write of ours, is dropped. Returns whether it is news.
    pub fn take(&mut self, look: Look) -> bool {
        if self.busy.contains(&look.name)
            || self.looked_at.get(&look.name).is_some_and(|latest| *latest > look.at)
        {
            return false;
        }
        let is_first = self.looked_at.insert(look.name.clone(), look.at).is_none();
        let is_news = is_first || self.groups.get(&look.name).map(|known| &**known) != look.found.as_ref();
        match look.found {
            Some(group) => self.groups.insert(look.name, Arc::new(group)),
            None => self.groups.remove(&look.name),
        };
        is_news
    }

    /// `None` while a poll is under way, or there is nothing to ask about.
    pub fn next_poll(&self, wanted: &BTreeSet<String>, in_flight: bool) -> Option<Instant> {
        let pause = match self.failures {
            0 if wanted.iter().any(|group| !self.has_seen(group)) => Duration::ZERO,
            0 if in_flight => FAST_POLL.min(self.scan_interval),
            0 => self.scan_interval,
            failures => (FAST_POLL * 2u32.pow(failures.min(7) - 1)).min(LONGEST_PAUSE),
        };
        (!self.is_polling && !wanted.is_empty())
            .then(|| self.last_poll.map_or_else(Instant::now, |last| last + pause))
    }

    /// `short` names the groups that wait for capacity, each with since when.
    pub fn poll(
        &mut self,
        wanted: &BTreeSet<String>,
        short: BTreeMap<String, Timestamp>,
    ) -> impl Future<Output = Poll> + use<> {
        self.is_polling = true;
        let (cloud, names, at) = (self.access.cloud.clone(), Vec::from_iter(wanted.clone()), Instant::now());
        async move {
            let mut found: BTreeMap<_, _> =
                cloud.describe(&names).await?.into_iter().map(|group| (group.name.clone(), group)).collect();
            let short = short
                .into_iter()
                .filter(|(name, _)| found.get(name).is_some_and(|group| group.desired > group.live_units()));
            let failures = join_all(short.map(|(name, since)| launch_failure(&*cloud, name, since))).await;
            let failures = failures.into_iter().flatten().collect();
            Ok((
                names.into_iter().map(|name| Look { found: found.remove(&name), name, at }).collect(),
                failures,
            ))
        }
    }

    /// Returns whether anything has changed, and the launches that have failed.
    pub fn polled(&mut self, poll: Poll) -> (bool, Vec<(String, LaunchFailure)>) {
        let mut has_changed = self.error.as_ref() != poll.as_ref().err();
        (self.is_polling, self.last_poll, self.error) =
            (false, Some(Instant::now()), poll.as_ref().err().cloned());
        self.failures = if poll.is_ok() { 0 } else { self.failures + 1 };
        let (looks, failures) = poll.unwrap_or_default();
        looks.into_iter().for_each(|look| has_changed |= self.take(look));
        (has_changed, failures)
    }
}

/// Without an answer a failure is still seen, at a later poll or when the provision time runs out.
async fn launch_failure(
    cloud: &dyn Cloud,
    group: String,
    since: Timestamp,
) -> Option<(String, LaunchFailure)> {
    match tokio::time::timeout(ACTIVITIES_LIMIT, cloud.launch_failure(&group, since)).await.ok()? {
        Ok(failure) => Some((group, failure?)),
        Err(error) => {
            tracing::debug!(group, "{error}");
            None
        }
    }
}
