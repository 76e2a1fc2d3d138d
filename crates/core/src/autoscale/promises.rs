//! Tells when a new node has corrected its group's shape so that a pod which it was bought for no longer fits.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Plans;
use crate::cluster::{Cluster, Pod};
use crate::decision::{Action, Decision, Subject};
use crate::fit::admits;
use crate::fleet::{Group, Shape};

const MAX_PODS_PER_GROUP: usize = 50;

/// By NodeGroup, some of the waiting pods for which it last grew.
#[derive(Default)]
pub(super) struct Promises(BTreeMap<String, Vec<Arc<Pod>>>);

impl Promises {
    pub fn review(&mut self, plans: &Plans, cluster: &Cluster) -> Vec<Decision> {
        let mut decisions = Vec::new();
        self.0.retain(|name, pods| {
            pods.retain(|pod| cluster.pods.get(&pod.uid).is_some_and(|pod| pod.is_waiting()));
            let Some(group) = plans.group(name).filter(|group| !group.is_fleet()) else { return false };
            let Some(decision) = first_broken(group, pods) else { return !pods.is_empty() };
            decisions.push(decision);
            false
        });
        for (name, growth) in &plans.up.growth {
            self.0.insert(name.clone(), growth.pods.iter().take(MAX_PODS_PER_GROUP).cloned().collect());
        }
        decisions
    }
}

fn first_broken(group: &Group, pods: &[Arc<Pod>]) -> Option<Decision> {
    let bought = group.nodes().filter(|(member, _)| member.sighting.on_trial_since.is_some());
    let (_, node) = bought.max_by_key(|(_, node)| (node.created, &node.name))?;
    pods.iter().find_map(|pod| {
        let misfits: Vec<String> =
            group.shapes.iter().map(|shape| misfit(pod, shape)).collect::<Option<_>>()?;
        let why = format!("it has corrected the shape of {}, which no longer takes {pod}", group.name);
        Some(Decision::act(Subject::node(node), Action::Mispredict, format!("{why}: {}", misfits.first()?)))
    })
}

fn misfit(pod: &Pod, shape: &Shape) -> Option<String> {
    match admits(&pod.needs, &shape.slot.node) {
        Ok(()) => {
            shape.slot.shortage(&pod.needs.requests).map(|(name, ..)| format!("it has too little {name}"))
        }
        Err(misfit) => Some(misfit.to_string()),
    }
}
