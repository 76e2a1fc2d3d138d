//! A change to a group's desired capacity.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cloud::{AWS_LAG, CloudError, ScalingGroup};
use crate::decision::Decision;
use crate::fleet::{Group, Memory, Pauses};
use crate::ids::{NodeGroupName, ScalingGroupName};
use crate::time::{Timestamp, Wake, after, backoff};
use crate::trace::Context;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(32);

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resize {
    pub node_group: NodeGroupName,
    pub group: ScalingGroupName,
    pub from: u32,
    pub to: u32,
    /// After an error, how long to wait before asking AWS what became of the write.
    pub pause_after_error: Duration,
    pub trace: Option<Context>,
}

/// Lowering the desired capacity lets AWS pick a victim among unprotected instances. If every live one is
/// protected, all that it can pick is an instance so new that it runs nothing.
pub(super) fn may_withdraw(group: &ScalingGroup) -> bool {
    group.live().all(|instance| instance.protected) && group.desired > group.live_units().max(group.min)
}

impl Resize {
    /// Takes live reads. Returns the group as it will be after the write, if that may still be made.
    pub fn check(&self, live: Option<ScalingGroup>, pauses: &Pauses) -> Result<ScalingGroup, CloudError> {
        if let Some(group) = live
            && group.desired == self.from
            && (self.to > self.from || (may_withdraw(&group) && self.to >= group.live_units()))
            && !pauses.covers(self.node_group.as_str())
        {
            return Ok(ScalingGroup { desired: self.to, ..group });
        }
        Err(CloudError::Unknown("the group changed after the plan was made".into()))
    }
}

#[derive(Default)]
pub(super) struct Resizes {
    /// What is recorded if the change under way succeeds.
    announcements: BTreeMap<ScalingGroupName, Decision>,
    failures_in_a_row: BTreeMap<ScalingGroupName, u32>,
    /// The size that each group was last given, or may have been, and when.
    last_set: BTreeMap<ScalingGroupName, (u32, Timestamp)>,
}

impl Resizes {
    pub fn new(memory: &Memory) -> Resizes {
        let mut resizes = Resizes::default();
        for (group, memory) in memory {
            if let (Some(desired), Some(at)) = (memory.desired, memory.grew_at) {
                resizes.last_set.insert(ScalingGroupName::new(group), (desired, at));
            }
        }
        resizes
    }

    pub fn may_have_set(&mut self, resize: &Resize, now: Timestamp) {
        self.last_set.insert(resize.group.clone(), (resize.to, now));
    }

    /// Whether the group may be above `to` by a write of ours that AWS's reads do not show yet. Setting it
    /// to `to` would then have AWS terminate instances.
    pub fn may_be_above(&self, group: &Group, to: u32, now: Timestamp, wake: &mut Wake) -> bool {
        let last = self.last_set.get(&ScalingGroupName::new(&group.cloud.name));
        last.is_some_and(|(size, at)| *size > to && !wake.reached(after(*at, AWS_LAG), now))
    }

    /// `wanted` is in order.
    pub fn retain(&mut self, wanted: &[ScalingGroupName]) {
        self.failures_in_a_row.retain(|group, _| wanted.binary_search(group).is_ok());
        self.last_set.retain(|group, _| wanted.binary_search(group).is_ok());
    }

    pub fn begin(&mut self, group: &Group, to: u32, announcement: Decision) -> Resize {
        let name = ScalingGroupName::new(&group.cloud.name);
        let failures = self.failures_in_a_row.get(&name).copied().unwrap_or(0);
        let trace = announcement.span.as_ref().map(|span| span.context);
        self.announcements.insert(name.clone(), announcement);
        Resize {
            node_group: NodeGroupName::new(&group.name),
            group: name,
            from: group.cloud.desired,
            to,
            pause_after_error: backoff(FIRST_PAUSE, LONGEST_PAUSE, failures),
            trace,
        }
    }

    pub fn succeeded(&mut self, group: &ScalingGroupName) -> Option<Decision> {
        self.failures_in_a_row.remove(group);
        self.announcements.remove(group)
    }

    pub fn failed(&mut self, group: &ScalingGroupName) {
        self.announcements.remove(group);
        *self.failures_in_a_row.entry(group.clone()).or_default() += 1;
    }
}
