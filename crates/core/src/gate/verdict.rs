//! The one verdict that the webhook, both holds and the autoscaler share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use super::check_pod::claims_to_run_a_check;
use super::momentary::{self, CanaryHealth};
use super::{Lineage, NAMESPACE_LABEL, Revision, RunRole, RunState, UnknownOwner, UnreadOwner, lineage};
use crate::cluster::{Cluster, Pod};
use crate::config::Config;
use crate::schema::Labels;
use crate::spec::{GateSpec, Kind, PostCheckPolicy, RevisionBasis};
use crate::time::Timestamp;
use crate::trace::Context;

/// How many checks a pod and its owners may name by annotation. Each is a run that the store must keep.
pub const MAX_NAMED_CHECKS: usize = 100;

pub type Revisions = HashMap<String, Arc<Revision>>;

/// Where the gate reaches in one cluster.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub cluster: String,
    /// The `schedulerName`s whose bind step is ours.
    pub schedulers: Vec<String>,
    /// Namespaces that are never held, besides those of Canaries.
    pub exempt: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub scope: &'a Scope,
    pub config: &'a Config,
    pub revisions: &'a Revisions,
    pub canaries: &'a BTreeMap<String, CanaryHealth>,
    pub cluster: &'a Cluster,
    /// When the cluster's first scheduler agent connected. Nothing could be held before then.
    pub gating_since: Option<Timestamp>,
    /// `slipway bypass` is on.
    pub bypassed: bool,
    pub now: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assessment {
    pub verdict: Verdict,
    /// Empty where the pod's revision does not matter or cannot be told.
    pub revision_id: String,
    pub lineage: Lineage,
    pub checks: BTreeMap<String, RunRole>,
    /// The Gates that cover the pod.
    pub gates: Vec<String>,
    pub prewarm: bool,
    /// The required checks that no release covers, whether or not they have passed. A bypass leaves these.
    pub needs: BTreeSet<String>,
    /// Its post-checks, with those that they run after.
    pub post_checks: BTreeSet<String>,
    /// Those of them that hold the revision because they have failed since its last release.
    pub revoked_by: BTreeSet<String>,
    /// The digest of its template, where that is part of its revision.
    pub template: String,
}

impl Assessment {
    pub fn required(&self) -> Vec<String> {
        self.checks
            .iter()
            .filter(|(_, role)| **role == RunRole::Required)
            .map(|(check, _)| check.clone())
            .collect()
    }

    pub fn hold(&self) -> Option<&Hold> {
        if let Verdict::Held(hold) = &self.verdict { Some(hold) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    /// No check is required of it.
    #[default]
    Free,
    Released,
    /// All has passed, and the release is yet to be recorded.
    Passed,
    Held(Hold),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    /// Checks that have not passed, each with what it last saw.
    Waiting(Vec<(String, String)>),
    Failed {
        check: String,
        state: RunState,
        message: String,
    },
    /// The verdict cannot be told.
    Unknown(String),
}

impl Hold {
    /// The one reason that is no cause for concern.
    pub const RUNNING: &str = "ChecksRunning";

    /// The reason of the pod's condition and Events.
    pub fn reason(&self) -> &'static str {
        match self {
            Hold::Waiting(_) => Hold::RUNNING,
            Hold::Failed { .. } => "CheckFailed",
            Hold::Unknown(_) => "VerdictUnknown",
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Hold::Waiting(checks) => {
                let each: Vec<_> = checks.iter().map(|(check, saw)| format!("{check} ({saw})")).collect();
                write!(f, "waiting for {}", crate::text::list(&each, 5))
            }
            Hold::Failed { check, state, message } if message.is_empty() => {
                write!(f, "{check} ended as {state}")
            }
            Hold::Failed { check, state, message } => write!(f, "{check} ended as {state}: {message}"),
            Hold::Unknown(why) => f.write_str(why),
        }
    }
}

impl Judge<'_> {
    pub fn is_exempt(&self, namespace: &str) -> bool {
        self.scope.exempt.contains(namespace)
            || self.config.canaries.values().any(|canary| canary.spec.namespace == namespace)
    }

