//! Tells the server what the groups cost.

use std::time::{Duration, Instant};

use slipway_agent::Agent;
use slipway_agent::answers::rounded;
use slipway_api::pb;
use slipway_core::autoscale::{GroupBill, bills};
use slipway_core::fleet::Fleet;

/// A bill reads every pod. Where that takes longer than this,
const QUICK: Duration = Duration::from_millis(1);
/// the next one waits this many times the excess.
const REST_FACTOR: u32 = 2000;
const LONGEST_REST: Duration = Duration::from_secs(45);
/// Once nodes have come or gone the last bill is plainly wrong, so the rest is this many times shorter.
const HURRY: u32 = 20;

#[derive(Default)]
pub struct Biller {
    last: Option<LastBill>,
}

struct LastBill {
    at: Instant,
    rest: Duration,
    /// Each group's instances.
    sizes: Vec<usize>,
}

impl LastBill {
    fn still_stands(&self, sizes: &[usize], now: Instant) -> bool {
        let rest = if sizes == self.sizes { self.rest } else { self.rest / HURRY };
        now < self.at + rest
    }
}

impl Biller {
    /// A step that comes during a rest is passed over. The repair sweep brings a later one.
    pub fn report(&mut self, agent: &Agent, fleet: &Fleet) {
        let began = Instant::now();
        let sizes: Vec<usize> = fleet.groups.iter().map(|group| group.members.len()).collect();
        if self.last.as_ref().is_some_and(|last| last.still_stands(&sizes, began)) {
            return;
        }
        let groups = agent.view(|view| bills(fleet, view.cluster));
        let rest = (began.elapsed().saturating_sub(QUICK) * REST_FACTOR).min(LONGEST_REST);
        self.last = Some(LastBill { at: began, rest, sizes });
        let modelled = groups.iter().any(|bill| bill.cost.is_modelled());
        agent.report_bill(pb::Bill { groups: groups.into_iter().map(encode).collect(), modelled });
    }
}

fn encode(bill: GroupBill) -> pb::GroupBill {
    pb::GroupBill {
        group: bill.group,
        nodes: bill.nodes,
        per_hour: rounded(bill.cost.per_hour),
        packed_per_hour: rounded(bill.packed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bill_is_renewed_sooner_once_nodes_have_come_or_gone() {
        let last = LastBill { at: Instant::now(), rest: Duration::from_secs(40), sizes: vec![3] };
        for (sizes, seconds, stands) in [([3], 39, true), ([3], 40, false), ([2], 1, true), ([2], 2, false)] {
            assert_eq!(last.still_stands(&sizes, last.at + Duration::from_secs(seconds)), stands);
        }
    }
}
