//! Narrows the offers that would take a pod to those that it should get, before price decides among them.

use super::Quota;
use crate::capacity::Offer;
use crate::cluster::Needs;
use crate::offering::Offering;

/// A preference is not followed to a node on which the pod costs more than this many times as much.
const MAX_PREMIUM: f64 = 4.0;

/// `allowed` goes by `offers`. Only an offer that can be bought now rules others out.
pub(super) fn narrow(allowed: &mut [bool], offers: &[Offer<'_>], quota: &Quota, needs: &Needs) {
    let can_be_bought = |offer: &&Offer<'_>| quota.allows(offer.group, offer.footprint()) > 0;
    let is_special = |offer: &Offer<'_>| offer.offering.is_some_and(Offering::is_special);
    let is_last_resort = |offer: &Offer<'_>| offer.is_last_resort;
    for is_shunned in [is_special, is_last_resort] {
        if among(allowed, offers).filter(can_be_bought).any(|offer| !is_shunned(offer)) {
            keep(allowed, offers, |offer| !is_shunned(offer));
        }
    }
    if needs.node_preferences.is_empty() {
        return;
    }
    let open: Vec<&Offer<'_>> = among(allowed, offers).filter(can_be_bought).collect();
    let cheapest = open.iter().map(|offer| cost_on(offer, needs)).fold(f64::INFINITY, f64::min);
    let affordable = open.iter().filter(|offer| cost_on(offer, needs) <= cheapest * MAX_PREMIUM);
    if let Some(best) = affordable.map(|offer| needs.liking(&offer.shape.slot.node)).max() {
        keep(allowed, offers, |offer| needs.liking(&offer.shape.slot.node) >= best);
    }
}

fn among<'o, 'f>(allowed: &[bool], offers: &'o [Offer<'f>]) -> impl Iterator<Item = &'o Offer<'f>> {
    offers.iter().zip(allowed).filter(|(_, is_allowed)| **is_allowed).map(|(offer, _)| offer)
}

fn keep(allowed: &mut [bool], offers: &[Offer<'_>], is_wanted: impl Fn(&Offer<'_>) -> bool) {
    for (is_allowed, offer) in allowed.iter_mut().zip(offers) {
        *is_allowed = *is_allowed && is_wanted(offer);
    }
}

fn cost_on(offer: &Offer<'_>, needs: &Needs) -> f64 {
    offer.price * needs.requests.share_of(&offer.shape.slot.free)
}
