//! Where one move stands, and whether it must stop.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::scene::Site;
use super::workloads::Tallies;
use super::{Allowance, Bar, Inputs, Move, Setback};
use crate::cluster::{Name, Pod};
use crate::drain::{Cause, Record};
use crate::fleet::{GroupMemory, Memory, Stage};
use crate::text::list;
use crate::time::Timestamp;

/// The end of a move before its time.
pub(super) struct Stop {
    pub why: String,
    pub blame: Blame,
}

/// What keeps a move that has failed from being tried again at once.
pub(super) enum Blame {
    /// The cluster or the settings have changed.
    Nothing,
    /// The cluster has changed, and the move's new nodes may be needed for that.
    Demand,
    /// Its group's moves are paused.
    Group,
    /// The pods of these controllers, or the nodes with these lodger keys, stay where they are.
    Barred(Vec<String>),
}

impl Stop {
    pub fn new(why: impl Into<String>, blame: Blame) -> Stop {
        Stop { why: why.into(), blame }
    }

    /// `home` is the Auto Scaling group that keeps the move.
    pub fn remember(&self, under_way: &Move, home: &str, memory: &mut Memory, inputs: Inputs<'_>) {
        let (settings, now) = (&inputs.fleet.settings.scale_up, inputs.judge.now);
        if !matches!(self.blame, Blame::Demand) {
            for replacement in &under_way.replacements {
                let group = memory.get_mut(&replacement.auto_scaling_group);
                if let Some(sighting) =
                    group.and_then(|group| group.instances.get_mut(replacement.instance.as_ref()?))
                {
                    sighting.is_released = true;
                }
            }
        }
        let Some(memory) = memory.get_mut(home) else { return };
        // Nodes that have been bought are put to use by the next search, before they go for being empty.
        if !matches!(self.blame, Blame::Demand) || under_way.replacements.is_empty() {
            memory.saving_since = None;
        }
        match &self.blame {
            Blame::Nothing | Blame::Demand => {}
            Blame::Group => {
                let setback = setback_of(memory, under_way.cause);
                *setback =
                    Some(Setback::after(setback.as_ref(), under_way.cause, self.why.clone(), settings, now));
            }
            Blame::Barred(owners) => {
                for owner in owners {
                    let bar = Bar::after(memory.barred.get(owner), self.why.clone(), now);
                    memory.barred.insert(owner.clone(), bar);
                }
            }
        }
    }
}

pub(super) fn setback_of(memory: &mut GroupMemory, cause: Cause) -> &mut Option<Setback> {
    if cause == Cause::Consolidation {
        &mut memory.consolidation_setback
    } else {
        &mut memory.renewal_setback
    }
}

/// A node that a move is to empty.
pub(super) struct Source<'a> {
    pub site: Site<'a>,
    /// Its workloads that are not being deleted yet.
    pub pods: Vec<&'a Arc<Pod>>,
    /// For this move.
    pub is_draining: bool,
}

impl Source<'_> {
    pub fn name(&self) -> &Name {
        &self.site.node.name
    }

    pub fn is_emptied(&self) -> bool {
        self.is_draining && self.pods.is_empty()
    }
}

/// By instance id, the nodes of these moves that are still members of their groups.
pub(super) fn sources<'a, 'm>(
    inputs: Inputs<'a>,
    moves: impl Iterator<Item = &'m Move>,
    has_drain: &dyn Fn(&str) -> Option<Cause>,
) -> HashMap<&'a str, Source<'a>> {
    let causes: HashMap<&str, Cause> =
        moves.flat_map(|under_way| under_way.nodes.iter().map(|id| (id.as_str(), under_way.cause))).collect();
    let mut by_name: HashMap<&Name, Source<'a>> = HashMap::new();
    for site in super::scene::sites(inputs) {
        let Some(cause) = causes.get(site.member.instance.id.as_str()) else { continue };
        let is_draining = has_drain(&site.node.name).or(Cause::of(site.node)) == Some(*cause);
        by_name.insert(&site.node.name, Source { site, pods: Vec::new(), is_draining });
    }
    for pod in inputs.judge.cluster.pods.values().filter(|pod| pod.is_workload() && pod.deleted.is_none()) {
        if let Some(source) = pod.node.as_ref().and_then(|node| by_name.get_mut(node)) {
            source.pods.push(pod);
        }
    }
    by_name.into_values().map(|source| (source.site.member.instance.id.as_str(), source)).collect()
}

