//! Turns plans into effects, and outcomes into memory.

mod commands;
mod moves;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::cloud_view::CloudView;
use super::drains::{self, Drains};
use super::inbox::Inbox;
use super::inquiries::Inquiries;
use super::node_writes::{NodeWrites, Purpose};
use super::plans::{DryRuns, Hindsight};
use super::promises::Promises;
use super::refusals::Refusals;
use super::resize::{Resizes, may_withdraw};
use super::restorations::Restorations;
use super::saver::Saver;
use super::shadow::Shadow;
use super::{Effect, Outcome, Plans, Poll, Reap, Resize, Snapshot, StuckPod, alerts, growth, stuck};
use crate::cloud::{CloudError, LaunchFailure, Look, Market};
use crate::config::Config;
use crate::decision::{Action, Alert, Decision, Subject};
use crate::disruption::Mover;
use crate::drain::{Drain, Ending, Record};
use crate::fleet::{Group, GroupMemory, Memory, taints};
use crate::gate::Judge;
use crate::ids::{InstanceId, ScalingGroupName};
use crate::node_change::NodeChange;
use crate::scale_down::{Remark, Stay};
use crate::taint::TaintEffect;
use crate::time::{Timestamp, Wake};

/// One step records why this many kinds of pod get no node, and why this many nodes stay.
const MAX_UNPLACED: usize = 100;
const MAX_KEPT: usize = 200;

/// What one step concluded.
#[non_exhaustive]
pub struct Round {
    pub effects: Vec<Effect>,
    pub plans: Plans,
    pub alerts: Vec<Alert>,
    pub stuck: Vec<StuckPod>,
    /// When to take the next step if nothing has changed by then.
    pub wake: Wake,
}

#[non_exhaustive]
pub struct Settled {
    pub effects: Vec<Effect>,
    pub needs_step: bool,
}

pub struct Engine {
    memory: Memory,
    saver: Saver,
    cloud: CloudView,
    awaits_instances: bool,
    resizes: Resizes,
    drains: Drains,
    /// The instances whose reaping has no outcome yet. A second call would be a second decrement.
    reaping: BTreeSet<InstanceId>,
    node_writes: NodeWrites,
    promises: Promises,
    refusals: Refusals,
    shadow: Shadow,
    mover: Mover,
    inquiries: Inquiries,
    inbox: Inbox,
    restorations: Restorations,
    /// By Auto Scaling group, when the last back-off that has been recorded began.
    announced_backoffs: BTreeMap<String, Timestamp>,
    /// Those of the call under way.
    effects: Vec<Effect>,
}

impl Engine {
    /// Takes the memory that the last leader saved.
    pub fn new(memory: Memory) -> Engine {
        Engine {
            saver: Saver::new(memory.clone()),
            resizes: Resizes::new(&memory),
            memory,
            cloud: CloudView::default(),
            awaits_instances: false,
            drains: Drains::default(),
            reaping: BTreeSet::new(),
            node_writes: NodeWrites::default(),
            promises: Promises::default(),
            refusals: Refusals::default(),
            shadow: Shadow::default(),
            mover: Mover::default(),
            inquiries: Inquiries::default(),
            inbox: Inbox::default(),
            restorations: Restorations::default(),
            announced_backoffs: BTreeMap::new(),
            effects: Vec::new(),
        }
    }

