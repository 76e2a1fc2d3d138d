//! Which moves lower the bill enough to be made.

use std::sync::Arc;

use slipway_core::cloud::{Market, Mix};
use slipway_core::cluster::{Budget, Controller, Needs, OwnerRef, Pod};
use slipway_core::disruption;
use slipway_core::spec::Kind;

use crate::world::{World, app_selector, needs, one_per_node};

/// Groups by name, cores, GiB and price. Every pod in it is two hours old.
fn world(groups: &[(&str, i64, i64, f64)]) -> World {
    let mut world = World::default();
    world.put(Kind::Autoscaler, "default", "disruption: {consolidate: true}");
    for (name, cpu, memory, price) in groups {
        world.group(name, *cpu, *memory, &format!("pricePerHour: {price}"));
    }
    world.pass(7200);
    world
}

fn node_with(world: &mut World, group: &str, app: &str, count: u32, needs: Needs) -> String {
    let node = world.launch(group, "a");
    world.pods(app, count, needs, Some(&node));
    node
}

/// One small pod on a large node, and a small group at zero.
fn oversized() -> World {
    let mut world = world(&[("big", 32, 128, 1.6), ("small", 2, 8, 0.1)]);
    node_with(&mut world, "big", "web", 1, needs(250, 512));
    world
}

const SHRINK: &str = "replace i-00001 by 1 node of small, moving 1 pod, to save 1.500 an hour";

#[test]
fn an_oversized_node_is_replaced_where_the_autoscaler_or_its_group_asks_for_it() {
    assert_eq!(oversized().moves(), [SHRINK]);
    for (cluster, group, is_moved) in [("", "", false), ("", "true", true), ("true", "false", false)] {
        let switch = |value: &str| match value {
            "" => String::new(),
            value => format!("disruption: {{consolidate: {value}}}"),
        };
        let mut world = oversized();
        world.put(Kind::Autoscaler, "default", &switch(cluster));
        world.group("big", 32, 128, &format!("pricePerHour: 1.6, {}", switch(group)));
        assert_eq!(!world.moves().is_empty(), is_moved, "{cluster}, {group}");
    }
}

#[test]
fn two_nodes_that_are_full_of_memory_become_one_with_more_of_it_among_other_groups() {
    let mut world = world(&[("general", 8, 32, 0.33), ("memory", 8, 64, 0.43), ("other", 2, 4, 0.08)]);
    let nodes = ["a", "b"].map(|app| node_with(&mut world, "general", app, 1, needs(3000, 25 << 10)));
    for index in 0..6 {
        node_with(&mut world, "other", &format!("full{index}"), 1, needs(1900, 3 << 10));
        world.annotate(&format!("full{index}"), "karpenter.sh/do-not-disrupt", "true");
    }
    let [merge] = &world.with_plans(disruption::proposals)[..] else { panic!("{:?}", world.moves()) };
    assert_eq!(
        (merge.nodes.join(" "), &merge.replacements[..]),
        (nodes.join(" "), &["memory".to_owned()][..])
    );
}

#[test]
fn one_node_becomes_several_where_those_are_cheaper() {
    let mut world = world(&[("big", 32, 128, 1.6), ("small", 2, 8, 0.1)]);
    node_with(&mut world, "big", "web", 3, needs(1500, 512));
    assert_eq!(world.moves(), ["replace i-00001 by 3 nodes of small, moving 3 pods, to save 1.300 an hour"]);
}

#[test]
fn the_emptier_node_goes_and_not_the_older() {
    let mut world = world(&[("main", 10, 40, 0.5)]);
    node_with(&mut world, "main", "old", 19, needs(500, 64));
    world.pass(3600);
    let young = node_with(&mut world, "main", "young", 1, needs(400, 64));
    assert_eq!(world.moves(), [format!("remove {young}, moving 1 pod, to save 0.500 an hour")]);
}

#[test]
fn no_utilisation_threshold_keeps_a_node() {
    let mut world = world(&[("main", 4, 16, 0.2)]);
    for app in ["a", "b", "c", "d"] {
        node_with(&mut world, "main", app, 3, needs(1000, 64));
    }
    let [removal] = &world.moves()[..] else { panic!("{:?}", world.moves()) };
    assert!(removal.ends_with("moving 3 pods, to save 0.200 an hour"), "{removal}");
}

#[test]
fn the_best_move_is_taken_and_not_the_first() {
    // Either node would fit on the third, and only one of them can.
    let mut world = world(&[("cheap", 4, 16, 0.1), ("dear", 4, 16, 0.9), ("host", 8, 32, 0.1)]);
    node_with(&mut world, "cheap", "a", 1, needs(3000, 64));
    let dear = node_with(&mut world, "dear", "b", 1, needs(3000, 64));
    node_with(&mut world, "host", "c", 1, needs(4500, 64));
    for (group, cpu, memory) in [("cheap", 4, 16), ("host", 8, 32)] {
        world.group(group, cpu, memory, "pricePerHour: 0.1, maxSize: 1");
    }
    assert_eq!(world.moves(), [format!("remove {dear}, moving 1 pod, to save 0.900 an hour")]);
}

/// Whether ten pods are moved from a node at 1.00 to a like one at this price.
fn is_worth(price: f64, change: impl Fn(&mut Pod)) -> bool {
    let mut world = world(&[("dear", 4, 16, 1.0), ("cheap", 4, 16, price)]);
    node_with(&mut world, "dear", "web", 10, needs(390, 64));
    world.edit_pods("web", change);
    !world.moves().is_empty()
}

