//! The table of measurements beside their targets, and the statistics that go into it.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Report(Vec<[String; 4]>);

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The value that this share of the samples does not exceed.
pub fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let at = (samples.len() - 1) as f64 * share;
    (samples[at.floor() as usize] + samples[at.ceil() as usize]) / 2.0
}

pub fn median(samples: Vec<f64>) -> f64 {
    quantile(samples, 0.5)
}

impl Report {
    /// Every target is an upper bound.
    pub fn add(&mut self, what: &str, measured: f64, unit: &str, target: impl Into<Option<f64>>) {
        let (target, shown) = (target.into(), format!("{} {unit}", (measured * 100.0).round() / 100.0));
        let verdict = target.map_or("", |target| if measured <= target { "met" } else { "MISSED" });
        eprintln!("  {what}: {shown} {verdict}");
        self.0.push([
            what.into(),
            shown,
            target.map(|target| format!("{target} {unit}")).unwrap_or_default(),
            verdict.into(),
        ]);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table
            .load_style(comfy_table::presets::ASCII_MARKDOWN)
            .set_header(["Workload", "Measured", "Target", ""])
            .add_rows(self.0.clone())
            .fmt(f)
    }
}
