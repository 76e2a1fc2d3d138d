//! What a move must save to be worth making. All amounts are in USD an hour.

use std::time::Duration;

use crate::annotations::DELETION_COST;
use crate::cluster::Pod;
use crate::time::{Timestamp, after, elapsed};

/// Evicting a usual pod must save this share of what such a pod costs to run,
const SHARE_OF_POD: f64 = 0.2;
/// or this share of its node's price if that is less, so that a few large pods do not keep a dear node.
const SHARE_OF_NODE: f64 = 0.04;
const YOUNG_FACTOR: f64 = 1.5;
const LONGEST_LOSS: Duration = Duration::from_secs(24 * 3600);
/// A new node counts as this much dearer than it is, for the minutes in which it and the old one both run.
const ON_DEMAND_MARGIN: f64 = 0.03;
/// The cheapest Spot pools are the most often interrupted, so a small saving must not lead there.
const SPOT_MARGIN: f64 = 0.25;

pub(super) struct Surroundings {
    /// What the pods of the node's group cost to run, on average.
    pub usual_worth: f64,
    pub node_price: f64,
    /// For how long a pod counts as newly started.
    pub youth: Duration,
    pub now: Timestamp,
}

fn started(pod: &Pod) -> Timestamp {
    pod.started.unwrap_or(pod.created)
}

pub(super) fn end_of_youth(pod: &Pod, youth: Duration) -> Timestamp {
    after(started(pod), youth)
}

/// 1 for 0, about 2 for 1,000 and 4 for a billion, and their inverses below 0. Users write such numbers
/// to put pods in order, on any scale.
fn factor(rank: i32) -> f64 {
    let factor = 1.0 + (1.0 + f64::from(rank).abs()).log10() / 3.0;
    if rank < 0 { 1.0 / factor } else { factor }
}

/// `worth` is what this pod costs to run. A Job's pod starts afresh, so the saving must also pay back in an
/// hour the work that it has done.
pub(super) fn of_pod(pod: &Pod, worth: f64, around: &Surroundings) -> f64 {
    let usual = (SHARE_OF_POD * around.usual_worth).min(SHARE_OF_NODE * around.node_price);
    let deletion_cost = pod.annotation(DELETION_COST).and_then(|text| text.parse().ok()).unwrap_or(0);
    let mut cost = usual * factor(deletion_cost).powi(2) * factor(pod.needs.priority);
    if around.now < end_of_youth(pod, around.youth) {
        cost *= YOUNG_FACTOR;
    }
    if pod.owner.as_ref().is_none_or(|owner| &*owner.kind == "Job") {
        cost += worth * elapsed(started(pod), around.now).min(LONGEST_LOSS).as_secs_f64() / 3600.0;
    }
    cost
}

pub(super) fn of_purchase(price: f64, may_be_spot: bool) -> f64 {
    price * if may_be_spot { SPOT_MARGIN } else { ON_DEMAND_MARGIN }
}
