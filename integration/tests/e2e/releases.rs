//! What releases a revision on a real control plane, and what does not.

use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value as Json, json};
use slipway_integration::objects::{deployment, merged, name, namespace, spec, template, workload};
use slipway_integration::{Sandbox, until};

use crate::gate::{approve, gated};

const SHOP: &str = "namespaces: [shop], checks: [sign-off]";

pub fn set_image(sandbox: &Sandbox, kind: &str, object: &str, image: &str) -> Result<Json, String> {
    let containers = json!({"containers": [{"name": "main", "image": image}]});
    let spec = if kind == "Pod" { containers } else { json!({"template": {"spec": containers}}) };
    sandbox.kubernetes.try_merge(kind, object, json!({"spec": spec}))
}

fn await_one_held(sandbox: &Sandbox, app: &str) {
    until(&format!("a pod of {app} has the gate and its condition"), || {
        sandbox.kubernetes.pods(app).iter().any(|pod| {
            let checks = slipway_integration::objects::condition(pod, "slipway.dev/ChecksPassed");
            pod["spec"]["schedulingGates"].is_array() && checks["status"] == "False"
        })
    });
}

#[test]
fn a_rejected_revision_is_held_again_after_its_gate_was_gone_and_its_pods_are_named() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(deployment("shop", "web", 1, "10m", json!({})));
    kubernetes.await_held("web", 1, "sign-off");
    sandbox.server.cli("reject sign-off -n shop --workload web --version 1").ok();
    sandbox.server.cli("delete gate shop").ok();
    let slipped = kubernetes.await_running("web", 1).remove(0);
    sandbox.await_output("status", "it was rejected under sign-off, and runs because no Gate enforces that");
    until("a metric says so", || agent.metrics().contains("slipway_gate_rejected_revisions_running 1"));
    sandbox.server.cli("wait -n shop --workload web --version 1").fails(1, "was rejected");

    sandbox.apply(&[spec("Gate", "shop", SHOP)]);
    sandbox.await_output("status", &format!("1 pod ran unchecked: shop/{}", name(&slipped)));
    sandbox.await_decision("RanUnchecked", name(&slipped));
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"replicas": 2}}));
    await_one_held(&sandbox, "web");
    sandbox.server.cli("wait -n shop --workload web --version 1").fails(1, "is held");
}

#[test]
fn an_image_set_in_place_is_refused_and_one_that_got_through_is_never_adopted() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(deployment("shop", "web", 1, "10m", json!({})));
    approve(&sandbox, "web", "1");
    let pod = format!("shop/{}", name(&kubernetes.await_running("web", 1)[0]));
    assert!(set_image(&sandbox, "Pod", &pod, "web:2").unwrap_err().contains("has checks outstanding"));

    agent.process.stop(Signal::SIGKILL);
    kubernetes.patch("Pod", &pod, json!({"metadata": {"labels": {"needs": "no-agent"}}}));
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"minReadySeconds": 1}}));
    assert!(set_image(&sandbox, "Pod", &pod, "web:2").unwrap_err().contains("failed calling webhook"));
    sandbox.server.cli("bypass on").ok();
    until("the bypass lets it through", || set_image(&sandbox, "Pod", &pod, "web:2").is_ok());
    sandbox.server.cli("bypass off").ok();
    sandbox.server.apply(&[spec("Gate", "shop", &format!("{SHOP}, prewarm: false"))]);

    let _agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    sandbox.await_output("status", &format!("1 pod ran unchecked: {pod}"));
    assert!(set_image(&sandbox, "Pod", &pod, "web:3").unwrap_err().contains("has checks outstanding"));
    set_image(&sandbox, "Deployment", "shop/web", "web:2").unwrap();
    await_one_held(&sandbox, "web");
}

#[test]
fn idle_workloads_are_adopted_when_a_selector_brings_a_gate_to_their_namespace() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(namespace("late", true));
    kubernetes.create(deployment("late", "idle", 0, "10m", json!({})));
    kubernetes.create(workload("StatefulSet", "late", "db", 0, template("db", "10m", json!({}))));
    let job = json!({"spec": {"template": template("nightly", "10m", json!({"restartPolicy": "Never"}))}});
    let nightly = json!({"schedule": "0 0 1 1 *", "jobTemplate": job});
    kubernetes.create(
        json!({"kind": "CronJob", "metadata": {"name": "nightly", "namespace": "late"}, "spec": nightly}),
    );
    sandbox.apply(&[
        spec("Gate", "prod", "namespaceSelector: {matchLabels: {stage: prod}}, checks: [sign-off]"),
        spec("Gate", "typo", "namespaces: [shpo], checks: [sign-off]"),
    ]);
    let status = sandbox.await_output("status", "names a namespace that does not exist: shpo");
    assert!(status.contains("its namespaceSelector matches no namespace"), "{status}");
    until("a metric says so", || {
        agent.metrics().contains("slipway_gate_missing_namespaces{gate=\"typo\"} 1")
    });

    // Kubernetes counts in whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    kubernetes.patch("Namespace", "late", json!({"metadata": {"labels": {"stage": "prod"}}}));
    for app in ["idle", "db", "nightly"] {
        sandbox.await_output(&format!("get runs --workload {app}"), "Adopted");
    }
    for (kind, app) in [("Deployment", "idle"), ("StatefulSet", "db")] {
        kubernetes.patch(kind, &format!("late/{app}"), json!({"spec": {"replicas": 1}}));
        kubernetes.await_running(app, 1);
    }
    kubernetes.create(deployment("late", "new", 1, "10m", json!({})));
    kubernetes.await_held("new", 1, "sign-off");
}

