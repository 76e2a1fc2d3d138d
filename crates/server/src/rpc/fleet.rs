//! Clusters and their agents.

use std::sync::Arc;
use std::time::Duration;

use slipway_api::health;
use slipway_api::pb::{self, AgentType, agent_request::Request};
use tonic::Code;

use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};
use crate::page::Page;
use crate::store::MAX_COST_DAYS;

const REPLY_TIMEOUT: Duration = Duration::from_secs(15);
const REPLY_POLL: Duration = Duration::from_millis(25);

pub async fn list_clusters(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListClustersRequest,
) -> Result<pb::ListClustersResponse> {
    let (clusters, next_page_token) = app
        .store
        .clusters(&caller.token.clusters, &Page::new(request.page_size, &request.page_token)?)
        .await?;
    Ok(pb::ListClustersResponse { clusters, next_page_token })
}

pub async fn list_agents(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListAgentsRequest,
) -> Result<pb::ListAgentsResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let (agents, next_page_token) = app
        .store
        .agents(&cluster, request.r#type, &Page::new(request.page_size, &request.page_token)?)
        .await?;
    Ok(pb::ListAgentsResponse { agents, next_page_token })
}

pub async fn get_health(
    app: Arc<App>,
    caller: Caller,
    request: pb::GetHealthRequest,
) -> Result<pb::GetHealthResponse> {
    let (store, cluster) = (&app.store, caller.cluster(&request.cluster)?);
    let (agents, _) = store.agents(&cluster, 0, &Page::longest()).await?;
    let resources = store.statuses(&cluster).await?;
    let untaken_verdicts = store.count_early_verdicts(&cluster).await?;
    let approvals = store.count_approvals(Some(&cluster)).await?.pop().map_or(0, |(_, count)| count);
    Ok(pb::GetHealthResponse {
        approvals: approvals.try_into().unwrap_or(u32::MAX),
        ..health::judge(agents, &resources, untaken_verdicts)
    })
}

pub async fn list_cost_samples(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListCostSamplesRequest,
) -> Result<pb::ListCostSamplesResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    match request.days {
        0 => app.store.cost_samples(&cluster, MAX_COST_DAYS).await,
        1..=MAX_COST_DAYS => app.store.cost_samples(&cluster, request.days).await,
        _ => Err(Error::field("days", format!("costs are kept for {MAX_COST_DAYS} days"))),
    }
}

pub async fn list_decisions(
    app: Arc<App>,
    caller: Caller,
    mut request: pb::ListDecisionsRequest,
) -> Result<pb::ListDecisionsResponse> {
    request.cluster = caller.cluster(&request.cluster)?;
    let (decisions, next_page_token) =
        app.store.decisions(&request, &Page::new(request.page_size, &request.page_token)?).await?;
    Ok(pb::ListDecisionsResponse { decisions, next_page_token })
}

pub async fn ask(app: Arc<App>, caller: Caller, request: pb::AskRequest) -> Result<pb::AskResponse> {
    let (cluster, agent) = (caller.cluster(&request.cluster)?, request.agent());
    if agent == AgentType::Unspecified {
        return Err(Error::field("agent", "give one of the agent types"));
    }
    let question = request.question.filter(|question| question.question.is_some());
    let question = question.ok_or_else(|| Error::field("question", "ask one of the questions"))?;
    Ok(pb::AskResponse {
        answer: relay(&app, &caller, &cluster, agent, Request::Question(question)).await?.answer,
    })
}

pub async fn drain_node(
    app: Arc<App>,
    caller: Caller,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    slipway_core::names::subdomain(&request.node).map_err(|message| Error::field("node", message))?;
    Ok(pb::DrainNodeResponse {
        answer: relay(&app, &caller, &cluster, AgentType::Autoscaler, Request::Drain(request)).await?.answer,
    })
}

pub async fn forget_group(
    app: Arc<App>,
    caller: Caller,
    request: pb::ForgetGroupRequest,
) -> Result<pb::ForgetGroupResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    slipway_core::names::object(&request.group).map_err(|message| Error::field("group", message))?;
    let reply = relay(&app, &caller, &cluster, AgentType::Autoscaler, Request::Forget(request)).await?;
    Ok(pb::ForgetGroupResponse { answer: reply.answer })
}

/// The leader's stream may end at another replica, so the request travels through the store.
pub(super) async fn relay(
    app: &App,
    caller: &Caller,
    cluster: &str,
    agent: AgentType,
    request: Request,
) -> Result<pb::Reply> {
    let request = pb::AgentRequest { id: 0, author: caller.name().to_owned(), request: Some(request) };
    let unavailable = |what: &str| {
        Error::new(Code::Unavailable, format!("the {} agent of the cluster {cluster} {what}", agent.name()))
    };
    let (id, stream) = app
        .store
        .post_request(cluster, agent, &request)
        .await?
        .ok_or_else(|| unavailable("has no connected leader"))?;
    let deadline = tokio::time::Instant::now() + REPLY_TIMEOUT;
    while tokio::time::Instant::now() < deadline {
        match app.store.poll_reply(id, stream).await? {
            Some(reply) if reply.code == 0 => return Ok(reply),
            Some(reply) => {
                return Err(Error::new(
                    Code::from(reply.code),
                    slipway_core::text::shorten(&reply.error, 2000),
                ));
            }
            None => tokio::time::sleep(REPLY_POLL).await,
        }
    }
    Err(unavailable("did not answer in time"))
}

pub async fn accept_store(
    app: Arc<App>,
    caller: Caller,
    request: pb::AcceptStoreRequest,
) -> Result<pb::AcceptStoreResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let mut writer = app.store.write(&cluster).await?;
    writer.accept(&cluster).await?;
    writer.commit().await?;
    tracing::info!(cluster, by = caller.name(), "the store was accepted");
    Ok(pb::AcceptStoreResponse {})
}

pub async fn unbind_cluster(
    app: Arc<App>,
    caller: Caller,
    request: pb::UnbindClusterRequest,
) -> Result<pb::UnbindClusterResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let mut writer = app.store.write(&cluster).await?;
    writer.unbind(&cluster).await?;
    writer.commit().await?;
    tracing::info!(cluster, by = caller.name(), "the cluster's name was unbound");
    Ok(pb::UnbindClusterResponse {})
}
