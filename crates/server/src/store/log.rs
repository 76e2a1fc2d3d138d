//! Reading a cluster's commits, and its whole state at one of them.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use slipway_api::pb::{self, change::Change};
use slipway_core::gate::RevisionFilter;
use slipway_core::time::Timestamp;
use sqlx::{Postgres, Transaction};

use super::{SqlTime, Store, enforcements, resources, revisions, seconds};
use crate::error::Result;

/// A commit, in one particular history. The default is the start of every history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub revision: i64,
    pub mark: i64,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub position: Position,
    pub gating_since: Option<Timestamp>,
}

pub struct Commit {
    pub previous: Position,
    pub traceparent: String,
    pub head: Head,
    pub changes: Vec<pb::Change>,
}

pub struct Snapshot {
    pub head: Head,
    pub changes: Vec<pb::Change>,
}

impl Snapshot {
    fn new(head: Head, changes: impl Iterator<Item = Change>) -> Snapshot {
        Snapshot { head, changes: changes.map(|change| pb::Change { change: Some(change) }).collect() }
    }
}

pub enum Wanted {
    Id(String),
    Named(RevisionFilter),
}

pub enum Continuation {
    /// The next commits; none at the head.
    Commits(Vec<Arc<Commit>>),
    /// The reader needs a snapshot.
    Gone,
    /// The position is not in this history, and no admin has accepted this one since.
    Foreign,
}

#[derive(sqlx::FromRow)]
struct HeadRow {
    store_revision: i64,
    mark: i64,
    committed_at: SqlTime,
    gating_since: Option<SqlTime>,
}

impl From<&HeadRow> for Head {
    fn from(row: &HeadRow) -> Head {
        let position =
            Position { revision: row.store_revision, mark: row.mark, time: row.committed_at.to_jiff() };
        Head { position, gating_since: row.gating_since.map(SqlTime::to_jiff) }
    }
}

#[derive(sqlx::FromRow)]
struct CommitRow {
    #[sqlx(flatten)]
    head: HeadRow,
    changes: Option<Vec<u8>>,
}

async fn head(executor: impl sqlx::PgExecutor<'_>, cluster: &str) -> Result<Head> {
    let query = sqlx::query_as(
        "SELECT store_revision, mark, committed_at, gating_since FROM clusters WHERE name = $1",
    );
    Ok(query
        .bind(cluster)
        .fetch_optional(executor)
        .await?
        .as_ref()
        .map(|row: &HeadRow| row.into())
        .unwrap_or_default())
}

impl Store {
    pub async fn head(&self, cluster: &str) -> Result<Head> {
        head(&self.pool()?, cluster).await
    }

    /// The mark of each cluster's latest commit.
    pub async fn marks(&self, clusters: &[String]) -> Result<Vec<(String, i64)>> {
        Ok(sqlx::query_as("SELECT name, mark FROM clusters WHERE name = ANY($1)")
            .bind(clusters)
            .fetch_all(&self.pool()?)
            .await?)
    }

