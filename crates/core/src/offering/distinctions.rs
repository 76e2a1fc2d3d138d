//! What some pods can tell of an instance type, other than its size.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::labels::OF_THE_TYPE;
use super::{Assortment, Offering, Size};
use crate::cluster::{Needs, NodeOperator, NodeRequirement, Pod};

#[derive(Default)]
pub(crate) struct Distinctions {
    requirements: Vec<NodeRequirement>,
    /// Of spreads and affinities, for which each value makes a domain of its own.
    topology_keys: BTreeSet<String>,
    minds_volume_limit: bool,
}

/// It is the same for two types that the pods cannot tell apart.
pub(super) type Signature<'s> = (Vec<bool>, Vec<Option<&'s String>>);

impl Distinctions {
    /// The fleet's DaemonSets count too, since they decide how much of a node is left.
    pub fn of<'p>(pods: impl Iterator<Item = &'p Arc<Pod>>, assortment: &'p Assortment) -> Distinctions {
        let (mut distinctions, mut seen) = (Distinctions::default(), HashSet::new());
        let mut requirements = HashSet::new();
        for pod in pods.chain(&assortment.basis.mould.daemons) {
            distinctions.minds_volume_limit |= !pod.claims.is_empty() || !pod.needs.inline_volumes.is_empty();
            if !seen.insert(Arc::as_ptr(&pod.needs)) {
                continue;
            }
            requirements.extend(requirements_on_type(&pod.needs));
            let terms = pod.needs.affinity.iter().chain(&pod.needs.anti_affinity);
            let keys = terms.map(|term| &term.topology_key);
            let keys = keys.chain(pod.needs.spread.iter().map(|spread| &spread.topology_key));
            distinctions.topology_keys.extend(keys.filter(|key| is_of_the_type(key)).cloned());
        }
        Distinctions { requirements: requirements.into_iter().collect(), ..distinctions }
    }

    pub(super) fn signature<'s>(&self, size: &'s Size) -> Signature<'s> {
        let labels = &size.model.labels;
        let is_met = |requirement: &NodeRequirement| {
            requirement.matches(labels.get(&requirement.key).map(String::as_str))
        };
        (
            self.requirements.iter().map(is_met).collect(),
            self.topology_keys.iter().map(|key| labels.get(key)).collect(),
        )
    }

    pub(super) fn has_enough_attachments(&self, planned: &Size, other: &Size) -> bool {
        let limit = |size: &Size| size.model.machine.volume_limit.unwrap_or(u32::MAX);
        !self.minds_volume_limit || limit(other) >= limit(planned)
    }

    /// Whether pods that were planned on one would take the other as gladly, if it has the room.
    pub fn are_alike(&self, planned: &Offering, other: &Offering) -> bool {
        planned.market == other.market
            && planned.zone == other.zone
            && (planned.is_special() || !other.is_special())
            && self.has_enough_attachments(&planned.size, &other.size)
            && self.signature(&planned.size) == self.signature(&other.size)
    }
}

fn is_of_the_type(key: &str) -> bool {
    OF_THE_TYPE.contains(&key)
}

fn requirements_on_type(needs: &Needs) -> impl Iterator<Item = NodeRequirement> {
    let selected = needs.node_selector.iter().filter(|(key, _)| is_of_the_type(key));
    let selected = selected.map(|(key, value)| NodeRequirement {
        key: key.clone(),
        operator: NodeOperator::In,
        values: vec![value.clone()],
    });
    let required = needs.node_affinity.iter().flat_map(|affinity| &affinity.node_selector_terms);
    let terms = required.chain(needs.node_preferences.iter().map(|wish| &wish.preference));
    let expressions = terms.flat_map(|term| &term.match_expressions);
    selected.chain(expressions.filter(|requirement| is_of_the_type(&requirement.key)).cloned())
}
