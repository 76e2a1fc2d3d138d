//! Cost samples as SVG paths: the groups stacked, and a line for perfect packing.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use slipway_api::convert::time;
use slipway_api::pb;
use slipway_core::time::{Timestamp, after, elapsed, show};

use super::wording::Usd;

/// Of the SVG's view box, which is stretched to fit.
const SIZE: f64 = 1000.0;
/// The style sheet has a colour for each, and one more for all the others.
const NAMED_GROUPS: usize = 7;
/// Each axis is cut into this many parts.
const PARTS: u32 = 4;
/// Gives each label of the time axis a minute of its own.
const SHORTEST_SPAN: Duration = Duration::from_secs(4 * 60);

pub struct Chart {
    /// The dearest first, which is at the bottom.
    pub layers: Vec<Layer>,
    pub packed_path: String,
    /// From the top.
    pub amounts: Vec<Usd>,
    pub times: Vec<String>,
    /// How long a sample lasts.
    pub step: String,
    /// Over the time in which an autoscaler reported.
    pub spent: Usd,
    pub packed: Usd,
}

pub struct Layer {
    pub name: String,
    pub path: String,
    pub spent: Usd,
}

/// One sample, as it is drawn.
struct Column {
    left: f64,
    right: f64,
    /// It follows the one before without a gap.
    is_joined: bool,
}

impl Chart {
    /// From the first sample until now. `None` if nothing has cost anything.
    pub fn new(history: &pb::ListCostSamplesResponse, now: Timestamp) -> Option<Chart> {
        let samples = &history.samples;
        let highest = samples.iter().map(|sample| sample.per_hour.values().sum()).fold(0.0, f64::max);
        if highest <= 0.0 {
            return None;
        }
        let step = round_up(highest / f64::from(PARTS));
        let y = |amount: f64| SIZE - SIZE * amount / (step * f64::from(PARTS));

        let starts: Vec<Timestamp> = samples.iter().map(|sample| time(sample.start).unwrap_or(now)).collect();
        let span = elapsed(starts[0], now).max(SHORTEST_SPAN);
        let length = Duration::from_secs(history.seconds.into());
        let columns = columns(&starts, length, span);
        let over_time = |amounts: &[f64]| {
            let hours = samples.iter().map(|sample| f64::from(sample.observed_seconds) / 3600.0);
            Usd::new(amounts.iter().zip(hours).map(|(amount, hours)| amount * hours).sum(), false)
        };

        // Each layer is filled down to the axis, and the lower ones are drawn over the higher.
        let mut layers = Vec::new();
        let mut tops = vec![0.0; samples.len()];
        for (name, amounts) in series(samples) {
            for (top, amount) in tops.iter_mut().zip(&amounts) {
                *top += amount;
            }
            let path = area(&columns, tops.iter().map(|top| y(*top)));
            layers.push(Layer { name, path, spent: over_time(&amounts) });
        }
        let packed: Vec<f64> = samples.iter().map(|sample| sample.packed_per_hour).collect();
        let format = if span > Duration::from_secs(4 * 24 * 3600) { "%b %-d" } else { "%a %H:%M" };
        let label = |part| after(starts[0], span * part / PARTS).strftime(format).to_string();
        Some(Chart {
            layers,
            packed_path: line(&columns, packed.iter().map(|amount| y(*amount))),
            amounts: (0..=PARTS).rev().map(|part| Usd::new(step * f64::from(part), false)).collect(),
            times: (0..=PARTS).map(label).collect(),
            step: show(length),
            spent: over_time(&tops),
            packed: over_time(&packed),
        })
    }
}

/// To a number that reads well on an axis.
fn round_up(amount: f64) -> f64 {
    let power = 10f64.powf(amount.log10().floor());
    let round = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0].map(|digits| digits * power);
    round.into_iter().find(|round| *round >= amount).unwrap_or(10.0 * power)
}

fn columns(starts: &[Timestamp], length: Duration, span: Duration) -> Vec<Column> {
    let x = |offset: Duration| SIZE * offset.as_secs_f64() / span.as_secs_f64();
    let (mut columns, mut last_end) = (Vec::new(), None);
    for start in starts {
        let begins = elapsed(starts[0], *start).min(span);
        let ends = (begins + length).min(span);
        columns.push(Column { left: x(begins), right: x(ends), is_joined: last_end == Some(begins) });
        last_end = Some(ends);
    }
    columns
}

