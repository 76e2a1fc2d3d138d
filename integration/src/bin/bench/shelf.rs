//! A made-up catalogue as large as EC2's.

use std::sync::Arc;

use rand::RngExt;
use rand::rngs::StdRng;
use slipway_core::cloud::{Blueprint, Catalogue, InstanceType, Market, Model, ScalingGroup, Subnet};
use slipway_core::fleet::GroupMemory;
use slipway_core::offering::labels;
use slipway_core::price::PriceList;

const ZONES: [&str; 3] = ["a", "b", "c"];
const CORES: [i64; 10] = [2, 4, 8, 16, 32, 48, 64, 96, 128, 192];

pub struct Shelf {
    models: Vec<Model>,
    on_demand: PriceList,
    spot: PriceList,
}

impl Shelf {
    /// Families of ten sizes with 2 to 8 GiB a core. On demand a family costs up to 60% more than its hardware,
    /// and as Spot each type in each zone costs 25 to 70% of that.
    pub fn new(types: usize, random: &mut StdRng) -> Shelf {
        let mut shelf =
            Shelf { models: Vec::new(), on_demand: PriceList::default(), spot: PriceList::default() };
        for family in 0..types / CORES.len() {
            let (letter, gib_per_core) = [("c", 2), ("m", 4), ("r", 8)][family % 3];
            let per_core = (0.033 + 0.004 * gib_per_core as f64) * random.random_range(1.0..1.6);
            for cores in CORES {
                let (name, price) = (format!("{letter}{family}.{cores}"), per_core * cores as f64);
                let spot = ZONES.map(|zone| (zone.to_owned(), price * random.random_range(0.25..0.7)));
                shelf.on_demand.by_type.insert(name.clone(), [(String::new(), price)].into());
                shelf.spot.by_type.insert(name.clone(), spot.into());
                let machine = InstanceType {
                    name,
                    vcpus: cores,
                    memory_mib: (cores * gib_per_core) << 10,
                    ..networked(cores)
                };
                let labels = Arc::new(labels::of_type(&machine));
                let markets = vec![Market::OnDemand, Market::Spot];
                shelf.models.push(Model::new(machine, labels, ZONES.map(str::to_owned).into(), markets));
            }
        }
        shelf
    }

    /// Gives the group what the agent would have read from AWS.
    pub fn stock(&self, group: &mut ScalingGroup, memory: &mut GroupMemory) {
        let names: Vec<String> = ZONES.map(str::to_owned).into();
        group.zones = names.clone();
        group.suspended = vec!["AZRebalance".to_owned()];
        let launch = Arc::make_mut(group.launch.as_mut().unwrap());
        launch.types = vec![self.models[0].machine.clone()];
        launch.blueprint = Some(Blueprint::new("template".to_owned(), 1, names.clone()));
        let subnets = names.into_iter().map(|zone| (zone.clone(), Subnet::new(zone, None)));
        memory.stock.catalogue = Some(Arc::new(Catalogue::new(self.models.clone(), subnets.collect())));
        memory.prices.insert(Market::OnDemand, Arc::new(self.on_demand.clone()));
        memory.prices.insert(Market::Spot, Arc::new(self.spot.clone()));
    }
}

/// With the network interfaces that EC2 gives to that many cores, which limit a node's pods.
fn networked(cores: i64) -> InstanceType {
    let (network_interfaces, addresses_per_interface) = match cores {
        ..=2 => (3, 10),
        3..=8 => (4, 15),
        9..=48 => (8, 30),
        _ => (15, 50),
    };
    InstanceType {
        architecture: "amd64".to_owned(),
        network_interfaces,
        addresses_per_interface,
        weight: 1,
        ..InstanceType::default()
    }
}
