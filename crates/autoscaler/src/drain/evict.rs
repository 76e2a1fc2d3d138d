//! Empties the node through the Eviction API.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as k8s;
use serde_json::{Value, json};
use slipway_agent::Subject;
use slipway_agent::kubernetes::{explain, has_code};
use slipway_api::trace::Span;
use slipway_core::cluster::Pod;
use slipway_core::drain::{Blocker, EVICT_DAEMON, Fate, Reason, Record, Rules, Step};
use slipway_core::time::{Timestamp, after};

use super::{Drain, Ending, RETRY};

/// DaemonSet pods get their own grace period, but the node waits no longer than this for them.
const DAEMON_WAIT: Duration = Duration::from_secs(60);
/// How long a `delay-deletion` annotation may keep an emptied node.
const DELETION_DELAY: Duration = Duration::from_secs(120);

enum Eviction {
    Done,
    /// Worth another try, such as a budget that has no room just now.
    Later(String),
}

impl Drain {
    /// The node's pods, read from the API server and not from any cache, each with its fate.
    pub(super) async fn pods(&self) -> anyhow::Result<Vec<(Arc<Pod>, Fate)>> {
        let pods = self.agent.kube.pods_on(&self.node.name).await?;
        Ok(self.agent.view(|view| {
            let settings = view.desired.config.settings();
            let rules = Rules::new(&settings, &view.judge);
            pods.into_iter().map(|pod| (pod.clone(), rules.fate(&pod))).collect()
        }))
    }

    /// The workloads that have yet to leave, or the pod that ends the drain.
    pub(super) fn remaining(
        &self,
        pods: Vec<(Arc<Pod>, Fate)>,
        Record { reason, step, .. }: &Record,
    ) -> Result<Vec<(Arc<Pod>, Fate)>, Ending> {
        let pods: Vec<_> =
            pods.into_iter().filter(|(_, fate)| !matches!(fate, Fate::Daemon | Fate::Ignore(_))).collect();
        for (pod, fate) in &pods {
            match fate {
                Fate::Block(blocker @ Blocker::Protected(_)) => {
                    return Err(Ending::Failed(format!("the pod {pod} keeps the node: {blocker}")));
                }
                Fate::Await => {}
                _ if *reason == Reason::Unready => {}
                _ if reason.expects_empty() || !self.judged.contains(&pod.uid) => {
                    // It may be the replacement of one that was evicted, so the next try must wait.
                    let has_evicted = *step != Step::Settling && !reason.expects_empty();
                    let ending = if has_evicted { Ending::Failed } else { Ending::CalledOff };
                    return Err(ending(format!("the pod {pod} landed on the node")));
                }
                // A budget may have room again in a moment; the Eviction API has the last word on that.
                Fate::Block(Blocker::Budget(_)) => {}
                Fate::Block(blocker) if !reason.is_forced() => {
                    return Err(Ending::Failed(format!("the pod {pod} keeps the node: {blocker}")));
                }
                _ => {}
            }
        }
        Ok(if *reason == Reason::Unready { Vec::new() } else { pods })
    }

    /// Returns the PersistentVolumes of the pods that are to go.
    pub(super) async fn judge_again(&self, record: &Record) -> Result<Vec<String>, Ending> {
        let pods = self.remaining(self.pods().await?, record)?;
        let claims = pods.iter().flat_map(|(pod, _)| &pod.claims);
        Ok(self.agent.view(|view| {
            claims
                .filter_map(|claim| Some(view.cluster.claims.get(claim)?.volume.as_ref()?.to_string()))
                .collect()
        }))
    }

