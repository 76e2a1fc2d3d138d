//! What cannot do without the agents.

use std::fmt::Debug;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::{Api, ListParams};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use slipway_agent::shelf::kept_resources;
use slipway_api::pb::{AgentType, Kind};
use slipway_core::fleet::taints::UNPROVEN;
use slipway_core::gate::GATE;

use super::{Installation, list_all};

pub(super) async fn find(installation: &Installation) -> anyhow::Result<Vec<String>> {
    let search = Search { installation, schedulers: permit_schedulers(&installation.agents) };
    let mut found = Vec::new();
    found.extend(search.among(|it: Deployment| it.spec?.template.spec).await?);
    found.extend(search.among(|it: StatefulSet| it.spec?.template.spec).await?);
    found.extend(search.among(|it: DaemonSet| it.spec?.template.spec).await?);
    found.extend(search.among(|it: CronJob| it.spec?.job_template.spec?.template.spec).await?);
    found.extend(search.among(of_unfinished_job).await?);
    found.extend(search.among(of_lone_replica_set).await?);
    found.extend(search.among(of_waiting_pod).await?);

    let Installation { kube, namespace, .. } = installation;
    for group in
        kept_resources(kube, AgentType::Autoscaler, namespace, Kind::NodeGroup).await?.unwrap_or_default()
    {
        if group.json()["canary"].is_string() {
            let name = &group.meta().name;
            found.push(format!("NodeGroup {name} has its nodes proven; take {UNPROVEN} out of its launch template, and then its canary"));
        }
    }
    Ok(found)
}

fn permit_schedulers(agents: &[Deployment]) -> Vec<&str> {
    let pods = agents.iter().filter_map(|agent| agent.spec.as_ref()?.template.spec.as_ref());
    let arguments =
        pods.flat_map(|pod| &pod.containers).flat_map(|container| container.args.iter().flatten());
    let mut names = arguments.filter_map(|argument| argument.strip_prefix("--scheduler-name="));
    names.next().unwrap_or("slipway").split(',').collect()
}

fn of_unfinished_job(job: Job) -> Option<PodSpec> {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if conditions.any(|it| it.status == "True" && matches!(it.type_.as_str(), "Complete" | "Failed")) {
        return None;
    }
    job.spec?.template.spec
}

/// For a ReplicaSet that no Deployment owns, such as an Argo Rollout's.
fn of_lone_replica_set(set: ReplicaSet) -> Option<PodSpec> {
    if set.owner_references().iter().any(|owner| owner.kind == "Deployment")
        || set.spec.as_ref()?.replicas == Some(0)
    {
        return None;
    }
    set.spec?.template?.spec
}

/// For an unplaced pod with no owner. Its gate will be lifted, so only the scheduler that it names matters.
fn of_waiting_pod(pod: Pod) -> Option<PodSpec> {
    let has_owner = !pod.owner_references().is_empty();
    let spec = pod.spec.filter(|spec| spec.node_name.is_none() && !has_owner)?;
    Some(PodSpec { scheduling_gates: None, ..spec })
}

struct Search<'a> {
    installation: &'a Installation,
    schedulers: Vec<&'a str>,
}

impl Search<'_> {
    async fn among<K>(&self, template_of: fn(K) -> Option<PodSpec>) -> anyhow::Result<Vec<String>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        let describe = |object: K| {
            let title = format!("{} {}/{}", K::kind(&()), object.namespace()?, object.name_any());
            let pod = template_of(object)?;
            if let Some(name) = pod.scheduler_name.filter(|name| self.schedulers.contains(&name.as_str())) {
                return Some(format!("{title} has schedulerName: {name}; take that out"));
            }
            let is_gated = pod.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE);
            is_gated.then(|| format!("{title} has the scheduling gate {GATE} in its template; take that out"))
        };
        list_all(&Api::<K>::all(self.installation.kube.client()), ListParams::default(), describe).await
    }
}
