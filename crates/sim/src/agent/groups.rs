//! The effects on Auto Scaling groups, carried out in the same order of calls as in the agent.

use std::time::Duration;

use slipway_core::autoscale::{Outcome, Poll, Reap, Reaping, Resize};
use slipway_core::cloud::{CloudError, Look, ScalingGroup};
use slipway_core::fleet::Pauses;
use slipway_core::ids::ScalingGroupName;
use slipway_core::time::backoff;

use super::nodes;
use super::process::{Call, Process};
use crate::journal::Actor;
use crate::world::World;

pub fn read(world: &mut World, group: &ScalingGroupName) -> Option<ScalingGroup> {
    world.aws.groups().get(group.as_str())?.read(&mut world.env)
}

/// Asks until AWS answers.
pub async fn look(process: &Process, group: &ScalingGroupName) -> Look {
    let mut failures = 0;
    loop {
        let asked_at = process.instant();
        if let Ok(found) = process.aws(Call::Read, |world| Ok(read(world, group))).await {
            return Look::new(group.clone(), asked_at, found);
        }
        process.sleep(backoff(Duration::from_millis(250), Duration::from_secs(60), failures)).await;
        failures += 1;
    }
}

pub async fn poll(process: &Process, poll: Poll) -> Outcome {
    let asked_at = process.instant();
    let describe = |world: &mut World| {
        Ok(Vec::from_iter(
            poll.groups.iter().map(|name| Look::new(name.clone(), asked_at, read(world, name))),
        ))
    };
    let looks = match process.aws(Call::Read, describe).await {
        Ok(looks) => looks,
        Err(error) => return Outcome::PollFailed(error),
    };
    let mut failures = Vec::new();
    for look in &looks {
        let is_short = look.found.as_ref().is_some_and(|group| group.desired > group.live_units());
        if !is_short {
            continue;
        }
        let Some(since) = poll.short_since.get(&look.group) else { continue };
        let activities = |world: &mut World| {
            Ok(world.aws.groups().get(look.group.as_str()).and_then(|group| group.failure_since(*since)))
        };
        if let Ok(Some(failure)) = process.aws(Call::Read, activities).await {
            failures.push((look.group.clone(), failure));
        }
    }
    Outcome::Polled { looks, failures }
}

/// This read also stands in for the agent's check of its Lease: both fail while the API server is down.
pub async fn pauses(process: &Process) -> Result<Pauses, String> {
    process.kube(Call::Read, |_| Ok(())).await?;
    Ok(process.pauses())
}

pub async fn set_desired(process: &Process, group: &str, to: u32) -> Result<(), CloudError> {
    process.aws(Call::Write, |world| world.aws.set_desired(group, to, Actor::Slipway, &mut world.env)).await
}

pub async fn terminate(process: &Process, instance: &str, decrement: bool) -> Result<(), CloudError> {
    process.aws(Call::Write, |world| process.planted.terminate(world, instance, decrement)).await
}

pub async fn resize(process: &Process, resize: Resize) -> Outcome {
    match check_and_resize(process, &resize).await {
        Ok(group) => {
            let look = Look::new(resize.group.clone(), process.instant(), Some(group));
            Outcome::Resized { resize, look, error: None }
        }
        Err(error) => {
            process.sleep(resize.pause_after_error).await;
            Outcome::Resized { look: look(process, &resize.group).await, resize, error: Some(error) }
        }
    }
}

async fn check_and_resize(process: &Process, resize: &Resize) -> Result<ScalingGroup, CloudError> {
    let _group_lock = process.lock(resize.group.as_str()).await;
    let live = process.aws(Call::Read, |world| Ok(read(world, &resize.group)));
    let (live, pauses) = futures::future::join(live, pauses(process)).await;
    let resized = resize.check(live?, &pauses.map_err(CloudError::Unknown)?)?;
    set_desired(process, resize.group.as_str(), resize.to).await?;
    Ok(resized)
}

pub async fn reap(process: &Process, reap: Reap) -> Outcome {
    let _group_lock = process.lock(reap.group.as_str()).await;
    let has_registered = check_and_reap(process, &reap).await == Some(Reaping::HasRegistered);
    Outcome::Reaped { look: look(process, &reap.group).await, reap, has_registered }
}

async fn check_and_reap(process: &Process, reap: &Reap) -> Option<Reaping> {
    let look = look(process, &reap.group).await;
    let pauses = pauses(process).await.ok()?;
    let nodes = nodes::of_instance(process, reap.instance.as_str()).await.ok()?;
    let reaping = reap.check(look.found.as_ref(), &nodes, &pauses);
    if let Reaping::Terminate { raise_desired_to, decrement } = reaping {
        if !process.is_view_fresh() {
            return None;
        }
        if let Some(to) = raise_desired_to {
            set_desired(process, reap.group.as_str(), to).await.ok()?;
        }
        terminate(process, reap.instance.as_str(), decrement).await.ok()?;
    }
    Some(reaping)
}
