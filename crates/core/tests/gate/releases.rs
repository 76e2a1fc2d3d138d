//! What a release stands for.

use std::sync::Arc;

use slipway_core::gate::{Action, Milestone, RunRole, RunState, Standing, TroubleKind};
use slipway_core::spec::Kind;

use crate::stage::{App, Stage, app, labels};

const CHECKS: &str = "slipway.dev/checks";
const WEB_NEEDS_B: &str = "selector: {matchLabels: {tier: web}}, checks: [b]";

/// Every pod needs `a`, and this one has passed it.
pub fn released(first: &App) -> Stage {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a]");
    stage.deploy(first);
    assert!(!stage.runs(first.name));
    stage.decide(first.name, Action::Approve, "a");
    assert!(stage.runs(first.name));
    stage
}

#[test]
fn a_hooks_release_does_not_free_its_deployment_whenever_the_gate_was_written() {
    let mut stage = released(&app("hook", "shop:2"));
    stage.gate("web", WEB_NEEDS_B);
    stage.deploy(&app("web", "shop:2"));
    stage.gate("web", WEB_NEEDS_B);
    assert!(!stage.runs("web"));
    assert_eq!(stage.standing("web", Milestone::Released), Standing::Waiting);
    stage.decide("web", Action::Approve, "b");
    assert!(stage.runs("web"));
    assert_eq!(stage.standing("web", Milestone::Released), Standing::Reached);
}

#[test]
fn a_window_that_a_hook_passed_must_still_be_open_for_the_deployment() {
    let mut stage = Stage::new();
    stage.put(Kind::Check, "hours", "window: {}");
    stage.gate("all", "checks: [hours]");
    stage.deploy(&app("hook", "shop:2"));
    let revision = Arc::make_mut(stage.revisions.values_mut().next().unwrap());
    revision.runs.get_mut("hours").unwrap().state = RunState::Passed;
    stage.settle();
    stage.put(Kind::Check, "hours", "window: {freezes: [{from: 1970-01-01, to: 2999-01-01}]}");
    stage.deploy(&app("web", "shop:2"));
    assert_eq!((stage.starts_again("hook"), stage.runs("web")), (true, false));
}

#[test]
fn a_check_that_comes_after_the_release_holds_no_replacement_and_no_rollback() {
    let first = app("web", "shop:1");
    let mut stage = released(&first);
    stage.declare(&App { annotations: labels(&[(CHECKS, "post")]), ..first.clone() });
    assert!(stage.starts_again("web"));
    stage.gate("all", "checks: [a, b]");
    stage.deploy(&app("web", "shop:2"));
    assert!(!stage.runs("web"));
    stage.deploy(&first);
    assert!(stage.runs("web"));
}

#[test]
fn a_sibling_that_waits_for_a_new_check_holds_no_replacement() {
    let mut stage = released(&app("web", "shop:1"));
    stage.gate("all", "checks: [a, b]");
    stage.deploy(&app("hook", "shop:1"));
    assert_eq!((stage.runs("hook"), stage.starts_again("web")), (false, true));
}

#[test]
fn the_same_images_are_held_when_their_pods_call_for_more() {
    let first = app("worker", "shop:1");
    let promoted = App { labels: app("web", "").labels, ..first.clone() };
    let naming_b = App { pod_annotations: labels(&[(CHECKS, "b")]), ..first.clone() };
    let rolled_with_b = App { annotations: labels(&[(CHECKS, "b")]), env: "new", ..first.clone() };
    for next in [promoted, naming_b, rolled_with_b] {
        let mut stage = released(&first);
        stage.gate("web", WEB_NEEDS_B);
        stage.deploy(&next);
        stage.gate("all", "checks: [a, b]");
        assert!(!stage.runs("worker"), "{next:?}");
    }
}

#[test]
fn no_lapse_of_a_gate_releases_a_revision_that_it_held() {
    let lapses: [fn(&mut Stage); 4] = [
        |stage| stage.gate("all", "checks: [a, b], mode: audit"),
        |stage| stage.gate("all", "checks: []"),
        |stage| stage.gate("all", "checks: [a]"),
        |stage| stage.delete_gate("all"),
    ];
    for (lapse, is_rejected) in lapses.into_iter().flat_map(|lapse| [(lapse, true), (lapse, false)]) {
        let mut stage = Stage::new();
        stage.gate("all", "checks: [a, b]");
        stage.deploy(&app("web", "shop:2"));
        stage.decide("web", Action::Approve, "a");
        if is_rejected {
            stage.decide("web", Action::Reject, "b");
        }
        lapse(&mut stage);
        assert!(stage.runs("web"));
        assert_eq!(matches!(stage.standing("web", Milestone::Released), Standing::Failed(_)), is_rejected);
        assert_eq!(stage.troubles().contains(&TroubleKind::RunsRejected), is_rejected);

        stage.gate("all", "checks: [a, b]");
        assert_eq!(Vec::from_iter(&stage.survey.findings.unchecked["all"]), ["shop/web-1"]);
        assert!(stage.standing("web", Milestone::Released) <= Standing::Waiting);
        assert!(!stage.starts_again("web"));
    }
}

#[test]
fn a_rejection_in_an_audit_holds_once_that_check_is_enforced() {
    let mut stage = released(&app("web", "shop:1"));
    stage.gate("trial", "checks: [b], mode: audit");
    stage.decide("web", Action::Reject, "b");
    assert!(stage.starts_again("web"));
    stage.gate("trial", "checks: [b]");
    assert!(!stage.starts_again("web"));
}

