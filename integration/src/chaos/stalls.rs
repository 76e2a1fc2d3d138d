//! Holds `slipway status` to account: it must not say "in order" while work has stood still for long.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::checker::{Violation, outstanding_work};
use super::stage::Stage;

/// A connection that goes silent must be noticed within a minute.
pub const NOTICE_WITHIN: Duration = Duration::from_secs(60);

pub struct Stalls {
    patience: Duration,
    /// Since when each piece of work has been due.
    due: HashMap<String, Instant>,
    /// How often `status` was asked about stalled work, and said that something was wrong.
    pub admitted: u32,
}

impl Stalls {
    pub fn new(patience: Duration) -> Stalls {
        Stalls { patience, due: HashMap::new(), admitted: 0 }
    }

    /// Each fault takes time to notice, and to recover from. So the wait counts from `last_upset`, when
    /// one last began or ended.
    pub fn check(&mut self, stage: &Stage, last_upset: impl Fn() -> Instant) -> Option<Violation> {
        let work = outstanding_work(stage)?;
        self.due.retain(|known, _| work.contains(known));
        for piece in work {
            self.due.entry(piece).or_insert_with(Instant::now);
        }
        let upset = last_upset();
        let stalled = self.due.iter().filter(|(_, since)| upset.max(**since).elapsed() > self.patience);
        let stalled: Vec<&String> = stalled.map(|(piece, _)| piece).collect();
        if stalled.is_empty() {
            return None;
        }
        let status = stage.cli("status", "");
        if status.code != 0 {
            self.admitted += 1;
            return None;
        }
        // It may have been done, or its fault ended, while `status` ran.
        let still_due = outstanding_work(stage)?;
        let piece = stalled.into_iter().find(|piece| still_due.contains(*piece) && last_upset() == upset)?;
        Some(Violation::StalledInOrder(format!("{piece}, and status says:\n{}", status.stdout)))
    }
}
