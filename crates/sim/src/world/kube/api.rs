//! The API server: the objects, and a log of the changes to them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use slipway_core::cluster::{Budget, Cluster, Controller, Name, Node, Phase, Pod, Resources};
use slipway_core::time::{Timestamp, after};

/// An object as it was and as it is. `None` where it does not exist.
#[derive(Clone, Debug)]
pub enum Change {
    Pod { old: Option<Arc<Pod>>, new: Option<Arc<Pod>> },
    Node { old: Option<Arc<Node>>, new: Option<Arc<Node>> },
    Controller { uid: Name, new: Option<Arc<Controller>> },
    Budget { key: Name, new: Option<Arc<Budget>> },
}

/// A Node with the pods that are bound to it.
#[derive(Clone)]
pub struct Host {
    pub node: Arc<Node>,
    pub pods: BTreeMap<Name, Arc<Pod>>,
    pub requested: Resources,
    by_owner: HashMap<Name, u32>,
}

impl Host {
    pub fn new(node: Arc<Node>) -> Host {
        Host { node, pods: BTreeMap::new(), requested: Resources::default(), by_owner: HashMap::new() }
    }

    pub fn add(&mut self, pod: &Arc<Pod>) {
        self.pods.insert(pod.uid.clone(), pod.clone());
        self.requested.add(&pod.needs.requests);
        if let (Some(owner), None) = (&pod.owner, pod.deleted) {
            *self.by_owner.entry(owner.uid.clone()).or_default() += 1;
        }
    }

    fn remove(&mut self, uid: &str) {
        let Some(pod) = self.pods.remove(uid) else { return };
        self.requested.subtract(&pod.needs.requests);
        if let (Some(owner), None) = (&pod.owner, pod.deleted) {
            *self.by_owner.entry(owner.uid.clone()).or_default() -= 1;
        }
    }

    /// How many pods of this one's owner it has, not counting those that are being deleted.
    pub fn siblings(&self, pod: &Pod) -> u32 {
        pod.owner.as_ref().and_then(|owner| self.by_owner.get(&owner.uid)).copied().unwrap_or(0)
    }

    /// The pods that are not a DaemonSet's.
    pub fn workloads(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values().filter(|pod| !is_daemon(pod))
    }
}

pub fn is_daemon(pod: &Pod) -> bool {
    pod.owner.as_ref().is_some_and(|owner| &*owner.kind == "DaemonSet")
}

#[derive(Default)]
pub struct Api {
    pods: BTreeMap<Name, Arc<Pod>>,
    hosts: BTreeMap<Name, Host>,
    controllers: BTreeMap<Name, Arc<Controller>>,
    budgets: BTreeMap<Name, Arc<Budget>>,
    /// What else the copy of a real cluster has: namespaces, volumes and their kin. None of it changes.
    backdrop: Cluster,
    changes: Vec<Change>,
    /// Of the latest write to a pod.
    version: u64,
}

impl Api {
    pub fn copy_of(mut cluster: Cluster) -> Api {
        let mut api = Api::default();
        for node in std::mem::take(&mut cluster.nodes).into_values() {
            api.hosts.insert(node.name.clone(), Host::new(node));
        }
        for pod in std::mem::take(&mut cluster.pods).into_values().filter(|pod| pod.phase != Phase::Finished)
        {
            if let Some(host) = api.host_of(&pod) {
                host.add(&pod);
            }
            api.pods.insert(pod.uid.clone(), pod);
        }
        api.controllers = std::mem::take(&mut cluster.controllers).into_iter().collect();
        api.budgets = std::mem::take(&mut cluster.budgets).into_iter().collect();
        Api { backdrop: cluster, ..api }
    }

    pub fn controllers(&self) -> &BTreeMap<Name, Arc<Controller>> {
        &self.controllers
    }

    pub fn budgets(&self) -> &BTreeMap<Name, Arc<Budget>> {
        &self.budgets
    }

    pub fn pods(&self) -> &BTreeMap<Name, Arc<Pod>> {
        &self.pods
    }

    pub fn hosts(&self) -> &BTreeMap<Name, Host> {
        &self.hosts
    }

