//! Removes instances that we saw launched and that never registered. They have no Node to drain.

use std::time::Duration;

use super::Planner;
use crate::cluster::Node;
use crate::fleet::{Group, Member, Stage};

/// At most this many of a group go in each interval.
const MAX_REAPED: usize = 5;
const INTERVAL: Duration = Duration::from_secs(60);

pub(super) fn reap(planner: &mut Planner<'_>, group: &Group) {
    let is_stray = |member: &&Member| member.stage == Stage::Lost && member.sighting.awaited;
    let strays: Vec<&Member> = group.members.iter().filter(is_stray).collect();
    let may_act =
        group.hands_off.is_none() && group.memory.has_joined && !group.cloud.is_suspended("Terminate");
    if strays.is_empty() || !may_act || planner.is_cluster_unready {
        return;
    }
    let asked_at = strays.iter().map(|member| member.sighting.asked_at).min().flatten();
    let may_be_one = |node: &Node| {
        node.anonymous && node.ready && asked_at.is_none_or(|at| node.created.as_second() >= at.as_second())
    };
    if let Some(slot) = planner.simulation.board.slots().iter().find(|slot| may_be_one(&slot.node)) {
        planner.plan.anonymous = Some(slot.node.name.clone());
    } else if planner.waiting(group.memory.reaped_at, INTERVAL).is_none() {
        for member in strays.into_iter().take(MAX_REAPED) {
            planner.plan.strays.push((group.name.clone(), member.instance.id.clone()));
        }
    }
}
