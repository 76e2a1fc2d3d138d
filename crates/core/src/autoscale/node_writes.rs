//! The Engine's own writes to Nodes: one at a time to each, with a pause after each.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cluster::Name;
use crate::decision::{Alert, Subject};
use crate::time::{Timestamp, Wake, after, backoff, elapsed};

/// After a write, the index is given this long to show it.
const INDEX_LAG: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(4);
/// Writes that have failed for this long raise an alert, which lasts while they are being retried.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To put the headroom policy's taint on, or to make it `NoExecute`.
    Retire,
    /// To lift or soften that taint, or to put a fence on or take it off.
    Reclaim,
    /// To take a drain's marks off, or to delete its Node.
    EndDrain,
    Label,
}

struct Failures {
    count: u32,
    first: Timestamp,
    last: Timestamp,
    error: String,
}

struct Write {
    purpose: Purpose,
    /// When the next may begin. `None` while this one is under way.
    next_at: Option<Timestamp>,
    failures: Option<Failures>,
}

#[derive(Default)]
pub struct NodeWrites {
    writes: BTreeMap<Name, Write>,
    refused_at: BTreeMap<Name, Timestamp>,
}

impl NodeWrites {
    /// Whether the node is being written to, or was a moment ago.
    pub fn is_busy(&self, node: &str, now: Timestamp) -> bool {
        self.writes.get(node).is_some_and(|write| write.next_at.is_none_or(|at| now < at))
    }

    /// Returns whether the write may begin.
    pub fn begin(&mut self, node: &Name, purpose: Purpose, now: Timestamp) -> bool {
        if self.is_busy(node, now) {
            return false;
        }
        let failures = self.writes.remove(node).and_then(|last| last.failures);
        self.writes.insert(node.clone(), Write { purpose, next_at: None, failures });
        true
    }

    pub fn end(&mut self, node: &Name, result: &Result<(), String>, now: Timestamp) {
        let Some(write) = self.writes.get_mut(node) else { return };
        let Err(error) = result else {
            write.failures = None;
            write.next_at = Some(after(now, INDEX_LAG));
            return;
        };
        let (count, first) = write.failures.as_ref().map_or((0, now), |so_far| (so_far.count, so_far.first));
        write.next_at = Some(after(now, backoff(FIRST_RETRY, LONGEST_RETRY, count)));
        write.failures = Some(Failures { count: count + 1, first, last: now, error: error.clone() });
        if write.purpose == Purpose::Retire {
            self.refused(node, now);
        }
    }

    /// The index still shows a write that has been undone.
    pub fn await_index(&mut self, node: &Name, now: Timestamp) {
        if self.begin(node, Purpose::EndDrain, now) {
            self.end(node, &Ok(()), now);
        }
    }

    /// The write that would have begun the node's removal has failed.
    pub fn refused(&mut self, node: &Name, now: Timestamp) {
        self.refused_at.insert(node.clone(), now);
    }

    /// Whether a node is being retired that the index may not show so yet.
    pub fn has_unseen_retirement(&self, now: Timestamp) -> bool {
        self.writes.iter().any(|(node, write)| write.purpose == Purpose::Retire && self.is_busy(node, now))
    }

    /// Forgets the writes that are over. Returns the nodes that refused one less than `rest` ago, each
    /// with when that time is up.
    pub fn resting(&mut self, rest: Duration, now: Timestamp) -> BTreeMap<Name, Timestamp> {
        self.writes.retain(|_, write| {
            let may_be_retried =
                write.failures.as_ref().is_some_and(|failures| elapsed(failures.last, now) < PATIENCE);
            may_be_retried || write.next_at.is_none_or(|at| now < at)
        });
        self.refused_at.retain(|_, at| now < after(*at, rest));
        self.refused_at.iter().map(|(node, at)| (node.clone(), after(*at, rest))).collect()
    }

    pub fn alerts(&self, now: Timestamp, wake: &mut Wake) -> Vec<Alert> {
        let mut alerts = Vec::new();
        for (node, write) in &self.writes {
            if let Some(next_at) = write.next_at {
                wake.reached(next_at, now);
            }
            let Some(Failures { first, last, error, .. }) = &write.failures else { continue };
            let is_given_up = write.next_at.is_some() && wake.reached(after(*last, PATIENCE), now);
            if elapsed(*first, *last) < PATIENCE || is_given_up {
                continue;
            }
            let message = match write.purpose {
                Purpose::Retire | Purpose::Reclaim => format!("its taints cannot be changed: {error}"),
                Purpose::Label => format!("it cannot be given its instance's labels: {error}"),
                Purpose::EndDrain => format!("its drain cannot be finished yet: {error}"),
            };
            alerts.push(Alert::new(Subject::Node(node.clone()), message));
        }
        alerts
    }
}
