//! `slipway preflight`: workloads that are yet to be applied count as waiting pods for a while.
//!
//! They are kept in memory only. The command asks again until it has its answer, so a new leader
//! learns of them within seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value as Json;
use slipway_agent::View;
use slipway_agent::wire::blueprint;
use slipway_api::pb::{self, PreflightState};
use slipway_core::gate::{Blueprint, Hold, Preview, Verdict};
use slipway_core::schema::Labels;
use slipway_core::text::{digest, printable, shorten};
use slipway_core::time::{Timestamp, after};
use tonic::Status;

/// Checks go on for this long after the last call, so that a command which timed out can be run again.
const LIFETIME: Duration = Duration::from_secs(3600);
const MAX_WORKLOADS: usize = 2000;

struct Entry {
    blueprint: Blueprint,
    namespace_labels: Labels,
    until: Timestamp,
}

/// By the digest of each object.
#[derive(Default)]
pub struct Preflights(BTreeMap<String, Entry>);

impl Preflights {
    /// The previews of the workloads that still wait. The others are forgotten.
    pub fn previews(&mut self, view: &View<'_>) -> Vec<Preview> {
        let mut previews = Vec::new();
        self.0.retain(|_, entry| {
            let Some(preview) = view.judge.preview(&entry.blueprint, &entry.namespace_labels) else {
                return false;
            };
            let waits = matches!(state(view, &preview), PreflightState::Waiting | PreflightState::Failed);
            let is_kept = waits && view.now < entry.until;
            if is_kept {
                previews.push(preview);
            }
            is_kept
        });
        previews
    }

    /// Takes all of the request's workloads, or none.
    pub fn answer(
        &mut self,
        view: &View<'_>,
        request: &pb::PreflightRequest,
    ) -> Result<pb::PreflightResponse, Status> {
        let default_namespace = if request.namespace.is_empty() { "default" } else { &request.namespace };
        let objects =
            request.objects.iter().map(|text| serde_json::from_str(text)).collect::<Result<Vec<Json>, _>>();
        let objects =
            objects.map_err(|error| Status::invalid_argument(format!("an object is not JSON: {error}")))?;
        let (mut response, mut entries) = (pb::PreflightResponse::default(), BTreeMap::new());
        for (index, object) in (0..).zip(&objects) {
            let namespace = object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty());
            let namespace = namespace.unwrap_or(default_namespace);
            let title = title(object, namespace);
            let invalid = |why: &str| Status::invalid_argument(format!("{title}: {}", printable(why)));
            let Some(blueprint) = blueprint(object, namespace).map_err(|why| invalid(&why))? else {
                continue;
            };
            let namespace_labels = labels_of_namespace(&objects, namespace);
            let Some(preview) = view.judge.preview(&blueprint, &namespace_labels) else { continue };
            let assessment = &preview.assessment;
            let identity = &assessment.lineage.identity;
            if identity.workload.is_empty() && !assessment.checks.is_empty() {
                return Err(invalid(
                    "its name is not known before it is made; annotate it with slipway.dev/workload",
                ));
            }
            let state = state(view, &preview);
            response.workloads.push(pb::PreflightWorkload {
                index,
                revision_id: if assessment.checks.is_empty() {
                    String::new()
                } else {
                    assessment.revision_id.clone()
                },
                workload: identity.workload.clone(),
                version: identity.version.clone(),
                state: state.into(),
                message: assessment.hold().map(|hold| shorten(&hold.to_string(), 2000)).unwrap_or_default(),
                object: title,
            });
            let entry = Entry { blueprint, namespace_labels, until: after(view.now, LIFETIME) };
            entries.insert(digest([namespace, &object.to_string()], 32), entry);
        }
        self.0.extend(entries);
        // One that is still being asked for comes back with the next call.
        while self.0.len() > MAX_WORKLOADS
            && let Some((oldest, _)) = self.0.iter().min_by_key(|(_, entry)| entry.until)
        {
            self.0.remove(&oldest.clone());
        }
        Ok(response)
    }
}

fn state(view: &View<'_>, preview: &Preview) -> PreflightState {
    match &preview.assessment.verdict {
        Verdict::Free => PreflightState::Free,
        Verdict::Released => PreflightState::Released,
        // The revision has no room for another owner, whose pods then start on its passes alone.
        Verdict::Passed if view.judge.grant(&preview.pod, &preview.assessment).is_none() => {
            PreflightState::Released
        }
        Verdict::Held(Hold::Failed { .. }) => PreflightState::Failed,
        Verdict::Passed | Verdict::Held(_) => PreflightState::Waiting,
    }
}

fn title(object: &Json, namespace: &str) -> String {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default();
    shorten(&printable(&format!("{} {namespace}/{name}", object["kind"].as_str().unwrap_or_default())), 400)
}

fn labels_of_namespace(objects: &[Json], name: &str) -> Labels {
    let namespace =
        objects.iter().find(|object| object["kind"] == "Namespace" && object["metadata"]["name"] == name);
    namespace.and_then(|object| Labels::deserialize(&object["metadata"]["labels"]).ok()).unwrap_or_default()
}
