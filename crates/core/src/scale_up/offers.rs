//! Offers as the packer sees them, and how many of them may be bought.

use std::collections::BTreeSet;

use super::classes::Class;
use super::pack::{BinKind, Quota};
use crate::capacity::Offer;
use crate::cluster::{CPU, Cluster, MEMORY, PODS, Resources, STORAGE};
use crate::fleet::{Fleet, difference};
use crate::quantity::Quantity;

impl Offer<'_> {
    pub(crate) fn footprint(&self) -> [i64; 2] {
        footprint(&self.shape.slot.node.capacity)
    }

    pub(super) fn bin_kind(&self, fleet: &Fleet, dimensions: &[&str]) -> BinKind {
        let group = &fleet.groups[self.group];
        let space = dimensions.iter().map(|name| self.shape.slot.free.get(name)).collect();
        BinKind {
            group: self.group,
            space,
            price: self.price,
            priority: group.spec.priority,
            footprint: self.footprint(),
        }
    }

    /// Whether either node would do for the other, wherever it is.
    pub(super) fn resembles(&self, other: &Offer<'_>, fleet: &Fleet) -> bool {
        let [ours, theirs] = [self, other].map(|offer| (&fleet.groups[offer.group], offer.shape));
        difference(ours, theirs, &fleet.settings.scale_up).is_none()
    }
}

pub fn footprint(capacity: &Resources) -> [i64; 2] {
    [capacity.cpu, capacity.memory]
}

/// The groups' bounds and the cluster's limits, less all that exists or is on its way.
pub fn quota(cluster: &Cluster, fleet: &Fleet, shadow: bool) -> Quota {
    let limits = &fleet.settings.limits;
    let mut quota = Quota {
        by_group: fleet
            .groups
            .iter()
            .map(|group| if group.dry_run && !shadow { 0 } else { group.room() })
            .collect(),
        nodes: limits.max_nodes.unwrap_or(u32::MAX),
        footprint: [
            limits.max_cpu.map_or(i64::MAX, Quantity::millis),
            limits.max_memory.map_or(i64::MAX, Quantity::units),
        ],
    };
    let coming = fleet.groups.iter().flat_map(|group| {
        let without_node =
            group.members.iter().filter(|member| member.node.is_none()).count() + group.unlaunched as usize;
        group
            .shapes
            .first()
            .into_iter()
            .flat_map(move |shape| std::iter::repeat_n(&shape.slot.node, without_node))
    });
    for node in cluster.nodes.values().chain(coming) {
        quota.nodes = quota.nodes.saturating_sub(1);
        quota
            .footprint
            .iter_mut()
            .zip(footprint(&node.capacity))
            .for_each(|(left, used)| *left = left.saturating_sub(used));
    }
    quota
}

/// The resources that any of these classes asks for, CPU and memory first.
pub fn dimensions(classes: &[Class]) -> Vec<&str> {
    let extended: BTreeSet<&str> = classes
        .iter()
        .flat_map(|class| class.sample.needs.requests.extended.keys())
        .map(String::as_str)
        .collect();
    [CPU, MEMORY, PODS, STORAGE].into_iter().chain(extended).collect()
}
