//! What a group's next node is taken to be like: from AWS's descriptions, and from real nodes.

use aws_sdk_autoscaling::types::{
    InstanceRequirements, LaunchTemplate, LaunchTemplateOverrides, MemoryMiBRequest, MixedInstancesPolicy,
    VCpuCountRequest,
};
use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::aws::{Aws, IMAGE, tag};
use slipway_integration::fault_proxy::Fault;
use slipway_integration::host::block_on;
use slipway_integration::machines::Boot;
use slipway_integration::objects::{name, pod, template, workload};
use slipway_integration::{AgentProcess, Sandbox, eventually, until};

use crate::scale_up::{group, on};

const TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template";

#[track_caller]
pub fn await_shape(sandbox: &Sandbox, group: &str, holds: impl Fn(&Json) -> bool) -> Json {
    let shape = || sandbox.server.json(&format!("get nodegroups {group}"))["status"]["shapes"][0].clone();
    eventually(&format!("{group} has the expected shape"), shape, |shape| !shape.is_null() && holds(shape))
}

fn create_mixed_groups(aws: &Aws) {
    let mixed = |name: &str, overrides: Vec<LaunchTemplateOverrides>| {
        let template = LaunchTemplate::builder()
            .launch_template_specification(aws.launch_template(name, "m5.large"))
            .set_overrides(Some(overrides));
        aws.custom_group(name, |group| {
            group.mixed_instances_policy(
                MixedInstancesPolicy::builder().launch_template(template.build()).build(),
            )
        });
    };
    mixed(
        "mixed",
        ["c5.2xlarge", "r5.xlarge"]
            .map(|name| LaunchTemplateOverrides::builder().instance_type(name).build())
            .into(),
    );
    let requirements = InstanceRequirements::builder()
        .v_cpu_count(VCpuCountRequest::builder().min(8).build())
        .memory_mib(MemoryMiBRequest::builder().min(1).build());
    mixed(
        "required",
        vec![LaunchTemplateOverrides::builder().instance_requirements(requirements.build()).build()],
    );
    let action = "GetInstanceTypesFromInstanceRequirements";
    let answer = format!(
        "<{action}Response><instanceTypeSet><item><instanceType>m5.2xlarge</instanceType></item></instanceTypeSet></{action}Response>"
    );
    aws.proxy.faults.lock().always.insert(action.into(), Fault::Answer(answer));
}

fn create_legacy_group(aws: &Aws) {
    block_on(
        aws.autoscaling
            .create_launch_configuration()
            .launch_configuration_name("old")
            .image_id(IMAGE)
            .instance_type("m6g.large")
            .send(),
    )
    .unwrap();
    aws.custom_group("legacy", |group| {
        group.launch_configuration_name("old").availability_zones("us-east-1b")
    });
}

fn create_gpu_group(aws: &Aws) {
    let tags = [
        ("label/accelerator", "t4"),
        ("taint/gpu", ":NoSchedule"),
        ("resources/ephemeral-storage", "100Gi"),
        ("taint/bad", "x"),
    ];
    let tags = tags.map(|(key, value)| tag(&format!("{TEMPLATE}/{key}"), value));
    aws.custom_group("gpu", |group| {
        group.launch_template(aws.launch_template("gpu", "g4dn.xlarge")).set_tags(Some(tags.into()))
    });
}

fn create_managed_group(aws: &Aws) {
    let vpc = aws_sdk_eks::types::VpcConfigRequest::builder().build();
    block_on(
        aws.eks
            .create_cluster()
            .name("c")
            .role_arn("arn:aws:iam::123456789012:role/r")
            .resources_vpc_config(vpc)
            .send(),
    )
    .unwrap();
    block_on(
        aws.eks
            .create_nodegroup()
            .cluster_name("c")
            .nodegroup_name("n")
            .node_role("arn:aws:iam::123456789012:role/r")
            .subnets("s")
            .labels("team", "a")
            .send(),
    )
    .unwrap();
    aws.custom_group("managed", |group| {
        group
            .launch_template(aws.launch_template("managed", "m5.large"))
            .tags(tag("eks:cluster-name", "c"))
            .tags(tag("eks:nodegroup-name", "n"))
    });
}

/// The group `plain`, of m5.large, each of whose nodes runs a daemon of 200m.
fn plain_group() -> (Sandbox, AgentProcess) {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group("plain", "m5.large");
    sandbox.kubernetes.create(workload(
        "DaemonSet",
        "default",
        "logs",
        0,
        template("logs", "200m", on("plain")),
    ));
    let agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("plain", "")]);
    (sandbox, agent)
}

