//! The services. This table says which roles may call what. Each handler checks the cluster, and Apply, Sync
//! and Decide ask for more where the request needs it.

mod agent_stream;
mod apply;
mod config;
mod delete;
mod fleet;
mod reports;
mod reviews;
mod runs;
mod sightings;
mod tokens;
mod verdicts;

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use slipway_api::pb::{self, Role};
use slipway_api::trace::{Context, Span};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::App;
use crate::access::{ADMINS, AGENTS, Caller, PIPELINES, READERS, SPEC_WRITERS};
use crate::error::{Error, Result};

/// A database that hangs is reported like one that is away.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Services(pub Arc<App>);

type Replies<T> = BoxStream<'static, Result<T, Status>>;

impl Services {
    async fn call<In, Out, Work>(
        &self,
        method: &'static str,
        roles: &[Role],
        request: Request<In>,
        handler: impl FnOnce(Arc<App>, Caller, In) -> Work,
    ) -> Result<Response<Out>, Status>
    where
        Work: Future<Output = Result<Out>>,
    {
        let (metadata, extensions, message) = request.into_parts();
        let parent = metadata.get("traceparent").and_then(|value| Context::parse(value.to_str().ok()?));
        let span = Span::new(method, parent);
        let work = async {
            let mut caller = Caller::of_request(&self.0, &metadata, extensions.get()).await?;
            caller.require(roles)?;
            caller.traceparent = span.context.to_string();
            handler(self.0.clone(), caller, message).await
        };
        let outcome = tokio::time::timeout(CALL_TIMEOUT, work).await.unwrap_or_else(|_| Err(Error::away()));
        let code = outcome.as_ref().map_or_else(|error| error.0.code(), |_| Code::Ok);
        self.0
            .metrics
            .calls
            .get_or_create(&[("method", method.to_owned()), ("code", format!("{code:?}"))])
            .inc();
        if matches!(
            method,
            "apply"
                | "sync"
                | "delete"
                | "delete_all"
                | "rollback"
                | "decide"
                | "retry_all"
                | "drain_node"
                | "forget_group"
        ) {
            span.failed(outcome.as_ref().err()).emit();
        }
        Ok(Response::new(outcome?))
    }
}

/// `items` until the caller's token lapses or the server stops, and then the reason.
fn while_allowed<T: Send + 'static>(
    app: Arc<App>,
    caller: Caller,
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> Replies<T> {
    let dismissal = futures::stream::once(caller.dismissal(app)).map(Err);
    let dismissal_first = |_: &mut ()| futures::stream::PollNext::Left;
    // tonic ends a stream at its first error.
    futures::stream::select_with_strategy(dismissal, items.map(|item| Ok(item?)), dismissal_first).boxed()
}

macro_rules! service {
    ($service:path { $($stream:ident = $item:ty;)* } $($method:ident($input:ty) -> $output:ty, $roles:ident => $handler:path;)+) => {
        #[tonic::async_trait]
        impl $service for Services {
            $(type $stream = Replies<$item>;)*
            $(async fn $method(&self, request: Request<$input>) -> Result<Response<$output>, Status> {
                self.call(stringify!($method), $roles, request, $handler).await
            })+
        }
    };
}

service! {
    pb::config_service_server::ConfigService { WatchStream = pb::WatchResponse; }
    apply(pb::ApplyRequest) -> pb::ApplyResponse, READERS => apply::apply;
    sync(pb::SyncRequest) -> pb::SyncResponse, READERS => apply::sync;
    get(pb::GetRequest) -> pb::GetResponse, READERS => config::get;
    list(pb::ListRequest) -> pb::ListResponse, READERS => config::list;
    delete(pb::DeleteRequest) -> pb::DeleteResponse, SPEC_WRITERS => delete::delete;
    delete_all(pb::DeleteAllRequest) -> pb::DeleteAllResponse, SPEC_WRITERS => delete::delete_all;
    history(pb::HistoryRequest) -> pb::HistoryResponse, READERS => config::history;
    list_changes(pb::ListChangesRequest) -> pb::ListChangesResponse, READERS => config::list_changes;
    rollback(pb::RollbackRequest) -> pb::RollbackResponse, SPEC_WRITERS => apply::rollback;
    watch(pb::WatchRequest) -> Replies<pb::WatchResponse>, READERS => config::watch;
}

service! {
    pb::run_service_server::RunService {}
    list_revisions(pb::ListRevisionsRequest) -> pb::ListRevisionsResponse, READERS => runs::list;
    decide(pb::DecideRequest) -> pb::DecideResponse, PIPELINES => verdicts::decide;
    retry_all(pb::RetryAllRequest) -> pb::RetryAllResponse, PIPELINES => verdicts::retry_all;
    list_approvals(pb::ListApprovalsRequest) -> pb::ListApprovalsResponse, READERS => runs::approvals;
    list_reviews(pb::ListReviewsRequest) -> pb::ListReviewsResponse, READERS => reviews::list;
    describe_revision(pb::DescribeRevisionRequest) -> pb::DescribeRevisionResponse, READERS => reviews::describe;
    preflight(pb::PreflightRequest) -> pb::PreflightResponse, PIPELINES => runs::preflight;
}

service! {
    pb::fleet_service_server::FleetService {}
    list_clusters(pb::ListClustersRequest) -> pb::ListClustersResponse, READERS => fleet::list_clusters;
    list_agents(pb::ListAgentsRequest) -> pb::ListAgentsResponse, READERS => fleet::list_agents;
    get_health(pb::GetHealthRequest) -> pb::GetHealthResponse, READERS => fleet::get_health;
    list_cost_samples(pb::ListCostSamplesRequest) -> pb::ListCostSamplesResponse, READERS => fleet::list_cost_samples;
    list_decisions(pb::ListDecisionsRequest) -> pb::ListDecisionsResponse, READERS => fleet::list_decisions;
    ask(pb::AskRequest) -> pb::AskResponse, READERS => fleet::ask;
    drain_node(pb::DrainNodeRequest) -> pb::DrainNodeResponse, ADMINS => fleet::drain_node;
    forget_group(pb::ForgetGroupRequest) -> pb::ForgetGroupResponse, ADMINS => fleet::forget_group;
    accept_store(pb::AcceptStoreRequest) -> pb::AcceptStoreResponse, ADMINS => fleet::accept_store;
    unbind_cluster(pb::UnbindClusterRequest) -> pb::UnbindClusterResponse, ADMINS => fleet::unbind_cluster;
}

service! {
    pb::agent_service_server::AgentService { ConnectStream = pb::ConnectResponse; }
    connect(Streaming<pb::ConnectRequest>) -> Replies<pb::ConnectResponse>, AGENTS => agent_stream::connect;
    report(pb::ReportRequest) -> pb::ReportResponse, AGENTS => reports::report;
    publish(pb::PublishRequest) -> pb::PublishResponse, AGENTS => apply::publish;
}

service! {
    pb::token_service_server::TokenService {}
    create_token(pb::CreateTokenRequest) -> pb::CreateTokenResponse, ADMINS => tokens::create;
    list_tokens(pb::ListTokensRequest) -> pb::ListTokensResponse, ADMINS => tokens::list;
    revoke_token(pb::RevokeTokenRequest) -> pb::RevokeTokenResponse, ADMINS => tokens::revoke;
}
