//! Durations as Kubernetes users write them, and time arithmetic that cannot overflow.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
pub use jiff::Timestamp;

use crate::text::quote;

const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    // The parser also takes "10:30:00", which reads too much like a time of day.
    let parsed = if text.contains(':') {
        None
    } else {
        jiff::fmt::friendly::SpanParser::new().parse_duration(text).ok()
    };
    match parsed.map(Duration::try_from) {
        Some(Ok(duration)) if duration <= LONGEST => Ok(duration),
        Some(Ok(_)) => Err(format!("{} is longer than ten years", quote(text))),
        Some(Err(_)) => Err(format!("{} is negative", quote(text))),
        None => Err(format!("{} is not a duration; write it like 500ms, 90s or 1h30m", quote(text))),
    }
}

/// "1h30m", "45s" or "250ms", to the two largest units.
pub fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (major, major_unit, minor, minor_unit) = match seconds {
        0 if duration.is_zero() => return "0s".into(),
        0 => return format!("{}ms", duration.as_millis()),
        1..60 => (seconds, "s", 0, ""),
        60..3600 => (seconds / 60, "m", seconds % 60, "s"),
        3600..172_800 => (seconds / 3600, "h", seconds / 60 % 60, "m"),
        _ => (seconds / 86_400, "d", seconds / 3600 % 24, "h"),
    };
    if minor == 0 {
        format!("{major}{major_unit}")
    } else {
        format!("{major}{major_unit}{minor}{minor_unit}")
    }
}

pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// Zero when `since` lies in the future.
pub fn elapsed(since: Timestamp, now: Timestamp) -> Duration {
    Duration::try_from(now.duration_since(since)).unwrap_or_default()
}

/// The pause before another try: `first`, doubled for each earlier failure, and at most `longest`.
pub fn backoff(first: Duration, longest: Duration, earlier_failures: u32) -> Duration {
    let pauses = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).with_max_times(32);
    pauses.build().nth(earlier_failures as usize).unwrap_or(longest)
}

/// The earliest moment at which a planner's answer can change with no new event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wake(pub Option<Timestamp>);

impl Wake {
    pub fn at(&mut self, time: Timestamp) {
        self.0 = Some(self.0.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn merge(&mut self, other: Wake) {
        if let Some(time) = other.0 {
            self.at(time);
        }
    }

    /// Whether `deadline` has come. If not, wakes when it does.
    pub fn reached(&mut self, deadline: Timestamp, now: Timestamp) -> bool {
        if now < deadline {
            self.at(deadline);
        }
        now >= deadline
    }
}

/// To the second, as Kubernetes writes times.
pub fn rfc3339(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_kubernetes() {
        for (text, millis) in
            [("0", 0), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5h", 5_400_000), ("500ms", 500)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "-5s", "ten", "1d", "99999999h", "10:30:00"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_show_their_two_largest_units() {
        let shown = [0, 45, 600, 5430, 200_000].map(|s| show(Duration::from_secs(s)));
        assert_eq!(shown, ["0s", "45s", "10m", "1h30m", "2d7h"]);
    }
}
