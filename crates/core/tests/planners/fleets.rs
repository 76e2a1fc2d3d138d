//! Which machine a fleet chooses.

use std::sync::Arc;

use slipway_core::autoscale::Effect;
use slipway_core::cloud::Market;
use slipway_core::cluster::{Claim, Controller, Needs, Pod, Spread, Volume, ZONE_LABEL};
use slipway_core::decision::Action;
use slipway_core::node_change::NodeChange;
use slipway_core::offering::labels::{CAPACITY_TYPE, CATEGORY, FAMILY, INSTANCE_TYPE, ZONE_ID};

use crate::shop::{Shop, described, launches};
use crate::world::{app_selector, needs, needs_resource, one_per_node};

const BOTH_MARKETS: &str = "markets: [spot, on-demand]";

fn order_for(fleet: &str, count: u32, needs: Needs) -> String {
    let mut shop = Shop::new(fleet, "", "");
    shop.rig.world.pods("web", count, needs, None);
    shop.order()
}

fn selecting(key: &str, value: &str) -> Needs {
    Needs { node_selector: [(key.into(), value.into())].into(), ..needs(1000, 512) }
}

fn zones_of(shop: &mut Shop) -> Vec<String> {
    let mut zones = Vec::new();
    for launch in shop.launches() {
        assert_eq!(launch.request.subnet, format!("subnet-{}", launch.request.selection.zone));
        zones.extend(vec![launch.request.selection.zone; launch.request.count as usize]);
    }
    zones.sort();
    zones
}

#[test]
fn each_demand_gets_the_cheapest_type_that_holds_it_and_can_boot_the_image() {
    assert_eq!(order_for("", 1, needs(1000, 512)), "1 on-demand c5.large");
    assert_eq!(order_for("", 1, needs(1000, 5 << 10)), "1 on-demand m5.large");
    assert_eq!(order_for("", 1, needs(1000, 12 << 10)), "1 on-demand r5.large");
    assert_eq!(order_for("", 1, needs(12_000, 512)), "1 on-demand c5.4xlarge");
    assert_eq!(order_for("", 1, needs_resource("nvidia.com/gpu", 1)), "1 on-demand g5.xlarge");
    assert_eq!(order_for("", 1, needs(17_000, 512)), "");
}

#[test]
fn every_operator_narrows_the_types() {
    for (key, operator, values, expected) in [
        ("karpenter.k8s.aws/instance-category", "In", "r, x", "1 on-demand r5.large"),
        ("karpenter.k8s.aws/instance-family", "NotIn", "c5, m5", "1 on-demand m5d.large"),
        ("karpenter.k8s.aws/instance-cpu", "Gt", "'4'", "1 on-demand c5.2xlarge"),
        ("karpenter.k8s.aws/instance-generation", "Lt", "'4'", "1 on-demand x1.large"),
        ("karpenter.k8s.aws/instance-local-nvme", "Exists", "", ""),
        ("karpenter.k8s.aws/instance-size", "DoesNotExist", "", ""),
        ("kubernetes.io/arch", "In", "arm64", ""),
        ("kubernetes.io/os", "In", "windows", ""),
        ("kubernetes.io/os", "In", "linux", "1 on-demand c5.large"),
        ("karpenter.sh/capacity-type", "NotIn", "on-demand", "1 spot c5.large"),
    ] {
        let fleet = format!("requirements: [{{key: {key}, operator: {operator}, values: [{values}]}}]");
        assert_eq!(order_for(&fleet, 1, needs(1000, 512)), expected, "{fleet}");
    }
}

#[test]
fn requirements_that_allow_nothing_are_reported() {
    let mut shop =
        Shop::new("requirements: [{key: kubernetes.io/arch, operator: In, values: [arm64]}]", "", "");
    shop.rig.world.pods("web", 1, needs(1000, 512), None);
    shop.run();
    let alerts = shop.rig.alerts();
    assert!(
        alerts.contains("no amd64 type that is sold in a, b, c; see the one on kubernetes.io/arch"),
        "{alerts}"
    );

    let mut shop = Shop::new("maxMemory: 64", "", "");
    shop.run();
    assert!(shop.rig.alerts().contains("fleet.maxMemory is less than any of its types has"));
}

