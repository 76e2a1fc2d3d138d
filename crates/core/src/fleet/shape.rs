//! What a group's next node will look like.

use std::sync::Arc;

pub use super::learned::Learned;
use super::residents::Residents;
use super::taints;
use crate::cloud::{InstanceType, Launch, ScalingGroup};
use crate::cluster::{
    AttachLimits, Cluster, EBS_DRIVER, EFA, Needs, Node, OS_LABEL, Pod, Resources, ZONE_LABEL,
    accelerator_family,
};
use crate::fit::{Slot, admits};
use crate::schema::Labels;
use crate::spec::{AutoscalerSpec, NodeTemplate, ScaleUp};
use crate::taint::Taint;

/// The name of a shape's node.
pub(crate) const NEW_NODE: &str = "(new node)";
const MIB: i64 = 1 << 20;
pub(crate) const ZONE_LABELS: [&str; 3] =
    [ZONE_LABEL, "failure-domain.beta.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"];
pub(crate) const TYPE_LABELS: [&str; 2] =
    ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
const ARCH_LABELS: [&str; 2] = ["kubernetes.io/arch", "beta.kubernetes.io/arch"];
/// The root disk of the EKS images, for a launch template that names none.
const DEFAULT_DISK: i64 = 20 << 30;

/// A new node in one zone, with the pods that every node runs already on it.
#[derive(Clone, Debug)]
pub struct Shape {
    pub zone: String,
    pub slot: Slot,
    pub learned: bool,
}

pub(super) fn capacity(machine: &InstanceType, launch: &Launch) -> Resources {
    Resources {
        cpu: machine.vcpus * 1000,
        memory: machine.memory_mib * MIB,
        storage: launch.disk_bytes.unwrap_or(DEFAULT_DISK),
        pods: machine.network_interfaces * (machine.addresses_per_interface - 1).max(0) + 2,
        extended: machine.accelerators.clone(),
    }
}

/// Capacity less what the EKS images reserve.
pub(super) fn estimate(machine: &InstanceType, launch: &Launch) -> Resources {
    let capacity = capacity(machine, launch);
    let vcpus = machine.enabled_vcpus.unwrap_or(machine.vcpus);
    let cores = |from: i64, to: i64| (vcpus.min(to) - from).max(0);
    let reserved_cpu = 60 * cores(0, 1) + 10 * cores(1, 2) + 5 * cores(2, 4) + 5 * cores(4, i64::MAX) / 2;
    // The kernel sees less than EC2 advertises. Guessing low can only put off a pod that would just
    // have fitted, and the first real node corrects the guess.
    let visible_memory = capacity.memory / 1000 * 925;
    Resources {
        cpu: vcpus * 1000 - reserved_cpu,
        memory: (visible_memory - (255 + 11 * capacity.pods + 100) * MIB).max(0),
        storage: (capacity.storage / 10 * 9 - (1 << 30)).max(0),
        pods: capacity.pods.min(if machine.vcpus > 30 { 250 } else { 110 }),
        extended: capacity.extended.into_iter().chain(machine.devices.clone()).collect(),
    }
}

pub(super) fn smallest(amounts: impl Iterator<Item = Resources>) -> Resources {
    let lower = |mut least: Resources, next: Resources| {
        least.lower_to(&next);
        least
    };
    amounts.reduce(lower).unwrap_or_default()
}

/// All that the tags, the managed node group and the spec declare, the later winning.
pub fn declared(
    tags: &NodeTemplate,
    launch: &Launch,
    spec: &NodeTemplate,
    settings: &ScaleUp,
) -> NodeTemplate {
    let mut all = tags.clone();
    all.labels.extend(launch.labels.clone().into_iter().chain(spec.labels.clone()));
    all.resources.extend(spec.resources.clone());
    for taint in launch.taints.iter().chain(&spec.taints) {
        all.taints.retain(|earlier| (&earlier.key, earlier.effect) != (&taint.key, taint.effect));
        all.taints.push(Taint::new(&taint.key, taint.value(), taint.effect));
    }
    all.taints.retain(|taint| !taints::is_startup(taint, settings));
    all
}

/// One shape for each zone. What has been learned wins over what was declared or estimated.
pub fn shapes(
    group: &ScalingGroup,
    launch: &Launch,
    declared: &NodeTemplate,
    learned: Option<&Learned>,
    starting: &[&Node],
    cluster: &Cluster,
) -> Vec<Shape> {
    let (residents, settings) = (&Residents::of(cluster), &AutoscalerSpec::default().scale_up);
    Sources { launch, declared, learned, outdated: None, starting, residents, cluster, settings }
        .shapes(group)
}

