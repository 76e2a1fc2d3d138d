//! Tells AWS's own work on a group, a managed update or an instance refresh, from a rival's.

use std::time::Duration;

use super::memory::GroupMemory;
use super::observe::Observation;
use super::taints::is_managed_update;
use crate::time::{Timestamp, Wake, after, elapsed};

/// How long a size change of someone else's counts as undoing one of ours, and is remembered.
pub(super) const RIVALRY: Duration = Duration::from_secs(30 * 60);
/// EKS gives one node 15 minutes to drain, and shows nothing meanwhile.
const LONGEST_STEP: Duration = Duration::from_secs(20 * 60);
/// With no old instance left, it only has its surge to take back.
const LAST_STEP: Duration = Duration::from_secs(5 * 60);

impl Observation<'_> {
    /// AWS launches first and terminates later when it balances zones or refreshes instances.
    pub(super) fn note_surplus(&self, memory: &mut GroupMemory, is_first_look: bool) {
        let surplus = self.group.live_units().saturating_sub(self.group.desired);
        let mut new = self.group.live().filter(|instance| !memory.instances.contains_key(&instance.id));
        if surplus < self.group.unit() {
            memory.launched_ahead_at = None;
        } else if !is_first_look && memory.owed == 0 && new.any(|instance| instance.weight <= surplus) {
            memory.launched_ahead_at = Some(self.now);
        }
    }

    /// Returns the desired capacity as it was, if someone else has changed it.
    pub(super) fn note_size(&self, memory: &mut GroupMemory) -> Option<u32> {
        let before =
            memory.desired.replace(self.group.desired).filter(|before| *before != self.group.desired)?;
        let we_removed_some =
            memory.instances.iter().any(|(id, sighting)| sighting.leaving && !self.is_live(id));
        if we_removed_some && before > self.group.desired { None } else { Some(before) }
    }

    fn is_live(&self, id: &str) -> bool {
        self.group.live().any(|instance| instance.id == id)
    }

    /// Comes before the arrivals and departures are noted.
    pub(super) fn note_rollout(&self, memory: &mut GroupMemory, resized_from: Option<u32>, wake: &mut Wake) {
        let was_raised = resized_from.is_some_and(|before| before < self.group.desired);
        // A surge has earlier nodes to replace.
        let mut nodes = self.group.live().filter_map(|instance| self.node_of(instance));
        let is_above_maximum = self.group.desired / self.group.unit() > self.max_size;
        if was_raised && is_above_maximum && nodes.any(|node| node.created < self.now) {
            memory.raised_at = Some(self.now);
        }
        memory.raised_at.take_if(|at| wake.reached(after(*at, LONGEST_STEP), self.now));

        let was_outdated = |id: &String| memory.instances.get(id).is_some_and(|sighting| sighting.outdated);
        let has_outdated = self.group.live().any(|instance| instance.outdated || was_outdated(&instance.id));
        let has_begun = (was_raised && (has_outdated || self.group.is_managed()))
            || (has_outdated && memory.launched_ahead_at == Some(self.now))
            || (memory.instances.is_empty() && self.has_update_taint());
        let goes_on = memory.rollout_until.is_some() && (resized_from.is_some() || self.has_lost_one(memory));
        let is_updating = self.group.launch.as_ref().is_ok_and(|launch| launch.is_updating);
        let is_ending_soon = |until: Timestamp| elapsed(self.now, until) < LAST_STEP / 2;
        let until = after(self.now, if has_outdated { LONGEST_STEP } else { LAST_STEP });
        if has_begun || goes_on || (is_updating && memory.rollout_until.is_none_or(is_ending_soon)) {
            memory.rollout_until = Some(until);
        }
        memory.rollout_until.take_if(|until| wake.reached(*until, self.now));
    }

    fn has_update_taint(&self) -> bool {
        let mut nodes = self.group.live().filter_map(|instance| self.node_of(instance));
        nodes.any(|node| node.taints.iter().any(is_managed_update))
    }

    fn has_lost_one(&self, memory: &GroupMemory) -> bool {
        memory.instances.iter().any(|(id, sighting)| !sighting.leaving && !self.is_live(id))
    }

    /// One change of ours can be undone once, however many steps that takes.
    pub(super) fn note_rivalry(&self, memory: &mut GroupMemory, resized_from: Option<u32>) {
        memory.undone.retain(|at| elapsed(*at, self.now) < RIVALRY);
        if memory.rollout_until.is_some() {
            memory.undone.clear();
            return;
        }
        let Some(before) = resized_from else { return };
        let ours = if self.group.desired < before { memory.grew_at } else { memory.shrank_at };
        if !memory.is_last_change_undone && ours.is_some_and(|ours| elapsed(ours, self.now) < RIVALRY) {
            memory.undone.push(self.now);
            memory.is_last_change_undone = true;
        }
    }
}
