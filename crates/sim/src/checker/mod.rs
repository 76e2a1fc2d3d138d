//! Judges Slipway by the world's facts and the specs alone.

mod acts;
mod moves;
mod rest;

pub use acts::Checker;
pub use rest::at_rest;

use std::fmt;

use slipway_core::time::Timestamp;

use crate::journal::clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    NoPodIsKilled,
    ProtectionHolds,
    SizesHold,
    PauseHolds,
    NoActOnStaleView,
    NoNodeIsBoughtTwice,
    MakeBeforeBreak,
    BudgetsHold,
    EveryDecisionHasAReason,
    EngineKeepsItsContract,
    NoPodIsLeftWaiting,
    NoStrayIsLeft,
    NoMarkIsLeft,
    NoIdleNodeIsLeft,
    ComesToRest,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub at: Timestamp,
    pub rule: Rule,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken at {}: {}", self.rule, clock(self.at), self.what)
    }
}

/// The error is the rule that is broken, and how.
type Judgement = Result<(), (Rule, String)>;
