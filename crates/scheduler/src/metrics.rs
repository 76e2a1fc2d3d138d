//! The gate's Prometheus metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use slipway_core::gate::TroubleKind;

type ByGate = Family<[(&'static str, String); 1], Gauge>;

/// The troubles that are counted by revision. Unchecked pods are counted by Gate.
const TROUBLE_GAUGES: [(TroubleKind, &str, &str); 5] = [
    (
        TroubleKind::RunsRejected,
        "gate_rejected_revisions_running",
        "Rejected revisions that run while their check is not enforced",
    ),
    (TroubleKind::MissingCheck, "gate_missing_checks", "Revisions that name a Check which does not exist"),
    (
        TroubleKind::UnreadableOwner,
        "gate_unreadable_owners",
        "Revisions with an owner that the agent cannot read",
    ),
    (TroubleKind::PostCheckFailed, "gate_failed_post_checks", "Failed post-checks of revisions that run"),
    (TroubleKind::NeverReady, "gate_unready_releases", "Releases with no Ready pod after their time limit"),
];

pub struct Metrics {
    pub hold_seconds: Histogram,
    pub deployments: Family<[(&'static str, &'static str); 1], Counter>,
    pub held_pods: Gauge,
    pub unenforced_namespaces: ByGate,
    pub missing_namespaces: ByGate,
    pub unchecked_pods: ByGate,
    pub troubles: Vec<(TroubleKind, Gauge)>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Metrics {
        let mut metrics = Metrics {
            hold_seconds: Histogram::new(exponential_buckets(0.5, 3.0, 10)),
            deployments: Family::default(),
            held_pods: Gauge::default(),
            unenforced_namespaces: Family::default(),
            missing_namespaces: Family::default(),
            unchecked_pods: Family::default(),
            troubles: Vec::new(),
        };
        registry.register(
            "gate_hold_seconds",
            "From a revision's first pod to its release",
            metrics.hold_seconds.clone(),
        );
        registry.register(
            "gate_deployments",
            "Revisions, by how their hold ended",
            metrics.deployments.clone(),
        );
        registry.register("gate_held_pods", "Pods that are being held", metrics.held_pods.clone());
        registry.register(
            "gate_unenforced_namespaces",
            "Namespaces in which a Gate cannot hold pods",
            metrics.unenforced_namespaces.clone(),
        );
        registry.register(
            "gate_missing_namespaces",
            "Namespaces that a Gate names and that do not exist",
            metrics.missing_namespaces.clone(),
        );
        registry.register(
            "gate_unchecked_pods",
            "Covered pods that run without a pass",
            metrics.unchecked_pods.clone(),
        );
        for (kind, name, help) in TROUBLE_GAUGES {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            metrics.troubles.push((kind, gauge));
        }
        metrics
    }
}
