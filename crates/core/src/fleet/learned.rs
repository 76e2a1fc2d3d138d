//! What real nodes have shown of a group's next node.
//!
//! Labels, resources and per-node pods may come minutes after a node is ready. So what a node has is
//! learned at any time, and what it lacks only once it has settled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::residents::Residents;
use super::taints;
use crate::cluster::{AttachLimits, Cluster, HOSTNAME_LABEL, Node, Pod, Resources, ZONE_LABEL};
use crate::drain::LOAD_BALANCER_LABEL;
use crate::schema::Labels;
use crate::spec::{NodeTemplate, ScaleUp};
use crate::taint::Taint;
use crate::time::{Timestamp, after};

/// A node that has been ready for this long has all that controllers will give it.
pub(crate) const SETTLING: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Learned {
    pub labels: Labels,
    /// Labels that differ by zone, such as the zone's id.
    pub zone_labels: BTreeMap<String, Labels>,
    pub taints: Vec<Taint>,
    /// By instance type.
    pub allocatable: BTreeMap<String, Resources>,
    /// What static pods take, and other per-node pods that no known DaemonSet makes.
    pub static_requests: Resources,
    pub attach_limits: AttachLimits,
    /// Those nodes lacked a declared resource. The first node that has them all is learned from afresh.
    pub fell_short: bool,
    /// By UID, the DaemonSets whose pods request more than their templates say.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub daemons: BTreeMap<String, DaemonSize>,
    /// When the newest node that has been learned from registered. An older one cannot make the shape larger.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest: Option<Timestamp>,
    /// What some nodes have and a settled one lacked, with when that one registered. An older node
    /// cannot bring it back, or each removal of the useless node would have another bought.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lacked_labels: BTreeMap<String, Timestamp>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lacked_resources: BTreeMap<String, Timestamp>,
    /// The keys of taints that a new node came with and lost while it settled.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub passing_taints: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct DaemonSize {
    /// `real` holds only while the template requests this.
    pub template: Resources,
    pub real: Resources,
}

/// A ready node that has started.
#[derive(Clone, Copy)]
pub(super) struct Teacher<'a> {
    pub node: &'a Node,
    pub instance_type: &'a str,
    /// Its start has just ended, so its taints are those that it came with.
    pub has_just_started: bool,
    pub is_settled: bool,
    /// It has only now settled. A resource that it loses later says nothing of the next node.
    pub has_just_settled: bool,
    /// It was bought in vain, so every pod that is pinned to it is taken to come with each node.
    pub is_dud: bool,
}

pub(super) struct Lesson<'a> {
    /// Newest first.
    pub teachers: &'a [Teacher<'a>],
    pub declared: &'a NodeTemplate,
    pub residents: &'a Residents<'a>,
    pub cluster: &'a Cluster,
    pub settings: &'a ScaleUp,
}

fn is_zonal(key: &str) -> bool {
    key.ends_with("/zone") || key.ends_with("/zone-id") || key.ends_with("/eniConfig")
}

fn names_the_node(node: &Node, key: &str, value: &str) -> bool {
    key == HOSTNAME_LABEL || value == &*node.name || node.instance.as_deref() == Some(value)
}

impl Learned {
    /// Takes what all of `nodes`, each with its instance type, have in common.
    pub fn update(&mut self, nodes: &[(&Node, &str)], cluster: &Cluster, settings: &ScaleUp) {
        let mut teachers = Vec::new();
        for &(node, instance_type) in nodes {
            self.allocatable.remove(instance_type);
            teachers.push(Teacher {
                node,
                instance_type,
                has_just_started: true,
                is_settled: true,
                has_just_settled: true,
                is_dud: false,
            });
        }
        teachers.sort_by_key(|teacher| std::cmp::Reverse(teacher.node.created));
        let (declared, residents) = (NodeTemplate::default(), Residents::of(cluster));
        self.study(&Lesson {
            teachers: &teachers,
            declared: &declared,
            residents: &residents,
            cluster,
            settings,
        });
    }

    /// What is assumed of the first node of a new template until it has settled.
    pub(super) fn carried_over(self) -> Learned {
        Learned {
            labels: self.labels,
            zone_labels: self.zone_labels,
            allocatable: self.allocatable,
            daemons: self.daemons,
            passing_taints: self.passing_taints,
            ..Learned::default()
        }
    }

