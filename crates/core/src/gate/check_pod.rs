//! The pods of `job` checks, which the gate must not hold.

use super::job_template::fill_image;
use super::{CHECK_JOB_LABEL, CHECK_JOB_PREFIX, Judge, is_same_image};
use crate::cluster::Pod;

pub(super) fn claims_to_run_a_check(pod: &Pod) -> bool {
    pod.labels.contains_key(CHECK_JOB_LABEL)
        && pod
            .owner
            .as_ref()
            .is_some_and(|owner| &*owner.kind == "Job" && owner.name.starts_with(CHECK_JOB_PREFIX))
}

impl Judge<'_> {
    /// Anyone may set a label, so the pod must also be the very one that an open run calls for.
    pub(super) fn runs_a_check(&self, pod: &Pod) -> bool {
        let revision = pod.labels.get(CHECK_JOB_LABEL).and_then(|id| self.revisions.get(id));
        let (Some(revision), Some(owner)) = (revision, &pod.owner) else { return false };
        if &*owner.kind != "Job" || !self.cluster.controllers.contains_key(&owner.uid) {
            return false;
        }
        revision.runs.values().filter(|run| run.state.is_open()).any(|run| {
            let Some(job) = self.config.checks.get(&run.check).and_then(|check| check.spec.job.as_ref())
            else {
                return false;
            };
            let mut containers = job.template.0.spec.iter().flat_map(|spec| &spec.containers);
            owner.name.starts_with(&revision.job_prefix(&run.check))
                && *pod.namespace == **job.namespace.as_ref().unwrap_or(&revision.identity.namespace)
                && containers.all(|wanted| {
                    let Ok(image) = fill_image(wanted.image.as_deref().unwrap_or_default(), revision) else {
                        return false;
                    };
                    let mut found = pod.containers.iter();
                    found.any(|found| found.name == wanted.name && is_same_image(&image, &found.image))
                })
        })
    }
}
