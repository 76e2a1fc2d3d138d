//! Keeps each Canary's namespace and DaemonSet as specified, and removes those of a deleted one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, ListParams, Preconditions};
use kube::{Resource, ResourceExt};
use serde_json::{Value as Json, json};
use slipway_agent::kubernetes::{explain, has_code};
use slipway_agent::watch::notify_of;
use slipway_agent::{Agent, Subject, report_of, sleep_until};
use slipway_core::canary::{
    MADE_LABEL, NAME_LABEL, OWNER_LABEL, OWNER_VALUE, SELECTOR_ANNOTATIONS, daemon_set, drift, is_canary_pod,
    is_stuck,
};
use slipway_core::decision::{self, Action};
use slipway_core::spec::{CanarySpec, Kind};
use slipway_core::time::{Timestamp, Wake, after, backoff, elapsed};
use tokio::sync::{Notify, watch};

use crate::Problems;

const RETRY: Duration = Duration::from_secs(1);

/// What a pass over the objects depends on, apart from the objects themselves.
#[derive(PartialEq)]
struct Wanted {
    canaries: BTreeMap<String, Arc<CanarySpec>>,
    /// The Canaries whose specs cannot be read. Their objects are neither changed nor removed.
    unreadable: Vec<String>,
    /// The UID of each stuck pod, by the name of its Canary and its own.
    stuck: BTreeMap<(String, String), String>,
}

fn wanted(agent: &Agent) -> Wanted {
    agent.view(|view| {
        let config = &view.desired.config;
        let stuck = config.canaries.iter().flat_map(|(name, canary)| {
            let pods = view.cluster.pods.values().filter(|pod| {
                pod.unschedulable && is_canary_pod(pod, name, &canary.spec) && is_stuck(pod, &canary.spec)
            });
            pods.map(|pod| ((name.clone(), pod.name.clone()), pod.uid.to_string()))
        });
        Wanted {
            canaries: config
                .canaries
                .iter()
                .map(|(name, canary)| (name.clone(), canary.spec.clone()))
                .collect(),
            unreadable: config
                .rejected
                .keys()
                .filter(|(kind, _)| *kind == Kind::Canary)
                .map(|(_, name)| name.clone())
                .collect(),
            stuck: stuck.collect(),
        }
    })
}

pub async fn keep(agent: &Agent, own_image: Option<&str>, problems: watch::Sender<Problems>) -> Infallible {
    let client = agent.kube.watch_client();
    // An object that loses the label leaves the watch, which is an event too.
    let labelled = kube::api::ListParams::default().labels(NAME_LABEL);
    let daemon_sets =
        agent.kube.watch(Api::<DaemonSet>::all(client.clone()), labelled, "daemonsets").map(drop);
    let namespaces =
        agent.kube.watch(Api::<Namespace>::all(client), Default::default(), "namespaces").map(drop);
    let edited = Notify::new();
    tokio::select! {
        never = notify_of(futures::stream::select(daemon_sets, namespaces), &edited) => never,
        never = keep_placed(agent, own_image, problems, &edited) => never,
    }
}

