//! The rules that hold once the faults have stopped and Slipway has had time to settle.

use std::time::Duration;

use slipway_core::cloud::ATTACH_TAG;
use slipway_core::cluster::Pod;
use slipway_core::time::elapsed;

use super::{Judgement, Rule, Violation};
use crate::journal::Entry;
use crate::world::World;
use crate::world::aws::Group;
use crate::world::kube::filter::Filter;
use crate::world::machines::node_name;

/// Nothing may have been bought, moved or removed for this long.
const STILLNESS: Duration = Duration::from_secs(40 * 60);
const TAINTS: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "slipway.dev/retiring"];

pub fn at_rest(world: &World) -> Result<(), Violation> {
    let judgement = || {
        require_no_marks(world)?;
        require_stillness(world)?;
        for group in world.aws.groups().values() {
            require_no_strays(group, world)?;
            require_the_right_size(group, world)?;
            require_no_pod_to_wait_for(group, world)?;
        }
        Ok(())
    };
    judgement().map_err(|(rule, what)| Violation { at: world.env.now, rule, what })
}

fn require_stillness(world: &World) -> Judgement {
    let recent =
        world.env.journal.0.iter().rev().take_while(|(at, _)| elapsed(*at, world.env.now) < STILLNESS);
    for (_, entry) in recent {
        if let Entry::Resized { .. }
        | Entry::FleetCreated { .. }
        | Entry::Terminating { .. }
        | Entry::Evicted { .. }
        | Entry::NodeEdited { .. } = entry
        {
            return Err((Rule::ComesToRest, format!("there is still a move: {entry}")));
        }
    }
    Ok(())
}

fn require_no_marks(world: &World) -> Judgement {
    for node in world.api.hosts().values().map(|host| &host.node) {
        let has_mark = TAINTS.iter().any(|key| node.taint(key).is_some())
            || node.annotation("slipway.dev/drain").is_some()
            || node.label("node.kubernetes.io/exclude-from-external-load-balancers").is_some();
        if has_mark {
            return Err((Rule::NoMarkIsLeft, format!("{} still has the marks of a removal", node.name)));
        }
    }
    match world.api.pods().values().find(|pod| pod.annotation("slipway.dev/surge").is_some()) {
        Some(pod) => Err((Rule::NoMarkIsLeft, format!("{} is still released from its ReplicaSet", pod.name))),
        None => Ok(()),
    }
}

fn require_no_strays(group: &Group, world: &World) -> Judgement {
    if let Some(instance) = group.unattached().next() {
        return Err((Rule::NoStrayIsLeft, format!("{} is paid for and is in no group", instance.id)));
    }
    for instance in group.live() {
        if instance.by_fleet.as_ref().is_some_and(|origin| origin.tags.contains_key(ATTACH_TAG)) {
            return Err((Rule::NoMarkIsLeft, format!("{} still has the tag {ATTACH_TAG}", instance.id)));
        }
        if !world.api.node(&node_name(&instance.id)).is_some_and(|node| node.ready) {
            return Err((Rule::NoStrayIsLeft, format!("{} is paid for and has no ready node", instance.id)));
        }
    }
    Ok(())
}

fn require_the_right_size(group: &Group, world: &World) -> Judgement {
    let (pool, size) = (&group.pool, group.live().count() as u32);
    if size < pool.min_size {
        return Err((Rule::SizesHold, format!("{} has {size} nodes, fewer than its minSize", pool.name)));
    }
    if size == pool.min_size || pool.headroom.is_some() {
        return Ok(());
    }
    for host in group.live().filter_map(|instance| world.api.hosts().get(&node_name(&instance.id))) {
        if host.workloads().next().is_none() {
            return Err((Rule::NoIdleNodeIsLeft, format!("{} is empty", host.node.name)));
        }
    }
    Ok(())
}

fn require_no_pod_to_wait_for(group: &Group, world: &World) -> Judgement {
    let pool = &group.pool;
    if group.live().count() as u32 >= pool.max_size {
        return Ok(());
    }
    // AWS chooses the zone, so only a pod that a new node would take in every one of them is sure to run.
    let would_run = |pod: &Pod| {
        let filter = Filter::new(pod, world.api.hosts().values());
        pool.zones.iter().all(|zone| filter.passes(&world.new_host(pool, zone)))
    };
    match world.api.pods().values().find(|pod| pod.node.is_none() && would_run(pod)) {
        Some(pod) => {
            Err((Rule::NoPodIsLeftWaiting, format!("{} would run on a new node of {}", pod.name, pool.name)))
        }
        None => Ok(()),
    }
}
