//! The Gate: which pods need which checks.

use std::time::Duration;

use crate::names;
use crate::schema::{Labels, Reader, above_zero, choice, record};
use crate::selector::Selector;

choice! {
    pub enum GateMode { Enforce = "enforce", Audit = "audit" }
}

choice! {
    #[non_exhaustive]
    pub enum RevisionBasis { Images = "images", Template = "template" }
}

choice! {
    #[non_exhaustive]
    pub enum DisruptiveUpdatePolicy { Warn = "warn", Refuse = "refuse" }
}

choice! {
    #[non_exhaustive]
    pub enum PostCheckPolicy { Report = "report", Revoke = "revoke" }
}

record! {
    /// Which pods need which checks.
    pub struct GateSpec {
        /// The namespaces that it covers. Leave it out for all.
        namespaces: Vec<String> => names::namespace,
        /// The pods that it covers, by label. Leave it out for all.
        selector: Selector,
        /// Checks that a revision must pass before its pods start.
        checks: Vec<String> => names::object,
        /// Checks run once a revision's first pod is Ready. See `onPostCheckFailure`.
        post_checks: Vec<String> => names::object,
        /// `audit` runs and records the checks, and holds nothing.
        mode: GateMode = "enforce",
        /// Checks that covered pods name by annotation are only audited too.
        audit_annotated_checks: bool = "false",
        /// Whether nodes may boot for pods while this Gate holds them.
        prewarm: bool = "true",
        /// The namespaces that it covers, by label. With `namespaces`, both must hold.
        namespace_selector: Selector,
        /// What makes a new revision, besides its version: other `images`, or any change of the pod `template`.
        revision: RevisionBasis = "images",
        /// What admission does with an update that would stop pods and then hold their successors.
        on_disruptive_update: DisruptiveUpdatePolicy = "warn",
        /// `revoke` also holds the revision's new pods, until the failed post-check passes or is overridden.
        on_post_check_failure: PostCheckPolicy = "report",
        /// How long a release may go without a Ready pod: by default a Deployment's progress deadline, else 10m.
        ready_timeout: Option<Duration> => above_zero,
        /// The apps that it covers. A workload that names no app is one by itself. Leave it out for all.
        apps: Vec<String> => names::not_blank,
    }
    checked by check_gate
}

fn check_gate(gate: &GateSpec, at: &mut Reader) {
    if gate.audit_annotated_checks && gate.mode != GateMode::Audit && at.sound(&["mode"]) {
        at.problem_at("auditAnnotatedChecks", "needs mode: audit");
    }
    for (index, name) in gate.post_checks.iter().enumerate().filter(|(_, name)| gate.checks.contains(name)) {
        at.key("postChecks", |at| {
            at.item(index, |at| at.problem(format!("{name} is also in checks, and a check runs once")))
        });
    }
}

impl GateSpec {
    pub fn is_enforced(&self) -> bool {
        self.mode == GateMode::Enforce
    }

    /// Whether it covers a namespace, by name and by labels.
    pub fn selects_namespace(&self, name: &str, labels: &Labels) -> bool {
        self.covers_namespace(name) && self.namespace_selector.matches(labels)
    }

    pub fn covers_app(&self, app: &str) -> bool {
        self.apps.is_empty() || self.apps.iter().any(|listed| listed == app)
    }

    /// By name alone.
    pub fn covers_namespace(&self, namespace: &str) -> bool {
        self.namespaces.is_empty() || self.namespaces.iter().any(|listed| listed == namespace)
    }

    /// Leaves `namespaceSelector` and `apps` aside.
    pub fn covers(&self, namespace: &str, labels: &Labels) -> bool {
        self.covers_namespace(namespace) && self.selector.matches(labels)
    }
}
