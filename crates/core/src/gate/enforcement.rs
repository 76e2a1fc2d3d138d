//! What was enforced in a namespace when the agent last took stock of it.
//!
//! A check that is enforced now and not in this record has just arrived. The agent adopts what runs,
//! and then renews the record, so no later edit or restart adopts anything for that check again.

use std::collections::BTreeMap;

use super::Judge;
use crate::cluster::Namespace;
use crate::schema::Labels;
use crate::selector::Selector;
use crate::spec::{GateSpec, RevisionBasis};
use crate::time::Timestamp;

/// By namespace.
pub type Enforcements = BTreeMap<String, Enforcement>;

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Enforcement {
    pub namespace: String,
    /// When the first record of the namespace was made.
    pub since: Timestamp,
    /// While it has the webhook's label: when it got that.
    pub labelled_at: Option<Timestamp>,
    pub gates: BTreeMap<String, EnforcedGate>,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EnforcedGate {
    pub selector: Selector,
    /// Empty in audit mode.
    pub checks: Vec<String>,
    pub audits_annotated_checks: bool,
    pub is_by_template: bool,
}

impl From<&GateSpec> for EnforcedGate {
    fn from(gate: &GateSpec) -> EnforcedGate {
        EnforcedGate {
            selector: gate.selector.clone(),
            checks: if gate.is_enforced() { gate.checks.clone() } else { Vec::new() },
            audits_annotated_checks: gate.audit_annotated_checks,
            is_by_template: gate.is_enforced() && gate.revision == RevisionBasis::Template,
        }
    }
}

impl Enforcement {
    pub(super) fn gates_over(&self, labels: &Labels) -> impl Iterator<Item = (&String, &EnforcedGate)> {
        self.gates.iter().filter(move |(_, gate)| gate.selector.matches(labels))
    }
}

impl Judge<'_> {
    /// What is enforced in a namespace now. Its times carry over from the record.
    pub(super) fn enforcement(
        &self,
        name: &str,
        namespace: &Namespace,
        record: Option<&Enforcement>,
    ) -> Enforcement {
        // The store keeps microseconds, and Kubernetes only seconds.
        let now = Timestamp::from_second(self.now.as_second()).unwrap_or(self.now);
        let labelled_at = record.and_then(|record| record.labelled_at).or(namespace.gate_label_written);
        let gates =
            self.config.gates.iter().filter(|(_, gate)| gate.spec.selects_namespace(name, &namespace.labels));
        Enforcement {
            namespace: name.to_owned(),
            since: record.map_or(now, |record| record.since),
            labelled_at: self.has_webhook(name).then(|| labelled_at.unwrap_or(now)),
            gates: gates.map(|(name, gate)| (name.clone(), (&*gate.spec).into())).collect(),
        }
    }
}
