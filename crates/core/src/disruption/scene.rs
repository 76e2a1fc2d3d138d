//! The board on which moves are played out, with all else that is under way already on it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::neighbourhood::Neighbourhood;
use super::renew::Due;
use super::repack::repack;
use super::{Inputs, workloads};
use crate::capacity::{Offer, Spare};
use crate::cluster::{Name, Node, Pod};
use crate::drain::{Blocker, Cause, Fate, Rules};
use crate::fit::{Board, Probe};
use crate::fleet::{Group, Member, Shape, Stage, taints};
use crate::scale_down::Remark;
use crate::scale_up::{Quota, offers};
use crate::taint::{Taint, TaintEffect};
use crate::text::digest;

/// The search for new places for the pods of one move takes this many steps.
const RESEAT_STEPS: usize = 2000;

/// A node of a group.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    /// Its group's place in the fleet.
    pub index: usize,
    pub group: &'a Group,
    pub member: &'a Member,
    pub node: &'a Arc<Node>,
}

impl Group {
    /// In a group with headroom, the fence's taint marks the nodes that are retiring.
    pub(super) fn takes_fences(&self) -> bool {
        self.is_live() && self.spec.headroom.is_none()
    }
}

pub(super) fn sites<'a>(inputs: Inputs<'a>) -> impl Iterator<Item = Site<'a>> {
    let groups = inputs.fleet.groups.iter().enumerate();
    groups.flat_map(|(index, group)| {
        group.nodes().map(move |(member, node)| Site { index, group, member, node })
    })
}

#[derive(Clone, Debug)]
pub(super) struct Landing {
    pub pod: Arc<Pod>,
    pub slot: usize,
}

/// Why a node cannot be emptied now.
pub(super) enum Hindrance {
    Pod(Arc<Pod>, Blocker),
    Rollout(Arc<Pod>),
    Barred(Arc<Pod>, String),
}

impl Hindrance {
    /// Whether it is likely to pass by itself.
    pub fn is_passing(&self) -> bool {
        matches!(self, Hindrance::Pod(_, Blocker::Budget(_)) | Hindrance::Rollout(_))
    }

    pub fn remark(&self) -> Remark {
        match self {
            Hindrance::Pod(pod, blocker) => {
                Remark::new("Blocked", format!("the pod {pod} keeps it: {blocker}"))
            }
            Hindrance::Rollout(pod) => {
                Remark::new("Rollout", format!("the pod {pod} is part of a rollout in progress"))
            }
            Hindrance::Barred(pod, why) => {
                Remark::new("Barred", format!("the pod {pod} is not moved for now: {why}"))
            }
        }
    }
}

pub(super) struct Scene<'a> {
    pub inputs: Inputs<'a>,
    pub rules: &'a Rules<'a>,
    pub board: Board<'a>,
    /// By slot.
    pub sites: HashMap<usize, Site<'a>>,
    /// The slots that may be given pods.
    pub open: HashSet<usize>,
    /// The slots that a move counts on, and that therefore stay.
    pub needed: HashSet<usize>,
    /// The slots that moves under way are to empty.
    moving: HashSet<usize>,
    by_instance: HashMap<&'a str, usize>,
    /// By group.
    pub spare: Vec<Spare>,
    pub quota: Quota,
    /// By group, the zones of the nodes that have been added to the board.
    bought: Vec<Vec<String>>,
    rollouts: HashSet<&'a Name>,
    /// By a controller's UID, or by a lodger key.
    bars: HashMap<&'a str, &'a str>,
}

