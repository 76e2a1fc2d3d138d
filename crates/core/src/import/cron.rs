//! A Karpenter budget's schedule and duration, as hours of the week.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value as Json, json};

use crate::spec::Day;
use crate::text::quote;

/// Times in this file are counted in minutes.
const DAY: usize = 24 * 60;
const WEEK: usize = 7 * DAY;
const MAX_PERIODS: usize = 48;
/// Cron counts from Sunday.
const DAY_NAMES: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];

/// The `allow` of a window in UTC, or why there is none that means the same.
pub(super) fn weekly_hours(schedule: &str, duration: Duration) -> Result<Vec<Json>, String> {
    let expanded = match schedule.trim() {
        "@hourly" => "0 * * * *",
        "@daily" | "@midnight" => "0 0 * * *",
        "@weekly" => "0 0 * * 0",
        other => other,
    };
    let [minutes, hours, "*" | "?", "*" | "?", days] = expanded.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return Err(format!("{} does not repeat every week", quote(schedule)));
    };
    let (minutes, hours, days) =
        (values(minutes, 59, &[])?, values(hours, 23, &[])?, values(days, 7, &DAY_NAMES)?);
    // By the minute, from Monday.
    let mut is_start = vec![false; WEEK];
    for day in &days {
        for hour in &hours {
            for minute in &minutes {
                is_start[(day + 6) % 7 * DAY + hour * 60 + minute] = true;
            }
        }
    }
    let (mut is_active, mut left) = (vec![false; WEEK], 0);
    // The week's last period may run on into its beginning.
    for minute in (0..WEEK).chain(0..WEEK) {
        if is_start[minute] {
            left = duration.as_secs().div_ceil(60);
        }
        is_active[minute] = left > 0;
        left = left.saturating_sub(1);
    }
    periods(&is_active)
}

fn periods(is_active: &[bool]) -> Result<Vec<Json>, String> {
    let mut days_by_period: BTreeMap<(usize, usize), Vec<Day>> = BTreeMap::new();
    for (day, minutes) in Day::ALL.iter().zip(is_active.chunks(DAY)) {
        let mut start = 0;
        for run in minutes.chunk_by(|a, b| a == b) {
            if run[0] {
                days_by_period.entry((start, start + run.len())).or_default().push(*day);
            }
            start += run.len();
        }
    }
    if days_by_period.is_empty() || days_by_period.len() > MAX_PERIODS {
        return Err(format!("it must make from 1 to {MAX_PERIODS} periods a day"));
    }
    let clock = |minute: usize| format!("{:02}:{:02}", minute / 60, minute % 60);
    let period = |((from, to), days)| json!({"days": days, "from": clock(from), "to": clock(to)});
    Ok(days_by_period.into_iter().map(period).collect())
}

/// One field, such as `*/15`, `9-17` or `mon,wed`.
fn values(field: &str, most: usize, names: &[&str]) -> Result<Vec<usize>, String> {
    let number = |text: &str| {
        let named = names.iter().position(|name| name.eq_ignore_ascii_case(text));
        named.or_else(|| text.parse().ok()).filter(|number| *number <= most)
    };
    // Sunday may be written as 7, but `1/2` does not run on to it.
    let open_end = names.len().checked_sub(1).unwrap_or(most);
    let item = |item: &str| {
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let (first, last) = match range.split_once('-') {
            _ if range == "*" || range == "?" => (0, most),
            Some((first, last)) => (number(first)?, number(last)?),
            None if step.is_some() => (number(range)?, open_end),
            None => (number(range)?, number(range)?),
        };
        let step = step.map_or(Some(1), |step| step.parse().ok().filter(|step| *step > 0))?;
        (first <= last).then(|| (first..=last).step_by(step))
    };
    let items: Option<Vec<_>> = field.split(',').map(item).collect();
    let items = items.ok_or_else(|| format!("{} is not a field of cron", quote(field)))?;
    let mut values: Vec<usize> = items.into_iter().flatten().collect();
    values.sort_unstable();
    values.dedup();
    Ok(values)
}
