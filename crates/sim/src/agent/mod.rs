//! One life of the autoscaler agent: the real Engine, in a loop like the agent's own.

mod cloud_calls;
mod drain;
mod executor;
mod groups;
mod index;
mod launches;
mod nodes;
mod process;

pub use index::STALE_AFTER;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use slipway_core::autoscale::{Engine, Outcome, Plans, Round, Snapshot};
use slipway_core::cluster::Name;
use slipway_core::config::Config;
use slipway_core::fleet::Pauses;
use slipway_core::gate::Judge;
use slipway_core::time::{Timestamp, after};

use crate::agenda::earliest;
use crate::fault::Milestone;
use crate::journal::{Entry, clock};
use crate::planted::Planted;
use crate::scenario::Pace;
use crate::world::World;
use crate::world::kube::api::Change;
use executor::Executor;
use index::News;
use process::Process;

const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// After this long with no event and no wake, a step is taken only to see that it finds nothing to do.
const AUDIT_AFTER: Duration = Duration::from_secs(47);

pub struct Agent {
    process: Rc<Process>,
    engine: Engine,
    executor: Executor,
    pace: Pace,
    last_step: Timestamp,
    /// When a step is due for an event that has come since the last one.
    step_at: Option<Timestamp>,
    /// What the last step was told, and what it concluded.
    last: Conclusion,
    /// When the last poll ended. `None` while one is under way.
    polled_at: Option<Timestamp>,
    /// Whether a read of the interruption queue is under way.
    is_receiving: bool,
    requested_drain: Option<Name>,
    steps: usize,
}

#[derive(Default)]
struct Conclusion {
    pauses: Pauses,
    is_fresh: bool,
    wake: Option<Timestamp>,
    intents: BTreeSet<String>,
    alerts: BTreeSet<String>,
}

/// What the plans want done, in words.
fn intents(plans: &Plans) -> BTreeSet<String> {
    let mut intents = BTreeSet::new();
    for (group, growth) in &plans.up.growth {
        // The search for moves is a heuristic whose costs drift with time, so any further one may be luckier.
        let is_for_moves = !growth.replaces.is_empty() && growth.causes.is_empty();
        if !growth.now().is_empty() && !is_for_moves {
            intents.insert(format!("grow {group}"));
        }
    }
    intents.extend(plans.down.removals.iter().map(|removal| format!("drain {}", removal.node.name)));
    intents.extend(plans.down.retirements.iter().map(|(_, node)| format!("retire {}", node.name)));
    intents.extend(plans.down.strays.iter().map(|(_, instance)| format!("terminate {instance}")));
    intents
}

impl Agent {
    /// Starts from the memory that the last one saved.
    pub fn new(world: Rc<RefCell<World>>, config: Config, pace: Pace, planted: Planted) -> Agent {
        let memory = planted.memory(executor::load(&world.borrow()));
        let process = Rc::new(Process::new(world, config, planted));
        let now = process.now();
        Agent {
            engine: Engine::new(memory),
            executor: Executor::new(process.clone()),
            process,
            pace,
            last_step: now,
            step_at: Some(now),
            last: Conclusion::default(),
            polled_at: Some(now),
            is_receiving: false,
            requested_drain: None,
            steps: 0,
        }
    }

    pub fn kill_after(&self, moments: Option<u32>) {
        self.process.kill_after(moments);
    }

    pub fn kill_at(&self, milestone: Milestone, moments: u32) {
        self.process.kill_at(milestone, moments);
    }

    pub fn is_dead(&self) -> bool {
        self.process.is_dead()
    }

    pub fn request_drain(&mut self, node: Name, now: Timestamp) {
        self.requested_drain = Some(node);
        self.step_by(now);
    }

    pub fn watch(&mut self, changes: Vec<Change>) {
        let (mut index, mut world) = (self.process.index.borrow_mut(), self.process.world.borrow_mut());
        for change in changes {
            index.send(self.process.planted.change(change), &mut world.env);
        }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        let arrival = self.process.index.borrow().next_due(&self.process.world.borrow().env);
        earliest([
            arrival,
            self.process.next_timer(),
            self.next_poll(),
            self.next_receive(),
            self.next_step(),
            self.next_audit(),
        ])
    }

    pub fn steps(&self) -> usize {
        self.steps
    }

