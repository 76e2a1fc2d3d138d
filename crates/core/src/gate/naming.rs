//! Which revisions a person means.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::owner::{ANY_JOB, ANY_POD};
use super::{Identity, ImageName, Revision};

/// A revision by name, by image, or both. A part that is `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RevisionFilter {
    pub namespace: String,
    pub workload: Option<String>,
    pub version: Option<String>,
    pub image: Option<ImageName>,
}

impl RevisionFilter {
    /// Empty text stands for a part that is not given.
    pub fn new(namespace: &str, workload: &str, version: &str, image: Option<ImageName>) -> RevisionFilter {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        RevisionFilter {
            namespace: namespace.to_owned(),
            workload: given(workload),
            version: given(version),
            image,
        }
    }

    pub fn matches(&self, identity: &Identity) -> bool {
        self.namespace == identity.namespace
            && self.workload.as_ref().is_none_or(|workload| *workload == identity.workload)
            && self.version.as_ref().is_none_or(|version| *version == identity.version)
            && self.image.as_ref().is_none_or(|name| identity.images.iter().any(|image| name.matches(image)))
    }
}

impl fmt::Display for RevisionFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = self.namespace.clone();
        if let Some(workload) = &self.workload {
            name = format!("{name}/{workload}");
        }
        if let Some(version) = &self.version {
            name = format!("{name} {version}");
        }
        match &self.image {
            Some(image) => write!(f, "{image} in {name}"),
            None => f.write_str(&name),
        }
    }
}

/// Of several open revisions that a name fits, those that one verdict may go to. `None` if the giver
/// has to choose.
///
/// Under `revision: template` the same images are a revision for each template. A no goes to all of them.
/// A yes does only if each is another owner's, as a hook's and a Deployment's are.
pub fn for_one_verdict(mut revisions: Vec<Revision>, is_a_no: bool) -> Option<Vec<Revision>> {
    let first = revisions.first()?.identity.clone();
    if revisions.iter().any(|revision| revision.identity != first) {
        return None;
    }
    if is_a_no {
        return Some(revisions);
    }
    if revisions.iter().any(Revision::has_pods) {
        revisions.retain(Revision::has_pods);
    }
    let mut owners = BTreeSet::new();
    let are_apart =
        revisions.iter().flat_map(|revision| revision.owners.keys()).all(|owner| owners.insert(owner));
    are_apart.then_some(revisions)
}

/// Where the revisions of one workload name belong to different programs: each top owner with its newest
/// revision. Empty where the name is unambiguous. An owner that only moved to another repository is one.
pub fn rivals_for_name<'r>(
    revisions: impl IntoIterator<Item = &'r Revision>,
) -> Vec<(&'r str, &'r Revision)> {
    let mut newest: BTreeMap<_, &Revision> = BTreeMap::new();
    for revision in revisions {
        for owner in revision.owners.keys() {
            // These two keys stand for many owners, which only their images tell apart.
            let is_shared = [ANY_POD, ANY_JOB].contains(&owner.as_str());
            let key = (owner.as_str(), is_shared.then(|| revision.identity.repositories()));
            let known = newest.entry(key).or_insert(revision);
            if revision.created_at > known.created_at {
                *known = revision;
            }
        }
    }
    let mut repositories = newest.values().map(|revision| revision.identity.repositories());
    let first = repositories.next();
    if repositories.all(|others| Some(others) == first) {
        return Vec::new();
    }
    newest.into_iter().map(|((owner, _), revision)| (owner, revision)).collect()
}
