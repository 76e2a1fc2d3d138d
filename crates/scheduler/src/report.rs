//! Turns a survey's findings into alerts, Gate statuses, metrics, Events and decisions.

use std::collections::{BTreeMap, BTreeSet};

use slipway_agent::{Agent, Subject, View};
use slipway_api::pb::{self, status::Detail};
use slipway_core::config::Object;
use slipway_core::decision::{self, Action};
use slipway_core::gate::{Findings, NAMESPACE_LABEL, Trouble, TroubleKind};
use slipway_core::spec::{GateSpec, Kind};
use slipway_core::text::{count, list, printable, shorten};

use crate::metrics::Metrics;

/// Leaves room for others among the 500 alerts that an agent reports.
const MAX_TROUBLE_ALERTS: usize = 200;

pub struct Reporter<'a> {
    agent: &'a Agent,
    metrics: &'a Metrics,
    /// The troubles that have had their Event and decision, by revision, kind and message.
    announced: BTreeSet<(String, TroubleKind, String)>,
}

impl<'a> Reporter<'a> {
    pub fn new(agent: &'a Agent, metrics: &'a Metrics) -> Reporter<'a> {
        Reporter { agent, metrics, announced: BTreeSet::new() }
    }

    /// `held` counts the held pods of each Gate.
    pub fn report(&mut self, view: &View<'_>, findings: &Findings, held: &BTreeMap<String, u32>) {
        self.metrics.unchecked_pods.clear();
        self.metrics.unenforced_namespaces.clear();
        self.metrics.missing_namespaces.clear();
        let mut alerts = Vec::new();
        for (name, gate) in &view.desired.config.gates {
            alerts.extend(self.report_gate(view, findings, name, gate, held.get(name).copied().unwrap_or(0)));
        }
        // Pods that no enforcing Gate covers are listed under the empty name.
        if let Some(pods) = findings.unchecked.get("") {
            self.metrics.unchecked_pods.get_or_create(&[("gate", String::new())]).set(pods.len() as i64);
            alerts.push(pb::Alert::new("annotated checks", ran_unchecked(&Vec::from_iter(pods))));
        }
        // Unchecked pods have their alerts already.
        let alarming = findings.troubles().filter(|trouble| trouble.kind != TroubleKind::RanUnchecked);
        alerts.extend(alarming.take(MAX_TROUBLE_ALERTS).map(|trouble| {
            pb::Alert::new(decision::Subject::workload(&trouble.identity), describe(trouble))
        }));
        self.agent.set_alerts("gates", alerts);

        for (kind, gauge) in &self.metrics.troubles {
            gauge.set(findings.troubles().filter(|trouble| trouble.kind == *kind).count() as i64);
        }
        let earlier = std::mem::take(&mut self.announced);
        for trouble in findings.troubles() {
            let key = (trouble.revision_id.clone(), trouble.kind, trouble.message.clone());
            if !earlier.contains(&key) {
                self.announce(view, trouble);
            }
            self.announced.insert(key);
        }
    }

    fn report_gate(
        &self,
        view: &View<'_>,
        findings: &Findings,
        name: &str,
        gate: &Object<GateSpec>,
        held_pods: u32,
    ) -> Vec<pb::Alert> {
        let unenforced = findings.unenforced_namespaces(&view.judge, name, &gate.spec);
        let unchecked: Vec<String> = findings.unchecked.get(name).into_iter().flatten().cloned().collect();
        let namespaces = &view.cluster.namespaces;
        let missing: Vec<&String> =
            gate.spec.namespaces.iter().filter(|listed| !namespaces.contains_key(listed.as_str())).collect();

        let mut alerts = Vec::new();
        let alert = |message: String| pb::Alert::new(decision::Subject::Gate(name.to_owned()), message);
        if !unenforced.is_empty() {
            alerts.push(alert(format!(
                "cannot be enforced in {}: label them {NAMESPACE_LABEL}=enabled or use the permit scheduler; exempt namespaces are never held",
                list(&unenforced, 10)
            )));
        }
        if !unchecked.is_empty() {
            alerts.push(alert(ran_unchecked(&unchecked)));
        }
        if !missing.is_empty() {
            alerts.push(alert(format!("names a namespace that does not exist: {}", list(&missing, 10))));
        } else if !namespaces.iter().any(|(name, found)| gate.spec.selects_namespace(name, &found.labels)) {
            alerts.push(alert("covers nothing: its namespaceSelector matches no namespace".into()));
        }

        let label = [("gate", name.to_owned())];
        self.metrics.unenforced_namespaces.get_or_create(&label).set(unenforced.len() as i64);
        self.metrics.missing_namespaces.get_or_create(&label).set(missing.len() as i64);
        self.metrics.unchecked_pods.get_or_create(&label).set(unchecked.len() as i64);
        let status = pb::GateStatus {
            held_pods,
            unenforced_namespaces: unenforced,
            unchecked_pods: unchecked.len() as u32,
            unchecked_pod_names: unchecked.into_iter().take(100).collect(),
        };
        self.agent.report_status(view.desired, Kind::Gate, name, gate.stamp.version, Detail::Gate(status));
        alerts
    }

    /// Records an Event and a decision, which outlast the alert: that ends when the pods have gone.
    fn announce(&self, view: &View<'_>, trouble: &Trouble) {
        let (action, message) = (Action::Trouble(trouble.kind), describe(trouble));
        let object = match &trouble.top_owner {
            Some(owner) => Some(Subject::owner(&trouble.identity.namespace, owner)),
            None => trouble.pods.values().next().map(|pod| Subject::pod(pod)),
        };
        if let Some(object) = object {
            self.agent.event(object, true, &action.to_string(), &message);
        }
        let reason = format!("{}/{} {message}", trouble.identity.namespace, trouble.identity.workload);
        let mut decision = slipway_agent::report_of(
            decision::Subject::Revision(trouble.revision_id.clone()),
            action,
            reason,
        );
        if let Some(revision) = view.desired.revisions.get(&trouble.revision_id) {
            decision.trace_id = revision.trace_id();
        }
        self.agent.record(decision);
    }
}

fn ran_unchecked<T: AsRef<str>>(pods: &[T]) -> String {
    format!("{} ran unchecked: {}", count(pods.len(), "pod"), list(pods, 10))
}

fn describe(trouble: &Trouble) -> String {
    let pods = list(&Vec::from_iter(trouble.pods.keys()), 5);
    let message = shorten(&printable(&trouble.message), 600);
    format!("version {}: {message} (pods: {pods})", trouble.identity.version)
}
