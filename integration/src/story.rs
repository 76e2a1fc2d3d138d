//! The story that the demo plays and that a test asserts: a held pod gets a node from an empty
//! group, passes its check and runs, and the node is drained away.

use std::time::Duration;

use serde_json::json;

use crate::machines::Boot;
use crate::objects::{self, condition, deployment, name, namespace, spec};
use crate::{AgentProcess, Sandbox, eventually, until};

/// `tell` hears of each step once it has been seen to happen. Returns the agents, still running.
pub fn play(sandbox: &Sandbox, tell: impl Fn(&str)) -> Vec<AgentProcess> {
    let (kubernetes, aws, postgres) = (&sandbox.kubernetes, sandbox.aws(), &sandbox.postgres);
    aws.create_group("general", "m5.xlarge");
    sandbox.machines.set_boot("general", Boot { time: Some(Duration::from_secs(3)), ..Boot::default() });
    sandbox.start_permit_scheduler("slipway");
    let agents =
        [("scheduler", sandbox.gate_flags()), ("autoscaler", String::new()), ("canary", String::new())];
    let agents: Vec<_> = agents
        .map(|(kind, flags)| sandbox.spawn_agent(kind, &flags))
        .into_iter()
        .map(AgentProcess::ready)
        .collect();
    sandbox.install_webhook();
    tell("The scheduler, autoscaler and canary agents follow the server's config stream.");

    sandbox.apply(&[
        spec(
            "NodeGroup",
            "general",
            "autoScalingGroup: general, maxSize: 5, pricePerHour: 0.192, scaleDown: {unneededTime: 3s}",
        ),
        spec("Autoscaler", "default", "scaleDown: {delayAfterAdd: 0s}, drain: {settleTime: 1s}"),
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
        spec("Canary", "canary", "image: 'example.com/slipway:0.2.0', interval: 1s"),
    ]);
    assert_eq!(postgres.query("SELECT count(*) FROM resources"), "5");
    assert_eq!((aws.desired("general"), kubernetes.list("Node", "", "").len()), (0, 0));
    tell("Applied a NodeGroup, a Gate with the check sign-off, and a Canary. The group has 0 instances.");

    kubernetes.create(namespace("shop", true));
    kubernetes.create(deployment("shop", "web", 1, "2500m", json!({"schedulerName": "slipway"})));
    let pod = kubernetes.await_held("web", 1, "sign-off").remove(0);
    tell(&format!(
        "The pod shop/{} is held: {}.",
        name(&pod),
        condition(&pod, "slipway.dev/ChecksPassed")["message"].as_str().unwrap()
    ));

    let instance = eventually(
        "the group has an instance",
        || aws.instances("general"),
        |instances| instances.len() == 1,
    )
    .remove(0);
    tell(&format!(
        "The autoscaler grew the group from 0 to {} while the check is open; {instance} is booting.",
        aws.desired("general")
    ));

    kubernetes.await_pods("web", 1, |pod| {
        pod["metadata"]["annotations"]["slipway.dev/reserved-node"] == instance.as_str()
    });
    until("the node is healthy", || {
        condition(&kubernetes.get("Node", &instance), "canary.slipway.dev/canary")["status"] == "True"
    });
    kubernetes.await_held("web", 1, "sign-off");
    assert_eq!(
        postgres.query("SELECT state, released_at IS NULL FROM runs JOIN revisions ON id = revision_id"),
        "Running|t"
    );
    tell(&format!(
        "The node {instance} has joined and its canary is healthy. The pod has room reserved on it, and is still held."
    ));

    let approval = "approve sign-off -n shop --workload web --version 1";
    tell(&format!("slipway {approval}: {}.", sandbox.server.cli(approval).ok().trim()));
    assert_eq!(kubernetes.await_running("web", 1)[0]["spec"]["nodeName"], instance.as_str());
    sandbox.server.cli("wait -n shop --workload web --version 1").ok();
    assert_eq!(
        postgres.query(
            "SELECT state, decided_by, released_at IS NULL FROM runs JOIN revisions ON id = revision_id"
        ),
        "Passed|first-admin|f"
    );
    tell(&format!("The pod runs on {instance}."));

    sandbox.add_node(objects::node("spare", "1", json!({})));
    let smaller = objects::template(
        "web",
        "100m",
        json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "preference": {"matchExpressions": [{"key": "group", "operator": "Exists"}]}},
        ]}}}),
    );
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"template": smaller}}));
    tell("The workload is cut to 100m of CPU, and a small node outside the group has room for it.");

    kubernetes.await_event("ScaleDown", &format!("evicted to drain the node {instance}"));
    tell(&format!("{instance} was unneeded for 3s. The autoscaler tainted it and evicted the pod."));
    until("the node has gone", || kubernetes.get("Node", &instance).is_null());
    kubernetes.await_pods("web", 1, |pod| {
        pod["status"]["phase"] == "Running" && pod["spec"]["nodeName"] == "spare"
    });
    sandbox.await_decision("ScaleDown", "removed");
    assert_eq!((aws.desired("general"), aws.instance_state(&instance).as_str()), (0, "terminated"));
    assert_eq!((aws.proxy.resizes("general"), sandbox.machines.killed().len()), (vec![1], 0));
    assert_eq!(postgres.query("SELECT count(*) FROM runs"), "1");
    tell(&format!(
        "{instance} is terminated and the group is back at 0. The pod's replacement started at once: its revision had passed."
    ));
    agents
}
