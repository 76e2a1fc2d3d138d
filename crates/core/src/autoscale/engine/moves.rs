//! Turns what moves and interruptions ask for into effects.

use std::collections::BTreeSet;

use super::Engine;
use crate::autoscale::node_writes::Purpose;
use crate::autoscale::{Effect, Plans, Snapshot};
use crate::cluster::Name;
use crate::decision::{Action, Alert, Decision, Subject};
use crate::disruption::{self, Departure, Orders, Readiness};
use crate::fleet::taints;
use crate::gate::Judge;
use crate::node_change::NodeChange;
use crate::time::Wake;

impl Engine {
    /// Comes before the plans, which then count the pods of the nodes that have had notice.
    pub(super) fn open_inbox(&mut self, judge: &Judge<'_>) {
        let (decisions, receipts) = self.inbox.open(&self.cloud, judge, &mut self.memory);
        self.effects.extend(decisions.into_iter().map(Effect::from));
        if !receipts.is_empty() {
            self.saver.hold(Effect::DeleteMessages(receipts));
        }
    }

    /// A move is forgotten with the memory of its group, and its drains end for want of a clearance.
    pub(super) fn call_off_orphaned_moves(&mut self) {
        for (name, memory) in &self.memory {
            if self.cloud.wanted().iter().any(|group| group.as_str() == name) {
                continue;
            }
            for under_way in memory.moves.iter().filter(|under_way| under_way.stopped.is_none()) {
                let why = format!("no NodeGroup has {name} any more; the move was to {}", under_way.summary);
                let subject = Subject::Node(under_way.id.as_str().into());
                self.effects.push(Decision::act(subject, Action::MoveCalledOff, why).into());
            }
        }
    }

    /// Adds the moves' purchases and remarks to the plans. Returns their alerts.
    pub(super) fn disrupt(
        &mut self,
        plans: &mut Plans,
        snapshot: Snapshot<'_>,
        are_fleets_informed: bool,
        wake: &mut Wake,
    ) -> Vec<Alert> {
        let judge = snapshot.judge;
        let may_start =
            snapshot.is_fresh && self.saver.trouble().is_none() && self.drains.are_all_seen(judge.cluster);
        let readiness = Readiness {
            may_start,
            knows_prices: are_fleets_informed && !self.inquiries.are_awaited(),
            saved: self.saver.saved(),
            has_drain: &|node| self.drains.cause(node),
        };
        let mut orders = Orders::default();
        self.mover.step(plans.inputs(judge), &readiness, &mut self.memory, &mut orders);
        disruption::evacuate(plans.inputs(judge), &mut orders);

        self.effects.extend(orders.decisions.into_iter().map(Effect::from));
        for Departure { node, record, cause } in orders.departures {
            // A doomed node is tainted even while nothing can be saved, since its drain is recorded on it.
            if snapshot.is_fresh && !self.drains.contains(&node.name) {
                self.record(Decision::conclusion(Subject::node(&node), Action::Drain, &record.reason));
                self.effects.push(self.drains.begin(&node, record, Some(cause), judge));
            }
        }
        self.effects.extend(self.drains.direct(&orders.clearances, orders.call_offs));
        self.fence(&orders.fences, judge);
        if snapshot.is_fresh {
            self.effects.extend(self.inbox.complete_hooks(&plans.fleet, judge, wake));
            self.effects.extend(self.restorations.begin(judge.cluster, &self.drains, judge.now, wake));
        }
        for purchase in orders.purchases {
            let growth = plans.up.growth.entry(purchase.group).or_default();
            growth.zones.insert(0, purchase.zone);
            growth.selections.splice(..0, purchase.selection);
            growth.replaces.extend(purchase.replaces);
        }
        plans.down.remarks.extend(orders.remarks);
        wake.merge(orders.wake);
        orders.alerts
    }

    fn fence(&mut self, fences: &BTreeSet<Name>, judge: &Judge<'_>) {
        for node in judge.cluster.sorted_nodes() {
            let change = match (fences.contains(&node.name), taints::is_fenced(node)) {
                (true, false) => NodeChange::Fence,
                (false, true) => NodeChange::Unfence,
                (true, true) | (false, false) => continue,
            };
            if self.node_writes.begin(&node.name, Purpose::Reclaim, judge.now) {
                self.effects.push(Effect::EditNode { node: node.clone(), change });
            }
        }
    }
}
