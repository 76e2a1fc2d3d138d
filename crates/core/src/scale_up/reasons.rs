//! Why each group is no help to a pod.

use std::collections::BTreeMap;

use super::classes::Class;
use super::placement::Planner;
use crate::fit::{Misfit, Probe};
use crate::fleet::Group;

impl Planner<'_> {
    pub fn note_alternatives(&mut self) {
        let cluster = self.board.cluster;
        let fresh = std::cell::LazyCell::new(|| crate::fit::Board::new(cluster));
        for (name, growth) in self.plan.growth.iter_mut().filter(|_| self.fleet.groups.len() > 1) {
            let Some(pod) = growth.pods.first() else { continue };
            // On the plan's own board the pod would meet itself, which matters only to one that minds others.
            let needs = &pod.needs;
            let is_indifferent = needs.affinity.is_empty()
                && needs.anti_affinity.is_empty()
                && needs.spread.is_empty()
                && pod.claims.is_empty();
            let probe = Probe::new(if is_indifferent { &self.board } else { &fresh }, pod);
            for other in self.fleet.groups.iter().filter(|group| group.name != *name) {
                let misfits: Option<Vec<_>> =
                    other.shapes.iter().map(|shape| probe.check_new(cluster, &shape.slot).err()).collect();
                let why = match (&other.no_growth, misfits.as_ref().and_then(|misfits| misfits.first())) {
                    (Some(stop), _) => stop.to_string(),
                    (_, Some(misfit)) => misfit.to_string(),
                    _ if other.dry_run => "it is in dry run".to_owned(),
                    _ if other.room() == 0 => "it is at its maximum size".to_owned(),
                    _ => format!(
                        "it ranks lower for these pods, at {:.3} an hour and priority {}",
                        other.price, other.spec.priority
                    ),
                };
                growth.passed_over.insert(other.name.clone(), why);
            }
        }
    }

    pub fn reasons(&self, class: &Class) -> BTreeMap<String, String> {
        let probe = Probe::new(&self.board, &class.sample);
        let reason = |(index, group): (usize, &Group)| {
            let verdicts: Vec<_> = group
                .shapes
                .iter()
                .map(|shape| (shape, probe.check_new(self.board.cluster, &shape.slot)))
                .collect();
            let fitting: Vec<_> =
                verdicts.iter().filter(|(_, verdict)| verdict.is_ok()).map(|(shape, _)| *shape).collect();
            let why = match (
                verdicts.iter().find_map(|(_, verdict)| verdict.clone().err()).filter(|_| fitting.is_empty()),
                &group.no_growth,
            ) {
                (Some(Misfit::Label { key, value }), _)
                    if group
                        .shapes
                        .iter()
                        .all(|shape| !shape.learned && shape.slot.node.label(&key).is_none()) =>
                {
                    format!(
                        "a new node is not known to have the label {key}={value}; if it will, say so in template.labels or with the tag k8s.io/cluster-autoscaler/node-template/label/{key}"
                    )
                }
                (Some(misfit), _) => format!("on a new node, {misfit}"),
                (None, Some(stop)) => stop.to_string(),
                (None, None) if group.dry_run && !self.shadow => "it is in dry run".into(),
                (None, None) if !fitting.iter().any(|shape| group.launches_in(&shape.zone)) => {
                    "AWS keeps launching in other zones than the pod needs; use one group for each zone"
                        .into()
                }
                (None, None) if self.allowance.is_some() && self.quota.nodes == 0 => {
                    "prewarm.maxNodes is reached".into()
                }
                (None, None) if self.quota.by_group[index] > 0 => "a limit of the cluster is reached".into(),
                (None, None)
                    if group.room() > 0
                        && group.spec.headroom.as_ref().is_some_and(|policy| !policy.scale_on_starve) =>
                {
                    "it grows by its headroom formula alone".into()
                }
                (None, None) => "it is at its maximum size".into(),
            };
            (group.name.clone(), why)
        };
        self.fleet.groups.iter().enumerate().map(reason).collect()
    }
}
