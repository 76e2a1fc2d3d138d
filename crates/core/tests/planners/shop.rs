//! An Engine whose one group has a fleet, with the test as EC2.

use std::sync::Arc;

use slipway_core::autoscale::{Effect, Engine, FleetLaunch, Inquiry, Outcome, Reply};
use slipway_core::cloud::{
    Blueprint, Catalogue, FleetError, FleetReply, Instance, InstanceDetails, InstanceType, Life, Lifecycle,
    Market, Model, Quote, Subnet, TaggedInstance,
};
use slipway_core::cluster::Node;
use slipway_core::fleet::Memory;
use slipway_core::offering::labels;

use crate::rig::Rig;

const ZONES: [&str; 3] = ["a", "b", "c"];
/// Each family with its GiB and its price for a vCPU. Only m6g is for arm64, g5 has a GPU and g6f a part
/// of one, and m4 runs on Xen.
const FAMILIES: [(&str, i64, f64); 9] = [
    ("m4", 4, 0.02),
    ("g6f", 4, 0.1),
    ("c5", 2, 0.04),
    ("m5", 4, 0.05),
    ("m5d", 4, 0.06),
    ("r5", 8, 0.065),
    ("x1", 16, 0.4),
    ("m6g", 4, 0.01),
    ("g5", 4, 0.25),
];
const SIZES: [(&str, i64); 4] = [("large", 2), ("xlarge", 4), ("2xlarge", 8), ("4xlarge", 16)];
const SPOT_SHARE: f64 = 0.4;

/// Each with its price on demand.
fn machines() -> Vec<(InstanceType, f64)> {
    let mut machines = Vec::new();
    for (family, gib, price) in FAMILIES {
        for (size, vcpus) in SIZES {
            let mut machine = InstanceType {
                name: format!("{family}.{size}"),
                vcpus,
                memory_mib: (vcpus * gib) << 10,
                architecture: if family == "m6g" { "arm64" } else { "amd64" }.to_owned(),
                weight: 1,
                ..InstanceType::default()
            };
            machine.accelerators.extend(family.starts_with('g').then(|| ("nvidia.com/gpu".to_owned(), 1)));
            machines.push((machine, price * vcpus as f64));
        }
    }
    machines
}

/// The zone `c` sells no r5, and x1 is not sold as Spot.
fn catalogue() -> Catalogue {
    let model = |(machine, _): (InstanceType, f64)| {
        let zones = ZONES.into_iter().filter(|zone| *zone != "c" || !machine.name.starts_with("r5"));
        let zones = zones.map(str::to_owned).collect();
        let mut markets = vec![Market::OnDemand, Market::Spot];
        markets.retain(|market| *market == Market::OnDemand || !machine.name.starts_with("x1"));
        let mut labels = labels::of_type(&machine);
        labels.extend(machine.name.starts_with("m4").then(|| (labels::HYPERVISOR.into(), "xen".into())));
        Model::new(machine, Arc::new(labels), zones, markets)
    };
    let subnet =
        |zone: &str| (zone.to_owned(), Subnet::new(format!("subnet-{zone}"), Some(format!("id-{zone}"))));
    Catalogue::new(machines().into_iter().map(model).collect(), ZONES.map(subnet).into())
}

fn quotes(market: Market) -> Vec<Quote> {
    let mut quotes = Vec::new();
    for (machine, price) in machines() {
        if market == Market::Spot {
            let quote = |zone: &str| Quote::new(machine.name.clone(), Some(zone.into()), price * SPOT_SHARE);
            quotes.extend(ZONES.map(quote));
        } else {
            quotes.push(Quote::new(machine.name, None, price));
        }
    }
    quotes
}

pub struct Shop {
    pub rig: Rig,
    /// All that EC2 has launched, with their tags.
    pub instances: Vec<TaggedInstance>,
    /// What the Engine has last saved, as JSON.
    pub saved: String,
    /// How many times it has asked for the catalogue.
    pub readings: u32,
    pub lists_prices: bool,
}

impl Shop {
    /// The group's template launches an m5.large.
    pub fn new(fleet: &str, group: &str, settings: &str) -> Shop {
        let (mut rig, _) = Rig::new(0, &format!("fleet: {{{fleet}}}, {group}"), settings);
        let cloud = rig.world.cloud("main");
        cloud.zones = ZONES.map(str::to_owned).into();
        cloud.suspended = vec!["AZRebalance".to_owned()];
        let mut blueprint =
            Blueprint::new("lt-1".into(), 7, ZONES.map(|zone| format!("subnet-{zone}")).into());
        blueprint.tags.insert("team".into(), "shop".into());
        let launch = rig.world.launch_of("main");
        launch.types =
            machines().into_iter().map(|(machine, _)| machine).filter(|it| it.name == "m5.large").collect();
        (launch.market, launch.blueprint) = (Some(Market::OnDemand), Some(blueprint));
        rig.poll();
        Shop { rig, instances: Vec::new(), saved: String::new(), readings: 0, lists_prices: true }
    }

    /// Steps until every inquiry has been answered, and returns the other effects.
    pub fn run(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.rig.poll();
        loop {
            effects.extend(self.rig.step().effects);
            let inquiries = std::mem::take(&mut self.rig.inquiries);
            if inquiries.is_empty() {
                break;
            }
            for inquiry in inquiries {
                let reply = self.answer(inquiry);
                effects.extend(self.rig.settle(Outcome::Answered(reply)));
            }
        }
        for effect in &effects {
            if let Effect::Save(memory) = effect {
                self.saved = serde_json::to_string(&**memory).unwrap();
            }
        }
        effects
    }

