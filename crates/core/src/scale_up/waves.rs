//! Asks for a large plan a part at a time.
//!
//! kube-scheduler spreads pods over all the nodes that it has. Given a tightly packed plan at once, it
//! leaves a gap on every node and no place for the last large pods, and more must be bought for those.
//! Given too few nodes, it fills them with small pods, and the next wave is planned for what is left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Cause, Demand, Growth, Plan};
use crate::cluster::Pod;
use crate::fleet::Fleet;
use crate::time::{Timestamp, after};

/// A plan of this many nodes is asked for whole, since it could save less than a second boot costs.
const SMALL_PLAN: usize = 50;
/// The scheduler is not waited for once it has this few pods left to place.
const SMALL_BACKLOG: usize = 100;
/// Nor is a wave waited for longer than this.
const PATIENCE: Duration = Duration::from_secs(5 * 60);

fn weight<'p>(pods: impl Iterator<Item = &'p Arc<Pod>>) -> f64 {
    pods.map(|pod| pod.needs.requests.weight() as f64).sum()
}

/// Whether no one size of pod makes up three quarters of the demand. Pods of one size leave no gaps.
pub(super) fn is_mixed(demand: &Demand) -> bool {
    let mut by_size: HashMap<_, f64> = HashMap::new();
    for requests in demand.pending.iter().map(|pod| &pod.needs.requests) {
        *by_size.entry((requests.cpu, requests.memory)).or_default() += requests.weight() as f64;
    }
    by_size.values().copied().fold(0.0, f64::max) < 0.75 * by_size.values().sum::<f64>()
}

pub fn hold_back(plan: &mut Plan, fleet: &Fleet, demand: &Demand, now: Timestamp) {
    let percent = fleet.settings.scale_up.wave_percent as usize;
    let planned: usize = plan.growth.values().map(|growth| growth.zones.len()).sum();
    if planned == 0 || percent == 100 || !is_mixed(demand) {
        return;
    }
    // The last wave is waited for while the scheduler has more left to put on it than the next is for.
    let backlog = demand.pending.iter().filter(|pod| plan.expected.contains_key(&pod.uid));
    let is_filling = plan.expected.len() > SMALL_BACKLOG
        && weight(backlog) > weight(plan.growth.values().flat_map(|growth| &growth.pods))
        && fleet.groups.iter().all(|group| !group.memory.failing);
    let last_wave = fleet.groups.iter().filter_map(|group| group.memory.grew_at).max();
    let awaited = last_wave.filter(|asked| is_filling && !plan.wake.reached(after(*asked, PATIENCE), now));

    let is_for_pods = |growth: &&mut Growth| growth.causes.iter().eq([&Cause::Pods]);
    for growth in plan.growth.values_mut().filter(is_for_pods) {
        growth.later = match awaited {
            // A pod that has come since starts the next wave.
            Some(asked) if growth.pods.iter().all(|pod| pod.created.as_second() < asked.as_second()) => {
                growth.zones.len()
            }
            _ if planned > SMALL_PLAN => growth.zones.len() * (100 - percent) / 100,
            _ => 0,
        };
    }
}
