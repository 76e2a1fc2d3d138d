//! Decides when to search for moves, and which of those that are found begin.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use super::consolidate::{self, Effort, Heed, Search};
use super::proposal::Targets;
use super::renew::{self, Due};
use super::scene::Scene;
use super::{Allowance, Inputs, Orders, Proposal, Purchase, Setback, fading, preview};
use crate::cluster::{Cluster, Name};
use crate::decision::{Action, Alert, Decision, Subject};
use crate::drain::Cause;
use crate::fleet::{Fleet, Group, Memory};
use crate::scale_down::Remark;
use crate::scale_up::Growth;
use crate::time::{Timestamp, Wake, after, elapsed};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Between searches that find nothing, if a quarter of `unneededTime` is not less.
const IDLE_PAUSE: Duration = Duration::from_secs(120);
/// The pause for each unit of a search's work, which leaves it about a tenth of one core.
const PAUSE_PER_WORK: Duration = Duration::from_nanos(200);
/// Putting a pod on the board takes about this many units.
const WORK_PER_POD: usize = 30;
/// A purchase this soon after a move is taken to have undone it.
const REGRET: Duration = Duration::from_secs(10 * 60);
/// A fleet stands for many groups and is always buying something, so there it must be this share of its cores.
const REGRETTED_SHARE_OF_A_FLEET: f64 = 0.1;
/// So many of the nodes that are next in line are fenced while pods land.
const MAX_NEXT: usize = 32;
/// Consolidation waits while more than this share of all pods are about to land.
const FILLING_SHARE: f64 = 0.02;
/// The step after one that has started a move follows this soon.
pub(super) const SOON: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Starter {
    not_before: Timestamp,
    /// A move has ended since the last search.
    is_hurried: bool,
    hurried_at: Timestamp,
    stillness: Stillness,
    /// How many neighbourhoods the searches since the last find have been through.
    searched: usize,
    /// From the last search.
    remarks: BTreeMap<Name, Remark>,
    next: BTreeSet<Name>,
    fading: BTreeSet<Name>,
    awaited: BTreeSet<Name>,
}

/// A quick search misses the tightest packings. A busy cluster gives it a new try with every change, and
/// one that has come to rest gets a thorough search instead.
#[derive(Default)]
struct Stillness {
    /// A digest of which pod is on which node.
    layout: u64,
    since: Timestamp,
    /// A thorough search has found nothing in this layout.
    is_exhausted: bool,
}

impl Stillness {
    fn note(&mut self, cluster: &Cluster, now: Timestamp) {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let places = cluster.pods.values().map(|pod| hasher.hash_one((&pod.uid, &pod.node)));
        let layout = places.fold(cluster.nodes.len() as u64, u64::wrapping_add);
        if layout != self.layout {
            *self = Stillness { layout, since: now, is_exhausted: false };
        }
    }
}

impl Starter {
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// The nodes that later moves are likely to empty.
    pub fn next_nodes(&self) -> &BTreeSet<Name> {
        &self.next
    }

    /// The nodes that are left to run empty.
    pub fn fading_nodes(&self) -> &BTreeSet<Name> {
        &self.fading
    }

    /// The empty nodes that planned moves are to fill.
    pub fn awaited_nodes(&self) -> &BTreeSet<Name> {
        &self.awaited
    }