#[test]
fn spot_is_bought_where_it_is_allowed_and_sold_and_no_pod_minds() {
    assert_eq!(order_for(BOTH_MARKETS, 1, needs(1000, 512)), "1 spot c5.large");
    assert_eq!(order_for(BOTH_MARKETS, 1, selecting(CAPACITY_TYPE, "on-demand")), "1 on-demand c5.large");
    assert_eq!(order_for(BOTH_MARKETS, 1, selecting(FAMILY, "x1")), "1 on-demand x1.large");
    assert_eq!(order_for("markets: [spot]", 1, selecting(FAMILY, "x1")), "");
    assert_eq!(order_for("", 1, selecting(CAPACITY_TYPE, "spot")), "");
}

#[test]
fn a_pod_may_select_a_type_that_another_beats() {
    assert_eq!(order_for("", 1, selecting(INSTANCE_TYPE, "m5d.xlarge")), "1 on-demand m5d.xlarge");
    assert_eq!(order_for("", 1, selecting(FAMILY, "m5d")), "1 on-demand m5d.large");
}

#[test]
fn a_spot_launch_names_alternatives_that_are_as_large_suit_the_pods_and_cost_little_more() {
    let types = |fleet: &str, needs: Needs| {
        let mut shop = Shop::new(fleet, "", "");
        shop.rig.world.pods("web", 1, needs, None);
        shop.launches().remove(0).request.selection.types.join(" ")
    };
    assert_eq!(types(BOTH_MARKETS, needs(1000, 512)), "c5.large m5.large m5d.large r5.large c5.xlarge");
    assert_eq!(types(BOTH_MARKETS, selecting(CATEGORY, "m")), "m5.large m5d.large m5.xlarge");
    assert_eq!(types("", needs(1000, 512)), "c5.large");
}

#[test]
fn requirements_pods_volumes_and_spreads_get_their_zones() {
    for (key, value) in [(ZONE_LABEL, "c"), (ZONE_ID, "id-c")] {
        let mut shop =
            Shop::new(&format!("requirements: [{{key: {key}, operator: In, values: [{value}]}}]"), "", "");
        shop.rig.world.pods("web", 1, needs(1000, 512), None);
        assert_eq!(zones_of(&mut shop), ["c"]);

        let mut shop = Shop::new("", "", "");
        shop.rig.world.pods("web", 1, selecting(key, value), None);
        assert_eq!(zones_of(&mut shop), ["c"]);
    }

    let mut shop = Shop::new("", "", "");
    let cluster = &mut shop.rig.world.cluster;
    let volume = Volume { topology: [(ZONE_LABEL.into(), "c".into())].into(), ..Volume::default() };
    cluster.volumes.insert("disk".into(), Arc::new(volume));
    cluster
        .claims
        .insert("default/data".into(), Arc::new(Claim { volume: Some("disk".into()), ..Claim::default() }));
    shop.rig.world.pods("db", 1, needs(1000, 12 << 10), None);
    shop.rig.world.edit_pods("db", |pod| pod.claims = vec!["default/data".into()]);
    let launches = shop.launches();
    assert_eq!(described(&launches), "1 on-demand m5.xlarge", "the zone sells no r5");
    assert_eq!(launches[0].request.selection.zone, "c");

    let mut shop = Shop::new("", "", "");
    let spread = Spread {
        max_skew: 1,
        min_domains: Some(3),
        topology_key: ZONE_LABEL.into(),
        label_selector: app_selector("web"),
        ..Spread::default()
    };
    shop.rig.world.pods("web", 6, Needs { spread: vec![spread], ..needs(500, 64) }, None);
    assert_eq!(zones_of(&mut shop), ["a", "b", "c"]);
}

#[test]
fn pods_that_keep_apart_get_a_small_node_each() {
    let apart = Needs { anti_affinity: one_per_node("web"), ..needs(1000, 512) };
    assert_eq!(order_for("", 8, apart), "8 on-demand c5.large");
}

#[test]
fn what_each_node_costs_in_fees_and_daemons_makes_for_larger_ones() {
    let order = |settings: &str, daemon_cpu: i64| {
        let mut shop = Shop::new("", "", settings);
        let daemon = Pod { needs: Arc::new(needs(daemon_cpu, 1)), ..Pod::default() };
        let controller = Controller { daemon: Some(Arc::new(daemon)), ..Controller::default() };
        shop.rig.world.cluster.controllers.insert("logs".into(), Arc::new(controller));
        shop.rig.world.pods("web", 10, needs(1900, 64), None);
        shop.order()
    };
    let large = "1 on-demand c5.4xlarge, 1 on-demand c5.xlarge";
    let dear_in_bulk = "onDemand: {c5.xlarge: 0.17, c5.2xlarge: 0.35, c5.4xlarge: 0.7}";
    assert_eq!(order(&format!("pricing: {{{dear_in_bulk}}}"), 1), "10 on-demand c5.large");
    assert_eq!(order(&format!("pricing: {{{dear_in_bulk}, perNodeHour: 0.05}}"), 1), large);
    assert!(!order(&format!("pricing: {{{dear_in_bulk}}}"), 100).contains("c5.large"));
}