    pub fn has_webhook(&self, namespace: &str) -> bool {
        self.cluster
            .namespaces
            .get(namespace)
            .is_some_and(|found| found.labels.get(NAMESPACE_LABEL).is_some_and(|value| value == "enabled"))
    }

    /// Whether the pod names one of our schedulers, and so is held at its bind step: the permit hold.
    pub fn is_permit(&self, pod: &Pod) -> bool {
        self.scope.schedulers.iter().any(|name| **name == *pod.scheduler)
    }

    /// Whether the permit hold or the scheduling gate can reach the pod.
    pub fn can_hold(&self, pod: &Pod) -> bool {
        self.is_permit(pod) || self.has_webhook(&pod.namespace) || pod.is_gated()
    }

    /// A bypass lets a pod start and releases no revision: its checks go on, and hold again afterwards.
    pub fn assess(&self, pod: &Pod) -> Assessment {
        let assessment = self.assess_checks(pod);
        if self.bypassed && pod.node.is_none() && assessment.hold().is_some() {
            return Assessment { verdict: Verdict::Free, ..assessment };
        }
        assessment
    }

    /// The verdict, whether or not a bypass is on.
    pub(super) fn assess_checks(&self, pod: &Pod) -> Assessment {
        if self.runs_a_check(pod) {
            return Assessment { prewarm: true, ..Assessment::default() };
        }
        let namespace = self.cluster.namespaces.get(&pod.namespace);
        self.assess_as(pod, namespace.map(|found| &found.labels), || lineage(pod, self.cluster))
    }

    /// The verdict on a pod that may not exist yet, and whose owners and namespace may not either.
    pub(super) fn assess_as(
        &self,
        pod: &Pod,
        namespace_labels: Option<&Labels>,
        lineage: impl FnOnce() -> Result<Lineage, UnknownOwner>,
    ) -> Assessment {
        let mut assessment = Assessment { prewarm: true, ..Assessment::default() };
        if self.is_exempt(&pod.namespace) {
            return assessment;
        }
        let held =
            |why: String, assessment| Assessment { verdict: Verdict::Held(Hold::Unknown(why)), ..assessment };
        let mut gates: Vec<&GateSpec> = Vec::new();
        for (name, gate) in &self.config.gates {
            if !gate.spec.covers(&pod.namespace, &pod.labels) {
                continue;
            }
            let selector = &gate.spec.namespace_selector;
            match namespace_labels {
                None if !selector.is_empty() => {
                    return held("its namespace is not known yet".into(), assessment);
                }
                Some(labels) if !selector.matches(labels) => continue,
                _ => {}
            }
            gates.push(&gate.spec);
            assessment.gates.push(name.clone());
        }
        let unreadable_gate = self.unreadable_gate(pod, &assessment.gates);
        if gates.is_empty() && unreadable_gate.is_none() && !self.can_hold(pod) {
            return assessment;
        }
        assessment.prewarm = gates.iter().all(|gate| gate.prewarm);
        assessment.lineage = match lineage() {
            Ok(lineage) => lineage,
            Err(unknown) => return held(unknown.to_string(), assessment),
        };
        let app = assessment.lineage.app_or_workload();
        gates.retain(|gate| gate.covers_app(app));
        assessment.gates.retain(|name| self.config.gates[name].spec.covers_app(app));
        assessment.prewarm = gates.iter().all(|gate| gate.prewarm);
        if gates.is_empty() && unreadable_gate.is_none() && !self.can_hold(pod) {
            return Assessment { prewarm: true, ..Assessment::default() };
        }
        self.gather_checks(&gates, &mut assessment);

        // Checks for the pod of a check would make another such pod, and so on without end.
        if claims_to_run_a_check(pod) {
            let is_held = !assessment.required().is_empty() || unreadable_gate.is_some();
            assessment.checks.clear();
            assessment.post_checks.clear();
            let why = "it is marked as the pod of a check, and no open run calls for its containers";
            return if is_held { held(why.into(), assessment) } else { assessment };
        }

        // A Gate in audit mode must not change what the others hold.
        let only_audits = assessment.required().is_empty();
        let is_by_template = |gate: &&GateSpec| {
            gate.revision == RevisionBasis::Template && (gate.is_enforced() || only_audits)
        };
        if gates.iter().any(is_by_template) {
            assessment.template = assessment.lineage.template.to_string();
        }
        assessment.revision_id = self.revision_id(pod, &assessment.lineage, &assessment.template);
        if let Some(why) = assessment.lineage.excess_of_checks() {
            assessment.checks.clear();
            assessment.post_checks.clear();
            return if only_audits { assessment } else { held(why, assessment) };
        }
        if let Some(twin) = self.rejected_twin(pod, &assessment) {
            assessment.revision_id.clone_from(&twin.id);
            assessment.template.clone_from(&twin.template);
        }
        let revision = self.revisions.get(&assessment.revision_id).map(|revision| &**revision);
        let owed = revision.and_then(|revision| self.owed(&assessment, revision));
        if let Some(revision) = revision {
            assessment.revoked_by = self.revoking_checks(&gates, &assessment.lineage, revision);
        }
        if let Some(owed) = owed {
            if owed.is_empty() && assessment.revoked_by.is_empty() {
                return Assessment { verdict: Verdict::Released, ..assessment };
            }
            assessment.checks.retain(|check, role| *role != RunRole::Required || owed.contains(check));
        }
        assessment
            .checks
            .extend(assessment.revoked_by.iter().map(|check| (check.clone(), RunRole::Required)));
        let required = assessment.required();
        assessment.needs = required.iter().cloned().collect();

        match (unreadable_gate, assessment.lineage.unread_owner.clone()) {
            (Some(why), _) | (None, Some(UnreadOwner::Pending(why))) => held(why, assessment),
            // Holding the pods of every operator whose kind the agent may not read would be an outage.
            // Those that no other check holds start, and the agent raises an alert.
            (None, Some(UnreadOwner::Refused(why))) if !required.is_empty() => held(why, assessment),
            _ => Assessment { verdict: self.weigh(&required, revision), ..assessment },
        }
    }

