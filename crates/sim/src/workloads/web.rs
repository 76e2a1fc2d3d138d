//! A day of web services whose load swings fourfold, with rollouts in working hours.

use std::f64::consts::TAU;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{C5_4XLARGE, HOUR, M5_4XLARGE, MINUTE, R5_4XLARGE, one_of, one_per_node, plain};
use crate::scenario::{Action, App, Scenario};

const SERVICES: usize = 40;
/// In millicores and MiB.
const SIZES: [(i64, i64); 7] =
    [(250, 512), (500, 1024), (500, 4096), (1000, 2048), (1000, 4096), (2000, 4096), (2000, 16384)];
/// How often each service's replicas are set.
const SCALING_INTERVAL: Duration = Duration::from_secs(5 * 60);
const WARM_UP: Duration = HOUR;

/// The share of the peak, which is at 14:00 of the day after the warm-up, plus `shift` hours.
fn load(time: Duration, shift: f64) -> f64 {
    let hour = (time.as_secs_f64() - WARM_UP.as_secs_f64()) / 3600.0 - shift;
    0.625 + 0.375 * (TAU * (hour - 14.0) / 24.0).cos()
}

/// At the peak the pods ask for about `cores`.
pub fn scenario(seed: u64, cores: u32, hours: u32) -> Scenario {
    let random = &mut StdRng::seed_from_u64(seed);
    let length = WARM_UP + hours * HOUR;
    let mut scenario =
        Scenario { warm_up: WARM_UP, ..plain(seed, &[C5_4XLARGE, M5_4XLARGE, R5_4XLARGE], length) };
    let shares: Vec<f64> = (0..SERVICES).map(|_| random.random_range(0.2..1.0f64).powi(2)).collect();
    let total: f64 = shares.iter().sum();
    for (number, share) in shares.into_iter().enumerate() {
        let (cpu, memory) = one_of(SIZES, random);
        let peak = f64::from(cores) * share / total * 1000.0 / cpu as f64;
        let mut app = App::new(format!("web-{number}"), cpu, memory);
        app.budget = Some((peak as u32 / 10).max(1));
        app.start_time = Duration::from_secs(random.random_range(5..=30));
        if peak < 15.0 {
            app = one_per_node(app);
        }
        add_service(&mut scenario, &Arc::new(app), peak, random);
    }
    scenario
}

fn add_service(scenario: &mut Scenario, app: &Arc<App>, peak: f64, random: &mut StdRng) {
    let shift = random.random_range(-1.0..1.0);
    let (mut time, mut replicas) = (random.random_range(0..5) * MINUTE, 0);
    while time < scenario.length {
        let wanted = (peak * load(time, shift) * random.random_range(0.97..1.03)).ceil() as u32;
        if wanted != replicas {
            replicas = wanted;
            scenario.at(time, Action::Scale(app.clone(), replicas));
        }
        time += SCALING_INTERVAL;
    }
    for day in 0..scenario.length.as_secs().div_ceil(86_400) as u32 {
        for _ in 0..random.random_range(0..=3) {
            let time = WARM_UP + day * 24 * HOUR + random.random_range(9 * 60..17 * 60) * MINUTE;
            if time < scenario.length {
                scenario.at(time, Action::Rollout(app.clone()));
            }
        }
    }
}
