//! The verdict on pods that do not exist yet.

use super::lineage::future_lineage;
use super::{Assessment, Judge, lineage};
use crate::cluster::{Controller, Pod, Workload};
use crate::schema::Labels;

/// What pods would be made from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "there is one for each object of a preflight")]
pub enum Blueprint {
    /// A controller, with its [`Workload`].
    Controller(Controller),
    Pod(Pod),
}

/// A pod that does not exist yet, and what the gate would say of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preview {
    pub pod: Pod,
    pub assessment: Assessment,
}

impl Judge<'_> {
    /// Judges as if a hold reached the pod and no bypass were on: either may be so by the time it is made.
    /// `new_labels` are those that the same manifests give its namespace.
    pub fn preview(&self, blueprint: &Blueprint, new_labels: &Labels) -> Option<Preview> {
        match blueprint {
            Blueprint::Controller(controller) => {
                Some(self.preview_controller(controller, controller.workload.as_ref()?, new_labels))
            }
            Blueprint::Pod(pod) => {
                let pod = gated(pod.clone());
                let labels = self.labels_of_namespace(&pod.namespace, new_labels);
                let assessment = self.assess_as(&pod, Some(&labels), || lineage(&pod, self.cluster));
                Some(Preview { pod, assessment })
            }
        }
    }

    pub(super) fn preview_controller(
        &self,
        controller: &Controller,
        workload: &Workload,
        new_labels: &Labels,
    ) -> Preview {
        let pod = gated(workload.template.pod(&workload.namespace));
        let labels = self.labels_of_namespace(&pod.namespace, new_labels);
        let lineage = || future_lineage(&pod, controller, workload, self.cluster);
        let assessment = self.assess_as(&pod, Some(&labels), lineage);
        Preview { pod, assessment }
    }

    fn labels_of_namespace(&self, name: &str, new_labels: &Labels) -> Labels {
        let mut labels =
            self.cluster.namespaces.get(name).map(|found| found.labels.clone()).unwrap_or_default();
        labels.extend(new_labels.clone());
        labels.insert("kubernetes.io/metadata.name".into(), name.into());
        labels
    }
}

fn gated(pod: Pod) -> Pod {
    Pod { scheduling_gates: vec![super::GATE.to_owned()], node: None, ..pod }
}
