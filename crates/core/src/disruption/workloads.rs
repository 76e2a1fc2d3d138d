//! How the workloads whose pods are moved are getting on.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Workload;
use crate::cluster::{Cluster, Name, Phase, Pod};
use crate::time::Timestamp;

/// Of one controller's pods that are not on their way out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub ready: u32,
    pub placed: u32,
    pub waiting: u32,
    newest_unready: Option<Timestamp>,
}

/// By a controller's UID.
pub(super) struct Tallies<'a> {
    cluster: &'a Cluster,
    by_owner: HashMap<&'a str, Tally>,
}

impl<'a> Tallies<'a> {
    pub fn new(cluster: &'a Cluster) -> Tallies<'a> {
        let mut by_owner: HashMap<&str, Tally> = HashMap::new();
        for pod in cluster.pods.values().filter(|pod| pod.deleted.is_none() && pod.phase != Phase::Finished) {
            let Some(owner) = &pod.owner else { continue };
            if pod.is_released() {
                continue;
            }
            let tally = by_owner.entry(&owner.uid).or_default();
            if pod.node.is_some() {
                tally.placed += 1;
            } else {
                tally.waiting += 1;
            }
            if pod.ready {
                tally.ready += 1;
            } else {
                tally.newest_unready = tally.newest_unready.max(Some(pod.created));
            }
        }
        Tallies { cluster, by_owner }
    }

    pub fn of(&self, owner: &str) -> Tally {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }

    pub fn replicas(&self, owner: &str) -> Option<u32> {
        self.cluster.controllers.get(owner)?.replicas
    }

    pub fn workloads<'p>(&self, pods: impl Iterator<Item = &'p Arc<Pod>>) -> BTreeMap<String, Workload> {
        let mut workloads = BTreeMap::new();
        for pod in pods {
            let Some(owner) = &pod.owner else { continue };
            workloads.entry(owner.uid.to_string()).or_insert_with(|| Workload {
                name: format!("{} {}/{}", owner.kind, pod.namespace, owner.name),
                ready: self.of(&owner.uid).ready,
                replicas: self.replicas(&owner.uid),
            });
        }
        workloads
    }

    /// Whether it has as many Ready pods as it had and still wants, or lacks only pods that are older than the move.
    pub fn has_recovered(&self, owner: &str, before: &Workload, began: Timestamp) -> bool {
        let tally = self.of(owner);
        let has_unready_newcomer =
            tally.newest_unready.is_some_and(|created| created.as_second() >= began.as_second());
        match (before.replicas, self.replicas(owner)) {
            (Some(_), Some(replicas)) => {
                let wanted = before.ready.min(replicas);
                tally.ready >= wanted || (!has_unready_newcomer && tally.placed >= replicas)
            }
            (Some(_), None) => true,
            (None, _) => tally.ready >= before.ready || !has_unready_newcomer,
        }
    }
}

/// The UIDs of the ReplicaSets and StatefulSets whose pods a rollout is replacing.
pub(super) fn rollouts(cluster: &Cluster) -> HashSet<&Name> {
    let mut sets_by_parent: HashMap<&Name, Vec<&Name>> = HashMap::new();
    let mut rolling = HashSet::new();
    for (uid, controller) in &cluster.controllers {
        if let (Some(parent), Some(1..)) = (&controller.owner, controller.replicas)
            && matches!(&*parent.kind, "Deployment" | "Rollout")
        {
            sets_by_parent.entry(&parent.uid).or_default().push(uid);
        }
        if controller.current_revision.is_some() && controller.current_revision != controller.update_revision
        {
            rolling.insert(uid);
        }
    }
    rolling.extend(sets_by_parent.into_values().filter(|sets| sets.len() > 1).flatten());
    rolling
}
