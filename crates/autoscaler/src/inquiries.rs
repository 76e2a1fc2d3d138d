//! The calls to AWS that are about no group's size: prices, catalogues, instances, the queue and hooks.

use std::time::Duration;

use anyhow::bail;
use slipway_agent::Agent;
use slipway_core::autoscale::{HookCompletion, Inquiry, Outcome, Reply};
use slipway_core::cloud::{Cloud, CloudError};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub async fn ask(cloud: &dyn Cloud, inquiry: Inquiry) -> anyhow::Result<Outcome> {
    Ok(Outcome::Answered(reply(cloud, inquiry).await?))
}

pub async fn reply(cloud: &dyn Cloud, inquiry: Inquiry) -> anyhow::Result<Reply> {
    Ok(match inquiry {
        Inquiry::Prices { market, types } => Reply::Prices(market, cloud.quotes(market, &types).await),
        Inquiry::Instances(ids) => Reply::Instances(cloud.instance_details(&ids).await),
        Inquiry::Catalogue(query) => {
            let catalogue = cloud.catalogue(&query).await;
            Reply::Catalogue(query, catalogue)
        }
        Inquiry::Tagged(groups) => Reply::Tagged(cloud.tagged_instances(&groups).await),
        unknown => bail!("the autoscaler cannot ask for {unknown:?}"),
    })
}

pub async fn receive(cloud: &dyn Cloud, queue: &str, after_failure: bool) -> Outcome {
    if after_failure {
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
    Outcome::Received(cloud.receive(queue).await)
}

/// A message that is left comes again, and a repeat does no harm.
pub async fn delete_messages(cloud: &dyn Cloud, queue: &str, receipts: &[String]) {
    let deletions = receipts.iter().map(|receipt| cloud.delete_message(queue, receipt));
    for result in futures::future::join_all(deletions).await {
        if let Err(error) = result {
            tracing::warn!("cannot delete a message from the interruption queue: {error}");
        }
    }
}

pub async fn complete_hook(agent: &Agent, cloud: &dyn Cloud, completion: HookCompletion) -> Outcome {
    let HookCompletion { group, instance, hook, .. } = &completion;
    let result = match may_end(agent, instance.as_str()).await {
        Ok(()) => cloud.complete_hook(group.as_str(), instance.as_str(), hook).await,
        Err(error) => Err(CloudError::Unknown(format!("{error:#}"))),
    };
    Outcome::HookCompleted { completion, result }
}

async fn may_end(agent: &Agent, instance: &str) -> anyhow::Result<()> {
    if crate::nodes::of_instance(agent, instance).await?.iter().any(|node| !node.anonymous) {
        bail!("the instance has a Node");
    }
    agent.confirm_lease().await
}
