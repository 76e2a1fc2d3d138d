//! Moves: emptying nodes whose pods run well, once the room for those pods is Ready.
//!
//! `consolidate` and `renew` each propose moves. `starter` begins those that the budgets admit, `mover`
//! takes each from buying its replacements to seeing its pods Ready again, and `steering` evicts those pods
//! so that they land where there is room for them. `evacuation` drains the nodes that AWS is taking back.

mod budgets;
mod consolidate;
mod evacuation;
mod eviction_cost;
mod fading;
mod fleet_offers;
mod mover;
mod neighbourhood;
mod preview;
mod progress;
mod proposal;
mod record;
mod renew;
mod repack;
mod replacements;
mod scene;
mod starter;
mod steering;
mod workloads;
mod zones;

pub(crate) use budgets::Allowance;
pub(crate) use evacuation::evacuate;
pub(crate) use mover::{Mover, Readiness};
pub use preview::{Obstacle, obstacles, proposals};
pub use proposal::Proposal;
pub use record::{Bar, Move, Replacement, Setback, Workload};

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cloud::Selection;
use crate::cluster::{Name, Node};
use crate::decision::{Alert, Decision};
use crate::drain::{Cause, Clearance, Record};
use crate::fleet::Fleet;
use crate::gate::Judge;
use crate::scale_down::{self, Remark};
use crate::scale_up::{self, Demand};
use crate::time::Wake;

/// The cluster, and the plans that come before any move.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub judge: &'a Judge<'a>,
    pub fleet: &'a Fleet,
    pub demand: &'a Demand,
    pub up: &'a scale_up::Plan,
    pub down: &'a scale_down::Plan,
}

pub(crate) struct Purchase {
    /// The NodeGroup.
    pub group: String,
    pub zone: String,
    /// What to launch, if the group has a fleet.
    pub selection: Option<Selection>,
    pub replaces: Vec<Name>,
}

pub(crate) struct Departure {
    pub node: Arc<Node>,
    pub record: Record,
    pub cause: Cause,
}

/// What moves and interruptions ask of one step.
#[derive(Default)]
pub(crate) struct Orders {
    pub purchases: Vec<Purchase>,
    pub departures: Vec<Departure>,
    /// For every drain with a cause that may go on. Any other such drain is called off.
    pub clearances: BTreeMap<Name, Clearance>,
    /// Why, where there is more to say than that it is no longer wanted.
    pub call_offs: BTreeMap<Name, String>,
    /// All the nodes that are to have the fence taint.
    pub fences: BTreeSet<Name>,
    pub remarks: BTreeMap<Name, Remark>,
    pub decisions: Vec<Decision>,
    pub alerts: Vec<Alert>,
    pub wake: Wake,
}
