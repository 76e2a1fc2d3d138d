//! What an operator is told when a pod or a group is stuck.

use std::sync::Arc;

use slipway_core::autoscale::list_nodes;
use slipway_core::cloud::Market;
use slipway_core::cluster::{Condition, Needs, Pod};
use slipway_core::taint::{Taint, TaintEffect};

use crate::rig::Rig;
use crate::world::{needs, needs_label};

fn full_group(more: &str) -> Rig {
    let (mut rig, nodes) = Rig::new(1, &format!("maxSize: 1, {more}"), "");
    rig.world.pods("first", 1, needs(3000, 64), Some(&nodes[0]));
    rig
}

#[test]
fn a_pod_is_named_after_a_minute_with_the_reason_of_the_group_that_it_fits() {
    let mut rig = full_group("");
    rig.world.pods("checkout", 1, needs(3000, 64), None);
    assert_eq!(rig.alerts(), "");
    assert!(rig.notes().contains("is at its maximum size"));
    rig.world.now = rig.step().wake.0.unwrap();
    assert_eq!(rig.world.now.as_second(), 60);
    assert_eq!(
        rig.alerts(),
        "pod/default/checkout-00003: has waited over a minute with no node coming: it fits the group main, but it \
         is at its maximum size\n"
    );
}

#[test]
fn of_several_groups_the_nearest_gives_the_reason() {
    let mut rig = full_group("");
    rig.world.group("another", 64, 256, "");
    rig.world.pods("web", 1, needs_label("node.kubernetes.io/instance-type", "main"), None);
    assert_eq!(
        &**rig.world.plan().0.causes.values().next().unwrap(),
        "it fits the group main, but it is at its maximum size"
    );
}

#[test]
fn fifty_pods_are_named_and_the_rest_counted() {
    let mut rig = full_group("");
    rig.world.pods("web", 53, needs(3000, 64), None);
    rig.world.pass(60);
    let alerts = rig.alerts();
    assert_eq!(alerts.lines().count(), 51);
    assert!(alerts.ends_with("cluster: has no node coming for 3 further pods\n"));
}

#[test]
fn a_pod_is_not_stuck_while_a_node_is_coming_or_a_group_in_dry_run_would_take_it() {
    for group in ["", "dryRun: true"] {
        let (mut rig, _) = Rig::new(0, group, "");
        rig.world.pods("web", 1, needs(3000, 64), None);
        rig.buy();
        rig.world.pass(300);
        assert_eq!(rig.alerts(), "", "{group}");
    }
}

#[test]
fn a_pod_that_calls_for_no_node_is_told_its_own_reason() {
    type Change = fn(&mut Pod);
    let cases: [(Change, &str); 4] = [
        (|pod| pod.scheduler = "fargate-scheduler".into(), "it runs on Fargate"),
        (
            |pod| pod.needs = Arc::new(Needs { priority: -11, ..needs(1, 1) }),
            "its priority of -11 is below priorityCutoff (-10)",
        ),
        (
            |pod| pod.scheduling_gates = vec!["example.com/queue".into()],
            "it has the scheduling gate example.com/queue",
        ),
        (|pod| pod.unschedulable = false, "no scheduler has refused it"),
    ];
    for (change, reason) in cases {
        let (mut rig, _) = Rig::new(0, "", "");
        rig.world.pods("web", 1, needs(3000, 64), None);
        rig.world.edit_pods("web", change);
        assert_eq!(rig.buy(), 0);
        assert_eq!(rig.explain_pod("web"), format!("The pod calls for no new node: {reason}."));
    }
}

#[test]
fn a_node_that_stays_unready_is_reported() {
    let (mut rig, nodes) = Rig::new(1, "", "");
    rig.step();
    rig.world.node(&nodes[0]).ready = false;
    assert_eq!(rig.alerts(), "");
    rig.world.pass(60);
    assert_eq!(rig.alerts(), format!("nodegroup/main: is short of ready nodes: {} is not ready\n", nodes[0]));
}

#[test]
fn a_node_is_found_by_its_instance_or_short_name_and_its_start_up_taint_is_named() {
    let (mut rig, nodes) = Rig::new(1, "", "");
    let mut node = Arc::unwrap_or_clone(rig.world.cluster.nodes.remove(nodes[0].as_str()).unwrap());
    node.name = "ip-10-0-0-1.ec2.internal".into();
    node.taints.push(Taint::new("node.cilium.io/agent-not-ready", "", TaintEffect::NoSchedule));
    rig.world.cluster.nodes.insert(node.name.clone(), Arc::new(node));
    for name in [nodes[0].as_str(), "ip-10-0-0-1"] {
        assert_eq!(
            rig.explain_node(name),
            "ip-10-0-0-1.ec2.internal stays: it is still starting; it has the start-up taint \
             node.cilium.io/agent-not-ready:NoSchedule."
        );
    }
}

