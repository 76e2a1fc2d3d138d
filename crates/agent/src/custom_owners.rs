//! Watches each kind of custom resource that turns out to own a pod or a controller.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures::TryStreamExt;
use kube::api::{Api, ListParams};
use kube::error::DiscoveryError;
use kube::runtime::watcher;
use slipway_core::cluster::{CustomKind, KindAccess};
use tokio::task::JoinSet;

use crate::index::{Feed, Index};
use crate::kubernetes::{Kube, explain, has_code};
use crate::watch::WatchError;
use crate::wire::{self, Watched};

const RETRY: Duration = Duration::from_secs(2);
/// How soon a new role or a new kind is noticed.
const RETRY_REFUSED: Duration = Duration::from_secs(15);

enum Failure {
    Refused(String),
    Other(anyhow::Error),
}

pub(crate) async fn follow_all(index: Arc<Index>, kube: Kube) {
    let (mut started, mut watches) = (BTreeSet::new(), JoinSet::new());
    loop {
        let wanted: Vec<CustomKind> = index.read().custom_kinds.keys().cloned().collect();
        for kind in wanted {
            if started.insert(kind.clone()) {
                watches.spawn(follow(index.clone(), kube.clone(), kind));
            }
        }
        tokio::select! {
            () = index.new_kinds.notified() => {}
            Some(_) = watches.join_next() => return,
        }
    }
}

async fn follow(index: Arc<Index>, kube: Kube, kind: CustomKind) {
    let (mut feed, mut is_first_try) = (Feed::default(), true);
    loop {
        let (access, pause) = match watch(&index, &kube, &kind, &mut feed).await {
            // A kind that has just been installed may not be in discovery yet.
            Failure::Refused(why) if is_first_try => (KindAccess::Pending(Some(why)), RETRY),
            Failure::Refused(why) => (KindAccess::Refused(why), RETRY_REFUSED),
            Failure::Other(error) => (KindAccess::Pending(Some(format!("{error:#}"))), RETRY),
        };
        is_first_try = false;
        // What was read earlier may no longer be true.
        if matches!(access, KindAccess::Refused(_)) {
            for event in [watcher::Event::Init, watcher::Event::InitDone] {
                let step = feed.prepare(event);
                feed.apply(step, &mut index.write().custom_owners);
            }
        }
        set_access(&index, &kind, access);
        tokio::time::sleep(pause).await;
    }
}

fn set_access(index: &Index, kind: &CustomKind, access: KindAccess) {
    if index.write().custom_kinds.insert(kind.clone(), access.clone()).as_ref() != Some(&access) {
        tracing::info!(group = &*kind.0, kind = &*kind.1, "access to a kind of owner: {access:?}");
        index.changes.send_modify(|_| {});
    }
}

/// Runs until the first error.
async fn watch(index: &Index, kube: &Kube, kind: &CustomKind, feed: &mut Feed<wire::CustomOwner>) -> Failure {
    let (group, name) = kind;
    let unserved = || Failure::Refused(format!("the API server serves no {name} in {group}"));
    let resource = match kube::discovery::group(&kube.client(), group).await {
        Ok(found) => {
            let resources = found.resources_by_stability().into_iter();
            match resources.map(|(resource, _)| resource).find(|resource| *resource.kind == **name) {
                Some(resource) => resource,
                None => return unserved(),
            }
        }
        Err(kube::Error::Discovery(DiscoveryError::MissingApiGroup(_))) => return unserved(),
        Err(error) if has_code(&error, 404) => return unserved(),
        Err(error) => return Failure::Other(explain(error)),
    };
    let api: Api<Watched<wire::CustomOwner>> = Api::all_with(kube.watch_client(), &resource);
    let mut events = kube.watch(api, ListParams::default(), &resource.plural);
    let error = loop {
        match events.try_next().await {
            Ok(Some(event)) => {
                if index.take(event, &resource, feed, |cluster| &mut cluster.custom_owners) {
                    set_access(index, kind, KindAccess::Listed);
                }
            }
            Ok(None) => return Failure::Other(anyhow!("the watch has ended")),
            Err(error) => break error,
        }
    };
    match error {
        WatchError::Api(error) => {
            if has_code(&error, 403) {
                return Failure::Refused(format!(
                    "the agents may not list and watch {}.{group}; add {group} to the chart's ownerApiGroups",
                    resource.plural
                ));
            }
            Failure::Other(explain(error))
        }
        other => Failure::Other(other.into()),
    }
}
