//! Readiness and post-checks.

use std::sync::Arc;
use std::time::Duration;

use slipway_core::gate::{Action, Milestone, Standing, TroubleKind};

use crate::releases::released;
use crate::stage::{App, Stage, app, labels};

fn ready_under(gate: &str) -> Stage {
    let mut stage = released(&app("web", "shop:1"));
    stage.gate("after", gate);
    assert_eq!(stage.standing("web", Milestone::Ready), Standing::Waiting);
    assert!(!stage.revision("web").runs.contains_key("post"));
    stage.edit_pod("web", |pod| pod.ready = true);
    stage
}

#[test]
fn a_revision_is_verified_once_it_is_ready_and_its_post_checks_have_passed() {
    let mut stage = ready_under("postChecks: [post]");
    let standings =
        |stage: &Stage| [Milestone::Ready, Milestone::Verified].map(|until| stage.standing("web", until));
    assert_eq!(standings(&stage), [Standing::Reached, Standing::Waiting]);
    stage.decide("web", Action::Approve, "post");
    assert_eq!(standings(&stage), [Standing::Reached, Standing::Reached]);
}

#[test]
fn a_failed_post_check_is_reported_and_by_default_holds_nothing() {
    let mut stage = ready_under("postChecks: [post]");
    stage.decide("web", Action::Reject, "post");
    assert_eq!(stage.troubles(), [TroubleKind::PostCheckFailed]);
    assert!(matches!(stage.standing("web", Milestone::Verified), Standing::Failed(_)));
    assert!(stage.starts_again("web"));
}

#[test]
fn under_revoke_it_holds_new_pods_until_it_has_passed() {
    let mut stage = ready_under("postChecks: [post], onPostCheckFailure: revoke");
    stage.decide("web", Action::Reject, "post");
    assert_eq!(
        (stage.revision("web").revocations, stage.troubles()),
        (1, vec![TroubleKind::PostCheckFailed])
    );
    assert!(matches!(stage.standing("web", Milestone::Released), Standing::Failed(_)));
    assert!(!stage.starts_again("web"));
    stage.decide("web", Action::Retry, "post");
    assert!(!stage.runs("web"));
    stage.decide("web", Action::Approve, "post");
    assert!(stage.runs("web"));
}

#[test]
fn clearing_the_post_check_releases_a_revision_that_had_no_other_check() {
    for actions in [&[Action::Override][..], &[Action::Retry, Action::Approve]] {
        let mut stage = Stage::new();
        stage.gate("after", "postChecks: [post], onPostCheckFailure: revoke");
        stage.deploy(&app("web", "shop:1"));
        stage.edit_pod("web", |pod| pod.ready = true);
        stage.decide("web", Action::Reject, "post");
        assert!(!stage.starts_again("web"));
        for &action in actions {
            stage.decide("web", action, "post");
        }
        assert_eq!(stage.standing("web", Milestone::Released), Standing::Reached);

        // Like any release, it is let off a check that comes later.
        stage.gate("before", "checks: [a]");
        assert_eq!(stage.troubles(), []);
        assert!(stage.starts_again("web"));
    }
}

#[test]
fn revoke_covers_a_post_check_that_the_workload_names_unless_such_checks_are_audited() {
    let web = App { annotations: labels(&[("slipway.dev/post-checks", "post")]), ..app("web", "shop:1") };
    for (policy, other_gate, is_held) in [
        ("revoke", "", true),
        ("report", "", false),
        ("revoke", "mode: audit, auditAnnotatedChecks: true", false),
    ] {
        let mut stage = released(&web);
        stage.gate("after", &format!("onPostCheckFailure: {policy}"));
        stage.gate("other", other_gate);
        stage.edit_pod("web", |pod| pod.ready = true);
        stage.decide("web", Action::Reject, "post");
        assert_eq!(stage.starts_again("web"), !is_held, "{policy}, {other_gate}");
        stage.decide("web", Action::Override, "post");
        assert!(stage.runs("web"));
    }
}

#[test]
fn a_release_is_overdue_after_the_gates_limit_else_the_deployments_else_ten_minutes() {
    for (gate, progress_deadline, limit) in
        [("", None, 600), ("", Some(90), 90), ("readyTimeout: 30s", Some(90), 30)]
    {
        let mut stage = released(&app("web", "shop:1"));
        let deadline = stage.now + Duration::from_secs(limit);
        let deployment = Arc::make_mut(stage.cluster.controllers.get_mut("web").unwrap());
        Arc::make_mut(deployment.workload.as_mut().unwrap()).progress_deadline =
            progress_deadline.map(Duration::from_secs);
        stage.gate("after", gate);
        assert_eq!((stage.troubles(), stage.survey.wake.0), (vec![], Some(deadline)));
        stage.now = deadline;
        stage.settle();
        assert_eq!(stage.troubles(), [TroubleKind::NeverReady]);
        assert!(matches!(stage.standing("web", Milestone::Ready), Standing::Failed(_)));
        stage.edit_pod("web", |pod| pod.ready = true);
        stage.edit_pod("web", |pod| pod.ready = false);
        assert_eq!((stage.troubles(), stage.standing("web", Milestone::Ready)), (vec![], Standing::Reached));
    }
}

#[test]
fn a_job_that_succeeds_counts_as_ready() {
    let mut stage = released(&app("hook", "shop:1"));
    stage.edit_pod("hook", |pod| {
        (pod.phase, pod.has_succeeded) = (slipway_core::cluster::Phase::Finished, true)
    });
    assert_eq!(stage.standing("hook", Milestone::Verified), Standing::Reached);
    stage.gate("after", "postChecks: [post]");
    stage.decide("hook", Action::Reject, "post");
    assert_eq!(stage.troubles(), [TroubleKind::PostCheckFailed]);
}

#[test]
fn a_rollback_is_not_ready_because_it_once_was() {
    let mut stage = ready_under("");
    stage.deploy(&app("web", "shop:2"));
    stage.deploy(&app("web", "shop:1"));
    assert_eq!(stage.standing("web", Milestone::Ready), Standing::Waiting);
}

#[test]
fn a_hook_or_a_job_beside_a_service_starts_no_post_check() {
    let hook = App { annotations: labels(&[("helm.sh/hook", "pre-install")]), ..app("hook", "shop:1") };
    for (job, first) in [(hook.clone(), hook), (app("hook", "shop:1"), app("web", "shop:1"))] {
        let mut stage = released(&first);
        stage.gate("after", "postChecks: [post]");
        stage.deploy(&job);
        stage.edit_pod("hook", |pod| pod.ready = true);
        assert!(!stage.revision("hook").runs.contains_key("post"));
        stage.deploy(&app("web", "shop:1"));
        stage.edit_pod("web", |pod| pod.ready = true);
        assert!(stage.revision("web").runs.contains_key("post"));
    }
}
