//! What Slipway keeps of a Kubernetes cluster. Parts that pods have in common are shared.

mod needs;
mod pod;
mod resources;
mod storage;
mod workload;

pub use needs::*;
pub use pod::*;
pub use resources::*;
pub use storage::*;
pub use workload::*;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::schema::Labels;
use crate::selector::Selector;
use crate::taint::Taint;
use crate::time::Timestamp;

pub type Name = Arc<str>;
pub type Table<T> = HashMap<Name, Arc<T>>;

pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// The key of a namespaced object in a [`Table`].
pub fn qualified(namespace: &str, name: &str) -> Name {
    format!("{namespace}/{name}").into()
}

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    /// By UID.
    pub pods: Table<Pod>,
    /// By UID.
    pub controllers: Table<Controller>,
    pub nodes: Table<Node>,
    pub namespaces: Table<Namespace>,
    pub controller_revisions: Table<ControllerRevision>,
    /// The container names of ControllerRevisions of which no more is known.
    pub pinned_templates: Table<Vec<String>>,
    /// By UID, the custom resources of the kinds in `custom_kinds`.
    pub custom_owners: Table<Controller>,
    /// The kinds of custom resource that own pods or controllers. One that is left out is not looked at.
    pub custom_kinds: BTreeMap<CustomKind, KindAccess>,
    pub budgets: Table<Budget>,
    pub claims: Table<Claim>,
    pub volumes: Table<Volume>,
    pub storage_classes: Table<StorageClass>,
    /// By node.
    pub attach_limits: Table<AttachLimits>,
    pub attachments: Table<Attachment>,
}

impl Cluster {
    /// The immutable template from which a StatefulSet or DaemonSet made `pod`.
    pub fn controller_revision(&self, pod: &Pod, owner: &OwnerRef) -> Option<&ControllerRevision> {
        pinned(&self.controller_revisions, pod, owner)
    }

    /// That template's entry in `pinned_templates`.
    pub fn pinned_containers(&self, pod: &Pod, owner: &OwnerRef) -> Option<&[String]> {
        pinned(&self.pinned_templates, pod, owner).map(Vec::as_slice)
    }

    pub fn pod_named(&self, namespace: &str, name: &str) -> Option<&Arc<Pod>> {
        self.pods.values().find(|pod| &*pod.namespace == namespace && pod.name == name)
    }

    /// By its name, its instance's id, or its name up to the first dot.
    pub fn find_node(&self, name: &str) -> Option<&Arc<Node>> {
        let is_meant = |node: &&Arc<Node>| {
            node.instance.as_deref() == Some(name) || node.name.split('.').next() == Some(name)
        };
        let by_other_name =
            || self.nodes.values().filter(is_meant).max_by_key(|node| (node.ready, node.created, &node.name));
        self.nodes.get(name).or_else(by_other_name)
    }

    /// In name order, so that a plan does not depend on the order of a hash map.
    pub fn sorted_nodes(&self) -> Vec<&Arc<Node>> {
        let mut nodes: Vec<_> = self.nodes.values().collect();
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        nodes
    }
}

/// A StatefulSet labels its pods with a ControllerRevision's name, and a DaemonSet with the end of it.
fn pinned<'a, T>(table: &'a Table<T>, pod: &Pod, owner: &OwnerRef) -> Option<&'a T> {
    let hash = pod.template_hash()?;
    // Kubernetes cuts the owner's name to this length when it names a ControllerRevision.
    let prefix: String = owner.name.chars().take(223).collect();
    let names = [hash.to_owned(), format!("{prefix}-{hash}")];
    names.iter().find_map(|name| table.get(&qualified(&pod.namespace, name))).map(|found| &**found)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: Name,
    pub uid: Name,
    pub labels: Labels,
    /// Only those that Slipway reads.
    pub annotations: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// The EC2 instance, when the provider id names one.
    pub instance: Option<String>,
    /// It has no provider id, and so could be any instance.
    pub anonymous: bool,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_changed: Timestamp,
    pub created: Timestamp,
    pub deleting: bool,
    /// Slipway's own conditions, by type.
    pub conditions: BTreeMap<String, Condition>,
}

impl Node {
    pub fn taint(&self, key: &str) -> Option<&Taint> {
        self.taints.iter().find(|taint| taint.key == key)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Condition {
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    pub labels: Labels,
    /// When the label that turns the webhook on was last written.
    pub gate_label_written: Option<Timestamp>,
    /// When any of its labels was.
    pub labels_written: Option<Timestamp>,
}

/// A Deployment, ReplicaSet, ReplicationController, StatefulSet, DaemonSet, Job or CronJob.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Controller {
    /// Only the labels and annotations that Slipway reads.
    pub labels: Labels,
    pub annotations: Labels,
    pub owner: Option<Arc<OwnerRef>>,
    pub created: Timestamp,
    /// It is paused, or has yet to act on its latest spec.
    pub is_behind: bool,
    pub replicas: Option<u32>,
    /// A Deployment whose own rollouts never run a new pod beside an old one.
    pub never_surges: bool,
    /// The container names of its pod template.
    pub containers: Vec<String>,
    /// For a StatefulSet, the ControllerRevision from which it makes pods now.
    pub update_revision: Option<String>,
    /// And the one that it is moving on from, until its rollout ends.
    pub current_revision: Option<String>,
    /// For a DaemonSet, the pod that it would put on a node.
    pub daemon: Option<Arc<Pod>>,
    pub workload: Option<Arc<Workload>>,
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {
    pub namespace: Name,
    pub name: String,
    /// `None` matches no pod.
    pub selector: Option<Selector>,
    pub disruptions_allowed: i64,
    pub current_healthy: i64,
    pub desired_healthy: i64,
    /// Its status has not caught up with its spec, and the Eviction API then refuses.
    pub stale: bool,
    pub always_allows_unhealthy: bool,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}
