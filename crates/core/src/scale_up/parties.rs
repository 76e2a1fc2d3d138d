//! Keeps pods on the new nodes that an earlier plan has put them on.
//!
//! A tight packing is not found again once some of its pods have been bound, and the scheduler can be told
//! of a plan only if that stays the same.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::classes::Class;
use super::placement::Planner;
use crate::cluster::{Name, Pod, Resources};
use crate::fit::Probe;
use crate::fleet::Member;
use crate::offering::Offering;

/// The waiting pods that a plan has put on one new node.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Party {
    /// The NodeGroup.
    pub group: String,
    pub zone: String,
    /// In a fleet.
    pub instance_type: Option<String>,
    /// Once AWS has launched it.
    pub instance: Option<String>,
    /// Once it has registered.
    pub node: Option<Name>,
    pub pods: Vec<Arc<Pod>>,
    /// What is left on the node with all of them there.
    pub free: Resources,
}

/// A node that has just started, is on its way, or is only planned.
#[derive(Clone, Copy)]
pub(super) struct Newcomer<'a> {
    pub group: usize,
    pub zone: &'a str,
    pub offering: Option<&'a Offering>,
    pub member: Option<&'a Member>,
}

/// By a pod's UID, the slot that it is to keep.
pub(super) type Seats<'p> = HashMap<&'p Name, usize>;

/// How well a node that no party has yet stands for the one that a party was planned on.
#[derive(Clone, Copy)]
enum Match {
    TypeAndZone,
    Type,
    /// AWS has launched one of the alternatives.
    Room,
}

impl<'a> Planner<'a> {
    /// A pod that is in no party keeps the node that we have nominated, as after a change of leader.
    pub fn seats(&self) -> Seats<'a> {
        let mut seats = Seats::new();
        for pod in self.demand.pending.iter().filter(|pod| pod.is_nominated_by_us) {
            let slot = pod.nominated_node.as_deref().and_then(|node| self.board.find(node));
            seats.extend(slot.map(|slot| (&pod.uid, slot)));
        }
        for (party, slot) in self.match_parties() {
            seats.extend(party.pods.iter().map(|pod| (&pod.uid, slot)));
        }
        seats
    }

    fn match_parties(&self) -> Vec<(&'a Party, usize)> {
        let members = self.newcomers.iter().filter_map(|(slot, new)| Some((&new.member?.instance.id, *slot)));
        let by_instance: HashMap<&String, usize> = members.collect();
        let (mut matched, mut unmatched) = (Vec::new(), Vec::new());
        for party in &self.demand.parties {
            match party.instance.as_ref().and_then(|id| by_instance.get(id)) {
                Some(slot) => matched.push((party, *slot)),
                None => unmatched.push(party),
            }
        }
        let mut free = self.newcomers.clone();
        free.retain(|slot, _| !self.board.slots()[*slot].has_workloads());
        for (_, slot) in &matched {
            free.remove(slot);
        }
        for wanted in [Match::TypeAndZone, Match::Type, Match::Room] {
            unmatched.retain(|party| {
                let Some(slot) = self.stand_in(party, &free, wanted) else { return true };
                free.remove(&slot);
                matched.push((*party, slot));
                false
            });
        }
        matched
    }

    fn stand_in(&self, party: &Party, free: &BTreeMap<usize, Newcomer<'a>>, wanted: Match) -> Option<usize> {
        let mut of_group = free.iter().filter(|(_, new)| self.fleet.groups[new.group].name == party.group);
        let has_type =
            |new: &Newcomer<'_>| new.offering.map(Offering::instance_type) == party.instance_type.as_deref();
        let found = match wanted {
            Match::TypeAndZone => of_group.find(|(_, new)| new.zone == party.zone && has_type(new)),
            Match::Type => of_group.find(|(_, new)| has_type(new)),
            Match::Room => {
                let requests = Pod::total_requests(&party.pods);
                let room = |slot: usize| &self.board.slots()[slot];
                let roomy = of_group.filter(|(slot, _)| room(**slot).shortage(&requests).is_none());
                roomy.min_by_key(|(slot, new)| (new.zone != party.zone, room(**slot).free.weight()))
            }
        };
        found.map(|(slot, _)| *slot)
    }

    /// Puts each pod of the class that has a seat on it, if it still fits there.
    pub fn keep_seats(&mut self, class: &mut Class, seats: &Seats<'_>) {
        if !class.pods.iter().any(|pod| seats.contains_key(&pod.uid)) {
            return;
        }
        let mut probe = Probe::new(&self.board, &class.sample);
        loop {
            let before = class.pods.len();
            for pod in std::mem::take(&mut class.pods) {
                let seat = seats.get(&pod.uid).map(|slot| (*slot, &self.board.slots()[*slot]));
                match seat {
                    Some((at, slot)) if !class.avoids_node(&slot.node.name) && probe.fits(slot) => {
                        self.put(pod, &mut probe, at);
                    }
                    Some(_) | None => class.pods.push(pod),
                }
            }
            if class.pods.len() == before || !probe.may_change_its_mind() {
                return;
            }
        }
    }

    pub fn note_parties(&mut self) {
        for (slot, pods) in std::mem::take(&mut self.guests) {
            let Some(Newcomer { group, zone, offering, member }) = self.newcomers.get(&slot) else {
                continue;
            };
            self.plan.parties.push(Party {
                group: self.fleet.groups[*group].name.clone(),
                zone: (*zone).to_owned(),
                instance_type: offering.map(|offering| offering.instance_type().to_owned()),
                instance: member.map(|member| member.instance.id.clone()),
                node: member.and_then(|member| Some(member.node.as_ref()?.name.clone())),
                pods,
                free: self.board.slots()[slot].free.clone(),
            });
        }
    }
}
