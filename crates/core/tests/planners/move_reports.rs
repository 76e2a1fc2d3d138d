//! What operators are told of moves.

use std::sync::Arc;

use slipway_core::autoscale::{Answer, Snapshot};
use slipway_core::decision::Action;
use slipway_core::fleet::Pauses;

use crate::rig::{Rig, decisions};
use crate::world::needs;

/// One node of `main` whose only pod fits nowhere else, an hour after it has come.
fn aged(settings: &str) -> (Rig, String) {
    let (mut rig, mut nodes) = Rig::new(1, "pricePerHour: 1", settings);
    rig.world.pods("web", 1, needs(1000, 64), Some(&nodes[0]));
    rig.world.pass(3600);
    rig.poll();
    (rig, nodes.remove(0))
}

fn plan(rig: &mut Rig) -> Answer {
    let plans = rig.step().plans;
    let preview = rig.engine.preview(&plans);
    rig.world.judge(|judge| preview.answer(Vec::new(), Snapshot::new(judge, &Pauses::default(), true)))
}

#[test]
fn a_move_in_dry_run_is_the_only_conclusion_about_its_node() {
    let (mut rig, _) = aged("dryRun: true, disruption: {maxNodeAge: 1m}");
    assert_eq!(decisions(&rig.step(), Action::Move).len(), 1);
    assert!(decisions(&rig.step(), Action::Keep).is_empty());
}

#[test]
fn plan_says_when_a_budget_holds_a_move_or_a_removal_up() {
    for (budget, is_held_up) in [(0, true), (1, false)] {
        let disruption = format!("disruption: {{maxNodeAge: 1m, budgets: [{{nodes: {budget}}}]}}");
        let answer = plan(&mut aged(&disruption).0);
        assert_eq!(answer.summary.contains("Budgets hold some of this up"), is_held_up, "{answer:?}");
    }
    let settings = "scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}, disruption: {budgets: [{nodes: 0}]}";
    let answer = plan(&mut Rig::new(1, "", settings).0);
    assert!(answer.findings[0].1.contains("a budget allows no more"), "{answer:?}");
    assert!(answer.summary.contains("Budgets hold some of this up"), "{answer:?}");
}

#[test]
fn a_move_whose_node_group_is_deleted_is_recorded_as_called_off() {
    let (mut rig, _) = aged("disruption: {maxNodeAge: 1m}");
    assert_eq!(decisions(&rig.step(), Action::Move).len(), 1);
    rig.world.config.node_groups.clear();
    assert_eq!(decisions(&rig.step(), Action::MoveCalledOff).len(), 1);
}

#[test]
fn explain_says_that_a_node_is_outdated_though_it_is_not_to_be_replaced() {
    let (mut rig, node) = aged("");
    rig.world.launch_of("main").types[0].name = "larger".into();
    rig.poll();
    let plans = rig.step().plans;
    let answer = rig.world.judge(|judge| rig.engine.explain_node(&node, &plans, judge)).unwrap();
    assert!(answer.findings[0].1.starts_with("is outdated: "), "{answer:?}");
}

#[test]
fn a_node_that_is_fenced_to_run_empty_says_so() {
    let (mut rig, nodes) = Rig::new(2, "pricePerHour: 1", "disruption: {consolidate: true}");
    for (app, cpu, node) in [("thin", 500, &nodes[0]), ("thick", 2000, &nodes[1])] {
        rig.world.pods(app, 1, needs(cpu, 64), Some(node));
        rig.world.annotate(app, "karpenter.sh/do-not-disrupt", "true");
        rig.world.edit_pods(app, |pod| Arc::make_mut(pod.owner.as_mut().unwrap()).kind = "Job".into());
    }
    rig.world.pass(3600);
    rig.poll();
    assert!(rig.explain_node(&nodes[0]).contains("has a fence so that it runs empty"));
    assert!(!rig.explain_node(&nodes[1]).contains("fence"));
}

#[test]
fn plan_does_not_count_an_empty_node_as_removed_that_a_move_fills() {
    let (mut rig, _) = aged("disruption: {consolidate: true}");
    rig.world.group("small", 2, 8, "pricePerHour: 0.1");
    rig.world.launch("small", "a");
    rig.poll_all(Vec::new());
    let summary = plan(&mut rig).summary;
    assert!(
        summary.contains("add 0 nodes and remove 1.") && summary.ends_with("would cost 0.10."),
        "{summary}"
    );
}

#[test]
fn consolidation_waits_while_many_pods_are_about_to_land() {
    for (waiting, moves) in [(0, 1), (1, 0)] {
        let (mut rig, _) =
            aged("disruption: {consolidate: true}, scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}");
        rig.world.group("small", 2, 8, "pricePerHour: 0.1");
        rig.world.group("large", 16, 64, "pricePerHour: 9");
        rig.world.pods("large", waiting, needs(10_000, 64), None);
        rig.poll_all(Vec::new());
        assert_eq!(decisions(&rig.step(), Action::Move).len(), moves);
    }
}

#[test]
fn a_plans_saving_leaves_out_what_it_buys_for_waiting_pods() {
    let (mut rig, _) = aged("disruption: {consolidate: true}");
    rig.world.group("small", 2, 8, "pricePerHour: 0.25");
    rig.world.group("large", 16, 64, "pricePerHour: 9");
    rig.world.pods("large", 1, needs(16_000, 64), None);
    rig.poll_all(Vec::new());
    assert_eq!(plan(&mut rig).saving.map(|saving| saving.per_hour), Some(0.75));
}

#[test]
fn a_move_says_how_far_it_has_come() {
    let (mut rig, _) = aged("disruption: {maxNodeAge: 1m}");
    rig.step();
    let mut under_way = rig.step().plans.fleet.groups[0].memory.moves[0].clone();
    assert_eq!(under_way.stage(), "waiting for its room to be Ready");
    under_way.began = Some(rig.world.now);
    assert_eq!(under_way.stage(), "draining, with 1 node left");
}
