//! The revisions that call for a person, and the others that a person compares them with.

use jiff_sqlx::ToSqlx;
use slipway_api::pb;
use slipway_core::gate::{Revision, is_same_image};

use super::Store;
use super::revisions::{by_id, with_image};
use crate::error::Result;
use crate::page::Page;

#[derive(sqlx::FromRow)]
pub struct RevisionKey {
    pub serial: i64,
    pub cluster: String,
    pub id: String,
}

#[derive(sqlx::FromRow)]
pub struct Partner {
    pub check_name: String,
    pub id: String,
    pub workload: String,
}

impl Store {
    pub async fn revision(&self, cluster: &str, id: &str) -> Result<Option<Revision>> {
        by_id(&mut *self.pool()?.acquire().await?, cluster, id).await
    }

    /// Those with pods and an open external run or a failed one, oldest first. With no `clusters`, of all.
    pub async fn revisions_to_review(
        &self,
        clusters: &[String],
        filter: &pb::ListReviewsRequest,
        page: &Page,
    ) -> Result<Vec<RevisionKey>> {
        let query = sqlx::query_as(
            "SELECT serial, cluster, id FROM revisions
             WHERE present AND (cardinality($1) = 0 OR cluster = ANY($1)) AND $2 IN ('', namespace) AND $3 IN ('', id)
               AND serial > $4 AND EXISTS (
                   SELECT FROM runs
                   LEFT JOIN resources ON (resources.cluster, kind, name) = (runs.cluster, 'Check', check_name)
                   WHERE runs.cluster = revisions.cluster AND revision_id = id AND CASE
                       WHEN state IN ('Pending', 'Running') THEN spec ? 'external'
                       ELSE role <> 'Audit' AND state NOT IN ('Passed', 'Overridden', 'Adopted') END)
             ORDER BY serial LIMIT $5",
        );
        let query = query.bind(clusters).bind(&filter.namespace).bind(&filter.revision_id);
        Ok(query.bind(page.beyond()?).bind(page.limit()).fetch_all(&self.pool()?).await?)
    }

    /// The other revision of its workload that was released last, before its own release if it has had one.
    /// A revocation erases the time of a release, so a revoked revision counts from its first pod.
    pub async fn last_release(&self, cluster: &str, revision: &Revision) -> Result<Option<Revision>> {
        let ids: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM revisions
             WHERE (cluster, namespace, workload) = ($1, $2, $3) AND id <> $4 AND (released_at IS NOT NULL OR revocations > 0)
               AND coalesce(released_at, created_at) < coalesce($5, 'infinity')
             ORDER BY coalesce(released_at, created_at) DESC LIMIT 10",
        )
        .bind(cluster)
        .bind(&revision.identity.namespace)
        .bind(&revision.identity.workload)
        .bind(&revision.id)
        .bind(revision.released_at.map(ToSqlx::to_sqlx))
        .fetch_all(&self.pool()?)
        .await?;
        for id in ids {
            if let Some(other) = self.revision(cluster, &id).await?
                && (other.released_at.is_some() || other.release_revoked_at().is_some())
            {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    /// The newest later revision of its workload that has pods.
    pub async fn successor(&self, cluster: &str, revision: &Revision) -> Result<Option<Revision>> {
        let id: Option<String> = sqlx::query_scalar(
            "SELECT id FROM revisions WHERE (cluster, namespace, workload) = ($1, $2, $3) AND present AND created_at > $4
             ORDER BY created_at DESC LIMIT 1",
        )
        .bind(cluster)
        .bind(&revision.identity.namespace)
        .bind(&revision.identity.workload)
        .bind(revision.created_at.to_sqlx())
        .fetch_optional(&self.pool()?)
        .await?;
        match id {
            Some(id) => self.revision(cluster, &id).await,
            None => Ok(None),
        }
    }

    /// The other revisions that share one of its runs, each with that run's check.
    pub async fn partners(&self, cluster: &str, revision: &Revision) -> Result<Vec<Partner>> {
        if revision.runs.values().all(|run| run.lead.is_empty()) {
            return Ok(Vec::new());
        }
        let query = sqlx::query_as(
            "SELECT own.check_name, id, workload FROM runs own
             JOIN runs other ON (other.cluster, other.lead, other.check_name) = (own.cluster, own.lead, own.check_name)
             JOIN revisions ON (revisions.cluster, id) = (other.cluster, other.revision_id)
             WHERE own.cluster = $1 AND own.revision_id = $2 AND other.lead <> '' AND id <> $2 ORDER BY workload",
        );
        Ok(query.bind(cluster).bind(&revision.id).fetch_all(&self.pool()?).await?)
    }

    /// The other revisions with its main image. With no `clusters`, in all.
    pub async fn elsewhere(&self, clusters: &[String], revision: &Revision) -> Result<Vec<pb::Deployment>> {
        let image = revision.main_image();
        let mut deployments = Vec::new();
        for (cluster, candidates) in with_image(&mut *self.pool()?.acquire().await?, clusters, image).await? {
            for other in candidates.iter().filter(|other| other.id != revision.id) {
                if other.identity.images.iter().any(|theirs| is_same_image(image, theirs)) {
                    deployments
                        .push(pb::Deployment { cluster: cluster.clone(), revision: Some(other.into()) });
                }
            }
        }
        Ok(deployments)
    }
}
