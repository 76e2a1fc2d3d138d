//! Finds revisions by more than their id, so that judging a pod costs the same however many there have been.

use std::collections::{BTreeSet, HashMap};

use super::{Identity, Judge, Revision};

/// Revisions with the same key differ in their version alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct ImagesKey {
    namespace: String,
    workload: String,
    images: Vec<String>,
    template: String,
}

impl ImagesKey {
    fn new(identity: &Identity, template: &str) -> ImagesKey {
        ImagesKey {
            namespace: identity.namespace.clone(),
            workload: identity.workload.clone(),
            images: identity.images.clone(),
            template: template.to_owned(),
        }
    }
}

/// Its owner must tell it of every revision that comes, changes or goes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RevisionIndex {
    by_images: HashMap<ImagesKey, Vec<String>>,
    with_pods: BTreeSet<String>,
}

impl RevisionIndex {
    pub fn insert(&mut self, revision: &Revision) {
        let ids = self.by_images.entry(ImagesKey::new(&revision.identity, &revision.template)).or_default();
        if let Err(place) = ids.binary_search(&revision.id) {
            ids.insert(place, revision.id.clone());
        }
        if revision.has_pods() {
            self.with_pods.insert(revision.id.clone());
        } else {
            self.with_pods.remove(&revision.id);
        }
    }

    pub fn remove(&mut self, revision: &Revision) {
        let key = ImagesKey::new(&revision.identity, &revision.template);
        if let Some(ids) = self.by_images.get_mut(&key) {
            ids.retain(|id| *id != revision.id);
            if ids.is_empty() {
                self.by_images.remove(&key);
            }
        }
        self.with_pods.remove(&revision.id);
    }
}

impl<'a> Judge<'a> {
    /// The workload's revisions with these images and this template, under any version.
    pub(super) fn revisions_with_images(&self, identity: &Identity, template: &str) -> Vec<&'a Revision> {
        let key = ImagesKey::new(identity, template);
        match &self.config.revision_index {
            Some(index) => self.look_up(index.by_images.get(&key).into_iter().flatten()),
            None => self.search(|revision| ImagesKey::new(&revision.identity, &revision.template) == key),
        }
    }

    /// Those of which the store believes that an owner has pods.
    pub(super) fn revisions_with_pods(&self) -> Vec<&'a Revision> {
        match &self.config.revision_index {
            Some(index) => self.look_up(&index.with_pods),
            None => self.search(Revision::has_pods),
        }
    }

    fn look_up<'i>(&self, ids: impl IntoIterator<Item = &'i String>) -> Vec<&'a Revision> {
        ids.into_iter().filter_map(|id| self.revisions.get(id)).map(AsRef::as_ref).collect()
    }

    fn search(&self, is_wanted: impl Fn(&Revision) -> bool) -> Vec<&'a Revision> {
        self.revisions.values().map(AsRef::as_ref).filter(|revision| is_wanted(revision)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Timestamp;

    #[test]
    fn nothing_is_left_of_revisions_that_have_gone() {
        let mut index = RevisionIndex::default();
        let revisions = ["1", "2"].map(|version| {
            let identity = Identity { version: version.into(), ..Identity::default() };
            let mut revision = Revision::new("c", identity, Timestamp::UNIX_EPOCH);
            revision.owners.entry("Pod".into()).or_default().is_present = true;
            revision
        });
        for revision in revisions.iter().chain(&revisions) {
            index.insert(revision);
        }
        assert_eq!(index.by_images.values().flatten().count(), 2);
        for revision in &revisions {
            index.remove(revision);
        }
        assert_eq!(index, RevisionIndex::default());
    }
}
