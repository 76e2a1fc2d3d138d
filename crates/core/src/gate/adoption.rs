//! Which revisions are let off a check because they were there before it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::release::Reason;
use super::{Assessment, Enforcement, Judge, Revision};
use crate::cluster::{Cluster, Controller, Name, Pod, Workload};
use crate::time::Timestamp;

/// A pod that is past holding, or the pod that an idle workload would make.
pub(super) struct Candidate<'a> {
    pod: &'a Pod,
    assessment: &'a Assessment,
    /// When its containers were last written. Only a check that came later may let it off.
    unchanged_since: Timestamp,
    is_idle: bool,
}

impl<'a> Candidate<'a> {
    pub fn running(pod: &'a Pod, assessment: &'a Assessment) -> Candidate<'a> {
        Candidate {
            pod,
            assessment,
            unchanged_since: pod.created.max(pod.containers_written),
            is_idle: false,
        }
    }

    pub fn idle(pod: &'a Pod, assessment: &'a Assessment, workload: &Workload) -> Candidate<'a> {
        Candidate { pod, assessment, unchanged_since: workload.containers_written, is_idle: true }
    }

    /// The latest time that still counts as before a label that was `written` then.
    ///
    /// Kubernetes counts in whole seconds. A running pod of the same second as a namespace's label got
    /// past the webhook, and so came first. An idle workload may have come in the same `kubectl apply`.
    fn before_label(&self, written: Option<Timestamp>) -> Option<Timestamp> {
        let margin = if self.is_idle { Duration::from_secs(1) } else { Duration::ZERO };
        written?.checked_sub(margin).ok()
    }
}

