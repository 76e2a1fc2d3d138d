//! A fleet's instances, from the launch to the end.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use slipway_core::cloud::Market;
use slipway_core::decision::Action as Decided;

use super::runs::{launches, sound_run};
use super::stories::{outage, pool, stage};
use crate::fault::{Fault, Milestone, Outage};
use crate::scenario::{Action, App, FleetPool, Machine, Pool, Scenario, Ware};
use crate::workloads::faults::{self, Extra};
use crate::workloads::{HOUR, MINUTE};

const ARRIVAL: Duration = Duration::from_secs(5 * 60);

/// At `ARRIVAL` three pods come that each fill a node. The type `c1.cheap` is the best for them.
fn three_nodes(markets: &[Market]) -> Scenario {
    let ware = |(name, price): (&'static str, f64)| Ware {
        machine: Machine { name: name.into(), vcpus: 4, memory_gib: 16, gpus: 0, price },
        spot_price: Some(price * 0.4),
        interruption_band: 0,
    };
    let wares = [("c1.cheap", 0.2), ("c1.dear", 0.25)].map(ware).into();
    let fleet = Some(Arc::new(FleetPool { wares, markets: markets.to_vec() }));
    let mut scenario = stage(vec![Pool { fleet, ..pool("main", 4, 1.0) }], json!({"consolidate": true}));
    scenario.at(ARRIVAL, Action::Scale(Arc::new(App::new("web", 3000, 512)), 3));
    scenario
}

#[test]
fn an_agent_that_is_killed_at_any_moment_of_a_launch_or_attachment_doubles_and_leaks_nothing() {
    for milestone in [Milestone::Launch, Milestone::Attachment] {
        for moments in 1..=25 {
            let mut scenario = three_nodes(&[Market::OnDemand]);
            scenario.length = 20 * MINUTE;
            scenario.at(MINUTE, Action::Strike(Fault::KillAt(milestone, moments)));
            let run = sound_run(&scenario);
            assert_eq!((launches(&run), run.size_of("main")), (3, 3), "{milestone:?} and {moments} moments");
            assert!(run.faults() == 1 || moments > 3, "{milestone:?} has only {moments} moments");
        }
    }
}

#[test]
fn a_stock_out_costs_seconds_and_the_cheap_type_is_taken_when_it_is_back() {
    let mut scenario = three_nodes(&[Market::OnDemand]);
    scenario.length = 4 * HOUR;
    outage(&mut scenario, MINUTE, Outage::SoldOut("c1.cheap".into()), 30 * MINUTE);
    let run = sound_run(&scenario);
    assert!(run.launches_of("main")[2] < ARRIVAL + Duration::from_secs(5), "{:?}", run.launches_of("main"));
    assert!(!run.mentions("c1.cheap").is_empty());
    assert_eq!((launches(&run), run.size_of("main")), (6, 3));
}

#[test]
fn launches_that_fall_short_are_made_up_and_never_exceeded() {
    let mut scenario = three_nodes(&[Market::OnDemand]);
    outage(&mut scenario, MINUTE, Outage::LaunchesFallShort, 10 * MINUTE);
    scenario.settings["disruption"] = json!({});
    let run = sound_run(&scenario);
    assert!(!run.decisions(Decided::BackOff, "AWS launched").is_empty());
    assert_eq!((launches(&run), run.size_of("main")), (3, 3));
}

#[test]
fn over_the_spot_quota_nodes_come_on_demand_and_go_back_to_spot_afterwards() {
    let mut scenario = three_nodes(&[Market::Spot, Market::OnDemand]);
    scenario.length = 4 * HOUR;
    outage(&mut scenario, MINUTE, Outage::SpotQuotaIsReached, 30 * MINUTE);
    let run = sound_run(&scenario);
    let launched = run.launches_of("main");
    assert!(launched[2] < ARRIVAL + Duration::from_secs(5) && launched[3] > 31 * MINUTE, "{launched:?}");
    assert_eq!((launched.len(), run.size_of("main"), run.evictions().len()), (6, 3, 3));
}

#[test]
fn instances_that_run_pods_are_kept_while_aws_refuses_to_attach_them() {
    let mut scenario = three_nodes(&[Market::OnDemand]);
    scenario.pools[0].boot = Some(Duration::from_secs(20));
    outage(&mut scenario, MINUTE, Outage::AttachmentsAreRefused, 20 * MINUTE);
    let run = sound_run(&scenario);
    assert_eq!((launches(&run), run.terminations_of("main").len()), (3, 0));
}

#[test]
fn instances_that_cannot_be_attached_are_ended_before_they_have_a_node() {
    let mut scenario = three_nodes(&[Market::OnDemand]);
    scenario.pools[0].boot = Some(4 * MINUTE);
    outage(&mut scenario, MINUTE, Outage::AttachmentsAreRefused, 6 * MINUTE);
    let run = sound_run(&scenario);
    assert!(run.decisions(Decided::Terminate, "cannot be attached").len() >= 3);
    assert_eq!(run.size_of("main"), 3);
}

#[test]
fn a_short_batch_of_faults_on_fleets_breaks_no_rule() {
    let runs =
        (1..=3).map(|seed| sound_run(&faults::scenario(seed, 20, &[Extra::Disruption, Extra::Fleets])));
    assert!(runs.map(|run| run.mentions("Slipway's fleet").len()).sum::<usize>() > 20);
}

#[test]
fn only_a_large_purchase_soon_after_a_move_pauses_a_fleets_consolidation() {
    let regrets = |new_pods: u32| {
        let mut scenario = three_nodes(&[Market::OnDemand]);
        scenario.at(ARRIVAL, Action::Scale(Arc::new(App::new("more", 3000, 512)), 17));
        outage(&mut scenario, MINUTE, Outage::SoldOut("c1.cheap".into()), 5 * MINUTE);
        let first_move = sound_run(&scenario).decisions(Decided::MoveDone, "")[0];
        scenario.at(first_move + MINUTE, Action::Scale(Arc::new(App::new("late", 3000, 512)), new_pods));
        sound_run(&scenario).decisions(Decided::Mispredict, "soon after consolidation").len()
    };
    assert_eq!((regrets(1), regrets(10)), (0, 1));
}

#[test]
fn the_bill_tells_what_dearer_types_have_cost() {
    let share_for_types = |sold_out_for: Duration| {
        let mut scenario = three_nodes(&[Market::OnDemand]);
        outage(&mut scenario, MINUTE, Outage::SoldOut("c1.cheap".into()), sold_out_for);
        scenario.settings["disruption"] = json!({});
        let figures = sound_run(&scenario).figures;
        figures.bill_for_dearer_types / (figures.bill - figures.bill_while_empty)
    };
    assert!(share_for_types(MINUTE) < 0.001);
    assert!((share_for_types(10 * MINUTE) - 0.05 / 0.25).abs() < 0.001);
}
