//! The `promoted` check. The stage is the cluster that images are promoted from.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use slipway_core::gate::promotion::{Source, look};
use slipway_core::gate::{Action, Identity, Revision, RunRole, RunState};
use slipway_core::spec::{Kind, Spec};
use slipway_core::time::Timestamp;

use crate::releases::released;
use crate::stage::{Stage, app};

fn in_production(image: &str) -> Revision {
    let identity = Identity {
        namespace: "live".into(),
        workload: "shop".into(),
        version: "1".into(),
        images: vec![image.into()],
    };
    Revision::new("prod", identity, Timestamp::UNIX_EPOCH)
}

fn look_with(stage: &Stage, check: Json, image: &str, confirmed_at: Timestamp) -> Result<String, String> {
    let Ok(Spec::Check(spec)) = Spec::from_json(Kind::Check, &json!({"promoted": check})) else {
        panic!("{check}")
    };
    let revisions: Vec<Revision> = stage.revisions.values().map(|revision| (**revision).clone()).collect();
    look(spec.promoted.as_ref().unwrap(), &in_production(image), Source::new(&revisions, Some(confirmed_at)))
}

/// With a soak of a minute.
fn promoted(stage: &Stage, image: &str) -> Result<String, String> {
    look_with(stage, json!({"cluster": "staging", "soak": "60s"}), image, stage.now)
}

#[track_caller]
fn assert_waits(stage: &Stage, image: &str, why: &str) {
    let seen = promoted(stage, image);
    assert!(seen.as_ref().is_err_and(|text| text.contains(why)), "{seen:?}");
}

fn set_ready(stage: &mut Stage, is_ready: bool) {
    let now = stage.now;
    stage.edit_pod("web", |pod| (pod.ready, pod.readiness_changed) = (is_ready, Some(now)));
}

fn wait(stage: &mut Stage, seconds: u64) {
    stage.tick(seconds);
    stage.settle();
}

fn soaked(image: &str) -> Stage {
    let mut stage = released(&app("web", image));
    set_ready(&mut stage, true);
    wait(&mut stage, 60);
    stage
}

#[test]
fn it_needs_the_release_readiness_the_post_checks_and_the_whole_soak() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a], postChecks: [post]");
    assert_waits(&stage, "shop:1", "nothing that has a check in staging has run shop:1");
    stage.deploy(&app("web", "shop:1"));
    assert_waits(&stage, "shop:1", "has not been released");
    stage.decide("web", Action::Approve, "a");
    assert_waits(&stage, "shop:1", "is not Ready");
    set_ready(&mut stage, true);
    assert_waits(&stage, "shop:1", "has not passed the post-check post");
    stage.decide("web", Action::Approve, "post");
    wait(&mut stage, 57);
    assert_waits(&stage, "shop:1", "must stay Ready until");
    wait(&mut stage, 1);
    promoted(&stage, "shop:1").unwrap();
    assert_waits(&stage, "shop:2", "nothing that has a check");
}

#[test]
fn a_break_begins_the_soak_again_even_if_no_agent_saw_it() {
    for is_seen in [true, false] {
        let mut stage = soaked("shop:1");
        stage.is_agent_down = !is_seen;
        set_ready(&mut stage, false);
        set_ready(&mut stage, true);
        if !is_seen {
            stage.start_agent();
        }
        wait(&mut stage, 50);
        assert_waits(&stage, "shop:1", "must stay Ready until");
        wait(&mut stage, 10);
        promoted(&stage, "shop:1").unwrap();
    }
}

/// A pod like that of `web`, which has just started and is not Ready.
fn add_starting_pod(stage: &mut Stage) {
    let mut pod = (**stage.pod("web").unwrap()).clone();
    (pod.name, pod.uid) = ("web-9".into(), "web-9".into());
    (pod.ready, pod.started, pod.readiness_changed) = (false, Some(stage.now), Some(stage.now));
    stage.cluster.pods.insert(pod.uid.clone(), Arc::new(pod));
    stage.settle();
}

