//! The nodes, moves and waiting pods, as `slipway get nodes` and the console get them.

use slipway_agent::View;
use slipway_agent::answers::rounded;
use slipway_api::convert::timestamp;
use slipway_api::pb;
use slipway_core::autoscale::{NodeSummary, Plans, WaitingPods, list_nodes, waiting_pods};
use slipway_core::cloud::Market;
use slipway_core::cluster::{CPU, MEMORY};
use slipway_core::disruption::Move;
use slipway_core::fleet::Outdated;

pub fn answer(plans: &Plans, view: &View<'_>) -> pb::Answer {
    let moves = plans.fleet.groups.iter().flat_map(|group| &group.memory.moves);
    pb::Answer {
        nodes: list_nodes(plans, view.cluster, view.now).into_iter().map(encode_node).collect(),
        moves: moves.map(encode_move).collect(),
        waiting: waiting_pods(plans, view.cluster).into_iter().map(encode_waiting).collect(),
        ..Default::default()
    }
}

fn encode_node(node: NodeSummary) -> pb::NodeSummary {
    let share = |resource| node.requested.get(resource) as f64 / node.allocatable.get(resource).max(1) as f64;
    pb::NodeSummary {
        utilization: share(CPU).max(share(MEMORY)),
        name: node.name,
        instance: node.instance,
        group: node.group,
        instance_type: node.instance_type,
        zone: node.zone,
        market: node.market.map_or("", Market::as_str).to_owned(),
        price_per_hour: node.price.map(|price| rounded(price.per_hour)),
        price_basis: node.price.map_or("", |price| price.basis.as_str()).to_owned(),
        outdated: node.outdated.map_or("", Outdated::word).to_owned(),
        aged: node.is_aged,
        requested: node.requested.show().into_iter().collect(),
        allocatable: node.allocatable.show().into_iter().collect(),
        created_at: timestamp(node.created),
        canaries: node.canaries.into_iter().collect(),
        state: node.state.to_owned(),
        reason: node.reason,
    }
}

fn encode_move(under_way: &Move) -> pb::MoveSummary {
    pb::MoveSummary {
        cause: format!("{:?}", under_way.cause),
        summary: under_way.summary.clone(),
        stage: under_way.stage(),
        since: timestamp(under_way.since),
    }
}

fn encode_waiting(pods: WaitingPods) -> pb::WaitingPods {
    pb::WaitingPods {
        namespace: pods.first.namespace.to_string(),
        pod: pods.first.name.clone(),
        count: pods.count,
        since: timestamp(pods.first.created),
        state: pods.state.to_owned(),
        reason: pods.reason,
    }
}
