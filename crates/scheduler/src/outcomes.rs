//! Turns each revision's release or failure into spans and metrics, from the times that the store holds.

use std::collections::HashMap;

use slipway_agent::View;
use slipway_api::trace::{Context, Span};
use slipway_core::gate::{Revision, RunRole, RunState};
use slipway_core::time::elapsed;

use crate::metrics::Metrics;

#[derive(Default)]
pub struct Outcomes {
    generation: Option<u64>,
    /// By revision. `None` for one whose hold has not ended.
    known: HashMap<String, Option<Outcome>>,
}

/// How a revision's hold has ended.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Adopted,
    Released,
    Failed,
}

impl Outcome {
    fn as_str(self) -> &'static str {
        match self {
            Outcome::Adopted => "adopted",
            Outcome::Released => "released",
            Outcome::Failed => "failed",
        }
    }
}

fn outcome(revision: &Revision) -> Option<Outcome> {
    let has_run = |is_such: fn(RunState) -> bool| {
        revision.runs.values().any(|run| run.role == RunRole::Required && is_such(run.state))
    };
    match revision.released_at {
        Some(_) if has_run(|state| state == RunState::Adopted) => Some(Outcome::Adopted),
        Some(_) => Some(Outcome::Released),
        None => has_run(RunState::has_failed).then_some(Outcome::Failed),
    }
}

impl Outcomes {
    /// What had ended before this replica began to lead was reported by its predecessor.
    pub fn sweep(&mut self, view: &View<'_>, metrics: &Metrics) {
        let before = self.generation.replace(view.desired.generation);
        if before == self.generation {
            return;
        }
        let revisions = &view.desired.revisions;
        let changed = before.and_then(|generation| view.desired.changed_revisions(generation));
        let changed = changed.unwrap_or_else(|| {
            self.known.retain(|id, _| revisions.contains_key(id));
            revisions.keys().map(String::as_str).collect()
        });
        for id in changed {
            let Some(revision) = revisions.get(id) else {
                self.known.remove(id);
                continue;
            };
            let now = outcome(revision);
            let is_news = self.known.insert(id.to_owned(), now) != Some(now) && before.is_some();
            if is_news && let Some(outcome) = now {
                report(revision, outcome, metrics);
            }
        }
    }
}

fn report(revision: &Revision, outcome: Outcome, metrics: &Metrics) {
    metrics.deployments.get_or_create(&[("outcome", outcome.as_str())]).inc();
    if outcome == Outcome::Released
        && revision.revocations == 0
        && let Some(released) = revision.released_at
    {
        metrics.hold_seconds.observe(elapsed(revision.created_at, released).as_secs_f64());
    }
    let span = |name: &str, parent| {
        let span = Span { end: revision.released_at, ..Span::new(name, parent) }.since(revision.created_at);
        span.with("revision", &revision.id)
            .with("workload", &revision.identity)
            .with("outcome", outcome.as_str())
    };
    let hold = revision.runs.values().fold(span("hold", Some(revision.trace())), |hold, run| {
        hold.with(&format!("check.{}", run.check), format!("{}: {}", run.state, run.message))
    });
    hold.failed((outcome == Outcome::Failed).then_some("a check did not pass")).emit();
    // The root span has a fixed id, so it is sent only at the first release. Until then a failed revision
    // may yet be retried.
    if revision.released_at.is_some() && revision.revocations == 0 {
        let root = span("revision", Context::parse(&revision.traceparent))
            .with("images", revision.identity.images.join(" "));
        Span { context: revision.trace(), ..root }.emit();
    }
}
