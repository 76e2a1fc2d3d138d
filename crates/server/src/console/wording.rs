//! Times, money and states as the pages show them.

use std::fmt;
use std::time::Duration;

use slipway_api::convert::time;
use slipway_core::time::{Timestamp, elapsed, rfc3339, show};

/// With a capital and a full stop. The API's messages have neither.
pub fn sentence(text: &str) -> String {
    let mut characters = text.chars();
    let Some(first) = characters.next() else { return String::new() };
    format!("{}{}.", first.to_uppercase(), characters.as_str().trim_end_matches('.'))
}

/// Both are empty for a time that is not known.
#[derive(Default)]
pub struct Ago {
    pub exact: String,
    pub text: String,
}

impl Ago {
    pub fn new(at: Option<prost_types::Timestamp>) -> Ago {
        time(at).map(Ago::at).unwrap_or_default()
    }

    pub fn at(at: Timestamp) -> Ago {
        let text = match elapsed(at, Timestamp::now()).as_secs() {
            0 => "just now".to_owned(),
            seconds @ 1..60 => format!("{seconds}s ago"),
            seconds => format!("{} ago", show(Duration::from_secs(seconds / 60 * 60))),
        };
        Ago { exact: rfc3339(at), text }
    }
}

/// Dollars, with more decimals the fewer they are.
#[derive(Clone, Copy)]
pub struct Usd {
    amount: f64,
    is_modelled: bool,
}

impl Usd {
    pub const HOURS_A_MONTH: f64 = 730.0;

    pub fn new(amount: f64, is_modelled: bool) -> Usd {
        // The sum of no amounts is minus zero.
        Usd { amount: amount + 0.0, is_modelled }
    }

    /// Of an amount for one hour.
    pub fn monthly(self) -> Usd {
        Usd { amount: self.amount * Usd::HOURS_A_MONTH, ..self }
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.is_modelled && self.amount > 0.0 { "~" } else { "" };
        match self.amount {
            0.0 | 100.0.. => write!(f, "{mark}${}", with_commas(self.amount.round() as u64)),
            1.0.. => write!(f, "{mark}${:.2}", self.amount),
            _ => write!(f, "{mark}${:.3}", self.amount),
        }
    }
}

fn with_commas(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", with_commas(number / 1000), number % 1000)
    }
}

/// What a state means for the reader. It is shown as a CSS class.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Good,
    Waiting,
    Bad,
    Plain,
}

impl fmt::Display for Tone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Tone::Good => "good",
            Tone::Waiting => "waiting",
            Tone::Bad => "bad",
            Tone::Plain => "plain",
        })
    }
}

pub struct Badge {
    pub text: String,
    pub tone: Tone,
}

impl Badge {
    pub fn new(text: impl Into<String>, tone: Tone) -> Badge {
        Badge { text: text.into(), tone }
    }
}

/// From 0 to 100.
pub fn percent(part: f64, whole: f64) -> u32 {
    if whole > 0.0 { (100.0 * part / whole).clamp(0.0, 100.0).round() as u32 } else { 0 }
}
