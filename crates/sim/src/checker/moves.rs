//! The rules for moves and interruptions.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde_json::Value as Json;
use slipway_core::cluster::{Name, Node, Pod};
use slipway_core::config::Config;
use slipway_core::decision::Action;
use slipway_core::time::{Timestamp, elapsed};

use super::{Judgement, Rule};
use crate::journal::{Actor, Entry};
use crate::world::World;
use crate::world::kube::api::Change;
use crate::world::machines::node_name;

/// Nodes may be bought for a move or a notice for this long.
const ALLOWANCE_LASTS: Duration = Duration::from_secs(70 * 60);

/// The nodes that one move or notice may call for.
struct Allowance {
    since: Timestamp,
    nodes: usize,
}

pub struct Moves {
    /// The most nodes in moves at once. `None` unless the settings have one budget, of a plain number.
    budget: Option<usize>,
    /// Oldest first.
    allowances: VecDeque<Allowance>,
    have_been_ready: BTreeSet<Name>,
}

fn is_drained_for_a_move(node: &Node) -> bool {
    let record: Json =
        serde_json::from_str(node.annotation("slipway.dev/drain").unwrap_or("null")).unwrap_or_default();
    record["cause"].as_str().is_some_and(|cause| cause != "Interruption")
}

impl Moves {
    pub fn new(config: &Config) -> Moves {
        let budget = match &config.settings().disruption.budgets[..] {
            [only] if only.causes.is_empty() && only.during.is_none() => only.nodes.parse().ok(),
            _ => None,
        };
        Moves { budget, allowances: VecDeque::new(), have_been_ready: BTreeSet::new() }
    }

    pub fn observe(&mut self, changes: &[Change]) {
        for change in changes {
            if let Change::Node { new: Some(node), .. } = change
                && node.ready
            {
                self.have_been_ready.insert(node.name.clone());
            }
        }
    }

    /// How many nodes may be bought for pods that are not waiting.
    pub fn may_buy(&self, now: Timestamp) -> usize {
        let recent =
            self.allowances.iter().filter(|allowance| elapsed(allowance.since, now) < ALLOWANCE_LASTS);
        recent.map(|allowance| allowance.nodes).sum()
    }

    pub fn judge(&mut self, entry: &Entry, world: &World) -> Judgement {
        let now = world.env.now;
        self.allowances.pop_front_if(|allowance| elapsed(allowance.since, now) >= ALLOWANCE_LASTS);
        match entry {
            Entry::Decided(decision) if decision.action == Action::Move => {
                let pods =
                    decision.details.get("evictions").and_then(|count| count.parse().ok()).unwrap_or(0);
                self.allowances.push_back(Allowance { since: now, nodes: usize::max(pods, 1) });
            }
            Entry::Warned(instance) => {
                let pods =
                    world.api.hosts().get(&node_name(instance)).map_or(0, |host| host.workloads().count());
                self.allowances.push_back(Allowance { since: now, nodes: pods });
            }
            Entry::NodeEdited { node, change } if change.starts_with("Mark") => {
                return self.judge_mark(node, world);
            }
            Entry::Evicted { pod, by: Actor::Slipway } => return self.judge_eviction(pod, world),
            _ => {}
        }
        Ok(())
    }

    fn judge_mark(&self, node: &Name, world: &World) -> Judgement {
        let nodes = world.api.hosts().values().map(|host| &host.node);
        let is_running = |node: &Node| {
            let mut live = world.aws.groups().values().flat_map(|group| group.live());
            live.any(|instance| node.instance.as_ref() == Some(&instance.id))
        };
        let draining = nodes.filter(|node| is_drained_for_a_move(node) && is_running(node)).count();
        match self.budget {
            Some(budget) if draining > budget => Err((
                Rule::BudgetsHold,
                format!("{node} is one of {draining} nodes in moves, under a budget of {budget}"),
            )),
            Some(_) | None => Ok(()),
        }
    }

    /// Each of the move's new nodes must have been Ready.
    fn judge_eviction(&self, pod: &Pod, world: &World) -> Judgement {
        let Some(node) = pod.node.as_ref().and_then(|node| world.api.node(node)) else { return Ok(()) };
        if !is_drained_for_a_move(node) || crate::world::kube::api::is_daemon(pod) {
            return Ok(());
        }
        let memory: Json = serde_json::from_str(&world.saved_memory).unwrap_or_default();
        let groups = memory.as_object().into_iter().flat_map(|groups| groups.values());
        let mut moves = groups.filter_map(|group| group["moves"].as_array()).flatten();
        let has_node = |saved: &&Json| {
            saved["nodes"]
                .as_array()
                .is_some_and(|ids| ids.iter().any(|id| id.as_str() == node.instance.as_deref()))
        };
        // A move that has just been called off may have an eviction on its way.
        let Some(saved) = moves.find(has_node) else { return Ok(()) };
        for replacement in saved["replacements"].as_array().into_iter().flatten() {
            if !replacement["instance"]
                .as_str()
                .is_some_and(|id| self.have_been_ready.contains(&node_name(id)))
            {
                let what = format!(
                    "{} is evicted from {} before the replacement {replacement} is Ready",
                    pod.name, node.name
                );
                return Err((Rule::MakeBeforeBreak, what));
            }
        }
        Ok(())
    }
}
