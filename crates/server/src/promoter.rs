//! Keeps the runs of `promoted` checks in step with their source clusters. Every replica runs it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::App;
use crate::error::Result;
use crate::store::{Promotion, Store, Writer, timely};

/// A soak ends with the passing of time, which no commit announces.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(app: &App) {
    loop {
        tokio::time::sleep(PAUSE).await;
        for promotion in timely(app.store.promotions(None)).await.unwrap_or_default() {
            if let Err(error) = timely(keep_in_step(&app.store, &promotion)).await {
                tracing::debug!(cluster = promotion.cluster, "a promotion is put off: {error}");
            }
        }
    }
}

async fn keep_in_step(store: &Store, promotion: &Promotion) -> Result<()> {
    if !store.is_promotion_out_of_step(promotion).await? {
        return Ok(());
    }
    // With the source locked too, no revocation comes between the look and the pass. A source that is
    // mistyped has nothing to lock, and must not become a cluster.
    let mut clusters = BTreeSet::from([promotion.cluster.as_str()]);
    if store.head(&promotion.spec.cluster).await? != Default::default() {
        clusters.insert(&promotion.spec.cluster);
    }
    let mut writer = store.write_all(&clusters).await?;
    writer.reconsider(promotion).await?;
    writer.commit().await
}

/// A writer for a no in `source`, and the clusters whose promotions it has locked as well.
pub async fn write_with_dependents(store: &Store, source: &str) -> Result<(Writer, BTreeSet<String>)> {
    let dependents: BTreeSet<String> =
        store.promotions(Some(source)).await?.into_iter().map(|it| it.cluster).collect();
    let clusters = dependents.iter().map(String::as_str).chain([source]).collect();
    Ok((store.write_all(&clusters).await?, dependents))
}

/// Withdraws, in the same transaction as the no, each pass that rested on what it was given to.
pub async fn withdraw(writer: &mut Writer, source: &str, locked: &BTreeSet<String>) -> Result<()> {
    for promotion in writer.promotions_from(source).await? {
        if locked.contains(&promotion.cluster) {
            writer.reconsider(&promotion).await?;
        }
    }
    Ok(())
}
