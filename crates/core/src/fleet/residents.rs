//! The pods that are on a node because it exists, found in one pass for all groups.

use std::collections::HashMap;
use std::sync::Arc;

use crate::cluster::{Cluster, Node, Phase, Pod};

#[derive(Default)]
pub(super) struct Residents<'a> {
    /// Daemons, static pods, pinned pods and pods with device claims.
    by_node: HashMap<&'a str, Vec<&'a Arc<Pod>>>,
    /// By its DaemonSet's UID.
    newest_daemons: HashMap<&'a str, &'a Arc<Pod>>,
}

impl<'a> Residents<'a> {
    pub fn of(cluster: &'a Cluster) -> Residents<'a> {
        let mut residents = Residents::default();
        for pod in cluster.pods.values().filter(|pod| pod.phase != Phase::Finished) {
            let Some(node) = pod.node.as_deref() else { continue };
            if pod.is_workload() && !pod.is_pinned && !pod.needs.has_device_claims() {
                continue;
            }
            residents.by_node.entry(node).or_default().push(pod);
            if let Some(owner) = pod.owner.as_ref().filter(|owner| &*owner.kind == "DaemonSet") {
                let newest = residents.newest_daemons.entry(&owner.uid).or_insert(pod);
                if (pod.created, &pod.uid) > (newest.created, &newest.uid) {
                    *newest = pod;
                }
            }
        }
        residents
    }

    pub fn on(&self, node: &Node) -> &[&'a Arc<Pod>] {
        self.by_node.get(&*node.name).map_or(&[], Vec::as_slice)
    }

    pub fn newest_daemon(&self, daemon_set: &str) -> Option<&'a Arc<Pod>> {
        self.newest_daemons.get(daemon_set).copied()
    }
}
