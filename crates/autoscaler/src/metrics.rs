//! The autoscaler's Prometheus metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use slipway_core::autoscale::{MAX_NAMED_PODS, Round, missing_nodes};
use slipway_core::cloud::Market;
use slipway_core::drain::Cause;
use slipway_core::fleet::{Fleet, Group, HandsOff, Stage};
use slipway_core::time::{Timestamp, Wake};

#[derive(Clone)]
pub struct Metrics {
    nodes: Family<[(&'static str, String); 2], Gauge>,
    node_hours: Family<[(&'static str, String); 1], Counter<f64, AtomicU64>>,
    cost: Family<[(&'static str, String); 3], Gauge<f64, AtomicU64>>,
    outdated_nodes: Family<[(&'static str, String); 1], Gauge>,
    moves: Family<[(&'static str, String); 1], Gauge>,
    group_condition: Family<[(&'static str, String); 2], Gauge>,
    pod_stuck: Family<[(&'static str, String); 2], Gauge>,
    stuck_pods: Gauge,
    decision_seconds: Histogram,
    /// The groups that `node_hours` has a series for.
    groups: Arc<Mutex<BTreeSet<String>>>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Metrics {
        let metrics = Metrics {
            nodes: Family::default(),
            node_hours: Family::default(),
            cost: Family::default(),
            outdated_nodes: Family::default(),
            moves: Family::default(),
            group_condition: Family::default(),
            pod_stuck: Family::default(),
            stuck_pods: Gauge::default(),
            decision_seconds: Histogram::new(exponential_buckets(0.001, 3.0, 9)),
            groups: Arc::default(),
        };
        registry.register("autoscaler_nodes", "Nodes, by group and stage", metrics.nodes.clone());
        registry.register(
            "autoscaler_node_hours",
            "Hours that each group's instances have run",
            metrics.node_hours.clone(),
        );
        registry.register(
            "autoscaler_cost_per_hour",
            "USD an hour, by group, market and the basis of the price",
            metrics.cost.clone(),
        );
        registry.register(
            "autoscaler_outdated_nodes",
            "Nodes of an earlier launch template, image or instance type",
            metrics.outdated_nodes.clone(),
        );
        registry.register("autoscaler_moves", "Moves under way, by cause", metrics.moves.clone());
        registry.register(
            "autoscaler_group_condition",
            "1 while a group is in that condition",
            metrics.group_condition.clone(),
        );
        registry.register(
            "autoscaler_pod_stuck",
            "1 for each of the pods that have waited longest with no node coming",
            metrics.pod_stuck.clone(),
        );
        registry.register(
            "autoscaler_stuck_pods",
            "Pods that have waited over a minute with no node coming",
            metrics.stuck_pods.clone(),
        );
        registry.register(
            "autoscaler_decision_seconds",
            "The time that one survey and plan takes",
            metrics.decision_seconds.clone(),
        );
        metrics
    }

    pub(crate) fn observe_round(&self, round: &Round, planning: Duration, since_last_plan: Duration) {
        self.observe_stuck_pods(round);
        self.observe(&round.plans.fleet, planning, since_last_plan);
    }

    pub fn observe(&self, fleet: &Fleet, planning: Duration, since_last_plan: Duration) {
        self.group_condition.clear();
        self.decision_seconds.observe(planning.as_secs_f64());
        self.nodes.clear();
        self.observe_costs_and_moves(fleet);
        let groups: BTreeSet<String> = fleet.groups.iter().map(|group| group.name.clone()).collect();
        let before = std::mem::replace(&mut *self.groups.lock(), groups.clone());
        for gone in before.difference(&groups) {
            self.node_hours.remove(&[("group", gone.clone())]);
        }
        for group in &fleet.groups {
            for (condition, holds) in conditions(group) {
                let labels = [("group", group.name.clone()), ("condition", condition.to_owned())];
                self.group_condition.get_or_create(&labels).set(holds.into());
            }
            self.node_hours
                .get_or_create(&[("group", group.name.clone())])
                .inc_by(group.members.len() as f64 * since_last_plan.as_secs_f64() / 3600.0);
            for (name, stage) in
                [("starting", Stage::Starting), ("ready", Stage::Ready), ("draining", Stage::Draining)]
            {
                self.nodes
                    .get_or_create(&[("group", group.name.clone()), ("stage", name.to_owned())])
                    .set(group.count(stage).into());
            }
        }
    }

    fn observe_costs_and_moves(&self, fleet: &Fleet) {
        self.cost.clear();
        self.outdated_nodes.clear();
        for cause in [Cause::Consolidation, Cause::Outdated, Cause::Aged] {
            let moves = fleet.groups.iter().flat_map(|group| &group.memory.moves);
            let number = moves.filter(|under_way| under_way.cause == cause).count();
            self.moves.get_or_create(&[("cause", format!("{cause:?}"))]).set(number as i64);
        }
        for group in &fleet.groups {
            let mut costs: BTreeMap<_, f64> = BTreeMap::new();
            for member in &group.members {
                let price = fleet.tariff(group).of_member(member);
                *costs.entry((group.market_of(member), price.basis)).or_default() += price.per_hour;
            }
            for ((market, basis), cost) in costs {
                let labels = [
                    ("group", group.name.as_str()),
                    ("market", market.map_or("unknown", Market::as_str)),
                    ("basis", basis.as_str()),
                ];
                self.cost.get_or_create(&labels.map(|(key, value)| (key, value.to_owned()))).set(cost);
            }
            let outdated = group.members.iter().filter(|member| group.outdated(member).is_some());
            self.outdated_nodes.get_or_create(&[("group", group.name.clone())]).set(outdated.count() as i64);
        }
    }

    fn observe_stuck_pods(&self, round: &Round) {
        self.stuck_pods.set(round.stuck.len().try_into().unwrap_or(i64::MAX));
        self.pod_stuck.clear();
        for stuck in round.stuck.iter().take(MAX_NAMED_PODS) {
            // Prometheus gives `namespace` and `pod` to the agent's own pod.
            let labels =
                [("pod_namespace", stuck.pod.namespace.to_string()), ("pod_name", stuck.pod.name.clone())];
            self.pod_stuck.get_or_create(&labels).set(1);
        }
    }
}

fn conditions(group: &Group) -> [(&'static str, bool); 3] {
    let is_paused = group.hands_off == Some(HandsOff::Paused);
    [
        ("at_maximum", group.is_at_maximum() && group.spec.min_size < group.spec.max_size),
        ("cannot_grow", group.no_growth.is_some() && !is_paused),
        ("short_of_ready_nodes", !missing_nodes(group, Timestamp::now(), &mut Wake::default()).is_empty()),
    ]
}
