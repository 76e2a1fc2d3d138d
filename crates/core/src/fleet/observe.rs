//! Brings a group's memory up to date with its instances and nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::Proof;
use super::memory::{Departure, GroupMemory, Sighting};
use super::taints::{UNPROVEN, is_startup};
use crate::cloud::{Launch, Lifecycle, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::drain::Record;
use crate::scale_up::replica_requests;
use crate::spec::{NodeTemplate, ScaleUp};
use crate::text::digest;
use crate::time::{Timestamp, Wake, after, elapsed, show};

/// How long a size change of someone else's counts as undoing one of ours, and is remembered.
pub const RIVALRY: Duration = Duration::from_secs(30 * 60);
/// Controllers may label a node after it is ready. A declared label is waited for this long.
const LABEL_WAIT: Duration = Duration::from_secs(120);

/// This long after an instance has ended, its Node and pods have been deleted and its replicas are back.
const RETURN_TIME: Duration = Duration::from_secs(5 * 60);

/// Nodes that registered this close together count as launched together.
const BATCH: Duration = Duration::from_secs(120);

pub struct Observation<'a> {
    pub group: &'a ScalingGroup,
    pub declared: &'a NodeTemplate,
    pub canary: Option<&'a str>,
    /// The declared labels that a real node is expected to have.
    pub promised_labels: Vec<&'a String>,
    /// By instance id.
    pub nodes: &'a HashMap<&'a str, &'a Arc<Node>>,
    pub cluster: &'a Cluster,
    pub settings: &'a ScaleUp,
    pub now: Timestamp,
}

