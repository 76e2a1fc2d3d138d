//! A drain's next task, from its record and the live facts. A fact that is missing is asked for.

use std::sync::Arc;
use std::time::Duration;

use super::facts::{Facts, Marks, Round};
use super::surge::{self, PodEdit, Successor};
use super::{Blocker, Cause, EVICT_DAEMON, Fate, Record, Rules, Step, Workloads};
use crate::annotations::DELAY_DELETION;
use crate::capacity::Decrement;
use crate::cloud::{AWS_LAG, Instance, Lifecycle, Look, ScalingGroup};
use crate::cluster::Pod;
use crate::fleet::HandsOff;
use crate::gate::Judge;
use crate::node_change::NodeChange;
use crate::spec::AutoscalerSpec;
use crate::time::{Timestamp, after};

pub(super) const RETRY: Duration = Duration::from_secs(1);
pub(super) const MAX_CALLS: u32 = 6;
/// The shortest pause between two rounds of evictions.
const ROUND_PAUSE: Duration = Duration::from_millis(100);
/// DaemonSet pods get their own grace period, but the node waits no longer than this for them.
const DAEMON_WAIT: Duration = Duration::from_secs(60);
/// How long a `delay-deletion` annotation may keep an emptied node.
const DELETION_DELAY: Duration = Duration::from_secs(120);
/// A view that becomes fresh again counts as a change, which ends any wait.
const UNTIL_FRESH: Task = Task::Wait(Timestamp::MAX);
const UNTIL_CLEARED: Task = Task::Wait(Timestamp::MAX);

/// Reads go past every cache. Each write follows a check of the Lease.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Task {
    ReadNode,
    ReadPods,
    /// No other write to the group may be made from this read until the drain next waits or ends.
    ReadGroup,
    ReadPauses,
    ReadNodesOfInstance,
    EditNode(NodeChange),
    /// Lets the pod go from its ReplicaSet.
    ReleasePod(Arc<Pod>, PodEdit),
    Evict(Vec<Eviction>),
    RaiseDesired(u32),
    Terminate,
    /// Until this time at most. Any change to the cluster or the config ends it, as do a call-off and a clearance.
    Wait(Timestamp),
    Finish(Ending),
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Eviction {
    pub pod: Arc<Pod>,
    /// In place of the pod's own grace period.
    pub grace: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Ending {
    /// With the group as it is afterwards.
    Removed(Box<Look>),
    CalledOff(String),
    Failed(String),
    NothingToResume,
}

pub(super) fn next(record: &Record, facts: &Facts, judge: &Judge<'_>, is_view_fresh: bool) -> Task {
    let settings = judge.config.settings();
    let situation = Situation { record, facts, judge, settings: &settings, is_view_fresh };
    situation.task().unwrap_or_else(Task::Finish)
}

struct Situation<'a> {
    record: &'a Record,
    facts: &'a Facts,
    judge: &'a Judge<'a>,
    settings: &'a AutoscalerSpec,
    /// A pod's fate also depends on its owner, its budgets and the gate, which come from the index.
    is_view_fresh: bool,
}

