//! Updates that admission objects to: those that would get round a hold, or turn one into an outage.

use super::{Hold, Judge};
use crate::cluster::{Controller, Name, Phase, Pod, Workload};
use crate::schema::Labels;
use crate::spec::DisruptiveUpdatePolicy;
use crate::text::count;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Objection {
    Warn(String),
    Refuse(String),
}

impl std::fmt::Display for Objection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Objection::Warn(message) | Objection::Refuse(message) => f.write_str(message),
        }
    }
}

/// An update of a Deployment, StatefulSet or DaemonSet that sets a rollout going.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    pub before: Controller,
    pub after: Controller,
    /// How many pods its strategy stops before their successors run.
    pub stops: u32,
}

impl Update {
    pub fn new(before: Controller, after: Controller, stops: u32) -> Update {
        Update { before, after, stops }
    }
}

impl Judge<'_> {
    /// An image that is set on a running pod starts at once, so it must have cleared its checks.
    pub fn object_to_image_change(&self, before: &Pod, after: &Pod) -> Option<Objection> {
        let is_still_held = after.node.is_none() && (after.is_gated() || self.is_permit(after));
        if self.bypassed || is_still_held || before.containers == after.containers {
            return None;
        }
        // As a new pod would be judged, so that it cannot borrow the release of an earlier version.
        let assess = |pod: &Pod| {
            self.assess_checks(&Pod { node: None, scheduling_gates: vec![super::GATE.into()], ..pod.clone() })
        };
        let (old, new) = (assess(before), assess(after));
        let hold = new.hold()?;
        let is_only_a_sidecar = !new.revision_id.is_empty() && old.revision_id == new.revision_id;
        if is_only_a_sidecar {
            return None;
        }
        Some(Objection::Refuse(format!(
            "an image that is set on a running pod cannot be held, and this one has checks outstanding: {hold}. \
             Change the pod's owner instead, or run `slipway preflight` on its manifest first"
        )))
    }

    pub fn object_to_update(&self, update: &Update) -> Option<Objection> {
        let workload = update.after.workload.as_deref()?;
        if self.bypassed || update.stops == 0 {
            return None;
        }
        let assessment = self.preview_controller(&update.after, workload, &Labels::new()).assessment;
        let hold = match assessment.hold()? {
            // The pods of an owner that is not known yet may well be free in a moment.
            Hold::Unknown(_) if assessment.needs.is_empty() => return None,
            hold => hold,
        };
        let running = self.running_pods(workload);
        let mut earlier_sets = self.replica_sets_with_template(workload);
        let same_images = self.revisions_with_images(&assessment.lineage.identity, &assessment.template);
        let has_run = |uid: &Name| same_images.iter().any(|revision| revision.has_run_under(uid));
        let returns_to_a_release = assessment.lineage.mutable_version && earlier_sets.any(has_run);
        if running == 0 || returns_to_a_release {
            return None;
        }
        let stopped = count(running.min(update.stops as usize), "running pod");
        // API servers cut a warning at 256 characters, so the remedy comes before the details.
        let message = format!(
            "this update stops {stopped} of {running}, and Slipway will hold what replaces them; run \
             `slipway preflight -f MANIFESTS` first. {}: {hold}",
            assessment.lineage.identity
        );
        let refuses = self.gates_of(&assessment).any(|gate| {
            gate.spec.is_enforced() && gate.spec.on_disruptive_update == DisruptiveUpdatePolicy::Refuse
        });
        if refuses && !self.is_rollback(update, workload) {
            return Some(Objection::Refuse(message));
        }
        Some(Objection::Warn(message))
    }

    fn running_pods(&self, workload: &Workload) -> usize {
        let uid = &workload.reference.uid;
        let is_ours = |pod: &Pod| {
            let Some(owner) = &pod.owner else { return false };
            let grandparent = self.cluster.controllers.get(&owner.uid).and_then(|set| set.owner.as_ref());
            owner.uid == *uid || grandparent.is_some_and(|owner| owner.uid == *uid)
        };
        let is_running =
            |pod: &Pod| pod.node.is_some() && pod.deleted.is_none() && pod.phase != Phase::Finished;
        let pods = self.cluster.pods.values().filter(|pod| pod.namespace == workload.namespace);
        pods.filter(|pod| is_running(pod) && is_ours(pod)).count()
    }

    /// The UIDs of the workload's ReplicaSets that have the template which it has now.
    fn replica_sets_with_template(&self, workload: &Workload) -> impl Iterator<Item = &Name> {
        let has_template = |set: &Controller| {
            set.owner.as_ref().is_some_and(|owner| owner.uid == workload.reference.uid)
                && set
                    .workload
                    .as_ref()
                    .is_some_and(|found| found.template.digest == workload.template.digest)
        };
        self.cluster.controllers.iter().filter(move |(_, set)| has_template(set)).map(|(uid, _)| uid)
    }

    /// Whether it goes back to a template in the workload's own history.
    fn is_rollback(&self, update: &Update, workload: &Workload) -> bool {
        let (uid, digest) = (&workload.reference.uid, &workload.template.digest);
        if update.before.workload.as_ref().is_some_and(|before| before.template.digest == *digest) {
            return false;
        }
        let had_replica_set = self.replica_sets_with_template(workload).next().is_some();
        let mut pinned = self.cluster.controller_revisions.values();
        had_replica_set || pinned.any(|earlier| earlier.owner == *uid && earlier.template.digest == *digest)
    }
}
