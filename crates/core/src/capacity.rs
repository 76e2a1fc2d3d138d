//! What can be bought and at what price, and whether a group may shrink as an instance ends.

use crate::cloud::{Instance, Market, ScalingGroup};
use crate::fleet::{Fleet, Group, Member, Shape, Stage};
use crate::offering::Offering;
use crate::time::Timestamp;

/// A new node of one group in one zone.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Offer<'f> {
    /// Its group's place in the fleet.
    pub group: usize,
    pub shape: &'f Shape,
    /// USD an hour, raised by how often the group has been interrupted.
    pub price: f64,
    /// AWS has just taken such nodes back, so it is for pods that no other offer takes.
    pub is_last_resort: bool,
    /// `None` unless the group is a fleet.
    pub offering: Option<&'f Offering>,
}

impl Fleet {
    /// All that may be planned on now, in the groups that are no fleets. What those offer depends on the pods.
    pub fn offers(&self, now: Timestamp) -> Vec<Offer<'_>> {
        let mut offers = Vec::new();
        for (index, group) in self.groups.iter().enumerate().filter(|(_, group)| !group.is_fleet()) {
            let (tariff, is_last_resort) = (self.tariff(group), group.is_freshly_interrupted(now));
            for shape in group.shapes.iter().filter(|shape| group.launches_in(&shape.zone)) {
                let price = tariff.of_next_in(&shape.zone).per_hour * group.risk();
                offers.push(Offer { group: index, shape, price, is_last_resort, offering: None });
            }
        }
        offers
    }
}

impl Group {
    /// AWS picks the zone of a new instance. One that it keeps passing over is not planned on for a while.
    pub fn launches_in(&self, zone: &str) -> bool {
        self.memory.zone_misses.get(zone).is_none_or(|(misses, _)| (*misses as usize) < self.shapes.len())
    }

    /// Whether a group with this node gone would be short of its on-demand base. AWS would then end a Spot
    /// node undrained, to launch one on demand.
    pub(crate) fn needs_for_its_base(&self, member: &Member, leaving: &[&str]) -> bool {
        let mix = self.cloud.launch.as_ref().ok().and_then(|launch| launch.mix);
        let base = mix.map_or(0, |mix| mix.on_demand_base);
        if base == 0 || self.market_of(member) == Some(Market::Spot) {
            return false;
        }
        let (mut on_demand, mut has_spot) = (0, false);
        for other in self.members.iter().filter(|other| other.instance.id != member.instance.id) {
            let is_leaving = other.stage == Stage::Draining || leaving.contains(&other.instance.id.as_str());
            match self.market_of(other) {
                _ if is_leaving => {}
                Some(Market::OnDemand) => on_demand += other.instance.weight,
                Some(Market::Spot) | None => has_spot = true,
            }
        }
        has_spot && on_demand < base
    }
}

/// Weighted instances may overshoot the desired capacity, so what runs counts too.
fn units_above_minimum(group: &ScalingGroup) -> u32 {
    group.desired.max(group.live_units()).saturating_sub(group.min)
}

/// What a group will have beyond `minSize` and AWS's minimum, once its drains have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spare {
    nodes: u32,
    units: u32,
}

impl Spare {
    /// An instance that has no Node does not make up the minimum, since it may never have one.
    pub fn of(group: &Group) -> Spare {
        let (mut staying, mut leaving_units) = (0u32, 0);
        for member in &group.members {
            match member.stage {
                Stage::Draining => leaving_units += member.instance.weight,
                Stage::Lost => {}
                Stage::Starting if member.node.is_none() => {}
                Stage::Starting | Stage::Ready | Stage::Unready | Stage::Retiring => staying += 1,
            }
        }
        Spare {
            nodes: staying.saturating_sub(group.spec.min_size),
            units: units_above_minimum(&group.cloud).saturating_sub(leaving_units),
        }
    }

    /// As it will be once the nodes on their way have joined, and `planned` more.
    pub(crate) fn once_grown(group: &Group, planned: u32) -> Spare {
        let staying = group.size() - group.count(Stage::Draining) - group.count(Stage::Lost) + planned;
        let draining = group.members.iter().filter(|member| member.stage == Stage::Draining);
        let leaving_units: u32 = draining.map(|member| member.instance.weight).sum();
        Spare {
            nodes: staying.saturating_sub(group.spec.min_size),
            units: (group.units() + planned * group.cloud.unit())
                .saturating_sub(group.cloud.min + leaving_units),
        }
    }

    /// How many nodes of the usual weight could go.
    pub(crate) fn count(&self, unit: u32) -> u32 {
        self.nodes.min(self.units / unit)
    }

    /// Counts a node that is yet to join.
    pub(crate) fn add(&mut self, weight: u32) {
        self.nodes += 1;
        self.units += weight;
    }

    pub fn covers(&self, weight: u32) -> bool {
        self.nodes > 0 && self.units >= weight
    }

    /// Uses up the share of one instance. Returns whether there was one.
    pub fn take(&mut self, weight: u32) -> bool {
        let is_covered = self.covers(weight);
        if is_covered {
            self.nodes -= 1;
            self.units -= weight;
        }
        is_covered
    }
}

/// Whether AWS would not replace the instance, as after it has taken back a surge of protected ones.
/// A decrement would then take the desired capacity below what is meant to run.
pub(crate) fn is_surplus(group: &ScalingGroup, instance: &Instance) -> bool {
    instance.weight <= group.live_units().saturating_sub(group.desired)
}

/// Whether AWS would take a decrement now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decrement {
    Allowed,
    /// The desired capacity must first be raised to this. As much runs already, so nothing is launched.
    AfterRaising(u32),
    AtMinimum,
    /// AWS has launched an instance ahead of ending another. If either of the two went with a decrement,
    /// the group would be above its size, and AWS would end an unprotected instance undrained.
    Unsafe,
}

impl Decrement {
    pub fn of(group: &ScalingGroup, instance: &Instance) -> Decrement {
        let (weight, surplus) = (instance.weight, group.live_units().saturating_sub(group.desired));
        let is_exposed =
            |other: &Instance| other.id != instance.id && !other.protected && other.weight <= surplus;
        if units_above_minimum(group) < weight {
            Decrement::AtMinimum
        } else if group.live().any(is_exposed) {
            Decrement::Unsafe
        } else if group.desired < group.min + weight {
            Decrement::AfterRaising(group.min + weight)
        } else {
            Decrement::Allowed
        }
    }
}