impl Judge<'_> {
    /// `record` is what was enforced in the candidate's namespace until now.
    pub(super) fn may_adopt(&self, candidate: &Candidate<'_>, record: Option<&Enforcement>) -> bool {
        let Candidate { pod, assessment, .. } = *candidate;
        let is_reached = self.is_permit(pod) || self.has_webhook(&pod.namespace);
        if !is_reached || assessment.needs.is_empty() || assessment.lineage.is_changed_in_place {
            return false;
        }
        let own = self.revisions.get(&assessment.revision_id).map(|revision| &**revision);
        let twin = self.twin(pod, assessment);
        let is_barred = |revision: &Revision| revision.bar_to_adoption(&assessment.needs).is_some();
        if !assessment.revoked_by.is_empty() || own.into_iter().chain(twin).any(is_barred) {
            return false;
        }
        if twin.is_some_and(|twin| self.carries_over(twin, candidate, record)) {
            return true;
        }
        let arrivals = self.arrivals(candidate, record);
        assessment.needs.iter().all(|check| {
            own.is_some_and(|revision| revision.has_cleared(check))
                || arrivals.get(check).is_some_and(|arrival| Some(candidate.unchanged_since) <= *arrival)
        })
    }

    /// Whether a Gate's `revision` setting has just been switched, and the pod was released under the other one.
    fn carries_over(&self, twin: &Revision, candidate: &Candidate<'_>, record: Option<&Enforcement>) -> bool {
        let Candidate { pod, assessment, .. } = *candidate;
        let Some(record) = record else { return false };
        let app = assessment.lineage.app_or_workload();
        let holders = record.holders(&pod.labels, app, self.is_permit(pod), self.now);
        let last_holder = holders.iter().find(|gate| !gate.checks.is_empty());
        let was_by_template = record.gates_over(&pod.labels, app).any(|(_, gate)| gate.is_by_template)
            || last_holder.is_some_and(|gate| gate.is_by_template);
        let is_by_template = !assessment.template.is_empty();
        let was_released = match twin.owners.get(&assessment.lineage.owner) {
            Some(owner) if twin.is_released_by_owner => !owner.releases.is_empty() && owner.needs.is_empty(),
            _ => twin.released_at.is_some() && !twin.is_released_by_owner,
        };
        let is_older =
            self.gates_of(assessment).any(|gate| candidate.unchanged_since <= gate.stamp.updated_at);
        was_by_template != is_by_template && was_released && (is_older || !is_by_template)
    }

    /// By check, when it came to the candidate. `None` for one that the record shows as enforced, now or lately.
    ///
    /// The record decides whether a check is new. The time only keeps out what came between its arrival
    /// and the agent's look, which may be long if no agent was leading.
    fn arrivals(
        &self,
        candidate: &Candidate<'_>,
        record: Option<&Enforcement>,
    ) -> BTreeMap<String, Option<Timestamp>> {
        let Candidate { pod, assessment, .. } = *candidate;
        let namespace = self.cluster.namespaces.get(&pod.namespace);
        let is_permit = self.is_permit(pod);
        let app = assessment.lineage.app_or_workload();
        let mut reached_at = self.gating_since;
        if !is_permit {
            let labelled_at = record.and_then(|record| record.first_labelled(self.now));
            let labelled_at = labelled_at.or(namespace.and_then(|namespace| namespace.gate_label_written));
            reached_at = reached_at.max(candidate.before_label(labelled_at));
        }
        let in_force = record.filter(|record| is_permit || record.labelled_at.is_some());
        let earlier_gates = || in_force.into_iter().flat_map(|record| record.gates_over(&pod.labels, app));

        let mut arrivals: BTreeMap<String, Option<Timestamp>> = BTreeMap::new();
        for (check, reason) in self.demands(assessment) {
            let came = match reason {
                Reason::Gate(name, gate) => {
                    let is_new_here = record.is_none_or(|record| !record.gates.contains_key(name));
                    let selected_at = match namespace {
                        Some(namespace) if is_new_here && !gate.spec.namespace_selector.is_empty() => {
                            candidate.before_label(namespace.labels_written)
                        }
                        _ => None,
                    };
                    selected_at.max(Some(gate.stamp.updated_at))
                }
                Reason::NamedByPod | Reason::NamedByOwner => {
                    let audits = earlier_gates().filter(|(_, gate)| gate.audits_annotated_checks);
                    let ended =
                        |name| self.config.gates.get(name).map_or(self.now, |gate| gate.stamp.updated_at);
                    let audit_ended = audits.map(|(name, _)| ended(name)).max();
                    audit_ended.max(self.custom_owner_first_read(&check, candidate, record))
                }
            };
            let came = came.max(reached_at);
            for check in self.with_predecessors([&check]) {
                arrivals.entry(check).and_modify(|known| *known = came.min(*known)).or_insert(came);
            }
        }
        let holders =
            record.map(|record| record.holders(&pod.labels, app, is_permit, self.now)).unwrap_or_default();
        for check in self.with_predecessors(holders.iter().flat_map(|gate| &gate.checks)) {
            arrivals.insert(check, None);
        }
        arrivals
    }

    /// Slipway 0.1 read no custom owner, so a check that one names arrives with the first record.
    fn custom_owner_first_read(
        &self,
        check: &str,
        candidate: &Candidate<'_>,
        record: Option<&Enforcement>,
    ) -> Option<Timestamp> {
        let lineage = &candidate.assessment.lineage;
        let is_custom = lineage.custom_owner_checks.iter().any(|name| self.resolve(lineage, name) == check);
        (is_custom && !candidate.is_idle).then(|| record.map_or(self.now, |record| record.since))
    }
}

/// The workloads that have no pod because they want none. Of the ReplicaSets under one custom resource,
/// the newest stands for it.
pub(super) fn idle_workloads(cluster: &Cluster) -> Vec<(&Controller, &Workload)> {
    let mut idle = Vec::new();
    let mut families: BTreeMap<&Name, Vec<(&Controller, &Workload)>> = BTreeMap::new();
    for controller in cluster.controllers.values() {
        let Some(workload) = controller.workload.as_deref() else { continue };
        match &controller.owner {
            Some(owner) if owner.is_watched() => {}
            Some(owner) if &*workload.reference.kind == "ReplicaSet" => {
                families.entry(&owner.uid).or_default().push((controller, workload));
            }
            _ if workload.is_idle => idle.push((&**controller, workload)),
            _ => {}
        }
    }
    for family in families.into_values() {
        if family.iter().all(|(_, workload)| workload.is_idle) {
            idle.extend(family.into_iter().max_by_key(|(controller, _)| controller.created));
        }
    }
    idle
}
