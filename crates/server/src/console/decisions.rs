//! The Decisions page: what the agents did or chose not to do, and people's verdicts.

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use slipway_api::convert::timestamp;
use slipway_api::json::number;
use slipway_api::pb::{self, fleet_service_server::FleetService};
use slipway_core::text::{digest, quote};
use slipway_core::time::{Timestamp, parse_duration};
use tonic::Status;

use super::failure::{Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::session::Visitor;
use super::wording::Ago;

const PAGE_SIZE: u32 = 50;
/// The form offers these. An address may have any duration.
const PERIODS: [(&str, &str); 5] =
    [("", "any time"), ("15m", "15 minutes"), ("1h", "hour"), ("24h", "day"), ("168h", "week")];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    subject: String,
    action: String,
    agent: String,
    /// A duration.
    since: String,
    trace: String,
    page: String,
}

#[derive(Template)]
#[template(path = "decisions.html")]
struct DecisionsPage {
    frame: Frame,
    filter: Filter,
    is_filtered: bool,
    decisions: Vec<Decision>,
    next_page: Option<String>,
}

impl DecisionsPage {
    fn is_offered(&self, since: &str) -> bool {
        PERIODS.iter().any(|(period, _)| *period == since)
    }
}

pub struct Decision {
    /// For the element's id.
    pub key: String,
    pub record: pb::Decision,
    pub link: Option<String>,
    pub at: Ago,
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let frame = Frame::new(&visitor, Section::Decisions, &filter.cluster).await?;
    let [subject, action, agent, since, trace] =
        [&filter.subject, &filter.action, &filter.agent, &filter.since, &filter.trace]
            .map(|text| text.trim());
    let request = pb::ListDecisionsRequest {
        cluster: frame.cluster.clone(),
        agent: agent_type(agent)?,
        subject: subject.to_owned(),
        action: action.to_owned(),
        since: timestamp(start_of(since)?),
        trace_id: trace.to_owned(),
        page_size: PAGE_SIZE,
        page_token: filter.page.clone(),
        with_revisions: true,
    };
    let (decisions, page_token) = fetch(&visitor, request).await?;
    let values =
        [("subject", subject), ("action", action), ("agent", agent), ("since", since), ("trace", trace)];
    let is_filtered = values.iter().any(|(_, value)| !value.is_empty());
    let next_page = links::next_page(&links::in_cluster("/decisions", &frame.cluster), &values, &page_token);
    Ok(render(&DecisionsPage { frame, filter, is_filtered, decisions, next_page }))
}

fn agent_type(name: &str) -> Result<i32> {
    match number("AgentType", name) {
        0 if !name.is_empty() => Err(Status::invalid_argument(format!(
            "agent: {} is not scheduler, autoscaler or canary",
            quote(name)
        ))
        .into()),
        agent => Ok(agent),
    }
}

fn start_of(period: &str) -> Result<Option<Timestamp>> {
    if period.is_empty() {
        return Ok(None);
    }
    let period = parse_duration(period).map_err(|why| Status::invalid_argument(format!("since: {why}")))?;
    Ok(Timestamp::now().checked_sub(period).ok())
}

/// One page of them, and the token of the next.
pub async fn fetch(visitor: &Visitor, request: pb::ListDecisionsRequest) -> Result<(Vec<Decision>, String)> {
    let cluster = request.cluster.clone();
    let listed = visitor.services().list_decisions(visitor.request(request)).await?.into_inner();
    let decision = |record: pb::Decision| Decision {
        key: digest([&record.subject, &record.action, &record.reason, &format!("{:?}", record.first_at)], 16),
        link: links::of_subject(&cluster, &record.subject),
        at: Ago::new(record.last_at),
        record,
    };
    Ok((listed.decisions.into_iter().map(decision).collect(), listed.next_page_token))
}
