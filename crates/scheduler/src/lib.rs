//! The scheduler agent. Every replica answers the webhook and the extender, and binds on a recorded
//! pass. The leader runs the checks, removes gates and reports.

pub mod bypass;
mod checks;
mod explain;
mod extender;
mod held;
mod metrics;
mod outcomes;
mod outlook;
mod overdue;
mod permit;
mod preflight;
mod release;
mod report;
mod runs;
mod surveys;
mod webhook;
mod write_queue;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use prometheus_client::registry::Registry;
use slipway_agent::index::Table;
use slipway_agent::{Agent, Request, rest_after, sleep_until};
use slipway_api::http;
use slipway_api::pb::{self, agent_request, question::Question};
use slipway_api::tls::{self, KeyFiles};
use slipway_core::gate::Assessor;
use slipway_core::time::{Timestamp, Wake};
use tokio::sync::watch;

use crate::metrics::Metrics;
use crate::preflight::Preflights;

pub struct Options {
    pub extender: Option<SocketAddr>,
    pub webhook: Option<(SocketAddr, KeyFiles)>,
    /// How long one bind call is kept waiting. It must be shorter than the extender's `httpTimeout`.
    pub bind_timeout: Duration,
    /// A pod that has been held for longer than this keeps no room on a node.
    pub reservation_limit: Duration,
}

pub fn start(
    agent: Arc<Agent>,
    options: Options,
    registry: &mut Registry,
    ready: watch::Sender<bool>,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    if options.extender.is_some_and(|address| !address.ip().is_loopback()) {
        bail!("--extender-listen must be a loopback address: the extender binds pods for whoever calls it");
    }
    let acceptor = options
        .webhook
        .as_ref()
        .map(|(address, keys)| tls::acceptor(keys.clone(), b"http/1.1").map(|acceptor| (*address, acceptor)))
        .transpose()?;
    let metrics = Metrics::new(registry);

    Ok(async move {
        let listen = async |address| {
            slipway_api::net::listen(address).await.with_context(|| format!("cannot listen on {address}"))
        };
        let permits =
            Arc::new(permit::Permits::new(agent.clone(), options.bind_timeout, options.reservation_limit));
        let extender = async {
            let Some(address) = options.extender else { return std::future::pending().await };
            let connections = tls::connections(listen(address).await?);
            let limit = options.bind_timeout.saturating_add(http::REQUEST_LIMIT);
            match http::serve(connections, extender::routes(permits.clone()), limit).await {}
        };
        let webhook = async {
            let Some((address, acceptor)) = acceptor else { return std::future::pending().await };
            let connections = tls::secured(listen(address).await?, acceptor);
            match http::serve(connections, webhook::routes(agent.clone()), http::REQUEST_LIMIT).await {}
        };
        tokio::select! {
            result = agent.run(Table::ALL, &ready, || lead(&agent, &metrics, options.reservation_limit)) => result,
            result = extender => result,
            result = webhook => result,
            never = agent.follow_bypass() => match never {},
            never = permits.run() => match never {},
        }
    })
}

async fn lead(agent: &Arc<Agent>, metrics: &Metrics, reservation_limit: Duration) -> anyhow::Result<()> {
    let mut changes = agent.changes.subscribe();
    let mut held = held::Sweeper::new(agent.clone(), reservation_limit);
    let mut surveys = surveys::Surveys::default();
    let mut reporter = report::Reporter::new(agent, metrics);
    let mut outcomes = outcomes::Outcomes::default();
    let mut preflights = Preflights::default();
    let mut bypass = None;
    let mut runs = runs::Supervisor::new(agent.clone());
    let mut confirmations = tokio::time::interval(surveys::CONFIRM_EVERY);
    confirmations.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let (mut wake, began) = (Wake::default(), Instant::now());
        let mut is_surveyed = false;
        agent.view(|view| {
            let mut assessor = Assessor::new(view.judge);
            let waiting = held.sweep(view, &mut assessor, &surveys.latest, &mut wake);
            if waiting.needs_survey || surveys.is_due(view, &mut wake) {
                surveys.take(agent, view, &mut assessor, &mut preflights);
                is_surveyed = true;
                reporter.report(view, &surveys.latest.findings, &waiting.by_gate);
            }
            wake.merge(surveys.latest.wake);
            runs.supervise(view, &surveys.latest.usage, &mut wake);
            outcomes.sweep(view, metrics);
            if bypass.as_ref() != view.bypass {
                bypass = view.bypass.cloned();
                bypass::report(agent, view);
            }
            metrics.held_pods.set(waiting.total.into());
            agent.report_held_pods(waiting.total);
        });
        let rest = rest_after(began);
        let news = async {
            tokio::select! {
                _ = async { rest.await; changes.changed().await } => {}
                () = sleep_until(wake) => {}
            }
        };
        // Until there is news, a survey that was just taken holds. Confirming it needs no new one.
        let confirm = async {
            loop {
                confirmations.tick().await;
                surveys.confirm_soaks(
                    agent,
                    if is_surveyed { Timestamp::now() } else { surveys.latest.taken_at },
                );
            }
        };
        tokio::select! {
            request = agent.request() => answer(agent, request, &mut preflights, &held.overdue),
            () = held.write() => {}
            () = news => {}
            () = confirm => {}
        }
    }
}

fn answer(agent: &Agent, request: Request, preflights: &mut Preflights, overdue: &overdue::Overdue) {
    match &request.body {
        Some(agent_request::Request::Question(pb::Question {
            question: Some(Question::ExplainPod(pod)),
        })) => {
            let answer = agent.view(|view| explain::explain(view, pod, overdue));
            request.reply(answer);
        }
        Some(agent_request::Request::Question(pb::Question {
            question: Some(Question::ExplainNode(node)),
        })) => {
            let answer = agent.view(|view| slipway_agent::answers::explain_node(view, node));
            request.reply(answer);
        }
        Some(agent_request::Request::Preflight(preflight)) => {
            let response = agent.view(|view| preflights.answer(view, preflight));
            request.reply_to_preflight(response);
        }
        _ => request.decline(),
    }
}