#[test]
fn a_fleet_keeps_to_its_limits_on_nodes_cores_and_memory() {
    let order = |fleet: &str, group: &str| {
        let mut shop = Shop::new(fleet, group, "");
        let apart = Needs { anti_affinity: one_per_node("web"), ..needs(1000, 512) };
        shop.rig.world.pods("web", 8, apart, None);
        let launches = shop.launches();
        for launch in &launches {
            shop.reply(launch, launch.request.count, "");
        }
        assert!(self::launches(shop.run_after(1)).is_empty(), "{fleet}{group}");
        described(&launches)
    };
    assert_eq!(order("maxCpu: 7", ""), "3 on-demand c5.large");
    assert_eq!(order("maxMemory: 16Gi", ""), "4 on-demand c5.large");
    assert_eq!(order("", "maxSize: 5"), "5 on-demand c5.large");
}

#[test]
fn the_catalogue_is_read_once_in_a_quarter_of_an_hour() {
    let mut shop = Shop::new("", "", "");
    shop.run();
    shop.run_after(14 * 60);
    assert_eq!(shop.readings, 1);
    shop.run_after(60);
    assert_eq!(shop.readings, 2);
}

#[test]
fn a_node_that_aws_adds_takes_pods_and_gets_the_labels_of_its_instance() {
    let mut shop = Shop::new(BOTH_MARKETS, "", "");
    let node = shop.add_node("r5.xlarge", Market::Spot);
    shop.rig.world.node(&node).labels.retain(|key, _| !key.contains("karpenter") && key != ZONE_ID);
    shop.rig.world.pods("web", 1, needs(1000, 512), None);
    let effects = shop.run();
    let labels = effects.iter().find_map(|effect| match effect {
        Effect::EditNode { change: NodeChange::Label(labels), .. } => Some(labels.clone()),
        _ => None,
    });
    for (key, value) in [(CAPACITY_TYPE, "spot"), (FAMILY, "r5"), (ZONE_ID, "id-a")] {
        assert!(labels.as_ref().unwrap().contains(&(key, value.to_owned())), "{labels:?}");
    }
    assert!(launches(effects).is_empty());
}

/// What is asked for once the nodes, each with one such pod, have been there for hours.
fn replacement(fleet: &str, nodes: &[(&str, Market)], needs: &Needs) -> String {
    let mut shop = Shop::new(fleet, "", "disruption: {consolidate: true, budgets: [{nodes: '10'}]}");
    shop.rig.world.pass(7200);
    for (index, (instance_type, market)) in nodes.iter().enumerate() {
        let node = shop.add_node(instance_type, *market);
        shop.rig.world.pods(&format!("app{index}"), 1, needs.clone(), Some(&node));
    }
    described(
        &(0..60).map(|_| launches(shop.run_after(60))).find(|found| !found.is_empty()).unwrap_or_default(),
    )
}

#[test]
fn consolidation_shrinks_a_node_merges_several_and_returns_to_spot() {
    let on_demand = |name| (name, Market::OnDemand);
    let small = needs(1000, 512);
    assert_eq!(replacement("", &[on_demand("m5.4xlarge")], &small), "1 on-demand c5.large");
    assert_eq!(replacement("", &[on_demand("m5.xlarge"); 3], &needs(2500, 512)), "1 on-demand c5.2xlarge");
    assert_eq!(replacement(BOTH_MARKETS, &[on_demand("c5.xlarge")], &needs(3000, 512)), "1 spot c5.xlarge");
    assert_eq!(replacement("", &[on_demand("c5.large")], &small), "");
    let steady = selecting(CAPACITY_TYPE, "on-demand");
    assert_eq!(replacement(BOTH_MARKETS, &[on_demand("c5.large")], &steady), "");
}

#[test]
fn a_spot_node_is_not_swapped_for_the_one_cheapest_pool() {
    assert_eq!(replacement(BOTH_MARKETS, &[("m5.xlarge", Market::Spot)], &needs(3000, 512)), "");
    assert_eq!(
        replacement(BOTH_MARKETS, &[("r5.4xlarge", Market::Spot)], &needs(1000, 512)),
        "1 spot c5.large"
    );
}

