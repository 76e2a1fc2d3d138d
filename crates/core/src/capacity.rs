//! What can be bought and at what price, and whether a group may shrink as an instance ends.

use crate::cloud::{Instance, ScalingGroup};
use crate::fleet::shape::modelled_price;
use crate::fleet::{Fleet, Group, Shape, Stage};

/// A new node of one group in one zone.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Offer<'f> {
    /// Its group's place in the fleet.
    pub group: usize,
    pub shape: &'f Shape,
    /// USD an hour.
    pub price: f64,
}

impl Fleet {
    /// All that may be planned on now.
    pub fn offers(&self) -> Vec<Offer<'_>> {
        let mut offers = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            for shape in group.shapes.iter().filter(|shape| group.launches_in(&shape.zone)) {
                offers.push(Offer { group: index, shape, price: group.price_of(shape) });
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

    fn price_of(&self, shape: &Shape) -> f64 {
        self.spec.price_per_hour.unwrap_or_else(|| modelled_price(&shape.slot.node.capacity))
    }

    /// What one node there costs an hour.
    pub fn price_in(&self, zone: &str) -> f64 {
        let shape = self.shapes.iter().find(|shape| shape.zone == zone);
        shape.map_or(self.price, |shape| self.price_of(shape))
    }

    /// What nodes in these zones cost an hour, together.
    pub fn price_of_new(&self, zones: &[String]) -> f64 {
        zones.iter().map(|zone| self.price_in(zone)).sum()
    }

    /// What its nodes cost an hour, with those on their way in and out.
    pub fn cost(&self) -> f64 {
        let running: f64 = self.members.iter().map(|member| self.price_in(&member.instance.zone)).sum();
        running + self.price * f64::from(self.unlaunched)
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
