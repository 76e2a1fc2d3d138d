//! What AWS does to a group by itself.

use std::sync::Arc;

use slipway_core::autoscale::Outcome;
use slipway_core::cloud::LaunchFailure;
use slipway_core::decision::Action;
use slipway_core::fleet::Pauses;
use slipway_core::fleet::taints::{DRAINING, stamped};
use slipway_core::ids::ScalingGroupName;
use slipway_core::taint::TaintEffect;

use crate::rig::{Rig, decisions, drained, resizes};
use crate::world::needs;

const HASTY: &str = "scaleDown: {unneededTime: 0s, delayAfterAdd: 0s}";

fn make_managed(rig: &mut Rig) {
    rig.world.cloud("main").tags.insert("eks:nodegroup-name".into(), "main".into());
    rig.poll();
}

/// Something else ends the instance, with or without a decrement.
fn end(rig: &mut Rig, id: &str, decrement: bool) {
    rig.world.cluster.nodes.remove(id);
    rig.world.cluster.pods.retain(|_, pod| pod.node.as_deref() != Some(id));
    let group = rig.world.cloud("main");
    group.instances.retain(|instance| instance.id != id);
    group.desired -= u32::from(decrement);
    rig.world.pass(11);
    rig.poll();
}

#[test]
fn many_decrements_after_one_scale_up_are_no_rival() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.pods("web", 4, needs(3000, 64), None);
    assert_eq!(rig.buy(), 4);
    let nodes = [(); 4].map(|()| rig.deliver(|_| ()));
    rig.world.schedule();
    for node in nodes {
        rig.step();
        end(&mut rig, &node, true);
    }
    rig.world.pods("later", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
}

#[test]
fn the_surge_of_a_managed_update_is_neither_excess_nor_unneeded_until_the_update_is_over() {
    let (mut rig, old) = Rig::new(2, "maxSize: 2", HASTY);
    make_managed(&mut rig);
    old.iter().for_each(|node| rig.world.pods("web", 1, needs(3000, 64), Some(node)));
    rig.step();
    rig.deliver(|_| ());
    rig.deliver(|_| ());
    rig.world.cloud("main").instances[..2].iter_mut().for_each(|instance| instance.outdated = true);
    rig.poll();
    assert!(drained(&rig.step()).is_empty());
    for node in &old {
        rig.world.pass(14 * 60);
        assert!(drained(&rig.step()).is_empty());
        end(&mut rig, node, true);
        assert!(drained(&rig.step()).is_empty());
    }
    rig.world.pass(5 * 60);
    assert_eq!(drained(&rig.step()).len(), 2);
}

#[test]
fn a_raise_above_max_size_with_no_sign_of_an_update_is_left_for_twenty_minutes() {
    let (mut rig, old) = Rig::new(1, "maxSize: 1", "");
    rig.world.pods("web", 1, needs(3000, 64), Some(&old[0]));
    rig.step();
    rig.world.pass(60);
    rig.deliver(|_| ());
    assert!(drained(&rig.step()).is_empty());
    rig.world.pass(20 * 60);
    rig.poll();
    assert_eq!(drained(&rig.step()).len(), 1);
}

#[test]
fn nothing_goes_while_eks_says_that_it_is_updating() {
    let (mut rig, _) = Rig::new(1, "", HASTY);
    rig.world.launch_of("main").is_updating = true;
    rig.poll();
    for _ in 0..3 {
        assert!(drained(&rig.step()).is_empty());
        rig.world.pass(3600);
    }
    rig.world.launch_of("main").is_updating = false;
    rig.poll();
    assert_eq!(drained(&rig.step()).len(), 1);
}

#[test]
fn the_new_node_of_an_instance_refresh_stays_between_its_batches() {
    let (mut rig, old) = Rig::new(2, "", HASTY);
    old.iter().for_each(|node| rig.world.pods("web", 1, needs(3000, 64), Some(node)));
    rig.world.cloud("main").instances.iter_mut().for_each(|instance| instance.outdated = true);
    rig.step();
    rig.deliver(|_| ());
    rig.world.cloud("main").desired = 2;
    rig.poll();
    rig.step();
    end(&mut rig, &old[0], false);
    assert!(drained(&rig.step()).is_empty());
}

