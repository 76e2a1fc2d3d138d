//! What the agents decided.

use std::time::Duration;

use jiff_sqlx::ToSqlx;
use slipway_api::convert::time;
use slipway_api::json::{number, word};
use slipway_api::pb;
use slipway_core::schema::Labels;
use sqlx::types::Json;

use super::{SqlTime, Store, Writer, counter, seconds, wire_time};
use crate::error::Result;
use crate::page::Page;

const LISTED_VERDICTS: i64 = 10;

/// Those of a `Row`.
macro_rules! columns {
    () => {
        "id, agent, subject, action, reason, details, dry_run, trace_id, count, first_at, last_at, started_at, linked_trace_ids"
    };
}

#[derive(sqlx::FromRow)]
struct Row {
    id: i64,
    agent: String,
    subject: String,
    action: String,
    reason: String,
    details: Json<Labels>,
    dry_run: bool,
    trace_id: String,
    count: i64,
    first_at: SqlTime,
    last_at: SqlTime,
    started_at: Option<SqlTime>,
    linked_trace_ids: Vec<String>,
}

impl From<Row> for pb::Decision {
    fn from(row: Row) -> Self {
        pb::Decision {
            agent: number("AgentType", &row.agent),
            subject: row.subject,
            action: row.action,
            reason: row.reason,
            details: row.details.0,
            dry_run: row.dry_run,
            trace_id: row.trace_id,
            count: counter(row.count),
            first_at: wire_time(row.first_at),
            last_at: wire_time(row.last_at),
            started_at: wire_time(row.started_at),
            linked_trace_ids: row.linked_trace_ids,
        }
    }
}

impl Writer {
    /// A repeat of the subject's last decision is folded into it, unless it is a step of another
    /// trace. The same report sent twice counts once.
    pub async fn add_decision(&mut self, cluster: &str, decision: &pb::Decision) -> Result<()> {
        let now = self.now;
        let past = |at| time(at).map(|at| at.clamp(slipway_core::time::Timestamp::UNIX_EPOCH, now));
        sqlx::query(
            "WITH folded AS (
                 UPDATE decisions SET count = count + (last_at <> $9)::int, last_at = greatest(last_at, $9), details = $6, trace_id = $8
                 WHERE id = (SELECT max(id) FROM decisions WHERE cluster = $1 AND subject = $3)
                   AND (agent, action, reason, dry_run) = ($2, $4, $5, $7) AND ($10::timestamptz IS NULL OR trace_id = $8)
                 RETURNING id)
             INSERT INTO decisions (cluster, agent, subject, action, reason, details, dry_run, trace_id, count, first_at, last_at,
                                    started_at, linked_trace_ids)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, 1, $9, $9, $10, $11 WHERE NOT EXISTS (SELECT FROM folded)",
        )
        .bind(cluster)
        .bind(word("AgentType", decision.agent))
        .bind(&decision.subject)
        .bind(&decision.action)
        .bind(&decision.reason)
        .bind(Json(&decision.details))
        .bind(decision.dry_run)
        .bind(&decision.trace_id)
        .bind(past(decision.last_at).unwrap_or(self.now).to_sqlx())
        .bind(past(decision.started_at).map(ToSqlx::to_sqlx))
        .bind(&decision.linked_trace_ids)
        .execute(&mut *self.tx)
        .await?;
        Ok(())
    }
}

impl Store {
    pub async fn decisions(
        &self,
        filter: &pb::ListDecisionsRequest,
        page: &Page,
    ) -> Result<(Vec<pb::Decision>, String)> {
        let since =
            time(filter.since).map(|since| since.max(slipway_core::time::Timestamp::UNIX_EPOCH).to_sqlx());
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            " FROM decisions
             WHERE cluster = $1 AND agent = coalesce($2, agent) AND ($3 IN ('', subject) OR right(subject, length($3) + 1) = '/' || $3
                   OR $9 AND subject IN (
                       SELECT 'revision/' || id FROM revisions WHERE cluster = $1 AND $3 IN (workload, namespace || '/' || workload)))
               AND lower($4) IN ('', lower(action)) AND last_at >= coalesce($5, last_at) AND id < $6
               AND ($8 IN ('', trace_id) OR $8 = ANY(linked_trace_ids))
             ORDER BY id DESC LIMIT $7"
        ))
        .bind(&filter.cluster)
        .bind((filter.agent != 0).then(|| word("AgentType", filter.agent)))
        .bind(&filter.subject)
        .bind(&filter.action)
        .bind(since)
        .bind(page.before()?)
        .bind(page.limit())
        .bind(&filter.trace_id)
        .bind(filter.with_revisions)
        .fetch_all(&self.pool()?)
        .await?;
        Ok(page.cut(rows.into_iter().map(|row| (row.id, row.into())).collect()))
    }

    /// The last that people gave on these revisions, newest first.
    pub async fn verdicts(&self, cluster: &str, revision_ids: &[&str]) -> Result<Vec<pb::Decision>> {
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            " FROM (SELECT * FROM decisions WHERE cluster = $1 AND subject = ANY($2) OFFSET 0) own
             WHERE action IN ('Approve', 'Reject', 'Retry', 'Override', 'Revoke') ORDER BY id DESC LIMIT $3"
        ))
        .bind(cluster)
        .bind(Vec::from_iter(revision_ids.iter().map(|id| format!("revision/{id}"))))
        .bind(LISTED_VERDICTS)
        .fetch_all(&self.pool()?)
        .await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    pub async fn prune_decisions(&self, keep: Duration) -> Result<()> {
        let prune = sqlx::query(
            "DELETE FROM decisions WHERE id IN (
                 SELECT id FROM decisions WHERE last_at < now() - make_interval(secs => $1) LIMIT 20000 FOR UPDATE SKIP LOCKED)",
        );
        prune.bind(seconds(keep)).execute(&self.pool()?).await?;
        Ok(())
    }
}
