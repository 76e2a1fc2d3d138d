//! Deleting specs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use slipway_api::pb;
use slipway_core::spec::{Key, MAX_OBJECTS_PER_CLUSTER, Stored, references};
use slipway_core::text::list;
use tonic::Code;

use super::apply::Current;
use super::config::{key, not_found, owned_by_source};
use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};

pub async fn delete(app: Arc<App>, caller: Caller, request: pb::DeleteRequest) -> Result<pb::DeleteResponse> {
    delete_all(app, caller, pb::DeleteAllRequest { objects: vec![request], ..Default::default() }).await?;
    Ok(pb::DeleteResponse {})
}

pub async fn delete_all(
    app: Arc<App>,
    caller: Caller,
    request: pb::DeleteAllRequest,
) -> Result<pb::DeleteAllResponse> {
    if !(1..=MAX_OBJECTS_PER_CLUSTER).contains(&request.objects.len()) {
        return Err(Error::field("objects", format!("give 1 to {MAX_OBJECTS_PER_CLUSTER} objects")));
    }
    let mut versions = BTreeMap::new();
    for object in request.objects {
        versions.insert(key(&caller, &object.cluster, object.kind, object.name)?, object.resource_version);
    }
    let clusters: BTreeSet<&str> = versions.keys().map(|key| key.cluster.as_str()).collect();
    let mut writer = app.store.write_all(&clusters).await?;
    let current = Current::load(&mut writer, clusters).await?;

    let mut going = BTreeSet::new();
    for (key, expected) in &versions {
        let stored = match current.0.get(key) {
            Some(stored) => stored,
            None if request.ignore_not_found => continue,
            None => return Err(not_found(key)),
        };
        owned_by_source(key, stored)?;
        if let Some(expected) = *expected
            && expected != stored.version()
        {
            let message = format!("{key} is at version {} and not {expected}", stored.version());
            return Err(Error::new(Code::Aborted, message));
        }
        going.insert(key.clone());
    }
    require_unused(&going, &current.specs_without(&going))?;
    let mut deleted = Vec::new();
    for key in &going {
        writer.delete(key, caller.name()).await?;
        deleted.push((&current.0[key]).into());
    }
    if !request.dry_run {
        writer.commit_traced(&caller.traceparent).await?;
    }
    Ok(pb::DeleteAllResponse { deleted })
}

/// Fails if an object that stays names one that goes.
pub(super) fn require_unused(going: &BTreeSet<Key>, staying: &Stored) -> Result<()> {
    let mut users: BTreeMap<Key, BTreeSet<String>> = BTreeMap::new();
    for (user, spec) in staying {
        for (_, kind, name) in references(user.kind, spec) {
            let target = Key { cluster: user.cluster.clone(), kind, name: name.to_owned() };
            if going.contains(&target) {
                users.entry(target).or_default().insert(user.to_string());
            }
        }
    }
    let Some((key, users)) = users.pop_first() else { return Ok(()) };
    let message = format!("{key} is named by {}; take it out there first", list(&Vec::from_iter(users), 10));
    Err(Error::new(Code::FailedPrecondition, message))
}
