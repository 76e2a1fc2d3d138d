//! Pods that the scheduler keeps refusing although `fit` finds room.

use slipway_core::cluster::{Needs, Spread, ZONE_LABEL};
use slipway_core::decision::Action;

use crate::rig::{Rig, decisions};
use crate::world::{app_selector, needs};

fn refuse(rig: &mut Rig, nodes: usize) {
    let message = format!("0/{nodes} nodes are available: {nodes} node(s) did not have enough free storage.");
    rig.world.edit_pods("db", |pod| pod.scheduler_message = Some(message.as_str().into()));
}

/// The scheduler has refused a small pod on the group's one, nearly empty node.
fn refused_pod() -> Rig {
    let (mut rig, nodes) = Rig::new(1, "", "scaleDown: {enabled: false}");
    rig.world.pods("first", 1, needs(100, 1), Some(&nodes[0]));
    rig.world.pods("db", 1, needs(100, 1), None);
    refuse(&mut rig, 1);
    rig
}

/// The nodes asked for in that many seconds.
fn bought_within(rig: &mut Rig, seconds: u64) -> u32 {
    let mut bought = 0;
    for _ in 0..seconds {
        bought += rig.buy() + rig.buy();
        rig.world.pass(1);
    }
    bought
}

#[test]
fn the_scheduler_is_believed_after_ten_seconds_and_quoted() {
    let mut rig = refused_pod();
    assert_eq!(bought_within(&mut rig, 10), 0);
    assert_eq!(bought_within(&mut rig, 60), 1);
    assert!(rig.explain_pod("db").contains("did not have enough free storage"));
}

#[test]
fn a_scheduler_that_has_not_tried_since_a_node_joined_is_not_believed_and_the_pod_is_reported() {
    let mut rig = refused_pod();
    refuse(&mut rig, 0);
    assert_eq!(bought_within(&mut rig, 70), 0);
    assert!(rig.alerts().contains("check the scheduler"));
}

#[test]
fn a_refusal_on_a_new_node_stops_the_buying_until_max_backoff_is_over() {
    let mut rig = refused_pod();
    assert_eq!(bought_within(&mut rig, 15), 1);
    rig.deliver(|_| ());
    refuse(&mut rig, 2);
    assert_eq!(bought_within(&mut rig, 600), 0);
    let alerts = rig.alerts();
    assert!(
        alerts.contains("refused it on a new node") && alerts.contains("enough free storage"),
        "{alerts}"
    );
    rig.world.pass(1800);
    assert_eq!(bought_within(&mut rig, 1), 1);
}

#[test]
fn the_room_on_a_refused_node_still_serves_other_pods() {
    let mut rig = refused_pod();
    assert_eq!(bought_within(&mut rig, 15), 1);
    rig.world.pods("web", 2, needs(3800, 1), None);
    assert_eq!(rig.buy(), 0);
}

#[test]
fn a_pod_whose_spread_waits_for_a_node_in_another_zone_is_not_taken_for_refused() {
    let (mut rig, nodes) = Rig::new(1, "", "");
    rig.world.cloud("main").zones = vec!["a".into(), "b".into()];
    let spread = Spread {
        max_skew: 1,
        min_domains: Some(2),
        topology_key: ZONE_LABEL.into(),
        label_selector: app_selector("web"),
        ..Default::default()
    };
    let spread_out = Needs { spread: vec![spread], ..needs(100, 1) };
    rig.world.pods("web", 1, spread_out.clone(), Some(&nodes[0]));
    rig.world.pods("web", 3, spread_out, None);
    assert_eq!(rig.buy(), 1);
    for _ in 0..60 {
        rig.world.pass(1);
        assert!(decisions(&rig.step(), Action::Mispredict).is_empty());
    }
}
