//! What a controller would make pods from, and the custom resources that own controllers.

use std::sync::Arc;
use std::time::Duration;

use super::{Container, Name, OwnerRef, Pod};
use crate::schema::Labels;
use crate::time::Timestamp;

/// The parts of a pod template that decide its revision and its checks.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Template {
    pub labels: Arc<Labels>,
    /// Only those that Slipway reads.
    pub annotations: Arc<Labels>,
    pub containers: Arc<Vec<Container>>,
    pub scheduler: Name,
    /// See [`crate::gate::template_digest`].
    pub digest: Name,
}

impl Template {
    /// A pod as its controller would send it to admission.
    pub fn pod(&self, namespace: &Name) -> Pod {
        Pod {
            namespace: namespace.clone(),
            labels: self.labels.clone(),
            annotations: self.annotations.clone(),
            containers: self.containers.clone(),
            scheduler: self.scheduler.clone(),
            ..Pod::default()
        }
    }
}

/// A controller, as the maker of pods.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    pub namespace: Name,
    /// How its pods would name it.
    pub reference: Arc<OwnerRef>,
    pub template: Template,
    /// The template's containers have not changed since this time.
    pub containers_written: Timestamp,
    /// It wants no pod for now: it has no replicas, no node to run on, or a schedule.
    pub is_idle: bool,
    /// A Deployment's `progressDeadlineSeconds`.
    pub progress_deadline: Option<Duration>,
}

/// A ControllerRevision: a template that a StatefulSet or DaemonSet has had.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ControllerRevision {
    /// The UID of the controller.
    pub owner: Name,
    pub template: Template,
}

/// A kind of custom resource, by API group and name.
pub type CustomKind = (Name, Name);

/// How far the reading of one kind of custom resource has come.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum KindAccess {
    /// No list has ended yet. Holds the last error, if there was one.
    Pending(Option<String>),
    Listed,
    /// The API server does not serve the kind, or not to this agent.
    Refused(String),
}

impl OwnerRef {
    /// `None` for Kubernetes' own controllers, and for core objects such as a pod or a node.
    pub fn custom_kind(&self) -> Option<CustomKind> {
        if self.is_watched() {
            return None;
        }
        let (group, _version) = self.api_version.split_once('/')?;
        Some((group.into(), self.kind.clone()))
    }
}
