//! Carries out the Engine's effects side by side, on virtual time.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use futures::executor::LocalPool;
use futures::task::LocalSpawnExt;
use slipway_core::autoscale::{Effect, FleetLaunch, Outcome, Poll};
use slipway_core::decision::{Action, Decision, Subject};
use slipway_core::fleet::Memory;

use super::process::{Call, Process};
use super::{cloud_calls, drain, groups, launches, nodes};
use crate::fault::{Milestone, Outage};
use crate::journal::Entry;
use crate::world::World;

/// Dropping it ends all of its tasks, wherever they are.
pub struct Executor {
    process: Rc<Process>,
    tasks: LocalPool,
    outcomes: Rc<RefCell<VecDeque<Outcome>>>,
    /// The last decision on each subject, so that repeats can be left out of the timeline.
    said: BTreeMap<Subject, (Action, String)>,
}

impl Executor {
    pub fn new(process: Rc<Process>) -> Executor {
        Executor { process, tasks: LocalPool::new(), outcomes: Rc::default(), said: BTreeMap::new() }
    }

    /// Runs the tasks as far as they get at this moment.
    pub fn next_outcome(&mut self) -> Option<Outcome> {
        self.tasks.run_until_stalled();
        self.outcomes.borrow_mut().pop_front()
    }

    fn log(&self, entry: Entry) {
        self.process.world.borrow_mut().env.log(entry);
    }

    fn spawn<T: Into<Option<Outcome>>>(&self, work: impl AsyncFnOnce(&Process) -> T + 'static) {
        let (process, outcomes) = (self.process.clone(), self.outcomes.clone());
        let task = async move {
            let outcome = work(&process).await.into();
            outcomes.borrow_mut().extend(outcome);
        };
        self.tasks.spawner().spawn_local(task).expect("the pool is alive");
    }

    pub fn poll(&self, poll: Poll) {
        self.spawn(async |process| groups::poll(process, poll).await);
    }

    pub fn receive(&self) {
        self.spawn(async |process| cloud_calls::receive(process).await);
    }

    pub fn start(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Launch(_) => self.process.reach(Milestone::Launch),
                Effect::Attach(_) => self.process.reach(Milestone::Attachment),
                _ => {}
            }
            if !matches!(effect, Effect::Record(_)) && !self.process.survives() {
                return;
            }
            self.start_one(effect);
        }
    }

    fn start_one(&mut self, effect: Effect) {
        match effect {
            Effect::Record(decision) => self.record(decision),
            Effect::Save(memory) => self.spawn(async |process| Outcome::Saved(save(process, memory).await)),
            Effect::Resize(resize) => {
                if resize.to > resize.from && !self.is_request_saved(resize.group.as_str()) {
                    self.log(Entry::Breach(format!(
                        "{} grows before the memory of it is saved",
                        resize.group
                    )));
                }
                self.spawn(async |process| groups::resize(process, resize).await);
            }
            Effect::Reap(reap) => self.spawn(async |process| groups::reap(process, reap).await),
            Effect::Launch(launch) => {
                if !self.is_order_saved(&launch) {
                    self.log(Entry::Breach(format!("{} launches before the request is saved", launch.group)));
                }
                self.spawn(async |process| launches::launch(process, launch).await);
            }
            Effect::Attach(attach) => self.spawn(async |process| launches::attach(process, attach).await),
            Effect::Abandon(abandon) => self.spawn(async |process| launches::abandon(process, abandon).await),
            Effect::Untag(instances) => self.spawn(async |process| {
                launches::untag(process, instances).await;
                None
            }),
            Effect::Nominate(nominations) => {
                self.spawn(async |process| Outcome::Nominated(nodes::nominate(process, nominations).await));
            }
            Effect::Drain(drain) => {
                self.process.call_offs.borrow_mut().remove(&drain.node().name);
                self.process.clearances.borrow_mut().remove(&drain.node().name);
                self.spawn(async |process| drain::run(process, drain).await);
            }
            Effect::CallOff { node, why } => {
                self.process.call_offs.borrow_mut().insert(node, why);
                self.process.announce_change();
            }
            Effect::EditNode { node, change } => self.spawn(async move |process| {
                let result = nodes::edit(process, &node.name, &change).await.map(drop);
                Outcome::NodeEdited { node: node.name.clone(), change, result }
            }),
            Effect::DeleteNode(node) => self.spawn(async move |process| Outcome::NodeDeleted {
                node: node.name.clone(),
                result: nodes::delete(process, &node.name).await,
            }),
            Effect::Clear { node, clearance } => {
                self.process.clearances.borrow_mut().insert(node, clearance);
                self.process.announce_change();
            }
            Effect::EditPod { pod, edit } => self.spawn(async move |process| Outcome::PodEdited {
                pod: pod.uid.clone(),
                result: nodes::edit_pod(process, &pod.uid, edit).await,
            }),
            Effect::Inquire(inquiry) => {
                self.spawn(async |process| cloud_calls::inquire(process, inquiry).await)
            }
            Effect::DeleteMessages(receipts) => self.spawn(async |process| {
                cloud_calls::delete_messages(process, receipts).await;
                None
            }),
            Effect::CompleteHook(completion) => {
                self.spawn(async |process| cloud_calls::complete_hook(process, completion).await);
            }
            unknown => self.log(Entry::Breach(format!("the simulator cannot carry out {unknown:?}"))),
        }
    }

    /// Whether a successor would know that the group owes capacity.
    fn is_request_saved(&self, group: &str) -> bool {
        load(&self.process.world.borrow()).get(group).is_some_and(|memory| memory.owed > 0)
    }

    fn is_order_saved(&self, launch: &FleetLaunch) -> bool {
        let saved = load(&self.process.world.borrow());
        let mut orders = saved.get(launch.group.as_str()).into_iter().flat_map(|memory| &memory.orders);
        orders.any(|order| order.request == launch.request)
    }

    fn record(&mut self, decision: Box<Decision>) {
        let is_repeat = self.said.get(&decision.subject).is_some_and(|(action, reason)| {
            decision.may_repeat && *action == decision.action && *reason == decision.reason
        });
        if !is_repeat {
            self.said.insert(decision.subject.clone(), (decision.action, decision.reason.clone()));
            self.log(Entry::Decided(decision));
        }
    }
}

pub fn load(world: &World) -> Memory {
    serde_json::from_str(&world.saved_memory).expect("only an Engine's memory is saved")
}

async fn save(process: &Process, memory: Arc<Memory>) -> Result<(), String> {
    let write = |world: &mut World| {
        if world.env.has(&Outage::SavesFail) {
            return Err("the namespace's quota is exceeded".to_owned());
        }
        if process.planted.saves() {
            world.saved_memory = serde_json::to_string(&memory).map_err(|error| error.to_string())?;
        }
        Ok(())
    };
    process.kube(Call::Write, write).await
}
