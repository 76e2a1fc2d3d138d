//! Nodes that were bought and turn out to be of no use.

use slipway_core::cluster::Node;
use slipway_core::decision::Action;
use slipway_core::taint::{Taint, TaintEffect};

use crate::rig::{Rig, decisions};
use crate::world::needs;

fn under_pressure(node: &mut Node) {
    node.taints.push(Taint::new("node.kubernetes.io/disk-pressure", "", TaintEffect::NoSchedule));
}

/// One pod has bought useless nodes for as long as it could.
fn after_duds(spoil: fn(&mut Node)) -> (Rig, Vec<String>) {
    let (mut rig, mut nodes) = Rig::new(0, "", "scaleDown: {enabled: false}");
    rig.world.pods("web", 1, needs(3000, 64), None);
    while rig.buy() > 0 && nodes.len() < 10 {
        rig.world.pass(60);
        nodes.push(rig.deliver(spoil));
    }
    (rig, nodes)
}

#[test]
fn the_third_useless_node_backs_its_group_off_with_the_cause() {
    let (mut rig, nodes) = after_duds(under_pressure);
    assert_eq!(nodes.len(), 3);
    let alerts = rig.alerts();
    assert!(
        alerts.contains("3 new nodes in a row were of no use") && alerts.contains("disk-pressure"),
        "{alerts}"
    );
    assert_eq!(after_duds(|node| node.cordoned = true).1.len(), 3);
}

#[test]
fn a_useless_node_is_recorded_once() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 1, needs(3000, 64), None);
    rig.buy();
    rig.deliver(under_pressure);
    assert_eq!([rig.step(), rig.step()].map(|round| decisions(&round, Action::Mispredict).len()), [1, 0]);
}

#[test]
fn after_the_back_off_one_node_is_tried_and_its_success_lets_the_group_grow_freely() {
    let (mut rig, _) = after_duds(under_pressure);
    rig.world.pods("more", 4, needs(3000, 64), None);
    rig.world.pass(300);
    assert_eq!([rig.buy(), rig.buy()], [1, 0]);
    rig.deliver(|_| ());
    rig.world.schedule();
    assert_eq!(rig.buy(), 4);
}

#[test]
fn a_node_that_recovers_ends_the_back_off() {
    let (mut rig, nodes) = after_duds(under_pressure);
    rig.world.node(&nodes[2]).taints.clear();
    rig.world.schedule();
    assert_eq!(rig.alerts(), "");
}

#[test]
fn forget_and_a_new_template_end_the_back_off() {
    let (mut rig, _) = after_duds(under_pressure);
    rig.forget();
    assert_eq!(rig.buy(), 1);
    let (mut rig, _) = after_duds(under_pressure);
    rig.world.launch_of("main").fingerprint = "mended".into();
    assert_eq!(rig.buy(), 1);
}

#[test]
fn a_few_bad_nodes_among_good_ones_are_replaced_at_once() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 10, needs(3000, 64), None);
    assert_eq!(rig.buy(), 10);
    for _ in 0..6 {
        rig.deliver(|_| ());
    }
    rig.world.schedule();
    rig.step();
    for _ in 0..4 {
        rig.deliver(under_pressure);
    }
    assert_eq!(rig.buy(), 4);
}

#[test]
fn a_fault_that_shows_while_the_node_starts_buys_no_other_until_it_has_been_judged() {
    let faults: [fn(&mut Node); 3] = [
        under_pressure,
        |node| node.cordoned = true,
        |node| node.taints.push(Taint::new("dedicated", "", TaintEffect::NoSchedule)),
    ];
    for spoil in faults {
        let (mut rig, _) = Rig::new(0, "", "");
        rig.world.pods("web", 1, needs(3000, 64), None);
        assert_eq!(rig.buy(), 1);
        let node = rig.deliver(spoil);
        rig.world.node(&node).ready = false;
        assert_eq!(rig.buy(), 0);
    }
}

#[test]
fn a_node_that_corrects_its_shape_against_the_pod_that_it_was_bought_for_is_recorded_once() {
    type Fault = fn(&mut Node);
    let faults: [(Fault, &str); 2] = [
        (|node| node.allocatable.cpu = 2000, "cpu"),
        (|node| node.taints.push(Taint::new("dedicated", "", TaintEffect::NoSchedule)), "dedicated"),
    ];
    for (spoil, cause) in faults {
        let (mut rig, _) = Rig::new(0, "", "");
        rig.world.pods("web", 1, needs(3000, 64), None);
        assert_eq!(rig.buy(), 1);
        rig.deliver(spoil);
        let round = rig.step();
        let recorded = decisions(&round, Action::Mispredict);
        assert_eq!(recorded.len(), 1, "{cause}");
        assert!(recorded[0].reason.contains(cause), "{}", recorded[0].reason);
        assert!(decisions(&rig.step(), Action::Mispredict).is_empty());
    }
}
