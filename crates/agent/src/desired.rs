//! What the server has said: specs, statuses and revisions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use slipway_api::convert::{self, kind_number};
use slipway_api::pb::{self, change::Change, status::Detail};
use slipway_core::config::Config;
use slipway_core::gate::momentary::CanaryHealth;
use slipway_core::gate::{Enforcements, Revision, RevisionIndex, Revisions};
use slipway_core::spec::Kind;
use slipway_core::time::Timestamp;

use crate::pages::Place;

/// A reader that is further behind than this many changes of revisions looks at them all.
const REMEMBERED_CHANGES: usize = 10_000;

struct Versions {
    latest: pb::Resource,
    /// The last version that could be read, while `latest` cannot.
    fallback: Option<pb::Resource>,
}

#[derive(Default)]
pub struct Desired {
    pub config: Config,
    pub revisions: Revisions,
    pub enforcements: Enforcements,
    pub canaries: BTreeMap<String, CanaryHealth>,
    pub gating_since: Option<Timestamp>,
    /// Rises with every change of content.
    pub generation: u64,
    pub(crate) cursor: String,
    pub(crate) store_revision: u64,
    /// By the number of the kind, which this agent may not know, and the name.
    resources: BTreeMap<(i32, String), Versions>,
    /// The latest changes of revisions, each with its generation.
    changes: VecDeque<(u64, Place)>,
    /// `changes` lacks none after this generation.
    changes_known_after: u64,
}

impl Desired {
    pub(crate) fn is_loaded(&self) -> bool {
        !self.cursor.is_empty()
    }

    pub fn status(&self, kind: Kind, name: &str) -> Option<&pb::Status> {
        self.resources.get(&(kind_number(kind), name.to_owned()))?.latest.status.as_ref()
    }

    pub fn resources(&self, kind: Kind) -> impl Iterator<Item = &pb::Resource> {
        self.resources
            .values()
            .map(|versions| &versions.latest)
            .filter(move |resource| resource.kind == kind_number(kind))
    }

    pub(crate) fn apply(&mut self, update: pb::Update) {
        let gating_since = convert::time(update.gating_since);
        if update.snapshot || !update.changes.is_empty() || gating_since != self.gating_since {
            self.generation += 1;
        }
        let changes: Vec<Change> = update.changes.into_iter().filter_map(|change| change.change).collect();
        if update.snapshot {
            let key = |change: &Change| {
                if let Change::Resource(resource) = change {
                    Some((resource.kind, resource.meta().name.clone()))
                } else {
                    None
                }
            };
            let kept: std::collections::BTreeSet<_> = changes.iter().filter_map(key).collect();
            let gone: Vec<_> = self.resources.keys().filter(|key| !kept.contains(key)).cloned().collect();
            for key in gone {
                self.remove(key);
            }
            self.revisions.clear();
            self.config.revision_index = None;
            self.changes.clear();
            self.changes_known_after = self.generation;
            self.enforcements.clear();
        }
        for change in changes {
            match change {
                Change::Resource(resource) => self.put(resource),
                Change::DeletedResource(resource) => {
                    self.remove((resource.kind, resource.meta().name.clone()))
                }
                Change::Revision(revision) => self.put_revision(revision.into()),
                Change::DeletedRevision(id) => self.remove_revision(&id),
                Change::Enforcement(record) => {
                    self.enforcements.insert(record.namespace.clone(), record.into());
                }
                Change::DeletedEnforcement(namespace) => {
                    self.enforcements.remove(&namespace);
                }
            }
        }
        self.cursor = update.cursor;
        self.store_revision = update.store_revision;
        self.gating_since = gating_since;
    }

    fn put_revision(&mut self, revision: Revision) {
        self.remove_revision(&revision.id);
        self.index().insert(&revision);
        self.note_change(&revision);
        self.revisions.insert(revision.id.clone(), Arc::new(revision));
    }

    fn remove_revision(&mut self, id: &str) {
        if let Some(revision) = self.revisions.remove(id) {
            self.index().remove(&revision);
            self.note_change(&revision);
        }
    }

    fn index(&mut self) -> &mut RevisionIndex {
        Arc::make_mut(self.config.revision_index.get_or_insert_default())
    }

    fn note_change(&mut self, revision: &Revision) {
        self.changes.push_back((self.generation, Place::of(revision)));
        if self.changes.len() > REMEMBERED_CHANGES
            && let Some((generation, _)) = self.changes.pop_front()
        {
            self.changes_known_after = generation;
        }
    }

