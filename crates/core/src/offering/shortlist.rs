//! Picks the offerings that are worth planning on, and the alternatives for a launch.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Distinctions, Offering};
use crate::capacity::Offer;
use crate::cloud::{Market, Selection};
use crate::cluster::Pod;
use crate::fleet::Group;
use crate::price::Basis;
use crate::time::Timestamp;

/// A Spot launch names up to this many types, among which AWS takes a pool that is both deep and cheap.
const MOST_TYPES: usize = 16;
/// They cost at most this many times as much as the planned one,
const USUAL_PREMIUM: f64 = 1.5;
/// or this many times, for as long as there are fewer than `FEWEST_TYPES`.
const HIGHEST_PREMIUM: f64 = 2.0;
const FEWEST_TYPES: usize = 5;
/// Where the only known prices are the user's, which may be of a few types, a modelled one counts this many times.
const UNPRICED_FACTOR: f64 = 4.0;

struct Candidate<'a> {
    offering: &'a Offering,
    price: f64,
    is_last_resort: bool,
}

impl Candidate<'_> {
    /// `other` costs no less, and the pods see no difference between their types.
    fn beats(&self, other: &Candidate<'_>, distinctions: &Distinctions) -> bool {
        let (ours, theirs) = (self.offering, other.offering);
        ours.size.allocatable.covers(&theirs.size.allocatable)
            && (other.is_last_resort || !self.is_last_resort)
            && (theirs.is_special() || !ours.is_special())
            && distinctions.has_enough_attachments(&theirs.size, &ours.size)
    }
}

impl Group {
    /// Of the offerings that `is_open` accepts, those that no other beats for these pods. The cheapest come
    /// first. `index` is the group's place in the fleet.
    pub(crate) fn shortlist<'a, 'p>(
        &'a self,
        index: usize,
        pods: impl Iterator<Item = &'p Arc<Pod>>,
        is_open: impl Fn(&Offering) -> bool,
        now: Timestamp,
    ) -> Vec<Offer<'a>>
    where
        'a: 'p,
    {
        let Some(assortment) = self.assortment() else { return Vec::new() };
        let distinctions = Distinctions::of(pods, assortment);
        let mut signatures = HashMap::new();
        let mut kinds = Vec::new();
        for size in &assortment.sizes {
            let next = signatures.len();
            kinds.push(*signatures.entry(distinctions.signature(size)).or_insert(next));
        }
        let open = assortment.offerings().iter().filter(|offering| is_open(offering));
        let mut candidates: Vec<_> = open.map(|offering| self.candidate(offering, now)).collect();
        candidates.sort_by(|a, b| a.price.total_cmp(&b.price));

        let mut unbeaten: HashMap<(usize, &str, Market), Vec<Candidate<'a>>> = HashMap::new();
        let mut offers = Vec::new();
        for candidate in candidates {
            let Candidate { offering, price, is_last_resort } = candidate;
            let rivals =
                unbeaten.entry((kinds[offering.size_index], offering.zone(), offering.market)).or_default();
            if rivals.iter().rev().any(|rival| rival.beats(&candidate, &distinctions)) {
                continue;
            }
            rivals.push(candidate);
            let shape = offering.shape();
            if shape.slot.free.cpu > 0 && shape.slot.free.memory > 0 && shape.slot.free.pods > 0 {
                offers.push(Offer { group: index, shape, price, is_last_resort, offering: Some(offering) });
            }
        }
        offers
    }

    fn candidate<'a>(&self, offering: &'a Offering, now: Timestamp) -> Candidate<'a> {
        let doubt = if offering.priced_rivals == Some(Basis::Given) { UNPRICED_FACTOR } else { 1.0 };
        Candidate {
            offering,
            price: offering.price.per_hour * self.risk_of(offering) * doubt,
            is_last_resort: offering.priced_rivals == Some(Basis::Listed)
                || offering.has_part_of_a_gpu()
                || self.was_just_interrupted(offering, now),
        }
    }

    /// What to ask AWS for, for a node with these pods. No alternative costs more than `ceiling`.
    pub(crate) fn selection(
        &self,
        planned: &Offering,
        pods: &[Arc<Pod>],
        ceiling: f64,
        now: Timestamp,
    ) -> Selection {
        let alternatives = self.alternatives(planned, pods, now).into_iter();
        let affordable = alternatives.filter(|other| other.price.per_hour <= ceiling);
        Selection {
            types: [planned].into_iter().chain(affordable).map(|it| it.instance_type().to_owned()).collect(),
            zone: planned.zone().to_owned(),
            market: planned.market,
        }
    }

    /// The most that a launch of it can cost, whichever of its alternatives AWS takes.
    pub(crate) fn dearest_for(&self, planned: &Offering, now: Timestamp) -> f64 {
        let prices = self.alternatives(planned, &[], now).into_iter().map(|other| other.price.per_hour);
        prices.fold(planned.price.per_hour, f64::max)
    }

    /// The other types that would do for a Spot launch. An on-demand launch has none: if it fails, the next
    /// plan finds the next best.
    fn alternatives(&self, planned: &Offering, pods: &[Arc<Pod>], now: Timestamp) -> Vec<&Offering> {
        if planned.market != Market::Spot {
            return Vec::new();
        }
        let Some(assortment) = self.assortment() else { return Vec::new() };
        let distinctions = Distinctions::of(pods.iter(), assortment);
        let mut found = Vec::new();
        for other in assortment.offerings() {
            let premium = if found.len() + 1 < FEWEST_TYPES { HIGHEST_PREMIUM } else { USUAL_PREMIUM };
            if found.len() + 1 == MOST_TYPES || other.price.per_hour > planned.price.per_hour * premium {
                break;
            }
            if is_as_large(other, planned)
                && other.size_index != planned.size_index
                && distinctions.are_alike(planned, other)
                && (other.priced_rivals.is_none() || planned.priced_rivals.is_some())
                && !self.candidate(other, now).is_last_resort
                && self.shortage_of(other, now).is_none()
            {
                found.push(other);
            }
        }
        found
    }
}

/// By AWS's figures, since one may have been measured on a real node and the other only estimated.
fn is_as_large(other: &Offering, planned: &Offering) -> bool {
    let (ours, theirs) = (&other.size, &planned.size);
    ours.capacity.cpu >= theirs.capacity.cpu
        && ours.capacity.memory >= theirs.capacity.memory
        && ours.allocatable.pods >= theirs.allocatable.pods
        && ours.capacity.extended == theirs.capacity.extended
}