    /// What follows `position`: at most 256 commits, and about 4 MiB.
    pub async fn since(&self, cluster: &str, position: Position) -> Result<Continuation> {
        let rows: Vec<CommitRow> = sqlx::query_as(
            "SELECT next.store_revision, next.mark, next.committed_at, clusters.gating_since,
                    CASE WHEN next.store_revision > $2 THEN changes END AS changes
             FROM (SELECT *, sum(CASE WHEN store_revision > $2 THEN octet_length(changes) END)
                             OVER (ORDER BY store_revision ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS earlier_bytes
                   FROM commits WHERE cluster = $1 AND store_revision >= $2 ORDER BY store_revision LIMIT 257) next
             JOIN clusters ON name = cluster
             WHERE coalesce(earlier_bytes, 0) < 4194304 ORDER BY next.store_revision",
        )
        .bind(cluster)
        .bind(position.revision)
        .fetch_all(&self.pool()?)
        .await?;
        let mut rows = rows.into_iter();
        if position != Position::default()
            && rows.next().is_none_or(|row| Head::from(&row.head).position != position)
        {
            // Accepting is itself a commit, so every cursor handed out afterwards is at least as late
            // as the acceptance, and a second restore is caught like the first.
            let accepted: Option<Option<SqlTime>> =
                sqlx::query_scalar("SELECT accepted_at FROM clusters WHERE name = $1")
                    .bind(cluster)
                    .fetch_optional(&self.pool()?)
                    .await?;
            let is_accepted = accepted.flatten().is_some_and(|accepted| position.time < accepted.to_jiff());
            return Ok(if is_accepted { Continuation::Gone } else { Continuation::Foreign });
        }
        let (mut previous, mut commits) = (position, Vec::new());
        for row in rows {
            let head = Head::from(&row.head);
            let Some(bytes) = row.changes.filter(|_| head.position.revision == previous.revision + 1) else {
                return Ok(Continuation::Gone);
            };
            let pb::Update { changes, traceparent, .. } = pb::Update::decode(bytes.as_slice())?;
            commits.push(Arc::new(Commit { previous, head, changes, traceparent }));
            previous = head.position;
        }
        Ok(Continuation::Commits(commits))
    }

    /// All that the transaction reads is as of that head.
    async fn begin_snapshot(&self, cluster: &str) -> Result<(Transaction<'static, Postgres>, Head)> {
        let mut tx = self.pool()?.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let head = head(&mut *tx, cluster).await?;
        Ok((tx, head))
    }

    pub async fn snapshot(&self, cluster: &str) -> Result<Snapshot> {
        let (mut tx, head) = self.begin_snapshot(cluster).await?;
        let resources = resources::all(&mut tx, cluster).await?;
        let enforcements = enforcements::all(&mut tx, cluster).await?;
        let revisions = revisions::all(&mut tx, cluster).await?;
        tx.commit().await?;
        let resources = resources.iter().map(|row| Change::Resource(row.into()));
        let changes = resources.chain(revisions.into_iter().map(Change::Revision));
        Ok(Snapshot::new(head, changes.chain(enforcements.into_iter().map(Change::Enforcement))))
    }

    pub async fn snapshot_of_specs(&self, cluster: &str) -> Result<Snapshot> {
        let (mut tx, head) = self.begin_snapshot(cluster).await?;
        let resources = resources::all(&mut tx, cluster).await?;
        tx.commit().await?;
        Ok(Snapshot::new(head, resources.iter().map(|row| Change::Resource(row.into()))))
    }

    pub async fn snapshot_of_revisions(&self, cluster: &str, wanted: &Wanted) -> Result<Snapshot> {
        let (mut tx, head) = self.begin_snapshot(cluster).await?;
        let revisions = match wanted {
            Wanted::Id(id) => Vec::from_iter(revisions::by_id(&mut tx, cluster, id).await?),
            Wanted::Named(name) => revisions::named(&mut tx, cluster, name).await?,
        };
        tx.commit().await?;
        Ok(Snapshot::new(head, revisions.iter().map(|revision| Change::Revision(revision.into()))))
    }

    /// Drops old changes, and after a year their marks too. A quiet cluster keeps its last mark.
    pub async fn compact(&self, keep: Duration) -> Result<()> {
        sqlx::query(
            "UPDATE commits SET changes = NULL WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM commits WHERE changes IS NOT NULL AND committed_at < now() - make_interval(secs => $1)
                 LIMIT 20000 FOR UPDATE SKIP LOCKED))",
        )
        .bind(seconds(keep))
        .execute(&self.pool()?)
        .await?;
        sqlx::query(
            "DELETE FROM commits WHERE ctid = ANY(ARRAY(
                 SELECT old.ctid FROM commits old JOIN commits next
                     ON old.cluster = next.cluster AND old.store_revision = next.store_revision - 1
                 WHERE next.committed_at < now() - interval '1 year' ORDER BY next.committed_at LIMIT 20000))",
        )
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }
}
