//! What was enforced in a namespace when the agent last took stock of it.
//!
//! A check that is enforced now and not in this record has just arrived. The agent adopts what runs,
//! and then renews the record, so no later edit or restart adopts anything for that check again. The
//! record also keeps what was enforced lately, since a check that comes back has not just arrived.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Judge;
use crate::cluster::Namespace;
use crate::schema::Labels;
use crate::selector::Selector;
use crate::spec::{GateSpec, RevisionBasis};
use crate::time::{Timestamp, elapsed};

/// Longer than a redeployment of the specs or an incident. After this a Gate that comes back is a new one.
const LAPSE_MEMORY: Duration = Duration::from_secs(24 * 3600);
const MAX_LAPSES: usize = 32;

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
    /// Oldest first.
    pub lapses: Vec<Lapse>,
}

/// A Gate as it was before it changed, went, or lost the namespace's label.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Lapse {
    pub at: Timestamp,
    /// An empty one records the loss of the label alone.
    pub gate: EnforcedGate,
    /// The namespace's `labelled_at` just before the lapse.
    pub labelled_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EnforcedGate {
    pub selector: Selector,
    /// Empty in audit mode.
    pub checks: Vec<String>,
    pub audits_annotated_checks: bool,
    pub is_by_template: bool,
    /// Empty means all.
    pub apps: Vec<String>,
}

impl EnforcedGate {
    fn covers(&self, labels: &Labels, app: &str) -> bool {
        self.selector.matches(labels)
            && (self.apps.is_empty() || self.apps.iter().any(|listed| listed == app))
    }
}

impl From<&GateSpec> for EnforcedGate {
    fn from(gate: &GateSpec) -> EnforcedGate {
        EnforcedGate {
            selector: gate.selector.clone(),
            checks: if gate.is_enforced() { gate.checks.clone() } else { Vec::new() },
            audits_annotated_checks: gate.audit_annotated_checks,
            is_by_template: gate.is_enforced() && gate.revision == RevisionBasis::Template,
            apps: gate.apps.clone(),
        }
    }
}

impl Enforcement {
    fn recent_lapses(&self, now: Timestamp) -> impl DoubleEndedIterator<Item = &Lapse> {
        self.lapses.iter().filter(move |lapse| elapsed(lapse.at, now) < LAPSE_MEMORY)
    }

    /// When it got the webhook's label, unless it has been without that for long.
    pub(super) fn first_labelled(&self, now: Timestamp) -> Option<Timestamp> {
        self.labelled_at.or_else(|| self.recent_lapses(now).rev().find_map(|lapse| lapse.labelled_at))
    }

    /// The Gates that hold a pod with these labels and app or lately did, the latest first.
    pub(super) fn holders(
        &self,
        labels: &Labels,
        app: &str,
        is_permit: bool,
        now: Timestamp,
    ) -> Vec<&EnforcedGate> {
        let present = self.gates.values().map(|gate| (gate, self.labelled_at));
        let lapsed = self.recent_lapses(now).rev().map(|lapse| (&lapse.gate, lapse.labelled_at));
        let reaching = present.chain(lapsed).filter(|(_, labelled_at)| is_permit || labelled_at.is_some());
        reaching.map(|(gate, _)| gate).filter(|gate| gate.covers(labels, app)).collect()
    }

    /// Takes over the lapses of the record before it, and adds what has changed since that.
    fn follow(&mut self, before: &Enforcement, now: Timestamp) {
        self.lapses = before.recent_lapses(now).cloned().collect();
        let has_lost_label = before.labelled_at.is_some() && self.labelled_at.is_none();
        let changed =
            before.gates.iter().filter(|(name, gate)| has_lost_label || self.gates.get(*name) != Some(gate));
        let mut ended: Vec<EnforcedGate> = changed.map(|(_, gate)| gate.clone()).collect();
        ended.retain(|gate| !gate.checks.is_empty());
        if has_lost_label {
            ended.push(EnforcedGate::default());
        }
        for gate in ended {
            self.lapses.retain(|lapse| (&lapse.gate, lapse.labelled_at) != (&gate, before.labelled_at));
            self.lapses.push(Lapse { at: now, gate, labelled_at: before.labelled_at });
        }
        self.lapses.drain(..self.lapses.len().saturating_sub(MAX_LAPSES));
    }

    pub(super) fn gates_over(
        &self,
        labels: &Labels,
        app: &str,
    ) -> impl Iterator<Item = (&String, &EnforcedGate)> {
        self.gates.iter().filter(move |(_, gate)| gate.covers(labels, app))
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
        let labelled_at =
            record.and_then(|record| record.first_labelled(now)).or(namespace.gate_label_written);
        let gates =
            self.config.gates.iter().filter(|(_, gate)| gate.spec.selects_namespace(name, &namespace.labels));
        let mut present = Enforcement {
            namespace: name.to_owned(),
            since: record.map_or(now, |record| record.since),
            labelled_at: self.has_webhook(name).then(|| labelled_at.unwrap_or(now)),
            gates: gates.map(|(name, gate)| (name.clone(), (&*gate.spec).into())).collect(),
            lapses: Vec::new(),
        };
        if let Some(record) = record {
            present.follow(record, now);
        }
        present
    }
}
