//! The index and the planners alone, at sizes that the sandbox's API server will not hold. Objects are
//! read from JSON by the agents' own code.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kube::runtime::watcher::Event;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value as Json, json};
use slipway_agent::index::Feed;
use slipway_agent::wire::{self, Wire};
use slipway_core::autoscale::{Plans, Snapshot};
use slipway_core::cloud::{Instance, InstanceType, Launch, Lifecycle, ScalingGroup};
use slipway_core::cluster::{Cluster, Table};
use slipway_core::config::Config;
use slipway_core::disruption;
use slipway_core::fleet::{Memory, Pauses};
use slipway_core::gate::{Judge, Scope};
use slipway_core::offering::Offering;
use slipway_core::spec::Kind;
use slipway_core::time::Timestamp;
use slipway_integration::host::peak_memory;
use slipway_integration::objects::{merged, node};

use crate::report::{Report, median, millis};
use crate::resident::{APPS, PODS_PER_NODE};
use crate::shelf::Shelf;
use crate::workloads::{self, BURST, Group, Shape, replica, replica_set, requesting, three_groups};

const LARGE_NODES: usize = 5000;
const SEEDS: u64 = 5;

/// Runs one case in a process of its own, so that the peak memory is that case's alone.
fn case(arguments: &str) -> Json {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("--case")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

fn figure(case: &Json, name: &str) -> f64 {
    case[name].as_f64().unwrap()
}

pub fn large(report: &mut Report) {
    for (cpu, nodes) in [(16, "all busy"), (64, "all underused")] {
        let found = case(&format!("large {cpu}"));
        report.add(
            &format!("5,000 nodes and 150,000 pods, {nodes}: scale-down plan"),
            figure(&found, "ms"),
            "ms",
            1000.0,
        );
        report.add(
            &format!("5,000 nodes and 150,000 pods, {nodes}: peak memory, a relist included"),
            figure(&found, "MiB"),
            "MiB",
            250.0,
        );
    }
}

pub fn consolidation(report: &mut Report) {
    for (cpu, nodes) in [(16, "94% full"), (24, "63% full")] {
        let (found, title) =
            (case(&format!("consolidate {cpu}")), format!("5,000 nodes and 150,000 pods, {nodes}"));
        report.add(&format!("{title}: consolidation plan"), figure(&found, "ms"), "ms", 1000.0);
        report.add(&format!("{title}: nodes that its moves empty"), figure(&found, "nodes"), "nodes", None);
    }
}

pub fn variety(report: &mut Report) {
    for (kind, title, seeds) in [
        ("burst", "8 shapes, 3 groups", 1),
        ("varied", "500 shapes, 50 groups", SEEDS),
        ("fleet", "500 shapes, a fleet of 800 types in 3 zones and 2 markets", SEEDS),
    ] {
        for (scale, pods) in [(1, "5,000"), (10, "50,000")] {
            let cases: Vec<_> = (1..=seeds).map(|seed| case(&format!("{kind} {scale} {seed}"))).collect();
            let worst = |name| cases.iter().map(|case| figure(case, name)).fold(0.0, f64::max);
            report.add(&format!("{pods} pods, {title}: plan"), worst("ms"), "ms", None);
            report.add(
                &format!("{pods} pods, {title}: cost above that of perfect packing"),
                worst("excess"),
                "%",
                None,
            );
            report.add(&format!("{pods} pods, {title}: peak memory"), worst("MiB"), "MiB", None);
        }
    }
}

/// Prints the case's figures as JSON.
pub fn run_case(arguments: &[String]) {
    let number = |at: usize| arguments[at].parse::<usize>().unwrap();
    let figures = match arguments[0].as_str() {
        "large" => shrink(number(1) as i64),
        "consolidate" => consolidate(number(1) as i64),
        "burst" => grow(&three_groups(), &BURST.map(|(count, cpu, memory)| (count * number(1), cpu, memory))),
        "fleet" => {
            let mut random = StdRng::seed_from_u64(number(2) as u64);
            let shelf = Shelf::new(800, &mut random);
            grow_fleet(&shelf, &workloads::many_shapes(500, 10 * number(1), &mut random))
        }
        _ => {
            let mut random = StdRng::seed_from_u64(number(2) as u64);
            grow(
                &workloads::many_groups(50, &mut random),
                &workloads::many_shapes(500, 10 * number(1), &mut random),
            )
        }
    };
    println!("{}", merged(json!({"MiB": peak_memory(std::process::id())}), figures));
}

/// Lists the objects into a table, as a watch does.
fn list<W: Wire>(feed: &mut Feed<W>, table: &mut Table<W::Reduced>, objects: impl Iterator<Item = Json>) {
    let read = |mut object: Json| {
        if object["metadata"]["uid"].is_null() {
            object["metadata"]["uid"] =
                format!("{:0>36}", object["metadata"]["name"].as_str().unwrap()).into();
        }
        object["metadata"]["resourceVersion"] = "123456789".into();
        Event::InitApply(serde_json::from_str(&object.to_string()).unwrap())
    };
    for event in [Event::Init].into_iter().chain(objects.map(read)).chain([Event::InitDone]) {
        let step = feed.prepare(event);
        feed.apply(step, table);
    }
}

#[derive(Default)]
struct World {
    config: Config,
    cloud: BTreeMap<String, Arc<ScalingGroup>>,
    cluster: Cluster,
    memory: Memory,
}

impl World {
    fn add_group(&mut self, group: &Group, instances: Vec<Instance>) {
        let manifest: Json = serde_saphyr::from_str(&group.spec(100_000)).unwrap();
        assert!(self.config.put(Kind::NodeGroup, &group.name, &manifest["spec"], Default::default()));
        let machine = InstanceType {
            name: group.name.clone(),
            vcpus: group.cpu,
            memory_mib: group.memory_gib << 10,
            weight: 1,
            ..Default::default()
        };
        let found = ScalingGroup {
            name: group.name.clone(),
            min: 0,
            max: 100_000,
            desired: instances.len() as u32,
            zones: vec!["a".into()],
            instances,
            tags: BTreeMap::new(),
            suspended: Vec::new(),
            protects_new_instances: true,
            launch: Ok(Arc::new(Launch { types: vec![machine], ..Default::default() })),
        };
        self.cloud.insert(group.name.clone(), Arc::new(found));
    }

    fn add_owners(&mut self, count: usize) -> Vec<Json> {
        let owners: Vec<_> = (0..count).map(|n| replica_set(&format!("app-{n}"))).collect();
        list(&mut Feed::<wire::Controller>::default(), &mut self.cluster.controllers, owners.iter().cloned());
        owners
    }

    /// The median time of a pass, and the last plans.
    fn plan(&mut self) -> (f64, Plans) {
        self.plan_and(|plans, _| plans)
    }

    fn plan_and<T>(&mut self, go_on: impl Fn(Plans, &Judge<'_>) -> T) -> (f64, T) {
        let (now, scope, revisions, canaries) =
            (Timestamp::now(), Scope::default(), Default::default(), Default::default());
        let World { config, cloud, cluster, memory } = self;
        let judge = Judge {
            scope: &scope,
            config,
            revisions: &revisions,
            canaries: &canaries,
            cluster,
            gating_since: None,
            bypassed: false,
            now,
        };
        let mut once = || {
            let started = Instant::now();
            let planned = Plans::new(Snapshot::new(&judge, &Pauses::default(), true), cloud, memory);
            let result = go_on(planned, &judge);
            (millis(started.elapsed()), result)
        };
        (median((0..3).map(|_| once().0).collect()), once().1)
    }
}

/// Nodes of this many cores, each with the same pods.
fn large_world(cpu: i64) -> World {
    let (mut world, group) =
        (World::default(), Group { cpu, memory_gib: cpu * 4, ..three_groups().remove(1) });
    let id = |n: usize| format!("i-{n:017x}");
    let instance = |n| Instance {
        id: id(n),
        zone: "a".into(),
        instance_type: group.name.clone(),
        state: Lifecycle::Live,
        weight: 1,
        protected: true,
        outdated: false,
    };
    world.add_group(&group, (0..LARGE_NODES).map(instance).collect());
    let machine = |n| json!({"spec": {"providerID": format!("aws:///a/{}", id(n))}, "status": {"allocatable": group.allocatable()}});
    let nodes = (0..LARGE_NODES)
        .map(|n| merged(node(&id(n), "16", json!({"topology.kubernetes.io/zone": "a"})), machine(n)));
    list(&mut Feed::<wire::Node>::default(), &mut world.cluster.nodes, nodes);
    let (owners, mut feed) = (world.add_owners(APPS * 5), Feed::<wire::Pod>::default());
    // The second list is a relist, which the peak memory must include.
    for _ in 0..2 {
        let pod = |n: usize| {
            replica(
                &owners[n % owners.len()],
                n,
                merged(workloads::resident_pod(&id(n / PODS_PER_NODE)), workloads::running()),
            )
        };
        list(&mut feed, &mut world.cluster.pods, (0..LARGE_NODES * PODS_PER_NODE).map(pod));
    }
    world
}

fn consolidate(cpu: i64) -> Json {
    let mut world = large_world(cpu);
    for group in three_groups().iter().filter(|group| group.name != "general") {
        world.add_group(group, Vec::new());
    }
    let settings = json!({"disruption": {"consolidate": true}});
    assert!(world.config.put(Kind::Autoscaler, "default", &settings, Default::default()));
    let (ms, moves) = world.plan_and(|plans, judge| disruption::proposals(&plans, judge));
    json!({"ms": ms, "nodes": moves.iter().map(|proposal| proposal.nodes.len()).sum::<usize>()})
}

fn shrink(cpu: i64) -> Json {
    let (ms, Plans { down: plan, .. }) = large_world(cpu).plan();
    assert_eq!((plan.stays.len(), plan.unneeded.len() > LARGE_NODES / 2), (LARGE_NODES, cpu > 32));
    json!({"ms": ms})
}

fn grow(groups: &[Group], shapes: &[Shape]) -> Json {
    let mut world = World::default();
    for group in groups {
        world.add_group(group, Vec::new());
    }
    let (ms, Plans { up: plan, .. }) = plan_for(&mut world, shapes);
    let cost: f64 = groups
        .iter()
        .filter_map(|group| Some(group.price * plan.growth.get(&group.name)?.zones.len() as f64))
        .sum();
    let wares = groups.iter().map(|group| Ware {
        cpu: group.cpu as f64,
        gib: group.memory_gib as f64,
        price: group.price,
    });
    json!({"ms": ms, "excess": 100.0 * (cost / perfect_packing(&Vec::from_iter(wares), shapes) - 1.0)})
}

fn grow_fleet(shelf: &Shelf, shapes: &[Shape]) -> Json {
    let mut world = World::default();
    world.add_group(&three_groups()[0], Vec::new());
    let (name, group) = world.cloud.iter_mut().next().unwrap();
    let spec =
        json!({"autoScalingGroup": name, "maxSize": 10_000, "fleet": {"markets": ["spot", "on-demand"]}});
    assert!(world.config.put(Kind::NodeGroup, name, &spec, Default::default()));
    shelf.stock(Arc::make_mut(group), world.memory.entry(name.clone()).or_default());

    let (ms, Plans { up: plan, fleet, .. }) = plan_for(&mut world, shapes);
    let group = &fleet.groups[0];
    let selections = &plan.growth[&group.name].selections;
    let cost: f64 = selections.iter().map(|it| group.offering_for(it).unwrap().price().per_hour).sum();
    let ware = |offering: &Offering| {
        let free = &offering.shape().slot.free;
        Ware {
            cpu: free.cpu as f64 / 1000.0,
            gib: free.memory as f64 / f64::from(1 << 30),
            price: offering.price().per_hour,
        }
    };
    let peak = peak_memory(std::process::id());
    let wares: Vec<_> = group.assortment().unwrap().offerings().iter().map(ware).collect();
    json!({"ms": ms, "excess": 100.0 * (cost / perfect_packing(&wares, shapes) - 1.0), "MiB": peak})
}

fn plan_for(world: &mut World, shapes: &[Shape]) -> (f64, Plans) {
    let (owners, pods) = (world.add_owners(shapes.len()), workloads::shuffled(shapes, 1));
    let refused = json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}});
    let pod = |&(at, n): &(usize, usize)| {
        replica(&owners[at], n, merged(requesting(shapes[at].1, shapes[at].2), refused.clone()))
    };
    list(&mut Feed::<wire::Pod>::default(), &mut world.cluster.pods, pods.iter().map(pod));
    let (ms, plans) = world.plan();
    assert_eq!(plans.up.growth.values().map(|growth| growth.pods.len()).sum::<usize>(), pods.len());
    (ms, plans)
}

/// What pods can use of a node, and its price.
struct Ware {
    cpu: f64,
    gib: f64,
    price: f64,
}

/// The cost if pods and nodes could be cut at will. With two resources, at most two wares are needed.
fn perfect_packing(wares: &[Ware], shapes: &[Shape]) -> f64 {
    let cpu: f64 = shapes.iter().map(|(count, cpu, _)| *count as f64 * *cpu as f64 / 1000.0).sum();
    let gib: f64 = shapes.iter().map(|(count, _, memory)| *count as f64 * *memory as f64 / 1024.0).sum();
    let alone = wares.iter().map(|ware| ware.price * (cpu / ware.cpu).max(gib / ware.gib));
    let mixed = wares.iter().flat_map(|a| wares.iter().map(move |b| (a, b))).filter_map(|(a, b)| {
        let determinant = a.cpu * b.gib - b.cpu * a.gib;
        let of_a = (cpu * b.gib - gib * b.cpu) / determinant;
        let of_b = (gib * a.cpu - cpu * a.gib) / determinant;
        (determinant.abs() > 1e-6 && of_a >= 0.0 && of_b >= 0.0).then_some(of_a * a.price + of_b * b.price)
    });
    alone.chain(mixed).fold(f64::INFINITY, f64::min)
}
