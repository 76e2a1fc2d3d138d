//! `slipway preflight`.

use std::time::Duration;

use serde_json::Value as Json;
use slipway_agent::wire::blueprint;
use slipway_api::client::is_unreachable;
use slipway_api::mirror::is_transient;
use slipway_api::pb::{self, PreflightState};
use slipway_core::document::parse_manifests;
use slipway_core::schema::{MAX_PROBLEMS, infer_json};
use slipway_core::spec::objects_of;
use slipway_core::text::list;
use slipway_core::time::show;

use super::Session;
use super::files::documents_by;
use super::output::{note, say};
use crate::args::Files;
use crate::failure::{Exit, Failure, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Manifests {
    /// Those that are not released yet.
    workloads: Vec<Workload>,
    /// As JSON. Their labels decide which Gates apply.
    namespaces: Vec<String>,
}

struct Workload {
    json: String,
    /// What the agent last said of it. Until it has answered, every field is empty.
    seen: pb::PreflightWorkload,
}

pub async fn preflight(
    session: &Session,
    files: &Files,
    namespace: &str,
    timeout: Option<Duration>,
) -> Result {
    let mut manifests = read(files, namespace)?;
    let limit = timeout.unwrap_or(Duration::MAX);
    if let Ok(result) = tokio::time::timeout(limit, follow(session, &mut manifests, namespace)).await {
        return result;
    }
    let waiting: Vec<&str> =
        manifests.workloads.iter().map(|workload| workload.seen.object.as_str()).collect();
    let message = match waiting.contains(&"") {
        true => format!("the scheduler agent did not answer within {}", show(limit)),
        false => format!("not released within {}: {}", show(limit), list(&waiting, 10)),
    };
    Err(Failure::new(Exit::TimedOut, message))
}

fn read(files: &Files, namespace: &str) -> Result<Manifests> {
    let (documents, mut errors) = documents_by(files, parse_manifests);
    let mut manifests = Manifests::default();
    for (file, document) in &documents {
        for node in objects_of(document) {
            let object = infer_json(node);
            let place = format!("{file}:{}", node.line);
            let (Some(kind), Some(_)) = (object["kind"].as_str(), object["apiVersion"].as_str()) else {
                errors.push(format!("{place}: this is no Kubernetes object; it needs apiVersion and kind"));
                continue;
            };
            let title = format!("{kind} {}", object["metadata"]["name"].as_str().unwrap_or_default());
            match blueprint(&object, namespace) {
                Err(why) => errors.push(format!("{place}: {}: {why}", title.trim_end())),
                Ok(Some(_)) if !runs_in_a_rollout(&object) => {
                    note(format!("note: {title} is left out: Helm runs that hook at no install or upgrade"));
                }
                Ok(Some(_)) => {
                    manifests.workloads.push(Workload { json: object.to_string(), seen: Default::default() })
                }
                Ok(None) if kind == "Namespace" => manifests.namespaces.push(object.to_string()),
                Ok(None) if may_make_pods(&object) => {
                    note(format!("warning: {title} is left out: the pods of that kind cannot be foreseen"));
                }
                Ok(None) => {}
            }
        }
    }
    if errors.is_empty() && manifests.workloads.is_empty() {
        errors.push("the input holds no workload".into());
    }
    errors.truncate(MAX_PROBLEMS);
    if errors.is_empty() { Ok(manifests) } else { Err(Failure { exit: Exit::Invalid, lines: errors }) }
}

/// `helm template` also prints the pods of `helm test`, and the hooks for deletion.
fn runs_in_a_rollout(object: &Json) -> bool {
    let hooks = object["metadata"]["annotations"]["helm.sh/hook"].as_str();
    hooks.is_none_or(|hooks| hooks.contains("install") || hooks.contains("upgrade"))
}

fn may_make_pods(object: &Json) -> bool {
    object["spec"]["template"]["spec"]["containers"].is_array() || object["spec"]["workloadRef"].is_object()
}

/// Asks until nothing waits. Each call also tells a new leader of the workloads.
async fn follow(session: &Session, manifests: &mut Manifests, namespace: &str) -> Result {
    let mut rounds = 0;
    let mut has_reached_server = false;
    let mut last_trouble = String::new();
    loop {
        let workloads = manifests.workloads.iter().map(|workload| &workload.json);
        let request = pb::PreflightRequest {
            cluster: session.cluster.clone(),
            objects: workloads.chain(&manifests.namespaces).cloned().collect(),
            namespace: namespace.to_owned(),
        };
        match session.client.runs().preflight(request).await {
            Ok(response) => report_progress(response.into_inner(), &mut manifests.workloads)?,
            // As with `wait`, only a server that was never there ends it; an agent may come at any time.
            Err(status) if is_transient(&status) && (has_reached_server || !is_unreachable(&status)) => {
                let trouble = session.client.describe(&status);
                if trouble != last_trouble {
                    note(format!("still trying: {trouble}"));
                    last_trouble = trouble;
                }
            }
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                return Err(Failure::new(
                    Exit::Other,
                    "a preflight needs a later server and scheduler agent; upgrade both",
                ));
            }
            Err(status) => return Err(Failure::of(&session.client, &status)),
        }
        if manifests.workloads.is_empty() {
            return Ok(());
        }
        has_reached_server = true;
        tokio::time::sleep(slipway_core::time::backoff(FIRST_PAUSE, LONGEST_PAUSE, rounds)).await;
        rounds += 1;
    }
}

/// Says what is new, and keeps the workloads that still wait. It is an error if a check has failed.
fn report_progress(response: pb::PreflightResponse, workloads: &mut Vec<Workload>) -> Result {
    let mut failures = Vec::new();
    for seen in response.workloads {
        let Some(workload) = workloads.get_mut(seen.index as usize) else { continue };
        let pb::PreflightWorkload { object, revision_id, version, message, .. } = &seen;
        let title = match revision_id.is_empty() {
            true => object.clone(),
            false => format!("{object} (version {version}, revision {revision_id})"),
        };
        match seen.state() {
            PreflightState::Free => say(format!("{title} is held by no check"))?,
            PreflightState::Released => say(format!("{title} is released"))?,
            PreflightState::Failed => failures.push(format!("{title} is held: {message}")),
            _ if seen.message != workload.seen.message && !message.is_empty() => {
                note(format!("{title}: {message}"))
            }
            _ => {}
        }
        workload.seen = seen;
    }
    workloads
        .retain(|workload| !matches!(workload.seen.state(), PreflightState::Free | PreflightState::Released));
    if failures.is_empty() { Ok(()) } else { Err(Failure { exit: Exit::No, lines: failures }) }
}
