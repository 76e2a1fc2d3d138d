//! Outdated and aged nodes.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value as Json, json};
use slipway_core::decision::Action as Decided;

use super::runs::sound_run;
use super::stories::{outage, pool, stage};
use crate::fault::{Fault, Outage};
use crate::scenario::{Action, App, Scenario};
use crate::workloads::{HOUR, MINUTE};

const CHANGED: Duration = Duration::from_secs(10 * 60);

/// Four nodes with one pod each, which fills it.
fn full_nodes(disruption: Json) -> Scenario {
    let mut scenario = stage(vec![pool("main", 4, 0.2)], disruption);
    scenario.at(Duration::ZERO, Action::Scale(Arc::new(App::new("web", 3000, 512)), 4));
    scenario
}

fn new_image(disruption: Json) -> Scenario {
    let mut scenario = full_nodes(disruption);
    scenario.at(CHANGED, Action::Strike(Fault::NewImage("main".into())));
    scenario
}

fn replacing() -> Json {
    json!({"replaceOutdated": true, "budgets": [{"nodes": "100%"}]})
}

#[test]
fn outdated_nodes_are_shown_and_stay_unless_they_are_to_be_replaced() {
    let run = sound_run(&new_image(json!({"consolidate": true})));
    assert_eq!((run.evictions().len(), run.launches_of("main").len()), (0, 4));
    assert_eq!(run.mentions("has 4 outdated nodes, by template").len(), 1);
}

#[test]
fn one_node_is_tried_first_and_the_rest_follow_side_by_side() {
    let run = sound_run(&new_image(replacing()));
    let (moves, done) =
        (run.decisions(Decided::Move, "launch template has changed"), run.decisions(Decided::MoveDone, ""));
    assert!(moves.len() == 4 && moves[1] >= done[0] && moves[1] == moves[3], "{moves:?} {done:?}");
    assert!(run.terminations_of("main")[0] >= done[0], "the first node went before its pod was Ready again");
    assert_eq!((run.launches_of("main").len(), run.size_of("main"), run.evictions().len()), (8, 4, 4));
}

#[test]
fn an_image_that_never_joins_stops_the_rollout_with_the_old_nodes_intact() {
    let mut scenario = new_image(replacing());
    outage(&mut scenario, CHANGED, Outage::BootsFail("main".into()), 10 * HOUR);
    scenario.length = 8 * HOUR;
    let run = sound_run(&scenario);
    assert_eq!((run.evictions().len(), run.launches_of("main").len(), run.size_of("main")), (0, 4 + 3, 4));
    assert_eq!(run.mentions("keeps its outdated or aged nodes").len(), 3);
}

#[test]
fn an_image_on_which_pods_fail_stops_the_rollout_and_the_tried_node_is_kept() {
    let mut scenario = new_image(replacing());
    outage(&mut scenario, CHANGED, Outage::PodsStayUnready("web".into()), 10 * HOUR);
    scenario.calm = Duration::ZERO;
    let run = sound_run(&scenario);
    assert_eq!((run.evictions().len(), run.terminations_of("main").len()), (1, 0));
    assert_eq!((run.mentions("Mark, because").len(), run.mentions("node-00001: Unmark").len()), (1, 1));
    assert_eq!(run.mentions(": Fence").len(), run.mentions(": Unfence").len());
    assert_eq!(run.mentions("starts no move until").len(), 1);
}

#[test]
fn a_further_change_of_the_image_ends_the_pause() {
    let mut scenario = new_image(replacing());
    outage(&mut scenario, CHANGED, Outage::BootsFail("main".into()), 90 * MINUTE);
    scenario.at(2 * HOUR, Action::Strike(Fault::NewImage("main".into())));
    scenario.length = 3 * HOUR;
    let evictions = sound_run(&scenario).evictions();
    assert!(evictions.len() == 4 && evictions[0] > 2 * HOUR, "{evictions:?}");
}

#[test]
fn aged_nodes_are_replaced_one_at_a_time_and_only_in_the_hours_that_the_budgets_allow() {
    // The run begins at 01:00 in Berlin.
    let night = json!({"timeZone": "Europe/Berlin", "allow": [{"from": "01:00", "to": "03:00"}]});
    let budgets = json!([{"nodes": "1"}, {"nodes": "0", "causes": ["Aged"], "during": night}]);
    let mut scenario = full_nodes(json!({"maxNodeAge": "90m", "budgets": budgets}));
    (scenario.length, scenario.calm) = (3 * HOUR, Duration::ZERO);
    let run = sound_run(&scenario);
    let moves = run.decisions(Decided::Move, "it is older than 1h30m");
    assert!(moves.len() == 4 && moves[0] >= 2 * HOUR && moves[0] < 2 * HOUR + MINUTE, "{moves:?}");
    assert!(moves.windows(2).all(|pair| pair[1] - pair[0] > Duration::from_secs(40)), "{moves:?}");
    assert_eq!((run.evictions().len(), run.size_of("main")), (4, 4));
}

#[test]
fn a_group_at_its_minimum_keeps_its_size_and_one_at_its_maximum_buys_nothing() {
    for (max_size, evictions) in [(5, 4), (4, 0)] {
        let mut scenario = new_image(replacing());
        (scenario.pools[0].min_size, scenario.pools[0].max_size) = (4, max_size);
        let run = sound_run(&scenario);
        let outcome = (run.evictions().len(), run.launches_of("main").len(), run.size_of("main"));
        assert_eq!(outcome, (evictions, 4 + evictions, 4));
    }
}
