//! Which Nodes stand for an instance, by a live read.

use std::collections::HashSet;

use slipway_agent::Agent;
use slipway_core::cluster::{Name, Node};

/// The Nodes of an instance, and those with no provider id, which could be any instance's. A provider id
/// never changes once it is set, so the index is trusted only for the Nodes that it shows to be others'.
pub async fn possible_nodes(agent: &Agent, instance: &str) -> anyhow::Result<Vec<Node>> {
    let may_be_it = |node: &Node| node.anonymous || node.instance.as_deref() == Some(instance);
    let of_others: HashSet<Name> = agent.view(|view| {
        view.cluster.nodes.values().filter(|node| !may_be_it(node)).map(|node| node.uid.clone()).collect()
    });
    let mut nodes = agent.kube.other_nodes(|uid| of_others.contains(uid)).await?;
    nodes.retain(may_be_it);
    Ok(nodes)
}
