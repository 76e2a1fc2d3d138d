//! Joins the specs, AWS's view and the cluster's nodes into a fleet.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::residents::Residents;
use super::{
    Fleet, Group, GroupMemory, HandsOff, Member, Memory, NoGrowth, Pauses, Sighting, Stage, assorting,
    observe, rollout, shape, tags, taints,
};
use crate::cloud::{Instance, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::config::Config;
use crate::drain::Record;
use crate::offering::with_launches;
use crate::price::Tariff;
use crate::spec::{AutoscalerSpec, GroupScaleDown, NodeGroupSpec, ScaleDown};
use crate::text::quote;
use crate::time::{Timestamp, Wake, after};

/// Another autoscaler's taint is taken as a sign of life for this long.
const FRESH_TAINT: Duration = Duration::from_secs(15 * 60);
const MAX_UNDONE: usize = 3;

/// What all groups look up in the cluster.
struct Lookup<'a> {
    /// By instance id.
    nodes: HashMap<&'a str, &'a Arc<Node>>,
    residents: Residents<'a>,
}

pub struct Survey<'a> {
    pub config: &'a Config,
    pub cloud: &'a BTreeMap<String, Arc<ScalingGroup>>,
    pub cluster: &'a Cluster,
    pub pauses: &'a Pauses,
    pub now: Timestamp,
}

impl Survey<'_> {
    /// Joins the views, and updates `memory` with what they show.
    pub fn fleet(&self, memory: &mut Memory) -> Fleet {
        // An instance that registers under a new name leaves a dead Node behind, which must not speak for it.
        let mut nodes: HashMap<&str, &Arc<Node>> = HashMap::new();
        for node in self.cluster.nodes.values() {
            let Some(instance) = node.instance.as_deref() else { continue };
            let known = nodes.entry(instance).or_insert(node);
            if (node.ready, node.created, &node.name) > (known.ready, known.created, &known.name) {
                *known = node;
            }
        }
        let lookup = Lookup { nodes, residents: Residents::of(self.cluster) };
        let mut fleet = Fleet { settings: self.config.settings(), groups: Vec::new(), wake: Wake::default() };
        for (name, object) in &self.config.node_groups {
            if let Some(cloud) = self.cloud.get(&object.spec.auto_scaling_group) {
                let memory = memory.entry(cloud.name.clone()).or_default();
                let spec = if object.stamp.source.is_empty() || fleet.settings.group_rules.is_empty() {
                    object.spec.clone()
                } else {
                    Arc::new(fleet.settings.with_group_rules(&object.spec))
                };
                let group = self.group(name, &spec, cloud, &lookup, memory, &mut fleet);
                fleet.groups.push(group);
            }
        }
        fleet
    }

    fn group(
        &self,
        name: &str,
        spec: &Arc<NodeGroupSpec>,
        cloud: &Arc<ScalingGroup>,
        lookup: &Lookup<'_>,
        memory: &mut GroupMemory,
        fleet: &mut Fleet,
    ) -> Group {
        let (settings, wake) = (&fleet.settings, &mut fleet.wake);
        let Lookup { nodes, residents } = lookup;
        let is_fleet = spec.fleet.is_some();
        let cloud =
            &if is_fleet || memory.is_launching() { with_launches(cloud, memory) } else { cloud.clone() };
        let launch = cloud.launch.clone().unwrap_or_default();
        let tags = tags::Tags::of(cloud);
        let mut declared = shape::declared(&tags.template, &launch, &spec.template, &settings.scale_up);
        if is_fleet {
            assorting::drop_sizes(&mut declared);
        }
        let promised_labels = declared.labels.keys().filter(|key| {
            spec.template.labels.contains_key(*key)
                || cloud.tags.contains_key(&format!("{}label/{key}", tags::PREFIX))
        });
        let observation = observe::Observation {
            group: cloud,
            declared: &declared,
            canary: spec.canary.as_deref(),
            max_size: spec.max_size,
            is_fleet,
            promised_labels: promised_labels.collect(),
            nodes,
            residents,
            cluster: self.cluster,
            settings: &settings.scale_up,
            now: self.now,
        };
        let resized_from = observation.apply(memory, wake);

        let member = |instance: &Instance| {
            let node = nodes.get(instance.id.as_str()).map(|node| (*node).clone());
            let sighting = memory.instances.get(&instance.id).cloned().unwrap_or_default();
            let is_attached = !memory.unattached.contains_key(&instance.id);
            let stage = if is_attached { stage(node.as_deref(), &sighting) } else { Stage::Starting };
            Member { stage, instance: instance.clone(), node, sighting }
        };
        let members: Vec<Member> = cloud.live().map(member).collect();
        let starting =
            members.iter().filter(|member| member.stage == Stage::Starting && !member.sighting.outdated);
        let starting: Vec<&Node> = starting
            .filter_map(|member| nodes.get(member.instance.id.as_str()))
            .map(|node| node.as_ref())
            .collect();
        let sources = shape::Sources {
            launch: &launch,
            declared: &declared,
            learned: memory.learned.as_ref(),
            outdated: memory.outdated.as_ref(),
            starting: &starting,
            residents,
            cluster: self.cluster,
            settings: &settings.scale_up,
        };
        let mut shapes = if cloud.launch.is_ok() { sources.shapes(cloud) } else { Vec::new() };
        if is_fleet {
            assorting::drop_labels_of_other_types(&mut shapes);
        }
        let is_delivering = !memory.failing && !cloud.is_suspended("Launch");
        let missing = cloud.missing_units().div_ceil(cloud.unit());
        let mut group = Group {
            name: name.to_owned(),
            scale_down: scale_down(spec, &tags.options, settings),
            members,
            unlaunched: if is_delivering { missing } else { memory.ordered_count() },
            price: 0.0,
            shapes,
            dry_run: spec.is_dry_run(settings),
            spec: spec.clone(),
            cloud: cloud.clone(),
            memory: memory.clone(),
            hands_off: None,
            no_growth: None,
            resized_from,
            tag_problems: tags.problems,
        };
        group.memory.stock.assortment = assorting::assortment(&group, &sources, &settings.pricing);
        memory.stock.assortment.clone_from(&group.memory.stock.assortment);
        group.price = Tariff::new(&group, &settings.pricing).of_next().per_hour;
        group.hands_off = if self.pauses.covers(name) {
            Some(HandsOff::Paused)
        } else {
            self.rival(&group, wake).map(HandsOff::Rival)
        };
        group.no_growth = self.no_growth(&group, wake);
        group
    }

    fn rival(&self, group: &Group, wake: &mut Wake) -> Option<String> {
        if group.dry_run {
            return None;
        }
        let is_marked_by_us = |node: &Node| Record::of(node).is_some() || Record::is_unreadable(node);
        for node in group.nodes().map(|(_, node)| node).filter(|node| !is_marked_by_us(node)) {
            for taint in node.taints.iter().filter(|taint| taints::AUTOSCALERS.contains(&taint.key.as_str()))
            {
                if taints::stamp_of(taint).is_some_and(|at| !wake.reached(after(at, FRESH_TAINT), self.now)) {
                    return Some(format!("the node {} has a fresh {} taint", node.name, quote(&taint.key)));
                }
            }
        }
        if group.memory.undone.len() < MAX_UNDONE {
            return None;
        }
        let first = group.memory.undone.first()?;
        wake.at(after(*first, rollout::RIVALRY));
        Some(format!("{} of our size changes were undone within half an hour", group.memory.undone.len()))
    }

    fn no_growth(&self, group: &Group, wake: &mut Wake) -> Option<NoGrowth> {
        let backoff = group.memory.backoff.clone().filter(|backoff| !wake.reached(backoff.until, self.now));
        let is_foreign = !group.memory.has_joined && group.count(Stage::Lost) > 0;
        let fleet_obstacle = if group.is_fleet() { assorting::obstacle(group) } else { None };
        // A fleet does not depend on the launches that AWS makes itself.
        let is_undelivered = group.memory.failing && !group.is_fleet();
        if let Some(why) = &group.hands_off {
            Some(NoGrowth::HandsOff(why.clone()))
        } else if let Err(why) = &group.cloud.launch {
            Some(NoGrowth::NoShape(why.clone()))
        } else if let Some(why) = fleet_obstacle {
            Some(NoGrowth::NoShape(why))
        } else if group.cloud.is_suspended("Launch") {
            Some(NoGrowth::Suspended)
        } else if is_foreign {
            Some(NoGrowth::Foreign)
        } else if group.suspects_probe() {
            Some(NoGrowth::ProbeSuspect)
        } else if let Some(backoff) = backoff {
            Some(NoGrowth::Backoff(backoff))
        } else if is_undelivered {
            Some(NoGrowth::Undelivered)
        } else {
            None
        }
    }
}

