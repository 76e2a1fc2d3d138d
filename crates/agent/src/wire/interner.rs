//! Keeps one copy of each value that many objects have in common.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use slipway_core::cluster::{Condition, Container, Needs, OwnerRef};
use slipway_core::schema::Labels;

/// Lets the pods of one controller share all that they have in common.
#[derive(Default)]
pub struct Interner {
    pub(super) names: Pool<str>,
    pub(super) labels: Pool<Labels>,
    pub(super) owners: Pool<OwnerRef>,
    pub(super) containers: Pool<Vec<Container>>,
    pub(super) images: Pool<[String]>,
    pub(super) needs: Pool<Needs>,
    pub(super) conditions: Pool<Condition>,
}

pub(super) struct Pool<T: ?Sized> {
    values: HashSet<Arc<T>>,
    purge_at: usize,
}

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Pool { values: HashSet::new(), purge_at: 0 }
    }
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    pub fn share(&mut self, value: impl Into<Arc<T>>) -> Arc<T> {
        let value = value.into();
        if let Some(shared) = self.values.get(&value) {
            return shared.clone();
        }
        // Dropping unused values each time the pool has doubled costs a constant amount per value.
        if self.values.len() >= self.purge_at {
            self.values.retain(|shared| Arc::strong_count(shared) > 1);
            self.purge_at = (self.values.len() * 2).max(256);
        }
        self.values.insert(value.clone());
        value
    }
}
