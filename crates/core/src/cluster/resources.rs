//! Amounts of CPU, memory and other resources, and how the scheduler adds them up for a pod.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::quantity::Quantity;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
pub const GPU: &str = "nvidia.com/gpu";
pub const EFA: &str = "vpc.amazonaws.com/efa";

/// How each maker's device plugins begin their resource names, whether devices are whole, sliced or shared.
const ACCELERATOR_FAMILIES: [&str; 5] =
    ["nvidia.com/", "amd.com/", "habana.ai/", "gpu.intel.com/", "aws.amazon.com/neuron"];

/// `None` for a resource that is no GPU or other accelerator.
pub fn accelerator_family(resource: &str) -> Option<&'static str> {
    ACCELERATOR_FAMILIES.into_iter().find(|family| resource.starts_with(family))
}

/// Amounts by resource name: CPU in millicores, everything else in whole units.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub storage: i64,
    pub pods: i64,
    /// Holds no zeros, so that equal amounts compare equal.
    pub extended: BTreeMap<String, i64>,
}

impl Resources {
    pub fn get(&self, name: &str) -> i64 {
        match name {
            CPU => self.cpu,
            MEMORY => self.memory,
            STORAGE => self.storage,
            PODS => self.pods,
            _ => self.extended.get(name).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            CPU => self.cpu = amount,
            MEMORY => self.memory = amount,
            STORAGE => self.storage = amount,
            PODS => self.pods = amount,
            _ if amount == 0 => {
                self.extended.remove(name);
            }
            _ => {
                self.extended.insert(name.to_owned(), amount);
            }
        }
    }

    pub fn set_quantity(&mut self, name: &str, quantity: Quantity) {
        self.set(name, if name == CPU { quantity.millis() } else { quantity.units() });
    }

    /// One figure by which to compare sizes. A core weighs about as much as 4 GiB, as on general-purpose machines.
    pub fn weight(&self) -> i64 {
        self.cpu.saturating_add(self.memory >> 22)
    }

    /// The largest part that it takes of any resource of `room`.
    pub fn share_of(&self, room: &Resources) -> f64 {
        self.iter().map(|(name, amount)| amount as f64 / room.get(name).max(1) as f64).fold(0.0, f64::max)
    }

    /// Whether it has at least as much of everything.
    pub fn covers(&self, other: &Resources) -> bool {
        self.cpu >= other.cpu
            && self.memory >= other.memory
            && self.storage >= other.storage
            && self.pods >= other.pods
            && other.extended.iter().all(|(name, amount)| self.get(name) >= *amount)
    }

    /// The amounts that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let core = [(CPU, self.cpu), (MEMORY, self.memory), (STORAGE, self.storage), (PODS, self.pods)];
        core.into_iter()
            .filter(|(_, amount)| *amount != 0)
            .chain(self.extended.iter().map(|(name, amount)| (name.as_str(), *amount)))
    }

    fn combine(&mut self, other: &Resources, with: impl Fn(i64, i64) -> i64) {
        self.cpu = with(self.cpu, other.cpu);
        self.memory = with(self.memory, other.memory);
        self.storage = with(self.storage, other.storage);
        self.pods = with(self.pods, other.pods);
        if !self.extended.is_empty() || !other.extended.is_empty() {
            let names = self.extended.keys().chain(other.extended.keys());
            let amounts = names.map(|name| (name.clone(), with(self.get(name), other.get(name))));
            self.extended = amounts.filter(|(_, amount)| *amount != 0).collect();
        }
    }

    pub fn add(&mut self, other: &Resources) {
        self.combine(other, i64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Resources) {
        self.combine(other, i64::saturating_sub);
    }

    pub fn raise_to(&mut self, other: &Resources) {
        self.combine(other, i64::max);
    }

    pub fn lower_to(&mut self, other: &Resources) {
        self.combine(other, i64::min);
    }

    /// The amounts as Kubernetes users write them.
    pub fn show(&self) -> BTreeMap<String, String> {
        self.iter().map(|(name, amount)| (name.to_owned(), show_amount(name, amount))).collect()
    }
}

pub fn show_amount(name: &str, amount: i64) -> String {
    match name {
        CPU if amount % 1000 == 0 => (amount / 1000).to_string(),
        CPU => format!("{amount}m"),
        MEMORY | STORAGE if amount != 0 && amount % (1 << 30) == 0 => format!("{}Gi", amount >> 30),
        MEMORY | STORAGE if amount >= 1 << 20 => format!("{}Mi", amount >> 20),
        _ => amount.to_string(),
    }
}

/// Reads a Kubernetes resource list, leaving out what is no quantity.
impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Resources {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(list: I) -> Self {
        let mut resources = Resources::default();
        for (name, text) in list {
            if let Ok(quantity) = text.as_ref().parse::<Quantity>() {
                resources.set_quantity(name.as_ref(), quantity);
            }
        }
        resources
    }
}

/// What the scheduler counts for a pod's containers. `init` pairs each init container's requests,
/// in order, with whether it is a sidecar, which goes on running beside all that start after it.
pub fn effective_requests(
    containers: impl IntoIterator<Item = Resources>,
    init: impl IntoIterator<Item = (Resources, bool)>,
) -> Resources {
    let (mut sidecars, mut peak) = (Resources::default(), Resources::default());
    for (mut requests, is_sidecar) in init {
        requests.add(&sidecars);
        peak.raise_to(&requests);
        if is_sidecar {
            sidecars = requests;
        }
    }
    let mut running = sidecars;
    for requests in containers {
        running.add(&requests);
    }
    running.raise_to(&peak);
    running
}
