//! The scenarios. Each is a function of its seed, or of its file.

pub mod ci;
pub mod faults;
pub mod instance_types;
pub mod shrink;
pub mod table;
pub mod trace;
pub mod web;

use std::borrow::Cow;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::json;
use slipway_core::cluster::{GPU, HOSTNAME_LABEL, PodTerm, Spread, ZONE_LABEL};
use slipway_core::selector::Selector;
use slipway_core::taint::{Taint, TaintEffect, Toleration};

use crate::scenario::{App, Machine, Pace, Pool, Scenario};

pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

/// With AWS's on-demand prices in us-east-1.
const fn machine(name: &'static str, vcpus: i64, memory_gib: i64, gpus: i64, price: f64) -> Machine {
    Machine { name: Cow::Borrowed(name), vcpus, memory_gib, gpus, price }
}

const M5_XLARGE: Machine = machine("m5.xlarge", 4, 16, 0, 0.192);
const M5_2XLARGE: Machine = machine("m5.2xlarge", 8, 32, 0, 0.384);
const C5_4XLARGE: Machine = machine("c5.4xlarge", 16, 32, 0, 0.68);
const M5_4XLARGE: Machine = machine("m5.4xlarge", 16, 64, 0, 0.768);
const R5_4XLARGE: Machine = machine("r5.4xlarge", 16, 128, 0, 1.008);
const M5_12XLARGE: Machine = machine("m5.12xlarge", 48, 192, 0, 2.304);
const G5_2XLARGE: Machine = machine("g5.2xlarge", 8, 32, 1, 1.212);
const G5_4XLARGE: Machine = machine("g5.4xlarge", 16, 64, 1, 1.624);
const G5_8XLARGE: Machine = machine("g5.8xlarge", 32, 128, 1, 2.448);
const G5_12XLARGE: Machine = machine("g5.12xlarge", 48, 192, 4, 5.672);
const G5_48XLARGE: Machine = machine("g5.48xlarge", 192, 768, 8, 16.288);

fn one_of<T: Copy, const N: usize>(choices: [T; N], random: &mut StdRng) -> T {
    choices[random.random_range(0..N)]
}

fn daemons() -> Vec<App> {
    let mut daemons = vec![App::new("network", 100, 128), App::new("logs", 100, 256)];
    for daemon in &mut daemons {
        daemon.needs.tolerations.push(Toleration { key: None, ..Toleration::exists("") });
    }
    daemons
}

/// A run with the default settings and no faults, on one group of each machine.
fn plain(seed: u64, machines: &[Machine], length: Duration) -> Scenario {
    let pool = |machine: &Machine| {
        let pool = Pool::new(&machine.name.replace('.', "-"), machine.clone(), 1000);
        if machine.gpus > 0 { for_gpus(pool) } else { pool }
    };
    Scenario {
        seed,
        pools: machines.iter().map(pool).collect(),
        daemons: daemons(),
        settings: json!({}),
        length,
        calm: 6 * HOUR,
        pace: Pace::Brisk,
        ..Scenario::default()
    }
}

pub fn thrifty_settings() -> serde_json::Value {
    json!({
        "scaleDown": {"unneededTime": "1m", "delayAfterAdd": "0s", "maxParallelDrains": 20},
        "disruption": {"consolidate": true},
    })
}

fn for_gpus(pool: Pool) -> Pool {
    Pool { taints: vec![Taint::new(GPU, "", TaintEffect::NoSchedule)], ..pool }
}

fn with_gpus(mut app: App, gpus: i64) -> App {
    if gpus > 0 {
        app.needs.requests.set(GPU, gpus);
        app.needs.tolerations.push(Toleration::exists(GPU));
    }
    app
}

fn own_pods(app: &App) -> Option<Selector> {
    Some(Selector { match_labels: [("app".to_owned(), app.name.clone())].into(), ..Selector::default() })
}

fn one_per_node(mut app: App) -> App {
    let term =
        PodTerm { label_selector: own_pods(&app), topology_key: HOSTNAME_LABEL.into(), ..PodTerm::default() };
    app.needs.anti_affinity.push(term);
    app
}

fn spread_over_zones(mut app: App, max_skew: u32) -> App {
    app.needs.spread.push(Spread {
        max_skew,
        topology_key: ZONE_LABEL.into(),
        when_unsatisfiable: "DoNotSchedule".into(),
        label_selector: own_pods(&app),
        ..Spread::default()
    });
    app
}
