//! The node groups as they stand: specs, AWS's view and the cluster's nodes, joined for the planners.

mod assorting;
mod edition;
mod learned;
mod likeness;
mod memory;
mod observe;
mod proof;
mod residents;
mod rollout;
pub mod shape;
mod starts;
mod survey;
mod tags;
pub mod taints;
pub(crate) mod trial;

pub use edition::Outdated;
pub use learned::DaemonSize;
pub(crate) use learned::SETTLING;
pub(crate) use likeness::difference;
pub use memory::{Backoff, Departure, Dud, GroupMemory, Request, Retry, Sighting};
pub use proof::Proof;
pub use shape::Shape;
pub use survey::Survey;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cloud::{Instance, ScalingGroup};
use crate::cluster::Node;
use crate::spec::{AutoscalerSpec, NodeGroupSpec, ScaleDown, ScaleUp};
use crate::taint::Taint;
use crate::time::Wake;

/// By Auto Scaling group, so that renaming a NodeGroup loses nothing.
pub type Memory = BTreeMap<String, GroupMemory>;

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

    /// A headroom policy keeps spare room on purpose.
    pub fn consolidates(&self, settings: &AutoscalerSpec) -> bool {
        self.spec.policy(settings).consolidate && self.scale_down.enabled && self.spec.headroom.is_none()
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
    fn room_within_bounds(&self) -> u32 {
        let in_aws = self.cloud.max.saturating_sub(self.units()) / self.cloud.unit();
        in_aws.min(self.spec.max_size.saturating_sub(self.size()))
    }

    pub fn is_at_maximum(&self) -> bool {
        self.room_within_bounds() == 0
    }

    /// To follow the words "maximum size".
    pub(crate) fn remark_on_maximum(&self) -> &'static str {
        if self.cloud.max / self.cloud.unit() < self.spec.max_size {
            " (the Auto Scaling group's, which is below maxSize)"
        } else if self.is_fleet() {
            " (a fleet may use maxSize up on small nodes; raise it, and set fleet.maxCpu)"
        } else {
            ""
        }
    }

    /// How many more nodes may be asked for now.
    pub fn room(&self) -> u32 {
        if self.no_growth.is_some() {
            return 0;
        }
        if self.on_probation().is_none() {
            return self.room_within_bounds();
        }
        let is_untried = |member: &Member| member.stage == Stage::Starting;
        let awaits_one = self.unlaunched > 0 || self.members.iter().any(is_untried);
        if awaits_one { 0 } else { self.room_within_bounds().min(1) }
    }

    /// The latest of its nodes, while so many in a row were of no use that it grows by one at a time.
    pub fn on_probation(&self) -> Option<&Dud> {
        self.memory.duds.get(trial::MAX_DUDS - 1)
    }

    /// The shape in that zone, or else any.
    pub fn shape_in(&self, zone: &str) -> Option<&Shape> {
        self.shapes.iter().find(|shape| shape.zone == zone).or(self.shapes.first())
    }

    /// A young node as it will be once it has what `shape` promises, and has lost the taints that pass.
    pub(crate) fn completed(&self, node: &Node, shape: &Shape, settings: &ScaleUp) -> Node {
        let mut node = shape.completed(node, settings);
        if let Some(learned) = self.memory.learned.as_ref().or(self.memory.outdated.as_ref()) {
            node.taints.retain(|taint| !learned.passing_taints.contains(&taint.key));
        }
        node
    }

    /// Whether its shape comes from real nodes, of this template or an earlier one.
    pub(crate) fn is_observed(&self) -> bool {
        self.memory.learned.is_some() || self.memory.outdated.is_some()
    }

    /// The taints of its shape that only its nodes have shown.
    pub(crate) fn undeclared_taints(&self) -> Vec<&Taint> {
        let taints = self.shapes.first().map_or(&[][..], |shape| &shape.slot.node.taints);
        if taints.is_empty() {
            return Vec::new();
        }
        let (tagged, launch) =
            (tags::Tags::of(&self.cloud).template, self.cloud.launch.clone().unwrap_or_default());
        let declared = [&tagged.taints, &launch.taints, &self.spec.template.taints];
        let is_declared =
            |taint: &Taint| declared.iter().copied().flatten().any(|other| other.key == taint.key);
        taints.iter().filter(|taint| !is_declared(taint)).collect()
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
    /// instance refresh, the surplus is its own to remove. So is the surge of an update.
    pub fn excess(&self) -> usize {
        if self.memory.rollout_until.is_some() || self.memory.raised_at.is_some() {
            return 0;
        }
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
