//! What the agents have put into the cluster, and no chart owns.

use std::fmt::Debug;

use anyhow::Context;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod};
use kube::api::{Api, DeleteParams, ListParams, Patch};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use slipway_agent::kubernetes::{Kube, NodeEdit, explain, has_code};
use slipway_agent::shelf::SHARD_LABEL;
use slipway_core::canary::{MADE_LABEL, NAME_LABEL, condition_type};
use slipway_core::cluster;
use slipway_core::drain::{self, Record};
use slipway_core::fleet::taints::{DRAINING, RETIRING, UNPROVEN};
use slipway_core::gate::NAMESPACE_LABEL;
use slipway_core::text::count;

use super::{Installation, list_all};

/// A later install would obey the bypass and the pause.
const CONFIG_MAPS: [&str; 6] = [
    "slipway-bypass",
    "slipway-pause",
    "slipway-autoscaler-memory",
    "slipway-scheduler-config",
    "slipway-autoscaler-config",
    "slipway-canary-config",
];
const LEASES: [&str; 5] = [
    "slipway-scheduler-agent",
    "slipway-autoscaler-agent",
    "slipway-canary-agent",
    "slipway-kube-scheduler",
    "slipway-bypass-scheduler",
];

pub(super) async fn remove(installation: &Installation, tell: impl Fn(String)) -> anyhow::Result<()> {
    let Installation { kube, namespace, .. } = installation;
    tell(format!("Unlabelled {}.", count(unlabel_namespaces(kube).await?, "namespace")));
    tell(format!("Took Slipway's taints and verdicts off {}.", count(clean_nodes(kube).await?, "node")));
    tell(format!("Deleted {}.", count(delete_canaries(kube).await?, "canary DaemonSet")));

    let maps = kube.namespaced::<ConfigMap>(namespace);
    let shards =
        list_all(&maps, ListParams::default().labels(SHARD_LABEL), |map| Some(map.name_any())).await?;
    for name in shards.iter().map(String::as_str).chain(CONFIG_MAPS) {
        delete(&maps, name).await?;
    }
    for name in LEASES {
        delete(&kube.namespaced::<Lease>(namespace), name).await?;
    }
    tell("Deleted the agents' state.".into());
    Ok(())
}

async fn delete<K>(api: &Api<K>, name: &str) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    match api.delete(name, &DeleteParams::background()).await {
        Err(error) if !has_code(&error, 404) => {
            Err(explain(error).context(format!("cannot delete the {} {name}", K::kind(&()))))
        }
        Ok(_) | Err(_) => Ok(()),
    }
}

async fn unlabel_namespaces(kube: &Kube) -> anyhow::Result<usize> {
    let api = kube.global::<Namespace>();
    let names =
        list_all(&api, ListParams::default().labels(NAMESPACE_LABEL), |it| Some(it.name_any())).await?;
    for name in &names {
        let patch = Patch::Merge(json!({"metadata": {"labels": {NAMESPACE_LABEL: null}}}));
        api.patch(name, &Default::default(), &patch)
            .await
            .map_err(explain)
            .with_context(|| format!("cannot unlabel {name}"))?;
    }
    Ok(names.len())
}

/// The drain's taint may be another autoscaler's, so it goes only with a record of ours.
fn without_our_marks(node: &cluster::Node) -> NodeEdit {
    let mut edit = NodeEdit { remove_taints: vec![UNPROVEN, RETIRING], ..Default::default() };
    if let Some(record) = Record::of(node) {
        edit.remove_taints.push(DRAINING);
        edit.annotations.push((drain::ANNOTATION, None));
        if record.added_label {
            edit.labels.push((drain::LOAD_BALANCER_LABEL, None));
        }
    }
    edit
}

async fn clean_nodes(kube: &Kube) -> anyhow::Result<usize> {
    let api = kube.global::<Node>();
    let marked = |node: Node| {
        let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let verdicts: Vec<String> = conditions
            .map(|it| it.type_.clone())
            .filter(|name| name.starts_with(&condition_type("")))
            .collect();
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let is_tainted = taints.any(|taint| [UNPROVEN, RETIRING].contains(&taint.key.as_str()));
        let is_draining = node.annotations().contains_key(drain::ANNOTATION);
        let named =
            cluster::Node { name: node.name_any().into(), uid: node.uid()?.into(), ..Default::default() };
        (is_tainted || is_draining || !verdicts.is_empty()).then_some((named, verdicts))
    };
    let nodes = list_all(&api, ListParams::default(), marked).await?;
    for (node, verdicts) in &nodes {
        let failure = || format!("cannot change the node {}", node.name);
        let exists = kube.edit_node(node, |live| Ok(without_our_marks(live))).await.with_context(failure)?;
        if exists && !verdicts.is_empty() {
            let removals: Vec<_> =
                verdicts.iter().map(|name| json!({"type": name, "$patch": "delete"})).collect();
            let patch = Patch::Strategic(json!({"status": {"conditions": removals}}));
            api.patch_status(&node.name, &Default::default(), &patch)
                .await
                .map_err(explain)
                .with_context(failure)?;
        }
    }
    Ok(nodes.len())
}

/// A namespace that was made for canaries goes too, unless something else has moved in.
async fn delete_canaries(kube: &Kube) -> anyhow::Result<usize> {
    let ours = |set: DaemonSet| {
        let selected = set.spec.as_ref()?.selector.match_labels.as_ref()?.get(NAME_LABEL)?;
        (*selected == set.name_any()).then_some((set.namespace()?, set.name_any()))
    };
    let sets = list_all(&Api::all(kube.client()), ListParams::default().labels(NAME_LABEL), ours).await?;
    for (namespace, name) in &sets {
        delete(&kube.namespaced::<DaemonSet>(namespace), name).await?;
    }
    let namespaces = kube.global::<Namespace>();
    let made = |it: Namespace| it.meta().deletion_timestamp.is_none().then(|| it.name_any());
    for name in list_all(&namespaces, ListParams::default().labels(MADE_LABEL), made).await? {
        let others = ListParams::default().labels(&format!("!{NAME_LABEL}"));
        if list_all(&kube.namespaced::<Pod>(&name), others, |_| Some(())).await?.is_empty() {
            delete(&namespaces, &name).await?;
        }
    }
    Ok(sets.len())
}
