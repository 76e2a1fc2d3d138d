//! Answers to operators, from the plans that were just made.

use std::sync::Arc;

use super::Plans;
use super::drains::Drains;
use crate::capacity::Spare;
use crate::cluster::{Node, Pod};
use crate::decision::Subject;
use crate::drain::{Fate, Reason, Record, Rules, node_protection};
use crate::fleet::{Group, Stage, taints};
use crate::gate::Judge;
use crate::scale_down::{self, Stay};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// One word, for programs.
    pub state: &'static str,
    pub summary: String,
    pub findings: Vec<(Subject, String)>,
}

impl Answer {
    pub(super) fn new(state: &'static str, summary: impl Into<String>) -> Answer {
        Answer { state, summary: summary.into(), findings: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("there is no node {0}")]
    NoSuchNode(String),
    #[error("{0} is in no NodeGroup")]
    Unmanaged(String),
}

/// A node that an operator has named, with the fate of each of its pods in name order.
pub(super) struct Inspection<'a> {
    pub node: &'a Arc<Node>,
    fates: Vec<(&'a Arc<Pod>, Fate)>,
}

impl<'a> Inspection<'a> {
    pub fn new(name: &str, judge: &Judge<'a>) -> Result<Inspection<'a>, Refusal> {
        let node = judge.cluster.nodes.get(name).ok_or_else(|| Refusal::NoSuchNode(name.to_owned()))?;
        let settings = judge.config.settings();
        let rules = Rules::new(&settings, judge);
        let pods = judge.cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
        let mut fates: Vec<_> = pods.map(|pod| (pod, rules.fate(pod))).collect();
        fates.sort_by_cached_key(|(pod, _)| pod.to_string());
        Ok(Inspection { node, fates })
    }

    pub fn answer(&self, state: &'static str, summary: String) -> Answer {
        let findings = self.fates.iter().map(|(pod, fate)| (Subject::pod(pod), fate.to_string())).collect();
        Answer { state, summary, findings }
    }

    pub fn blocked(&self, why: impl std::fmt::Display) -> Answer {
        self.answer("Blocked", format!("{} cannot be drained: {why}.", self.node.name))
    }

    pub fn explain(&self, plans: &Plans, drains: &Drains) -> Answer {
        let name = &self.node.name;
        match (plans.down.stays.get(name), drains.contains(name)) {
            (Some(stay @ (Stay::Draining(..) | Stay::Removed(_))), true) => {
                self.answer("Draining", format!("{name}: {stay}."))
            }
            (_, true) => self.answer("Draining", format!("{name}: it is being drained.")),
            (Some(Stay::Removed(reason)), false) => {
                self.answer("Stays", format!("{name} would go, because {reason}."))
            }
            (Some(stay), false) => self.answer("Stays", format!("{name} stays: {stay}.")),
            (None, false) => Answer::new("Unmanaged", format!("{name} stays: it is in no NodeGroup.")),
        }
    }

    /// The node's group, and the record with which a drain that `author` asks for would start.
    pub fn request<'p>(
        &self,
        author: &str,
        plans: &'p Plans,
        drains: &Drains,
        judge: &Judge<'_>,
    ) -> Result<(&'p Group, Record), Refusal> {
        for group in &plans.fleet.groups {
            let mut members = group.members.iter();
            let Some(member) =
                members.find(|member| self.node.instance.as_ref() == Some(&member.instance.id))
            else {
                continue;
            };
            let mut spare = Spare::of(group);
            // The index may not show the latest drains yet.
            for (other, node) in group.nodes() {
                if other.stage != Stage::Draining && drains.contains(&node.name) {
                    spare.take(other.instance.weight);
                }
            }
            let (reason, decrement) =
                (Reason::Requested(author.to_owned()), spare.covers(member.instance.weight));
            return Ok((group, scale_down::record(group, member, reason, decrement, judge.now)));
        }
        Err(Refusal::Unmanaged(self.node.name.to_string()))
    }

    /// What keeps the node even if an operator asks for it to go.
    pub fn obstacle(&self, group: &Group) -> Option<Stay> {
        if let Some(why) = &group.hands_off {
            return Some(Stay::HandsOff(why.clone()));
        }
        if let Some(annotation) = node_protection(self.node) {
            return Some(Stay::Protected(annotation));
        }
        if self.node.taint(taints::DRAINING).is_some() {
            return Some(Stay::OthersTaint);
        }
        if group.cloud.is_suspended("Terminate") {
            return Some(Stay::Suspended);
        }
        for (pod, fate) in &self.fates {
            if let Fate::Block(blocker) = fate {
                return Some(Stay::Blocked(pod.to_string(), blocker.clone()));
            }
        }
        None
    }
}

pub fn explain_pod(pod: &Pod, plans: &Plans) -> Answer {
    let is_among = |pods: &[Arc<Pod>]| pods.iter().any(|other| other.uid == pod.uid);
    if let Some(unplaced) = plans.up.unplaced.iter().find(|unplaced| is_among(&unplaced.pods)) {
        let findings =
            unplaced.reasons.iter().map(|(group, why)| (Subject::group(group), why.clone())).collect();
        return Answer { findings, ..Answer::new("NoNode", "No node or group can take the pod.") };
    }
    if let Some(node) = plans.up.expected.get(&pod.uid) {
        let summary = format!("There is room for the pod on {node}, or will be once that has started.");
        return Answer::new("Expected", summary);
    }
    if let Some((group, growth)) = plans.up.growth.iter().find(|(_, growth)| is_among(&growth.pods)) {
        let summary = if growth.later > 0 {
            format!("A node of the group {group} is planned for the pod, now or in a later wave.")
        } else {
            format!("A node of the group {group} is being requested for the pod.")
        };
        return Answer::new("Expected", summary);
    }
    if pod.node.is_some() {
        return Answer::new("Placed", "");
    }
    Answer::new(
        "NoDemand",
        "The pod calls for no new node: it has room, is held past pre-warming, has another gate, or is below \
         the priority cut-off.",
    )
}
