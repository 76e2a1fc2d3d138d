//! Specs, their statuses and their history.

use jiff_sqlx::ToSqlx;
use prost::Message;
use serde_json::Value;
use slipway_api::convert::typed_spec;
use slipway_api::json::{number, word};
use slipway_api::pb::{self, Outcome, change::Change};
use slipway_core::schema::Labels;
use slipway_core::spec::{CheckSpec, Key, Kind, Manifest, Spec};
use slipway_core::time::Timestamp;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::{SqlTime, Store, Writer, counter, wire_time};
use crate::error::Result;
use crate::page::{Page, bad_token};

/// An object, or a version of one from its history.
#[derive(Clone, sqlx::FromRow)]
pub struct Row {
    cluster: String,
    kind: String,
    name: String,
    version: i64,
    pub spec: Value,
    labels: Json<Labels>,
    annotations: Json<Labels>,
    pub source: String,
    pub updated_by: String,
    updated_at: SqlTime,
    #[sqlx(default)]
    status: Option<Vec<u8>>,
    #[sqlx(default)]
    outcome: String,
}

impl Row {
    /// `None` for a kind from a later version.
    pub fn key(&self) -> Option<Key> {
        Some(Key { cluster: self.cluster.clone(), kind: self.kind.parse().ok()?, name: self.name.clone() })
    }

    pub fn version(&self) -> u32 {
        counter(self.version)
    }

    pub fn is_deletion(&self) -> bool {
        number("Outcome", &self.outcome) == i32::from(Outcome::Deleted)
    }

    pub fn has_labels(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    pub fn says_the_same_as(&self, manifest: &Manifest) -> bool {
        self.spec == manifest.json
            && *self.labels == manifest.metadata.labels
            && *self.annotations == manifest.metadata.annotations
    }

    fn status(&self) -> Option<pb::Status> {
        pb::Status::decode(self.status.as_deref()?).ok()
    }
}

impl From<&Row> for pb::Resource {
    fn from(row: &Row) -> Self {
        pb::Resource {
            kind: number("Kind", &row.kind),
            metadata: Some(pb::Metadata {
                name: row.name.clone(),
                cluster: row.cluster.clone(),
                labels: row.labels.0.clone(),
                annotations: row.annotations.0.clone(),
                resource_version: Some(row.version()),
                source: row.source.clone(),
                updated_by: row.updated_by.clone(),
                updated_at: wire_time(row.updated_at),
            }),
            spec: row.kind.parse().ok().map(|kind| typed_spec(kind, &row.spec)),
            spec_json: row.spec.to_string(),
            status: row.status(),
        }
    }
}

/// `None` for one that a later version wrote.
pub fn check_spec(json: &Value) -> Option<CheckSpec> {
    match Spec::from_json(Kind::Check, json) {
        Ok(Spec::Check(spec)) => Some(*spec),
        _ => None,
    }
}

type Query<'q> = sqlx::query::QueryAs<'q, sqlx::Postgres, Row, sqlx::postgres::PgArguments>;

/// A query whose first three parameters are an object's key.
fn keyed<'q>(sql: &'static str, key: &'q Key) -> Query<'q> {
    sqlx::query_as(sql).bind(&key.cluster).bind(key.kind.as_str()).bind(&key.name)
}

/// Columns are named, because a prepared `SELECT *` breaks when a later version adds one.
macro_rules! columns {
    () => {
        "cluster, kind, name, version, spec, labels, annotations, source, updated_by, updated_at"
    };
}

const GET: &str =
    concat!("SELECT ", columns!(), ", status FROM resources WHERE cluster = $1 AND kind = $2 AND name = $3");
const HISTORY: &str = concat!(
    "SELECT ",
    columns!(),
    ", outcome FROM history WHERE cluster = $1 AND kind = $2 AND name = $3 AND version < $4 ORDER BY version DESC LIMIT $5"
);

pub(super) async fn all(connection: &mut PgConnection, cluster: &str) -> Result<Vec<Row>> {
    let sql =
        concat!("SELECT ", columns!(), ", status FROM resources WHERE cluster = $1 ORDER BY kind, name");
    Ok(sqlx::query_as(sql).bind(cluster).fetch_all(connection).await?)
}

pub(super) async fn statuses(
    executor: impl sqlx::PgExecutor<'_>,
    cluster: &str,
) -> Result<Vec<pb::Resource>> {
    let query = sqlx::query_as("SELECT kind, name, status FROM resources WHERE cluster = $1");
    let rows: Vec<(String, String, Option<Vec<u8>>)> = query.bind(cluster).fetch_all(executor).await?;
    let resource = |(kind, name, status): (String, String, Option<Vec<u8>>)| pb::Resource {
        kind: number("Kind", &kind),
        metadata: Some(pb::Metadata { name, ..Default::default() }),
        status: status.and_then(|bytes| pb::Status::decode(bytes.as_slice()).ok()),
        ..Default::default()
    };
    Ok(rows.into_iter().map(resource).collect())
}

impl Store {
    pub async fn resource(&self, key: &Key) -> Result<Option<Row>> {
        Ok(keyed(GET, key).fetch_optional(&self.pool()?).await?)
    }

