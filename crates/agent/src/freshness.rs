//! Says when the agent's view of the cluster is stale: in `/readyz`, in an alert and in a metric.

use std::convert::Infallible;
use std::time::Duration;

use slipway_api::pb;
use slipway_core::text::list;
use tokio::sync::watch;

use crate::Agent;
use crate::watch::STALE_AFTER;

pub(crate) const ALERTS: &str = "watches";
const CHECK_EVERY: Duration = Duration::from_secs(1);

impl Agent {
    /// Whether every watch is open, as far as can be told. Nothing destructive may begin otherwise.
    pub fn has_fresh_view(&self) -> bool {
        let pulses = self.kube.pulses.all();
        pulses.iter().all(|pulse| !pulse.is_broken && pulse.last_heard.elapsed() < STALE_AFTER)
    }

    /// A watch that breaks and is back within seconds raises no alarm.
    pub(crate) async fn report_freshness(&self, ready: &watch::Sender<bool>) -> Infallible {
        let mut was_stale = false;
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let pulses = self.kube.pulses.all();
            let longest = pulses.iter().map(|pulse| pulse.last_heard.elapsed()).max().unwrap_or_default();
            self.metrics.watch_silence.set(longest.as_secs().try_into().unwrap_or(i64::MAX));

            let stale = pulses.iter().filter(|pulse| pulse.last_heard.elapsed() >= STALE_AFTER);
            let mut stale: Vec<&str> = stale.map(|pulse| pulse.name.as_str()).collect();
            stale.sort_unstable();
            let mut alerts = Vec::new();
            if !stale.is_empty() {
                let message =
                    format!("its view of {} is stale, so it does nothing destructive", list(&stale, 3));
                alerts.push(pb::Alert::new(format!("agent/{}", self.origin.r#type().name()), message));
            }
            self.set_alerts(ALERTS, alerts);
            ready.send_replace(stale.is_empty() && self.is_synced());

            // What was put off while a watch was broken is taken up again.
            if self.has_fresh_view() && (self.kube.pulses.take_news_of_break() || was_stale) {
                self.changes.send_modify(|_| {});
            }
            was_stale = !stale.is_empty();
        }
    }
}