    /// Why a Gate that may cover the pod cannot be applied to it.
    fn unreadable_gate(&self, pod: &Pod, covering: &[String]) -> Option<String> {
        let ((_, name), rejected) = self.config.rejected.iter().find(|((kind, name), rejected)| {
            *kind == Kind::Gate
                && (rejected.may_cover(&pod.namespace, &pod.labels) || covering.contains(name))
        })?;
        Some(format!("this agent cannot read the Gate {name}: {}", rejected.reason))
    }

    fn gather_checks(&self, gates: &[&GateSpec], assessment: &mut Assessment) {
        for gate in gates {
            let role = if gate.is_enforced() { RunRole::Required } else { RunRole::Audit };
            for check in &gate.checks {
                self.want(&mut assessment.checks, check, role);
            }
        }
        let is_audited = gates.iter().any(|gate| gate.audit_annotated_checks);
        let role = if is_audited { RunRole::Audit } else { RunRole::Required };
        for name in assessment.lineage.named_checks() {
            self.want(&mut assessment.checks, &self.resolve(&assessment.lineage, name), role);
        }
        // A hook runs before there is anything to test.
        if assessment.lineage.is_hook {
            return;
        }
        let named = self.named_post_checks(&assessment.lineage);
        for check in self.with_predecessors(gates.iter().flat_map(|gate| &gate.post_checks).chain(&named)) {
            self.want(&mut assessment.checks, &check, RunRole::Post);
            assessment.post_checks.insert(check);
        }
    }

