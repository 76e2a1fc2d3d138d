//! State kept in the cluster, in ConfigMaps that each stay under the object size limit.
//!
//! A head names its shards, and a shard is named after its content. New shards are written first
//! and the head last, so a writer killed at any point leaves the old state or the new one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, ListParams, ObjectMeta};
use prost::Message;
use slipway_api::pb::{self, AgentType};
use slipway_core::text::digest;

use crate::Agent;
use crate::kubernetes::{Kube, explain, has_code};

pub(crate) const CONFIG: &str = "config";
const FORMAT: &str = "1";
pub const SHARD_LABEL: &str = "slipway.dev/shard-of";
/// State up to this size lives in the head alone; beyond it, shards are about this large.
const TARGET_BYTES: usize = 256 << 10;
const MAX_SHARD_BYTES: usize = 768 << 10;
const DIGEST_CHARS: usize = 16;

pub struct Shelf {
    api: Api<ConfigMap>,
    name: String,
    cluster: String,
    /// `None` before the first read, and after a save that failed.
    head: Option<Head>,
    /// Whether shards may be left from a save that did not finish.
    may_have_strays: bool,
}

/// The head ConfigMap, as last read or written.
#[derive(Default)]
struct Head {
    /// `None` if there is no head yet.
    resource_version: Option<String>,
    shards: BTreeSet<String>,
}

pub(crate) struct Shard {
    pub digest: String,
    pub content: Vec<u8>,
}

impl Shard {
    /// As many as it takes to hold the content.
    pub fn split(content: &[u8]) -> Vec<Shard> {
        let shard = |chunk: &[u8]| Shard { digest: digest([chunk], DIGEST_CHARS), content: chunk.to_vec() };
        content.chunks(MAX_SHARD_BYTES).map(shard).collect()
    }
}

fn config_map(name: &str, content: &[u8]) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta { name: Some(name.to_owned()), ..Default::default() },
        binary_data: Some(BTreeMap::from([("content".to_owned(), ByteString(content.to_vec()))])),
        ..Default::default()
    }
}

fn content(map: &ConfigMap) -> &[u8] {
    map.binary_data.as_ref().and_then(|data| data.get("content")).map_or(&[], |bytes| &bytes.0)
}

fn field<'m>(map: &'m ConfigMap, key: &str) -> &'m str {
    map.data.as_ref().and_then(|data| data.get(key)).map_or("", String::as_str)
}

fn name(kind: AgentType, purpose: &str) -> String {
    format!("slipway-{}-{purpose}", kind.name())
}

/// Whether an agent has kept its config in the namespace, and so reads what is put there.
pub async fn has_run(kube: &Kube, kind: AgentType, namespace: &str) -> anyhow::Result<bool> {
    Ok(kube.config_map(namespace, &name(kind, CONFIG)).await?.is_some())
}

/// Every namespace in which an agent of this kind has kept its config.
pub async fn homes(kube: &Kube, kind: AgentType) -> anyhow::Result<Vec<String>> {
    let named = ListParams::default().fields(&format!("metadata.name={}", name(kind, CONFIG)));
    let found = Api::<ConfigMap>::all(kube.client()).list_metadata(&named).await.map_err(explain)?;
    Ok(found.into_iter().filter_map(|map| map.metadata.namespace).collect())
}

/// What an agent last kept, if there is something to read.
pub async fn try_peek(
    kube: &Kube,
    agent: AgentType,
    namespace: &str,
    purpose: &str,
) -> anyhow::Result<Option<Vec<u8>>> {
    let mut shelf = Shelf {
        api: kube.namespaced(namespace),
        name: name(agent, purpose),
        cluster: String::new(),
        head: None,
        may_have_strays: true,
    };
    let Some(head) = shelf.read_head().await? else { return Ok(None) };
    shelf.cluster = field(&head, "cluster").to_owned();
    shelf.load().await
}

/// The objects of one kind in the config that an agent last kept, if it has kept one.
pub async fn kept_resources(
    kube: &Kube,
    agent: AgentType,
    namespace: &str,
    kind: pb::Kind,
) -> anyhow::Result<Option<Vec<pb::Resource>>> {
    let bytes = try_peek(kube, agent, namespace, CONFIG).await?;
    let Some(kept) = bytes.and_then(|bytes| pb::Update::decode(bytes.as_slice()).ok()) else {
        return Ok(None);
    };
    let resources = kept.changes.into_iter().filter_map(|change| match change.change? {
        pb::change::Change::Resource(resource) if resource.kind() == kind => Some(resource),
        _ => None,
    });
    Ok(Some(resources.collect()))
}

/// The names of the objects that [`kept_resources`] returns.
pub async fn kept_names(
    kube: &Kube,
    agent: AgentType,
    namespace: &str,
    kind: pb::Kind,
) -> Option<BTreeSet<String>> {
    let resources = kept_resources(kube, agent, namespace, kind).await.ok()??;
    Some(resources.into_iter().filter_map(|resource| Some(resource.metadata?.name)).collect())
}

