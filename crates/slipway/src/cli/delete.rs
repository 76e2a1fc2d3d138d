//! `slipway delete`.

use slipway_api::convert::kind_number;
use slipway_api::pb;
use slipway_core::spec::{Key, Kind};

use super::Session;
use super::apply::title;
use super::files::Input;
use super::output::{note, say};
use crate::args::{Delete, Files};
use crate::failure::{Exit, Result};

pub async fn delete(session: &Session, flags: Delete, cluster: Option<&str>) -> Result {
    let Delete { kind, name, files, recursive, ignore_not_found, dry_run } = flags;
    let all_of = |objects| pb::DeleteAllRequest { objects, ignore_not_found, dry_run };
    if let Some((kind, name)) = kind.zip(name) {
        let key = Key { cluster: session.cluster.clone(), kind: Kind::from(kind), name };
        if dry_run {
            return delete_all(session, all_of(vec![request_for(&key)])).await;
        }
        // `Delete` and not `DeleteAll`, which a server of Slipway 0.1 lacks. Only a dry run needs the latter.
        return match session.reply(session.client.config().delete(request_for(&key)).await) {
            Ok(_) => say(format!("{}/{} deleted", key.kind.as_str().to_lowercase(), key.name)),
            Err(failure) if failure.exit == Exit::NotFound && ignore_not_found => Ok(()),
            Err(failure) => Err(failure),
        };
    }
    let mut input = Input::read(&Files { files, recursive }, cluster)?;
    // Only the kind and the name are needed, so a spec that is no longer valid can still be deleted.
    for draft in input.drafts.iter_mut().filter(|draft| draft.manifest.is_some()) {
        draft
            .problems
            .retain(|problem| ["apiVersion", "metadata"].iter().any(|part| problem.path.starts_with(part)));
    }
    input.check()?;
    let keys = input.drafts.iter().filter_map(|draft| Some(&draft.manifest.as_ref()?.key));
    delete_all(session, all_of(keys.map(request_for).collect())).await
}

fn request_for(key: &Key) -> pb::DeleteRequest {
    pb::DeleteRequest {
        cluster: key.cluster.clone(),
        kind: kind_number(key.kind),
        name: key.name.clone(),
        resource_version: None,
    }
}

pub(super) async fn delete_all(session: &Session, request: pb::DeleteAllRequest) -> Result {
    let suffix = if request.dry_run { " (dry run)" } else { "" };
    let mut deleted = Vec::new();
    if !request.objects.is_empty() {
        deleted = session.reply(session.client.config().delete_all(request).await)?.deleted;
    }
    if deleted.is_empty() {
        note("there was nothing to delete");
    }
    deleted.iter().try_for_each(|resource| say(format!("{} deleted{suffix}", title(resource))))
}