    pub(super) fn study(&mut self, lesson: &Lesson<'_>) {
        let Some(newest) = lesson.teachers.first() else { return };
        let is_latest_word = self.newest <= Some(newest.node.created);
        self.study_labels(lesson);
        self.study_zones(lesson.teachers);
        self.study_taints(lesson);
        self.study_sizes(lesson.teachers);
        self.study_extended_resources(lesson);
        self.study_daemons(lesson, newest);

        let overhead = lesson.overhead(newest);
        if is_latest_word && newest.is_settled {
            self.static_requests = overhead;
        } else {
            self.static_requests.raise_to(&overhead);
        }
        let limits = lesson.cluster.attach_limits.get(&newest.node.name);
        if let Some(limits) = limits.filter(|limits| is_latest_word && !limits.is_empty()) {
            self.attach_limits = (**limits).clone();
        }
        self.newest = self.newest.max(Some(newest.node.created));
    }

    fn study_labels(&mut self, lesson: &Lesson<'_>) {
        let teachers = lesson.teachers;
        let shown: BTreeSet<&String> =
            teachers.iter().flat_map(|teacher| teacher.node.labels.keys()).collect();
        if teachers.iter().any(|teacher| teacher.is_settled) {
            self.labels.retain(|key, _| shown.contains(key));
        }
        self.lacked_labels.retain(|key, _| shown.contains(key));
        for key in shown.into_iter().filter(|key| !is_zonal(key) && *key != LOAD_BALANCER_LABEL) {
            match self.common_value(key, lesson) {
                Some(value) => self.labels.insert(key.clone(), value.to_owned()),
                None => self.labels.remove(key),
            };
        }
    }

