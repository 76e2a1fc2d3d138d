//! Which pods the gate holds, and what a release frees.

use std::sync::Arc;

use slipway_core::cluster::{Container, Controller, OwnerRef, Pod};
use slipway_core::drain::{Fate, Rules};
use slipway_core::gate::{CHECK_JOB_LABEL, Run, RunRole, Verdict};
use slipway_core::schema::Labels;
use slipway_core::spec::Kind;

use crate::world::World;

const CHECKS: &str = "slipway.dev/checks";
const ROLLOUT: &str = "deployment.kubernetes.io/revision";
const VERSION: &str = "app.kubernetes.io/version";

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

/// Every pod needs `smoke`.
fn gated() -> World {
    let mut world = World::default();
    ["smoke", "sign-off", "later"].iter().for_each(|check| world.put(Kind::Check, check, "external: {}"));
    world.put(Kind::Gate, "all", "checks: [smoke]");
    world.pass(60);
    world
}

fn controller(world: &mut World, kind: &str, name: &str, annotations: &[(&str, &str)]) -> Arc<OwnerRef> {
    let controller = Controller {
        annotations: labels(annotations),
        containers: vec!["main".into()],
        created: world.now,
        ..Default::default()
    };
    world.cluster.controllers.insert(name.into(), Arc::new(controller));
    let api_version = if kind == "Job" { "batch/v1" } else { "apps/v1" }.into();
    Arc::new(OwnerRef { api_version, kind: kind.into(), name: name.into(), uid: name.into() })
}

fn edit<'w>(world: &'w mut World, controller: &str) -> &'w mut Controller {
    Arc::make_mut(world.cluster.controllers.get_mut(controller).unwrap())
}

/// A waiting pod of the workload `shop`, whatever its owner.
fn pod(owner: &Arc<OwnerRef>, more: &[(&str, &str)]) -> Pod {
    Pod {
        namespace: "default".into(),
        scheduler: "slipway".into(),
        labels: Arc::new(labels(&[&[("app.kubernetes.io/name", "shop")], more].concat())),
        containers: Arc::new(vec![Container { name: "main".into(), image: "shop:1".into() }]),
        owner: Some(owner.clone()),
        ..Default::default()
    }
}

fn open_run(world: &mut World, pod: &Pod, check: &str, role: RunRole) {
    let mut run = Run::pending(check, role);
    run.start("", world.now);
    world.revision(pod).runs.insert(check.into(), run);
}

/// The checks that hold the pod.
fn held_by(world: &World, pod: &Pod) -> String {
    let assessment = world.judge(|judge| judge.assess(pod));
    assessment.hold().map_or(String::new(), |_| assessment.required().join(" "))
}

#[test]
fn a_release_that_a_hook_earned_does_not_free_pods_that_need_more() {
    let mut world = gated();
    world.put(Kind::Gate, "web", "selector: {matchLabels: {tier: web}}, checks: [sign-off]");
    let hook = pod(&controller(&mut world, "Job", "hook", &[]), &[]);
    world.release(&hook);
    world.pass(60);
    let plain = controller(&mut world, "ReplicaSet", "plain", &[]);
    let annotated = controller(&mut world, "ReplicaSet", "annotated", &[(CHECKS, "sign-off")]);
    let web = pod(&plain, &[("tier", "web")]);
    let needy = [web.clone(), pod(&plain, &[(CHECKS, "sign-off")]), pod(&annotated, &[])];
    assert_eq!(held_by(&world, &pod(&plain, &[])), "");
    needy.iter().for_each(|pod| assert_eq!(held_by(&world, pod), "sign-off"));

    open_run(&mut world, &web, "sign-off", RunRole::Required);
    world.put(Kind::Gate, "web", "selector: {matchLabels: {tier: web}}, checks: [sign-off, later]");
    assert_eq!(held_by(&world, &web), "sign-off", "an edit of the Gate frees nobody who waits");
    world.release(&web);
    needy.iter().for_each(|pod| assert_eq!(held_by(&world, pod), ""));
}

#[test]
fn a_check_that_comes_after_the_release_holds_no_replacement() {
    let mut world = gated();
    let web = pod(&controller(&mut world, "ReplicaSet", "web", &[]), &[]);
    world.release(&web);
    world.pass(60);
    world.put(Kind::Check, "smoke", "external: {}, after: [later]");
    assert_eq!(held_by(&world, &web), "");
    world.put(Kind::Gate, "all", "checks: [smoke, sign-off]");
    edit(&mut world, "web").annotations = labels(&[(CHECKS, "later")]);
    assert_eq!(world.judge(|judge| judge.assess(&web)).verdict, Verdict::Released);
}

