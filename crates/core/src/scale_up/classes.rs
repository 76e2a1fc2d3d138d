//! Pods that are interchangeable, so that each kind is judged once.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Ban, Bans};
use crate::cluster::{Cluster, HOSTNAME_LABEL, Pod};
use crate::fit::{Board, term_matches};

#[derive(Clone, Debug)]
pub struct Class {
    pub sample: Arc<Pod>,
    /// Those that have no place yet.
    pub pods: Vec<Arc<Pod>>,
    pub ban: Option<Arc<Ban>>,
}

/// The label keys that some affinity or spread looks at. Other labels, such as a StatefulSet pod's
/// own name, do not set a pod apart.
fn watched_keys<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::new();
    for needs in pods.map(|pod| &pod.needs) {
        let terms = needs.affinity.iter().chain(&needs.anti_affinity).map(|term| &term.label_selector);
        keys.extend(
            terms
                .chain(needs.spread.iter().map(|spread| &spread.label_selector))
                .flatten()
                .flat_map(|selector| selector.keys()),
        );
        keys.extend(needs.spread.iter().flat_map(|spread| &spread.match_label_keys).map(String::as_str));
    }
    keys
}

/// Highest priority first, then largest first.
pub fn classify(board: &Board<'_>, pods: &[Arc<Pod>], bans: &Bans) -> Vec<Class> {
    let keys = watched_keys(pods.iter().chain(board.repelling_pods()));
    let mut sorted: Vec<_> = pods.iter().collect();
    sorted.sort_unstable_by(|a, b| (a.created, &a.uid).cmp(&(b.created, &b.uid)));
    let (mut classes, mut index): (Vec<Class>, HashMap<_, usize>) = Default::default();
    for pod in sorted {
        let labels: Vec<_> = keys.iter().map(|key| pod.labels.get(*key)).collect();
        let ban = bans.get(&pod.uid);
        let banned = ban.map(|ban| (Arc::as_ptr(&ban.nodes), &ban.groups));
        let key = (&pod.namespace, &pod.needs, &pod.claims, labels, banned);
        let at = *index.entry(key).or_insert(classes.len());
        match classes.get_mut(at) {
            Some(class) => class.pods.push(pod.clone()),
            None => classes.push(Class { sample: pod.clone(), pods: vec![pod.clone()], ban: ban.cloned() }),
        }
    }
    classes.sort_by_key(|class| Reverse((class.sample.needs.priority, class.sample.needs.requests.weight())));
    classes
}

impl Class {
    pub fn avoids_node(&self, node: &str) -> bool {
        self.ban.as_ref().is_some_and(|ban| ban.nodes.contains(node))
    }

    pub fn avoids_group(&self, group: &str) -> bool {
        self.ban.as_ref().is_some_and(|ban| ban.groups.contains(group))
    }

    /// Whether only what shares its node matters to it, so that nodes can be filled one by one.
    pub fn is_local(&self) -> bool {
        let needs = &self.sample.needs;
        needs.affinity.is_empty()
            && needs.spread.is_empty()
            && needs.anti_affinity.iter().all(|term| term.topology_key == HOSTNAME_LABEL)
    }

    pub fn may_clash(&self) -> bool {
        !self.sample.needs.anti_affinity.is_empty() || !self.sample.needs.host_ports.is_empty()
    }

    /// Whether this class refuses to share a node with `other`, which may be itself.
    pub fn shuns(&self, other: &Class, cluster: &Cluster) -> bool {
        let (ours, theirs) = (&self.sample, &other.sample);
        ours.needs.anti_affinity.iter().any(|term| term_matches(cluster, ours, term, theirs))
            || ours
                .needs
                .host_ports
                .iter()
                .any(|port| theirs.needs.host_ports.iter().any(|other| port.clashes_with(other)))
    }
}
