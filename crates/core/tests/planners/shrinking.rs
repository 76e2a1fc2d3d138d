//! Which nodes a plan removes.

use std::sync::Arc;

use slipway_core::cluster::{Budget, HOSTNAME_LABEL, InclusionPolicy, Name, Needs, Node, Spread};
use slipway_core::drain::Reason;
use slipway_core::fleet::taints::{RETIRING, stamped};
use slipway_core::gate::RESERVED_NODE;
use slipway_core::scale_down::{self, Stay};
use slipway_core::spec::Kind;
use slipway_core::taint::TaintEffect;

use crate::world::{World, app_selector, needs};

const HEADROOM: &str = "headroom: {scaleUpPercent: 70, slowRemovalBelowPercent: 50, fastRemovalBelowPercent: 10, hardDeleteGracePeriod: 1h}";

fn group_of<const N: usize>(more: &str) -> (World, [String; N]) {
    let mut world = World::default();
    world.group("main", 4, 16, more).zones = vec!["a".into(), "b".into()];
    let nodes = [(); N].map(|()| world.launch("main", "a"));
    (world, nodes)
}

/// The nodes that go once every wait is over.
fn removed(world: &mut World) -> Vec<String> {
    world.plan();
    world.pass(1200);
    world.plan().1.removals.iter().map(|removal| removal.node.name.to_string()).collect()
}

#[test]
fn a_node_goes_only_after_its_unneeded_time_and_its_groups_own_cool_down() {
    let (mut world, [node]) = group_of("");
    world.group("other", 4, 16, "");
    world.plan();
    world.pass(599);
    assert!(matches!(world.plan().1.stays[node.as_str()], Stay::Unneeded(_)));
    world.pass(1);
    world.memory.get_mut("other").unwrap().grew_at = Some(world.now);
    assert_eq!(world.plan().1.removals.len(), 1);
    world.memory.get_mut("main").unwrap().grew_at = Some(world.now);
    assert!(matches!(world.plan().1.stays[node.as_str()], Stay::CoolingDown(..)));
}

#[test]
fn removals_share_the_free_room_and_the_budgets() {
    let (mut world, nodes) = group_of::<4>("");
    world.pods("big", 1, needs(2100, 1), Some(&nodes[0]));
    for node in &nodes[1..] {
        world.pods("web", 1, needs(1900, 1), Some(node));
    }
    assert_eq!(removed(&mut world).len(), 2);
    let budget = Budget {
        namespace: "default".into(),
        selector: app_selector("web"),
        disruptions_allowed: 1,
        ..Default::default()
    };
    world.cluster.budgets.insert("default/web".into(), Arc::new(budget));
    assert_eq!(removed(&mut world).len(), 1);
}

#[test]
fn the_dearest_node_and_the_fullest_zone_go_first_and_limits_hold() {
    let (mut world, in_a) = group_of::<3>("minSize: 2");
    world.launch("main", "b");
    let gone = removed(&mut world);
    assert!(gone.len() == 2 && gone.iter().all(|node| in_a.contains(node)), "{gone:?}");

    let (mut world, _) = group_of::<2>("pricePerHour: 1");
    world.group("dear", 4, 16, "pricePerHour: 2");
    let dear = world.launch("dear", "a");
    world.put(Kind::Autoscaler, "default", "scaleDown: {maxEmptyBulk: 1}");
    assert_eq!(removed(&mut world), [dear]);
}

#[test]
fn a_drained_node_still_counts_in_a_spread_unless_its_taint_is_honoured() {
    for (node_taints_policy, expected) in [(None, 0), (Some(InclusionPolicy::Honor), 1)] {
        let (mut world, nodes) = group_of::<3>("minSize: 2");
        let spread = Spread {
            max_skew: 1,
            topology_key: HOSTNAME_LABEL.into(),
            label_selector: app_selector("web"),
            node_taints_policy,
            ..Default::default()
        };
        for node in &nodes {
            world.pods("web", 1, Needs { spread: vec![spread.clone()], ..needs(100, 1) }, Some(node));
        }
        assert_eq!(removed(&mut world).len(), expected);
    }
}

