//! Carries out the Engine's effects, each in a task of its own, so that no group waits for another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use slipway_agent::Agent;
use slipway_core::autoscale::{Effect, Outcome, Poll};
use slipway_core::cloud::Cloud;
use slipway_core::cluster::Name;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::drain::Directions;
use crate::groups::Groups;
use crate::memory::Store;
use crate::{decisions, drain, inquiries, launches, nodes, pods};

/// Dropping it ends all of its tasks.
pub struct Executor {
    agent: Arc<Agent>,
    groups: Arc<Groups>,
    store: Arc<Store>,
    queue: Option<Arc<str>>,
    effects: JoinSet<anyhow::Result<Outcome>>,
    /// Work whose result the Engine does not need.
    errands: JoinSet<()>,
    /// By node, the means to direct each drain.
    drains: HashMap<Name, watch::Sender<Directions>>,
    /// When the last poll ended. `None` while one is under way.
    polled_at: Option<Instant>,
}

fn as_text<T>(result: anyhow::Result<T>) -> Result<(), String> {
    result.map(drop).map_err(|error| format!("{error:#}"))
}

impl Executor {
    pub fn new(agent: Arc<Agent>, cloud: Arc<dyn Cloud>, store: Arc<Store>, queue: Option<&str>) -> Executor {
        Executor {
            groups: Arc::new(Groups::new(cloud)),
            agent,
            store,
            effects: JoinSet::new(),
            errands: JoinSet::new(),
            queue: queue.map(Arc::from),
            drains: HashMap::new(),
            polled_at: Some(Instant::now()),
        }
    }

    fn spawn(&mut self, work: impl Future<Output = Outcome> + Send + 'static) {
        self.effects.spawn(async move { Ok(work.await) });
    }

    pub fn start(&mut self, effects: Vec<Effect>) -> anyhow::Result<()> {
        for effect in effects {
            self.start_one(effect)?;
        }
        Ok(())
    }

    fn start_one(&mut self, effect: Effect) -> anyhow::Result<()> {
        let (agent, groups) = (self.agent.clone(), self.groups.clone());
        match effect {
            Effect::Record(decision) => decisions::record(&agent, *decision),
            Effect::Save(memory) => {
                let store = self.store.clone();
                self.spawn(async move { Outcome::Saved(as_text(store.save(&memory).await)) });
            }
            Effect::Resize(resize) => {
                self.spawn(async move { groups.resize(&agent, resize).await });
            }
            Effect::Reap(reap) => {
                self.spawn(async move { groups.reap(&agent, reap).await });
            }
            Effect::Launch(launch) => {
                self.spawn(async move { launches::launch(&agent, &*groups.cloud, launch).await });
            }
            Effect::Attach(attach) => {
                self.spawn(async move { launches::attach(&agent, &groups, attach).await })
            }
            Effect::Abandon(abandon) => {
                self.spawn(async move { launches::abandon(&agent, &*groups.cloud, abandon).await });
            }
            Effect::Untag(instances) => {
                self.errand(|_, cloud| async move { launches::untag(&*cloud, &instances).await });
            }
            Effect::Nominate(nominations) => {
                self.spawn(
                    async move { Outcome::Nominated(as_text(pods::nominate(&agent, nominations).await)) },
                );
            }
            Effect::Drain(drain) => {
                let (director, directions) = watch::channel(Directions::default());
                self.drains.retain(|_, director| !director.is_closed());
                self.drains.insert(drain.node().name.clone(), director);
                self.spawn(async move { drain::run(&agent, &groups, drain, directions).await });
            }
            Effect::CallOff { node, why } => {
                if let Some(director) = self.drains.get(&node) {
                    director.send_modify(|directions| directions.called_off = Some(why));
                }
            }
            Effect::Clear { node, clearance } => {
                if let Some(director) = self.drains.get(&node) {
                    director.send_modify(|directions| directions.clearance = clearance);
                }
            }
            Effect::EditNode { node, change } => {
                self.spawn(async move {
                    let result = as_text(nodes::edit(&agent, &node, &change).await);
                    Outcome::NodeEdited { node: node.name.clone(), change, result }
                });
            }
            Effect::DeleteNode(node) => {
                self.spawn(async move {
                    let result = as_text(nodes::delete(&agent, &node).await);
                    Outcome::NodeDeleted { node: node.name.clone(), result }
                });
            }
            Effect::EditPod { pod, edit } => self.spawn(async move {
                let result = as_text(pods::edit(&agent, &pod, edit).await);
                Outcome::PodEdited { pod: pod.uid.clone(), result }
            }),
            Effect::Inquire(inquiry) => {
                self.effects.spawn(async move { inquiries::ask(&*groups.cloud, inquiry).await });
            }
            Effect::DeleteMessages(receipts) => {
                if let Some(queue) = self.queue.clone() {
                    self.errand(|_, cloud| async move {
                        inquiries::delete_messages(&*cloud, &queue, &receipts).await
                    });
                }
            }
            Effect::CompleteHook(completion) => {
                self.spawn(async move { inquiries::complete_hook(&agent, &*groups.cloud, completion).await });
            }
            unknown => bail!("the autoscaler cannot carry out {unknown:?}"),
        }
        Ok(())
    }

    pub fn errand<F>(&mut self, work: impl FnOnce(Arc<Agent>, Arc<dyn Cloud>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while self.errands.try_join_next().is_some() {}
        self.errands.spawn(work(self.agent.clone(), self.groups.cloud.clone()));
    }

    pub fn poll(&mut self, poll: Poll) {
        let groups = self.groups.clone();
        self.polled_at = None;
        self.spawn(async move { groups.poll(poll).await });
    }

    /// Reads the interruption queue, if there is one. Each read that ends starts the next.
    pub fn receive(&mut self, after_failure: bool) {
        let Some(queue) = self.queue.clone() else { return };
        let cloud = self.groups.cloud.clone();
        self.spawn(async move { inquiries::receive(&*cloud, &queue, after_failure).await });
    }

    /// Resolves `pause` after the end of the last poll, and never without a pause or during a poll.
    pub fn next_poll(&self, pause: Option<Duration>) -> impl Future<Output = ()> + use<> {
        let polled_at = self.polled_at;
        async move {
            match (polled_at, pause) {
                (Some(polled_at), Some(pause)) => tokio::time::sleep_until(polled_at + pause).await,
                _ => std::future::pending().await,
            }
        }
    }

    /// Waits for the next effect to end. An error means that its task has panicked, or was given an inquiry
    /// that it does not know.
    pub async fn outcome(&mut self) -> anyhow::Result<Outcome> {
        match self.effects.join_next().await {
            Some(outcome) => Ok(self.note(outcome??)),
            None => std::future::pending().await,
        }
    }

    pub fn ready_outcome(&mut self) -> anyhow::Result<Option<Outcome>> {
        let outcome = self.effects.try_join_next().transpose()?.transpose()?;
        Ok(outcome.map(|outcome| self.note(outcome)))
    }

    fn note(&mut self, outcome: Outcome) -> Outcome {
        match &outcome {
            Outcome::Polled { .. } | Outcome::PollFailed(_) => self.polled_at = Some(Instant::now()),
            Outcome::Received(result) => self.receive(result.is_err()),
            Outcome::NodeEdited { node, result: Err(error), .. }
            | Outcome::NodeDeleted { node, result: Err(error) } => {
                tracing::warn!(%node, "cannot write to the node: {error}");
            }
            _ => {}
        }
        outcome
    }
}
