//! Fleets and nominations, on a real control plane and through the fault proxy.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::fault_proxy::Fault;
use slipway_integration::fleet_model::{market_of, types_of};
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, name, spec};
use slipway_integration::{Sandbox, eventually, until};

use crate::scale_up::group;

const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";

/// The group `main`, whose template launches a t3.micro and whose fleet has three other types.
fn with_fleet(markets: &str) -> Sandbox {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group_in_subnet("main", "t3.micro");
    let types =
        "{key: node.kubernetes.io/instance-type, operator: In, values: [c5.large, m5.large, m5.2xlarge]}";
    let prices = "onDemand: {c5.large: 0.085, m5.large: 0.096, m5.2xlarge: 0.4}, \
                  spot: {c5.large: 0.03, m5.large: 0.04, m5.2xlarge: 0.2}";
    sandbox.server.apply(&[
        group("main", &format!("fleet: {{requirements: [{types}], markets: [{markets}]}}")),
        spec("Autoscaler", "default", &format!("pricing: {{{prices}}}")),
    ]);
    sandbox
}

fn labels_of_node(sandbox: &Sandbox, pod: &Json) -> Json {
    let labels = || {
        sandbox.kubernetes.get("Node", pod["spec"]["nodeName"].as_str().unwrap())["metadata"]["labels"]
            .clone()
    };
    eventually("the node is labelled", labels, |labels| labels[CAPACITY_TYPE].is_string())
}

fn await_exactly(sandbox: &Sandbox, count: usize) {
    let aws = sandbox.aws();
    until("all are attached", || aws.instances("main").len() == count);
    assert_eq!((aws.running_instances().len(), aws.desired("main")), (count, count as i32));
}

#[test]
fn each_pod_gets_its_own_type_from_the_groups_template_and_the_instance_joins_the_group() {
    let sandbox = with_fleet("on-demand");
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let _agent = sandbox.agent("autoscaler", "");
    kubernetes.create(deployment("default", "large", 1, "7", json!({})));
    let large = kubernetes.await_running("large", 1);
    let of_family = json!({"nodeSelector": {"karpenter.k8s.aws/instance-family": "m5"}});
    kubernetes.create(deployment("default", "choosy", 1, "1500m", of_family));
    let choosy = kubernetes.await_running("choosy", 1);
    for (pod, instance_type) in [(&large[0], "m5.2xlarge"), (&choosy[0], "m5.large")] {
        let labels = labels_of_node(&sandbox, pod);
        assert_eq!(labels["node.kubernetes.io/instance-type"], instance_type);
        assert_eq!(labels[CAPACITY_TYPE], "on-demand");
    }
    await_exactly(&sandbox, 2);

    let call = &aws.proxy.calls("CreateFleet")[0];
    assert_eq!((call["Type"].as_str(), types_of(call)), ("instant", vec!["m5.2xlarge"]));
    assert_eq!(call["LaunchTemplateConfigs.1.LaunchTemplateSpecification.Version"], "1");
    assert!(call["LaunchTemplateConfigs.1.Overrides.1.SubnetId"].starts_with("subnet-"));
    let values: Vec<_> = call.values().map(String::as_str).collect();
    assert!(
        values.contains(&"team") && values.contains(&"slipway:attach-to") && !values.contains(&"private")
    );
    assert!(aws.proxy.calls("SetDesiredCapacity").is_empty());
    let is_protected =
        |instance: &aws_sdk_autoscaling::types::Instance| instance.protected_from_scale_in == Some(true);
    until("they are protected", || aws.group("main").instances().iter().all(is_protected));
    let tags = || {
        Vec::from_iter(
            aws.running_instances().iter().flat_map(|it| it.tags()).map(|tag| tag.key.clone().unwrap()),
        )
    };
    eventually("the tag is taken off", tags, |keys| keys.iter().all(|key| key != "slipway:attach-to"));
    sandbox.await_output("get nodegroups main -o json", "\"offerings\": 3");
    sandbox.await_output("status", "is in order");

    sandbox.apply(&[spec("Autoscaler", "default", "scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}")]);
    kubernetes.delete("Deployment", "default/large");
    await_exactly(&sandbox, 1);
}

