//! What is particular to fleets in a plan: their offers, the size of each new node, and what to launch for it.

use std::sync::Arc;

use super::placement::Planner;
use crate::capacity::Offer;
use crate::cluster::Node;
use crate::fleet::{Group, Shape};
use crate::offering::{Distinctions, Offering};

impl<'a> Planner<'a> {
    /// Adds the fleets' offers to the others. Most plans buy nothing, and are spared the work.
    pub fn stock_up(&mut self) {
        if std::mem::replace(&mut self.has_stocked_up, true) {
            return;
        }
        for (index, group) in self.fleet.groups.iter().enumerate() {
            if group.is_fleet() && group.room() > 0 {
                let is_open = |offering: &Offering| {
                    self.quota.allows(index, super::offers::footprint(&offering.size.capacity)) > 0
                        && group.shortage_of(offering, self.now).is_none()
                };
                let offers = self.shortlist(index, group, is_open);
                self.offers.extend(offers);
            }
        }
    }

    fn shortlist(
        &self,
        index: usize,
        group: &'a Group,
        is_open: impl Fn(&Offering) -> bool,
    ) -> Vec<Offer<'a>> {
        let demand = self.demand;
        let pods = demand.pending.iter().chain(&demand.displaced).chain(&demand.held);
        group.shortlist(index, pods, is_open, self.now)
    }

    /// What the group's new nodes can be like, whether or not they can be had now. A fleet's largest come first.
    pub fn shapes_of(&self, index: usize) -> &[&'a Shape] {
        self.shapes[index].get_or_init(|| {
            let group = &self.fleet.groups[index];
            if !group.is_fleet() {
                return group.shapes.iter().collect();
            }
            self.shortlist(index, group, |_| true).into_iter().rev().map(|offer| offer.shape).collect()
        })
    }

    /// What a fleet's headroom and minimum are counted in: the cheapest node that is as large as its template's, or else
    /// the largest.
    pub fn unit_of(&mut self, index: usize) -> Option<Offer<'a>> {
        self.stock_up();
        let wanted = &self.fleet.groups[index].shapes.first()?.slot.node.capacity;
        let own = self.offers.iter().filter(|offer| offer.group == index);
        let is_as_large = |offer: &&Offer<'_>| {
            let capacity = &offer.shape.slot.node.capacity;
            capacity.cpu >= wanted.cpu
                && capacity.memory >= wanted.memory
                && capacity.extended == wanted.extended
        };
        let cheapest = own
            .clone()
            .filter(is_as_large)
            .min_by_key(|offer| (offer.offering.is_some_and(Offering::is_special), offer.is_last_resort));
        cheapest.or_else(|| own.max_by_key(|offer| offer.shape.slot.free.weight())).copied()
    }

    /// Swaps each fleet's node from the slot `first` on for the cheapest that holds what it has been given.
    /// One that was bought for a spread was chosen before it was known how few of the pods it may take.
    pub fn right_size(&mut self, first: usize) {
        let bought: Vec<_> = self.bought.range(first..).map(|(slot, offer)| (*slot, *offer)).collect();
        for (slot, offer) in bought {
            let Some(cheaper) = self.cheaper_for(slot, offer) else { continue };
            self.quota.refund(offer.group, offer.footprint());
            if self.quota.allows(cheaper.group, cheaper.footprint()) == 0 {
                self.quota.spend(offer.group, offer.footprint(), 1);
                continue;
            }
            self.quota.spend(cheaper.group, cheaper.footprint(), 1);
            let name = self.board.slots()[slot].node.name.clone();
            let node = Node::clone(&cheaper.shape.slot.named(&name).node);
            self.board.replace_node(slot, Arc::new(node));
            self.bought.insert(slot, cheaper);
            self.newcomers.entry(slot).and_modify(|new| new.offering = cheaper.offering);
        }
    }

    fn cheaper_for(&self, slot: usize, offer: Offer<'a>) -> Option<Offer<'a>> {
        let (planned, assortment) = (offer.offering?, self.fleet.groups[offer.group].assortment()?);
        let filled = &self.board.slots()[slot];
        let mut requests = offer.shape.slot.free.clone();
        requests.subtract(&filled.free);
        let distinctions = Distinctions::of(filled.pods.iter(), assortment);
        let will_do = |other: &&Offer<'a>| {
            other.group == offer.group
                && other.price < offer.price
                && (offer.is_last_resort || !other.is_last_resort)
                && other.shape.slot.shortage(&requests).is_none()
                && other.offering.is_some_and(|other| distinctions.are_alike(planned, other))
        };
        self.offers.iter().find(will_do).copied()
    }

    pub fn note_selections(&mut self) {
        for (slot, offer) in self.bought.iter().filter(|(slot, _)| !self.returned.contains(slot)) {
            let group = &self.fleet.groups[offer.group];
            if let (Some(offering), Some(growth)) = (offer.offering, self.plan.growth.get_mut(&group.name)) {
                let pods = &self.board.slots()[*slot].pods;
                growth.selections.push(group.selection(offering, pods, f64::INFINITY, self.now));
            }
        }
        for growth in self.plan.growth.values_mut().filter(|growth| !growth.selections.is_empty()) {
            growth.zones = growth.selections.iter().map(|selection| selection.zone.clone()).collect();
        }
    }
}