    pub fn run_after(&mut self, seconds: u64) -> Vec<Effect> {
        self.rig.world.pass(seconds);
        self.run()
    }

    fn answer(&mut self, inquiry: Inquiry) -> Reply {
        match inquiry {
            Inquiry::Prices { market, .. } if !self.lists_prices => Reply::Prices(market, Ok(Vec::new())),
            Inquiry::Prices { market, .. } => Reply::Prices(market, Ok(quotes(market))),
            Inquiry::Catalogue(query) => {
                self.readings += 1;
                Reply::Catalogue(query, Ok(catalogue()))
            }
            Inquiry::Tagged(_) => Reply::Tagged(Ok(self.instances.clone())),
            Inquiry::Instances(ids) => {
                let market_of =
                    |id: &String| self.instances.iter().find(|it| it.id == *id).map(|it| it.market);
                let details = |id: String| {
                    let market = market_of(&id).unwrap_or(Market::OnDemand);
                    InstanceDetails::new(id, market, None)
                };
                Reply::Instances(Ok(ids.into_iter().map(details).collect()))
            }
            other => panic!("{other:?}"),
        }
    }

    pub fn launches(&mut self) -> Vec<FleetLaunch> {
        launches(self.run())
    }

    /// What it asks for now, as "2 spot m5.large, 1 on-demand c5.xlarge".
    pub fn order(&mut self) -> String {
        described(&self.launches())
    }

    /// Launches that many of the request's instances, and does not say so.
    pub fn launch(&mut self, launch: &FleetLaunch, count: u32) -> FleetReply {
        let (selection, mut reply) = (&launch.request.selection, FleetReply::default());
        for _ in 0..count {
            let (id, name) = (format!("i-{}", self.instances.len() + 1), selection.planned_type().to_owned());
            reply.instances.insert(id.clone(), name.clone());
            let mut instance =
                TaggedInstance::new(id, name, selection.zone.clone(), selection.market, Life::Started);
            instance.tags = launch.request.tags.clone();
            self.instances.push(instance);
        }
        reply
    }

    /// Launches that many, and names the error for each type of the request if that is not all.
    pub fn reply(&mut self, launch: &FleetLaunch, count: u32, code: &str) {
        let mut reply = self.launch(launch, count);
        if count < launch.request.count {
            let error = |name: &String| FleetError::new(code.into(), "no".into(), Some(name.clone()));
            reply.errors = launch.request.selection.types.iter().map(error).collect();
        }
        self.rig.settle(Outcome::Launched { launch: Box::new(launch.clone()), result: Ok(reply) });
    }

    /// A new leader, which knows only what was saved.
    pub fn restart(&mut self) {
        self.rig.engine = Engine::new(serde_json::from_str::<Memory>(&self.saved).unwrap());
    }

    pub fn attach(&mut self, id: &str) {
        let launched = self.instances.iter_mut().find(|instance| instance.id == id).unwrap();
        launched.tags.clear();
        let group = self.rig.world.cloud("main");
        group.instances.push(Instance {
            id: id.to_owned(),
            zone: launched.zone.clone(),
            instance_type: launched.instance_type.clone(),
            state: Lifecycle::Live,
            weight: 1,
            protected: true,
            outdated: false,
        });
        group.desired += 1;
    }

    /// The instance's Node comes, Ready and as it was expected.
    pub fn register(&mut self, id: &str) {
        let launched = self.instances.iter().find(|instance| instance.id == id).unwrap();
        let (fleet, now) = (self.rig.step_unsaved().plans.fleet, self.rig.world.now);
        let assortment = fleet.groups[0].assortment().unwrap();
        let offering = assortment.find(&launched.instance_type, &launched.zone, launched.market).unwrap();
        let expected = Node::clone(&offering.shape().slot.named(id).node);
        let node = Node { instance: Some(id.to_owned()), created: now, ready_changed: now, ..expected };
        self.rig.world.cluster.nodes.insert(id.into(), Arc::new(node));
    }

    /// A Ready node in the zone `a` that AWS has added by itself. Returns its name.
    pub fn add_node(&mut self, instance_type: &str, market: Market) -> String {
        self.run();
        let id = format!("i-{}", self.instances.len() + 1);
        self.instances.push(TaggedInstance::new(
            id.clone(),
            instance_type.into(),
            "a".into(),
            market,
            Life::Started,
        ));
        self.register(&id);
        self.attach(&id);
        id
    }
}

pub fn launches(effects: Vec<Effect>) -> Vec<FleetLaunch> {
    let launches = effects.into_iter().filter_map(|effect| match effect {
        Effect::Launch(launch) => Some(*launch),
        _ => None,
    });
    launches.collect()
}

pub fn described(launches: &[FleetLaunch]) -> String {
    let mut counts = std::collections::BTreeMap::new();
    for FleetLaunch { request, .. } in launches {
        let machine = format!("{} {}", request.selection.market.as_str(), request.selection.planned_type());
        *counts.entry(machine).or_insert(0) += request.count;
    }
    Vec::from_iter(counts.iter().map(|(machine, count)| format!("{count} {machine}"))).join(", ")
}
