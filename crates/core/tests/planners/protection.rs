//! What keeps a node in scale-down, and what does not.

use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{Budget, Needs};
use slipway_core::node_change::NodeChange;
use slipway_core::scale_down::Stay;
use slipway_core::taint::TaintEffect;
use slipway_core::time::after;

use crate::rig::{Rig, drained, edits};
use crate::world::{app_selector, needs, needs_resource};

const HASTY: &str = "scaleDown: {unneededTime: 0s}";
const HEADROOM: &str = "scaleUpPercent: 70, slowRemovalBelowPercent: 40, fastRemovalBelowPercent: 10, \
    hardDeleteGracePeriod: 1h, slowRemovalRate: 1, fastRemovalRate: 1, removalInterval: 9h";

/// A small `job` on the first node, and a busy second node with room for it.
fn light_node() -> (Rig, Vec<String>) {
    let (mut rig, nodes) = Rig::new(2, "", HASTY);
    rig.world.pods("job", 1, needs(500, 1), Some(&nodes[0]));
    rig.world.pods("busy", 1, needs(2500, 1), Some(&nodes[1]));
    (rig, nodes)
}

fn filler(cpu: i64) -> Needs {
    Needs { priority: -100, ..needs(cpu, 1) }
}

fn cover(rig: &mut Rig, app: &str, disruptions_allowed: i64) {
    let budget = Budget {
        namespace: "default".into(),
        name: app.into(),
        selector: app_selector(app),
        disruptions_allowed,
        ..Budget::default()
    };
    rig.world.cluster.budgets.insert(app.into(), Arc::new(budget));
}

#[test]
fn a_timed_do_not_disrupt_holds_from_the_pods_start_until_it_ends() {
    let (mut rig, nodes) = light_node();
    rig.world.annotate("job", "karpenter.sh/do-not-disrupt", "1h30m");
    rig.world.pass(99_999);
    assert!(drained(&rig.step()).is_empty(), "it has not started");
    let start = rig.world.now;
    rig.world.edit_pods("job", |pod| pod.started = Some(start));
    let round = rig.step();
    assert!(drained(&round).is_empty());
    assert_eq!(round.wake.0, Some(after(start, Duration::from_secs(5400))));
    rig.world.pass(5400);
    assert_eq!(drained(&rig.step()), nodes[..1]);
}

#[test]
fn karpenters_earlier_marks_hold_and_a_value_that_it_ignores_does_not() {
    for (key, value, is_kept) in
        [("do-not-evict", "true", true), ("do-not-disrupt", "false", false), ("do-not-disrupt", "-4h", false)]
    {
        let (mut rig, _) = light_node();
        rig.world.annotate("job", &format!("karpenter.sh/{key}"), value);
        assert_eq!(drained(&rig.step()).is_empty(), is_kept, "{key}: {value}");
    }
    let (mut rig, nodes) = light_node();
    rig.world.node(&nodes[0]).annotations.insert("karpenter.sh/do-not-consolidate".into(), "true".into());
    assert!(drained(&rig.step()).is_empty());
}

/// Steps for that many seconds, and makes each edit. Returns the effect of the node's taint.
fn retire(rig: &mut Rig, node: &str, seconds: u64) -> TaintEffect {
    for _ in 0..seconds {
        for (name, change) in edits(&rig.step()) {
            let now = rig.world.now;
            let live = rig.world.node(&name);
            let edit = change.edit(live, now).unwrap();
            live.taints.retain(|taint| !edit.remove_taints.contains(&taint.key.as_str()));
            live.taints.extend(edit.add_taint);
            assert_ne!(change, NodeChange::Reclaim);
            rig.settle(slipway_core::autoscale::Outcome::NodeEdited {
                node: name.into(),
                change,
                result: Ok(()),
            });
        }
        rig.world.pass(1);
    }
    rig.world.node(node).taints[0].effect
}

