//! `slipway get nodes`, and what any agent can say of one node.

use std::collections::{BTreeMap, HashMap};

use super::answers::{describe_stay, unregistered};
use super::{Answer, Plans, Refusal};
use crate::canary::condition_type;
use crate::cloud::Market;
use crate::cluster::{Cluster, Node, Phase, Resources, ZONE_LABEL};
use crate::decision::Subject;
use crate::drain::{Record, node_protection};
use crate::fleet::shape::TYPE_LABELS;
use crate::fleet::{Group, Member, Outdated, Stage, taints};
use crate::price::{Price, labelled_market};
use crate::spec::ScaleUp;
use crate::time::Timestamp;

/// A node, or an instance of a group that has no Node. Text that is not known is empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NodeSummary {
    pub name: String,
    pub instance: String,
    pub group: String,
    pub instance_type: String,
    pub zone: String,
    pub market: Option<Market>,
    pub price: Option<Price>,
    pub outdated: Option<Outdated>,
    /// It is older than `maxNodeAge`.
    pub is_aged: bool,
    pub requested: Resources,
    pub allocatable: Resources,
    pub created: Option<Timestamp>,
    /// By Canary, whether it finds the node healthy.
    pub canaries: BTreeMap<String, bool>,
    /// Why it stays, in a word or two and in full.
    pub state: &'static str,
    pub reason: String,
}

/// By group and then by name.
pub fn list_nodes(plans: &Plans, cluster: &Cluster, now: Timestamp) -> Vec<NodeSummary> {
    let mut by_name: HashMap<&str, NodeSummary> =
        cluster.nodes.values().map(|node| (&*node.name, summarize(node))).collect();
    for pod in cluster.pods.values().filter(|pod| pod.phase != Phase::Finished) {
        if let Some(summary) = pod.node.as_deref().and_then(|node| by_name.get_mut(node)) {
            summary.requested.add(&pod.needs.requests);
        }
    }
    let mut summaries = Vec::new();
    for group in &plans.fleet.groups {
        for member in &group.members {
            let summary = member.node.as_ref().and_then(|node| by_name.remove(&*node.name));
            summaries.push(summarize_member(summary.unwrap_or_default(), group, member, plans, now));
        }
    }
    summaries.extend(by_name.into_values());
    summaries.sort_by(|a, b| {
        (a.group.is_empty(), &a.group, &a.name).cmp(&(b.group.is_empty(), &b.group, &b.name))
    });
    summaries
}

fn canary_name(condition: &str) -> String {
    condition.strip_prefix(&condition_type("")).unwrap_or(condition).to_owned()
}

fn summarize(node: &Node) -> NodeSummary {
    NodeSummary {
        name: node.name.to_string(),
        instance: node.instance.clone().unwrap_or_default(),
        instance_type: TYPE_LABELS.iter().find_map(|key| node.label(key)).unwrap_or_default().to_owned(),
        zone: node.label(ZONE_LABEL).unwrap_or_default().to_owned(),
        market: labelled_market(node),
        allocatable: node.allocatable.clone(),
        created: Some(node.created),
        canaries: node.conditions.iter().map(|(name, verdict)| (canary_name(name), verdict.holds)).collect(),
        state: "Unmanaged",
        reason: "it is in no NodeGroup".to_owned(),
        ..NodeSummary::default()
    }
}

fn summarize_member(
    mut summary: NodeSummary,
    group: &Group,
    member: &Member,
    plans: &Plans,
    now: Timestamp,
) -> NodeSummary {
    let instance = &member.instance;
    match member.node.as_ref().and_then(|node| Some((node, plans.down.stays.get(&node.name)?))) {
        Some((node, stay)) => {
            summary.state = plans.down.remarks.get(&node.name).map_or(stay.word(), |remark| remark.word);
            summary.reason = describe_stay(node, Some(member), stay, plans);
        }
        None => {
            summary.name = instance.id.clone();
            summary.state = if member.stage == Stage::Starting { "Starting" } else { "NoNode" };
            summary.reason = format!("it {}", unregistered(member));
        }
    }
    NodeSummary {
        instance: instance.id.clone(),
        group: group.name.clone(),
        instance_type: instance.instance_type.clone(),
        zone: instance.zone.clone(),
        market: group.market_of(member),
        price: Some(plans.fleet.tariff(group).of_member(member)),
        outdated: group.outdated(member),
        is_aged: member.node.as_ref().is_some_and(|node| group.is_aged(node, &plans.fleet.settings, now)),
        ..summary
    }
}

/// What the Node itself shows, for when the autoscaler cannot be asked.
pub fn describe_node(name: &str, cluster: &Cluster, settings: &ScaleUp) -> Result<Answer, Refusal> {
    let node = cluster.find_node(name).ok_or_else(|| Refusal::NoSuchNode(name.to_owned()))?;
    let mut findings = Vec::new();
    for (condition, verdict) in &node.conditions {
        let health = if verdict.holds { "healthy" } else { "unhealthy" };
        let text = format!("finds it {health}: {}", verdict.message);
        findings
            .push((Subject::Canary(canary_name(condition)), text.trim_end_matches([':', ' ']).to_owned()));
    }
    let mut note = |text: String| findings.push((Subject::node(node), text));
    for taint in &node.taints {
        let kind = if taints::is_startup(taint, settings) { "start-up taint" } else { "taint" };
        note(format!("has the {kind} {taint}"));
    }
    if node.cordoned {
        note("is cordoned".to_owned());
    }
    if let Some(annotation) = node_protection(node) {
        note(format!("is protected by {annotation}"));
    }
    if let Some(record) = Record::of(node) {
        note(format!(
            "has a drain ({:?}) that waits for the autoscaler, because {}",
            record.step, record.reason
        ));
    }
    let readiness = if node.ready { "ready" } else { "not ready" };
    let summary = format!("{} is {readiness}. It stays: no autoscaler agent answers.", node.name);
    Ok(Answer { findings, ..Answer::new("NoAutoscaler", summary) })
}
