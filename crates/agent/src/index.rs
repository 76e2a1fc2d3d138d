//! Keeps a [`Cluster`] in step with the API server. Objects are reduced as they arrive and never
//! kept whole, and a relist updates the tables in place.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::anyhow;
use futures::StreamExt;
use kube::api::{Api, ApiResource, GroupVersionKind, ListParams};
use kube::runtime::watcher;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use slipway_core::cluster::{self, Cluster, KindAccess, OwnerRef};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, block_in_place};

pub use crate::feed::Feed;
use crate::feed::Step;
use crate::kubernetes::Kube;
use crate::wire::{self, Watched, Wire};

/// A page is in memory several times over while it is read, and the allocator keeps what it needed.
pub const PAGE_SIZE: u32 = 100;
/// A plan holds the index for as long as it takes. A task that has waited this long gives up its worker
/// thread, which the Lease and the health endpoint need.
const LONG_WAIT: std::time::Duration = std::time::Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Pods,
    Nodes,
    Namespaces,
    Controllers,
    PinnedTemplates,
    Budgets,
    Claims,
    Volumes,
    StorageClasses,
    AttachLimits,
    Attachments,
}

impl Table {
    pub const ALL: &[Table] = {
        use Table::*;
        &[
            Pods,
            Nodes,
            Namespaces,
            Controllers,
            PinnedTemplates,
            Budgets,
            Claims,
            Volumes,
            StorageClasses,
            AttachLimits,
            Attachments,
        ]
    };

    pub(crate) fn resources(self) -> Vec<ApiResource> {
        const STORAGE: &str = "storage.k8s.io";
        let kinds: &[(&str, &str)] = match self {
            Table::Pods => &[("", "Pod")],
            Table::Nodes => &[("", "Node")],
            Table::Namespaces => &[("", "Namespace")],
            Table::Controllers => &[
                ("apps", "Deployment"),
                ("apps", "ReplicaSet"),
                ("apps", "StatefulSet"),
                ("apps", "DaemonSet"),
                ("batch", "Job"),
                ("batch", "CronJob"),
                ("", "ReplicationController"),
            ],
            Table::PinnedTemplates => &[("apps", "ControllerRevision")],
            Table::Budgets => &[("policy", "PodDisruptionBudget")],
            Table::Claims => &[("", "PersistentVolumeClaim")],
            Table::Volumes => &[("", "PersistentVolume")],
            Table::StorageClasses => &[(STORAGE, "StorageClass")],
            Table::AttachLimits => &[(STORAGE, "CSINode")],
            Table::Attachments => &[(STORAGE, "VolumeAttachment")],
        };
        kinds
            .iter()
            .map(|(group, kind)| ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)))
            .collect()
    }
}

pub struct Index {
    cluster: RwLock<Cluster>,
    pub(crate) changes: watch::Sender<u64>,
    /// `Cluster::custom_kinds` has gained an entry.
    pub(crate) new_kinds: Notify,
    /// Watches that have not finished their first list.
    unsynced: AtomicUsize,
}

type TableOf<W> = fn(&mut Cluster) -> &mut cluster::Table<<W as Wire>::Reduced>;

