//! Turns plans into effects, and outcomes into memory.

mod commands;
mod growth;
mod launches;
mod moves;
mod removals;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::attachments::Attachments;
use super::cloud_view::CloudView;
use super::drains::Drains;
use super::inbox::Inbox;
use super::inquiries::Inquiries;
use super::node_writes::NodeWrites;
use super::nominations::Nominations;
use super::orders::Orders;
use super::plans::{DryRuns, Hindsight};
use super::promises::Promises;
use super::refusals::Refusals;
use super::resize::Resizes;
use super::restorations::Restorations;
use super::saver::Saver;
use super::shadow::Shadow;
use super::sweeps::Sweeps;
use super::{Effect, Outcome, Plans, Poll, Reply, Snapshot, StuckPod, alerts, stuck};
use crate::config::Config;
use crate::decision::{Action, Alert, Decision, Subject};
use crate::disruption::Mover;
use crate::fleet::{Group, GroupMemory, Memory};
use crate::ids::{InstanceId, ScalingGroupName};
use crate::node_change::NodeChange;
use crate::scale_up::Party;
use crate::time::{Timestamp, Wake, after};

/// Nothing is bought while a fleet waits to hear what there is and at what price, for at most this long.
const FLEET_PATIENCE: Duration = Duration::from_secs(30);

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
    orders: Orders,
    sweeps: Sweeps,
    attachments: Attachments,
    fleet_waits_since: Option<Timestamp>,
    /// The pods that the last plan put on each new node.
    parties: Vec<Party>,
    nominations: Nominations,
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
    /// The effects gathered so far by the `step` or `settle` under way.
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
            orders: Orders::default(),
            sweeps: Sweeps::default(),
            attachments: Attachments::default(),
            fleet_waits_since: None,
            parties: Vec::new(),
            nominations: Nominations::default(),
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
        self.follow_config(judge.config);
        self.review_launches(now);

        // A node that refuses our writes sits out longer than its group, so that other nodes get a turn.
        let rest = judge.config.settings().scale_down.delay_after_failure * 2;
        let hindsight = Hindsight { resting: self.node_writes.resting(rest, now), ..self.hindsight() };
        if self.cloud.has_seen_all() {
            self.open_inbox(judge);
        }
        let mut plans =
            Plans::around(snapshot, self.cloud.groups(), &mut self.memory, hindsight, DryRuns::Apart);
        self.awaits_instances = plans.fleet.groups.iter().any(Group::awaits_instances)
            || self.memory.values().any(GroupMemory::is_launching);
        self.parties.clone_from(&plans.up.parties);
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
            alerts = self.tend_launches(&plans, snapshot, &mut wake);
            let is_informed = self.are_fleets_informed(now, &mut wake);
            alerts.extend(self.disrupt(&mut plans, snapshot, is_informed, &mut wake));
            if is_informed {
                self.grow(&plans, judge, &mut wake);
            }
            if snapshot.is_fresh {
                self.effects.extend(self.nominations.begin(&plans, judge.cluster, now, &mut wake));
            }
            self.trace_boots(&plans, judge);
            self.take_back(&plans, judge);
            self.reprieve(&plans, now);
            self.shrink(&plans, snapshot);
            if is_informed {
                let comparisons = self.shadow.compare(&plans, now, &mut wake);
                self.effects.extend(comparisons.into_iter().map(Effect::from));
            }
        }
        self.effects.extend(self.saver.flush(&self.memory, now, &mut wake));

        alerts.extend(alerts::alerts(judge, &self.cloud, &plans, &mut wake));
        alerts.extend(self.inquiries.notes());
        alerts.extend(self.nominations.note());
        alerts.extend(self.inbox.alerts(now, &mut wake));
        alerts.extend(self.restorations.alerts(judge.cluster));
        alerts.extend(alerts::stuck_pods(&stuck));
        alerts.extend(self.node_writes.alerts(now, &mut wake));
        alerts.extend(self.saver.trouble().map(|why| Alert::new(Subject::Autoscaler, why)));
        Round { effects: std::mem::take(&mut self.effects), plans, alerts, stuck, wake }
    }

    /// A group whose NodeGroup has gone is still followed until all that was launched for it is attached.
    fn follow_config(&mut self, config: &Config) {
        let mut wanted = Poll::of(config).groups;
        let launching = self.memory.iter().filter(|(_, memory)| memory.is_launching());
        wanted.extend(launching.map(|(name, _)| ScalingGroupName::new(name)));
        wanted.sort();
        wanted.dedup();
        self.cloud.want(wanted);
        self.call_off_orphaned_moves();
        let wanted = self.cloud.wanted();
        self.memory.retain(|name, _| wanted.iter().any(|group| group.as_str() == name));
        self.resizes.retain(wanted);
    }

    fn hindsight(&self) -> Hindsight {
        Hindsight {
            resting: BTreeMap::new(),
            bans: self.refusals.bans().clone(),
            parties: self.parties.clone(),
            reserved: self.mover.reserved(&self.memory),
            awaited: self.mover.awaited(),
        }
    }

    /// A plan made any sooner would pass the fleet over, or choose by guessed prices.
    fn are_fleets_informed(&mut self, now: Timestamp, wake: &mut Wake) -> bool {
        if !self.inquiries.are_awaited_by_a_fleet() && !self.sweeps.is_awaited() {
            self.fleet_waits_since = None;
            return true;
        }
        wake.reached(after(*self.fleet_waits_since.get_or_insert(now), FLEET_PATIENCE), now)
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
            Outcome::Launched { launch, result } => self.launched(&launch, result, config, now),
            Outcome::Attached { attach, result } => self.attachments.attached(&attach, &result, now),
            Outcome::Abandoned { abandon, verdict } => self.abandoned(&abandon, verdict, config, now),
            Outcome::Nominated(result) => self.nominations.end(result, now),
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
            Outcome::Answered(Reply::Tagged(result)) => self.swept(result, config, now),
            Outcome::Answered(reply) => self.inquiries.settle(reply, &mut self.memory, now),
            Outcome::Received(result) => {
                let received = self.inbox.receive(result, &self.cloud, now);
                needs_step = received.needs_step;
                if !received.deletable.is_empty() {
                    self.effects.push(Effect::DeleteMessages(received.deletable));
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
}
