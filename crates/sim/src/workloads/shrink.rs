//! Eight Deployments grow from nothing to 400 pods and are then cut to 160, on nodes that boot in 10s.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{C5_4XLARGE, HOUR, M5_4XLARGE, R5_4XLARGE};
use crate::scenario::{Action, App, Machine, Pool, Scenario, ZONES};

/// Replicas when grown, millicores and MiB.
const DEPLOYMENTS: [(u32, i64, i64); 8] = [
    (120, 250, 512),
    (80, 500, 4096),
    (64, 2000, 2048),
    (48, 1000, 6144),
    (40, 3000, 3072),
    (24, 1500, 14336),
    (16, 7000, 12288),
    (8, 5000, 40960),
];
const SHARE_LEFT: f64 = 0.4;
const PHASE: Duration = Duration::from_secs(5 * 60);
const BOOT: Duration = Duration::from_secs(10);
/// With its client's limits raised, kube-controller-manager makes pods this fast, for five ReplicaSets at once.
const PODS_A_SECOND: u32 = 100;
const WORKERS: usize = 5;

pub fn scenario(seed: u64) -> Scenario {
    let pool = |machine: Machine| Pool {
        zones: vec![ZONES[0].into()],
        is_ideal: true,
        boot: Some(BOOT),
        ..Pool::new(&machine.name.replace('.', "-"), machine, 2000)
    };
    let mut scenario = Scenario {
        seed,
        pools: [C5_4XLARGE, M5_4XLARGE, R5_4XLARGE].map(pool).into(),
        settings: json!({
            "scaleDown": {"unneededTime": "10s", "delayAfterAdd": "0s", "delayAfterFailure": "10s", "maxParallelDrains": 100},
            "disruption": {"consolidate": true, "budgets": [{"nodes": "100%"}]},
        }),
        phase: Some(PHASE),
        length: 2 * PHASE,
        calm: HOUR,
        ..Scenario::default()
    };
    let app = |(number, (_, cpu, memory)): (usize, &(u32, i64, i64))| {
        let app = App::new(format!("s{number}"), *cpu, *memory);
        Arc::new(App { start_time: Duration::ZERO, stop_time: Duration::ZERO, ..app })
    };
    let apps: Vec<_> = DEPLOYMENTS.iter().enumerate().map(app).collect();
    let mut queue: VecDeque<_> =
        apps.iter().zip(DEPLOYMENTS).map(|(app, (most, ..))| (app, 0, most)).collect();
    let (random, mut made) = (&mut StdRng::seed_from_u64(seed), 0);
    while !queue.is_empty() {
        let turn = random.random_range(0..queue.len().min(WORKERS));
        let (app, replicas, most) = &mut queue[turn];
        *replicas += 1;
        made += 1;
        scenario.at(Duration::from_secs(made) / PODS_A_SECOND, Action::Scale((*app).clone(), *replicas));
        if replicas == most {
            queue.remove(turn);
        }
    }
    for (app, (replicas, ..)) in apps.iter().zip(DEPLOYMENTS) {
        scenario.at(PHASE, Action::Scale(app.clone(), (f64::from(replicas) * SHARE_LEFT).round() as u32));
    }
    scenario
}
