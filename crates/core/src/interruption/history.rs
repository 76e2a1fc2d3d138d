//! How often a group has lost Spot capacity, which counts against buying more of it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cloud::Market;
use crate::fleet::{Group, GroupMemory};
use crate::offering::Offering;
use crate::time::{Timestamp, Wake, after, elapsed};

/// A pool that has been interrupted is avoided for this long,
const FRESH: Duration = Duration::from_secs(30 * 60);
/// and counts as dearer for this long.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);
const MAX_REMEMBERED: usize = 200;
/// A smaller group's rate is taken over this many nodes, so that one interruption does not double its price.
const FEWEST_NODES: usize = 10;
/// What each interruption adds to the price of one of a fleet's pools.
const RISK_PER_INTERRUPTION: f64 = 0.25;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Interruption {
    pub at: Timestamp,
    pub zone: String,
    pub instance_type: String,
}

pub(super) fn add(memory: &mut GroupMemory, interruption: Interruption) {
    if memory.interruptions.len() >= MAX_REMEMBERED {
        memory.interruptions.remove(0);
    }
    memory.interruptions.push(interruption);
}

pub(super) fn forget_old(memory: &mut GroupMemory, now: Timestamp, wake: &mut Wake) {
    memory.interruptions.retain(|past| !wake.reached(after(past.at, REMEMBERED), now));
    for past in &memory.interruptions {
        wake.reached(after(past.at, FRESH), now);
    }
}

/// Whether the same pool was interrupted shortly before this instance was launched into it.
pub(super) fn was_bought_into(memory: &GroupMemory, pool: &Interruption, launched: Timestamp) -> bool {
    let mut earlier = memory.interruptions.iter().filter(|past| past.at.as_second() <= launched.as_second());
    earlier.any(|past| {
        past.zone == pool.zone
            && past.instance_type == pool.instance_type
            && elapsed(past.at, pool.at) < FRESH * 2
    })
}

impl Group {
    /// What its price is multiplied by when offers are compared: 1, plus the share of its nodes that were
    /// interrupted in the last day, and at most 2.
    pub(crate) fn risk(&self) -> f64 {
        let rate = self.memory.interruptions.len() as f64 / self.members.len().max(FEWEST_NODES) as f64;
        1.0 + rate.min(1.0)
    }

    /// The same for one offering of a fleet.
    pub(crate) fn risk_of(&self, offering: &Offering) -> f64 {
        1.0 + (RISK_PER_INTERRUPTION * self.interruptions_of(offering).count() as f64).min(1.0)
    }

    pub(crate) fn was_just_interrupted(&self, offering: &Offering, now: Timestamp) -> bool {
        self.interruptions_of(offering).any(|past| elapsed(past.at, now) < FRESH)
    }

    fn interruptions_of(&self, offering: &Offering) -> impl Iterator<Item = &Interruption> {
        let all = if offering.market() == Market::Spot { &self.memory.interruptions[..] } else { &[] };
        all.iter()
            .filter(|past| past.instance_type == offering.instance_type() && past.zone == offering.zone())
    }

    /// Whether half or more of the pools that AWS chooses from have just been interrupted.
    pub(crate) fn is_freshly_interrupted(&self, now: Timestamp) -> bool {
        let fresh = self.memory.interruptions.iter().filter(|past| elapsed(past.at, now) < FRESH);
        let hit: BTreeSet<_> = fresh.map(|past| (&past.zone, &past.instance_type)).collect();
        !hit.is_empty() && hit.len() * 2 >= self.cloud.zones.len() * self.priced_types().len()
    }
}