    pub(super) async fn evict_workloads(&self, record: &Record) -> Result<(), Ending> {
        loop {
            self.await_fresh_view().await?;
            let pods = self.remaining(self.pods().await?, record)?;
            if pods.is_empty() {
                return Ok(());
            }
            self.check_abort()?;
            self.agent.confirm_lease().await?;
            let staying = pods.iter().filter(|(_, fate)| *fate != Fate::Await);
            let results = futures::future::join_all(
                staying.map(|(pod, _)| async move { (pod, self.evict(pod).await) }),
            )
            .await;
            let refused = results.into_iter().find_map(|(pod, result)| {
                if let Eviction::Later(why) = result { Some((pod, why)) } else { None }
            });
            if let Some((pod, why)) = refused
                .filter(|_| Timestamp::now() >= after(record.since, self.settings().drain.max_eviction_time))
            {
                // The hard deadline is one of the two cases in which a node goes with pods on it.
                return if record.reason.is_forced() {
                    Ok(())
                } else {
                    Err(Ending::Failed(format!("the pod {pod} could not be evicted: {why}")))
                };
            }
            self.wait(after(Timestamp::now(), RETRY), || self.have_gone(&pods)).await?;
            tokio::time::sleep(RETRY / 10).await;
        }
    }

    fn have_gone(&self, pods: &[(Arc<Pod>, Fate)]) -> bool {
        self.agent.view(|view| pods.iter().all(|(pod, _)| !view.cluster.pods.contains_key(&pod.uid)))
    }

    /// The UID is a precondition, so that a StatefulSet's replacement of the same name is never hit.
    async fn evict(&self, pod: &Pod) -> Eviction {
        let grace = self
            .settings()
            .drain
            .max_grace_period
            .filter(|cap| *cap < pod.grace)
            .map(|cap| cap.as_secs().max(1));
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": &*pod.namespace},
            "deleteOptions": {"preconditions": {"uid": &*pod.uid}, "gracePeriodSeconds": grace},
        });
        let span = Span::new("evict", Some(self.span.context)).with("pod", pod);
        let pods = self.agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
        match pods.create_subresource::<_, Value>("eviction", &pod.name, &Default::default(), &eviction).await
        {
            Ok(_) => {
                span.emit();
                self.agent.event(
                    Subject::pod(pod),
                    false,
                    "ScaleDown",
                    &format!("evicted to drain the node {}", self.node.name),
                );
                Eviction::Done
            }
            Err(error) if has_code(&error, 404) || has_code(&error, 409) => Eviction::Done,
            Err(error) => Eviction::Later(format!("{:#}", explain(error))),
        }
    }

    pub(super) async fn await_detachment(&self, record: &Record) -> Result<(), Ending> {
        let is_ours = |attachment: &Arc<slipway_core::cluster::Attachment>| {
            attachment.node == self.node.name
                && record.volumes.iter().any(|volume| attachment.volume.as_deref() == Some(volume))
        };
        let timeout = self.settings().drain.volume_detach_timeout;
        self.wait(after(record.since, timeout), || {
            self.agent.view(|view| !view.cluster.attachments.values().any(is_ours))
        })
        .await?;
        let is_delayed = |node: &Arc<slipway_core::cluster::Node>| {
            node.annotations.keys().any(|key| key.starts_with("delay-deletion."))
        };
        self.wait(after(record.since, DELETION_DELAY), || {
            self.agent.view(|view| !view.cluster.nodes.get(&self.node.name).is_some_and(is_delayed))
        })
        .await
    }

    /// As in Cluster Autoscaler, those of a node that was empty are evicted only if they ask for it.
    pub(super) async fn evict_daemons(&self, record: &Record) -> Result<(), Ending> {
        self.await_fresh_view().await?;
        let mut pods = self.pods().await?;
        self.remaining(pods.clone(), record)?;
        let asks = |pod: &Pod| pod.annotation(EVICT_DAEMON) == Some("true");
        pods.retain(|(pod, fate)| *fate == Fate::Daemon && (!record.reason.expects_empty() || asks(pod)));
        if !pods.is_empty() {
            self.agent.confirm_lease().await?;
        }
        let results = futures::future::join_all(pods.iter().map(|(pod, _)| self.evict(pod))).await;
        let evicted: Vec<_> = pods
            .into_iter()
            .zip(results)
            .filter_map(|(pod, result)| matches!(result, Eviction::Done).then_some(pod))
            .collect();
        self.wait(after(Timestamp::now(), DAEMON_WAIT), || self.have_gone(&evicted)).await
    }
}
