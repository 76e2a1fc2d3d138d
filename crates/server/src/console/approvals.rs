//! The Approvals page, and the verdicts that are given on it and on a revision's page.

use askama::Template;
use axum::Form;
use axum::extract::Query;
use axum::response::{IntoResponse, Redirect};
use serde::Deserialize;
use slipway_api::pb::{self, run_service_server::RunService};
use tonic::Status;

use super::failure::{Failure, Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::notices::Notices;
use super::review::Review;
use super::session::Visitor;

const PAGE_SIZE: u32 = 25;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    namespace: String,
    revision: String,
    page: String,
    decided: String,
}

#[derive(Template)]
#[template(path = "approvals.html")]
struct ApprovalsPage {
    frame: Frame,
    filter: Filter,
    reviews: Vec<Review>,
    notices: Notices,
    /// This page, for the verdicts' forms.
    back: String,
    next_page: Option<String>,
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let frame = Frame::new(&visitor, Section::Approvals, &filter.cluster).await?;
    let request = visitor.request(pb::ListReviewsRequest {
        cluster: filter.cluster.clone(),
        namespace: filter.namespace.trim().to_owned(),
        revision_id: filter.revision.clone(),
        page_size: PAGE_SIZE,
        page_token: filter.page.clone(),
    });
    let listed = visitor.services().list_reviews(request).await?.into_inner();
    let values =
        [("cluster", &*filter.cluster), ("namespace", &filter.namespace), ("revision", &filter.revision)];
    let reviews: Vec<Review> = listed.reviews.into_iter().map(Review::from).collect();
    let page = ApprovalsPage {
        frame,
        notices: Notices::new(&visitor, &reviews, &filter.decided).await?,
        reviews,
        back: links::to(&links::to("/approvals", &values), &[("page", &filter.page)]),
        next_page: links::next_page("/approvals", &values, &listed.next_page_token),
        filter,
    };
    Ok(render(&page))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Verdict {
    cluster: String,
    revision: String,
    check: String,
    action: String,
    reason: String,
    back: String,
}

pub async fn decide(visitor: Visitor, Form(verdict): Form<Verdict>) -> Result {
    let back = links::within_console(&verdict.back);
    if let Err(status) = give(&visitor, &verdict).await {
        return Err(Failure::from(status).of_verdict(verdict.reason, back));
    }
    let decided = format!("{}/{}/{}", verdict.cluster, verdict.revision, verdict.check);
    Ok(Redirect::to(&links::to(&back, &[("decided", &decided)])).into_response())
}

async fn give(visitor: &Visitor, verdict: &Verdict) -> std::result::Result<(), Status> {
    let action = match verdict.action.to_lowercase().as_str() {
        "approve" => pb::Action::Approve,
        "reject" => pb::Action::Reject,
        "retry" => pb::Action::Retry,
        _ => return Err(Status::invalid_argument("action: give approve, reject or retry")),
    };
    if verdict.revision.is_empty() {
        return Err(Status::invalid_argument("revision: give the id of one"));
    }
    let request = visitor.request(pb::DecideRequest {
        cluster: verdict.cluster.clone(),
        action: action.into(),
        check: verdict.check.clone(),
        revision_id: verdict.revision.clone(),
        // Browsers end the lines of a form with CR LF.
        reason: verdict.reason.trim().replace("\r\n", "\n"),
        ..Default::default()
    });
    visitor.services().decide(request).await.map(drop)
}
