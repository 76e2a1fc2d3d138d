//! A workload as it stands in a manifest or an admission request.

use serde::Deserialize;
use serde_json::{Value as Json, json};
use slipway_core::cluster::OwnerRef;
use slipway_core::gate::Blueprint;
use slipway_core::names;

use super::{Controller, Interner, Pod, Wire};

const ARGO_ROLLOUT: (&str, &str) = ("argoproj.io/v1alpha1", "Rollout");

/// What an object would make pods from. `None` for a kind that makes none, or none that can be foreseen.
pub fn blueprint(object: &Json, default_namespace: &str) -> Result<Option<Blueprint>, String> {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let kind = object["kind"].as_str().unwrap_or_default();
    let as_owner = OwnerRef { api_version: api_version.into(), kind: kind.into(), ..OwnerRef::default() };
    let is_pod = (api_version, kind) == ("v1", "Pod");
    let mut object = if is_pod || as_owner.is_watched() {
        object.clone()
    } else if (api_version, kind) == ARGO_ROLLOUT && object["spec"]["template"].is_object() {
        replica_set_of(object)
    } else {
        return Ok(None);
    };
    let Some(metadata) = object["metadata"].as_object_mut() else { return Err("it has no metadata".into()) };
    let given = metadata.get("namespace").and_then(Json::as_str).filter(|name| !name.is_empty());
    let namespace = given.unwrap_or(default_namespace).to_owned();
    names::namespace(&namespace)?;
    metadata.insert("namespace".into(), namespace.into());

    let interner = &mut Interner::default();
    let (blueprint, containers) = if is_pod {
        let pod = read::<Pod>(&object)?.reduce(interner);
        (Blueprint::Pod(pod.clone()), pod.containers)
    } else {
        let controller = read::<Controller>(&object)?.reduce(interner);
        let containers = controller.workload.as_ref().map(|workload| workload.template.containers.clone());
        (Blueprint::Controller(controller), containers.unwrap_or_default())
    };
    if containers.is_empty() || containers.iter().any(|container| container.image.is_empty()) {
        return Err("it needs at least one container, and each an image".into());
    }
    Ok(Some(blueprint))
}

fn read<'j, W: Deserialize<'j>>(object: &'j Json) -> Result<W, String> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| slipway_core::text::shorten(&error.to_string(), 300))
}

/// Argo Rollouts copies a Rollout's annotations to its ReplicaSets.
fn replica_set_of(rollout: &Json) -> Json {
    let (metadata, template) = (&rollout["metadata"], &rollout["spec"]["template"]);
    let (api_version, kind) = ARGO_ROLLOUT;
    let owner =
        json!({"apiVersion": api_version, "kind": kind, "name": metadata["name"], "controller": true});
    let mut set = json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {"ownerReferences": [owner], "namespace": metadata["namespace"]},
        "spec": {"template": template},
    });
    if metadata["annotations"].is_object() {
        set["metadata"]["annotations"] = metadata["annotations"].clone();
    }
    set
}
