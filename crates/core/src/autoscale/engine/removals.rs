//! Turns the plan for removals into drains, taints and terminations, and sees those to their end.

use std::collections::BTreeSet;

use super::Engine;
use crate::autoscale::node_writes::Purpose;
use crate::autoscale::{Effect, Plans, Reap, Snapshot, drains};
use crate::decision::{Action, Decision, Subject};
use crate::drain::{Drain, Ending, Record};
use crate::fleet::taints;
use crate::gate::Judge;
use crate::ids::InstanceId;
use crate::node_change::NodeChange;
use crate::scale_down::{Remark, Stay};
use crate::taint::TaintEffect;
use crate::time::Timestamp;

/// One step records why this many nodes stay.
const MAX_KEPT: usize = 200;

impl Engine {
    /// Ends, resumes and calls off drains, as far as that needs nothing from AWS.
    pub(super) fn tend_drains(&mut self, snapshot: Snapshot<'_>) {
        let (judge, now) = (snapshot.judge, snapshot.judge.now);
        for (node, write) in self.drains.last_writes() {
            if self.node_writes.begin(&node, Purpose::EndDrain, now) {
                self.effects.push(write);
            }
        }
        for node in judge.cluster.sorted_nodes().into_iter().filter(|node| !node.deleting) {
            let is_ours = self.drains.contains(&node.name);
            if let Some(record) = Record::of(node) {
                if !is_ours && !self.node_writes.is_busy(&node.name, now) {
                    self.effects.push(self.drains.resume(node, record, judge));
                }
            } else if !is_ours
                && Record::is_unreadable(node)
                && self.node_writes.begin(&node.name, Purpose::EndDrain, now)
            {
                let why = "the record of its drain cannot be read";
                self.record(Decision::conclusion(Subject::node(node), Action::DrainUndone, why));
                self.effects.push(Effect::EditNode { node: node.clone(), change: NodeChange::Unmark });
            }
        }
        self.effects.extend(self.drains.heed_operators(snapshot));
    }

    /// Calls off the drains and retirements that the plans no longer want.
    pub(super) fn take_back(&mut self, plans: &Plans, judge: &Judge<'_>) {
        let with_policy =
            plans.fleet.groups.iter().filter(|group| group.is_live() && group.spec.headroom.is_some());
        let under_policy: BTreeSet<&String> =
            with_policy.flat_map(|group| &group.cloud.instances).map(|instance| &instance.id).collect();
        for node in judge.cluster.sorted_nodes() {
            let record = Record::of(node);
            if let Some(why) = record.as_ref().and_then(|record| drains::plans_objection(node, record, plans))
            {
                self.effects.extend(self.drains.call_off(&node.name, why));
            }
            if !taints::is_retired(node) {
                continue;
            }
            let why = if plans.up.reclaim.contains(&node.name) {
                "demand has returned"
            } else if record.is_none() && node.instance.as_ref().is_none_or(|id| !under_policy.contains(id)) {
                "no headroom policy is acting on it"
            } else {
                continue;
            };
            self.record(Decision::conclusion(Subject::node(node), Action::Reclaim, why));
            if self.node_writes.begin(&node.name, Purpose::Reclaim, judge.now) {
                self.effects.push(Effect::EditNode { node: node.clone(), change: NodeChange::Reclaim });
            }
        }
    }

    pub(super) fn shrink(&mut self, plans: &Plans, snapshot: Snapshot<'_>) {
        let judge = snapshot.judge;
        for memory in self.memory.values_mut() {
            memory.note_unneeded(&plans.down);
        }
        let notable = plans.down.stays.iter().filter(|(_, stay)| {
            matches!(stay, Stay::Blocked(..) | Stay::NoPlace(_) | Stay::Unneeded(_) | Stay::Protected(_))
        });
        // Two conclusions about one node would each be recorded again whenever the other had been.
        let notable =
            notable.filter(|(node, _)| !plans.down.remarks.get(*node).is_some_and(Remark::is_of_a_dry_run));
        for (node, stay) in notable.take(MAX_KEPT) {
            self.record(Decision::conclusion(Subject::Node(node.clone()), Action::Keep, stay));
        }
        let is_plan_current =
            self.drains.are_all_seen(judge.cluster) && !self.node_writes.has_unseen_retirement(judge.now);
        if !snapshot.is_fresh || self.saver.trouble().is_some() {
            return;
        }
        if is_plan_current {
            self.begin_drains(plans, judge);
            self.retire(plans, judge.now);
        }
        self.reap(plans, judge);
    }

