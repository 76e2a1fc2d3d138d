//! Check results, what waits for a person, and preflights.

use std::sync::Arc;

use slipway_api::MAX_PREFLIGHT_OBJECTS;
use slipway_api::pb::{self, agent_request::Request};
use slipway_core::names;
use tonic::Code;

use super::fleet::relay;
use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};
use crate::page::Page;

/// The request goes on to the agent, which reads messages of up to 4 MiB.
const MAX_PREFLIGHT_BYTES: usize = 3 << 20;

pub async fn list(
    app: Arc<App>,
    caller: Caller,
    mut request: pb::ListRevisionsRequest,
) -> Result<pb::ListRevisionsResponse> {
    request.cluster = caller.cluster(&request.cluster)?;
    let (revisions, next_page_token) =
        app.store.revisions(&request, &Page::new(request.page_size, &request.page_token)?).await?;
    Ok(pb::ListRevisionsResponse { revisions, next_page_token })
}

pub async fn approvals(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListApprovalsRequest,
) -> Result<pb::ListApprovalsResponse> {
    let clusters = if request.all_clusters {
        caller.token.clusters.clone()
    } else {
        vec![caller.cluster(&request.cluster)?]
    };
    Ok(pb::ListApprovalsResponse { approvals: app.store.approvals(&clusters, &request).await? })
}

pub async fn preflight(
    app: Arc<App>,
    caller: Caller,
    request: pb::PreflightRequest,
) -> Result<pb::PreflightResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    if !request.namespace.is_empty() {
        names::namespace(&request.namespace).map_err(|message| Error::field("namespace", message))?;
    }
    let bytes: usize = request.objects.iter().map(String::len).sum();
    if request.objects.len() > MAX_PREFLIGHT_OBJECTS || bytes > MAX_PREFLIGHT_BYTES {
        let limit = format!("{MAX_PREFLIGHT_OBJECTS} workloads, of {} MiB in all", MAX_PREFLIGHT_BYTES >> 20);
        return Err(Error::field("objects", format!("one preflight takes at most {limit}; split the input")));
    }
    let reply = relay(&app, &caller, &cluster, pb::AgentType::Scheduler, Request::Preflight(request)).await?;
    reply
        .preflight
        .ok_or_else(|| Error::new(Code::Unimplemented, "the scheduler agent is too old for a preflight"))
}
