//! The steps of a revision's timeline, which `slipway explain pod` and the console draw as a waterfall.

use std::time::Duration;

use slipway_core::gate::Revision;
use slipway_core::time::{Timestamp, elapsed, show};

use crate::convert::{time, timestamp};
use crate::pb;

/// Of steps that repeat for each node or pod, the earliest are drawn.
const MAX_ALIKE: usize = 3;

/// The latest hold, which began with the first pod or with a revocation. `end` is `None` while it lasts.
pub fn of_hold(revision: &Revision, end: Option<Timestamp>) -> pb::Interval {
    let start = revision.created_at.max(revision.released_until.unwrap_or_default());
    pb::Interval { name: "hold".into(), start: timestamp(start), end: timestamp(end) }
}

pub fn of_runs(revision: &Revision) -> impl Iterator<Item = pb::Interval> {
    revision.runs.values().map(|run| pb::Interval {
        name: format!("check {}", run.check),
        start: timestamp(run.started_at),
        end: timestamp(run.finished_at),
    })
}

/// The steps that agents recorded with a start and an end. `decisions` has the newest first.
pub fn of_decisions(decisions: &[pb::Decision]) -> Vec<pb::Interval> {
    let mut steps: Vec<pb::Interval> = Vec::new();
    for decision in decisions.iter().rev().filter(|decision| decision.started_at.is_some()) {
        let action = decision.action.to_lowercase();
        if steps.iter().filter(|step| step.name.split(' ').next() == Some(&action)).count() < MAX_ALIKE {
            let name = format!("{action} {}", decision.subject.rsplit('/').next().unwrap_or_default());
            steps.push(pb::Interval { name, start: decision.started_at, end: decision.first_at });
        }
    }
    steps
}

/// A step on the scale of the whole timeline, which runs from 0 to 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bar {
    pub name: String,
    pub from: f64,
    pub to: f64,
    pub is_open: bool,
    took: Duration,
}

impl Bar {
    /// "5.2s", or "3m10s so far".
    pub fn duration(&self) -> String {
        let is_seconds = (1..60).contains(&self.took.as_secs());
        let took = if is_seconds { format!("{:.1}s", self.took.as_secs_f64()) } else { show(self.took) };
        if self.is_open { format!("{took} so far") } else { took }
    }
}

/// In order of their start. A step that has not started is left out, and an open one runs until `now`.
pub fn bars(steps: &[pb::Interval], now: Timestamp) -> Vec<Bar> {
    let mut started: Vec<_> = steps.iter().filter_map(|step| Some((time(step.start)?, step))).collect();
    started.sort_by_key(|(start, _)| *start);
    let end_of = |step: &pb::Interval| time(step.end).unwrap_or(now);
    let Some(&(first, _)) = started.first() else { return Vec::new() };
    let last = started.iter().map(|(_, step)| end_of(step)).max().unwrap_or(first);
    let place = |at| elapsed(first, at).as_secs_f64() / elapsed(first, last).as_secs_f64().max(1e-9);
    let bar = |(start, step): (Timestamp, &pb::Interval)| Bar {
        name: step.name.clone(),
        from: place(start),
        to: place(end_of(step)),
        is_open: step.end.is_none(),
        took: elapsed(start, end_of(step)),
    };
    started.into_iter().map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hold_of_a_revoked_revision_starts_when_its_release_ended() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut revision = Revision::new("default", Default::default(), at(10));
        // One that was revoked before any release is marked with the epoch.
        for (released_until, start) in [(None, 10), (Some(0), 10), (Some(500), 500)] {
            revision.released_until = released_until.map(at);
            assert_eq!(time(of_hold(&revision, None).start), Some(at(start)));
        }
    }
}
