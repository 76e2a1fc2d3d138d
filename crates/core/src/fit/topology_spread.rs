//! Hard topology spread constraints.

use std::collections::HashMap;

use super::{Board, Misfit, selects};
use crate::cluster::{InclusionPolicy, Node, Pod, Spread};
use crate::selector::Selector;

struct Constraint {
    spread: Spread,
    /// With the pod's own values for `matchLabelKeys`.
    selector: Option<Selector>,
    counts_itself: bool,
    pods_by_domain: HashMap<String, u32>,
    fewest: u32,
}

impl Constraint {
    fn new(pod: &Pod, spread: &Spread) -> Constraint {
        let mut selector = spread.label_selector.clone();
        if let Some(selector) = &mut selector {
            let own = spread.match_label_keys.iter().filter_map(|key| pod.labels.get_key_value(key));
            selector.match_labels.extend(own.map(|(key, value)| (key.clone(), value.clone())));
        }
        let counts_itself = selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels));
        Constraint {
            spread: spread.clone(),
            selector,
            counts_itself,
            pods_by_domain: HashMap::new(),
            fewest: 0,
        }
    }

    /// The scheduler counts no pod for an empty selector.
    fn counts(&self, pod: &Pod, other: &Pod) -> bool {
        other.namespace == pod.namespace
            && other.deleted.is_none()
            && self
                .selector
                .as_ref()
                .is_some_and(|selector| !selector.is_empty() && selector.matches(&other.labels))
    }

    /// Adds to the node's domain, if the node takes part. It must have the keys of all the pod's constraints.
    fn add(&mut self, pod: &Pod, node: &Node, pods: u32) {
        let needs = &pod.needs;
        let takes_part = needs.spread.iter().all(|spread| node.labels.contains_key(&spread.topology_key))
            && (self.spread.node_affinity_policy == Some(InclusionPolicy::Ignore)
                || selects(needs, node).is_ok())
            && (self.spread.node_taints_policy != Some(InclusionPolicy::Honor)
                || !node.taints.iter().any(|taint| taint.repels(&needs.tolerations)));
        if takes_part && let Some(domain) = node.labels.get(&self.spread.topology_key) {
            *self.pods_by_domain.entry(domain.clone()).or_default() += pods;
        }
    }

    fn settle(&mut self) {
        let has_enough = self.pods_by_domain.len() >= self.spread.min_domains.unwrap_or(1) as usize;
        self.fewest = if has_enough { self.pods_by_domain.values().copied().min().unwrap_or(0) } else { 0 };
    }
}

pub(super) struct Counts(Vec<Constraint>);

impl Counts {
    pub fn new(board: &Board<'_>, pod: &Pod) -> Counts {
        let gather = |spread| {
            let mut constraint = Constraint::new(pod, spread);
            let mut pods_by_slot = vec![0_u32; board.slots().len()];
            for peers in board.peers.iter().filter(|peers| constraint.counts(pod, &peers.sample)) {
                for (&slot, &pods) in &peers.slots {
                    pods_by_slot[slot] += pods;
                }
            }
            for (slot, pods) in board.slots().iter().zip(pods_by_slot) {
                constraint.add(pod, &slot.node, pods);
            }
            constraint.settle();
            constraint
        };
        Counts(pod.needs.spread.iter().map(gather).collect())
    }

    pub fn add_node(&mut self, pod: &Pod, node: &Node) {
        for constraint in &mut self.0 {
            constraint.add(pod, node, 0);
            constraint.settle();
        }
    }

    pub fn count(&mut self, pod: &Pod, other: &Pod, node: &Node) {
        for constraint in self.0.iter_mut().filter(|constraint| constraint.counts(pod, other)) {
            constraint.add(pod, node, 1);
            constraint.settle();
        }
    }

    pub fn check(&self, node: &Node) -> Result<(), Misfit> {
        for constraint in &self.0 {
            let key = &constraint.spread.topology_key;
            let Some(domain) = node.labels.get(key) else { return Err(Misfit::Spread(key.clone())) };
            let here = constraint.pods_by_domain.get(domain).copied().unwrap_or(0);
            let skew = (here + u32::from(constraint.counts_itself)).saturating_sub(constraint.fewest);
            if skew > constraint.spread.max_skew {
                return Err(Misfit::Spread(key.clone()));
            }
        }
        Ok(())
    }
}
