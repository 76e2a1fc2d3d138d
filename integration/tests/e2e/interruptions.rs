//! The interruption queue, as its CloudFormation template makes it.

use serde_json::json;
use slipway_integration::fault_proxy::Fault;
use slipway_integration::objects::{deployment, spec};
use slipway_integration::{Sandbox, until};

use crate::scale_up::group;

#[test]
fn each_rule_of_the_template_leads_to_a_new_node_and_a_drain_and_noise_does_no_harm() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("main", "m5.xlarge");
    let queue = aws.deploy_interruption_queue();
    let completed =
        "<CompleteLifecycleActionResponse><CompleteLifecycleActionResult/></CompleteLifecycleActionResponse>";
    aws.proxy.faults.lock().always.insert("CompleteLifecycleAction".into(), Fault::Answer(completed.into()));
    let _agent = sandbox.agent("autoscaler", &format!("--interruption-queue {queue}"));
    let frozen = "drain: {settleTime: 200ms}, disruption: {budgets: [{nodes: 0}]}";
    sandbox.apply(&[group("main", "pricePerHour: 1"), spec("Autoscaler", "default", frozen)]);
    kubernetes.create(deployment("default", "web", 1, "3", json!({})));
    let host = || kubernetes.await_running("web", 1)[0]["spec"]["nodeName"].as_str().unwrap().to_owned();

    let first = host();
    for noise in
        ["not JSON", "{}", r#"{"source": "aws.ec2", "detail-type": "EC2 Instance Rebalance Recommendation"}"#]
    {
        aws.enqueue(&queue, noise);
    }
    aws.warn_of_interruption(&first);
    aws.warn_of_interruption(&first);
    until("the warned node has gone", || kubernetes.get("Node", &first).is_null());
    sandbox.await_decision("Interrupt", "Spot interruption warning");
    until("the queue is empty", || aws.queue_length(&queue) == 0);

    let second = host();
    let affected = json!([{"entityValue": second}]);
    let maintenance =
        json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "affectedEntities": affected});
    aws.emit("aws.health", "AWS Health Event", maintenance);
    until("the node with maintenance has gone", || kubernetes.get("Node", &second).is_null());

    let third = host();
    aws.emit(
        "aws.ec2",
        "EC2 Instance State-change Notification",
        json!({"instance-id": third, "state": "stopping"}),
    );
    until("the stopping node has gone", || kubernetes.get("Node", &third).is_null());
    assert_eq!((aws.proxy.resizes("main"), sandbox.machines.killed()), (vec![1, 2, 2, 2], vec![]));

    let fourth = host();
    for hook in ["someone-elses", "slipway"] {
        let action = json!({
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
            "LifecycleHookName": hook,
            "LifecycleActionToken": "token",
            "AutoScalingGroupName": "main",
            "EC2InstanceId": fourth,
        });
        aws.emit("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action", action);
    }
    until("the hook is completed", || !aws.proxy.calls("CompleteLifecycleAction").is_empty());
    assert_ne!(host(), fourth);
    for call in aws.proxy.calls("CompleteLifecycleAction") {
        assert_eq!([&call["LifecycleHookName"], &call["LifecycleActionResult"]], ["slipway", "CONTINUE"]);
    }
}
