//! Workload controllers, custom owners, ControllerRevisions and PodDisruptionBudgets.

use std::sync::Arc;
use std::time::Duration;

use kube::api::ApiResource;
use serde::Deserialize;
use serde_json::Value as Json;
use slipway_core::cluster::{self as model, Name, OwnerRef};
use slipway_core::fleet::taints::daemon_tolerations;
use slipway_core::selector::Selector;

use super::template::PodTemplate;
use super::{Interner, Meta, Pod, Wire, lenient, ours};

lenient! {
    pub struct Controller {
        api_version: String,
        kind: String,
        pub metadata: Meta,
        spec: Spec,
        status: Status,
    }

    struct Status {
        update_revision: Option<String>,
        current_revision: Option<String>,
        observed_generation: i64,
        desired_number_scheduled: Option<u32>,
    }

    struct Spec {
        replicas: Option<u32>,
        paused: bool,
        progress_deadline_seconds: Option<u32>,
        strategy: Strategy,
        template: PodTemplate,
        job_template: Option<JobTemplate>,
    }

    struct Strategy {
        r#type: String,
        rolling_update: RollingUpdate,
    }

    struct RollingUpdate {
        max_surge: Json,
    }

    struct JobTemplate {
        spec: JobSpec,
    }

    struct JobSpec {
        template: PodTemplate,
    }

    /// A custom resource. Nothing but its metadata can be relied on.
    pub struct CustomOwner {
        metadata: Meta,
    }

    /// A ControllerRevision.
    pub struct PinnedTemplate {
        metadata: Meta,
        /// Other controllers keep anything here.
        data: Json,
    }

    pub struct Budget {
        metadata: Meta,
        spec: BudgetSpec,
        status: BudgetStatus,
    }

    struct BudgetSpec {
        selector: Option<Selector>,
        unhealthy_pod_eviction_policy: String,
    }

    struct BudgetStatus {
        observed_generation: i64,
        disruptions_allowed: i64,
        current_healthy: i64,
        desired_healthy: i64,
    }
}

/// Its template is read twice: as any controller's, and as the pod that it would put on a node.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Json")]
pub struct DaemonSet {
    controller: Controller,
    pod: Pod,
}

impl TryFrom<Json> for DaemonSet {
    type Error = serde_json::Error;

    fn try_from(json: Json) -> Result<Self, Self::Error> {
        let mut controller = Controller::deserialize(&json)?;
        (controller.api_version, controller.kind) = ("apps/v1".into(), "DaemonSet".into());
        Ok(DaemonSet { controller, pod: Option::deserialize(&json["spec"]["template"])?.unwrap_or_default() })
    }
}

/// A [`PinnedTemplate`] that is reduced to the names of its containers.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ControllerRevision(PinnedTemplate);

fn container_names(template: &model::Template) -> Vec<String> {
    template.containers.iter().map(|container| container.name.clone()).collect()
}

fn reduce_metadata(metadata: Meta, interner: &mut Interner) -> model::Controller {
    model::Controller {
        owner: metadata.owner().map(|owner| interner.owners.share(owner)),
        labels: ours(metadata.labels),
        annotations: ours(metadata.annotations),
        created: metadata.creation_timestamp.unwrap_or_default(),
        ..Default::default()
    }
}

impl Wire for Controller {
    type Reduced = model::Controller;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn key(meta: &Meta) -> Name {
        meta.uid.as_str().into()
    }

    fn set_kind(&mut self, resource: &ApiResource) {
        self.api_version.clone_from(&resource.api_version);
        self.kind.clone_from(&resource.kind);
    }

    fn owner(reduced: &model::Controller) -> Option<&OwnerRef> {
        reduced.owner.as_deref()
    }

