//! Keeps consolidation from unbalancing a group's zones.
//!
//! While `AZRebalance` is on, AWS answers that by launching a node and ending a busy one without a drain.

use std::collections::BTreeMap;

use super::scene::Scene;
use crate::fleet::{Member, Stage};

/// How many nodes a group will have in each of its zones. It is empty if AWS does not balance them.
pub(super) struct Balance<'a>(BTreeMap<&'a str, usize>);

impl<'a> Balance<'a> {
    /// With all that has been played on the scene's board.
    pub fn of(scene: &Scene<'a>, index: usize) -> Balance<'a> {
        Balance::without(scene, index, &[])
    }

    /// `leaving` are instance ids.
    pub fn without(scene: &Scene<'a>, index: usize, leaving: &[&str]) -> Balance<'a> {
        let group = &scene.inputs.fleet.groups[index];
        if group.cloud.zones.len() < 2 || group.cloud.is_suspended("AZRebalance") {
            return Balance(BTreeMap::new());
        }
        let mut sizes: BTreeMap<&str, usize> =
            group.cloud.zones.iter().map(|zone| (zone.as_str(), 0)).collect();
        let stays = |member: &&Member| {
            member.stage != Stage::Draining
                && !scene.is_leaving(member)
                && !leaving.contains(&member.instance.id.as_str())
        };
        let staying = group.members.iter().filter(stays).map(|member| &member.instance.zone);
        for zone in staying.chain(scene.zones_bought_in(index)) {
            if let Some(size) = sizes.get_mut(zone.as_str()) {
                *size += 1;
            }
        }
        Balance(sizes)
    }

    pub fn can_spare_one_in(&self, zone: &str) -> bool {
        self.0.get(zone).is_none_or(|own| self.0.values().all(|size| size <= own))
    }

    /// AWS leaves a difference of one alone.
    pub fn is_worse_than(&self, before: &Balance<'_>) -> bool {
        self.difference() > before.difference().max(1)
    }

    fn difference(&self) -> usize {
        self.0.values().max().unwrap_or(&0) - self.0.values().min().unwrap_or(&0)
    }
}