/// A custom resource with these annotations, and a ReplicaSet under it.
fn create_owned(sandbox: &Sandbox, group: &str, app: &str, annotations: Json) {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let definition = json!({
        "metadata": {"name": format!("rollouts.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"plural": "rollouts", "kind": "Rollout"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    });
    let post = |path: &str, body: &Json| sandbox.kubernetes.call(Method::POST, path, Some(body));
    post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).unwrap();
    let kind = json!({"apiVersion": format!("{group}/v1alpha1"), "kind": "Rollout"});
    let rollout = merged(kind.clone(), json!({"metadata": {"name": app, "annotations": annotations}}));
    let path = format!("/apis/{group}/v1alpha1/namespaces/webhook-test/rollouts");
    let made = slipway_integration::eventually("the kind is served", || post(&path, &rollout), Result::is_ok)
        .unwrap();
    let owner = merged(kind, json!({"name": app, "uid": made["metadata"]["uid"], "controller": true}));
    let set = workload("ReplicaSet", "webhook-test", app, 1, template(app, "10m", json!({})));
    sandbox.kubernetes.create(merged(set, json!({"metadata": {"ownerReferences": [owner]}})));
}

#[test]
fn a_custom_owners_checks_hold_its_pods_and_an_unreadable_owner_is_reported() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    let names_a_check = json!({"slipway.dev/checks": "sign-off"});
    create_owned(&sandbox, "argoproj.io", "web", names_a_check.clone());
    kubernetes.await_held("web", 1, "waiting for sign-off");
    sandbox.server.cli("approve sign-off -n webhook-test --workload web --version 1").ok();
    kubernetes.await_running("web", 1);

    sandbox.expect_refusals("/apis/example.com/");
    create_owned(&sandbox, "example.com", "other", names_a_check);
    sandbox.await_output("status", "add example.com to the chart's ownerApiGroups");
    kubernetes.await_event("UnreadableOwner", "its owner Rollout other may name checks");
    until("a metric says so", || agent.metrics().contains("slipway_gate_unreadable_owners 1"));

    let flags = format!(
        "--kube-version 1.34.3 --set {},ownerApiGroups={{example.com}}",
        slipway_integration::chart::AGENT_VALUES
    );
    let chart = slipway_integration::chart::render(&sandbox.host, "slipway-agents", &flags);
    let role = slipway_integration::chart::find(&chart, "ClusterRole", "slipway-scheduler");
    kubernetes.patch("ClusterRole", "slipway-scheduler", json!({"rules": role["rules"]}));
    sandbox.await_output("status", "1 pod ran unchecked: webhook-test/other");
}

#[test]
fn a_failed_post_check_revokes_and_a_release_that_is_never_ready_is_reported() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    sandbox.apply(&[
        spec("Check", "soak", "external: {}"),
        spec("Gate", "shop", &format!("{SHOP}, postChecks: [soak], onPostCheckFailure: revoke")),
        spec(
            "Gate",
            "hasty",
            "namespaces: [shop], selector: {matchLabels: {app: missing}}, readyTimeout: 1s",
        ),
    ]);
    let wait = |app: &str, flags: &str| {
        sandbox.server.cli(&format!("wait -n shop --workload {app} --version 1 {flags}"))
    };
    for app in ["web", "missing"] {
        approve(&sandbox, app, "1");
        kubernetes.create(deployment("shop", app, 1, "10m", json!({})));
    }
    assert_eq!(wait("web", "--until ready").ok(), "shop/web 1 is ready\n");
    wait("web", "--until verified --timeout 1s").fails(7, "was not verified");
    sandbox.server.cli("reject soak -n shop --workload web --version 1 --reason slow").ok();
    wait("web", "--until verified").fails(1, "soak ended as Failed");
    wait("missing", "--until ready").fails(1, "did not become Ready in time");
    for (reason, text, metric) in [
        ("PostCheckFailed", "its post-check soak ended as Failed: slow", "failed_post_checks"),
        ("NeverReady", "no pod has become Ready within 1s", "unready_releases"),
    ] {
        kubernetes.await_event(reason, text);
        sandbox.await_decision(reason, text);
        sandbox.await_output("status", text);
        until(metric, || agent.metrics().contains(&format!("slipway_gate_{metric} 1")));
    }

    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"replicas": 2}}));
    await_one_held(&sandbox, "web");
    sandbox.server.cli("override soak -n shop --workload web --version 1 --reason fine").ok();
    kubernetes.await_running("web", 2);
    wait("web", "--until verified").ok();
}
