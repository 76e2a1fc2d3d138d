//! What `promoted` checks wait for, and what their source clusters have.

use prost::Message;
use slipway_api::{convert, pb};
use slipway_core::gate::Revision;
use slipway_core::gate::promotion::{Source, look};
use slipway_core::spec::PromotedCheck;
use slipway_core::time::Timestamp;
use sqlx::PgConnection;

use super::revisions::{by_id, with_image};
use super::{Store, Writer, check_spec};
use crate::error::Result;

/// A run of a `promoted` check that is open, or whose pass may still release something.
pub struct Promotion {
    pub cluster: String,
    pub revision_id: String,
    pub check: String,
    pub spec: PromotedCheck,
}

/// With a `source`, only those that rest on that cluster.
async fn under_way(connection: &mut PgConnection, source: Option<&str>) -> Result<Vec<Promotion>> {
    let rows: Vec<(String, String, String, serde_json::Value)> = sqlx::query_as(
        "SELECT resources.cluster, revision_id, name, spec
         FROM resources
         JOIN revisions ON revisions.cluster = resources.cluster AND present
         JOIN runs ON (runs.cluster, revision_id, check_name) = (resources.cluster, id, name)
         WHERE kind = 'Check' AND spec ? 'promoted' AND ($1::text IS NULL OR spec->'promoted'->>'cluster' = $1)
           AND (state = 'Running' OR state = 'Passed' AND (released_at IS NULL OR awaits_release))
         ORDER BY serial",
    )
    .bind(source)
    .fetch_all(connection)
    .await?;
    let promotion = |(cluster, revision_id, check, spec)| {
        Some(Promotion { cluster, revision_id, check, spec: check_spec(&spec)?.promoted? })
    };
    Ok(rows.into_iter().filter_map(promotion).collect())
}

async fn confirmed_at(connection: &mut PgConnection, cluster: &str) -> Result<Option<Timestamp>> {
    let states = sqlx::query_scalar("SELECT state FROM agents WHERE cluster = $1 AND type = 'Scheduler'");
    let states: Vec<Vec<u8>> = states.bind(cluster).fetch_all(connection).await?;
    let states = states.iter().filter_map(|bytes| pb::AgentState::decode(bytes.as_slice()).ok());
    Ok(states.filter_map(|state| convert::time(state.soaks_confirmed_at)).max())
}

/// The revision as it is stored and as it should be, if the two differ.
async fn reconsider(
    connection: &mut PgConnection,
    promotion: &Promotion,
    now: Timestamp,
) -> Result<Option<(Revision, Revision)>> {
    let Some(stored) = by_id(connection, &promotion.cluster, &promotion.revision_id).await? else {
        return Ok(None);
    };
    // In this order: a confirmation speaks only for what had been stored by then.
    let confirmed_at = confirmed_at(connection, &promotion.spec.cluster).await?;
    let source = std::slice::from_ref(&promotion.spec.cluster);
    let witnesses =
        with_image(connection, source, stored.main_image()).await?.into_values().next().unwrap_or_default();
    let mut revision = stored.clone();
    let look = look(&promotion.spec, &stored, Source::new(&witnesses, confirmed_at));
    revision.note_promotion(&promotion.check, look, now);
    Ok((revision != stored).then_some((stored, revision)))
}

impl Store {
    pub async fn promotions(&self, source: Option<&str>) -> Result<Vec<Promotion>> {
        under_way(&mut *self.pool()?.acquire().await?, source).await
    }

    /// It takes no lock, so the answer may be out of date.
    pub async fn is_promotion_out_of_step(&self, promotion: &Promotion) -> Result<bool> {
        Ok(reconsider(&mut *self.pool()?.acquire().await?, promotion, Timestamp::now()).await?.is_some())
    }
}

impl Writer {
    /// The writer must have locked both of the promotion's clusters.
    pub async fn reconsider(&mut self, promotion: &Promotion) -> Result<()> {
        let Some((stored, revision)) = reconsider(&mut self.tx, promotion, self.now).await? else {
            return Ok(());
        };
        let [before, after] = [&stored, &revision].map(|it| it.has_cleared(&promotion.check));
        if before != after {
            let saw = revision.runs.get(&promotion.check).map_or("", |run| &run.message);
            let decision = pb::Decision {
                agent: pb::AgentType::Scheduler.into(),
                subject: format!("revision/{}", revision.id),
                action: if after { "Promote" } else { "WithdrawPromotion" }.to_owned(),
                reason: format!("{}: {}: {saw}", revision.identity, promotion.check),
                trace_id: revision.trace_id(),
                ..Default::default()
            };
            self.add_decision(&promotion.cluster, &decision).await?;
        }
        self.save(&promotion.cluster, Some(&stored), &revision).await
    }

    pub async fn promotions_from(&mut self, source: &str) -> Result<Vec<Promotion>> {
        under_way(&mut self.tx, Some(source)).await
    }
}
