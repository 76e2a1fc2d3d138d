//! The world alone, with no autoscaler.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{GPU, Name, Pod};
use slipway_core::time::{after, elapsed};

use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Cause, Entry, START};
use crate::scenario::{App, Machine, Pool, Scenario, ZONES};
use crate::world::World;

fn pool() -> Pool {
    Pool::new("main", Machine { name: "test".into(), vcpus: 4, memory_gib: 16, gpus: 0, price: 1.0 }, 20)
}

fn world_of(pool: Pool) -> World {
    World::new(&Scenario { pools: vec![pool], ..Scenario::default() })
}

/// Calls `look` after everything that happens.
fn watch(world: &mut World, seconds: u64, mut look: impl FnMut(&World)) {
    let end = after(world.env.now, Duration::from_secs(seconds));
    world.run();
    while let Some(next) = world.next_due().filter(|next| *next <= end) {
        world.env.now = next;
        world.run();
        look(world);
    }
    world.env.now = end;
}

fn pass(world: &mut World, seconds: u64) {
    watch(world, seconds, |_| {});
}

fn resize(world: &mut World, size: u32) {
    world.aws.set_desired("main", size, Actor::Operator, &mut world.env).unwrap();
}

fn with_nodes(pool: Pool, count: u32) -> World {
    let mut world = world_of(pool);
    resize(&mut world, count);
    pass(&mut world, 200);
    world
}

fn zone_sizes(world: &World) -> [usize; 3] {
    ZONES.map(|zone| world.aws.groups()["main"].live().filter(|instance| *instance.zone == *zone).count())
}

fn pods_by_node(world: &World) -> Vec<usize> {
    world.api.hosts().values().map(|host| host.workloads().count()).collect()
}

fn ready_pods(world: &World) -> Vec<&Arc<Pod>> {
    world.api.pods().values().filter(|pod| pod.ready && pod.deleted.is_none()).collect()
}

fn causes(world: &World) -> Vec<Cause> {
    let cause = |(_, entry): &(_, Entry)| match entry {
        Entry::Terminating { cause, .. } => Some(*cause),
        _ => None,
    };
    world.env.journal.0.iter().filter_map(cause).collect()
}

#[test]
fn a_node_is_ready_40_to_120_seconds_after_its_launch_and_its_labels_and_gpus_come_later() {
    let mut pool = Pool { late_labels: [("late".into(), "true".into())].into(), ..pool() };
    pool.machine.gpus = 1;
    let mut world = world_of(pool);
    resize(&mut world, 20);
    let mut ready: BTreeSet<Name> = BTreeSet::new();
    watch(&mut world, 200, |world| {
        for node in world.api.hosts().values().map(|host| &host.node) {
            if node.ready && ready.insert(node.name.clone()) {
                assert_eq!((node.label("late"), node.allocatable.get(GPU)), (None, 0));
                let launch =
                    world.env.journal.0.iter().find(|(_, entry)| matches!(entry, Entry::Launched { .. }));
                assert!((40..=120).contains(&elapsed(launch.unwrap().0, world.env.now).as_secs()));
            }
        }
    });
    assert_eq!(ready.len(), 20);
    for node in world.api.hosts().values().map(|host| &host.node) {
        assert_eq!((node.label("late"), node.allocatable.get(GPU)), (Some("true"), 1));
    }
}

#[test]
fn the_scheduler_spreads_pods_and_marks_those_that_fit_nowhere() {
    let mut world = with_nodes(pool(), 3);
    let app = Arc::new(App::new("web", 1000, 64));
    world.controllers.scale(&app, 6);
    pass(&mut world, 30);
    assert_eq!(pods_by_node(&world), [2, 2, 2]);

    world.controllers.scale(&app, 11);
    pass(&mut world, 30);
    assert_eq!(pods_by_node(&world), [3, 3, 3]);
    assert_eq!(world.api.pods().values().filter(|pod| pod.unschedulable).count(), 2);
}

#[test]
fn a_rollout_replaces_every_pod_within_its_surge_and_its_unavailability() {
    let mut world = with_nodes(pool(), 3);
    let app = Arc::new(App::new("web", 100, 64));
    world.controllers.scale(&app, 8);
    pass(&mut world, 30);
    world.controllers.roll_out(&app);
    watch(&mut world, 300, |world| {
        assert!(ready_pods(world).len() >= 6);
        assert!(world.api.pods().values().filter(|pod| pod.deleted.is_none()).count() <= 10);
    });
    assert_eq!(world.api.pods().keys().filter(|uid| uid.starts_with("web-r2-")).count(), 8);
    assert_eq!(world.api.pods().len(), 8);
}

