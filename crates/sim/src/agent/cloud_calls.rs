//! The calls to AWS that are about no group's size: prices, catalogues, instances, the queue and hooks.

use std::time::Duration;

use slipway_core::autoscale::{HookCompletion, Inquiry, Outcome, Reply};
use slipway_core::cloud::{CloudError, InstanceDetails};

use super::process::{Call, Process};
use crate::world::World;

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);

pub async fn inquire(process: &Process, inquiry: Inquiry) -> Option<Outcome> {
    let reply = match inquiry {
        Inquiry::Prices { market, .. } => {
            Reply::Prices(market, Ok(process.world.borrow().aws.quotes(market)))
        }
        Inquiry::Instances(ids) => {
            let describe = |world: &mut World| {
                let details = |id: &String| {
                    Some(InstanceDetails::new(id.clone(), world.aws.instance(id)?.pool.market(), None))
                };
                Ok(ids.iter().filter_map(details).collect())
            };
            Reply::Instances(process.aws(Call::Read, describe).await)
        }
        Inquiry::Catalogue(query) => {
            let catalogue = process.aws(Call::Read, |world| world.aws.catalogue(&query.group)).await;
            Reply::Catalogue(query, catalogue)
        }
        Inquiry::Tagged(groups) => Reply::Tagged(
            process.aws(Call::Read, |world| Ok(world.aws.tagged_instances(&groups, world.env.now))).await,
        ),
        _ => return None,
    };
    Some(Outcome::Answered(reply))
}

pub async fn receive(process: &Process) -> Outcome {
    let result = process.aws(Call::Read, |world| Ok(world.aws.queue().receive(world.env.now))).await;
    if result.is_err() {
        process.sleep(PAUSE_AFTER_ERROR).await;
    }
    Outcome::Received(result)
}

/// A failure is ignored, since a message that is not deleted is only delivered again.
pub async fn delete_messages(process: &Process, receipts: Vec<String>) {
    for receipt in receipts {
        let delete = |world: &mut World| {
            world.aws.queue().delete(&receipt);
            Ok(())
        };
        process.aws(Call::Write, delete).await.ok();
    }
}

pub async fn complete_hook(process: &Process, completion: HookCompletion) -> Outcome {
    let complete = |world: &mut World| {
        let id = completion.instance.as_str();
        let group =
            world.aws.group_of(id).ok_or_else(|| CloudError::Refused("there is no such action".into()))?;
        group.complete_hook(id, &mut world.env);
        Ok(())
    };
    let result = process.aws(Call::Write, complete).await;
    Outcome::HookCompleted { completion, result }
}