/// A group of two zones has asked for a node, and is told of these failures. Returns whether it withdraws.
fn withdraws_after(messages: &[&str], seconds: u64) -> bool {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.cloud("main").zones.push("b".into());
    rig.world.pods("web", 1, needs(3000, 64), None);
    assert_eq!(rig.buy(), 1);
    for message in messages {
        let failure = LaunchFailure { at: rig.world.now, message: (*message).to_owned() };
        let failures = vec![(ScalingGroupName::new("main"), failure)];
        rig.settle(Outcome::Polled { looks: vec![rig.look()], failures });
    }
    rig.world.pass(seconds);
    let round = rig.step();
    let has_backed_off = decisions(&round, Action::BackOff).len() == 1;
    let withdraws = resizes(round).iter().any(|resize| resize.to == 0);
    assert_eq!(has_backed_off, withdraws);
    withdraws
}

#[test]
fn a_failure_in_one_zone_is_given_time_and_one_that_no_zone_can_mend_is_not() {
    let [in_a, in_b] = ["a", "b"]
        .map(|zone| format!("no sufficient capacity in the Availability Zone you requested ({zone})"));
    assert!(!withdraws_after(&[&in_a, &in_a], 89));
    assert!(withdraws_after(&[&in_a], 90));
    assert!(withdraws_after(&[&in_a, &in_b], 0));
    assert!(withdraws_after(&["You have requested more vCPU capacity than your current vCPU limit"], 0));
    assert!(withdraws_after(&["The security group does not exist"], 0));
}

#[test]
fn a_replacement_that_never_joins_is_reported() {
    let (mut rig, _) = Rig::new(1, "", "");
    rig.step();
    let lost = rig.deliver(|_| ());
    rig.world.cluster.nodes.remove(lost.as_str());
    assert_eq!(rig.alerts(), "");
    assert!(rig.explain_node(&lost).contains("has not registered yet"));
    rig.world.pass(15 * 60);
    assert!(rig.alerts().contains(&format!("is short of ready nodes: {lost} has no Node")));
}

#[test]
fn a_managed_group_gets_no_advice_on_protection_or_rebalancing() {
    let (mut rig, _) = Rig::new(0, "", "");
    rig.world.cloud("main").zones.push("b".into());
    rig.poll();
    assert_eq!(rig.notes().lines().count(), 2);
    make_managed(&mut rig);
    assert_eq!(rig.notes(), "");
}

#[test]
fn in_dry_run_a_spot_reclaim_is_no_disagreement_and_an_autoscalers_removal_is() {
    for (is_tainted, decrement, disagreements) in [(false, false, 0), (false, true, 1), (true, false, 1)] {
        let (mut rig, nodes) = Rig::new(1, "dryRun: true", "");
        rig.world.pods("web", 1, needs(3000, 64), Some(&nodes[0]));
        rig.step();
        if is_tainted {
            let taint = stamped(DRAINING, TaintEffect::NoSchedule, rig.world.now);
            Arc::make_mut(rig.world.cluster.nodes.values_mut().next().unwrap()).taints.push(taint);
            rig.step();
        }
        end(&mut rig, &nodes[0], decrement);
        assert_eq!(decisions(&rig.step(), Action::Disagree).len(), disagreements);
    }
}

#[test]
fn a_request_is_not_withdrawn_where_aws_could_end_a_busy_instance_for_it() {
    for is_protected in [false, true] {
        let (mut rig, nodes) = Rig::new(1, "", "");
        rig.world.cloud("main").instances[0].protected = is_protected;
        rig.world.pods("job", 1, needs(3000, 64), Some(&nodes[0]));
        rig.world.pods("web", 1, needs(3000, 64), None);
        assert_eq!(rig.buy(), 1);
        let failure =
            LaunchFailure { at: rig.world.now, message: "The security group does not exist".into() };
        let failures = vec![(ScalingGroupName::new("main"), failure)];
        rig.settle(Outcome::Polled { looks: vec![rig.look()], failures });
        let withdrawals = resizes(rig.step());
        assert_eq!(withdrawals.len(), usize::from(is_protected));

        for withdrawal in withdrawals {
            assert!(withdrawal.check(rig.look().found, &Pauses::default()).is_ok());
            // The instance comes after all, between the plan and the call.
            rig.world.launch("main", "a");
            assert!(withdrawal.check(rig.look().found, &Pauses::default()).is_err());
        }
    }
}
