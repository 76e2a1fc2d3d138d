//! Takes the agents out of a cluster so that no pod or node is left waiting for them. It needs only the
//! Kubernetes API. Every step may be repeated, so a run that was cut off is simply started again.

mod dependents;
mod leftovers;

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, ListParams, Patch};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use slipway_agent::kubernetes::{Kube, explain};
use slipway_autoscaler::pause;
use slipway_core::drain::ANNOTATION as DRAIN_ANNOTATION;
use slipway_core::text::{count, list};
use slipway_scheduler::bypass::Switch;
use tokio::time::Instant;

/// Selects the agents' Deployments and pods, by the labels that the chart gives them.
const AGENTS: &str = "app.kubernetes.io/part-of=slipway,app.kubernetes.io/name in (slipway-scheduler,slipway-autoscaler,slipway-canary)";
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(500);

#[non_exhaustive]
pub struct Installation {
    kube: Kube,
    pub namespace: String,
    agents: Vec<Deployment>,
}

/// Keeps only what `pick` makes of each object, so that a large cluster fits in memory.
async fn list_all<K, T>(
    api: &Api<K>,
    filter: ListParams,
    mut pick: impl FnMut(K) -> Option<T>,
) -> anyhow::Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let (mut picked, mut page) = (Vec::new(), filter.limit(500));
    loop {
        let listed = api
            .list(&page)
            .await
            .map_err(explain)
            .with_context(|| format!("cannot list {}", K::plural(&())))?;
        picked.extend(listed.items.into_iter().filter_map(&mut pick));
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(picked);
        }
    }
}

/// Waits until `look` names nothing.
async fn await_none(what: &str, look: impl AsyncFn() -> anyhow::Result<Vec<String>>) -> anyhow::Result<()> {
    let started = Instant::now();
    loop {
        let left = look().await?;
        if left.is_empty() {
            return Ok(());
        }
        if started.elapsed() > PATIENCE {
            bail!("{what} within {}s: {}", PATIENCE.as_secs(), list(&left, 5));
        }
        tokio::time::sleep(POLL).await;
    }
}

impl Installation {
    /// `None` if no namespace is given and no chart has installed an agent.
    pub async fn find(kube: Kube, namespace: Option<String>) -> anyhow::Result<Option<Installation>> {
        let agents =
            list_all(&Api::<Deployment>::all(kube.client()), ListParams::default().labels(AGENTS), Some)
                .await?;
        let installed = agents.first().and_then(ResourceExt::namespace);
        if let Some((given, installed)) = namespace.as_ref().zip(installed.as_ref())
            && given != installed
        {
            bail!("Slipway's agents are installed in {installed}, not in {given}");
        }
        Ok(namespace.or(installed).map(|namespace| Installation { kube, namespace, agents }))
    }

    /// The Helm release that has the agents.
    pub fn release(&self) -> Option<&str> {
        self.agents.first()?.annotations().get("meta.helm.sh/release-name").map(String::as_str)
    }

    /// What would be stranded, and only its owner can change.
    pub async fn dependents(&self) -> anyhow::Result<Vec<String>> {
        dependents::find(self).await
    }

    /// With `is_forced` it goes on even if the autoscaler does not finish what it has begun.
    pub async fn remove(&self, is_forced: bool, tell: impl Fn(String)) -> anyhow::Result<()> {
        let switch = Switch::find(self.kube.clone(), Some(self.namespace.clone()), &self.namespace).await?;
        pause::set(&self.kube, &self.namespace, None, true).await?;
        match await_none("the autoscaler has not finished", async || self.unfinished_work().await).await {
            Err(error) if is_forced => tell(format!("Going on, though {error}.")),
            finished => finished.context("scaling is paused, and nothing else has changed")?,
        }
        tell("Stopped scaling.".into());

        switch.record(true, "Slipway is being uninstalled".into()).await?;
        switch.suspend_admission(true).await?;
        tell(format!("Freed {}.", count(switch.free_pods().await?, "gated pod")));

        self.stop_agents().await?;
        tell(format!("Stopped {}.", count(self.agents.len(), "agent")));
        leftovers::remove(self, &tell).await
    }

    /// A pause undoes drains, and lets a fleet attach what it has launched.
    async fn unfinished_work(&self) -> anyhow::Result<Vec<String>> {
        let draining = |node: Node| {
            node.annotations()
                .contains_key(DRAIN_ANNOTATION)
                .then(|| format!("the drain of {}", node.name_any()))
        };
        let mut work = list_all(&self.kube.global(), ListParams::default(), draining).await?;
        match slipway_autoscaler::groups_with_launches(&self.kube, &self.namespace).await {
            Ok(groups) => work.extend(groups.iter().map(|group| format!("a launch for {group}"))),
            // A save may have come between two reads, so this is asked again like any other work.
            Err(error) => work.push(format!("perhaps a launch ({error:#})")),
        }
        Ok(work)
    }

    /// Agents that still ran would write their state again after it has been deleted.
    async fn stop_agents(&self) -> anyhow::Result<()> {
        let deployments = self.kube.namespaced::<Deployment>(&self.namespace);
        for name in self.agents.iter().map(ResourceExt::name_any) {
            let stopped = deployments
                .patch_scale(&name, &Default::default(), &Patch::Merge(json!({"spec": {"replicas": 0}})))
                .await;
            stopped.map_err(explain).with_context(|| format!("cannot stop {name}"))?;
        }
        let pods = self.kube.namespaced::<Pod>(&self.namespace);
        let running =
            |pod: Pod| (pod.status.as_ref()?.phase.as_deref() == Some("Running")).then(|| pod.name_any());
        await_none("these have not stopped", async || {
            list_all(&pods, ListParams::default().labels(AGENTS), running).await
        })
        .await
    }
}