#[test]
fn the_list_of_nodes_has_each_ones_market_price_requests_verdict_and_reason() {
    let mut rig = full_group("pricePerHour: 0.25");
    rig.world.launch_of("main").market = Some(Market::OnDemand);
    let spot = rig.deliver(|node| {
        node.labels.insert("eks.amazonaws.com/capacityType".into(), "SPOT".into());
        node.conditions.insert(slipway_core::canary::condition_type("dns"), Condition::default());
    });
    let nodes = list_nodes(&rig.step().plans, &rig.world.cluster, rig.world.now);
    let [first, second] = &nodes[..] else { panic!("{nodes:?}") };
    assert_eq!(
        (first.market, first.price.map(|price| price.per_hour), first.requested.cpu),
        (Some(Market::OnDemand), Some(0.25), 3000)
    );
    assert_eq!(
        (first.state, first.reason.as_str()),
        ("Busy", "75% of it is requested, which is not below 50%")
    );
    assert_eq!((&second.name, second.market, second.canaries["dns"]), (&spot, Some(Market::Spot), false));
}

#[test]
fn of_groups_that_are_too_small_the_one_that_lacks_least_gives_the_reason() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.group("medium", 16, 64, "");
    rig.world.group("tiny", 2, 8, "");
    rig.world.pods("huge", 1, needs(500_000, 64), None);
    let causes = rig.world.plan().0.causes;
    let cause = causes.values().next().unwrap();
    assert!(cause.contains("the nearest is medium"), "{cause}");
}

#[test]
fn a_note_names_the_groups_that_are_in_dry_run() {
    for (group, settings, is_noted) in
        [("dryRun: true", "", true), ("", "dryRun: true", true), ("", "", false)]
    {
        let (mut rig, _) = Rig::new(1, group, settings);
        let note = "is in dry run for main, and only records what it would do";
        assert_eq!(rig.notes().contains(note), is_noted);
        assert_eq!(rig.alerts(), "");
    }
}

#[test]
fn of_groups_that_a_pod_does_not_select_the_one_that_lacks_fewest_labels_gives_the_reason() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.launch_of("main").labels.insert("pool".into(), "main".into());
    rig.world.group("another", 4, 16, "");
    let mut selecting = needs_label("pool", "main");
    selecting.node_selector.insert("team".into(), "ml".into());
    rig.world.pods("web", 1, selecting, None);
    let causes = rig.world.plan().0.causes;
    let cause = causes.values().next().unwrap();
    assert!(cause.contains("the nearest is main") && cause.contains("team=ml"), "{cause}");
}

#[test]
fn a_start_up_taint_that_is_never_lifted_is_named_everywhere() {
    const TAINT: &str = "node.cilium.io/agent-not-ready";
    let (mut rig, _) = Rig::new(0, "", "scaleUp: {maxNodeProvisionTime: 20s}");
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    let node = rig.deliver(|node| node.taints.push(Taint::new(TAINT, "", TaintEffect::NoSchedule)));
    rig.step();
    rig.world.pass(61);
    let alerts = rig.alerts();
    for start in ["does not grow", "is short of ready nodes", "has waited over a minute"] {
        assert!(alerts.lines().any(|line| line.contains(start) && line.contains(TAINT)), "{start}: {alerts}");
    }
    assert!(rig.explain_node(&node).contains(TAINT));

    rig.world.node(&node).taints.clear();
    assert!(!rig.alerts().contains("is short of ready nodes"));
}

#[test]
fn an_unneeded_node_that_can_take_no_pod_is_told_apart() {
    let (mut rig, nodes) = Rig::new(2, "", "");
    rig.step();
    rig.world.node(&nodes[0]).cordoned = true;
    let pressure = Taint::new("node.kubernetes.io/disk-pressure", "", TaintEffect::NoSchedule);
    rig.world.node(&nodes[1]).taints.push(pressure);
    assert!(rig.explain_node(&nodes[0]).ends_with("; it is cordoned."));
    assert!(rig.explain_node(&nodes[1]).contains("; it has the taint node.kubernetes.io/disk-pressure"));
}

#[test]
fn a_pod_that_a_ready_new_node_has_not_taken_is_told_what_the_scheduler_said() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    rig.deliver(|_| ());
    rig.world.edit_pods("web", |pod| pod.scheduler_message = Some("no free storage".into()));
    let answer = rig.explain_pod("web");
    assert!(answer.contains("has just started") && answer.ends_with("no free storage"), "{answer}");
}

#[test]
fn a_missing_claim_is_not_laid_to_a_group() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("db", 1, needs(100, 64), None);
    rig.world.edit_pods("db", |pod| pod.claims = ["default/data".into()].into());
    assert!(rig.explain_pod("db").starts_with("No node or group can take the pod: the claim default/data"));
}