impl Shelf {
    pub fn new(agent: &Agent, purpose: &str) -> Shelf {
        Shelf {
            api: agent.kube.namespaced(&agent.namespace),
            name: name(agent.origin.r#type(), purpose),
            cluster: agent.origin.cluster.clone(),
            head: None,
            may_have_strays: true,
        }
    }

    async fn read_head(&mut self) -> anyhow::Result<Option<ConfigMap>> {
        let head = self
            .api
            .get_opt(&self.name)
            .await
            .map_err(explain)
            .with_context(|| format!("cannot read the ConfigMap {}", self.name))?;
        let shards = head
            .iter()
            .flat_map(|head| field(head, "shards").split_whitespace())
            .map(str::to_owned)
            .collect();
        let resource_version = head.as_ref().and_then(|head| head.metadata.resource_version.clone());
        self.head = Some(Head { resource_version, shards });
        Ok(head)
    }

    /// All records, joined in no particular order. An error is worth another try.
    pub async fn load(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(head) = self.read_head().await? else { return Ok(None) };
        if field(&head, "format") != FORMAT || field(&head, "cluster") != self.cluster {
            tracing::warn!("the ConfigMap {} is of another format or cluster, and is not used", self.name);
            return Ok(None);
        }
        let mut bytes = content(&head).to_vec();
        for name in field(&head, "shards").split_whitespace() {
            let found = self.api.get_opt(name).await.map_err(explain)?;
            if let Some(shard) = &found
                && self.shard_name(&digest([content(shard)], DIGEST_CHARS)) == name
            {
                bytes.extend(content(shard));
                continue;
            }
            // A save deletes the shards that it replaces, so this is damage only if the head is unchanged.
            let latest = self.read_head().await?;
            if latest.is_none_or(|latest| latest.metadata.resource_version != head.metadata.resource_version)
            {
                bail!("{} changed while it was read", self.name);
            }
            tracing::warn!("the ConfigMap {name} is missing or changed, so {} is not used", self.name);
            self.head =
                Some(Head { resource_version: head.metadata.resource_version, shards: BTreeSet::new() });
            return Ok(None);
        }
        Ok(Some(bytes))
    }

    fn shard_name(&self, digest: &str) -> String {
        format!("{}-{digest}", self.name)
    }

    /// A record's key picks its shard, so a change rewrites only the shards that it touches.
    pub async fn save(&mut self, records: Vec<(String, Vec<u8>)>) -> anyhow::Result<()> {
        self.save_with(records, &[]).await
    }

    /// `more` are shards that the caller has cut for itself.
    pub(crate) async fn save_with(
        &mut self,
        mut records: Vec<(String, Vec<u8>)>,
        more: &[&Shard],
    ) -> anyhow::Result<()> {
        records.sort();
        let total_bytes: usize = records.iter().map(|(_, bytes)| bytes.len()).sum();
        let buckets = total_bytes.div_ceil(TARGET_BYTES).next_power_of_two();
        let mut contents = vec![Vec::new(); buckets];
        for (key, bytes) in records {
            let hash = if buckets == 1 { 0 } else { usize::from_str_radix(&digest([key], 6), 16)? };
            contents[hash % buckets].extend(bytes);
        }
        let inline = if buckets == 1 { contents.remove(0) } else { Vec::new() };
        let own: Vec<Shard> = contents.iter().flat_map(|bucket| Shard::split(bucket)).collect();
        let shards: Vec<&Shard> = own.iter().chain(more.iter().copied()).collect();

        if self.head.is_none() {
            self.may_have_strays = true;
            self.read_head().await?;
        }
        // A save that fails leaves `head` unknown.
        let Head { resource_version, shards: stored } = self.head.take().unwrap_or_default();
        let failed = |error| explain(error).context(format!("cannot write the ConfigMap {}", self.name));
        let mut names = Vec::new();
        for shard in shards {
            let name = self.shard_name(&shard.digest);
            if !stored.contains(&name) {
                self.write_shard(&name, &shard.content).await.map_err(failed)?;
            }
            names.push(name);
        }
        let written = self.write_head(resource_version, &inline, &names).await.map_err(failed)?;
        let names = BTreeSet::from_iter(names);
        self.head = Some(Head { resource_version: written.metadata.resource_version, shards: names.clone() });
        self.delete_unused(stored, &names).await;
        Ok(())
    }

    async fn write_shard(&self, name: &str, content: &[u8]) -> kube::Result<ConfigMap> {
        let mut shard = config_map(name, content);
        shard.metadata.labels = Some(BTreeMap::from([(SHARD_LABEL.to_owned(), self.name.clone())]));
        match self.api.create(&Default::default(), &shard).await {
            Err(error) if has_code(&error, 409) => self.api.replace(name, &Default::default(), &shard).await,
            created => created,
        }
    }

    async fn write_head(
        &self,
        resource_version: Option<String>,
        content: &[u8],
        shards: &[String],
    ) -> kube::Result<ConfigMap> {
        let mut head = config_map(&self.name, content);
        head.data = Some(BTreeMap::from([
            ("format".to_owned(), FORMAT.to_owned()),
            ("cluster".to_owned(), self.cluster.clone()),
            ("shards".to_owned(), shards.join("\n")),
        ]));
        head.metadata.resource_version = resource_version;
        match head.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &Default::default(), &head).await,
            None => self.api.create(&Default::default(), &head).await,
        }
    }

    /// A shard that cannot be deleted now goes at a later save.
    async fn delete_unused(&mut self, mut known: BTreeSet<String>, used: &BTreeSet<String>) {
        if self.may_have_strays && !(known.is_empty() && used.is_empty()) {
            let ours = ListParams::default().labels(&format!("{SHARD_LABEL}={}", self.name));
            if let Ok(all) = self.api.list_metadata(&ours).await {
                known.extend(all.into_iter().filter_map(|shard| shard.metadata.name));
                self.may_have_strays = false;
            }
        }
        for name in known.difference(used) {
            if let Err(error) = self.api.delete(name, &Default::default()).await {
                self.may_have_strays |= !has_code(&error, 404);
            }
        }
    }
}
