//! Offers as the packer sees them, and how many of them may be bought.

use std::collections::BTreeSet;

use super::Quota;
use super::classes::Class;
use super::pack::BinKind;
use super::quota::Footprint;
use crate::capacity::Offer;
use crate::cluster::{CPU, Cluster, MEMORY, PODS, Resources, STORAGE};
use crate::fleet::{Fleet, Group, difference};
use crate::quantity::Quantity;

impl Offer<'_> {
    pub(crate) fn footprint(&self) -> Footprint {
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
        self.offering.or(other.offering).is_none()
            && difference(ours, theirs, &fleet.settings.scale_up).is_none()
    }
}

pub fn footprint(capacity: &Resources) -> Footprint {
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
        footprint_by_group: fleet.groups.iter().map(left_in_fleet).collect(),
        nodes: limits.max_nodes.unwrap_or(u32::MAX),
        footprint: as_footprint(limits.max_cpu, limits.max_memory),
    };
    let coming = fleet.groups.iter().flat_map(Group::coming_shapes).map(|shape| &shape.slot.node);
    for node in cluster.nodes.values().chain(coming) {
        quota.nodes = quota.nodes.saturating_sub(1);
        take(&mut quota.footprint, &node.capacity);
    }
    quota
}

fn as_footprint(cpu: Option<Quantity>, memory: Option<Quantity>) -> Footprint {
    [cpu.map_or(i64::MAX, Quantity::millis), memory.map_or(i64::MAX, Quantity::units)]
}

fn take(left: &mut Footprint, capacity: &Resources) {
    for (left, used) in left.iter_mut().zip(footprint(capacity)) {
        *left = left.saturating_sub(used);
    }
}

fn left_in_fleet(group: &Group) -> Footprint {
    let Some(spec) = &group.spec.fleet else { return as_footprint(None, None) };
    let mut left = as_footprint(spec.max_cpu, spec.max_memory);
    let registered = group.nodes().map(|(_, node)| node);
    for node in registered.chain(group.coming_shapes().map(|shape| &shape.slot.node)) {
        take(&mut left, &node.capacity);
    }
    left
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
