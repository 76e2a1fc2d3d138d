//! How `disruption.budgets` binds each cause.

use slipway_core::decision::Action;

use crate::rig::{Rig, decisions, drained};
use crate::world::needs;

fn settings(disruption: &str) -> String {
    format!(
        "scaleDown: {{unneededTime: 1m, delayAfterAdd: 0s, maxParallelDrains: 50}}, disruption: {{{disruption}}}"
    )
}

/// How many of ten empty nodes go at once, at this hour of Thursday in UTC.
fn removals(cluster: &str, group: &str, hour: u64) -> usize {
    let (mut rig, _) = Rig::new(10, &format!("disruption: {{{group}}}"), &settings(cluster));
    rig.step();
    rig.world.pass(hour * 3600 + 60);
    rig.poll();
    drained(&rig.step()).len()
}

#[test]
fn empty_nodes_are_bound_only_by_a_budget_that_was_written() {
    assert_eq!(removals("consolidate: true", "", 0), 10);
    assert_eq!(removals("budgets: [{nodes: 3}]", "", 0), 3);
    assert_eq!(removals("budgets: [{nodes: 11%}]", "", 0), 2);
}

#[test]
fn the_lowest_budget_of_the_cluster_and_the_group_wins() {
    assert_eq!(removals("budgets: [{nodes: 5}, {nodes: 2}]", "budgets: [{nodes: 4}]", 0), 2);
    assert_eq!(removals("budgets: [{nodes: 5}]", "budgets: [{nodes: 4}]", 0), 4);
}

#[test]
fn a_budget_binds_only_its_causes() {
    assert_eq!(removals("budgets: [{nodes: 0, causes: [Consolidation, Outdated, Aged]}]", "", 0), 10);
    assert_eq!(removals("budgets: [{nodes: 0, causes: [Empty]}]", "", 0), 0);
}

#[test]
fn a_budget_applies_during_its_hours_in_its_time_zone() {
    let office =
        "budgets: [{nodes: 0, during: {timeZone: Asia/Tokyo, allow: [{from: '09:00', to: '17:00'}]}}]";
    assert_eq!(removals(office, "", 1), 0);
    assert_eq!(removals(office, "", 10), 10);
}

/// How many moves begin among twenty full nodes that are all too old.
fn renewals(budgets: &str) -> usize {
    let (mut rig, nodes) =
        Rig::new(20, "pricePerHour: 1", &settings(&format!("maxNodeAge: 1h, budgets: [{budgets}]")));
    for node in &nodes {
        rig.world.pods(&format!("on-{node}"), 1, needs(3500, 64), Some(node));
    }
    rig.step();
    rig.world.pass(3600);
    rig.poll();
    decisions(&rig.step(), Action::Move).len()
}

#[test]
fn age_is_bound_too_and_keeps_to_a_tenth_where_no_budget_applies() {
    assert_eq!(renewals(""), 2);
    assert_eq!(renewals("{nodes: 5, causes: [Aged]}"), 5);
    assert_eq!(renewals("{nodes: 0}"), 0);
    assert_eq!(renewals("{nodes: 0, causes: [Outdated]}"), 2);
}
