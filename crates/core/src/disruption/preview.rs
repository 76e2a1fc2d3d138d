//! Moves as they would be made in the end, with no timer or budget in the way.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::consolidate::{self, Effort, Heed, Search};
use super::scene::{Hindrance, Scene};
use super::{Inputs, Proposal, renew};
use crate::autoscale::Plans;
use crate::cluster::Pod;
use crate::drain::{Blocker, Rules};
use crate::gate::Judge;
use crate::price::Price;
use crate::time::Wake;

/// Groups in dry run take part. In a large cluster these are the moves of its most wasteful part.
pub fn proposals(plans: &Plans, judge: &Judge<'_>) -> Vec<Proposal> {
    all(plans.inputs(judge), Effort::Thorough)
}

pub(super) fn all(inputs: Inputs<'_>, effort: Effort) -> Vec<Proposal> {
    let due = renew::due_nodes(inputs, &mut Wake::default());
    if due.is_empty() && !inputs.fleet.groups.iter().any(|group| group.consolidates(&inputs.fleet.settings)) {
        return Vec::new();
    }
    let rules = Rules::for_fleet(inputs.fleet, inputs.judge);
    let mut scene = Scene::new(inputs, &rules, true);
    scene.close_due(&due);
    scene.close_moves();
    let waiting: Vec<_> = due.into_iter().filter(|due| !scene.is_moving(&due.site)).collect();
    let mut proposals = renew::propose(&mut scene, &waiting, None, true).proposals;
    let search = Search { heed: Heed::All, effort, shadow: true, skip: 0, enough: usize::MAX };
    proposals.extend(consolidate::search(&mut scene, None, &search).proposals);
    proposals
}

/// Pods of one workload that keep nodes which could otherwise go.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Obstacle {
    pub pods: Vec<Arc<Pod>>,
    pub blocker: Blocker,
    /// Their part of what would be saved. A move's saving is shared evenly among the pods that block it.
    pub saving: Price,
}

/// The dearest first.
pub fn obstacles(plans: &Plans, judge: &Judge<'_>) -> Vec<Obstacle> {
    let (inputs, rules) = (plans.inputs(judge), Rules::for_fleet(&plans.fleet, judge));
    let (untouched, mut scene) = (Scene::new(inputs, &rules, true), Scene::new(inputs, &rules, true));
    let search = Search {
        heed: Heed::AllButPods,
        effort: Effort::AsNeeded,
        shadow: true,
        skip: 0,
        enough: usize::MAX,
    };
    let mut by_workload: BTreeMap<(String, String), Obstacle> = BTreeMap::new();
    for proposal in consolidate::search(&mut scene, None, &search).proposals {
        let mut blocked = Vec::new();
        for slot in proposal.nodes.iter().filter_map(|node| untouched.board.find(node)) {
            for hindrance in untouched.hindrances(slot) {
                if let Hindrance::Pod(pod, blocker) = hindrance {
                    blocked.push((pod, blocker));
                }
            }
        }
        let share = proposal.saving.times(1.0 / blocked.len().max(1) as f64);
        for (pod, blocker) in blocked {
            let workload = pod.owner.as_ref().map_or(&pod.uid, |owner| &owner.uid).to_string();
            let obstacle = by_workload.entry((workload, blocker.to_string()));
            let obstacle =
                obstacle.or_insert(Obstacle { pods: Vec::new(), blocker, saving: Price::default() });
            obstacle.pods.push(pod);
            obstacle.saving = obstacle.saving.plus(share);
        }
    }
    let mut obstacles: Vec<_> = by_workload.into_values().collect();
    obstacles.sort_by(|a, b| b.saving.per_hour.total_cmp(&a.saving.per_hour));
    obstacles
}
