//! Which nodes a plan adds.

use std::sync::Arc;

use slipway_core::cloud::Lifecycle;
use slipway_core::cluster::{
    Claim, Controller, EBS_DRIVER, GPU, Needs, Pod, Spread, StorageClass, ZONE_LABEL,
};
use slipway_core::fleet::{HandsOff, NoGrowth};
use slipway_core::spec::Kind;
use slipway_core::taint::{Taint, TaintEffect};

use crate::world::{World, app_selector, needs, one_per_node};

/// Count, millicores and MiB of each kind of pod.
const BURST: [(u32, i64, i64); 8] = [
    (1500, 250, 512),
    (1000, 500, 4096),
    (800, 2000, 2048),
    (600, 1000, 6144),
    (500, 3000, 3072),
    (300, 1500, 14336),
    (200, 7000, 12288),
    (100, 5000, 40960),
];

fn cost(world: &World) -> f64 {
    world
        .config
        .node_groups
        .iter()
        .map(|(name, group)| group.spec.price_per_hour.unwrap() * f64::from(world.cloud[name].desired))
        .sum()
}

fn three_families() -> World {
    let mut world = World::default();
    world.group("compute", 16, 32, "pricePerHour: 0.68");
    world.group("general", 16, 64, "pricePerHour: 0.768");
    world.group("memory", 16, 128, "pricePerHour: 1.008");
    world
}

#[test]
fn without_spare_nodes_a_burst_costs_within_two_percent_of_the_linear_programming_bound() {
    let mut world = three_families();
    world.put(Kind::Autoscaler, "default", "scaleUp: {nominate: false}");

    for (count, cpu, memory) in BURST {
        world.pods(&format!("app{cpu}"), count, needs(cpu, memory), None);
    }
    let plan = world.request();
    let cost = cost(&world);
    println!("the plan costs {cost:.2} an hour");
    assert_eq!(plan.growth.values().map(|growth| growth.pods.len()).sum::<usize>(), 5000);
    assert!((316.86..=323.20).contains(&cost), "{cost}");
    assert_eq!(world.growth(), "", "the nodes on their way hold the pods that they were bought for");
}

#[test]
fn apps_that_shun_themselves_share_their_nodes() {
    let mut world = three_families();
    for app in (0..10).map(|n| format!("app{n}")) {
        world.pods(&app, 200, Needs { anti_affinity: one_per_node(&app), ..needs(1000, 1024) }, None);
    }
    assert_eq!(world.growth(), "compute:200");
}

#[test]
fn each_expander_has_its_own_choice() {
    for (expander, choice) in [
        ("lowest-cost", "cheap:2"),
        ("least-waste", "snug:4"),
        ("most-pods", "large:1"),
        ("priority", "favoured:2"),
    ] {
        let mut world = World::default();
        world.group("cheap", 3, 32, "pricePerHour: 0.1");
        world.group("snug", 1, 1, "pricePerHour: 1");
        world.group("large", 16, 64, "pricePerHour: 5");
        world.group("favoured", 2, 8, "pricePerHour: 9, priority: 1");
        world.put(Kind::Autoscaler, "default", &format!("scaleUp: {{expanders: [{expander}]}}"));
        world.pods("web", 4, needs(1000, 1024), None);
        assert_eq!(world.growth(), choice, "{expander}");
    }
}

#[test]
fn similar_groups_grow_evenly_when_asked_to() {
    let mut world = World::default();
    for name in ["east", "west"] {
        Arc::make_mut(world.group(name, 2, 8, "").launch.as_mut().unwrap()).types[0].name = "same".into();
    }
    world.pods("web", 6, needs(2000, 1), None);
    assert_eq!(world.growth(), "east:6");
    world.put(Kind::Autoscaler, "default", "scaleUp: {balanceSimilarGroups: true}");
    assert_eq!(world.growth(), "east:3 west:3");
}

#[test]
fn bounds_limits_and_the_priority_cut_off_hold() {
    let mut world = World::default();
    world.group("main", 2, 8, "maxSize: 4");
    world.pods("expendable", 9, Needs { priority: -11, ..needs(2000, 1) }, None);
    assert_eq!(world.growth(), "");
    world.pods("web", 9, needs(2000, 1), None);
    world.pods("urgent", 1, Needs { priority: 5, ..needs(1500, 1) }, None);
    assert_eq!(world.growth(), "main:4");
    world.cloud("main").max = 3;
    assert_eq!(world.growth(), "main:3");
    for (limits, growth) in [("maxCpu: 5", "main:2"), ("maxMemory: 8Gi", "main:1")] {
        world.put(Kind::Autoscaler, "default", &format!("limits: {{{limits}}}"));
        assert_eq!(world.growth(), growth);
    }
    assert!(world.plan().0.growth["main"].pods[0].name.starts_with("urgent"));
}