    /// A step means that something has changed, so one that comes too soon for a search asks for another.
    pub fn is_due(&mut self, inputs: Inputs<'_>, due: &[Due<'_>], wake: &mut Wake) -> bool {
        let fleet = inputs.fleet;
        if due.is_empty() && !fleet.groups.iter().any(|group| group.consolidates(&fleet.settings)) {
            *self = Starter::default();
            return false;
        }
        self.is_hurried || wake.reached(self.not_before, inputs.judge.now)
    }

    pub fn remark(&self, inputs: Inputs<'_>, orders: &mut Orders) {
        for (node, remark) in self.remarks.iter().filter(|(node, _)| inputs.down.movable.contains(*node)) {
            orders.remarks.entry(node.clone()).or_insert_with(|| remark.clone());
        }
    }

    /// Notices a purchase that undoes a move, forgets what is over, and says which moves are paused.
    pub fn look_back(
        &mut self,
        inputs: Inputs<'_>,
        due: &[Due<'_>],
        memory: &mut Memory,
        orders: &mut Orders,
    ) {
        let (settings, now) = (&inputs.fleet.settings, inputs.judge.now);
        for group in &inputs.fleet.groups {
            let Some(memory) = memory.get_mut(&group.cloud.name) else { continue };
            memory.barred.retain(|_, bar| !bar.is_forgotten(now));
            for bar in memory.barred.values() {
                orders.wake.reached(bar.until, now);
            }
            if !group.consolidates(settings) {
                (memory.saving_since, memory.consolidation_setback) = (None, None);
            }
            let growth = inputs.up.growth.get(&group.name);
            let is_buying = growth.is_some_and(|growth| may_undo_a_move(group, growth));
            match memory.consolidated_at {
                Some(at) if elapsed(at, now) >= REGRET => {
                    memory.consolidated_at = None;
                    memory.consolidation_setback.take_if(|setback| setback.until <= at);
                }
                Some(_) if is_buying => {
                    let why = "it had to buy a node soon after consolidation had removed one".to_owned();
                    orders.decisions.push(Decision::act(
                        Subject::group(&group.name),
                        Action::Mispredict,
                        &why,
                    ));
                    let last = memory.consolidation_setback.as_ref();
                    memory.consolidation_setback =
                        Some(Setback::after(last, Cause::Consolidation, why, &settings.scale_up, now));
                    memory.consolidated_at = None;
                }
                Some(_) | None => {}
            }

            let mut in_force = |setback: &&Setback| !orders.wake.reached(setback.until, now);
            let (consolidation, renewal) = (
                memory.consolidation_setback.as_ref().filter(&mut in_force),
                memory.renewal_setback.as_ref().filter(&mut in_force),
            );
            if let Some(setback) = consolidation {
                let alert = Alert::new(
                    Subject::group(&group.name),
                    format!("is not consolidated: {}", Remark::paused(setback).text),
                );
                orders.alerts.push(Alert { advisory: true, ..alert });
            }
            if let Some(setback) = renewal
                && due.iter().any(|due| due.site.group.name == group.name)
            {
                let message = format!("keeps its outdated or aged nodes: {}", Remark::paused(setback).text);
                orders.alerts.push(Alert::new(Subject::group(&group.name), message));
            }
        }
    }

    /// The scene has the moves under way on it. Returns the id and the targets of each move that begins.
    pub fn start<'a>(
        &mut self,
        scene: &mut Scene<'a>,
        due: &[Due<'a>],
        mut allowance: Allowance,
        memory: &mut Memory,
        orders: &mut Orders,
    ) -> Vec<(String, Targets)> {
        let (inputs, now) = (scene.inputs, scene.inputs.judge.now);
        if std::mem::take(&mut self.is_hurried) {
            (self.hurried_at, self.searched) = (now, 0);
        }
        let waiting: Vec<Due<'_>> = due.iter().filter(|due| !scene.is_moving(&due.site)).cloned().collect();
        let renewals = renew::propose(scene, &waiting, Some(allowance.clone()), false);
        let savings = self.find_savings(scene, &allowance, memory);
        self.fading = fading::nodes(scene);
        let work = savings.work + inputs.judge.cluster.pods.len() * WORK_PER_POD;
        let mut wake = savings.wake;
        wake.merge(renewals.wake);
        self.remarks = savings.remarks;
        let is_busy = |node: &&Name| scene.board.find(node).is_some_and(|slot| !scene.is_idle(slot));
        for node in self.fading.iter().filter(is_busy) {
            let why = "it runs only Jobs, and has a fence so that it runs empty";
            self.remarks.insert(node.clone(), Remark::new("Fading", why));
        }
        self.remarks.extend(renewals.remarks);

        let (mut started, mut next, mut first_ripe) = (Vec::new(), Vec::new(), Wake::default());
        let is_filling = is_filling(inputs);
        self.awaited = savings.proposals.iter().flat_map(|proposal| &proposal.kept).cloned().collect();
        for proposal in renewals.proposals.iter().chain(&savings.proposals) {
            let ripe_at = ripe_at(proposal, scene, memory);
            let left =
                proposal.instances.iter().map(|(group, _)| allowance.left_for_moves(*group, proposal.cause));
            let width = left.fold(proposal.nodes.len() as u32, u32::min);
            let remark = if !first_ripe.reached(ripe_at, now) {
                let time = ripe_at.strftime("%H:%M:%S UTC");
                Remark::new("Unneeded", format!("a move is planned for {time}, to {proposal}"))
            } else if is_filling && proposal.cause == Cause::Consolidation {
                Remark::new("Queued", format!("a move waits for new pods to land, to {proposal}"))
            } else if width == 0 {
                Remark::new("Queued", format!("a move waits for others to finish, to {proposal}"))
            } else {
                for (group, _) in proposal.instances.iter().take(width as usize) {
                    allowance.promise(*group);
                }
                started.push(begin(proposal, width, inputs, memory, orders));
                continue;
            };
            self.remarks.extend(proposal.nodes.iter().map(|node| (node.clone(), remark.clone())));
            next.extend(proposal.nodes.iter().cloned());
        }
        next.extend(waiting.iter().map(|due| due.site.node.name.clone()));
        self.next = next.into_iter().take(MAX_NEXT).collect();
        self.record_dry_runs(inputs, orders);

        // The pauses after a move begin short, and double.
        let idle = (patience(inputs.fleet) / 4).min(IDLE_PAUSE).min(elapsed(self.hurried_at, now));
        let idle = if self.searched > 0 { Duration::ZERO } else { idle };
        let pause =
            PAUSE_PER_WORK.saturating_mul(work.try_into().unwrap_or(u32::MAX)).max(idle).max(SHORTEST_PAUSE);
        self.not_before = after(now, pause).min(first_ripe.0.unwrap_or(Timestamp::MAX));
        orders.wake.merge(first_ripe);
        if let Some(at) = wake.0 {
            orders.wake.at(at.max(self.not_before));
        }
        if self.searched > 0 {
            orders.wake.at(self.not_before);
        }
        if !started.is_empty() {
            orders.wake.at(after(now, SOON));
        }
        started
    }

    /// Keeps each group's timer running for as long as there is a saving among its nodes, even one that a
    /// disruption budget or a rollout holds up.
    fn find_savings(
        &mut self,
        scene: &mut Scene<'_>,
        allowance: &Allowance,
        memory: &mut Memory,
    ) -> consolidate::Findings {
        let (fleet, now) = (scene.inputs.fleet, scene.inputs.judge.now);
        let left =
            (0..fleet.groups.len()).map(|group| allowance.left_for_moves(group, Cause::Consolidation)).max();
        let enough = (left.unwrap_or(0) as usize).max(1);
        let is_ripe = |group: &Group| {
            let since = group.memory.saving_since;
            since.is_some_and(|since| elapsed(since, now) >= group.scale_down.unneeded_time)
        };
        // A move that begins should be the best that can be found.
        let may_begin = left > Some(0)
            && fleet.groups.iter().any(|group| is_ripe(group) || group.scale_down.unneeded_time.is_zero());
        self.stillness.note(scene.inputs.judge.cluster, now);
        let mut wake = Wake::default();
        let is_at_rest =
            !self.stillness.is_exhausted && wake.reached(after(self.stillness.since, patience(fleet)), now);
        let effort = match (is_at_rest, may_begin) {
            (true, _) => Effort::Thorough,
            (false, true) => Effort::AsNeeded,
            (false, false) => Effort::Quick,
        };
        let search = Search { heed: Heed::All, effort, shadow: false, skip: self.searched, enough };
        let mut findings = consolidate::search(scene, Some(allowance), &search);
        findings.wake.merge(wake);
        self.stillness.is_exhausted |=
            is_at_rest && findings.proposals.is_empty() && findings.stopped_at.is_none();
        // What is found in a cluster at rest has been there for as long as the rest has lasted.
        let found_at = if is_at_rest && !findings.has_passing_hindrance { self.stillness.since } else { now };
        let groups_of = |proposals: &[Proposal]| -> BTreeSet<usize> {
            proposals.iter().flat_map(|proposal| &proposal.instances).map(|(group, _)| *group).collect()
        };
        let mut with_saving = groups_of(&findings.proposals);
        if findings.proposals.is_empty() && findings.has_passing_hindrance {
            let held_up = consolidate::search(
                scene,
                Some(allowance),
                &Search { heed: Heed::Lasting, effort: Effort::Quick, ..search },
            );
            with_saving = groups_of(&held_up.proposals);
            findings.work += held_up.work;
        }
        self.searched = if findings.proposals.is_empty() { findings.stopped_at.unwrap_or(0) } else { 0 };
        for (index, group) in fleet.groups.iter().enumerate() {
            let Some(memory) = memory.get_mut(&group.cloud.name) else { continue };
            if with_saving.contains(&index) {
                memory.saving_since.get_or_insert(found_at);
            } else if findings.stopped_at.is_none()
                && findings.proposals.is_empty()
                && memory.moves.is_empty()
            {
                memory.saving_since = None;
            }
        }
        findings
    }

    /// Records what the groups in dry run would do.
    fn record_dry_runs(&mut self, inputs: Inputs<'_>, orders: &mut Orders) {
        let groups = &inputs.fleet.groups;
        if groups.iter().all(|group| !group.dry_run) {
            return;
        }
        for proposal in preview::all(inputs, Effort::Quick) {
            if proposal.instances.iter().any(|(group, _)| groups[*group].dry_run) {
                let subject = Subject::Node(proposal.nodes[0].clone());
                orders
                    .decisions
                    .push(Decision::conclusion(subject, Action::Move, &proposal).in_dry_run(true));
                let remark = Remark::in_dry_run(&proposal);
                self.remarks.extend(proposal.nodes.iter().map(|node| (node.clone(), remark.clone())));
            }
        }
    }
}

