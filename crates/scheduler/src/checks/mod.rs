//! One attempt at a check that reaches outside the agent.

mod grpc;
mod http;
mod job;
mod slots;

pub use slots::Slot;

use std::sync::Arc;

use slipway_agent::Agent;
use slipway_core::gate::attempt::Outcome;
use slipway_core::gate::{Lineage, Revision, Run, RunState};
use slipway_core::spec::{CheckKind, CheckSpec, ResultSource};
use slipway_core::time::show;

pub struct Attempt<'a> {
    pub spec: &'a CheckSpec,
    pub revision: &'a Revision,
    pub lineage: &'a Lineage,
    pub run: &'a Run,
    /// The span of this attempt, which whatever is called may continue.
    pub trace: slipway_api::trace::Context,
}

pub struct Checker {
    agent: Arc<Agent>,
    slots: slots::Slots,
    clients: http::Clients,
}

impl Checker {
    pub fn new(agent: Arc<Agent>) -> Checker {
        Checker { agent, slots: slots::Slots::default(), clients: http::Clients::default() }
    }

    /// Waits for the right to make an attempt. `None` for a check that makes no call from the agent.
    pub async fn slot(&self, check: &str, spec: &CheckSpec, revision: &Revision) -> Option<Slot> {
        let share = match spec.source()? {
            ResultSource::Job => slots::JOB_SHARE,
            ResultSource::Call => slots::CALL_SHARE,
            _ => return None,
        };
        Some(self.slots.take(check, &revision.identity.namespace, share).await)
    }

    pub async fn attempt(&self, attempt: &Attempt<'_>) -> Outcome {
        let spec = attempt.spec;
        if let Some(CheckKind::Job(check)) = spec.kind() {
            return job::run(&self.agent, check, attempt).await.unwrap_or_else(Outcome::error);
        }
        let call = async {
            match spec.kind() {
                Some(CheckKind::Http(check)) => self.http(check, attempt).await,
                Some(CheckKind::Prometheus(check)) => self.prometheus(check, attempt).await,
                Some(CheckKind::Grpc(check)) => grpc::ask(check, attempt).await,
                _ => Err(format!("a {} check makes no attempts", spec.type_name())),
            }
        };
        match tokio::time::timeout(spec.attempt_limit(), call).await {
            Ok(result) => result.unwrap_or_else(Outcome::error),
            Err(_) => {
                Outcome::new(RunState::TimedOut, format!("no answer within {}", show(spec.attempt_limit())))
            }
        }
    }
}

/// The innermost cause. The outer ones repeat the URL, which may carry what should not be stored.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| cause.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
