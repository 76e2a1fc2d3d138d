//! Sees each instance that a fleet has launched into its Auto Scaling group, or else to its end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Effect;
use crate::cloud::{AWS_LAG, CloudError, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::fleet::{GroupMemory, Memory, Pauses};
use crate::ids::{InstanceId, NodeGroupName, ScalingGroupName};
use crate::time::{Timestamp, Wake, after, backoff};

/// One call attaches at most this many instances.
const MAX_INSTANCES: usize = 20;
/// An instance that is still pending after this long is tried all the same, and so comes to be given up.
const LONGEST_START: Duration = Duration::from_secs(10 * 60);
/// One that AWS has refused for this long is given up, unless it has a Node.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attach {
    pub group: ScalingGroupName,
    pub instances: Vec<String>,
}

impl Attach {
    /// Takes a live read. Returns the instances that are still to be attached, as far as there is room.
    pub fn check(&self, live: Option<&ScalingGroup>) -> Result<Vec<String>, CloudError> {
        let group = live.ok_or_else(|| CloudError::Refused("the Auto Scaling group has gone".into()))?;
        let mut missing = self.instances.clone();
        missing.retain(|id| group.instance(id).is_none());
        let room = group.max.saturating_sub(group.desired) as usize;
        if room == 0 && !missing.is_empty() {
            return Err(CloudError::Refused(format!(
                "the Auto Scaling group is at its maximum of {}",
                group.max
            )));
        }
        missing.truncate(room);
        Ok(missing)
    }
}

/// The termination of an instance that cannot be attached.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Abandon {
    /// `None` once the NodeGroup has been deleted.
    pub node_group: Option<NodeGroupName>,
    pub group: ScalingGroupName,
    pub instance: InstanceId,
    /// What AWS has said.
    pub reason: String,
    launched_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Abandoning {
    Terminate,
    /// Somebody has attached it, to this group or another.
    IsInAGroup,
    /// It has a Node, or may have, or its group is paused.
    Keep,
}

impl Abandon {
    /// Takes live reads. `groups` are the instance's. `nodes` are its own, and those with no provider id.
    pub fn check(&self, groups: &[String], nodes: &[Node], pauses: &Pauses) -> Abandoning {
        let is_paused = pauses.covers(self.node_group.as_ref().map_or("", NodeGroupName::as_str));
        // A node's time of creation has no fractions, and may come from another clock.
        let may_be_it =
            |node: &Node| !node.anonymous || after(node.created, LONGEST_START) >= self.launched_at;
        if !groups.is_empty() {
            Abandoning::IsInAGroup
        } else if is_paused || nodes.iter().any(may_be_it) {
            Abandoning::Keep
        } else {
            Abandoning::Terminate
        }
    }
}

#[derive(Default)]
struct Progress {
    has_started: bool,
    not_before: Timestamp,
    failures: u32,
    /// Since when AWS has refused it, and why.
    refusal: Option<(Timestamp, String)>,
    /// The last step was an attempt to give it up.
    was_kept: bool,
}

/// One group, as far as its attachments go.
pub(super) struct Destination<'a> {
    pub name: &'a str,
    pub node_group: Option<&'a String>,
    pub memory: &'a GroupMemory,
    /// `None` while the view of the cluster is stale.
    pub cluster: Option<&'a Cluster>,
}

#[derive(Default)]
pub(super) struct Attachments {
    /// By instance id.
    progress: BTreeMap<String, Progress>,
    /// The Auto Scaling groups for which a call is under way.
    busy: BTreeSet<String>,
}

impl Attachments {
    pub fn forget_others(&mut self, memory: &Memory) {
        self.progress.retain(|id, _| memory.values().any(|group| group.unattached.contains_key(id)));
    }

    pub fn note_start(&mut self, instance: &str) {
        self.progress.entry(instance.to_owned()).or_default().has_started = true;
    }

    pub fn has_started(&self, instance: &str) -> bool {
        self.progress.get(instance).is_some_and(|progress| progress.has_started)
    }

    /// Why AWS has been refusing the instance for too long, if it has.
    pub fn trouble(&self, instance: &str, now: Timestamp) -> Option<&str> {
        let (since, why) = self.progress.get(instance)?.refusal.as_ref()?;
        (now >= after(*since, PATIENCE)).then_some(why)
    }

    /// An instance that has been refused goes alone, so that it cannot hold others up.
    pub fn next(&mut self, to: &Destination<'_>, now: Timestamp, wake: &mut Wake) -> Option<Effect> {
        if self.busy.contains(to.name) {
            return None;
        }
        let (mut untried, mut refused) = (Vec::new(), Vec::new());
        for (id, launched) in &to.memory.unattached {
            let progress = self.progress.entry(id.clone()).or_default();
            progress.has_started |= wake.reached(after(launched.since, LONGEST_START), now);
            if progress.has_started && wake.reached(progress.not_before, now) {
                if progress.refusal.is_none() {
                    untried.push(id.clone());
                } else {
                    refused.push(id.clone());
                }
            }
        }
        untried.truncate(MAX_INSTANCES);
        let group = ScalingGroupName::new(to.name);
        let effect = if untried.is_empty() {
            let id = refused.into_iter().min_by_key(|id| self.progress[id].not_before)?;
            match self.abandonment(to, &id, now) {
                Some(abandon) => Effect::Abandon(abandon),
                None => Effect::Attach(Attach { group, instances: vec![id] }),
            }
        } else {
            Effect::Attach(Attach { group, instances: untried })
        };
        self.busy.insert(to.name.to_owned());
        Some(effect)
    }

    fn abandonment(&self, to: &Destination<'_>, id: &str, now: Timestamp) -> Option<Abandon> {
        let reason = self.trouble(id, now)?.to_owned();
        if self.progress[id].was_kept || to.cluster?.find_node(id).is_some() {
            return None;
        }
        Some(Abandon {
            node_group: to.node_group.map(NodeGroupName::new),
            group: ScalingGroupName::new(to.name),
            instance: InstanceId::new(id),
            reason,
            launched_at: to.memory.unattached.get(id)?.since,
        })
    }

    pub fn attached(&mut self, attach: &Attach, result: &Result<(), CloudError>, now: Timestamp) {
        self.busy.remove(attach.group.as_str());
        for id in &attach.instances {
            let Some(progress) = self.progress.get_mut(id) else { continue };
            let retry = backoff(FIRST_RETRY, LONGEST_RETRY, progress.failures);
            progress.failures = progress.failures.saturating_add(1);
            progress.was_kept = false;
            let pause = match result {
                Ok(()) => {
                    progress.refusal = None;
                    AWS_LAG.max(retry)
                }
                Err(CloudError::Unknown(_)) => AWS_LAG.max(retry),
                Err(CloudError::Throttled(_)) => retry,
                Err(CloudError::Refused(why)) => {
                    let since = progress.refusal.as_ref().map_or(now, |(since, _)| *since);
                    progress.refusal = Some((since, why.clone()));
                    retry
                }
            };
            progress.not_before = after(now, pause);
        }
    }

    pub fn abandoned(&mut self, abandon: &Abandon, now: Timestamp) {
        self.busy.remove(abandon.group.as_str());
        if let Some(progress) = self.progress.get_mut(abandon.instance.as_str()) {
            (progress.was_kept, progress.not_before) = (true, after(now, FIRST_RETRY));
        }
    }
}
