//! Consolidation, and making before breaking.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use slipway_core::cluster::ZONE_LABEL;
use slipway_core::decision::Action as Decided;

use super::runs::sound_run;
use super::stories::{THINNED, outage, pool, spread_thin, stage};
use crate::checker::Rule;
use crate::fault::{Fault, Outage};
use crate::planted::{Bug, Planted};
use crate::run::run;
use crate::scenario::{Action, App, Scenario, ZONES};
use crate::workloads::faults::{self, Extra};
use crate::workloads::{HOUR, MINUTE, shrink};

/// One small pod is left on a node of `big`.
fn oversized(app: App) -> Scenario {
    let mut scenario = stage(vec![pool("big", 32, 1.6), pool("small", 2, 0.1)], json!({"consolidate": true}));
    spread_thin(&mut scenario, 1, 20_000, app, 1);
    scenario
}

fn web() -> App {
    App::new("web", 250, 512)
}

/// Each of four nodes is left with one pod of the app.
fn four_thin_nodes(app: App, disruption: serde_json::Value) -> Scenario {
    let mut scenario = stage(vec![pool("main", 4, 0.2)], disruption);
    spread_thin(&mut scenario, 4, 3000, app, 4);
    scenario
}

#[test]
fn a_small_pod_moves_to_a_small_node_only_once_that_is_ready() {
    let run = sound_run(&oversized(web()));
    let (ready, evicted) = (run.mentions("node-00002 is Ready"), run.evictions());
    assert!(evicted.len() == 1 && ready[0] < evicted[0], "{ready:?} {evicted:?}");
    assert_eq!((run.size_of("big"), run.size_of("small")), (0, 1));
    assert_eq!(
        run.decisions(Decided::Move, "by 1 node of small, moving 1 pod, to save 1.500 an hour").len(),
        1
    );
    assert_eq!(run.decisions(Decided::MoveDone, "").len(), 1);
}

#[test]
fn without_consolidate_the_same_pod_stays() {
    let mut scenario = oversized(web());
    scenario.settings["disruption"] = json!({});
    assert_eq!(sound_run(&scenario).evictions(), []);
}

#[test]
fn a_move_waits_out_unneeded_time_and_the_delay_after_its_group_grew() {
    for (setting, not_before) in [("unneededTime", THINNED + 20 * MINUTE), ("delayAfterAdd", 20 * MINUTE)] {
        let mut scenario = oversized(web());
        scenario.settings["scaleDown"][setting] = "20m".into();
        let began = sound_run(&scenario).decisions(Decided::Move, "")[0];
        assert!(not_before <= began && began < not_before + 3 * MINUTE, "{setting}: {began:?}");
    }
}

#[test]
fn nothing_is_evicted_while_the_cheaper_type_is_sold_out_and_the_tries_grow_rarer() {
    let mut scenario = oversized(web());
    outage(&mut scenario, Duration::ZERO, Outage::StockOut("small".into(), ZONES[0].into()), 50 * MINUTE);
    scenario.calm = 2 * HOUR;
    let run = sound_run(&scenario);
    assert!(run.evictions().iter().all(|at| *at > 50 * MINUTE));
    let tries = run.decisions(Decided::Move, "");
    let pauses: Vec<_> = tries.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(pauses.len() >= 3 && pauses.is_sorted(), "{pauses:?}");
    assert_eq!(run.decisions(Decided::MoveCalledOff, "not enough test capacity").len(), pauses.len());
    assert_eq!((run.size_of("big"), run.size_of("small")), (0, 1));
}

#[test]
fn a_replacement_that_never_gets_ready_is_released_and_the_old_node_is_not_touched() {
    let mut scenario = oversized(web());
    scenario.settings["scaleDown"]["unreadyTime"] = "5h".into();
    outage(&mut scenario, Duration::ZERO, Outage::NodesStayUnready("small".into()), THINNED + 4 * MINUTE);
    let run = sound_run(&scenario);
    let (called_off, released) =
        (run.decisions(Decided::MoveCalledOff, "")[0], run.terminations_of("small")[0]);
    assert!(called_off <= released && released < called_off + 2 * MINUTE, "{called_off:?} {released:?}");
    assert!(run.mentions("edits node-00001").iter().all(|at| *at > released));
}

#[test]
fn a_ready_replacement_is_released_at_once_when_the_move_is_called_off() {
    let mut scenario = oversized(web());
    scenario.settings["scaleDown"]["unneededTime"] = "10m".into();
    outage(&mut scenario, THINNED + 10 * MINUTE + Duration::from_secs(30), Outage::Paused, 3 * MINUTE);
    let run = sound_run(&scenario);
    assert_eq!(run.decisions(Decided::MoveCalledOff, "paused").len(), 1);
    assert!(run.terminations_of("small")[0] < THINNED + 15 * MINUTE);
}

