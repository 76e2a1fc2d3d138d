//! All the removals of one plan, played out on one board with one set of budgets.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::Stay;
use crate::cluster::{Budget, Cluster, Name, Needs, Node, Pod, qualified};
use crate::drain::{Blocker, Fate, Reason, Rules};
use crate::fit::{Board, Probe};
use crate::fleet::taints;
use crate::taint::{Taint, TaintEffect};

pub(super) struct Simulation<'a> {
    pub board: Board<'a>,
    pub rules: &'a Rules<'a>,
    /// The slots that may take pods, in the order in which they are tried.
    destinations: Vec<usize>,
    closed: Vec<bool>,
    received: Vec<bool>,
    /// Where the last pod with these needs found room, so that the next does not try the full nodes again.
    hints: HashMap<Arc<Needs>, usize>,
    /// Disruptions that earlier removals use, by the budget's namespace and name.
    spent: HashMap<(&'a str, &'a str), i64>,
    pub budget_claims: BTreeMap<Name, BTreeSet<Name>>,
    /// By slot, the pods below the priority cut-off that may be evicted. Found when first needed.
    fillers: OnceCell<BTreeMap<usize, Vec<Arc<Pod>>>>,
}

impl<'a> Simulation<'a> {
    pub fn new(cluster: &'a Cluster, rules: &'a Rules<'a>) -> Simulation<'a> {
        let board = Board::new(cluster);
        let closed: Vec<bool> =
            board.slots().iter().map(|slot| !slot.node.ready || taints::is_departing(&slot.node)).collect();
        let (destinations, received) = ((0..closed.len()).collect(), vec![false; closed.len()]);
        Simulation {
            board,
            rules,
            destinations,
            closed,
            received,
            hints: HashMap::new(),
            spent: HashMap::new(),
            budget_claims: BTreeMap::new(),
            fillers: OnceCell::new(),
        }
    }

    pub fn close(&mut self, slot: usize) {
        self.closed[slot] = true;
    }

    /// Sends pods to these slots only when no other will do, and to the first of them last of all.
    pub fn spare_last(&mut self, slots: impl DoubleEndedIterator<Item = usize>) {
        let last: Vec<usize> = slots.rev().collect();
        let set: std::collections::HashSet<_> = last.iter().collect();
        self.destinations.retain(|slot| !set.contains(slot));
        self.destinations.extend(&last);
        self.hints.clear();
    }

    /// Each pod with its fate, largest first.
    fn fates(&self, slot: usize) -> Vec<(Arc<Pod>, Fate)> {
        let mut pods = self.board.slots()[slot].pods.clone();
        pods.sort_unstable_by(|a, b| (&b.needs.requests, &a.uid).cmp(&(&a.needs.requests, &b.uid)));
        pods.into_iter().map(|pod| (pod.clone(), self.rules.fate(&pod))).collect()
    }

    /// Tests that the node's pods allow a drain for this reason, and sets aside the room and budgets
    /// that it counts on. Changes nothing if they do not.
    pub fn provide_for(&mut self, slot: usize, reason: &Reason) -> Result<(), Stay> {
        match reason {
            Reason::Empty | Reason::Unneeded => self.vacate(slot),
            Reason::AboveMaxSize | Reason::Requested(_) => {
                self.check(&self.fates(slot), reason)?;
                self.account_for_drain(slot);
                Ok(())
            }
            Reason::Unready | Reason::FailedProof | Reason::Retired | Reason::Deadline => {
                self.check(&self.fates(slot), reason)
            }
        }
    }

    fn check(&self, fates: &[(Arc<Pod>, Fate)], reason: &Reason) -> Result<(), Stay> {
        for (pod, fate) in fates {
            let is_used_up = |budget: &&'a Arc<Budget>| {
                self.spent
                    .get(&(&*budget.namespace, budget.name.as_str()))
                    .is_some_and(|spent| *spent >= budget.disruptions_allowed)
            };
            let blocker = match fate {
                Fate::Block(blocker @ Blocker::Protected(_)) => Some(blocker.clone()),
                _ if reason.is_forced() => None,
                Fate::Block(blocker) => Some(blocker.clone()),
                Fate::Move | Fate::Evict if reason.expects_empty() => {
                    return Err(Stay::NoPlace(pod.to_string()));
                }
                Fate::Move | Fate::Evict => self
                    .rules
                    .charged_budget(pod)
                    .filter(is_used_up)
                    .map(|budget| Blocker::Budget(budget.name.clone())),
                _ => None,
            };
            if let Some(blocker) = blocker {
                return Err(Stay::Blocked(pod.to_string(), blocker));
            }
        }
        Ok(())
    }

    /// Sets room and budgets aside for a drain that goes ahead whatever this plan finds.
    pub fn account_for_drain(&mut self, slot: usize) {
        for (pod, fate) in &self.charge_for_drain(slot) {
            if pod.is_released() || !matches!(fate, Fate::Move | Fate::Block(Blocker::Budget(_))) {
                continue;
            }
            self.board.remove(pod, slot);
            if let Some(destination) = self.rehome(pod) {
                self.received[destination] = true;
            }
        }
    }

    /// The same for the budgets alone. Returns the fates of the node's pods.
    pub fn charge_for_drain(&mut self, slot: usize) -> Vec<(Arc<Pod>, Fate)> {
        self.close(slot);
        let fates = self.fates(slot);
        self.charge(slot, &fates);
        fates
    }