impl<'a> Scene<'a> {
    /// With `shadow`, groups in dry run take part as if they were live.
    pub fn new(inputs: Inputs<'a>, rules: &'a Rules<'a>, shadow: bool) -> Scene<'a> {
        let (cluster, fleet) = (inputs.judge.cluster, inputs.fleet);
        let board = Board::new(cluster);
        let barred = fleet.groups.iter().flat_map(|group| &group.memory.barred);
        let barred = barred.filter(|(_, bar)| inputs.judge.now < bar.until);
        let mut scene = Scene {
            inputs,
            rules,
            sites: sites(inputs).filter_map(|site| Some((board.find(&site.node.name)?, site))).collect(),
            board,
            open: HashSet::new(),
            needed: HashSet::new(),
            moving: HashSet::new(),
            by_instance: HashMap::new(),
            spare: fleet.groups.iter().map(Spare::of).collect(),
            quota: offers::quota(cluster, fleet, shadow),
            bought: vec![Vec::new(); fleet.groups.len()],
            rollouts: workloads::rollouts(cluster),
            bars: barred.map(|(uid, bar)| (uid.as_str(), bar.reason.as_str())).collect(),
        };
        scene.by_instance =
            scene.sites.iter().map(|(slot, site)| (site.member.instance.id.as_str(), *slot)).collect();
        scene.open = (0..scene.board.slots().len()).filter(|slot| scene.is_in_service(*slot)).collect();
        scene.expect_waiting_pods();
        scene.expect_removals();
        scene
    }

    /// No pod is sent to a node that is `due` to be replaced or that a move is to empty.
    pub fn for_moves(inputs: Inputs<'a>, rules: &'a Rules<'a>, due: &[Due<'_>]) -> Scene<'a> {
        let mut scene = Scene::new(inputs, rules, false);
        scene.close_due(due);
        scene.close_moves();
        scene
    }

    pub fn close_due(&mut self, due: &[Due<'_>]) {
        for slot in due.iter().filter_map(|due| self.board.find(&due.site.node.name)) {
            self.open.remove(&slot);
        }
    }

    pub fn close_moves(&mut self) {
        for under_way in self.inputs.fleet.groups.iter().flat_map(|group| &group.memory.moves) {
            for slot in self.slots_of_instances(&under_way.nodes) {
                let site = self.sites[&slot];
                self.open.remove(&slot);
                self.moving.insert(slot);
                if site.member.stage != Stage::Draining {
                    self.spare[site.index].take(site.member.instance.weight);
                }
            }
            let new: Vec<String> =
                under_way.replacements.iter().filter_map(|new| new.instance.clone()).collect();
            self.needed.extend(self.slots_of_instances(&new));
        }
    }

    pub fn is_moving(&self, site: &Site<'_>) -> bool {
        self.slot_of(site).is_some_and(|slot| self.moving.contains(&slot))
    }

    /// Whether a move or a removal on the board empties its node.
    pub fn is_leaving(&self, member: &Member) -> bool {
        let slot = self.by_instance.get(member.instance.id.as_str());
        slot.is_some_and(|slot| {
            self.moving.contains(slot) || self.node(*slot).taint(taints::DRAINING).is_some()
        })
    }

    pub fn zones_bought_in(&self, group: usize) -> &[String] {
        &self.bought[group]
    }

    pub fn slots_of_instances(&self, ids: &[String]) -> Vec<usize> {
        ids.iter().filter_map(|id| self.by_instance.get(id.as_str())).copied().collect()
    }

    fn is_in_service(&self, slot: usize) -> bool {
        let node = &self.board.slots()[slot].node;
        let is_sound = |site: &Site<'_>| {
            site.member.stage == Stage::Ready
                && !site.group.memory.doomed.contains_key(&site.member.instance.id)
        };
        node.ready && !taints::is_departing(node) && self.sites.get(&slot).is_none_or(is_sound)
    }

    fn expect_waiting_pods(&mut self) {
        let Inputs { judge, up, demand, .. } = self.inputs;
        let expected =
            up.expected.iter().filter_map(|(uid, node)| Some((judge.cluster.pods.get(uid)?, node)));
        for (pod, node) in expected.chain(demand.nominated.iter().map(|(pod, node)| (pod, node))) {
            if let Some(slot) = self.board.find(node) {
                self.board.place(pod, slot);
                self.needed.insert(slot);
            }
        }
    }

    /// Plays the removals that are not moves on the board, so that no move counts on the same room.
    fn expect_removals(&mut self) {
        let down = self.inputs.down;
        let mut leaving = Vec::new();
        for (&slot, site) in &self.sites {
            let is_chosen = down.removals.iter().any(|removal| removal.node.name == site.node.name);
            let is_due = down.unneeded.contains_key(&site.member.instance.id);
            if is_chosen || is_due {
                self.spare[site.index].take(site.member.instance.weight);
            }
            let is_draining = site.member.stage == Stage::Draining && Cause::of(site.node).is_none();
            if is_chosen || is_draining || (is_due && !self.movers(slot).is_empty()) {
                leaving.push(slot);
            }
        }
        leaving.sort_unstable();
        self.open.retain(|slot| leaving.binary_search(slot).is_err());
        for slot in leaving {
            for pod in self.lift(&[slot]) {
                self.place_anywhere(&pod, &[]);
            }
        }
    }

    pub fn slot_of(&self, site: &Site<'_>) -> Option<usize> {
        self.board.find(&site.node.name)
    }

    pub fn node(&self, slot: usize) -> &Arc<Node> {
        &self.board.slots()[slot].node
    }

    /// The pods that need a place elsewhere if the node goes, largest first.
    pub fn movers(&self, slot: usize) -> Vec<Arc<Pod>> {
        let node = &self.node(slot).name;
        let needs_a_place = |pod: &&Arc<Pod>| {
            pod.node.as_ref() == Some(node)
                && pod.is_workload()
                && pod.deleted.is_none()
                && !pod.is_released()
                && !self.rules.is_expendable(pod)
        };
        let mut pods: Vec<_> = self.board.slots()[slot].pods.iter().filter(needs_a_place).cloned().collect();
        pods.sort_unstable_by(|a, b| {
            (b.needs.requests.weight(), &a.uid).cmp(&(a.needs.requests.weight(), &b.uid))
        });
        pods
    }

    /// Stands for the node with just the pods that it has now.
    pub fn lodger_key(&self, slot: usize) -> String {
        digest(self.movers(slot).iter().map(|pod| &*pod.uid), 16)
    }

    /// What keeps the node from being emptied. Hindrances that will not pass by themselves come first.
    pub fn hindrances(&self, slot: usize) -> Vec<Hindrance> {
        let mut pods: Vec<_> = self.board.slots()[slot].pods.iter().filter(|pod| pod.is_workload()).collect();
        pods.sort_unstable_by_key(|pod| &pod.uid);
        let mut found = Vec::new();
        for pod in pods {
            let owner = pod.owner.as_ref().map(|owner| &owner.uid);
            if let Fate::Block(blocker) = self.rules.fate(pod) {
                found.push(Hindrance::Pod(pod.clone(), blocker));
            } else if let Some(why) = owner.and_then(|uid| self.bars.get(&**uid)) {
                found.push(Hindrance::Barred(pod.clone(), (*why).to_owned()));
            } else if owner.is_some_and(|uid| self.rollouts.contains(uid)) {
                found.push(Hindrance::Rollout(pod.clone()));
            }
        }
        if !self.bars.is_empty()
            && let Some(why) = self.bars.get(self.lodger_key(slot).as_str())
        {
            found.extend(self.movers(slot).pop().map(|pod| Hindrance::Barred(pod, (*why).to_owned())));
        }
        found.sort_by_key(Hindrance::is_passing);
        found
    }

    /// Takes the pods below the priority cut-off off a node, since the scheduler would preempt them.
    pub fn clear_fillers(&mut self, slot: usize) {
        for pod in self.board.slots()[slot].pods.clone() {
            if self.rules.is_expendable(&pod) && self.rules.fate(&pod) == Fate::Evict {
                self.board.remove(&pod, slot);
            }
        }
    }

    /// What a group's next node would be. AWS launches into the zone that has the fewest.
    pub fn next_offer(&self, offers: &[Offer<'a>], group: usize) -> Option<Offer<'a>> {
        let open = offers
            .iter()
            .filter(|offer| offer.group == group && self.quota.allows(group, offer.footprint()) > 0);
        open.min_by_key(|offer| self.zone_size(group, &offer.shape.zone)).copied()
    }

    pub fn zone_size(&self, group: usize, zone: &str) -> usize {
        let members = self.inputs.fleet.groups[group].members.iter();
        members.filter(|member| member.instance.zone == zone).count()
            + self.bought[group].iter().filter(|bought| *bought == zone).count()
    }

    /// Puts a node that has not registered yet on the board.
    pub fn add_unborn(&mut self, shape: &Shape) -> usize {
        let name = format!("(replacement {})", self.board.slots().len());
        self.board.add(shape.slot.named(&name))
    }

    /// Runs `attempt`, and undoes all that it has done unless it returns something.
    pub fn attempt<T>(&mut self, attempt: impl FnOnce(&mut Scene<'a>) -> Option<T>) -> Option<T> {
        let before = (self.spare.clone(), self.quota.clone(), self.bought.clone());
        let checkpoint = self.board.checkpoint();
        let result = attempt(self);
        if result.is_some() {
            self.board.commit(checkpoint);
        } else {
            self.board.rollback(checkpoint);
            (self.spare, self.quota, self.bought) = before;
        }
        result
    }

    pub fn buy(&mut self, offer: Offer<'a>) -> Option<usize> {
        if self.quota.allows(offer.group, offer.footprint()) == 0 {
            return None;
        }
        self.quota.spend(offer.group, offer.footprint(), 1);
        self.bought[offer.group].push(offer.shape.zone.clone());
        self.spare[offer.group].add(self.inputs.fleet.groups[offer.group].cloud.unit());
        Some(self.add_unborn(offer.shape))
    }

    /// Takes their pods off these nodes. Each stays on the board, tainted, as the scheduler will see it:
    /// it still counts in a spread.
    fn lift(&mut self, slots: &[usize]) -> Vec<Arc<Pod>> {
        let mut pods = Vec::new();
        for &slot in slots {
            for pod in self.movers(slot) {
                self.board.remove(&pod, slot);
                pods.push(pod);
            }
            let mut tainted = Node::clone(self.node(slot));
            tainted.taints.push(Taint::new(taints::DRAINING, "", TaintEffect::NoSchedule));
            self.board.replace_node(slot, Arc::new(tainted));
        }
        pods.sort_by_key(|pod| Reverse(pod.needs.requests.weight()));
        pods
    }

    fn try_place(&mut self, pod: &Arc<Pod>, slots: impl IntoIterator<Item = usize>) -> Option<usize> {
        let (probe, ban) = (Probe::new(&self.board, pod), self.inputs.demand.bans.get(&pod.uid));
        let slot = slots.into_iter().find(|slot| {
            let slot = &self.board.slots()[*slot];
            probe.fits(slot) && ban.is_none_or(|ban| !ban.nodes.contains(&slot.node.name))
        })?;
        self.board.place(pod, slot);
        Some(slot)
    }

    /// On the first that it fits, of `first` and then of the open slots.
    fn place_anywhere(&mut self, pod: &Arc<Pod>, first: &[usize]) -> Option<usize> {
        let open = std::mem::take(&mut self.open);
        let others = (0..self.board.slots().len()).filter(|slot| open.contains(slot));
        let slot = self.try_place(pod, first.iter().copied().chain(others));
        self.open = open;
        slot
    }

    /// Empties the `sources` onto their `replacements` and the open slots, or changes nothing. `planned` has,
    /// by a pod's UID, the slot to try first. Every place is checked with `fit`.
    pub fn seat(
        &mut self,
        sources: &[usize],
        replacements: &[usize],
        planned: &BTreeMap<Name, usize>,
    ) -> Option<Vec<Landing>> {
        let were_open: Vec<usize> = sources.iter().copied().filter(|slot| self.open.remove(slot)).collect();
        let Some(landings) = self.attempt(|scene| scene.follow(sources, replacements, planned)) else {
            self.open.extend(were_open);
            return None;
        };
        self.needed.extend(landings.iter().map(|landing| landing.slot).chain(replacements.iter().copied()));
        Some(landings)
    }

    /// The same, with a search for other places if the planned ones and first fit fail.
    pub fn reseat(
        &mut self,
        sources: &[usize],
        replacements: &[usize],
        planned: &BTreeMap<Name, usize>,
    ) -> Option<Vec<Landing>> {
        if let Some(landings) = self.seat(sources, replacements, planned) {
            return Some(landings);
        }
        let neighbourhood = Neighbourhood::for_emptying(self, sources, replacements);
        let packing = repack(&neighbourhood.problem, RESEAT_STEPS).best?;
        self.seat(sources, replacements, &neighbourhood.existing_places(&packing))
    }

    fn follow(
        &mut self,
        sources: &[usize],
        replacements: &[usize],
        planned: &BTreeMap<Name, usize>,
    ) -> Option<Vec<Landing>> {
        let (mut landings, mut strays) = (Vec::new(), Vec::new());
        for pod in self.lift(sources) {
            let slot = planned.get(&pod.uid).copied();
            let slot = slot.filter(|slot| self.open.contains(slot) || replacements.contains(slot));
            if let Some(slot) = slot {
                self.clear_fillers(slot);
            }
            match self.try_place(&pod, slot) {
                Some(slot) => landings.push(Landing { pod, slot }),
                None => strays.push(pod),
            }
        }
        for pod in strays {
            landings.push(Landing { slot: self.place_anywhere(&pod, replacements)?, pod });
        }
        Some(landings)
    }
}