    /// A drain's record is on its Node, so it need not wait for the memory to be saved.
    fn begin_drains(&mut self, plans: &Plans, judge: &Judge<'_>) {
        for removal in &plans.down.removals {
            let (node, record) = (&removal.node, &removal.record);
            let Some(group) = plans.group(&record.group) else { continue };
            if self.drains.contains(&node.name) || group.is_unattached(&record.instance) {
                continue;
            }
            let decision = Decision::conclusion(Subject::node(node), Action::Drain, &record.reason);
            self.record(decision.in_dry_run(group.dry_run));
            if !group.dry_run {
                self.effects.push(self.drains.begin(node, record.clone(), None, judge));
            }
        }
    }

    fn retire(&mut self, plans: &Plans, now: Timestamp) {
        for (name, node) in &plans.down.retirements {
            let Some(group) = plans.group(name) else { continue };
            let Some(policy) = &group.spec.headroom else { continue };
            if !group.dry_run {
                if !self.node_writes.begin(&node.name, Purpose::Retire, now) {
                    continue;
                }
                self.memory_of(&group.cloud.name).retired_at = Some(now);
                // Pods may land until the scheduler has seen the taint, so `NoExecute` is a second step.
                let change = NodeChange::Retire(match policy.taint_effect {
                    TaintEffect::NoExecute => TaintEffect::NoSchedule,
                    effect @ (TaintEffect::NoSchedule | TaintEffect::PreferNoSchedule) => effect,
                });
                self.saver.hold(Effect::EditNode { node: node.clone(), change });
            }
            let why = "its group has more headroom than it needs";
            self.record(
                Decision::conclusion(Subject::node(node), Action::Retire, why).in_dry_run(group.dry_run),
            );
        }
        for node in &plans.down.evacuations {
            if self.node_writes.begin(&node.name, Purpose::Retire, now) {
                self.effects.push(Effect::EditNode { node: node.clone(), change: NodeChange::Evacuate });
            }
        }
    }

    /// Turns `NoExecute` taints back into `NoSchedule`. That removes nothing, so it need not wait for a
    /// fresh view or for other removals to show.
    pub(super) fn reprieve(&mut self, plans: &Plans, now: Timestamp) {
        for node in &plans.down.reprieves {
            if self.node_writes.begin(&node.name, Purpose::Reclaim, now) {
                self.effects.push(Effect::EditNode { node: node.clone(), change: NodeChange::Reprieve });
            }
        }
    }

    fn reap(&mut self, plans: &Plans, judge: &Judge<'_>) {
        for (name, instance) in &plans.down.strays {
            let Some(group) = plans.group(name) else { continue };
            if !group.dry_run && !self.reaping.insert(InstanceId::new(instance)) {
                continue;
            }
            let why = format!("the instance {instance} never registered");
            self.record(
                Decision::conclusion(Subject::group(name), Action::Terminate, why).in_dry_run(group.dry_run),
            );
            if !group.dry_run {
                self.memory_of(&group.cloud.name).reaping(instance, judge.now);
                self.saver.hold(Effect::Reap(Reap::new(group, instance, judge.cluster)));
            }
        }
    }

    pub(super) fn drained(&mut self, drain: &Drain, ending: Ending, now: Timestamp) {
        self.drains.end(drain, &ending);
        let (node, record) = (&drain.node().name, drain.record());
        if drain.cause().is_some() {
            self.mover.drain_ended(node, &ending);
        }
        let memory = self.memory_of(&record.auto_scaling_group);
        match ending {
            Ending::Removed(look) => {
                memory.removed(&record.instance, now);
                self.cloud.terminated(&record.instance, *look);
            }
            Ending::CalledOff(_) => memory.kept(&record.instance),
            Ending::Failed(_) => {
                memory.kept(&record.instance);
                memory.drain_failed_at = Some(now);
                if drain.is_unmarked() {
                    self.node_writes.refused(node, now);
                }
            }
            Ending::NothingToResume => self.node_writes.await_index(node, now),
        }
    }
}