    /// Whether the node could go if its pods' disruption budgets had room.
    pub fn waits_for_budgets_alone(&mut self, slot: usize) -> bool {
        let mut fates = self.fates(slot);
        for (_, fate) in &mut fates {
            match fate {
                Fate::Block(Blocker::Budget(_)) => *fate = Fate::Move,
                Fate::Block(_) => return false,
                _ => {}
            }
        }
        let before = self.board.checkpoint();
        let was_closed = self.closed[slot];
        let have_homes = self.move_out(slot, &fates).is_ok();
        self.board.rollback(before);
        self.closed[slot] = was_closed;
        have_homes
    }

    fn charge(&mut self, slot: usize, fates: &[(Arc<Pod>, Fate)]) {
        let node = &self.board.slots()[slot].node.name;
        let workloads = fates.iter().filter(|(pod, _)| pod.is_workload());
        for budget in workloads.flat_map(|(pod, _)| self.rules.budgets_of(pod)) {
            let key = qualified(&budget.namespace, &budget.name);
            self.budget_claims.entry(key).or_default().insert(node.clone());
        }
        let evicted = fates.iter().filter(|(_, fate)| matches!(fate, Fate::Move | Fate::Evict));
        for budget in evicted.filter_map(|(pod, _)| self.rules.charged_budget(pod)) {
            *self.spent.entry((&budget.namespace, &budget.name)).or_default() += 1;
        }
    }

    fn rehome(&mut self, pod: &Arc<Pod>) -> Option<usize> {
        self.take_free_room(pod).or_else(|| self.preempt_fillers(pod))
    }

    fn find_fillers(&self) -> BTreeMap<usize, Vec<Arc<Pod>>> {
        let mut fillers: BTreeMap<usize, Vec<Arc<Pod>>> = BTreeMap::new();
        for (index, slot) in self.board.slots().iter().enumerate() {
            let expendable = slot.pods.iter().filter(|pod| self.rules.is_expendable(pod));
            for pod in expendable.filter(|pod| self.rules.fate(pod) == Fate::Evict) {
                fillers.entry(index).or_default().push(pod.clone());
            }
        }
        fillers
    }

    /// The scheduler makes room by preempting pods of lower priority. Only those that do not count may be.
    fn preempt_fillers(&mut self, pod: &Arc<Pod>) -> Option<usize> {
        if pod.needs.never_preempts {
            return None;
        }
        let fillers = self.fillers.get_or_init(|| self.find_fillers());
        let mut probe = None;
        for &index in self.destinations.iter().filter(|index| !self.closed[**index]) {
            let Some(fillers) = fillers.get(&index) else { continue };
            let before = self.board.checkpoint();
            let probe = probe.get_or_insert_with(|| Probe::new(&self.board, pod));
            for filler in fillers {
                self.board.remove(filler, index);
            }
            if probe.fits(&self.board.slots()[index]) {
                self.board.place(pod, index);
                self.board.commit(before);
                return Some(index);
            }
            self.board.rollback(before);
        }
        None
    }

    fn take_free_room(&mut self, pod: &Arc<Pod>) -> Option<usize> {
        let probe = Probe::new(&self.board, pod);
        let hint = self.hints.entry(pod.needs.clone()).or_default();
        let mut order = (*hint..self.destinations.len()).chain(0..*hint);
        let at = order.find(|&at| {
            !self.closed[self.destinations[at]] && probe.fits(&self.board.slots()[self.destinations[at]])
        })?;
        *hint = at;
        self.board.place(pod, self.destinations[at]);
        Some(self.destinations[at])
    }

    /// Moves all of a node's pods elsewhere, or changes nothing.
    fn vacate(&mut self, slot: usize) -> Result<(), Stay> {
        if self.received[slot] {
            return Err(Stay::Destination);
        }
        let fates = self.fates(slot);
        self.check(&fates, &Reason::Unneeded)?;
        for home in self.move_out(slot, &fates)? {
            self.received[home] = true;
        }
        self.charge(slot, &fates);
        Ok(())
    }

    /// Returns the slots that take the pods. The node stays on the board, tainted and empty, as the
    /// scheduler will see it when it places them: it still counts in a spread.
    fn move_out(&mut self, slot: usize, fates: &[(Arc<Pod>, Fate)]) -> Result<Vec<usize>, Stay> {
        let movers: Vec<_> =
            fates.iter().filter(|(_, fate)| *fate == Fate::Move).map(|(pod, _)| pod).collect();
        let mut tainted: Node = (*self.board.slots()[slot].node).clone();
        tainted.taints.push(Taint::new(taints::DRAINING, "", TaintEffect::NoSchedule));
        let before = self.board.checkpoint();
        self.board.replace_node(slot, Arc::new(tainted));
        let was_closed = std::mem::replace(&mut self.closed[slot], true);
        for pod in &movers {
            self.board.remove(pod, slot);
        }
        let homes: Vec<usize> = movers.iter().map_while(|pod| self.rehome(pod)).collect();
        if let Some(homeless) = movers.get(homes.len()) {
            self.board.rollback(before);
            self.closed[slot] = was_closed;
            return Err(Stay::NoPlace(homeless.to_string()));
        }
        self.board.commit(before);
        Ok(homes)
    }
}