#[test]
fn a_shape_comes_from_each_way_in_which_aws_describes_a_group() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    create_mixed_groups(aws);
    create_legacy_group(aws);
    create_gpu_group(aws);
    create_managed_group(aws);
    aws.proxy.faults.lock().short_pages = true;
    aws.proxy.fail_next("DescribeAutoScalingGroups", &[const { Fault::Throttle }; 4]);
    let _agent = sandbox.agent("autoscaler", "--aws-assume-role-arn arn:aws:iam::123456789012:role/slipway");
    sandbox.apply(&["mixed", "required", "legacy", "gpu", "managed", "absent"].map(|name| group(name, "")));

    await_shape(&sandbox, "mixed", |shape| {
        shape["allocatable"]["cpu"] == "3920m" && shape["allocatable"]["memory"] == "14162Mi"
    });
    await_shape(&sandbox, "required", |shape| shape["instanceTypes"] == json!(["m5.2xlarge"]));
    await_shape(&sandbox, "legacy", |shape| shape["labels"]["kubernetes.io/arch"] == "arm64");
    assert_eq!(sandbox.server.json("get nodegroups legacy")["status"]["shapes"][1]["zone"], "us-east-1b");
    await_shape(&sandbox, "managed", |shape| {
        shape["labels"]["team"] == "a" && shape["labels"]["eks.amazonaws.com/nodegroup"] == "n"
    });
    let gpu = await_shape(&sandbox, "gpu", |shape| {
        shape["labels"]["accelerator"] == "t4" && shape["taints"][0]["key"] == "gpu"
    });
    assert_eq!(
        [&gpu["allocatable"]["nvidia.com/gpu"], &gpu["allocatable"]["ephemeral-storage"]],
        ["1", "100Gi"]
    );
    assert!(
        sandbox
            .await_output("status", "there is no Auto Scaling group \"absent\"")
            .contains("taint/bad\" is ignored")
    );
    assert!(!aws.proxy.calls("AssumeRole").is_empty());
}

#[test]
fn no_node_is_bought_for_a_pod_that_the_shape_and_its_daemons_rule_out() {
    let (sandbox, _agent) = plain_group();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let plain = await_shape(&sandbox, "plain", |_| true);
    assert_eq!(
        [&plain["allocatable"]["cpu"], &plain["available"]["cpu"], &plain["allocatable"]["pods"]],
        ["1930m", "1730m", "29"]
    );
    kubernetes.create(pod("default", "between", "1950m", on("plain")));
    kubernetes.create(pod("default", "unlabelled", "1", json!({"nodeSelector": {"disk": "ssd"}})));
    sandbox.await_output("explain pod between", "needs 1950m of cpu and 1730m is free");
    sandbox.await_output("explain pod unlabelled", &format!("{TEMPLATE}/label/disk"));
    assert!(aws.proxy.calls("SetDesiredCapacity").is_empty());
}

#[test]
fn a_shape_that_is_learned_outlasts_a_restart_and_causes_no_second_useless_launch() {
    let (sandbox, agent) = plain_group();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    // This fits the estimate, and not the 1700m that the real node turns out to have.
    sandbox.machines.set_boot(
        "plain",
        Boot { node: json!({"status": {"allocatable": {"cpu": "1700m"}}}), ..Boot::default() },
    );
    kubernetes.create(pod("default", "tight", "1720m", on("plain")));
    await_shape(&sandbox, "plain", |shape| {
        shape["learned"] == true && shape["allocatable"]["cpu"] == "1700m"
    });
    sandbox.await_output("explain pod tight", "needs 1720m of cpu and 1500m is free");
    agent.process.stop(Signal::SIGTERM);
    aws.set_desired("plain", 0);
    until("the node has gone", || kubernetes.list("Node", "", "").is_empty());
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.await_output("explain pod tight", "needs 1720m of cpu and 1500m is free");
    assert_eq!(aws.proxy.resizes("plain"), [1]);
}

#[test]
fn a_new_version_of_the_launch_template_replaces_what_was_learned() {
    let (sandbox, _agent) = plain_group();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    kubernetes.create(pod("default", "small", "1", on("plain")));
    await_shape(&sandbox, "plain", |shape| shape["learned"] == true);
    kubernetes.create(pod("default", "large", "3", on("plain")));
    sandbox.await_output("explain pod large", "needs 3 of cpu");

    block_on(
        aws.ec2
            .create_launch_template_version()
            .launch_template_name("plain")
            .launch_template_data(Aws::template_data("m5.2xlarge"))
            .send(),
    )
    .unwrap();
    await_shape(&sandbox, "plain", |shape| shape["instanceTypes"][0] == "m5.2xlarge");
    kubernetes.await_running("large", 1);
    assert_eq!(aws.proxy.resizes("plain"), [1, 2]);
}

#[test]
fn a_node_that_is_ready_before_its_gpu_shows_is_still_on_its_way() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    create_gpu_group(aws);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("gpu", "")]);
    sandbox.machines.set_boot(
        "gpu",
        Boot { node: json!({"metadata": {"labels": {"accelerator": "t4"}}}), ..Boot::default() },
    );
    let container =
        json!([{"name": "main", "image": "train:1", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]);
    kubernetes.create(pod(
        "default",
        "train",
        "1",
        json!({"containers": container, "tolerations": [{"key": "gpu", "operator": "Exists"}]}),
    ));
    let node = eventually(
        "the GPU node is there",
        || kubernetes.list("Node", "", "group=gpu"),
        |nodes| nodes.len() == 1,
    )
    .remove(0);
    sandbox.await_output(&format!("explain node {}", name(&node)), "still starting");
    kubernetes.patch(
        "Node",
        &format!("{}/status", name(&node)),
        json!({"status": {"allocatable": {"nvidia.com/gpu": "1"}}}),
    );
    kubernetes.await_running("train", 1);
    assert_eq!(aws.proxy.resizes("gpu"), [1]);
}
