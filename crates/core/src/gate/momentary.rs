//! The checks that describe the present: `window` and `canary`.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::ToSpan;

use crate::spec::{CanaryCheck, CheckSpec, Day, WindowCheck, time_of_day};
use crate::time::{Timestamp, Wake};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CanaryHealth {
    pub healthy: u32,
    pub expected: u32,
}

pub struct Look {
    /// `Ok` if the check passes. Both results say what was seen.
    pub verdict: Result<String, String>,
    /// When the verdict may change with the time alone.
    pub changes: Wake,
}

/// `None` for a check of any other type. `canaries` holds only those with a fresh status.
pub fn look(spec: &CheckSpec, canaries: &BTreeMap<String, CanaryHealth>, now: Timestamp) -> Option<Look> {
    if let Some(check) = &spec.window {
        return Some(window(check, now));
    }
    let check = spec.canary.as_ref()?;
    Some(Look { verdict: canary(check, canaries.get(&check.name)), changes: Wake::default() })
}

fn canary(check: &CanaryCheck, health: Option<&CanaryHealth>) -> Result<String, String> {
    let Some(CanaryHealth { healthy, expected }) = health.copied().filter(|health| health.expected > 0)
    else {
        return Err(format!("no data: the Canary {} reports on no node", check.name));
    };
    let saw = format!("{} is healthy on {healthy} of {expected} nodes", check.name);
    let enough = u64::from(healthy) * 100 >= u64::from(expected) * u64::from(check.min_healthy_percent);
    if enough { Ok(saw) } else { Err(format!("{saw}, and {}% are needed", check.min_healthy_percent)) }
}

/// The allowed periods that start from yesterday to a week from now.
fn periods(check: &WindowCheck, now: Timestamp) -> Vec<Range<Timestamp>> {
    let zone = check.zone();
    let today = zone.to_datetime(now).date();
    let dates = (-1..=7).filter_map(|offset: i32| today.checked_add(offset.days()).ok());
    let period = |date: jiff::civil::Date, hours: &crate::spec::Hours| {
        let day = Day::ALL[usize::from(date.weekday().to_monday_zero_offset().unsigned_abs())];
        let (from, to) = (time_of_day(&hours.from).ok()?, time_of_day(&hours.to).ok()?);
        let end_date = if to <= from { date.tomorrow().ok()? } else { date };
        let range = zone.to_timestamp(date.to_datetime(from)).ok()?
            ..zone.to_timestamp(end_date.to_datetime(to)).ok()?;
        (hours.days.is_empty() || hours.days.contains(&day)).then_some(range)
    };
    dates.flat_map(|date| check.allow.iter().filter_map(move |hours| period(date, hours))).collect()
}

pub(crate) fn window(check: &WindowCheck, now: Timestamp) -> Look {
    let zone = check.zone();
    let show = |time: Timestamp| time.to_zoned(zone.clone()).strftime("%a %Y-%m-%d %H:%M %Z").to_string();
    let allowed = periods(check, now);
    let freezes: Vec<_> =
        check.freezes.iter().filter_map(|freeze| Some((freeze.period(&zone)?, freeze))).collect();
    let mut changes = Wake::default();
    let edges = allowed
        .iter()
        .chain(freezes.iter().map(|(period, _)| period))
        .flat_map(|period| [period.start, period.end]);
    for edge in edges.filter(|edge| *edge > now) {
        changes.at(edge);
    }

    let verdict = if let Some((period, freeze)) = freezes.iter().find(|(period, _)| period.contains(&now)) {
        Err(format!(
            "frozen until {}{}",
            show(period.end),
            freeze.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default()
        ))
    } else if check.allow.is_empty() || allowed.iter().any(|period| period.contains(&now)) {
        Ok("the window is open".to_owned())
    } else {
        let next = allowed.iter().map(|period| period.start).filter(|start| *start > now).min();
        Err(format!(
            "outside the allowed hours{}",
            next.map(|start| format!(" until {}", show(start))).unwrap_or_default()
        ))
    };
    Look { verdict, changes }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Reader;

    fn at(yaml: &str, time: &str) -> Look {
        let check: WindowCheck = Reader::read(crate::document::parse_str(yaml).unwrap().first()).unwrap();
        window(&check, time.parse().unwrap())
    }

    #[test]
    fn hours_are_local_and_follow_daylight_saving() {
        let office = "{timeZone: Europe/Berlin, allow: [{days: [Mon, Fri], from: '09:00', to: '17:00'}]}";
        assert!(at(office, "2026-03-27T08:00:00Z").verdict.is_ok());
        let weekend = at(office, "2026-03-27T16:00:00Z");
        assert_eq!(weekend.verdict.unwrap_err(), "outside the allowed hours until Mon 2026-03-30 09:00 CEST");
        assert_eq!(weekend.changes.0, "2026-03-30T07:00:00Z".parse().ok());
    }

    #[test]
    fn a_night_belongs_to_the_day_on_which_it_starts() {
        let night = "{allow: [{days: [Fri], from: '22:00', to: '02:00'}]}";
        assert!(at(night, "2026-03-28T01:59:00Z").verdict.is_ok());
        assert!(at(night, "2026-03-27T01:00:00Z").verdict.is_err());
    }

    #[test]
    fn a_freeze_includes_its_last_day() {
        let holidays = "{freezes: [{from: 2026-12-24, to: 2026-12-26, reason: holidays}]}";
        assert_eq!(
            at(holidays, "2026-12-26T23:59:00Z").verdict.unwrap_err(),
            "frozen until Sun 2026-12-27 00:00 UTC: holidays"
        );
        assert!(at(holidays, "2026-12-27T00:00:00Z").verdict.is_ok());
    }

    #[test]
    fn a_canary_on_no_node_is_no_pass() {
        let check = CanaryCheck { name: "c".into(), min_healthy_percent: 75 };
        let passes = |healthy, expected| canary(&check, Some(&CanaryHealth { healthy, expected })).is_ok();
        assert_eq!([passes(3, 4), passes(2, 4), passes(0, 0)], [true, false, false]);
        assert!(canary(&check, None).is_err());
    }
}
