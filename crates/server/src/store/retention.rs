//! Prunes the revisions that nothing will start again, old versions of specs, and dead tokens.

use std::time::Duration;

use slipway_api::pb::change::Change;

use super::tokens::FIRST_TOKEN;
use super::{Store, seconds};
use crate::error::Result;

/// Released revisions of each workload that outlive the retention period, so that a rollback is not held.
const KEPT_RELEASES: i64 = 10;
/// Versions of each spec that are kept however old they are. The next is numbered from the last.
const KEPT_VERSIONS: i64 = 100;
/// Longer than a year, so that what is used or audited yearly is still there.
const LONG_AGO: Duration = Duration::from_secs(400 * 24 * 3600);

/// The revisions that no pod has shown for `$1` seconds and that are not among the last `$2` releases.
/// Those are kept until their workload has had no pod for `$3` seconds, or for `$1` if only bare pods
/// and Jobs have used them.
macro_rules! expired {
    () => {
        " FROM revisions old
          WHERE seen_at < now() - make_interval(secs => $1) AND present IS NOT TRUE AND (
              released_at IS NULL
              OR NOT EXISTS (
                  SELECT FROM revisions other
                  WHERE (other.cluster, other.namespace, other.workload) = (old.cluster, old.namespace, old.workload)
                    AND (other.present OR other.seen_at >= now() - make_interval(secs => CASE WHEN old.one_off THEN $1 ELSE $3 END)))
              OR EXISTS (
                  SELECT FROM revisions other
                  WHERE (other.cluster, other.namespace, other.workload) = (old.cluster, old.namespace, old.workload)
                    AND (other.released_at, other.serial) > (old.released_at, old.serial)
                  OFFSET $2 - 1))"
    };
}

impl Store {
    pub async fn prune_history(&self) -> Result<()> {
        sqlx::query(
            "DELETE FROM history WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM history old
                 WHERE updated_at < now() - make_interval(secs => $1) AND EXISTS (
                     SELECT FROM history later
                     WHERE (later.cluster, later.kind, later.name) = (old.cluster, old.kind, old.name)
                       AND later.version >= old.version + $2)
                 LIMIT 10000 FOR UPDATE SKIP LOCKED))",
        )
        .bind(seconds(LONG_AGO))
        .bind(KEPT_VERSIONS)
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }

    /// Those from `--admin-token-file` stay, or a revoked secret would be installed again.
    pub async fn prune_tokens(&self) -> Result<()> {
        sqlx::query(
            "DELETE FROM tokens WHERE least(revoked_at, expires_at) < now() - make_interval(secs => $1) AND name <> $2",
        )
        .bind(seconds(LONG_AGO))
        .bind(FIRST_TOKEN)
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }

    pub async fn prune_revisions(&self, keep: Duration) -> Result<()> {
        let (keep, abandoned_after) = (seconds(keep), seconds(keep.max(LONG_AGO)));
        let clusters: Vec<String> = sqlx::query_scalar(concat!(
            "SELECT name FROM clusters WHERE EXISTS (SELECT",
            expired!(),
            " AND old.cluster = clusters.name OFFSET 0)"
        ))
        .bind(keep)
        .bind(KEPT_RELEASES)
        .bind(abandoned_after)
        .fetch_all(&self.pool()?)
        .await?;
        let mut outcome = Ok(());
        for cluster in clusters {
            outcome = outcome.and(self.prune_revisions_of(&cluster, keep, abandoned_after).await);
        }
        outcome
    }

    async fn prune_revisions_of(&self, cluster: &str, keep: f64, abandoned_after: f64) -> Result<()> {
        let mut writer = self.write(cluster).await?;
        // The oldest first, which lie together in the pages that agents keep.
        let ids: Vec<String> = sqlx::query_scalar(concat!(
            "DELETE FROM revisions WHERE cluster = $4 AND id IN (SELECT id",
            expired!(),
            " AND cluster = $4 ORDER BY serial LIMIT 1000) RETURNING id"
        ))
        .bind(keep)
        .bind(KEPT_RELEASES)
        .bind(abandoned_after)
        .bind(cluster)
        .fetch_all(&mut *writer.tx)
        .await?;
        for id in ids {
            writer.record(cluster, Change::DeletedRevision(id));
        }
        writer.commit().await
    }
}