#[test]
fn a_revocation_names_only_the_pods_that_start_after_it() {
    let mut stage = released(&app("web", "shop:1"));
    stage.decide("web", Action::Revoke, "a");
    assert_eq!(stage.troubles(), []);
    stage.is_bypassed = true;
    assert!(stage.starts_again("web"));
    assert_eq!(stage.troubles(), [TroubleKind::RanUnchecked]);
}

#[test]
fn a_change_of_env_is_a_revision_only_under_an_enforcing_gate_that_says_template() {
    for (gate, is_held) in [
        ("revision: images", false),
        ("revision: template, mode: audit", false),
        ("revision: template", true),
    ] {
        let mut stage = released(&app("web", "shop:1"));
        stage.gate("strict", gate);
        assert!(stage.starts_again("web"), "{gate}");
        stage.deploy(&App { env: "other", ..app("web", "shop:1") });
        assert_eq!(!stage.runs("web"), is_held, "{gate}");
    }
}

#[test]
fn a_namespace_selector_narrows_a_gate() {
    let mut stage = Stage::new();
    stage.gate("prod", "namespaceSelector: {matchLabels: {stage: prod}}, checks: [a]");
    stage.deploy(&app("web", "shop:1"));
    assert!(stage.runs("web"));
    stage.label_namespace(&[("slipway.dev/gate", "enabled"), ("stage", "prod")]);
    assert!(stage.starts_again("web"), "it ran when the Gate came to its namespace");
    stage.deploy(&app("web", "shop:2"));
    assert!(!stage.runs("web"));
    stage.cluster.namespaces.clear();
    assert_eq!(stage.assess("web").hold().unwrap().to_string(), "its namespace is not known yet");
}

#[test]
fn a_preflight_releases_the_rollout_that_follows_and_no_other() {
    let planned = app("web", "shop:2");
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a], revision: template");
    stage.preflights.push(planned.clone());
    stage.settle();
    let (id, usage) = stage.survey.usage.pop_first().unwrap();
    assert!(usage.running.contains("a"));
    stage.decide_by_id(&id, Action::Approve, "a").unwrap();
    stage.preflights.clear();
    stage.deploy(&App { annotations: labels(&[(CHECKS, "b")]), ..planned.clone() });
    assert!(!stage.runs("web"), "the manifest has gained a check since");
    stage.deploy(&planned);
    assert!(stage.runs("web"));
}

#[test]
fn keptns_container_names_the_version_and_leaves_an_earlier_release_its_id() {
    let images = vec!["proxy:9".to_owned(), "shop:2".to_owned()];
    let plain = App { images, ..app("web", "") };
    let annotated = App { pod_annotations: labels(&[("keptn.sh/container", "c1")]), ..plain.clone() };
    let stage = released(&annotated);
    assert_eq!(
        (&*stage.revision("web").identity.version, stage.revision("web").main_image()),
        ("2", "shop:2")
    );

    let mut stage = released(&plain);
    stage.deploy(&annotated);
    assert_eq!((stage.runs("web"), &*stage.revision("web").identity.version), (true, "9"));
}

#[test]
fn a_release_that_names_no_owner_frees_what_it_freed_before_the_upgrade() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a]");
    stage.deploy(&app("web", "shop:1"));
    let now = stage.tick(2);
    let revision = Arc::make_mut(stage.revisions.values_mut().next().unwrap());
    revision.owners.clear();
    revision.adopt(&["a".into()], now).unwrap();
    stage.enforcements.clear();
    stage.gate("all", "checks: [a, b]");
    stage.deploy(&app("worker", "shop:1"));
    assert!(stage.runs("web") && stage.runs("worker"));
    assert_eq!(stage.standing("web", Milestone::Released), Standing::Reached);
    assert!(stage.revision("web").runs.values().all(|run| run.role == RunRole::Required && run.check == "a"));
}

#[test]
fn a_pod_that_names_a_missing_check_is_reported() {
    let mut stage = Stage::new();
    stage.deploy(&App { annotations: labels(&[(CHECKS, "typo")]), ..app("web", "shop:1") });
    assert_eq!((stage.runs("web"), stage.troubles()), (false, vec![TroubleKind::MissingCheck]));
}

#[test]
fn an_undo_that_leaves_the_newer_version_on_the_deployment_is_not_held() {
    let at = |version: &str, image: &str| App {
        annotations: labels(&[("slipway.dev/version", version)]),
        ..app("web", image)
    };
    let mut stage = released(&at("v1", "shop:1"));
    stage.deploy(&at("v2", "shop:2"));
    stage.deploy(&at("v2", "shop:1"));
    assert!(stage.runs("web"));
    stage.deploy(&App { env: "restarted", ..at("v3", "shop:1") });
    assert!(!stage.runs("web"), "a new version of a mutable tag");
}

#[test]
fn a_pod_that_names_too_many_checks_is_held_and_reported_and_nothing_is_stored() {
    for (named, is_stored) in [(100, true), (101, false)] {
        let names: Vec<String> = (0..named).map(|n| format!("c{n}")).collect();
        let mut stage = Stage::new();
        stage.deploy(&App { pod_annotations: labels(&[(CHECKS, &names.join(","))]), ..app("web", "shop:1") });
        assert_eq!((stage.runs("web"), !stage.revisions.is_empty()), (false, is_stored));
        assert_eq!(stage.troubles().contains(&TroubleKind::TooManyChecks), !is_stored);
    }
}
