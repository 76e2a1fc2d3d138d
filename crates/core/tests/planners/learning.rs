//! What a group's shape takes from its nodes, and when it lets go of it.

use std::sync::Arc;

use slipway_core::cluster::{Controller, DEVICE_CLAIMS, GPU, Needs, Node, OwnerRef, Pod};
use slipway_core::fit::{Board, Probe};
use slipway_core::spec::Kind;
use slipway_core::taint::{Taint, TaintEffect};

use crate::rig::Rig;
use crate::world::{World, needs, needs_label, needs_resource};

const ENI: &str = "vpc.amazonaws.com/pod-eni";

/// A group with one full node that the Engine has not seen yet.
fn with_a_node(change: impl FnOnce(&mut Node)) -> (Rig, String) {
    let (mut rig, nodes) = Rig::new(1, "", "");
    change(rig.world.node(&nodes[0]));
    rig.world.pods("first", 1, needs(3000, 64), Some(&nodes[0]));
    (rig, nodes[0].clone())
}

fn with_team(node: &mut Node) {
    node.labels.insert("team".into(), "ml".into());
}

fn without_team(node: &mut Node) {
    node.labels.remove("team");
}

fn with_debug_taint(node: &mut Node) {
    node.taints.push(Taint::new("debug", "", TaintEffect::NoSchedule));
}

/// The node goes, with its pods.
fn remove(rig: &mut Rig, node: &str) {
    rig.world.cluster.pods.retain(|_, pod| pod.node.as_deref() != Some(node));
    rig.world.fleet();
    rig.world.terminate(node);
    rig.world.pass(11);
    rig.poll();
}

fn new_template(rig: &mut Rig) {
    rig.world.launch_of("main").fingerprint.push('+');
    rig.poll();
}

