//! Takes the moves under way one step further, and starts new ones when they have all come to rest.

mod evict;
mod review;

use std::collections::{BTreeMap, BTreeSet};

use super::progress::{Blame, Source, Stop};
use super::proposal::{Target, Targets};
use super::scene::{Scene, sites};
use super::starter::{SOON, Starter};
use super::steering::Round;
use super::workloads::Tallies;
use super::{Allowance, Inputs, Move, Orders, renew};
use crate::cluster::Name;
use crate::decision::{Action, Decision, Subject};
use crate::drain::{Cause, Clearance, Ending, Rules};
use crate::fleet::Memory;
use crate::scale_down::Remark;
use crate::text::list;
use crate::time::{Timestamp, after};

/// What the Engine knows beyond the plans.
pub(crate) struct Readiness<'a> {
    /// The view is fresh and shows every drain, and the memory can be saved.
    pub may_start: bool,
    /// AWS has been asked for the prices and markets at least once.
    pub knows_prices: bool,
    pub saved: &'a Memory,
    /// By a node's name, the cause of a drain that the index may not show yet.
    pub has_drain: &'a dyn Fn(&str) -> Option<Cause>,
}

/// What is known of a move and is not saved. A new leader does without it.
#[derive(Default)]
struct Notes {
    targets: Targets,
    /// How many nodes and pods it has yet to move, and since when that has not changed.
    left: usize,
    still_since: Option<Timestamp>,
}

#[derive(Default)]
pub(crate) struct Mover {
    /// By a move's id.
    notes: BTreeMap<String, Notes>,
    round: Option<Round>,
    /// By node, the drains that have ended since the last step with the node kept.
    undone: BTreeMap<Name, Stop>,
    starter: Starter,
}

/// A move during one step.
struct Current<'a> {
    /// The Auto Scaling group whose memory keeps it.
    home: String,
    record: Move,
    sources: Vec<Source<'a>>,
    phase: Phase,
}

#[derive(Clone, PartialEq)]
enum Phase {
    /// With what it waits for.
    Buying(String),
    /// Its replacements are Ready, and it has yet to see that they will do.
    Delivered,
    Evicting,
    /// It only waits for the pods of these workloads to be Ready.
    Recovering(Vec<String>),
    Over,
}

/// One step's work.
struct Pass<'p, 'a> {
    inputs: Inputs<'a>,
    readiness: &'p Readiness<'p>,
    memory: &'p mut Memory,
    orders: &'p mut Orders,
    allowance: Allowance,
    tallies: Tallies<'a>,
    now: Timestamp,
}

impl Mover {
    /// The nodes that ordinary removals must neither take nor fill.
    pub fn reserved(&self, memory: &Memory) -> BTreeSet<String> {
        let mut reserved = BTreeSet::new();
        for under_way in memory.values().flat_map(|group| &group.moves) {
            reserved.extend(under_way.nodes.iter().cloned());
            if under_way.stopped.is_none() {
                reserved.extend(under_way.replacements.iter().filter_map(|new| new.instance.clone()));
            }
        }
        for target in self.notes.values().flat_map(|notes| notes.targets.values()) {
            if let Target::Node(name) = target {
                reserved.insert(name.to_string());
            }
        }
        reserved
    }

    /// The empty nodes that moves which have yet to begin are to fill.
    pub fn awaited(&self) -> BTreeSet<Name> {
        self.starter.awaited_nodes().clone()
    }

    /// Has the next step search for moves.
    pub fn hurry(&mut self) {
        self.starter.hurry();
    }

    pub fn drain_ended(&mut self, node: &Name, ending: &Ending) {
        let stop = match ending {
            Ending::CalledOff(why) => {
                Stop::new(format!("the drain of {node} was called off: {why}"), Blame::Demand)
            }
            Ending::Failed(why) => Stop::new(format!("the drain of {node} failed: {why}"), Blame::Group),
            Ending::Removed(_) | Ending::NothingToResume => return self.starter.hurry(),
        };
        self.undone.insert(node.clone(), stop);
    }

