use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Default)]
pub struct Metrics {
    pub calls: Family<[(&'static str, String); 2], Counter>,
    pub streams: Gauge,
    pub approvals: Family<[(&'static str, String); 1], Gauge>,
    pub waiting_notifications: Family<[(&'static str, String); 2], Gauge>,
    pub failing_notifiers: Family<[(&'static str, String); 2], Gauge>,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Metrics {
        let metrics = Metrics::default();
        registry.register("server_calls", "gRPC calls, by method and status code", metrics.calls.clone());
        registry.register("server_streams", "Open config streams", metrics.streams.clone());
        registry.register(
            "server_approvals_waiting",
            "Runs that wait for a person",
            metrics.approvals.clone(),
        );
        registry.register(
            "server_notifications_waiting",
            "Messages that a Notifier has yet to deliver",
            metrics.waiting_notifications.clone(),
        );
        registry.register(
            "server_notifier_failing",
            "1 while a Notifier cannot deliver",
            metrics.failing_notifiers.clone(),
        );
        metrics
    }
}
