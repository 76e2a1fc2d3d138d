//! What every part of the world shares.

use std::ops::RangeInclusive;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use slipway_core::time::{Timestamp, after};

use crate::fault::{Outage, Outages};
use crate::journal::{Entry, Journal, START};

pub struct Env {
    pub now: Timestamp,
    pub random: StdRng,
    pub outages: Outages,
    pub journal: Journal,
}

impl Env {
    pub fn new(seed: u64) -> Env {
        Env {
            now: START,
            random: StdRng::seed_from_u64(seed),
            outages: Outages::default(),
            journal: Journal::default(),
        }
    }

    pub fn has(&self, outage: &Outage) -> bool {
        self.outages.age(outage, self.now).is_some()
    }

    pub fn log(&mut self, entry: Entry) {
        self.journal.0.push((self.now, entry));
    }

    pub fn note(&mut self, text: String) {
        self.log(Entry::Note(text));
    }

    pub fn in_seconds(&mut self, seconds: RangeInclusive<u64>) -> Timestamp {
        after(self.now, Duration::from_secs(self.random.random_range(seconds)))
    }

    pub fn in_millis(&mut self, millis: RangeInclusive<u64>) -> Timestamp {
        after(self.now, Duration::from_millis(self.random.random_range(millis)))
    }
}
