//! The Capacity page, with every node as a bar of its requests, and the page of one node.

use std::collections::BTreeMap;

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use slipway_api::pb::{self, question::Question};
use slipway_core::cluster::{CPU, MEMORY, Resources, accelerator_family, show_amount};
use slipway_core::text::short_node_name;
use tonic::{Code, Status};

use super::answers::{self, Topic};
use super::decisions::{self, Decision};
use super::failure::{Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::session::Visitor;
use super::wording::{Ago, Badge, Tone, Usd, percent, sentence};

/// Beyond this many, each node is only a thin bar, unless details are asked for.
const DETAILED_NODES: usize = 300;
/// Further ones are folded away, so that the nodes stay in sight.
const SHOWN_WAITING: usize = 5;
const NODE_DECISIONS: u32 = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    group: String,
    zone: String,
    /// Words that must each be in a node's name, instance, group, zone, type, market or state.
    find: String,
    /// Asks for details, of the nodes from this one on.
    from: Option<usize>,
    /// Of the one node.
    name: String,
}

impl Filter {
    fn select<'n>(&self, nodes: &'n [pb::NodeSummary]) -> Vec<&'n pb::NodeSummary> {
        let words: Vec<String> = self.find.split_whitespace().map(str::to_lowercase).collect();
        let has = |node: &pb::NodeSummary, word: &str| {
            let pb::NodeSummary { name, instance, group, zone, instance_type, market, state, .. } = node;
            [name, instance, group, zone, instance_type, market, state]
                .iter()
                .any(|text| text.to_lowercase().contains(word))
        };
        let is_wanted = |node: &&pb::NodeSummary| {
            (self.group.is_empty() || self.group == node.group)
                && (self.zone.is_empty() || self.zone == node.zone)
                && words.iter().all(|word| has(node, word))
        };
        nodes.iter().filter(is_wanted).collect()
    }

    fn is_empty(&self) -> bool {
        self.group.is_empty() && self.zone.is_empty() && self.find.is_empty() && self.from.is_none()
    }

    fn link_to_details(&self, cluster: &str, from: usize) -> String {
        let Filter { group, zone, find, .. } = self;
        let from = from.to_string();
        links::to(
            "/capacity",
            &[("cluster", cluster), ("group", group), ("zone", zone), ("find", find), ("from", &from)],
        )
    }
}

#[derive(Template)]
#[template(path = "capacity.html")]
struct CapacityPage<'a> {
    frame: Frame,
    filter: &'a Filter,
    view: View<'a>,
}

enum View<'a> {
    Awaited,
    /// Why the autoscaler has not answered.
    Silent(String),
    Known(Capacity<'a>),
}

struct Capacity<'a> {
    as_of: Ago,
    all_nodes: usize,
    shown_nodes: usize,
    is_detailed: bool,
    /// Leads to the details that this page leaves out.
    more_details: Option<String>,
    /// Each with how many nodes are in it, the commonest first.
    states: Vec<(&'a str, usize)>,
    waiting: Vec<Waiting<'a>>,
    more_waiting: Vec<Waiting<'a>>,
    moves: Vec<Move<'a>>,
    groups: Vec<Group<'a>>,
}

struct Waiting<'a> {
    pods: &'a pb::WaitingPods,
    badge: Badge,
    since: Ago,
}

struct Move<'a> {
    cause: &'a str,
    summary: String,
    stage: String,
    since: Ago,
}

struct Group<'a> {
    /// Empty for the nodes of no group.
    name: &'a str,
    nodes: usize,
    cost: Usd,
    zones: Vec<Zone<'a>>,
}

struct Zone<'a> {
    name: &'a str,
    link: String,
    nodes: Vec<Node<'a>>,
}

struct Node<'a> {
    summary: &'a pb::NodeSummary,
    link: String,
    price: Option<Usd>,
    percent: u32,
    tone: Tone,
}

struct Gauge {
    name: &'static str,
    percent: u32,
    amounts: String,
}

