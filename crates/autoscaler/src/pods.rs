//! Writes to pods' metadata, which release a pod from its ReplicaSet and give it back.

use k8s_openapi::api::core::v1 as k8s;
use kube::api::Patch;
use serde_json::{Value as Json, json};
use slipway_agent::Agent;
use slipway_agent::kubernetes::{explain, has_code};
use slipway_core::cluster::Pod;
use slipway_core::drain::surge::PodEdit;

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
    match pods
        .patch_metadata(&pod.name, &Default::default(), &Patch::Strategic(json!({"metadata": metadata})))
        .await
    {
        Err(error) if !has_code(&error, 404) => {
            Err(explain(error).context(format!("cannot change the pod {pod}")))
        }
        _ => Ok(()),
    }
}