#[test]
fn a_lost_reply_and_a_leader_that_dies_before_it_attaches_double_and_leak_nothing() {
    let sandbox = with_fleet("on-demand");
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.proxy.fail_next("CreateFleet", &[Fault::LoseReply, Fault::Throttle]);
    aws.proxy.faults.lock().always.insert("AttachInstances".into(), Fault::Hang);
    let agent = sandbox.agent("autoscaler", "");
    kubernetes.create(deployment("default", "web", 1, "1500m", json!({})));
    until("it tries to attach", || !aws.proxy.calls("AttachInstances").is_empty());
    agent.process.stop(Signal::SIGKILL);
    aws.proxy.faults.lock().always.clear();

    let _agent = sandbox.agent("autoscaler", "");
    kubernetes.await_running("web", 1);
    await_exactly(&sandbox, 1);
    let calls = aws.proxy.calls("CreateFleet");
    assert!(calls.len() >= 2 && calls.iter().all(|call| *call == calls[0]), "{calls:?}");
}

#[test]
fn spot_takes_an_alternative_and_over_its_quota_gives_way_to_on_demand() {
    let sandbox = with_fleet("spot, on-demand");
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.proxy.faults.lock().fleets.sold_out.insert("spot c5.large".into());
    let _agent = sandbox.agent("autoscaler", "");
    kubernetes.create(deployment("default", "first", 1, "1500m", json!({})));
    let labels = labels_of_node(&sandbox, &kubernetes.await_running("first", 1)[0]);
    assert_eq!(labels["node.kubernetes.io/instance-type"], "m5.large");
    let call = &aws.proxy.calls("CreateFleet")[0];
    assert_eq!((market_of(call), types_of(call)), ("spot", vec!["c5.large", "m5.large"]));
    assert_eq!(call["SpotOptions.AllocationStrategy"], "price-capacity-optimized");

    aws.proxy.faults.lock().fleets.is_spot_quota_reached = true;
    aws.proxy.faults.lock().fleets.sold_out.insert("on-demand c5.large".into());
    kubernetes.create(deployment("default", "second", 1, "1500m", json!({})));
    kubernetes.await_running("second", 1);
    let calls = aws.proxy.calls("CreateFleet");
    let asked: Vec<_> = calls[1..].iter().map(|call| (market_of(call), types_of(call)[0])).collect();
    assert_eq!(asked, [("spot", "c5.large"), ("on-demand", "c5.large"), ("on-demand", "m5.large")]);
    await_exactly(&sandbox, 2);
    sandbox.await_output("status", "MaxSpotInstanceCountExceeded");
}

/// Left to itself the scheduler would put the small pods, which are older, on every node.
#[test]
fn the_scheduler_follows_a_tight_plan_by_its_nominations() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("main", "m5.xlarge");
    let booting = json!({"spec": {"taints": [{"key": "example.com/booting", "effect": "NoSchedule"}]}});
    sandbox.machines.set_boot("main", Boot { node: booting, ..Boot::default() });
    sandbox.server.apply(&[
        group("main", ""),
        spec("Autoscaler", "default", "scaleUp: {startupTaints: [example.com/booting]}"),
    ]);
    let is_refused = |pod: &Json| pod["status"]["conditions"][0]["reason"] == "Unschedulable";
    for (app, count, cpu) in [("small", 6, "1200m"), ("large", 4, "3500m")] {
        kubernetes.create(deployment("default", app, count, cpu, json!({})));
        kubernetes.await_pods(app, count as usize, is_refused);
    }
    let _agent = sandbox.agent("autoscaler", "");
    until("the nodes have registered", || kubernetes.list("Node", "", "group=main").len() == 6);
    let nominated = kubernetes.await_pods("large", 4, |pod| pod["status"]["nominatedNodeName"].is_string());
    let nodes: BTreeSet<_> =
        nominated.iter().map(|pod| pod["status"]["nominatedNodeName"].as_str()).collect();
    assert_eq!(nodes.len(), 4);

    // The nodes must open together. The first would have the scheduler retry every pod, and it may drop the
    // nomination of one whose node is still tainted.
    kubernetes.stop_scheduler("default-scheduler");
    for node in kubernetes.list("Node", "", "group=main") {
        kubernetes.try_merge("Node", name(&node), json!({"spec": {"taints": null}})).unwrap();
    }
    kubernetes.start_scheduler("default-scheduler", json!({}));
    kubernetes.await_running("small", 6);
    kubernetes.await_running("large", 4);
    assert_eq!(aws.proxy.resizes("main"), [6]);
}
