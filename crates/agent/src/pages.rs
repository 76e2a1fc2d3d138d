//! Cuts the revisions into pages by age, so that keeping a change costs one page and not all of history.
//!
//! A revision's id says whether it begins a page. So every replica cuts at the same places, and a new
//! leader finds its pages written already.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use slipway_api::pb::{self, change::Change};
use slipway_core::gate::{Revision, Revisions};
use slipway_core::text::digest;
use slipway_core::time::Timestamp;

use crate::shelf::Shard;

/// The average, which makes a page about 50 KiB.
const PAGE_REVISIONS: u32 = 128;

/// Where a revision stands in the order of age.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    created_at: Timestamp,
    pub id: String,
}

impl Place {
    const FIRST: Place = Place { created_at: Timestamp::MIN, id: String::new() };

    pub fn of(revision: &Revision) -> Place {
        Place { created_at: revision.created_at, id: revision.id.clone() }
    }

    fn begins_a_page(&self) -> bool {
        u32::from_str_radix(&digest([&self.id], 4), 16).is_ok_and(|hash| hash % PAGE_REVISIONS == 0)
    }
}

pub(crate) struct Pages {
    places: BTreeSet<Place>,
    /// By the place at which each begins. The last is still growing, and has no shards.
    pages: BTreeMap<Place, Vec<Shard>>,
}

impl Default for Pages {
    fn default() -> Pages {
        Pages { places: BTreeSet::new(), pages: BTreeMap::from([(Place::FIRST, Vec::new())]) }
    }
}

impl Pages {
    /// Takes up the revisions that have come, changed or gone at these places.
    pub fn update(&mut self, changed: impl IntoIterator<Item = Place>, revisions: &Revisions) {
        let mut touched = BTreeSet::new();
        for place in changed {
            let exists = revisions.get(&place.id).is_some_and(|found| found.created_at == place.created_at);
            if exists {
                self.places.insert(place.clone());
            } else {
                self.places.remove(&place);
            }
            if place.begins_a_page() {
                // The page before it is cut short, or takes in what follows.
                touched.extend(self.pages.range(..&place).next_back().map(|(start, _)| start.clone()));
                if exists {
                    self.pages.entry(place.clone()).or_default();
                } else {
                    self.pages.remove(&place);
                }
            }
            touched.insert(place);
        }
        let starts: BTreeSet<Place> = touched.iter().map(|place| self.start_of_page(place)).collect();
        for start in starts {
            let shards = self.shards_of(&start, revisions);
            self.pages.insert(start, shards);
        }
    }

    fn start_of_page(&self, place: &Place) -> Place {
        self.pages.range(..=place).next_back().map_or(Place::FIRST, |(start, _)| start.clone())
    }

    fn shards_of(&self, start: &Place, revisions: &Revisions) -> Vec<Shard> {
        let Some((end, _)) = self.pages.range(start..).nth(1) else { return Vec::new() };
        let members = self.places.range(start..end).filter_map(|place| revisions.get(&place.id));
        let content: Vec<u8> = members.flat_map(|revision| encode(revision)).collect();
        Shard::split(&content)
    }

    /// Every page but the last.
    pub fn full(&self) -> Vec<&Shard> {
        self.pages.values().flatten().collect()
    }

    /// The revisions of the last page, by id.
    pub fn newest(&self, revisions: &Revisions) -> Vec<(String, Vec<u8>)> {
        let start = self.pages.keys().next_back().cloned().unwrap_or(Place::FIRST);
        let members = self.places.range(start..).filter_map(|place| revisions.get(&place.id));
        members.map(|revision| (revision.id.clone(), encode(revision))).collect()
    }
}

/// Encoded updates that are put end to end decode as one, with all their changes.
fn encode(revision: &Revision) -> Vec<u8> {
    let change = pb::Change { change: Some(Change::Revision(revision.into())) };
    pb::Update { changes: vec![change], ..Default::default() }.encode_to_vec()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use slipway_core::gate::Identity;

    use super::*;

    fn revision(number: i64) -> Revision {
        let identity = Identity { version: number.to_string(), ..Identity::default() };
        Revision::new("c", identity, Timestamp::from_second(number).unwrap())
    }

    fn history(count: i64) -> Revisions {
        (0..count).map(revision).map(|revision| (revision.id.clone(), Arc::new(revision))).collect()
    }

    fn cut(revisions: &Revisions) -> Pages {
        let mut pages = Pages::default();
        pages.update(revisions.values().map(|revision| Place::of(revision)), revisions);
        pages
    }

    fn digests(pages: &Pages) -> BTreeSet<String> {
        pages.full().into_iter().map(|shard| shard.digest.clone()).collect()
    }

    #[test]
    fn the_pages_hold_every_revision_once() {
        let revisions = history(2000);
        let pages = cut(&revisions);
        let full = pages.full().into_iter().flat_map(|shard| shard.content.clone());
        let bytes: Vec<u8> = full.chain(pages.newest(&revisions).into_iter().flat_map(|(_, b)| b)).collect();
        let changes = pb::Update::decode(bytes.as_slice()).unwrap().changes;
        let expected: Vec<_> = (0..2000).map(|n| Some(Change::Revision((&revision(n)).into()))).collect();
        assert_eq!(changes.into_iter().map(|change| change.change).collect::<Vec<_>>(), expected);
        assert!(pages.full().len() > 5);
    }

    #[test]
    fn a_change_rewrites_two_pages_at_most_and_a_new_leader_cuts_the_same_ones() {
        let mut revisions = history(1000);
        let mut pages = cut(&revisions);
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..3000 {
            let mut changed = revision(random.random_range(0..1500));
            changed.revocations = random.random_range(0..9);
            let place = Place::of(&changed);
            if random.random_bool(0.4) {
                revisions.remove(&changed.id);
            } else {
                revisions.insert(changed.id.clone(), Arc::new(changed));
            }
            let before = digests(&pages);
            pages.update([place], &revisions);
            assert!(digests(&pages).difference(&before).count() <= 2);
        }
        let afresh = cut(&revisions);
        assert_eq!(digests(&pages), digests(&afresh));
        assert_eq!(pages.newest(&revisions), afresh.newest(&revisions));
    }
}
