//! Worlds that differ from what the Engine predicts.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::runs::{launches, sound_run};
use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Cause, Entry};
use crate::run::Run;
use crate::scenario::{Action, App, Machine, Pool, Scenario, ZONES};
use crate::workloads::{HOUR, MINUTE};

/// One group of 4-CPU machines, and these replicas from the first minute on.
fn one_group(app: App, replicas: u32) -> Scenario {
    let machine = Machine { name: "test".into(), vcpus: 4, memory_gib: 16, gpus: 0, price: 1.0 };
    let mut scenario = Scenario {
        pools: vec![Pool::new("main", machine, 20)],
        settings: json!({}),
        length: HOUR,
        calm: 2 * HOUR,
        ..Scenario::default()
    };
    scenario.at(MINUTE, Action::Scale(Arc::new(app), replicas));
    scenario
}

fn by_slipway(run: &Run) -> usize {
    let is_ours = |entry: &Entry| {
        matches!(
            entry,
            Entry::Evicted { by: Actor::Slipway, .. }
                | Entry::Terminating { cause: Cause::Call { by: Actor::Slipway, .. }, .. }
        )
    };
    run.journal.0.iter().filter(|(_, entry)| is_ours(entry)).count()
}

#[test]
fn nodes_under_disk_pressure_are_bought_ever_more_seldom_and_the_pod_runs_once_they_are_sound() {
    let mut scenario = one_group(App::new("web", 1000, 64), 1);
    scenario.at(Duration::ZERO, Action::Strike(Fault::Outage(Outage::DisksAreFull("main".into()), HOUR)));
    let run = sound_run(&scenario);
    assert!((4..=7).contains(&launches(&run)), "{:#?}", run.journal.timeline());
}

#[test]
fn a_daemon_that_outgrows_its_template_costs_one_node() {
    let mut scenario = one_group(App::new("big", 3500, 64), 1);
    scenario.daemons.push(App { admitted_cpu: 1000, ..App::new("agent", 0, 0) });
    assert_eq!(launches(&sound_run(&scenario)), 1);
}

#[test]
fn a_resource_that_comes_late_keeps_the_group_growing_by_one_node_for_each_pod() {
    let mut app = App::new("secured", 3000, 64);
    app.needs.requests.set("example.com/eni", 1);
    let mut scenario = one_group(app.clone(), 1);
    scenario.pools[0].min_size = 1;
    scenario.pools[0].late_resources.insert("example.com/eni".into(), 9);
    for replicas in 2..=4 {
        scenario.at(replicas * 10 * MINUTE, Action::Scale(Arc::new(app.clone()), replicas));
    }
    assert_eq!(launches(&sound_run(&scenario)), 4);
}

#[test]
fn pods_that_the_scheduler_refuses_for_a_reason_of_its_own_get_a_node_each() {
    let app = App { local_disks: 1, is_protected: true, ..App::new("db", 100, 64) };
    let run = sound_run(&one_group(app, 2));
    assert_eq!((launches(&run), run.figures.pods_never_bound), (2, 0));
}

#[test]
fn a_pod_that_the_scheduler_refuses_everywhere_buys_ever_more_seldom() {
    let mut scenario = one_group(App { local_disks: 2, ..App::new("db", 100, 64) }, 1);
    (scenario.length, scenario.calm) = (24 * HOUR, Duration::ZERO);
    let launches = launches(&sound_run(&scenario));
    assert!((2..=6).contains(&launches), "{launches}");
}

#[test]
fn an_update_or_a_refresh_of_a_full_group_is_left_to_aws() {
    for fault in [Fault::ManagedUpdate("main".into()), Fault::InstanceRefresh("main".into())] {
        let mut scenario = one_group(App::new("web", 3000, 64), 4);
        scenario.pools[0].max_size = 4;
        scenario.pools[0].has_scale_in_protection = false;
        scenario.settings = json!({"scaleDown": {"unneededTime": "20s", "delayAfterAdd": "0s"}});
        scenario.at(10 * MINUTE, Action::Strike(fault.clone()));
        assert_eq!(by_slipway(&sound_run(&scenario)), 0, "{fault}");
    }
}

#[test]
fn a_zone_without_capacity_delays_no_pod_while_aws_has_another() {
    let mut scenario = one_group(App::new("web", 3000, 64), 6);
    scenario.at(
        Duration::ZERO,
        Action::Strike(Fault::Outage(Outage::StockOut("main".into(), ZONES[0].into()), HOUR)),
    );
    let figures = sound_run(&scenario).figures;
    assert!(figures.longest_wait_seconds < 240.0, "{figures:?}");
}