    pub fn step(&mut self, snapshot: Snapshot<'_>) -> Round {
        let (judge, now) = (snapshot.judge, snapshot.judge.now);
        self.cloud.want(Poll::of(judge.config).groups);
        self.call_off_orphaned_moves();
        let wanted = self.cloud.wanted();
        self.memory.retain(|name, _| wanted.iter().any(|group| group.as_str() == name));
        self.resizes.retain(wanted);

        // A node that refuses our writes sits out longer than its group, so that other nodes get a turn.
        let rest = judge.config.settings().scale_down.delay_after_failure * 2;
        let hindsight = Hindsight {
            resting: self.node_writes.resting(rest, now),
            bans: self.refusals.bans().clone(),
            reserved: self.mover.reserved(&self.memory),
            awaited: self.mover.awaited(),
        };
        if self.cloud.has_seen_all() {
            self.open_inbox(judge);
        }
        let mut plans =
            Plans::around(snapshot, self.cloud.groups(), &mut self.memory, hindsight, DryRuns::Apart);
        self.awaits_instances = plans.fleet.groups.iter().any(Group::awaits_instances);
        let mut wake = plans.wake;

        self.tend_drains(snapshot);
        self.record_setbacks(&plans, now);
        let (mut stuck, mut alerts) = (Vec::new(), Vec::new());
        // A plan made before every group has been seen would buy from the first that answered.
        if self.cloud.has_seen_all() {
            let mut mispredictions = self.promises.review(&plans, judge.cluster);
            mispredictions.extend(self.refusals.review(&plans, snapshot, &mut wake));
            self.effects.extend(mispredictions.into_iter().map(Effect::from));
            stuck = stuck::pods(&plans, &self.refusals, now, &mut wake);
            self.effects.extend(self.inquiries.ask(&plans.fleet, now, &mut wake));
            alerts = self.disrupt(&mut plans, snapshot, &mut wake);
            self.grow(&plans, judge, &mut wake);
            self.trace_boots(&plans, judge);
            self.take_back(&plans, judge);
            self.reprieve(&plans, now);
            self.shrink(&plans, snapshot);
            let comparisons = self.shadow.compare(&plans, now, &mut wake);
            self.effects.extend(comparisons.into_iter().map(Effect::from));
        }
        self.effects.extend(self.saver.flush(&self.memory, now, &mut wake));

        alerts.extend(alerts::alerts(judge, &self.cloud, &plans, &mut wake));
        alerts.extend(self.inquiries.notes());
        alerts.extend(self.inbox.alerts(now, &mut wake));
        alerts.extend(self.restorations.alerts(judge.cluster));
        alerts.extend(alerts::stuck_pods(&stuck));
        alerts.extend(self.node_writes.alerts(now, &mut wake));
        alerts.extend(self.saver.trouble().map(|why| Alert::new(Subject::Autoscaler, why)));
        Round { effects: std::mem::take(&mut self.effects), plans, alerts, stuck, wake }
    }

    pub fn settle(&mut self, outcome: Outcome, config: &Config, now: Timestamp) -> Settled {
        let mut needs_step = true;
        match outcome {
            Outcome::Polled { looks, failures } => {
                needs_step = self.cloud.polled(looks) || !failures.is_empty();
                for (group, failure) in failures {
                    self.launch_failed(&group, &failure, config, now);
                }
            }
            Outcome::PollFailed(error) => needs_step = self.cloud.poll_failed(error),
            Outcome::Saved(result) => {
                // A step raises or clears the alert, and wakes for the retry.
                needs_step = result.is_err() || self.saver.trouble().is_some();
                // A move's drains wait for it to be saved.
                needs_step |= self.memory.values().any(|group| !group.moves.is_empty());
                self.effects.extend(self.saver.settle(result, now));
                if !needs_step {
                    self.effects.extend(self.saver.flush(&self.memory, now, &mut Wake::default()));
                }
            }
            Outcome::Resized { resize, look, error } => self.resized(&resize, look, error, config, now),
            Outcome::Reaped { reap, look, has_registered } => {
                self.reaping.remove(&reap.instance);
                // The pause runs from the call, so that AWS's reads show it before another is made.
                self.memory_of(reap.group.as_str()).reaped_at = Some(now);
                if has_registered {
                    let why = format!("the instance {} has registered after all", reap.instance);
                    self.record(Decision::conclusion(Subject::NodeGroup(reap.node_group), Action::Keep, why));
                }
                self.cloud.take(look);
            }
            Outcome::Drained { drain, ending } => self.drained(&drain, ending, now),
            Outcome::NodeEdited { change: NodeChange::Trace(_), .. } => needs_step = false,
            Outcome::NodeEdited { node, change: NodeChange::Unmark, result }
            | Outcome::NodeDeleted { node, result } => {
                self.node_writes.end(&node, &result, now);
                if result.is_ok() {
                    self.effects.extend(self.drains.finish(&node));
                }
            }
            Outcome::NodeEdited { node, result, .. } => self.node_writes.end(&node, &result, now),
            Outcome::PodEdited { pod, result } => self.restorations.end(&pod, result, now),
            Outcome::Answered(reply) => self.inquiries.settle(reply, &mut self.memory, now),
            Outcome::Received(result) => {
                let receipts;
                (receipts, needs_step) = self.inbox.receive(result, &self.cloud, now);
                if !receipts.is_empty() {
                    self.effects.push(Effect::DeleteMessages(receipts));
                }
            }
            Outcome::HookCompleted { completion, result } => {
                self.inbox.hook_completed(completion, result, &mut self.memory, now);
            }
        }
        Settled { effects: std::mem::take(&mut self.effects), needs_step }
    }