impl Index {
    pub fn new(changes: watch::Sender<u64>) -> Arc<Index> {
        Arc::new(Index {
            cluster: RwLock::default(),
            changes,
            new_kinds: Notify::new(),
            unsynced: AtomicUsize::new(usize::MAX),
        })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Cluster> {
        self.cluster.try_read_for(LONG_WAIT).unwrap_or_else(|| block_in_place(|| self.cluster.read()))
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, Cluster> {
        self.cluster.try_write_for(LONG_WAIT).unwrap_or_else(|| block_in_place(|| self.cluster.write()))
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.load(Ordering::Acquire) == 0
    }

    pub(crate) fn follow_owner(&self, owner: &OwnerRef) {
        let Some(kind) = owner.custom_kind() else { return };
        if !self.read().custom_kinds.contains_key(&kind) {
            self.write().custom_kinds.entry(kind).or_insert(KindAccess::Pending(None));
            self.new_kinds.notify_one();
        }
    }

    /// Returns only if a watch ends, which it should not.
    pub async fn run(self: &Arc<Self>, kube: &Kube, tables: &[Table]) -> anyhow::Error {
        let all: Vec<_> = tables
            .iter()
            .flat_map(|&table| table.resources().into_iter().map(move |resource| (table, resource)))
            .collect();
        self.unsynced.store(all.len(), Ordering::Release);
        let mut watches = JoinSet::new();
        for (table, resource) in all {
            let (index, kube) = (self.clone(), kube.clone());
            match table {
                Table::Pods => watches.spawn(index.follow::<wire::Pod>(kube, resource, |c| &mut c.pods)),
                Table::Nodes => watches.spawn(index.follow::<wire::Node>(kube, resource, |c| &mut c.nodes)),
                Table::Namespaces => {
                    watches.spawn(index.follow::<wire::Namespace>(kube, resource, |c| &mut c.namespaces))
                }
                Table::Controllers if resource.kind == "DaemonSet" => {
                    watches.spawn(index.follow::<wire::DaemonSet>(kube, resource, |c| &mut c.controllers))
                }
                Table::Controllers => {
                    watches.spawn(index.follow::<wire::Controller>(kube, resource, |c| &mut c.controllers))
                }
                Table::PinnedTemplates => {
                    watches.spawn(
                        index.follow::<wire::PinnedTemplate>(kube, resource, |c| &mut c.controller_revisions),
                    )
                }
                Table::Budgets => {
                    watches.spawn(index.follow::<wire::Budget>(kube, resource, |c| &mut c.budgets))
                }
                Table::Claims => {
                    watches.spawn(index.follow::<wire::Claim>(kube, resource, |c| &mut c.claims))
                }
                Table::Volumes => {
                    watches.spawn(index.follow::<wire::Volume>(kube, resource, |c| &mut c.volumes))
                }
                Table::StorageClasses => {
                    watches
                        .spawn(index.follow::<wire::StorageClass>(kube, resource, |c| &mut c.storage_classes))
                }
                Table::AttachLimits => {
                    watches.spawn(index.follow::<wire::CsiNode>(kube, resource, |c| &mut c.attach_limits))
                }
                Table::Attachments => {
                    watches.spawn(index.follow::<wire::Attachment>(kube, resource, |c| &mut c.attachments))
                }
            };
        }
        if tables.contains(&Table::Controllers) {
            watches.spawn(crate::custom_owners::follow_all(self.clone(), kube.clone()));
        }
        anyhow!("a watch ended: {:?}", watches.join_next().await)
    }

    async fn follow<W: Wire>(self: Arc<Self>, kube: Kube, resource: ApiResource, table: TableOf<W>) {
        let api: Api<Watched<W>> = Api::all_with(kube.watch_client(), &resource);
        let mut events = kube.watch(api, ListParams::default(), &resource.plural);
        let (mut feed, mut has_synced) = (Feed::<W>::default(), false);
        while let Some(event) = events.next().await {
            let is_listed = match event {
                Ok(event) => self.take(event, &resource, &mut feed, table),
                Err(error) => {
                    tracing::warn!("cannot watch {}: {error}", resource.plural);
                    continue;
                }
            };
            if is_listed && !has_synced {
                has_synced = true;
                self.unsynced.fetch_sub(1, Ordering::AcqRel);
                self.changes.send_modify(|_| {});
            }
        }
    }

    /// Returns whether the event ends a list.
    pub(crate) fn take<W: Wire>(
        &self,
        mut event: watcher::Event<Watched<W>>,
        resource: &ApiResource,
        feed: &mut Feed<W>,
        table: TableOf<W>,
    ) -> bool {
        if let watcher::Event::Apply(object) | watcher::Event::InitApply(object) = &mut event
            && let Ok(wire) = &mut object.wire
        {
            wire.set_kind(resource);
        }
        let step = feed.prepare(event);
        // Before the object is in its table, so that it is never judged as if its owner named no checks.
        if let Step::Put(_, reduced) = &step
            && let Some(owner) = W::owner(reduced)
        {
            self.follow_owner(owner);
        }
        let is_listed = matches!(step, Step::Sweep);
        let change = feed.apply(step, table(&mut self.write()));
        if let Some(began_to_wait) = change {
            self.changes.send_modify(|waiting| *waiting += u64::from(began_to_wait));
        }
        is_listed
    }
}
