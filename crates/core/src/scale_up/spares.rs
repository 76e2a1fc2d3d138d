//! Adds a few empty nodes to a large plan.
//!
//! Thousands of nominations take longer to write than nodes take to become Ready. The pods that the scheduler
//! places meanwhile leave gaps, and without spare room those that they displace would wait for a second boot.
//! A fleet gets none: its plan is held to the least cost.

use std::collections::BTreeMap;

use super::placement::Planner;
use super::{Cause, waves};
use crate::capacity::Offer;
use crate::fit::admits;

/// Only groups that get this many nodes count, and the spares cost as much as one in so many.
const NODES_PER_SPARE: usize = 50;

impl<'a> Planner<'a> {
    pub fn add_spares(&mut self) {
        let settings = &self.fleet.settings.scale_up;
        let is_nominated_whole = settings.nominate && settings.wave_percent == 100;
        if self.bought.len() < NODES_PER_SPARE || !is_nominated_whole || !waves::is_mixed(self.demand) {
            return;
        }
        let mut by_group: BTreeMap<_, Vec<Offer<'a>>> = BTreeMap::new();
        for (slot, offer) in &self.bought {
            if offer.offering.is_none() && self.board.slots()[*slot].has_workloads() {
                by_group.entry(offer.group).or_default().push(*offer);
            }
        }
        by_group.retain(|_, offers| offers.len() >= NODES_PER_SPARE);
        let most_useful = by_group.values().max_by_key(|offers| (self.takers(&offers[0]), offers.len()));
        let Some(offer) = most_useful.map(|offers| offers[0]) else { return };
        let price: f64 = by_group.values().flatten().map(|bought| bought.price).sum();
        let count = (price / offer.price.max(1e-6)).round() as usize / NODES_PER_SPARE;
        for _ in 0..count.min(self.quota.allows(offer.group, offer.footprint()) as usize) {
            let slot = self.buy(offer, Cause::Pods);
            self.board.add(slot);
        }
    }

    /// How many of the waiting pods could go there, each by itself.
    fn takers(&self, offer: &Offer<'_>) -> usize {
        let slot = &offer.shape.slot;
        let needs = self.demand.pending.iter().map(|pod| &pod.needs);
        needs
            .filter(|needs| slot.shortage(&needs.requests).is_none() && admits(needs, &slot.node).is_ok())
            .count()
    }
}
