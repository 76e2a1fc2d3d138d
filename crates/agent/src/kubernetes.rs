//! Calls to the Kubernetes API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::{Api, ListParams, ObjectMeta, Patch};
use kube::runtime::watcher::Event;
use kube::{Client, Config, Resource};
use serde_json::{Value as Json, json};
use slipway_core::cluster::{Name, Node, Pod};
pub use slipway_core::node_change::NodeEdit;

use crate::index::Table;
use crate::transport;
use crate::watch::{Pulses, WatchError, watch};
use crate::wire::{self, Interner, Watched, Wire};

/// How long a connection is kept unused. An idle one may have died unnoticed, and costs its next call a
/// whole time-out, so these bound how long a run of such failures can last.
const CALLS_IDLE: Duration = Duration::from_secs(20);
const WATCHES_IDLE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Kube {
    /// Gives up after a while and never retries: a refused eviction must come back at once.
    calls: Client,
    watches: Client,
    pub(crate) pulses: Pulses,
}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// The API server's own message, without the dump that kube adds.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        // A load balancer in front of it may answer with no body.
        kube::Error::Api(status) if status.message.trim().is_empty() => {
            anyhow!("the Kubernetes API answered with HTTP {}", status.code)
        }
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => anyhow!("cannot reach the Kubernetes API: {}", anyhow::Error::new(other).root_cause()),
    }
}

impl Kube {
    pub async fn connect() -> anyhow::Result<Kube> {
        let config = Config::infer().await.map_err(|_| anyhow!("no Kubernetes cluster is configured: set KUBECONFIG to a readable kubeconfig, or run in a pod"))?;
        let patience = Some(Duration::from_secs(15));
        let mut calls = config.clone();
        (calls.connect_timeout, calls.read_timeout, calls.write_timeout) = (patience, patience, patience);
        // The time for which a connection lay idle is not taken from its next call.
        calls.reset_reader_on_write = true;
        let mut watches = config;
        watches.connect_timeout = patience;
        Ok(Kube {
            calls: transport::client(calls, CALLS_IDLE).context("the kubeconfig cannot be used")?,
            watches: transport::client(watches, WATCHES_IDLE)?,
            pulses: Pulses::default(),
        })
    }

    pub fn client(&self) -> Client {
        self.calls.clone()
    }

    /// For watches, which stay silent for longer than a call may.
    pub fn watch_client(&self) -> Client {
        self.watches.clone()
    }

