//! What the tests of moves and interruptions share: a small stage, and questions to put to a run.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value as Json, json};
use slipway_core::decision::Action as Decided;
use slipway_core::time::elapsed;

use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Entry, START};
use crate::run::Run;
use crate::scenario::{Action, App, Machine, Pool, Scenario, ZONES};
use crate::workloads::{HOUR, MINUTE};

/// In one zone, with 4 GiB for each core.
pub fn pool(name: &str, vcpus: i64, price: f64) -> Pool {
    let machine = Machine { name: "test".into(), vcpus, memory_gib: vcpus * 4, gpus: 0, price };
    Pool { zones: vec![ZONES[0].into()], ..Pool::new(name, machine, 40) }
}

/// An hour, with timers of a minute.
pub fn stage(pools: Vec<Pool>, disruption: Json) -> Scenario {
    let settings = json!({
        "scaleUp": {"maxNodeProvisionTime": "5m", "initialBackoff": "2m"},
        "scaleDown": {"unneededTime": "1m", "delayAfterAdd": "0s", "maxParallelDrains": 20},
        "disruption": disruption,
    });
    Scenario { pools, settings, length: HOUR, calm: HOUR, ..Scenario::default() }
}

/// When the ballast of `spread_thin` goes.
pub const THINNED: Duration = Duration::from_secs(10 * 60);

/// Has nodes bought for large pods, lets the app's pods join them, and takes the large ones away.
pub fn spread_thin(
    scenario: &mut Scenario,
    nodes: u32,
    ballast_cpu: i64,
    app: App,
    replicas: u32,
) -> Arc<App> {
    let (ballast, app) =
        (Arc::new(App { is_protected: true, ..App::new("ballast", ballast_cpu, 64) }), Arc::new(app));
    scenario.at(Duration::ZERO, Action::Scale(ballast.clone(), nodes));
    scenario.at(5 * MINUTE, Action::Scale(app.clone(), replicas));
    scenario.at(THINNED, Action::Delete(ballast));
    app
}

pub fn outage(scenario: &mut Scenario, from: Duration, outage: Outage, length: Duration) {
    scenario.at(from, Action::Strike(Fault::Outage(outage, length)));
}

impl Run {
    /// From the start of the run.
    pub fn times(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Duration> {
        self.journal
            .0
            .iter()
            .filter(|(_, entry)| is_wanted(entry))
            .map(|(at, _)| elapsed(START, *at))
            .collect()
    }

    pub fn evictions(&self) -> Vec<Duration> {
        self.times(|entry| matches!(entry, Entry::Evicted { by: Actor::Slipway, .. }))
    }

    pub fn launches_of(&self, name: &str) -> Vec<Duration> {
        self.times(|entry| matches!(entry, Entry::Launched { pool, .. } if pool == name))
    }

    pub fn terminations_of(&self, name: &str) -> Vec<Duration> {
        self.times(|entry| matches!(entry, Entry::Terminating { pool, .. } if pool == name))
    }

    /// At the end.
    pub fn size_of(&self, name: &str) -> usize {
        self.launches_of(name).len() - self.terminations_of(name).len()
    }

    pub fn decisions(&self, action: Decided, text: &str) -> Vec<Duration> {
        self.times(|entry| matches!(entry, Entry::Decided(found) if found.action == action && found.reason.contains(text)))
    }

    /// Of any line of the timeline.
    pub fn mentions(&self, text: &str) -> Vec<Duration> {
        self.times(|entry| entry.to_string().contains(text))
    }
}
