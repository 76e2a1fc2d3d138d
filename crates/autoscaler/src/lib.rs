//! The autoscaler agent. It drives `core`'s Engine, which makes every decision, and carries out its
//! effects on Kubernetes and AWS.

mod bill;
mod capacity;
pub mod census;
mod control;
mod decisions;
mod drain;
mod execute;
mod groups;
mod inquiries;
mod launches;
mod memory;
mod metrics;
mod nodes;
pub mod pause;
mod pods;
mod requests;
mod sources;
mod status;

use std::sync::Arc;
use std::time::Duration;

use slipway_agent::Agent;
use slipway_agent::index::Table;
use slipway_core::autoscale::Poll;
use slipway_core::cloud::{Cloud, TagFilter};
use slipway_core::import::ListedGroup;
use tokio::sync::watch;

pub struct Options {
    /// A ConfigMap in the agent's namespace that lists groups.
    pub configmap: Option<String>,
    pub nodes: Vec<ListedGroup>,
    /// Empty turns discovery off.
    pub discovery: TagFilter,
    /// How often AWS and the sources are read while nothing is in flight.
    pub scan_interval: Duration,
}

pub use memory::groups_with_launches;
pub use metrics::Metrics;

pub async fn run(
    agent: Arc<Agent>,
    cloud: Arc<dyn Cloud>,
    options: Options,
    metrics: Metrics,
    ready: watch::Sender<bool>,
) -> anyhow::Result<()> {
    run_with_queue(agent, cloud, options, None, metrics, ready).await
}

/// `queue` is the URL of the SQS queue on which AWS announces interruptions.
pub async fn run_with_queue(
    agent: Arc<Agent>,
    cloud: Arc<dyn Cloud>,
    options: Options,
    queue: Option<String>,
    metrics: Metrics,
    ready: watch::Sender<bool>,
) -> anyhow::Result<()> {
    let lead = || async {
        let (pauses, known_pauses) = watch::channel(None);
        tokio::select! {
            result = control::run(&agent, cloud.clone(), queue.as_deref(), options.scan_interval, &metrics, known_pauses) => result,
            never = sources::publish(&agent, &*cloud, &options) => match never {},
            never = pause::follow(&agent, pauses) => match never {},
        }
    };
    // Credentials and instance types are fetched while the cluster is listed, so that a new leader has them.
    let warm_up = async {
        let groups = || agent.view(|view| Poll::of(&view.desired.config).groups);
        agent.wait_until(|| !groups().is_empty()).await;
        cloud.describe(&Vec::from_iter(groups().iter().map(ToString::to_string))).await.ok();
        std::future::pending().await
    };
    tokio::select! {
        result = agent.run(Table::ALL, &ready, lead) => result,
        result = warm_up => result,
        never = agent.follow_bypass() => match never {},
    }
}
