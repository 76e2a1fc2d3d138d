//! What messages on the interruption queue say, and what comes of them.

use serde_json::{Value as Json, json};
use slipway_core::autoscale::Outcome;
use slipway_core::cloud::{LaunchFailure, Market, Message};
use slipway_core::decision::Action;
use slipway_core::ids::ScalingGroupName;
use slipway_core::interruption::{Kind, Unreadable, read_message};
use slipway_core::taint::{Taint, TaintEffect};
use slipway_core::time::{Timestamp, elapsed};

use crate::rig::{Rig, decisions, drained, resizes};
use crate::world::needs;

fn event(source: &str, kind: &str, detail: Json) -> Json {
    json!({"source": source, "detail-type": kind, "time": "1970-01-01T00:00:00Z", "detail": detail})
}

fn warning(instance: &str) -> Json {
    event("aws.ec2", "EC2 Spot Instance Interruption Warning", json!({"instance-id": instance}))
}

/// Each notice's instance and kind, and its deadline in seconds. It is read a minute after it was sent.
fn read(message: &Json) -> Vec<(String, Kind, Option<u64>)> {
    let notices = read_message(&message.to_string(), "1970-01-01T00:01:00Z".parse().unwrap()).unwrap();
    let seconds = |at| elapsed(Timestamp::default(), at).as_secs();
    notices.into_iter().map(|notice| (notice.instance, notice.kind, notice.deadline.map(seconds))).collect()
}

#[test]
fn each_kind_of_message_names_its_instances_and_their_deadline() {
    let state = |state| {
        event(
            "aws.ec2",
            "EC2 Instance State-change Notification",
            json!({"instance-id": "i-1", "state": state}),
        )
    };
    let action = json!({
        "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
        "LifecycleHookName": "drain",
        "EC2InstanceId": "i-1",
        "Time": "1970-01-01T00:00:00.000Z",
    });
    let maintenance = json!({
        "service": "EC2",
        "eventTypeCategory": "scheduledChange",
        "startTime": "Thu, 01 Jan 1970 02:00:00 GMT",
        "affectedEntities": [{"entityValue": "i-1"}],
    });
    for (message, kind, deadline) in [
        (warning("i-1"), Kind::SpotWarning, Some(120)),
        (
            json!({"Type": "Notification", "Message": warning("i-1").to_string()}),
            Kind::SpotWarning,
            Some(120),
        ),
        (
            event("aws.ec2", "EC2 Instance Rebalance Recommendation", json!({"instance-id": "i-1"})),
            Kind::Rebalance,
            None,
        ),
        (state("stopping"), Kind::StateChange, Some(0)),
        (event("aws.health", "AWS Health Event", maintenance), Kind::Maintenance, Some(7200)),
        (
            event("aws.autoscaling", "EC2 Instance-terminate Lifecycle Action", action.clone()),
            Kind::LifecycleHook,
            Some(300),
        ),
        (action, Kind::LifecycleHook, Some(300)),
    ] {
        assert_eq!(read(&message), [("i-1".to_owned(), kind, deadline)], "{message}");
    }
    for harmless in [
        state("running"),
        event(
            "aws.health",
            "AWS Health Event",
            json!({"service": "RDS", "affectedEntities": [{"entityValue": "i-1"}]}),
        ),
        event("my.app", "EC2 Spot Instance Interruption Warning", json!({"instance-id": "i-1"})),
        json!({"Event": "autoscaling:TEST_NOTIFICATION"}),
        json!([1, 2]),
    ] {
        assert_eq!(read(&harmless), [], "{harmless}");
    }
}

#[test]
fn an_unreadable_message_says_what_is_wrong_with_it() {
    let read = |body: &str| read_message(body, Timestamp::default()).unwrap_err();
    assert!(matches!(read("{"), Unreadable::NotJson(_)));
    assert!(matches!(read(&"[".repeat(100_000)), Unreadable::NotJson(_)));
    let nameless = event("aws.ec2", "EC2 Spot Instance Interruption Warning", json!({"instance-id": 7}));
    assert_eq!(read(&nameless.to_string()), Unreadable::Lacks("instance-id"));
}

