//! The last attempts of each run, for people to read.

use jiff_sqlx::ToSqlx;
use slipway_api::pb;
use slipway_core::gate::{Revision, Run};

use super::{SqlTime, Store, Writer, counter, wire_time};
use crate::error::Result;

const KEPT_ATTEMPTS: i64 = 20;

#[derive(sqlx::FromRow)]
struct Row {
    check_name: String,
    generation: i64,
    number: i64,
    passed: bool,
    message: String,
    ended_at: SqlTime,
}

impl Writer {
    /// Notes the run's latest attempt, which saw `message`. A later report of the same attempt changes nothing.
    pub async fn note_attempt(
        &mut self,
        cluster: &str,
        revision_id: &str,
        run: &Run,
        message: &str,
    ) -> Result<()> {
        sqlx::query(
            "WITH added AS (
                 INSERT INTO attempts (cluster, revision_id, check_name, generation, number, passed, message, ended_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING RETURNING 1)
             DELETE FROM attempts WHERE EXISTS (SELECT FROM added) AND ctid = ANY(ARRAY(
                 SELECT ctid FROM attempts WHERE (cluster, revision_id, check_name) = ($1, $2, $3)
                 ORDER BY generation DESC, number DESC OFFSET $9 - 1))",
        )
        .bind(cluster)
        .bind(revision_id)
        .bind(&run.check)
        .bind(i64::from(run.generation))
        .bind(i64::from(run.attempts))
        .bind(run.consecutive_passes > 0)
        .bind(message)
        .bind(self.now.to_sqlx())
        .bind(KEPT_ATTEMPTS)
        .execute(&mut *self.tx)
        .await?;
        Ok(())
    }
}

impl Store {
    /// Newest first. Those of a run that an app shares were made by its lead.
    pub async fn attempts(&self, cluster: &str, revision: &Revision) -> Result<Vec<pb::Attempt>> {
        let runner = |run: &Run| if run.lead.is_empty() { revision.id.clone() } else { run.lead.clone() };
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT check_name, generation, number, passed, message, ended_at FROM attempts
             WHERE cluster = $1 AND (revision_id, check_name) IN (SELECT * FROM unnest($2::text[], $3::text[]))
             ORDER BY generation DESC, number DESC",
        )
        .bind(cluster)
        .bind(Vec::from_iter(revision.runs.values().map(runner)))
        .bind(Vec::from_iter(revision.runs.keys().map(String::as_str)))
        .fetch_all(&self.pool()?)
        .await?;
        let attempt = |row: Row| pb::Attempt {
            check: row.check_name,
            generation: counter(row.generation),
            number: counter(row.number),
            passed: row.passed,
            message: row.message,
            at: wire_time(row.ended_at),
        };
        Ok(rows.into_iter().map(attempt).collect())
    }
}
