//! Carries out the tasks of one drain.

use std::pin::pin;

use futures::future::{Either, join_all, select};
use futures::lock::OwnedMutexGuard;
use slipway_core::autoscale::Outcome;
use slipway_core::cluster::{Name, Node};
use slipway_core::drain::{Drain, Eviction, Reply, Task};
use slipway_core::ids::ScalingGroupName;
use slipway_core::time::Timestamp;

use super::process::{Call, Process};
use super::{groups, nodes};
use crate::journal::{Actor, Entry};
use crate::world::World;

struct Worker<'a> {
    process: &'a Process,
    node: Name,
    /// Held from a read of the node's group until the drain next waits.
    group_lock: Option<OwnedMutexGuard<()>>,
}

pub async fn run(process: &Process, mut drain: Box<Drain>) -> Outcome {
    let mut worker = Worker { process, node: drain.node().name.clone(), group_lock: None };
    loop {
        if let Some(why) = process.call_offs.borrow_mut().remove(&worker.node) {
            drain.call_off(why);
        }
        if let Some(clearance) = process.clearances.borrow_mut().remove(&worker.node) {
            drain.clear(clearance);
        }
        let task = process.judge(|judge| drain.next(judge, process.is_view_fresh()));
        if let Task::Finish(ending) = task {
            return Outcome::Drained { drain, ending };
        }
        let reply = worker.perform(task, &drain).await.unwrap_or_else(Reply::Failed);
        drain.settle(process.planted.reply(reply), process.now());
    }
}

impl Worker<'_> {
    async fn perform(&mut self, task: Task, drain: &Drain) -> Result<Reply, String> {
        let (process, node, record) = (self.process, &drain.node().name, drain.record());
        Ok(match task {
            Task::ReadNode => {
                let read =
                    |world: &mut World| Ok(world.api.node(node).map(|node| Box::new(Node::clone(node))));
                Reply::Node(process.kube(Call::Read, read).await?)
            }
            Task::ReadPods => {
                let read = |world: &mut World| match world.api.hosts().get(node) {
                    Some(host) => Ok(host.pods.values().cloned().collect()),
                    None => Ok(world
                        .api
                        .pods()
                        .values()
                        .filter(|pod| pod.node.as_ref() == Some(node))
                        .cloned()
                        .collect()),
                };
                Reply::Pods(process.kube(Call::Read, read).await?)
            }
            Task::ReadGroup => self.read_group(&ScalingGroupName::new(&record.auto_scaling_group)).await,
            Task::ReadPauses => Reply::Pauses(groups::pauses(process).await?),
            Task::ReadNodesOfInstance => {
                Reply::NodesOfInstance(nodes::of_instance(process, &record.instance).await?)
            }
            Task::EditNode(change) => match nodes::edit(process, node, &change).await? {
                true => Reply::Edited(change),
                false => Reply::Failed("the node has gone".into()),
            },
            Task::ReleasePod(pod, edit) => Reply::PodReleased(nodes::edit_pod(process, &pod.uid, edit).await),
            Task::Evict(evictions) => {
                let results = join_all(evictions.iter().map(|eviction| evict(process, eviction))).await;
                Reply::Evicted(evictions.into_iter().map(|eviction| eviction.pod).zip(results).collect())
            }
            Task::RaiseDesired(to) => {
                let raised = groups::set_desired(process, &record.auto_scaling_group, to).await;
                raised.map_err(|error| error.to_string())?;
                Reply::DesiredRaised(to)
            }
            Task::Terminate => {
                let result = groups::terminate(process, &record.instance, drain.decrements()).await;
                Reply::Terminated(result, process.instant())
            }
            Task::Wait(until) => {
                self.group_lock = None;
                if until == Timestamp::MAX {
                    process.change().await;
                } else {
                    select(pin!(process.sleep_until(until)), pin!(process.change())).await;
                }
                Reply::Waited
            }
            unknown => Reply::Failed(format!("the simulator cannot carry out {unknown:?}")),
        })
    }

    /// AWS may not answer for long, and a drain that is called off must not wait for it.
    async fn read_group(&mut self, group: &ScalingGroupName) -> Reply {
        self.group_lock = None;
        let (process, node) = (self.process, &self.node);
        let read = async { (process.lock(group.as_str()).await, groups::look(process, group).await) };
        let called_off = async {
            while !process.call_offs.borrow().contains_key(node) {
                process.change().await;
            }
        };
        match select(pin!(read), pin!(called_off)).await {
            Either::Left(((lock, look), _)) => {
                self.group_lock = Some(lock);
                Reply::Group(Box::new(look))
            }
            Either::Right(_) => Reply::Waited,
        }
    }
}

async fn evict(process: &Process, eviction: &Eviction) -> Result<(), String> {
    let write = |world: &mut World| {
        if let Some(pod) = world.api.evict(&eviction.pod.uid, world.env.now)? {
            world.env.log(Entry::Evicted { pod, by: Actor::Slipway });
        }
        Ok(())
    };
    process.kube(Call::Write, write).await
}
