//! Chooses the new nodes for pods that fit nowhere else.

use std::collections::BTreeMap;

use super::classes::Class;
use super::pack::{Bin, BinKind, Item, pack, pack_within_limits};
use super::placement::{GroupSlot, Planner};
use super::{Cause, Quota, offers, preference};
use crate::capacity::Offer;
use crate::cluster::ZONE_LABEL;
use crate::fit::Probe;
use crate::offering::ZONE_PREMIUM;

/// In place of [`ZONE_PREMIUM`], while AWS would end nodes to even the zones out.
const ZONE_PREMIUM_IF_BALANCED: f64 = 1.5;

/// What pods are packed into.
#[derive(Clone, Copy)]
enum Bins<'b, 'a> {
    /// The planner's offers.
    New,
    /// Nodes that have been bought, by their kinds. The quota has a group for each kind.
    Bought(&'b [Offer<'a>]),
}

impl<'a> Planner<'a> {
    /// The offers that would take the class, and the class as the packer sees it.
    fn item(&self, class: &Class, probe: &Probe, bins: Bins<'_, 'a>, dimensions: &[&str]) -> Item {
        let needs = &class.sample.needs;
        let takes_it = |offer: &Offer<'_>| {
            offer.shape.slot.shortage(&needs.requests).is_none()
                && !class.avoids_group(&self.fleet.groups[offer.group].name)
                && probe.check_new(self.board.cluster, &offer.shape.slot).is_ok()
        };
        let allowed = match bins {
            Bins::New => {
                let mut allowed: Vec<bool> = self.offers.iter().map(takes_it).collect();
                preference::narrow(&mut allowed, &self.offers, &self.quota, needs);
                allowed
            }
            Bins::Bought(kinds) => kinds.iter().map(takes_it).collect(),
        };
        Item {
            size: dimensions.iter().map(|name| class.sample.needs.requests.get(name)).collect(),
            count: class.pods.len() as u32,
            allowed,
            clashes: Vec::new(),
        }
    }

    /// The offer to take for a bin: the one that was packed, or one as good that keeps sizes even.
    fn balance(
        &self,
        packed: usize,
        items: &[Item],
        contents: &[(usize, u32)],
        dimensions: &[&str],
    ) -> Option<Offer<'a>> {
        let holds_all = |at: usize, offer: &Offer<'_>| {
            let needed = |dimension: usize| {
                contents
                    .iter()
                    .map(|&(item, count)| items[item].size[dimension] * i64::from(count))
                    .sum::<i64>()
            };
            contents.iter().all(|&(item, _)| items[item].allowed[at])
                && dimensions
                    .iter()
                    .enumerate()
                    .all(|(d, name)| needed(d) <= offer.shape.slot.free.get(name).max(0))
        };
        self.emptiest(|at, offer| self.is_substitute(packed, at) && holds_all(at, offer))
    }

    /// Packs the local classes into bins, and puts their pods on the slot that `house` finds for each bin.
    fn pack_onto(
        &mut self,
        all: &mut [Class],
        bins: Bins<'_, 'a>,
        quota: &Quota,
        mut house: impl FnMut(&mut Self, &Bin, &[Item], &[&str]) -> Option<usize>,
    ) {
        let chosen: Vec<usize> =
            (0..all.len()).filter(|&at| all[at].is_local() && !all[at].pods.is_empty()).collect();
        if chosen.is_empty() {
            return;
        }
        let classes: Vec<Class> = chosen.iter().map(|&at| all[at].clone()).collect();
        let dimensions = offers::dimensions(&classes);
        let mut items: Vec<Item> = classes
            .iter()
            .map(|class| self.item(class, &Probe::new(&self.board, &class.sample), bins, &dimensions))
            .collect();
        for (a, class) in classes.iter().enumerate().filter(|(_, class)| class.may_clash()) {
            for b in (0..classes.len()).filter(|&b| class.shuns(&classes[b], self.board.cluster)) {
                items[a].clashes.push(b);
                items[b].clashes.push(a);
            }
        }
        let kind_of = |offer: &Offer<'_>| offer.bin_kind(self.fleet, &dimensions);
        let kinds: Vec<_> = match bins {
            Bins::New => self.offers.iter().map(kind_of).collect(),
            Bins::Bought(kinds) => {
                (0..).zip(kinds).map(|(group, it)| BinKind { group, ..kind_of(it) }).collect()
            }
        };
        let mut shares: Vec<Vec<(usize, u32)>> = vec![Vec::new(); classes.len()];
        let expanders = &self.fleet.settings.scale_up.expanders;
        let packed = if matches!(bins, Bins::New) && self.offers.iter().any(|offer| offer.offering.is_some())
        {
            pack_within_limits(&items, &kinds, quota, expanders)
        } else {
            pack(&items, &kinds, quota, expanders)
        };
        for bin in packed {
            for slot in (0..bin.copies).map_while(|_| house(self, &bin, &items, &dimensions)) {
                for &(item, count) in &bin.items {
                    shares[item].push((slot, count));
                }
            }
        }
        for (at, shares) in chosen.into_iter().zip(shares) {
            let mut probe = Probe::new(&self.board, &all[at].sample);
            for (slot, count) in shares {
                self.fill_slot(&mut all[at], &mut probe, slot, count);
            }
        }
    }

    pub fn buy_packed(&mut self, tier: &mut [Class], cause: Cause) {
        self.pack_onto(tier, Bins::New, &self.quota.clone(), |planner, bin, items, dimensions| {
            let slot = planner.buy(planner.balance(bin.kind, items, &bin.items, dimensions)?, cause);
            Some(planner.board.add(slot))
        });
    }

    /// Fills the nodes that have no workloads yet. First fit would pack worse than the plan that bought
    /// them, and buy more. So the same pods are first packed as that plan packed them, with the quota
    /// that it had, and what is left is packed into the nodes that are left.
    pub fn fill_blanks(&mut self, classes: &mut [Class]) {
        self.fill_fleets_blanks(classes);
        for as_when_bought in [true, false] {
            self.blanks.retain(|blank| {
                !self.board.slots()[blank.slot].has_workloads() && !self.fleet.groups[blank.group].is_fleet()
            });
            if self.blanks.is_empty() {
                return;
            }
            let mut quota = Quota::of_groups(vec![0; self.fleet.groups.len()]);
            if as_when_bought {
                quota.clone_from(&self.quota);
            }
            for &GroupSlot { slot, group } in &self.blanks {
                quota.refund(group, offers::footprint(&self.board.slots()[slot].node.capacity));
            }
            let mut free = self.blanks.clone();
            self.pack_onto(classes, Bins::New, &quota, |planner, bin, items, _| {
                let zone_of = |slot: usize| planner.board.slots()[slot].node.label(ZONE_LABEL);
                let suits = |&GroupSlot { slot, group }: &GroupSlot| {
                    let offer = planner.offers.iter().position(|offer| {
                        offer.group == group && Some(offer.shape.zone.as_str()) == zone_of(slot)
                    });
                    offer.is_some_and(|at| {
                        planner.is_substitute(bin.kind, at)
                            && bin.items.iter().all(|&(item, _)| items[item].allowed[at])
                    })
                };
                let at = free.iter().position(suits)?;
                Some(free.remove(at).slot)
            });
        }
    }

    /// A fleet's new nodes are of many kinds, which may no longer be the ones that a plan would buy.
    fn fill_fleets_blanks(&mut self, classes: &mut [Class]) {
        let mut by_kind: BTreeMap<_, (Offer<'a>, Vec<usize>)> = BTreeMap::new();
        for (&slot, new) in
            self.newcomers.iter().filter(|(slot, _)| !self.board.slots()[**slot].has_workloads())
        {
            let Some(offering) = new.offering else { continue };
            let (shape, price) = (offering.shape(), offering.price().per_hour);
            let offer =
                Offer { group: new.group, shape, price, is_last_resort: false, offering: Some(offering) };
            let kind = (new.group, offering.instance_type(), offering.zone(), offering.market());
            by_kind.entry(kind).or_insert((offer, Vec::new())).1.push(slot);
        }
        if by_kind.is_empty() {
            return;
        }
        let (kinds, mut slots): (Vec<_>, Vec<_>) = by_kind.into_values().unzip();
        let quota = Quota::of_groups(slots.iter().map(|slots| slots.len() as u32).collect());
        self.pack_onto(classes, Bins::Bought(&kinds), &quota, |_, bin, _, _| slots[bin.kind].pop());
    }

    fn is_substitute(&self, packed: usize, other: usize) -> bool {
        let (settings, packed, other) =
            (&self.fleet.settings.scale_up, &self.offers[packed], &self.offers[other]);
        if packed.offering.is_some() {
            let is_balanced = !self.fleet.groups[packed.group].cloud.is_suspended("AZRebalance");
            let premium = if is_balanced { ZONE_PREMIUM_IF_BALANCED } else { ZONE_PREMIUM };
            return other.price <= packed.price * premium && other.group == packed.group;
        }
        other.group == packed.group
            || (settings.balance_similar_groups && other.resembles(packed, self.fleet))
    }

    /// For a class whose every placement changes where the next may go.
    pub fn buy_one_by_one(&mut self, class: &mut Class, first_new: usize, cause: Cause) {
        if class.pods.is_empty() {
            return;
        }
        let sample = [Class { sample: class.sample.clone(), pods: Vec::new(), ban: None }];
        let dimensions = offers::dimensions(&sample);
        let kinds: Vec<_> = self.offers.iter().map(|offer| offer.bin_kind(self.fleet, &dimensions)).collect();
        let mut probe = Probe::new(&self.board, &class.sample);
        loop {
            // A new node may open existing ones to the class, as when it evens out a spread.
            let first = if class.is_local() { first_new } else { 0 };
            self.fill(class, &mut probe, first);
            if class.pods.is_empty() {
                return;
            }
            let mut item = self.item(class, &probe, Bins::New, &dimensions);
            if class.shuns(class, self.board.cluster) {
                item.clashes.push(0);
            }
            let items = [item];
            let one_node = Quota { nodes: self.quota.nodes.min(1), ..self.quota.clone() };
            let bins = pack(&items, &kinds, &one_node, &self.fleet.settings.scale_up.expanders);
            let Some(offer) =
                bins.first().and_then(|bin| self.balance(bin.kind, &items, &bin.items, &dimensions))
            else {
                return;
            };
            let slot = self.buy(offer, cause);
            let slot = probe.open(&mut self.board, slot);
            if !self.fill_slot(class, &mut probe, slot, u32::MAX) {
                return;
            }
        }
    }
}
