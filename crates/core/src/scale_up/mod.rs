//! Which nodes to add. Pods go first where there is room, then onto nodes that are on their way,
//! then onto nodes that were on their way out, and only then onto new ones.

pub(crate) mod bound;
pub(crate) mod classes;
mod demand;
mod fleets;
mod headroom;
pub(crate) mod offers;
mod pack;
mod parties;
mod placement;
mod preference;
mod purchase;
mod quota;
mod reasons;
mod spares;
mod waves;

pub use demand::{Ban, Bans, Demand, Exemption};
pub use headroom::Load;
pub(crate) use headroom::replica_requests;
pub use parties::Party;
pub(crate) use quota::Quota;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::cloud::{Market, Selection};
use crate::cluster::{Cluster, Name, Pod};
use crate::fleet::{Fleet, Group};
use crate::text::{count, list};
use crate::time::{Timestamp, Wake};
use placement::Planner;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    MinSize,
    Headroom,
    NodeAge,
    Pods,
    Prewarm,
}

/// The nodes to add to one group.
#[derive(Clone, Debug, Default)]
pub struct Growth {
    /// The zone for which each node was planned.
    pub zones: Vec<String>,
    /// For a fleet, what to launch for each of them.
    pub selections: Vec<Selection>,
    /// How many of them wait for a later wave.
    pub later: usize,
    pub causes: BTreeSet<Cause>,
    pub pods: Vec<Arc<Pod>>,
    /// Why each other group was not chosen for the first of the pods.
    pub passed_over: BTreeMap<String, String>,
    /// The nodes that some of the new ones are to replace.
    pub replaces: BTreeSet<Name>,
}

impl Growth {
    /// The zones of the nodes to ask for now.
    pub fn now(&self) -> &[String] {
        &self.zones[..self.zones.len() - self.later]
    }

    /// For a fleet, as "2 m5.large, 1 Spot c5.xlarge", the commonest first.
    pub fn machines(&self, most: usize) -> Option<String> {
        (!self.selections.is_empty()).then(|| describe_machines(&self.selections, most))
    }
}

pub(crate) fn describe_machines<'s>(
    selections: impl IntoIterator<Item = &'s Selection>,
    most: usize,
) -> String {
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    for selection in selections {
        *counts.entry((selection.planned_type(), selection.market)).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, nodes)| std::cmp::Reverse(*nodes));
    let describe = |((name, market), nodes)| match market {
        Market::OnDemand => format!("{nodes} {name}"),
        Market::Spot => format!("{nodes} Spot {name}"),
    };
    list(&Vec::from_iter(counts.into_iter().map(describe)), most)
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = |cause: &Cause| match cause {
            Cause::MinSize => "to reach the minimum size".to_owned(),
            Cause::Headroom => "to restore headroom".to_owned(),
            Cause::NodeAge => "to replace a node past its age".to_owned(),
            Cause::Pods => format!("for {} with no place", count(self.pods.len(), "pod")),
            Cause::Prewarm => "for held pods, while their checks run".to_owned(),
        };
        let mut whys: Vec<String> = self.causes.iter().map(why).collect();
        if !self.replaces.is_empty() {
            whys.push(format!("to replace {}", list(&Vec::from_iter(&self.replaces), 3)));
        }
        let machines = self.machines(3).map(|machines| format!(" ({machines})")).unwrap_or_default();
        write!(f, "add {}{machines} {}", count(self.zones.len(), "node"), whys.join(" and "))?;
        match self.later {
            0 => Ok(()),
            later => write!(f, ": {} now, and up to {later} in a later wave", self.now().len()),
        }
    }
}

/// Pods that are alike and get no node, with what rules out each group.
#[derive(Clone, Debug)]
pub struct Unplaced {
    pub pods: Vec<Arc<Pod>>,
    pub reasons: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// By NodeGroup.
    pub growth: BTreeMap<String, Growth>,
    /// Nodes being drained or retired that should be put back to use.
    pub reclaim: BTreeSet<Name>,
    /// Nodes that waiting pods are expected to take, which are therefore in use.
    pub wanted: BTreeSet<Name>,
    /// By pod UID, the existing or starting node that it is expected on.
    pub expected: BTreeMap<Name, Name>,
    /// The waiting pods of each new node.
    pub parties: Vec<Party>,
    pub unplaced: Vec<Unplaced>,
    /// By the UID of each of those pods, the one reason that comes nearest to being in its way alone.
    pub causes: BTreeMap<Name, Arc<str>>,
    pub wake: Wake,
}

impl Plan {
    /// The nodes that must stay for this plan to hold.
    pub fn in_use(&self) -> BTreeSet<Name> {
        self.wanted.union(&self.reclaim).cloned().collect()
    }
}

/// Plans for the live groups. With `shadow`, groups in dry run take part as if they were live.
pub fn plan(cluster: &Cluster, fleet: &Fleet, demand: &Demand, shadow: bool, now: Timestamp) -> Plan {
    let is_content = |group: &Group| group.size() >= group.spec.min_size && group.spec.headroom.is_none();
    if demand.is_empty() && fleet.groups.iter().all(is_content) {
        return Plan::default();
    }
    let place_pending = |overflow: &headroom::Overflow| {
        let mut planner = Planner::new(cluster, fleet, demand, shadow, now);
        planner.reach_minimums();
        planner.seat(&demand.nominated);
        planner.keep_headroom(&demand.pending, overflow, now);
        planner.displace(&demand.displaced);
        planner.place(&[&demand.pending[..], &demand.displaced[..]].concat(), Cause::Pods);
        planner
    };
    let first = place_pending(&Default::default());
    let mut planner = match first.overflow() {
        Some(overflow) => place_pending(&overflow),
        None => first,
    };
    planner.add_spares();
    planner.note_parties();
    planner.prewarm(demand);
    planner.note_selections();
    planner.note_alternatives();
    for growth in planner.plan.growth.values_mut() {
        growth.replaces = growth.pods.iter().filter_map(|pod| pod.node.clone()).collect();
    }
    if demand.displaced.is_empty() {
        waves::hold_back(&mut planner.plan, fleet, demand, now);
    }
    planner.plan
}
