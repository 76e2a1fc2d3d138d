//! One list of all that the autoscaler reads, for a command that watches nothing.

use anyhow::Context;
use kube::api::{Api, ApiResource, ListParams};
use kube::runtime::watcher::Event;
use slipway_core::cluster::{self, Cluster};

use crate::index::{Feed, Table};
use crate::kubernetes::{Kube, explain};
use crate::wire::{self, Watched, Wire};

const PAGE_SIZE: u32 = 500;

/// It leaves out what only the gate needs: ControllerRevisions and custom owners.
pub async fn read_cluster(kube: &Kube) -> anyhow::Result<Cluster> {
    let mut cluster = Cluster::default();
    for &table in Table::ALL {
        for resource in &table.resources() {
            match table {
                Table::Pods => list::<wire::Pod>(kube, resource, &mut cluster.pods).await,
                Table::Nodes => list::<wire::Node>(kube, resource, &mut cluster.nodes).await,
                Table::Namespaces => list::<wire::Namespace>(kube, resource, &mut cluster.namespaces).await,
                Table::Controllers if resource.kind == "DaemonSet" => {
                    list::<wire::DaemonSet>(kube, resource, &mut cluster.controllers).await
                }
                Table::Controllers => {
                    list::<wire::Controller>(kube, resource, &mut cluster.controllers).await
                }
                Table::PinnedTemplates => Ok(()),
                Table::Budgets => list::<wire::Budget>(kube, resource, &mut cluster.budgets).await,
                Table::Claims => list::<wire::Claim>(kube, resource, &mut cluster.claims).await,
                Table::Volumes => list::<wire::Volume>(kube, resource, &mut cluster.volumes).await,
                Table::StorageClasses => {
                    list::<wire::StorageClass>(kube, resource, &mut cluster.storage_classes).await
                }
                Table::AttachLimits => {
                    list::<wire::CsiNode>(kube, resource, &mut cluster.attach_limits).await
                }
                Table::Attachments => {
                    list::<wire::Attachment>(kube, resource, &mut cluster.attachments).await
                }
            }
            .with_context(|| format!("cannot list {}", resource.plural))?;
        }
    }
    Ok(cluster)
}

async fn list<W: Wire>(
    kube: &Kube,
    resource: &ApiResource,
    table: &mut cluster::Table<W::Reduced>,
) -> anyhow::Result<()> {
    let api: Api<Watched<W>> = Api::all_with(kube.client(), resource);
    let (mut feed, mut page) = (Feed::<W>::default(), ListParams::default().limit(PAGE_SIZE));
    loop {
        let list = api.list(&page).await.map_err(explain)?;
        for mut object in list.items {
            if let Ok(wire) = &mut object.wire {
                wire.set_kind(resource);
            }
            let step = feed.prepare(Event::Apply(object));
            feed.apply(step, table);
        }
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}
