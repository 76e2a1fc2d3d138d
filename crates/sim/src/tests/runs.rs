//! The Engine in the world.

use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use serde_json::json;

use crate::checker::Rule;
use crate::fault::{Fault, Outage, Watch};
use crate::journal::Entry;
use crate::planted::{Bug, Planted};
use crate::run::{Run, run};
use crate::scenario::{Action, App, Machine, Pool, Scenario};
use crate::workloads::{HOUR, MINUTE, ci, faults, web};

#[track_caller]
pub fn sound_run(scenario: &Scenario) -> Run {
    let run = run(scenario, Planted::default()).unwrap();
    if let Some(violation) = &run.violation {
        let timeline = run.journal.last_lines_about(&violation.what, 40).join("\n");
        panic!("{timeline}\nwith seed {}, {violation}", scenario.seed);
    }
    run
}

pub fn launches(run: &Run) -> usize {
    run.journal.0.iter().filter(|(_, entry)| matches!(entry, Entry::Launched { .. })).count()
}

/// Two large pods get two nodes, and a small one joins each. Then the large ones go, and one node is drained.
fn grow_and_shrink() -> Scenario {
    let machine = Machine { name: "test".into(), vcpus: 4, memory_gib: 16, gpus: 0, price: 1.0 };
    let mut scenario = Scenario {
        pools: vec![Pool { has_scale_in_protection: false, ..Pool::new("main", machine, 10) }],
        settings: json!({"scaleDown": {"unneededTime": "1m", "delayAfterAdd": "0s"}}),
        length: 20 * MINUTE,
        calm: HOUR,
        ..Scenario::default()
    };
    let large = Arc::new(App::new("large", 2600, 64));
    scenario.at(MINUTE, Action::Scale(large.clone(), 2));
    scenario.at(6 * MINUTE, Action::Scale(Arc::new(App::new("small", 1200, 64)), 2));
    scenario.at(10 * MINUTE, Action::Delete(large));
    scenario
}

#[test]
fn a_short_batch_of_faults_breaks_no_rule() {
    let runs = (1..=4).map(|seed| sound_run(&faults::scenario(seed, 25, &[])));
    assert!(runs.map(|run| run.faults()).sum::<usize>() > 80);
}

#[test]
fn a_seed_replays_exactly_and_another_differs() {
    let timeline = |seed| sound_run(&faults::scenario(seed, 10, &[])).journal.timeline();
    let first = timeline(7);
    assert!(first == timeline(7) && first != timeline(8));
}

#[test]
fn the_checker_catches_each_planted_bug() {
    let have_their_own_tests =
        [Bug::ForgetsItsMemory, Bug::TrustsStaleViews, Bug::TakesNodesForReady, Bug::IgnoresBudgets];
    for bug in Bug::value_variants().iter().filter(|bug| !have_their_own_tests.contains(bug)) {
        assert!(bug.first_catch(10, 15).unwrap().is_some(), "{bug:?} is missed");
    }
}

/// A short batch of faults seldom has a removal fall due while a watch is silent.
#[test]
fn the_checker_catches_a_removal_on_a_stale_view() {
    let mut scenario = grow_and_shrink();
    let silence = Fault::Outage(Outage::WatchIsSilent(Watch::Owners), 6 * MINUTE);
    scenario.at(9 * MINUTE, Action::Strike(silence));
    sound_run(&scenario);
    let violation = run(&scenario, Planted(Some(Bug::TrustsStaleViews))).unwrap().violation;
    assert_eq!(violation.map(|violation| violation.rule), Some(Rule::NoActOnStaleView));
}

/// A short batch of faults seldom has a kill between a launch and its deadline.
#[test]
fn the_checker_catches_a_leader_that_forgets_an_instance_that_never_registers() {
    let mut scenario = grow_and_shrink();
    scenario.pools[0].min_size = 1;
    scenario.script.clear();
    scenario.at(4 * MINUTE, Action::Strike(Fault::Outage(Outage::BootsFail("main".into()), 2 * MINUTE)));
    scenario.at(5 * MINUTE, Action::Scale(Arc::new(App::new("large", 2600, 64)), 2));
    scenario.at(7 * MINUTE, Action::Strike(Fault::Kill(1)));
    scenario.at(8 * MINUTE, Action::Scale(Arc::new(App::new("more", 2600, 64)), 1));
    sound_run(&scenario);
    let violation = run(&scenario, Planted(Some(Bug::ForgetsItsMemory))).unwrap().violation;
    assert_eq!(violation.map(|violation| violation.rule), Some(Rule::NoStrayIsLeft));
}