    pub fn node(&self, name: &str) -> Option<&Arc<Node>> {
        self.hosts.get(name).map(|host| &host.node)
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// All that a new agent lists.
    pub fn list(&self) -> Cluster {
        Cluster {
            pods: self.pods.clone().into_iter().collect(),
            nodes: self.hosts.iter().map(|(name, host)| (name.clone(), host.node.clone())).collect(),
            controllers: self.controllers.clone().into_iter().collect(),
            budgets: self.budgets.clone().into_iter().collect(),
            ..self.backdrop.clone()
        }
    }

    fn host_of(&mut self, pod: &Pod) -> Option<&mut Host> {
        self.hosts.get_mut(pod.node.as_ref()?)
    }

    pub fn put_pod(&mut self, pod: Pod) {
        self.version += 1;
        let pod = Arc::new(Pod { resource_version: self.version.to_string(), ..pod });
        let old = self.pods.insert(pod.uid.clone(), pod.clone());
        if let Some(host) = self.host_of(&pod) {
            host.remove(&pod.uid);
            host.add(&pod);
        }
        self.changes.push(Change::Pod { old, new: Some(pod) });
    }

    pub fn edit_pod(&mut self, uid: &str, edit: impl FnOnce(&mut Pod)) {
        let Some(old) = self.pods.get(uid) else { return };
        let mut pod = Pod::clone(old);
        edit(&mut pod);
        self.put_pod(pod);
    }

    /// A bound pod gets its grace period, and any other goes at once.
    pub fn delete_pod(&mut self, uid: &str, now: Timestamp) {
        let Some(pod) = self.pods.get(uid) else { return };
        if pod.node.is_none() {
            self.remove_pod(uid);
        } else if pod.deleted.is_none() {
            self.edit_pod(uid, |pod| pod.deleted = Some(after(now, pod.grace)));
        }
    }

    pub fn remove_pod(&mut self, uid: &str) {
        let Some(pod) = self.pods.remove(uid) else { return };
        if let Some(host) = self.host_of(&pod) {
            host.remove(uid);
        }
        self.changes.push(Change::Pod { old: Some(pod), new: None });
    }

    /// Returns the pod, unless it was gone or going already.
    pub fn evict(&mut self, uid: &str, now: Timestamp) -> Result<Option<Arc<Pod>>, String> {
        let Some(pod) = self.pods.get(uid).filter(|pod| pod.deleted.is_none()).cloned() else {
            return Ok(None);
        };
        let budget = self.budgets.values_mut().find(|budget| budget.covers(&pod));
        if let (Some(budget), Phase::Running) = (budget, pod.phase) {
            let is_free = !pod.ready && budget.current_healthy >= budget.desired_healthy;
            if !is_free {
                if budget.disruptions_allowed < 1 {
                    return Err(format!("the disruption budget {} allows no eviction", budget.name));
                }
                Arc::make_mut(budget).disruptions_allowed -= 1;
            }
        }
        self.delete_pod(uid, now);
        Ok(Some(pod))
    }

    pub fn add_node(&mut self, node: Node) {
        let node = Arc::new(node);
        self.hosts.insert(node.name.clone(), Host::new(node.clone()));
        self.changes.push(Change::Node { old: None, new: Some(node) });
    }

    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let Some(host) = self.hosts.get_mut(name) else { return };
        let mut node = Node::clone(&host.node);
        edit(&mut node);
        if node != *host.node {
            let old = std::mem::replace(&mut host.node, Arc::new(node));
            self.changes.push(Change::Node { old: Some(old), new: Some(host.node.clone()) });
        }
    }

    /// Its pods are left for the garbage collector.
    pub fn remove_node(&mut self, name: &str) {
        if let Some(host) = self.hosts.remove(name) {
            self.changes.push(Change::Node { old: Some(host.node), new: None });
        }
    }

    pub fn put_controller(&mut self, uid: &Name, controller: Option<Controller>) {
        if store(&mut self.controllers, uid, controller) {
            self.changes
                .push(Change::Controller { uid: uid.clone(), new: self.controllers.get(uid).cloned() });
        }
    }

    pub fn put_budget(&mut self, key: &Name, budget: Option<Budget>) {
        if store(&mut self.budgets, key, budget) {
            self.changes.push(Change::Budget { key: key.clone(), new: self.budgets.get(key).cloned() });
        }
    }
}

/// `None` removes the object. Returns whether anything has changed.
fn store<T: PartialEq>(table: &mut BTreeMap<Name, Arc<T>>, key: &Name, object: Option<T>) -> bool {
    if table.get(key).map(Arc::as_ref) == object.as_ref() {
        return false;
    }
    match object {
        Some(object) => table.insert(key.clone(), Arc::new(object)),
        None => table.remove(key),
    };
    true
}
