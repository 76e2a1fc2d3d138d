//! Which pods are told of their new node.

use std::collections::BTreeMap;
use std::sync::Arc;

use slipway_core::autoscale::{Effect, Nomination, Outcome};
use slipway_core::cluster::{Needs, Pod};
use slipway_core::taint::{Taint, TaintEffect};

use crate::rig::Rig;
use crate::world::needs;

/// Two nodes that have registered and are not Ready. Each is to take one pod of each size, and is then full.
fn booting(settings: &str, large: Needs) -> Rig {
    let (mut rig, _) = Rig::new(0, "", settings);
    rig.world.pods("large", 2, large, None);
    rig.world.pods("medium", 2, needs(1200, 64), None);
    rig.world.pods("small", 2, needs(300, 64), None);
    assert_eq!(rig.buy(), 2);
    let key = "node.kubernetes.io/not-ready".to_owned();
    let taint = Taint { key, value: None, effect: TaintEffect::NoSchedule };
    for _ in 0..2 {
        rig.deliver(|node| (node.ready, node.taints) = (false, vec![taint.clone()]));
    }
    rig
}

fn usual() -> Rig {
    booting("", needs(2500, 64))
}

fn nominations(rig: &mut Rig) -> Vec<Nomination> {
    let batches = rig.step().effects.into_iter().filter_map(|effect| match effect {
        Effect::Nominate(nominations) => Some(nominations),
        _ => None,
    });
    let nominations = batches.flatten().collect();
    rig.settle(Outcome::Nominated(Ok(())));
    nominations
}

/// For each node, the apps of its pods.
fn apps(nominations: &[Nomination]) -> Vec<String> {
    let mut by_node: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for Nomination { pod, node, .. } in nominations {
        by_node.entry(node).or_default().push(&pod.labels["app"]);
    }
    by_node.values().map(|apps| apps.join(" ")).collect()
}

#[test]
fn pods_are_nominated_as_planned_and_once() {
    let mut rig = usual();
    let first = nominations(&mut rig);
    assert_eq!(apps(&first), ["large medium small"; 2]);
    assert!(nominations(&mut rig).is_empty(), "the index does not show the writes yet");
    for Nomination { pod, node, .. } in first {
        let pod = Pod {
            nominated_node: Some(node),
            is_nominated_by_us: true,
            resource_version: "2".into(),
            ..Pod::clone(&pod)
        };
        rig.world.cluster.pods.insert(pod.uid.clone(), Arc::new(pod));
    }
    assert!(nominations(&mut rig).is_empty());
    assert_eq!(rig.buy(), 0);
}

#[test]
fn it_can_be_turned_off() {
    assert!(nominations(&mut booting("scaleUp: {nominate: false}", needs(2500, 64))).is_empty());
}

#[test]
fn a_nomination_that_the_scheduler_clears_is_made_again_only_a_few_times() {
    let mut rig = usual();
    let rounds = |rig: &mut Rig, first_version: u32| {
        let is_nominated = |version: &u32| {
            rig.world.edit_pods("", |pod| pod.resource_version = version.to_string());
            !nominations(rig).is_empty()
        };
        (first_version..first_version + 10).filter(is_nominated).count()
    };
    assert_eq!(rounds(&mut rig, 0), 2);
    for node in rig.world.cluster.nodes.values_mut().map(Arc::make_mut) {
        (node.ready, node.taints) = (true, Vec::new());
    }
    assert_eq!(rounds(&mut rig, 10), 2);
}

#[test]
fn a_pod_with_preferences_of_its_own_is_left_to_the_scheduler() {
    let choosy = Needs { has_pod_preferences: true, ..needs(2500, 64) };
    assert_eq!(apps(&nominations(&mut booting("", choosy))), ["medium small"; 2]);
}

#[test]
fn the_pods_of_another_scheduler_and_those_that_preempt_are_left_alone() {
    let mut rig = usual();
    rig.world.edit_pods("large", |pod| pod.scheduler = "volcano".into());
    assert!(!apps(&nominations(&mut rig)).concat().contains("large"));

    let mut rig = usual();
    rig.world.edit_pods("large", |pod| pod.nominated_node = Some("elsewhere".into()));
    assert!(!apps(&nominations(&mut rig)).concat().contains("large"));
}

#[test]
fn a_refusal_is_a_note_and_a_pause_and_nothing_more() {
    let mut rig = usual();
    rig.step();
    rig.settle(Outcome::Nominated(Err("forbidden".into())));
    rig.world.edit_pods("", |pod| pod.resource_version = "2".into());
    assert!(rig.notes().contains("allow it to patch pods/status"));
    assert_eq!((rig.alerts().as_str(), rig.buy()), ("", 0));
    assert!(!rig.step().effects.iter().any(|effect| matches!(effect, Effect::Nominate(_))));
    rig.world.pass(30);
    assert_eq!(nominations(&mut rig).len(), 6);
}

#[test]
fn pods_of_one_kind_need_no_nomination() {
    let mut rig = usual();
    rig.world.cluster.pods.retain(|_, pod| pod.name.starts_with("large"));
    assert!(nominations(&mut rig).is_empty());
}

#[test]
fn a_large_mixed_plan_has_spare_nodes_once_and_within_its_limits() {
    let bought = |group: &str, settings: &str, small_pods: u32| {
        let (mut rig, _) = Rig::new(0, group, settings);
        rig.world.pods("large", 150, needs(2500, 64), None);
        rig.world.pods("small", small_pods, needs(1500, 64), None);
        rig.buy() + rig.buy()
    };
    assert_eq!(bought("", "", 150), 153);
    assert_eq!(bought("maxSize: 151", "", 150), 151);
    assert_eq!(bought("", "", 0), 150);
    assert_eq!(bought("", "scaleUp: {nominate: false}", 150), 150);
}
