//! Whether a group may shrink as an instance ends. Otherwise AWS replaces the instance.

use crate::cloud::ScalingGroup;
use crate::fleet::{Group, Stage};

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
    /// An instance that has no Node, and is no longer expected to, does not make up the minimum.
    pub fn of(group: &Group) -> Spare {
        let (mut staying, mut leaving_units) = (0u32, 0);
        for member in &group.members {
            match member.stage {
                Stage::Draining => leaving_units += member.instance.weight,
                Stage::Lost => {}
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

/// Whether AWS would take a decrement now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decrement {
    Allowed,
    /// The desired capacity must first be raised to this. As much runs already, so nothing is launched.
    AfterRaising(u32),
    AtMinimum,
}

impl Decrement {
    pub fn of(group: &ScalingGroup, weight: u32) -> Decrement {
        if units_above_minimum(group) < weight {
            Decrement::AtMinimum
        } else if group.desired < group.min + weight {
            Decrement::AfterRaising(group.min + weight)
        } else {
            Decrement::Allowed
        }
    }
}
