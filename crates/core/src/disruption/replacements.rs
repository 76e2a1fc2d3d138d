//! Sees a move's new nodes from the request to being Ready and proven.

use std::collections::{HashMap, HashSet};

use super::{Inputs, Move, Purchase, Replacement};
use crate::canary;
use crate::cloud::Selection;
use crate::cluster::{Name, Node};
use crate::fit::admits;
use crate::fleet::{Group, Member, Proof, Shape, Stage};
use crate::offering::Order;
use crate::time::{Wake, after, show};

pub(super) enum Delivery {
    Complete,
    /// With what is waited for.
    Awaited(String),
    Failed(String),
}

/// Shares the groups' new instances, and those that they still owe, among the moves.
pub(super) struct Deliveries<'a> {
    inputs: Inputs<'a>,
    claimed: HashSet<String>,
    /// By NodeGroup, how many nodes the moves so far are waiting for.
    awaited: HashMap<&'a str, u32>,
    /// What they are waiting for in fleets, and has been ordered.
    ordered: Vec<(&'a str, Selection)>,
    pub purchases: Vec<Purchase>,
}

pub(super) fn group_of<'a>(inputs: Inputs<'a>, replacement: &Replacement) -> Option<(usize, &'a Group)> {
    inputs
        .fleet
        .groups
        .iter()
        .enumerate()
        .find(|(_, group)| group.cloud.name == replacement.auto_scaling_group)
}

pub(super) fn member_of<'a>(group: &'a Group, replacement: &Replacement) -> Option<&'a Member> {
    group.members.iter().find(|member| Some(&member.instance.id) == replacement.instance.as_ref())
}

pub(super) fn shape_of<'a>(group: &'a Group, replacement: &Replacement) -> Option<&'a Shape> {
    match (member_of(group, replacement), &replacement.selection) {
        (Some(member), _) => group.shape_of(member),
        (None, Some(selection)) => Some(group.offering_for(selection)?.shape()),
        (None, None) => group.shape_in(&replacement.zone),
    }
}

fn is_selected(member: &Member, selection: &Selection) -> bool {
    member.instance.zone == selection.zone
        && member.sighting.market == Some(selection.market)
        && selection.types.contains(&member.instance.instance_type)
}

impl<'a> Deliveries<'a> {
    pub fn new<'m>(inputs: Inputs<'a>, moves: impl Iterator<Item = &'m Move>) -> Deliveries<'a> {
        let claimed =
            moves.flat_map(|under_way| &under_way.replacements).filter_map(|new| new.instance.clone());
        Deliveries {
            inputs,
            claimed: claimed.collect(),
            awaited: HashMap::new(),
            ordered: Vec::new(),
            purchases: Vec::new(),
        }
    }

    /// Notes in the move which instances are its own, and asks for those that are not on their way. `nodes`
    /// are the ones that it replaces.
    pub fn review(&mut self, under_way: &mut Move, nodes: &[Name], wake: &mut Wake) -> Delivery {
        let (asked_before, mut awaited) = (self.purchases.len(), None);
        for replacement in &mut under_way.replacements {
            let Some((_, group)) = group_of(self.inputs, replacement) else {
                return Delivery::Failed(format!("the group {} has gone", replacement.auto_scaling_group));
            };
            if replacement.instance.is_none() {
                let is_new = |member: &&Member| {
                    member.sighting.arrived_at >= Some(under_way.since)
                        && !self.claimed.contains(&member.instance.id)
                        && replacement
                            .selection
                            .as_ref()
                            .is_none_or(|selection| is_selected(member, selection))
                };
                let new = group
                    .members
                    .iter()
                    .filter(is_new)
                    .min_by_key(|member| member.instance.zone != replacement.zone);
                replacement.instance = new.map(|member| member.instance.id.clone());
                self.claimed.extend(replacement.instance.clone());
            }
            let delivery = match (&replacement.instance, member_of(group, replacement)) {
                (None, _) => self.ask_for(group, replacement, nodes),
                (Some(id), None) => Delivery::Failed(format!("the new instance {id} has gone")),
                (Some(_), Some(member)) => self.inspect(group, member),
            };
            match delivery {
                Delivery::Complete => {}
                Delivery::Awaited(what) => awaited = Some(what),
                failed @ Delivery::Failed(_) => {
                    self.purchases.truncate(asked_before);
                    return failed;
                }
            }
        }
        let limit = self.inputs.fleet.settings.scale_up.max_node_provision_time;
        match awaited {
            None => Delivery::Complete,
            Some(what) if wake.reached(after(under_way.since, limit), self.inputs.judge.now) => {
                self.purchases.truncate(asked_before);
                Delivery::Failed(format!("it has waited {} for {what}", show(limit)))
            }
            Some(what) => Delivery::Awaited(what),
        }
    }

