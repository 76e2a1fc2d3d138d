//! What AWS says of a group's machines and of its own work, read before any node exists.

use aws_sdk_autoscaling::types::LaunchTemplateSpecification;
use aws_sdk_ec2::types::builders::RequestLaunchTemplateDataBuilder;
use aws_sdk_ec2::types::{
    LaunchTemplateBlockDeviceMappingRequest, LaunchTemplateCpuOptionsRequest,
    LaunchTemplateEbsBlockDeviceRequest, LaunchTemplateInstanceMarketOptionsRequest,
    LaunchTemplateInstanceNetworkInterfaceSpecificationRequest, MarketType, RequestLaunchTemplateData,
};
use aws_sdk_eks::types::AmiTypes;
use serde_json::json;
use slipway_integration::aws::{Aws, IMAGE, tag};
use slipway_integration::fault_proxy::Fault;
use slipway_integration::host::block_on;
use slipway_integration::objects::pod;
use slipway_integration::{Sandbox, eventually};

use crate::scale_up::{group, on};
use crate::shapes::await_shape;

const TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template";

fn machine(instance_type: &str) -> RequestLaunchTemplateDataBuilder {
    RequestLaunchTemplateData::builder().image_id(IMAGE).instance_type(instance_type.into())
}

fn launch_template(
    aws: &Aws,
    name: &str,
    data: RequestLaunchTemplateDataBuilder,
) -> LaunchTemplateSpecification {
    block_on(
        aws.ec2.create_launch_template().launch_template_name(name).launch_template_data(data.build()).send(),
    )
    .unwrap();
    LaunchTemplateSpecification::builder().launch_template_name(name).version("$Latest").build()
}

fn create_group(aws: &Aws, name: &str, data: RequestLaunchTemplateDataBuilder) {
    aws.custom_group(name, |group| group.launch_template(launch_template(aws, name, data)));
}

fn create_managed_group(aws: &Aws, name: &str, ami_type: AmiTypes, data: RequestLaunchTemplateDataBuilder) {
    let managed = aws.eks.create_nodegroup().cluster_name("sandbox").nodegroup_name(name).ami_type(ami_type);
    let managed = managed.tags(format!("{TEMPLATE}/resources/example.com/licence"), "3");
    block_on(managed.node_role("arn:aws:iam::123456789012:role/nodes").subnets("private").send()).unwrap();
    aws.custom_group(name, |group| {
        group
            .launch_template(launch_template(aws, name, data))
            .tags(tag("eks:cluster-name", "sandbox"))
            .tags(tag("eks:nodegroup-name", name))
    });
}

fn disk(device: &str, gib: i32) -> LaunchTemplateBlockDeviceMappingRequest {
    let volume = LaunchTemplateEbsBlockDeviceRequest::builder().volume_size(gib).build();
    LaunchTemplateBlockDeviceMappingRequest::builder().device_name(device).ebs(volume).build()
}

#[test]
fn a_launch_templates_cores_interfaces_and_market_are_read() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    let one_thread = LaunchTemplateCpuOptionsRequest::builder().core_count(2).threads_per_core(1).build();
    create_group(aws, "cores", machine("m5.xlarge").cpu_options(one_thread));
    let efa = LaunchTemplateInstanceNetworkInterfaceSpecificationRequest::builder()
        .device_index(0)
        .interface_type("efa");
    create_group(aws, "fabric", machine("c5n.18xlarge").network_interfaces(efa.build()));
    create_group(aws, "neuron", machine("inf2.xlarge"));
    let spot = LaunchTemplateInstanceMarketOptionsRequest::builder().market_type(MarketType::Spot).build();
    create_group(aws, "spot", machine("m5.large").instance_market_options(spot));
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[
        group("cores", ""),
        group("fabric", ""),
        group("neuron", ""),
        group("spot", "minSize: 1"),
    ]);
    await_shape(&sandbox, "cores", |shape| shape["allocatable"]["cpu"] == "1930m");
    sandbox.apply(&[group("cores", "minSize: 1")]);

    await_shape(&sandbox, "fabric", |shape| shape["allocatable"]["vpc.amazonaws.com/efa"] == "1");
    let neuron = await_shape(&sandbox, "neuron", |_| true)["allocatable"].clone();
    assert_eq!([&neuron["aws.amazon.com/neuron"], &neuron["aws.amazon.com/neuroncore"]], ["1", "2"]);
    // A Node can register before the next read of AWS shows which group it is in.
    let nodes = eventually(
        "both have a node",
        || sandbox.server.items("get nodes"),
        |nodes| nodes.iter().map(|node| &node["group"]).eq(["cores", "spot"]),
    );
    assert_eq!([&nodes[0]["market"], &nodes[1]["market"]], ["on-demand", "spot"]);
}