/// The dearest groups, each with its amount in every sample, and then all others as one.
fn series(samples: &[pb::CostSample]) -> Vec<(String, Vec<f64>)> {
    let mut totals: BTreeMap<&str, f64> = BTreeMap::new();
    for (name, amount) in samples.iter().flat_map(|sample| &sample.per_hour) {
        *totals.entry(name).or_default() += amount;
    }
    totals.retain(|_, total| *total > 0.0);
    let mut named: Vec<&str> = totals.keys().copied().filter(|name| !name.is_empty()).collect();
    named.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    named.truncate(NAMED_GROUPS);

    let mut series = Vec::new();
    for name in &named {
        let amounts = samples.iter().map(|sample| sample.per_hour.get(*name).copied().unwrap_or(0.0));
        series.push((name.to_string(), amounts.collect()));
    }
    if totals.len() > named.len() {
        let others = |sample: &pb::CostSample| {
            sample
                .per_hour
                .iter()
                .filter(|(name, _)| !named.contains(&name.as_str()))
                .map(|(_, amount)| amount)
                .sum()
        };
        series.push(("other groups".to_owned(), samples.iter().map(others).collect()));
    }
    series
}

fn line(columns: &[Column], heights: impl Iterator<Item = f64>) -> String {
    let mut path = String::new();
    for (Column { left, right, is_joined, .. }, y) in columns.iter().zip(heights) {
        let pen = if *is_joined { 'L' } else { 'M' };
        write!(path, "{pen}{left:.1} {y:.0}H{right:.1}").ok();
    }
    path
}

fn area(columns: &[Column], heights: impl Iterator<Item = f64>) -> String {
    let mut path = format!("M0 {SIZE}");
    for (Column { left, right, is_joined, .. }, y) in columns.iter().zip(heights) {
        if !is_joined {
            write!(path, "V{SIZE}H{left:.1}").ok();
        }
        write!(path, "V{y:.0}H{right:.1}").ok();
    }
    format!("{path}V{SIZE}Z")
}

#[cfg(test)]
mod tests {
    use slipway_api::convert::timestamp;

    use super::*;

    fn chart(samples: &[(i64, &[(&str, f64)])], now: i64) -> Option<Chart> {
        let hour = |hour: i64| Timestamp::from_second(hour * 3600).unwrap();
        let sample = |(start, groups): &(i64, &[(&str, f64)])| pb::CostSample {
            start: timestamp(hour(*start)),
            per_hour: groups.iter().map(|(name, amount)| (name.to_string(), *amount)).collect(),
            packed_per_hour: 1.0,
            observed_seconds: 3600,
        };
        Chart::new(
            &pb::ListCostSamplesResponse { samples: samples.iter().map(sample).collect(), seconds: 3600 },
            hour(now),
        )
    }

    #[test]
    fn groups_are_stacked_with_the_dearest_at_the_bottom() {
        let chart = chart(&[(0, &[("a", 1.0), ("b", 3.0)]), (1, &[("b", 2.0)])], 2).unwrap();
        let layers = Vec::from_iter(chart.layers.iter().map(|layer| (&*layer.name, &*layer.path)));
        assert_eq!(layers[0], ("b", "M0 1000V1000H0.0V250H500.0V500H1000.0V1000Z"));
        assert_eq!(layers[1], ("a", "M0 1000V1000H0.0V0H500.0V500H1000.0V1000Z"));
        assert_eq!([chart.spent, chart.packed].map(|sum| sum.to_string()), ["$6.00", "$2.00"]);
    }

    #[test]
    fn a_time_with_no_sample_is_a_gap_and_is_not_counted() {
        let chart = chart(&[(0, &[("a", 4.0)]), (3, &[("a", 4.0)])], 4).unwrap();
        assert_eq!(chart.packed_path, "M0.0 750H250.0M750.0 750H1000.0");
        assert_eq!(chart.spent.to_string(), "$8.00");
    }

    #[test]
    fn groups_beyond_the_colours_are_drawn_as_one() {
        let groups = ["a", "b", "c", "d", "e", "f", "g", "h", ""].map(|name| (name, 1.0));
        let last = chart(&[(0, &groups)], 1).unwrap().layers.pop().unwrap();
        assert_eq!((last.name.as_str(), last.spent.to_string().as_str()), ("other groups", "$2.00"));
    }

    #[test]
    fn nothing_is_drawn_of_nothing() {
        assert!(chart(&[], 1).is_none() && chart(&[(0, &[("a", 0.0)])], 1).is_none());
    }
}
