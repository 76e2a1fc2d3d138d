//! Answers to operators, from the plans that were just made.

use std::sync::Arc;

use super::Plans;
use super::drains::Drains;
use crate::capacity::Spare;
use crate::cluster::{Node, Pod, qualified};
use crate::decision::Subject;
use crate::drain::{Blocker, Fate, Reason, Record, Rules, node_protection};
use crate::fleet::{Group, Member, Stage, taints};
use crate::gate::Judge;
use crate::price::Price;
use crate::scale_down::{self, Stay};
use crate::text::list;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// One word, for programs.
    pub state: &'static str,
    pub summary: String,
    pub findings: Vec<(Subject, String)>,
    /// Of a plan: what its removals and moves would save.
    pub saving: Option<Price>,
}

impl Answer {
    pub(super) fn new(state: &'static str, summary: impl Into<String>) -> Answer {
        Answer { state, summary: summary.into(), findings: Vec::new(), saving: None }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("there is no node {0}")]
    NoSuchNode(String),
    #[error("{0} is in no NodeGroup")]
    Unmanaged(String),
    #[error("there is no NodeGroup {0} whose Auto Scaling group the autoscaler has seen")]
    NoSuchGroup(String),
}

/// A node that an operator has named, with the fate of each of its pods in name order.
pub(super) struct Inspection<'a> {
    pub node: &'a Arc<Node>,
    fates: Vec<(&'a Arc<Pod>, Fate)>,
}