impl Situation<'_> {
    /// An error ends the drain with the node kept.
    fn task(&self) -> Result<Task, Ending> {
        if let Some(why) = &self.facts.failure {
            return Err(Ending::Failed(why.clone()));
        }
        let has_lost_its_plan =
            self.record.step == Step::Settling && self.record.reason.terms().needs_its_plan;
        match self.facts.marks {
            Marks::Unwritten => {
                return Ok(Task::EditNode(NodeChange::Mark(self.record.clone(), self.facts.cause)));
            }
            Marks::Unconfirmed => return Ok(Task::ReadNode),
            Marks::Absent => return Err(Ending::NothingToResume),
            Marks::Inherited if has_lost_its_plan => {
                return Err(Ending::CalledOff("a new leader found it not yet begun".into()));
            }
            Marks::Inherited | Marks::Ours => {}
        }
        match self.record.step {
            Step::Settling => self.settle(),
            Step::Evicting => self.evict_workloads(),
            Step::Detaching if self.record.reason.terms().workloads != Workloads::Abandoned => self.detach(),
            Step::Detaching | Step::Terminating => self.terminate(),
        }
    }

    fn end_if_called_off(&self) -> Result<(), Ending> {
        match &self.facts.called_off {
            Some(why) => Err(Ending::CalledOff(why.clone())),
            None => Ok(()),
        }
    }

    /// The wait for a period to end, unless it has.
    fn wait(&self, since: Timestamp, period: Duration) -> Option<Task> {
        let end = after(since, period);
        (self.judge.now < end).then_some(Task::Wait(end))
    }

    fn wait_for_pods(&self, round: &Round, longest: Duration) -> Option<Task> {
        let have_gone = round.leaving.iter().all(|uid| !self.judge.cluster.pods.contains_key(uid));
        if have_gone { None } else { self.wait(round.ended, longest) }
    }

    fn advance(&self, step: Step) -> Task {
        Task::EditNode(NodeChange::Advance { step, volumes: self.record.volumes.clone() })
    }

    fn evict<'p>(&self, pods: impl Iterator<Item = &'p Arc<Pod>>) -> Task {
        let cap = self.settings.drain.max_grace_period;
        let eviction =
            |pod: &Arc<Pod>| Eviction { pod: pod.clone(), grace: cap.filter(|cap| *cap < pod.grace) };
        Task::Evict(pods.map(eviction).collect())
    }

    fn rules(&self) -> Rules<'_> {
        let group = self.judge.config.node_groups.get(&self.record.group);
        let surges =
            group.is_some_and(|group| group.spec.policy(self.settings).surge) && !self.facts.cannot_surge;
        Rules::new(self.settings, self.judge).surging_on(surges.then(|| self.facts.node.clone()))
    }

    /// The workloads that have yet to leave, or the ending that one of them calls for.
    fn remaining<'p>(&self, pods: &'p [Arc<Pod>]) -> Result<Vec<&'p Arc<Pod>>, Ending> {
        let (rules, workloads) = (self.rules(), self.record.reason.terms().workloads);
        let kept_by = |pod: &Pod, blocker| Ending::Failed(format!("the pod {pod} keeps the node: {blocker}"));
        let mut remaining = Vec::new();
        for pod in pods {
            match rules.fate(pod) {
                Fate::Daemon | Fate::Ignore(_) => {}
                // The node is lost in any case, so no pod is a reason to put it back in service.
                _ if self.facts.cause == Some(Cause::Interruption) => remaining.push(pod),
                Fate::Block(blocker @ Blocker::Protected(_)) => return Err(kept_by(pod, blocker)),
                _ if workloads == Workloads::Abandoned => {}
                Fate::Await => remaining.push(pod),
                _ if workloads == Workloads::Absent || !self.facts.judged.contains(&pod.uid) => {
                    let why = format!("the pod {pod} landed on the node");
                    // It may be the replacement of one that was evicted, so the next try must wait.
                    let has_evicted = self.record.step != Step::Settling && workloads != Workloads::Absent;
                    return Err(if has_evicted { Ending::Failed(why) } else { Ending::CalledOff(why) });
                }
                // A budget may have room again in a moment; the Eviction API has the last word on that.
                Fate::Block(Blocker::Budget(_)) => remaining.push(pod),
                Fate::Block(blocker) if workloads == Workloads::Evicted => return Err(kept_by(pod, blocker)),
                Fate::Block(_) | Fate::Move | Fate::Evict => remaining.push(pod),
            }
        }
        Ok(remaining)
    }

    fn settle(&self) -> Result<Task, Ending> {
        self.end_if_called_off()?;
        if let Some(wait) = self.wait(self.record.since, self.settings.drain.settle_time) {
            return Ok(wait);
        }
        let Some(pods) = &self.facts.reads.pods else { return Ok(Task::ReadPods) };
        let mut volumes = Vec::new();
        for claim in self.remaining(pods)?.into_iter().flat_map(|pod| &pod.claims) {
            let volume = self.judge.cluster.claims.get(claim).and_then(|claim| claim.volume.as_deref());
            volumes.extend(volume.map(str::to_owned));
        }
        Ok(Task::EditNode(NodeChange::Advance { step: Step::Evicting, volumes }))
    }

    fn evict_workloads(&self) -> Result<Task, Ending> {
        self.end_if_called_off()?;
        if let Some(round) = &self.facts.round {
            // A steered drain waits for much else, so whoever steers it keeps the time.
            let is_overdue = self.facts.cause.is_none()
                && round.ended >= after(self.record.since, self.settings.drain.max_eviction_time);
            match &round.refusal {
                Some(_) if is_overdue && self.record.reason.is_forced() => {
                    return Ok(self.advance(Step::Detaching));
                }
                Some(refusal) if is_overdue => return Err(Ending::Failed(refusal.clone())),
                Some(_) | None => {}
            }
            if let Some(wait) = self.wait_for_pods(round, RETRY).or(self.wait(round.ended, ROUND_PAUSE)) {
                return Ok(wait);
            }
        }
        if !self.is_view_fresh {
            return Ok(UNTIL_FRESH);
        }
        if self.awaits_clearance() {
            return Ok(UNTIL_CLEARED);
        }
        let Some(pods) = &self.facts.reads.pods else { return Ok(Task::ReadPods) };
        let remaining = self.remaining(pods)?;
        if !remaining.is_empty() {
            self.evict_those_due(remaining)
        } else if self.facts.cause.is_none() || self.facts.clearance.may_finish {
            Ok(self.advance(Step::Detaching))
        } else {
            Ok(UNTIL_CLEARED)
        }
    }

    /// Whether the index shows that there is nothing to do, which spares the API server a read.
    fn awaits_clearance(&self) -> bool {
        let Facts { cause, clearance, judged, .. } = self.facts;
        let stays = |uid| {
            self.judge.cluster.pods.get(uid).is_some_and(|pod| pod.is_workload() && pod.deleted.is_none())
        };
        cause.is_some()
            && !clearance.pods.iter().any(stays)
            && (!clearance.may_finish || judged.iter().any(stays))
    }

    fn evict_those_due(&self, remaining: Vec<&Arc<Pod>>) -> Result<Task, Ending> {
        let (rules, Facts { cause, clearance, .. }) = (self.rules(), self.facts);
        let mut due = Vec::new();
        for pod in remaining {
            if pod.deleted.is_some() || (cause.is_some() && !clearance.pods.contains(&pod.uid)) {
                continue;
            }
            let is_overdue = clearance.overdue.contains(&pod.uid);
            let may_go = match rules.fate(pod) {
                Fate::Block(Blocker::Protected(_)) => false,
                Fate::Block(Blocker::Budget(_)) => true,
                Fate::Block(_) => is_overdue || *cause != Some(Cause::Interruption),
                _ => true,
            };
            if !may_go {
                continue;
            }
            if is_overdue || self.record.reason.is_forced() {
                due.push(pod);
            } else if pod.is_released() {
                if self.has_successor(pod)? {
                    due.push(pod);
                }
            } else if rules.surges(pod)
                && let Some(edit) = surge::release(pod, self.judge.now)
            {
                return Ok(Task::ReleasePod(pod.clone(), edit));
            } else {
                due.push(pod);
            }
        }
        Ok(self.evict(due.into_iter()))
    }

    fn has_successor(&self, pod: &Pod) -> Result<bool, Ending> {
        let why = match surge::successor(pod, self.judge.cluster, self.judge.now) {
            Successor::Ready => return Ok(true),
            Successor::Awaited => return Ok(false),
            Successor::Late => "has not become Ready",
            Successor::Missing => "has not been created; a ResourceQuota or a webhook may refuse it",
        };
        if self.facts.cause == Some(Cause::Interruption) {
            return Ok(false);
        }
        Err(Ending::Failed(format!("the successor of the pod {pod} {why}")))
    }

    /// The volumes' driver is a DaemonSet too, so those go last.
    fn detach(&self) -> Result<Task, Ending> {
        self.end_if_called_off()?;
        if let Some(round) = &self.facts.round {
            return match self.wait_for_pods(round, DAEMON_WAIT) {
                Some(wait) => Ok(wait),
                None => self.terminate(),
            };
        }
        if let Some(wait) = self.wait_for_volumes().or(self.wait_for_delays()) {
            return Ok(wait);
        }
        if !self.is_view_fresh {
            return Ok(UNTIL_FRESH);
        }
        let Some(pods) = &self.facts.reads.pods else { return Ok(Task::ReadPods) };
        self.remaining(pods)?;
        // As in Cluster Autoscaler, those of a node that was empty are evicted only if they ask for it.
        let rules = self.rules();
        let is_evicted = |pod: &&Arc<Pod>| {
            rules.fate(pod) == Fate::Daemon
                && (!self.record.reason.expects_empty() || pod.annotation(EVICT_DAEMON) == Some("true"))
        };
        Ok(self.evict(pods.iter().filter(is_evicted)))
    }

    fn wait_for_volumes(&self) -> Option<Task> {
        let here = self.judge.cluster.attachments.values().filter(|found| found.node == self.facts.node);
        let mut attached = here.filter_map(|attachment| attachment.volume.as_deref());
        if !attached.any(|volume| self.record.volumes.iter().any(|ours| ours == volume)) {
            return None;
        }
        self.wait(self.record.since, self.settings.drain.volume_detach_timeout)
    }

    fn wait_for_delays(&self) -> Option<Task> {
        let node = self.judge.cluster.nodes.get(&self.facts.node)?;
        if !node.annotations.keys().any(|key| key.starts_with(DELAY_DELETION)) {
            return None;
        }
        self.wait(self.record.since, DELETION_DELAY)
    }

    /// The call has no idempotency token. While an earlier one is in doubt, nothing but AWS's answer may end
    /// the drain, and it is taken to have failed only if the instance is still in service `AWS_LAG` later.
    fn terminate(&self) -> Result<Task, Ending> {
        let calls = &self.facts.calls;
        let removed = |look: &Look| Ok(Task::Finish(Ending::Removed(Box::new(look.clone()))));
        if let Some(look) = &calls.success {
            return removed(look);
        }
        if calls.in_doubt_since.is_none() {
            self.end_if_called_off()?;
            if !self.is_view_fresh {
                return Ok(UNTIL_FRESH);
            }
        }
        let Some(look) = &self.facts.reads.group else {
            return Ok(self.wait(calls.next_look, Duration::ZERO).unwrap_or(Task::ReadGroup));
        };
        let Some(group) = &look.found else {
            return Err(Ending::Failed("its Auto Scaling group has gone".into()));
        };
        let Some(instance) = group.instance(&self.record.instance) else {
            return match calls.in_doubt_since {
                Some(_) => removed(look),
                None => Err(Ending::Failed("its instance has left the group".into())),
            };
        };
        match &instance.state {
            Lifecycle::Terminating => removed(look),
            Lifecycle::Other(state) => Err(Ending::Failed(format!("its instance is in the state {state}"))),
            Lifecycle::Live => match calls.in_doubt_since {
                Some(since) if self.judge.now < after(since, AWS_LAG) => Ok(Task::Wait(calls.next_look)),
                Some(_) | None => self.call(group, instance),
            },
        }
    }

    /// The last checks, in the order in which their answers go stale, and then the call.
    fn call(&self, group: &ScalingGroup, instance: &Instance) -> Result<Task, Ending> {
        let (reads, calls) = (&self.facts.reads, &self.facts.calls);
        self.end_if_called_off()?;
        if calls.count >= MAX_CALLS {
            return Err(Ending::Failed(calls.last_error.clone()));
        }
        if !self.is_view_fresh {
            return Ok(UNTIL_FRESH);
        }
        let Some(pauses) = &reads.pauses else { return Ok(Task::ReadPauses) };
        if pauses.covers(&self.record.group) {
            return Err(Ending::CalledOff(HandsOff::Paused.to_string()));
        }
        if self.record.decrement {
            // Somebody else may have lowered the size since the drain began.
            let spec = self.judge.config.node_groups.get(&self.record.group).map(|object| &object.spec);
            if spec.is_some_and(|spec| group.desired <= spec.min_size) && !reads.is_surplus(&instance.id) {
                return Err(Ending::Failed("its group has come down to its minSize".into()));
            }
            match Decrement::of(group, instance) {
                Decrement::Allowed => {}
                Decrement::AfterRaising(_) if reads.is_surplus(&instance.id) => {}
                Decrement::AfterRaising(to) => return Ok(Task::RaiseDesired(to)),
                Decrement::AtMinimum => {
                    return Err(Ending::Failed("the Auto Scaling group is at its minimum".into()));
                }
                Decrement::Unsafe => {
                    return Err(Ending::Failed(
                        "AWS has launched an instance ahead of ending another".into(),
                    ));
                }
            }
        }
        if !reads.is_termination_recorded {
            return Ok(self.advance(Step::Terminating));
        }
        let Some(pods) = &reads.pods else { return Ok(Task::ReadPods) };
        if let Some(pod) = self.remaining(pods)?.first()
            && !self.record.reason.is_forced()
        {
            return Err(Ending::CalledOff(format!("the pod {pod} is on the node")));
        }
        // This drain has not looked at the pods of another Node of the same instance.
        let Some(nodes) = &reads.nodes_of_instance else { return Ok(Task::ReadNodesOfInstance) };
        if let Some(twin) =
            nodes.iter().find(|node| node.name != self.facts.node && node.ready && !node.anonymous)
        {
            return Err(Ending::CalledOff(format!("its instance has registered again, as {}", twin.name)));
        }
        Ok(Task::Terminate)
    }
}