#[test]
fn a_budget_refuses_an_eviction_until_the_last_one_has_been_made_good() {
    let mut world = with_nodes(pool(), 1);
    world.controllers.scale(&Arc::new(App { budget: Some(1), ..App::new("web", 100, 64) }), 3);
    pass(&mut world, 30);
    let evict = |world: &mut World, uid: &str| world.api.evict(uid, world.env.now).is_ok();
    assert!(evict(&mut world, "web-r1-1") && !evict(&mut world, "web-r1-2"));
    pass(&mut world, 5);
    assert!(!evict(&mut world, "web-r1-2"));
    pass(&mut world, 10);
    assert!(evict(&mut world, "web-r1-2"));
}

#[test]
fn a_job_whose_instance_dies_starts_afresh_on_the_replacement() {
    let mut world = with_nodes(pool(), 1);
    world.controllers.run_job(&App::new("build", 100, 64), Duration::from_secs(600), &mut world.api);
    pass(&mut world, 500);
    world.strike(&Fault::InstanceDies).unwrap();
    pass(&mut world, 600);
    assert_eq!(ready_pods(&world)[0].node.as_deref(), Some("node-00002"));
    pass(&mut world, 200);
    assert!(world.api.pods().is_empty());
}

#[test]
fn a_frozen_node_turns_unready_and_its_pods_are_replaced_five_minutes_later() {
    let mut world = with_nodes(pool(), 1);
    world.controllers.scale(&Arc::new(App::new("web", 100, 64)), 1);
    pass(&mut world, 30);
    world.strike(&Fault::NodeFreezes(None)).unwrap();
    pass(&mut world, 340);
    assert!(!world.api.node("node-00001").unwrap().ready);
    assert_eq!(world.api.pods().len(), 1);
    pass(&mut world, 20);
    assert!(world.api.pods()["web-r1-2"].unschedulable);
}

#[test]
fn a_group_grows_evenly_over_its_zones_and_goes_round_a_stock_out() {
    let mut world = with_nodes(pool(), 4);
    assert_eq!(zone_sizes(&world), [2, 1, 1]);
    world.strike(&Fault::Outage(Outage::StockOut("main".into(), ZONES[1].into()), Duration::from_secs(900)));
    resize(&mut world, 6);
    pass(&mut world, 60);
    assert_eq!(zone_sizes(&world), [3, 1, 2]);
    assert!(world.aws.groups()["main"].failure_since(START).unwrap().message.contains(ZONES[1]));
}

#[test]
fn a_lower_size_terminates_only_unprotected_instances() {
    for (is_protected, left) in [(true, [2, 1, 1]), (false, [1, 1, 1])] {
        let mut world = with_nodes(Pool { has_scale_in_protection: is_protected, ..pool() }, 4);
        resize(&mut world, 3);
        pass(&mut world, 60);
        assert_eq!(zone_sizes(&world), left);
    }
}

#[test]
fn uneven_zones_are_balanced_by_a_launch_and_then_a_termination() {
    let mut world = with_nodes(Pool { has_scale_in_protection: false, rebalances_zones: true, ..pool() }, 4);
    world.aws.terminate("i-00002", true, Actor::Operator, &mut world.env).unwrap();
    pass(&mut world, 60);
    assert_eq!(zone_sizes(&world), [2, 1, 1]);
    pass(&mut world, 200);
    assert_eq!((zone_sizes(&world), causes(&world).pop()), ([1, 1, 1], Some(Cause::Rebalance)));
}

#[test]
fn a_read_may_lag_a_write_by_some_seconds() {
    let mut world = with_nodes(pool(), 1);
    world.strike(&Fault::Outage(Outage::AwsReadsLag, Duration::from_secs(60)));
    resize(&mut world, 2);
    let sizes = |world: &mut World| {
        BTreeSet::from_iter((0..50).map(|_| world.aws.groups()["main"].read(&mut world.env).unwrap().desired))
    };
    pass(&mut world, 2);
    assert_eq!(sizes(&mut world), [1, 2].into());
    pass(&mut world, 4);
    assert_eq!(sizes(&mut world), [2].into());
}

#[test]
fn a_refresh_and_a_managed_update_each_replace_every_instance_and_leave_the_size_as_it_was() {
    for (fault, peak) in
        [(Fault::InstanceRefresh("main".into()), 4), (Fault::ManagedUpdate("main".into()), 9)]
    {
        let mut world = with_nodes(Pool { has_scale_in_protection: false, ..pool() }, 3);
        world.strike(&fault).unwrap();
        let mut most = 0;
        watch(&mut world, 3600, |world| most = most.max(world.aws.groups()["main"].live().count()));
        let group = &world.aws.groups()["main"];
        assert_eq!(Vec::from_iter(group.live().map(|instance| instance.version)), [2; 3], "{fault}");
        assert_eq!((group.desired, group.max, most), (3, 40, peak), "{fault}");
    }
}
