//! Custom resources among the owners, and owners that share a name.

use std::sync::Arc;

use slipway_core::cluster::{Controller, KindAccess, OwnerRef};
use slipway_core::gate::{Action, Milestone, Standing, TroubleKind, for_one_verdict, rivals_for_name};

use crate::releases::released;
use crate::stage::{App, Stage, app, labels};

/// A Deployment that an operator's resource `db` owns.
fn operated(image: &str) -> App {
    let owner = OwnerRef {
        api_version: "example.com/v1".into(),
        kind: "Database".into(),
        name: "db".into(),
        uid: "db".into(),
    };
    App { owner: Some(Arc::new(owner)), ..app("web", image) }
}

fn set_access(stage: &mut Stage, access: KindAccess) {
    stage.cluster.custom_kinds.insert(("example.com".into(), "Database".into()), access);
    stage.settle();
}

fn list_owner(stage: &mut Stage, annotations: &[(&str, &str)]) {
    let owner = Controller { annotations: labels(annotations), ..Controller::default() };
    stage.cluster.custom_owners.insert("db".into(), Arc::new(owner));
    set_access(stage, KindAccess::Listed);
}

#[test]
fn a_custom_owner_names_checks_and_has_no_say_in_the_revision() {
    let mut stage = Stage::new();
    set_access(&mut stage, KindAccess::Pending(None));
    stage.deploy(&operated("shop:1"));
    assert_eq!(stage.assess("web").hold().unwrap().to_string(), "its Database db is not known yet");
    assert_eq!(stage.troubles(), []);
    stage.tick(60);
    stage.settle();
    assert_eq!(stage.troubles(), [TroubleKind::UnreadableOwner]);
    list_owner(&mut stage, &[("slipway.dev/checks", "a"), ("slipway.dev/version", "9")]);
    assert_eq!((stage.runs("web"), &*stage.revision("web").identity.version), (false, "1"));
    stage.decide("web", Action::Approve, "a");
    assert!(stage.runs("web"));
}

#[test]
fn an_owner_that_may_not_be_read_is_reported_and_holds_new_revisions_under_a_gate() {
    let mut stage = Stage::new();
    set_access(&mut stage, KindAccess::Refused("forbidden".into()));
    stage.deploy(&operated("shop:1"));
    assert_eq!((stage.runs("web"), stage.troubles()), (true, vec![TroubleKind::UnreadableOwner]));
    stage.gate("all", "checks: [a]");
    assert!(stage.starts_again("web"));
    stage.deploy(&operated("shop:2"));
    stage.decide("web", Action::Approve, "a");
    assert!(stage.assess("web").hold().unwrap().to_string().ends_with("cannot be read: forbidden"));
    list_owner(&mut stage, &[]);
    assert!(stage.runs("web"));
}

#[test]
fn what_ran_before_custom_owners_were_read_is_adopted() {
    let mut stage = Stage::new();
    stage.deploy(&operated("shop:1"));
    stage.enforcements.clear();
    set_access(&mut stage, KindAccess::Pending(None));
    list_owner(&mut stage, &[("slipway.dev/checks", "a")]);
    assert!(stage.starts_again("web"));
}

fn of_chart(name: &'static str, image: &str) -> App {
    App { pod_annotations: labels(&[("app.kubernetes.io/version", "1.16.0")]), ..app(name, image) }
}

#[test]
fn a_name_is_ambiguous_only_among_owners_with_different_repositories() {
    let rivals = |stage: &Stage| -> Vec<String> {
        let found = rivals_for_name(stage.revisions.values().map(|revision| &**revision));
        found.iter().map(|(owner, revision)| format!("{owner} {}", revision.main_image())).collect()
    };
    let mut stage = released(&of_chart("web", "old.io/web:1"));
    stage.deploy(&of_chart("web", "new.io/web:2"));
    stage.deploy(&of_chart("hook", "new.io/web:3"));
    assert_eq!(rivals(&stage), [""; 0]);
    stage.deploy(&of_chart("worker", "new.io/payments:2"));
    assert_eq!(
        rivals(&stage),
        ["Deployment/web new.io/web:2", "Deployment/worker new.io/payments:2", "Job new.io/web:3"]
    );
}

#[test]
fn a_name_stands_for_the_newest_revision_of_each_owner() {
    let mut stage = released(&of_chart("web", "web:1"));
    stage.deploy(&of_chart("worker", "payments:1"));
    stage.deploy(&of_chart("web", "web:2"));
    stage.decide("web", Action::Approve, "a");
    let current = Standing::current(stage.revisions.values().map(|revision| &**revision));
    let standings: Vec<_> =
        current.iter().map(|found| (found.main_image(), found.standing(Milestone::Released))).collect();
    assert_eq!(standings, [("web:2", Standing::Reached), ("payments:1", Standing::Waiting)]);
}

#[test]
fn a_revision_that_was_given_up_for_an_earlier_one_is_not_waited_for() {
    let mut stage = released(&of_chart("web", "web:1"));
    stage.deploy(&of_chart("web", "web:2"));
    stage.decide("web", Action::Reject, "a");
    stage.deploy(&of_chart("web", "web:1"));
    let current = Standing::current(stage.revisions.values().map(|revision| &**revision));
    assert_eq!(Vec::from_iter(current.iter().map(|revision| revision.main_image())), ["web:1"]);
}

#[test]
fn one_yes_covers_the_templates_of_different_owners_and_one_no_covers_all() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a], revision: template");
    for next in [app("hook", "shop:1"), app("web", "shop:1"), App { env: "mended", ..app("web", "shop:1") }] {
        stage.deploy(&next);
    }
    let reach = |stage: &Stage, is_a_no| {
        let open = stage.revisions.values().map(|revision| (**revision).clone()).collect();
        for_one_verdict(open, is_a_no).map(|revisions| revisions.len())
    };
    assert_eq!([reach(&stage, false), reach(&stage, true)], [Some(2), Some(3)]);
    stage.preflights.push(App { env: "next", ..app("web", "shop:1") });
    stage.settle();
    assert_eq!(reach(&stage, false), None);
}
