//! Plays one scenario: moves the clock from event to event, and keeps an agent alive.

use std::cell::RefCell;
use std::rc::Rc;

use slipway_core::config::Config;
use slipway_core::time::{Timestamp, after};

use crate::agenda::{Agenda, earliest};
use crate::agent::Agent;
use crate::checker::{Checker, Violation, at_rest};
use crate::fault::{Fault, Outage};
use crate::journal::{Entry, Journal, START};
use crate::meter::{Figures, Meter};
use crate::planted::Planted;
use crate::scenario::{Action, Scenario};
use crate::world::World;

pub struct Run {
    pub figures: Figures,
    /// The run stops at the first violation.
    pub violation: Option<Violation>,
    pub journal: Journal,
}

impl Run {
    pub fn faults(&self) -> usize {
        self.journal.0.iter().filter(|(_, entry)| matches!(entry, Entry::Struck(_))).count()
    }
}

enum Cue {
    Act(Action),
    StartAgent,
    /// An outage ends, which the agent may be waiting for.
    LookAround,
    /// The script and its faults have ended, and the cluster is left to come to rest.
    Calm,
    End,
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    config: Config,
    calm_config: Option<Config>,
    planted: Planted,
    world: Rc<RefCell<World>>,
    agent: Option<Agent>,
    cues: Agenda<Cue>,
    is_over: bool,
}

/// Fails if the scenario's specs are not valid.
pub fn run(scenario: &Scenario, planted: Planted) -> Result<Run, String> {
    let (config, world) = (scenario.config(&scenario.settings)?, World::new(scenario));
    let calm_config =
        scenario.calm_settings.as_ref().map(|settings| scenario.config(settings)).transpose()?;
    let (mut checker, mut meter) = (Checker::new(config.clone()), Meter::new(scenario, &world));
    let mut cues = Agenda::default();
    cues.add(START, Cue::StartAgent);
    for (time, action) in &scenario.script {
        cues.add(after(START, *time), Cue::Act(action.clone()));
    }
    cues.add(after(START, scenario.length), Cue::Calm);
    cues.add(after(START, scenario.length + scenario.calm), Cue::End);
    let world = Rc::new(RefCell::new(world));
    let mut simulation =
        Simulation { scenario, config, calm_config, planted, world, agent: None, cues, is_over: false };

    let violation = simulation.play(&mut checker, &mut meter).err();
    let mut world = simulation.world.borrow_mut();
    Ok(Run { figures: meter.finish(&world), violation, journal: std::mem::take(&mut world.env.journal) })
}

impl Simulation<'_> {
    fn play(&mut self, checker: &mut Checker, meter: &mut Meter) -> Result<(), Violation> {
        while !self.is_over {
            let now = self.advance_clock();
            while let Some(cue) = self.cues.take_due(now) {
                self.follow(cue, now);
            }
            self.run_agent();
            let changes = self.world.borrow_mut().run();
            meter.observe(&self.world.borrow(), &changes);
            checker.check(&self.world.borrow(), &changes)?;
            if let Some(agent) = &mut self.agent {
                agent.watch(changes);
            }
        }
        if self.scenario.calm.is_zero() { Ok(()) } else { at_rest(&self.world.borrow()) }
    }

    fn advance_clock(&mut self) -> Timestamp {
        let agent_due = self.agent.as_ref().and_then(Agent::next_due);
        let mut world = self.world.borrow_mut();
        if let Some(next) = earliest([self.cues.next_due(), world.next_due(), agent_due]) {
            world.env.now = world.env.now.max(next);
        }
        world.env.now
    }

    fn run_agent(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        agent.run();
        if agent.is_dead() {
            self.agent = None;
            let env = &mut self.world.borrow_mut().env;
            env.log(Entry::Struck("the agent is killed".to_owned()));
            // The Lease has to run out first.
            self.cues.add(env.in_seconds(10..=20), Cue::StartAgent);
        }
    }

    fn follow(&mut self, cue: Cue, now: Timestamp) {
        match cue {
            Cue::Act(action) => self.act(action, now),
            Cue::StartAgent => self.start_agent(),
            Cue::LookAround => {}
            Cue::Calm => {
                if let Some(agent) = &self.agent {
                    agent.kill_after(None);
                }
                self.world.borrow_mut().env.note("the script has ended".to_owned());
                if let Some(config) = self.calm_config.take() {
                    self.config = config;
                    if self.agent.take().is_some() {
                        self.start_agent();
                    }
                }
            }
            Cue::End => self.is_over = true,
        }
    }

    fn start_agent(&mut self) {
        {
            let env = &mut self.world.borrow_mut().env;
            if env.has(&Outage::ApiServerIsDown) {
                self.cues.add(env.in_seconds(1..=5), Cue::StartAgent);
                return;
            }
            env.note("an agent takes the Lease".to_owned());
        }
        self.agent =
            Some(Agent::new(self.world.clone(), self.config.clone(), self.scenario.pace, self.planted));
    }

    fn act(&mut self, action: Action, now: Timestamp) {
        let world = &mut *self.world.borrow_mut();
        match action {
            Action::Scale(app, replicas) => {
                world.env.note(format!("{} is scaled to {replicas}", app.name));
                world.controllers.scale(&app, replicas);
            }
            Action::Rollout(app) => {
                world.env.note(format!("{} is rolled out", app.name));
                world.controllers.roll_out(&app);
            }
            Action::Delete(app) => {
                world.env.note(format!("{} is deleted", app.name));
                world.controllers.delete(&app, &mut world.api, now);
            }
            Action::RunJob(app, run_time) => world.controllers.run_job(&app, run_time, &mut world.api),
            Action::Strike(Fault::Kill(moments)) => {
                if let Some(agent) = &self.agent {
                    agent.kill_after(Some(moments));
                }
            }
            Action::Strike(Fault::KillAt(milestone, moments)) => {
                if let Some(agent) = &self.agent {
                    agent.kill_at(milestone, moments);
                }
            }
            Action::Strike(Fault::DrainIsRequested) => {
                if let (Some(agent), Some(node)) = (&mut self.agent, world.random_node()) {
                    world.env.log(Entry::Struck(format!("an operator asks for the drain of {}", node.name)));
                    agent.request_drain(node.name, now);
                }
            }
            Action::Strike(fault) => {
                world.strike(&fault);
                if let Fault::Outage(_, length) = fault {
                    self.cues.add(after(now, length), Cue::LookAround);
                }
            }
        }
    }
}
