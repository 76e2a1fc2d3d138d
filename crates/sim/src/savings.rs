//! What a real cluster could cost: its copy is handed to the Engine, with consolidation on and no waiting.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use slipway_core::autoscale::{NodeSummary, Plans, list_nodes};
use slipway_core::capacity::Spare;
use slipway_core::cluster::Cluster;
use slipway_core::config::{Config, Object};
use slipway_core::decision::{Action, Subject};
use slipway_core::disruption::{self, Obstacle};
use slipway_core::drain::ANNOTATION;
use slipway_core::fleet::{Fleet, Group, GroupMemory, Memory, taints};
use slipway_core::gate::Judge;
use slipway_core::price::Price;
use slipway_core::schema::Reader;
use slipway_core::spec::{AutoscalerSpec, Disruption};
use slipway_core::text::count;
use slipway_core::time::{Timestamp, elapsed};

use crate::agenda::earliest;
use crate::agent::Agent;
use crate::journal::{Actor, Entry, Journal};
use crate::planted::Planted;
use crate::scenario::{Original, Pace, Pool};
use crate::world::World;
use crate::world::kube::api::is_daemon;

const BOOT: Duration = Duration::from_secs(30);
const SHORT_TIMER: Duration = Duration::from_secs(1);
/// The run ends once nothing has happened for this long,
const STILLNESS: Duration = Duration::from_secs(5 * 60);
/// or once its steps times the cluster's pods and nodes come to this, which takes about a minute.
const WORK_LIMIT: usize = 40_000_000;
const FEWEST_STEPS: usize = 50;
const MOST_STEPS: usize = 50_000;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    pub now: Price,
    pub possible: Price,
    pub groups: Vec<GroupReport>,
    /// Each as a sentence, in the order in which they were made.
    pub moves: Vec<String>,
    pub evictions: usize,
    /// The dearest first.
    pub obstacles: Vec<Obstacle>,
    /// The nodes that were not considered for a reason of their own, the dearest first.
    pub left_alone: Vec<NodeSummary>,
    /// If not, the cluster is too large for that, and `possible` is the cost after the moves found by then.
    pub has_settled: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupReport {
    pub name: String,
    pub auto_scaling_group: String,
    pub nodes_now: u32,
    pub nodes_possible: u32,
    pub now: Price,
    pub possible: Price,
    /// What keeps its nodes whatever their pods are, as the end of a sentence about it.
    pub limit: Option<String>,
}

/// `fleet` is the survey of `cluster` under `config`. Its groups' memories have the prices.
pub fn estimate(cluster: Cluster, fleet: &Fleet, config: &Config, now: Timestamp) -> Report {
    let size = cluster.pods.len() + cluster.nodes.len();
    let most_steps = (WORK_LIMIT / size.max(1)).clamp(FEWEST_STEPS, MOST_STEPS);
    let mut world =
        World::copy_of(without_other_autoscalers(cluster), fleet.groups.iter().map(pool).collect(), now);
    let memory: Memory =
        fleet.groups.iter().map(|group| (group.cloud.name.clone(), without_sizes(&group.memory))).collect();
    world.saved_memory = serde_json::json!(memory).to_string();
    let world = Rc::new(RefCell::new(world));
    let mut agent = Agent::new(world.clone(), eager(config), Pace::Brisk, Planted::default());

    let mut last_change = now;
    while elapsed(last_change, world.borrow().env.now) < STILLNESS && agent.steps() < most_steps {
        let Some(next) = earliest([world.borrow().next_due(), agent.next_due()]) else { break };
        let now = next.max(world.borrow().env.now);
        world.borrow_mut().env.now = now;
        agent.run();
        let changes = world.borrow_mut().run();
        if !changes.is_empty() {
            last_change = now;
        }
        agent.watch(changes);
    }
    let has_settled = agent.steps() < most_steps;
    let (groups, obstacles, left_alone) = agent.inspect(|plans, judge| {
        (compare(fleet, plans), disruption::obstacles(plans, judge), left_alone(plans, judge))
    });
    let journal = std::mem::take(&mut world.borrow_mut().env.journal);
    let is_eviction =
        |entry: &Entry| matches!(entry, Entry::Evicted { pod, by: Actor::Slipway } if !is_daemon(pod));
    Report {
        now: fleet.cost(),
        possible: groups.iter().map(|group| group.possible).sum(),
        groups,
        moves: moves(&journal),
        evictions: journal.0.iter().filter(|(_, entry)| is_eviction(entry)).count(),
        obstacles,
        left_alone,
        has_settled,
    }
}

/// The Engine would otherwise keep its hands off the groups, or finish drains that it has not chosen.
fn without_other_autoscalers(mut cluster: Cluster) -> Cluster {
    for node in cluster.nodes.values_mut().map(Arc::make_mut) {
        node.taints.retain(|taint| !taints::AUTOSCALERS.contains(&taint.key.as_str()));
        node.annotations.remove(ANNOTATION);
    }
    cluster
}

fn pool(group: &Group) -> Pool {
    let nodes = group.shapes.iter().map(|shape| (shape.zone.clone(), shape.slot.node.clone())).collect();
    Pool {
        name: group.cloud.name.clone(),
        zones: group.cloud.zones.iter().map(|zone| zone.as_str().into()).collect(),
        has_scale_in_protection: true,
        boot: Some(BOOT),
        original: Some(Original {
            group: (*group.cloud).clone(),
            nodes,
            fleet: group.is_fleet().then(|| Arc::new(group.clone())),
        }),
        ..Pool::default()
    }
}

