//! What the autoscaler does when its model is wrong, and what it tells an operator.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::aws::tag;
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, merged, name, pod, spec};
use slipway_integration::{AgentProcess, Sandbox, eventually, until};

use crate::scale_up::{group, on};
use crate::shapes::await_shape;

/// The group `main`, whose nodes register with `node` laid over them.
fn main_group(node: Json, more: &str) -> (Sandbox, AgentProcess) {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group("main", "m5.large");
    sandbox.machines.set_boot("main", Boot { node, ..Boot::default() });
    let agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", more)]);
    (sandbox, agent)
}

fn only_node(sandbox: &Sandbox) -> Json {
    eventually("there is a node", || sandbox.kubernetes.list("Node", "", ""), |nodes| nodes.len() == 1)
        .remove(0)
}

#[test]
fn a_learned_taint_is_flagged_and_forget_lets_the_group_grow_again() {
    let tainted = json!({"spec": {"taints": [{"key": "debugging", "effect": "NoSchedule"}]}});
    let (sandbox, _agent) = main_group(tainted, "");
    sandbox.kubernetes.create(pod("default", "web", "1", on("main")));
    sandbox.await_output("status", "has learned the taint debugging");
    sandbox.await_output("explain pod web", "run `slipway forget main`");
    assert_eq!(sandbox.aws().proxy.resizes("main"), [1]);

    sandbox.machines.set_boot("main", Boot::default());
    sandbox.server.cli("forget absent").fails(3, "there is no NodeGroup absent");
    assert!(sandbox.server.cli("forget main").ok().contains("main starts afresh"));
    sandbox.kubernetes.await_running("web", 1);
    sandbox.await_decision("Forget", "learned shape");
    await_shape(&sandbox, "main", |shape| shape["learned"] == true && shape["taints"][0].is_null());
    assert_eq!(sandbox.aws().proxy.resizes("main"), [1, 2]);
}

#[test]
fn a_stuck_pod_and_its_full_group_are_named_by_status_and_the_metrics() {
    let (sandbox, agent) = main_group(json!({}), "maxSize: 1");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(pod("default", "first", "1500m", on("main")));
    kubernetes.await_running("first", 1);
    kubernetes.create(pod("default", "second", "1500m", on("main")));
    for pod in ["second", "pod/second", "default/second -n other", "pod/default/second"] {
        let reason = "it fits the group main, but it is at its maximum size";
        sandbox.await_output(&format!("explain pod {pod}"), reason);
    }
    sandbox.await_output("explain pod first", "The pod is on the node ");
    assert!(sandbox.await_output("status", "is at its maximum size, with 1 node").contains("is in order"));

    std::thread::sleep(Duration::from_secs(45));
    let status = sandbox.await_output("status", "has waited over a minute with no node coming");
    assert!(
        status.contains("default/second") && status.lines().all(|line| line.chars().count() <= 120),
        "{status}"
    );
    assert_eq!(sandbox.server.cli("status").code, 1);
    for sample in [
        "slipway_autoscaler_stuck_pods 1",
        r#"slipway_autoscaler_pod_stuck{pod_namespace="default",pod_name="second"} 1"#,
        r#"slipway_autoscaler_group_condition{group="main",condition="at_maximum"} 1"#,
        r#"slipway_autoscaler_group_condition{group="main",condition="cannot_grow"} 0"#,
    ] {
        assert!(agent.metrics().contains(sample), "{sample}");
    }

    kubernetes.delete("Pod", "default/second");
    sandbox.await_output("status", "is in order");
    assert!(!agent.metrics().contains("pod_name="));
}

