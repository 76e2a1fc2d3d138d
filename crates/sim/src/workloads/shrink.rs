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

#[derive(Clone)]
struct Deployment {
    app: Arc<App>,
    replicas: u32,
    full_size: u32,
}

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
    let mut deployments = Vec::new();
    for (number, (full_size, cpu, memory)) in DEPLOYMENTS.into_iter().enumerate() {
        let app = App::new(format!("s{number}"), cpu, memory);
        let app = Arc::new(App { start_time: Duration::ZERO, stop_time: Duration::ZERO, ..app });
        deployments.push(Deployment { app, replicas: 0, full_size });
    }
    let mut growing = VecDeque::from(deployments.clone());
    let (random, mut made) = (&mut StdRng::seed_from_u64(seed), 0);
    while !growing.is_empty() {
        let turn = random.random_range(0..growing.len().min(WORKERS));
        let deployment = &mut growing[turn];
        deployment.replicas += 1;
        made += 1;
        let scale = Action::Scale(deployment.app.clone(), deployment.replicas);
        scenario.at(Duration::from_secs(made) / PODS_A_SECOND, scale);
        if deployment.replicas == deployment.full_size {
            growing.remove(turn);
        }
    }
    for Deployment { app, full_size, .. } in deployments {
        scenario.at(PHASE, Action::Scale(app, (f64::from(full_size) * SHARE_LEFT).round() as u32));
    }
    scenario
}