    fn reduce(self, interner: &mut Interner) -> model::Controller {
        let Controller { api_version, kind, metadata, spec, status } = self;
        let is_behind = status.observed_generation < metadata.generation;
        let has_no_node = status.desired_number_scheduled == Some(0) && !is_behind;
        let mut workload = model::Workload::default();
        workload.namespace = interner.names.share(metadata.namespace.as_str());
        workload.reference = Arc::new(OwnerRef {
            api_version: interner.names.share(api_version),
            kind: interner.names.share(kind),
            name: metadata.name.as_str().into(),
            uid: metadata.uid.as_str().into(),
        });
        workload.containers_written = metadata.containers_written();
        workload.is_idle = spec.replicas == Some(0) || spec.job_template.is_some() || has_no_node;
        workload.progress_deadline =
            spec.progress_deadline_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        workload.template = spec.job_template.map_or(spec.template, |job| job.spec.template).reduce(interner);
        let max_surge = spec.strategy.rolling_update.max_surge;
        model::Controller {
            is_behind: spec.paused || is_behind,
            replicas: spec.replicas,
            never_surges: spec.strategy.r#type == "Recreate" || max_surge == 0 || max_surge == "0%",
            containers: container_names(&workload.template),
            update_revision: status.update_revision,
            current_revision: status.current_revision,
            workload: Some(Arc::new(workload)),
            ..reduce_metadata(metadata, interner)
        }
    }
}

impl Wire for DaemonSet {
    type Reduced = model::Controller;

    fn meta(&self) -> &Meta {
        &self.controller.metadata
    }

    fn key(meta: &Meta) -> Name {
        Controller::key(meta)
    }

    fn owner(reduced: &model::Controller) -> Option<&OwnerRef> {
        Controller::owner(reduced)
    }

    fn reduce(self, interner: &mut Interner) -> model::Controller {
        let DaemonSet { controller, mut pod } = self;
        let is_deleted = controller.metadata.deletion_timestamp.is_some();
        pod.metadata.namespace.clone_from(&controller.metadata.namespace);
        let controller = controller.reduce(interner);
        let mut pod = pod.reduce(interner);
        Arc::make_mut(&mut pod.needs).tolerations.extend(daemon_tolerations());
        pod.owner = controller.workload.as_ref().map(|workload| workload.reference.clone());
        model::Controller { daemon: (!is_deleted).then(|| Arc::new(pod)), ..controller }
    }
}

impl Wire for CustomOwner {
    type Reduced = model::Controller;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn key(meta: &Meta) -> Name {
        Controller::key(meta)
    }

    fn owner(reduced: &model::Controller) -> Option<&OwnerRef> {
        Controller::owner(reduced)
    }

    fn reduce(self, interner: &mut Interner) -> model::Controller {
        reduce_metadata(self.metadata, interner)
    }
}

impl Wire for PinnedTemplate {
    type Reduced = model::ControllerRevision;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn reduce(self, interner: &mut Interner) -> model::ControllerRevision {
        let mut revision = model::ControllerRevision::default();
        revision.owner = self.metadata.owner().map(|owner| owner.uid).unwrap_or_default();
        revision.template =
            PodTemplate::deserialize(&self.data["spec"]["template"]).unwrap_or_default().reduce(interner);
        revision
    }
}

impl Wire for ControllerRevision {
    type Reduced = Vec<String>;

    fn meta(&self) -> &Meta {
        self.0.meta()
    }

    fn reduce(self, interner: &mut Interner) -> Vec<String> {
        container_names(&self.0.reduce(interner).template)
    }
}

impl Wire for Budget {
    type Reduced = model::Budget;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn reduce(self, interner: &mut Interner) -> model::Budget {
        let Budget { metadata, spec, status } = self;
        model::Budget {
            namespace: interner.names.share(metadata.namespace),
            name: metadata.name,
            selector: spec.selector,
            disruptions_allowed: status.disruptions_allowed,
            current_healthy: status.current_healthy,
            desired_healthy: status.desired_healthy,
            stale: status.observed_generation < metadata.generation,
            always_allows_unhealthy: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        }
    }
}
