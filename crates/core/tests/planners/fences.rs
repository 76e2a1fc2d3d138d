//! What a move leaves on nodes, all of which Slipway 0.1 must be able to take off again.

use serde_json::{Value as Json, json};
use slipway_core::drain::{ANNOTATION, Record, Step};
use slipway_core::node_change::NodeChange;

use crate::rig::{Rig, drains, edits};
use crate::world::needs;

/// Three pods that fit two other nodes in one way only, up to the first round of their evictions. Returns the
/// drain's record, and the taints that are then set.
fn first_round(are_hosts_ours: bool) -> (Json, Vec<String>) {
    let settings = "disruption: {consolidate: true}, scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}";
    let (mut rig, _) = Rig::new(0, "pricePerHour: 9, minSize: 2", settings);
    rig.world.group("dear", 8, 32, "pricePerHour: 5");
    let source = rig.world.launch("dear", "a");
    for (app, cpu) in [("large", 2000), ("medium", 1500), ("small", 1000)] {
        rig.world.pods(app, 1, needs(cpu, 64), Some(&source));
    }
    for taken in [2000, 1500] {
        let host = rig.world.launch("main", "a");
        rig.world.pods("resident", 1, needs(taken, 64), Some(&host));
    }
    rig.world.annotate("resident", "karpenter.sh/do-not-disrupt", "true");
    if !are_hosts_ours {
        rig.world.config.node_groups.remove("main");
    }
    rig.world.pass(3600);
    rig.poll_all(Vec::new());

    let mark = (0..5).find_map(|_| {
        let round = rig.step();
        let drain = drains(&round).pop()?;
        Some(NodeChange::Mark(Record { step: Step::Evicting, ..drain.record().clone() }, drain.cause()))
    });
    let now = rig.world.now;
    let node = rig.world.node(&source);
    let edit = mark.unwrap().edit(node, now).unwrap();
    node.taints.extend(edit.add_taint);
    node.annotations.extend(edit.annotations.into_iter().map(|(key, value)| (key.into(), value.unwrap())));
    let record = serde_json::from_str(&node.annotations[ANNOTATION]).unwrap();

    let mut taints = Vec::new();
    for (name, change) in edits(&rig.step()) {
        let taint = change.edit(rig.world.node(&name), now).unwrap().add_taint;
        taints.extend(taint.map(|taint| format!("{}:{:?}", taint.key, taint.effect)));
    }
    (record, taints)
}

#[test]
fn a_fence_has_the_key_of_the_headroom_taint_and_the_drain_is_a_requested_one() {
    let (record, taints) = first_round(true);
    assert_eq!(record["reason"], json!({"Requested": "consolidation"}));
    assert_eq!(taints, ["slipway.dev/retiring:PreferNoSchedule"]);
}

#[test]
fn a_node_of_no_group_takes_pods_and_gets_no_fence() {
    assert_eq!(first_round(false).1, [""; 0]);
}
