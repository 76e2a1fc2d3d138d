//! What a run is made of: node groups, settings, and a script of what users do and what goes wrong.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value as Json, json};
use slipway_core::cloud::{Market, ScalingGroup};
use slipway_core::cluster::{GPU, Name, Needs, Node, Resources};
use slipway_core::config::{Config, Stamp};
use slipway_core::schema::Labels;
use slipway_core::spec::{AUTOSCALER_NAME, Kind};
use slipway_core::taint::Taint;

use crate::fault::Fault;

pub const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    pub pools: Vec<Pool>,
    pub daemons: Vec<App>,
    /// The Autoscaler's spec.
    pub settings: Json,
    /// Replaces `settings` once the script has ended, if those would never let the cluster come to rest.
    pub calm_settings: Option<Json>,
    /// Each action with its time from the start.
    pub script: Vec<(Duration, Action)>,
    /// When the script and all faults have ended.
    pub length: Duration,
    /// The bill and the waits are measured from here to `length`.
    pub warm_up: Duration,
    /// How long after `length` the cluster must have come to rest. If zero, it need not.
    pub calm: Duration,
    pub pace: Pace,
    /// Where the script falls into phases, how long each lasts.
    pub phase: Option<Duration>,
}

/// How often the Engine takes a step. New demand, outcomes and wakes get one at once in either case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    /// As the agent does. Steps are also taken where none is due, to see that they find nothing to do.
    #[default]
    Exact,
    /// Other changes wait for some seconds, so that a long run ends soon.
    Brisk,
}

impl Pace {
    /// A change that brings no new demand is planned for at most this often.
    pub fn planning_interval(self) -> Duration {
        match self {
            Pace::Exact => Duration::from_millis(200),
            Pace::Brisk => Duration::from_secs(5),
        }
    }
}

impl Scenario {
    pub fn at(&mut self, time: Duration, action: Action) {
        self.script.push((time, action));
    }

    pub fn config(&self, settings: &Json) -> Result<Config, String> {
        let mut config = Config::default();
        config.put(Kind::Autoscaler, AUTOSCALER_NAME, settings, Stamp::default());
        for pool in &self.pools {
            config.put(Kind::NodeGroup, &pool.name, &pool.node_group(), Stamp::default());
        }
        match config.rejected.first_key_value() {
            Some(((kind, name), rejected)) => Err(format!("{kind} {name}: {}", rejected.reason)),
            None => Ok(config),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Makes the Deployment if there is none of that name, and sets its replicas.
    Scale(Arc<App>, u32),
    Rollout(Arc<App>),
    Delete(Arc<App>),
    /// A Job of one pod, which runs for this long and starts afresh if it is lost.
    RunJob(Arc<App>, Duration),
    Strike(Fault),
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub name: Cow<'static, str>,
    pub vcpus: i64,
    pub memory_gib: i64,
    pub gpus: i64,
    /// USD an hour.
    pub price: f64,
}

impl Machine {
    /// How many network interfaces it has, and how many addresses on each.
    pub fn network(&self) -> (i64, i64) {
        if self.vcpus < 16 { (4, 15) } else { (8, 30) }
    }

    pub fn capacity(&self) -> Resources {
        let (interfaces, addresses) = self.network();
        let mut capacity = Resources {
            cpu: self.vcpus * 1000,
            memory: (self.memory_gib << 30) / 100 * 96,
            storage: 20 << 30,
            pods: (interfaces * (addresses - 1) + 2).min(110),
            ..Resources::default()
        };
        capacity.set(GPU, self.gpus);
        capacity
    }

    pub fn allocatable(&self) -> Resources {
        let mut allocatable = self.capacity();
        allocatable.cpu -= 70 + self.vcpus * 5 / 2;
        allocatable.memory -= (355 + 11 * allocatable.pods) << 20;
        allocatable.storage -= 3 << 30;
        allocatable
    }
}

/// An instance type that a fleet may launch.
#[derive(Clone, Debug)]
pub struct Ware {
    pub machine: Machine,
    /// `None` if it is not sold as Spot.
    pub spot_price: Option<f64>,
    /// From 0 for the deepest Spot pools to 4 for those most often interrupted.
    pub interruption_band: u32,
}

impl Ware {
    pub fn price(&self, market: Market) -> Option<f64> {
        if market == Market::Spot { self.spot_price } else { Some(self.machine.price) }
    }
}

/// What AWS sells to a pool whose NodeGroup has a fleet, and where that may buy.
#[derive(Clone, Debug)]
pub struct FleetPool {
    pub wares: Vec<Ware>,
    pub markets: Vec<Market>,
}

impl FleetPool {
    pub fn ware(&self, name: &str) -> Option<&Ware> {
        self.wares.iter().find(|ware| ware.machine.name == name)
    }
}

/// An Auto Scaling group, its launch template, and the NodeGroup of the same name.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    pub name: String,
    pub machine: Machine,
    pub zones: Vec<Name>,
    pub min_size: u32,
    pub max_size: u32,
    pub labels: Labels,
    /// A controller sets these some seconds after a node is Ready. The NodeGroup declares them.
    pub late_labels: Labels,
    /// A controller adds these some seconds after a node is Ready. Nothing declares them.
    pub late_resources: BTreeMap<String, i64>,
    pub taints: Vec<Taint>,
    /// A network agent lifts it some seconds after a node is Ready.
    pub has_startup_taint: bool,
    pub has_scale_in_protection: bool,
    pub rebalances_zones: bool,
    /// How long a lifecycle hook keeps a terminating instance running.
    pub termination_hook: Duration,
    /// The NodeGroup's `headroom`.
    pub headroom: Option<Json>,
    /// Its lifecycle hook is aimed at the interruption queue.
    pub announces_hooks: bool,
    pub is_spot: bool,
    /// All of its machine is allocatable, as the NodeGroup declares.
    pub is_ideal: bool,
    /// From the request to a Ready node, in place of the usual random times.
    pub boot: Option<Duration>,
    pub fleet: Option<Arc<FleetPool>>,
    /// For the copy of a real group, in place of `machine` and all that describes its nodes.
    pub original: Option<Original>,
}

/// A real Auto Scaling group.
#[derive(Clone, Debug)]
pub struct Original {
    pub group: ScalingGroup,
    /// By zone, what its next node will be.
    pub nodes: BTreeMap<String, Arc<Node>>,
    /// If it is a fleet, as it was surveyed.
    pub fleet: Option<Arc<slipway_core::fleet::Group>>,
}

impl Pool {
    /// Over all zones, and set up as the manual advises.
    pub fn new(name: &str, machine: Machine, max_size: u32) -> Pool {
        Pool {
            name: name.to_owned(),
            machine,
            zones: ZONES.map(Name::from).into(),
            max_size,
            has_scale_in_protection: true,
            ..Pool::default()
        }
    }

