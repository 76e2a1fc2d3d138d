//! What a recorded release stands for.

use std::collections::{BTreeMap, BTreeSet};

use super::{Assessment, Judge, Owner, Release, Revision, RunRole};
use crate::cluster::Pod;
use crate::config::Object;
use crate::spec::GateSpec;

/// Why a pod needs a check.
#[derive(Clone, Copy)]
pub(super) enum Reason<'a> {
    Gate(&'a str, &'a Object<GateSpec>),
    NamedByPod,
    NamedByOwner,
}

/// A release that the agent asks the server to record.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Grant {
    pub revision_id: String,
    /// As the agent knew it. A grant from before a later revocation is refused.
    pub revocations: u32,
    pub owner: String,
    pub release: Release,
}

impl Judge<'_> {
    /// The release that a pod has earned by passing, or `None` if there is no record to put it in.
    pub fn grant(&self, pod: &Pod, assessment: &Assessment) -> Option<Grant> {
        let revision = self.revisions.get(&assessment.revision_id)?;
        let has_room = revision.has_room_for(&assessment.lineage.owner);
        has_room.then(|| Grant { revocations: revision.revocations, ..self.draft_grant(pod, assessment) })
    }

    pub(super) fn draft_grant(&self, pod: &Pod, assessment: &Assessment) -> Grant {
        let lineage = &assessment.lineage;
        let release = Release {
            checks: assessment.needs.clone(),
            named_checks: lineage.named_checks().map(|name| self.resolve(lineage, name)).collect(),
            labels: (*pod.labels).clone(),
            ..Release::default()
        };
        Grant {
            revision_id: assessment.revision_id.clone(),
            revocations: 0,
            owner: lineage.owner.clone(),
            release,
        }
    }

    /// Each check that is enforced on the pod, with the reason. Those that they run after are left out.
    pub(super) fn demands(&self, assessment: &Assessment) -> Vec<(String, Reason<'_>)> {
        let mut demands = Vec::new();
        let gates = || assessment.gates.iter().filter_map(|name| self.config.gates.get_key_value(name));
        for (name, gate) in gates().filter(|(_, gate)| gate.spec.is_enforced()) {
            demands.extend(gate.spec.checks.iter().map(|check| (check.clone(), Reason::Gate(name, gate))));
        }
        if !gates().any(|(_, gate)| gate.spec.audit_annotated_checks) {
            let lineage = &assessment.lineage;
            for name in lineage.named_checks() {
                let is_own = lineage.checks.get(name) == Some(&true);
                let reason = if is_own { Reason::NamedByPod } else { Reason::NamedByOwner };
                demands.push((self.resolve(lineage, name), reason));
            }
        }
        demands
    }

    /// The checks that the pod still owes, or `None` if no release concerns it.
    pub(super) fn owed(&self, assessment: &Assessment, revision: &Revision) -> Option<BTreeSet<String>> {
        let released_at = revision.released_at?;
        let owner = revision.owners.get(&assessment.lineage.owner);
        let mut owed = BTreeSet::new();
        if revision.is_released_by_owner {
            let owner = owner.filter(|owner| !owner.releases.is_empty())?;
            for (check, reason) in self.demands(assessment) {
                if !owner.is_released_from(&check) && !is_gained(&check, reason, assessment, owner, revision)
                {
                    owed.extend(self.with_predecessors([&check]));
                }
            }
        } else {
            owed = self.owed_after_whole_release(assessment, revision, released_at);
        }
        if let Some(owner) = owner {
            // A check that it once had to pass may be back as the predecessor of another.
            let is_enforced = |check: &&String| assessment.checks.get(*check) == Some(&RunRole::Required);
            owed.extend(owner.required.iter().filter(is_enforced).cloned());
            owed.retain(|check| !owner.is_released_from(check));
        }
        Some(owed)
    }

    /// The Gates that cover the pod.
    pub(super) fn gates_of(&self, assessment: &Assessment) -> impl Iterator<Item = &Object<GateSpec>> {
        assessment.gates.iter().filter_map(|name| self.config.gates.get(name))
    }

    /// These checks, and all that they run after.
    pub(super) fn with_predecessors<'c>(
        &self,
        checks: impl IntoIterator<Item = &'c String>,
    ) -> BTreeSet<String> {
        let mut all = BTreeMap::new();
        for check in checks {
            self.want(&mut all, check, RunRole::Required);
        }
        all.into_keys().collect()
    }
}

/// Whether the check came to pods like this one only after their release. Such a check holds no
/// replacement and no rollback, unless a person has rejected the revision under it.
fn is_gained(
    check: &str,
    reason: Reason<'_>,
    assessment: &Assessment,
    owner: &Owner,
    revision: &Revision,
) -> bool {
    if owner.required.contains(check) || revision.runs.get(check).is_some_and(|run| run.is_rejected()) {
        return false;
    }
    let was_named = || {
        let local = assessment.lineage.local_name(check);
        let mut named = owner.releases.iter().flat_map(|release| &release.named_checks);
        named.any(|name| {
            // A name of Keptn's may have meant the other Check at the time.
            name == check
                || Some(name) == local.as_ref()
                || assessment.lineage.local_name(name).as_deref() == Some(check)
        })
    };
    let has_run = |uid: &str| owner.controllers.iter().any(|known| known == uid);
    match reason {
        Reason::Gate(_, gate) => {
            owner.releases.iter().any(|release| gate.spec.selector.matches(&release.labels))
        }
        Reason::NamedByPod => was_named(),
        Reason::NamedByOwner => was_named() || assessment.lineage.controller.as_deref().is_some_and(has_run),
    }
}
