//! The Engine, with the test as its executor.

use std::sync::Arc;
use std::time::Duration;

use slipway_core::autoscale::{Effect, Engine, Outcome, Reap, Reaping, Snapshot};
use slipway_core::cloud::CloudError;
use slipway_core::drain::{ANNOTATION, LOAD_BALANCER_LABEL, Reply, Task};
use slipway_core::fleet::taints::{DRAINING, RETIRING, stamped};
use slipway_core::fleet::{Memory, Pauses};
use slipway_core::node_change::NodeChange;
use slipway_core::taint::TaintEffect;
use slipway_core::time::{Timestamp, after};

use crate::rig::{Rig, drained, drains, edits, resizes};
use crate::world::needs;

const HEADROOM: &str = "scaleUpPercent: 70, slowRemovalBelowPercent: 40, fastRemovalBelowPercent: 10, \
    hardDeleteGracePeriod: 1h, removalInterval: 1m, slowRemovalRate: 1, fastRemovalRate: 1";

#[test]
fn a_resize_waits_until_the_memory_that_records_it_is_saved() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 1, needs(1000, 64), None);
    let round = rig.step_unsaved();
    let [Effect::Save(memory)] = &round.effects[..] else { panic!("{:?}", round.effects) };
    assert_eq!(memory["main"].owed, 1);

    assert!(rig.settle(Outcome::Saved(Err("quota".into()))).is_empty());
    let round = rig.step_unsaved();
    assert!(round.effects.is_empty());
    assert!(round.alerts.iter().any(|alert| alert.message.ends_with("cannot record it: quota")));

    rig.world.now = round.wake.0.unwrap();
    let round = rig.step();
    let [Effect::Save(_), Effect::Resize(resize)] = &round.effects[..] else { panic!("{:?}", round.effects) };
    assert_eq!((resize.from, resize.to), (0, 1));
}

#[test]
fn each_failed_resize_doubles_the_pause_after_the_next() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 1, needs(1000, 64), None);
    let mut pauses = Vec::new();
    for _ in 0..8 {
        let Some(Effect::Resize(resize)) = rig.step().effects.pop() else { panic!("no resize") };
        pauses.push(resize.pause_after_error.as_secs_f64());
        let error = Some(CloudError::Throttled("later".into()));
        rig.settle(Outcome::Resized { resize, look: rig.look(), error });
    }
    assert_eq!(pauses, [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 32.0]);
}

#[test]
fn a_taint_that_cannot_be_lifted_is_an_alert_and_stops_no_other_removal() {
    let (mut rig, nodes) = Rig::new(2, "", "scaleDown: {unneededTime: 30s}");
    let (stuck, now) = (&nodes[0], rig.world.now);
    rig.world.node(stuck).taints.push(stamped(RETIRING, TaintEffect::NoSchedule, now));
    rig.world.pods("busy", 1, needs(3500, 64), Some(stuck));
    for _ in 0..30 {
        let round = rig.step();
        rig.refuse_edits(&round, stuck);
        rig.world.pass(1);
    }
    let round = rig.step();
    assert_eq!(drained(&round), [nodes[1].clone()]);
    let alert = round.alerts.iter().find(|alert| !alert.advisory).unwrap();
    assert_eq!(
        format!("{}: {}", alert.subject, alert.message),
        format!("node/{stuck}: its taints cannot be changed: denied")
    );
}

#[test]
fn a_node_that_refuses_its_retirement_gives_its_turn_to_the_next() {
    let (mut rig, nodes) = Rig::new(3, &format!("headroom: {{{HEADROOM}}}"), "");
    let retire = |node: &String| vec![(node.clone(), NodeChange::Retire(TaintEffect::NoSchedule))];
    let round = rig.step();
    assert_eq!(edits(&round), retire(&nodes[0]));
    rig.refuse_edits(&round, &nodes[0]);
    rig.world.pass(60);
    assert_eq!(edits(&rig.step()), retire(&nodes[1]));
}

#[test]
fn a_node_that_refuses_the_drains_marks_gives_its_turn_to_the_next() {
    let (mut rig, nodes) = Rig::new(2, "", "scaleDown: {maxParallelDrains: 1, unreadyTime: 1m}");
    rig.step();
    for node in &nodes {
        rig.world.node(node).ready = false;
    }
    rig.world.pass(60);
    let mut drain = Box::new(drains(&rig.step())[0].clone());
    assert_eq!(&*drain.node().name, nodes[0]);
    drain.settle(Reply::Failed("denied".into()), rig.world.now);
    let Task::Finish(ending) = rig.world.judge(|judge| drain.next(judge, true)) else { panic!("it goes on") };
    rig.settle(Outcome::Drained { drain, ending });
    rig.step();
    rig.settle(Outcome::NodeEdited {
        node: nodes[0].as_str().into(),
        change: NodeChange::Unmark,
        result: Ok(()),
    });

    rig.world.pass(180);
    assert_eq!(drained(&rig.step()), [nodes[1].clone()]);
}

