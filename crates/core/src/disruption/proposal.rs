//! A move that has been played out on the board and not begun.

use std::collections::BTreeMap;
use std::fmt;

use super::scene::{Landing, Scene};
use super::{Allowance, Move, Replacement};
use crate::capacity::Offer;
use crate::cluster::Name;
use crate::drain::Cause;
use crate::price::Price;
use crate::scale_up::describe_machines;
use crate::text::{count, list};
use crate::time::Timestamp;

/// Where a pod is to land, in terms that outlast a board.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Node(Name),
    /// By its place among the move's replacements.
    Replacement(usize),
}

/// By a pod's UID.
pub(super) type Targets = BTreeMap<Name, Target>;

pub(super) fn targets(scene: &Scene<'_>, landings: &[Landing], replacements: &[usize]) -> Targets {
    let target = |slot: usize| match replacements.iter().position(|replacement| *replacement == slot) {
        Some(index) => Target::Replacement(index),
        None => Target::Node(scene.node(slot).name.clone()),
    };
    landings.iter().map(|landing| (landing.pod.uid.clone(), target(landing.slot))).collect()
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Proposal {
    pub cause: Cause,
    pub nodes: Vec<Name>,
    /// The NodeGroup of each new node.
    pub replacements: Vec<String>,
    pub evictions: usize,
    /// Less than nothing where the new nodes cost more.
    pub saving: Price,
    /// What is wrong with the nodes, if it is not their price.
    pub why: Option<String>,
    /// The empty nodes that it takes in place of new ones, and that would otherwise go.
    pub(crate) kept: Vec<Name>,
    /// The place in the fleet of each node's group, and the node's instance.
    pub(super) instances: Vec<(usize, String)>,
    pub(super) purchases: Vec<Replacement>,
    pub(super) targets: Targets,
    pub(super) is_trial: bool,
    /// The saving less what its evictions and purchases cost.
    pub(super) gain: f64,
}

impl Proposal {
    /// Whether a budget allows none of its kind now.
    pub(crate) fn is_frozen(&self, allowance: &Allowance) -> bool {
        self.instances.iter().any(|(group, _)| allowance.is_frozen(*group, self.cause))
    }

    /// `bought` has each new node with its slot.
    pub(super) fn new(
        scene: &Scene<'_>,
        cause: Cause,
        sources: &[usize],
        bought: &[(Offer<'_>, usize)],
        landings: &[Landing],
    ) -> Proposal {
        let fleet = scene.inputs.fleet;
        let sites: Vec<_> = sources.iter().filter_map(|slot| scene.sites.get(slot)).collect();
        let before: Price = sites.iter().map(|site| fleet.tariff(site.group).of_member(site.member)).sum();
        let price = |offer: &Offer<'_>| match offer.offering {
            Some(offering) => offering.price(),
            None => fleet.tariff(&fleet.groups[offer.group]).of_next_in(&offer.shape.zone),
        };
        let purchase = |(offer, slot): &(Offer<'_>, usize)| {
            let (group, now) = (&fleet.groups[offer.group], scene.inputs.judge.now);
            // The saving holds only up to the price that the search has reckoned with.
            let select = |offering| {
                group.selection(
                    offering,
                    &scene.board.slots()[*slot].pods,
                    group.dearest_for(offering, now),
                    now,
                )
            };
            Replacement {
                auto_scaling_group: group.cloud.name.clone(),
                zone: offer.shape.zone.clone(),
                instance: None,
                selection: offer.offering.map(select),
            }
        };
        let (offers, slots): (Vec<_>, Vec<_>) = bought.iter().copied().unzip();
        Proposal {
            cause,
            nodes: sites.iter().map(|site| site.node.name.clone()).collect(),
            replacements: offers.iter().map(|offer| fleet.groups[offer.group].name.clone()).collect(),
            evictions: landings.len(),
            saving: before.minus(offers.iter().map(price).sum()),
            why: None,
            kept: Vec::new(),
            instances: sites.iter().map(|site| (site.index, site.member.instance.id.clone())).collect(),
            purchases: bought.iter().map(purchase).collect(),
            targets: targets(scene, landings, &slots),
            is_trial: false,
            gain: 0.0,
        }
    }

    pub(super) fn record(&self, width: u32, now: Timestamp) -> Move {
        Move {
            id: self.nodes.first().map(ToString::to_string).unwrap_or_default(),
            cause: self.cause,
            summary: self.to_string(),
            since: now,
            nodes: self.instances.iter().map(|(_, id)| id.clone()).collect(),
            replacements: self.purchases.clone(),
            width,
            is_trial: self.is_trial,
            began: None,
            workloads: BTreeMap::new(),
            stopped: None,
        }
    }
}

/// "replace a and b by 1 node of small, moving 3 pods, to save 1.440 an hour".
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut by_group: BTreeMap<&str, Vec<&Replacement>> = BTreeMap::new();
        for (group, purchase) in self.replacements.iter().zip(&self.purchases) {
            by_group.entry(group).or_default().push(purchase);
        }
        let describe = |(group, purchases): (&str, Vec<&Replacement>)| {
            let selections: Vec<_> = purchases.iter().filter_map(|new| new.selection.as_ref()).collect();
            if selections.is_empty() {
                format!("{} of {group}", count(purchases.len(), "node"))
            } else {
                format!("{} of {group}", describe_machines(selections, 3))
            }
        };
        let new: Vec<String> = by_group.into_iter().map(describe).collect();
        if new.is_empty() {
            write!(f, "remove {}", list(&self.nodes, 4))?;
        } else {
            write!(f, "replace {} by {}", list(&self.nodes, 4), new.join(" and "))?;
        }
        write!(f, ", moving {}, ", count(self.evictions, "pod"))?;
        match &self.why {
            Some(why) => write!(f, "because {why}"),
            None => write!(f, "to save {}", self.saving),
        }
    }
}
