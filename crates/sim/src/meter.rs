//! What a run costs, what it must have cost at least, and what it does to the pods.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use microlp::{ComparisonOp, OptimizationDirection, Problem};
use serde::Serialize;
use slipway_core::cluster::{CPU, GPU, MEMORY, Name, Phase, Pod, Resources};
use slipway_core::time::{Timestamp, after, elapsed};

use crate::journal::{Actor, Entry, START};
use crate::scenario::{Pool, Scenario, Ware};
use crate::world::World;
use crate::world::aws::Group;
use crate::world::kube::api::{Change, is_daemon};

/// The bound is solved for the demand of this long, taken together.
const WINDOW: Duration = Duration::from_secs(60);

/// Cores, GiB and GPUs.
type Amounts = [f64; 3];

fn amounts(resources: &Resources) -> Amounts {
    [
        resources.get(CPU) as f64 / 1000.0,
        resources.get(MEMORY) as f64 / f64::from(1 << 30),
        resources.get(GPU) as f64,
    ]
}

/// What a node has left for workloads, and its price.
#[derive(Clone, Copy, Default)]
struct Supply {
    room: Amounts,
    price: f64,
}

impl Supply {
    fn of(pool: &Pool, world: &World) -> Supply {
        let host = world.new_host(pool, &pool.zones[0]);
        let mut room = host.node.allocatable.clone();
        room.subtract(&host.requested);
        Supply { room: amounts(&room), price: pool.machine.price }
    }

    fn add(&mut self, other: &Supply, times: f64) {
        self.price += other.price * times;
        for (room, more) in self.room.iter_mut().zip(other.room) {
            *room += more * times;
        }
    }
}

/// The least that these amounts can cost if pods and nodes may be cut at will.
fn least_cost(supplies: &[Supply], demand: Amounts) -> f64 {
    let mut problem = Problem::new(OptimizationDirection::Minimize);
    let nodes: Vec<_> =
        supplies.iter().map(|supply| problem.add_var(supply.price, (0.0, f64::INFINITY))).collect();
    for (resource, needed) in demand.into_iter().enumerate().filter(|(_, needed)| *needed > 0.0) {
        let room = nodes.iter().zip(supplies).map(|(nodes, supply)| (*nodes, supply.room[resource]));
        problem.add_constraint(room, ComparisonOp::Ge, needed);
    }
    let outcome = problem.solve().expect("pods that run fit the pools");
    outcome.into_solution().expect("no limit was set").objective()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    /// In USD, as is the bound.
    pub bill: f64,
    pub lower_bound: f64,
    /// The part of the bill for instances that ran no workload: booting, waiting to be removed, or leaving.
    pub bill_while_empty: f64,
    /// The part for what the other instances cost beyond the cheapest mix of nodes with as much room.
    pub bill_for_dearer_types: f64,
    pub peak_nodes: usize,
    pub pods: usize,
    /// From a pod's creation until it is bound, or deleted unbound.
    pub mean_wait_seconds: f64,
    pub p99_wait_seconds: f64,
    pub longest_wait_seconds: f64,
    pub pods_never_bound: usize,
    pub evictions: usize,
    /// At the end of each of the scenario's phases.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<PhaseFigures>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PhaseFigures {
    pub usd_per_hour: f64,
    /// From its start to the last change of a pod or a node.
    pub settled_seconds: f64,
    pub evictions: usize,
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  bill       {:.2} USD", self.bill)?;
        if self.lower_bound > 0.0 {
            let excess = 100.0 * (self.bill / self.lower_bound - 1.0);
            write!(f, ", {excess:.1}% over the lower bound of {:.2}", self.lower_bound)?;
        }
        writeln!(f, "\n  empty      {:.2} USD of it, for instances with no workload", self.bill_while_empty)?;
        writeln!(
            f,
            "  types      {:.2} USD, for smaller or dearer nodes than the cheapest",
            self.bill_for_dearer_types
        )?;
        let unused = self.bill - self.bill_while_empty - self.bill_for_dearer_types - self.lower_bound;
        writeln!(f, "  gaps       {:.2} USD, for room between pods", unused.max(0.0))?;
        writeln!(f, "  nodes      {} at the peak", self.peak_nodes)?;
        writeln!(f, "  pods       {}, of which {} were never bound", self.pods, self.pods_never_bound)?;
        let (mean, p99, longest) = (self.mean_wait_seconds, self.p99_wait_seconds, self.longest_wait_seconds);
        writeln!(f, "  waiting    mean {mean:.1} s, p99 {p99:.0} s, longest {longest:.0} s")?;
        writeln!(f, "  evictions  {}", self.evictions)?;
        for (number, PhaseFigures { usd_per_hour, settled_seconds, evictions }) in (1..).zip(&self.phases) {
            writeln!(
                f,
                "  phase {number}    {usd_per_hour:.2} USD/h after {settled_seconds:.0} s and {evictions} evictions"
            )?;
        }
        Ok(())
    }
}

