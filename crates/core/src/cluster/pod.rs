//! What Slipway keeps of a pod, and of the reference to its owner.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Condition, Name, Needs, Resources};
use crate::annotations::{DAEMON_POD, MIRROR_POD};
use crate::schema::Labels;
use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: Name,
    pub namespace: Name,
    pub name: String,
    pub resource_version: String,
    pub labels: Arc<Labels>,
    /// Only those that Slipway reads.
    pub annotations: Arc<Labels>,
    pub owner: Option<Arc<OwnerRef>>,
    pub containers: Arc<Vec<Container>>,
    /// The containers have not changed since this time.
    pub containers_written: Timestamp,
    /// For a pod with no template: a digest of its containers' commands and environments.
    pub containers_digest: Option<Name>,
    pub needs: Arc<Needs>,
    /// Its PersistentVolumeClaims, as keys of `Cluster::claims`.
    pub claims: Vec<Name>,
    pub scheduler: Name,
    pub scheduling_gates: Vec<String>,
    pub node: Option<Name>,
    pub nominated_node: Option<Name>,
    /// The autoscaler made that nomination, and not a scheduler.
    pub is_nominated_by_us: bool,
    pub phase: Phase,
    pub has_succeeded: bool,
    pub ready: bool,
    /// When `ready` last changed.
    pub readiness_changed: Option<Timestamp>,
    /// The images that its kubelet runs, each as the pod names it and with its digest.
    pub pinned_images: Option<Arc<[String]>>,
    /// A scheduler has looked and found no node.
    pub unschedulable: bool,
    /// What that scheduler said.
    pub scheduler_message: Option<Name>,
    /// When a scheduler first refused the pod.
    pub unschedulable_since: Option<Timestamp>,
    /// It was made for one node, which it names.
    pub is_pinned: bool,
    /// When its kubelet took it on.
    pub started: Option<Timestamp>,
    pub ip: Option<std::net::IpAddr>,
    pub created: Timestamp,
    /// When its grace period ends, once it is being deleted.
    pub deleted: Option<Timestamp>,
    pub grace: Duration,
    /// The condition `slipway.dev/ChecksPassed`.
    pub checks_condition: Option<Arc<Condition>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    /// Succeeded or failed.
    Finished,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Container {
    pub name: String,
    pub image: String,
}

/// The controlling owner of an object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct OwnerRef {
    pub api_version: Name,
    pub kind: Name,
    pub name: Name,
    pub uid: Name,
}

impl OwnerRef {
    /// Whether it is one of Kubernetes' own controllers, which `Cluster::controllers` holds.
    pub fn is_watched(&self) -> bool {
        matches!(
            (&*self.api_version, &*self.kind),
            ("apps/v1", "ReplicaSet" | "Deployment" | "StatefulSet" | "DaemonSet")
                | ("batch/v1", "Job" | "CronJob")
                | ("v1", "ReplicationController")
        )
    }
}

impl fmt::Display for OwnerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

impl Pod {
    pub(crate) fn total_requests(pods: &[Arc<Pod>]) -> Resources {
        let mut requests = Resources::default();
        for pod in pods {
            requests.add(&pod.needs.requests);
        }
        requests
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// Which of its StatefulSet's or DaemonSet's templates it was made from.
    pub fn template_hash(&self) -> Option<&str> {
        self.labels.get("controller-revision-hash").map(String::as_str)
    }

    /// Not yet on a node, and still wanting one.
    pub fn is_waiting(&self) -> bool {
        self.node.is_none() && self.deleted.is_none() && self.phase != Phase::Finished
    }

    /// Whether it carries our scheduling gate.
    pub fn is_gated(&self) -> bool {
        self.scheduling_gates.iter().any(|gate| gate == crate::gate::GATE)
    }

    pub fn is_daemon(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| &*owner.kind == "DaemonSet")
            || self.annotation(DAEMON_POD) == Some("true")
    }

    pub fn is_mirror(&self) -> bool {
        self.annotations.contains_key(MIRROR_POD)
    }

    /// Work that is on a node by choice, as opposed to what every node runs.
    pub fn is_workload(&self) -> bool {
        self.phase != Phase::Finished && !self.is_daemon() && !self.is_mirror()
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