/// Why the settings or the node's state no longer allow the move.
pub(super) fn objection(
    under_way: &Move,
    source: &Source<'_>,
    inputs: Inputs<'_>,
    allowance: &Allowance,
) -> Option<String> {
    let (Site { index, group, member, node }, settings) = (source.site, &inputs.fleet.settings);
    let policy = group.spec.policy(settings);
    let is_wanted = match under_way.cause {
        Cause::Consolidation => group.consolidates(settings),
        Cause::Outdated => {
            // A new leader has yet to read which types a fleet has.
            let is_unknown = group.is_fleet() && group.assortment().is_none();
            policy.replace_outdated && (is_unknown || group.outdated(member).is_some())
        }
        Cause::Aged => policy.max_node_age.is_some(),
        Cause::Interruption => false,
    };
    let is_in_service = member.stage == Stage::Ready && inputs.down.movable.contains(&node.name);
    if source.is_emptied() {
        None
    } else if !is_wanted || group.dry_run {
        Some(format!("the settings no longer call for {} to go", node.name))
    } else if group.memory.doomed.contains_key(&member.instance.id) {
        Some(format!("AWS is taking {} back", node.name))
    } else if allowance.is_frozen(index, under_way.cause) {
        Some("a budget allows no disruption now".to_owned())
    } else if !source.is_draining && !is_in_service {
        let stay = inputs.down.stays.get(&node.name).map(ToString::to_string).unwrap_or_default();
        let is_leaving = Record::of(node).is_some() || member.stage != Stage::Ready;
        Some(format!("{} is {}: {stay}", node.name, if is_leaving { "out of service" } else { "kept" }))
    } else {
        None
    }
}

/// The names of its workloads that lack Ready pods.
pub(super) fn unrecovered(under_way: &Move, tallies: &Tallies<'_>) -> Vec<String> {
    let Some(began) = under_way.began else { return Vec::new() };
    let lacking =
        under_way.workloads.iter().filter(|(owner, before)| !tallies.has_recovered(owner, before, began));
    lacking.map(|(_, workload)| workload.name.clone()).collect()
}

/// Finds a pod that has come in place of an evicted one, and that the scheduler could not put where the
/// move had room for it. The move has then saved nothing.
pub(super) fn misprediction(
    under_way: &Move,
    began: Timestamp,
    inputs: Inputs<'_>,
    tallies: &Tallies<'_>,
) -> Option<Stop> {
    let Inputs { up, demand, .. } = inputs;
    let mut owners: BTreeMap<String, &str> = BTreeMap::new();
    for pod in
        demand.pending.iter().filter(|pod| pod.unschedulable && pod.created.as_second() >= began.as_second())
    {
        let Some((owner, before)) =
            pod.owner.as_ref().and_then(|owner| under_way.workloads.get_key_value(&*owner.uid))
        else {
            continue;
        };
        let has_room = up.expected.get(&pod.uid).is_some_and(|node| !up.reclaim.contains(node))
            && !demand.bans.contains_key(&pod.uid);
        if !has_room && tallies.replicas(owner) <= before.replicas {
            owners.insert(owner.clone(), &before.name);
        }
    }
    let names: Vec<&str> = owners.values().copied().collect();
    let why = format!("pods of {} found no place after their eviction", list(&names, 3));
    (!names.is_empty()).then(|| Stop::new(why, Blame::Barred(owners.into_keys().collect())))
}