    pub async fn resources(
        &self,
        cluster: &str,
        kind: Option<Kind>,
        labels: &Labels,
        page: &Page,
    ) -> Result<(Vec<pb::Resource>, String)> {
        let (after_kind, after_name) = page.after.split_once('/').unwrap_or_default();
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            ", status FROM resources
             WHERE cluster = $1 AND kind = coalesce($2, kind) AND labels @> $3 AND (kind, name) > ($4, $5)
             ORDER BY kind, name LIMIT $6"
        ))
        .bind(cluster)
        .bind(kind.map(Kind::as_str))
        .bind(Json(labels))
        .bind(after_kind)
        .bind(after_name)
        .bind(page.limit())
        .fetch_all(&self.pool()?)
        .await?;
        Ok(page.cut(rows.iter().map(|row| (format!("{}/{}", row.kind, row.name), row.into())).collect()))
    }

    pub async fn history(&self, key: &Key, page: &Page) -> Result<(Vec<pb::HistoryEntry>, String)> {
        let rows =
            keyed(HISTORY, key).bind(page.before()?).bind(page.limit()).fetch_all(&self.pool()?).await?;
        let entry = |row: &Row| pb::HistoryEntry {
            outcome: number("Outcome", &row.outcome),
            resource: Some(row.into()),
        };
        Ok(page.cut(rows.iter().map(|row| (row.version, entry(row))).collect()))
    }

    /// Of all of a cluster's objects, newest first. One commit's changes are in the order of their names.
    pub async fn changes(
        &self,
        cluster: &str,
        kind: Option<Kind>,
        name: &str,
        page: &Page,
    ) -> Result<(Vec<pb::Applied>, String)> {
        let (time, object) = page.after.split_once('/').unwrap_or_default();
        let before = match page.after.as_str() {
            "" => None,
            _ => {
                Some(time.parse::<Timestamp>().map_err(|_| bad_token())?.max(Timestamp::UNIX_EPOCH).to_sqlx())
            }
        };
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            ", outcome FROM history WHERE cluster = $1 AND kind = coalesce($2, kind) AND $3 IN ('', name)
               AND updated_at <= coalesce($4, 'infinity') AND (updated_at IS DISTINCT FROM $4 OR kind || '/' || name > $5)
             ORDER BY updated_at DESC, kind || '/' || name LIMIT $6"
        ))
        .bind(cluster)
        .bind(kind.map(Kind::as_str))
        .bind(name)
        .bind(before)
        .bind(object)
        .bind(page.limit())
        .fetch_all(&self.pool()?)
        .await?;
        let mut changes = Vec::new();
        for row in &rows {
            let outcome = number("Outcome", &row.outcome);
            let mut change = pb::Applied { outcome, resource: Some(row.into()), previous: None };
            if let (Outcome::Updated, Some(key)) = (change.outcome(), row.key()) {
                let previous =
                    keyed(HISTORY, &key).bind(row.version).bind(1i64).fetch_optional(&self.pool()?).await?;
                change.previous = previous.as_ref().map(Into::into);
            }
            changes.push((format!("{}/{}/{}", row.updated_at.to_jiff(), row.kind, row.name), change));
        }
        Ok(page.cut(changes))
    }

    /// Marks the statuses whose agent has had no leader for a while, so that no check trusts them.
    pub async fn mark_stale_statuses(&self) -> Result<()> {
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            ", status FROM resources WHERE status IS NOT NULL AND kind <> 'Notifier' AND NOT EXISTS (
                 SELECT FROM agents WHERE agents.cluster = resources.cluster AND leader AND last_seen > now() - interval '45 seconds'
                 AND type = CASE kind WHEN 'NodeGroup' THEN 'Autoscaler' WHEN 'Gate' THEN 'Scheduler' ELSE kind END)"
        ))
        .fetch_all(&self.pool()?)
        .await?;
        let mut outcome = Ok(());
        for (key, status) in
            rows.iter().filter_map(|row| row.key().zip(row.status())).filter(|(_, status)| !status.stale)
        {
            outcome = outcome.and(self.mark_stale(&key, status).await);
        }
        outcome
    }

    /// An agent that reported meanwhile sees this on its stream, and reports again.
    async fn mark_stale(&self, key: &Key, status: pb::Status) -> Result<()> {
        let mut writer = self.write(&key.cluster).await?;
        writer.set_status(key, &pb::Status { stale: true, ..status }).await?;
        writer.commit().await
    }
}