/// All that is known of a group's next node.
pub(super) struct Sources<'a> {
    pub launch: &'a Launch,
    pub declared: &'a NodeTemplate,
    pub learned: Option<&'a Learned>,
    /// Stands in for `learned`, and gives way to what is declared. Where it differs from the estimate the
    /// larger is taken: a shape that is too large costs one node, and one that is too small is never put right.
    pub outdated: Option<&'a Learned>,
    pub starting: &'a [&'a Node],
    pub residents: &'a Residents<'a>,
    pub cluster: &'a Cluster,
    pub settings: &'a ScaleUp,
}

impl Sources<'_> {
    pub fn lesson(&self) -> Option<&Learned> {
        self.learned.or(self.outdated)
    }

    pub fn shapes(&self, group: &ScalingGroup) -> Vec<Shape> {
        let common = Node {
            labels: self.labels(),
            taints: self.taints(),
            allocatable: self.allocatable(),
            capacity: smallest(self.launch.types.iter().map(|machine| capacity(machine, self.launch))),
            ready: true,
            ..Node::default()
        };
        let attach_limits = Arc::new(self.attach_limits());
        let in_zone = |zone: &String| {
            let mut node = common.clone();
            node.labels.extend(ZONE_LABELS.map(|key| (key.to_owned(), zone.clone())));
            let mut slot = Slot::new(Arc::new(node), attach_limits.clone()).named(NEW_NODE);
            if let Some(lesson) = self.lesson() {
                let zonal = lesson.zone_labels.get(zone).cloned().unwrap_or_default();
                Arc::make_mut(&mut slot.node).labels.extend(zonal);
            }
            if let Some(learned) = self.learned {
                slot.free.subtract(&learned.static_requests);
            }
            for (uid, template) in daemons(self.cluster, &slot.node.clone()) {
                slot.push(self.cluster, &self.real_daemon(uid, template));
            }
            Shape { zone: zone.clone(), slot, learned: self.learned.is_some() }
        };
        group.zones.iter().map(in_zone).collect()
    }

    fn allocatable(&self) -> Resources {
        let mut allocatable = smallest(self.launch.types.iter().map(|machine| self.allocatable_of(machine)));
        // Until they have started and been learned from, a pod that they disappoint would have another bought.
        for (name, amount) in self.starting.iter().flat_map(|node| node.allocatable.iter()) {
            allocatable.set(name, amount.min(allocatable.get(name)));
        }
        allocatable
    }

    pub fn allocatable_of(&self, machine: &InstanceType) -> Resources {
        if let Some(seen) = self.learned.and_then(|learned| learned.allocatable.get(&machine.name)) {
            return seen.clone();
        }
        let mut amounts = estimate(machine, self.launch);
        if let Some(lesson) = self.lesson() {
            // What a plugin gives to every type that has been seen, it will give to this one.
            let mut shared = smallest(lesson.allocatable.values().cloned()).extended;
            shared.retain(|name, _| accelerator_family(name).is_none() && name != EFA);
            amounts.raise_to(&Resources { extended: shared, ..Resources::default() });
            amounts.raise_to(&lesson.allocatable.get(&machine.name).cloned().unwrap_or_default());
        }
        for (name, quantity) in &self.declared.resources {
            amounts.set_quantity(name, *quantity);
        }
        amounts
    }

    pub fn labels(&self) -> Labels {
        let mut labels = match self.learned {
            Some(learned) => learned.labels.clone(),
            None => {
                let mut labels = self.outdated.map(|lesson| lesson.labels.clone()).unwrap_or_default();
                labels.retain(|key, _| ![TYPE_LABELS, ARCH_LABELS].as_flattened().contains(&key.as_str()));
                labels.extend(self.declared.labels.clone());
                labels
            }
        };
        self.describe(&mut labels, &TYPE_LABELS, |machine| &machine.name);
        self.describe(&mut labels, &ARCH_LABELS, |machine| &machine.architecture);
        let os = labels.get(OS_LABEL).cloned().unwrap_or_else(|| "linux".to_owned());
        let built_in = [
            (OS_LABEL, &os),
            ("beta.kubernetes.io/os", &os),
            ("topology.kubernetes.io/region", &self.launch.region),
            ("failure-domain.beta.kubernetes.io/region", &self.launch.region),
        ];
        for (key, value) in built_in {
            labels.entry(key.to_owned()).or_insert_with(|| value.clone());
        }
        labels
    }

    /// Sets labels whose value follows from the instance type, if it is the same for all the group's types.
    fn describe(&self, labels: &mut Labels, keys: &[&str], value_of: fn(&InstanceType) -> &String) {
        let mut values = self.launch.types.iter().map(value_of);
        let common = values.next().filter(|first| values.all(|other| other == *first));
        for key in keys {
            if let Some(value) = common {
                labels.entry((*key).to_owned()).or_insert_with(|| value.clone());
            } else if !self.declared.labels.contains_key(*key) {
                labels.remove(*key);
            }
        }
    }

    pub fn taints(&self) -> Vec<Taint> {
        let mut taints = if self.learned.is_some() { Vec::new() } else { self.declared.taints.clone() };
        for seen in self.lesson().iter().flat_map(|lesson| &lesson.taints) {
            if taints::is_lasting(seen, self.settings)
                && taints.iter().all(|other| other.key != seen.key || self.learned.is_some())
            {
                taints.push(seen.clone());
            }
        }
        taints
    }

    fn attach_limits(&self) -> AttachLimits {
        let estimated = self.launch.types.iter().filter_map(|machine| machine.volume_limit).min();
        let mut limits: AttachLimits =
            estimated.map(|limit| (EBS_DRIVER.to_owned(), limit)).into_iter().collect();
        if let Some(learned) = self.learned {
            limits.extend(learned.attach_limits.clone());
        }
        limits
    }

    /// The DaemonSet's pod with the requests that real ones have: on this group's nodes, or else anywhere.
    pub fn real_daemon(&self, uid: &str, template: &Arc<Pod>) -> Arc<Pod> {
        let seen = self.lesson().and_then(|lesson| lesson.daemons.get(uid));
        let seen = seen.filter(|size| size.template == template.needs.requests).map(|size| &size.real);
        let mut requests = template.needs.requests.clone();
        if let Some(real) = seen.or(self.residents.newest_daemon(uid).map(|pod| &pod.needs.requests)) {
            requests.raise_to(real);
        }
        if requests == template.needs.requests {
            return template.clone();
        }
        let needs = Arc::new(Needs { requests, ..(*template.needs).clone() });
        Arc::new(Pod { uid: uid.into(), needs, ..(**template).clone() })
    }
}

