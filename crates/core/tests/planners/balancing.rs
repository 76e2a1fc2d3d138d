//! Which groups count as alike, and what rules give to those that no NodeGroup describes.

use slipway_core::spec::Kind;

use crate::world::{World, needs};

const POOLS: [(&str, &str); 3] = [("pool-x", "zone-1"), ("pool-y", "zone-2"), ("pool-z", "zone-3")];

/// The first `running` of three zonal groups have one full node, labelled by `label` from its group and name.
fn zonal_groups(running: usize, label: impl Fn(&str, &str) -> (String, String)) -> World {
    let mut world = World::default();
    world.put(Kind::Autoscaler, "default", "scaleUp: {balanceSimilarGroups: true}");
    for (group, zone) in POOLS {
        world.group(group, 4, 16, "").zones = vec![zone.into()];
        world.launch_of(group).types[0].name = "same".into();
    }
    for (group, zone) in &POOLS[..running] {
        let node = world.launch(group, zone);
        world.cloud(group).instances[0].instance_type = "same".into();
        world.node(&node).labels.extend([label(group, &node)]);
        world.node(&node).allocatable.memory = 14 << 30;
        world.pods("first", 1, needs(3000, 64), Some(&node));
    }
    world.pods("web", 9 - running as u32, needs(3000, 64), None);
    world
}

#[test]
fn groups_at_zero_are_balanced_with_one_whose_node_has_shown_more() {
    let mut world = zonal_groups(1, |_, _| ("k8s.io/cloud-provider-aws".into(), "0f3a".into()));
    assert_eq!(world.growth(), "pool-x:2 pool-y:3 pool-z:3");
}

#[test]
fn a_label_that_names_the_group_or_the_instance_sets_nothing_apart() {
    type Labeller = fn(&str, &str) -> (String, String);
    let labels: [Labeller; 3] = [
        |group, _| ("example.com/pool".into(), format!("prod-{group}")),
        |group, _| (format!("node-role.kubernetes.io/{group}"), String::new()),
        |_, node| ("example.com/id".into(), node.into()),
    ];
    for label in labels {
        assert_eq!(zonal_groups(3, label).growth(), "pool-x:2 pool-y:2 pool-z:2");
    }
}

#[test]
fn the_label_that_sets_groups_apart_is_named() {
    let mut world = zonal_groups(3, |group, _| ("tier".into(), (group == "pool-x").to_string()));
    let growth = world.plan().0.growth;
    assert!(growth["pool-x"].passed_over["pool-y"].ends_with("as they differ in the label tier"));
}

#[test]
fn group_rules_give_a_discovered_group_the_first_priority_and_price_that_match() {
    let mut world = World::default();
    for name in ["a-spot-1", "b-spot-2", "c-fixed", "d-spot-applied"] {
        world.group(name, 4, 16, "");
        if !name.ends_with("applied") {
            world.config.node_groups.get_mut(name).unwrap().stamp.source = "tag discovery".into();
        }
    }
    let rules = "{namePattern: '2$', priority: 90}, {namePattern: -spot-, priority: 50, pricePerHour: 0.05}";
    world.put(
        Kind::Autoscaler,
        "default",
        &format!("scaleUp: {{expanders: [priority]}}, groupRules: [{rules}]"),
    );
    let found: Vec<_> =
        world.fleet().groups.iter().map(|group| (group.spec.priority, group.price == 0.05)).collect();
    assert_eq!(found, [(50, true), (90, true), (0, false), (0, false)]);
    world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(world.growth(), "b-spot-2:1");
}

#[test]
fn balancing_does_not_overrule_a_priority_or_a_much_lower_price() {
    for (expanders, better, growth) in [
        ("[priority]", "pricePerHour: 1, priority: 50", "second:4"),
        ("[lowest-cost]", "pricePerHour: 1, priority: 50", "first:2 second:2"),
        ("[lowest-cost]", "pricePerHour: 0.3", "second:4"),
        ("[lowest-cost]", "pricePerHour: 0.9", "first:2 second:2"),
    ] {
        let mut world = World::default();
        let settings = format!("scaleUp: {{balanceSimilarGroups: true, expanders: {expanders}}}");
        world.put(Kind::Autoscaler, "default", &settings);
        for (group, spec) in [("first", "pricePerHour: 1"), ("second", better)] {
            world.group(group, 4, 16, spec);
            world.launch_of(group).types[0].name = "same".into();
        }
        world.pods("web", 4, needs(3000, 64), None);
        assert_eq!(world.growth(), growth, "{expanders}, {better}");
    }
}
