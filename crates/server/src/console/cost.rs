//! The Cost page: what a cluster's groups cost, have cost, and could cost.

use std::time::Duration;

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use slipway_api::convert::time;
use slipway_api::pb::{self, fleet_service_server::FleetService};
use slipway_core::time::{Timestamp, elapsed};
use tonic::Status;

use super::answers::{self, Topic};
use super::chart::Chart;
use super::failure::{Result, render};
use super::frame::{Frame, Link, Section};
use super::links;
use super::session::Visitor;
use super::wording::{Usd, percent};

const RANGES: [(u32, &str); 3] = [(1, "24 hours"), (7, "7 days"), (30, "30 days")];
const DAY: Duration = Duration::from_secs(24 * 3600);
const SHOWN_STEPS: usize = 20;
/// In USD an hour. Each group's cost is rounded by itself.
const ROUNDING: f64 = 0.01;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    days: String,
}

#[derive(Template)]
#[template(path = "cost.html")]
struct CostPage {
    frame: Frame,
    ranges: Vec<Link>,
    chart: Option<Chart>,
    /// `None` while no autoscaler reports.
    total: Option<Row>,
    groups: Vec<Row>,
    saving: Saving,
    is_modelled: bool,
}

struct Row {
    name: String,
    nodes: u32,
    cost: Usd,
    packed: Usd,
    /// The share of the cost that the requests account for.
    percent_used: u32,
}

/// What consolidation would save, by the autoscaler's own plan.
pub enum Saving {
    /// No autoscaler answers, or it is too old to say.
    Unknown,
    Awaited,
    Nothing,
    Possible {
        per_hour: Usd,
        percent: u32,
        steps: Vec<pb::Finding>,
        more_steps: usize,
    },
}

impl Saving {
    pub async fn of(visitor: &Visitor, cluster: &str, bill: Option<&pb::Bill>) -> Result<Saving> {
        let Some(bill) = bill else { return Ok(Saving::Unknown) };
        if per_hour(bill) == 0.0 {
            return Ok(Saving::Nothing);
        }
        let Some(heard) = answers::latest(visitor, cluster, Topic::Saving).await? else {
            return Ok(Saving::Awaited);
        };
        let Ok(pb::Answer { saving_per_hour: Some(saving), findings, .. }) = &heard.answer else {
            return Ok(Saving::Unknown);
        };
        if *saving <= 0.0 {
            return Ok(Saving::Nothing);
        }
        // The plan is of a larger fleet than the bill, and one of the two is about to be renewed.
        if *saving > per_hour(bill) + ROUNDING {
            return Ok(Saving::Awaited);
        }
        let steps = || findings.iter().filter(|finding| finding.subject.starts_with("node/"));
        Ok(Saving::Possible {
            per_hour: Usd::new(*saving, bill.modelled),
            percent: percent(*saving, per_hour(bill)),
            steps: steps().take(SHOWN_STEPS).cloned().collect(),
            more_steps: steps().skip(SHOWN_STEPS).count(),
        })
    }
}

pub fn per_hour(bill: &pb::Bill) -> f64 {
    bill.groups.iter().map(|group| group.per_hour).sum()
}

pub async fn health(visitor: &Visitor, cluster: &str) -> Result<pb::GetHealthResponse> {
    let request = visitor.request(pb::GetHealthRequest { cluster: cluster.to_owned() });
    Ok(visitor.services().get_health(request).await?.into_inner())
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let frame = Frame::new(&visitor, Section::Cost, &filter.cluster).await?;
    let cluster = &frame.cluster;
    let days = match filter.days.as_str() {
        "" => 30,
        text => {
            text.parse().map_err(|_| Status::invalid_argument("days: give a whole number from 1 to 30"))?
        }
    };
    let mut history = samples(&visitor, cluster, days).await?;
    // A young installation gets the finer samples, or its chart would be one block.
    let began = history.samples.first().and_then(|sample| time(sample.start));
    if days > 1 && began.is_some_and(|began| elapsed(began, Timestamp::now()) < DAY) {
        history = samples(&visitor, cluster, 1).await?;
    }
    let bill = health(&visitor, cluster).await?.bill;
    let range = |(range, text): (u32, &str)| Link {
        text: text.to_owned(),
        href: links::to("/cost", &[("cluster", cluster), ("days", &range.to_string())]),
        is_current: range == days,
    };
    let is_modelled = bill.as_ref().is_some_and(|bill| bill.modelled);
    let mut groups = bill.as_ref().map(|bill| bill.groups.clone()).unwrap_or_default();
    groups.sort_by(|a, b| b.per_hour.total_cmp(&a.per_hour));
    let page = CostPage {
        ranges: RANGES.map(range).into(),
        chart: Chart::new(&history, Timestamp::now()),
        total: bill.is_some().then(|| row("All groups", &groups, is_modelled)),
        groups: groups
            .iter()
            .map(|group| row(&group.group, std::slice::from_ref(group), is_modelled))
            .collect(),
        saving: Saving::of(&visitor, cluster, bill.as_ref()).await?,
        is_modelled,
        frame,
    };
    Ok(render(&page))
}

async fn samples(visitor: &Visitor, cluster: &str, days: u32) -> Result<pb::ListCostSamplesResponse> {
    let request = visitor.request(pb::ListCostSamplesRequest { cluster: cluster.to_owned(), days });
    Ok(visitor.services().list_cost_samples(request).await?.into_inner())
}

fn row(name: &str, groups: &[pb::GroupBill], is_modelled: bool) -> Row {
    let cost = groups.iter().map(|group| group.per_hour).sum();
    let packed = groups.iter().map(|group| group.packed_per_hour).sum();
    Row {
        name: name.to_owned(),
        nodes: groups.iter().map(|group| group.nodes).fold(0, u32::saturating_add),
        cost: Usd::new(cost, is_modelled),
        packed: Usd::new(packed, is_modelled),
        percent_used: percent(packed, cost),
    }
}
