//! Brings a group's memory up to date with its instances and nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::memory::{Departure, GroupMemory, Sighting};
use super::residents::Residents;
use super::{Proof, edition};
use crate::cloud::{Instance, Lifecycle, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::drain::Record;
use crate::interruption;
use crate::scale_up::replica_requests;
use crate::spec::{NodeTemplate, ScaleUp};
use crate::text::digest;
use crate::time::{Timestamp, Wake, after, show};

/// This long after an instance has ended, its Node and pods have been deleted and its replicas are back.
const RETURN_TIME: Duration = Duration::from_secs(5 * 60);

/// Nodes that registered this close together count as launched together.
const BATCH: Duration = Duration::from_secs(120);

pub struct Observation<'a> {
    pub group: &'a ScalingGroup,
    pub declared: &'a NodeTemplate,
    pub canary: Option<&'a str>,
    pub max_size: u32,
    pub is_fleet: bool,
    /// The declared labels that a real node is expected to have.
    pub promised_labels: Vec<&'a String>,
    /// By instance id.
    pub nodes: &'a HashMap<&'a str, &'a Arc<Node>>,
    pub residents: &'a Residents<'a>,
    pub cluster: &'a Cluster,
    pub settings: &'a ScaleUp,
    pub now: Timestamp,
}

impl Observation<'_> {
    /// Returns the desired capacity as it was, if someone else has changed it.
    pub fn apply(&self, memory: &mut GroupMemory, wake: &mut Wake) -> Option<u32> {
        let is_first_look = memory.fingerprint.is_empty();
        self.note_surplus(memory, is_first_look);
        if memory.is_launching() {
            // Each attachment changes the desired capacity, and is nobody else's doing.
            memory.desired = None;
        }
        let resized_from = self.note_size(memory);
        if let Ok(launch) = &self.group.launch {
            let template = serde_json::json!([
                self.declared.labels,
                self.declared.taints,
                self.declared.resources.iter().map(|(k, v)| (k, v.millis())).collect::<Vec<_>>()
            ]);
            let fingerprint = digest([&launch.fingerprint, &template.to_string()], 16);
            if memory.fingerprint != fingerprint {
                for sighting in memory.instances.values_mut() {
                    sighting.outdated = !is_first_look;
                }
                memory.outdate(fingerprint, self.now);
            }
            edition::note_change(memory, launch, self.now);
        }
        self.note_rollout(memory, resized_from, wake);
        self.note_rivalry(memory, resized_from);
        self.note_departures(memory, wake);
        self.note_arrivals(memory, is_first_look);
        self.note_dooms(memory, wake);
        self.note_failed_proofs(memory);
        self.note_starts(memory, wake);
        self.note_shortfall(memory, wake);
        memory.forget_old_shortages(self.now, wake);
        resized_from
    }

    pub fn node_of(&self, instance: &Instance) -> Option<&Node> {
        self.nodes.get(instance.id.as_str()).map(|node| node.as_ref())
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
                let asked_at = if is_ours { memory.grew_at } else { None };
                let mut request = None;
                if is_ours && let Some((units, oldest)) = memory.requests.first_mut() {
                    *units = units.saturating_sub(instance.weight);
                    request = Some(oldest.clone());
                }
                memory.requests.retain(|(units, _)| *units > 0);
                memory.zone_misses.remove(&instance.zone);
                if let Some(planned) = memory.planned_zones.iter().position(|zone| *zone == instance.zone) {
                    memory.planned_zones.remove(planned);
                }
                Sighting {
                    starting_since: Some(self.now),
                    awaited: is_ours || !is_first_look,
                    asked_at,
                    is_settling: is_ours || !is_first_look,
                    on_trial_since: asked_at,
                    arrived_at: is_ours.then_some(self.now),
                    request,
                    outdated: instance.outdated,
                    ..Sighting::default()
                }
            });
            if let Some(launched) = memory.unattached.get(&instance.id) {
                sighting.market = Some(launched.market);
            }
            if let Ok(launch) = &self.group.launch {
                let is_launched_since = sighting.asked_at.is_some_and(|at| Some(at) >= memory.edition_since);
                edition::stamp(&mut sighting, instance, launch, is_launched_since);
            }
            if let Some(node) = self.nodes.get(instance.id.as_str()) {
                (sighting.awaited, sighting.asked_at, memory.has_joined) = (false, None, true);
                sighting.leaving = Record::of(node).is_some();
            }
            memory.instances.insert(instance.id.clone(), sighting);
        }
    }

    fn note_dooms(&self, memory: &mut GroupMemory, wake: &mut Wake) {
        let nodes =
            self.group.instances.iter().filter_map(|instance| Some((instance, self.node_of(instance)?)));
        interruption::note_handler_taints(memory, nodes, self.now);
        interruption::forget_past(memory, self.group, self.now, wake);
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
            let Some(sighting) = memory.instances.get_mut(id) else { continue };
            let is_new = !sighting.failed_proof;
            sighting.failed_proof = true;
            if is_new
                && !with(Proof::Healthy).any(|(_, healthy)| after(healthy.created, BATCH) >= node.created)
            {
                memory.failed_proofs += 1;
            }
        }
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
        // AWS launches into the emptiest zone, so to try for another again would buy in vain.
        let size = |zone: &String| self.group.live().filter(|instance| instance.zone == *zone).count();
        memory.zone_misses.retain(|zone, (_, at)| {
            self.group.zones.iter().any(|other| size(other) < size(zone))
                || !wake.reached(after(*at, self.settings.max_backoff), self.now)
        });
        if missing == 0 {
            (memory.short_since, memory.failing, memory.retry) = (None, false, None);
            let missed: std::collections::BTreeSet<_> = memory.planned_zones.drain(..).collect();
            if self.group.zones.len() < 2 {
                return;
            }
            for zone in missed {
                let misses = memory.zone_misses.get(&zone).map_or(0, |(misses, _)| *misses);
                memory.zone_misses.insert(zone, (misses + 1, self.now));
                wake.at(after(self.now, self.settings.max_backoff));
            }
            return;
        }
        if let Some(retry) = memory.retry.take_if(|retry| wake.reached(retry.until, self.now)) {
            memory.launch_failed(retry.reason, self.settings, self.now);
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
