//! The Fleet page: every cluster at a glance.

use askama::Template;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use slipway_api::pb;

use super::cost::{self, Saving};
use super::failure::{Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::session::Visitor;
use super::wording::{Badge, Tone, Usd};

/// Leaves most of the connections to Postgres to others.
const CLUSTERS_AT_ONCE: usize = 4;
/// Further alerts are folded away.
const SHOWN_ALERTS: usize = 5;

#[derive(Template)]
#[template(path = "fleet.html")]
struct FleetPage {
    frame: Frame,
    clusters: Vec<Cluster>,
}

struct Cluster {
    name: String,
    badge: Badge,
    agents: Vec<Badge>,
    alerts: Vec<pb::Alert>,
    more_alerts: Vec<pb::Alert>,
    approvals: u32,
    held_pods: Option<u32>,
    nodes: Option<u32>,
    cost: Option<Usd>,
    saving: Saving,
}

pub async fn page(visitor: Visitor) -> Result {
    let frame = Frame::new(&visitor, Section::Fleet, "").await?;
    let calls = Vec::from_iter(frame.clusters.iter().map(|name| cost::health(&visitor, name)));
    let healths: Vec<_> = futures::stream::iter(calls).buffered(CLUSTERS_AT_ONCE).try_collect().await?;
    let summaries =
        frame.clusters.iter().zip(healths).map(|(name, health)| summarize(&visitor, name, health));
    let mut clusters = try_join_all(summaries).await?;
    clusters.sort_by_key(|cluster| cluster.badge.tone != Tone::Bad);
    Ok(render(&FleetPage { frame, clusters }))
}

async fn summarize(visitor: &Visitor, name: &str, mut health: pb::GetHealthResponse) -> Result<Cluster> {
    let bill = health.bill.as_ref();
    Ok(Cluster {
        name: name.to_owned(),
        badge: if health.healthy {
            Badge::new("In order", Tone::Good)
        } else {
            Badge::new("Needs attention", Tone::Bad)
        },
        agents: agents(&health.agents),
        approvals: health.approvals,
        held_pods: health.held_pods,
        nodes: bill.map(|bill| bill.groups.iter().map(|group| group.nodes).fold(0, u32::saturating_add)),
        cost: bill.map(|bill| Usd::new(cost::per_hour(bill), bill.modelled)),
        saving: Saving::of(visitor, name, bill).await?,
        more_alerts: health.alerts.split_off(health.alerts.len().min(SHOWN_ALERTS)),
        alerts: health.alerts,
    })
}

/// One for each type of agent that has ever connected.
fn agents(agents: &[pb::Agent]) -> Vec<Badge> {
    let badge = |replicas: &[pb::Agent]| {
        let name = replicas[0].r#type().name();
        if replicas.iter().any(pb::Agent::leads) {
            Badge::new(name.to_string(), Tone::Plain)
        } else {
            Badge::new(format!("{name}: no leader"), Tone::Bad)
        }
    };
    agents.chunk_by(|a, b| a.r#type == b.r#type).map(badge).collect()
}
