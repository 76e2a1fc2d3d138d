//! Slow upkeep. Every replica runs it; each step is safe to run twice at once.

use std::time::Duration;

use crate::App;
use crate::error::Result;
use crate::store::timely;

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

/// A step that fails does not keep the others from their turn.
async fn sweep(app: &App, retention: Retention) -> Result<()> {
    let store = &app.store;
    let results = [
        timely(store.mark_stale_statuses()).await,
        timely(store.compact(retention.changes)).await,
        timely(store.prune_decisions(retention.decisions)).await,
        timely(store.prune_agents()).await,
        timely(store.prune_early_verdicts(retention.runs)).await,
        timely(store.prune_revisions(retention.runs)).await,
        timely(store.prune_history()).await,
        timely(store.prune_tokens()).await,
        timely(store.prune_sessions()).await,
        timely(store.prune_cost_samples()).await,
    ];
    results.into_iter().collect()
}