#[test]
fn a_reservation_or_an_annotation_keeps_a_node() {
    let (mut world, nodes) = group_of::<4>("");
    world.pods("held", 1, needs(100, 1), None);
    for pod in world.cluster.pods.values_mut().map(Arc::make_mut) {
        (pod.scheduler, pod.unschedulable, pod.annotations) =
            ("slipway".into(), false, Arc::new([(RESERVED_NODE.into(), nodes[0].clone())].into()));
    }
    world
        .node(&nodes[1])
        .annotations
        .insert("cluster-autoscaler.kubernetes.io/scale-down-disabled".into(), "true".into());
    world.node(&nodes[2]).annotations.insert("atlassian.com/no-delete".into(), "debugging".into());
    assert_eq!(removed(&mut world), [nodes[3].clone()]);
}

#[test]
fn unready_nodes_go_unless_too_much_of_the_cluster_is_unready() {
    let (mut world, nodes) = group_of::<6>("minSize: 6");
    world.plan();
    for node in &nodes[..3] {
        world.node(node).ready = false;
    }
    assert_eq!(removed(&mut world), nodes[..3]);
    assert!(world.plan().1.removals.iter().all(|removal| !removal.record.decrement));
    world.node(&nodes[3]).ready = false;
    assert_eq!(removed(&mut world), [""; 0]);
}

#[test]
fn a_surplus_that_aws_made_itself_is_not_drained_as_excess() {
    let (mut world, nodes) = group_of::<3>("maxSize: 2");
    for node in &nodes {
        world.pods("web", 1, needs(3000, 1), Some(node));
    }
    assert_eq!(world.plan().1.removals.len(), 1);
    world.cloud("main").desired = 2;
    assert_eq!(world.plan().1.removals.len(), 0);
}

#[test]
fn headroom_taints_the_oldest_and_stops_before_the_rest_would_be_over_the_threshold() {
    let (mut world, nodes) = group_of::<5>(
        "headroom: {scaleUpPercent: 60, slowRemovalBelowPercent: 50, fastRemovalBelowPercent: 40, fastRemovalRate: 5, hardDeleteGracePeriod: 1h}",
    );
    for node in &nodes {
        world.pods("job", 1, needs(1400, 1), Some(node));
    }
    let retired: Vec<_> = world.plan().1.retirements.iter().map(|(_, node)| node.name.to_string()).collect();
    assert_eq!(retired, nodes[..2]);
}

#[test]
fn unready_nodes_of_no_group_count_towards_an_outage() {
    let (mut world, nodes) = group_of::<10>("");
    world.plan();
    world.cloud("main").instances.truncate(4);
    for node in &nodes {
        world.node(node).ready = false;
    }
    assert_eq!(removed(&mut world), [""; 0]);
    assert_eq!(world.plan().1.stays[nodes[0].as_str()], Stay::ClusterUnready);
}

#[test]
fn pods_below_the_cut_off_neither_keep_a_node_nor_use_up_headroom() {
    let filler = Needs { priority: -11, ..needs(4000, 1) };
    let (mut world, [node]) = group_of("");
    world.pods("filler", 1, filler.clone(), Some(&node));
    assert_eq!(removed(&mut world), [node]);

    let (mut world, [node]) = group_of(HEADROOM);
    world.pods("filler", 1, filler, Some(&node));
    assert_eq!(world.growth(), "");
}

#[test]
fn the_dead_node_of_an_instance_that_registered_again_is_not_its_node() {
    let (mut world, nodes) = group_of::<3>("");
    for node in &nodes {
        world.pods("web", 1, needs(3000, 1), Some(node));
        let name: Name = format!("old-{node}").into();
        let dead = Node { name: name.clone(), ready: false, ..world.node(node).clone() };
        world.cluster.nodes.insert(name, Arc::new(dead));
    }
    assert_eq!(removed(&mut world), [""; 0]);
}

#[test]
fn an_instance_is_not_reaped_while_a_node_without_a_provider_id_could_be_it() {
    let (mut world, [first]) = group_of("");
    world.pods("web", 1, needs(4000, 1), Some(&first));
    world.pods("more", 1, needs(4000, 1), None);
    world.pass(60);
    world.request();
    let second = world.launch("main", "a");
    (world.node(&second).instance, world.node(&second).anonymous) = (None, true);
    world.plan();
    world.pass(16 * 60);
    let plan = world.plan().1;
    assert_eq!((plan.strays.len(), plan.anonymous.as_deref()), (0, Some(second.as_str())));
    world.node(&second).created = Default::default();
    assert_eq!(world.plan().1.strays, [("main".into(), second)]);
}

