//! The canary, with the real DaemonSet controller, the PodNodeSelector plugin and real probes.

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::host::Task;
use slipway_integration::objects::{
    condition, has_taint, merged, namespace, node, pod, spec, template, workload,
};
use slipway_integration::{Sandbox, eventually, until};

const DAEMON_SET: &str = "probes/canary";
const SELECTOR: &str = "scheduler.alpha.kubernetes.io/node-selector";

fn tainted(name: &str, labels: Json, key: &str) -> Json {
    merged(node(name, "2", labels), json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
}

fn placed(sandbox: &Sandbox) -> Vec<String> {
    let pods = sandbox.kubernetes.list("Pod", "probes", "slipway.dev/canary");
    let mut nodes: Vec<_> = pods
        .iter()
        .map(|pod| {
            pod["spec"]["nodeName"]
                .as_str()
                .filter(|_| pod["status"]["phase"] == "Running")
                .unwrap_or("pending")
                .to_owned()
        })
        .collect();
    nodes.sort();
    nodes
}

/// How many writes of these resources the API server has served.
fn writes(sandbox: &Sandbox) -> u64 {
    let metrics = sandbox.kubernetes.call(reqwest::Method::GET, "/metrics", None).unwrap();
    let has = |line: &str, label: &str, values: &[&str]| {
        values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
    };
    let counters =
        metrics.as_str().unwrap().lines().filter(|line| line.starts_with("apiserver_request_total"));
    let counters = counters.filter(|line| {
        has(line, "verb", &["POST", "PUT", "PATCH", "DELETE"])
            && has(line, "resource", &["daemonsets", "namespaces", "pods", "nodes", "events", "configmaps"])
    });
    counters.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn the_daemon_set_is_kept_on_the_right_nodes_and_each_kind_of_drift_is_repaired() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    sandbox.add_node(node("worker", "2", json!({"role": "worker"})));
    sandbox.add_node(tainted("infra", json!({}), "node-role.kubernetes.io/infra"));
    sandbox.add_node(tainted("gpu", json!({}), "example.com/gpu"));
    sandbox.add_node(node("control", "2", json!({"node-role.kubernetes.io/control-plane": ""})));
    sandbox.add_node(node("windows", "2", json!({"kubernetes.io/os": "windows"})));
    sandbox.add_node(node("fargate", "2", json!({"eks.amazonaws.com/compute-type": "fargate"})));
    let agent = sandbox.agent("canary", "--image slipway:1");
    sandbox.apply(&[spec("Canary", "canary", "namespace: probes")]);
    eventually("the canary runs", || placed(&sandbox), |nodes| nodes == &["infra", "worker"]);
    assert_eq!(
        kubernetes.get("Namespace", "probes")["metadata"]["annotations"],
        json!({SELECTOR: "", "openshift.io/node-selector": ""})
    );
    sandbox.await_output(
        "get canaries -o wide",
        "gpu (the pod does not tolerate the taint example.com/gpu:NoSchedule)",
    );

    // With no agent to stop it, a default selector strands the pod that is meant for the infra node.
    agent.process.stop(Signal::SIGTERM);
    kubernetes.patch(
        "Namespace",
        "probes",
        json!({"metadata": {"annotations": {SELECTOR: "role=worker", "openshift.io/node-selector": null}}}),
    );
    until("the infra pod is Pending", || {
        let on_infra =
            kubernetes.list("Pod", "probes", "").into_iter().find(|pod| pod["spec"]["nodeName"] == "infra");
        on_infra.iter().for_each(|pod| {
            _ = kubernetes.call(
                reqwest::Method::DELETE,
                &format!("/api/v1/namespaces/probes/pods/{}", slipway_integration::objects::name(pod)),
                None,
            )
        });
        kubernetes
            .list("Pod", "probes", "")
            .iter()
            .any(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
    });
    let _agent = sandbox.agent("canary", "--image slipway:2");
    eventually("the infra pod is mended", || placed(&sandbox), |nodes| nodes == &["infra", "worker"]);
    kubernetes.await_event("Repaired", "openshift.io/node-selector");

    let pod_spec = || kubernetes.get("DaemonSet", DAEMON_SET)["spec"]["template"]["spec"].clone();
    let good = eventually("the image follows the agent's", pod_spec, |spec| {
        spec["containers"][0]["image"] == "slipway:2"
    });
    let container = |change: Json| json!({"containers": [merged(good["containers"][0].clone(), change)]});
    let more_tolerations = [
        good["tolerations"].as_array().unwrap().clone(),
        vec![json!({"key": "extra", "operator": "Exists"})],
    ]
    .concat();
    let drifts = [
        (container(json!({"image": "other"})), "containers[0].image"),
        (container(json!({"resources": {"limits": {"cpu": "1"}}})), "containers[0].resources"),
        (json!({"nodeSelector": {"added": ""}}), "nodeSelector"),
        (json!({"tolerations": more_tolerations}), "tolerations"),
        (json!({"affinity": null}), "affinity"),
        (json!({"hostPID": true}), "hostPID"),
    ];
    for (drift, field) in drifts {
        kubernetes.patch("DaemonSet", DAEMON_SET, json!({"spec": {"template": {"spec": drift}}}));
        kubernetes.await_event("Repaired", field);
        eventually(field, pod_spec, |spec| *spec == good);
    }
    kubernetes.delete("DaemonSet", DAEMON_SET);
    eventually("the DaemonSet is back", pod_spec, |spec| *spec == good);

    let reordered = Vec::from_iter(good["tolerations"].as_array().unwrap().iter().rev());
    let harmless = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"template": {"spec": {"tolerations": reordered}}}});
    let generation = kubernetes.patch("DaemonSet", DAEMON_SET, harmless)["metadata"]["generation"].clone();
    sandbox.apply(&[spec("Canary", "canary", "namespace: probes, interval: 100ms")]);
    sandbox.await_output("get canaries -o json", "\"ready\": 2");
    // Several seconds cover dozens of probes, and any write loop would never let them pass.
    let (mut count, mut since) = (0, std::time::Instant::now());
    until("nothing has been written for three seconds", || {
        if std::mem::replace(&mut count, writes(&sandbox)) != count {
            since = std::time::Instant::now();
        }
        since.elapsed().as_secs() >= 3
    });
    assert!(count > 0);
    assert_eq!(kubernetes.get("DaemonSet", DAEMON_SET)["metadata"]["generation"], generation);

    kubernetes.create(namespace("theirs", false));
    kubernetes.create(workload("DaemonSet", "theirs", "taken", 0, template("taken", "1m", json!({}))));
    sandbox
        .apply(&[spec("Canary", "taken", "namespace: theirs"), spec("Canary", "guest", "namespace: theirs")]);
    sandbox.await_output("status", "exists that Slipway did not make");
    until("the guest runs", || !kubernetes.get("DaemonSet", "theirs/guest").is_null());
    ["taken", "guest", "canary"]
        .into_iter()
        .for_each(|name| _ = sandbox.server.cli(&format!("delete canary {name}")).ok());
    until("ours have gone", || {
        kubernetes.get("DaemonSet", "theirs/guest").is_null()
            && kubernetes.get("Namespace", "probes")["status"]["phase"] != "Active"
    });
    until("the verdicts have gone", || {
        condition(&kubernetes.get("Node", "worker"), "canary.slipway.dev/canary").is_null()
    });
    assert_eq!(kubernetes.get("Namespace", "theirs")["status"]["phase"], "Active");
    assert_eq!(kubernetes.get("DaemonSet", "theirs/taken")["metadata"]["generation"], 1);
}

