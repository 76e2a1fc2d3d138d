//! The few of a fleet's offerings that a search for moves is given.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::consolidate::may_buy;
use super::neighbourhood::minds_its_zone;
use super::scene::{Scene, Site};
use crate::capacity::Offer;
use crate::cluster::{Pod, Resources};
use crate::fit::admits;
use crate::offering::{Offering, ZONE_PREMIUM};
use crate::scale_up::bound::{Amounts, Bound};
use crate::scale_up::offers::footprint;

/// So many nodes of one neighbourhood are each given an offer of their own size.
const MAX_FITTED: usize = 12;

/// Of every fleet: for each size of node the best for these nodes' pods together, and for each of the nodes
/// the cheapest that holds its own.
pub(super) fn for_saving<'a>(scene: &Scene<'a>, sources: &[usize], shadow: bool) -> Vec<Offer<'a>> {
    let fleet = scene.inputs.fleet;
    let fleets = fleet.groups.iter().enumerate().filter(|(_, group)| group.is_fleet());
    let mut chosen: Vec<Offer<'a>> = Vec::new();
    for (index, group) in fleets.filter(|(_, group)| may_buy(scene, group, shadow)) {
        let lodgers: Vec<Vec<Arc<Pod>>> = sources.iter().map(|slot| scene.movers(*slot)).collect();
        let all = lodgers.concat();
        let mut offers = open_offers(scene, index, &all);
        offers.retain(|offer| !offer.is_last_resort);

        let mut fitted = Vec::new();
        for (site, pods) in sources.iter().map(|slot| &scene.sites[slot]).zip(&lodgers) {
            let price = fleet.tariff(site.group).of_member(site.member).per_hour;
            let cheaper = cheapest_for(scene, &offers, site, pods).filter(|offer| offer.price < price);
            fitted.extend(cheaper.map(|offer| (price - offer.price, offer)));
        }
        fitted.sort_by(|a, b| b.0.total_cmp(&a.0));
        chosen.extend(fitted.into_iter().take(MAX_FITTED).map(|(_, offer)| offer));

        let is_zonal = !group.cloud.is_suspended("AZRebalance") || all.iter().any(|pod| keeps_its_zone(pod));
        chosen.extend(best_of_each_size(scene, &offers, &all, is_zonal));
    }
    let mut seen = std::collections::HashSet::new();
    chosen.retain(|offer| seen.insert(std::ptr::from_ref(offer.shape)));
    chosen
}

/// The cheapest of its own fleet that holds the node's pods, or else the largest.
pub(super) fn for_renewal<'a>(scene: &Scene<'a>, site: &Site<'a>, slot: usize) -> Option<Offer<'a>> {
    let pods = scene.movers(slot);
    let mut offers = open_offers(scene, site.index, &pods);
    offers.sort_by_key(|offer| offer.is_last_resort);
    let in_zone = offers.iter().filter(|offer| offer.shape.zone == site.member.instance.zone);
    let largest =
        || in_zone.max_by_key(|offer| (!is_special(offer), offer.shape.slot.free.weight())).copied();
    cheapest_for(scene, &offers, site, &pods).or_else(largest)
}

/// The cheapest first.
fn open_offers<'a>(scene: &Scene<'a>, index: usize, pods: &[Arc<Pod>]) -> Vec<Offer<'a>> {
    let (group, now) = (&scene.inputs.fleet.groups[index], scene.inputs.judge.now);
    let is_open = |offering: &Offering| {
        scene.quota.allows(index, footprint(&offering.size.capacity)) > 0
            && group.shortage_of(offering, now).is_none()
    };
    group.shortlist(index, pods.iter(), is_open, now)
}

fn is_special(offer: &Offer<'_>) -> bool {
    offer.offering.is_some_and(Offering::is_special)
}

fn keeps_its_zone(pod: &Pod) -> bool {
    minds_its_zone(pod) || !pod.claims.is_empty()
}

