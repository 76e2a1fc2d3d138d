//! The node groups as they stand: specs, AWS's view and the cluster's nodes, joined for the planners.

mod memory;
mod observe;
mod proof;
pub mod shape;
mod tags;
pub mod taints;

pub use memory::{Backoff, Departure, GroupMemory, Request, Sighting};
pub use proof::Proof;
pub use shape::Shape;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::cloud::{Instance, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::config::Config;
use crate::drain::Record;
use crate::spec::{AutoscalerSpec, NodeGroupSpec, ScaleDown};
use crate::text::quote;
use crate::time::{Timestamp, Wake, after};

/// By Auto Scaling group, so that renaming a NodeGroup loses nothing.
pub type Memory = BTreeMap<String, GroupMemory>;

/// Another autoscaler's taint is taken as a sign of life for this long.
const FRESH_TAINT: Duration = Duration::from_secs(15 * 60);
const MAX_UNDONE: usize = 3;
/// After this many new nodes in a row have failed their canary, the probe is suspected instead.
const MAX_FAILED_PROOFS: u32 = 3;

/// What `slipway pause` has stopped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pauses {
    pub all: bool,
    pub groups: BTreeSet<String>,
}

impl Pauses {
    pub fn covers(&self, group: &str) -> bool {
        self.all || self.groups.contains(group)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// On its way: it has no Node yet, or one that is not as promised yet.
    Starting,
    Ready,
    Unready,
    /// The headroom policy has tainted it.
    Retiring,
    Draining,
    /// It has had its time and has no Node.
    Lost,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub instance: Instance,
    pub node: Option<Arc<Node>>,
    pub stage: Stage,
    pub sighting: Sighting,
}

/// Why a group is not changed at all.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HandsOff {
    #[error("it is paused")]
    Paused,
    #[error("another autoscaler seems to manage it: {0}")]
    Rival(String),
}

/// Why a group gets no more nodes.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoGrowth {
    #[error(transparent)]
    HandsOff(HandsOff),
    #[error("its instance type cannot be told: {0}")]
    NoShape(String),
    #[error("its Launch process is suspended")]
    Suspended,
    #[error("it is left out until {}: {}", .0.until.strftime("%H:%M:%S UTC"), .0.reason)]
    Backoff(Backoff),
    #[error("AWS has not delivered what it was last asked for")]
    Undelivered,
    #[error(
        "none of its instances has joined this cluster, so either they cannot or it is another cluster's group"
    )]
    Foreign,
    #[error(
        "{MAX_FAILED_PROOFS} new nodes in a row failed their canary, so no more are replaced; check the probe's targets"
    )]
    ProbeSuspect,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub spec: Arc<NodeGroupSpec>,
    pub cloud: Arc<ScalingGroup>,
    pub memory: GroupMemory,
    /// The Autoscaler's settings, overridden by the group's tags and then by its spec.
    pub scale_down: ScaleDown,
    pub members: Vec<Member>,
    /// Nodes that have been asked for and have no instance yet.
    pub unlaunched: u32,
    pub shapes: Vec<Shape>,
    pub price: f64,
    pub dry_run: bool,
    pub hands_off: Option<HandsOff>,
    pub no_growth: Option<NoGrowth>,
    /// The desired capacity before someone else changed it, on the one survey that sees the change.
    pub resized_from: Option<u32>,
    pub tag_problems: Vec<String>,
}

impl Group {
    pub fn count(&self, stage: Stage) -> u32 {
        self.members.iter().filter(|member| member.stage == stage).count() as u32
    }

    /// Whether the autoscaler may change it.
    pub fn is_live(&self) -> bool {
        !self.dry_run && self.hands_off.is_none()
    }

    /// Whether it has asked for a node that has not registered yet.
    pub fn awaits_instances(&self) -> bool {
        let is_awaited = |member: &Member| member.stage == Stage::Starting && member.node.is_none();
        self.unlaunched > 0 || self.members.iter().any(is_awaited)
    }

    pub fn is_scale_in_protected(&self) -> bool {
        self.cloud.protects_new_instances
            && self.members.iter().all(|member| member.instance.protected || member.stage == Stage::Starting)
    }

    /// The members that have registered.
    pub fn nodes(&self) -> impl Iterator<Item = (&Member, &Arc<Node>)> {
        self.members.iter().filter_map(|member| Some((member, member.node.as_ref()?)))
    }

    /// Its nodes, counting those on their way in and out.
    pub fn size(&self) -> u32 {
        self.members.len() as u32 + self.unlaunched
    }

    /// The capacity that a request for more builds on. Weighted instances may overshoot what was desired.
    pub fn units(&self) -> u32 {
        self.cloud.desired.max(self.cloud.live_units())
    }

    /// How many more nodes its own bounds and AWS's allow.
    pub fn room(&self) -> u32 {
        let in_aws = self.cloud.max.saturating_sub(self.units()) / self.cloud.unit();
        if self.no_growth.is_some() { 0 } else { in_aws.min(self.spec.max_size.saturating_sub(self.size())) }
    }

    pub fn proof(&self, node: &Node) -> Proof {
        Proof::of(node, self.spec.canary.as_deref())
    }

