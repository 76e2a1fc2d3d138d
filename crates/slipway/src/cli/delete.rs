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
    let Delete { kind, name, files, recursive, ignore_not_found } = flags;
    if let Some((kind, name)) = kind.zip(name) {
        let key = Key { cluster: session.cluster.clone(), kind: Kind::from(kind), name };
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
    delete_all(session, keys.map(request_for).collect(), ignore_not_found).await
}

fn request_for(key: &Key) -> pb::DeleteRequest {
    pb::DeleteRequest {
        cluster: key.cluster.clone(),
        kind: kind_number(key.kind),
        name: key.name.clone(),
        resource_version: None,
    }
}

pub(super) async fn delete_all(
    session: &Session,
    objects: Vec<pb::DeleteRequest>,
    ignore_not_found: bool,
) -> Result {
    let mut deleted = Vec::new();
    if !objects.is_empty() {
        let request = pb::DeleteAllRequest { objects, ignore_not_found };
        deleted = session.reply(session.client.config().delete_all(request).await)?.deleted;
    }
    if deleted.is_empty() {
        note("there was nothing to delete");
    }
    deleted.iter().try_for_each(|resource| say(format!("{} deleted", title(resource))))
}
