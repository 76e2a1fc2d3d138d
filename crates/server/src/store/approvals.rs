//! What waits for a person, and the verdicts that wait for a pod.

use prost::Message;
use slipway_api::convert::timestamp;
use slipway_api::json::number;
use slipway_api::pb;

use super::early_verdicts::{self, EarlyVerdict, early_verdicts};
use super::{SqlTime, Store, wire_time};
use crate::error::Result;

const LIMIT: i64 = 1000;

#[derive(sqlx::FromRow)]
struct WaitingRow {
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
            owners: Vec::new(),
        }
    }
}

impl Store {
    pub async fn approvals(&self, filter: &pb::ListApprovalsRequest) -> Result<Vec<pb::Approval>> {
        let waiting: Vec<WaitingRow> = sqlx::query_as(
            "SELECT id, namespace, workload, revisions.version, images, record, check_name, state, coalesce(started_at, created_at) AS since
             FROM revisions
             JOIN runs ON runs.cluster = revisions.cluster AND revision_id = id
             JOIN resources ON resources.cluster = revisions.cluster AND kind = 'Check' AND name = check_name
             WHERE revisions.cluster = $1 AND $2 IN ('', namespace) AND $3 IN ('', check_name)
               AND present AND state IN ('Pending', 'Running') AND spec ? 'external'
             ORDER BY serial DESC, check_name LIMIT $4",
        )
        .bind(&filter.cluster)
        .bind(&filter.namespace)
        .bind(&filter.check)
        .bind(LIMIT)
        .fetch_all(&self.pool()?)
        .await?;
        let early: Vec<early_verdicts::Row> = sqlx::query_as(concat!(
            "SELECT * FROM ",
            early_verdicts!(),
            " WHERE cluster = $1 AND $2 IN ('', namespace) AND $3 IN ('', check_name) ORDER BY decided_at DESC LIMIT $4"
        ))
        .bind(&filter.cluster)
        .bind(&filter.namespace)
        .bind(&filter.check)
        .bind(LIMIT)
        .fetch_all(&self.pool()?)
        .await?;
        let early = early.into_iter().filter_map(early_verdicts::Row::verdict);
        Ok(waiting.into_iter().map(Into::into).chain(early.map(Into::into)).collect())
    }
}
