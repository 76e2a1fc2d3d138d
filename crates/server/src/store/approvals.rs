//! What waits for a person, and the verdicts that wait for a pod.

use prost::Message;
use slipway_api::convert::timestamp;
use slipway_api::json::number;
use slipway_api::pb;

use super::early_verdicts::{self, EarlyVerdict, early_verdicts};
use super::{SqlTime, Store, counter, wire_time};
use crate::error::Result;

const LIMIT: i64 = 1000;

/// The runs that wait for a person.
macro_rules! waiting {
    () => {
        " FROM revisions
          JOIN runs ON runs.cluster = revisions.cluster AND revision_id = id
          JOIN resources ON resources.cluster = revisions.cluster AND kind = 'Check' AND name = check_name
          WHERE present AND state IN ('Pending', 'Running') AND spec ? 'external'"
    };
}

#[derive(sqlx::FromRow)]
struct EarlyRow {
    cluster: String,
    #[sqlx(flatten)]
    verdict: early_verdicts::Row,
}

#[derive(sqlx::FromRow)]
struct WaitingRow {
    cluster: String,
    id: String,
    namespace: String,
    workload: String,
    version: String,
    images: Vec<String>,
    check_name: String,
    state: String,
    since: SqlTime,
    record: Vec<u8>,
}

impl From<WaitingRow> for pb::Approval {
    fn from(row: WaitingRow) -> Self {
        let owners = pb::Revision::decode(row.record.as_slice()).unwrap_or_default().owners;
        pb::Approval {
            owners: owners.into_iter().filter(|owner| owner.present).map(|owner| owner.name).collect(),
            cluster: row.cluster,
            namespace: row.namespace,
            workload: row.workload,
            version: row.version,
            images: row.images,
            check: row.check_name,
            revision_id: row.id,
            state: number("RunState", &row.state),
            since: wire_time(row.since),
            ..Default::default()
        }
    }
}

impl From<EarlyVerdict> for pb::Approval {
    fn from(EarlyVerdict { name, run }: EarlyVerdict) -> Self {
        pb::Approval {
            namespace: name.namespace,
            workload: name.workload.unwrap_or_default(),
            version: name.version.unwrap_or_default(),
            images: name.image.iter().map(ToString::to_string).collect(),
            check: run.check,
            revision_id: String::new(),
            state: number("RunState", run.state.as_str()),
            since: timestamp(run.finished_at),
            decided_by: run.decided_by,
            reason: run.message,
            ..Default::default()
        }
    }
}

impl Store {
    /// By cluster, or for one alone. A run that an app shares counts once.
    pub async fn count_approvals(&self, only: Option<&str>) -> Result<Vec<(String, i64)>> {
        let query = sqlx::query_as(concat!(
            "SELECT clusters.name, (SELECT count(DISTINCT (check_name, CASE lead WHEN '' THEN id ELSE lead END))",
            waiting!(),
            " AND revisions.cluster = clusters.name) FROM clusters WHERE name = coalesce($1, name)"
        ));
        Ok(query.bind(only).fetch_all(&self.pool()?).await?)
    }

    pub async fn count_early_verdicts(&self, cluster: &str) -> Result<usize> {
        let query =
            sqlx::query_scalar(concat!("SELECT count(*) FROM ", early_verdicts!(), " WHERE cluster = $1"));
        let count: i64 = query.bind(cluster).fetch_one(&self.pool()?).await?;
        Ok(counter(count) as usize)
    }

    /// With no `clusters`, those of all.
    pub async fn approvals(
        &self,
        clusters: &[String],
        filter: &pb::ListApprovalsRequest,
    ) -> Result<Vec<pb::Approval>> {
        let waiting: Vec<WaitingRow> = sqlx::query_as(concat!(
            "SELECT revisions.cluster, id, namespace, workload, revisions.version, images, record, check_name, state,
                    coalesce(started_at, created_at) AS since",
            waiting!(),
            " AND (cardinality($1) = 0 OR revisions.cluster = ANY($1)) AND $2 IN ('', namespace) AND $3 IN ('', check_name)
             ORDER BY serial DESC, check_name LIMIT $4"
        ))
        .bind(clusters)
        .bind(&filter.namespace)
        .bind(&filter.check)
        .bind(LIMIT)
        .fetch_all(&self.pool()?)
        .await?;
        let early: Vec<EarlyRow> = sqlx::query_as(concat!(
            "SELECT * FROM ",
            early_verdicts!(),
            " WHERE (cardinality($1) = 0 OR cluster = ANY($1)) AND $2 IN ('', namespace) AND $3 IN ('', check_name)
             ORDER BY decided_at DESC LIMIT $4"
        ))
        .bind(clusters)
        .bind(&filter.namespace)
        .bind(&filter.check)
        .bind(LIMIT)
        .fetch_all(&self.pool()?)
        .await?;
        let early = early
            .into_iter()
            .filter_map(|row| Some(pb::Approval { cluster: row.cluster, ..row.verdict.verdict()?.into() }));
        Ok(waiting.into_iter().map(Into::into).chain(early).collect())
    }
}
