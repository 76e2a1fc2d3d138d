//! A transaction that changes clusters and appends to their logs.

use std::collections::{BTreeMap, BTreeSet};

use jiff_sqlx::ToSqlx;
use prost::Message;
use slipway_api::pb::{self, change::Change};
use slipway_core::notify::News;
use slipway_core::time::Timestamp;
use sqlx::{Postgres, Transaction};

use super::{Notice, SqlTime, Store};
use crate::error::Result;

/// Holds the row lock of each of its clusters until it ends. A sequence would hand out numbers in
/// the order of asking, and a reader could pass one that commits late; a lock cannot.
pub struct Writer {
    pub(super) tx: Transaction<'static, Postgres>,
    /// The database's clock, and later than every earlier commit of these clusters.
    pub now: Timestamp,
    changes: BTreeMap<String, Vec<pb::Change>>,
    /// By cluster. It goes into the outbox at the commit.
    pub(super) news: BTreeMap<String, Vec<News>>,
}

impl Store {
    pub async fn write(&self, cluster: &str) -> Result<Writer> {
        self.write_all(&BTreeSet::from([cluster])).await
    }

    /// Locks in name order, so that two writers cannot deadlock.
    pub async fn write_all(&self, clusters: &BTreeSet<&str>) -> Result<Writer> {
        let mut writer = Writer {
            tx: self.pool()?.begin().await?,
            now: Timestamp::UNIX_EPOCH,
            changes: BTreeMap::new(),
            news: BTreeMap::new(),
        };
        for cluster in clusters {
            let now: SqlTime = sqlx::query_scalar(
                "INSERT INTO clusters (name) VALUES ($1) ON CONFLICT (name) DO UPDATE SET uid = clusters.uid
                 RETURNING greatest(clock_timestamp(), committed_at + interval '1 microsecond')",
            )
            .bind(cluster)
            .fetch_one(&mut *writer.tx)
            .await?;
            writer.now = writer.now.max(now.to_jiff());
        }
        Ok(writer)
    }
}

impl Writer {
    /// Makes this a commit of the cluster even if it changes no object.
    pub(super) fn touch(&mut self, cluster: &str) -> &mut Vec<pb::Change> {
        self.changes.entry(cluster.to_owned()).or_default()
    }

    pub(super) fn record(&mut self, cluster: &str, change: Change) {
        self.touch(cluster).push(pb::Change { change: Some(change) });
    }

    pub async fn commit(self) -> Result<()> {
        self.commit_traced("").await
    }

    /// The agents that take the commit continue the trace.
    pub async fn commit_traced(mut self, traceparent: &str) -> Result<()> {
        for (cluster, news) in std::mem::take(&mut self.news) {
            self.post_news(&cluster, &news).await?;
        }
        for (cluster, changes) in std::mem::take(&mut self.changes) {
            sqlx::query(
                "WITH head AS (
                     UPDATE clusters SET store_revision = store_revision + 1, mark = $2, committed_at = $3
                     WHERE name = $1 RETURNING store_revision)
                 INSERT INTO commits (cluster, store_revision, mark, committed_at, changes)
                 SELECT $1, store_revision, $2, $3, $4 FROM head",
            )
            .bind(&cluster)
            .bind(rand::random::<i64>())
            .bind(self.now.to_sqlx())
            .bind(
                pb::Update { changes, traceparent: traceparent.to_owned(), ..Default::default() }
                    .encode_to_vec(),
            )
            .execute(&mut *self.tx)
            .await?;
            Notice::Commit(cluster).send(&mut *self.tx).await?;
        }
        Ok(self.tx.commit().await?)
    }
}