    /// The last node that failed is kept, so that its verdict can show when the probe has been mended.
    pub fn suspects_probe(&self) -> bool {
        let mut nodes = self.nodes().map(|(_, node)| node);
        self.memory.failed_proofs >= MAX_FAILED_PROOFS && nodes.any(|node| self.proof(node) == Proof::Failed)
    }

    /// Nodes in service beyond `maxSize`. While AWS has launched one ahead of ending another, as in an
    /// instance refresh, the surplus is its own to remove.
    pub fn excess(&self) -> usize {
        let in_service =
            self.members.iter().filter(|member| matches!(member.stage, Stage::Ready | Stage::Retiring));
        let surplus = self.cloud.live_units().saturating_sub(self.cloud.desired) / self.cloud.unit();
        in_service.count().saturating_sub((self.spec.max_size + surplus) as usize)
    }
}

pub struct Fleet {
    pub settings: Arc<AutoscalerSpec>,
    /// In name order. A NodeGroup whose Auto Scaling group has not been seen is left out.
    pub groups: Vec<Group>,
    pub wake: Wake,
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
        let mut fleet = Fleet { settings: self.config.settings(), groups: Vec::new(), wake: Wake::default() };
        for (name, object) in &self.config.node_groups {
            if let Some(cloud) = self.cloud.get(&object.spec.auto_scaling_group) {
                let memory = memory.entry(cloud.name.clone()).or_default();
                let group = self.group(name, &object.spec, cloud, &nodes, memory, &mut fleet);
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
        nodes: &HashMap<&str, &Arc<Node>>,
        memory: &mut GroupMemory,
        fleet: &mut Fleet,
    ) -> Group {
        let (settings, wake) = (&fleet.settings, &mut fleet.wake);
        let tags = tags::Tags::read(&cloud.tags);
        let launch = cloud.launch.clone().unwrap_or_default();
        let declared = shape::declared(&tags.template, &launch, &spec.template, &settings.scale_up);
        let promised_labels = declared.labels.keys().filter(|key| {
            spec.template.labels.contains_key(*key)
                || cloud.tags.contains_key(&format!("{}label/{key}", tags::PREFIX))
        });
        let observation = observe::Observation {
            group: cloud,
            declared: &declared,
            canary: spec.canary.as_deref(),
            promised_labels: promised_labels.collect(),
            nodes,
            cluster: self.cluster,
            settings: &settings.scale_up,
            now: self.now,
        };
        let resized_from = observation.apply(memory, wake);

        let member = |instance: &Instance| {
            let node = nodes.get(instance.id.as_str()).map(|node| (*node).clone());
            let sighting = memory.instances.get(&instance.id).cloned().unwrap_or_default();
            Member { stage: stage(node.as_deref(), &sighting), instance: instance.clone(), node, sighting }
        };
        let members: Vec<Member> = cloud.live().map(member).collect();
        let starting =
            members.iter().filter(|member| member.stage == Stage::Starting && !member.sighting.outdated);
        let starting: Vec<&Node> = starting.filter_map(|member| member.node.as_deref()).collect();
        let shapes = cloud
            .launch
            .iter()
            .flat_map(|launch| {
                shape::shapes(cloud, launch, &declared, memory.learned.as_ref(), &starting, self.cluster)
            })
            .collect::<Vec<_>>();
        let missing = cloud.missing_units().div_ceil(cloud.unit());
        let (own, tagged, base) = (&spec.scale_down, &tags.options, &settings.scale_down);
        let mut group = Group {
            name: name.to_owned(),
            scale_down: ScaleDown {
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
            },
            members,
            unlaunched: if memory.failing || cloud.is_suspended("Launch") { 0 } else { missing },
            price: spec
                .price_per_hour
                .or(shapes.first().map(|shape| shape::modelled_price(&shape.slot.node.capacity)))
                .unwrap_or_default(),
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
        let first = group.memory.undone.first().filter(|_| group.memory.undone.len() >= MAX_UNDONE)?;
        wake.at(after(*first, observe::RIVALRY));
        Some(format!("{} of our size changes were undone within half an hour", group.memory.undone.len()))
    }

    fn no_growth(&self, group: &Group, wake: &mut Wake) -> Option<NoGrowth> {
        let backoff = group.memory.backoff.clone().filter(|backoff| !wake.reached(backoff.until, self.now));
        let is_foreign = !group.memory.has_joined && group.count(Stage::Lost) > 0;
        (group.hands_off.clone().map(NoGrowth::HandsOff))
            .or(group.cloud.launch.clone().err().map(NoGrowth::NoShape))
            .or(group.cloud.is_suspended("Launch").then_some(NoGrowth::Suspended))
            .or(is_foreign.then_some(NoGrowth::Foreign))
            .or(group.suspects_probe().then_some(NoGrowth::ProbeSuspect))
            .or(backoff.map(NoGrowth::Backoff))
            .or(group.memory.failing.then_some(NoGrowth::Undelivered))
    }
}

fn stage(node: Option<&Node>, sighting: &Sighting) -> Stage {
    match node {
        Some(node) if Record::of(node).is_some() => Stage::Draining,
        _ if sighting.starting_since.is_some() => Stage::Starting,
        None => Stage::Lost,
        Some(node) if !node.ready => Stage::Unready,
        Some(node) if node.taint(taints::RETIRING).is_some() => Stage::Retiring,
        Some(_) => Stage::Ready,
    }
}
