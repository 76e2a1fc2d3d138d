//! Which alerts have been announced.

use std::time::Duration;

use slipway_api::pb;
use slipway_core::notify::{AlertLine, Event};

use super::outbox::new_event_id;
use super::{Store, resources, seconds};
use crate::error::Result;

/// An alert that comes back within this time is the same one.
const MEMORY: Duration = Duration::from_secs(600);
/// One that has not been seen for this long has not lasted, and its grace begins again.
const GAP: Duration = Duration::from_secs(15);

impl Store {
    pub async fn clusters_with_notifiers(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT DISTINCT cluster FROM resources WHERE kind = 'Notifier'");
        Ok(query.fetch_all(&self.pool()?).await?)
    }

    /// Without their specs.
    pub async fn statuses(&self, cluster: &str) -> Result<Vec<pb::Resource>> {
        resources::statuses(&self.pool()?, cluster).await
    }

    pub async fn forget_alerts(&self) -> Result<()> {
        let forget = sqlx::query(
            "DELETE FROM alerted_subjects WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM alerted_subjects
                 WHERE last_seen < now() - make_interval(secs => CASE WHEN announced THEN $1 ELSE $2 END) FOR UPDATE SKIP LOCKED))",
        );
        forget.bind(seconds(MEMORY)).bind(seconds(GAP)).execute(&self.pool()?).await?;
        Ok(())
    }

    /// Notes the alerts, and posts one event for those whose subject is new and has lasted for `grace`.
    pub async fn announce_alerts(&self, cluster: &str, alerts: &[pb::Alert], grace: Duration) -> Result<()> {
        if alerts.is_empty() {
            return Ok(());
        }
        let lines: Vec<AlertLine> =
            alerts.iter().map(|alert| AlertLine::new(&alert.subject, &alert.message)).collect();
        let subjects: Vec<&str> = lines.iter().map(|line| line.subject.as_str()).collect();
        let mut writer = self.write(cluster).await?;
        let note = sqlx::query(
            "INSERT INTO alerted_subjects (cluster, subject, first_seen, last_seen)
             SELECT DISTINCT $1, subject, now(), now() FROM unnest($2::text[]) AS subject
             ON CONFLICT (cluster, subject) DO UPDATE SET last_seen = now()",
        );
        note.bind(cluster).bind(&subjects).execute(&mut *writer.tx).await?;
        let due = sqlx::query_scalar(
            "UPDATE alerted_subjects SET announced = true
             WHERE cluster = $1 AND subject = ANY($2) AND NOT announced AND first_seen <= now() - make_interval(secs => $3)
             RETURNING subject",
        );
        let due: Vec<String> =
            due.bind(cluster).bind(&subjects).bind(seconds(grace)).fetch_all(&mut *writer.tx).await?;
        if !due.is_empty() {
            let mut new: Vec<AlertLine> =
                lines.iter().filter(|line| due.contains(&line.subject)).cloned().collect();
            new.sort_by(|a, b| (&a.subject, &a.message).cmp(&(&b.subject, &b.message)));
            new.dedup();
            let notifiers = writer.notifiers(cluster).await?;
            writer
                .post(cluster, &notifiers, &[Event::of_alerts(new_event_id(), writer.now, cluster, new)])
                .await?;
        }
        writer.commit().await
    }
}
