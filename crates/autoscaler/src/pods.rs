//! Writes to pods, which release one from its ReplicaSet, give it back, or nominate a node for it.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1 as k8s;
use kube::api::{Patch, PatchParams};
use serde_json::{Value as Json, json};
use slipway_agent::Agent;
use slipway_agent::kubernetes::{explain, has_code};
use slipway_core::autoscale::{NOMINATOR, Nomination};
use slipway_core::cluster::Pod;
use slipway_core::drain::surge::PodEdit;

const NOMINATIONS_AT_ONCE: usize = 16;

/// The UID is a precondition. A pod that has gone needs no change.
pub async fn edit(agent: &Agent, pod: &Pod, edit: PodEdit) -> anyhow::Result<()> {
    agent.confirm_lease().await?;
    let map = |entries: Vec<(&str, Option<String>)>| {
        entries.into_iter().map(|(key, value)| (key, Json::from(value))).collect::<Json>()
    };
    let mut metadata =
        json!({"uid": &*pod.uid, "labels": map(edit.labels), "annotations": map(edit.annotations)});
    if let Some(owner) = edit.owner {
        metadata["ownerReferences"] = json!([{
            "apiVersion": &*owner.api_version,
            "kind": &*owner.kind,
            "name": &*owner.name,
            "uid": &*owner.uid,
            "controller": true,
        }]);
    }
    let pods = agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
    let patch = Patch::Strategic(json!({"metadata": metadata}));
    match pods.patch_metadata(&pod.name, &Default::default(), &patch).await {
        Err(error) if !has_code(&error, 404) => {
            Err(explain(error).context(format!("cannot change the pod {pod}")))
        }
        _ => Ok(()),
    }
}

pub async fn nominate(agent: &Agent, nominations: Vec<Nomination>) -> anyhow::Result<()> {
    agent.confirm_lease().await?;
    let nominations = futures::stream::iter(nominations).map(Ok);
    nominations
        .try_for_each_concurrent(NOMINATIONS_AT_ONCE, |nomination| nominate_one(agent, nomination))
        .await
}

/// The version is a precondition, since the scheduler may have bound or nominated the pod meanwhile.
async fn nominate_one(agent: &Agent, Nomination { pod, node, .. }: Nomination) -> anyhow::Result<()> {
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version}, "status": {"nominatedNodeName": &*node}});
    let as_us = PatchParams { field_manager: Some(NOMINATOR.to_owned()), ..PatchParams::default() };
    let pods = agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
    match pods.patch_status(&pod.name, &as_us, &Patch::Merge(patch)).await {
        Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => Err(explain(error)),
        _ => Ok(()),
    }
}
