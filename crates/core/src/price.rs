//! What a group's nodes cost, and where each figure comes from.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cloud::{InstanceType, Market};
use crate::cluster::{Node, Resources};
use crate::fleet::shape::modelled_price;
use crate::fleet::{Fleet, Group, Member};
use crate::offering::Offering;
use crate::scale_up::Growth;
use crate::spec::Pricing;
use crate::time::Timestamp;

/// A Spot price that is not known is taken to be this share of the on-demand price.
const SPOT_SHARE: f64 = 0.4;
/// A group that may launch more types than this is priced by the first of them.
const MAX_TYPES: usize = 50;

const MARKET_LABELS: [&str; 4] = [
    "eks.amazonaws.com/capacityType",
    "karpenter.sh/capacity-type",
    "node.kubernetes.io/lifecycle",
    "lifecycle",
];

/// From the surest to the least sure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Basis {
    /// By `pricePerHour` or `pricing`.
    #[default]
    Given,
    /// By AWS.
    Listed,
    Modelled,
}

impl Basis {
    pub fn as_str(self) -> &'static str {
        match self {
            Basis::Given => "given",
            Basis::Listed => "listed",
            Basis::Modelled => "modelled",
        }
    }
}

/// A sum is only as sure as the least sure of its parts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Price {
    /// In USD.
    pub per_hour: f64,
    pub basis: Basis,
}

impl Price {
    fn new(per_hour: f64, basis: Basis) -> Price {
        Price { per_hour, basis }
    }

    pub fn is_modelled(self) -> bool {
        self.basis == Basis::Modelled
    }

    pub fn times(self, factor: f64) -> Price {
        Price::new(self.per_hour * factor, self.basis)
    }

    pub fn plus(self, other: Price) -> Price {
        Price::new(self.per_hour + other.per_hour, self.basis.max(other.basis))
    }

    pub fn minus(self, other: Price) -> Price {
        self.plus(other.times(-1.0))
    }
}

impl std::iter::Sum for Price {
    fn sum<I: Iterator<Item = Price>>(prices: I) -> Price {
        prices.fold(Price::default(), Price::plus)
    }
}

/// "0.096 an hour", or "0.098 an hour (modelled)".
impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remark = if self.is_modelled() { " (modelled)" } else { "" };
        write!(f, "{:.3} an hour{remark}", self.per_hour)
    }
}

/// AWS's prices in one market, as a group's memory keeps them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PriceList {
    pub read_at: Timestamp,
    /// By instance type and then by zone. A price for all zones is under the empty name. A type for which
    /// AWS had no price has no zones.
    pub by_type: BTreeMap<String, BTreeMap<String, f64>>,
}

impl PriceList {
    fn get(&self, instance_type: &str, zone: &str) -> Option<f64> {
        let by_zone = self.by_type.get(instance_type)?;
        by_zone.get(zone).or(by_zone.get("")).copied()
    }
}

/// What the node's own labels say.
pub(crate) fn labelled_market(node: &Node) -> Option<Market> {
    let word = MARKET_LABELS.iter().find_map(|key| node.label(key))?;
    match word.to_lowercase().replace(['-', '_'], "").as_str() {
        "spot" | "ec2spot" => Some(Market::Spot),
        "ondemand" | "normal" => Some(Market::OnDemand),
        _ => None,
    }
}

impl Group {
    /// EC2 has the last word. The group's own market says only what it buys now.
    pub fn market_of(&self, member: &Member) -> Option<Market> {
        (member.sighting.market)
            .or_else(|| labelled_market(member.node.as_ref()?))
            .or_else(|| self.cloud.launch.as_ref().ok().filter(|_| !self.is_fleet())?.market)
    }

    /// The types that its next node is priced by.
    pub(crate) fn priced_types(&self) -> &[InstanceType] {
        let types = self.cloud.launch.as_ref().map_or(&[][..], |launch| &launch.types);
        &types[..types.len().min(MAX_TYPES)]
    }

    /// How likely its next node is to be on demand, from 0 to 1.
    fn on_demand_share(&self) -> f64 {
        let Ok(launch) = &self.cloud.launch else { return 1.0 };
        match (launch.market, launch.mix) {
            (Some(Market::Spot), _) => 0.0,
            (None, Some(mix)) if self.units() >= mix.on_demand_base => {
                f64::from(mix.on_demand_percent) / 100.0
            }
            (Some(Market::OnDemand) | None, _) => 1.0,
        }
    }

    pub(crate) fn may_launch_spot(&self) -> bool {
        self.on_demand_share() < 1.0
    }
}

/// The prices of one group.
#[derive(Clone, Copy)]
pub struct Tariff<'a> {
    group: &'a Group,
    pricing: &'a Pricing,
}

impl Fleet {
    pub fn tariff<'a>(&'a self, group: &'a Group) -> Tariff<'a> {
        Tariff::new(group, &self.settings.pricing)
    }

    /// What all groups cost, with the nodes on their way in and out.
    pub fn cost(&self) -> Price {
        self.groups.iter().map(|group| self.tariff(group).total()).sum()
    }
}