    pub fn step(
        &mut self,
        inputs: Inputs<'_>,
        readiness: &Readiness<'_>,
        memory: &mut Memory,
        orders: &mut Orders,
    ) {
        let due = renew::due_nodes(inputs, &mut orders.wake);
        let rules = std::cell::LazyCell::new(|| Rules::for_fleet(inputs.fleet, inputs.judge));
        let mut allowance = Allowance::after_removals(inputs, &mut orders.wake);
        let mut scene = None;
        let (mut is_busy, mut has_ended) = (false, false);
        if memory.values().any(|group| !group.moves.is_empty()) {
            let tallies = Tallies::new(inputs.judge.cluster);
            let mut pass =
                Pass { inputs, readiness, memory, orders, allowance, tallies, now: inputs.judge.now };
            let mut moves = self.review(&mut pass);
            if self.round.is_none()
                && moves.iter().any(|current| matches!(current.phase, Phase::Delivered | Phase::Evicting))
            {
                self.play(&mut pass, &mut moves, scene.insert(Scene::for_moves(inputs, &rules, &due)));
            }
            self.drain(&mut pass, &mut moves);
            self.steer(&mut pass, &moves);
            is_busy = moves.iter().any(|current| !matches!(current.phase, Phase::Buying(_) | Phase::Over));
            has_ended = moves.iter().any(|current| current.phase == Phase::Over);
            self.put_back(&mut pass, moves);
            allowance = pass.allowance;
        }
        self.undone.clear();
        if !is_busy {
            self.round = None;
        }
        let_finish(inputs, memory, orders);
        self.starter.look_back(inputs, &due, memory, orders);
        if has_ended {
            // This step's plans still keep its nodes for it.
            orders.wake.at(after(inputs.judge.now, SOON));
        } else if !is_busy
            && readiness.may_start
            && readiness.knows_prices
            && self.starter.is_due(inputs, &due, &mut orders.wake)
        {
            let scene = scene.insert(Scene::for_moves(inputs, &rules, &due));
            for under_way in memory.values().flat_map(|group| &group.moves) {
                self.seat(scene, under_way);
            }
            for (id, targets) in self.starter.start(scene, &due, allowance, memory, orders) {
                self.notes.insert(id, Notes { targets, ..Notes::default() });
            }
        }
        self.starter.remark(inputs, orders);
        let fading = self.starter.fading_nodes().iter();
        let fading = fading.filter(|node| inputs.down.movable.contains(*node) && !self.is_a_target(node));
        orders.fences.extend(fading.cloned());
    }

    fn is_a_target(&self, node: &Name) -> bool {
        let mut targets = self.notes.values().flat_map(|notes| notes.targets.values());
        targets.any(|target| matches!(target, Target::Node(name) if name == node))
    }

    fn put_back(&mut self, pass: &mut Pass<'_, '_>, moves: Vec<Current<'_>>) {
        let mut notes = std::mem::take(&mut self.notes);
        for Current { home, record, sources, phase } in moves {
            let doing = match &phase {
                Phase::Buying(what) => format!("waits for {what}"),
                Phase::Delivered | Phase::Evicting => describe_evictions(&sources),
                Phase::Recovering(lacking) => format!("waits for Ready pods of {}", list(lacking, 3)),
                Phase::Over => {
                    self.finish(pass, &home, &record);
                    continue;
                }
            };
            let word = |source: &Source<'_>| if source.is_draining { "Draining" } else { "Moving" };
            for source in &sources {
                let remark = match &record.stopped {
                    Some(why) => Remark::new("Kept", format!("its move has stopped, and {doing}: {why}")),
                    None => Remark::new(word(source), format!("a move {doing}, to {}", record.summary)),
                };
                pass.orders.remarks.insert(source.name().clone(), remark);
            }
            if let Some(mut notes) = notes.remove(&record.id) {
                if matches!(phase, Phase::Recovering(_)) {
                    notes.targets.clear();
                }
                self.notes.insert(record.id.clone(), notes);
            }
            pass.memory.entry(home).or_default().moves.push(record);
        }
    }

    fn finish(&mut self, pass: &mut Pass<'_, '_>, home: &str, record: &Move) {
        self.starter.hurry();
        if record.stopped.is_some() {
            return;
        }
        let subject = Subject::Node(record.id.as_str().into());
        pass.orders.decisions.push(Decision::act(
            subject,
            Action::MoveDone,
            format!("its pods are Ready again after the move to {}", record.summary),
        ));
        match (record.cause, pass.memory.get_mut(home)) {
            (Cause::Consolidation, Some(memory)) => memory.consolidated_at = Some(pass.now),
            (_, Some(memory)) => memory.renewal_setback = None,
            (_, None) => {}
        }
    }
}

fn describe_evictions(sources: &[Source<'_>]) -> String {
    let pods = sources.iter().flat_map(|source| &source.pods);
    let released: Vec<_> = pods.filter(|pod| pod.is_released()).map(ToString::to_string).collect();
    if released.is_empty() {
        "is evicting pods".to_owned()
    } else {
        format!("waits for a Ready successor of {}", list(&released, 3))
    }
}

/// A drain outlasts its move while its last pods stop.
fn let_finish(inputs: Inputs<'_>, memory: &Memory, orders: &mut Orders) {
    let moving: BTreeSet<&String> =
        memory.values().flat_map(|group| &group.moves).flat_map(|under_way| &under_way.nodes).collect();
    let mut emptied = BTreeSet::new();
    for site in sites(inputs).filter(|site| !moving.contains(&site.member.instance.id)) {
        if Cause::of(site.node).is_some_and(|cause| cause != Cause::Interruption) {
            emptied.insert(&site.node.name);
        }
    }
    if !emptied.is_empty() {
        for pod in inputs.judge.cluster.pods.values().filter(|pod| pod.is_workload() && pod.deleted.is_none())
        {
            emptied.retain(|node| pod.node.as_ref() != Some(node));
        }
    }
    for node in emptied {
        orders.clearances.insert(node.clone(), Clearance { may_finish: true, ..Clearance::default() });
    }
}
