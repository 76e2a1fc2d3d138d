//! The admission webhook. It adds the scheduling gate to new pods, and objects to updates that would get
//! round a hold or turn one into an outage. It answers from memory: no writes, no server.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use kube::api::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use serde::Deserialize;
use serde_json::{Value, json};
use slipway_agent::Agent;
use slipway_agent::wire::{self, Interner, Wire};
use slipway_core::cluster::Pod;
use slipway_core::gate::{Blueprint, GATE, Hold, Objection, UnreadOwner, Update, lineage, pods_stopped};
use slipway_core::text::{printable, shorten};

/// A controller makes its first pod moments after it is made itself, often before our index has it.
const OWNER_WAIT: Duration = Duration::from_secs(1);
/// An API server may cut a longer warning short.
const MAX_WARNING_CHARS: usize = 256;
const UNSYNCED: &str = "the agent has no config or no view of the cluster yet";

pub fn routes(agent: Arc<Agent>) -> Router {
    Router::new().route("/mutate", post(mutate)).layer(DefaultBodyLimit::max(8 << 20)).with_state(agent)
}

type Review = AdmissionReview<DynamicObject>;
type Request = AdmissionRequest<DynamicObject>;

enum Answer {
    Allow,
    Patch(Value),
    Object(Objection),
}

async fn mutate(State(agent): State<Arc<Agent>>, Json(review): Json<Review>) -> Json<Review> {
    let request: Request = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let answer = match (&request.operation, request.kind.kind.as_str()) {
        (Operation::Create, "Pod") => admit_pod(&agent, &request).await,
        (Operation::Update, "Pod") => admit_image_change(&agent, &request),
        (Operation::Update, _) => Ok(admit_rollout(&agent, &request)),
        (Operation::Create | Operation::Delete | Operation::Connect, _) => Ok(Answer::Allow),
    };
    let response = answer.and_then(|answer| respond(&request, answer)).unwrap_or_else(|message| {
        let mut refusal = AdmissionResponse::from(&request).deny(printable(&message));
        refusal.result.code = 403;
        refusal
    });
    Json(response.into_review())
}

/// An error is a refusal.
fn respond(request: &Request, answer: Answer) -> Result<AdmissionResponse, String> {
    let mut response = AdmissionResponse::from(request);
    match answer {
        Answer::Allow => Ok(response),
        Answer::Patch(patch) => {
            let patch = serde_json::from_value(patch).map_err(|error| error.to_string())?;
            response.with_patch(patch).map_err(|error| error.to_string())
        }
        Answer::Object(Objection::Warn(message)) => {
            response.warnings = Some(vec![shorten(&printable(&message), MAX_WARNING_CHARS)]);
            Ok(response)
        }
        Answer::Object(objection) => Err(objection.to_string()),
    }
}

/// `object` is the request's new or old one.
fn read_pod(request: &Request, object: &Option<DynamicObject>) -> Result<Pod, String> {
    let mut pod = wire::Pod::deserialize(&json!(object))
        .map_err(|error| format!("Slipway cannot read the pod: {error}"))?;
    pod.metadata.namespace = request.namespace.clone().unwrap_or_default();
    Ok(pod.reduce(&mut Interner::default()))
}

fn admit_image_change(agent: &Agent, request: &Request) -> Result<Answer, String> {
    let (before, after) = (read_pod(request, &request.old_object)?, read_pod(request, &request.object)?);
    if before.containers == after.containers {
        return Ok(Answer::Allow);
    }
    if !agent.is_synced() {
        return Err(format!("an image cannot be changed in place now: {UNSYNCED}"));
    }
    let objection = agent.view(|view| view.judge.object_to_image_change(&before, &after));
    Ok(objection.map_or(Answer::Allow, Answer::Object))
}

/// Whatever cannot be told is allowed: its pods are judged when they are made.
fn admit_rollout(agent: &Agent, request: &Request) -> Answer {
    let (before, after) = (&json!(request.old_object), &json!(request.object));
    let stops = pods_stopped(before, after);
    if stops == 0 || !agent.is_synced() {
        return Answer::Allow;
    }
    let controller = |object| match wire::blueprint(object, request.namespace.as_deref()?) {
        Ok(Some(Blueprint::Controller(controller))) => Some(controller),
        _ => None,
    };
    let (Some(before), Some(after)) = (controller(before), controller(after)) else { return Answer::Allow };
    let objection = agent.view(|view| view.judge.object_to_update(&Update::new(before, after, stops)));
    objection.map_or(Answer::Allow, Answer::Object)
}

async fn admit_pod(agent: &Agent, request: &Request) -> Result<Answer, String> {
    let mut pod = read_pod(request, &request.object)?;
    let is_gated = pod.is_gated();
    // The permit hold needs no gate, and a static pod's mirror describes what already runs.
    let is_out_of_reach = agent.view(|view| {
        view.judge.is_exempt(&pod.namespace) || (view.judge.is_permit(&pod) && pod.node.is_none())
    });
    let is_from_kubelet =
        request.user_info.username.as_ref().is_some_and(|user| user.starts_with("system:node:"));
    if is_gated || is_out_of_reach || (pod.is_mirror() && is_from_kubelet) {
        return Ok(Answer::Allow);
    }
    let operation = match pod.scheduling_gates.is_empty() {
        true => json!({"op": "add", "path": "/spec/schedulingGates", "value": [{"name": GATE}]}),
        false => json!({"op": "add", "path": "/spec/schedulingGates/-", "value": {"name": GATE}}),
    };
    // Judged as if it had the gate: this call proves that the namespace is labelled, even if our index lags.
    pod.scheduling_gates.push(GATE.to_owned());
    match (hold(agent, &pod).await, &pod.node) {
        (None, _) => Ok(Answer::Allow),
        (Some(_), None) => Ok(Answer::Patch(json!([operation]))),
        (Some(hold), Some(_)) => Err(format!(
            "a pod that sets nodeName cannot be held, and this one has checks outstanding: {hold}. Use a node selector or affinity in place of nodeName"
        )),
    }
}

async fn hold(agent: &Agent, pod: &Pod) -> Option<Hold> {
    if !agent.is_synced() {
        return Some(Hold::Unknown(UNSYNCED.into()));
    }
    if let Some(owner) = &pod.owner {
        agent.follow_owner(owner);
    }
    let are_owners_known = || {
        let found = agent.view(|view| lineage(pod, view.cluster));
        found.is_ok_and(|lineage| !matches!(lineage.unread_owner, Some(UnreadOwner::Pending(_))))
    };
    tokio::time::timeout(OWNER_WAIT, agent.wait_until(are_owners_known)).await.ok();
    agent.view(|view| view.judge.assess(pod).hold().cloned())
}