#[test]
fn a_lost_reply_to_a_moves_purchase_buys_one_node() {
    let mut scenario = oversized(web());
    outage(&mut scenario, THINNED, Outage::AwsLosesReplies, 4 * MINUTE);
    for seed in 1..=8 {
        assert_eq!(
            sound_run(&Scenario { seed, ..scenario.clone() }).launches_of("small").len(),
            1,
            "seed {seed}"
        );
    }
}

#[test]
fn a_leader_that_is_killed_at_any_moment_of_a_move_has_a_successor_that_finishes_it() {
    for moments in 1.. {
        let mut scenario = oversized(web());
        scenario.settings["disruption"]["surge"] = true.into();
        scenario.at(THINNED, Action::Strike(Fault::Kill(moments)));
        let run = sound_run(&scenario);
        let outcome = (run.launches_of("small").len(), run.size_of("big"), run.figures.evictions);
        assert_eq!(outcome, (1, 0, 1), "after {moments}");
        if run.faults() == 0 {
            assert!(moments > 30, "the move has only {moments} moments");
            break;
        }
    }
}

#[test]
fn a_move_whose_pods_the_scheduler_will_not_place_is_not_repeated() {
    let mut scenario = stage(vec![pool("main", 4, 0.2)], json!({"consolidate": true}));
    spread_thin(&mut scenario, 2, 3000, App { local_disks: 1, ..web() }, 2);
    scenario.calm = Duration::ZERO;
    let run = sound_run(&scenario);
    assert_eq!(run.evictions().len(), 1);
    assert_eq!(run.decisions(Decided::MoveCalledOff, "found no place after their eviction").len(), 1);
    assert_eq!(run.size_of("main"), 2);
}

#[test]
fn a_move_whose_new_node_turns_out_not_to_take_its_pods_is_not_repeated() {
    let mut scenario = oversized(web());
    scenario.pools[1].zones = ZONES[..2].iter().map(|zone| (*zone).into()).collect();
    let mut app = App::new("zonal", 250, 512);
    app.needs.node_selector.insert(ZONE_LABEL.into(), ZONES[0].into());
    scenario.at(6 * MINUTE, Action::Scale(Arc::new(app), 1));
    outage(&mut scenario, Duration::ZERO, Outage::StockOut("small".into(), ZONES[0].into()), HOUR);
    let run = sound_run(&scenario);
    let [called_off] = run.decisions(Decided::MoveCalledOff, "no longer fit")[..] else { panic!("not once") };
    assert!(run.decisions(Decided::Move, "")[1] >= called_off + HOUR);
}

#[test]
fn a_new_node_that_other_pods_have_half_filled_is_used_by_the_next_move_at_once() {
    let mut scenario = stage(vec![pool("thin", 4, 0.4), pool("wide", 16, 0.6)], json!({"consolidate": true}));
    scenario.settings["scaleDown"]["unneededTime"] = "10m".into();
    scenario.pools[1].max_size = 1;
    scenario.pools[1].boot = Some(2 * MINUTE);
    outage(&mut scenario, Duration::ZERO, Outage::StockOut("wide".into(), ZONES[0].into()), MINUTE);
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(App::new("large", 3000, 64)), 4));
    let began = sound_run(&scenario).decisions(Decided::Move, "")[0];
    scenario.at(began + MINUTE, Action::Scale(Arc::new(App::new("late", 6000, 64)), 1));
    let run = sound_run(&scenario);
    let (called_off, moves) =
        (run.decisions(Decided::MoveCalledOff, "")[0], run.decisions(Decided::Move, ""));
    assert!(moves[1] < called_off + Duration::from_secs(5), "{called_off:?} {moves:?}");
    assert_eq!(run.size_of("thin"), 1);
}

#[test]
fn an_empty_node_that_a_move_is_to_fill_is_not_removed_and_bought_again() {
    let mut scenario = oversized(web());
    let mut guest = App { is_protected: true, ..App::new("guest", 1800, 64) };
    guest.needs.node_selector.insert("small".into(), "true".into());
    scenario.pools[1].labels.insert("small".into(), "true".into());
    let guest = Arc::new(guest);
    scenario.at(6 * MINUTE, Action::Scale(guest.clone(), 1));
    scenario.at(THINNED - MINUTE / 2, Action::Delete(guest));
    let run = sound_run(&scenario);
    assert_eq!((run.launches_of("small").len(), run.size_of("small"), run.size_of("big")), (1, 1, 0));
}

