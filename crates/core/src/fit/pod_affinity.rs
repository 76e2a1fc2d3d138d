//! Required pod affinity and anti-affinity, in both directions.

use std::collections::{BTreeMap, HashSet};

use super::{Board, Misfit, Slot};
use crate::cluster::{Cluster, Node, Pod, PodTerm};

/// Whether a term of `owner` selects `other`.
pub fn term_matches(cluster: &Cluster, owner: &Pod, term: &PodTerm, other: &Pod) -> bool {
    let in_namespace = match &term.namespace_selector {
        None if term.namespaces.is_empty() => owner.namespace == other.namespace,
        selector => {
            let labels = cluster.namespaces.get(&other.namespace).map(|namespace| &namespace.labels);
            term.namespaces.iter().any(|listed| **listed == *other.namespace)
                || selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(labels.unwrap_or(&BTreeMap::new())))
        }
    };
    in_namespace && term.label_selector.as_ref().is_some_and(|selector| selector.matches(&other.labels))
}

/// Values by topology key.
type DomainSet = BTreeMap<String, HashSet<String>>;

#[derive(Default)]
pub(super) struct Domains {
    forbidden: DomainSet,
    /// For each key of the pod's affinity, where the pods are that match all of its terms.
    attractive: DomainSet,
    /// The first of a set of pods that seek each other may go anywhere.
    seeks_itself: bool,
}

impl Domains {
    pub fn new(board: &Board<'_>, pod: &Pod) -> Domains {
        let needs = &pod.needs;
        let mut domains = Domains {
            forbidden: DomainSet::new(),
            attractive: needs
                .affinity
                .iter()
                .map(|term| (term.topology_key.clone(), HashSet::new()))
                .collect(),
            seeks_itself: needs.affinity.iter().all(|term| term_matches(board.cluster, pod, term, pod)),
        };
        let mut visit = |peers: &super::board::Peers| {
            let nodes = peers.slots.keys().map(|&slot| &*board.slots()[slot].node);
            domains.count_all(board.cluster, pod, &peers.sample, nodes);
        };
        if needs.affinity.is_empty() && needs.anti_affinity.is_empty() {
            for &index in &board.repellers {
                visit(&board.peers[index]);
            }
        } else {
            for peers in &board.peers {
                visit(peers);
            }
        }
        domains
    }

    pub fn count(&mut self, cluster: &Cluster, pod: &Pod, other: &Pod, node: &Node) {
        self.count_all(cluster, pod, other, std::iter::once(node));
    }

    fn count_all<'n>(
        &mut self,
        cluster: &Cluster,
        pod: &Pod,
        other: &Pod,
        nodes: impl Iterator<Item = &'n Node> + Clone,
    ) {
        let mark = |set: &mut DomainSet, term: &PodTerm| {
            let values = nodes.clone().filter_map(|node| node.labels.get(&term.topology_key).cloned());
            set.entry(term.topology_key.clone()).or_default().extend(values);
        };
        let ours = pod.needs.anti_affinity.iter().filter(|term| term_matches(cluster, pod, term, other));
        let theirs = other.needs.anti_affinity.iter().filter(|term| term_matches(cluster, other, term, pod));
        for term in ours.chain(theirs) {
            mark(&mut self.forbidden, term);
        }
        if pod.needs.affinity.iter().all(|term| term_matches(cluster, pod, term, other)) {
            for term in &pod.needs.affinity {
                mark(&mut self.attractive, term);
            }
        }
    }

    /// What the pods of a slot that is not on the board would add.
    pub fn of_residents(cluster: &Cluster, pod: &Pod, slot: &Slot) -> Domains {
        let mut domains = Domains::default();
        for resident in &slot.pods {
            domains.count(cluster, pod, resident, &slot.node);
        }
        domains
    }

    pub fn check(&self, node: &Node, more: &Domains) -> Result<(), Misfit> {
        let has_node = |set: &DomainSet, key: &String| {
            set.get(key).zip(node.labels.get(key)).is_some_and(|(values, value)| values.contains(value))
        };
        let is_first = self.seeks_itself
            && self.attractive.values().chain(more.attractive.values()).all(HashSet::is_empty);
        let is_met = |key: &String| {
            has_node(&self.attractive, key)
                || has_node(&more.attractive, key)
                || (is_first && node.labels.contains_key(key))
        };
        if let Some(key) = self.attractive.keys().find(|key| !is_met(key)) {
            return Err(Misfit::Affinity(key.clone()));
        }
        for set in [&self.forbidden, &more.forbidden] {
            if let Some(key) = set.keys().find(|key| has_node(set, key)) {
                return Err(Misfit::AntiAffinity(key.clone()));
            }
        }
        Ok(())
    }
}
