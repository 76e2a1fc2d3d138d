//! What follows from one try at a delivery.

use std::time::Duration;

use crate::time::{Timestamp, backoff, elapsed};

/// After this many tries in a row have failed, `slipway status` says so.
pub const FAILURES_TO_REPORT: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A wrong URL stays wrong until someone mends it.
const REFUSAL_PAUSE: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Answer {
    Delivered,
    /// The receiver will never take this message, and the next need not wait.
    Dropped(String),
    /// The same message is tried again after the pause. `failures` counts the tries that have failed in a row.
    Failed {
        why: String,
        pause: Duration,
        failures: u32,
    },
}

impl Answer {
    pub fn unreachable(why: String, earlier_failures: u32) -> Answer {
        let pause = backoff(FIRST_PAUSE, LONGEST_PAUSE, earlier_failures);
        Answer::Failed { why, pause, failures: earlier_failures.saturating_add(1) }
    }

    pub fn of_status(
        status: u16,
        retry_after: Option<&str>,
        earlier_failures: u32,
        now: Timestamp,
    ) -> Answer {
        let why = format!("the receiver answered with HTTP {status}");
        let failures = earlier_failures.saturating_add(1);
        match status {
            200..=299 => Answer::Delivered,
            400 | 413 | 422 => Answer::Dropped(why),
            408 | 429 | 500.. => {
                let usual = backoff(FIRST_PAUSE, LONGEST_PAUSE, earlier_failures);
                let pause = retry_after.and_then(|text| asked_pause(text, now)).unwrap_or(usual);
                Answer::Failed { why, pause: pause.clamp(FIRST_PAUSE, LONGEST_RETRY_AFTER), failures }
            }
            _ => {
                let pause = if status == 410 { LONGEST_RETRY_AFTER } else { REFUSAL_PAUSE };
                Answer::Failed { why, pause, failures: failures.max(FAILURES_TO_REPORT) }
            }
        }
    }
}

/// `Retry-After` holds seconds or a date.
fn asked_pause(text: &str, now: Timestamp) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => Some(elapsed(now, jiff::fmt::rfc2822::parse(text).ok()?.timestamp())),
    }
}
