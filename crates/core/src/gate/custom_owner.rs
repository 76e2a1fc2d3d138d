//! The custom resources among a pod's owners. They may name checks, and have no say in its revision.

use std::fmt;

use crate::cluster::{Cluster, Controller, KindAccess, OwnerRef};

/// Owner references can form a ring.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum UnreadOwner {
    /// It should be readable in a moment.
    Pending(String),
    /// It stays unreadable until someone acts.
    Refused(String),
}

impl fmt::Display for UnreadOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            UnreadOwner::Pending(why) | UnreadOwner::Refused(why) => f.write_str(why),
        }
    }
}

#[derive(Default)]
pub(super) struct CustomOwners<'a> {
    pub found: Vec<&'a Controller>,
    pub unread: Option<UnreadOwner>,
}

/// Walks up from a pod's top owner. `top` is the furthest of Kubernetes' own controllers seen so far.
pub(super) fn read<'a>(
    top_owner: Option<&'a OwnerRef>,
    top: Option<&'a Controller>,
    cluster: &'a Cluster,
) -> CustomOwners<'a> {
    let mut owners = CustomOwners::default();
    let mut next = match top {
        Some(controller) => controller.owner.as_deref(),
        None => top_owner,
    };
    for _ in 0..MAX_DEPTH {
        let Some(owner) = next else { break };
        // An owner in a manifest has no UID, and so nothing to look up.
        if owner.uid.is_empty() {
            break;
        }
        let Some(kind) = owner.custom_kind() else {
            next = cluster.controllers.get(&owner.uid).and_then(|controller| controller.owner.as_deref());
            continue;
        };
        if let Some(found) = cluster.custom_owners.get(&owner.uid) {
            owners.found.push(found);
            next = found.owner.as_deref();
            continue;
        }
        let cannot_read = |why| format!("its owner {owner} may name checks, and cannot be read: {why}");
        owners.unread = cluster.custom_kinds.get(&kind).map(|access| match access {
            KindAccess::Refused(why) => UnreadOwner::Refused(cannot_read(why)),
            KindAccess::Pending(Some(why)) => UnreadOwner::Pending(cannot_read(why)),
            KindAccess::Pending(None) | KindAccess::Listed => {
                UnreadOwner::Pending(format!("its {owner} is not known yet"))
            }
        });
        break;
    }
    owners
}
