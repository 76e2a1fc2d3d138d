//! Puts events into the outbox, in the transaction of the change that they tell of.

use slipway_core::notify::{Event, News};
use slipway_core::spec::{EventType, Kind, NotifierSpec, Spec};
use sqlx::types::Json;

use super::Writer;
use crate::error::Result;

/// For each Notifier. Beyond this the oldest are given up.
const MAX_WAITING: i64 = 1000;

pub(super) fn new_event_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// `None` for one that a later version wrote.
pub(super) fn notifier(spec: &serde_json::Value) -> Option<NotifierSpec> {
    match Spec::from_json(Kind::Notifier, spec) {
        Ok(Spec::Notifier(spec)) => Some(*spec),
        _ => None,
    }
}

impl Writer {
    pub(super) async fn notifiers(&mut self, cluster: &str) -> Result<Vec<(String, NotifierSpec)>> {
        let query =
            sqlx::query_as("SELECT name, spec FROM resources WHERE cluster = $1 AND kind = 'Notifier'");
        let rows: Vec<(String, serde_json::Value)> = query.bind(cluster).fetch_all(&mut *self.tx).await?;
        Ok(rows.into_iter().filter_map(|(name, spec)| Some((name, notifier(&spec)?))).collect())
    }

    pub(super) async fn post_news(&mut self, cluster: &str, all: &[News]) -> Result<()> {
        if all.is_empty() {
            return Ok(());
        }
        let notifiers = self.notifiers(cluster).await?;
        let mut events = Vec::new();
        for news in all {
            let namespace = Some(news.revision.identity.namespace.as_str());
            if notifiers.iter().any(|(_, spec)| spec.wants(news.event, namespace)) {
                events.extend(self.event_of(cluster, news).await?);
            }
        }
        self.post(cluster, &notifiers, &events).await
    }

    async fn event_of(&mut self, cluster: &str, news: &News) -> Result<Option<Event>> {
        let (mut external, mut round) = (None, Vec::new());
        if let Some(run) = &news.run {
            if news.event == EventType::ApprovalNeeded {
                external = self.check(cluster, &run.check).await?.and_then(|spec| spec.external);
            }
            if !run.lead.is_empty() {
                round = self.round(cluster, &run.lead, &run.check).await?;
            }
        }
        Ok(Event::of_news(new_event_id(), self.now, cluster, news, external.as_ref(), &round))
    }

    pub(super) async fn post(
        &mut self,
        cluster: &str,
        notifiers: &[(String, NotifierSpec)],
        events: &[Event],
    ) -> Result<()> {
        for (name, spec) in notifiers {
            let wanted: Vec<&Event> =
                events.iter().filter(|event| spec.wants(event.kind, event.namespace())).collect();
            if wanted.is_empty() {
                continue;
            }
            let receiver =
                sqlx::query("INSERT INTO receivers (cluster, name) VALUES ($1, $2) ON CONFLICT DO NOTHING");
            receiver.bind(cluster).bind(name).execute(&mut *self.tx).await?;
            let insert = sqlx::query(
                "INSERT INTO outbox (cluster, receiver, event)
                 SELECT $1, $2, event FROM jsonb_array_elements($3) WITH ORDINALITY AS events (event, place) ORDER BY place",
            );
            insert.bind(cluster).bind(name).bind(Json(wanted)).execute(&mut *self.tx).await?;
            let trim = sqlx::query(
                "WITH gone AS (
                     DELETE FROM outbox WHERE serial IN (
                         SELECT serial FROM outbox WHERE cluster = $1 AND receiver = $2 ORDER BY serial DESC OFFSET $3)
                     RETURNING 1)
                 UPDATE receivers SET dropped = dropped + (SELECT count(*) FROM gone), dropped_at = now(),
                     drop_reason = 'more than ' || $3 || ' were waiting'
                 WHERE cluster = $1 AND name = $2 AND EXISTS (SELECT FROM gone)",
            );
            trim.bind(cluster).bind(name).bind(MAX_WAITING).execute(&mut *self.tx).await?;
        }
        Ok(())
    }
}
