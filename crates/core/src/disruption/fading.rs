//! Lets nodes whose pods all end by themselves run empty.
//!
//! The scheduler gives each new pod to the emptiest node, so under a steady flow of Jobs no node is ever
//! empty, however much room there is. A fence sends new pods to the fuller nodes first, and evicts nothing.

use std::collections::BTreeSet;

use super::consolidate::is_candidate;
use super::scene::Scene;
use crate::cluster::{Name, Pod, Resources};
use crate::fleet::taints;

/// A node that has its fence keeps it until another is this much emptier, which spares the API server.
const STICKINESS: f64 = 0.15;
/// A node that is fuller than this is never fenced, since it is what the pods should fill.
const FULLEST: f64 = 0.75;

fn belongs_to_a_job(pod: &Pod) -> bool {
    pod.owner.as_ref().is_some_and(|owner| &*owner.kind == "Job")
}

/// The emptiest such nodes of each group, for as long as its other nodes have room for what runs on them, and
/// the empty nodes that are waiting to be removed.
pub(super) fn nodes(scene: &Scene<'_>) -> BTreeSet<Name> {
    let mut rooms = vec![Resources::default(); scene.spare.len()];
    let (mut fading, mut candidates) = (BTreeSet::new(), Vec::new());
    for (&slot, site) in &scene.sites {
        let may_fade = is_candidate(scene, site) && site.group.takes_fences();
        if !scene.open.contains(&slot) {
            continue;
        }
        if scene.is_idle(slot) {
            if may_fade {
                fading.insert(site.node.name.clone());
            }
            continue;
        }
        let Resources { cpu, memory, .. } = scene.board.slots()[slot].free;
        rooms[site.index].add(&Resources { cpu, memory, ..Resources::default() });
        let pods = scene.movers(slot);
        let runs_only_jobs = !pods.is_empty() && pods.iter().all(|pod| belongs_to_a_job(pod));
        if !runs_only_jobs || !may_fade {
            continue;
        }
        let all = &site.node.allocatable;
        let fullness =
            1.0 - (cpu as f64 / all.cpu.max(1) as f64).min(memory as f64 / all.memory.max(1) as f64);
        if fullness < FULLEST {
            let bonus = if taints::is_fenced(site.node) { STICKINESS } else { 0.0 };
            candidates.push((fullness - bonus, slot));
        }
    }
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));

    let mut spare = scene.spare.clone();
    for (_, slot) in candidates {
        let site = &scene.sites[&slot];
        let (room, all) = (&mut rooms[site.index], &site.node.allocatable);
        if room.cpu >= all.cpu
            && room.memory >= all.memory
            && spare[site.index].take(site.member.instance.weight)
        {
            room.cpu -= all.cpu;
            room.memory -= all.memory;
            fading.insert(site.node.name.clone());
        }
    }
    fading
}