#[test]
fn nodes_are_listed_and_explained_by_instance_with_and_without_the_autoscaler() {
    let (sandbox, agent) = main_group(json!({}), "pricePerHour: 0.25");
    sandbox.kubernetes.create(pod("default", "web", "1500m", on("main")));
    sandbox.kubernetes.await_running("web", 1);
    let instance = sandbox.aws().instances("main").remove(0);
    let table = sandbox.await_output("get nodes", "main m5.large us-east-1a on-demand 0.250 ████░");
    assert!(table.lines().all(|line| line.chars().count() <= 120), "{table}");
    assert!(sandbox.server.cli("get nodes main -o wide").ok().contains(&instance));
    assert_eq!(
        sandbox.server.json(&format!("get nodes {instance} --limit 0"))["items"][0]["requested"]["cpu"],
        "1500m"
    );
    sandbox.await_output(&format!("explain node node/{instance}"), "stays: ");

    sandbox.server.cli("get nodes absent").fails(3, "there is no node or NodeGroup absent");

    let explain_pod = format!("explain pod {}", name(&sandbox.kubernetes.list("Pod", "default", "")[0]));
    agent.process.stop(Signal::SIGTERM);
    sandbox.server.cli(&explain_pod).fails(6, "autoscaler agent");
    let _scheduler = sandbox.agent("scheduler", &sandbox.gate_flags());
    sandbox.await_output(&explain_pod, "The pod is on the node");
    sandbox.server.cli(&explain_pod).fails(0, "the autoscaler agent does not answer");
    let taints =
        json!([{"key": "startup-taint.cluster-autoscaler.kubernetes.io/cni", "effect": "NoSchedule"}]);
    sandbox.kubernetes.patch("Node", name(&only_node(&sandbox)), json!({"spec": {"taints": taints}}));
    sandbox.await_output(&format!("explain node {instance}"), "has the start-up taint startup-taint");
    sandbox.server.cli("explain node absent").fails(3, "absent");
}

#[test]
fn a_no_execute_taint_waits_until_the_protected_pod_is_free() {
    let (sandbox, _agent) = main_group(json!({}), "");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(deployment("default", "filler", 1, "1", on("main")));
    kubernetes.await_running("filler", 1);
    let node = name(&only_node(&sandbox)).to_owned();
    let job = pod(
        "default",
        "job",
        "0",
        json!({"nodeName": node, "containers": [{"name": "main", "image": "job:1"}]}),
    );
    kubernetes
        .create(merged(job, json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "4h"}}})));
    kubernetes.delete("Deployment", "default/filler");
    let policy = "headroom: {scaleUpPercent: 70, slowRemovalBelowPercent: 40, fastRemovalBelowPercent: 30, \
                  taintEffect: NoExecute, scaleUpCoolDown: 1s, softDeleteGracePeriod: 1h, hardDeleteGracePeriod: 2h}";
    sandbox.apply(&[group("main", policy), spec("Autoscaler", "default", "drain: {settleTime: 0s}")]);
    let effects = || -> Vec<Json> {
        let taints = kubernetes.get("Node", &node)["spec"]["taints"].as_array().cloned().unwrap_or_default();
        taints
            .iter()
            .filter(|taint| taint["key"] == "slipway.dev/retiring")
            .map(|taint| taint["effect"].clone())
            .collect()
    };
    until("the node is retired", || !effects().is_empty());
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(effects(), ["NoSchedule"]);

    kubernetes.patch(
        "Pod",
        "default/job",
        json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": null}}}),
    );
    until("the taint evicts", || effects() == ["NoExecute"]);
}

#[test]
fn group_rules_choose_among_discovered_groups() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    for (name, instance_type) in [("small", "m5.large"), ("favoured", "m5.2xlarge")] {
        aws.custom_group(name, |group| {
            group.launch_template(aws.launch_template(name, instance_type)).tags(tag("ours", "yes"))
        });
    }
    let _agent = sandbox.agent("autoscaler", "--node-group-auto-discovery asg:tag=ours");
    let rules =
        "scaleUp: {expanders: [priority]}, groupRules: [{namePattern: ^fav, priority: 5, pricePerHour: 7}]";
    sandbox.apply(&[spec("Autoscaler", "default", rules)]);
    sandbox.await_output("get nodegroups", "favoured");
    sandbox.kubernetes.create(pod("default", "web", "1", json!({})));
    sandbox.kubernetes.await_running("web", 1);
    assert_eq!((aws.desired("small"), aws.desired("favoured")), (0, 1));
    sandbox.await_output("get nodes", " favoured ");
    assert_eq!(sandbox.server.items("get nodes")[0]["pricePerHour"].as_f64(), Some(7.0));
}