#[test]
fn a_saving_must_be_worth_its_evictions() {
    assert!(is_worth(0.6, |_| {}));
    assert!(!is_worth(0.9, |_| {}));
}

#[test]
fn deletion_cost_priority_youth_and_a_jobs_work_all_count() {
    let deletion_cost = |value: &'static str| {
        move |pod: &mut Pod| {
            pod.annotations =
                Arc::new([("controller.kubernetes.io/pod-deletion-cost".into(), value.into())].into());
        }
    };
    assert!(!is_worth(0.6, deletion_cost("1000")));
    assert!(is_worth(0.9, deletion_cost("-1000")));
    assert!(is_worth(0.6, deletion_cost("dear")));
    assert!(!is_worth(0.7, |pod| Arc::make_mut(&mut pod.needs).priority = 1_000_000));
    assert!(is_worth(0.78, |_| {}));
    assert!(!is_worth(0.78, |pod| pod.started = Some("1970-01-01T01:59:00Z".parse().unwrap())));

    let job_since = |time: &'static str| {
        move |pod: &mut Pod| {
            let owner = Arc::make_mut(pod.owner.as_mut().unwrap());
            (owner.api_version, owner.kind) = ("batch/v1".into(), "Job".into());
            pod.started = Some(time.parse().unwrap());
        }
    };
    assert!(is_worth(0.5, job_since("1970-01-01T01:45:00Z")));
    assert!(!is_worth(0.5, job_since("1970-01-01T00:00:00Z")));
}

#[test]
fn a_small_saving_leads_to_an_on_demand_node_and_never_down_to_a_spot_one() {
    for (market, price, is_moved) in
        [(Market::OnDemand, 0.85, true), (Market::Spot, 0.85, false), (Market::Spot, 0.5, true)]
    {
        let mut world = world(&[("dear", 4, 16, 1.0), ("cheap", 4, 16, price)]);
        world.launch_of("cheap").market = Some(market);
        node_with(&mut world, "dear", "web", 1, needs(3000, 64));
        assert_eq!(!world.moves().is_empty(), is_moved, "{market:?} at {price}");
    }
}

#[test]
fn a_mixed_group_keeps_its_on_demand_base() {
    for (base, moves) in [(0, 1), (1, 0)] {
        let mut world = world(&[("mixed", 4, 16, 0.2)]);
        world.launch_of("mixed").mix = Some(Mix::new(base, 0));
        for (app, market) in [("web", "on-demand"), ("pinned", "spot")] {
            let node = node_with(&mut world, "mixed", app, 1, needs(500, 64));
            world.node(&node).labels.insert("karpenter.sh/capacity-type".into(), market.into());
        }
        world.annotate("pinned", "karpenter.sh/do-not-disrupt", "true");
        assert_eq!(world.moves().len(), moves, "{base}: {:?}", world.plan().1.stays);
    }
}

#[test]
fn replicas_that_shun_each_other_are_not_merged() {
    let mut world = world(&[("main", 4, 16, 0.2)]);
    for _ in 0..3 {
        node_with(
            &mut world,
            "main",
            "web",
            1,
            Needs { anti_affinity: one_per_node("web"), ..needs(100, 64) },
        );
    }
    assert_eq!(world.moves(), [""; 0]);
}

#[test]
fn a_group_stays_at_its_minimum_and_one_at_its_maximum_is_not_bought_from() {
    let mut at_minimum = oversized();
    at_minimum.group("big", 32, 128, "pricePerHour: 1.6, minSize: 1");
    let mut at_maximum = oversized();
    at_maximum.cloud("small").max = 0;
    assert_eq!((at_minimum.moves(), at_maximum.moves()), (vec![], vec![]));
}

#[test]
fn a_rollout_in_progress_is_left_alone() {
    for (old_replicas, moves) in [(1, 0), (0, 1)] {
        let mut world = oversized();
        let deployment = OwnerRef {
            api_version: "apps/v1".into(),
            kind: "Deployment".into(),
            name: "web".into(),
            uid: "d".into(),
        };
        for (uid, replicas) in [("web", 1), ("web-old", old_replicas)] {
            let owner = Some(Arc::new(deployment.clone()));
            let set = Controller { owner, replicas: Some(replicas), ..Controller::default() };
            world.cluster.controllers.insert(uid.into(), Arc::new(set));
        }
        assert_eq!(world.moves().len(), moves);
    }
}

#[test]
fn the_pods_that_block_the_most_money_come_first() {
    let mut world = world(&[("big", 32, 128, 1.6), ("medium", 8, 32, 0.4), ("small", 2, 8, 0.1)]);
    node_with(&mut world, "medium", "web", 1, needs(1900, 64));
    node_with(&mut world, "big", "cache", 1, needs(1900, 64));
    world.annotate("cache", "cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
    let budget = Budget {
        namespace: "default".into(),
        name: "web".into(),
        selector: app_selector("web"),
        ..Budget::default()
    };
    world.cluster.budgets.insert("web".into(), Arc::new(budget));
    assert_eq!(world.moves(), [""; 0]);

    let obstacles = world.with_plans(disruption::obstacles);
    let names: Vec<_> = obstacles.iter().map(|obstacle| &obstacle.pods[0].labels["app"]).collect();
    assert_eq!(names, ["cache", "web"]);
    let saving: f64 = obstacles.iter().map(|obstacle| obstacle.saving.per_hour).sum();
    assert!((saving - 1.8).abs() < 1e-9, "{saving}");
}
