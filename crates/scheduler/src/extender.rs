//! kube-scheduler's extender protocol. Its keys are in PascalCase.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_agent::wire::{self, Interner, Wire};
use slipway_core::cluster::Pod;

use crate::permit::Permits;

pub fn routes(permits: Arc<Permits>) -> Router {
    let routes = Router::new()
        .route("/bind", post(bind))
        .route("/filter", post(filter))
        .route("/preempt", post(preempt));
    routes.layer(DefaultBodyLimit::max(256 << 20)).with_state(permits)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

/// If the scheduler hangs up, this future is dropped and nothing is bound.
async fn bind(State(permits): State<Arc<Permits>>, Json(binding): Json<Binding>) -> Json<Value> {
    let bound = permits.bind(binding.pod_uid.into(), binding.node.into()).await;
    Json(json!({"Error": bound.err().unwrap_or_default()}))
}

fn pod_of(arguments: &Value) -> Result<Pod, String> {
    let pod = wire::Pod::deserialize(&arguments["Pod"])
        .map_err(|error| format!("the pod cannot be read: {error}"))?;
    Ok(pod.reduce(&mut Interner::default()))
}

/// A refusal is an error and not an empty list: the scheduler then retries by itself within seconds,
/// and the pod does not look Unschedulable, which would have it preempt and be scaled up for.
async fn filter(State(permits): State<Arc<Permits>>, Json(arguments): Json<Value>) -> Json<Value> {
    Json(match pod_of(&arguments).and_then(|pod| permits.may_reserve(&pod)) {
        Ok(()) => json!({"Nodes": arguments["Nodes"], "NodeNames": arguments["NodeNames"]}),
        Err(why) => json!({"Error": why}),
    })
}

async fn preempt(State(permits): State<Arc<Permits>>, Json(arguments): Json<Value>) -> Json<Value> {
    if !pod_of(&arguments).is_ok_and(|pod| permits.may_preempt(&pod)) {
        return Json(json!({"NodeNameToMetaVictims": {}}));
    }
    // Without nodeCacheCapable the victims come whole, and the reply must still name them by UID.
    let by_uid = |(node, victims): (&String, &Value)| {
        let pods: Vec<_> = victims["Pods"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|pod| json!({"UID": pod["metadata"]["uid"]}))
            .collect();
        (node.clone(), json!({"Pods": pods, "NumPDBViolations": victims["NumPDBViolations"]}))
    };
    let whole =
        arguments["NodeNameToVictims"].as_object().map(|nodes| nodes.iter().map(by_uid).collect::<Value>());
    Json(json!({"NodeNameToMetaVictims": whole.as_ref().unwrap_or(&arguments["NodeNameToMetaVictims"])}))
}