#[test]
fn stopping_one_probe_marks_only_its_node_and_a_canary_check_waits_it_out() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    let (target, url) = Task::serve(axum::Router::new().fallback(async || "ok"));
    ["a", "b"].into_iter().for_each(|name| sandbox.add_node(node(name, "2", json!({}))));
    sandbox.add_node(merged(node("new", "2", json!({})), json!({"spec": {"taints": [{"key": "slipway.dev/unproven", "value": "canary", "effect": "NoSchedule"}]}})));
    let (agent, _gate) =
        (sandbox.agent("canary", "--image slipway:1"), sandbox.agent("scheduler", &sandbox.gate_flags()));
    sandbox.install_webhook();
    // The namespace is one that someone else has put under the restricted profile.
    kubernetes.create(json!({"kind": "Namespace", "metadata": {"name": "probes", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}));
    let targets = format!(
        "targets: {{dns: [localhost], tcp: ['{}'], http: ['{url}']}}, url: '{url}'",
        url.trim_start_matches("http://")
    );
    sandbox.apply(&[
        spec(
            "Canary",
            "canary",
            &format!("namespace: probes, interval: 200ms, timeout: 1s, failureThreshold: 2, {targets}"),
        ),
        spec("Check", "calm", "canary: {name: canary}"),
    ]);
    let verdicts = || {
        ["a", "b", "new"].map(|name| {
            condition(&kubernetes.get("Node", name), "canary.slipway.dev/canary")["status"]
                .as_str()
                .unwrap_or("none")
                .to_owned()
        })
    };
    eventually("all are healthy", verdicts, |verdicts| verdicts == &["True"; 3]);
    until("the start-up taint is lifted", || {
        !has_taint(&kubernetes.get("Node", "new"), "slipway.dev/unproven")
    });
    sandbox.await_output("status", "its URL fails: the answer is not a canary's");

    let signal = |signal| sandbox.machines.signal_probe("b", signal);
    signal(Signal::SIGSTOP);
    eventually("only b is unhealthy", verdicts, |verdicts| verdicts == &["True", "False", "True"]);
    sandbox.await_output("get canaries -o json", "\"failing\": 1");
    until("the metric says so too", || {
        agent.metrics().contains("slipway_canary_nodes{canary=\"canary\",state=\"failing\"} 1")
    });
    kubernetes.create(merged(
        pod("webhook-test", "web", "10m", json!({})),
        json!({"metadata": {"annotations": {"slipway.dev/checks": "calm"}}}),
    ));
    kubernetes.await_held("web", 1, "healthy on 2 of 3 nodes");
    signal(Signal::SIGCONT);
    kubernetes.await_running("web", 1);

    drop(target);
    eventually("all lose the target", verdicts, |verdicts| verdicts == &["False"; 3]);
    sandbox.await_output("get canaries -o wide", "a (tcp 127.0.0.1");
}
