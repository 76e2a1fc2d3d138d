//! Hands operators' requests to the Engine, and its answers back.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use slipway_agent::answers::{encode, refuse};
use slipway_agent::{Agent, Request, View};
use slipway_api::pb::{self, agent_request, question::Question};
use slipway_core::autoscale::{Answer, Engine, Preview, Round, Snapshot, explain_pod};
use slipway_core::cloud::{Cloud, ScalingGroup};
use slipway_core::config::{Config, Object};
use slipway_core::fleet::Pauses;
use slipway_core::gate::Judge;
use slipway_core::spec::AutoscalerSpec;
use slipway_core::time::Timestamp;
use tonic::Status;

use crate::execute::Executor;
use crate::{capacity, inquiries};

/// How long a plan waits for the types and prices of a new fleet.
const FLEET_LIMIT: Duration = Duration::from_secs(8);

pub fn answer(
    request: Request,
    view: &View<'_>,
    pauses: &Pauses,
    engine: &mut Engine,
    round: &mut Round,
    executor: &mut Executor,
) {
    let answer = match &request.body {
        Some(agent_request::Request::Drain(drain)) => engine
            .request_drain(&drain.node, &request.author, drain.dry_run, round, &view.judge)
            .map_err(refuse),
        Some(agent_request::Request::Forget(forget)) => {
            engine.forget(&forget.group, &request.author, round, view.now).map_err(refuse)
        }
        Some(agent_request::Request::Question(question)) => match &question.question {
            Some(Question::ExplainNode(node)) => {
                engine.explain_node(&node.name, &round.plans, &view.judge).map_err(refuse)
            }
            Some(Question::ExplainPod(named)) => view.pod(named).map(|pod| explain_pod(pod, &round.plans)),
            Some(Question::ListNodes(_)) => return request.reply(Ok(capacity::answer(&round.plans, view))),
            Some(Question::Plan(plan)) => match proposed(view, plan) {
                Ok(config) => {
                    let (preview, pauses) = (engine.preview(&round.plans), pauses.clone());
                    executor.errand(|agent, cloud| async move {
                        request.reply(plan_with(&agent, cloud, preview, &config, &pauses).await.map(encode));
                    });
                    return;
                }
                Err(status) => Err(status),
            },
            _ => return request.decline(),
        },
        _ => return request.decline(),
    };
    request.reply(answer.map(encode));
}

fn proposed(view: &View<'_>, plan: &pb::Plan) -> Result<Config, Status> {
    let mut config = view.desired.config.clone();
    for resource in &plan.resources {
        let manifest = resource
            .draft()
            .finish()
            .map_err(|problems| Status::invalid_argument(slipway_core::schema::describe(&problems)))?;
        config.put(manifest.key.kind, &manifest.key.name, &manifest.json, Default::default());
    }
    if plan.consolidate {
        let mut settings = AutoscalerSpec::clone(&config.settings());
        settings.disruption.consolidate = Some(true);
        let stamp = config.autoscaler.take().map(|object| object.stamp).unwrap_or_default();
        config.autoscaler = Some(Object { spec: Arc::new(settings), stamp });
    }
    Ok(config)
}

/// Runs beside the loop, since a proposed group may have to be looked up in AWS first.
async fn plan_with(
    agent: &Agent,
    cloud: Arc<dyn Cloud>,
    mut preview: Preview,
    config: &Config,
    pauses: &Pauses,
) -> Result<Answer, Status> {
    let unknown = Vec::from_iter(preview.unknown_groups(config).iter().map(ToString::to_string));
    let found = cloud.describe(&unknown).await.map_err(|error| Status::unavailable(error.to_string()))?;
    // Without the answers a fleet is shown as it is known, or with modelled prices.
    let informing = inform_fleets(agent, &*cloud, &mut preview, &found, config);
    tokio::time::timeout(FLEET_LIMIT, informing).await.ok();
    Ok(agent.view(|view| preview.answer(found, Snapshot::new(&Judge { config, ..view.judge }, pauses, true))))
}

async fn inform_fleets(
    agent: &Agent,
    cloud: &dyn Cloud,
    preview: &mut Preview,
    found: &[ScalingGroup],
    config: &Config,
) {
    loop {
        let asked = agent.view(|view| {
            preview.inquiries(found, Snapshot::new(&Judge { config, ..view.judge }, &Pauses::default(), true))
        });
        if asked.is_empty() {
            return;
        }
        let replies = join_all(asked.into_iter().map(|inquiry| inquiries::reply(cloud, inquiry))).await;
        for reply in replies.into_iter().flatten() {
            preview.settle(reply, Timestamp::now());
        }
    }
}
