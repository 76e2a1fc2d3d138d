//! Why each group is no help to a pod.

use std::sync::Arc;

use super::Unplaced;
use super::classes::Class;
use super::placement::Planner;
use crate::cluster::{Node, Pod};
use crate::fit::{Misfit, Probe};
use crate::fleet::{Fleet, Group, Shape, difference};
use crate::offering::{Shortage, labels};
use crate::text::count;

impl Planner<'_> {
    pub fn note_alternatives(&mut self) {
        if self.fleet.groups.len() < 2 {
            return;
        }
        let cluster = self.board.cluster;
        let fresh = std::cell::LazyCell::new(|| crate::fit::Board::new(cluster));
        let mut growths = std::mem::take(&mut self.plan.growth);
        for (name, growth) in &mut growths {
            let Some(pod) = growth.pods.first() else { continue };
            // On the plan's own board the pod would meet itself, which matters only to one that minds others.
            let needs = &pod.needs;
            let is_indifferent = needs.affinity.is_empty()
                && needs.anti_affinity.is_empty()
                && needs.spread.is_empty()
                && pod.claims.is_empty();
            let probe = Probe::new(if is_indifferent { &self.board } else { &fresh }, pod);
            for (index, other) in
                self.fleet.groups.iter().enumerate().filter(|(_, group)| group.name != *name)
            {
                let misfits: Option<Vec<_>> = self
                    .shapes_of(index)
                    .iter()
                    .map(|shape| probe.check_new(cluster, &shape.slot).err())
                    .collect();
                let why = match (&other.no_growth, misfits.as_ref().and_then(|misfits| misfits.first())) {
                    (Some(stop), _) => stop.to_string(),
                    (_, Some(misfit)) => misfit.to_string(),
                    _ if other.dry_run => "it is in dry run".to_owned(),
                    _ if other.room() == 0 => "it is at its maximum size".to_owned(),
                    _ if other.is_fleet() => {
                        format!("its fleet ranks lower for these pods, at priority {}", other.spec.priority)
                    }
                    _ if !other.memory.interruptions.is_empty() => {
                        format!(
                            "it has had {} in the last day",
                            count(other.memory.interruptions.len(), "interruption")
                        )
                    }
                    _ => format!(
                        "it ranks lower for these pods, at {} and priority {}",
                        self.fleet.tariff(other).of_next(),
                        other.spec.priority
                    ),
                };
                let why = match imbalance(self.fleet, name, other) {
                    Some(difference) => {
                        format!("{why}; it is not balanced with {name}, as they differ in {difference}")
                    }
                    None => why,
                };
                growth.passed_over.insert(other.name.clone(), why);
            }
        }
        self.plan.growth = growths;
    }

    pub fn leave_unplaced(&mut self, class: Class) {
        let probe = Probe::new(&self.board, &class.sample);
        let groups = self.fleet.groups.iter().enumerate();
        let obstacles: Vec<_> =
            groups.map(|(index, group)| (group, self.obstacle(&class, &probe, index))).collect();
        let mut cause = match obstacles.iter().min_by_key(|(_, obstacle)| obstacle.distance) {
            Some((group, Obstacle { distance: Distance::FitsShape, text })) => {
                format!("it fits the group {}, but {text}", group.name)
            }
            Some((_, Obstacle { distance: Distance::NoNodeWouldDo, text })) => text.clone(),
            Some((group, Obstacle { text, .. })) => {
                format!("it fits no group; the nearest is {}: {text}", group.name)
            }
            None => "there is no NodeGroup".to_owned(),
        };
        if let Some(ban) = &class.ban {
            cause = format!("{cause}. The scheduler says: {}", ban.message);
        }
        let cause: Arc<str> = cause.into();
        self.plan.causes.extend(class.pods.iter().map(|pod| (pod.uid.clone(), cause.clone())));
        let reasons = obstacles.into_iter().map(|(group, obstacle)| (group.name.clone(), obstacle.text));
        self.plan.unplaced.push(Unplaced { reasons: reasons.collect(), pods: class.pods });
    }

    fn obstacle(&self, class: &Class, probe: &Probe, index: usize) -> Obstacle {
        let group = &self.fleet.groups[index];
        let (mut fitting, mut misfits) = (Vec::new(), Vec::new());
        for &shape in self.shapes_of(index) {
            match probe.check_new(self.board.cluster, &shape.slot) {
                Ok(()) => fitting.push(shape),
                Err(misfit) => misfits.push((Distance::of(&misfit, &class.sample, shape), misfit)),
            }
        }
        if fitting.is_empty()
            && let Some((distance, misfit)) = misfits.iter().min_by_key(|(distance, _)| *distance)
        {
            return Obstacle { distance: *distance, text: describe_misfit(group, misfit) };
        }
        let text = if class.avoids_group(&group.name) {
            "the scheduler has refused it on a new node of the group, so no more are bought for it".into()
        } else if let Some(stop) = &group.no_growth {
            stop.to_string()
        } else if group.dry_run && !self.shadow {
            "it is in dry run".into()
        } else if group.is_fleet() && group.assortment().is_none() {
            "AWS has yet to say what its fleet can launch".into()
        } else if !group.is_fleet() && !fitting.iter().any(|shape| group.launches_in(&shape.zone)) {
            "AWS keeps launching in other zones than the pod needs; use one group for each zone".into()
        } else if self.allowance.is_some() && self.quota.nodes == 0 {
            "prewarm.maxNodes is reached".into()
        } else if let Some(shortage) = self.shortage_of_all(group, &fitting) {
            format!("AWS has nothing that would do, and is not asked for {shortage}")
        } else if self.quota.by_group[index] > 0 && !self.is_within_fleet_limits(index, &fitting) {
            "its fleet's maxCpu or maxMemory is reached".into()
        } else if self.quota.by_group[index] > 0 {
            "a limit of the cluster is reached".into()
        } else if group.on_probation().is_some() && !group.is_at_maximum() {
            "it grows by one node at a time, since its last ones were of no use".into()
        } else if group.room() > 0
            && group.spec.headroom.as_ref().is_some_and(|policy| !policy.scale_on_starve)
        {
            "it grows by its headroom formula alone".into()
        } else {
            format!("it is at its maximum size{}", group.remark_on_maximum())
        };
        Obstacle { distance: if fitting.is_empty() { Distance::Unknown } else { Distance::FitsShape }, text }
    }

    /// One of the shortages, if a fleet has no offering of these shapes that is free of them.
    fn shortage_of_all<'g>(&self, group: &'g Group, shapes: &[&Shape]) -> Option<&'g Shortage> {
        let shortage_of = |shape: &&Shape| group.shortage_of(group.offering_with(shape)?, self.now);
        shapes.iter().map(shortage_of).collect::<Option<Vec<_>>>()?.pop()
    }

    fn is_within_fleet_limits(&self, index: usize, shapes: &[&Shape]) -> bool {
        let [cpu, memory] = self.quota.footprint_by_group[index];
        let mut capacities = shapes.iter().map(|shape| &shape.slot.node.capacity);
        capacities.any(|capacity| capacity.cpu <= cpu && capacity.memory <= memory)
    }
}