#[test]
fn an_agent_that_is_killed_at_any_moment_has_a_successor_that_ends_as_it_would_have() {
    for moments in 1.. {
        let mut scenario = grow_and_shrink();
        scenario.at(Duration::from_secs(1), Action::Strike(Fault::Kill(moments)));
        let run = sound_run(&scenario);
        let removals = run.journal.0.iter().filter(|(_, entry)| matches!(entry, Entry::Terminating { .. }));
        assert_eq!((launches(&run), removals.count(), run.figures.evictions), (2, 1, 1), "after {moments}");
        if run.faults() == 0 {
            assert!(moments > 30, "the story has only {moments} moments");
            break;
        }
    }
}

#[test]
fn one_node_that_refuses_every_write_does_not_stop_the_others_from_going() {
    let mut scenario = grow_and_shrink();
    let app = Arc::new(App::new("burst", 3000, 64));
    scenario.at(MINUTE, Action::Scale(app.clone(), 4));
    scenario.at(10 * MINUTE, Action::Delete(app));
    scenario.length = 2 * HOUR;
    for stuck in ["node-00001", "node-00002", "node-00003"] {
        let mut scenario = scenario.clone();
        scenario
            .at(MINUTE, Action::Strike(Fault::Outage(Outage::NodeRefusesWrites(stuck.into()), 100 * MINUTE)));
        let run = sound_run(&scenario);
        let early = run.journal.0.iter().filter(|(at, _)| crate::journal::clock(*at).as_str() < "01:00");
        let removed = early.filter(|(_, entry)| matches!(entry, Entry::Terminating { .. })).count();
        assert!(launches(&run) - removed <= 2, "{stuck}: {} launched, {removed} removed", launches(&run));
    }
}

#[test]
fn the_bill_is_for_each_instance_as_long_as_it_runs_and_the_bound_for_the_share_that_pods_take() {
    let mut scenario = grow_and_shrink();
    scenario.script.pop();
    (scenario.warm_up, scenario.length) = (HOUR, 3 * HOUR);
    let figures = sound_run(&scenario).figures;
    assert!((figures.bill - 4.0).abs() < 1e-6, "{figures:?}");
    assert!((figures.lower_bound - 2.0 * 7600.0 / 3920.0).abs() < 1e-6, "{figures:?}");
}

#[test]
fn a_pod_waits_from_its_creation_until_it_is_bound() {
    let figures = sound_run(&grow_and_shrink()).figures;
    assert_eq!((figures.pods, figures.pods_never_bound, figures.peak_nodes), (5, 0, 2));
    assert!((42.0..128.0).contains(&figures.longest_wait_seconds), "{figures:?}");
    assert!(figures.mean_wait_seconds < figures.longest_wait_seconds);
}

#[test]
fn the_web_day_swings_fourfold_and_has_rollouts() {
    let scenario = web::scenario(1, 2000, 24);
    let replicas = scenario.script.iter().filter_map(|(_, action)| match action {
        Action::Scale(app, replicas) if app.name == "web-0" => Some(f64::from(*replicas)),
        _ => None,
    });
    let (fewest, most) =
        replicas.fold((f64::MAX, 0.0), |(fewest, most), count| (count.min(fewest), count.max(most)));
    assert!((3.5..4.5).contains(&(most / fewest)), "{fewest} to {most}");
    assert!(scenario.script.iter().any(|(_, action)| matches!(action, Action::Rollout(_))));
}

#[test]
fn small_days_of_web_and_ci_cost_more_than_their_bounds_and_no_job_is_evicted() {
    let [web, ci] = [web::scenario(1, 100, 3), ci::scenario(1, 400, 9)].map(|day| sound_run(&day).figures);
    for figures in [&web, &ci] {
        assert!(figures.lower_bound > 0.0 && figures.bill > figures.lower_bound, "{figures:?}");
        assert_eq!(figures.pods_never_bound, 0);
    }
    assert_eq!(ci.evictions, 0);
}