#[test]
fn no_move_unbalances_the_zones_of_a_group_that_aws_would_balance_again() {
    for seed in 1..=5 {
        let mut scenario = stage(vec![pool("main", 4, 0.2)], json!({"consolidate": true}));
        scenario.seed = seed;
        scenario.pools[0].zones = ZONES.iter().map(|zone| (*zone).into()).collect();
        (scenario.pools[0].rebalances_zones, scenario.pools[0].has_scale_in_protection) = (true, false);
        spread_thin(&mut scenario, 9, 2500, App::new("web", 1200, 512), 9);
        let run = sound_run(&scenario);
        assert_eq!((run.mentions("to balance the zones"), run.size_of("main")), (vec![], 3), "seed {seed}");
    }
}

#[test]
fn a_purchase_soon_after_a_move_pauses_the_groups_consolidation_for_longer_each_time() {
    let mut scenario = stage(vec![pool("main", 4, 0.2)], json!({"consolidate": true}));
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(App::new("base", 2000, 64)), 1));
    let (tide, rider) = (Arc::new(App::new("tide", 3000, 64)), Arc::new(App::new("rider", 800, 64)));
    for wave in 0..12 {
        let start = (3 + wave * 8) * MINUTE;
        scenario.at(start, Action::Scale(tide.clone(), 1));
        scenario.at(start + 3 * MINUTE, Action::Scale(rider.clone(), 2));
        scenario.at(start + 4 * MINUTE, Action::Scale(tide.clone(), 0));
    }
    scenario.length = 2 * HOUR;
    let run = sound_run(&scenario);
    assert!(!run.decisions(Decided::Mispredict, "soon after consolidation").is_empty());
    let moves = run.decisions(Decided::Move, "");
    assert!(moves.len() <= 7, "a move in nearly every wave: {moves:?}");
}

#[test]
fn under_a_tight_disruption_budget_each_node_follows_as_soon_as_the_last_pod_is_ready() {
    for disruption in [json!({"consolidate": true, "budgets": [{"nodes": "100%"}]}), json!({})] {
        let mut scenario = four_thin_nodes(App { budget: Some(1), ..web() }, disruption.clone());
        scenario.settings["scaleDown"]["unneededTime"] = "10m".into();
        let run = sound_run(&scenario);
        let evictions = run.evictions();
        assert_eq!(run.size_of("main"), 1, "{disruption}");
        assert!(evictions[evictions.len() - 1] - evictions[0] < 3 * MINUTE, "{disruption}: {evictions:?}");
    }
}

#[test]
fn independent_moves_go_side_by_side_as_far_as_the_budget_allows() {
    let spread = |nodes: &str| {
        let run =
            sound_run(&four_thin_nodes(web(), json!({"consolidate": true, "budgets": [{"nodes": nodes}]})));
        let marks = run.mentions("Mark, because");
        assert_eq!((marks.len(), run.evictions().len()), (3, 3), "{nodes}");
        marks[2] - marks[0]
    };
    assert!(spread("3") < Duration::from_secs(1));
    assert!(spread("1") > Duration::from_secs(30));
}

#[test]
fn no_further_move_starts_while_moved_pods_are_not_ready() {
    let mut scenario = four_thin_nodes(web(), json!({"consolidate": true, "budgets": [{"nodes": "1"}]}));
    outage(&mut scenario, THINNED, Outage::PodsStayUnready("web".into()), 30 * MINUTE);
    let run = sound_run(&scenario);
    let evictions = run.evictions();
    assert!(evictions[0] < THINNED + 3 * MINUTE && evictions[1] > THINNED + 30 * MINUTE, "{evictions:?}");
    let alerts =
        run.mentions("starts no move until the pods that it has moved are Ready: ReplicaSet default/web-r1");
    assert!(alerts.len() == 1 && alerts[0] < evictions[0] + 3 * MINUTE, "{alerts:?}");
    assert_eq!(run.size_of("main"), 1);
}

#[test]
fn several_nodes_become_one_under_a_budget_of_one() {
    let mut scenario = stage(vec![pool("thin", 4, 0.4), pool("wide", 16, 0.6)], json!({"consolidate": true}));
    scenario.pools[1].max_size = 1;
    outage(&mut scenario, Duration::ZERO, Outage::StockOut("wide".into(), ZONES[0].into()), MINUTE);
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(App::new("large", 3000, 64)), 4));
    let run = sound_run(&scenario);
    assert_eq!((run.launches_of("thin").len(), run.size_of("thin"), run.size_of("wide")), (4, 0, 1));
    let marks = run.mentions("Mark, because consolidation");
    assert!(marks.windows(2).all(|pair| pair[1] - pair[0] > Duration::from_secs(10)), "{marks:?}");
}