/// Whether so many pods are about to land that a move would be planned for a cluster that is soon another.
fn is_filling(inputs: Inputs<'_>) -> bool {
    let bought_for: usize = inputs.up.growth.values().map(|growth| growth.pods.len()).sum();
    let landing = inputs.up.expected.len() + bought_for;
    landing as f64 > FILLING_SHARE * inputs.judge.cluster.pods.len() as f64
}

/// The shortest `unneededTime` of all groups.
fn patience(fleet: &Fleet) -> Duration {
    fleet.groups.iter().map(|group| group.scale_down.unneeded_time).min().unwrap_or_default()
}

/// When the last of its groups' timers ends, and its youngest node has been up as long.
fn ripe_at(proposal: &Proposal, scene: &Scene<'_>, memory: &Memory) -> Timestamp {
    let mut ripe_at = Timestamp::MIN;
    if proposal.cause != Cause::Consolidation {
        return ripe_at;
    }
    for site in proposal.nodes.iter().filter_map(|node| scene.sites.get(&scene.board.find(node)?)) {
        let Group { scale_down: waits, cloud, .. } = site.group;
        let Some(memory) = memory.get(&cloud.name) else { continue };
        let timers = [
            (memory.saving_since, waits.unneeded_time),
            (Some(site.node.created), waits.unneeded_time.max(waits.delay_after_add)),
            (memory.grew_for_demand_at, waits.delay_after_add),
            (memory.shrank_at, waits.delay_after_delete),
            (memory.drain_failed_at, waits.delay_after_failure),
        ];
        ripe_at = timers
            .into_iter()
            .filter_map(|(since, wait)| Some(after(since?, wait)))
            .fold(ripe_at, Timestamp::max);
    }
    ripe_at
}