#[test]
fn a_nominated_pod_keeps_its_room_and_buys_nothing() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    let node = world.launch("main", "a");
    world.pods("preemptor", 1, needs(2000, 1), None);
    for pod in world.cluster.pods.values_mut() {
        Arc::make_mut(pod).nominated_node = Some(node.as_str().into());
    }
    assert_eq!(world.growth(), "");
    world.pods("web", 1, needs(2000, 1), None);
    assert_eq!(world.growth(), "main:1");
}

#[test]
fn a_pod_that_cannot_use_a_new_node_buys_none_and_is_told_why() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    let daemon = Pod {
        namespace: "default".into(),
        labels: Arc::new([("app".into(), "logs".into())].into()),
        ..Default::default()
    };
    world
        .cluster
        .controllers
        .insert("logs".into(), Arc::new(Controller { daemon: Some(Arc::new(daemon)), ..Default::default() }));
    world.pods("shy", 1, Needs { anti_affinity: one_per_node("logs"), ..needs(2, 1) }, None);
    world.pods("device", 1, Needs { unmodelled: Some("device claims".into()), ..needs(1, 1) }, None);
    let plan = world.plan().0;
    assert!(plan.growth.is_empty());
    assert!(
        plan.unplaced[0].reasons["main"].contains("anti-affinity")
            && plan.unplaced[1].reasons["main"].contains("does not model"),
        "{:?}",
        plan.unplaced
    );
}

#[test]
fn a_node_with_no_attachments_left_is_full() {
    let mut world = World::default();
    world.group("main", 8, 8, "");
    let node = world.launch("main", "a");
    world.cluster.attach_limits.insert(node.as_str().into(), Arc::new([(EBS_DRIVER.into(), 1)].into()));
    world.cluster.storage_classes.insert(
        "ebs".into(),
        Arc::new(StorageClass {
            driver: Some(EBS_DRIVER.into()),
            waits_for_consumer: true,
            allowed_topologies: None,
        }),
    );
    world
        .cluster
        .claims
        .insert("default/data".into(), Arc::new(Claim { class: Some("ebs".into()), ..Default::default() }));
    world.pods("db", 1, needs(1, 1), None);
    for pod in world.cluster.pods.values_mut() {
        Arc::make_mut(pod).claims = vec!["default/data".into()];
    }
    assert_eq!(world.growth(), "");
    world.pods("old", 1, Needs { inline_volumes: vec!["vol-1".into()], ..needs(1, 1) }, Some(&node));
    assert_eq!(world.growth(), "main:1");
}

#[test]
fn a_spread_gets_a_node_in_each_zone_and_a_zone_that_aws_avoids_is_given_up() {
    let mut world = World::default();
    world.group("main", 8, 8, "").zones = vec!["a".into(), "b".into(), "c".into()];
    let spread = Spread {
        max_skew: 1,
        min_domains: Some(3),
        topology_key: ZONE_LABEL.into(),
        label_selector: app_selector("web"),
        ..Default::default()
    };
    world.pods("web", 6, Needs { spread: vec![spread], ..needs(100, 1) }, None);
    assert_eq!(world.plan().0.growth["main"].zones, ["a", "b", "c"]);

    world.cluster.pods.clear();
    world.pods(
        "db",
        1,
        Needs { node_selector: [(ZONE_LABEL.into(), "c".into())].into(), ..needs(100, 1) },
        None,
    );
    let launches = (0..10)
        .take_while(|_| !world.request().growth.is_empty() && !world.launch("main", "a").is_empty())
        .count();
    assert_eq!(launches, 3);
    assert!(world.plan().0.unplaced[0].reasons["main"].contains("one group for each zone"));
}

#[test]
fn capacity_is_counted_in_units_and_an_unknown_state_skips_only_its_instance() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    let nodes = [(); 3].map(|()| world.launch("main", "a"));
    for node in &nodes {
        world.pods("full", 1, needs(2000, 1), Some(node));
    }
    let group = world.cloud("main");
    (group.instances[0].weight, group.instances[1].state, group.desired) =
        (2, Lifecycle::Other("SomethingNew".into()), 4);
    let mut warm = group.instances[2].clone();
    (warm.id, warm.state) = ("i-warm".into(), Lifecycle::Other("Warmed:Stopped".into()));
    group.instances.push(warm);
    world.pods("web", 1, needs(2000, 1), None);
    assert_eq!(world.growth(), "main:1");
    assert_eq!(world.fleet().groups[0].members.len(), 2);
}