/// In the node's own zone, unless another is cheaper and nothing holds its pods there.
fn cheapest_for<'a>(
    scene: &Scene<'a>,
    offers: &[Offer<'a>],
    site: &Site<'a>,
    pods: &[Arc<Pod>],
) -> Option<Offer<'a>> {
    let (requests, zone) = (Pod::total_requests(pods), &site.member.instance.zone);
    let stays_in_zone = |offer: &Offer<'_>| {
        !scene.inputs.fleet.groups[offer.group].cloud.is_suspended("AZRebalance")
            || pods.iter().any(|pod| keeps_its_zone(pod))
    };
    let will_do = |offer: &&Offer<'a>| {
        offer.shape.slot.shortage(&requests).is_none()
            && (offer.shape.zone == *zone || !stays_in_zone(offer))
            && pods.iter().all(|pod| admits(&pod.needs, &offer.shape.slot.node).is_ok())
    };
    let usual = offers.iter().filter(|offer| !is_special(offer)).find(will_do);
    let cheapest = usual.or_else(|| offers.iter().find(will_do))?;
    let mut as_cheap = offers.iter().filter(|offer| {
        offer.price <= cheapest.price * ZONE_PREMIUM && is_special(offer) == is_special(cheapest)
    });
    Some(*as_cheap.find(|offer| offer.shape.zone == *zone && will_do(offer)).unwrap_or(cheapest))
}

/// The best offer so far of one size.
struct Best<'a> {
    /// By how much it lowers the bound of the pods, for its price.
    worth: f64,
    /// How many nodes its group has in its zone.
    zone_size: usize,
    offer: Offer<'a>,
}

/// Sizes go by doublings of the vCPUs. With `is_zonal`, each zone has its own.
fn best_of_each_size<'a>(
    scene: &Scene<'a>,
    offers: &[Offer<'a>],
    pods: &[Arc<Pod>],
    is_zonal: bool,
) -> Vec<Offer<'a>> {
    let amounts = |resources: &Resources| -> Amounts { [resources.cpu as f64, resources.memory as f64] };
    let mut kinds: Vec<&Arc<Pod>> = pods.iter().collect();
    kinds.sort_unstable_by_key(|pod| Arc::as_ptr(&pod.needs));
    kinds.dedup_by_key(|pod| Arc::as_ptr(&pod.needs));
    let is_of_use = |offer: &&Offer<'a>| {
        let slot = &offer.shape.slot;
        let takes = |pod: &&Arc<Pod>| {
            slot.shortage(&pod.needs.requests).is_none() && admits(&pod.needs, &slot.node).is_ok()
        };
        !is_special(offer) && kinds.iter().any(takes)
    };
    let useful: Vec<&Offer<'a>> = offers.iter().filter(is_of_use).collect();
    let bound = Bound::new(useful.iter().map(|offer| (amounts(&offer.shape.slot.free), offer.price)));
    let demand = amounts(&Pod::total_requests(pods));
    let mut zone_sizes = BTreeMap::new();

    let mut best: BTreeMap<(u32, &str), Best<'a>> = BTreeMap::new();
    for &offer in useful {
        let (slot, zone) = (&offer.shape.slot, offer.shape.zone.as_str());
        let worth = bound.relief(demand, amounts(&slot.free)) / offer.price.max(1e-9);
        let zone_size = *zone_sizes.entry(zone).or_insert_with(|| scene.zone_size(offer.group, zone));
        let size = (slot.node.capacity.cpu / 1000).max(1).ilog2();
        let key = (size, if is_zonal { zone } else { "" });
        let known = best.entry(key).or_insert(Best { worth, zone_size, offer });
        let premium = match zone_size.cmp(&known.zone_size) {
            std::cmp::Ordering::Less => ZONE_PREMIUM,
            std::cmp::Ordering::Equal => 1.0,
            std::cmp::Ordering::Greater => 1.0 / ZONE_PREMIUM,
        };
        if worth * premium > known.worth {
            *known = Best { worth, zone_size, offer };
        }
    }
    // A node much larger than all of the pods together is of no use.
    best.into_values().filter(|best| best.worth > 0.5).map(|best| best.offer).collect()
}