/// A node that has workloads.
struct BusyNode {
    pods: u32,
    supply: Supply,
}

pub struct Meter {
    period: Range<Timestamp>,
    phase: Option<Duration>,
    supplies: Vec<Supply>,
    figures: Figures,
    last: Timestamp,
    price_per_hour: f64,
    busy: BTreeMap<Name, BusyNode>,
    /// The sum of the busy nodes.
    busy_total: Supply,
    /// That sum times hours, since `window_began`.
    held: Supply,
    /// Of the workloads that are on a node.
    requested: Resources,
    /// Those amounts times hours, since `window_began`.
    used: Amounts,
    window_began: Timestamp,
    waits: Vec<Duration>,
    unbound: BTreeSet<(Timestamp, Name)>,
}

fn takes_room(pod: &Pod) -> bool {
    pod.node.is_some() && pod.deleted.is_none() && pod.phase != Phase::Finished && !is_daemon(pod)
}

fn supply_of(node: &str, world: &World) -> Supply {
    let id = world.api.hosts().get(node).and_then(|host| host.node.instance.as_ref());
    match id.and_then(|id| world.aws.instance(id)) {
        Some(instance) => Supply::of(&instance.pool, world),
        None => Supply::default(),
    }
}

/// The pool itself, or each thing that its fleet may launch.
fn variants(pool: &Pool) -> Vec<Pool> {
    let Some(fleet) = &pool.fleet else { return vec![pool.clone()] };
    let mut variants = Vec::new();
    for market in &fleet.markets {
        let launching = |ware: &Ware| pool.launching(&ware.machine.name, &pool.zones[0], *market);
        variants.extend(fleet.wares.iter().filter_map(launching));
    }
    variants
}

impl Meter {
    pub fn new(scenario: &Scenario, world: &World) -> Meter {
        let supplies =
            scenario.pools.iter().flat_map(variants).map(|pool| Supply::of(&pool, world)).collect();
        Meter {
            period: after(START, scenario.warm_up)..after(START, scenario.length),
            phase: scenario.phase,
            supplies,
            figures: Figures::default(),
            last: START,
            price_per_hour: 0.0,
            busy: BTreeMap::new(),
            busy_total: Supply::default(),
            held: Supply::default(),
            requested: Resources::default(),
            used: Amounts::default(),
            window_began: START,
            waits: Vec::new(),
            unbound: BTreeSet::new(),
        }
    }

    pub fn observe(&mut self, world: &World, changes: &[Change]) {
        let now = world.env.now;
        self.accrue(now);
        self.price_per_hour = world.aws.groups().values().map(Group::price_per_hour).sum();
        if self.period.contains(&now) {
            self.figures.peak_nodes = self.figures.peak_nodes.max(world.api.hosts().len());
        }
        self.note_phase(now, !changes.is_empty());
        for change in changes {
            if let Change::Pod { old, new } = change {
                self.pod_changed(old.as_deref(), new.as_deref(), now);
                self.note_busy_nodes(old.as_deref(), new.as_deref(), world);
            }
        }
    }

    /// Which phase that time is in, and how far.
    fn phase_at(&self, time: Timestamp) -> Option<(usize, f64)> {
        let (length, since_start) = (self.phase?.as_secs_f64(), elapsed(START, time).as_secs_f64());
        self.period.contains(&time).then_some(((since_start / length) as usize, since_start % length))
    }

