//! Puts waiting pods on a board, adding nodes to it where they must be. Every placement, whoever
//! proposed it, is checked with `fit`.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::classes::{Class, classify};
use super::offers;
use super::parties::Newcomer;
use super::{Cause, Demand, Plan, Quota};
use crate::capacity::Offer;
use crate::cluster::{Cluster, Name, Node, Pod, ZONE_LABEL};
use crate::drain::{self, Record, Step};
use crate::fit::{Board, Probe};
use crate::fleet::{Fleet, Group, Proof, Shape, Stage, taints};
use crate::offering::Offering;
use crate::taint::{Taint, TaintEffect};
use crate::time::Timestamp;

/// A node's slot on the board, and its group's place in the fleet.
#[derive(Clone, Copy)]
pub(super) struct GroupSlot {
    pub slot: usize,
    pub group: usize,
}

pub(super) struct Planner<'a> {
    pub board: Board<'a>,
    pub fleet: &'a Fleet,
    pub demand: &'a Demand,
    pub now: Timestamp,
    pub offers: Vec<Offer<'a>>,
    /// The fleets' offers are among them.
    pub has_stocked_up: bool,
    /// By group.
    pub shapes: Vec<OnceCell<Vec<&'a Shape>>>,
    pub quota: Quota,
    pub shadow: bool,
    /// The nodes on their way out that may be kept instead. Newest first.
    pub leaving: Vec<GroupSlot>,
    /// The nodes that are ready or on their way. `fill_blanks` drops those that have workloads.
    pub blanks: Vec<GroupSlot>,
    /// By slot.
    pub newcomers: BTreeMap<usize, Newcomer<'a>>,
    /// By slot, the pods that this plan has put on those.
    pub guests: BTreeMap<usize, Vec<Arc<Pod>>>,
    /// By slot, the nodes that this plan adds.
    pub bought: BTreeMap<usize, Offer<'a>>,
    /// Those of them that took no pod, and are not asked for.
    pub returned: BTreeSet<usize>,
    /// Nodes by group and zone, to keep both even.
    sizes: Vec<BTreeMap<&'a str, u32>>,
    /// While pre-warming: how many more nodes may exist for held pods alone.
    pub allowance: Option<u32>,
    pub plan: Plan,
}

fn yields_to_demand(node: &Node) -> bool {
    let Some(record) = Record::of(node) else { return true };
    let is_for_a_saving = drain::Cause::of(node) == Some(drain::Cause::Consolidation);
    record.may_be_reclaimed() || (is_for_a_saving && record.step != Step::Terminating)
}

