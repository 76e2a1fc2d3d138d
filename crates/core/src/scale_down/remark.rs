use std::borrow::Cow;

use crate::disruption::Setback;

/// What is said of a node in place of its [`Stay`](super::Stay), where a budget or a move knows more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remark {
    /// For tables and programs.
    pub word: &'static str,
    pub text: Cow<'static, str>,
}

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
        Remark::new("Budget", "a budget allows no disruption now")
    }

    pub(crate) fn queued() -> Remark {
        Remark::new("Queued", "as many nodes are disrupted as the budgets allow")
    }

    pub(crate) fn paused(setback: &Setback) -> Remark {
        let until = setback.until.strftime("%Y-%m-%d %H:%M:%S UTC");
        Remark::new("BackOff", format!("moves are paused until {until}, because {}", setback.reason))
    }
}