impl Writer {
    pub async fn resources(&mut self, cluster: &str) -> Result<Vec<Row>> {
        all(&mut self.tx, cluster).await
    }

    pub async fn resource(&mut self, key: &Key) -> Result<Option<Row>> {
        Ok(keyed(GET, key).fetch_optional(&mut *self.tx).await?)
    }

    /// `None` also for one that a later version wrote.
    pub(super) async fn check(&mut self, cluster: &str, name: &str) -> Result<Option<CheckSpec>> {
        let key = Key { cluster: cluster.to_owned(), kind: Kind::Check, name: name.to_owned() };
        Ok(self.resource(&key).await?.and_then(|row| check_spec(&row.spec)))
    }

    /// The latest version in an object's history that is not above `version`.
    pub async fn version_up_to(&mut self, key: &Key, version: u32) -> Result<Option<Row>> {
        Ok(keyed(HISTORY, key).bind(i64::from(version) + 1).bind(1i64).fetch_optional(&mut *self.tx).await?)
    }

    /// Versions go on across a deletion, so that one number never means two specs.
    pub async fn put(
        &mut self,
        manifest: &Manifest,
        outcome: Outcome,
        source: &str,
        author: &str,
    ) -> Result<Row> {
        let sql = concat!(
            "INSERT INTO resources (",
            columns!(),
            ") SELECT $1, $2, $3, coalesce(max(version), 0) + 1, $4, $5, $6, $7, $8, $9
               FROM history WHERE cluster = $1 AND kind = $2 AND name = $3
             ON CONFLICT (cluster, kind, name) DO UPDATE SET
                 version = excluded.version, spec = $4, labels = $5, annotations = $6, source = $7, updated_by = $8, updated_at = $9
             RETURNING ",
            columns!(),
            ", status"
        );
        let row = keyed(sql, &manifest.key)
            .bind(&manifest.json)
            .bind(Json(&manifest.metadata.labels))
            .bind(Json(&manifest.metadata.annotations))
            .bind(source)
            .bind(author)
            .bind(self.now.to_sqlx())
            .fetch_one(&mut *self.tx)
            .await?;
        self.remember(&manifest.key, 0, outcome, author).await?;
        self.record(&row.cluster, Change::Resource((&row).into()));
        Ok(row)
    }

    pub async fn delete(&mut self, key: &Key, author: &str) -> Result<()> {
        let last = self.remember(key, 1, Outcome::Deleted, author).await?;
        keyed("DELETE FROM resources WHERE cluster = $1 AND kind = $2 AND name = $3", key)
            .fetch_all(&mut *self.tx)
            .await?;
        let pb::Resource { kind, metadata, .. } = (&last).into();
        self.record(
            &key.cluster,
            Change::DeletedResource(pb::Resource { kind, metadata, ..Default::default() }),
        );
        Ok(())
    }

    /// Copies the stored object into its history, `step` versions on.
    async fn remember(&mut self, key: &Key, step: i64, outcome: Outcome, author: &str) -> Result<Row> {
        let sql = concat!(
            "INSERT INTO history (",
            columns!(),
            ", outcome) SELECT cluster, kind, name, version + $4, spec, labels, annotations, source, $5, $6, $7
             FROM resources WHERE cluster = $1 AND kind = $2 AND name = $3 RETURNING ",
            columns!()
        );
        let query = keyed(sql, key)
            .bind(step)
            .bind(author)
            .bind(self.now.to_sqlx())
            .bind(word("Outcome", outcome.into()));
        Ok(query.fetch_one(&mut *self.tx).await?)
    }

    /// Does nothing when the status is the same, or the object has gone.
    pub async fn set_status(&mut self, key: &Key, status: &pb::Status) -> Result<()> {
        let sql = concat!(
            "UPDATE resources SET status = $4 WHERE cluster = $1 AND kind = $2 AND name = $3 AND status IS DISTINCT FROM $4 RETURNING ",
            columns!(),
            ", status"
        );
        if let Some(row) = keyed(sql, key).bind(status.encode_to_vec()).fetch_optional(&mut *self.tx).await? {
            self.record(&key.cluster, Change::Resource((&row).into()));
        }
        Ok(())
    }
}
