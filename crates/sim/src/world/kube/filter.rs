//! Which nodes kube-scheduler would consider for a pod. It shares no code with Slipway's `fit`.

use std::collections::BTreeMap;

use slipway_core::cluster::{Node, Pod, Resources, Spread};
use slipway_core::selector::Selector;
use slipway_core::taint::{Taint, TaintEffect};

use super::api::Host;
use super::template::local_disks;
use crate::scenario::LOCAL_DISKS;

pub struct Filter<'a> {
    pod: &'a Pod,
    /// For each spread constraint, the matching pods in each domain.
    spreads: Vec<(&'a Spread, BTreeMap<&'a str, u32>)>,
}

fn selects(selector: Option<&Selector>, pod: &Pod) -> bool {
    selector.is_some_and(|selector| selector.matches(&pod.labels))
}

fn has_labels_for(pod: &Pod, node: &Node) -> bool {
    pod.needs.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
}

pub fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    pod.needs.tolerations.iter().any(|toleration| toleration.tolerates(taint))
}

fn has_room(host: &Host, requests: &Resources) -> bool {
    let (used, most) = (&host.requested, &host.node.allocatable);
    used.cpu + requests.cpu <= most.cpu
        && used.memory + requests.memory <= most.memory
        && used.pods < most.pods
        && requests.extended.iter().all(|(name, amount)| used.get(name) + amount <= most.get(name))
}

fn has_disks_for(pod: &Pod, host: &Host) -> bool {
    let wanted = local_disks(pod);
    wanted == 0 || wanted + host.pods.values().map(|other| local_disks(other)).sum::<u32>() <= LOCAL_DISKS
}

impl<'a> Filter<'a> {
    pub fn new(pod: &'a Pod, hosts: impl Iterator<Item = &'a Host> + Clone) -> Filter<'a> {
        let mut spreads = Vec::new();
        for spread in &pod.needs.spread {
            let mut domains = BTreeMap::new();
            // By default a node's taints do not keep its domain from counting.
            for host in hosts.clone().filter(|host| has_labels_for(pod, &host.node)) {
                let Some(domain) = host.node.label(&spread.topology_key) else { continue };
                let staying = host.pods.values().filter(|other| other.deleted.is_none());
                let matching = staying.filter(|other| selects(spread.label_selector.as_ref(), other));
                *domains.entry(domain).or_default() += matching.count() as u32;
            }
            spreads.push((spread, domains));
        }
        Filter { pod, spreads }
    }

    pub fn passes(&self, host: &Host) -> bool {
        let (pod, node) = (self.pod, &host.node);
        let repels = |taint: &Taint| taint.effect != TaintEffect::PreferNoSchedule && !tolerates(pod, taint);
        has_room(host, &pod.needs.requests)
            && has_disks_for(pod, host)
            && !node.cordoned
            && !node.taints.iter().any(repels)
            && has_labels_for(pod, node)
            && !self.meets_a_shunned_pod(host)
            && self.keeps_spreads(node)
    }

    /// The world's anti-affinities are all by hostname, and among the pods of one app.
    fn meets_a_shunned_pod(&self, host: &Host) -> bool {
        let terms = &self.pod.needs.anti_affinity;
        terms.iter().any(|term| host.pods.values().any(|other| selects(term.label_selector.as_ref(), other)))
    }

    fn keeps_spreads(&self, node: &Node) -> bool {
        self.spreads.iter().all(|(spread, domains)| {
            let Some(domain) = node.label(&spread.topology_key) else { return false };
            let here = domains.get(domain).copied().unwrap_or(0);
            let fewest = domains.values().copied().fold(here, u32::min);
            here + 1 - fewest <= spread.max_skew
        })
    }
}
