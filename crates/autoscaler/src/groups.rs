//! Reads of the Auto Scaling groups, and writes to them, which are made one at a time to each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use slipway_agent::Agent;
use slipway_api::trace::Span;
use slipway_core::autoscale::{Outcome, Poll, Reap, Reaping, Resize};
use slipway_core::cloud::{Cloud, CloudError, LaunchFailure, Look, ScalingGroup};
use slipway_core::ids::ScalingGroupName;
use slipway_core::time::{Timestamp, backoff};
use tokio::sync::OwnedMutexGuard;

use crate::{nodes, pause};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Every group's news waits this long at most for the activities of one.
const ACTIVITIES_LIMIT: Duration = Duration::from_secs(3);

pub struct Groups {
    pub cloud: Arc<dyn Cloud>,
    locks: Mutex<HashMap<ScalingGroupName, Arc<tokio::sync::Mutex<()>>>>,
}

impl Groups {
    pub fn new(cloud: Arc<dyn Cloud>) -> Groups {
        Groups { cloud, locks: Mutex::default() }
    }

    /// Held from the read that a write rests on until the write.
    pub async fn lock(&self, group: &ScalingGroupName) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(group.clone()).or_default().clone()
        };
        lock.lock_owned().await
    }

    /// Asks until AWS answers.
    pub async fn look(&self, group: &ScalingGroupName) -> Look {
        let mut failures = 0u32;
        loop {
            let asked_at = Instant::now();
            match self.cloud.refresh(group.as_str()).await {
                Ok(found) => return Look::new(group.clone(), asked_at, found),
                Err(error) => tracing::warn!(%group, "{error}"),
            }
            tokio::time::sleep(backoff(FIRST_PAUSE, LONGEST_PAUSE, failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    pub async fn poll(&self, poll: Poll) -> Outcome {
        let (names, asked_at) = (Vec::from_iter(poll.groups.iter().map(ToString::to_string)), Instant::now());
        let mut found: BTreeMap<_, _> = match self.cloud.describe(&names).await {
            Ok(groups) => {
                groups.into_iter().map(|group| (ScalingGroupName::new(&group.name), group)).collect()
            }
            Err(error) => return Outcome::PollFailed(error),
        };
        let is_short = |name| found.get(name).is_some_and(|group| group.desired > group.live_units());
        let short = poll.short_since.iter().filter(|(name, _)| is_short(*name));
        let failures = join_all(short.map(|(name, since)| self.launch_failure(name, *since))).await;
        let looks = poll.groups.iter().map(|name| Look::new(name.clone(), asked_at, found.remove(name)));
        Outcome::Polled { looks: looks.collect(), failures: failures.into_iter().flatten().collect() }
    }

    /// Without an answer a failure is still seen, at a later poll or when the provision time runs out.
    async fn launch_failure(
        &self,
        group: &ScalingGroupName,
        since: Timestamp,
    ) -> Option<(ScalingGroupName, LaunchFailure)> {
        let call = self.cloud.launch_failure(group.as_str(), since);
        match tokio::time::timeout(ACTIVITIES_LIMIT, call).await.ok()? {
            Ok(failure) => Some((group.clone(), failure?)),
            Err(error) => {
                tracing::debug!(%group, "{error}");
                None
            }
        }
    }

    pub async fn resize(&self, agent: &Agent, resize: Resize) -> Outcome {
        match self.set_desired(agent, &resize).await {
            Ok(group) => {
                let look = Look::new(resize.group.clone(), Instant::now(), Some(group));
                Outcome::Resized { resize, look, error: None }
            }
            Err(error) => {
                tracing::warn!(group = %resize.node_group, "cannot set the desired capacity to {}: {error}", resize.to);
                tokio::time::sleep(resize.pause_after_error).await;
                Outcome::Resized { look: self.look(&resize.group).await, resize, error: Some(error) }
            }
        }
    }

    async fn set_desired(&self, agent: &Agent, resize: &Resize) -> Result<ScalingGroup, CloudError> {
        let _turn = self.lock(&resize.group).await;
        let name = resize.group.as_str();
        let (live, lease, pauses) =
            tokio::join!(self.cloud.refresh(name), agent.confirm_lease(), pause::current(agent));
        let pauses = lease.and(pauses).map_err(|error| CloudError::Unknown(format!("{error:#}")))?;
        let resized = resize.check(live?, &pauses)?;
        let span = Span::new("SetDesiredCapacity", resize.trace)
            .with("group", name)
            .with("from", resize.from)
            .with("to", resize.to);
        let written = self.cloud.set_desired(name, resize.to).await;
        span.failed(written.as_ref().err()).emit();
        written.map(|()| resized)
    }

    pub async fn reap(&self, agent: &Agent, reap: Reap) -> Outcome {
        let _turn = self.lock(&reap.group).await;
        let reaping = self.terminate_stray(agent, &reap).await;
        if let Err(error) = &reaping {
            tracing::warn!(instance = %reap.instance, "cannot terminate: {error:#}");
        }
        let has_registered = matches!(reaping, Ok(Reaping::HasRegistered));
        Outcome::Reaped { look: self.look(&reap.group).await, reap, has_registered }
    }

    async fn terminate_stray(&self, agent: &Agent, reap: &Reap) -> anyhow::Result<Reaping> {
        let look = self.look(&reap.group).await;
        let pauses = pause::current(agent).await?;
        let nodes = nodes::of_instance(agent, reap.instance.as_str()).await?;
        let reaping = reap.check(look.found.as_ref(), &nodes, &pauses);
        if let Reaping::Terminate { raise_desired_to, decrement } = reaping {
            agent.confirm_lease().await?;
            anyhow::ensure!(agent.has_fresh_view(), "the view of the cluster has gone stale");
            if let Some(to) = raise_desired_to {
                self.cloud.set_desired(reap.group.as_str(), to).await?;
            }
            self.cloud.terminate(reap.instance.as_str(), decrement).await?;
        }
        Ok(reaping)
    }
}
