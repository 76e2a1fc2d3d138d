//! A short fault run, and proof that its checker can fail.

use std::time::{Duration, Instant};

use serde_json::json;
use slipway_integration::chaos::{self, Checker, Stage, Stalls, Traffic, Violation};
use slipway_integration::eventually;
use slipway_integration::host::block_on;
use slipway_integration::objects::{name, spec};

#[test]
fn the_invariants_hold_through_one_of_every_fault_and_the_cluster_converges() {
    let report = chaos::run(1, 22, 0, |step| println!("{step}"));
    assert_eq!(report.faults.len(), 15, "{report:?}");
    assert!(
        report.pods_started >= 8 && report.instances_ended > 0 && report.acknowledged_writes >= 4,
        "{report:?}"
    );
}

#[test]
fn the_checker_catches_an_unchecked_start_a_killed_workload_and_a_lost_write() {
    let stage = Stage::start();
    let (sandbox, kubernetes) = (&stage.sandbox, &stage.sandbox.kubernetes);
    let (traffic, mut checker) = (Traffic::start(&stage), Checker::default());
    sandbox.machines.set_linger(slipway_integration::PATIENCE);
    traffic.change_config(&stage);
    let is_reserved =
        |pod: &serde_json::Value| pod["metadata"]["annotations"]["slipway.dev/reserved-node"].is_string();
    let held = kubernetes.await_pods("permit-0", 2, is_reserved).remove(0);
    assert_eq!(checker.check(&stage, &traffic.acknowledged()), []);
    let mut catches = |what: &str, is_it: fn(&Violation) -> bool| {
        eventually(what, || checker.check(&stage, &traffic.acknowledged()), |found| found.iter().any(is_it));
    };

    let node = held["metadata"]["annotations"]["slipway.dev/reserved-node"].as_str().unwrap();
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name(&held)}, "target": {"name": node}});
    let path = format!("shop/{}", name(&held));
    kubernetes
        .call(
            reqwest::Method::POST,
            &format!("/api/v1/namespaces/shop/pods/{}/binding", name(&held)),
            Some(&binding),
        )
        .unwrap();
    catches("a pod bound with no pass is caught", |found| matches!(found, Violation::StartedUnchecked(_)));

    slipway_integration::until("it runs", || kubernetes.get("Pod", &path)["status"]["phase"] == "Running");
    let terminate = sandbox.aws().autoscaling.terminate_instance_in_auto_scaling_group();
    block_on(terminate.instance_id(node).should_decrement_desired_capacity(true).send()).unwrap();
    catches("its instance's end is caught", |found| matches!(found, Violation::KilledWorkload(_)));

    sandbox.postgres.query("DELETE FROM history WHERE name = 'right'");
    catches("a lost write is caught", |found| matches!(found, Violation::LostWrite(_)));
    catches("a config that was never stored is caught", |found| matches!(found, Violation::OutOfOrder(_)));
}

#[test]
fn the_checker_catches_work_that_stalls_under_a_status_of_in_order() {
    let stage = Stage::start();
    // No pod gets a node without the scheduler, and Slipway has no way to know that it has gone.
    stage.sandbox.kubernetes.stop_scheduler("default-scheduler");
    let _traffic = Traffic::start(&stage);
    stage.cli("approve sign-off -n shop --workload gated-0 --version 1", "").ok();
    let (began, mut stalls) = (Instant::now(), Stalls::new(Duration::from_secs(2)));
    let found = eventually("the stall is caught", || stalls.check(&stage, || began), Option::is_some);
    assert!(matches!(&found, Some(Violation::StalledInOrder(what)) if what.contains("gated-0")), "{found:?}");

    stage.cli("apply -f -", &spec("NodeGroup", "absent", "autoScalingGroup: absent, maxSize: 1")).ok();
    eventually(
        "a stall that status admits is no violation",
        || stalls.check(&stage, || began),
        Option::is_none,
    );
    assert!(stalls.admitted > 0);
}
