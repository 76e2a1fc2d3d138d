//! Revisions, with what a person needs in order to give a verdict on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value as Json;
use slipway_api::json::number;
use slipway_api::{pb, timeline};
use slipway_core::gate::{Action, Revision, Run, RunRole};
use slipway_core::spec::{Key, Kind};

use super::verdicts::{no_such_revision, permit, require_role};
use crate::App;
use crate::access::Caller;
use crate::error::Result;
use crate::page::Page;
use crate::store::{Store, check_spec};

pub async fn list(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListReviewsRequest,
) -> Result<pb::ListReviewsResponse> {
    let clusters = match request.cluster.as_str() {
        "" => caller.token.clusters.clone(),
        named => vec![caller.cluster(named)?],
    };
    let page = Page::new(request.page_size, &request.page_token)?;
    let mut reviewer = Reviewer::new(&app.store, &caller);
    let mut reviews = Vec::new();
    for key in app.store.revisions_to_review(&clusters, &request, &page).await? {
        if let Some(revision) = app.store.revision(&key.cluster, &key.id).await? {
            reviews.push((key.serial, reviewer.review(&key.cluster, &revision).await?));
        }
    }
    let (reviews, next_page_token) = page.cut(reviews);
    Ok(pb::ListReviewsResponse { reviews, next_page_token })
}

pub async fn describe(
    app: Arc<App>,
    caller: Caller,
    request: pb::DescribeRevisionRequest,
) -> Result<pb::DescribeRevisionResponse> {
    let (store, cluster) = (&app.store, caller.cluster(&request.cluster)?);
    let revision = store.revision(&cluster, &request.revision_id).await?;
    let revision = revision.ok_or_else(|| no_such_revision(&request.revision_id))?;
    Ok(pb::DescribeRevisionResponse {
        review: Some(Reviewer::new(store, &caller).review(&cluster, &revision).await?),
        timeline: steps(store, &cluster, &revision).await?,
        attempts: store.attempts(&cluster, &revision).await?,
        elsewhere: store.elsewhere(&caller.token.clusters, &revision).await?,
        trace_id: revision.trace_id(),
    })
}

async fn steps(store: &Store, cluster: &str, revision: &Revision) -> Result<Vec<pb::Interval>> {
    let mut steps = Vec::new();
    if revision.runs.values().any(|run| run.role == RunRole::Required) {
        steps.push(timeline::of_hold(
            revision,
            if revision.awaits_release() { None } else { revision.released_at },
        ));
    }
    steps.extend(timeline::of_runs(revision));
    let filter = pb::ListDecisionsRequest {
        cluster: cluster.to_owned(),
        trace_id: revision.trace_id(),
        ..Default::default()
    };
    let (decisions, _) = store.decisions(&filter, &Page::longest()).await?;
    steps.extend(timeline::of_decisions(&decisions));
    Ok(steps)
}

struct Reviewer<'a> {
    store: &'a Store,
    caller: &'a Caller,
    /// The Checks that have been looked up, since most revisions have the same ones.
    specs: BTreeMap<Key, Option<Json>>,
}

impl<'a> Reviewer<'a> {
    fn new(store: &'a Store, caller: &'a Caller) -> Reviewer<'a> {
        Reviewer { store, caller, specs: BTreeMap::new() }
    }

    async fn review(&mut self, cluster: &str, revision: &Revision) -> Result<pb::Review> {
        let partners = self.store.partners(cluster, revision).await?;
        let mut checks = BTreeMap::new();
        for run in revision.runs.values() {
            let key = Key { cluster: cluster.to_owned(), kind: Kind::Check, name: run.check.clone() };
            if !self.specs.contains_key(&key) {
                let spec = self.store.resource(&key).await?.map(|row| row.spec);
                self.specs.insert(key.clone(), spec);
            }
            let mut review = review_run(self.caller, &key, self.specs[&key].as_ref(), run);
            let sharing = partners.iter().filter(|partner| partner.check_name == run.check);
            review.shared_with = sharing.map(|partner| partner.workload.clone()).collect();
            review.shared_with.dedup();
            checks.insert(run.check.clone(), review);
        }
        let mut ids: Vec<&str> = partners.iter().map(|partner| partner.id.as_str()).collect();
        ids.push(&revision.id);
        let successor = self.store.successor(cluster, revision).await?;
        let last_release = self.store.last_release(cluster, revision).await?;
        Ok(pb::Review {
            cluster: cluster.to_owned(),
            revision: Some(revision.into()),
            last_release: last_release.as_ref().map(Into::into),
            checks,
            verdicts: self.store.verdicts(cluster, &ids).await?,
            successor: successor.as_ref().map(Into::into),
        })
    }
}

/// Asks the rules that `Decide` keeps to, so that it offers nothing that would be refused.
fn review_run(caller: &Caller, key: &Key, json: Option<&Json>, run: &Run) -> pb::CheckReview {
    let spec = json.and_then(check_spec);
    let awaited: &[Action] = if run.state.has_failed() {
        &[Action::Retry]
    } else if run.state.is_open() && spec.as_ref().is_some_and(|spec| spec.external.is_some()) {
        &[Action::Approve, Action::Reject]
    } else {
        &[]
    };
    let r#type = spec.map(|spec| spec.type_name().to_owned()).unwrap_or_default();
    let mut review = pb::CheckReview { r#type, ..Default::default() };
    for &action in awaited {
        match require_role(caller, action).and_then(|()| permit(caller, action, key, json, Some(run.state))) {
            Ok(()) => review.actions.push(number("Action", action.as_str())),
            Err(refusal) => review.refusal = refusal.to_string(),
        }
    }
    review
}
