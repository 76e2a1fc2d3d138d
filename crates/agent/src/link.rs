//! The agent's stream to the server.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use slipway_api::mirror::{Assembler, is_transient, reconnect_delays};
use slipway_api::pb::{self, connect_request::Message as Up, connect_response::Message as Down};
use slipway_api::trace::{Context, Span};
use slipway_core::cluster::Pod;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{Code, Status};

use crate::{Agent, View};

pub(crate) const ALERTS: &str = "link";
/// Acknowledgements that follow each other more closely than this are merged.
const STATE_PAUSE: Duration = Duration::from_millis(100);
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);
/// The server tells its caller after 15s that there was no answer, and nothing may be done after that.
const REQUEST_LIFETIME: Duration = Duration::from_secs(12);

/// Something that an operator asks of the leader.
pub struct Request {
    pub author: String,
    pub body: Option<pb::agent_request::Request>,
    id: u64,
    received: Instant,
    replies: mpsc::Sender<Up>,
}

impl Request {
    pub fn reply(self, answer: Result<pb::Answer, Status>) {
        self.send(answer.map(|answer| pb::Reply { answer: Some(answer), ..Default::default() }));
    }

    pub fn reply_to_preflight(self, response: Result<pb::PreflightResponse, Status>) {
        self.send(response.map(|response| pb::Reply { preflight: Some(response), ..Default::default() }));
    }

    fn send(self, reply: Result<pb::Reply, Status>) {
        let reply = reply.unwrap_or_else(|status| pb::Reply {
            code: status.code().into(),
            error: status.message().to_owned(),
            ..Default::default()
        });
        self.replies.try_send(Up::Reply(pb::Reply { id: self.id, ..reply })).ok();
    }

    /// The node that it asks about, if that is what it does.
    pub fn explained_node(&self) -> Option<&pb::ExplainNode> {
        let Some(pb::agent_request::Request::Question(asked)) = &self.body else { return None };
        let Some(pb::question::Question::ExplainNode(node)) = &asked.question else { return None };
        Some(node)
    }

    pub fn decline(self) {
        self.reply(Err(Status::unimplemented("this agent does not answer that")));
    }
}

impl View<'_> {
    /// The pod that an operator asks about.
    pub fn pod(&self, named: &pb::ExplainPod) -> Result<&Arc<Pod>, Status> {
        let pb::ExplainPod { namespace, name } = named;
        self.cluster
            .pod_named(namespace, name)
            .ok_or_else(|| Status::not_found(format!("there is no pod {namespace}/{name}")))
    }
}

impl Agent {
    /// The next request from the server that its author still waits for.
    pub async fn request(&self) -> Request {
        let mut inbox = self.requests.1.lock().await;
        while let Some(request) = inbox.recv().await {
            if request.received.elapsed() < REQUEST_LIFETIME {
                return request;
            }
            request.reply(Err(Status::unavailable("the agent was too busy to do it in time; try again")));
        }
        std::future::pending().await
    }

    pub(crate) fn apply(&self, update: pb::Update) {
        let parent = if update.changes.is_empty() { None } else { Context::parse(&update.traceparent) };
        let span = parent.map(|parent| Span::new("take config", Some(parent)));
        let (store_revision, rejections) = {
            let mut desired = self.desired.write();
            desired.apply(update);
            (desired.store_revision, desired.rejections())
        };
        if let Some(span) = span {
            span.with("storeRevision", store_revision).with("rejected", rejections.len()).emit();
        }
        self.state.send_modify(|state| {
            for rejection in rejections.iter().filter(|rejection| !state.rejections.contains(rejection)) {
                tracing::error!(name = rejection.name, "an object is rejected: {}", rejection.reason);
            }
            (state.store_revision, state.rejections) = (store_revision, rejections);
        });
        self.changes.send_modify(|_| {});
    }

    fn set_connected(&self, is_connected: bool) {
        if self.metrics.connected.set(is_connected.into()) != i64::from(is_connected) {
            self.changes.send_modify(|_| {});
        }
    }
}

/// Keeps the stream open. Returns only when the agent has no config and the server will give it none.
pub(crate) async fn run(agent: &Agent) -> anyhow::Error {
    let (mut delays, mut last_cause) = (reconnect_delays(), String::new());
    loop {
        let Err(status) = follow(agent).await;
        if agent.is_connected() {
            (delays, last_cause) = (reconnect_delays(), String::new());
        }
        agent.set_connected(false);
        let cause = agent.server.describe(&status);
        if status.code() == Code::FailedPrecondition && !agent.desired.read().is_loaded() {
            return anyhow::anyhow!("the server refuses this agent: {cause}");
        }
        if cause != last_cause {
            tracing::warn!("{cause}");
            last_cause = cause;
        }
        let pause = match delays.next() {
            Some(delay) if is_transient(&status) => delay,
            _ => REFUSAL_PAUSE,
        };
        tokio::time::sleep(pause).await;
    }
}

async fn follow(agent: &Agent) -> Result<Infallible, Status> {
    let cursor = agent.desired.read().cursor.clone();
    let hello = Up::Hello(pb::Hello {
        origin: Some(agent.origin.clone()),
        version: env!("CARGO_PKG_VERSION").into(),
        cursor,
    });
    let (replies, queued) = mpsc::channel(32);
    let states = tokio_stream::StreamExt::throttle(WatchStream::new(agent.state.subscribe()), STATE_PAUSE)
        .map(Up::State);
    let outgoing =
        futures::stream::iter([hello]).chain(futures::stream::select(states, ReceiverStream::new(queued)));
    let outgoing = outgoing.map(|message| pb::ConnectRequest { message: Some(message) }).boxed();
    let mut incoming = agent.server.agents().connect(outgoing).await?.into_inner();

    let mut parts = Assembler::default();
    while let Some(response) = incoming.message().await? {
        match response.message {
            Some(Down::Update(part)) => {
                let Some(update) = parts.push(part) else { continue };
                if !agent.is_connected() {
                    tracing::info!(store_revision = update.store_revision, "following the server");
                    agent.metrics.store_changed.set(0);
                    agent.set_alerts(ALERTS, Vec::new());
                }
                agent.apply(update);
                agent.set_connected(true);
            }
            Some(Down::StoreChanged(_)) => {
                let message = "was replaced or restored from a backup, so the agent keeps its own config; check the specs, then run `slipway cluster accept-store`";
                agent.set_connected(false);
                agent.metrics.store_changed.set(1);
                agent.set_alerts(ALERTS, vec![pb::Alert::new("store", message)]);
            }
            Some(Down::Request(pb::AgentRequest { id, author, request })) => {
                let request =
                    Request { author, body: request, id, received: Instant::now(), replies: replies.clone() };
                match agent.requests.0.try_reserve() {
                    Ok(place) if agent.state.borrow().leader => place.send(request),
                    _ => request.reply(Err(Status::unavailable(
                        "the agent is busy, or no longer the leader; try again",
                    ))),
                }
            }
            None => {}
        }
    }
    Err(Status::unavailable("the server ended the stream"))
}
