//! What stands above the revisions on a page that takes verdicts.

use std::collections::BTreeSet;

use slipway_api::pb::{self, fleet_service_server::FleetService, run_service_server::RunService};
use slipway_core::gate::Revision;

use super::failure::Result;
use super::links;
use super::review::{Review, run_badge};
use super::session::Visitor;
use super::wording::Badge;

pub struct Notices {
    pub receipt: Option<Receipt>,
    /// The clusters in which nothing would act on a verdict.
    pub leaderless: Vec<String>,
}

/// How a run stands after a verdict. It is read from the store, so that no address can make one up.
pub struct Receipt {
    pub check: String,
    pub badge: Badge,
    pub revision: String,
    pub link: String,
}

impl Notices {
    /// `decided` is `CLUSTER/REVISION/CHECK` of the verdict that has just been given, or empty.
    pub async fn new(visitor: &Visitor, reviews: &[Review], decided: &str) -> Result<Notices> {
        let receipt = receipt(visitor, decided).await;
        let mut clusters: BTreeSet<&str> = reviews.iter().map(|review| review.cluster.as_str()).collect();
        if receipt.is_some() {
            clusters.extend(decided.split('/').next());
        }
        let mut leaderless = Vec::new();
        for cluster in clusters {
            let request = visitor.request(pb::ListAgentsRequest {
                cluster: cluster.to_owned(),
                r#type: pb::AgentType::Scheduler.into(),
                page_size: u32::MAX,
                ..Default::default()
            });
            if !visitor
                .services()
                .list_agents(request)
                .await?
                .into_inner()
                .agents
                .iter()
                .any(pb::Agent::leads)
            {
                leaderless.push(cluster.to_owned());
            }
        }
        Ok(Notices { receipt, leaderless })
    }
}

/// The page is shown all the same if this cannot be told.
async fn receipt(visitor: &Visitor, decided: &str) -> Option<Receipt> {
    let (cluster, rest) = decided.split_once('/')?;
    let (id, check) = rest.split_once('/')?;
    let filter = pb::ListRevisionsRequest {
        cluster: cluster.to_owned(),
        revision_id: id.to_owned(),
        ..Default::default()
    };
    let mut found = visitor.services().list_revisions(visitor.request(filter)).await.ok()?.into_inner();
    let revision = Revision::from(found.revisions.pop()?);
    Some(Receipt {
        check: check.to_owned(),
        badge: run_badge(revision.runs.get(check)?),
        revision: revision.identity.to_string(),
        link: links::revision(cluster, &revision.id),
    })
}
