//! Which record a pod belongs to, where its lineage alone does not settle that.

use super::{Assessment, Identity, Judge, Lineage, Revision, Run};
use crate::cluster::Pod;

impl Judge<'_> {
    /// `template` is the digest that is part of the revision, or empty.
    pub(super) fn revision_id(&self, pod: &Pod, lineage: &Lineage, template: &str) -> String {
        let id = lineage.identity.id_with_template(&self.scope.cluster, template);
        let own = self.revisions.get(&id).map(|revision| &**revision);
        if lineage.mutable_version
            && let Some(other) = self.under_another_version(pod, lineage, template, own)
        {
            return other.id.clone();
        }
        if own.is_some() {
            return id;
        }
        // The same images may have been decided on under the first one's tag.
        let by_first_image = lineage.first_image_version.clone().and_then(|version| {
            let identity = Identity { version, ..lineage.identity.clone() };
            self.revisions.get(&identity.id_with_template(&self.scope.cluster, template))
        });
        match by_first_image {
            Some(earlier) if earlier.released_at.is_some() || is_rejected(earlier) => earlier.id.clone(),
            _ => id,
        }
    }

    /// A version on the owner may be newer than the pod, whose images then say which revision it is of.
    fn under_another_version(
        &self,
        pod: &Pod,
        lineage: &Lineage,
        template: &str,
        own: Option<&Revision>,
    ) -> Option<&Revision> {
        let same_images = self.revisions_with_images(&lineage.identity, template).into_iter();
        if pod.node.is_some() {
            return same_images.max_by_key(|revision| (revision.released_at, revision.created_at));
        }
        // A ReplicaSet's pods stay what they were. `rollout undo` leaves the newer version on its Deployment.
        let set = pod.owner.as_ref().filter(|owner| &*owner.kind == "ReplicaSet");
        if let Some(set) = set
            && lineage.owner.starts_with("Deployment/")
            && !own.is_some_and(is_rejected)
            && let Some(earlier) = same_images
                .clone()
                .filter(|revision| revision.has_run_under(&set.uid))
                .max_by_key(|found| found.created_at)
        {
            return Some(earlier);
        }
        // The newest, so that a pod that waits cannot borrow an older release.
        if lineage.outdated_version { same_images.max_by_key(|revision| revision.created_at) } else { None }
    }

    /// The revision that the pod would be of if its Gates' `revision` were `images` instead of `template`,
    /// or the other way round.
    pub(super) fn twin(&self, pod: &Pod, assessment: &Assessment) -> Option<&Revision> {
        let template = if assessment.template.is_empty() { &assessment.lineage.template } else { "" };
        let id = self.revision_id(pod, &assessment.lineage, template);
        if id == assessment.revision_id {
            return None;
        }
        self.revisions.get(&id).map(|revision| &**revision)
    }

    /// A pod stays of its twin while a person's last word on it is a no, so that no switch of
    /// `revision` gets round that.
    pub(super) fn rejected_twin(&self, pod: &Pod, assessment: &Assessment) -> Option<&Revision> {
        if assessment.checks.is_empty() {
            return None;
        }
        let twin = self.twin(pod, assessment)?;
        let own = self.revisions.get(&assessment.revision_id);
        let is_last_word = |run: &Run| {
            let own_run = own.and_then(|own| own.runs.get(&run.check));
            run.is_rejected() && own_run.and_then(|run| run.finished_at) < run.finished_at
        };
        let mut runs = assessment.checks.keys().filter_map(|check| twin.runs.get(check));
        runs.any(is_last_word).then_some(twin)
    }
}

fn is_rejected(revision: &Revision) -> bool {
    revision.runs.values().any(Run::is_rejected)
}
