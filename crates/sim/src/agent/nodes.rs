//! Live reads of Nodes, and writes to them and to pods.

use std::sync::Arc;

use slipway_core::autoscale::Nomination;
use slipway_core::cluster::{Name, Node};
use slipway_core::drain::surge::PodEdit;
use slipway_core::node_change::{NodeChange, NodeEdit};
use slipway_core::schema::Labels;

use super::process::{Call, Process};
use crate::fault::Outage;
use crate::journal::Entry;
use crate::world::World;

pub async fn of_instance(process: &Process, instance: &str) -> Result<Vec<Node>, String> {
    let read = |world: &mut World| {
        let nodes = world.api.hosts().values().map(|host| &*host.node);
        Ok(nodes.filter(|node| node.instance.as_deref() == Some(instance)).cloned().collect())
    };
    process.kube(Call::Read, read).await
}

/// Returns whether the node still exists.
pub async fn edit(process: &Process, node: &Name, change: &NodeChange) -> Result<bool, String> {
    let write = |world: &mut World| {
        let Some(live) = world.api.node(node) else { return Ok(false) };
        let edit = process.planted.node_edit(change, change.edit(live, world.env.now)?);
        refuse_if_faulty(world, node)?;
        world.api.edit_node(node, |node| apply(edit, node));
        world.env.log(Entry::NodeEdited { node: node.clone(), change: describe(change) });
        Ok(true)
    };
    process.kube(Call::Write, write).await
}

pub async fn delete(process: &Process, node: &Name) -> Result<(), String> {
    let write = |world: &mut World| {
        let Some(live) = world.api.node(node).cloned() else { return Ok(()) };
        refuse_if_faulty(world, node)?;
        world.api.remove_node(node);
        world.env.log(Entry::NodeDeleted(live));
        Ok(())
    };
    process.kube(Call::Write, write).await
}

pub async fn edit_pod(process: &Process, uid: &Name, edit: PodEdit) -> Result<(), String> {
    let write = |world: &mut World| {
        let verb = if edit.owner.is_some() { "gives back" } else { "releases" };
        world.env.note(format!("Slipway {verb} {uid}"));
        world.api.edit_pod(uid, |pod| {
            merge(Arc::make_mut(&mut pod.labels), edit.labels);
            merge(Arc::make_mut(&mut pod.annotations), edit.annotations);
        });
        Ok(())
    };
    process.kube(Call::Write, write).await
}

pub async fn nominate(process: &Process, nominations: Vec<Nomination>) -> Result<(), String> {
    let write = |world: &mut World| {
        for Nomination { pod, node, .. } in nominations {
            let live = world.api.pods().get(&pod.uid);
            if live.is_some_and(|live| live.resource_version == pod.resource_version) {
                world.api.edit_pod(&pod.uid, |pod| {
                    (pod.nominated_node, pod.is_nominated_by_us) = (Some(node), true)
                });
            }
        }
        Ok(())
    };
    process.kube(Call::Write, write).await
}

fn refuse_if_faulty(world: &World, node: &Name) -> Result<(), String> {
    if world.env.has(&Outage::NodeRefusesWrites(node.clone())) {
        return Err("an admission webhook denied the request".into());
    }
    Ok(())
}

fn describe(change: &NodeChange) -> String {
    match change {
        NodeChange::Mark(record, _) => format!("Mark, because {}", record.reason),
        NodeChange::Advance { step, .. } => format!("{step:?}"),
        NodeChange::Label(_) => "Label".to_owned(),
        other => format!("{other:?}"),
    }
}

fn apply(edit: NodeEdit, node: &mut Node) {
    node.taints.retain(|taint| !edit.remove_taints.contains(&taint.key.as_str()));
    if let Some(taint) = edit.add_taint
        && node.taint(&taint.key).is_none()
    {
        node.taints.push(taint);
    }
    merge(&mut node.labels, edit.labels);
    merge(&mut node.annotations, edit.annotations);
}

fn merge(map: &mut Labels, entries: Vec<(&str, Option<String>)>) {
    for (key, value) in entries {
        match value {
            Some(value) => map.insert(key.to_owned(), value),
            None => map.remove(key),
        };
    }
}
