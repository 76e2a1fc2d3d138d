//! What a NodeGroup with a `fleet` can launch: each instance type in each zone and market.
//!
//! AWS's [`Catalogue`] and the group's requirements give an [`Assortment`] of some thousand offerings. A
//! plan sees only the shortlist of those that no other beats for its pods.

mod assortment;
mod distinctions;
pub mod labels;
mod mould;
mod order;
mod shortage;
mod shortlist;

pub use assortment::{Assortment, Offering};
pub(crate) use assortment::{Basis, Size};
pub(crate) use distinctions::Distinctions;
pub(crate) use mould::Mould;
pub(crate) use order::with_launches;
pub use order::{Order, Unattached};
pub use shortage::{Scope, Shortage};
pub(crate) use shortage::{Setbacks, quota_class};

use std::fmt;
use std::sync::Arc;

use crate::cloud::{Catalogue, Market, Selection};
use crate::cluster::Node;
use crate::fleet::{Group, Member, Shape};
use crate::price::labelled_market;
use crate::time::Timestamp;

/// A fleet's node goes to an emptier zone if it costs at most this many times as much there.
pub(crate) const ZONE_PREMIUM: f64 = 1.02;

/// What is known of a fleet's offerings. It is never saved, and so is equal to any other.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Stock {
    pub catalogue: Option<Arc<Catalogue>>,
    /// A digest of what the catalogue was read for, and when it was.
    pub(crate) read: Option<(String, Timestamp)>,
    /// Why the latest reading has failed.
    pub(crate) error: Option<String>,
    /// Why AWS will not list what has been launched, which could then never be attached.
    pub(crate) listing_error: Option<String>,
    pub(crate) assortment: Option<Arc<Assortment>>,
}

impl PartialEq for Stock {
    fn eq(&self, _: &Stock) -> bool {
        true
    }
}

impl fmt::Debug for Stock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stock").finish_non_exhaustive()
    }
}

impl Group {
    pub fn is_fleet(&self) -> bool {
        self.spec.fleet.is_some()
    }

    /// `None` if it is no fleet, or until AWS has said what there is.
    pub fn assortment(&self) -> Option<&Assortment> {
        self.memory.stock.assortment.as_deref()
    }

    pub fn offering_of(&self, member: &Member) -> Option<&Offering> {
        let (assortment, instance) = (self.assortment()?, &member.instance);
        let market = self.market_of(member).unwrap_or(Market::OnDemand);
        assortment.find(&instance.instance_type, &instance.zone, market)
    }

    /// What the member's node is expected to be like.
    pub fn shape_of(&self, member: &Member) -> Option<&Shape> {
        self.offering_of(member).map(Offering::shape).or_else(|| self.shape_in(&member.instance.zone))
    }

    /// The one that was planned.
    pub fn offering_for(&self, selection: &Selection) -> Option<&Offering> {
        self.assortment()?.find(selection.planned_type(), &selection.zone, selection.market)
    }

    /// The one that has this shape.
    pub(crate) fn offering_with(&self, shape: &Shape) -> Option<&Offering> {
        let node = &shape.slot.node;
        self.assortment()?.find(node.label(labels::INSTANCE_TYPE)?, &shape.zone, labelled_market(node)?)
    }

    /// One for each node that has been ordered and has no instance yet.
    pub(crate) fn ordered(&self) -> impl Iterator<Item = &Offering> {
        self.memory.orders.iter().flat_map(|order| {
            let offering = self.offering_for(&order.request.selection);
            std::iter::repeat_n(offering, order.outstanding() as usize).flatten()
        })
    }

    /// The shape of each node that is on its way and has no Node yet.
    pub(crate) fn coming_shapes(&self) -> impl Iterator<Item = &Shape> {
        let unregistered = self.members.iter().filter(|member| member.node.is_none());
        unregistered.filter_map(|member| self.shape_of(member)).chain(self.unlaunched_shapes())
    }

    pub(crate) fn unlaunched_shapes(&self) -> impl Iterator<Item = &Shape> {
        let of_the_template = self.shapes.first().into_iter().cycle();
        self.ordered().map(Offering::shape).chain(of_the_template).take(self.unlaunched as usize)
    }

    /// The labels of its instance's type, zone and market that the node lacks or has wrong.
    pub(crate) fn missing_labels(&self, member: &Member, node: &Node) -> Vec<(&'static str, String)> {
        let (Some(catalogue), Some(market)) = (&self.memory.stock.catalogue, member.sighting.market) else {
            return Vec::new();
        };
        // A template may give every node the label of one market.
        let mut missing: Vec<_> =
            labels::of_market(market).map(|(key, value)| (key, value.to_owned())).into();
        missing.retain(|(key, value)| node.label(key) != Some(value));
        // All are set in one write, so one stands for the rest.
        if missing.is_empty() && node.label(labels::FAMILY).is_some() {
            return missing;
        }
        let model = catalogue.model(&member.instance.instance_type);
        let of_type =
            labels::OF_THE_TYPE.into_iter().filter_map(|key| Some((key, model?.labels.get(key)?.clone())));
        let zone_id = catalogue.subnets.get(&member.instance.zone).and_then(|subnet| subnet.zone_id.clone());
        let known = of_type.chain(zone_id.map(|id| (labels::ZONE_ID, id)));
        missing.extend(known.filter(|(key, _)| node.label(key).is_none()));
        missing
    }

    /// AWS could not remove such an instance from the group, so no drain of it may begin.
    pub fn is_unattached(&self, instance: &str) -> bool {
        self.memory.unattached.contains_key(instance)
    }
}
