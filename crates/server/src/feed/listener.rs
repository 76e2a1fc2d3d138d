//! Keeps the store open, and the hub in step with it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use sqlx::postgres::PgListener;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::App;
use crate::store::{Notice, OpenError};

/// How often the logs are compared without a notice, which also proves that the database is there.
const POLL: Duration = Duration::from_secs(2);
/// The least time from one attempt to open the store to the next.
const REOPEN: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);

/// Opens the store again whenever it is lost. Returns only with an error that waiting cannot mend.
pub async fn listen(app: &App, ready: &watch::Sender<bool>) -> anyhow::Error {
    let mut last_cause = String::new();
    loop {
        let next_attempt = Instant::now() + REOPEN;
        let Err(error) = match app.store.open().await {
            Ok(listener) => {
                tracing::info!("the database is ready");
                last_cause.clear();
                ready.send_replace(true);
                // The notice of a revocation may have been missed while the database was away.
                app.hub.revocations.send_replace(());
                follow(app, listener).await
            }
            Err(error) => Err(error),
        };
        app.store.close();
        ready.send_replace(false);
        match error {
            OpenError::Fatal(error) => return error,
            OpenError::Away(cause) if cause == last_cause => {}
            OpenError::Away(cause) => {
                tracing::warn!("cannot use the database, and will keep trying: {cause}");
                last_cause = cause;
            }
        }
        sleep_until(next_attempt).await;
    }
}

async fn follow(app: &App, mut listener: PgListener) -> Result<Infallible, OpenError> {
    let mut next_poll = Instant::now();
    loop {
        let mut moved = BTreeSet::new();
        if Instant::now() >= next_poll {
            let checked = timeout(PATIENCE, app.store.check(&mut listener)).await;
            checked.map_err(|_| OpenError::Away("it has stopped answering".into()))??;
            if let Ok(Ok(lagging)) = timeout(PATIENCE, app.hub.lagging(&app.store)).await {
                moved.extend(lagging);
            }
            next_poll = Instant::now() + POLL;
        } else if let Ok(received) = timeout_at(next_poll, listener.try_recv()).await {
            let first = received?.ok_or_else(|| OpenError::Away("the connection was closed".into()))?;
            for notification in std::iter::once(first).chain(std::iter::from_fn(|| listener.next_buffered()))
            {
                match Notice::parse(notification.payload()) {
                    Some(Notice::Commit(cluster)) => {
                        moved.insert(cluster);
                    }
                    Some(Notice::Request(stream)) => app.hub.ring(stream),
                    Some(Notice::Revocation) => app.hub.revocations.send_replace(()),
                    None => {}
                }
            }
        }
        for cluster in moved {
            // The next poll tries again, and the other clusters need not wait for this one.
            if let Ok(Err(error)) = timeout(POLL, app.hub.catch_up(&app.store, &cluster)).await {
                tracing::warn!(cluster, "cannot read the log: {error}");
            }
        }
    }
}