impl<'a> Node<'a> {
    fn new(cluster: &str, summary: &'a pb::NodeSummary) -> Node<'a> {
        let tone = match summary.state.as_str() {
            _ if summary.canaries.values().any(|is_healthy| !is_healthy) => Tone::Bad,
            "Unready" | "NoNode" | "ProbeSuspect" => Tone::Bad,
            "Starting" | "Draining" | "Retiring" | "Removable" | "Unneeded" => Tone::Waiting,
            _ => Tone::Plain,
        };
        Node {
            summary,
            link: links::node(cluster, &summary.name),
            price: summary.price_per_hour.map(|price| Usd::new(price, summary.price_basis == "modelled")),
            percent: percent(summary.utilization, 1.0),
            tone,
        }
    }

    /// Up to its first dot.
    fn short_name(&self) -> &str {
        short_node_name(&self.summary.name)
    }

    fn reason(&self) -> String {
        sentence(&self.summary.reason)
    }

    /// CPU, memory and any accelerator. An instance that has no Node has none.
    fn gauges(&self) -> Vec<Gauge> {
        let requested = Resources::from_iter(&self.summary.requested);
        let mut gauges = Vec::new();
        for (resource, room) in Resources::from_iter(&self.summary.allocatable).iter() {
            let name = match resource {
                CPU => "CPU",
                MEMORY => "Memory",
                _ if accelerator_family(resource).is_some() => "GPU",
                _ => continue,
            };
            let used = requested.get(resource);
            let amounts = format!("{} of {}", show_amount(resource, used), show_amount(resource, room));
            gauges.push(Gauge { name, percent: percent(used as f64, room as f64), amounts });
        }
        gauges
    }

    fn warnings(&self) -> Vec<String> {
        let failing = self.summary.canaries.iter().filter(|(_, is_healthy)| !**is_healthy);
        let mut warnings: Vec<String> = failing.map(|(canary, _)| format!("fails {canary}")).collect();
        if !self.summary.outdated.is_empty() {
            warnings.push(format!("outdated {}", self.summary.outdated));
        }
        if self.summary.aged {
            warnings.push("aged".to_owned());
        }
        warnings
    }
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let frame = Frame::new(&visitor, Section::Capacity, &filter.cluster).await?;
    let heard = answers::latest(&visitor, &frame.cluster, Topic::Nodes).await?;
    let view = match heard.as_deref().map(|heard| (&heard.answer, heard.at)) {
        None => View::Awaited,
        Some((Err(status), _)) => View::Silent(sentence(status.message())),
        Some((Ok(answer), at)) => View::Known(capacity(&frame.cluster, answer, &filter, Ago::at(at))),
    };
    Ok(render(&CapacityPage { frame, filter: &filter, view }))
}

fn capacity<'a>(cluster: &str, answer: &'a pb::Answer, filter: &Filter, as_of: Ago) -> Capacity<'a> {
    let mut nodes = filter.select(&answer.nodes);
    let is_detailed = filter.from.is_some() || nodes.len() <= DETAILED_NODES;
    let mut more_details = None;
    if let Some(from) = filter.from {
        nodes.drain(..from.min(nodes.len()));
        if nodes.len() > DETAILED_NODES {
            more_details = Some(filter.link_to_details(cluster, from + DETAILED_NODES));
        }
        nodes.truncate(DETAILED_NODES);
    } else if !is_detailed {
        more_details = Some(filter.link_to_details(cluster, 0));
    }
    let mut states: BTreeMap<&str, usize> = BTreeMap::new();
    for node in &nodes {
        *states.entry(&node.state).or_default() += 1;
    }
    let mut states = Vec::from_iter(states);
    states.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    Capacity {
        as_of,
        all_nodes: answer.nodes.len(),
        shown_nodes: nodes.len(),
        is_detailed,
        more_details,
        states,
        waiting: answer.waiting.iter().take(SHOWN_WAITING).map(waiting).collect(),
        more_waiting: answer.waiting.iter().skip(SHOWN_WAITING).map(waiting).collect(),
        moves: answer.moves.iter().map(under_way).collect(),
        // The agent lists them by group.
        groups: nodes.chunk_by(|a, b| a.group == b.group).map(|nodes| group(cluster, nodes)).collect(),
    }
}

fn waiting(pods: &pb::WaitingPods) -> Waiting<'_> {
    let badge = match pods.state.as_str() {
        "NoNode" => Badge::new("No node is coming", Tone::Bad),
        "Held" => Badge::new("Held", Tone::Waiting),
        "Expected" => Badge::new("Room is coming", Tone::Good),
        _ => Badge::new("Needs no node", Tone::Plain),
    };
    Waiting { pods, badge, since: Ago::new(pods.since) }
}

fn under_way(under_way: &pb::MoveSummary) -> Move<'_> {
    Move {
        cause: &under_way.cause,
        summary: sentence(&under_way.summary),
        stage: sentence(&under_way.stage),
        since: Ago::new(under_way.since),
    }
}

/// `nodes` is not empty.
fn group<'a>(cluster: &str, nodes: &[&'a pb::NodeSummary]) -> Group<'a> {
    let name = nodes[0].group.as_str();
    let mut by_zone: BTreeMap<&str, Vec<Node<'_>>> = BTreeMap::new();
    for node in nodes {
        by_zone.entry(&node.zone).or_default().push(Node::new(cluster, node));
    }
    let zone = |(zone, nodes)| Zone {
        name: zone,
        link: links::to("/capacity", &[("cluster", cluster), ("group", name), ("zone", zone)]),
        nodes,
    };
    let is_modelled = nodes.iter().any(|node| node.price_basis == "modelled");
    Group {
        name,
        nodes: nodes.len(),
        cost: Usd::new(nodes.iter().filter_map(|node| node.price_per_hour).sum(), is_modelled),
        zones: by_zone.into_iter().map(zone).collect(),
    }
}

#[derive(Template)]
#[template(path = "node.html")]
struct NodePage {
    frame: Frame,
    summary: String,
    findings: Vec<pb::Finding>,
    decisions: Vec<Decision>,
}

/// A node that has gone, or whose autoscaler is away, still has its decisions.
pub async fn node(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let mut frame = Frame::new(&visitor, Section::Capacity, &filter.cluster).await?;
    slipway_core::names::subdomain(&filter.name)
        .map_err(|why| Status::invalid_argument(format!("name: {why}")))?;
    let request = pb::ListDecisionsRequest {
        cluster: frame.cluster.clone(),
        subject: format!("node/{}", filter.name),
        page_size: NODE_DECISIONS,
        ..Default::default()
    };
    let (decisions, _) = decisions::fetch(&visitor, request).await?;
    let question = Question::ExplainNode(pb::ExplainNode { name: filter.name.clone() });
    let answer = match answers::ask(&visitor, &frame.cluster, question).await {
        Ok(answer) => answer,
        Err(status) if status.code() == Code::NotFound && decisions.is_empty() => return Err(status.into()),
        Err(status) => pb::Answer { summary: sentence(status.message()), ..Default::default() },
    };
    frame.title = filter.name;
    // Each look costs the agent a plan.
    frame.refresh_seconds = 30;
    Ok(render(&NodePage { frame, summary: answer.summary, findings: answer.findings, decisions }))
}