    /// Lists and then watches, for ever. Give it an `Api` on [`Kube::watch_client`], and a name for alerts.
    pub fn watch<K>(
        &self,
        api: Api<K>,
        filter: ListParams,
        name: &str,
    ) -> BoxStream<'static, Result<Event<K>, WatchError>>
    where
        K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        watch(api, filter, name, &self.pulses)
    }

    /// An object, or `None` while there is none, at first and at every change.
    pub fn watch_one<K>(&self, namespace: &str, name: &str) -> BoxStream<'static, Option<K>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let title = format!("the {} {name}", K::kind(&()));
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let events = self.watch(Api::<K>::namespaced(self.watch_client(), namespace), named, &title);
        let mut listed = None;
        let version = move |event| {
            std::future::ready(match event {
                Ok(Event::Init) => {
                    listed = None;
                    None
                }
                Ok(Event::InitApply(object)) => {
                    listed = Some(object);
                    None
                }
                Ok(Event::InitDone) => Some(listed.take()),
                Ok(Event::Apply(object)) => Some(Some(object)),
                Ok(Event::Delete(_)) => Some(None),
                Err(error) => {
                    tracing::warn!("cannot watch {title}: {error}");
                    None
                }
            })
        };
        events.filter_map(version).boxed()
    }

    pub fn namespaced<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        namespace: &str,
    ) -> Api<K> {
        Api::namespaced(self.client(), namespace)
    }

    pub fn global<K: Resource<Scope = ClusterResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client())
    }

    pub(crate) async fn cluster_uid(&self) -> anyhow::Result<String> {
        let namespace = self
            .global::<k8s::Namespace>()
            .get("kube-system")
            .await
            .map_err(explain)
            .context("cannot read the namespace kube-system")?;
        Ok(namespace.metadata.uid.unwrap_or_default())
    }

    pub async fn config_map(&self, namespace: &str, name: &str) -> anyhow::Result<Option<k8s::ConfigMap>> {
        self.namespaced(namespace).get_opt(name).await.map_err(explain)
    }

    /// Merges `data` into a ConfigMap, which is made if there is none. A null removes its key.
    pub async fn edit_config_map(
        &self,
        namespace: &str,
        name: &str,
        data: Json,
    ) -> anyhow::Result<k8s::ConfigMap> {
        let maps = self.namespaced::<k8s::ConfigMap>(namespace);
        if self.config_map(namespace, name).await?.is_none() {
            let metadata = ObjectMeta { name: Some(name.into()), ..Default::default() };
            match maps.create(&Default::default(), &k8s::ConfigMap { metadata, ..Default::default() }).await {
                Err(error) if !has_code(&error, 409) => return Err(explain(error)),
                _ => {}
            }
        }
        maps.patch(name, &Default::default(), &Patch::Merge(json!({"data": data}))).await.map_err(explain)
    }

    /// Hands `take` the ConfigMap, or `None` while there is none, at first and at every change.
    pub async fn follow_config_map(
        &self,
        namespace: &str,
        name: &str,
        take: impl Fn(Option<k8s::ConfigMap>),
    ) -> Infallible {
        let mut versions = self.watch_one(namespace, name);
        while let Some(map) = versions.next().await {
            take(map);
        }
        std::future::pending().await
    }

    /// The pods on a node now, past any cache. One that cannot be read is an error, never left out.
    pub async fn pods_on(&self, node: &str) -> anyhow::Result<Vec<Arc<Pod>>> {
        let api: Api<Watched<wire::Pod>> = Api::all_with(self.client(), &Table::Pods.resources()[0]);
        let list = api
            .list(&ListParams::default().fields(&format!("spec.nodeName={node}")))
            .await
            .map_err(explain)?;
        let mut interner = Interner::default();
        let mut pods = Vec::with_capacity(list.items.len());
        for pod in list.items {
            let wire = pod.wire.map_err(|why| anyhow!("a pod cannot be read: {why}"))?;
            pods.push(Arc::new(wire.reduce(&mut interner)));
        }
        Ok(pods)
    }

    /// The nodes that exist now, past any cache, but for those whose UID `is_known`. Only the names of
    /// all are fetched, which in a large cluster is far less than the nodes.
    pub async fn other_nodes(&self, is_known: impl Fn(&Name) -> bool) -> anyhow::Result<Vec<Node>> {
        let (mut found, mut page) = (Vec::new(), ListParams::default().limit(500));
        loop {
            let list = self.global::<k8s::Node>().list_metadata(&page).await.map_err(explain)?;
            for metadata in list.items.into_iter().map(|node| node.metadata) {
                let (name, uid) = (metadata.name.unwrap_or_default(), metadata.uid.unwrap_or_default());
                let named = Node { name: name.into(), uid: uid.into(), ..Node::default() };
                if !is_known(&named.uid) {
                    found.extend(self.live_node(&named).await?.map(|(node, _)| node));
                }
            }
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(found);
            }
        }
    }

    /// The node as it is now, with its resource version. `None` once it has gone or been replaced.
    pub async fn live_node(&self, node: &Node) -> anyhow::Result<Option<(Node, LiveParts)>> {
        let api: Api<Watched<wire::Node>> = Api::all_with(self.client(), &Table::Nodes.resources()[0]);
        let Some(found) = api.get_opt(&node.name).await.map_err(explain)? else { return Ok(None) };
        let wire = found.wire.map_err(|why| anyhow!("the node {} cannot be read: {why}", node.name))?;
        let parts =
            LiveParts { resource_version: wire.meta().resource_version.clone(), taints: wire.raw_taints() };
        let live = wire.reduce(&mut Interner::default());
        Ok(if live.uid == node.uid { Some((live, parts)) } else { None })
    }

    /// Changes a node's taints, labels and annotations in one write that nobody else's can be lost to.
    /// `edit` sees the live node, and may be called again. Returns whether the node still exists.
    pub async fn edit_node(
        &self,
        node: &Node,
        mut edit: impl FnMut(&Node) -> anyhow::Result<NodeEdit>,
    ) -> anyhow::Result<bool> {
        for _ in 0..10 {
            let Some((live, parts)) = self.live_node(node).await? else { return Ok(false) };
            let NodeEdit { add_taint, remove_taints, labels, annotations } = edit(&live)?;
            let mut taints = parts.taints.clone();
            taints.retain(|taint| !remove_taints.iter().any(|key| taint["key"] == *key));
            if let Some(new) = add_taint
                && taints.iter().all(|taint| taint["key"] != new.key)
            {
                taints.push(json!(new));
            }
            if taints == parts.taints && labels.is_empty() && annotations.is_empty() {
                return Ok(true);
            }
            let map = |entries: Vec<(&str, Option<String>)>| {
                entries.into_iter().map(|(key, value)| (key, Json::from(value))).collect::<Json>()
            };
            let patch = json!({
                "metadata": {"resourceVersion": parts.resource_version, "labels": map(labels), "annotations": map(annotations)},
                "spec": {"taints": taints},
            });
            match self
                .global::<k8s::Node>()
                .patch_metadata(&node.name, &Default::default(), &Patch::Merge(patch))
                .await
            {
                Err(error) if has_code(&error, 409) => {}
                Err(error) if has_code(&error, 404) => return Ok(false),
                patched => return patched.map(|_| true).map_err(explain),
            }
        }
        bail!("the node {} keeps changing", node.name)
    }
}

/// What a write to a node needs, and the reduced [`Node`] does not keep.
pub struct LiveParts {
    resource_version: String,
    /// As they came, so that fields we do not read are written back.
    taints: Vec<Json>,
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_without_a_message_still_has_a_reason() {
        let status = kube::core::Status { code: 502, ..Default::default() };
        assert_eq!(
            super::explain(kube::Error::Api(status.into())).to_string(),
            "the Kubernetes API answered with HTTP 502"
        );
    }
}