    /// How long after the end of one poll the next is due. `None` while there is no group.
    pub fn poll_pause(&self, scan_interval: Duration) -> Option<Duration> {
        let has_groups = !self.cloud.wanted().is_empty();
        has_groups.then(|| self.cloud.poll_pause(scan_interval, self.awaits_instances))
    }

    pub fn poll(&self) -> Poll {
        let mut poll = Poll { groups: self.cloud.wanted().to_vec(), ..Poll::default() };
        for (name, memory) in self.memory.iter().filter(|(_, memory)| !memory.failing) {
            if let Some(since) = memory.short_since {
                poll.short_since.insert(ScalingGroupName::new(name), since);
            }
        }
        poll
    }

    /// Whether AWS has answered for this group, even if only to say that there is none.
    pub fn has_seen(&self, group: &str) -> bool {
        self.cloud.has_seen(group)
    }

    fn record(&mut self, decision: Decision) {
        self.effects.push(decision.into());
    }

    fn memory_of(&mut self, scaling_group: &str) -> &mut GroupMemory {
        self.memory.entry(scaling_group.to_owned()).or_default()
    }

    fn record_setbacks(&mut self, plans: &Plans, now: Timestamp) {
        for (node, why) in &plans.duds {
            self.record(Decision::act(Subject::Node(node.clone()), Action::Mispredict, why));
        }
        let before = std::mem::take(&mut self.announced_backoffs);
        for group in &plans.fleet.groups {
            let Some(backoff) = group.memory.backoff.as_ref().filter(|backoff| now < backoff.until) else {
                continue;
            };
            if before.get(&group.cloud.name) != Some(&backoff.since) {
                self.record(Decision::conclusion(
                    Subject::group(&group.name),
                    Action::BackOff,
                    &backoff.reason,
                ));
            }
            self.announced_backoffs.insert(group.cloud.name.clone(), backoff.since);
        }
    }