#[test]
fn a_drain_ends_when_the_config_would_no_longer_start_it() {
    let objection = |reason: Reason, change: &dyn Fn(&mut World)| {
        let (mut world, [_]) = group_of(HEADROOM);
        let group = &world.fleet().groups[0];
        let record = scale_down::record(group, &group.members[0], reason, true, world.now);
        change(&mut world);
        record.objection(&world.config).unwrap_or_default()
    };
    let turn_off = |world: &mut World| world.put(Kind::Autoscaler, "default", "scaleDown: {enabled: false}");
    for reason in [Reason::Deadline, Reason::Unready, Reason::AboveMaxSize, Reason::Empty] {
        assert_eq!(objection(reason.clone(), &|_| {}), "");
        assert_eq!(objection(reason, &turn_off), "scale-down was turned off");
    }
    let asked = || Reason::Requested("admin".into());
    assert_eq!(objection(asked(), &turn_off), "");
    assert_eq!(objection(asked(), &|world| world.config.node_groups.clear()), "its NodeGroup has gone");
    assert_eq!(
        objection(asked(), &|world| _ = world.group("main", 4, 16, "dryRun: true")),
        "its group is in dry run"
    );
    assert_eq!(
        objection(Reason::Deadline, &|world| _ = world.group("main", 4, 16, "")),
        "its group has no headroom policy"
    );
}

#[test]
fn nothing_goes_while_aws_has_launched_an_instance_ahead_of_ending_another() {
    let (mut world, [old, _]) = group_of("");
    world.plan();
    world.pass(600);
    world.launch("main", "b");
    world.cloud("main").desired = 2;
    let (_, plan) = world.plan();
    assert!(
        plan.removals.is_empty()
            && plan.stays[old.as_str()].to_string().starts_with("AWS launched an instance ahead")
    );

    world.terminate(&old);
    world.cloud("main").desired = 2;
    assert_eq!(removed(&mut world).len(), 2);
}

#[test]
fn headroom_keeps_room_for_the_replicas_that_a_retired_node_will_give_back() {
    for (owner, retirements) in [("ReplicaSet", 0), ("Job", 1)] {
        let (mut world, nodes) = group_of::<3>(HEADROOM);
        for (node, cpu) in nodes.iter().zip([3000, 1200, 1200]) {
            world.pods("work", 1, needs(cpu, 1), Some(node));
        }
        for pod in world.cluster.pods.values_mut() {
            Arc::make_mut(Arc::make_mut(pod).owner.as_mut().unwrap()).kind = owner.into();
        }
        let now = world.now;
        world.node(&nodes[0]).taints.push(stamped(RETIRING, TaintEffect::NoSchedule, now));
        assert_eq!(world.plan().1.retirements.len(), retirements, "{owner}");
    }
}

#[test]
fn headroom_keeps_room_for_the_replicas_of_an_instance_that_aws_has_just_ended() {
    let (mut world, nodes) = group_of::<3>(HEADROOM);
    for (node, cpu) in nodes.iter().zip([3600, 1200, 1200]) {
        world.pods("work", 1, needs(cpu, 1), Some(node));
    }
    assert!(world.plan().1.retirements.is_empty());
    let group = world.cloud("main");
    group.instances.remove(0);
    group.desired = 2;
    assert!(world.plan().1.retirements.is_empty());
    world.pass(300);
    assert_eq!(world.plan().1.retirements.len(), 1, "they have not come back");
}

#[test]
fn an_instance_that_has_yet_to_register_does_not_make_up_the_minimum() {
    let (mut world, [node]) = group_of("minSize: 1, scaleDown: {unneededTime: 0s}");
    let booting = world.launch("main", "a");
    world.cluster.nodes.remove(booting.as_str());
    assert_eq!(world.plan().1.stays[node.as_str()], Stay::MinSize);
}

#[test]
fn an_instance_that_aws_launched_by_itself_and_that_never_registers_is_removed_and_backs_the_group_off() {
    let (mut world, [_]) = group_of("");
    let replacement = world.launch("main", "a");
    world.cluster.nodes.remove(replacement.as_str());
    assert!(world.plan().1.strays.is_empty());
    world.pass(900);
    assert_eq!(world.plan().1.strays, [("main".to_owned(), replacement.clone())]);
    assert!(world.fleet().groups[0].no_growth.as_ref().unwrap().to_string().contains(&replacement));
}