    /// What it would plan now, with the view that it plans from.
    pub fn inspect<T>(&mut self, with: impl FnOnce(&Plans, &Judge<'_>) -> T) -> T {
        let pauses = self.process.pauses();
        self.process.judge(|judge| with(&self.engine.step(Snapshot::new(judge, &pauses, true)).plans, judge))
    }

    /// A long poll returns as soon as there is a message.
    fn next_receive(&self) -> Option<Timestamp> {
        if self.is_receiving { None } else { self.process.world.borrow().aws.next_message() }
    }

    fn next_poll(&self) -> Option<Timestamp> {
        Some(after(self.polled_at?, self.engine.poll_pause(SCAN_INTERVAL)?))
    }

    fn next_step(&self) -> Option<Timestamp> {
        earliest([self.step_at, self.last.wake])
    }

    fn next_audit(&self) -> Option<Timestamp> {
        (self.pace == Pace::Exact && self.step_at.is_none()).then(|| after(self.last_step, AUDIT_AFTER))
    }

    fn step_by(&mut self, time: Timestamp) {
        self.step_at = earliest([self.step_at, Some(time)]);
    }

    /// Does all that is due at this moment.
    pub fn run(&mut self) {
        let now = self.process.now();
        self.read_watches(now);
        self.process.fire_timers();
        self.settle(now);
        let is_due = |time: Option<Timestamp>| time.is_some_and(|time| time <= now);
        if self.is_dead() {
            return;
        }
        if is_due(self.next_step()) {
            self.step(now);
        } else if is_due(self.next_audit()) {
            self.audit(now);
        }
        if is_due(self.next_poll()) {
            self.polled_at = None;
            self.executor.poll(self.engine.poll());
        }
        if is_due(self.next_receive()) {
            self.is_receiving = true;
            self.executor.receive();
        }
        self.settle(now);
    }

    /// Takes in what the watches have delivered, and sets the time of the next step by it.
    fn read_watches(&mut self, now: Timestamp) {
        let mut news = self.process.index.borrow_mut().receive(&self.process.world.borrow().env);
        if self.process.is_view_fresh() != self.last.is_fresh {
            news = news.max(News::Some);
        }
        match news {
            News::None => {}
            News::Some => self.step_by(after(self.last_step, self.pace.planning_interval()).max(now)),
            News::NewDemand => self.step_by(after(now, self.process.config.settings().scale_up.batch_window)),
        }
        if news != News::None {
            self.process.announce_change();
        }
        if self.process.pauses() != self.last.pauses {
            self.step_by(now);
        }
    }

    fn settle(&mut self, now: Timestamp) {
        while let Some(outcome) = self.executor.next_outcome() {
            if self.is_dead() {
                return;
            }
            if matches!(outcome, Outcome::Polled { .. } | Outcome::PollFailed(_)) {
                self.polled_at = Some(now);
            }
            if matches!(outcome, Outcome::Received(_)) {
                self.is_receiving = false;
            }
            let settled = self.engine.settle(outcome, &self.process.config, now);
            self.executor.start(settled.effects);
            if settled.needs_step {
                self.step_by(now);
            }
        }
    }

    fn step(&mut self, now: Timestamp) {
        let (pauses, is_fresh) = (self.process.pauses(), self.process.is_view_fresh());
        let Round { effects, plans, wake, alerts, .. } = self.process.judge(|judge| {
            let mut round = self.engine.step(Snapshot::new(judge, &pauses, is_fresh));
            if let Some(node) = self.requested_drain.take() {
                // A refusal only goes back to the operator.
                self.engine.request_drain(&node, "an operator", false, &mut round, judge).ok();
            }
            round
        });
        if wake.0.is_some_and(|wake| wake <= now) {
            self.breach("the Engine asks to be woken at once, and would spin".to_owned());
        }
        let alerts: BTreeSet<String> =
            alerts.iter().map(|alert| format!("{}: {}", alert.subject, alert.message)).collect();
        for alert in alerts.difference(&self.last.alerts) {
            self.process.world.borrow_mut().env.log(Entry::Alerted(alert.clone()));
        }
        let wake = self.process.planted.wake(wake.0);
        self.last = Conclusion { pauses, is_fresh, wake, intents: intents(&plans), alerts };
        (self.last_step, self.step_at) = (now, None);
        self.steps += 1;
        self.executor.start(effects);
    }

    fn audit(&mut self, now: Timestamp) {
        let (known, since) = (std::mem::take(&mut self.last.intents), self.last_step);
        self.step(now);
        if let Some(intent) = self.last.intents.difference(&known).next() {
            self.breach(format!(
                "it has become time to {intent} since {}, with no event and no wake",
                clock(since)
            ));
        }
    }

    fn breach(&self, what: String) {
        self.process.world.borrow_mut().env.log(Entry::Breach(what));
    }
}
