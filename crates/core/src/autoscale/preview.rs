//! `slipway plan`: one pass on a copy of what the Engine knows, under a config that may not be in force.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::plans::{DryRuns, Hindsight};
use super::{Answer, Plans, Poll, Snapshot};
use crate::cloud::ScalingGroup;
use crate::cluster::Name;
use crate::config::Config;
use crate::decision::Subject;
use crate::fleet::{Group, Member, Memory};
use crate::ids::ScalingGroupName;
use crate::scale_down::Stay;
use crate::scale_up::Bans;
use crate::text::count;

const MAX_UNPLACED: usize = 100;

pub struct Preview {
    pub(super) groups: BTreeMap<String, Arc<ScalingGroup>>,
    pub(super) memory: Memory,
    pub(super) bans: Bans,
    pub(super) cost_now: f64,
}

impl Preview {
    /// The groups of `config` that must be looked up first.
    pub fn unknown_groups(&self, config: &Config) -> Vec<ScalingGroupName> {
        let mut groups = Poll::of(config).groups;
        groups.retain(|group| !self.groups.contains_key(group.as_str()));
        groups
    }

    pub fn answer(mut self, looked_up: Vec<ScalingGroup>, snapshot: Snapshot<'_>) -> Answer {
        self.groups.extend(looked_up.into_iter().map(|group| (group.name.clone(), Arc::new(group))));
        let hindsight = Hindsight { bans: self.bans, ..Hindsight::default() };
        let plans = Plans::around(snapshot, &self.groups, &mut self.memory, hindsight, DryRuns::AsIfLive);

        let mut findings = Vec::new();
        for name in snapshot.judge.config.node_groups.keys().filter(|name| plans.group(name).is_none()) {
            findings.push((Subject::group(name), "its Auto Scaling group does not exist".to_owned()));
        }
        let (mut cost_then, mut added, mut removed) = (0.0, 0, 0);
        for group in &plans.fleet.groups {
            cost_then += group.cost();
            if let Some(growth) = plans.up.growth.get(&group.name) {
                let condition = if group.dry_run { ", if it were not in dry run" } else { "" };
                findings.push((Subject::group(&group.name), format!("would {growth}{condition}")));
                cost_then += group.price_of_new(&growth.zones);
                added += growth.zones.len();
            }
            for (member, node, stay) in leaving(group, &plans) {
                findings.push((Subject::Node(node.clone()), stay.to_string()));
                cost_then -= group.price_in(&member.instance.zone);
                removed += 1;
            }
        }
        for unplaced in plans.up.unplaced.iter().take(MAX_UNPLACED) {
            let Some(first) = unplaced.pods.first() else { continue };
            let reasons: Vec<_> =
                unplaced.reasons.iter().map(|(group, why)| format!("{group}: {why}")).collect();
            let text =
                format!("no node for {} like it ({})", count(unplaced.pods.len(), "pod"), reasons.join("; "));
            findings.push((Subject::pod(first), text));
        }
        let summary = format!(
            "The autoscaler would add {} and remove {removed}. The groups cost {:.2} an hour now, and would \
             cost {:.2}.",
            count(added, "node"),
            self.cost_now,
            // A sum that has come down to nothing may be left a hair below it.
            f64::abs(cost_then),
        );
        Answer { state: if added + removed == 0 { "Settled" } else { "Changes" }, summary, findings }
    }
}

/// The group's nodes that are unneeded or on their way out.
fn leaving<'p>(group: &'p Group, plans: &'p Plans) -> Vec<(&'p Member, &'p Name, &'p Stay)> {
    let mut leaving = Vec::new();
    for (member, node) in group.nodes() {
        let Some(stay) = plans.down.stays.get(&node.name) else { continue };
        let is_leaving = plans.down.unneeded.contains_key(&member.instance.id)
            || matches!(stay, Stay::Removed(_) | Stay::Draining(..) | Stay::Retiring(..));
        if is_leaving && !plans.up.reclaim.contains(&node.name) {
            leaving.push((member, &node.name, stay));
        }
    }
    leaving
}
