//! What is let off a check because it was there first.

use slipway_core::gate::{Action, NAMESPACE_LABEL, TroubleKind};

use crate::releases::released;
use crate::stage::{App, Stage, app, labels};

const GATE: &str = "checks: [a]";

#[test]
fn what_runs_or_stands_idle_when_a_gate_arrives_is_adopted() {
    let mut stage = Stage::new();
    stage.deploy(&app("web", "shop:1"));
    stage.deploy(&App { replicas: 0, ..app("worker", "shop:2") });
    stage.gate("all", GATE);
    stage.scale("worker", 1);
    assert!(stage.starts_again("web") && stage.runs("worker"));
    assert_eq!(stage.troubles(), []);
}

#[test]
fn an_idle_workload_that_comes_after_the_gate_is_not_adopted_by_a_later_edit() {
    let mut stage = Stage::new();
    stage.gate("all", GATE);
    stage.deploy(&App { replicas: 0, ..app("web", "shop:1") });
    stage.gate("all", "checks: [a], prewarm: false");
    stage.scale("web", 1);
    assert!(!stage.runs("web"));
}

#[test]
fn what_changes_between_a_gates_arrival_and_the_agents_return_is_not_adopted() {
    let mut stage = Stage::new();
    stage.deploy(&app("web", "shop:1"));
    stage.is_agent_down = true;
    stage.gate("all", GATE);
    stage.deploy(&App { replicas: 0, ..app("worker", "shop:2") });
    stage.is_bypassed = true;
    stage.deploy(&app("hook", "shop:3"));
    stage.is_bypassed = false;
    stage.start_agent();
    stage.scale("worker", 1);
    assert_eq!(
        [stage.starts_again("web"), stage.runs("worker"), stage.starts_again("hook")],
        [true, false, false]
    );
}

#[test]
fn an_image_set_in_place_is_never_adopted() {
    for is_before_the_gate in [true, false] {
        let mut stage = Stage::new();
        stage.deploy(&app("web", "shop:1"));
        if !is_before_the_gate {
            stage.gate("all", GATE);
        }
        stage.is_agent_down = true;
        stage.set_image_in_place("web", "shop:666");
        stage.gate("all", GATE);
        stage.start_agent();
        assert_eq!(stage.troubles(), [TroubleKind::RanUnchecked]);
        stage.deploy(&app("web", "shop:666"));
        assert!(!stage.runs("web"));
    }
}

/// As in a namespace without the webhook.
fn deploy_unheld(stage: &mut Stage, app: &App) {
    (stage.is_bypassed, stage.is_agent_down) = (true, true);
    stage.deploy(app);
    stage.is_bypassed = false;
    stage.start_agent();
}

#[test]
fn labelling_a_namespace_for_the_first_time_adopts_what_ran() {
    let mut stage = Stage::new();
    stage.enforcements.clear();
    stage.label_namespace(&[]);
    stage.gate("all", GATE);
    deploy_unheld(&mut stage, &app("web", "shop:1"));
    stage.label_namespace(&[(NAMESPACE_LABEL, "enabled")]);
    assert!(stage.starts_again("web"));
}

#[test]
fn what_rolls_out_while_a_gate_is_off_is_adopted_only_after_a_day() {
    let lapses: [fn(&mut Stage); 4] = [
        |stage| stage.gate("all", "checks: [a], mode: audit"),
        |stage| stage.gate("all", "checks: [a], selector: {matchLabels: {tier: none}}"),
        |stage| stage.delete_gate("all"),
        |stage| stage.label_namespace(&[]),
    ];
    for (lapse, hours) in lapses.into_iter().flat_map(|lapse| [(lapse, 23), (lapse, 25)]) {
        let mut stage = released(&app("web", "shop:1"));
        lapse(&mut stage);
        deploy_unheld(&mut stage, &app("web", "shop:2"));
        stage.tick(hours * 3600);
        stage.gate("renamed", GATE);
        stage.label_namespace(&[(NAMESPACE_LABEL, "enabled")]);
        assert_eq!(stage.troubles().is_empty(), hours > 24);
        assert_eq!(stage.starts_again("web"), hours > 24);
    }
}

#[test]
fn a_revocation_outlasts_a_switch_of_revision_and_names_no_pod_that_had_its_release() {
    for [before, after] in [["images", "template"], ["template", "images"]] {
        let mut stage = released(&app("web", "shop:1"));
        stage.gate("all", &format!("{GATE}, revision: {before}"));
        stage.decide("web", Action::Revoke, "a");
        stage.gate("all", &format!("{GATE}, revision: {after}"));
        assert_eq!(stage.troubles(), [], "{before}");
        assert!(!stage.starts_again("web"), "{before}");
    }
}

#[test]
fn an_idle_workload_of_the_same_second_as_its_namespace_is_not_adopted() {
    let mut stage = Stage::new();
    stage.gate("all", GATE);
    stage.is_agent_down = true;
    stage.enforcements.clear();
    let before = stage.now;
    stage.label_namespace(&[(NAMESPACE_LABEL, "enabled")]);
    stage.now = before;
    stage.deploy(&App { replicas: 0, ..app("web", "shop:1") });
    stage.start_agent();
    stage.scale("web", 1);
    assert!(!stage.runs("web"));
}

#[test]
fn the_end_of_an_audit_adopts_what_ran_under_it() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a], mode: audit, auditAnnotatedChecks: true");
    stage.deploy(&App {
        pod_annotations: labels(&[("keptn.sh/pre-deployment-tasks", "b")]),
        ..app("web", "shop:1")
    });
    stage.gate("all", GATE);
    assert!(stage.starts_again("web"));
}

#[test]
fn a_switch_of_revision_carries_over_a_release_and_a_rejection() {
    let mut stage = released(&app("web", "shop:1"));
    stage.deploy(&app("worker", "shop:2"));
    stage.decide("worker", Action::Reject, "a");
    stage.delete_gate("all");
    stage.gate("all", "checks: [a], revision: template");
    assert_eq!([stage.starts_again("web"), stage.starts_again("worker")], [true, false]);

    stage.deploy(&app("web", "shop:3"));
    stage.decide("web", Action::Approve, "a");
    stage.gate("all", GATE);
    assert!(stage.starts_again("web"));
}

#[test]
fn a_gate_that_is_widened_to_another_app_adopts_it() {
    for gate in ["some", "another"] {
        let mut stage = Stage::new();
        stage.gate("some", "apps: [store], checks: [a]");
        stage.deploy(&App { labels: labels(&[("tier", "blog")]), ..app("blog", "blog:1") });
        stage.gate(gate, "apps: [store, blog], checks: [a]");
        assert_eq!(stage.troubles(), [], "{gate}");
        assert!(stage.starts_again("blog"), "{gate}");
    }
}

#[test]
fn an_app_that_a_gate_drops_and_takes_back_is_not_adopted() {
    let mut stage = Stage::new();
    stage.gate("some", "apps: [store, blog], checks: [a]");
    stage.gate("some", "apps: [store], checks: [a]");
    stage.deploy(&App { labels: labels(&[("tier", "blog")]), ..app("blog", "blog:1") });
    stage.gate("some", "apps: [store, blog], checks: [a]");
    assert!(!stage.starts_again("blog"));
}
