//! Follows each instance until its node has started and settled, and has the group learn from it.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::Proof;
use super::learned::{Learned, Lesson, SETTLING, Teacher};
use super::memory::{GroupMemory, Sighting};
use super::observe::Observation;
use super::shape::TYPE_LABELS;
use super::taints::{UNPROVEN, is_departing, is_startup};
use crate::cloud::{Instance, InstanceType};
use crate::cluster::{Node, ZONE_LABEL, accelerator_family};
use crate::time::{Wake, after, elapsed, show};

/// A large group is learned from this many of its newest nodes, and one of each zone and type.
const MAX_TEACHERS: usize = 8;

/// The ready nodes that have started, by the template that they came from.
#[derive(Default)]
struct Teachers<'a> {
    current: Vec<Teacher<'a>>,
    outdated: Vec<Teacher<'a>>,
}

impl Observation<'_> {
    pub(super) fn note_starts(&self, memory: &mut GroupMemory, wake: &mut Wake) {
        let mut nodes = self.group.live().filter_map(|instance| self.node_of(instance));
        memory.has_device_claims = memory.has_device_claims
            || nodes.any(|node| self.residents.on(node).iter().any(|pod| pod.needs.has_device_claims()));

        let (mut teachers, mut never_started) = (Teachers::default(), None);
        for instance in self.group.live() {
            let Some(mut sighting) = memory.instances.remove(&instance.id) else { continue };
            let was_starting = sighting.starting_since.is_some();
            let has_failed = self.end_start_if_over(instance, &mut sighting, memory, wake);
            if has_failed {
                sighting.failed_start = self.node_of(instance).map(|node| self.lack(node, memory));
                never_started = Some((&instance.id, sighting.failed_start.clone()));
            }
            let node = self.node_of(instance).filter(|node| node.ready && !is_departing(node));
            if let Some(node) = node
                && sighting.failed_start.is_some()
            {
                let has_recovered = self.has_started(node, memory, wake) || self.is_in_use(node);
                sighting.failed_start = (!has_recovered).then(|| self.lack(node, memory));
            }
            if let Some(node) = node
                && sighting.starting_since.is_none()
            {
                let settles_at = after(node.ready_changed, SETTLING);
                let has_just_settled = sighting.is_settling && wake.reached(settles_at, self.now);
                sighting.is_settling &= !has_just_settled;
                let teacher = Teacher {
                    node,
                    instance_type: &instance.instance_type,
                    has_just_started: was_starting,
                    is_settled: self.now >= settles_at,
                    has_just_settled,
                    is_dud: sighting.is_dud,
                };
                if sighting.outdated {
                    teachers.outdated.push(teacher);
                } else {
                    teachers.current.push(teacher);
                }
            }
            memory.instances.insert(instance.id.clone(), sighting);
        }
        self.learn(memory, teachers);
        if let Some((id, lack)) = never_started {
            let limit = show(self.settings.max_node_provision_time);
            let lack = lack.unwrap_or_else(|| "it has not registered".to_owned());
            let reason = format!("the instance {id} did not become a usable node within {limit}: {lack}");
            memory.back_off(reason, self.settings, self.now);
        }
    }

    /// Ends the instance's start if it is over. Returns whether it has just ended in a way that the group
    /// should back off for.
    fn end_start_if_over(
        &self,
        instance: &Instance,
        sighting: &mut Sighting,
        memory: &mut GroupMemory,
        wake: &mut Wake,
    ) -> bool {
        let Some(mut since) = sighting.starting_since else { return false };
        let node = self.node_of(instance);
        if let Some(node) = node.filter(|node| node.ready) {
            // Only a verdict ends this wait, so that a canary agent that is down has no node replaced.
            if matches!(Proof::of(node, self.canary), Proof::Awaited | Proof::Failed) {
                return false;
            }
            if self.has_started(node, memory, wake) {
                (sighting.starting_since, memory.failed_proofs) = (None, 0);
                return false;
            }
            // A node that was there long before we first looked is not starting, unless a warm pool kept it.
            since = since.min(node.ready_changed.max(node.created));
        }
        let limit = self.settings.max_node_provision_time;
        if !wake.reached(after(since, limit), self.now) {
            return false;
        }
        sighting.starting_since = None;
        match node {
            Some(node) => {
                memory.grew_at.is_some_and(|grew| elapsed(grew, since) < limit) && !self.is_in_use(node)
            }
            None => sighting.awaited,
        }
    }

    fn is_in_use(&self, node: &Node) -> bool {
        let mut pods = self.cluster.pods.values().filter(|pod| pod.node.as_ref() == Some(&node.name));
        node.ready && pods.any(|pod| pod.is_workload() && !pod.is_pinned)
    }

    fn learn(&self, memory: &mut GroupMemory, teachers: Teachers<'_>) {
        let Teachers { mut current, outdated } = teachers;
        if current.is_empty() {
            if memory.learned.is_none() && !outdated.is_empty() {
                self.study(memory.outdated.get_or_insert_default(), outdated);
            } else if let Some(lesson) = &mut memory.outdated {
                // The new template may be there to get rid of them.
                lesson.taints.clear();
            }
            return;
        }
        // One bad boot says nothing of the next node, while another has all that was declared.
        // The back-off limits how often that hope buys a node in vain.
        let is_whole = |teacher: &Teacher<'_>| self.has_resources(teacher.node, memory);
        let has_whole = current.iter().any(is_whole);
        if has_whole {
            current.retain(is_whole);
            memory.learned.take_if(|learned| learned.fell_short);
        }
        if memory.learned.is_none() {
            for teacher in &mut current {
                teacher.has_just_started = true;
            }
        } else if !has_whole && !current.iter().any(|teacher| teacher.has_just_started) {
            // A device plugin that stops takes its resource off a node that had it.
            return;
        }
        let outdated = memory.outdated.take();
        let learned = memory.learned.get_or_insert_with(|| outdated.unwrap_or_default().carried_over());
        learned.fell_short = !has_whole;
        if learned.fell_short {
            learned.allocatable.clear();
        }
        self.study(learned, current);
    }

    fn study(&self, learned: &mut Learned, mut teachers: Vec<Teacher<'_>>) {
        teachers.sort_by_key(|teacher| (Reverse(teacher.node.created), &teacher.node.name));
        let (mut kinds, mut count) = (HashSet::new(), 0);
        teachers.retain(|teacher| {
            count += 1;
            let is_first_of_kind = kinds.insert((teacher.instance_type, teacher.node.label(ZONE_LABEL)));
            count <= MAX_TEACHERS || is_first_of_kind || teacher.has_just_started
        });
        learned.study(&Lesson {
            teachers: &teachers,
            declared: self.declared,
            residents: self.residents,
            cluster: self.cluster,
            settings: self.settings,
        });
    }

    /// Whether a ready node has all that its group promised.
    fn has_started(&self, node: &Node, memory: &GroupMemory, wake: &mut Wake) -> bool {
        let has_labels = self.promised_labels.iter().all(|key| node.labels.contains_key(*key));
        node.taint(UNPROVEN).is_none()
            && !node.taints.iter().any(|taint| is_startup(taint, self.settings))
            && self.has_resources(node, memory)
            && (has_labels || wake.reached(after(node.ready_changed, SETTLING), self.now))
    }

    /// What keeps a node from having started.
    fn lack(&self, node: &Node, memory: &GroupMemory) -> String {
        let mut declared = self.declared.resources.iter();
        let resource = declared.find(|(name, amount)| amount.millis() > 0 && node.allocatable.get(name) == 0);
        let label = self.promised_labels.iter().find(|key| !node.labels.contains_key(**key));
        if !node.ready {
            "it is not ready".to_owned()
        } else if let Some(taint) = node.taints.iter().find(|taint| is_startup(taint, self.settings)) {
            format!("it has the start-up taint {taint}")
        } else if let Some((name, _)) = resource {
            format!("it does not offer {name}")
        } else if let Some(key) = label
            && self.has_resources(node, memory)
        {
            format!("it lacks the label {key}")
        } else {
            "it does not offer its accelerators".to_owned()
        }
    }

    fn has_resources(&self, node: &Node, memory: &GroupMemory) -> bool {
        let mut declared = self.declared.resources.iter();
        declared.all(|(name, amount)| amount.millis() == 0 || node.allocatable.get(name) > 0)
            && (memory.has_device_claims || self.has_accelerators(node, memory))
    }

    /// Devices that are sliced or shared go by other names of the same maker.
    fn has_accelerators(&self, node: &Node, memory: &GroupMemory) -> bool {
        let Ok(launch) = &self.group.launch else { return true };
        let types = if self.is_fleet { fleet_type(node, memory) } else { &launch.types[..] };
        let is_promised = |name: &&String| {
            !self.declared.resources.contains_key(*name)
                && types.iter().all(|machine| machine.accelerators.contains_key(*name))
        };
        let is_offered = |name: &String| {
            let family = accelerator_family(name).unwrap_or(name);
            node.allocatable.extended.keys().any(|offered| offered.starts_with(family))
        };
        let names = types.first().into_iter().flat_map(|machine| machine.accelerators.keys());
        names.filter(is_promised).all(is_offered)
    }
}

/// The node's own type, if the fleet's catalogue has it.
fn fleet_type<'m>(node: &Node, memory: &'m GroupMemory) -> &'m [InstanceType] {
    let name = TYPE_LABELS.iter().find_map(|key| node.label(key));
    let model = name.zip(memory.stock.catalogue.as_ref()).and_then(|(name, catalogue)| catalogue.model(name));
    model.map_or(&[], |model| std::slice::from_ref(&model.machine))
}
