//! Carries out the tasks of one drain.

use std::time::Instant;

use anyhow::{bail, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1 as k8s;
use serde_json::{Value, json};
use slipway_agent::kubernetes::{explain, has_code};
use slipway_agent::{Agent, Subject, sleep_until};
use slipway_api::trace::Span;
use slipway_core::autoscale::Outcome;
use slipway_core::drain::{Clearance, Drain, Eviction, Reply, Task};
use slipway_core::ids::ScalingGroupName;
use slipway_core::time::{Timestamp, Wake};
use tokio::sync::{OwnedMutexGuard, watch};

use crate::groups::Groups;
use crate::{nodes, pause, pods};

/// What the Engine has said to a drain since it began.
#[derive(Clone, Default)]
pub struct Directions {
    pub called_off: Option<String>,
    pub clearance: Clearance,
}

struct Worker<'a> {
    agent: &'a Agent,
    groups: &'a Groups,
    changes: watch::Receiver<u64>,
    directions: watch::Receiver<Directions>,
    /// The lock on the node's group.
    turn: Option<OwnedMutexGuard<()>>,
}

pub async fn run(
    agent: &Agent,
    groups: &Groups,
    mut drain: Box<Drain>,
    directions: watch::Receiver<Directions>,
) -> Outcome {
    let mut worker = Worker { agent, groups, changes: agent.changes.subscribe(), directions, turn: None };
    loop {
        worker.changes.mark_unchanged();
        let Directions { called_off, clearance } = worker.directions.borrow_and_update().clone();
        drain.clear(clearance);
        if let Some(why) = called_off {
            drain.call_off(why);
        }
        let is_view_fresh = agent.has_fresh_view();
        let task = agent.view(|view| drain.next(&view.judge, is_view_fresh));
        if let Task::Finish(ending) = task {
            return Outcome::Drained { drain, ending };
        }
        let reply = worker.perform(task, &drain).await;
        drain.settle(reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}"))), Timestamp::now());
    }
}

impl Worker<'_> {
    async fn perform(&mut self, task: Task, drain: &Drain) -> anyhow::Result<Reply> {
        let (agent, node, record) = (self.agent, drain.node(), drain.record());
        Ok(match task {
            Task::ReadNode => Reply::Node(agent.kube.live_node(node).await?.map(|(live, _)| Box::new(live))),
            Task::ReadPods => Reply::Pods(agent.kube.pods_on(&node.name).await?),
            Task::ReadGroup => self.read_group(&ScalingGroupName::new(&record.auto_scaling_group)).await,
            Task::ReadPauses => Reply::Pauses(pause::current(agent).await?),
            Task::ReadNodesOfInstance => {
                Reply::NodesOfInstance(nodes::of_instance(agent, &record.instance).await?)
            }
            Task::EditNode(change) => {
                ensure!(nodes::edit(agent, node, &change).await?, "the node has gone");
                Reply::Edited(change)
            }
            Task::ReleasePod(pod, edit) => {
                let result = pods::edit(agent, &pod, edit).await;
                if result.is_ok() {
                    let message = format!(
                        "released from its ReplicaSet, so that a successor starts before {} is drained",
                        node.name
                    );
                    agent.event(Subject::pod(&pod), false, "Surge", &message);
                }
                Reply::PodReleased(result.map_err(|error| format!("{error:#}")))
            }
            Task::Evict(evictions) => {
                if !evictions.is_empty() {
                    agent.confirm_lease().await?;
                }
                let results = join_all(evictions.iter().map(|eviction| evict(agent, drain, eviction))).await;
                Reply::Evicted(evictions.into_iter().map(|eviction| eviction.pod).zip(results).collect())
            }
            Task::RaiseDesired(to) => {
                agent.confirm_lease().await?;
                self.groups.cloud.set_desired(&record.auto_scaling_group, to).await?;
                Reply::DesiredRaised(to)
            }
            Task::Terminate => {
                agent.confirm_lease().await?;
                let span = Span::new("TerminateInstanceInAutoScalingGroup", Some(drain.trace()));
                let result = self.groups.cloud.terminate(&record.instance, drain.decrements()).await;
                span.with("instance", &record.instance).failed(result.as_ref().err()).emit();
                Reply::Terminated(result, Instant::now())
            }
            Task::Wait(until) => {
                self.turn = None;
                tokio::select! {
                    () = sleep_until(Wake(Some(until))) => {}
                    Ok(()) = self.changes.changed() => {}
                    Ok(()) = self.directions.changed() => {}
                }
                Reply::Waited
            }
            unknown => bail!("the autoscaler cannot carry out {unknown:?}"),
        })
    }

    /// AWS may not answer for long, and a drain that is called off must not wait for it.
    async fn read_group(&mut self, group: &ScalingGroupName) -> Reply {
        self.turn = None;
        let read = async { (self.groups.lock(group).await, self.groups.look(group).await) };
        tokio::select! {
            (turn, look) = read => {
                self.turn = Some(turn);
                Reply::Group(Box::new(look))
            }
            Ok(()) = self.directions.changed() => Reply::Waited,
        }
    }
}

/// The UID is a precondition, so that a StatefulSet's replacement of the same name is never hit.
async fn evict(agent: &Agent, drain: &Drain, eviction: &Eviction) -> Result<(), String> {
    let (pod, grace) = (&eviction.pod, eviction.grace.map(|grace| grace.as_secs().max(1)));
    let body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": &*pod.namespace},
        "deleteOptions": {"preconditions": {"uid": &*pod.uid}, "gracePeriodSeconds": grace},
    });
    let span = Span::new("evict", Some(drain.trace())).with("pod", pod);
    let pods = agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
    match pods.create_subresource::<_, Value>("eviction", &pod.name, &Default::default(), &body).await {
        Ok(_) => {
            span.emit();
            let message = format!("evicted to drain the node {}", drain.node().name);
            agent.event(Subject::pod(pod), false, "ScaleDown", &message);
            Ok(())
        }
        Err(error) if has_code(&error, 404) || has_code(&error, 409) => Ok(()),
        Err(error) => Err(format!("{:#}", explain(error))),
    }
}
