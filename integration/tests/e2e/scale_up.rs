//! Growing groups, through the fault proxy.

use aws_sdk_autoscaling::types::{LaunchTemplate, LaunchTemplateOverrides, MixedInstancesPolicy};
use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::aws::tag;
use slipway_integration::fault_proxy::Fault;
use slipway_integration::host::{Task, block_on, free_port};
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, has_taint, merged, name, namespace, pod, spec};
use slipway_integration::{Sandbox, eventually, until};

/// A NodeGroup whose nodes have the label `group`, as the sandbox's do.
pub fn group(name: &str, more: &str) -> String {
    let max_size = if more.contains("maxSize") { "" } else { "maxSize: 20, " };
    spec(
        "NodeGroup",
        name,
        &format!("autoScalingGroup: {name}, {max_size}template: {{labels: {{group: {name}}}}}, {more}"),
    )
}

pub fn on(group: &str) -> Json {
    json!({"nodeSelector": {"group": group}})
}

#[test]
fn the_cheapest_group_is_tried_first_and_a_failure_moves_the_pods_on_at_once() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    ["spot", "dear", "halted", "floor", "broken", "foreign"]
        .into_iter()
        .for_each(|name| aws.create_group(name, "m5.xlarge"));
    block_on(
        aws.autoscaling
            .suspend_processes()
            .auto_scaling_group_name("halted")
            .scaling_processes("Launch")
            .send(),
    )
    .unwrap();
    aws.proxy.faults.lock().out_of_capacity.insert("spot".into(), None);
    aws.proxy.fail_next("SetDesiredCapacity", &[Fault::LoseReply, Fault::Throttle]);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[
        group("spot", "pricePerHour: 0.1"),
        group("dear", "pricePerHour: 0.3"),
        group("halted", "pricePerHour: 0.01"),
    ]);
    kubernetes.create(deployment("default", "web", 6, "1500m", json!({})));
    kubernetes.await_running("web", 6);
    sandbox.await_decision("BackOff", "InsufficientInstanceCapacity");
    sandbox.await_decision("Withdraw", "goes back to 0");
    assert_eq!((aws.desired("dear"), aws.desired("halted")), (3, 0));

    sandbox.apply(&[spec("Autoscaler", "default", "limits: {maxNodes: 4}")]);
    kubernetes.patch("Deployment", "default/web", json!({"spec": {"replicas": 12}}));
    sandbox.await_decision("NoScaleUp", "a limit of the cluster is reached");
    until("the limit is reached", || aws.desired("dear") == 4);
    kubernetes.delete("Deployment", "default/web");
    kubernetes.await_pods("web", 0, |_| true);

    sandbox.apply(&[
        spec("Autoscaler", "default", ""),
        group("floor", "minSize: 2"),
        group("broken", "minSize: 1"),
        group("foreign", ""),
    ]);
    sandbox.await_output("get nodegroups broken -o json", "\"ready\": 1");
    until("the minimum is reached", || aws.desired("floor") == 2);
    sandbox.apply(&[spec("Autoscaler", "default", "scaleUp: {maxNodeProvisionTime: 6s}")]);
    let healthy = aws.instances("broken");
    ["broken", "foreign"]
        .into_iter()
        .for_each(|name| sandbox.machines.set_boot(name, Boot { time: None, ..Boot::default() }));
    kubernetes.create(deployment("default", "stuck", 2, "3", on("broken")));
    kubernetes.create(pod("default", "astray", "1", on("foreign")));
    sandbox.await_decision("Terminate", "never registered");
    sandbox.await_output("status", "another cluster's group");
    until("only the instance that never registered has gone", || aws.instances("broken") == healthy);
    assert_eq!(
        (
            aws.proxy.resizes("broken"),
            aws.desired("foreign"),
            aws.proxy.calls("TerminateInstanceInAutoScalingGroup").len()
        ),
        (vec![1, 2], 1, 1)
    );
    assert_eq!(aws.desired("dear"), 4);
}

