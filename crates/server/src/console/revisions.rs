//! The list of a cluster's revisions, and the page of one.

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use slipway_api::pb::{self, run_service_server::RunService};
use slipway_api::timeline;
use slipway_core::gate::Revision;
use slipway_core::time::Timestamp;

use super::failure::{Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::notices::Notices;
use super::review::{Check, Review, run_badge, standing};
use super::session::Visitor;
use super::wording::{Ago, Badge, Tone};

const PAGE_SIZE: u32 = 50;
const SHOWN_ELSEWHERE: usize = 30;
/// In percent. A step of a few milliseconds must still be seen.
const THINNEST_BAR: f64 = 0.6;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    namespace: String,
    workload: String,
    page: String,
    id: String,
    decided: String,
}

#[derive(Template)]
#[template(path = "revisions.html")]
struct ListPage {
    frame: Frame,
    filter: Filter,
    rows: Vec<Row>,
    next_page: Option<String>,
}

struct Row {
    cluster: String,
    revision: Revision,
    link: String,
    badge: Badge,
    since: Ago,
    checks: Vec<Badge>,
}

impl Row {
    fn new(cluster: &str, revision: pb::Revision) -> Row {
        let revision = Revision::from(revision);
        let checks = revision.runs.values().map(|run| {
            let badge = run_badge(run);
            Badge::new(format!("{}: {}", run.check, badge.text), badge.tone)
        });
        Row {
            cluster: cluster.to_owned(),
            link: links::revision(cluster, &revision.id),
            badge: standing(&revision),
            since: Ago::at(revision.created_at),
            checks: checks.collect(),
            revision,
        }
    }
}

pub async fn list(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let frame = Frame::new(&visitor, Section::Revisions, &filter.cluster).await?;
    let (cluster, namespace, workload) =
        (frame.cluster.as_str(), filter.namespace.trim(), filter.workload.trim());
    let request = visitor.request(pb::ListRevisionsRequest {
        cluster: cluster.to_owned(),
        namespace: namespace.to_owned(),
        workload: workload.to_owned(),
        page_size: PAGE_SIZE,
        page_token: filter.page.clone(),
        ..Default::default()
    });
    let pb::ListRevisionsResponse { revisions, next_page_token } =
        visitor.services().list_revisions(request).await?.into_inner();
    let values = [("cluster", cluster), ("namespace", namespace), ("workload", workload)];
    let next_page = links::next_page("/revisions", &values, &next_page_token);
    let rows = revisions.into_iter().map(|revision| Row::new(cluster, revision)).collect();
    Ok(render(&ListPage { frame, filter, rows, next_page }))
}

#[derive(Template)]
#[template(path = "revision.html")]
struct RevisionPage {
    frame: Frame,
    notices: Notices,
    review: Review,
    steps: Vec<Step>,
    attempts: Vec<Attempt>,
    elsewhere: Vec<Row>,
    trace_id: String,
    /// This page, for the verdicts' forms.
    back: String,
}

impl RevisionPage {
    /// Newest first.
    fn attempts_of(&self, check: &str) -> Vec<&Attempt> {
        self.attempts.iter().filter(|attempt| attempt.check == check).collect()
    }

    /// Whether the run's message is only its last attempt's, without the line breaks.
    fn repeats(&self, check: &Check, attempts: &[&Attempt]) -> bool {
        attempts.first().is_some_and(|last| last.message.replace('\n', " ") == check.message)
    }
}

/// A bar of the waterfall, in percent of its width.
struct Step {
    name: String,
    left: f64,
    width: f64,
    tone: Tone,
    duration: String,
}

struct Attempt {
    check: String,
    title: String,
    badge: Badge,
    at: Ago,
    message: String,
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let mut frame = Frame::new(&visitor, Section::Revisions, &filter.cluster).await?;
    let request = pb::DescribeRevisionRequest { cluster: frame.cluster.clone(), revision_id: filter.id };
    let described = visitor.services().describe_revision(visitor.request(request)).await?.into_inner();
    let review = Review::from(described.review.unwrap_or_default());
    frame.title = review.revision.identity.to_string();

    let row = |other: pb::Deployment| Row::new(&other.cluster, other.revision.unwrap_or_default());
    let mut elsewhere: Vec<Row> = described.elsewhere.into_iter().map(row).collect();
    elsewhere.sort_by_key(|row| !row.revision.has_pods());
    elsewhere.truncate(SHOWN_ELSEWHERE);
    let bars = timeline::bars(&described.timeline, Timestamp::now());
    let page = RevisionPage {
        frame,
        notices: Notices::new(&visitor, std::slice::from_ref(&review), &filter.decided).await?,
        steps: bars.into_iter().map(|bar| step(bar, &review.revision)).collect(),
        attempts: described.attempts.into_iter().map(attempt).collect(),
        elsewhere,
        trace_id: described.trace_id,
        back: review.link.clone(),
        review,
    };
    Ok(render(&page))
}

fn step(bar: timeline::Bar, revision: &Revision) -> Step {
    let run = bar.name.strip_prefix("check ").and_then(|check| revision.runs.get(check));
    let tone = match run {
        Some(run) => run_badge(run).tone,
        None if bar.is_open => Tone::Waiting,
        None => Tone::Plain,
    };
    let width = (100.0 * (bar.to - bar.from)).max(THINNEST_BAR);
    Step {
        left: (100.0 * bar.from).min(100.0 - width),
        width,
        tone,
        duration: bar.duration(),
        name: bar.name,
    }
}

fn attempt(attempt: pb::Attempt) -> Attempt {
    let title = match attempt.generation {
        0 | 1 => format!("Attempt {}", attempt.number),
        generation => format!("Attempt {} of retry {}", attempt.number, generation - 1),
    };
    let badge =
        if attempt.passed { Badge::new("passed", Tone::Good) } else { Badge::new("did not pass", Tone::Bad) };
    Attempt { check: attempt.check, title, badge, at: Ago::new(attempt.at), message: attempt.message }
}