impl<'a> Inspection<'a> {
    pub fn new(name: &str, plans: &Plans, judge: &Judge<'a>) -> Result<Inspection<'a>, Refusal> {
        let node = judge.cluster.find_node(name).ok_or_else(|| Refusal::NoSuchNode(name.to_owned()))?;
        let settings = judge.config.settings();
        let surges = |group: &&Group| {
            group.spec.policy(&settings).surge && group.nodes().any(|(_, own)| own.name == node.name)
        };
        let surging = plans.fleet.groups.iter().find(surges).map(|_| node.name.clone());
        let rules = Rules::new(&settings, judge).surging_on(surging);
        let pods = judge.cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
        let mut fates: Vec<_> = pods.map(|pod| (pod, rules.fate(pod))).collect();
        fates.sort_by_cached_key(|(pod, _)| pod.to_string());
        Ok(Inspection { node, fates })
    }

    pub fn answer(&self, state: &'static str, summary: String) -> Answer {
        let findings = self.fates.iter().map(|(pod, fate)| (Subject::pod(pod), fate.to_string())).collect();
        Answer { findings, ..Answer::new(state, summary) }
    }

    pub fn blocked(&self, why: impl std::fmt::Display) -> Answer {
        self.answer("Blocked", format!("{} cannot be drained: {why}.", self.node.name))
    }

    pub fn explain(&self, plans: &Plans, drains: &Drains) -> Answer {
        let mut answer = self.explain_stay(plans, drains);
        for group in &plans.fleet.groups {
            let own = group.nodes().find(|(_, node)| node.name == self.node.name);
            if let Some(why) = own.and_then(|(member, _)| group.outdated(member)) {
                answer.findings.insert(0, (Subject::node(self.node), format!("is outdated: {why}")));
            }
        }
        answer
    }

    fn explain_stay(&self, plans: &Plans, drains: &Drains) -> Answer {
        let name = &self.node.name;
        match (plans.down.stays.get(name), drains.contains(name)) {
            (Some(stay @ (Stay::Draining(..) | Stay::Removed(_))), true) => {
                let remark = plans.down.remarks.get(name).map(|remark| format!("; {}", remark.text));
                self.answer("Draining", format!("{name}: {stay}{}.", remark.unwrap_or_default()))
            }
            (_, true) => self.answer("Draining", format!("{name}: it is being drained.")),
            (Some(Stay::Removed(reason)), false) => {
                self.answer("Stays", format!("{name} would go, because {reason}."))
            }
            (Some(stay), false) => {
                let mut nodes = plans.fleet.groups.iter().flat_map(Group::nodes);
                let member = nodes.find(|(_, node)| node.name == *name).map(|(member, _)| member);
                let why = describe_stay(self.node, member, stay, plans);
                self.answer("Stays", format!("{name} stays: {why}."))
            }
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
            let reason = Reason::Requested(author.to_owned());
            let decrement = spare.covers(member.instance.weight) && !group.needs_for_its_base(member, &[]);
            return Ok((group, scale_down::record(group, member, reason, decrement, judge.now)));
        }
        Err(Refusal::Unmanaged(self.node.name.to_string()))
    }

    /// What keeps the node even if an operator asks for it to go.
    pub fn obstacle(&self, group: &Group) -> Option<Stay> {
        if let Some(why) = &group.hands_off {
            return Some(Stay::HandsOff(why.clone()));
        }
        if self.node.instance.as_ref().is_some_and(|id| group.is_unattached(id)) {
            return Some(Stay::Starting);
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

/// The stay, with what it waits for where the plans can tell.
pub(super) fn describe_stay(node: &Node, member: Option<&Member>, stay: &Stay, plans: &Plans) -> String {
    if let Some(remark) = plans.down.remarks.get(&node.name) {
        return remark.text.to_string();
    }
    let detail = match stay {
        Stay::Starting => awaited(node, plans),
        Stay::Blocked(pod, Blocker::Budget(budget)) => {
            let namespace = pod.split('/').next().unwrap_or_default();
            let claimants = plans.down.budget_claims.get(&qualified(namespace, budget));
            let others: Vec<_> =
                claimants.into_iter().flatten().filter(|other| **other != node.name).collect();
            (!others.is_empty()).then(|| format!("the removal of {} has claimed them", list(&others, 3)))
        }
        Stay::Cordoned => None,
        _ => member.and_then(|member| member.sighting.failed_start.clone()).or_else(|| impairment(node)),
    };
    detail.map_or_else(|| stay.to_string(), |detail| format!("{stay}; {detail}"))
}

/// What keeps pods off a ready node, and may be why it is unneeded.
fn impairment(node: &Node) -> Option<String> {
    if node.cordoned {
        return Some("it is cordoned".to_owned());
    }
    let taint =
        node.taints.iter().find(|taint| node.ready && taint.key.starts_with("node.kubernetes.io/"))?;
    Some(format!("it has the taint {taint}"))
}

/// What a starting node does not have yet.
fn awaited<'p>(node: &Node, plans: &'p Plans) -> Option<String> {
    let settings = &plans.fleet.settings.scale_up;
    let is_unattached = |id: &String| plans.fleet.groups.iter().any(|group| group.is_unattached(id));
    if node.instance.as_ref().is_some_and(is_unattached) {
        return Some("its instance is not in the Auto Scaling group yet".to_owned());
    }
    let startup_taints = node.taints.iter().filter(|taint| taints::is_startup(taint, settings));
    let startup_taints: Vec<_> = startup_taints.map(ToString::to_string).collect();
    if !startup_taints.is_empty() {
        return Some(format!("it has the start-up taint {}", list(&startup_taints, 3)));
    }
    if !node.ready {
        return Some("it is not ready".to_owned());
    }
    let shape_in = |group: &'p Group| {
        let (member, _) = group.nodes().find(|(_, own)| own.name == node.name)?;
        group.shape_of(member)
    };
    let promised = &plans.fleet.groups.iter().find_map(shape_in)?.slot.node;
    if let Some((name, _)) = promised.allocatable.iter().find(|(name, _)| node.allocatable.get(name) == 0) {
        return Some(format!("it does not offer {name} yet"));
    }
    let is_built_in = |key: &str| key.contains("kubernetes.io/") || key.ends_with("/zone");
    let label = promised.labels.keys().find(|key| !is_built_in(key) && node.label(key).is_none())?;
    Some(format!("it lacks the label {label}"))
}

/// For an instance of a group that has no Node.
pub(super) fn explain_instance(id: &str, plans: &Plans) -> Option<Answer> {
    for group in &plans.fleet.groups {
        let Some(member) = group.members.iter().find(|member| member.instance.id == id) else { continue };
        let summary = format!("{id} of the group {} {}.", group.name, unregistered(member));
        return Some(Answer::new("Stays", summary));
    }
    None
}

pub(super) fn unregistered(member: &Member) -> &'static str {
    match (member.stage, member.sighting.awaited) {
        (Stage::Starting, _) => "is still starting, and has not registered yet",
        (_, true) => "has not registered in time",
        (_, false) => "has no Node, and is kept because it may have had one",
    }
}

pub fn explain_pod(pod: &Pod, plans: &Plans) -> Answer {
    let is_among = |pods: &[Arc<Pod>]| pods.iter().any(|other| other.uid == pod.uid);
    if let Some(unplaced) = plans.up.unplaced.iter().find(|unplaced| is_among(&unplaced.pods)) {
        let findings =
            unplaced.reasons.iter().map(|(group, why)| (Subject::group(group), why.clone())).collect();
        let cause = plans.up.causes.get(&pod.uid).map_or("", |cause| cause.trim_end_matches('.'));
        return Answer {
            findings,
            ..Answer::new("NoNode", format!("No node or group can take the pod: {cause}."))
        };
    }
    let refused = match plans.demand.bans.get(&pod.uid) {
        Some(ban) => format!(" The scheduler refuses the nodes that seemed to have room: {}", ban.message),
        None => String::new(),
    };
    if let Some(node) = plans.up.expected.get(&pod.uid) {
        return Answer::new("Expected", format!("{}{refused}", expected_on(node, pod, plans)));
    }
    if let Some((group, growth)) = plans.up.growth.iter().find(|(_, growth)| is_among(&growth.pods)) {
        let summary = if growth.later > 0 {
            format!("A node of the group {group} is planned for the pod, now or in a later wave.{refused}")
        } else {
            format!("A node of the group {group} is being requested for the pod.{refused}")
        };
        return Answer::new("Expected", summary);
    }
    if let Some(node) = &pod.node {
        return Answer::new("Placed", format!("The pod is on the node {node}."));
    }
    let nominated = plans.demand.nominated.iter().find(|(other, _)| other.uid == pod.uid);
    let why = match (nominated, plans.demand.exempt.get(&pod.uid)) {
        (Some((_, node)), _) => format!("room is kept for it on {node}"),
        (None, Some(exemption)) => exemption.to_string(),
        (None, None) if pod.deleted.is_some() => "it is being deleted".to_owned(),
        (None, None) => "it has finished".to_owned(),
    };
    Answer::new("NoDemand", format!("The pod calls for no new node: {why}."))
}

fn expected_on(node: &str, pod: &Pod, plans: &Plans) -> String {
    let is_it =
        |member: &&Member| member.node.as_ref().map_or(member.instance.id == node, |own| &*own.name == node);
    let member = plans.fleet.groups.iter().flat_map(|group| &group.members).find(is_it);
    let is_request =
        |group: &Group| node.strip_prefix(&group.name).is_some_and(|rest| rest.starts_with(" ("));
    if member.is_some_and(|member| member.stage == Stage::Starting)
        || plans.fleet.groups.iter().any(is_request)
    {
        return format!("There will be room for the pod on {node}, once that has started.");
    }
    let room = if member.is_some_and(|member| member.sighting.may_yet_gain()) {
        format!(
            "There is room for the pod on {node}, which has just started and may yet gain what the pod needs."
        )
    } else {
        format!("There is room for the pod on {node}.")
    };
    match &pod.scheduler_message {
        Some(message) => format!("{room} The scheduler last said: {message}"),
        None => room,
    }
}
