//! Slow upkeep. Every replica runs it; each step is safe to run twice at once.

use std::time::Duration;

use crate::App;
use crate::error::Result;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Revisions that no pod has shown for this long, with their runs.
    pub runs: Duration,
    pub decisions: Duration,
    /// How far back a stream can resume without a new snapshot.
    pub changes: Duration,
}

pub async fn run(app: &App, retention: Retention) {
    let shortest = retention.runs.min(retention.decisions).min(retention.changes);
    let pause = (shortest / 2).clamp(Duration::from_millis(200), Duration::from_secs(15));
    loop {
        tokio::time::sleep(pause).await;
        if let Err(error) = sweep(app, retention).await {
            tracing::debug!("upkeep is put off: {error}");
        }
    }
}

async fn sweep(app: &App, retention: Retention) -> Result<()> {
    app.store.mark_stale_statuses().await?;
    app.store.compact(retention.changes).await?;
    app.store.prune_decisions(retention.decisions).await?;
    app.store.prune_agents().await?;
    app.store.prune_early_verdicts(retention.runs).await?;
    app.store.prune_revisions(retention.runs).await
}
