//! The server: gRPC services and a web console over a Postgres store. It keeps no state of its own, so any
//! number of replicas can share one database.

mod access;
mod console;
mod error;
mod feed;
mod janitor;
mod metrics;
mod notifier;
mod page;
mod promoter;
#[cfg(test)]
#[path = "../../core/tests/parsers/property.rs"]
mod property;
mod rpc;
mod store;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use prometheus_client::registry::Registry;
use slipway_api::client::KEEP_ALIVE;
use slipway_api::tls::{self, KeyFiles};
use slipway_api::{MAX_REQUEST_BYTES, pb};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;

pub use console::{ConsoleOptions, parse_console_url};
pub use janitor::Retention;

pub const DEFAULT_CONNECTIONS: u32 = 16;
/// How long calls in flight get to finish at shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub struct Options {
    pub database_url: String,
    pub listen: SocketAddr,
    /// `None` serves without TLS and without tokens.
    pub security: Option<Security>,
    pub retention: Retention,
}

/// The options that may be left as they are.
#[non_exhaustive]
pub struct Extras {
    /// To Postgres. It needs two.
    pub max_connections: u32,
    /// Holds the files that Notifiers name in `urlFromSecret`.
    pub secrets_dir: Option<PathBuf>,
    pub console: ConsoleOptions,
}

impl Default for Extras {
    fn default() -> Extras {
        Extras { max_connections: DEFAULT_CONNECTIONS, secrets_dir: None, console: ConsoleOptions::default() }
    }
}

pub struct Security {
    pub keys: KeyFiles,
    pub admin_token_file: Option<PathBuf>,
}

/// What every call shares.
struct App {
    store: store::Store,
    hub: feed::Hub,
    metrics: metrics::Metrics,
    checks_tokens: bool,
    shutdown: CancellationToken,
}

/// Checks the options and returns the running server. `ready` follows the database.
pub fn start(
    options: Options,
    registry: &mut Registry,
    ready: watch::Sender<bool>,
    shutdown: CancellationToken,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    start_with_connections(options, DEFAULT_CONNECTIONS, registry, ready, shutdown)
}

/// The same, with at most this many connections to Postgres. It needs two.
pub fn start_with_connections(
    options: Options,
    max_connections: u32,
    registry: &mut Registry,
    ready: watch::Sender<bool>,
    shutdown: CancellationToken,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    start_with(options, Extras { max_connections, ..Extras::default() }, registry, ready, shutdown)
}

pub fn start_with(
    options: Options,
    extras: Extras,
    registry: &mut Registry,
    ready: watch::Sender<bool>,
    shutdown: CancellationToken,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    let Options { database_url, listen, security, retention } = options;
    let Extras { max_connections, secrets_dir, console } = extras;
    if let Some(folder) = secrets_dir.as_ref().filter(|folder| !folder.is_dir()) {
        bail!("--secrets-dir: {} is not a folder", folder.display());
    }
    let acceptor =
        security.as_ref().map(|security| tls::acceptor(security.keys.clone(), b"h2")).transpose()?;
    let console_acceptor = console.acceptor(security.as_ref())?;
    let delivery =
        notifier::Delivery { secrets_dir, console_url: console.public_url(console_acceptor.is_some()) };
    let token_file = security.as_ref().and_then(|security| security.admin_token_file.as_deref());
    let first_token = token_file.map(slipway_api::client::read_token).transpose()?;
    if first_token.as_ref().is_some_and(|token| token.len() < access::MIN_SECRET_LEN) {
        bail!(
            "the admin token is shorter than {} characters; make one with `openssl rand -hex 32`",
            access::MIN_SECRET_LEN
        );
    }
    let app = Arc::new(App {
        store: store::Store::new(&database_url, max_connections, first_token.as_deref().map(access::hash))?,
        hub: feed::Hub::default(),
        metrics: metrics::Metrics::new(registry),
        checks_tokens: security.is_some(),
        shutdown: shutdown.clone(),
    });

    Ok(async move {
        let listener =
            slipway_api::net::listen(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
        tracing::info!(address = %listener.local_addr()?, tls = acceptor.is_some(), "listening");
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_service_status("", ServingStatus::NotServing).await;
        let mut readiness = ready.subscribe();
        let report_health = async {
            while readiness.changed().await.is_ok() {
                let status =
                    if *readiness.borrow() { ServingStatus::Serving } else { ServingStatus::NotServing };
                health.set_service_status("", status).await;
            }
        };
        let router = router(&app)?.add_service(health_service);
        let serve = async {
            match acceptor {
                Some(acceptor) => {
                    let incoming = tls::secured(listener, acceptor).map(Ok::<_, Infallible>);
                    router.serve_with_incoming_shutdown(incoming, shutdown.cancelled()).await
                }
                None => {
                    let incoming = tls::connections(listener).map(Ok::<_, Infallible>);
                    router.serve_with_incoming_shutdown(incoming, shutdown.cancelled()).await
                }
            }
        };
        let overdue = async {
            shutdown.cancelled().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            served = serve => served.context("the gRPC server failed"),
            fatal = feed::listen(&app, &ready) => Err(fatal),
            () = janitor::run(&app, retention) => bail!("the janitor stopped"),
            fatal = console::serve(&app, &console, console_acceptor) => Err(fatal),
            () = notifier::run(&app, &delivery) => bail!("the notifier stopped"),
            () = promoter::run(&app) => bail!("the promoter stopped"),
            () = report_health => bail!("health reporting stopped"),
            () = overdue => Ok(()),
        }
    })
}

const MAX_CALLS_PER_CONNECTION: u32 = 1000;
/// A handler has a shorter limit. This one also covers a request that never arrives whole.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(28);

fn router(app: &Arc<App>) -> anyhow::Result<tonic::transport::server::Router> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(slipway_api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can show the field violations of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    macro_rules! service {
        ($module:ident::$server:ident) => {
            pb::$module::$server::new(rpc::Services(app.clone())).max_decoding_message_size(MAX_REQUEST_BYTES)
        };
    }
    Ok(tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(KEEP_ALIVE))
        .http2_keepalive_timeout(Some(KEEP_ALIVE))
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .timeout(FIRST_ANSWER_LIMIT)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(service!(config_service_server::ConfigServiceServer))
        .add_service(service!(run_service_server::RunServiceServer))
        .add_service(service!(fleet_service_server::FleetServiceServer))
        .add_service(service!(agent_service_server::AgentServiceServer))
        .add_service(service!(token_service_server::TokenServiceServer)))
}
