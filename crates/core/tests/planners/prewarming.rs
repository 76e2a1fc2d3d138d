//! Nodes for pods that are still held.

use std::sync::Arc;

use slipway_core::gate::{GATE, RESERVED_NODE};
use slipway_core::spec::Kind;

use crate::growth::HEADROOM;
use crate::world::{World, needs};

/// Two-CPU pods of `app` that wait on a check, behind these scheduling gates.
fn hold(world: &mut World, app: &str, count: u32, gates: &[&str]) {
    world.put(Kind::Check, "smoke", "external: {}");
    world.put(Kind::Gate, "all", "checks: [smoke]");
    world.pods(app, count, needs(2000, 1), None);
    for pod in world.cluster.pods.values_mut().filter(|pod| pod.name.starts_with(app)).map(Arc::make_mut) {
        (pod.unschedulable, pod.scheduling_gates) = (false, gates.iter().map(ToString::to_string).collect());
    }
}

#[test]
fn held_pods_prewarm_under_either_policy_within_a_budget_and_for_a_time() {
    for policy in [String::new(), format!("{HEADROOM}}}")] {
        let mut world = World::default();
        world.group("main", 2, 8, &policy);
        world.put(Kind::Autoscaler, "default", "prewarm: {maxNodes: 3, maxHold: 30m}");
        hold(&mut world, "queued", 5, &[GATE, "example.com/queue"]);
        assert_eq!(world.growth(), "");
        hold(&mut world, "web", 5, &[GATE]);
        assert_eq!(world.request().growth["main"].zones.len(), 3);
        for _ in 0..3 {
            world.launch("main", "a");
        }
        let (up, down) = world.plan();
        assert_eq!(
            (up.growth.len(), up.wanted.len(), down.unneeded.len() + down.retirements.len()),
            (0, 3, 0)
        );
        world.pass(30 * 60);
        assert!(world.plan().0.wanted.is_empty());
    }
}

#[test]
fn real_demand_comes_before_prewarming_and_a_gate_can_opt_out() {
    let mut world = World::default();
    world.group("main", 2, 8, "maxSize: 3");
    hold(&mut world, "held", 5, &[GATE]);
    world.pods("real", 2, needs(2000, 1), None);
    assert_eq!(
        world.plan().0.growth["main"].pods.iter().filter(|pod| pod.name.starts_with("real")).count(),
        2
    );
    assert_eq!(world.growth(), "main:3");
    world.put(Kind::Gate, "all", "checks: [smoke], prewarm: false");
    assert_eq!(world.growth(), "main:2");
}

#[test]
fn a_headroom_group_that_ignores_starving_pods_still_prewarms() {
    let mut world = World::default();
    world.group("main", 2, 8, &format!("{HEADROOM}, scaleOnStarve: false}}"));
    let node = world.launch("main", "a");
    world.pods("busy", 1, needs(1000, 1), Some(&node));
    hold(&mut world, "web", 2, &[GATE]);
    assert_eq!(world.growth(), "main:2");
}

#[test]
fn a_permit_reservation_keeps_its_node_until_the_hold_is_too_long() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    let node = world.launch("main", "a");
    hold(&mut world, "web", 1, &[]);
    for pod in world.cluster.pods.values_mut().map(Arc::make_mut) {
        (pod.scheduler, pod.annotations) =
            ("slipway".into(), Arc::new([(RESERVED_NODE.into(), node.clone())].into()));
    }
    assert!(world.plan().0.wanted.contains(node.as_str()));
    world.pass(30 * 60);
    assert!(world.plan().0.wanted.is_empty());
}

#[test]
fn under_a_bypass_held_pods_are_real_demand() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    hold(&mut world, "web", 15, &[GATE]);
    assert_eq!(world.growth(), "main:10");
    world.bypassed = true;
    assert_eq!(world.growth(), "main:15");
}
