//! Which changes a stream is sent.

use slipway_api::pb::{self, change::Change};
use slipway_core::gate::{ImageName, Revision, RevisionFilter};
use slipway_core::names;

use crate::error::{Error, Result};
use crate::store::Wanted;

pub enum Interest {
    Specs,
    Everything,
    Revisions(Wanted),
}

impl Interest {
    pub fn of(request: &pb::WatchRequest) -> Result<Interest> {
        match &request.only {
            Some(selector) => wanted(selector).map(Interest::Revisions),
            None if request.revisions => Ok(Interest::Everything),
            None => Ok(Interest::Specs),
        }
    }

    pub(super) fn covers(&self, change: &Change) -> bool {
        match (self, change) {
            (Interest::Everything, _) => true,
            (Interest::Specs, change) => matches!(change, Change::Resource(_) | Change::DeletedResource(_)),
            (Interest::Revisions(Wanted::Id(id)), Change::Revision(revision)) => revision.id == *id,
            (Interest::Revisions(Wanted::Named(name)), Change::Revision(revision)) => {
                name.matches(&Revision::from(revision.clone()).identity)
            }
            (Interest::Revisions(_), change) => matches!(change, Change::DeletedRevision(_)),
        }
    }
}

fn wanted(selector: &pb::RevisionSelector) -> Result<Wanted> {
    let pb::RevisionSelector { revision_id, namespace, workload, version, image } = selector;
    if !revision_id.is_empty() {
        if [namespace, workload, version, image].iter().any(|part| !part.is_empty()) {
            return Err(Error::field("only.revisionId", "give either this or a namespace"));
        }
        return Ok(Wanted::Id(revision_id.clone()));
    }
    names::namespace(namespace).map_err(|message| Error::field("only.namespace", message))?;
    let image = match image.as_str() {
        "" => None,
        text => Some(text.parse::<ImageName>().map_err(|message| Error::field("only.image", message))?),
    };
    Ok(Wanted::Named(RevisionFilter::new(namespace, workload, version, image)))
}
