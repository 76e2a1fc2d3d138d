//! How the pods with no node are summed up.

use std::sync::Arc;

use slipway_core::autoscale::waiting_pods;
use slipway_core::cluster::Condition;

use crate::rig::Rig;
use crate::world::needs;

fn summary(rig: &mut Rig) -> Vec<String> {
    let waiting = waiting_pods(&rig.step().plans, &rig.world.cluster);
    waiting.iter().map(|pods| format!("{} {} {}", pods.count, &pods.first.name[..4], pods.state)).collect()
}

#[test]
fn pods_of_one_controller_are_one_entry_and_those_with_no_hope_come_first() {
    let (mut rig, nodes) = Rig::new(1, "", "");
    rig.world.pods("runs", 1, needs(100, 64), Some(&nodes[0]));
    rig.world.pods("fits", 3, needs(100, 64), None);
    rig.world.pods("held", 2, needs(100, 64), None);
    let held = Arc::new(Condition { holds: false, reason: String::new(), message: "waiting for a".into() });
    rig.world.edit_pods("held", |pod| pod.checks_condition = Some(held.clone()));
    rig.world.pods("huge", 4, needs(64_000, 64), None);
    assert_eq!(summary(&mut rig), ["4 huge NoNode", "3 fits Expected", "2 held Held"]);
}

#[test]
fn a_controllers_pods_are_split_where_only_some_get_a_node() {
    let (mut rig, _) = Rig::new(1, "maxSize: 1", "");
    rig.world.pods("some", 3, needs(3000, 64), None);
    assert_eq!(summary(&mut rig), ["2 some NoNode", "1 some Expected"]);
}