/// What is known of the group, without its sizes, which the copy counts in instances.
fn without_sizes(memory: &GroupMemory) -> GroupMemory {
    GroupMemory {
        desired: None,
        short_since: None,
        saving_since: None,
        doomed: BTreeMap::new(),
        ..memory.clone()
    }
}

/// The user's limits, prices and drain rules hold. Timers, budgets, canaries and dry runs do not.
fn eager(config: &Config) -> Config {
    let only_consolidation = |given: &Disruption, consolidate: Option<bool>| {
        let text = serde_json::json!({"consolidate": consolidate, "surge": given.surge, "budgets": [{"nodes": "100%"}]});
        Reader::read::<Disruption>(Some(&(&text).into())).expect("the fields are a Disruption's")
    };
    let mut settings = AutoscalerSpec::clone(&config.settings());
    settings.dry_run = false;
    settings.disruption = only_consolidation(&settings.disruption, Some(true));
    let waits = &mut settings.scale_down;
    (waits.max_parallel_drains, waits.max_empty_bulk) = (u32::MAX, u32::MAX);
    (waits.delay_after_add, waits.delay_after_delete) = (Duration::ZERO, Duration::ZERO);
    let autoscaler = Some(Object { spec: Arc::new(settings), stamp: Default::default() });
    let mut eager = Config { autoscaler, node_groups: config.node_groups.clone(), ..Config::default() };
    for spec in eager.node_groups.values_mut().map(|object| Arc::make_mut(&mut object.spec)) {
        (spec.dry_run, spec.canary) = (false, None);
        spec.scale_down.unneeded_time = Some(SHORT_TIMER);
        spec.disruption = only_consolidation(&spec.disruption, spec.disruption.consolidate);
    }
    eager
}

/// A node that a move under way is to empty counts as gone.
fn compare(before: &Fleet, after: &Plans) -> Vec<GroupReport> {
    let under_way = after.fleet.groups.iter().flat_map(|group| &group.memory.moves);
    let leaving: Vec<&String> =
        under_way.filter(|found| found.stopped.is_none()).flat_map(|found| &found.nodes).collect();
    let mut reports = Vec::new();
    for (old, new) in before.groups.iter().filter_map(|old| Some((old, after.group(&old.name)?))) {
        let tariff = after.fleet.tariff(new);
        let going: Vec<_> =
            new.members.iter().filter(|member| leaving.contains(&&member.instance.id)).collect();
        reports.push(GroupReport {
            name: old.name.clone(),
            auto_scaling_group: old.cloud.name.clone(),
            nodes_now: old.size(),
            nodes_possible: new.size() - going.len() as u32,
            now: before.tariff(old).total(),
            possible: tariff.total().minus(going.iter().map(|member| tariff.of_member(member)).sum()),
            limit: limit(new, &after.fleet),
        });
    }
    reports
}

fn left_alone(plans: &Plans, judge: &Judge<'_>) -> Vec<NodeSummary> {
    let mut nodes = list_nodes(plans, judge.cluster, judge.now);
    nodes.retain(|node| {
        matches!(node.state, "Protected" | "Rollout" | "Unready" | "Cordoned" | "ZoneBalance")
    });
    let price = |node: &NodeSummary| node.price.unwrap_or_default().per_hour;
    nodes.sort_by(|a, b| price(b).total_cmp(&price(a)));
    nodes
}

fn limit(group: &Group, fleet: &Fleet) -> Option<String> {
    if group.size() == 0 {
        None
    } else if let Some(why) = &group.hands_off {
        Some(format!("is left alone: {why}"))
    } else if !group.scale_down.enabled {
        Some("keeps its nodes, since scaleDown.enabled is false".to_owned())
    } else if !group.consolidates(&fleet.settings) {
        Some("is not consolidated, since it has headroom or disruption.consolidate is false".to_owned())
    } else if !Spare::of(group).covers(group.cloud.unit()) {
        Some(format!("stays at its minimum of {}", count(group.size() as usize, "node")))
    } else {
        None
    }
}

/// With the removals of empty nodes and the purchases for waiting pods, and without the moves that were called off.
fn moves(journal: &Journal) -> Vec<String> {
    let mut moves: Vec<(&Subject, String)> = Vec::new();
    for (_, entry) in &journal.0 {
        let Entry::Decided(decision) = entry else { continue };
        match (decision.action, &decision.subject) {
            (Action::Move, _) => moves.push((&decision.subject, decision.reason.clone())),
            (Action::MoveCalledOff, _) => moves.retain(|(subject, _)| **subject != decision.subject),
            (Action::ScaleDown, Subject::Node(node))
                if !decision.reason.ends_with("consolidation asked for it") =>
            {
                let why = decision
                    .reason
                    .trim_start_matches("removed, ")
                    .trim_end_matches(" for its unneeded time");
                moves.push((&decision.subject, format!("remove {node}, {}", why.replace("has been", "is"))));
            }
            (Action::ScaleUp, Subject::NodeGroup(group)) if !decision.reason.contains("to replace") => {
                moves.push((&decision.subject, format!("in {group}, {}", decision.reason)));
            }
            _ => {}
        }
    }
    moves.into_iter().map(|(_, text)| text).collect()
}