impl<'a> Planner<'a> {
    pub fn new(
        cluster: &'a Cluster,
        fleet: &'a Fleet,
        demand: &'a Demand,
        shadow: bool,
        now: Timestamp,
    ) -> Planner<'a> {
        let mut planner = Planner {
            board: Board::new(cluster),
            fleet,
            demand,
            now,
            offers: fleet.offers(now),
            has_stocked_up: false,
            shapes: vec![OnceCell::new(); fleet.groups.len()],
            quota: offers::quota(cluster, fleet, shadow),
            shadow,
            leaving: Vec::new(),
            blanks: Vec::new(),
            newcomers: BTreeMap::new(),
            guests: BTreeMap::new(),
            bought: BTreeMap::new(),
            returned: BTreeSet::new(),
            sizes: vec![BTreeMap::new(); fleet.groups.len()],
            allowance: None,
            plan: Plan::default(),
        };
        for (index, group) in fleet.groups.iter().enumerate() {
            planner.expect_nodes_of(index, group);
        }
        let created = |slot: usize| planner.board.slots()[slot].node.created;
        let mut leaving = std::mem::take(&mut planner.leaving);
        leaving.sort_by_key(|node| std::cmp::Reverse(created(node.slot)));
        planner.leaving = leaving;
        planner
    }

    /// Puts the group's nodes that are on their way on the board, as they will be once started.
    fn expect_nodes_of(&mut self, index: usize, group: &'a Group) {
        let first_expected = self.board.slots().len();
        for member in &group.members {
            *self.sizes[index].entry(&member.instance.zone).or_default() += 1;
            let slot = member.node.as_ref().and_then(|node| self.board.find(&node.name));
            if let Some(slot) = slot
                && matches!(member.stage, Stage::Starting | Stage::Ready)
            {
                self.blanks.push(GroupSlot { slot, group: index });
            }
            let has_failed = member.node.as_ref().is_some_and(|node| group.proof(node) == Proof::Failed);
            let is_doomed = group.memory.doomed.contains_key(&member.instance.id);
            let may_stay = |node: &Arc<Node>| !is_doomed && yields_to_demand(node);
            let is_young = member.sighting.is_settling || member.sighting.on_trial_since.is_some();
            let is_new = member.stage == Stage::Starting || (member.stage == Stage::Ready && is_young);
            let shape = if is_new { group.shape_of(member) } else { None };
            let (zone, offering) = (&member.instance.zone, group.offering_of(member));
            let newcomer = Newcomer { group: index, zone, offering, member: Some(member) };
            if is_new && let Some(slot) = slot {
                self.newcomers.insert(slot, newcomer);
            }
            match (member.stage, slot, shape) {
                (Stage::Starting, None, Some(shape)) => {
                    let slot = self.board.add(shape.slot.named(&member.instance.id));
                    self.newcomers.insert(slot, newcomer);
                }
                (Stage::Starting, Some(slot), Some(shape)) if !has_failed => {
                    let is_on_trial = member.sighting.on_trial_since.is_some();
                    if is_on_trial {
                        self.overlook_taints(slot, shape);
                    }
                    self.complete(slot, group, shape);
                    if is_on_trial {
                        self.overlook_shortage(slot, shape);
                    }
                }
                (Stage::Ready, Some(slot), Some(shape)) if member.sighting.may_yet_gain() => {
                    self.complete(slot, group, shape);
                }
                (Stage::Draining | Stage::Retiring, Some(slot), _)
                    if group.hands_off.is_none() && !group.dry_run && member.node.iter().all(may_stay) =>
                {
                    self.leaving.push(GroupSlot { slot, group: index });
                }
                _ => {}
            }
        }
        self.expect_unlaunched(index, group);
        for slot in first_expected..self.board.slots().len() {
            self.blanks.push(GroupSlot { slot, group: index });
        }
    }

    fn expect_unlaunched(&mut self, index: usize, group: &'a Group) {
        let mut ordered = group.ordered();
        for number in 0..group.unlaunched as usize {
            let offering = ordered.next();
            let planned = group.memory.planned_zones.get(number).and_then(|zone| group.shape_in(zone));
            let emptiest = || group.shapes.iter().min_by_key(|shape| self.zone_size(index, &shape.zone));
            let Some(shape) = offering.map(Offering::shape).or(planned).or_else(emptiest) else { return };
            *self.sizes[index].entry(&shape.zone).or_default() += 1;
            let slot = self.board.add(shape.slot.named(&format!("{} (requested, {number})", group.name)));
            self.newcomers.insert(slot, Newcomer { group: index, zone: &shape.zone, offering, member: None });
        }
    }

    /// A node that we bought is judged when its start ends. To replace it sooner would buy the next one
    /// before the group has learned from it, or counted it against the back-off.
    fn overlook_taints(&mut self, slot: usize, shape: &Shape) {
        let mut node = (*self.board.slots()[slot].node).clone();
        if !taints::is_departing(&node) {
            node.cordoned = false;
            node.taints.retain(|taint| shape.slot.node.taints.contains(taint));
            self.board.replace_node(slot, Arc::new(node));
        }
    }

    /// The same for the room that its own pods take beyond what was foreseen.
    fn overlook_shortage(&mut self, slot: usize, shape: &Shape) {
        let real = &self.board.slots()[slot];
        if real.pods.iter().any(|pod| pod.node.is_some() && pod.is_workload() && !pod.is_pinned) {
            return;
        }
        let mut shortage = real.free.clone();
        shortage.raise_to(&shape.slot.free);
        shortage.subtract(&real.free);
        let mut node = (*real.node).clone();
        node.allocatable.add(&shortage);
        self.board.replace_node(slot, Arc::new(node));
    }

    /// Gives a young node what its shape promises and it does not have yet.
    fn complete(&mut self, slot: usize, group: &Group, shape: &Shape) {
        let node = group.completed(&self.board.slots()[slot].node, shape, &self.fleet.settings.scale_up);
        self.board.replace_node(slot, Arc::new(node));
        for daemon in shape.missing_daemons(&self.board.slots()[slot], self.board.cluster) {
            self.board.place(&daemon, slot);
        }
    }

    fn zone_size(&self, group: usize, zone: &str) -> u32 {
        self.sizes[group].get(zone).copied().unwrap_or(0)
    }

    pub fn seat(&mut self, nominated: &[(Arc<Pod>, Name)]) {
        for (pod, node) in nominated {
            if let Some(slot) = self.board.find(node) {
                self.board.place(pod, slot);
            }
            self.plan.wanted.insert(node.clone());
        }
    }

    /// Takes pods off their nodes, which take no others, whether or not they are tainted yet.
    pub fn displace(&mut self, pods: &[Arc<Pod>]) {
        for pod in pods {
            let Some(slot) = pod.node.as_deref().and_then(|node| self.board.find(node)) else { continue };
            self.board.remove(pod, slot);
            let node = &self.board.slots()[slot].node;
            if node.allocatable.pods > 0 {
                let mut closed = Node::clone(node);
                closed.taints.push(Taint::new(taints::DRAINING, "", TaintEffect::NoSchedule));
                // Some pods tolerate every taint.
                closed.allocatable.pods = 0;
                self.board.replace_node(slot, Arc::new(closed));
                self.blanks.retain(|blank| blank.slot != slot);
                self.newcomers.remove(&slot);
            }
        }
    }

    pub fn reach_minimums(&mut self) {
        for (index, group) in self.fleet.groups.iter().enumerate() {
            for _ in group.size()..group.spec.min_size {
                let size =
                    if group.is_fleet() { self.unit_of(index).map(|unit| unit.footprint()) } else { None };
                let is_usual = |offer: &Offer<'_>| size.is_none_or(|size| offer.footprint() == size);
                let usual = self.emptiest(|_, offer| offer.group == index && is_usual(offer));
                let Some(offer) = usual.or_else(|| self.emptiest(|_, offer| offer.group == index)) else {
                    break;
                };
                let slot = self.buy(offer, Cause::MinSize);
                self.board.add(slot);
            }
        }
    }

    /// Of the affordable offers that `wanted` accepts, the cheapest in the smallest group and its smallest zone.
    pub fn emptiest(&self, wanted: impl Fn(usize, &Offer<'_>) -> bool) -> Option<Offer<'a>> {
        let open = self.offers.iter().enumerate().filter(|(at, offer)| {
            wanted(*at, offer) && self.quota.allows(offer.group, offer.footprint()) > 0
        });
        // A fleet's offers are in the order of their prices.
        open.map(|(_, offer)| *offer).min_by_key(|offer| {
            let is_unwelcome =
                offer.offering.is_some_and(|offering| offer.is_last_resort || offering.is_special());
            let group_size = self.sizes[offer.group].values().sum::<u32>();
            (group_size, is_unwelcome, self.zone_size(offer.group, &offer.shape.zone))
        })
    }

    /// Accounts for one more node. The caller adds the slot to the board, as the next one.
    pub fn buy(&mut self, offer: Offer<'a>, cause: Cause) -> crate::fit::Slot {
        let name = &self.fleet.groups[offer.group].name;
        self.quota.spend(offer.group, offer.footprint(), 1);
        *self.sizes[offer.group].entry(&offer.shape.zone).or_default() += 1;
        let (slot, Offer { group, shape, offering, .. }) = (self.board.slots().len(), offer);
        self.bought.insert(slot, offer);
        self.newcomers.insert(slot, Newcomer { group, zone: &shape.zone, offering, member: None });
        let growth = self.plan.growth.entry(name.clone()).or_default();
        growth.zones.push(offer.shape.zone.clone());
        growth.causes.insert(cause);
        offer.shape.slot.named(&format!("{name} (planned, {})", growth.zones.len()))
    }

    /// Lifts our own taints from a leaving node.
    pub fn untaint(&mut self, slot: usize) {
        let mut node = (*self.board.slots()[slot].node).clone();
        node.taints.retain(|taint| taint.key != taints::DRAINING && taint.key != taints::RETIRING);
        self.board.replace_node(slot, Arc::new(node));
    }

    pub fn keep(&mut self, slot: usize) {
        self.leaving.retain(|leaving| leaving.slot != slot);
        self.plan.reclaim.insert(self.board.slots()[slot].node.name.clone());
    }

    /// Held pods may have a set number of nodes to themselves, whether those exist or are to be bought.
    pub fn prewarm(&mut self, demand: &Demand) {
        let has_only_held = |node: &&Name| {
            self.board.find(node).is_some_and(|slot| {
                self.board.slots()[slot].pods.iter().all(|pod| !pod.is_workload() || pod.node.is_none())
            })
        };
        let taken = demand.reserved_for_held.iter().filter(has_only_held).collect::<HashSet<_>>().len();
        self.allowance = Some(self.fleet.settings.prewarm.max_nodes.saturating_sub(taken as u32));
        self.leaving.clear();
        self.place(&demand.held, Cause::Prewarm);
    }

    pub fn place(&mut self, pods: &[Arc<Pod>], cause: Cause) {
        let mut classes = classify(&self.board, pods, &self.demand.bans);
        if cause == Cause::Pods {
            let seats = self.seats();
            for class in &mut classes {
                self.keep_seats(class, &seats);
            }
        }
        self.use_what_there_is(&mut classes);
        if !classes.is_empty() {
            self.stock_up();
            self.buy_for(classes, pods.len(), cause);
        }
    }

    /// Leaves the classes that still have pods without a place.
    fn use_what_there_is(&mut self, classes: &mut Vec<Class>) {
        classes.retain(|class| !class.pods.is_empty());
        for class in classes.iter_mut().filter(|class| !class.is_local()) {
            self.fill(class, &mut Probe::new(&self.board, &class.sample), 0);
        }
        let in_use: Vec<usize> =
            (0..self.board.slots().len()).filter(|&slot| self.board.slots()[slot].has_workloads()).collect();
        for class in classes.iter_mut().filter(|class| class.is_local()) {
            let mut probe = Probe::new(&self.board, &class.sample);
            for &slot in &in_use {
                self.fill_slot(class, &mut probe, slot, u32::MAX);
            }
        }
        self.fill_blanks(classes);
        for class in classes.iter_mut().filter(|class| !class.pods.is_empty()) {
            let mut probe = Probe::new(&self.board, &class.sample);
            self.fill(class, &mut probe, 0);
            self.reclaim_for(class);
        }
        classes.retain(|class| !class.pods.is_empty());
    }

    fn buy_for(&mut self, mut classes: Vec<Class>, pods: usize, cause: Cause) {
        let mut set_aside = Vec::new();
        for (index, group) in self.fleet.groups.iter().enumerate() {
            // Such a group grows by its formula alone.
            if cause == Cause::Pods
                && group.spec.headroom.as_ref().is_some_and(|policy| !policy.scale_on_starve)
                && group.size() > 0
            {
                set_aside.push((index, std::mem::take(&mut self.quota.by_group[index])));
            }
        }
        self.quota.nodes = self.quota.nodes.min(self.allowance.unwrap_or(u32::MAX));

        // When not all can be had, the higher priority is served first.
        let room_in_groups: usize = self.quota.by_group.iter().map(|&room| room as usize).sum();
        let is_scarce = room_in_groups.min(self.quota.nodes as usize) < pods;
        let first_new = self.board.slots().len();
        for tier in
            classes.chunk_by_mut(|a, b| !is_scarce || a.sample.needs.priority == b.sample.needs.priority)
        {
            for class in tier.iter_mut().filter(|class| !class.is_local()) {
                self.buy_one_by_one(class, first_new, cause);
            }
            for class in tier.iter_mut().filter(|class| class.is_local()) {
                self.fill(class, &mut Probe::new(&self.board, &class.sample), first_new);
            }
            self.buy_packed(tier, cause);
            for class in tier {
                self.buy_one_by_one(class, first_new, cause);
            }
        }
        self.right_size(first_new);
        self.return_unused(first_new);
        for class in classes.into_iter().filter(|class| !class.pods.is_empty()) {
            self.leave_unplaced(class);
        }
        for (index, room) in set_aside {
            self.quota.by_group[index] = room;
        }
    }

    /// A node that was bought for pods and took none would be bought again by every plan.
    fn return_unused(&mut self, first: usize) {
        for (&slot, &Offer { group, .. }) in
            self.bought.range(first..).filter(|(slot, _)| !self.board.slots()[**slot].has_workloads())
        {
            self.returned.insert(slot);
            let zone = self.board.slots()[slot].node.label(ZONE_LABEL);
            let zones = &mut self.plan.growth.entry(self.fleet.groups[group].name.clone()).or_default().zones;
            if let Some(at) = zones.iter().rposition(|planned| Some(planned.as_str()) == zone) {
                zones.remove(at);
            }
        }
        self.plan.growth.retain(|_, growth| !growth.zones.is_empty());
    }

    /// Moves as many pods of the class onto a slot as fit, up to `most`.
    pub fn fill_slot(&mut self, class: &mut Class, probe: &mut Probe, slot: usize, most: u32) -> bool {
        if class.avoids_node(&self.board.slots()[slot].node.name) {
            return false;
        }
        let before = class.pods.len();
        for _ in 0..most {
            if class.pods.is_empty() || !probe.fits(&self.board.slots()[slot]) {
                break;
            }
            let claims_a_node = !self.bought.contains_key(&slot)
                && self.allowance.is_some()
                && !self.board.slots()[slot].has_workloads();
            if claims_a_node && let Some(allowance) = &mut self.allowance {
                let Some(left) = allowance.checked_sub(1) else { break };
                *allowance = left;
            }
            self.put(class.pods.swap_remove(0), probe, slot);
        }
        class.pods.len() < before
    }

    /// The probe has found that the pod fits.
    pub fn put(&mut self, pod: Arc<Pod>, probe: &mut Probe, slot: usize) {
        probe.place(&mut self.board, &pod, slot);
        if self.newcomers.contains_key(&slot) {
            self.guests.entry(slot).or_default().push(pod.clone());
        }
        match self.bought.get(&slot) {
            Some(offer) => {
                let group = self.fleet.groups[offer.group].name.clone();
                self.plan.growth.entry(group).or_default().pods.push(pod);
            }
            None => {
                let node = &self.board.slots()[slot].node.name;
                self.plan.wanted.insert(node.clone());
                self.plan.expected.insert(pod.uid.clone(), node.clone());
            }
        }
    }

    /// First fit, over the slots from `first` on.
    pub fn fill(&mut self, class: &mut Class, probe: &mut Probe, first: usize) {
        loop {
            let mut progress = false;
            for slot in first..self.board.slots().len() {
                if class.pods.is_empty() {
                    return;
                }
                progress |= self.fill_slot(class, probe, slot, u32::MAX);
            }
            if !progress || !probe.may_change_its_mind() {
                return;
            }
        }
    }

    fn reclaim_for(&mut self, class: &mut Class) {
        for GroupSlot { slot, .. } in self.leaving.clone() {
            if class.pods.is_empty() {
                return;
            }
            let tainted = self.board.checkpoint();
            self.untaint(slot);
            if self.fill_slot(class, &mut Probe::new(&self.board, &class.sample), slot, u32::MAX) {
                self.board.commit(tainted);
                self.keep(slot);
            } else {
                self.board.rollback(tainted);
            }
        }
    }
}