#[test]
fn a_resource_that_comes_after_ready_is_waited_for_and_stays_in_the_shape() {
    let (mut rig, _) = with_a_node(|node| node.allocatable.set(ENI, 9));
    rig.world.pods("a", 1, needs_resource(ENI, 1), None);
    assert_eq!(rig.buy(), 1);
    let new = rig.deliver(|_| ());
    assert_eq!(rig.buy(), 0);
    rig.world.pass(5);
    rig.world.node(&new).allocatable.set(ENI, 9);
    rig.world.schedule();
    rig.world.pass(200);
    rig.world.pods("b", 1, needs_resource(ENI, 1), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_label_or_resource_that_comes_long_after_ready_is_learned_then() {
    let (mut rig, node) = with_a_node(|_| ());
    rig.world.pods("a", 1, needs_resource(ENI, 1), None);
    rig.world.pods("b", 1, needs_label("team", "ml"), None);
    rig.world.pass(3600);
    assert_eq!(rig.buy(), 0);
    rig.world.node(&node).allocatable.set(ENI, 9);
    assert_eq!(rig.buy(), 1);
    with_team(rig.world.node(&node));
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_resource_that_the_last_node_loses_as_it_stops_is_not_unlearned() {
    let (mut rig, node) = with_a_node(|node| node.allocatable.set(ENI, 9));
    rig.world.pass(3600);
    rig.step();
    rig.world.node(&node).allocatable.set(ENI, 0);
    rig.step();
    remove(&mut rig, &node);
    rig.world.pods("a", 1, needs_resource(ENI, 1), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_zone_label_that_comes_after_ready_has_no_second_node_bought() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("db", 1, needs_label("topology.ebs.csi.aws.com/zone", "a"), None);
    assert_eq!(rig.buy(), 1);
    rig.deliver(|node| _ = node.labels.remove("topology.ebs.csi.aws.com/zone"));
    rig.world.pass(100);
    assert_eq!(rig.buy(), 0);
}

#[test]
fn a_label_that_was_set_by_hand_costs_one_node_even_after_that_node_has_gone() {
    let (mut rig, _) = with_a_node(with_team);
    rig.world.pass(3600);
    rig.world.pods("a", 1, needs_label("team", "ml"), None);
    assert_eq!(rig.buy(), 1);
    let useless = rig.deliver(without_team);
    rig.step();
    rig.world.pass(120);
    assert_eq!(rig.buy(), 0);
    remove(&mut rig, &useless);
    assert_eq!(rig.buy(), 0);
}

#[test]
fn a_smaller_node_is_not_bought_again_once_only_larger_old_ones_are_left() {
    let (mut rig, _) = with_a_node(|_| ());
    rig.world.pass(3600);
    rig.world.pods("tight", 1, needs(3900, 64), None);
    assert_eq!(rig.buy(), 1);
    let useless = rig.deliver(|node| node.allocatable.cpu = 3800);
    assert_eq!(rig.buy(), 0);
    remove(&mut rig, &useless);
    assert_eq!(rig.buy(), 0);
}

#[test]
fn labels_outlast_a_new_image_until_a_current_node_has_settled_without_them() {
    let (mut rig, _) = with_a_node(with_team);
    rig.step();
    new_template(&mut rig);
    rig.world.pass(600);
    rig.world.pods("a", 1, needs_label("team", "ml"), None);
    assert_eq!(rig.buy(), 1);
    rig.deliver(without_team);
    assert_eq!(rig.buy(), 0);
    rig.world.pass(120);
    assert_eq!(rig.buy(), 0);
    assert!(rig.explain_pod("a").contains("lacks the label team=ml"));
}

#[test]
fn nodes_that_were_outdated_at_the_first_look_teach_their_labels() {
    let (mut rig, _) = with_a_node(with_team);
    rig.world.cloud("main").instances[0].outdated = true;
    rig.world.pods("a", 1, needs_label("team", "ml"), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_new_template_keeps_a_learned_taint_only_while_an_old_node_has_it() {
    let (mut rig, node) = with_a_node(with_debug_taint);
    rig.step();
    new_template(&mut rig);
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 0);
    remove(&mut rig, &node);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_learned_taint_is_flagged_and_goes_with_status_taints() {
    let (mut rig, node) = with_a_node(with_debug_taint);
    assert!(
        rig.notes().contains("has learned the taint debug:NoSchedule from a node, and nothing declares it")
    );
    remove(&mut rig, &node);
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 0);
    assert!(rig.explain_pod("web").contains("`slipway forget main`"));
    rig.world.put(Kind::Autoscaler, "default", "scaleUp: {statusTaints: [debug]}");
    assert_eq!(rig.buy(), 1);
}

#[test]
fn forget_drops_a_taint_that_the_only_node_still_has_and_keeps_its_labels() {
    let (mut rig, _) = with_a_node(|node| {
        with_team(node);
        with_debug_taint(node);
    });
    rig.world.pods("a", 1, needs_label("team", "ml"), None);
    assert_eq!(rig.buy(), 0);
    rig.forget();
    assert_eq!(rig.buy(), 1);
}

fn per_node_pod(world: &mut World, kind: &str, api_version: &str, node: &str) {
    world.pods("agent", 1, needs(1000, 1), Some(node));
    let owner = OwnerRef {
        api_version: api_version.into(),
        kind: kind.into(),
        name: "agent".into(),
        uid: "set".into(),
    };
    let now = world.now;
    world.edit_pods("agent", |pod| {
        (pod.owner, pod.is_pinned, pod.created) = (Some(Arc::new(owner.clone())), true, now);
    });
}

#[test]
fn a_daemon_counts_as_it_really_runs_even_after_its_last_pod_has_gone() {
    let (mut rig, node) = with_a_node(|_| ());
    let template = |cpu| {
        let daemon = Arc::new(Pod { needs: Arc::new(needs(cpu, 1)), ..Pod::default() });
        Arc::new(Controller { daemon: Some(daemon), ..Controller::default() })
    };
    rig.world.cluster.controllers.insert("set".into(), template(0));
    per_node_pod(&mut rig.world, "DaemonSet", "apps/v1", &node);
    rig.world.pods("big", 1, needs(3500, 64), None);
    assert_eq!(rig.buy(), 0);
    remove(&mut rig, &node);
    assert_eq!(rig.buy(), 0);
    rig.world.cluster.controllers.insert("set".into(), template(100));
    assert_eq!(rig.buy(), 1, "the template has been given requests of its own");
}

#[test]
fn a_daemon_that_lands_unforeseen_on_a_starting_node_has_no_second_node_bought() {
    let (mut rig, _) = Rig::new(0, "", "");
    let selecting = Needs { requests: needs(1500, 1).requests, ..needs_label("late", "true") };
    let daemon = Arc::new(Pod { needs: Arc::new(selecting), ..Pod::default() });
    let set = Arc::new(Controller { daemon: Some(daemon), ..Controller::default() });
    rig.world.cluster.controllers.insert("set".into(), set);
    rig.world.pods("big", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    let node = rig.deliver(|node| {
        node.labels.insert("late".into(), "true".into());
        node.taints.push(Taint::new("node.cilium.io/agent-not-ready", "", TaintEffect::NoSchedule));
    });
    assert_eq!(rig.buy(), 0);
    rig.world.node(&node).taints.clear();
    assert_eq!(rig.buy(), 0);
}

#[test]
fn a_per_node_pod_of_any_maker_costs_one_node() {
    for (kind, api_version) in
        [("DaemonSet", "apps.kruise.io/v1alpha1"), ("Agent", "example.com/v1"), ("Job", "batch/v1")]
    {
        let (mut rig, _) = Rig::new(0, "", "");
        rig.world.pods("big", 1, needs(3500, 64), None);
        assert_eq!(rig.buy(), 1);
        let node = rig.deliver(|_| ());
        per_node_pod(&mut rig.world, kind, api_version, &node);
        assert_eq!(rig.buy(), 0, "{kind}");
        remove(&mut rig, &node);
        assert_eq!(rig.buy(), 0, "{kind}");
    }
}

fn gpu_node(change: impl FnOnce(&mut Node)) -> (Rig, String) {
    let (mut rig, _) = Rig::new(0, "minSize: 1", "");
    rig.world.launch_of("main").types[0].accelerators.insert(GPU.into(), 1);
    assert_eq!(rig.buy(), 1);
    let node = rig.deliver(|node| {
        node.allocatable.set(GPU, 0);
        change(node);
    });
    (rig, node)
}

#[test]
fn a_node_with_shared_gpus_has_started() {
    let (mut rig, _) = gpu_node(|node| node.allocatable.set("nvidia.com/gpu.shared", 4));
    rig.step();
    rig.world.pass(3600);
    assert_eq!(rig.alerts(), "");
    rig.world.pods("infer", 2, needs_resource("nvidia.com/gpu.shared", 4), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_node_whose_gpus_go_through_device_claims_has_started() {
    let (mut rig, node) = gpu_node(|_| ());
    assert!(rig.explain_node(&node).contains("still starting; it does not offer nvidia.com/gpu yet"));
    rig.world.pods(
        "train",
        1,
        Needs { unmodelled: Some(DEVICE_CLAIMS.into()), ..needs(3000, 1) },
        Some(&node),
    );
    assert!(!rig.explain_node(&node).contains("starting"));
    rig.world.pass(3600);
    assert_eq!(rig.alerts(), "");
}

#[test]
fn the_schedulers_choice_stands_for_a_resource_that_the_node_does_not_advertise() {
    let (mut rig, node) = gpu_node(|_| ());
    let pod = Arc::new(Pod { needs: Arc::new(needs_resource(GPU, 1)), ..Pod::default() });
    let is_accepted = |world: &World| {
        let board = Board::new(&world.cluster);
        Probe::new(&board, &pod).check_schedulers_choice(&board.slots()[0]).is_ok()
    };
    assert!(is_accepted(&rig.world));
    rig.world.pods("other", 1, needs(3000, 1), Some(&node));
    assert!(!is_accepted(&rig.world), "its CPU still counts");
}

#[test]
fn devices_turned_off_cores_and_a_managed_groups_tags_shape_a_group_at_zero() {
    let mut world = World::default();
    world.group("main", 8, 16, "");
    world.put(Kind::NodeGroup, "main", "autoScalingGroup: main, maxSize: 9");
    let launch = world.launch_of("main");
    launch.types[0].devices.insert("aws.amazon.com/neuroncore".into(), 2);
    launch.types[0].enabled_vcpus = Some(4);
    launch
        .tags
        .insert("k8s.io/cluster-autoscaler/node-template/resources/example.com/fuse".into(), "3".into());
    launch.labels.insert("kubernetes.io/os".into(), "windows".into());
    let node = world.fleet().groups[0].shapes[0].slot.node.clone();
    let amounts =
        ["cpu", "aws.amazon.com/neuroncore", "example.com/fuse"].map(|name| node.allocatable.get(name));
    assert_eq!(amounts, [3920, 2, 3]);
    assert_eq!(node.label("beta.kubernetes.io/os"), Some("windows"));
}

#[test]
fn a_taint_that_a_new_node_has_lost_is_waited_for_on_the_next_until_that_has_settled() {
    let warming = |node: &mut Node| node.taints = vec![Taint::new("warming", "", TaintEffect::NoSchedule)];
    let (mut rig, _) = Rig::new(0, "", "scaleDown: {enabled: false}");
    rig.world.pods("first", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    let first = rig.deliver(warming);
    assert!(rig.explain_pod("first").starts_with("No node or group"));
    rig.world.pass(30);
    rig.world.node(&first).taints.clear();
    rig.world.schedule();

    rig.world.pods("second", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    rig.deliver(warming);
    assert!(rig.explain_pod("second").starts_with("There is room"));
    rig.world.pass(120);
    assert_eq!(rig.buy(), 0);
    assert!(rig.explain_pod("second").contains("the taint warming"));
}
