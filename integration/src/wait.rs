//! Waiting for a condition, with a deadline and a panic that says what was last seen.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Far longer than anything should take, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until what `look` returns satisfies `holds`, and returns it.
#[track_caller]
pub fn eventually<T: Debug>(what: &str, mut look: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let patience = std::env::var("SANDBOX_PATIENCE")
        .ok()
        .and_then(|seconds| seconds.parse().ok())
        .map_or(PATIENCE, Duration::from_secs);
    let started = Instant::now();
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(
            started.elapsed() < patience,
            "gave up waiting until {what}; last saw {:.3000}",
            format!("{seen:?}")
        );
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(30), Duration::from_millis(400)),
        );
    }
}

#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    eventually(what, holds, |holds| *holds);
}
