//! Which Kubernetes cluster a name stands for, and whether its agents may trust this store.

use jiff_sqlx::ToSqlx;
use slipway_api::pb;
use tonic::Code;

use super::{Store, Writer};
use crate::error::{Error, Result};
use crate::page::Page;

impl Store {
    /// With an empty `scope`, every cluster.
    pub async fn clusters(&self, scope: &[String], page: &Page) -> Result<(Vec<pb::Cluster>, String)> {
        let rows: Vec<(String, String, i64)> = sqlx::query_as(
            "SELECT name, uid, store_revision FROM clusters WHERE (cardinality($1) = 0 OR name = ANY($1)) AND name > $2 ORDER BY name LIMIT $3",
        )
        .bind(scope)
        .bind(&page.after)
        .bind(page.limit())
        .fetch_all(&self.pool()?)
        .await?;
        let cluster = |(name, uid, revision): (String, String, i64)| {
            (name.clone(), pb::Cluster { name, uid, store_revision: revision.unsigned_abs() })
        };
        Ok(page.cut(rows.into_iter().map(cluster).collect()))
    }
}

impl Writer {
    /// Binds the name to the agent's cluster, or refuses an agent from another.
    pub async fn bind(&mut self, cluster: &str, uid: &str) -> Result<()> {
        let bound: String = sqlx::query_scalar(
            "UPDATE clusters SET uid = CASE uid WHEN '' THEN $2 ELSE uid END WHERE name = $1 RETURNING uid",
        )
        .bind(cluster)
        .bind(uid)
        .fetch_one(&mut *self.tx)
        .await?;
        if bound == uid {
            return Ok(());
        }
        let message = format!(
            "the name {cluster} belongs to the Kubernetes cluster {bound}, and this agent runs in {uid}; give it another \
             --cluster, or run `slipway cluster unbind` if that cluster was rebuilt"
        );
        Err(Error::new(Code::FailedPrecondition, message))
    }

    /// Notes when gating began. What ran before then is adopted.
    pub async fn start_gating(&mut self, cluster: &str) -> Result<()> {
        let update =
            sqlx::query("UPDATE clusters SET gating_since = $2 WHERE name = $1 AND gating_since IS NULL");
        if update.bind(cluster).bind(self.now.to_sqlx()).execute(&mut *self.tx).await?.rows_affected() > 0 {
            self.touch(cluster);
        }
        Ok(())
    }

    /// Also disowns the streams of the old cluster's agents, which ends them.
    pub async fn unbind(&mut self, cluster: &str) -> Result<()> {
        self.require_agents(cluster).await?;
        sqlx::query("UPDATE clusters SET uid = '', gating_since = NULL WHERE name = $1")
            .bind(cluster)
            .execute(&mut *self.tx)
            .await?;
        sqlx::query("DELETE FROM agents WHERE cluster = $1").bind(cluster).execute(&mut *self.tx).await?;
        self.delete_enforcements(cluster, None).await
    }

    /// A mistyped name must not look like a success.
    async fn require_agents(&mut self, cluster: &str) -> Result<()> {
        let bound = sqlx::query("SELECT 1 FROM clusters WHERE name = $1 AND uid <> ''")
            .bind(cluster)
            .fetch_optional(&mut *self.tx)
            .await?;
        bound.map(drop).ok_or_else(|| {
            Error::new(Code::NotFound, format!("no agent of a cluster named {cluster} has connected"))
        })
    }

    pub async fn accept(&mut self, cluster: &str) -> Result<()> {
        self.require_agents(cluster).await?;
        sqlx::query("UPDATE clusters SET accepted_at = $2 WHERE name = $1")
            .bind(cluster)
            .bind(self.now.to_sqlx())
            .execute(&mut *self.tx)
            .await?;
        self.touch(cluster);
        Ok(())
    }
}