    fn ask_for(&mut self, group: &'a Group, replacement: &Replacement, nodes: &[Name]) -> Delivery {
        let awaited = Delivery::Awaited(format!("AWS to launch a node of {}", group.name));
        if replacement.selection.is_some() != group.is_fleet() {
            return Delivery::Failed(format!("the fleet of {} has been turned on or off", group.name));
        }
        if self.is_on_its_way(group, replacement) {
            return awaited;
        }
        if let Some(why) = &group.no_growth {
            return Delivery::Failed(format!("{} does not grow: {why}", group.name));
        }
        let for_pods = self.inputs.up.growth.get(&group.name).map_or(0, |growth| growth.now().len());
        let for_moves = self.purchases.iter().filter(|purchase| purchase.group == group.name).count();
        if group.dry_run || for_moves + for_pods >= group.room() as usize {
            return Delivery::Failed(format!("{} has no room for another node", group.name));
        }
        if let Some(selection) = &replacement.selection {
            // A new leader has yet to read the catalogue.
            if group.assortment().is_none() {
                return awaited;
            }
            let Some(offering) = group.offering_for(selection) else {
                return Delivery::Failed(format!(
                    "{} no longer launches {}",
                    group.name,
                    selection.planned_type()
                ));
            };
            if let Some(shortage) = group.shortage_of(offering, self.inputs.judge.now) {
                return Delivery::Failed(format!(
                    "AWS has not launched {}: {}",
                    shortage.scope, shortage.reason
                ));
            }
        }
        self.purchases.push(Purchase {
            group: group.name.clone(),
            zone: replacement.zone.clone(),
            selection: replacement.selection.clone(),
            replaces: nodes.to_vec(),
        });
        awaited
    }

    /// Takes one of the nodes that the group has asked for, if there is one that no other move has taken.
    fn is_on_its_way(&mut self, group: &'a Group, replacement: &Replacement) -> bool {
        let Some(selection) = &replacement.selection else {
            let awaited = self.awaited.entry(&group.name).or_default();
            *awaited += 1;
            return *awaited <= group.unlaunched;
        };
        let orders = group.memory.orders.iter().filter(|order| order.request.selection == *selection);
        let taken =
            self.ordered.iter().filter(|(name, other)| *name == group.name && other == selection).count();
        let is_ordered = orders.map(Order::outstanding).sum::<u32>() as usize > taken;
        if is_ordered {
            self.ordered.push((&group.name, selection.clone()));
        }
        is_ordered
    }

    fn inspect(&self, group: &Group, member: &Member) -> Delivery {
        let id = &member.instance.id;
        let node = match (&member.node, member.stage) {
            (None, Stage::Starting) => return Delivery::Awaited(format!("the instance {id} to register")),
            (None, _) => return Delivery::Failed(format!("the new instance {id} has not registered")),
            (Some(node), _) => node,
        };
        let failed = |what: &str| Delivery::Failed(format!("the new node {} {what}", node.name));
        if group.proof(node) == Proof::Failed {
            return failed("has failed its canary");
        }
        if let Some(lack) = &member.sighting.failed_start {
            return failed(&format!("has not started ({lack})"));
        }
        if group.memory.doomed.contains_key(id) {
            return failed("is being taken back by AWS");
        }
        match member.stage {
            Stage::Starting => Delivery::Awaited(format!("{} to start", node.name)),
            Stage::Unready | Stage::Lost => failed("is not ready"),
            Stage::Draining | Stage::Retiring => failed("is being removed"),
            Stage::Ready => match self.awaited_canary(group, node) {
                Some(canary) => {
                    Delivery::Awaited(format!("the Canary {canary} to find {} healthy", node.name))
                }
                None => Delivery::Complete,
            },
        }
    }

    /// Of the group's own Canary, and of every other that runs on the node.
    fn awaited_canary(&self, group: &Group, node: &Node) -> Option<String> {
        let canaries = self.inputs.judge.config.canaries.iter();
        let running = canaries.filter(|(_, object)| admits(&canary::needs(&object.spec), node).is_ok());
        let is_healthy = |name: &str| {
            node.conditions.get(&canary::condition_type(name)).is_some_and(|verdict| verdict.holds)
        };
        running.map(|(name, _)| name).chain(&group.spec.canary).find(|name| !is_healthy(name)).cloned()
    }
}
