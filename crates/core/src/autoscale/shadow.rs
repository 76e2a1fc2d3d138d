//! Dry run: records what Slipway would do, and where the autoscaler in charge did otherwise.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Plans, growth};
use crate::cluster::Name;
use crate::decision::{Action, Decision, Subject};
use crate::fleet::{Group, taints};
use crate::scale_down::Stay;
use crate::text::count;
use crate::time::{Timestamp, Wake, after, show};

/// How long the other autoscaler is given to do what Slipway would.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
struct NodeOpinion {
    node: Name,
    stay: Stay,
    /// Another autoscaler has tainted it since.
    is_marked: bool,
}

/// What the last plan would have done with one group.
#[derive(Default)]
struct Opinion {
    nodes_to_add: usize,
    /// Since when it would have added any.
    growth_since: Option<Timestamp>,
    /// By instance, from the last plan before anything began to remove it.
    nodes: BTreeMap<String, NodeOpinion>,
}

/// By NodeGroup.
#[derive(Default)]
pub struct Shadow(BTreeMap<String, Opinion>);

/// `action` is `Agree` or `Disagree`.
fn comparison(subject: Subject, action: Action, text: String) -> Decision {
    Decision::conclusion(subject, action, text).in_dry_run(true)
}

impl Shadow {
    pub fn compare(&mut self, plans: &Plans, now: Timestamp, wake: &mut Wake) -> Vec<Decision> {
        let mut earlier = std::mem::take(&mut self.0);
        let mut decisions = Vec::new();
        for group in plans.fleet.groups.iter().filter(|group| group.dry_run) {
            let mut before = earlier.remove(&group.name).unwrap_or_default();
            if let Some(decision) = others_growth(group, &before) {
                decisions.push(decision);
                before.growth_since = None;
            }
            decisions.extend(others_removals(group, &before));

            let mut opinion = Opinion { nodes: node_opinions(group, plans, &before), ..Opinion::default() };
            if let Some(growth) = plans.shadow.as_ref().and_then(|plan| plan.growth.get(&group.name)) {
                let since = before.growth_since.unwrap_or(now);
                if wake.reached(after(since, PATIENCE), now) {
                    let text = format!("Slipway would {growth}, and nothing has for over {}", show(PATIENCE));
                    decisions.push(comparison(Subject::group(&group.name), Action::Disagree, text));
                } else {
                    decisions.push(growth::describe(&plans.fleet, group, growth));
                }
                opinion.nodes_to_add = growth.zones.len();
                opinion.growth_since = Some(since);
            }
            self.0.insert(group.name.clone(), opinion);
        }
        decisions
    }
}

fn others_growth(group: &Group, before: &Opinion) -> Option<Decision> {
    let added = group.cloud.desired.saturating_sub(group.resized_from?).div_ceil(group.cloud.unit()) as usize;
    if added == 0 || group.memory.rollout_until.is_some() {
        return None;
    }
    let wished = before.nodes_to_add;
    let text =
        format!("something else added {}, and Slipway would have added {wished}", count(added, "node"));
    let action = if added == wished { Action::Agree } else { Action::Disagree };
    Some(comparison(Subject::group(&group.name), action, text))
}

fn others_removals(group: &Group, before: &Opinion) -> Vec<Decision> {
    let mut decisions = Vec::new();
    // AWS ends an instance without either sign, as when it takes Spot capacity back.
    let was_lowered = group.resized_from.is_some_and(|before| before > group.cloud.desired);
    for (id, NodeOpinion { node, stay, is_marked }) in &before.nodes {
        let is_autoscalers_work = *is_marked || (was_lowered && group.memory.rollout_until.is_none());
        if is_autoscalers_work && group.members.iter().all(|member| member.instance.id != *id) {
            let agrees = matches!(
                stay,
                Stay::Removed(_) | Stay::Unneeded(_) | Stay::CoolingDown(..) | Stay::Retiring(..)
            );
            let text = format!("something else removed it; in Slipway's view {stay}");
            let action = if agrees { Action::Agree } else { Action::Disagree };
            decisions.push(comparison(Subject::Node(node.clone()), action, text));
        }
    }
    decisions
}

fn node_opinions(group: &Group, plans: &Plans, before: &Opinion) -> BTreeMap<String, NodeOpinion> {
    let mut opinions = BTreeMap::new();
    for member in &group.members {
        let id = &member.instance.id;
        let mut node_taints = member.node.iter().flat_map(|node| &node.taints);
        let is_marked = node_taints.any(|taint| taints::AUTOSCALERS.contains(&taint.key.as_str()));
        if let Some(node) = &member.node
            && let Some(stay) = plans.down.stays.get(&node.name)
            && *stay != Stay::OthersTaint
        {
            opinions
                .insert(id.clone(), NodeOpinion { node: node.name.clone(), stay: stay.clone(), is_marked });
        } else if let Some(opinion) = before.nodes.get(id) {
            opinions.insert(
                id.clone(),
                NodeOpinion { is_marked: is_marked || opinion.is_marked, ..opinion.clone() },
            );
        }
    }
    opinions
}