fn scale_down(spec: &NodeGroupSpec, tagged: &GroupScaleDown, settings: &AutoscalerSpec) -> ScaleDown {
    let (own, base) = (&spec.scale_down, &settings.scale_down);
    ScaleDown {
        enabled: spec.may_scale_down(settings),
        unneeded_time: own.unneeded_time.or(tagged.unneeded_time).unwrap_or(base.unneeded_time),
        unready_time: own.unready_time.or(tagged.unready_time).unwrap_or(base.unready_time),
        utilization_threshold: own
            .utilization_threshold
            .or(tagged.utilization_threshold)
            .unwrap_or(base.utilization_threshold),
        gpu_utilization_threshold: own
            .gpu_utilization_threshold
            .or(tagged.gpu_utilization_threshold)
            .unwrap_or(base.gpu_utilization_threshold),
        ignore_daemon_sets_utilization: own
            .ignore_daemon_sets_utilization
            .or(tagged.ignore_daemon_sets_utilization)
            .unwrap_or(base.ignore_daemon_sets_utilization),
        ..base.clone()
    }
}

fn stage(node: Option<&Node>, sighting: &Sighting) -> Stage {
    match node {
        Some(node) if Record::of(node).is_some() => Stage::Draining,
        _ if sighting.starting_since.is_some() => Stage::Starting,
        None => Stage::Lost,
        Some(node) if !node.ready => Stage::Unready,
        Some(node) if taints::is_retired(node) => Stage::Retiring,
        Some(_) => Stage::Ready,
    }
}
