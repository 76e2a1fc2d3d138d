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

#[derive(Default)]
pub struct Biller {
    rests_until: Option<Instant>,
}

impl Biller {
    /// A step that comes during a rest is passed over. The repair sweep brings a later one.
    pub fn report(&mut self, agent: &Agent, fleet: &Fleet) {
        let began = Instant::now();
        if self.rests_until.is_some_and(|end| began < end) {
            return;
        }
        let groups = agent.view(|view| bills(fleet, view.cluster));
        let rest = (began.elapsed().saturating_sub(QUICK) * REST_FACTOR).min(LONGEST_REST);
        self.rests_until = Some(began + rest);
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