#[test]
fn no_removal_begins_until_the_index_shows_the_last() {
    let (mut rig, nodes) = Rig::new(3, "minSize: 2", "scaleDown: {unneededTime: 0s}");
    assert_eq!(drained(&rig.step()), [nodes[0].clone()]);
    rig.world.pods("busy", 1, needs(3500, 64), Some(&nodes[0]));
    assert_eq!(drained(&rig.step()), Vec::<String>::new());
}

#[test]
fn a_record_that_cannot_be_read_is_undone_and_is_no_rivals_taint() {
    let (mut rig, nodes) = Rig::new(1, "", "");
    let now = rig.world.now;
    let node = rig.world.node(&nodes[0]);
    node.taints.push(stamped(DRAINING, TaintEffect::NoSchedule, now));
    node.labels.insert(LOAD_BALANCER_LABEL.into(), "slipway".into());
    node.annotations.insert(ANNOTATION.into(), r#"{"step": "Surging"}"#.into());
    let edit = NodeChange::Unmark.edit(node, now).unwrap();
    assert_eq!(edit.remove_taints, [DRAINING]);
    assert_eq!(
        (edit.labels, edit.annotations),
        (vec![(LOAD_BALANCER_LABEL, None)], vec![(ANNOTATION, None)])
    );

    let round = rig.step();
    assert_eq!(edits(&round), [(nodes[0].clone(), NodeChange::Unmark)]);
    assert_eq!(round.plans.fleet.groups[0].hands_off, None);
}

#[test]
fn a_requested_drain_does_not_count_a_lost_instance_towards_the_minimum() {
    let (mut rig, nodes) = Rig::new(2, "minSize: 1", "");
    rig.step();
    rig.world.cluster.nodes.remove(nodes[1].as_str());
    assert!(!rig.request_drain(&nodes[0]));
}

#[test]
fn two_requested_drains_in_a_row_do_not_share_one_spare_node() {
    let (mut rig, nodes) = Rig::new(2, "minSize: 1", "");
    assert_eq!([rig.request_drain(&nodes[0]), rig.request_drain(&nodes[1])], [true, false]);
}

#[test]
fn an_answer_to_an_earlier_call_does_not_replace_a_later_one() {
    let (mut rig, _) = Rig::new(0, "", "");
    let earlier = rig.look();
    rig.world.cloud("main").desired = 2;
    let mut later = rig.look();
    later.asked_at += Duration::from_secs(1);
    rig.settle(Outcome::Polled { looks: vec![later, earlier], failures: Vec::new() });
    assert_eq!(rig.step().plans.fleet.groups[0].cloud.desired, 2);
}

#[test]
fn it_wakes_when_a_node_passes_its_age() {
    let (mut rig, _) = Rig::new(1, &format!("minSize: 1, headroom: {{{HEADROOM}, maxNodeAge: 48h}}"), "");
    let due = rig.step().wake.0;
    assert_eq!(due, Some(after(rig.world.now, Duration::from_secs(48 * 3600))));
    rig.world.now = due.unwrap();
    assert!(matches!(rig.step().effects.last(), Some(Effect::Resize(resize)) if resize.to == 2));
}

#[test]
fn it_wakes_when_a_zone_that_aws_passed_over_may_be_tried_again() {
    let (mut rig, _) = Rig::new(0, "", "scaleUp: {maxBackoff: 20m}");
    let mut memory = Memory::new();
    rig.world.fleet();
    memory.clone_from(&rig.world.memory);
    memory.get_mut("main").unwrap().zone_misses.insert("a".into(), (1, rig.world.now));
    rig.engine = Engine::new(memory);
    rig.poll();
    assert_eq!(rig.step().wake.0, Some(after(rig.world.now, Duration::from_secs(20 * 60))));
}

#[test]
fn a_plan_is_the_same_whether_or_not_equal_pods_share_their_parts() {
    let stays = |is_shared: bool| {
        let (mut rig, nodes) = Rig::new(5, "", "");
        let world = &mut rig.world;
        // Two nodes have a little room. The first of the others is tried and stays, and the last two
        // can both go only if the small pod takes the smaller gap.
        for (node, count, cpu) in [(0, 1, 3700), (1, 1, 3500), (2, 3, 300), (3, 1, 300), (4, 1, 500)] {
            world.pods("web", count, needs(cpu, 64), Some(&nodes[node]));
            world.node(&nodes[node]).cordoned = node >= 2;
        }
        world.node(&nodes[2]).allocatable.cpu = 16_000;
        let small = Arc::new(needs(300, 64));
        for pod in world.cluster.pods.values_mut().filter(|pod| is_shared && pod.needs == small) {
            Arc::make_mut(pod).needs = small.clone();
        }
        rig.step().plans.down.stays
    };
    assert_eq!(stays(true), stays(false));
}

#[test]
fn a_retired_node_gets_the_policys_taint_effect() {
    let (mut rig, nodes) =
        Rig::new(2, &format!("headroom: {{{HEADROOM}, taintEffect: PreferNoSchedule}}"), "");
    let (_, change) = edits(&rig.step()).remove(0);
    let edit = change.edit(rig.world.node(&nodes[0]), Timestamp::default()).unwrap();
    assert_eq!(edit.add_taint.unwrap().effect, TaintEffect::PreferNoSchedule);
}

#[test]
fn a_read_that_lags_behind_a_resize_is_not_taken_for_its_undoing() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 2, needs(3000, 64), None);
    let resize = resizes(rig.step()).remove(0);
    rig.world.cloud("main").desired = 2;
    rig.settle(Outcome::Resized { resize, look: rig.look(), error: None });

    rig.world.cloud("main").desired = 0;
    rig.poll();
    let round = rig.step();
    assert_eq!(round.plans.group("main").unwrap().unlaunched, 2);
    assert_eq!(resizes(round), []);

    let mut later = rig.look();
    later.asked_at += Duration::from_secs(10);
    rig.settle(Outcome::Polled { looks: vec![later], failures: Vec::new() });
    assert_eq!(resizes(rig.step()).len(), 1);
}