async fn keep_placed(
    agent: &Agent,
    own_image: Option<&str>,
    problems: watch::Sender<Problems>,
    edited: &Notify,
) -> Infallible {
    let mut replaced = BTreeMap::new();
    loop {
        let current = wanted(agent);
        replaced.retain(|name, _| current.canaries.contains_key(name));
        let mut found = Problems::new();
        for (name, spec) in &current.canaries {
            let placed = match current.canaries.iter().find(|(_, other)| other.namespace == spec.namespace) {
                Some((first, other)) if other.namespace_node_selector != spec.namespace_node_selector => {
                    Err(anyhow::anyhow!(
                        "the Canary {first} gives the namespace {} another namespaceNodeSelector",
                        spec.namespace
                    ))
                }
                _ => place(agent, name, spec, own_image).await,
            };
            match placed {
                Ok(()) => replace_stuck(agent, name, spec, &current, &mut replaced).await,
                Err(error) => {
                    found.insert(name.clone(), format!("{error:#}"));
                }
            }
        }
        let is_clean = remove_unwanted(agent, &current)
            .await
            .inspect_err(|error| tracing::warn!("cannot remove a deleted Canary's objects: {error:#}"));
        let mut wake = Wake::default();
        if !found.is_empty() || !current.stuck.is_empty() || !matches!(is_clean, Ok(true)) {
            wake.at(after(Timestamp::now(), RETRY));
        }
        problems.send_if_modified(|known| std::mem::replace(known, found) != *known);
        let changed = async {
            let mut changes = agent.changes.subscribe();
            while wanted(agent) == current {
                changes.changed().await.ok();
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            () = edited.notified() => {}
            () = changed => {}
            () = sleep_until(wake) => {}
        }
    }
}

async fn place(agent: &Agent, name: &str, spec: &CanarySpec, own_image: Option<&str>) -> anyhow::Result<()> {
    let image = spec
        .image
        .as_deref()
        .or(own_image)
        .context("the spec names no image, and the agent does not know its own: give it --image")?;
    let annotations: Json =
        SELECTOR_ANNOTATIONS.iter().map(|key| (*key, spec.namespace_node_selector.as_str())).collect();
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": spec.namespace, "annotations": annotations}});
    let namespaces = Api::all_with(agent.kube.client(), &ApiResource::erase::<Namespace>(&()));
    converge(agent, name, &namespaces, &namespace, |_| true).await?;

    let daemon_sets =
        Api::namespaced_with(agent.kube.client(), &spec.namespace, &ApiResource::erase::<DaemonSet>(&()));
    // A selector cannot be changed, so it still tells whose the DaemonSet is after every label has been.
    converge(agent, name, &daemon_sets, &daemon_set(name, spec, image), |live| {
        live["spec"]["selector"]["matchLabels"][NAME_LABEL] == name
    })
    .await
}

/// Creates the object, or mends the fields that differ. A settled object is not written.
async fn converge(
    agent: &Agent,
    canary: &str,
    api: &Api<DynamicObject>,
    wanted: &Json,
    is_ours: impl Fn(&Json) -> bool,
) -> anyhow::Result<()> {
    let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
    let (kind, name) = (text(&wanted["kind"]), text(&wanted["metadata"]["name"]));
    let live = api.get_opt(&name).await.map_err(explain)?.map(serde_json::to_value).transpose()?;
    let (written, action, message) = match live {
        None => {
            let mut new: DynamicObject = serde_json::from_value(wanted.clone())?;
            if kind == "Namespace" {
                new.labels_mut().extend(
                    [(MADE_LABEL, "true"), (OWNER_LABEL, OWNER_VALUE)]
                        .map(|(key, value)| (key.to_owned(), value.to_owned())),
                );
            }
            (
                api.create(&Default::default(), &new).await,
                Action::Created,
                format!("created the {kind} {name}"),
            )
        }
        Some(live) if !is_ours(&live) => bail!("a {kind} named {name} exists that Slipway did not make"),
        Some(live) if !live["metadata"]["deletionTimestamp"].is_null() => {
            bail!("the {kind} {name} is being deleted, and will be made again")
        }
        Some(mut live) => match drift(wanted, &mut live).join(", ") {
            fields if fields.is_empty() => return Ok(()),
            fields => (
                api.replace(&name, &Default::default(), &serde_json::from_value(live)?).await,
                Action::Repaired,
                format!("set {fields} of the {kind} {name}"),
            ),
        },
    };
    let object = match written {
        // Somebody else wrote first, and the watch will say so.
        Err(error) if has_code(&error, 409) => return Ok(()),
        written => written.map_err(explain).with_context(|| format!("cannot write the {kind} {name}"))?,
    };
    let subject = Subject::new(
        &text(&wanted["apiVersion"]),
        &kind,
        object.meta().namespace.as_deref(),
        &name,
        object.meta().uid.as_deref(),
    );
    agent.event(subject, false, &action.to_string(), &message);
    agent.record(report_of(decision::Subject::Canary(canary.to_owned()), action, message));
    Ok(())
}

/// Spares a later object of the same name.
fn only_uid(uid: Option<String>) -> DeleteParams {
    DeleteParams {
        preconditions: Some(Preconditions { uid, resource_version: None }),
        ..DeleteParams::background()
    }
}

/// The rounds in which one Canary's stuck pods were deleted.
#[derive(Default)]
struct Rounds {
    last: Timestamp,
    /// How many have followed another within an hour.
    repeats: u32,
}

/// Some other admission plugin may add the selector to every new pod, so each round waits twice as long as the last.
async fn replace_stuck(
    agent: &Agent,
    canary: &str,
    spec: &CanarySpec,
    wanted: &Wanted,
    rounds: &mut BTreeMap<String, Rounds>,
) {
    let stuck: Vec<_> = wanted.stuck.iter().filter(|((of, _), _)| of == canary).collect();
    let rounds = rounds.entry(canary.to_owned()).or_default();
    let since_last = elapsed(rounds.last, Timestamp::now());
    if stuck.is_empty()
        || since_last < backoff(RETRY, Duration::from_secs(600), rounds.repeats)
        || !agent.has_fresh_view()
        || agent.confirm_lease().await.is_err()
    {
        return;
    }
    rounds.repeats = if since_last > Duration::from_secs(3600) { 0 } else { rounds.repeats + 1 };
    rounds.last = Timestamp::now();
    let pods = agent.kube.namespaced::<Pod>(&spec.namespace);
    for ((_, pod), uid) in stuck {
        if pods.delete(pod, &only_uid(Some(uid.clone()))).await.is_ok() {
            agent.record(report_of(
                decision::Subject::Canary(canary.to_string()),
                Action::ReplacePod,
                format!("the pod {pod} was stuck with an old node selector"),
            ));
        }
    }
}

/// Returns whether nothing is left to remove.
async fn remove_unwanted(agent: &Agent, wanted: &Wanted) -> anyhow::Result<bool> {
    let all = Api::<DaemonSet>::all(agent.kube.client())
        .list(&ListParams::default().labels(NAME_LABEL))
        .await
        .map_err(explain)?;
    let mut is_clean = true;
    for daemon_set in &all {
        let (name, namespace) = (daemon_set.name_any(), daemon_set.namespace().unwrap_or_default());
        let selected =
            daemon_set.spec.as_ref().and_then(|spec| spec.selector.match_labels.as_ref()?.get(NAME_LABEL));
        if selected == Some(&name)
            && !wanted.unreadable.contains(&name)
            && wanted.canaries.get(&name).is_none_or(|spec| spec.namespace != namespace)
        {
            agent.confirm_lease().await?;
            let daemon_sets = agent.kube.namespaced::<DaemonSet>(&namespace);
            if let Err(error) = daemon_sets.delete(&name, &only_uid(daemon_set.uid())).await {
                tracing::warn!("cannot remove the DaemonSet {namespace}/{name}: {:#}", explain(error));
                is_clean = false;
                continue;
            }
            agent.record(report_of(
                decision::Subject::Canary(name.to_string()),
                Action::Removed,
                format!("removed the DaemonSet {namespace}/{name}"),
            ));
        }
    }
    let namespaces = agent.kube.global::<Namespace>();
    for namespace in namespaces.list(&ListParams::default().labels(MADE_LABEL)).await.map_err(explain)? {
        let name = namespace.name_any();
        let is_wanted =
            wanted.canaries.values().any(|spec| spec.namespace == name) || !wanted.unreadable.is_empty();
        if !is_wanted && namespace.meta().deletion_timestamp.is_none() && !holds_others(agent, &name).await? {
            agent.confirm_lease().await?;
            is_clean &= namespaces.delete(&name, &only_uid(namespace.uid())).await.is_ok();
        }
    }
    Ok(is_clean)
}

/// Whether the namespace has a pod that is no canary. The index may not have heard of it yet.
async fn holds_others(agent: &Agent, namespace: &str) -> anyhow::Result<bool> {
    let others = ListParams::default().labels(&format!("!{NAME_LABEL}"));
    let found = agent.kube.namespaced::<Pod>(namespace).list_metadata(&others).await.map_err(explain)?;
    Ok(!found.items.is_empty())
}