#[test]
fn a_check_that_a_deployment_no_longer_names_holds_only_its_earlier_rollouts() {
    let mut world = gated();
    let deployment = controller(&mut world, "Deployment", "web", &[(ROLLOUT, "1")]);
    let web = pod(&controller(&mut world, "ReplicaSet", "web-1", &[(ROLLOUT, "1"), (CHECKS, "typo")]), &[]);
    edit(&mut world, "web-1").owner = Some(deployment);
    assert_eq!(held_by(&world, &web), "smoke");
    edit(&mut world, "web").is_behind = true;
    assert_eq!(held_by(&world, &web), "smoke typo", "the same write may have rolled it back");
    edit(&mut world, "web").is_behind = false;
    edit(&mut world, "web").annotations = labels(&[(ROLLOUT, "2")]);
    assert_eq!(held_by(&world, &web), "smoke typo");
}

#[test]
fn a_new_version_on_the_owner_keeps_its_pods_from_a_drain_and_spares_those_of_an_old_template() {
    let mut world = gated();
    let db = pod(
        &controller(&mut world, "StatefulSet", "db", &[(VERSION, "1")]),
        &[("controller-revision-hash", "a")],
    );
    world.cluster.pinned_templates.insert("default/a".into(), Arc::new(vec!["main".into()]));
    world.release(&db);
    let running = Pod { node: Some("node".into()), ..db.clone() };
    let fate =
        |world: &World| world.judge(|judge| Rules::new(&world.config.settings(), judge).fate(&running));
    assert_eq!(fate(&world), Fate::Move);

    edit(&mut world, "db").annotations = labels(&[(VERSION, "2")]);
    assert!(fate(&world).to_string().contains("the gate would hold its replacement"));
    let set = edit(&mut world, "db");
    (set.current_revision, set.update_revision) = (Some("a".into()), Some("b".into()));
    assert_eq!(held_by(&world, &db), "");
}

#[test]
fn the_pod_of_a_check_starts_with_a_pinned_image_and_never_calls_for_checks_itself() {
    let mut world = gated();
    world.put(Kind::Check, "smoke", "job: {template: {spec: {containers: [{name: main, image: 'test:1'}]}}}");
    let web = pod(&controller(&mut world, "ReplicaSet", "web", &[]), &[]);
    let revision = world.revision(&web);
    revision.expect("smoke", RunRole::Required);
    let (id, job) = (revision.id.clone(), revision.job_prefix("smoke") + "1-1");
    let mut tester = pod(&controller(&mut world, "Job", &job, &[]), &[(CHECK_JOB_LABEL, &id)]);
    let mut assess = |image: &str| {
        Arc::make_mut(&mut tester.containers)[0].image = image.into();
        world.judge(|judge| judge.assess(&tester))
    };
    assert_eq!(assess("mirror/test:1@sha256:ab").verdict, Verdict::Free);
    let other = assess("other:1");
    assert!(other.hold().is_some() && other.checks.is_empty(), "{other:?}");
}

#[test]
fn a_release_outlasts_the_end_of_an_audit_a_deleted_check_and_a_gate_that_comes_back() {
    let mut world = gated();
    world.put(Kind::Check, "default.migrate", "external: {}");
    world.put(Kind::Check, "sign-off", "external: {}, after: [smoke]");
    world.config.gates.clear();
    let owner = controller(&mut world, "ReplicaSet", "web", &[]);
    let (migrated, audited) =
        (pod(&owner, &[("keptn.sh/pre-deployment-tasks", "migrate")]), pod(&owner, &[(CHECKS, "later")]));
    open_run(&mut world, &audited, "later", RunRole::Audit);
    open_run(&mut world, &audited, "smoke", RunRole::Required);
    world.revision(&audited).expect("sign-off", RunRole::Required);
    world.pass(60);
    world.release(&migrated);

    world.pass(60);
    world.config.checks.remove("default.migrate");
    world.put(Kind::Gate, "all", "checks: [smoke, sign-off]");
    assert_eq!([held_by(&world, &migrated), held_by(&world, &audited)], ["", ""]);
}