    /// The ids of the revisions that have come, changed or gone since a generation, if that is still known.
    pub fn changed_revisions(&self, since: u64) -> Option<Vec<&str>> {
        Some(self.changed_places(since)?.map(|place| place.id.as_str()).collect())
    }

    pub(crate) fn changed_places(&self, since: u64) -> Option<impl Iterator<Item = &Place>> {
        if since < self.changes_known_after {
            return None;
        }
        let first = self.changes.partition_point(|(generation, _)| *generation <= since);
        Some(self.changes.range(first..).map(|(_, place)| place))
    }

    fn put(&mut self, mut resource: pb::Resource) {
        resource.spec = None;
        let key = (resource.kind, resource.meta().name.clone());
        let kind = convert::kind(resource.kind);
        let was_readable = kind.is_some_and(|kind| self.config.rejection(kind, &key.1).is_none());
        let is_readable =
            kind.is_some_and(|kind| self.config.put(kind, &key.1, &resource.json(), resource.stamp()));
        if kind == Some(Kind::Canary) {
            self.canaries.remove(&key.1);
            if let Some(pb::Status { stale: false, detail: Some(Detail::Canary(status)), .. }) =
                &resource.status
            {
                self.canaries
                    .insert(key.1.clone(), CanaryHealth { healthy: status.ready, expected: status.expected });
            }
        }
        let fallback = match self.resources.remove(&key) {
            _ if is_readable => None,
            Some(previous) if was_readable => Some(previous.latest),
            Some(previous) => previous.fallback,
            None => None,
        };
        self.resources.insert(key, Versions { latest: resource, fallback });
    }

    fn remove(&mut self, key: (i32, String)) {
        self.resources.remove(&key);
        match convert::kind(key.0) {
            Some(Kind::Canary) => {
                self.canaries.remove(&key.1);
                self.config.remove(Kind::Canary, &key.1);
            }
            Some(kind) => self.config.remove(kind, &key.1),
            None => {}
        }
    }

    pub(crate) fn rejections(&self) -> Vec<pb::Rejection> {
        let rejection = |((kind, name), versions): (&(i32, String), &Versions)| {
            let reason = match convert::kind(*kind) {
                Some(kind) => slipway_core::text::shorten(&self.config.rejection(kind, name)?.reason, 500),
                None => "this agent does not know the kind".to_owned(),
            };
            Some(pb::Rejection {
                kind: *kind,
                name: name.clone(),
                resource_version: versions.latest.meta().resource_version(),
                reason,
            })
        };
        self.resources.iter().filter_map(rejection).take(500).collect()
    }

    /// Keyed updates which, merged and applied, give this state again but for its revisions.
    /// A fallback precedes its successor.
    pub(crate) fn export(&self) -> Vec<(String, pb::Update)> {
        let update = |changes: Vec<Change>| pb::Update {
            changes: changes.into_iter().map(|change| pb::Change { change: Some(change) }).collect(),
            ..Default::default()
        };
        let resources = self.resources.iter().map(|((kind, name), versions)| {
            let in_order = versions.fallback.iter().chain([&versions.latest]);
            (format!("{kind}/{name}"), update(in_order.cloned().map(Change::Resource).collect()))
        });
        let enforcements = self.enforcements.iter().map(|(namespace, record)| {
            (format!("namespace/{namespace}"), update(vec![Change::Enforcement(record.into())]))
        });
        let position = pb::Update {
            snapshot: true,
            changes: Vec::new(),
            cursor: self.cursor.clone(),
            store_revision: self.store_revision,
            gating_since: convert::timestamp(self.gating_since),
            traceparent: String::new(),
        };
        resources.chain(enforcements).chain([(String::new(), position)]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(snapshot: bool, ids: impl IntoIterator<Item = usize>) -> pb::Update {
        let change = |id: usize| pb::Change {
            change: Some(Change::Revision(pb::Revision { id: id.to_string(), ..Default::default() })),
        };
        pb::Update { snapshot, changes: ids.into_iter().map(change).collect(), ..Default::default() }
    }

    #[test]
    fn a_reader_gets_every_change_since_it_looked_or_is_told_to_look_at_all() {
        let mut desired = Desired::default();
        desired.apply(update(true, [1, 2]));
        assert_eq!(desired.changed_revisions(0), None);
        let looked = desired.generation;
        desired.apply(update(false, [3]));
        assert_eq!(desired.changed_revisions(looked), Some(vec!["3"]));

        desired.apply(update(false, 10..10 + REMEMBERED_CHANGES));
        assert_eq!(desired.changed_revisions(looked), None);
        assert_eq!(desired.changed_revisions(looked + 1).map(|ids| ids.len()), Some(REMEMBERED_CHANGES));
    }
}
