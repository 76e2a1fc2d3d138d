//! A fault run: rollouts, verdicts and config changes go on while parts fail, under a checker's eye.
//!
//! The seed fixes which faults and changes come in which order. How they overlap is up to the machine.

mod checker;
mod faults;
mod stage;
mod stalls;
mod strikes;
mod traffic;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use checker::{Checker, Violation};
use faults::Fault;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
pub use stage::Stage;
pub use stalls::Stalls;
use strikes::{Signals, Striker};
pub use traffic::Traffic;

const CHECK_EVERY: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Report {
    /// How often each fault struck.
    pub faults: BTreeMap<String, u32>,
    pub acknowledged_writes: usize,
    pub pods_started: usize,
    pub instances_ended: usize,
    /// How often work was found stalled, with `status` saying that something was wrong.
    pub stalls_admitted: u32,
    /// From the end of the last fault until every rollout was complete.
    pub recovery: Duration,
}

/// Panics at the first violation, and if the cluster does not converge. The long faults come last, and
/// successive seeds take them in turn.
pub fn run(seed: u64, brief_faults: u32, long_faults: usize, tell: impl Fn(&str) + Sync) -> Report {
    let (stage, signals) = (Stage::start(), Signals::default());
    let (traffic, mut checker) = (Traffic::start(&stage), Checker::default());
    let mut stalls = Stalls::new(stalls::NOTICE_WITHIN);
    let mut check = || {
        stage.revive();
        let mut violations = checker.check(&stage, &traffic.acknowledged());
        violations.extend(stalls.check(&stage, || *signals.last_upset.lock()));
        assert!(violations.is_empty(), "seed {seed}: {violations:#?}");
    };

    let mut random = StdRng::seed_from_u64(seed);
    let struck = std::thread::scope(|scope| {
        let (mut changes, mut strikes) = (StdRng::from_rng(&mut random), StdRng::from_rng(&mut random));
        let (signals, stage, traffic, tell) = (&signals, &stage, &traffic, &tell);
        scope.spawn(move || {
            while !signals.is_over.load(Ordering::Relaxed) {
                if !signals.are_users_waiting.load(Ordering::Relaxed) {
                    traffic.step(stage, &mut changes);
                }
                std::thread::sleep(Duration::from_millis(changes.random_range(100..700)));
            }
        });
        let striking = scope.spawn(move || {
            let mut striker = Striker::new(stage, signals, tell);
            striker.strike_briefly(brief_faults, &mut strikes);
            let long = Fault::long();
            let first = (seed % long.len() as u64) as usize;
            for fault in long.into_iter().cycle().skip(first).take(long_faults) {
                striker.strike_for_long(fault, &mut strikes);
            }
            striker.struck
        });
        // Set on a violation too, so that the other threads end.
        let _ending = SetOnDrop(&signals.is_over);
        while !striking.is_finished() {
            check();
            std::thread::sleep(CHECK_EVERY);
        }
        striking.join().unwrap()
    });

    tell("the faults are over");
    let mut settle = |what: &str, lacking: &dyn Fn() -> Vec<String>| {
        crate::eventually(
            &format!("{what} (seed {seed})"),
            || {
                check();
                lacking()
            },
            Vec::is_empty,
        );
    };
    let calm = Instant::now();
    settle("the last rollouts are approved", &|| traffic.finish(&stage));
    settle("every rollout is complete", &|| checker::unconverged(&stage));
    let recovery = calm.elapsed();
    traffic.stop(&stage);
    settle("the groups are back at zero", &|| checker::leftovers(&stage));
    Report {
        faults: struck,
        acknowledged_writes: traffic.acknowledged().len(),
        pods_started: checker.pods_started(),
        instances_ended: checker.instances_seen(),
        stalls_admitted: stalls.admitted,
        recovery,
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
