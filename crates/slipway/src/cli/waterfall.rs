//! A revision's timeline, drawn in the terminal.

use slipway_api::{pb, timeline};
use slipway_core::time::Timestamp;

const WIDTH: usize = 40;

/// A name, a bar and a duration for each step.
pub fn rows(steps: &[pb::Interval], now: Timestamp) -> Vec<Vec<String>> {
    let column = |place: f64| (place * WIDTH as f64).round() as usize;
    let mut rows = Vec::new();
    for bar in timeline::bars(steps, now) {
        let from = column(bar.from).min(WIDTH - 1);
        let length = column(bar.to).saturating_sub(from).clamp(1, WIDTH - from);
        let drawing = "·".repeat(from) + &"█".repeat(length) + &"·".repeat(WIDTH - from - length);
        rows.push(vec![bar.name.clone(), drawing, bar.duration()]);
    }
    rows
}

#[cfg(test)]
mod tests {
    use slipway_api::convert::timestamp;

    use super::*;

    #[test]
    fn bars_share_one_scale_and_an_open_step_runs_until_now() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let step = |name: &str, start, end: Option<i64>| pb::Interval {
            name: name.into(),
            start: timestamp(at(start)),
            end: timestamp(end.map(at)),
        };
        let rows = rows(&[step("boot", 10, Some(30)), step("hold", 0, None)], at(40));
        assert_eq!(rows[0], ["hold", &"█".repeat(40), "40.0s so far"]);
        assert_eq!(rows[1], ["boot", &format!("{0}{1}{0}", "·".repeat(10), "█".repeat(20)), "20.0s"]);
    }
}
