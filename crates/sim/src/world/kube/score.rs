//! How kube-scheduler's default profile ranks the nodes that a pod fits. It spreads, and never packs.

use std::collections::{BTreeMap, BTreeSet};

use slipway_core::cluster::{Pod, ZONE_LABEL};
use slipway_core::taint::TaintEffect;

use super::api::{Api, Host};
use super::filter::tolerates;

const BEST: f64 = 100.0;
const SPREAD_WEIGHT: i64 = 2;
const TAINT_WEIGHT: i64 = 3;
/// The `maxSkew` of the two constraints that the pods of a ReplicaSet get unless they have their own.
const HOSTNAME_SKEW: f64 = 3.0;
const ZONE_SKEW: f64 = 5.0;

/// One score for each candidate.
pub fn scores(pod: &Pod, candidates: &[&Host], api: &Api) -> Vec<i64> {
    let mut scores: Vec<i64> = candidates.iter().map(|host| own_score(pod, host)).collect();
    let is_replica = pod.owner.as_ref().is_some_and(|owner| &*owner.kind == "ReplicaSet");
    if is_replica && pod.needs.spread.is_empty() {
        for (score, spread) in scores.iter_mut().zip(default_spread(pod, candidates, api)) {
            *score += SPREAD_WEIGHT * spread;
        }
    }
    scores
}

/// `LeastAllocated`, `BalancedAllocation` and `TaintToleration`.
fn own_score(pod: &Pod, host: &Host) -> i64 {
    let (requests, allocatable) = (&pod.needs.requests, &host.node.allocatable);
    let cpu = (host.requested.cpu + requests.cpu) as f64 / allocatable.cpu as f64;
    let memory = (host.requested.memory + requests.memory) as f64 / allocatable.memory as f64;
    let least_allocated = BEST * (1.0 - (cpu + memory) / 2.0);
    let balanced = BEST * (1.0 - (cpu - memory).abs() / 2.0);
    let mut taints = host.node.taints.iter();
    let is_shunned =
        taints.any(|taint| taint.effect == TaintEffect::PreferNoSchedule && !tolerates(pod, taint));
    let untainted = if is_shunned { 0 } else { TAINT_WEIGHT * BEST as i64 };
    least_allocated as i64 + balanced as i64 + untainted
}

fn zone(host: &Host) -> &str {
    host.node.label(ZONE_LABEL).unwrap_or_default()
}

fn default_spread(pod: &Pod, candidates: &[&Host], api: &Api) -> Vec<i64> {
    let mut by_zone: BTreeMap<&str, u32> = BTreeMap::new();
    for host in api.hosts().values() {
        let siblings = host.siblings(pod);
        if siblings > 0 {
            *by_zone.entry(zone(host)).or_default() += siblings;
        }
    }
    let zones: BTreeSet<&str> = candidates.iter().map(|host| zone(host)).collect();
    let (host_weight, zone_weight) = (((candidates.len() + 2) as f64).ln(), ((zones.len() + 2) as f64).ln());
    let crowding = |host: &&Host| {
        let on_host = f64::from(host.siblings(pod)) * host_weight + HOSTNAME_SKEW - 1.0;
        let in_zone =
            f64::from(by_zone.get(zone(host)).copied().unwrap_or(0)) * zone_weight + ZONE_SKEW - 1.0;
        (on_host + in_zone).round() as i64
    };
    let crowdings: Vec<i64> = candidates.iter().map(crowding).collect();
    let least = crowdings.iter().copied().min().unwrap_or(0);
    let most = crowdings.iter().copied().max().unwrap_or(1);
    crowdings.iter().map(|crowding| BEST as i64 * (most + least - crowding) / most).collect()
}