impl Shape {
    /// A young node as it will be once it has what this shape promises and it still lacks.
    pub(crate) fn completed(&self, node: &Node, settings: &ScaleUp) -> Node {
        let mut node = node.clone();
        node.taints.retain(|taint| !taints::is_startup(taint, settings));
        for (key, value) in &self.slot.node.labels {
            if !node.labels.contains_key(key) {
                node.labels.insert(key.clone(), value.clone());
            }
        }
        for (name, amount) in self.slot.node.allocatable.iter() {
            if node.allocatable.get(name) == 0 {
                node.allocatable.set(name, amount);
            }
        }
        node
    }

    /// The daemons that have yet to land on a young node.
    pub(crate) fn missing_daemons(&self, slot: &Slot, cluster: &Cluster) -> Vec<Arc<Pod>> {
        let has_landed = |uid: &str| {
            slot.pods.iter().any(|pod| pod.owner.as_ref().is_some_and(|owner| &*owner.uid == uid))
        };
        let missing = daemons(cluster, &slot.node).filter(|(uid, _)| !has_landed(uid));
        let as_foreseen =
            |(uid, template)| self.slot.pods.iter().find(|pod| &*pod.uid == uid).unwrap_or(template).clone();
        missing.map(as_foreseen).collect()
    }
}

/// The DaemonSets that would run on a node, each with its UID.
pub fn daemons<'a>(cluster: &'a Cluster, node: &'a Node) -> impl Iterator<Item = (&'a str, &'a Arc<Pod>)> {
    let all = cluster
        .controllers
        .iter()
        .filter_map(|(uid, controller)| Some((&**uid, controller.daemon.as_ref()?)));
    all.filter(|(_, pod)| admits(&pod.needs, node).is_ok())
}

/// USD an hour, close to the on-demand prices of AWS's general-purpose and GPU families.
pub fn modelled_price(capacity: &Resources) -> f64 {
    let accelerators: i64 = capacity.extended.values().sum();
    0.033 * capacity.cpu as f64 / 1000.0
        + 0.004 * capacity.memory as f64 / (1u64 << 30) as f64
        + 0.7 * accelerators as f64
}
