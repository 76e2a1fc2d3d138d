//! Spot warnings, rebalance recommendations and lifecycle hooks.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use slipway_core::decision::Action as Decided;

use super::runs::sound_run;
use super::stories::{outage, pool, stage};
use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Cause, Entry};
use crate::scenario::{Action, App, Pool, Scenario};
use crate::workloads::MINUTE;

const WARNED: Duration = Duration::from_secs(10 * 60);

fn spot(name: &str, price: f64) -> Pool {
    Pool { is_spot: true, boot: Some(Duration::from_secs(40)), ..pool(name, 4, price) }
}

/// Each pod fills a node. No budget lets a node be disrupted.
fn fleet(pools: Vec<Pool>, app: App, replicas: u32) -> Scenario {
    let mut scenario =
        stage(pools, json!({"budgets": [{"nodes": "0", "causes": ["Consolidation", "Aged", "Outdated"]}]}));
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(app), replicas));
    scenario
}

fn web() -> App {
    App::new("web", 3000, 512)
}

fn struck(mut scenario: Scenario, fault: &Fault, times: impl IntoIterator<Item = Duration>) -> Scenario {
    for time in times {
        scenario.at(time, Action::Strike(fault.clone()));
    }
    scenario
}

#[test]
fn every_doomed_pod_gets_a_node_at_once_in_another_offer_whatever_the_budgets_say() {
    let scenario =
        fleet(vec![spot("cheap", 0.05), spot("other", 0.08)], App { budget: Some(1), ..web() }, 10);
    let run = sound_run(&struck(scenario, &Fault::SpotInterruption, [WARNED; 5]));
    let (doomed, bought) =
        (run.decisions(Decided::Interrupt, "Spot interruption warning").len(), run.launches_of("other"));
    assert!(doomed >= 3 && bought.len() == doomed, "{doomed} doomed, {bought:?}");
    assert!(bought.iter().all(|at| *at < WARNED + Duration::from_secs(2)), "{bought:?}");
    assert_eq!(run.size_of("cheap") + run.size_of("other"), 10);
}

#[test]
fn a_doomed_pod_goes_when_its_new_node_is_ready_and_the_instance_before_aws_takes_it() {
    let run =
        sound_run(&struck(fleet(vec![spot("only", 0.05)], web(), 1), &Fault::SpotInterruption, [WARNED]));
    let evicted = run.evictions()[0] - WARNED;
    assert!(Duration::from_secs(40) <= evicted && evicted < Duration::from_secs(45), "{evicted:?}");
    let by_us = Cause::Call { by: Actor::Slipway, decrement: true };
    assert_eq!(
        run.times(|entry| matches!(entry, Entry::Terminating { cause, .. } if *cause == by_us)).len(),
        1
    );
    assert_eq!((run.launches_of("only").len(), run.size_of("only")), (2, 1));
}

#[test]
fn with_no_room_in_time_a_doomed_pod_is_evicted_as_late_as_leaves_it_its_grace_period() {
    let slow = Pool { boot: Some(4 * MINUTE), ..spot("only", 0.05) };
    let run = sound_run(&struck(fleet(vec![slow], web(), 1), &Fault::SpotInterruption, [WARNED]));
    assert_eq!((run.evictions()[0] - WARNED).as_secs(), 120 - 30 - 15);
}

#[test]
fn a_protected_pod_gets_a_node_and_is_left_to_run_until_the_end() {
    let scenario = fleet(vec![spot("only", 0.05)], App { is_protected: true, ..web() }, 1);
    let run = sound_run(&struck(scenario, &Fault::SpotInterruption, [WARNED]));
    assert_eq!(run.evictions(), []);
    assert!(run.launches_of("only")[1] < WARNED + Duration::from_secs(2));
}

#[test]
fn unreadable_late_and_foreign_messages_change_nothing() {
    let run = sound_run(&struck(fleet(vec![spot("only", 0.05)], web(), 2), &Fault::QueueNoise, [WARNED; 20]));
    assert_eq!((run.launches_of("only").len(), run.mentions("Slipway edits").len()), (2, 0));
    assert!(!run.mentions("could not be read").is_empty());
}

#[test]
fn a_chain_of_rebalance_recommendations_in_one_pool_ends_after_the_first() {
    let times = (0..4).map(|round| WARNED + round * 5 * MINUTE);
    let run =
        sound_run(&struck(fleet(vec![spot("only", 0.05)], web(), 1), &Fault::RebalanceRecommendation, times));
    assert_eq!((run.launches_of("only").len(), run.evictions().len()), (2, 1));
    assert!(!run.decisions(Decided::Interrupt, "it stays despite a rebalance recommendation").is_empty());
}

#[test]
fn a_rebalance_recommendation_evicts_nothing_while_there_is_no_room() {
    let mut scenario =
        struck(fleet(vec![spot("only", 0.05)], web(), 1), &Fault::RebalanceRecommendation, [WARNED]);
    scenario.pools[0].max_size = 1;
    scenario.length = 80 * MINUTE;
    assert_eq!(sound_run(&scenario).evictions(), []);
}

#[test]
fn a_hook_is_completed_once_the_node_that_aws_ends_is_drained() {
    let hooked = Pool { termination_hook: 30 * MINUTE, announces_hooks: true, ..pool("main", 4, 0.2) };
    let run =
        sound_run(&struck(fleet(vec![hooked], web(), 2), &Fault::InstanceRefresh("main".into()), [WARNED]));
    let (evicted, completed) = (run.evictions(), run.mentions("completes the hook"));
    assert_eq!((evicted.len(), completed.len(), run.launches_of("main").len()), (2, 2, 4));
    assert!(
        evicted
            .iter()
            .zip(&completed)
            .all(|(evicted, completed)| evicted < completed && *completed < *evicted + MINUTE)
    );
}

#[test]
fn a_leader_that_is_killed_at_any_moment_loses_no_warning_and_buys_no_second_node() {
    for moments in 1.. {
        let mut scenario =
            struck(fleet(vec![spot("only", 0.05)], web(), 1), &Fault::SpotInterruption, [WARNED]);
        scenario.at(WARNED - Duration::from_secs(1), Action::Strike(Fault::Kill(moments)));
        let run = sound_run(&scenario);
        assert_eq!((run.launches_of("only").len(), run.evictions().len()), (2, 1), "after {moments}");
        if run.faults() == 1 {
            break;
        }
    }
}

#[test]
fn a_warning_is_kept_on_the_queue_while_it_cannot_be_saved() {
    let mut scenario = struck(fleet(vec![spot("only", 0.05)], web(), 1), &Fault::SpotInterruption, [WARNED]);
    outage(&mut scenario, WARNED - MINUTE, Outage::SavesFail, MINUTE + Duration::from_secs(5));
    scenario.at(WARNED, Action::Strike(Fault::Kill(8)));
    assert!(sound_run(&scenario).evictions()[0] < WARNED + 2 * MINUTE);
}
