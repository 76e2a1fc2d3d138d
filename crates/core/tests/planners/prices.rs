//! What nodes cost, and what else is weighed when one is bought.

use serde_json::json;
use slipway_core::autoscale::{Engine, Inquiry, Outcome, Reply};
use slipway_core::cloud::{CloudError, InstanceDetails, Market, Mix, Quote};
use slipway_core::cluster::Needs;
use slipway_core::price::Basis;

use crate::rig::Rig;
use crate::world::{World, needs};

/// One node of the type `main`, in this market.
fn rig(market: Market, group: &str, pricing: &str) -> Rig {
    let (mut rig, _) = Rig::new(1, &format!("minSize: 1, {group}"), &format!("pricing: {{{pricing}}}"));
    rig.world.launch_of("main").market = Some(market);
    rig.poll();
    rig
}

/// Answers what the Engine asks. AWS lists the type at 0.20, and at 0.07 as Spot in the zone `a`.
fn answer(rig: &mut Rig, error: Option<&str>) -> usize {
    rig.step();
    let inquiries = std::mem::take(&mut rig.inquiries);
    for inquiry in &inquiries {
        let quote = |zone: Option<&str>, price| Quote::new("main".into(), zone.map(Into::into), price);
        let reply = match (inquiry, error) {
            (Inquiry::Prices { market, .. }, Some(error)) => {
                Reply::Prices(*market, Err(CloudError::Refused(error.into())))
            }
            (Inquiry::Prices { market: Market::Spot, .. }, None) => {
                Reply::Prices(Market::Spot, Ok(vec![quote(Some("a"), 0.07), quote(Some("b"), 0.09)]))
            }
            (Inquiry::Prices { market, .. }, None) => Reply::Prices(*market, Ok(vec![quote(None, 0.2)])),
            (Inquiry::Instances(ids), _) => {
                let last = InstanceDetails::new(ids[ids.len() - 1].clone(), Market::Spot, None);
                Reply::Instances(Ok(vec![last]))
            }
            (other, _) => panic!("{other:?}"),
        };
        rig.settle(Outcome::Answered(reply));
    }
    inquiries.len()
}

/// In cents an hour.
fn cost(rig: &mut Rig) -> (i64, Basis) {
    let cost = rig.step().plans.fleet.cost();
    ((cost.per_hour * 100.0).round() as i64, cost.basis)
}

#[test]
fn a_groups_own_price_comes_before_pricing_and_that_before_aws() {
    for (market, group, pricing, expected) in [
        (Market::OnDemand, "", "", (20, Basis::Listed)),
        (Market::Spot, "", "", (7, Basis::Listed)),
        (Market::OnDemand, "", "onDemand: {main: 0.5}, spot: {main: 0.3}", (50, Basis::Given)),
        (Market::Spot, "", "onDemand: {main: 0.5}, spot: {main: 0.3}", (30, Basis::Given)),
        (Market::OnDemand, "", "discountPercent: 25, perNodeHour: 0.02", (17, Basis::Listed)),
        (Market::Spot, "", "discountPercent: 25, perNodeHour: 0.02", (9, Basis::Listed)),
        (
            Market::OnDemand,
            "pricePerHour: 3",
            "onDemand: {main: 0.5}, discountPercent: 25",
            (300, Basis::Given),
        ),
    ] {
        let mut rig = rig(market, group, pricing);
        let asked = answer(&mut rig, None);
        assert_eq!(cost(&mut rig), expected, "{market:?} {group} {pricing}");
        assert_eq!(asked, usize::from(expected.1 == Basis::Listed));
    }
}

#[test]
fn without_the_permission_a_price_is_modelled_with_a_note_and_nodes_are_still_bought() {
    let mut rig = rig(Market::OnDemand, "", "");
    answer(&mut rig, Some("AccessDenied"));
    assert_eq!(cost(&mut rig).1, Basis::Modelled);
    assert!(rig.notes().contains("allow pricing:GetProducts, or set pricing (AccessDenied)"));
    assert_eq!(rig.alerts(), "");
    rig.world.pods("web", 2, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn prices_are_refreshed_and_the_last_known_outlast_an_outage_and_a_new_leader() {
    let mut rig = rig(Market::Spot, "", "");
    answer(&mut rig, None);
    for (seconds, asked) in [(3500, 0), (100, 1), (30, 0), (30, 1)] {
        rig.world.pass(seconds);
        rig.poll();
        assert_eq!(answer(&mut rig, Some("unavailable")), asked);
    }
    let groups = rig.step().plans.fleet.groups;
    let saved = serde_json::to_string(&groups[0].memory).unwrap();
    rig.engine = Engine::new([("main".to_owned(), serde_json::from_str(&saved).unwrap())].into());
    rig.poll();
    assert_eq!(cost(&mut rig), (7, Basis::Listed));
}

#[test]
fn each_node_of_a_mixed_group_has_its_own_market() {
    let (mut rig, _) = Rig::new(2, "minSize: 2", "");
    rig.world.launch_of("main").mix = Some(Mix::new(1, 0));
    rig.poll();
    answer(&mut rig, None);
    assert_eq!(cost(&mut rig), (27, Basis::Listed));
}

#[test]
fn a_preferred_node_is_bought_unless_it_costs_many_times_as_much() {
    for (price, group) in [(0.3, "liked:1"), (0.9, "plain:1")] {
        let mut world = World::default();
        world.group("plain", 4, 16, "pricePerHour: 0.2");
        world.group("liked", 4, 16, &format!("pricePerHour: {price}"));
        world.launch_of("liked").labels.insert("disk".into(), "fast".into());
        let term = json!({"matchExpressions": [{"key": "disk", "operator": "In", "values": ["fast"]}]});
        let node_preferences = serde_json::from_value(json!([{"weight": 1, "preference": term}])).unwrap();
        world.pods("web", 1, Needs { node_preferences, ..needs(3000, 64) }, None);
        assert_eq!(world.growth(), group);
    }
}

#[test]
fn a_pool_that_was_interrupted_is_avoided_and_then_counts_as_dearer_for_a_day() {
    for (minutes_ago, times, group) in [(5, 1, "steady:1"), (60, 1, "cheap:1"), (60, 8, "steady:1")] {
        let mut world = World::default();
        world.group("cheap", 4, 16, "pricePerHour: 0.2");
        world.group("steady", 4, 16, "pricePerHour: 0.3");
        let past = json!({"at": world.now, "zone": "a", "instanceType": "cheap"});
        world.memory.entry("cheap".into()).or_default().interruptions =
            vec![serde_json::from_value(past).unwrap(); times];
        world.pass(minutes_ago * 60);
        world.pods("web", 1, needs(3000, 64), None);
        assert_eq!(world.growth(), group, "{times} times, {minutes_ago} minutes ago");
    }
}
