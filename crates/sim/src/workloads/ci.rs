//! A day of CI: pipelines start Jobs in bursts, mostly in working hours. No Job may be evicted.

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{C5_4XLARGE, HOUR, M5_4XLARGE, MINUTE, R5_4XLARGE, one_of, plain};
use crate::scenario::{Action, App, Scenario};

/// In millicores and MiB.
const SIZES: [(i64, i64); 5] = [(1000, 2048), (2000, 4096), (2000, 8192), (4000, 8192), (7000, 28672)];
/// A pipeline's Jobs take about this many core-minutes in all.
const WORK: f64 = 1600.0;
const NIGHT_SHARE: f64 = 0.1;

/// In working hours the Jobs ask for about half of `cores` on average, and for all of them at times.
pub fn scenario(seed: u64, cores: u32, hours: u32) -> Scenario {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut scenario = plain(seed, &[C5_4XLARGE, M5_4XLARGE, R5_4XLARGE], hours * HOUR);
    let busy_rate = f64::from(cores) / 2.0 / WORK;
    let mut pipelines = 0;
    for minute in 0..hours * 60 {
        let is_working_hour = (8..19).contains(&(minute / 60 % 24));
        let rate = if is_working_hour { busy_rate } else { busy_rate * NIGHT_SHARE };
        for _ in 0..rate as u32 + u32::from(random.random_bool(rate.fract())) {
            pipelines += 1;
            add_pipeline(&mut scenario, pipelines, minute * MINUTE, random);
        }
    }
    scenario
}

fn add_pipeline(scenario: &mut Scenario, number: u32, time: Duration, random: &mut StdRng) {
    let usual_minutes = random.random_range(4..=28);
    for job in 0..random.random_range(4..=60) {
        let (cpu, memory) = one_of(SIZES, random);
        let app = App { is_protected: true, ..App::new(format!("ci-{number}-{job}"), cpu, memory) };
        let run_time = random.random_range(usual_minutes / 2..=usual_minutes * 3 / 2) * MINUTE;
        scenario.at(time, Action::RunJob(Arc::new(app), run_time));
    }
}
