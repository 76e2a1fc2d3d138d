//! The Postgres store. Every value reaches SQL as a bound parameter.

mod agents;
mod approvals;
mod clusters;
mod decisions;
mod early_verdicts;
mod enforcements;
mod log;
mod resources;
mod revisions;
mod tokens;
mod writer;

pub use agents::Presence;
pub use early_verdicts::EarlyVerdict;
pub use log::{Commit, Continuation, Head, Position, Snapshot};
pub use resources::Row as ResourceRow;
pub use writer::Writer;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use jiff_sqlx::Timestamp as SqlTime;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};

use crate::error::{Error, Result};

/// The highest `schema_level` that this version can work with.
const SCHEMA_LEVEL: i32 = 1;
const CHANNEL: &str = "slipway";

/// A frozen replica must not keep a cluster's lock, and a commit must be on disk when acknowledged.
const SESSION_SETTINGS: &str = "
    SET idle_in_transaction_session_timeout = '10s';
    SET statement_timeout = '30s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Store {
    pool: PgPool,
    options: PgConnectOptions,
    first_token: Option<Vec<u8>>,
    open: AtomicBool,
}

pub enum OpenError {
    /// Waiting may help.
    Away(String),
    Fatal(anyhow::Error),
}

impl From<sqlx::Error> for OpenError {
    fn from(error: sqlx::Error) -> Self {
        OpenError::Away(error.to_string())
    }
}

/// What one replica tells the others. Notices may be lost, so they only ever hasten a read.
pub enum Notice {
    Commit(String),
    Request(i64),
    Revocation,
}

impl Notice {
    pub fn parse(payload: &str) -> Option<Notice> {
        match payload.split_once(':')? {
            ("commit", cluster) => Some(Notice::Commit(cluster.to_owned())),
            ("request", stream) => stream.parse().ok().map(Notice::Request),
            ("revocation", _) => Some(Notice::Revocation),
            _ => None,
        }
    }

    async fn send(&self, executor: impl sqlx::PgExecutor<'_>) -> Result<()> {
        let payload = match self {
            Notice::Commit(cluster) => format!("commit:{cluster}"),
            Notice::Request(stream) => format!("request:{stream}"),
            Notice::Revocation => "revocation:".to_owned(),
        };
        sqlx::query("SELECT pg_notify($1, $2)").bind(CHANNEL).bind(payload).execute(executor).await?;
        Ok(())
    }
}

impl Store {
    pub fn new(url: &str, first_token: Option<Vec<u8>>) -> anyhow::Result<Store> {
        // The URL holds a password, so no message repeats any part of it.
        // sqlx would log the value of a parameter that it does not know.
        let parsed = tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::default(), || {
            url.parse::<PgConnectOptions>()
        })
        .ok()
        .filter(|_| url.starts_with("postgres"));
        let options = parsed.ok_or_else(|| {
            anyhow!("--database-url must look like postgres://user:password@host:5432/database")
        })?;
        let options = options.application_name("slipway").disable_statement_logging();
        let pool = PgPoolOptions::new()
            .max_connections(16)
            .acquire_timeout(Duration::from_secs(5))
            .after_connect(|connection, _| {
                Box::pin(async { sqlx::raw_sql(SESSION_SETTINGS).execute(connection).await.map(drop) })
            })
            .connect_lazy_with(options.clone());
        Ok(Store { pool, options, first_token, open: AtomicBool::new(false) })
    }

    /// The pool, while the database is known to be there and migrated.
    fn pool(&self) -> Result<&PgPool> {
        if self.open.load(Ordering::Acquire) { Ok(&self.pool) } else { Err(Error::away()) }
    }

    pub fn close(&self) {
        self.open.store(false, Ordering::Release);
    }

    /// Migrates and starts listening. It runs after every outage, since the database may be another by then.
    pub async fn open(&self) -> Result<PgListener, OpenError> {
        let connected = tokio::time::timeout(Duration::from_secs(10), self.options.connect()).await;
        let mut connection = connected.map_err(|_| OpenError::Away("no answer within 10s".into()))??;
        migrate(&mut connection).await?;
        if let Some(hash) = &self.first_token {
            tokens::install_first(&mut connection, hash).await?;
        }
        connection.close().await?;
        let mut listener = PgListener::connect_with(&self.pool).await?;
        listener.eager_reconnect(false);
        listener.listen(CHANNEL).await?;
        self.open.store(true, Ordering::Release);
        Ok(listener)
    }

    /// Fails when the schema has gone, or has been marked as too new for this version.
    pub async fn check(&self, listener: &mut PgListener) -> Result<(), OpenError> {
        check_level(sqlx::query_scalar("SELECT level FROM schema_level").fetch_one(listener).await?)
    }
}

fn check_level(level: i32) -> Result<(), OpenError> {
    if level <= SCHEMA_LEVEL {
        return Ok(());
    }
    let message = anyhow!(
        "the database schema is at level {level}, and this version supports up to {SCHEMA_LEVEL}; run a later slipway"
    );
    Err(OpenError::Fatal(message))
}

async fn migrate(connection: &mut PgConnection) -> Result<(), OpenError> {
    use sqlx::migrate::MigrateError;
    // sqlx holds an advisory lock meanwhile, so replicas may start together. Migrations that only a
    // later version knows are no obstacle; the level decides.
    let mut migrator = sqlx::migrate!("../../migrations");
    let is_denied = |error: &sqlx::Error| {
        error.as_database_error().and_then(|e| e.code()).is_some_and(|code| code.starts_with("42"))
    };
    match migrator.set_ignore_missing(true).run(&mut *connection).await {
        Ok(()) => {}
        Err(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _))
            if !is_denied(&error) =>
        {
            return Err(error.into());
        }
        Err(error) => return Err(OpenError::Fatal(anyhow!("cannot migrate the database: {error}"))),
    }
    check_level(sqlx::query_scalar("SELECT level FROM schema_level").fetch_one(connection).await?)
}

fn wire_time(time: impl Into<Option<SqlTime>>) -> Option<prost_types::Timestamp> {
    slipway_api::convert::timestamp(time.into().map(SqlTime::to_jiff))
}

/// Counters are `bigint` in Postgres and `uint32` in the API.
fn counter(value: i64) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

/// A duration for `make_interval(secs => …)`.
fn seconds(duration: Duration) -> f64 {
    duration.as_secs_f64()
}