    /// The pool as it would be if its template launched this. `None` if AWS does not sell it.
    pub fn launching(&self, instance_type: &str, zone: &str, market: Market) -> Option<Pool> {
        let mut pool = Pool { is_spot: market == Market::Spot, ..self.clone() };
        if let Some(original) = &mut pool.original {
            let offering = original.fleet.as_ref()?.assortment()?.find(instance_type, zone, market)?;
            pool.machine.price = offering.price().per_hour;
            original.nodes = [(zone.to_owned(), offering.shape().slot.node.clone())].into();
            pool.machine.name = instance_type.to_owned().into();
        } else {
            let ware = self.fleet.as_ref()?.ware(instance_type)?;
            pool.machine = Machine { price: ware.price(market)?, ..ware.machine.clone() };
        }
        Some(pool)
    }

    pub fn market(&self) -> Market {
        let original = self.original.as_ref().filter(|original| original.fleet.is_none());
        let original = original.and_then(|original| original.group.launch.as_ref().ok()?.market);
        original.unwrap_or(if self.is_spot { Market::Spot } else { Market::OnDemand })
    }

    pub fn allocatable(&self) -> Resources {
        let mut allocatable = self.machine.allocatable();
        if self.is_ideal {
            (allocatable.cpu, allocatable.memory) =
                (self.machine.vcpus * 1000, self.machine.memory_gib << 30);
        }
        allocatable.extended.extend(self.late_resources.clone());
        allocatable
    }

    fn node_group(&self) -> Json {
        let mut labels = self.labels.clone();
        labels.extend(self.late_labels.clone());
        let resources = if self.is_ideal { self.allocatable().show() } else { BTreeMap::new() };
        let markets =
            |fleet: &Arc<FleetPool>| Vec::from_iter(fleet.markets.iter().map(|market| market.as_str()));
        json!({
            "fleet": self.fleet.as_ref().map(|fleet| json!({"markets": markets(fleet)})),
            "autoScalingGroup": self.name,
            "minSize": self.min_size,
            "maxSize": self.max_size,
            "pricePerHour": self.fleet.is_none().then_some(self.machine.price),
            "template": {"labels": labels, "taints": self.taints, "resources": resources},
            "headroom": self.headroom,
        })
    }
}

/// What the pods of one Deployment, Job or DaemonSet are like. They have the label `app`.
#[derive(Clone, Debug)]
pub struct App {
    pub name: String,
    pub needs: Needs,
    /// Its pods say that they are not safe to evict.
    pub is_protected: bool,
    /// A disruption budget's `maxUnavailable`.
    pub budget: Option<u32>,
    /// From being bound to being Ready.
    pub start_time: Duration,
    /// From being deleted to having stopped.
    pub stop_time: Duration,
    /// Millicores that its pods request and, for a DaemonSet, its template does not, as under a LimitRange.
    pub admitted_cpu: i64,
    /// Each pod takes this many of its node's [`LOCAL_DISKS`], which only the scheduler knows of.
    pub local_disks: u32,
}

pub const LOCAL_DISKS: u32 = 1;

impl App {
    pub fn new(name: impl Into<String>, cpu_milli: i64, memory_mib: i64) -> App {
        let requests =
            Resources { cpu: cpu_milli, memory: memory_mib << 20, pods: 1, ..Resources::default() };
        App {
            name: name.into(),
            needs: Needs { requests, ..Needs::default() },
            is_protected: false,
            budget: None,
            start_time: Duration::from_secs(10),
            stop_time: Duration::from_secs(5),
            admitted_cpu: 0,
            local_disks: 0,
        }
    }
}