#[test]
fn no_execute_follows_the_settle_time_and_waits_for_protected_and_budgeted_pods() {
    let guards: [fn(&mut Rig); 2] = [
        |rig| rig.world.annotate("job", "cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        |rig| cover(rig, "job", 0),
    ];
    for guard in guards {
        let (mut rig, nodes) = Rig::new(3, &format!("headroom: {{{HEADROOM}, taintEffect: NoExecute}}"), "");
        rig.world.pods("plain", 1, needs(100, 1), Some(&nodes[0]));
        assert_eq!(retire(&mut rig, &nodes[0], 5), TaintEffect::NoSchedule);
        rig.world.pods("job", 1, needs(100, 1), Some(&nodes[0]));
        guard(&mut rig);
        assert_eq!(retire(&mut rig, &nodes[0], 20), TaintEffect::NoSchedule);
        rig.world.cluster.pods.retain(|_, pod| !pod.name.starts_with("job"));
        assert_eq!(retire(&mut rig, &nodes[0], 1), TaintEffect::NoExecute);
    }
}

#[test]
fn no_execute_is_taken_back_for_a_protection_that_comes_while_the_pod_still_tolerates_it() {
    let guards: [fn(&mut Rig, &str); 3] = [
        |rig, _| rig.world.annotate("job", "karpenter.sh/do-not-disrupt", "true"),
        |rig, _| cover(rig, "job", 0),
        |rig, node| _ = rig.world.node(node).annotations.insert("atlassian.com/no-delete".into(), "x".into()),
    ];
    for guard in guards {
        let (mut rig, nodes) = Rig::new(3, &format!("headroom: {{{HEADROOM}, taintEffect: NoExecute}}"), "");
        rig.world.pods("job", 1, needs(100, 1), Some(&nodes[0]));
        assert_eq!(retire(&mut rig, &nodes[0], 10), TaintEffect::NoExecute);
        guard(&mut rig, &nodes[0]);
        assert_eq!(retire(&mut rig, &nodes[0], 1), TaintEffect::NoSchedule);
    }
}

#[test]
fn a_mark_holds_in_capitals_or_in_days_and_one_that_cannot_be_read_gets_a_note() {
    for (key, value, is_kept, has_note) in [
        ("karpenter.sh/do-not-disrupt", "True", true, false),
        ("karpenter.sh/do-not-disrupt", "1d", true, false),
        ("karpenter.sh/do-not-disrupt", "False", false, false),
        ("karpenter.sh/do-not-disrupt", "please", false, true),
        ("karpenter.sh/do-not-disrupt", "-5m", false, true),
        ("karpenter.sh/do-not-disrupt", "99999999999999999999h", false, true),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "False", true, false),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "no", false, true),
    ] {
        let (mut rig, _) = light_node();
        rig.world.annotate("job", key, value);
        assert_eq!(drained(&rig.step()).is_empty(), is_kept, "{key}: {value}");
        assert_eq!(rig.notes().contains("protects nothing"), has_note, "{key}: {value}");
    }
}

#[test]
fn a_filler_on_the_destination_keeps_no_node_unless_it_cannot_be_preempted() {
    let is_drained = |change: fn(&mut Rig)| {
        let (mut rig, nodes) = light_node();
        rig.world.pods("filler", 1, filler(1500), Some(&nodes[1]));
        change(&mut rig);
        drained(&rig.step()) == nodes[..1]
    };
    assert!(is_drained(|_| ()));
    assert!(!is_drained(|rig| rig
        .world
        .edit_pods("job", |pod| Arc::make_mut(&mut pod.needs).never_preempts = true)));
    assert!(!is_drained(|rig| rig.world.annotate("filler", "karpenter.sh/do-not-disrupt", "true")));
}

#[test]
fn a_retired_node_with_only_fillers_goes_after_the_soft_grace_period() {
    let (mut rig, nodes) = Rig::new(3, &format!("headroom: {{{HEADROOM}}}"), "");
    rig.world.pods("filler", 1, filler(1000), Some(&nodes[0]));
    retire(&mut rig, &nodes[0], 60);
    assert_eq!(drained(&rig.step()), nodes[..1]);
}

#[test]
fn a_node_is_judged_on_its_accelerators_whoever_makes_them() {
    for resource in ["amd.com/gpu", "aws.amazon.com/neuroncore", "habana.ai/gaudi", "nvidia.com/mig-1g.5gb"] {
        let (mut rig, nodes) = Rig::new(2, "", HASTY);
        let mut small = needs_resource(resource, 3);
        small.requests.cpu = 100;
        rig.world.node(&nodes[0]).allocatable.set(resource, 4);
        rig.world.pods("model", 1, small, Some(&nodes[0]));
        let stay = rig.step().plans.down.stays.remove(nodes[0].as_str());
        assert_eq!(stay, Some(Stay::Busy { used: 0.75, threshold: 0.5 }), "{resource}");
    }
}

#[test]
fn the_drain_that_has_claimed_a_budget_is_named() {
    let (mut rig, nodes) = Rig::new(3, "", "");
    rig.world.pods("busy", 1, needs(2500, 1), Some(&nodes[2]));
    nodes[..2].iter().for_each(|node| rig.world.pods("web", 1, needs(100, 1), Some(node)));
    cover(&mut rig, "web", 1);
    let answer = rig.explain_node(&nodes[1]);
    assert!(answer.contains(&format!("the removal of {} has claimed them", nodes[0])), "{answer}");
}
