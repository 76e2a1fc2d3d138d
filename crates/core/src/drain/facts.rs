//! One drain under way: its record, and what has been read and done since this leader took it up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::next::{MAX_CALLS, RETRY, Task, next};
use super::{Cause, Clearance, Record, Step};
use crate::capacity::is_surplus;
use crate::cloud::{CloudError, Look};
use crate::cluster::{Cluster, Name, Node, Pod};
use crate::fleet::Pauses;
use crate::gate::Judge;
use crate::node_change::NodeChange;
use crate::time::{Timestamp, after};
use crate::trace::Context;

/// What came of a [`Task`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reply {
    /// `None` if it has gone.
    Node(Option<Box<Node>>),
    Pods(Vec<Arc<Pod>>),
    Group(Box<Look>),
    Pauses(Pauses),
    NodesOfInstance(Vec<Node>),
    Edited(NodeChange),
    /// Each pod, with why its eviction was refused. One that had gone already counts as evicted.
    Evicted(Vec<(Arc<Pod>, Result<(), String>)>),
    PodReleased(Result<(), String>),
    DesiredRaised(u32),
    /// With when the call ended.
    Terminated(Result<(), CloudError>, Instant),
    /// Time has passed, so nothing that was read still holds.
    Waited,
    /// Any other read or write has failed, or the Lease is lost.
    Failed(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Marks {
    /// They are yet to be written.
    #[default]
    Unwritten,
    Ours,
    /// The index shows an earlier leader's, and it may be behind.
    Unconfirmed,
    Inherited,
    /// The index was behind.
    Absent,
}

/// Live reads. They hold only until the drain next waits.
#[derive(Clone, Debug, Default)]
pub(super) struct Reads {
    pub pods: Option<Vec<Arc<Pod>>>,
    pub group: Option<Look>,
    pub pauses: Option<Pauses>,
    pub nodes_of_instance: Option<Vec<Node>>,
    /// The Node was found fit to go, and now says that the instance may have been terminated.
    pub is_termination_recorded: bool,
}

impl Reads {
    pub fn is_surplus(&self, id: &str) -> bool {
        let Some(group) = self.group.as_ref().and_then(|look| look.found.as_ref()) else { return false };
        group.instance(id).is_some_and(|instance| is_surplus(group, instance))
    }
}

/// The last round of evictions in this step.
#[derive(Clone, Debug)]
pub(super) struct Round {
    pub ended: Timestamp,
    /// The UIDs of the pods that are waited for.
    pub leaving: Vec<Name>,
    pub refusal: Option<String>,
}

/// The calls to terminate the instance.
#[derive(Clone, Debug, Default)]
pub(super) struct Calls {
    pub count: u32,
    pub last_error: String,
    /// Since when one of them may have taken effect unseen.
    pub in_doubt_since: Option<Timestamp>,
    pub next_look: Timestamp,
    /// The group as it is after one that succeeded, whatever AWS's reads say for now.
    pub success: Option<Look>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    pub node: Name,
    pub marks: Marks,
    pub cause: Option<Cause>,
    pub clearance: Clearance,
    /// A pod could not be released, and the node is lost whatever we do.
    pub cannot_surge: bool,
    /// The UIDs of the pods that were on the node when it was chosen. No other workload is ever evicted.
    pub judged: BTreeSet<Name>,
    pub called_off: Option<String>,
    pub failure: Option<String>,
    pub reads: Reads,
    pub round: Option<Round>,
    pub calls: Calls,
}

/// Do what [`Drain::next`] says and hand the reply to [`Drain::settle`], until it says [`Task::Finish`].
#[derive(Clone, Debug)]
pub struct Drain {
    node: Arc<Node>,
    record: Record,
    trace: Context,
    facts: Facts,
}

impl Drain {
    pub fn begin(node: &Arc<Node>, record: Record, cluster: &Cluster, trace: Context) -> Drain {
        let pods = cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
        let judged = pods.map(|pod| pod.uid.clone()).collect();
        let facts = Facts { node: node.name.clone(), judged, ..Facts::default() };
        Drain { node: node.clone(), record, trace, facts }
    }

    /// Takes up a drain whose record the index shows.
    pub fn resume(node: &Arc<Node>, record: Record, cluster: &Cluster, trace: Context) -> Drain {
        let mut drain = Drain::begin(node, record, cluster, trace);
        drain.facts.marks = Marks::Unconfirmed;
        drain.with_cause(Cause::of(node))
    }

    /// With a cause, it goes only as far as it is cleared to.
    pub fn with_cause(mut self, cause: Option<Cause>) -> Drain {
        self.facts.cause = cause;
        self
    }

    pub fn cause(&self) -> Option<Cause> {
        self.facts.cause
    }

    /// Replaces the drain's clearance.
    pub fn clear(&mut self, clearance: Clearance) {
        if self.record.step == Step::Evicting && self.facts.clearance != clearance {
            self.facts.round = None;
        }
        self.facts.clearance = clearance;
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether the call that terminates the instance lowers the desired capacity.
    pub fn decrements(&self) -> bool {
        self.record.decrement && !self.facts.reads.is_surplus(&self.record.instance)
    }

    /// The parent of the spans of its calls.
    pub fn trace(&self) -> Context {
        self.trace
    }

    pub(crate) fn is_unmarked(&self) -> bool {
        self.facts.marks == Marks::Unwritten
    }

    pub fn next(&self, judge: &Judge<'_>, is_view_fresh: bool) -> Task {
        next(&self.record, &self.facts, judge, is_view_fresh)
    }

    /// The drain ends at its next step, unless its instance may have been terminated already.
    pub fn call_off(&mut self, why: String) {
        self.facts.called_off = Some(why);
    }

    pub fn settle(&mut self, reply: Reply, now: Timestamp) {
        let facts = &mut self.facts;
        match reply {
            Reply::Node(live) => self.confirm(live.and_then(|node| Record::of(&node))),
            Reply::Pods(pods) => facts.reads.pods = Some(pods),
            Reply::Group(look) => {
                facts.reads.group = Some(*look);
                facts.calls.next_look = after(now, RETRY);
            }
            Reply::Pauses(pauses) => facts.reads.pauses = Some(pauses),
            Reply::NodesOfInstance(nodes) => facts.reads.nodes_of_instance = Some(nodes),
            Reply::Edited(change) => self.edited(change, now),
            Reply::Evicted(results) => self.evicted(results, now),
            Reply::PodReleased(Ok(())) => facts.reads.pods = None,
            Reply::PodReleased(Err(_)) if facts.cause == Some(Cause::Interruption) => {
                facts.cannot_surge = true
            }
            Reply::PodReleased(Err(why)) => facts.failure = Some(why),
            Reply::DesiredRaised(to) => {
                if let Some(Look { found: Some(group), .. }) = &mut facts.reads.group {
                    group.desired = to;
                }
            }
            Reply::Terminated(result, at) => self.terminated(result, at, now),
            Reply::Waited => facts.reads = Reads::default(),
            Reply::Failed(_) if facts.marks == Marks::Unconfirmed => facts.marks = Marks::Absent,
            Reply::Failed(why) => facts.failure = Some(why),
        }
    }

    fn confirm(&mut self, live: Option<Record>) {
        let Some(record) = live else {
            self.facts.marks = Marks::Absent;
            return;
        };
        if record.step == Step::Terminating {
            self.facts.calls.in_doubt_since = Some(record.since);
        }
        self.facts.marks = Marks::Inherited;
        self.record = record;
    }

    fn edited(&mut self, change: NodeChange, now: Timestamp) {
        self.record.since = now;
        self.facts.reads.pods = None;
        self.facts.round = None;
        if let NodeChange::Advance { step, volumes } = change {
            self.record.step = step;
            self.record.volumes = volumes;
            self.facts.reads.is_termination_recorded = step == Step::Terminating;
        } else {
            self.facts.marks = Marks::Ours;
        }
    }

    fn evicted(&mut self, results: Vec<(Arc<Pod>, Result<(), String>)>, now: Timestamp) {
        let mut round = Round { ended: now, leaving: Vec::new(), refusal: None };
        for (pod, result) in results {
            match result {
                Ok(()) => round.leaving.push(pod.uid.clone()),
                Err(why) => {
                    round.refusal.get_or_insert(format!("the pod {pod} could not be evicted: {why}"));
                }
            }
        }
        // The next round can wait for the workloads that were refused, or were leaving already.
        let listed = std::mem::take(&mut self.facts.reads).pods.unwrap_or_default();
        if self.record.step == Step::Evicting {
            round.leaving =
                listed.iter().filter(|pod| pod.is_workload()).map(|pod| pod.uid.clone()).collect();
        }
        self.facts.round = Some(round);
    }

    fn terminated(&mut self, result: Result<(), CloudError>, at: Instant, now: Timestamp) {
        let decrements = self.decrements();
        let look = std::mem::take(&mut self.facts.reads).group;
        let calls = &mut self.facts.calls;
        calls.count += 1;
        match result {
            Ok(()) => {
                calls.success = look.map(|look| look.without(&self.record.instance, decrements, at));
            }
            Err(CloudError::Refused(why)) => {
                calls.count = MAX_CALLS;
                calls.last_error = why;
            }
            Err(CloudError::Throttled(why)) => calls.last_error = why,
            Err(CloudError::Unknown(why)) => {
                calls.in_doubt_since = Some(now);
                calls.last_error = why;
            }
        }
        let pause: Duration = if calls.count == MAX_CALLS { RETRY } else { RETRY * calls.count };
        calls.next_look = after(now, pause);
    }
}
