//! The updates that admission objects to.

use std::sync::Arc;

use slipway_core::cluster::Container;
use slipway_core::gate::{Action, Objection, Update};

use crate::releases::released;
use crate::stage::{Stage, app};

const REFUSING: &str = "checks: [a], onDisruptiveUpdate: refuse";

fn answer(objection: Option<Objection>) -> &'static str {
    match objection {
        None => "allowed",
        Some(Objection::Warn(_)) => "warned",
        Some(_) => "refused",
    }
}

fn update_to(stage: &Stage, image: &str, stops: u32) -> &'static str {
    let update =
        Update::new(stage.apps["web"].controller(stage.now), app("web", image).controller(stage.now), stops);
    answer(stage.judge(|judge| judge.object_to_update(&update)))
}

#[test]
fn an_update_that_stops_pods_for_a_held_revision_is_warned_of_or_refused() {
    let mut stage = released(&app("web", "shop:1"));
    assert_eq!(update_to(&stage, "shop:2", 1), "warned");
    stage.gate("all", REFUSING);
    assert_eq!([1, 0].map(|stops| update_to(&stage, "shop:2", stops)), ["refused", "allowed"]);
    stage.is_bypassed = true;
    assert_eq!(update_to(&stage, "shop:2", 1), "allowed");
}

#[test]
fn a_workload_with_no_running_pod_has_nothing_to_lose() {
    let mut stage = Stage::new();
    stage.gate("all", REFUSING);
    stage.deploy(&app("web", "shop:1"));
    assert_eq!(update_to(&stage, "shop:2", 1), "allowed");
}

#[test]
fn a_rollback_is_never_refused() {
    let mut stage = Stage::new();
    stage.deploy(&app("web", "shop:0"));
    stage.deploy(&app("web", "shop:1"));
    stage.gate("all", REFUSING);
    stage.deploy(&app("web", "shop:2"));
    stage.decide("web", Action::Approve, "a");
    assert_eq!(["shop:1", "shop:0"].map(|image| update_to(&stage, image, 1)), ["allowed", "warned"]);
}

#[test]
fn an_image_may_be_set_in_place_only_once_it_has_cleared_its_checks() {
    let mut stage = released(&app("web", "shop:1"));
    stage.deploy(&app("web", "shop:2"));
    let set = |stage: &Stage, index: usize, image: &str| {
        let mut before = (**stage.pod("web").unwrap()).clone();
        Arc::make_mut(&mut before.containers)
            .push(Container { name: "injected".into(), image: "proxy:1".into() });
        let mut after = before.clone();
        Arc::make_mut(&mut after.containers)[index].image = image.into();
        answer(stage.judge(|judge| judge.object_to_image_change(&before, &after)))
    };
    assert_eq!(set(&stage, 0, "shop:3"), "allowed", "a held pod is judged again");
    stage.decide("web", Action::Approve, "a");
    assert_eq!(
        [set(&stage, 0, "shop:3"), set(&stage, 0, "shop:1"), set(&stage, 1, "proxy:2")],
        ["refused", "allowed", "allowed"]
    );
}