/// What keeps two groups from being balanced, if that is asked for.
fn imbalance(fleet: &Fleet, chosen: &str, other: &Group) -> Option<String> {
    let settings = &fleet.settings.scale_up;
    if !settings.balance_similar_groups {
        return None;
    }
    let chosen = fleet.groups.iter().find(|group| group.name == chosen)?;
    if chosen.is_fleet() || other.is_fleet() {
        return None;
    }
    let (ours, theirs) = ((chosen, chosen.shapes.first()?), (other, other.shapes.first()?));
    Some(difference(ours, theirs, settings)?.to_string())
}

struct Obstacle {
    distance: Distance,
    text: String,
}

/// How far a group is from taking a pod. The nearest one has the reason that an operator can act on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    FitsShape,
    /// The cause lies with the pod's claims alone.
    NoNodeWouldDo,
    /// The group has no shape.
    Unknown,
    /// The pod is meant for such nodes, and something else keeps it off.
    Selected,
    /// With the thousandths of a request that a new node would lack.
    TooSmall(i128),
    Tainted,
    /// With how many of the labels that the pod asks for are not there.
    NotSelected(usize),
}

impl Distance {
    fn of(misfit: &Misfit, pod: &Pod, shape: &Shape) -> Distance {
        match misfit {
            Misfit::Label { .. } | Misfit::NodeAffinity(_) | Misfit::VolumeTopology(_) => {
                Distance::NotSelected(unmet_labels(pod, &shape.slot.node))
            }
            Misfit::Claim(..) => Distance::NoNodeWouldDo,
            Misfit::Taint(_) | Misfit::Cordoned => Distance::Tainted,
            Misfit::Short { wanted, free, .. } => {
                let (wanted, free) = (i128::from(*wanted), i128::from(*free));
                Distance::TooSmall(1000 * (wanted - free) / wanted.max(1))
            }
            Misfit::HostPort(_)
            | Misfit::Affinity(_)
            | Misfit::AntiAffinity(_)
            | Misfit::Spread(_)
            | Misfit::AttachLimit(_)
            | Misfit::Unmodelled(_) => Distance::Selected,
        }
    }
}

fn unmet_labels(pod: &Pod, node: &Node) -> usize {
    let selector = pod.needs.node_selector.iter().filter(|(key, value)| node.label(key) != Some(value));
    let affinity = pod.needs.node_affinity.iter().filter(|terms| !terms.matches(&node.name, &node.labels));
    selector.count() + affinity.map(|terms| terms.unmet_keys(&node.name, &node.labels).len()).sum::<usize>()
}

fn describe_misfit(group: &Group, misfit: &Misfit) -> String {
    let is_unknown =
        |key: &str| group.shapes.iter().all(|shape| !shape.learned && shape.slot.node.label(key).is_none());
    match misfit {
        Misfit::Label { key, value }
            if group.is_fleet() && labels::requirable().any(|known| known == key) =>
        {
            format!("its fleet has nothing with {key}={value} that would do")
        }
        Misfit::Short { .. } if group.is_fleet() => format!("even on its fleet's largest node, {misfit}"),
        Misfit::Label { key, value } if is_unknown(key) => format!(
            "a new node is not known to have the label {key}={value}; if it will, say so in template.labels or \
             with the tag k8s.io/cluster-autoscaler/node-template/label/{key}"
        ),
        Misfit::Taint(taint) if group.undeclared_taints().contains(&taint) => format!(
            "on a new node, {misfit}, which was learned from a node; if new nodes will not have it, run \
             `slipway forget {}`",
            group.name
        ),
        Misfit::Claim(..) => misfit.to_string(),
        _ => format!("on a new node, {misfit}"),
    }
}
