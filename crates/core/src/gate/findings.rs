//! What a survey finds that a person should know of.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Assessment, Hold, Identity, Judge, UnreadOwner};
use crate::cluster::{OwnerRef, Pod};
use crate::schema::choice;
use crate::spec::GateSpec;
use crate::time::elapsed;

/// A pod that has waited this long for its owner to be read is stuck.
const OWNER_PATIENCE: Duration = Duration::from_secs(30);

choice! {
    /// Its word is the reason of the Event and the action of the decision.
    #[non_exhaustive]
    pub enum TroubleKind {
        RanUnchecked = "RanUnchecked",
        RunsRejected = "RunsRejected",
        MissingCheck = "MissingCheck",
        TooManyChecks = "TooManyChecks",
        UnreadableOwner = "UnreadableOwner",
        PostCheckFailed = "PostCheckFailed",
        NeverReady = "NeverReady",
    }
}

/// Something that is wrong with one revision.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trouble {
    pub kind: TroubleKind,
    pub revision_id: String,
    pub identity: Identity,
    /// A whole sentence, without the revision's name.
    pub message: String,
    pub top_owner: Option<Arc<OwnerRef>>,
    /// The pods that it concerns, by name.
    pub pods: BTreeMap<String, Arc<Pod>>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// By Gate, the pods that run without a pass. Those that no enforcing Gate covers are under "".
    pub unchecked: BTreeMap<String, BTreeSet<String>>,
    /// By revision, kind and message.
    troubles: BTreeMap<(String, TroubleKind, String), Trouble>,
    /// By Gate, the namespaces in which a covered pod is out of reach of both holds.
    unreachable: BTreeMap<String, BTreeSet<String>>,
    /// By Gate, the namespaces in which covered pods use the permit hold, and so need no label.
    on_permit: BTreeMap<String, BTreeSet<String>>,
}

impl Findings {
    pub fn troubles(&self) -> impl Iterator<Item = &Trouble> {
        self.troubles.values()
    }

    /// The namespaces in which an enforcing Gate cannot hold pods.
    pub fn unenforced_namespaces(&self, judge: &Judge<'_>, name: &str, gate: &GateSpec) -> Vec<String> {
        if !gate.is_enforced() {
            return Vec::new();
        }
        let mut namespaces = self.unreachable.get(name).cloned().unwrap_or_default();
        namespaces.extend(gate.namespaces.iter().filter(|listed| judge.is_exempt(listed)).cloned());
        // A Gate for all namespaces does not ask that each be labelled.
        if !gate.namespaces.is_empty() || !gate.namespace_selector.is_empty() {
            for (namespace, found) in &judge.cluster.namespaces {
                let uses_permit = self.on_permit.get(name).is_some_and(|all| all.contains(&**namespace));
                let is_reached = uses_permit || judge.has_webhook(namespace) || judge.is_exempt(namespace);
                if !is_reached && gate.selects_namespace(namespace, &found.labels) {
                    namespaces.insert(namespace.to_string());
                }
            }
        }
        namespaces.into_iter().collect()
    }

    pub(super) fn add(
        &mut self,
        kind: TroubleKind,
        message: String,
        pod: &Arc<Pod>,
        assessment: &Assessment,
    ) {
        let key = (assessment.revision_id.clone(), kind, message.clone());
        let trouble = self.troubles.entry(key).or_insert_with(|| Trouble {
            kind,
            revision_id: assessment.revision_id.clone(),
            identity: assessment.lineage.identity.clone(),
            message,
            top_owner: assessment.lineage.top_owner.clone(),
            pods: BTreeMap::new(),
        });
        trouble.pods.insert(pod.name.clone(), pod.clone());
    }

    /// Notes what can be told of a pod from the specs alone.
    pub(super) fn note_coverage(&mut self, judge: &Judge<'_>, pod: &Arc<Pod>, assessment: &Assessment) {
        for gate in &assessment.gates {
            let by_gate = match (judge.is_permit(pod), judge.can_hold(pod)) {
                (true, _) => &mut self.on_permit,
                (false, false) => &mut self.unreachable,
                (false, true) => continue,
            };
            by_gate.entry(gate.clone()).or_default().insert(pod.namespace.to_string());
        }
        if assessment.revision_id.is_empty() {
            return;
        }
        if let Some(why) = assessment.lineage.excess_of_checks() {
            self.add(TroubleKind::TooManyChecks, why, pod, assessment);
        }
        let is_stuck = pod.is_waiting() && elapsed(pod.created, judge.now) > OWNER_PATIENCE;
        match &assessment.lineage.unread_owner {
            Some(UnreadOwner::Pending(_)) if !is_stuck => {}
            Some(unread) => self.add(TroubleKind::UnreadableOwner, unread.to_string(), pod, assessment),
            None => {}
        }
        let is_missing = |check: &&str| !judge.config.checks.contains_key(*check);
        let named = assessment.needs.union(&assessment.post_checks);
        let missing: Vec<&str> = named.map(String::as_str).filter(is_missing).collect();
        if !missing.is_empty() {
            let message = format!("it names a Check that does not exist: {}", crate::text::list(&missing, 5));
            self.add(TroubleKind::MissingCheck, message, pod, assessment);
        }
    }

    /// Notes a pod on a node that should not have started.
    pub(super) fn note_running(&mut self, judge: &Judge<'_>, pod: &Arc<Pod>, assessment: &Assessment) {
        let revision = judge.revisions.get(&assessment.revision_id);
        // A revocation leaves running pods alone.
        let started_on_a_release = revision.is_some_and(|revision| match revision.released_until {
            Some(until) => pod.created <= until,
            None => revision.revocations > 0,
        });
        if started_on_a_release {
            return;
        }
        if matches!(assessment.hold(), Some(Hold::Waiting(_) | Hold::Failed { .. })) {
            self.note_unchecked(judge, pod, assessment);
        } else if let Some(revision) = revision
            && let Some(owner) = revision.owners.get(&assessment.lineage.owner)
            && let Some(run) = revision.rejection_of(owner)
        {
            let message =
                format!("it was rejected under {}, and runs because no Gate enforces that", run.check);
            self.add(TroubleKind::RunsRejected, message, pod, assessment);
        }
    }

    pub(super) fn note_post_checks(&mut self, judge: &Judge<'_>, pod: &Arc<Pod>, assessment: &Assessment) {
        let Some(revision) = judge.revisions.get(&assessment.revision_id) else { return };
        let runs = assessment.post_checks.iter().filter_map(|check| revision.runs.get(check));
        for run in runs.filter(|run| run.state.has_failed()) {
            let hold =
                Hold::Failed { check: run.check.clone(), state: run.state, message: run.message.clone() };
            self.add(TroubleKind::PostCheckFailed, format!("its post-check {hold}"), pod, assessment);
        }
    }

    fn note_unchecked(&mut self, judge: &Judge<'_>, pod: &Arc<Pod>, assessment: &Assessment) {
        let is_enforced =
            |name: &&String| judge.config.gates.get(*name).is_some_and(|gate| gate.spec.is_enforced());
        let mut gates: Vec<String> = assessment.gates.iter().filter(is_enforced).cloned().collect();
        if gates.is_empty() {
            gates.push(String::new());
        }
        for gate in gates {
            self.unchecked.entry(gate).or_default().insert(pod.to_string());
        }
        let needs: Vec<&String> = assessment.needs.iter().collect();
        let message = format!("it runs without a release from {}", crate::text::list(&needs, 5));
        self.add(TroubleKind::RanUnchecked, message, pod, assessment);
    }
}