#[test]
fn under_a_steady_flow_of_jobs_the_nodes_that_a_burst_has_left_run_empty_with_no_eviction() {
    let bill = |disruption| {
        let mut scenario = stage(vec![pool("main", 8, 0.4)], disruption);
        scenario.settings["scaleDown"]["unneededTime"] = "3m".into();
        let job = |number| Arc::new(App { is_protected: true, ..App::new(format!("job-{number}"), 950, 64) });
        for number in 0..48 {
            scenario.at(Duration::ZERO, Action::RunJob(job(number), 5 * MINUTE));
        }
        for number in 48..48 + 110 {
            scenario.at(3 * MINUTE + (number - 48) * MINUTE / 2, Action::RunJob(job(number), 6 * MINUTE));
        }
        let figures = sound_run(&scenario).figures;
        assert_eq!(figures.evictions, 0);
        assert!(
            0.0 < figures.bill_while_empty && figures.bill_while_empty < figures.bill - figures.lower_bound
        );
        figures.bill
    };
    let (spread, packed) = (bill(json!({})), bill(json!({"consolidate": true})));
    assert!(packed < 0.7 * spread, "{packed} against {spread}");
}

#[test]
fn a_cluster_that_grew_well_sees_no_eviction() {
    let mut scenario = stage(vec![pool("main", 4, 0.2), pool("large", 8, 0.4)], json!({"consolidate": true}));
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(App::new("web", 950, 512)), 24));
    assert_eq!(sound_run(&scenario).evictions(), []);
}

#[test]
fn evicted_pods_land_where_the_plan_has_room_so_a_tight_packing_comes_true() {
    let scenario = Scenario { calm: Duration::ZERO, ..shrink::scenario(1) };
    let steered = sound_run(&scenario);
    let [grown, shrunk] = &steered.figures.phases[..] else { panic!("{:?}", steered.figures) };
    // A tenth above the least possible. Where the search stops depends on the order in which the pods have come.
    assert!(grown.usd_per_hour <= 27.9 && shrunk.usd_per_hour <= 10.7, "{grown:?} {shrunk:?}");
    assert!(grown.settled_seconds.max(shrunk.settled_seconds) < 120.0 && steered.figures.evictions <= 130);
    assert_eq!(steered.decisions(Decided::MoveCalledOff, ""), []);

    let unsteered = run(&scenario, Planted(Some(Bug::SetsNoFence))).unwrap();
    assert_ne!(unsteered.decisions(Decided::MoveCalledOff, ""), []);
}

#[test]
fn a_lone_replica_has_a_ready_successor_before_it_goes_even_under_a_budget_of_none() {
    let mut scenario = oversized(App { budget: Some(0), start_time: 3 * MINUTE, ..web() });
    assert_eq!(sound_run(&scenario).evictions(), []);
    scenario.settings["disruption"]["surge"] = true.into();
    let run = sound_run(&scenario);
    let (released, evicted) = (run.mentions("Slipway releases"), run.evictions());
    assert!(evicted.len() == 1 && evicted[0] >= released[0] + 3 * MINUTE, "{released:?} {evicted:?}");
    assert_eq!(run.size_of("big"), 0);
}

#[test]
fn a_lone_replica_whose_successor_fails_is_given_back_to_its_replica_set() {
    let mut scenario = oversized(web());
    scenario.settings["disruption"]["surge"] = true.into();
    outage(&mut scenario, THINNED, Outage::PodsStayUnready("web".into()), 16 * MINUTE);
    let run = sound_run(&scenario);
    let given_back = run.mentions("Slipway gives back")[0];
    assert!(run.evictions().iter().all(|at| *at > given_back));
    assert_eq!(run.decisions(Decided::MoveCalledOff, "has not become Ready").len(), 1);
}

#[test]
fn the_checker_catches_an_eviction_before_the_replacement_is_ready_and_a_broken_budget() {
    let tight = json!({"consolidate": true, "budgets": [{"nodes": "1"}]});
    for (bug, scenario, rule) in [
        (Bug::TakesNodesForReady, oversized(web()), Rule::MakeBeforeBreak),
        (Bug::IgnoresBudgets, four_thin_nodes(web(), tight), Rule::BudgetsHold),
    ] {
        let mut scenario = scenario;
        outage(&mut scenario, Duration::ZERO, Outage::NodesStayUnready("small".into()), 20 * MINUTE);
        let violation = run(&scenario, Planted(Some(bug))).unwrap().violation;
        assert_eq!(violation.map(|violation| violation.rule), Some(rule));
    }
}

#[test]
fn a_short_batch_of_faults_breaks_no_rule_with_every_kind_of_move_on() {
    let runs: Vec<_> =
        (1..=2).map(|seed| sound_run(&faults::scenario(seed, 20, &[Extra::Disruption]))).collect();
    assert!(runs.iter().all(|run| !run.decisions(Decided::MoveDone, "").is_empty()));
}