#[test]
fn a_node_with_a_start_up_taint_is_on_its_way_and_no_passing_taint_is_learned() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    world.pods("web", 1, needs(2000, 1), None);
    world.request();
    let node = world.launch("main", "a");
    world.node(&node).taints =
        vec![Taint::new("node.cilium.io/agent-not-ready", "", TaintEffect::NoSchedule)];
    assert_eq!(world.growth(), "");
    world.node(&node).taints.clear();
    world.fleet();
    world.node(&node).taints = vec![Taint::new("example.com/about-to-end", "", TaintEffect::NoSchedule)];
    world.fleet();
    world.terminate(&node);
    assert_eq!(world.growth(), "main:1");
    assert!(world.fleet().groups[0].shapes[0].learned);
    world.cloud("main").tags.insert("k8s.io/cluster-autoscaler/node-template/label/new".into(), "x".into());
    assert!(!world.fleet().groups[0].shapes[0].learned);
}

pub const HEADROOM: &str = "headroom: {scaleUpPercent: 90, slowRemovalBelowPercent: 50, fastRemovalBelowPercent: 10, hardDeleteGracePeriod: 1h";

#[test]
fn undelivered_capacity_is_not_asked_for_again_and_other_groups_go_on() {
    let mut world = World::default();
    world.group("batch", 1, 8, &format!("{HEADROOM}}}"));
    world.pods("job", 9, needs(1000, 1), None);
    assert_eq!(world.request().growth["batch"].zones.len(), 10);
    for _ in 0..8 {
        world.pass(600);
        assert_eq!(world.growth(), "");
    }
    assert_eq!(world.fleet().groups[0].no_growth, Some(NoGrowth::Undelivered));
    world.group("other", 1, 8, "");
    assert_eq!(world.growth(), "other:9");
}

#[test]
fn a_pod_that_starves_below_the_threshold_gets_a_node_and_an_old_node_is_replaced() {
    let mut world = World::default();
    world.group("batch", 1, 8, &format!("minSize: 5, {HEADROOM}, maxNodeAge: 24h}}"));
    for node in [(); 5].map(|()| world.launch("batch", "a")) {
        world.pods("job", 1, needs(850, 1), Some(&node));
    }
    assert_eq!(world.growth(), "");
    world.pods("small", 1, needs(200, 1), None);
    assert_eq!(world.growth(), "batch:1");
    world.cluster.pods.clear();
    world.pass(25 * 3600);
    assert_eq!(world.plan().0.growth["batch"].to_string(), "add 1 node to replace a node past its age");
}

#[test]
fn a_group_whose_size_keeps_being_put_back_is_left_alone() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    world.pods("web", 1, needs(2000, 1), None);
    for _ in 0..3 {
        assert_eq!(world.request().growth.len(), 1);
        world.cloud("main").desired = 0;
    }
    assert!(matches!(world.fleet().groups[0].hands_off, Some(HandsOff::Rival(_))));
    world.pass(31 * 60);
    assert_eq!(world.growth(), "main:1");
}

#[test]
fn pods_that_come_in_waves_buy_little_more_than_if_they_came_at_once() {
    let (mut at_once, mut in_waves) = (three_families(), three_families());
    for _ in 0..10 {
        for (count, cpu, memory) in BURST {
            for world in [&mut at_once, &mut in_waves] {
                world.pods(&format!("app{cpu}"), count / 10, needs(cpu, memory), None);
            }
        }
        assert!((0..5).any(|_| in_waves.request().growth.is_empty()));
    }
    at_once.request();
    println!("at once {:.2}, in waves {:.2}", cost(&at_once), cost(&in_waves));
    assert!(cost(&in_waves) < cost(&at_once) * 1.05);
}