#[test]
fn a_managed_groups_image_and_own_tags_are_read_and_a_linux_pod_buys_no_windows_node() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    aws.create_managed_groups(&[], "m5.large");
    create_managed_group(aws, "windows", AmiTypes::WindowsCore2022X8664, machine("m5.large"));
    let disks = machine("m5.large")
        .set_block_device_mappings(Some(vec![disk("/dev/xvda", 10), disk("/dev/xvdb", 200)]));
    create_managed_group(aws, "rocket", AmiTypes::BottlerocketX8664, disks);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("windows", "pricePerHour: 0.01"), group("rocket", "")]);

    await_shape(&sandbox, "windows", |shape| shape["labels"]["kubernetes.io/os"] == "windows");
    let rocket = await_shape(&sandbox, "rocket", |_| true)["allocatable"].clone();
    assert_eq!([&rocket["ephemeral-storage"], &rocket["example.com/licence"]], ["179Gi", "3"]);
    sandbox.kubernetes.create(pod(
        "default",
        "web",
        "1",
        json!({"nodeSelector": {"kubernetes.io/os": "linux"}}),
    ));
    sandbox.await_decision("ScaleUp", "");
    eventually("a node is asked for", || aws.proxy.resizes("rocket"), |sizes| *sizes == [1]);
    assert_eq!(aws.proxy.resizes("windows"), [0u32; 0]);
}

#[test]
fn an_image_that_could_not_be_described_is_asked_about_again() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    create_group(aws, "main", machine("m5.large"));
    aws.proxy.faults.lock().always.insert("DescribeImages".into(), Fault::Refuse);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", "")]);
    await_shape(&sandbox, "main", |shape| shape["labels"]["kubernetes.io/os"] == "linux");

    let image = "<item><name>Windows_Server-2022-English-Core-EKS_Optimized-1.33</name></item>";
    let answer = format!("<DescribeImagesResponse><imagesSet>{image}</imagesSet></DescribeImagesResponse>");
    aws.proxy.faults.lock().always.insert("DescribeImages".into(), Fault::Answer(answer));
    await_shape(&sandbox, "main", |shape| shape["labels"]["kubernetes.io/os"] == "windows");
}

#[test]
fn an_old_activity_in_progress_hides_no_failure() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    aws.create_group("main", "m5.large");
    let activity = |start: jiff::Timestamp, status: &str| {
        format!(
            "<member><Description>Launching a new EC2 instance</Description><StartTime>{start}</StartTime>\
             <StatusCode>{status}</StatusCode><StatusMessage>InsufficientInstanceCapacity</StatusMessage></member>"
        )
    };
    let (now, hour) = (jiff::Timestamp::now(), jiff::SignedDuration::from_hours(1));
    let activities = activity(now - hour, "MidLifecycleAction") + &activity(now + hour, "Failed");
    let answer = |action: &str, result: &str| {
        let xml = format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>");
        aws.proxy.faults.lock().always.insert(action.into(), Fault::Answer(xml));
    };
    answer("DescribeScalingActivities", &format!("<Activities>{activities}</Activities>"));
    answer("SetDesiredCapacity", "");
    aws.proxy.faults.lock().rewrites.push(("<DesiredCapacity>0<".into(), "<DesiredCapacity>1<".into()));
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", "")]);
    sandbox.kubernetes.create(pod("default", "web", "1", on("main")));
    sandbox.await_decision("BackOff", "InsufficientInstanceCapacity");
}
