//! Groups that come from a ConfigMap, from flags or from tags. They are published to the server, and
//! return on the stream like any other.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use slipway_agent::kubernetes::explain;
use slipway_agent::watch::notify_of;
use slipway_agent::{Agent, Subject};
use slipway_api::convert::kind_number;
use slipway_api::pb;
use slipway_core::cloud::Cloud;
use slipway_core::import::{ListedGroup, read_settings};
use slipway_core::spec::Kind;
use tokio::sync::Notify;

use crate::Options;

/// One place that lists groups.
struct Source {
    name: String,
    /// What it lists now, or why it cannot be read.
    groups: Result<Vec<ListedGroup>, String>,
}

pub async fn publish(agent: &Agent, cloud: &dyn Cloud, options: &Options) -> Infallible {
    let watch = |name: &String| agent.kube.watch_one::<ConfigMap>(&agent.namespace, name);
    let edits = options.configmap.as_ref().map_or_else(|| futures::stream::pending().boxed(), watch);
    let edited = Notify::new();
    tokio::select! {
        never = notify_of(edits, &edited) => never,
        never = keep_published(agent, cloud, options, &edited) => never,
    }
}

async fn keep_published(agent: &Agent, cloud: &dyn Cloud, options: &Options, edited: &Notify) -> Infallible {
    let mut last_fault = None;
    loop {
        let mut sources =
            vec![Source { name: "the flag --nodes".to_owned(), groups: Ok(options.nodes.clone()) }];
        if let Some(name) = &options.configmap {
            let groups = read_configmap(agent, name, &mut last_fault).await;
            sources.push(Source { name: format!("the ConfigMap {}/{name}", agent.namespace), groups });
        }
        if !options.discovery.is_empty() {
            // The Auto Scaling group's own minimum holds anyway, and may be in other units than nodes.
            let listed = |found: Vec<_>| {
                found
                    .into_iter()
                    .map(|(name, max_size)| ListedGroup { name, min_size: 0, max_size })
                    .collect()
            };
            let groups =
                cloud.discover(&options.discovery).await.map(listed).map_err(|error| error.to_string());
            sources.push(Source { name: "tag discovery".to_owned(), groups });
        }
        let alerts = reconcile(agent, sources).await;
        agent.set_alerts("sources", alerts);

        let was_connected = agent.is_connected();
        tokio::select! {
            () = edited.notified() => {}
            () = tokio::time::sleep(options.scan_interval) => {}
            () = agent.wait_until(|| agent.is_connected() && !was_connected) => {}
        }
    }
}

async fn read_configmap(
    agent: &Agent,
    name: &str,
    last_fault: &mut Option<String>,
) -> Result<Vec<ListedGroup>, String> {
    let map = agent
        .kube
        .namespaced::<ConfigMap>(&agent.namespace)
        .get(name)
        .await
        .map_err(|error| format!("{:#}", explain(error)))?;
    let settings = map
        .data
        .as_ref()
        .and_then(|data| data.get("settings"))
        .ok_or_else(|| "it has no key named settings".to_owned());
    let groups = settings.and_then(|text| read_settings(text));
    let earlier_fault = std::mem::replace(last_fault, groups.as_ref().err().cloned());
    if let Err(why) = &groups
        && earlier_fault.as_ref() != Some(why)
    {
        let subject =
            Subject::new("v1", "ConfigMap", Some(&agent.namespace), name, map.metadata.uid.as_deref());
        agent.event(subject, true, "InvalidSettings", &format!("the last good groups stay in force: {why}"));
    }
    groups
}

/// Earlier sources win a group that several list. One that cannot be read keeps what it last said.
async fn reconcile(agent: &Agent, sources: Vec<Source>) -> Vec<pb::Alert> {
    let resource = |source: &str, name: &str, spec: serde_json::Value| pb::Resource {
        kind: kind_number(Kind::NodeGroup),
        metadata: Some(pb::Metadata {
            name: name.to_owned(),
            cluster: agent.scope.cluster.clone(),
            source: source.to_owned(),
            ..Default::default()
        }),
        spec_json: spec.to_string(),
        ..Default::default()
    };
    let stored: Vec<_> = agent.view(|view| {
        view.desired
            .resources(Kind::NodeGroup)
            .map(|found| resource(&found.meta().source, &found.meta().name, found.json()))
            .collect()
    });
    let (applied, published): (Vec<_>, Vec<_>) =
        stored.into_iter().partition(|found| found.meta().source.is_empty());
    let (mut wanted, mut alerts) = (Vec::new(), Vec::new());
    for Source { name: source, groups } in sources {
        match groups {
            Ok(groups) => {
                wanted.extend(groups.iter().map(|group| resource(&source, &group.name(), group.spec())))
            }
            Err(why) => {
                wanted.extend(published.iter().filter(|found| found.meta().source == source).cloned());
                alerts.push(pb::Alert::new(
                    source,
                    format!("cannot be read, so its last groups stay in force: {why}"),
                ));
            }
        }
    }
    // A group that already has an applied NodeGroup stays with it.
    let scaling_group = |resource: &pb::Resource| resource.json()["autoScalingGroup"].to_string();
    let mut taken: BTreeSet<String> = applied.iter().map(scaling_group).collect();
    wanted.retain(|resource| taken.insert(scaling_group(resource)));
    wanted.sort_by(|a, b| a.meta().name.cmp(&b.meta().name));

    let is_same = |(a, b): (&pb::Resource, &pb::Resource)| a.metadata == b.metadata && a.json() == b.json();
    if agent.is_connected()
        && (wanted.len() != published.len() || !wanted.iter().zip(&published).all(is_same))
    {
        let request = pb::PublishRequest { origin: Some(agent.origin.clone()), resources: wanted.clone() };
        match agent.server.agents().publish(request).await {
            Ok(response) => {
                for refusal in response.into_inner().refusals {
                    let Some(refused) = wanted.get(refusal.index as usize) else { continue };
                    let (meta, why) = (refused.meta(), refusal.reason);
                    alerts.push(pb::Alert::new(
                        &meta.source,
                        format!("the group {} is refused: {why}", meta.name),
                    ));
                }
            }
            Err(status) => alerts.push(pb::Alert::new(
                "sources",
                format!("cannot be published: {}", agent.server.describe(&status)),
            )),
        }
    }
    alerts
}