#[test]
fn one_pod_of_two_that_fails_is_a_break() {
    let mut stage = soaked("shop:1");
    add_starting_pod(&mut stage);
    let failed_at = stage.tick(30);
    Arc::make_mut(stage.cluster.pods.get_mut("web-9").unwrap()).readiness_changed = Some(failed_at);
    stage.settle();
    assert_waits(&stage, "shop:1", "is not Ready");
}

#[test]
fn a_pod_that_is_starting_puts_a_soak_off_and_breaks_one_only_after_five_minutes() {
    let mut stage = released(&app("web", "shop:1"));
    add_starting_pod(&mut stage);
    set_ready(&mut stage, true);
    wait(&mut stage, 100);
    assert_waits(&stage, "shop:1", "is not Ready");

    let mut stage = soaked("shop:1");
    add_starting_pod(&mut stage);
    wait(&mut stage, 299);
    promoted(&stage, "shop:1").unwrap();
    let deadline = stage.tick(1);
    assert_eq!(stage.survey.wake.0, Some(deadline));
    stage.settle();
    assert_waits(&stage, "shop:1", "is not Ready");
}

#[test]
fn a_new_leader_keeps_the_soak_and_time_without_an_agent_does_not_count() {
    let mut stage = released(&app("web", "shop:1"));
    set_ready(&mut stage, true);
    let last_heard = stage.now;
    stage.tick(600);
    look_with(&stage, json!({"cluster": "staging", "soak": "60s"}), "shop:1", last_heard).unwrap_err();
    stage.start_agent();
    promoted(&stage, "shop:1").unwrap();
}

#[test]
fn a_version_that_has_been_replaced_counts_only_if_it_had_lasted() {
    let mut stage = soaked("shop:1");
    stage.deploy(&app("web", "shop:2"));
    stage.decide("web", Action::Approve, "a");
    set_ready(&mut stage, true);
    stage.deploy(&app("web", "shop:3"));
    wait(&mut stage, 600);
    promoted(&stage, "shop:1").unwrap();
    assert_waits(&stage, "shop:2", "went before it had been Ready");
}

#[test]
fn digests_decide_where_both_are_known() {
    let mut stage = soaked("r.io/shop:1");
    promoted(&stage, "r.io/shop:1@sha256:bb").unwrap();
    assert_waits(&stage, "mirror.io/shop:1", "nothing that has");

    let pin = |stage: &mut Stage, digest: &str| {
        let pinned = vec![format!("r.io/shop:1@sha256:{digest}")];
        stage.edit_pod("web", |pod| pod.pinned_images = Some(pinned.into()));
    };
    pin(&mut stage, "aa");
    promoted(&stage, "mirror.io/shop@sha256:aa").unwrap();
    assert_waits(&stage, "r.io/shop:1@sha256:bb", "nothing that has");
    pin(&mut stage, "bb");
    assert_waits(&stage, "r.io/shop:1@sha256:bb", "must stay Ready");
}

#[test]
fn only_the_listed_namespaces_count_and_a_revocation_undoes_all() {
    let mut stage = soaked("shop:1");
    for (namespace, passes) in [("shop", true), ("other", false)] {
        let check = json!({"cluster": "staging", "namespaces": [namespace]});
        assert_eq!(look_with(&stage, check, "shop:1", stage.now).is_ok(), passes);
    }
    stage.decide("web", Action::Revoke, "a");
    assert_waits(&stage, "shop:1", "was revoked in staging by someone");
}

#[test]
fn a_pass_is_withdrawn_until_it_has_released_its_pods() {
    let mut stage = Stage::new();
    stage.gate("all", "checks: [a, b]");
    stage.deploy(&app("web", "shop:1"));
    stage.decide("web", Action::Approve, "a");
    let after_a_no = |stage: &Stage| {
        let mut revision = stage.revision("web").clone();
        revision.note_promotion("a", Err("it was revoked".into()), stage.now);
        (revision.runs["a"].state, revision.runs["a"].role)
    };
    assert_eq!(after_a_no(&stage), (RunState::Running, RunRole::Required));
    stage.decide("web", Action::Approve, "b");
    assert_eq!(after_a_no(&stage), (RunState::Passed, RunRole::Required));
}