fn begin(
    proposal: &Proposal,
    width: u32,
    inputs: Inputs<'_>,
    memory: &mut Memory,
    orders: &mut Orders,
) -> (String, Targets) {
    let record = proposal.record(width, inputs.judge.now);
    for (group, new) in proposal.replacements.iter().zip(&proposal.purchases) {
        orders.purchases.push(Purchase {
            group: group.clone(),
            zone: new.zone.clone(),
            selection: new.selection.clone(),
            replaces: proposal.nodes.clone(),
        });
    }
    let mut decision = Decision::act(Subject::Node(record.id.as_str().into()), Action::Move, proposal);
    for (key, value) in [
        ("cause", format!("{:?}", proposal.cause)),
        ("nodes", proposal.nodes.join(" ")),
        ("evictions", proposal.evictions.to_string()),
        ("savingPerHour", format!("{:.3}", proposal.saving.per_hour)),
        ("priceBasis", proposal.saving.basis.as_str().to_owned()),
    ] {
        decision.details.insert(key.to_owned(), value);
    }
    orders.decisions.push(decision);
    let (id, home) = (record.id.clone(), &inputs.fleet.groups[proposal.instances[0].0].cloud.name);
    memory.entry(home.clone()).or_default().moves.push(record);
    (id, proposal.targets.clone())
}

fn may_undo_a_move(group: &Group, growth: &Growth) -> bool {
    let mut waiting = growth.pods.iter().filter(|pod| pod.node.is_none());
    if !group.is_fleet() {
        return waiting.next().is_some();
    }
    let wanted: i64 = waiting.map(|pod| pod.needs.requests.cpu.max(1)).sum();
    let owned: i64 = group.nodes().map(|(_, node)| node.allocatable.cpu).sum();
    wanted as f64 > owned as f64 * REGRETTED_SHARE_OF_A_FLEET
}
