//! The Postgres store. Every value reaches SQL as a bound parameter.

mod agents;
mod alerts;
mod approvals;
mod apps;
mod attempts;
mod clusters;
mod connections;
mod costs;
mod decisions;
mod early_verdicts;
mod enforcements;
mod log;
mod outbox;
mod promotions;
mod receivers;
mod resources;
mod retention;
mod reviews;
mod revisions;
mod sessions;
mod tokens;
mod writer;

pub use agents::Presence;
pub use connections::timely;
pub use costs::{BILL_EVERY, MAX_DAYS as MAX_COST_DAYS};
pub use early_verdicts::EarlyVerdict;
pub use log::{Commit, Continuation, Head, Position, Snapshot, Wanted};
pub use promotions::Promotion;
pub use receivers::{Claim, Letter};
pub use resources::{Row as ResourceRow, check_spec};
pub use writer::Writer;

use std::time::Duration;

use anyhow::anyhow;
use jiff_sqlx::Timestamp as SqlTime;
use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgListener};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};

use crate::error::{Error, Result};

/// The highest `schema_level` that this version can work with.
const SCHEMA_LEVEL: i32 = 1;
const CHANNEL: &str = "slipway";

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// Covers the wait for another replica's migration. No migration may take longer than this itself.
const OPEN_LIMIT: Duration = Duration::from_secs(45);

enum State {
    Away,
    Migrating,
    /// Each opening has a pool of its own, since any connection from before an outage may be dead.
    Open(PgPool),
}

pub struct Store {
    options: PgConnectOptions,
    max_connections: u32,
    first_token: Option<Vec<u8>>,
    state: Mutex<State>,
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
    /// One of `max_connections` listens for notices.
    pub fn new(url: &str, max_connections: u32, first_token: Option<Vec<u8>>) -> anyhow::Result<Store> {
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
        // PgBouncer refuses a client that sends extra_float_digits, and nothing here reads a float as text.
        let options =
            options.application_name("slipway").extra_float_digits(None).disable_statement_logging();
        Ok(Store { options, max_connections, first_token, state: Mutex::new(State::Migrating) })
    }

    /// The pool, while the database is known to be there and migrated.
    fn pool(&self) -> Result<PgPool> {
        match &*self.state.lock() {
            State::Open(pool) => Ok(pool.clone()),
            State::Migrating => Err(Error::new(
                tonic::Code::Unavailable,
                "the server is preparing its database; try again shortly",
            )),
            State::Away => Err(Error::away()),
        }
    }

    pub fn close(&self) {
        *self.state.lock() = State::Away;
    }

    /// Migrates and starts listening. It runs after every outage, since the database may be another by then.
    pub async fn open(&self) -> Result<PgListener, OpenError> {
        let no_answer = |limit: Duration| OpenError::Away(format!("no answer within {}s", limit.as_secs()));
        let connected = tokio::time::timeout(CONNECT_LIMIT, self.options.connect()).await;
        let connection = connected.map_err(|_| no_answer(CONNECT_LIMIT))??;
        let listener = tokio::time::timeout(OPEN_LIMIT, self.prepare(connection))
            .await
            .map_err(|_| no_answer(OPEN_LIMIT))??;
        let pool = connections::pool(&self.options, self.max_connections.saturating_sub(1).max(1));
        *self.state.lock() = State::Open(pool);
        Ok(listener)
    }

    async fn prepare(&self, mut connection: PgConnection) -> Result<PgListener, OpenError> {
        require_primary(&mut connection).await?;
        *self.state.lock() = State::Migrating;
        sqlx::raw_sql(connections::MIGRATION_SETTINGS).execute(&mut connection).await?;
        migrate(&mut connection).await?;
        if let Some(hash) = &self.first_token {
            tokens::install_first(&mut connection, hash).await?;
        }
        connections::warn_of_limits(&mut connection, self.max_connections).await?;
        connection.close().await?;
        // A listener that is dropped on a silent connection never gives it back, so it has a pool of its own.
        let mut listener = PgListener::connect_with(&connections::pool(&self.options, 1)).await?;
        listener.eager_reconnect(false);
        listener.listen(CHANNEL).await?;
        Ok(listener)
    }

    /// Fails when the database has become a standby, or its schema has gone or is too new for this version.
    pub async fn check(&self, listener: &mut PgListener) -> Result<(), OpenError> {
        require_primary(&mut *listener).await?;
        check_level(sqlx::query_scalar("SELECT level FROM schema_level").fetch_one(listener).await?)
    }
}

async fn require_primary(executor: impl sqlx::PgExecutor<'_>) -> Result<(), OpenError> {
    if connections::takes_writes(executor).await? {
        return Ok(());
    }
    Err(OpenError::Away("it is read-only, as a standby is".into()))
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

/// A prepared statement exists already, or no longer does.
fn is_of_shared_session(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| code == "42P05" || code == "26000")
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
        Err(MigrateError::Execute(error)) if is_of_shared_session(&error) => {
            return Err(OpenError::Fatal(anyhow!(
                "the database's sessions are shared between clients; run its pooler in session mode ({error})"
            )));
        }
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
