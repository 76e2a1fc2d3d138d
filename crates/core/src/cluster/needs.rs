//! What a pod asks of a node. The types that mirror Kubernetes' own are read straight from its JSON.

use serde::Deserialize;

use super::{HOSTNAME_LABEL, Node, Resources};
use crate::schema::Labels;
use crate::selector::Selector;
use crate::taint::Toleration;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    /// The effective requests, with one of `pods`.
    pub requests: Resources,
    pub priority: i32,
    pub never_preempts: bool,
    pub node_selector: Labels,
    pub node_affinity: Option<NodeSelector>,
    pub node_preferences: Vec<Preference>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    /// Only the constraints that say `DoNotSchedule`.
    pub spread: Vec<Spread>,
    /// It has a preferred pod affinity or anti-affinity, or a spread that says `ScheduleAnyway`.
    pub has_pod_preferences: bool,
    /// EBS volumes named in the pod itself.
    pub inline_volumes: Vec<String>,
    /// Names of `hostPath` and on-disk `emptyDir` volumes.
    pub local_volumes: Vec<String>,
    /// Something that the scheduler weighs and `fit` does not.
    pub unmodelled: Option<String>,
}

/// What [`Needs::unmodelled`] says of a pod that asks for devices through ResourceClaims.
pub const DEVICE_CLAIMS: &str = "device claims";

impl Needs {
    pub fn has_device_claims(&self) -> bool {
        self.unmodelled.as_deref() == Some(DEVICE_CLAIMS)
    }

    pub fn has_preferences(&self) -> bool {
        self.has_pod_preferences || !self.node_preferences.is_empty()
    }

    /// The sum of the weights of the preferences that the node meets.
    pub fn liking(&self, node: &Node) -> i32 {
        let met =
            self.node_preferences.iter().filter(|wish| wish.preference.matches(&node.name, &node.labels));
        met.fold(0, |sum, wish| sum.saturating_add(wish.weight))
    }

    /// Whether its selector or affinity allows one node only, by name.
    pub fn names_a_node(&self) -> bool {
        let is_one = |requirement: &NodeRequirement| {
            requirement.operator == NodeOperator::In && requirement.values.len() == 1
        };
        let names_one = |term: &NodeTerm| {
            term.match_fields.iter().any(is_one)
                || term.match_expressions.iter().any(|found| found.key == HOSTNAME_LABEL && is_one(found))
        };
        let terms = self.node_affinity.as_ref().map(|affinity| affinity.node_selector_terms.as_slice());
        self.node_selector.contains_key(HOSTNAME_LABEL) || matches!(terms, Some([term]) if names_one(term))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub port: u16,
    pub protocol: String,
    /// `None` is every address.
    pub ip: Option<String>,
}

impl HostPort {
    pub fn clashes_with(&self, other: &HostPort) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.ip.is_none() || other.ip.is_none() || self.ip == other.ip)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    pub node_selector_terms: Vec<NodeTerm>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    pub match_expressions: Vec<NodeRequirement>,
    pub match_fields: Vec<NodeRequirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct NodeRequirement {
    pub key: String,
    pub operator: NodeOperator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum NodeOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

/// A term of a preferred node affinity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Preference {
    pub weight: i32,
    pub preference: NodeTerm,
}

impl NodeTerm {
    /// An empty term matches nothing.
    fn matches(&self, name: &str, labels: &Labels) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|r| r.matches(labels.get(&r.key).map(String::as_str)))
            && self.match_fields.iter().all(|r| r.matches(Some(name)))
    }
}

impl NodeSelector {
    /// One term must match in full.
    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.node_selector_terms.iter().any(|term| term.matches(name, labels))
    }

    /// The keys that the first term asks for in vain.
    pub fn unmet_keys(&self, name: &str, labels: &Labels) -> Vec<&str> {
        let Some(term) = self.node_selector_terms.first() else { return Vec::new() };
        let labels =
            term.match_expressions.iter().filter(|r| !r.matches(labels.get(&r.key).map(String::as_str)));
        labels
            .chain(term.match_fields.iter().filter(|r| !r.matches(Some(name))))
            .map(|r| r.key.as_str())
            .collect()
    }
}

impl NodeRequirement {
    pub(crate) fn matches(&self, value: Option<&str>) -> bool {
        let listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse::<i64>().ok()?));
        match self.operator {
            NodeOperator::In => listed,
            NodeOperator::NotIn => !listed,
            NodeOperator::Exists => value.is_some(),
            NodeOperator::DoesNotExist => value.is_none(),
            NodeOperator::Gt => numbers().is_some_and(|(value, bound)| value > bound),
            NodeOperator::Lt => numbers().is_some_and(|(value, bound)| value < bound),
        }
    }
}

/// A required pod affinity or anti-affinity. The API server has already merged its `matchLabelKeys`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodTerm {
    /// `None` matches no pod.
    pub label_selector: Option<Selector>,
    pub namespaces: Vec<String>,
    pub namespace_selector: Option<Selector>,
    pub topology_key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spread {
    pub max_skew: u32,
    pub topology_key: String,
    pub when_unsatisfiable: String,
    pub label_selector: Option<Selector>,
    pub match_label_keys: Vec<String>,
    pub min_domains: Option<u32>,
    pub node_affinity_policy: Option<InclusionPolicy>,
    pub node_taints_policy: Option<InclusionPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum InclusionPolicy {
    Honor,
    Ignore,
}
