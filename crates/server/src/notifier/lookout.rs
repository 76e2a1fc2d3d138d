//! Keeps the Notifiers' statuses and the server's gauges, and announces new alerts.

use std::time::Duration;

use slipway_api::health;
use slipway_api::pb::{self, status::Detail};

use crate::App;
use crate::error::Result;
use crate::page::Page;
use crate::store::{Store, timely};

const PAUSE: Duration = Duration::from_secs(2);
/// Longer than a change of leader, or the restart of a receiver.
const GRACE: Duration = Duration::from_secs(45);

pub async fn run(app: &App) {
    loop {
        tokio::time::sleep(PAUSE).await;
        let mut results = vec![timely(count_approvals(app)).await, timely(keep_statuses(app)).await];
        results.push(timely(app.store.forget_alerts()).await);
        for cluster in timely(app.store.clusters_with_notifiers()).await.unwrap_or_default() {
            results.push(timely(announce_alerts(&app.store, &cluster)).await);
        }
        if let Err(error) = results.into_iter().collect::<Result<()>>() {
            tracing::debug!("a look at the Notifiers is put off: {error}");
        }
    }
}

async fn count_approvals(app: &App) -> Result<()> {
    for (cluster, waiting) in app.store.count_approvals(None).await? {
        app.metrics.approvals.get_or_create(&[("cluster", cluster)]).set(waiting);
    }
    Ok(())
}

async fn keep_statuses(app: &App) -> Result<()> {
    let receivers = app.store.receiver_statuses().await?;
    app.metrics.waiting_notifications.clear();
    app.metrics.failing_notifiers.clear();
    for receiver in &receivers {
        let Some(Detail::Notifier(status)) = &receiver.status.detail else { continue };
        let labels = [("cluster", receiver.key.cluster.clone()), ("notifier", receiver.key.name.clone())];
        app.metrics.waiting_notifications.get_or_create(&labels).set(status.waiting.into());
        app.metrics.failing_notifiers.get_or_create(&labels).set((!status.failure.is_empty()).into());
    }
    for receiver in receivers.iter().filter(|receiver| !receiver.is_stored) {
        let mut writer = app.store.write(&receiver.key.cluster).await?;
        writer.set_status(&receiver.key, &receiver.status).await?;
        writer.commit().await?;
    }
    Ok(())
}

async fn announce_alerts(store: &Store, cluster: &str) -> Result<()> {
    let (agents, _) = store.agents(cluster, 0, &Page::longest()).await?;
    let resources = store.statuses(cluster).await?;
    let serious = |alerts: Vec<pb::Alert>| Vec::from_iter(alerts.into_iter().filter(|alert| !alert.advisory));
    store.announce_alerts(cluster, &serious(health::of_agents(&agents)), Duration::ZERO).await?;
    let passing = [health::absences(&agents, &resources), health::of_notifiers(&resources)].concat();
    store.announce_alerts(cluster, &serious(passing), GRACE).await
}
