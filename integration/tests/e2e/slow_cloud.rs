//! The autoscaler with many groups, an EKS API that hangs, and a memory that cannot be saved.

use nix::sys::signal::Signal;
use serde_json::json;
use slipway_integration::aws::tag;
use slipway_integration::fault_proxy::Fault;
use slipway_integration::objects::{has_taint, pod, spec};
use slipway_integration::{Sandbox, until};

use crate::scale_up::{group, on};

/// The proxy knows a call by its `Action`, and EKS's have none.
const EKS_CALLS: &str = "";

#[test]
fn calls_at_rest_do_not_grow_with_the_groups() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    let names: Vec<String> = (0..20).map(|n| format!("pool-{n}")).collect();
    names.iter().for_each(|name| aws.create_group(name, "m5.large"));
    sandbox.apply(&names.iter().map(|name| group(name, "")).collect::<Vec<_>>());
    let _agent = sandbox.agent("autoscaler", "");
    let count = |action: &str| aws.proxy.calls(action).len();
    until("the groups have been polled five times", || count("DescribeAutoScalingGroups") >= 5);

    let template_reads = count("DescribeLaunchTemplateVersions");
    assert!(template_reads <= names.len() + count("DescribeAutoScalingGroups"), "{template_reads} reads");
    assert_eq!(count("DescribeInstanceTypes"), 1);
}

#[test]
fn while_eks_hangs_a_managed_group_grows_by_its_tags_and_one_without_any_waits() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    for (name, key) in [("tagged", "k8s.io/cluster-autoscaler/node-template/label/team"), ("bare", "team")] {
        aws.custom_group(name, |group| {
            group
                .launch_template(aws.launch_template(name, "m5.large"))
                .tags(tag("eks:cluster-name", "c"))
                .tags(tag("eks:nodegroup-name", name))
                .tags(tag(key, "a"))
        });
    }
    aws.proxy.faults.lock().always.insert(EKS_CALLS.into(), Fault::Hang);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("tagged", ""), group("bare", "")]);
    kubernetes.create(pod("default", "first", "1", on("bare")));
    kubernetes.create(pod("default", "second", "1", on("tagged")));

    until("the tagged group grows", || aws.desired("tagged") == 1);
    sandbox.await_output("status", "DescribeNodegroup: no answer");
    assert_eq!(aws.desired("bare"), 0);
}

#[test]
fn while_its_memory_cannot_be_saved_the_autoscaler_still_plans_and_refuses_a_drain() {
    const MEMORY: &str = "kube-system/slipway-autoscaler-memory";
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("main", "m5.large");
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", ""), spec("Autoscaler", "default", "")]);
    kubernetes.create(pod("default", "first", "1", on("main")));
    sandbox.await_output("get nodegroups main -o json", "\"ready\": 1");
    kubernetes.delete("Pod", "default/first");
    let node = aws.instances("main").remove(0);
    sandbox.apply(&[group("other", "")]);
    aws.create_group("other", "m5.large");

    kubernetes.patch("ConfigMap", MEMORY, json!({"immutable": true}));
    kubernetes.create(pod("default", "second", "1", on("other")));
    sandbox.await_output("status", "cannot record it");
    sandbox.server.cli_with("plan -f -", group("main", "minSize: 3")).fails(0, "main");
    sandbox.server.cli(&format!("drain {node}")).fails(1, "cannot record it");
}

/// A group with one empty node, whose drain would settle for an hour. Returns the node's name.
fn idle_node(sandbox: &Sandbox) -> String {
    sandbox.aws().create_group("main", "m5.large");
    sandbox.apply(&[group("main", "minSize: 1"), spec("Autoscaler", "default", "drain: {settleTime: 1h}")]);
    sandbox.await_output("get nodegroups main -o json", "\"ready\": 1");
    sandbox.aws().instances("main").remove(0)
}

#[test]
fn a_drain_outlasts_its_commands_timeout_and_a_pause_undoes_it_without_the_memory() {
    let sandbox = Sandbox::with_aws();
    let kubernetes = &sandbox.kubernetes;
    let agent = sandbox.agent("autoscaler", "");
    let node = idle_node(&sandbox);
    sandbox.server.cli(&format!("drain {node} --timeout 1s")).fails(7, "its drain goes on");
    let is_marked = || has_taint(&kubernetes.get("Node", &node), "ToBeDeletedByClusterAutoscaler");
    until("the node is marked", is_marked);

    agent.process.stop(Signal::SIGTERM);
    // The next leader will have something to save, and cannot.
    let emptied = json!({"immutable": true, "binaryData": {"content": ""}});
    kubernetes.patch("ConfigMap", "kube-system/slipway-autoscaler-memory", emptied);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.await_output("status", "cannot record it");
    sandbox.server.cli("pause").ok();
    until("the drain is undone", || !is_marked());
}

#[test]
fn activities_that_hang_for_one_group_do_not_hold_up_the_news_of_another() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    for name in ["short", "main"] {
        aws.create_group(name, "m5.large");
    }
    aws.proxy.faults.lock().out_of_capacity.insert("short".into(), None);
    aws.proxy.faults.lock().always.insert("DescribeScalingActivities".into(), Fault::Hang);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("short", ""), group("main", "")]);
    kubernetes.create(pod("default", "first", "1", on("short")));
    let hangs = || aws.proxy.calls("DescribeScalingActivities").len();
    until("a call hangs", || hangs() > 0);

    let polls = || aws.proxy.calls("DescribeAutoScalingGroups").len();
    let (hangs_before, polls_before) = (hangs(), polls());
    until("two more calls hang", || hangs() >= hangs_before + 2);
    // Retries of the first call would come with no poll in between.
    assert!(polls() >= polls_before + 2);
}
