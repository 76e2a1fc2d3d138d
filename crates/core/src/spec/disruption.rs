//! When running pods may be moved, and what nodes cost. The Autoscaler has both, and a NodeGroup the first.

use std::collections::BTreeMap;
use std::time::Duration;

use super::WindowCheck;
use crate::schema::{Reader, above_zero, between, choice, record};
use crate::text::quote;

record! {
    #[derive(Default)]
    #[non_exhaustive]
    pub struct Disruption {
        /// Repack and replace nodes wherever that lowers the bill. Off unless it is set.
        consolidate: Option<bool>,
        /// Replace nodes whose launch template, image or instance type has changed. Off unless it is set.
        replace_outdated: Option<bool>,
        /// Replace nodes that are older than this.
        max_node_age: Option<Duration> => above_zero,
        /// Start a successor for a Deployment's only pod, and evict the pod once that is Ready. Off unless it is set.
        surge: Option<bool>,
        /// How many nodes may be disrupted at once. The lowest that applies wins. Where none does, moves keep to 10%.
        budgets: Vec<DisruptionBudget>,
    }
    checked by check_budget_count
}

/// Every plan asks each of them whether it applies.
const MAX_BUDGETS: usize = 50;

fn check_budget_count(spec: &Disruption, at: &mut Reader) {
    if spec.budgets.len() > MAX_BUDGETS {
        at.problem_at("budgets", format!("holds more than {MAX_BUDGETS} budgets"));
    }
}

impl Disruption {
    /// Each switch is a group's own if it has set it, and otherwise the Autoscaler's. Budgets are not
    /// inherited, since each counts the nodes of the object that has it.
    pub(crate) fn over(&self, base: &Disruption) -> Policy {
        Policy {
            consolidate: self.consolidate.or(base.consolidate).unwrap_or(false),
            replace_outdated: self.replace_outdated.or(base.replace_outdated).unwrap_or(false),
            max_node_age: self.max_node_age.or(base.max_node_age),
            surge: self.surge.or(base.surge).unwrap_or(false),
        }
    }
}

/// What is in force for one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    pub consolidate: bool,
    pub replace_outdated: bool,
    pub max_node_age: Option<Duration>,
    pub surge: bool,
}

choice! {
    #[non_exhaustive]
    pub enum DisruptionCause {
        Consolidation = "Consolidation",
        Empty = "Empty",
        Outdated = "Outdated",
        Aged = "Aged",
    }
}

record! {
    #[non_exhaustive]
    pub struct DisruptionBudget {
        /// A count such as `2`, or a share of the nodes such as `10%`, which is rounded up.
        nodes: String => |text: &str| Amount::parse(text).map(drop),
        /// The causes that it binds. Leave it out for all.
        causes: Vec<DisruptionCause>,
        /// When it applies. Leave it out for always.
        during: Option<WindowCheck>,
    }
}

enum Amount {
    Nodes(u32),
    Percent(u32),
}

impl Amount {
    fn parse(text: &str) -> Result<Amount, String> {
        let amount = match text.strip_suffix('%') {
            Some(digits) => digits.parse().ok().filter(|percent| *percent <= 100).map(Amount::Percent),
            None => text.parse().ok().map(Amount::Nodes),
        };
        amount.ok_or_else(|| {
            format!("{} is not a whole number of nodes, or of percent up to 100%", quote(text))
        })
    }
}

impl DisruptionBudget {
    /// How many of `total` nodes it allows.
    pub(crate) fn allows(&self, total: u32) -> u32 {
        match Amount::parse(&self.nodes) {
            Ok(Amount::Nodes(nodes)) => nodes,
            Ok(Amount::Percent(percent)) => total.saturating_mul(percent).div_ceil(100),
            Err(_) => 0,
        }
    }
}

record! {
    #[derive(Default)]
    #[non_exhaustive]
    pub struct Pricing {
        /// USD an hour by instance type, in place of AWS's list price.
        on_demand: BTreeMap<String, f64> => between(0.0, 1e6),
        /// The same for Spot, in every zone.
        spot: BTreeMap<String, f64> => between(0.0, 1e6),
        /// Taken off every on-demand price, as for a Savings Plan.
        discount_percent: f64 = "0" => between(0.0, 100.0),
        /// USD an hour that every node costs on top, for licences and agents.
        per_node_hour: f64 = "0" => between(0.0, 1e6),
    }
}