    /// The post-checks that have failed under `onPostCheckFailure: revoke`. Each is required until a release
    /// has cleared it, since a revision with no other check would otherwise stay revoked.
    fn revoking_checks(
        &self,
        gates: &[&GateSpec],
        lineage: &Lineage,
        revision: &Revision,
    ) -> BTreeSet<String> {
        let is_audited = gates.iter().any(|gate| gate.audit_annotated_checks);
        let mut covered = Vec::new();
        for gate in gates {
            if gate.is_enforced() && gate.on_post_check_failure == PostCheckPolicy::Revoke {
                covered.extend(gate.post_checks.iter().cloned());
                if !is_audited {
                    covered.extend(self.named_post_checks(lineage));
                }
            }
        }
        let owner = revision.owners.get(&lineage.owner);
        let mut checks = self.with_predecessors(&covered);
        checks.retain(|check| {
            let Some(run) = revision.runs.get(check) else { return false };
            let has_revoked = run.role == RunRole::Required && revision.revocations > 0;
            let is_released = owner.is_some_and(|owner| owner.is_released_from(check));
            run.state.has_failed() || (has_revoked && !is_released)
        });
        checks
    }

    /// The Check that a name in an annotation means.
    pub(super) fn resolve(&self, lineage: &Lineage, name: &str) -> String {
        let local = lineage.local_name(name).filter(|local| self.config.checks.contains_key(local));
        local.unwrap_or_else(|| name.to_owned())
    }

    fn named_post_checks(&self, lineage: &Lineage) -> Vec<String> {
        lineage.post_checks.iter().map(|name| self.resolve_post_check(lineage, name)).collect()
    }

    /// A Check runs once for a revision, so a task that is to run before and after has a twin named `NAME.post`.
    fn resolve_post_check(&self, lineage: &Lineage, name: &str) -> String {
        let check = self.resolve(lineage, name);
        let twin = crate::import::post_check_name(&check);
        if self.config.checks.contains_key(&twin) { twin } else { check }
    }

    /// The span of the pod's revision, whether or not any check applies to it.
    pub fn trace_of(&self, pod: &Pod) -> Option<Context> {
        let lineage = lineage(pod, self.cluster).ok()?;
        let has_gates_by_template =
            self.config.gates.values().any(|gate| gate.spec.revision == RevisionBasis::Template);
        let template = if has_gates_by_template { self.assess_checks(pod).template } else { String::new() };
        let id = self.revision_id(pod, &lineage, &template);
        Some(self.revisions.get(&id).map_or_else(
            || Context::of_revision(&id, lineage.traceparent.as_deref().unwrap_or_default()),
            |revision| revision.trace(),
        ))
    }

    /// Adds a check and those that it runs after, each in the weightiest role that it is wanted for.
    pub(super) fn want(&self, checks: &mut BTreeMap<String, RunRole>, check: &str, role: RunRole) {
        let mut queue = vec![check];
        while let Some(check) = queue.pop() {
            if checks.get(check).is_none_or(|known| role < *known) {
                checks.insert(check.to_owned(), role);
                if let Some(object) = self.config.checks.get(check) {
                    queue.extend(object.spec.after.iter().map(String::as_str));
                }
            }
        }
    }

    /// The verdict that the runs of the required checks add up to.
    fn weigh(&self, required: &[String], revision: Option<&Revision>) -> Verdict {
        let mut waiting = Vec::new();
        for check in required {
            let spec = self.config.check(check);
            let run = revision.and_then(|revision| revision.runs.get(check));
            let outstanding = match (run, &spec) {
                (Some(run), _) if run.state.has_failed() => {
                    return Verdict::Held(Hold::Failed {
                        check: check.clone(),
                        state: run.state,
                        message: run.message.clone(),
                    });
                }
                (Some(run), Ok(spec)) if run.state == RunState::Passed => {
                    momentary::look(spec, self.canaries, self.now).and_then(|look| look.verdict.err())
                }
                (Some(run), _) if matches!(run.state, RunState::Overridden | RunState::Adopted) => None,
                (_, Err(why)) => Some(why.clone()),
                (Some(run), _) if !run.message.is_empty() => Some(run.message.clone()),
                _ => Some("no result yet".to_owned()),
            };
            waiting.extend(outstanding.map(|saw| (check.clone(), saw)));
        }
        if required.is_empty() {
            Verdict::Free
        } else if waiting.is_empty() {
            Verdict::Passed
        } else {
            Verdict::Held(Hold::Waiting(waiting))
        }
    }
}
