//! Takes events out of the outbox. Each statement here is a transaction of its own and locks one table, so
//! none can deadlock with a writer.

use std::time::Duration;

use slipway_api::pb;
use slipway_core::notify::{Event, FAILURES_TO_REPORT};
use slipway_core::spec::{Key, Kind, NotifierSpec};

use super::outbox::notifier;
use super::{SqlTime, Store, counter, seconds, wire_time};
use crate::error::Result;

/// Longer than a delivery may take. After it, another replica takes over from one that has died.
const CLAIM_TIME: Duration = Duration::from_secs(15);
/// How long `slipway status` notes that messages were given up.
const DROP_MEMORY: Duration = Duration::from_secs(24 * 3600);

/// The right to send one Notifier's oldest message.
#[derive(sqlx::FromRow)]
pub struct Claim {
    pub cluster: String,
    pub name: String,
    claim: i64,
    failures: i64,
    spec: serde_json::Value,
}

impl Claim {
    pub fn failures(&self) -> u32 {
        counter(self.failures)
    }

    pub fn spec(&self) -> Option<NotifierSpec> {
        notifier(&self.spec)
    }
}

pub struct Letter {
    serial: i64,
    /// `None` for one that a later version wrote.
    pub event: Option<Event>,
}

#[derive(sqlx::FromRow)]
struct StatusRow {
    cluster: String,
    name: String,
    version: i64,
    status: Option<Vec<u8>>,
    waiting: i64,
    failure: String,
    dropped: i64,
    drop_reason: String,
    delivered_at: Option<SqlTime>,
}

pub struct ReceiverStatus {
    pub key: Key,
    pub status: pb::Status,
    pub is_stored: bool,
}

impl Store {
    /// Claims the Notifiers that have a message and no pause, the longest idle first.
    pub async fn claim_receivers(&self, most: usize) -> Result<Vec<Claim>> {
        let claim = sqlx::query_as(
            "WITH due AS (
                 SELECT cluster, name, resources.version, spec FROM receivers JOIN resources USING (cluster, kind, name)
                 WHERE claimed_until < now() AND (paused_until <= now() OR receivers.version <> resources.version)
                   AND EXISTS (SELECT FROM outbox WHERE outbox.cluster = receivers.cluster AND receiver = receivers.name)
                 ORDER BY paused_until LIMIT $1 FOR NO KEY UPDATE OF receivers SKIP LOCKED)
             UPDATE receivers SET claim = $2, claimed_until = now() + make_interval(secs => $3), version = due.version
             FROM due WHERE (receivers.cluster, receivers.name) = (due.cluster, due.name)
             RETURNING receivers.cluster, receivers.name, claim, failures, spec",
        );
        let claim = claim.bind(i64::try_from(most).unwrap_or(i64::MAX)).bind(rand::random::<i64>());
        Ok(claim.bind(seconds(CLAIM_TIME)).fetch_all(&self.pool()?).await?)
    }

    pub async fn oldest_letter(&self, claim: &Claim) -> Result<Option<Letter>> {
        let query = sqlx::query_as(
            "SELECT serial, event FROM outbox WHERE cluster = $1 AND receiver = $2 ORDER BY serial LIMIT 1",
        );
        let row: Option<(i64, serde_json::Value)> =
            query.bind(&claim.cluster).bind(&claim.name).fetch_optional(&self.pool()?).await?;
        Ok(row.map(|(serial, event)| Letter { serial, event: serde_json::from_value(event).ok() }))
    }

    /// Removes a letter that was delivered, or given up for `drop_reason`, and ends the claim.
    pub async fn finish_letter(
        &self,
        claim: &Claim,
        letter: &Letter,
        drop_reason: Option<&str>,
        pause: Duration,
    ) -> Result<()> {
        sqlx::query("DELETE FROM outbox WHERE serial = $1")
            .bind(letter.serial)
            .execute(&self.pool()?)
            .await?;
        let note = match drop_reason {
            None => sqlx::query("UPDATE receivers SET delivered_at = now() WHERE cluster = $1 AND name = $2"),
            Some(why) => sqlx::query(
                "UPDATE receivers SET dropped = dropped + 1, dropped_at = now(), drop_reason = $1 WHERE cluster = $2 AND name = $3",
            )
            .bind(why),
        };
        note.bind(&claim.cluster).bind(&claim.name).execute(&self.pool()?).await?;
        self.end_claim(claim, 0, "", pause).await
    }

    pub async fn end_claim(
        &self,
        claim: &Claim,
        failures: u32,
        failure: &str,
        pause: Duration,
    ) -> Result<()> {
        sqlx::query(
            "UPDATE receivers SET claimed_until = 'epoch', failures = $4, failure = $5, paused_until = now() + make_interval(secs => $6)
             WHERE cluster = $1 AND name = $2 AND claim = $3",
        )
        .bind(&claim.cluster)
        .bind(&claim.name)
        .bind(claim.claim)
        .bind(i64::from(failures))
        .bind(failure)
        .bind(seconds(pause))
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }

    pub async fn receiver_statuses(&self) -> Result<Vec<ReceiverStatus>> {
        let forget = sqlx::query(
            "UPDATE receivers SET dropped = 0, drop_reason = '' WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM receivers WHERE dropped > 0 AND dropped_at < now() - make_interval(secs => $1)
                 FOR NO KEY UPDATE SKIP LOCKED))",
        );
        forget.bind(seconds(DROP_MEMORY)).execute(&self.pool()?).await?;
        let query = sqlx::query_as(
            "SELECT cluster, name, resources.version, status, delivered_at,
                    coalesce(dropped, 0) AS dropped, coalesce(drop_reason, '') AS drop_reason,
                    CASE WHEN failures >= $1 THEN failure ELSE '' END AS failure,
                    (SELECT count(*) FROM outbox WHERE outbox.cluster = resources.cluster AND receiver = name) AS waiting
             FROM resources LEFT JOIN receivers USING (cluster, kind, name) WHERE kind = 'Notifier'",
        );
        let rows: Vec<StatusRow> = query.bind(i64::from(FAILURES_TO_REPORT)).fetch_all(&self.pool()?).await?;
        Ok(rows.into_iter().map(ReceiverStatus::from).collect())
    }
}

impl From<StatusRow> for ReceiverStatus {
    fn from(row: StatusRow) -> ReceiverStatus {
        let detail = pb::status::Detail::Notifier(pb::NotifierStatus {
            waiting: counter(row.waiting),
            failure: row.failure,
            dropped: counter(row.dropped),
            drop_reason: row.drop_reason,
            delivered_at: wire_time(row.delivered_at),
        });
        let status =
            pb::Status { observed_version: counter(row.version), stale: false, detail: Some(detail) };
        ReceiverStatus {
            key: Key { cluster: row.cluster, kind: Kind::Notifier, name: row.name },
            is_stored: row.status == Some(prost::Message::encode_to_vec(&status)),
            status,
        }
    }
}