    /// The value that the next node will have, if the teachers agree on one.
    fn common_value<'a>(&mut self, key: &str, lesson: &Lesson<'a>) -> Option<&'a str> {
        let mut having =
            lesson.teachers.iter().filter_map(|teacher| Some((teacher.node, teacher.node.label(key)?)));
        let (newest, value) = having.next()?;
        if lesson.declared.labels.contains_key(key) {
            return Some(value);
        }
        if names_the_node(newest, key, value) {
            return None;
        }
        let lacks_it = |teacher: &&Teacher<'_>| teacher.is_settled && teacher.node.label(key).is_none();
        if let Some(teacher) = lesson.teachers.iter().find(lacks_it) {
            let lacked = self.lacked_labels.entry(key.to_owned()).or_insert(teacher.node.created);
            *lacked = teacher.node.created.max(*lacked);
            return None;
        }
        if self.lacked_labels.get(key).is_some_and(|lacked| newest.created < *lacked) {
            return None;
        }
        self.lacked_labels.remove(key);
        having.all(|(_, other)| other == value).then_some(value)
    }

    fn study_zones(&mut self, teachers: &[Teacher<'_>]) {
        for Teacher { node, .. } in teachers.iter().rev() {
            let Some(zone) = node.label(ZONE_LABEL) else { continue };
            let known = self.zone_labels.entry(zone.to_owned()).or_default();
            for (key, value) in node.labels.iter().filter(|(key, _)| is_zonal(key)) {
                known.insert(key.clone(), value.clone());
            }
        }
    }

    fn study_taints(&mut self, lesson: &Lesson<'_>) {
        let mut arrivals = lesson.teachers.iter().filter(|teacher| teacher.has_just_started);
        let earlier = self.taints.clone();
        if let Some(first) = arrivals.next() {
            self.taints = first.node.taints.clone();
            self.taints.retain(|taint| {
                taints::is_lasting(taint, lesson.settings)
                    && !self.passing_taints.contains(&taint.key)
                    && arrivals.clone().all(|other| other.node.taints.contains(taint))
            });
        }
        // A taint that every node has since lost was only passing.
        self.taints.retain(|taint| lesson.teachers.iter().any(|teacher| teacher.node.taints.contains(taint)));
        self.study_passing_taints(lesson.teachers, &earlier);
    }

    /// Nothing declares such a taint, and each new node would otherwise send its pods to another group.
    fn study_passing_taints(&mut self, teachers: &[Teacher<'_>], earlier: &[Taint]) {
        for teacher in teachers {
            let taints = &teacher.node.taints;
            if teacher.has_just_settled {
                for taint in taints.iter().filter(|taint| self.passing_taints.remove(&taint.key)) {
                    self.taints.push(taint.clone());
                }
            } else if !teacher.is_settled && !teacher.has_just_started {
                for taint in earlier.iter().filter(|taint| taints.iter().all(|own| own.key != taint.key)) {
                    self.taints.retain(|learned| learned != taint);
                    self.passing_taints.insert(taint.key.clone());
                }
            }
        }
    }

    /// CPU, memory, storage and pods are the least among the latest nodes of each type.
    fn study_sizes(&mut self, teachers: &[Teacher<'_>]) {
        let mut latest: BTreeMap<&str, (Timestamp, Resources)> = BTreeMap::new();
        for Teacher { node, instance_type, .. } in teachers {
            let (newest, least) =
                latest.entry(instance_type).or_insert_with(|| (node.created, node.allocatable.clone()));
            if after(node.created, SETTLING) >= *newest {
                least.lower_to(&node.allocatable);
            }
        }
        for (instance_type, (registered, mut size)) in latest {
            size.extended.clear();
            if let Some(known) = self.allocatable.get(instance_type) {
                if Some(registered) < self.newest {
                    size.lower_to(known);
                }
                size.extended = known.extended.clone();
            }
            self.allocatable.insert(instance_type.to_owned(), size);
        }
    }

    fn study_extended_resources(&mut self, lesson: &Lesson<'_>) {
        let is_shown =
            |name: &str| lesson.teachers.iter().any(|teacher| teacher.node.allocatable.get(name) > 0);
        self.lacked_resources.retain(|name, _| is_shown(name));
        for (instance_type, known) in &mut self.allocatable {
            let teachers = lesson.teachers.iter().filter(|teacher| teacher.instance_type == instance_type);
            // The newest comes last, so its amounts stand.
            for Teacher { node, .. } in teachers.clone().rev() {
                for (name, amount) in &node.allocatable.extended {
                    if self.lacked_resources.get(name).is_none_or(|lacked| node.created >= *lacked) {
                        self.lacked_resources.remove(name);
                        known.set(name, *amount);
                    }
                }
            }
            known.extended.retain(|name, _| {
                let (having, lacking): (Vec<&Teacher<'_>>, Vec<_>) =
                    teachers.clone().partition(|teacher| teacher.node.allocatable.get(name) > 0);
                let Some(witness) = lacking.iter().find(|teacher| teacher.has_just_settled) else {
                    return true;
                };
                // One bad boot says nothing of the next node.
                let stays = lacking.iter().filter(|teacher| teacher.is_settled).count() <= having.len();
                if !stays && !having.is_empty() {
                    self.lacked_resources.insert(name.clone(), witness.node.created);
                }
                stays
            });
        }
    }

    /// A LimitRange or a webhook gives a DaemonSet's pods requests that its template lacks.
    fn study_daemons(&mut self, lesson: &Lesson<'_>, newest: &Teacher<'_>) {
        self.daemons.retain(|uid, _| lesson.cluster.controllers.contains_key(uid.as_str()));
        for pod in lesson.residents.on(newest.node) {
            let Some((uid, template)) = lesson.template_of(pod) else { continue };
            let mut real = pod.needs.requests.clone();
            real.raise_to(&template.needs.requests);
            let template = template.needs.requests.clone();
            if real == template {
                self.daemons.remove(uid);
            } else {
                self.daemons.insert(uid.to_owned(), DaemonSize { template, real });
            }
        }
    }
}

impl Lesson<'_> {
    /// The UID and template of the DaemonSet that made the pod.
    fn template_of<'p>(&'p self, pod: &'p Pod) -> Option<(&'p str, &'p Pod)> {
        let uid = &pod.owner.as_ref()?.uid;
        Some((uid, self.cluster.controllers.get(uid)?.daemon.as_ref()?))
    }

    /// The requests of the pods that came with the node and that no DaemonSet's template foretells.
    fn overhead(&self, teacher: &Teacher<'_>) -> Resources {
        let mut requests = Resources::default();
        for pod in self.residents.on(teacher.node).iter().filter(|pod| pod.deleted.is_none()) {
            let has_custom_owner = pod.owner.as_ref().is_some_and(|owner| !owner.is_watched());
            let came_with_node = pod.is_pinned
                && (has_custom_owner || teacher.is_dud)
                && pod.created >= teacher.node.created
                && pod.created <= after(teacher.node.ready_changed, SETTLING);
            if (came_with_node || !pod.is_workload()) && self.template_of(pod).is_none() {
                requests.add(&pod.needs.requests);
            }
        }
        requests
    }
}