#[test]
fn a_size_is_not_set_below_one_whose_reply_was_lost_until_aws_would_show_it() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 3, needs(3000, 64), None);
    let resize = resizes(rig.step()).remove(0);
    rig.settle(Outcome::Resized {
        resize,
        look: rig.look(),
        error: Some(CloudError::Unknown("timed out".into())),
    });

    rig.world.cluster.pods.remove("web-00001");
    let round = rig.step();
    let wake = round.wake.0.unwrap();
    assert_eq!((resizes(round), wake), (vec![], after(rig.world.now, Duration::from_secs(10))));
    rig.world.now = wake;
    assert_eq!(resizes(rig.step())[0].to, 2);
}

#[test]
fn a_pause_calls_off_a_drain_that_the_index_does_not_show_yet() {
    let (mut rig, nodes) = Rig::new(1, "", "scaleDown: {unneededTime: 0s}");
    assert_eq!(drained(&rig.step()), nodes);
    let pauses = Pauses { all: true, ..Pauses::default() };
    let round = rig.world.judge(|judge| rig.engine.step(Snapshot::new(judge, &pauses, true)));
    assert!(round.effects.iter().any(|effect| matches!(effect, Effect::CallOff { .. })));
}

fn reaps(rig: &mut Rig) -> Vec<Reap> {
    let reaps = rig.step().effects.into_iter().filter_map(|effect| match effect {
        Effect::Reap(reap) => Some(reap),
        _ => None,
    });
    reaps.collect()
}

/// A group with a node, and an instance that has had its time to register.
fn with_a_stray() -> (Rig, Reap) {
    let (mut rig, _) = Rig::new(1, "minSize: 1", "");
    rig.step();
    let stray = rig.world.launch("main", "a");
    rig.world.cluster.nodes.remove(stray.as_str());
    rig.poll();
    rig.step();
    rig.world.pass(900);
    let reap = reaps(&mut rig).remove(0);
    (rig, reap)
}

#[test]
fn an_instance_is_not_reaped_again_while_a_slow_call_is_under_way_or_may_not_show() {
    let (mut rig, reap) = with_a_stray();
    rig.world.pass(70);
    assert!(reaps(&mut rig).is_empty());
    rig.settle(Outcome::Reaped { reap, look: rig.look(), has_registered: false });
    assert!(reaps(&mut rig).is_empty());
    rig.world.pass(60);
    assert_eq!(reaps(&mut rig).len(), 1);
}

#[test]
fn a_stray_beyond_the_desired_capacity_goes_without_a_decrement() {
    let (mut rig, reap) = with_a_stray();
    let group = rig.world.cloud("main");
    group.instances[0].protected = true;
    for (desired, decrement) in [(2, true), (1, false)] {
        group.desired = desired;
        let reaping = reap.check(Some(group), &[], &Pauses::default());
        assert_eq!(reaping, Reaping::Terminate { raise_desired_to: None, decrement });
    }
}
