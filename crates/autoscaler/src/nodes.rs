//! Live reads of Nodes, and writes to them.

use std::collections::HashSet;

use k8s_openapi::api::core::v1 as k8s;
use kube::api::{DeleteParams, Preconditions};
use slipway_agent::Agent;
use slipway_agent::kubernetes::{explain, has_code};
use slipway_core::cluster::{Name, Node};
use slipway_core::node_change::NodeChange;
use slipway_core::time::Timestamp;

/// The Nodes of an instance, and those with no provider id, which could be any instance's. A provider id
/// never changes once it is set, so the index is trusted only for the Nodes that it shows to be others'.
pub async fn of_instance(agent: &Agent, instance: &str) -> anyhow::Result<Vec<Node>> {
    let may_be_it = |node: &Node| node.anonymous || node.instance.as_deref() == Some(instance);
    let of_others: HashSet<Name> = agent.view(|view| {
        view.cluster.nodes.values().filter(|node| !may_be_it(node)).map(|node| node.uid.clone()).collect()
    });
    let mut nodes = agent.kube.other_nodes(|uid| of_others.contains(uid)).await?;
    nodes.retain(may_be_it);
    Ok(nodes)
}

/// Returns whether the node still exists.
pub async fn edit(agent: &Agent, node: &Node, change: &NodeChange) -> anyhow::Result<bool> {
    agent.confirm_lease().await?;
    agent.kube.edit_node(node, |live| change.edit(live, Timestamp::now()).map_err(anyhow::Error::msg)).await
}

/// A later Node of the same name is left alone.
pub async fn delete(agent: &Agent, node: &Node) -> anyhow::Result<()> {
    agent.confirm_lease().await?;
    let same_node = DeleteParams {
        preconditions: Some(Preconditions { uid: Some(node.uid.to_string()), resource_version: None }),
        ..Default::default()
    };
    match agent.kube.global::<k8s::Node>().delete(&node.name, &same_node).await {
        Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => Err(explain(error)),
        _ => Ok(()),
    }
}