#[test]
fn old_types_and_parts_of_a_gpu_are_taken_only_where_nothing_else_would_do() {
    assert_eq!(order_for("", 1, selecting(FAMILY, "m4")), "1 on-demand m4.large");
    assert_eq!(order_for("", 1, selecting(FAMILY, "g6f")), "1 on-demand g6f.large");
    assert_eq!(order_for("", 1, selecting(CATEGORY, "g")), "1 on-demand g5.large");
}

#[test]
fn where_few_nodes_are_allowed_they_are_large_enough_for_all_pods() {
    let dear_in_bulk = "pricing: {onDemand: {c5.xlarge: 0.17, c5.2xlarge: 0.35, c5.4xlarge: 0.7}}";
    for (group, limits, expected) in [
        ("", "", "8 on-demand c5.large"),
        ("maxSize: 1", "", "1 on-demand c5.4xlarge"),
        ("", "maxNodes: 1", "1 on-demand c5.4xlarge"),
        ("maxSize: 8", "", "8 on-demand c5.large"),
    ] {
        let mut shop = Shop::new("", group, &format!("{dear_in_bulk}, limits: {{{limits}}}"));
        shop.rig.world.pods("web", 8, needs(1900, 64), None);
        assert_eq!(shop.order(), expected, "{group}{limits}");
    }
}

#[test]
fn a_given_price_is_preferred_to_modelled_ones_and_does_not_capture_the_fleet() {
    let order = |prices: &str| {
        let mut shop = Shop::new("", "", &format!("pricing: {{onDemand: {{{prices}}}}}"));
        shop.lists_prices = false;
        shop.rig.world.pods("web", 1, needs(100, 64), None);
        shop.order()
    };
    assert_eq!(order("r5.large: 0.13"), "1 on-demand r5.large");
    assert_eq!(order("r5.4xlarge: 1.04"), "1 on-demand c5.large");
}

#[test]
fn a_minimum_is_made_of_nodes_as_large_as_the_templates_in_every_zone() {
    assert_eq!(Shop::new("", "minSize: 3", "").order(), "3 on-demand m5.large");
    assert_eq!(zones_of(&mut Shop::new("", "minSize: 3", "")), ["a", "b", "c"]);
}

#[test]
fn the_maximum_that_holds_a_pod_back_is_named() {
    for (of_aws, cause) in [(1, "the Auto Scaling group's, which is below maxSize"), (9, "set fleet.maxCpu")]
    {
        let mut shop = Shop::new("", &format!("maxSize: {}", if of_aws == 1 { 9 } else { 1 }), "");
        shop.rig.world.cloud("main").max = of_aws;
        shop.add_node("c5.large", Market::OnDemand);
        shop.rig.world.pods("web", 1, needs(3000, 64), None);
        shop.run();
        assert!(shop.rig.explain_pod("web").contains(cause) && shop.rig.notes().contains(cause));
    }
}

#[test]
fn a_template_that_asks_for_spot_is_noted() {
    let mut shop = Shop::new("", "", "");
    shop.rig.world.launch_of("main").market = Some(Market::Spot);
    shop.run();
    assert!(shop.rig.notes().contains("has a launch template that asks for Spot"));
}

#[test]
fn the_templates_shape_takes_no_labels_from_a_node_of_another_type() {
    let mut shop = Shop::new("", "", "");
    shop.add_node("r5.xlarge", Market::OnDemand);
    for _ in 0..10 {
        shop.run_after(60);
    }
    let fleet = shop.rig.step().plans.fleet;
    assert!(fleet.groups[0].shapes[0].learned);
    assert_eq!(fleet.groups[0].shapes[0].slot.node.label(FAMILY), None);
}

#[test]
fn a_new_leader_goes_on_replacing_a_type_that_is_no_longer_allowed() {
    let mut shop = Shop::new("", "", "disruption: {replaceOutdated: true}");
    let node = shop.add_node("r5.xlarge", Market::OnDemand);
    shop.rig.world.pods("web", 1, needs(1000, 512), Some(&node));
    shop.run_after(3600);
    let narrowed = format!("fleet: {{requirements: [{{key: {FAMILY}, operator: In, values: [c5]}}]}}");
    shop.rig.world.group("main", 4, 16, &narrowed);
    let launch = (0..60).find_map(|_| launches(shop.run_after(60)).pop()).unwrap();
    shop.reply(&launch, 1, "");
    shop.run_after(1);

    shop.restart();
    let effects: Vec<_> = (0..60).flat_map(|_| shop.run_after(1)).collect();
    let is_called_off =
        |effect: &Effect| matches!(effect, Effect::Record(it) if it.action == Action::MoveCalledOff);
    assert!(!effects.iter().any(is_called_off) && launches(effects).is_empty());
}
