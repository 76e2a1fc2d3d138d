//! Things to do at set times.

use std::collections::BTreeMap;

use slipway_core::time::Timestamp;

/// Items that are due at the same time come out in the order in which they went in.
pub struct Agenda<T> {
    items: BTreeMap<(Timestamp, u64), T>,
    added: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Agenda { items: BTreeMap::new(), added: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn add(&mut self, at: Timestamp, item: T) {
        self.added += 1;
        self.items.insert((at, self.added), item);
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.items.first_key_value().map(|((at, _), _)| *at)
    }

    pub fn take_due(&mut self, now: Timestamp) -> Option<T> {
        if self.next_due()? > now {
            return None;
        }
        self.items.pop_first().map(|(_, item)| item)
    }
}

pub fn earliest(times: impl IntoIterator<Item = Option<Timestamp>>) -> Option<Timestamp> {
    times.into_iter().flatten().min()
}