    /// Ends, resumes and calls off drains, as far as that needs nothing from AWS.
    fn tend_drains(&mut self, snapshot: Snapshot<'_>) {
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

    fn grow(&mut self, plans: &Plans, judge: &Judge<'_>, wake: &mut Wake) {
        for group in plans.fleet.groups.iter().filter(|group| group.is_live()) {
            if self.cloud.is_resizing(&group.cloud.name) {
                continue;
            }
            let memory = self.memory.entry(group.cloud.name.clone()).or_default();
            if let Some(growth) = plans.up.growth.get(&group.name)
                && !growth.now().is_empty()
            {
                let units = growth.now().len() as u32 * group.cloud.unit();
                if self.resizes.may_be_above(group, group.units() + units, judge.now, wake) {
                    continue;
                }
                let (decision, request) = growth::scale_up(&plans.fleet, group, growth, judge);
                if !growth.causes.is_empty() {
                    memory.grew_for_demand_at = Some(judge.now);
                }
                memory.request(units, group.units() + units, growth.now(), judge.now);
                memory.requests.push((units, request));
                self.resize(group, group.units() + units, decision);
            } else if memory.failing && memory.owed > 0 && may_withdraw(&group.cloud) {
                let floor = group.cloud.live_units().max(group.cloud.min);
                let to = group.cloud.desired.saturating_sub(memory.owed).max(floor);
                memory.desired = Some(to);
                let why = format!("AWS cannot deliver, so the desired capacity goes back to {to}");
                self.resize(group, to, Decision::act(Subject::group(&group.name), Action::Withdraw, why));
            }
        }
        let unplaced = plans.shadow.as_ref().unwrap_or(&plans.up).unplaced.iter().take(MAX_UNPLACED);
        self.effects.extend(unplaced.filter_map(growth::no_scale_up).map(Effect::from));
    }

    fn resize(&mut self, group: &Group, to: u32, announcement: Decision) {
        self.cloud.begin_resize(&group.cloud, to);
        self.saver.hold(Effect::Resize(self.resizes.begin(group, to, announcement)));
    }

    /// Follows each node that was launched for a trace until it is Ready.
    fn trace_boots(&mut self, plans: &Plans, judge: &Judge<'_>) {
        for group in &plans.fleet.groups {
            for (member, node) in group.nodes() {
                let Some(request) = &member.sighting.request else { continue };
                if !node.ready {
                    continue;
                }
                self.memory_of(&group.cloud.name).booted(&member.instance.id);
                self.record(growth::boot(group, &member.instance, node, request));
                if !judge.config.canaries.is_empty() {
                    let change = NodeChange::Trace(request.traces.clone());
                    self.saver.hold(Effect::EditNode { node: node.clone(), change });
                }
            }
        }
    }

    /// Calls off the drains and retirements that the plans no longer want.
    fn take_back(&mut self, plans: &Plans, judge: &Judge<'_>) {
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

    fn shrink(&mut self, plans: &Plans, snapshot: Snapshot<'_>) {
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
            if self.drains.contains(&node.name) {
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

    /// It removes nothing, so it need not wait for a fresh view or for other removals to show.
    fn reprieve(&mut self, plans: &Plans, now: Timestamp) {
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

    fn launch_failed(
        &mut self,
        group: &ScalingGroupName,
        failure: &LaunchFailure,
        config: &Config,
        now: Timestamp,
    ) {
        let Some(cloud) = self.cloud.groups().get(group.as_str()).cloned() else { return };
        let settings = &config.settings().scale_up;
        self.memory_of(group.as_str()).activity_failed(&failure.message, &cloud.zones, settings, now);
        if !failure.is_spot_quota() {
            return;
        }
        // The quota is the account's, so another Spot group would only fail in its turn.
        for other in self.cloud.groups().values().filter(|other| other.name != cloud.name) {
            if other.launch.as_ref().is_ok_and(|launch| launch.market == Some(Market::Spot)) {
                let why = format!("{group} has run into the quota for Spot instances");
                self.memory.entry(other.name.clone()).or_default().back_off(why, settings, now);
            }
        }
    }

    fn resized(
        &mut self,
        resize: &Resize,
        look: Look,
        error: Option<CloudError>,
        config: &Config,
        now: Timestamp,
    ) {
        if !matches!(error, Some(CloudError::Refused(_) | CloudError::Throttled(_))) {
            self.resizes.may_have_set(resize, now);
        }
        let Some(error) = error else {
            self.cloud.resized(look);
            self.effects.extend(self.resizes.succeeded(&resize.group).map(Effect::from));
            return;
        };
        self.resizes.failed(&resize.group);
        let desired = self.cloud.resize_failed(look);
        let memory = self.memory_of(resize.group.as_str());
        memory.resize_failed(desired, resize.from.saturating_sub(resize.to));
        if let CloudError::Refused(why) = error {
            memory.owed = 0;
            memory.back_off(why, &config.settings().scale_up, now);
        }
    }

    fn drained(&mut self, drain: &Drain, ending: Ending, now: Timestamp) {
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
