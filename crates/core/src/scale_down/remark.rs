//! What budgets and moves add to the reason for which a node stays.

use std::borrow::Cow;

use crate::disruption::{Proposal, Setback};
use crate::spec::DisruptionCause;

/// What is said of a node in place of its [`Stay`](super::Stay), where a budget or a move knows more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remark {
    /// For tables and programs.
    pub word: &'static str,
    pub text: Cow<'static, str>,
}

const REMOVABLE: &str = "Removable";
const BUDGET: &str = "Budget";

impl Remark {
    pub(crate) fn new(word: &'static str, text: impl Into<Cow<'static, str>>) -> Remark {
        Remark { word, text: text.into() }
    }

    pub(crate) fn needed() -> Remark {
        Remark::new(
            "Needed",
            "no set of nodes without it has been found that saves enough to be worth the evictions",
        )
    }

    pub(crate) fn frozen() -> Remark {
        Remark::new(BUDGET, "a budget allows no disruption now")
    }

    pub(crate) fn over_budget(cause: DisruptionCause) -> Remark {
        Remark::new(BUDGET, format!("a budget allows no more nodes to go for the cause {cause}"))
    }

    pub(crate) fn is_of_a_budget(&self) -> bool {
        self.word == BUDGET
    }

    pub(crate) fn in_dry_run(proposal: &Proposal) -> Remark {
        Remark::new(REMOVABLE, format!("but for the dry run, a move would {proposal}"))
    }

    pub(crate) fn is_of_a_dry_run(&self) -> bool {
        self.word == REMOVABLE
    }

    pub(crate) fn queued() -> Remark {
        Remark::new("Queued", "as many nodes are disrupted as the budgets allow")
    }

    pub(crate) fn paused(setback: &Setback) -> Remark {
        let until = setback.until.strftime("%Y-%m-%d %H:%M:%S UTC");
        Remark::new("BackOff", format!("moves are paused until {until}, because {}", setback.reason))
    }
}
