//! What each group costs, beside the least that its pods could cost.

use std::collections::{HashMap, HashSet};

use crate::cluster::{CPU, Cluster, MEMORY, Phase, Resources, STORAGE};
use crate::fleet::{Fleet, Group};
use crate::price::Price;
use crate::scale_up::bound::Bound;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupBill {
    pub group: String,
    pub nodes: u32,
    pub cost: Price,
    /// In USD an hour: its pods' requests on the cheapest of its machines, if no room were left over.
    pub packed: f64,
}

/// The requests of the pods on one node.
#[derive(Default)]
struct Load {
    workloads: Resources,
    daemons: Resources,
}

/// What a kind of node has for workloads, and its price.
struct Machine {
    room: Resources,
    per_hour: f64,
}

pub fn bills(fleet: &Fleet, cluster: &Cluster) -> Vec<GroupBill> {
    let mut loads: HashMap<&str, Load> = HashMap::new();
    for pod in cluster.pods.values().filter(|pod| pod.phase != Phase::Finished) {
        let Some(node) = pod.node.as_deref() else { continue };
        let load = loads.entry(node).or_default();
        if pod.is_workload() {
            load.workloads.add(&pod.needs.requests);
        } else {
            load.daemons.add(&pod.needs.requests);
        }
    }
    fleet.groups.iter().map(|group| bill(fleet, group, &loads)).collect()
}

fn bill(fleet: &Fleet, group: &Group, loads: &HashMap<&str, Load>) -> GroupBill {
    let tariff = fleet.tariff(group);
    let mut demand = Resources::default();
    let mut machines = Vec::new();
    for (member, node) in group.nodes() {
        let mut room = node.allocatable.clone();
        if let Some(load) = loads.get(&*node.name) {
            demand.add(&load.workloads);
            room.subtract(&load.daemons);
        }
        machines.push(Machine { room, per_hour: tariff.of_member(member).per_hour });
    }
    machines.extend(offered_machines(group));
    let cost = tariff.total();
    // Pods that a scheduler never saw may ask for more than their node has.
    let packed = least_cost(&demand, &machines).min(cost.per_hour);
    GroupBill { group: group.name.clone(), nodes: group.size(), cost, packed }
}

/// Each type that a fleet may launch, at its lowest price, with the DaemonSets of the template's type on it.
fn offered_machines(group: &Group) -> Vec<Machine> {
    let (Some(assortment), Some(shape)) = (group.assortment(), group.shapes.first()) else {
        return Vec::new();
    };
    let mut daemons = shape.slot.node.allocatable.clone();
    daemons.subtract(&shape.slot.free);
    let mut types = HashSet::new();
    let mut machines = Vec::new();
    // The cheapest come first.
    for offering in assortment.offerings() {
        if types.insert(offering.instance_type()) {
            let mut room = offering.size.allocatable.clone();
            room.subtract(&daemons);
            machines.push(Machine { room, per_hour: offering.price().per_hour });
        }
    }
    machines
}

/// CPU and memory are bought together. Any other resource, such as GPUs or pod slots, may call for more.
fn least_cost(demand: &Resources, machines: &[Machine]) -> f64 {
    let amounts = |resources: &Resources| [resources.cpu as f64, resources.memory as f64];
    let bound = Bound::new(machines.iter().map(|machine| (amounts(&machine.room), machine.per_hour)));
    let mut least = bound.of(amounts(demand));
    for (resource, amount) in demand.iter().filter(|(name, _)| ![CPU, MEMORY, STORAGE].contains(name)) {
        let sellers = machines.iter().filter(|machine| machine.room.get(resource) > 0);
        let unit_prices = sellers.map(|machine| machine.per_hour / machine.room.get(resource) as f64);
        if let Some(unit_price) = unit_prices.min_by(f64::total_cmp) {
            least = least.max(unit_price * amount as f64);
        }
    }
    least
}