    fn note_phase(&mut self, now: Timestamp, has_changed: bool) {
        let Some((number, seconds)) = self.phase_at(now) else { return };
        self.figures.phases.resize(number + 1, PhaseFigures::default());
        self.figures.phases[number].usd_per_hour = self.price_per_hour;
        if has_changed {
            self.figures.phases[number].settled_seconds = seconds;
        }
    }

    fn accrue(&mut self, now: Timestamp) {
        let hours =
            elapsed(self.last.max(self.period.start), now.min(self.period.end)).as_secs_f64() / 3600.0;
        self.last = now;
        self.figures.bill += self.price_per_hour * hours;
        self.figures.bill_while_empty += (self.price_per_hour - self.busy_total.price).max(0.0) * hours;
        self.held.add(&self.busy_total, hours);
        for (used, requested) in self.used.iter_mut().zip(amounts(&self.requested)) {
            *used += requested * hours;
        }
        if elapsed(self.window_began, now) >= WINDOW {
            self.close_window();
        }
    }

    fn close_window(&mut self) {
        self.figures.lower_bound += least_cost(&self.supplies, std::mem::take(&mut self.used));
        let held = std::mem::take(&mut self.held);
        self.figures.bill_for_dearer_types += (held.price - least_cost(&self.supplies, held.room)).max(0.0);
        self.window_began = self.last;
    }

    fn note_busy_nodes(&mut self, old: Option<&Pod>, new: Option<&Pod>, world: &World) {
        let node_of = |pod: Option<&Pod>| pod.filter(|pod| takes_room(pod))?.node.clone();
        if let Some(node) = node_of(new) {
            let busy = self.busy.entry(node).or_insert_with_key(|node| {
                let supply = supply_of(node, world);
                self.busy_total.add(&supply, 1.0);
                BusyNode { pods: 0, supply }
            });
            busy.pods += 1;
        }
        if let Some(node) = node_of(old)
            && let Some(busy) = self.busy.get_mut(&node)
        {
            busy.pods -= 1;
            if busy.pods == 0 {
                self.busy_total.add(&busy.supply, -1.0);
                self.busy.remove(&node);
            }
        }
    }

    fn pod_changed(&mut self, old: Option<&Pod>, new: Option<&Pod>, now: Timestamp) {
        if let Some(pod) = old.filter(|pod| takes_room(pod)) {
            self.requested.subtract(&pod.needs.requests);
        }
        if let Some(pod) = new.filter(|pod| takes_room(pod)) {
            self.requested.add(&pod.needs.requests);
        }
        match (old, new) {
            (None, Some(pod)) if pod.node.is_none() && self.period.contains(&now) => {
                self.unbound.insert((pod.created, pod.uid.clone()));
            }
            (Some(pod), new) if new.is_none_or(|pod| pod.node.is_some()) => {
                let was_waiting = self.unbound.remove(&(pod.created, pod.uid.clone()));
                if was_waiting {
                    self.waits.push(elapsed(pod.created, now));
                    self.figures.pods_never_bound += usize::from(new.is_none());
                }
            }
            _ => {}
        }
    }

    pub fn finish(mut self, world: &World) -> Figures {
        self.close_window();
        self.waits.extend(self.unbound.iter().map(|(created, _)| elapsed(*created, self.last)));
        self.waits.sort_unstable();
        let waits = std::mem::take(&mut self.waits);
        let seconds = |at: usize| waits.get(at).map_or(0.0, Duration::as_secs_f64);
        let pods = waits.len();
        let evictions = world.env.journal.0.iter().filter(|(at, entry)| {
            matches!(entry, Entry::Evicted { pod, by: Actor::Slipway } if !is_daemon(pod))
                && self.period.contains(at)
        });
        let evictions: Vec<_> = evictions.map(|(at, _)| self.phase_at(*at)).collect();
        for (number, _) in evictions.iter().flatten() {
            self.figures.phases[*number].evictions += 1;
        }
        Figures {
            pods,
            mean_wait_seconds: waits.iter().sum::<Duration>().as_secs_f64() / pods.max(1) as f64,
            p99_wait_seconds: seconds(pods * 99 / 100),
            longest_wait_seconds: seconds(pods.saturating_sub(1)),
            pods_never_bound: self.figures.pods_never_bound + self.unbound.len(),
            evictions: evictions.len(),
            ..self.figures
        }
    }
}
