//! Consolidation and renewal, with the real scheduler and controllers.

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::aws::{Aws, IMAGE};
use slipway_integration::console::Visitor;
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, name, pod, spec};
use slipway_integration::server::{ADMIN_SECRET, run};
use slipway_integration::{Sandbox, eventually, until};

use crate::scale_up::group;

fn settings(more: &str) -> String {
    let timers = "scaleDown: {unneededTime: 1s, delayAfterAdd: 0s}, drain: {settleTime: 200ms}";
    spec("Autoscaler", "default", &format!("{timers}, {more}"))
}

fn specs(more: &str) -> [String; 3] {
    [group("big", "pricePerHour: 1.536"), group("small", "pricePerHour: 0.096"), settings(more)]
}

/// One small pod of a Deployment on a large node, whose name it returns.
fn oversized() -> (Sandbox, String) {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group("big", "m5.8xlarge");
    sandbox.aws().create_group("small", "m5.large");
    sandbox.aws().set_desired("big", 1);
    sandbox.kubernetes.create(deployment("default", "web", 1, "250m", json!({})));
    sandbox.kubernetes.await_running("web", 1);
    let node = sandbox.aws().instances("big").remove(0);
    (sandbox, node)
}

fn serving(sandbox: &Sandbox) -> Vec<Json> {
    let mut pods = sandbox.kubernetes.pods("web");
    pods.retain(|pod| pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null());
    pods
}

#[test]
fn a_lone_replica_moves_to_a_proven_cheaper_node_without_a_gap_though_the_leader_dies() {
    let (sandbox, old_node) = oversized();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}});
    kubernetes.create(json!({"kind": "PodDisruptionBudget", "metadata": {"name": "web", "namespace": "default"}, "spec": budget}));
    let generation = kubernetes.get("Deployment", "default/web")["metadata"]["generation"].clone();
    let agent = sandbox.agent("autoscaler", "--lease-duration 5s");
    sandbox.apply(&specs(""));

    let wanted = specs("disruption: {consolidate: true, surge: true}");
    let file = sandbox.host.write("wanted.yaml", wanted.join("---\n"));
    sandbox
        .await_output(&format!("plan -f {file}"), "by 1 node of small, moving 1 pod, to save 1.440 an hour");
    assert_eq!(aws.desired("small"), 0);

    let proven = group("small", "pricePerHour: 0.096, canary: canary");
    sandbox.apply(&[spec("Canary", "canary", "interval: 1s"), proven, wanted[2].clone()]);
    until("the replacement has joined", || kubernetes.list("Node", "", "").len() == 2);
    sandbox.await_output(&format!("explain node {old_node}"), "a move waits for");
    until("the move is counted", || {
        agent.metrics().contains(r#"slipway_autoscaler_moves{cause="Consolidation"} 1"#)
    });
    let console = Visitor::new(&sandbox.host, &sandbox.console).signed_in(ADMIN_SECRET);
    console.await_text("/capacity", "to save 1.440 an hour. Waiting for its room to be Ready.");
    agent.process.stop(Signal::SIGKILL);
    let _agent = sandbox.agent("autoscaler", "--lease-duration 5s");
    sandbox.await_output(&format!("explain node {old_node}"), "a move waits for");
    assert_eq!(kubernetes.get("Node", &old_node)["spec"]["taints"], Json::Null);

    let _canary = sandbox.agent("canary", "--image slipway:1");
    until("the large node has gone", || {
        assert!(!serving(&sandbox).is_empty());
        aws.desired("big") == 0
    });
    sandbox.await_decision("MoveDone", "Ready again");
    assert_eq!(kubernetes.await_running("web", 1)[0]["spec"]["nodeName"], aws.instances("small")[0]);
    assert_eq!(kubernetes.get("Deployment", "default/web")["metadata"]["generation"], generation);
    assert_eq!((aws.proxy.resizes("small"), sandbox.machines.killed()), (vec![1], vec![]));
}

#[test]
fn a_new_image_behind_a_parameter_is_shown_and_one_that_never_joins_leaves_the_old_node_alone() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let publish = |image: &str| {
        let parameter = json!({"Name": "/nodes/image", "Value": image, "Type": "String", "Overwrite": true});
        aws.call("ssm", "AmazonSSM.PutParameter", parameter);
    };
    publish(IMAGE);
    aws.create_group("main", "m5.large");
    // moto launches a parameter's name as if it were an image, so only Slipway is told of it.
    let image = |id: &str| format!("<imageId>{id}</imageId><instanceType>");
    aws.proxy.faults.lock().rewrites.push((image(IMAGE), image("resolve:ssm:/nodes/image")));
    let _agent = sandbox.agent("autoscaler", "");
    let main = group("main", "pricePerHour: 1");
    sandbox.apply(&[main, settings("")]);
    kubernetes.create(deployment("default", "web", 1, "250m", json!({})));
    let old_pod = kubernetes.await_running("web", 1).remove(0);
    let outdated =
        || sandbox.server.items("get nodes")[0]["outdated"].as_str().unwrap_or_default().to_owned();
    assert_eq!(outdated(), "");

    publish("ami-0123456789abcdef0");
    eventually("the node is shown as outdated", outdated, |why| why == "image");
    assert_eq!(aws.desired("main"), 1);

    sandbox.machines.set_boot("main", Boot { time: None, ..Boot::default() });
    let replacing = "disruption: {replaceOutdated: true}, scaleUp: {maxNodeProvisionTime: 4s, initialBackoff: 10s, maxBackoff: 10s}";
    sandbox.apply(&[settings(replacing)]);
    sandbox.await_decision("MoveCalledOff", "image has changed");
    sandbox.await_output("status", "keeps its outdated or aged nodes");
    assert_eq!(name(&serving(&sandbox)[0]), name(&old_pod));

    sandbox.machines.set_boot("main", Boot::default());
    aws.revise_template("main", Aws::template_data("m5.large"));
    let old_node = old_pod["spec"]["nodeName"].as_str().unwrap();
    until("the old node has gone", || kubernetes.get("Node", old_node).is_null());
    kubernetes.await_running("web", 1);
    eventually("its successor is current", outdated, String::is_empty);
    assert_eq!((aws.desired("main"), sandbox.machines.killed()), (1, vec![]));
}

