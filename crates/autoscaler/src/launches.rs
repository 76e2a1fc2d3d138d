//! The calls that launch a fleet's instances, and that attach or end them.

use slipway_agent::Agent;
use slipway_api::trace::Span;
use slipway_core::autoscale::{Abandon, Abandoning, Attach, FleetLaunch, Outcome};
use slipway_core::cloud::{Cloud, CloudError, FleetReply};

use crate::groups::Groups;
use crate::{nodes, pause};

fn not_sent(error: &anyhow::Error) -> CloudError {
    CloudError::Unknown(format!("{error:#}"))
}

pub async fn launch(agent: &Agent, cloud: &dyn Cloud, launch: Box<FleetLaunch>) -> Outcome {
    let result = create_fleet(agent, cloud, &launch).await;
    if let Err(error) = &result {
        tracing::warn!(group = %launch.node_group, "cannot launch: {error}");
    }
    Outcome::Launched { launch, result }
}

async fn create_fleet(
    agent: &Agent,
    cloud: &dyn Cloud,
    launch: &FleetLaunch,
) -> Result<FleetReply, CloudError> {
    let (lease, pauses) = tokio::join!(agent.confirm_lease(), pause::current(agent));
    if lease.and(pauses).map_err(|error| not_sent(&error))?.covers(launch.node_group.as_str()) {
        return Err(CloudError::Unknown("the group has been paused".into()));
    }
    let selection = &launch.request.selection;
    let span = Span::new("CreateFleet", launch.trace)
        .with("group", launch.group.as_str())
        .with("instanceType", selection.planned_type())
        .with("zone", selection.zone.as_str())
        .with("market", selection.market.as_str())
        .with("count", launch.request.count);
    let reply = cloud.launch(&launch.request).await;
    span.failed(reply.as_ref().err()).emit();
    reply
}

pub async fn attach(agent: &Agent, groups: &Groups, attach: Attach) -> Outcome {
    let result = check_and_attach(agent, groups, &attach).await;
    if let Err(error) = &result {
        tracing::warn!(group = %attach.group, "cannot attach {}: {error}", attach.instances.join(", "));
    }
    Outcome::Attached { attach, result }
}

async fn check_and_attach(agent: &Agent, groups: &Groups, attach: &Attach) -> Result<(), CloudError> {
    let _turn = groups.lock(&attach.group).await;
    let (live, lease) = tokio::join!(groups.cloud.refresh(attach.group.as_str()), agent.confirm_lease());
    lease.map_err(|error| not_sent(&error))?;
    // A read that is refused says nothing of the instances.
    let live = live.map_err(|error| CloudError::Unknown(error.to_string()))?;
    let instances = attach.check(live.as_ref())?;
    if instances.is_empty() { Ok(()) } else { groups.cloud.attach(attach.group.as_str(), &instances).await }
}

pub async fn abandon(agent: &Agent, cloud: &dyn Cloud, abandon: Abandon) -> Outcome {
    let verdict = check_and_abandon(agent, cloud, &abandon).await;
    if let Err(error) = &verdict {
        tracing::warn!(instance = %abandon.instance, "cannot terminate: {error:#}");
    }
    Outcome::Abandoned { abandon, verdict: verdict.ok() }
}

async fn check_and_abandon(
    agent: &Agent,
    cloud: &dyn Cloud,
    abandon: &Abandon,
) -> anyhow::Result<Abandoning> {
    let id = abandon.instance.as_str();
    let groups = cloud.groups_of(&[id.to_owned()]).await?;
    let pauses = pause::current(agent).await?;
    let verdict = abandon.check(&groups, &nodes::of_instance(agent, id).await?, &pauses);
    if verdict == Abandoning::Terminate {
        agent.confirm_lease().await?;
        anyhow::ensure!(agent.has_fresh_view(), "the view of the cluster has gone stale");
        cloud.terminate_unattached(id).await?;
    }
    Ok(verdict)
}

/// The next sweep finds a tag that is left.
pub async fn untag(cloud: &dyn Cloud, instances: &[String]) {
    if let Err(error) = cloud.untag(instances).await {
        tracing::warn!("cannot take the tag off instances that have been attached: {error}");
    }
}
