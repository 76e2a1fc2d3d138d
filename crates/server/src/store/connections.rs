//! Connections to Postgres, which may go silent or end up on a standby at any time.

use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool, Row};

use crate::error::{Error, Result};

/// A connection that takes longer to answer a trivial query is replaced.
const PING_LIMIT: Duration = Duration::from_secs(2);
const ACQUIRE_LIMIT: Duration = Duration::from_secs(5);
/// A little over `statement_timeout`, which only a database that can be reached enforces.
const WORK_LIMIT: Duration = Duration::from_secs(35);

/// A frozen replica must not keep a cluster's lock, and a commit must be on disk when acknowledged.
/// A writer may wait twice for a row, first behind other writers, and must do both within its call's 20s.
/// Queries have optional filters, and only a plan for the values at hand can use their indexes.
/// Compiling such a plan would take longer than running it.
const SESSION_SETTINGS: &str = "
    SET plan_cache_mode = force_custom_plan;
    SET jit = off;
    SET idle_in_transaction_session_timeout = '8s';
    SET statement_timeout = '30s';
    SET lock_timeout = '9s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

/// The migration lock belongs to the session, so Postgres must end one whose replica was cut off.
/// `idle_session_timeout` exists from Postgres 14.
pub(super) const MIGRATION_SETTINGS: &str = "
    SELECT set_config(name, '8s', false) FROM pg_settings
    WHERE name IN ('idle_session_timeout', 'idle_in_transaction_session_timeout')";

/// For work that no caller's deadline covers.
pub async fn timely<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(WORK_LIMIT, work).await.unwrap_or_else(|_| Err(Error::away()))
}

pub(super) fn pool(options: &PgConnectOptions, size: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(size)
        .acquire_timeout(ACQUIRE_LIMIT)
        .after_connect(|connection, _| {
            Box::pin(async { sqlx::raw_sql(SESSION_SETTINGS).execute(connection).await.map(drop) })
        })
        .test_before_acquire(false)
        .before_acquire(|connection, _| Box::pin(in_time(takes_writes(connection))))
        // sqlx pings a connection that comes back, and would wait for ever on a silent one.
        .after_release(|connection, _| Box::pin(async { in_time(connection.ping()).await.map(|()| true) }))
        .connect_lazy_with(options.clone())
}

async fn in_time<T>(ping: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let silent = || std::io::Error::new(std::io::ErrorKind::TimedOut, "the connection has gone silent");
    tokio::time::timeout(PING_LIMIT, ping).await.map_err(|_| silent())?
}

pub(super) async fn takes_writes(executor: impl sqlx::PgExecutor<'_>) -> sqlx::Result<bool> {
    let row = executor.fetch_one("SELECT current_setting('transaction_read_only') = 'off'").await?;
    row.try_get(0)
}

/// A pool that asks for more than it may have only times out, and never says why.
pub(super) async fn warn_of_limits(connection: &mut PgConnection, wanted: u32) -> sqlx::Result<()> {
    let limits = sqlx::query_as(
        "SELECT 'the role', rolconnlimit FROM pg_roles WHERE rolname = session_user AND NOT rolsuper AND rolconnlimit >= 0
         UNION ALL SELECT 'the database', datconnlimit FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0
         UNION ALL SELECT 'max_connections', current_setting('max_connections')::int
         ORDER BY 2 LIMIT 1",
    );
    let (what, limit): (String, i32) = limits.fetch_one(connection).await?;
    if i64::from(limit) < i64::from(wanted) {
        tracing::warn!(
            "{what} allows only {limit} connections and this replica may open {wanted}, so calls will fail under \
             load; lower --database-connections or raise that limit"
        );
    }
    Ok(())
}