#[test]
fn a_large_mixed_plan_goes_in_waves_and_a_uniform_one_at_once() {
    let asked =
        |world: &mut World| world.plan().0.growth.values().map(|growth| growth.now().len()).sum::<usize>();
    let mut world = World::default();
    world.group("main", 4, 16, "");
    world.put(Kind::Autoscaler, "default", "scaleUp: {wavePercent: 50}");
    world.pods("large", 100, needs(3000, 1), None);
    assert_eq!(asked(&mut world), 100);
    world.pods("small", 200, needs(1000, 1), None);
    assert_eq!((world.growth().as_str(), asked(&mut world)), ("main:125", 63));
    world.put(Kind::Autoscaler, "default", "scaleUp: {nominate: false}");
    assert_eq!(asked(&mut world), 125, "there are no waves unless they are asked for");
    world.put(Kind::Autoscaler, "default", "scaleUp: {wavePercent: 75}");

    world.pass(10);
    let now = world.now;
    (world.cloud("main").desired, world.memory.get_mut("main").unwrap().grew_at) = (94, Some(now));
    assert_eq!((world.growth().as_str(), asked(&mut world)), ("main:31", 0), "the wave is on its way");
    for _ in 0..94 {
        world.launch("main", "a");
    }
    assert_eq!(asked(&mut world), 0, "the scheduler has yet to fill it");

    world.group("dear", 8, 16, "pricePerHour: 9");
    world.pods("late", 1, needs(8000, 1), None);
    for pod in world.cluster.pods.values_mut().filter(|pod| pod.name.starts_with("late")).map(Arc::make_mut) {
        pod.created = now;
    }
    assert_eq!(asked(&mut world), 1, "a pod that has come since does not wait");
    world.cluster.pods.retain(|_, pod| !pod.name.starts_with("late"));

    world.pass(5 * 60);
    assert_eq!(asked(&mut world), 31, "a scheduler that places nothing is not waited for for ever");
}

#[test]
fn a_starting_node_that_is_smaller_than_promised_has_no_second_one_bought() {
    let mut world = World::default();
    world.group("main", 2, 8, "");
    world.pods("tight", 1, needs(2000, 1), None);
    world.request();
    let name = world.launch("main", "a");
    let node = world.node(&name);
    (node.ready, node.allocatable.cpu) = (false, 1900);
    assert_eq!(world.growth(), "");
}

#[test]
fn a_node_that_came_without_its_gpu_buys_no_second_and_is_forgiven_once_it_has_it() {
    let mut world = World::default();
    let launch = Arc::make_mut(world.group("gpu", 2, 8, "").launch.as_mut().unwrap());
    launch.types[0].accelerators.insert(GPU.into(), 1);
    let mut training = needs(1, 1);
    training.requests.set(GPU, 1);
    world.pods("training", 2, training, None);
    let broken = world.launch("gpu", "a");
    let boot_badly = |world: &mut World, node: &str| {
        world.node(node).allocatable.set(GPU, 0);
        world.fleet();
        world.pass(3600);
    };
    boot_badly(&mut world, &broken);
    assert_eq!(world.growth(), "");
    world.node(&broken).allocatable.set(GPU, 1);
    assert_eq!(world.growth(), "gpu:1");

    let another = world.launch("gpu", "a");
    boot_badly(&mut world, &another);
    assert_eq!(world.growth(), "gpu:1", "the first node shows what the group can deliver");
}

#[test]
fn pods_that_a_full_group_cannot_take_are_the_load_of_a_headroom_group() {
    for (plain, growth) in
        [("maxSize: 9", "plain:3"), ("maxSize: 1", "batch:1 plain:1"), ("dryRun: true", "batch:2")]
    {
        let mut world = World::default();
        world.group("plain", 1, 8, plain);
        world.group("batch", 1, 8, &format!("{HEADROOM}, scaleOnStarve: false}}"));
        let node = world.launch("batch", "a");
        world.pods("busy", 1, needs(500, 1), Some(&node));
        world.pods("job", 3, needs(600, 1), None);
        assert_eq!(world.growth(), growth, "{plain}");
    }
}

#[test]
fn a_declared_label_that_comes_late_is_learned_late() {
    let mut world = World::default();
    world
        .group("main", 2, 8, "")
        .tags
        .insert("k8s.io/cluster-autoscaler/node-template/label/team".into(), "a".into());
    world.pods(
        "web",
        2,
        Needs { node_selector: [("team".into(), "a".into())].into(), ..needs(2000, 1) },
        None,
    );
    let node = world.launch("main", "a");
    world.node(&node).labels.remove("team");
    world.fleet();
    world.pass(180);
    assert_eq!(world.growth(), "");
    world.node(&node).labels.insert("team".into(), "a".into());
    assert_eq!(world.growth(), "main:1");
}

#[test]
fn a_zone_that_aws_passed_over_is_not_tried_again_while_another_is_emptier() {
    let mut world = World::default();
    world.group("main", 4, 16, "").zones = vec!["a".into(), "b".into()];
    world.launch("main", "a");
    world.fleet();
    let now = world.now;
    world.memory.get_mut("main").unwrap().zone_misses.insert("a".into(), (2, now));
    world.pass(7200);
    assert!(!world.fleet().groups[0].launches_in("a"));
    world.launch("main", "b");
    assert!(world.fleet().groups[0].launches_in("a"));
}
