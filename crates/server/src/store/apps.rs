//! The runs that the revisions of an app share.

use slipway_core::gate::Revision;
use slipway_core::spec::CheckScope;

use super::Writer;
use super::revisions::by_ids;
use crate::error::Result;

/// A new revision is compared with so many of its app's latest.
const RECENT_REVISIONS: i64 = 500;

impl Writer {
    /// Stores `revision`, and passes each change of a shared run on to the others of its round.
    pub async fn save(
        &mut self,
        cluster: &str,
        before: Option<&Revision>,
        revision: &Revision,
    ) -> Result<()> {
        self.save_alone(cluster, before, revision).await?;
        for run in revision.runs.values().filter(|run| !run.lead.is_empty()) {
            let earlier = before.and_then(|before| before.runs.get(&run.check));
            if earlier.is_none_or(|earlier| earlier == run) {
                continue;
            }
            for stored in self.round(cluster, &run.lead, &run.check).await? {
                let mut member = stored.clone();
                member.follow(run, self.now);
                if member != stored && member.id != revision.id {
                    self.save_alone(cluster, Some(&stored), &member).await?;
                }
            }
        }
        Ok(())
    }

    /// The revisions that share a run, newest first.
    pub async fn round(&mut self, cluster: &str, lead: &str, check: &str) -> Result<Vec<Revision>> {
        let members = sqlx::query_scalar(
            "SELECT revision_id FROM runs WHERE cluster = $1 AND lead = $2 AND lead <> '' AND check_name = $3",
        );
        let ids: Vec<String> = members.bind(cluster).bind(lead).bind(check).fetch_all(&mut *self.tx).await?;
        by_ids(&mut self.tx, cluster, &ids).await
    }

    /// Has a new run join the others of its app, if its Check is `per: app`. The caller saves `revision`.
    pub async fn join_round(&mut self, cluster: &str, revision: &mut Revision, check: &str) -> Result<()> {
        if revision.app.is_empty() {
            return Ok(());
        }
        if self.check(cluster, check).await?.is_none_or(|spec| spec.per != CheckScope::App) {
            return Ok(());
        }
        let ids: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM revisions WHERE cluster = $1 AND namespace = $2 AND app = $3 AND app <> '' AND id <> $4
             ORDER BY serial DESC LIMIT $5",
        )
        .bind(cluster)
        .bind(&revision.identity.namespace)
        .bind(&revision.app)
        .bind(&revision.id)
        .bind(RECENT_REVISIONS)
        .fetch_all(&mut *self.tx)
        .await?;
        let others = by_ids(&mut self.tx, cluster, &ids).await?;
        for changed in revision.join_round(check, &others, self.now) {
            self.save_alone(cluster, others.iter().find(|other| other.id == changed.id), &changed).await?;
        }
        Ok(())
    }
}
