//! Wires up the server, an agent, the keeper or the probe, with logging, signals and the metrics endpoint.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prometheus_client::registry::Registry;
use slipway_agent::Agent;
use slipway_api::pb::AgentType;
use slipway_api::tls::KeyFiles;
use slipway_api::{http, tls};
use slipway_core::gate::Scope;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::args::{self, AgentCommand, AgentFlags, Connection, GateScope, LogFormat, Telemetry};

/// What every long-running command has.
struct Process {
    registry: Registry,
    ready: watch::Sender<bool>,
    shutdown: CancellationToken,
    metrics_listen: Option<SocketAddr>,
}

fn on_signal() -> anyhow::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = CancellationToken::new();
    let guard = shutdown.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        drop(guard);
    });
    Ok(shutdown)
}

/// Each permit hold and each subscriber is an open socket, and the soft limit is often 1,024.
fn raise_file_limit() -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
}

impl Process {
    fn new(telemetry: &Telemetry) -> anyhow::Result<Process> {
        let filter = tracing_subscriber::EnvFilter::try_new(&telemetry.log).context("--log")?;
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal());
        match telemetry.log_format {
            LogFormat::Text => logs.init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
        if let Err(error) = raise_file_limit() {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        Ok(Process {
            registry: Registry::with_prefix("slipway"),
            ready: watch::Sender::new(false),
            shutdown: on_signal()?,
            metrics_listen: telemetry.metrics_listen,
        })
    }

    async fn run(self, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let Process { registry, ready, shutdown, metrics_listen } = self;
        let Some(address) = metrics_listen else { return work.await };
        let listener =
            slipway_api::net::listen(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let registry = Arc::new(registry);
        let metrics = move || async move {
            let mut text = String::new();
            prometheus_client::encoding::text::encode(&mut text, &registry).ok();
            ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        };
        let readiness = move || async move {
            if *ready.borrow() && !shutdown.is_cancelled() {
                (StatusCode::OK, "ok\n")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
            }
        };
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/readyz", get(readiness))
            .route("/healthz", get(|| async { "ok\n" }));
        // A task of its own, so that a long plan does not fail the liveness probe.
        let serve = http::serve(tls::connections(listener), routes, http::REQUEST_LIMIT);
        let endpoint = AbortOnDropHandle::new(tokio::spawn(serve));
        tokio::select! {
            result = work => result,
            Err(error) = endpoint => Err(error).context("the metrics endpoint failed"),
        }
    }

    async fn agent(
        &mut self,
        kind: AgentType,
        flags: AgentFlags,
        scope: GateScope,
        connection: &Connection,
    ) -> anyhow::Result<Arc<Agent>> {
        let options = slipway_agent::Options {
            client: connection.options(),
            scope: Scope {
                cluster: connection.cluster().to_owned(),
                schedulers: scope.scheduler_name,
                exempt: scope.exempt_namespace.into_iter().collect(),
            },
            namespace: flags.namespace,
            lease_duration: flags.leader_elect.then_some(flags.lease_duration),
        };
        Agent::new(kind, options, &mut self.registry, self.shutdown.clone()).await
    }
}

pub async fn server(flags: args::Server) -> anyhow::Result<()> {
    let keys =
        flags.tls_cert_file.zip(flags.tls_key_file).map(|(certificate, key)| KeyFiles { certificate, key });
    let security = match (flags.insecure, keys, flags.admin_token_file) {
        (true, None, None) => None,
        (true, ..) => bail!("--insecure turns TLS and tokens off, so it cannot go with their flags"),
        (false, Some(keys), admin_token_file) => Some(slipway_server::Security { keys, admin_token_file }),
        (false, None, _) => bail!(
            "give --tls-cert-file, --tls-key-file and, the first time, --admin-token-file; or --insecure, which makes anyone who can connect an admin"
        ),
    };
    let mut process = Process::new(&flags.telemetry)?;
    if security.is_none() {
        tracing::warn!("running with --insecure: anyone who can connect is an admin");
    }
    let retention = slipway_server::Retention {
        runs: flags.run_retention,
        decisions: flags.decision_retention,
        changes: flags.change_retention,
    };
    let options = slipway_server::Options {
        database_url: flags.database_url,
        listen: flags.listen,
        security,
        retention,
    };
    let mut extras = slipway_server::Extras::default();
    extras.max_connections = flags.database_connections;
    extras.secrets_dir = flags.secrets_dir;
    extras.console.listen = flags.console_listen;
    extras.console.url = flags.console_url;
    extras.console.is_plain_http = flags.console_plain_http;
    let work = slipway_server::start_with(
        options,
        extras,
        &mut process.registry,
        process.ready.clone(),
        process.shutdown.clone(),
    )?;
    process.run(work).await
}

pub async fn agent(command: AgentCommand, connection: Connection) -> anyhow::Result<()> {
    match command {
        AgentCommand::Scheduler(flags) => {
            let mut process = Process::new(&flags.agent.telemetry)?;
            let keys = flags
                .webhook_cert_file
                .zip(flags.webhook_key_file)
                .map(|(certificate, key)| KeyFiles { certificate, key });
            let options = slipway_scheduler::Options {
                extender: flags.extender_listen,
                webhook: flags.webhook_listen.zip(keys),
                bind_timeout: flags.bind_timeout,
                reservation_limit: flags.reservation_limit,
            };
            let agent = process.agent(AgentType::Scheduler, flags.agent, flags.scope, &connection).await?;
            let work =
                slipway_scheduler::start(agent, options, &mut process.registry, process.ready.clone())?;
            process.run(work).await
        }
        AgentCommand::Autoscaler(flags) => {
            let mut process = Process::new(&flags.agent.telemetry)?;
            let aws = slipway_aws::Options {
                assume_role: flags.aws_assume_role_arn,
                template_ttl: flags.scan_interval,
            };
            let cloud = Arc::new(if flags.start_without_region {
                slipway_aws::Aws::wherever(aws).await
            } else {
                slipway_aws::Aws::new(aws).await.map_err(|why| anyhow!(why))?
            });
            // Repeated flags are joined with AND, as in Cluster Autoscaler: OR could take in another cluster's groups.
            let discovery = flags.node_group_auto_discovery.into_iter().flat_map(|tags| tags.0).collect();
            let options = slipway_autoscaler::Options {
                configmap: flags.configmap,
                nodes: flags.nodes,
                discovery,
                scan_interval: flags.scan_interval,
            };
            let agent = process.agent(AgentType::Autoscaler, flags.agent, flags.scope, &connection).await?;
            let metrics = slipway_autoscaler::Metrics::new(&mut process.registry);
            let work = slipway_autoscaler::run_with_queue(
                agent,
                cloud,
                options,
                flags.interruption_queue,
                metrics,
                process.ready.clone(),
            );
            process.run(work).await
        }
        AgentCommand::Canary(flags) => {
            let mut process = Process::new(&flags.agent.telemetry)?;
            let agent =
                process.agent(AgentType::Canary, flags.agent, GateScope::default(), &connection).await?;
            let work = slipway_canary::start(
                agent,
                slipway_canary::Options { image: flags.image },
                &mut process.registry,
                process.ready.clone(),
            );
            process.run(work).await
        }
    }
}

pub async fn keeper(flags: args::Keeper, connection: Connection) -> anyhow::Result<()> {
    let process = Process::new(&flags.telemetry)?;
    let mut options = slipway_install::keeper::Options::default();
    options.namespace = flags.namespace;
    options.cluster = connection.cluster().to_owned();
    options.server = connection.server;
    options.lifetime = flags.lifetime;
    options.folder = flags.folder;
    options.admin_secret = flags.admin_secret;
    options.makes_admin_secret = flags.make_admin_secret;
    options.trust_secret = flags.trust_secret;
    options.postgres_secret = flags.postgres_secret;
    options.postgres_host = flags.postgres_host.unwrap_or_default();
    options.server_secret = flags.server_secret;
    options.server_hosts = flags.server_host;
    options.webhook_secret = flags.webhook_secret;
    options.agent_secret = flags.agent_secret;
    options.deployer_secret = flags.deployer_secret;
    let kube = slipway_agent::kubernetes::Kube::connect().await?;
    let (work, shutdown) =
        (slipway_install::keeper::run(kube, options, process.ready.clone()), process.shutdown.clone());
    process
        .run(async {
            shutdown.run_until_cancelled(work).await;
            Ok(())
        })
        .await
}

pub async fn probe(flags: args::Probe) -> anyhow::Result<()> {
    let args::Probe { listen, node_name, dns, tcp, http, timeout } = flags;
    slipway_canary::probe::serve(
        slipway_canary::probe::Options { listen, node: node_name, dns, tcp, http, timeout },
        on_signal()?.cancelled_owned(),
    )
    .await
}
