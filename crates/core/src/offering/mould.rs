//! What all new nodes of a fleet have in common, whatever their type.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Size, labels};
use crate::cloud::Market;
use crate::cluster::{AttachLimits, Cluster, EBS_DRIVER, Node, Pod, Resources};
use crate::fit::{Slot, admits};
use crate::fleet::Shape;
use crate::fleet::shape::{NEW_NODE, ZONE_LABELS};
use crate::schema::Labels;
use crate::taint::Taint;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Mould {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// What has been seen on nodes with accelerators, and is expected of no others.
    pub accelerator_labels: Labels,
    pub accelerator_taints: Vec<Taint>,
    pub zone_labels: BTreeMap<String, Labels>,
    pub static_requests: Resources,
    pub attach_limits: AttachLimits,
    /// Of every DaemonSet, whether or not it runs on these nodes.
    pub daemons: Vec<Arc<Pod>>,
}

impl Mould {
    pub fn shape(&self, size: &Size, zone: &str, market: Market) -> Shape {
        let machine = &size.model.machine;
        let mut node = Node {
            labels: self.labels.clone(),
            taints: self.taints.clone(),
            allocatable: size.allocatable.clone(),
            capacity: size.capacity.clone(),
            ready: true,
            ..Node::default()
        };
        if !machine.accelerators.is_empty() {
            node.labels.extend(self.accelerator_labels.clone());
            node.taints.extend(self.accelerator_taints.clone());
        }
        node.labels.extend(Labels::clone(&size.model.labels));
        node.labels.extend(labels::of_market(market).map(|(key, value)| (key.to_owned(), value.to_owned())));
        node.labels.extend(ZONE_LABELS.map(|key| (key.to_owned(), zone.to_owned())));
        node.labels.extend(self.zone_labels.get(zone).cloned().unwrap_or_default());

        let mut limits = self.attach_limits.clone();
        limits.extend(machine.volume_limit.map(|limit| (EBS_DRIVER.to_owned(), limit)));
        let mut slot = Slot::new(Arc::new(node), Arc::new(limits)).named(NEW_NODE);
        slot.free.subtract(&self.static_requests);
        let no_volumes = Cluster::default();
        for daemon in &self.daemons {
            if admits(&daemon.needs, &slot.node).is_ok() {
                slot.push(&no_volumes, daemon);
            }
        }
        Shape { zone: zone.to_owned(), slot, learned: size.is_learned }
    }
}
