use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use slipway_core::fleet::{Fleet, Stage};

#[derive(Clone)]
pub struct Metrics {
    nodes: Family<[(&'static str, String); 2], Gauge>,
    node_hours: Family<[(&'static str, String); 1], Counter<f64, AtomicU64>>,
    decision_seconds: Histogram,
    /// Those that `node_hours` has a series for.
    groups: Arc<Mutex<BTreeSet<String>>>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Metrics {
        let metrics = Metrics {
            nodes: Family::default(),
            node_hours: Family::default(),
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
            "autoscaler_decision_seconds",
            "The time that one survey and plan takes",
            metrics.decision_seconds.clone(),
        );
        metrics
    }

    pub fn observe(&self, fleet: &Fleet, planning: Duration, since_last_plan: Duration) {
        self.decision_seconds.observe(planning.as_secs_f64());
        self.nodes.clear();
        let groups: BTreeSet<String> = fleet.groups.iter().map(|group| group.name.clone()).collect();
        let before = std::mem::replace(&mut *self.groups.lock(), groups.clone());
        for gone in before.difference(&groups) {
            self.node_hours.remove(&[("group", gone.clone())]);
        }
        for group in &fleet.groups {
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
}
