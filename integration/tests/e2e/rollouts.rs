//! A hold must not be an outage: `preflight`, and what admission says of an update.

use serde_json::json;
use slipway_integration::host::tool;
use slipway_integration::objects::{deployment, merged, pod, spec, template, workload};
use slipway_integration::server::{Output, run};
use slipway_integration::{Sandbox, until};

use crate::gate::{approve, gated};
use crate::releases::set_image;

const MANIFESTS: &str = include_str!("manifests.yaml");

fn kubectl(sandbox: &Sandbox, arguments: &str, input: &str) -> Output {
    let mut command = sandbox.host.command(tool("kubectl"));
    command.env("KUBECONFIG", sandbox.host.path("kubeconfig")).args(["--cache-dir=", "-n", "shop"]);
    run(command.args(arguments.split_whitespace()), input.as_bytes())
}

#[test]
fn after_a_preflight_no_kind_of_workload_is_held_even_by_its_template() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    sandbox.apply(&[
        spec(
            "Check",
            "migrate",
            "job: {template: {spec: {containers: [{name: a, image: 'exits-0:${version}'}]}}}",
        ),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off], revision: template"),
    ]);
    let preflight =
        |flags: &str| sandbox.server.cli_with(&format!("preflight -n shop -f - {flags}"), MANIFESTS);
    let first = preflight("--timeout 3s")
        .fails(7, "not released within 3s: Deployment shop/web, StatefulSet shop/db");
    assert!(first.stderr.contains("Pod web-test is left out"), "{first:?}");
    let waiting = slipway_integration::eventually(
        "six wait",
        || sandbox.server.items("get approvals"),
        |all| all.len() == 6,
    );
    for approval in waiting {
        sandbox
            .server
            .cli(&format!("approve sign-off --revision {}", approval["revisionId"].as_str().unwrap()))
            .ok();
    }
    assert_eq!(preflight("").ok().matches("is released").count(), 6);
    assert_eq!(
        kubernetes.list("Job", "shop", "")[0]["spec"]["template"]["spec"]["containers"][0]["image"],
        "exits-0:1.10"
    );

    kubectl(&sandbox, "apply -f - -l !test", MANIFESTS).ok();
    kubectl(&sandbox, "create job --from=cronjob/nightly now", "").ok();
    for (app, count) in [("web", 1), ("db", 1), ("logs", 2), ("hook", 1), ("nightly", 1), ("bare", 1)] {
        kubernetes.await_running(app, count);
    }
    let restart = kubectl(&sandbox, "rollout restart statefulset/db", "");
    assert_eq!((restart.code, restart.stderr.as_str()), (0, ""));
    kubectl(&sandbox, "set env deployment/web MODE=other", "").ok();
    until("a change of env is held", || {
        kubernetes.pods("web").iter().any(|pod| pod["spec"]["schedulingGates"].is_array())
    });
    sandbox.await_output("get approvals", "web");
    assert_eq!(sandbox.server.items("get runs sign-off").len(), 7);
}

#[test]
fn a_preflight_says_what_is_wrong_with_its_input_and_fails_on_a_rejection() {
    let (sandbox, _agent) = gated("");
    let preflight = |input: &str| sandbox.server.cli_with("preflight -f - --timeout 1m", input);
    let object = |value: serde_json::Value| merged(value, json!({"apiVersion": "v1"})).to_string();
    preflight("apiVersion: v1\nkind: Service\nmetadata: {name: web}").fails(2, "holds no workload");
    preflight("replicas: 2").fails(2, "<stdin>:1: this is no Kubernetes object");
    preflight(&object(pod("shop", "web", "1", json!({"containers": []}))))
        .fails(2, "Pod web: it needs at least one container");
    let unnamed = merged(
        pod("shop", "web", "1", json!({})),
        json!({"metadata": {"name": null, "generateName": "ci-"}}),
    );
    preflight(&object(unnamed)).fails(2, "annotate it with slipway.dev/workload");
    assert!(preflight(&object(pod("default", "web", "1", json!({})))).ok().contains("is held by no check"));

    // The namespace does not exist yet, and the manifests bring it under a Gate.
    sandbox.apply(&[spec(
        "Gate",
        "prod",
        "namespaceSelector: {matchLabels: {stage: prod}}, checks: [sign-off]",
    )]);
    sandbox.server.cli("reject sign-off -n new --image web:1 --reason broken").ok();
    let namespace =
        object(json!({"kind": "Namespace", "metadata": {"name": "new", "labels": {"stage": "prod"}}}));
    preflight(&format!("{namespace}\n---\n{}", object(pod("new", "web", "1", json!({})))))
        .fails(1, "sign-off ended as Failed: broken");
}

#[test]
fn an_update_that_would_stop_pods_for_held_ones_is_warned_of_or_refused() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    approve(&sandbox, "web", "1");
    kubernetes.create(merged(
        deployment("shop", "web", 2, "10m", json!({})),
        json!({"spec": {"strategy": {"type": "Recreate"}}}),
    ));
    kubernetes.await_running("web", 2);
    let warned = kubectl(&sandbox, "set image deployment/web main=web:2 --dry-run=server", "");
    warned.fails(0, "Warning: this update stops 2 running pods of 2, and Slipway will hold what replaces them; run `slipway preflight");

    sandbox.apply(&[spec(
        "Gate",
        "shop",
        "namespaces: [shop], checks: [sign-off], onDisruptiveUpdate: refuse",
    )]);
    assert!(
        set_image(&sandbox, "Deployment", "shop/web", "web:2").unwrap_err().contains("slipway preflight")
    );
    let next = merged(kubernetes.get("Deployment", "shop/web"), json!({"metadata": {"managedFields": null}}));
    approve(&sandbox, "web", "2");
    sandbox.server.cli_with("preflight -f -", next.to_string().replace("web:1", "web:2")).ok();
    set_image(&sandbox, "Deployment", "shop/web", "web:2").unwrap();
    kubernetes.await_pods("web", 2, |pod| {
        pod["status"]["phase"] == "Running" && pod["spec"]["containers"][0]["image"] == "web:2"
    });

    for version in [1, 2] {
        sandbox.server.cli(&format!("revoke sign-off -n shop --workload web --version {version}")).ok();
    }
    until("the agent knows", || {
        kubectl(&sandbox, "set env deployment/web A=1 --dry-run=server", "").code != 0
    });
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"replicas": 3}}));
    kubectl(&sandbox, "rollout undo deployment/web", "").fails(0, "Warning: this update stops");
}

#[test]
fn a_stateful_set_that_is_stuck_after_an_undo_is_told_to_delete_the_pod() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    approve(&sandbox, "db", "1");
    kubernetes.create(workload("StatefulSet", "shop", "db", 1, template("db", "10m", json!({}))));
    kubernetes.await_running("db", 1);
    set_image(&sandbox, "StatefulSet", "shop/db", "db:2").unwrap();
    kubernetes.await_held("db", 1, "sign-off");
    sandbox.server.cli("reject sign-off -n shop --workload db --version 2").ok();
    sandbox.await_output("explain pod db-0 -n shop", "override");
    until("the StatefulSet has an Event", || {
        let events = kubectl(&sandbox, "events --for statefulset/db", "");
        events.stdout.contains("pods of version 2 are held: sign-off ended as Failed")
    });

    kubectl(&sandbox, "rollout undo statefulset/db", "").ok();
    let explained = sandbox.await_output("explain pod db-0 -n shop", "`kubectl delete pod db-0 -n shop`");
    assert!(!explained.contains("override"), "{explained}");
    kubernetes.delete("Pod", "shop/db-0");
    kubernetes.await_running("db", 1);
}