/// A full node of the group `main`.
fn busy() -> (Rig, String) {
    let (mut rig, mut nodes) = Rig::new(1, "pricePerHour: 1", "");
    rig.world.pods("web", 1, needs(3000, 64), Some(&nodes[0]));
    rig.step();
    (rig, nodes.remove(0))
}

fn receive(rig: &mut Rig, message: &Json) {
    rig.settle(Outcome::Received(Ok(vec![Message::new(message.to_string(), "receipt".into())])));
}

#[test]
fn a_warning_buys_one_node_however_often_it_comes() {
    let (mut rig, node) = busy();
    for expected in [1, 0, 0] {
        receive(&mut rig, &warning(&node));
        assert_eq!(rig.buy(), expected);
    }
}

#[test]
fn a_warning_for_a_dead_instance_spares_the_one_that_has_its_node_name_now() {
    let (mut rig, node) = busy();
    rig.world.cloud("main").instances[0].id = "i-new".into();
    rig.world.node(&node).instance = Some("i-new".into());
    rig.poll();
    receive(&mut rig, &warning(&node));
    let round = rig.step();
    assert_eq!((drained(&round).len(), resizes(round).len()), (0, 0));
}

#[test]
fn a_pod_that_cannot_be_evicted_in_time_gets_a_note_and_then_an_alert() {
    let (mut rig, node) = busy();
    rig.world.annotate("web", "karpenter.sh/do-not-disrupt", "true");
    receive(&mut rig, &warning(&node));
    assert!(rig.notes().contains("that cannot be evicted: default/web"), "{}", rig.notes());
    assert_eq!(rig.alerts(), "");
    let round = rig.step();
    assert!(round.plans.down.remarks[node.as_str()].text.contains(", and ends at "));
    rig.world.pass(110);
    assert!(rig.alerts().contains("that cannot be evicted: default/web"), "{}", rig.alerts());
}

#[test]
fn the_termination_handlers_taint_is_recorded_once() {
    let (mut rig, node) = busy();
    let taint = Taint::new("aws-node-termination-handler/spot-itn", "event", TaintEffect::NoSchedule);
    rig.world.node(&node).taints.push(taint);
    for expected in [1, 0] {
        assert_eq!(decisions(&rig.step(), Action::Interrupt).len(), expected);
        rig.world.pass(1);
    }
}

#[test]
fn the_termination_handlers_taint_buys_a_node_and_leaves_the_drain_to_the_handler() {
    let (mut rig, node) = busy();
    let taint = Taint::new("aws-node-termination-handler/spot-itn", "event", TaintEffect::NoSchedule);
    rig.world.node(&node).taints.push(taint);
    assert_eq!(rig.buy(), 1);
    rig.deliver(|_| {});
    assert!(!drained(&rig.step()).contains(&node));
}

/// The group that is asked next, once the cheapest of two Spot groups and one on demand has failed so.
fn fallback_after(message: &str) -> (String, String) {
    let (mut rig, _) = Rig::new(0, "pricePerHour: 0.1", "");
    rig.world.group("other-spot", 4, 16, "pricePerHour: 0.2");
    rig.world.group("on-demand", 4, 16, "pricePerHour: 0.5");
    for group in ["main", "other-spot"] {
        rig.world.launch_of(group).market = Some(Market::Spot);
    }
    rig.poll_all(Vec::new());
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    let failure = LaunchFailure { at: rig.world.now, message: message.into() };
    rig.poll_all(vec![(ScalingGroupName::new("main"), failure)]);
    let round = rig.step();
    (round.plans.up.growth.keys().cloned().collect(), rig.alerts())
}

#[test]
fn a_spot_quota_bars_the_market_and_a_mistake_in_a_template_only_its_group() {
    assert_eq!(
        fallback_after("Max spot instance count exceeded. Launching EC2 instance failed.").0,
        "on-demand"
    );
    let (group, alerts) =
        fallback_after("InvalidParameterValue: 'spot-instances-request' is not a valid type");
    assert_eq!(group, "other-spot");
    assert!(alerts.contains("InvalidParameterValue"), "{alerts}");
}