impl<'a> Tariff<'a> {
    pub(crate) fn new(group: &'a Group, pricing: &'a Pricing) -> Tariff<'a> {
        Tariff { group, pricing }
    }

    /// A node whose market is not known counts as on demand.
    pub fn of_member(&self, member: &Member) -> Price {
        let market = self.group.market_of(member).unwrap_or(Market::OnDemand);
        let capacity = match self.group.offering_of(member) {
            Some(offering) => Some(&offering.size.capacity),
            None => member.node.as_ref().map(|node| &node.capacity),
        };
        self.of_machine(&member.instance.instance_type, &member.instance.zone, market, capacity)
    }

    /// AWS chooses among the group's types and markets, so this is their mean.
    pub fn of_next_in(&self, zone: &str) -> Price {
        let (types, share) = (self.group.priced_types(), self.group.on_demand_share());
        let mut sum = Price::default();
        for (market, weight) in [(Market::OnDemand, share), (Market::Spot, 1.0 - share)] {
            for machine in types.iter().filter(|_| weight > 0.0) {
                sum = sum.plus(self.of_machine(&machine.name, zone, market, None).times(weight));
            }
        }
        match types.len() {
            0 => self.of_machine("", zone, Market::OnDemand, None),
            count => sum.times(1.0 / count as f64),
        }
    }

    /// The mean over its zones.
    pub fn of_next(&self) -> Price {
        match &self.group.cloud.zones[..] {
            [] => self.of_next_in(""),
            zones => self.of_new(zones).times(1.0 / zones.len() as f64),
        }
    }

    /// Of one new node in each of these zones.
    pub fn of_new(&self, zones: &[String]) -> Price {
        zones.iter().map(|zone| self.of_next_in(zone)).sum()
    }

    /// Of the first `nodes` of those that a plan adds.
    pub fn of_growth(&self, growth: &Growth, nodes: usize) -> Price {
        if !self.group.is_fleet() {
            return self.of_new(&growth.zones[..nodes.min(growth.zones.len())]);
        }
        let selections = growth.selections.iter().take(nodes);
        selections.filter_map(|selection| self.group.offering_for(selection)).map(Offering::price).sum()
    }

    /// The most that its next node there can cost, whatever AWS chooses.
    pub fn of_dearest_in(&self, zone: &str) -> Price {
        let market = if self.group.on_demand_share() > 0.0 { Market::OnDemand } else { Market::Spot };
        let types = self.group.priced_types().iter();
        let prices = types.map(|machine| self.of_machine(&machine.name, zone, market, None));
        prices.max_by(|a, b| a.per_hour.total_cmp(&b.per_hour)).unwrap_or_else(|| self.of_next_in(zone))
    }

    /// Of its nodes, with those on their way in and out.
    pub fn total(&self) -> Price {
        let running: Price = self.group.members.iter().map(|member| self.of_member(member)).sum();
        let ordered: Price = self.group.ordered().map(Offering::price).sum();
        match self.group.unlaunched.saturating_sub(self.group.ordered().count() as u32) {
            0 => running.plus(ordered),
            others => running.plus(ordered).plus(self.of_next().times(others.into())),
        }
    }

    /// Whether a price of AWS's would be used.
    pub(crate) fn needs_listed(&self, instance_type: &str, market: Market) -> bool {
        self.group.spec.price_per_hour.is_none() && self.given(instance_type, market).is_none()
    }

    fn given(&self, instance_type: &str, market: Market) -> Option<f64> {
        match market {
            Market::OnDemand => self.pricing.on_demand.get(instance_type).copied(),
            Market::Spot => self.pricing.spot.get(instance_type).copied(),
        }
    }

    fn known(&self, instance_type: &str, zone: &str, market: Market) -> Option<Price> {
        if let Some(price) = self.given(instance_type, market) {
            return Some(Price::new(price, Basis::Given));
        }
        let listed = self.group.memory.prices.get(&market)?.get(instance_type, zone)?;
        Some(Price::new(listed, Basis::Listed))
    }

    pub(crate) fn of_machine(
        &self,
        instance_type: &str,
        zone: &str,
        market: Market,
        seen: Option<&Resources>,
    ) -> Price {
        if let Some(price) = self.group.spec.price_per_hour {
            return Price::new(price, Basis::Given);
        }
        let on_demand = || {
            let known = self.known(instance_type, zone, Market::OnDemand);
            known.unwrap_or_else(|| Price::new(self.model(instance_type, seen), Basis::Modelled))
        };
        let price = match market {
            Market::OnDemand => on_demand().times(1.0 - self.pricing.discount_percent / 100.0),
            Market::Spot => (self.known(instance_type, zone, Market::Spot))
                .unwrap_or_else(|| Price::new(on_demand().per_hour * SPOT_SHARE, Basis::Modelled)),
        };
        Price::new(price.per_hour + self.pricing.per_node_hour, price.basis)
    }

    /// `seen` is the capacity of a node whose type the group may no longer launch.
    fn model(&self, instance_type: &str, seen: Option<&Resources>) -> f64 {
        let mut types = self.group.cloud.launch.iter().flat_map(|launch| &launch.types);
        if let Some(machine) = types.find(|machine| machine.name == instance_type) {
            return modelled_price(&Resources {
                cpu: machine.vcpus * 1000,
                memory: machine.memory_mib << 20,
                extended: machine.accelerators.clone(),
                ..Resources::default()
            });
        }
        let shape = self.group.shapes.first().map(|shape| &shape.slot.node.capacity);
        let Some(mut capacity) = seen.or(shape).cloned() else { return 0.0 };
        capacity.extended.retain(|name, _| crate::cluster::accelerator_family(name).is_some());
        modelled_price(&capacity)
    }
}