#[test]
fn groups_come_live_from_a_configmap_flags_and_tags_and_a_dry_run_touches_nothing() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws, server) = (&sandbox.kubernetes, sandbox.aws(), &sandbox.server);
    ["prod batch (spot)", "flagged", "shadow"].into_iter().for_each(|name| {
        aws.custom_group(name, |group| {
            group.launch_template(aws.launch_template(&name.replace(' ', ""), "m5.large"))
        })
    });
    aws.custom_group("found", |group| {
        group
            .launch_template(aws.launch_template("found", "m5.large"))
            .tags(tag("enabled", "x"))
            .tags(tag("cluster", "ours"))
    });
    aws.custom_group("others", |group| {
        group
            .launch_template(aws.launch_template("others", "m5.large"))
            .tags(tag("enabled", "x"))
            .tags(tag("cluster", "theirs"))
    });
    let settings = |min_size: &str| json!({"data": {"settings": format!(r#"{{"nodeGroups": [{{"name": "prod batch (spot)", "minSize": {min_size}, "maxSize": 3}}]}}"#)}});
    kubernetes.create(merged(
        settings("0"),
        json!({"kind": "ConfigMap", "metadata": {"name": "node-groups", "namespace": "kube-system"}}),
    ));
    let _agent = sandbox.agent("autoscaler", "--configmap node-groups --nodes 0:2:flagged --node-group-auto-discovery asg:tag=enabled,cluster=ours");
    let sources = || {
        server
            .items("get nodegroups")
            .iter()
            .map(|group| group["metadata"]["source"].as_str().unwrap_or_default().to_owned())
            .collect::<Vec<_>>()
    };
    eventually("the groups are published", sources, |sources| {
        sources == &["the flag --nodes", "tag discovery", "the ConfigMap kube-system/node-groups"]
    });
    server.cli_with("apply -f -", group("flagged", "")).fails(4, "is owned by the flag --nodes");
    let published = server.cli("get nodegroups flagged -o yaml").ok();
    server.cli_with("apply -f -", published).fails(0, "is still owned by the flag --nodes");

    kubernetes.patch("ConfigMap", "kube-system/node-groups", settings("1"));
    until("the new minimum is reached", || aws.desired("prod batch (spot)") == 1);
    kubernetes.patch("ConfigMap", "kube-system/node-groups", settings("9"));
    kubernetes.await_event("InvalidSettings", "9 is above maxSize");
    sandbox.await_output("status", "its last groups stay in force");
    assert_eq!(server.items("get nodegroups")[2]["spec"]["minSize"], 1);

    sandbox.apply(&[group("shadow", "dryRun: true")]);
    kubernetes.create(pod("default", "web", "1", on("shadow")));
    assert_eq!(sandbox.await_decision("ScaleUp", "add 1 node for 1 pod")["dryRun"], true);
    aws.set_desired("shadow", 2);
    sandbox.await_decision("Disagree", "something else added 2 nodes");
    kubernetes.await_running("web", 1);
    assert!(aws.proxy.resizes("shadow").is_empty());

    let taint = json!({"key": "DeletionCandidateOfClusterAutoscaler", "value": jiff::Timestamp::now().as_second().to_string(), "effect": "PreferNoSchedule"});
    let node = eventually(
        "both nodes are there",
        || kubernetes.list("Node", "", "group=shadow"),
        |nodes| nodes.len() == 2,
    )
    .remove(0);
    kubernetes.patch("Node", name(&node), json!({"spec": {"taints": [taint]}}));
    sandbox.apply(&[group("shadow", "")]);
    sandbox.await_output("status", "another autoscaler seems to manage it");
    sandbox.apply(&[group("shadow", "minSize: 3")]);
    sandbox.await_output("get nodegroups shadow -o json", "\"observedVersion\": 3");
    assert!(aws.proxy.resizes("shadow").is_empty());
    kubernetes.patch("Node", name(&node), json!({"spec": {"taints": null}}));
    until("the group is live", || aws.desired("shadow") == 3);
}

#[test]
fn held_pods_prewarm_within_a_budget_and_a_node_that_fails_its_canary_is_replaced() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    ["warm", "proven"].into_iter().for_each(|name| aws.create_group(name, "m5.large"));
    let _agents = [
        sandbox.agent("scheduler", &sandbox.gate_flags()),
        sandbox.agent("autoscaler", ""),
        sandbox.agent("canary", "--image slipway:1"),
    ];
    sandbox.install_webhook();
    kubernetes.create(namespace("shop", true));
    sandbox.apply(&[
        group("warm", ""),
        spec("Autoscaler", "default", "prewarm: {maxNodes: 2}, scaleDown: {unneededTime: 1s, delayAfterAdd: 0s}, drain: {settleTime: 0s}"),
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
    ]);
    kubernetes.create(pod(
        "shop",
        "queued",
        "1500m",
        json!({"schedulingGates": [{"name": "example.com/queue"}]}),
    ));
    kubernetes.create(deployment("shop", "web", 5, "1500m", json!({})));
    sandbox.await_decision("NoScaleUp", "prewarm.maxNodes is reached");
    let nodes =
        eventually("two nodes are warm", || kubernetes.list("Node", "", ""), |nodes| nodes.len() == 2);
    sandbox.await_output(
        &format!("explain node {}", name(&nodes[0])),
        "a waiting or held pod is expected on it",
    );
    sandbox.server.cli("reject sign-off -n shop --workload web --version 1").ok();
    until("the nodes have left", || aws.desired("warm") == 0);
    assert_eq!(aws.proxy.resizes("warm").iter().max(), Some(&2));

    let unproven = json!({"spec": {"taints": [{"key": "slipway.dev/unproven", "effect": "NoSchedule"}]}});
    sandbox.machines.set_boot("proven", Boot { node: unproven, ..Boot::default() });
    let canary = |targets: &str| {
        spec("Canary", "canary", &format!("interval: 200ms, failureThreshold: 1, targets: {{{targets}}}"))
    };
    sandbox
        .apply(&[canary(&format!("tcp: ['127.0.0.1:{}']", free_port())), group("proven", "canary: canary")]);
    kubernetes.create(pod("default", "careful", "1", on("proven")));
    sandbox.await_output("status", "3 new nodes in a row failed their canary");
    assert!(kubernetes.pods("careful")[0]["spec"]["nodeName"].is_null());
    sandbox.apply(&[canary("")]);
    let node = kubernetes.await_running("careful", 1)[0]["spec"]["nodeName"].clone();
    assert!(!has_taint(&kubernetes.get("Node", node.as_str().unwrap()), "slipway.dev/unproven"));
}

#[test]
fn web_identity_and_pod_identity_work_and_a_weighted_group_grows_in_units() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let weighted =
        LaunchTemplateOverrides::builder().instance_type("m5.xlarge").weighted_capacity("2").build();
    let template = LaunchTemplate::builder()
        .launch_template_specification(aws.launch_template("main", "m5.xlarge"))
        .overrides(weighted);
    aws.custom_group("main", |group| {
        group
            .mixed_instances_policy(MixedInstancesPolicy::builder().launch_template(template.build()).build())
    });
    sandbox.apply(&[
        group("main", ""),
        spec(
            "Autoscaler",
            "default",
            "scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}, drain: {settleTime: 0s}",
        ),
    ]);
    let token = sandbox.host.write("identity.token", "a-test-token");
    let start = |variables: [(&str, &str); 2]| {
        sandbox.spawn_agent_with("autoscaler", "", |command| {
            _ = command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY").envs(variables)
        })
    };

    let agent = start([
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &token),
        ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/slipway"),
    ]);
    kubernetes.create(deployment("default", "web", 2, "3", json!({})));
    kubernetes.await_running("web", 2);
    assert_eq!((aws.desired("main"), aws.instances("main").len()), (4, 2));
    assert_eq!(aws.proxy.calls("AssumeRoleWithWebIdentity")[0]["WebIdentityToken"], "a-test-token");
    agent.process.stop(Signal::SIGTERM);

    let credentials = json!({"AccessKeyId": "test", "SecretAccessKey": "test", "Token": "test", "Expiration": "2099-01-01T00:00:00Z"});
    let (_pod_identity, url) =
        Task::serve(axum::Router::new().fallback(async move || axum::Json(credentials)));
    let _agent = start([
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token),
    ]);
    kubernetes.delete("Deployment", "default/web");
    // moto lowers the desired capacity by one and not by the weight, so the group's size proves nothing here.
    sandbox.await_decision("ScaleDown", "empty");
}

#[test]
fn pods_that_are_refused_within_the_batch_window_of_each_other_are_bought_for_at_once() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("main", "m5.xlarge");
    // No scheduler has this name, so that the test says when each pod is refused.
    let pods = ["a", "b", "c"]
        .map(|app| kubernetes.create(pod("default", app, "3", json!({"schedulerName": "by-hand"}))));
    sandbox.apply(&[spec("Autoscaler", "default", "scaleUp: {batchWindow: 8s}"), group("main", "")]);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.await_output("get nodegroups main", "steady");

    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    for pod in &pods {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let status = format!("default/{}/status", name(pod));
        kubernetes.patch("Pod", &status, json!({"status": {"conditions": [refused]}}));
    }
    until("each pod has a node coming", || aws.desired("main") == 3);
    assert_eq!(aws.proxy.resizes("main"), [3]);
}