#[test]
fn savings_needs_no_server_agent_or_spec_and_changes_nothing() {
    let (sandbox, old_node) = oversized();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("kept", "m5.4xlarge");
    for group in ["small", "kept"] {
        aws.set_desired(group, 1);
    }
    until("all have joined", || kubernetes.list("Node", "", "").len() == 3);
    for (app, group) in [("bare", "kept"), ("anchor", "small")] {
        kubernetes.create(pod("default", app, "100m", json!({"nodeName": aws.instances(group)[0]})));
        kubernetes.await_running(app, 1);
    }
    sandbox.server.stop(Signal::SIGTERM);
    let kubeconfig =
        kubernetes.account("kube-system", "slipway-autoscaler", &format!("https://{}", kubernetes.address()));
    let savings = |arguments: &str| {
        let mut command = sandbox.host.command(slipway_integration::host::binary());
        command.env("KUBECONFIG", &kubeconfig).env("AWS_ENDPOINT_URL", &aws.proxy.url);
        run(command.arg("savings").args(arguments.split_whitespace()), b"")
    };

    let text = savings("").ok();
    assert!(text.contains("Prices with a ~ are modelled") && text.contains("default/bare"), "{text}");
    assert!(text.lines().next().unwrap().ends_with("(modelled)."), "{text}");

    let kept = |name: &str, more: &str| {
        spec("NodeGroup", name, &format!("autoScalingGroup: {name}, maxSize: 5, {more}"))
    };
    let limits = [kept("big", "minSize: 1"), kept("kept", "scaleDown: {enabled: false}")];
    let file = sandbox.host.write("limits.yaml", limits.join("---\n"));
    let report: Json = serde_json::from_str(&savings(&format!("-o json -f {file}")).ok()).unwrap();
    let notes = report["notes"].to_string();
    assert!(
        notes.contains("big stays at its minimum of 1 node") && notes.contains("kept keeps its nodes"),
        "{notes}"
    );

    let protection = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    kubernetes.patch("Node", &old_node, protection);
    let report: Json = serde_json::from_str(&savings("-o json").ok()).unwrap();
    let notes = report["notes"].to_string();
    assert!(notes.contains(&old_node) && notes.contains("karpenter.sh/do-not-disrupt"), "{notes}");
    let unprotected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": null}}});
    kubernetes.patch("Node", &old_node, unprotected);

    let settings = |cluster: &str| json!({"apiVersion": "slipway.dev/v1", "kind": "Autoscaler", "metadata": {"name": "default", "cluster": cluster}, "spec": {}});
    let file = sandbox.host.write("two.yaml", format!("{}\n---\n{}\n", settings("prod"), settings("dev")));
    savings(&format!("-f {file}")).fails(2, "dev, prod");

    let pricing = "pricing: {onDemand: {m5.8xlarge: 1.536, m5.4xlarge: 0.768, m5.large: 0.096}}";
    let file = sandbox.host.write("pricing.yaml", spec("Autoscaler", "default", pricing));
    let role = "--aws-assume-role-arn arn:aws:iam::123456789012:role/reader";
    let report: Json = serde_json::from_str(&savings(&format!("-o json -f {file} {role}")).ok()).unwrap();
    assert_eq!((&report["nowPerHour"], &report["possiblePerHour"]), (&json!(2.4), &json!(0.864)), "{report}");
    assert_eq!(report["groups"][0]["autoScalingGroup"], "big");
    assert_eq!(report["moves"].as_array().unwrap().len(), 1, "{report}");
    assert_eq!(
        (&report["blockers"][0]["pods"], &report["blockers"][0]["perHour"]),
        (&json!(["default/bare"]), &json!(0.768))
    );

    let calls = aws.proxy.faults.lock().calls.clone();
    let is_read =
        |action: &str| ["Describe", "Get", "AssumeRole"].iter().any(|start| action.starts_with(start));
    assert!(calls.iter().all(|call| is_read(&call["Action"])) && !aws.proxy.calls("AssumeRole").is_empty());
}
