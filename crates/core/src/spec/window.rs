//! Weekly hours and freezes, as a `window` check and a disruption budget give them.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;

use crate::names::Verdict;
use crate::schema::{Reader, choice, record};
use crate::text::quote;
use crate::time::Timestamp;

record! {
    pub struct WindowCheck {
        /// An IANA name such as `Europe/Berlin`.
        time_zone: String = "UTC" => time_zone,
        /// When releases are allowed. Leave it out for always.
        allow: Vec<Hours>,
        /// When they are not, whatever `allow` says.
        freezes: Vec<Freeze>,
    }
    checked by check_freezes
}

choice! {
    pub enum Day { Monday = "Mon", Tuesday = "Tue", Wednesday = "Wed", Thursday = "Thu", Friday = "Fri", Saturday = "Sat", Sunday = "Sun" }
}

record! {
    pub struct Hours {
        /// The days on which the period starts. Leave it out for every day.
        days: Vec<Day>,
        /// The start, as `09:00`.
        from: String = "'00:00'" => start_of_period,
        /// The end, which is not included. One that is not after `from` falls on the next day.
        to: String = "'24:00'" => |text: &str| time_of_day(text).map(drop),
    }
}

record! {
    pub struct Freeze {
        /// The start: `2026-12-24`, `2026-12-24T18:00`, or a time with its own offset.
        from: String => |text: &str| moment(text, &TimeZone::UTC, Edge::Start).map(drop),
        /// The end. A date alone includes that whole day.
        to: String => |text: &str| moment(text, &TimeZone::UTC, Edge::End).map(drop),
        /// Shown on held pods.
        reason: Option<String>,
    }
}

fn time_zone(name: &str) -> Verdict {
    match TimeZone::get(name) {
        Ok(zone) if !zone.is_unknown() => Ok(()),
        _ => Err(format!("{} is not a time zone; write it like Europe/Berlin", quote(name))),
    }
}

fn start_of_period(text: &str) -> Verdict {
    if text == "24:00" {
        return Err("a period cannot start at 24:00; write 00:00, and name the next day".into());
    }
    time_of_day(text).map(drop)
}

pub(crate) fn time_of_day(text: &str) -> Result<Time, String> {
    let text = if text == "24:00" { "00:00" } else { text };
    // The parser alone would skip spaces, and take 9:3 for 09:03.
    let is_plain = matches!(
        text.as_bytes(),
        [b'0'..=b'9', b':', b'0'..=b'9', _] | [b'0'..=b'9', _, b':', b'0'..=b'9', _]
    );
    match Time::strptime("%H:%M", text) {
        Ok(time) if is_plain => Ok(time),
        _ => Err(format!("{} is not a time of day; write it like 09:30", quote(text))),
    }
}

/// Which end of a freeze a text gives. A date alone stands for the start or the end of that day.
#[derive(Clone, Copy)]
enum Edge {
    Start,
    End,
}

fn moment(text: &str, zone: &TimeZone, edge: Edge) -> Result<Timestamp, String> {
    // Without an offset, the parser would ignore a zone in brackets.
    if text.contains('[') && text.parse::<Timestamp>().is_err() {
        return Err(format!("{} has brackets; name the zone in timeZone, or give an offset", quote(text)));
    }
    let local = || {
        let time = if text.contains(['T', 't', ' ']) {
            text.parse::<DateTime>()?
        } else {
            let date = text.parse::<Date>()?;
            match edge {
                Edge::Start => DateTime::from(date),
                Edge::End => DateTime::from(date.tomorrow()?),
            }
        };
        zone.to_timestamp(time)
    };
    text.parse()
        .or_else(|_| local())
        .map_err(|_| format!("{} is not a date; write it like 2026-12-24 or 2026-12-24T18:00", quote(text)))
}

fn check_freezes(window: &WindowCheck, at: &mut Reader) {
    for (index, freeze) in window.freezes.iter().enumerate() {
        at.key("freezes", |at| {
            at.item(index, |at| match freeze.period(&window.zone()) {
                Some(period) if period.is_empty() => at.problem_at("to", "must be after from"),
                None if at.sound(&["from", "to"]) => at.problem("lies too far from the present"),
                _ => {}
            })
        });
    }
}

impl WindowCheck {
    pub fn zone(&self) -> TimeZone {
        TimeZone::get(&self.time_zone).unwrap_or(TimeZone::UTC)
    }
}

impl Freeze {
    pub fn period(&self, zone: &TimeZone) -> Option<std::ops::Range<Timestamp>> {
        Some(moment(&self.from, zone, Edge::Start).ok()?..moment(&self.to, zone, Edge::End).ok()?)
    }
}
