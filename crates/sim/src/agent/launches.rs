//! A fleet's effects, carried out in the same order of calls as in the agent.

use slipway_core::autoscale::{Abandon, Abandoning, Attach, FleetLaunch, Outcome};
use slipway_core::cloud::{CloudError, FleetReply};

use super::process::{Call, Process};
use super::{groups, nodes};
use crate::world::World;

pub async fn launch(process: &Process, launch: Box<FleetLaunch>) -> Outcome {
    Outcome::Launched { result: create_fleet(process, &launch).await, launch }
}

async fn create_fleet(process: &Process, launch: &FleetLaunch) -> Result<FleetReply, CloudError> {
    if groups::pauses(process).await.map_err(CloudError::Unknown)?.covers(launch.node_group.as_str()) {
        return Err(CloudError::Unknown("the group has been paused".into()));
    }
    process.aws(Call::Write, |world| world.aws.create_fleet(&launch.request, &mut world.env)).await
}

pub async fn attach(process: &Process, attach: Attach) -> Outcome {
    Outcome::Attached { result: check_and_attach(process, &attach).await, attach }
}

async fn check_and_attach(process: &Process, attach: &Attach) -> Result<(), CloudError> {
    let _group_lock = process.lock(attach.group.as_str()).await;
    let live = process.aws(Call::Read, |world| Ok(groups::read(world, &attach.group)));
    let (live, lease) = futures::future::join(live, groups::pauses(process)).await;
    lease.map_err(CloudError::Unknown)?;
    let instances = attach.check(live?.as_ref())?;
    if instances.is_empty() {
        return Ok(());
    }
    process
        .aws(Call::Write, |world| world.aws.attach(attach.group.as_str(), &instances, &mut world.env))
        .await
}

pub async fn abandon(process: &Process, abandon: Abandon) -> Outcome {
    Outcome::Abandoned { verdict: check_and_abandon(process, &abandon).await, abandon }
}

async fn check_and_abandon(process: &Process, abandon: &Abandon) -> Option<Abandoning> {
    let id = abandon.instance.as_str();
    let groups_of = |world: &mut World| {
        let attached = world.aws.instance(id).filter(|instance| instance.is_attached());
        Ok(Vec::from_iter(attached.map(|instance| instance.pool.name.clone())))
    };
    let groups = process.aws(Call::Read, groups_of).await.ok()?;
    let pauses = groups::pauses(process).await.ok()?;
    let verdict = abandon.check(&groups, &nodes::of_instance(process, id).await.ok()?, &pauses);
    if verdict == Abandoning::Terminate {
        if !process.is_view_fresh() {
            return None;
        }
        process.aws(Call::Write, |world| world.aws.terminate_instance(id, &mut world.env)).await.ok()?;
    }
    Some(verdict)
}

pub async fn untag(process: &Process, instances: Vec<String>) {
    let untag = |world: &mut World| {
        world.aws.untag(&instances);
        Ok(())
    };
    process.aws(Call::Write, untag).await.ok();
}