impl Observation<'_> {
    /// Returns the desired capacity as it was, if someone else has changed it.
    pub fn apply(&self, memory: &mut GroupMemory, wake: &mut Wake) -> Option<u32> {
        let is_first_look = memory.fingerprint.is_empty();
        self.note_surplus(memory, is_first_look);
        let resized_from = self.note_size(memory);
        if let Ok(launch) = &self.group.launch {
            let template = serde_json::json!([
                self.declared.labels,
                self.declared.taints,
                self.declared.resources.iter().map(|(k, v)| (k, v.millis())).collect::<Vec<_>>()
            ]);
            let fingerprint = digest([&launch.fingerprint, &template.to_string()], 16);
            if memory.fingerprint != fingerprint {
                memory
                    .instances
                    .values_mut()
                    .for_each(|sighting| sighting.outdated = !memory.fingerprint.is_empty());
                (memory.fingerprint, memory.learned, memory.failed_proofs) = (fingerprint, None, 0);
                memory.zone_misses.clear();
            }
        }
        self.note_departures(memory, wake);
        self.note_arrivals(memory, is_first_look);
        self.note_failed_proofs(memory);
        self.note_starts(memory, wake);
        self.note_shortfall(memory, wake);
        resized_from
    }

    /// AWS launches first and terminates later when it balances zones or refreshes instances.
    fn note_surplus(&self, memory: &mut GroupMemory, is_first_look: bool) {
        let surplus = self.group.live_units().saturating_sub(self.group.desired);
        let mut new = self.group.live().filter(|instance| !memory.instances.contains_key(&instance.id));
        if surplus < self.group.unit() {
            memory.launched_ahead_at = None;
        } else if !is_first_look && memory.owed == 0 && new.any(|instance| instance.weight <= surplus) {
            memory.launched_ahead_at = Some(self.now);
        }
    }

    fn note_size(&self, memory: &mut GroupMemory) -> Option<u32> {
        let is_live = |id: &str| self.group.live().any(|instance| instance.id == id);
        let we_removed_some = memory.instances.iter().any(|(id, sighting)| sighting.leaving && !is_live(id));
        let before = memory
            .desired
            .replace(self.group.desired)
            .filter(|before| *before != self.group.desired && !we_removed_some)?;
        let ours = if self.group.desired < before { memory.grew_at } else { memory.shrank_at };
        if ours.is_some_and(|ours| elapsed(ours, self.now) < RIVALRY) {
            memory.undone.push(self.now);
        }
        Some(before)
    }

    fn note_departures(&self, memory: &mut GroupMemory, wake: &mut Wake) {
        let live: HashSet<&str> = self.group.live().map(|instance| instance.id.as_str()).collect();
        for (id, sighting) in &memory.instances {
            if !live.contains(id.as_str())
                && !sighting.leaving
                && let Some(node) = self.nodes.get(id.as_str())
            {
                let pods = self.cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
                let replicas = replica_requests(pods, self.settings);
                memory.departed.insert(id.clone(), Departure { replicas, ended_at: None });
            }
        }
        memory.departed.retain(|id, departure| {
            match self.group.instance(id).map(|instance| &instance.state) {
                Some(Lifecycle::Live) => false,
                Some(Lifecycle::Terminating) => true,
                Some(Lifecycle::Other(_)) | None => {
                    let ended_at = *departure.ended_at.get_or_insert(self.now);
                    !wake.reached(after(ended_at, RETURN_TIME), self.now)
                }
            }
        });
    }

    fn note_arrivals(&self, memory: &mut GroupMemory, is_first_look: bool) {
        let mut known = std::mem::take(&mut memory.instances);
        for instance in self.group.live() {
            let mut sighting = known.remove(&instance.id).unwrap_or_else(|| {
                let is_ours = memory.owed > 0;
                memory.owed = memory.owed.saturating_sub(instance.weight);
                let request = memory.requests.first_mut().filter(|_| is_ours).map(|(units, request)| {
                    *units = units.saturating_sub(instance.weight);
                    request.clone()
                });
                memory.requests.retain(|(units, _)| *units > 0);
                memory.zone_misses.remove(&instance.zone);
                if let Some(planned) = memory.planned_zones.iter().position(|zone| *zone == instance.zone) {
                    memory.planned_zones.remove(planned);
                }
                Sighting {
                    starting_since: Some(self.now),
                    awaited: is_ours || !is_first_look,
                    asked_at: memory.grew_at.filter(|_| is_ours),
                    request,
                    outdated: instance.outdated,
                    ..Sighting::default()
                }
            });
            if let Some(node) = self.nodes.get(instance.id.as_str()) {
                (sighting.awaited, sighting.asked_at, memory.has_joined) = (false, None, true);
                sighting.leaving = Record::of(node).is_some();
            }
            memory.instances.insert(instance.id.clone(), sighting);
        }
    }

    /// A failure says nothing of the probe if a node that was launched with it, or since, is healthy.
    fn note_failed_proofs(&self, memory: &mut GroupMemory) {
        let with = |proof: Proof| {
            let nodes = self
                .group
                .live()
                .filter_map(|instance| Some((&instance.id, *self.nodes.get(instance.id.as_str())?)));
            nodes.filter(move |(_, node)| Proof::of(node, self.canary) == proof)
        };
        for (id, node) in with(Proof::Failed) {
            let is_new = memory
                .instances
                .get_mut(id)
                .is_some_and(|sighting| !std::mem::replace(&mut sighting.failed_proof, true));
            if is_new
                && !with(Proof::Healthy).any(|(_, healthy)| after(healthy.created, BATCH) >= node.created)
            {
                memory.failed_proofs += 1;
            }
        }
    }

    fn note_starts(&self, memory: &mut GroupMemory, wake: &mut Wake) {
        let limit = self.settings.max_node_provision_time;
        let (mut teachers, mut never_started) = (Vec::new(), None);
        for instance in self.group.live() {
            let Some(sighting) = memory.instances.get_mut(&instance.id) else { continue };
            let node = self.nodes.get(instance.id.as_str());
            let teacher = node.filter(|node| node.ready && !sighting.outdated);
            let lesson = teacher.map(|node| (&***node, instance.instance_type.as_str()));
            let has_labels = || teacher.is_some_and(|node| self.has_labels(node));
            if sighting.lacks_label && has_labels() {
                sighting.lacks_label = false;
                teachers.extend(lesson);
            }
            let Some(since) = sighting.starting_since else { continue };
            // A node that was there long before we first looked is not starting, unless a warm pool kept it.
            let since = node
                .filter(|node| node.ready)
                .map_or(since, |node| since.min(node.ready_changed.max(node.created)));
            let has_started = node.is_some_and(|node| self.has_started(node, wake));
            // Only a verdict ends this wait, so that a canary agent that is down has no node replaced.
            let is_on_trial = node.is_some_and(|node| {
                node.ready && matches!(Proof::of(node, self.canary), Proof::Awaited | Proof::Failed)
            });
            if is_on_trial || (!has_started && !wake.reached(after(since, limit), self.now)) {
                continue;
            }
            sighting.starting_since = None;
            if has_started {
                memory.failed_proofs = 0;
            } else if sighting.awaited
                || (node.is_some() && memory.grew_at.is_some_and(|grew| elapsed(grew, since) < limit))
            {
                never_started = Some(&instance.id);
            }
            sighting.lacks_label = teacher.is_some() && !has_labels();
            teachers.extend(lesson);
        }
        self.learn(memory, teachers);
        if let Some(id) = never_started {
            memory.back_off(
                format!("the instance {id} did not become a usable node within {}", show(limit)),
                self.settings,
                self.now,
            );
        }
    }

    /// `arrivals` are the ready nodes whose start has just ended, each with its instance type.
    fn learn<'s>(&'s self, memory: &mut GroupMemory, mut arrivals: Vec<(&'s Node, &'s str)>) {
        let current: Vec<(&Node, &str)> = (self.group.live())
            .filter(|instance| memory.instances.get(&instance.id).is_some_and(|sighting| !sighting.outdated))
            .filter_map(|instance| {
                Some((&***self.nodes.get(instance.id.as_str())?, instance.instance_type.as_str()))
            })
            .collect();
        // One bad boot says nothing of the next node, while another has all that was declared.
        // The back-off limits how often that hope buys a node in vain.
        let is_whole = |(node, _): &(&Node, &str)| node.ready && self.has_resources(node);
        let has_whole = current.iter().any(is_whole);
        if has_whole && memory.learned.take_if(|learned| learned.fell_short).is_some() {
            arrivals.clone_from(&current);
        }
        arrivals.retain(|arrival| !has_whole || is_whole(arrival));
        if !arrivals.is_empty() {
            let learned = memory.learned.get_or_insert_default();
            learned.update(&arrivals, self.cluster, self.settings);
            learned.fell_short = !has_whole;
        }
        // A taint that every node has since lost was only passing.
        if let Some(learned) = memory.learned.as_mut().filter(|_| !current.is_empty()) {
            learned.taints.retain(|taint| current.iter().any(|(node, _)| node.taints.contains(taint)));
        }
    }

    /// Whether a node has all that its group promised.
    fn has_started(&self, node: &Node, wake: &mut Wake) -> bool {
        node.ready
            && node.taint(UNPROVEN).is_none()
            && !node.taints.iter().any(|taint| is_startup(taint, self.settings))
            && self.has_resources(node)
            && (self.has_labels(node) || wake.reached(after(node.ready_changed, LABEL_WAIT), self.now))
    }

    fn has_labels(&self, node: &Node) -> bool {
        self.promised_labels.iter().all(|key| node.labels.contains_key(*key))
    }

    fn has_resources(&self, node: &Node) -> bool {
        let has_accelerators = |launch: &Arc<Launch>| {
            let mut promised =
                launch.types.first().into_iter().flat_map(|machine| machine.accelerators.keys());
            promised.all(|name| {
                node.allocatable.get(name) > 0
                    || launch.types.iter().any(|machine| !machine.accelerators.contains_key(name))
            })
        };
        self.group.launch.iter().all(has_accelerators)
            && self
                .declared
                .resources
                .iter()
                .all(|(name, amount)| amount.millis() == 0 || node.allocatable.get(name) > 0)
    }

    fn note_shortfall(&self, memory: &mut GroupMemory, wake: &mut Wake) {
        let missing = self.group.missing_units();
        memory.owed = memory.owed.min(missing);
        // The requests that came to nothing are taken to be the oldest.
        while memory.requests.iter().skip(1).map(|(units, _)| units).sum::<u32>() >= memory.owed
            && !memory.requests.is_empty()
        {
            memory.requests.remove(0);
        }
        memory.undone.retain(|at| elapsed(*at, self.now) < RIVALRY);
        // AWS launches into the emptiest zone, so to try for another again would buy in vain.
        let size = |zone: &String| self.group.live().filter(|instance| instance.zone == *zone).count();
        memory.zone_misses.retain(|zone, (_, at)| {
            self.group.zones.iter().any(|other| size(other) < size(zone))
                || !wake.reached(after(*at, self.settings.max_backoff), self.now)
        });
        if missing == 0 {
            (memory.short_since, memory.failing) = (None, false);
            let missed: std::collections::BTreeSet<_> = memory.planned_zones.drain(..).collect();
            for zone in missed.into_iter().filter(|_| self.group.zones.len() > 1) {
                let misses = memory.zone_misses.get(&zone).map_or(0, |(misses, _)| *misses);
                memory.zone_misses.insert(zone, (misses + 1, self.now));
                wake.at(after(self.now, self.settings.max_backoff));
            }
            return;
        }
        let limit = self.settings.max_node_provision_time;
        if wake.reached(after(*memory.short_since.get_or_insert(self.now), limit), self.now)
            && !memory.failing
        {
            memory.launch_failed(
                format!("AWS did not deliver the desired capacity within {}", show(limit)),
                self.settings,
                self.now,
            );
        }
    }
}
