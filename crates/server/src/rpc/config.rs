//! Reading and watching specs.

use std::sync::Arc;

use futures::StreamExt;
use slipway_api::{convert, pb};
use slipway_core::names;
use slipway_core::spec::{Key, Kind};
use tonic::Code;

use super::{Replies, while_allowed};
use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};
use crate::feed::{self, Interest, Item};
use crate::page::Page;
use crate::store::ResourceRow;

fn kind(number: i32) -> Result<Kind> {
    convert::kind(number)
        .ok_or_else(|| Error::field("kind", "give one of the kinds, such as KIND_NODE_GROUP"))
}

pub(super) fn key(caller: &Caller, cluster: &str, kind_number: i32, name: String) -> Result<Key> {
    let cluster = caller.cluster(cluster)?;
    names::object(&name).map_err(|message| Error::field("name", message))?;
    Ok(Key { cluster, kind: kind(kind_number)?, name })
}

pub(super) fn not_found(key: &Key) -> Error {
    Error::new(Code::NotFound, format!("there is no {key} in the cluster {}", key.cluster))
}

/// Fails for an object that one of the autoscaler's sources defines.
pub(super) fn owned_by_source(key: &Key, stored: &ResourceRow) -> Result<()> {
    match stored.source.as_str() {
        "" => Ok(()),
        source => {
            Err(Error::new(Code::FailedPrecondition, format!("{key} is owned by {source}; change it there")))
        }
    }
}

pub async fn get(app: Arc<App>, caller: Caller, request: pb::GetRequest) -> Result<pb::GetResponse> {
    let key = key(&caller, &request.cluster, request.kind, request.name)?;
    let row = app.store.resource(&key).await?.ok_or_else(|| not_found(&key))?;
    Ok(pb::GetResponse { resource: Some((&row).into()) })
}

pub async fn list(app: Arc<App>, caller: Caller, request: pb::ListRequest) -> Result<pb::ListResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let kind = (request.kind != 0).then(|| kind(request.kind)).transpose()?;
    let page = Page::new(request.page_size, &request.page_token)?;
    let (resources, next_page_token) = app.store.resources(&cluster, kind, &request.labels, &page).await?;
    Ok(pb::ListResponse { resources, next_page_token })
}

pub async fn history(
    app: Arc<App>,
    caller: Caller,
    request: pb::HistoryRequest,
) -> Result<pb::HistoryResponse> {
    let key = key(&caller, &request.cluster, request.kind, request.name)?;
    let (entries, next_page_token) =
        app.store.history(&key, &Page::new(request.page_size, &request.page_token)?).await?;
    if entries.is_empty() && request.page_token.is_empty() {
        return Err(not_found(&key));
    }
    Ok(pb::HistoryResponse { entries, next_page_token })
}

pub async fn list_changes(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListChangesRequest,
) -> Result<pb::ListChangesResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let kind = (request.kind != 0).then(|| kind(request.kind)).transpose()?;
    let page = Page::new(request.page_size, &request.page_token)?;
    let (changes, next_page_token) = app.store.changes(&cluster, kind, &request.name, &page).await?;
    Ok(pb::ListChangesResponse { changes, next_page_token })
}

pub async fn watch(
    app: Arc<App>,
    caller: Caller,
    request: pb::WatchRequest,
) -> Result<Replies<pb::WatchResponse>> {
    let cluster = caller.cluster(&request.cluster)?;
    let items = feed::subscribe(app.clone(), cluster, &request.cursor, Interest::of(&request)?)?;
    let responses = items.map(|item| match item? {
        Item::Update(update) => Ok(pb::WatchResponse { update: Some(update) }),
        Item::StoreChanged => Err(Error::new(
            Code::FailedPrecondition,
            "the store has been replaced or restored since this cursor; watch again without it",
        )),
    });
    Ok(while_allowed(app, caller, responses))
}
