//! An Engine on a world, with the test as its executor.

use std::time::Instant;

use slipway_core::autoscale::{Effect, Engine, Inquiry, Outcome, Resize, Round, Snapshot, explain_pod};
use slipway_core::cloud::{LaunchFailure, Look};
use slipway_core::cluster::Node;
use slipway_core::decision::{Action, Decision};
use slipway_core::drain::Drain;
use slipway_core::fleet::{Memory, Pauses};
use slipway_core::ids::ScalingGroupName;
use slipway_core::node_change::NodeChange;
use slipway_core::spec::Kind;
use slipway_core::time::{Timestamp, elapsed};

use crate::world::World;

pub struct Rig {
    pub world: World,
    pub engine: Engine,
    /// Those that the test has not answered.
    pub inquiries: Vec<Inquiry>,
}

impl Rig {
    /// The group `main`, with this many empty nodes.
    pub fn new(nodes: usize, group: &str, settings: &str) -> (Rig, Vec<String>) {
        let mut world = World::default();
        world.put(Kind::Autoscaler, "default", settings);
        world.group("main", 4, 16, group);
        let names = (0..nodes).map(|_| world.launch("main", "a")).collect();
        let mut rig = Rig { world, engine: Engine::new(Memory::new()), inquiries: Vec::new() };
        rig.poll();
        (rig, names)
    }

    pub fn look(&self) -> Look {
        let asked_at = Instant::now() + elapsed(Timestamp::default(), self.world.now);
        Look::new(ScalingGroupName::new("main"), asked_at, Some((*self.world.cloud["main"]).clone()))
    }

    pub fn poll(&mut self) {
        self.settle(Outcome::Polled { looks: vec![self.look()], failures: Vec::new() });
    }

    pub fn settle(&mut self, outcome: Outcome) -> Vec<Effect> {
        self.engine.settle(outcome, &self.world.config, self.world.now).effects
    }

    /// Reads every group of the world.
    pub fn poll_all(&mut self, failures: Vec<(ScalingGroupName, LaunchFailure)>) {
        let asked_at = self.look().asked_at;
        let groups = self.world.cloud.values();
        let looks = groups
            .map(|group| Look::new(ScalingGroupName::new(&group.name), asked_at, Some((**group).clone())));
        self.settle(Outcome::Polled { looks: looks.collect(), failures });
    }

    pub fn step_unsaved(&mut self) -> Round {
        let mut round =
            self.world.judge(|judge| self.engine.step(Snapshot::new(judge, &Pauses::default(), true)));
        for effect in round.effects.extract_if(.., |effect| matches!(effect, Effect::Inquire(_))) {
            if let Effect::Inquire(inquiry) = effect {
                self.inquiries.push(inquiry);
            }
        }
        round
    }

    /// A step whose save succeeds, with the effects that waited for it.
    pub fn step(&mut self) -> Round {
        let mut round = self.step_unsaved();
        if round.effects.iter().any(|effect| matches!(effect, Effect::Save(_))) {
            round.effects.extend(self.settle(Outcome::Saved(Ok(()))));
        }
        round
    }

    /// A step whose resize, if it has one, is carried out. Returns how many nodes it asked for.
    pub fn buy(&mut self) -> u32 {
        self.poll();
        let Some(resize) = resizes(self.step()).pop() else { return 0 };
        let added = resize.to.saturating_sub(resize.from);
        self.world.cloud("main").desired = resize.to;
        self.settle(Outcome::Resized { resize, look: self.look(), error: None });
        added
    }

    /// A node for a request, which `change` makes differ from the group's first estimate.
    pub fn deliver(&mut self, change: impl FnOnce(&mut Node)) -> String {
        self.world.memory.clear();
        let name = self.world.launch("main", "a");
        change(self.world.node(&name));
        self.poll();
        name
    }

    /// The alerts that are no mere advice, a line each.
    pub fn alerts(&mut self) -> String {
        let alerts = self.step().alerts.into_iter().filter(|alert| !alert.advisory);
        alerts.map(|alert| format!("{}: {}\n", alert.subject, alert.message)).collect()
    }

    pub fn notes(&mut self) -> String {
        self.step()
            .alerts
            .into_iter()
            .filter(|alert| alert.advisory)
            .map(|alert| alert.message + "\n")
            .collect()
    }

    pub fn explain_pod(&mut self, app: &str) -> String {
        let round = self.step();
        let pod = self.world.cluster.pods.values().find(|pod| pod.name.starts_with(app)).unwrap();
        explain_pod(pod, &round.plans).summary
    }

    pub fn explain_node(&mut self, node: &str) -> String {
        let round = self.step();
        self.world.judge(|judge| self.engine.explain_node(node, &round.plans, judge)).unwrap().summary
    }

    pub fn forget(&mut self) {
        let mut round = self.step();
        self.engine.forget("main", "ops", &mut round, self.world.now).unwrap();
        assert_eq!(round.wake.0, Some(self.world.now));
    }

    /// Fails each write to `node` among the effects.
    pub fn refuse_edits(&mut self, round: &Round, node: &str) {
        for (_, change) in edits(round).into_iter().filter(|(name, _)| name == node) {
            self.settle(Outcome::NodeEdited { node: node.into(), change, result: Err("denied".into()) });
        }
    }

    /// Returns whether the drain will lower the group's size.
    pub fn request_drain(&mut self, node: &str) -> bool {
        let mut round = self.step();
        self.world.judge(|judge| self.engine.request_drain(node, "ops", false, &mut round, judge)).unwrap();
        drains(&round)[0].record().decrement
    }
}

pub fn drains(round: &Round) -> Vec<&Drain> {
    let drains = round.effects.iter().filter_map(|effect| match effect {
        Effect::Drain(drain) => Some(&**drain),
        _ => None,
    });
    drains.collect()
}

pub fn drained(round: &Round) -> Vec<String> {
    drains(round).iter().map(|drain| drain.node().name.to_string()).collect()
}

pub fn edits(round: &Round) -> Vec<(String, NodeChange)> {
    let edits = round.effects.iter().filter_map(|effect| match effect {
        Effect::EditNode { node, change } => Some((node.name.to_string(), change.clone())),
        _ => None,
    });
    edits.collect()
}

pub fn resizes(round: Round) -> Vec<Resize> {
    let resizes = round.effects.into_iter().filter_map(|effect| match effect {
        Effect::Resize(resize) => Some(resize),
        _ => None,
    });
    resizes.collect()
}

pub fn decisions(round: &Round, action: Action) -> Vec<&Decision> {
    let decisions = round.effects.iter().filter_map(|effect| match effect {
        Effect::Record(decision) if decision.action == action => Some(&**decision),
        _ => None,
    });
    decisions.collect()
}
