//! Runs the checks that pods call for: each once per revision, and only after the server has recorded the run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use slipway_agent::{Agent, View};
use slipway_api::pb::{self, report::Report};
use slipway_api::trace::Span;
use slipway_core::gate::attempt::{Outcome, blocker};
use slipway_core::gate::{Lineage, Revision, Run, RunRole, RunState, Usage, momentary};
use slipway_core::spec::{CheckSpec, ResultSource};
use slipway_core::time::{Timestamp, Wake, after, elapsed};
use tokio::task::{AbortHandle, JoinSet};

use crate::checks::{Attempt, Checker, Slot};

/// How long after its run's deadline a `job` check may take to clean up.
const JOB_GRACE: Duration = Duration::from_secs(30);
/// An app's run begins once no further workload has joined it for this long.
const GATHERING: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, Hash)]
struct RunKey {
    revision: String,
    check: String,
    generation: u32,
}

struct ActiveRun {
    task: AbortHandle,
    /// The run has ended, and the task only waits for its result to be stored.
    has_result: Arc<AtomicBool>,
}

pub struct Supervisor {
    agent: Arc<Agent>,
    checker: Arc<Checker>,
    tasks: JoinSet<()>,
    active: HashMap<RunKey, ActiveRun>,
}

impl Supervisor {
    pub fn new(agent: Arc<Agent>) -> Supervisor {
        Supervisor {
            checker: Arc::new(Checker::new(agent.clone())),
            agent,
            tasks: JoinSet::new(),
            active: HashMap::new(),
        }
    }

    pub fn supervise(&mut self, view: &View<'_>, usage: &BTreeMap<String, Usage>, wake: &mut Wake) {
        while self.tasks.try_join_next().is_some() {}
        let mut open = HashSet::new();
        for (id, usage) in usage {
            let Some(revision) = view.desired.revisions.get(id) else { continue };
            for run in usage.running.iter().filter_map(|check| revision.runs.get(check)) {
                if run.state.is_open() {
                    let runner = view.judge.runner(revision, run);
                    let key = RunKey {
                        revision: runner.id.clone(),
                        check: run.check.clone(),
                        generation: run.generation,
                    };
                    self.keep_running(&key, &runner.runs[&run.check], &usage.lineage);
                    open.insert(key);
                } else if run.state == RunState::Passed
                    && run.role == RunRole::Required
                    && revision.still_needs(&run.check)
                {
                    self.reopen_if_lapsed(view, revision, run, wake);
                }
            }
        }
        // A result that waits for the server outlives its pods, or the next pod would have the check run again.
        let is_unstored = |key: &RunKey| {
            let revision = view.desired.revisions.get(&key.revision);
            let run = revision.and_then(|revision| revision.runs.get(&key.check));
            run.is_some_and(|run| run.state.is_open() && run.generation == key.generation)
        };
        self.active.retain(|key, active| {
            let is_wanted = open.contains(key) || (active.has_result.load(Relaxed) && is_unstored(key));
            if !is_wanted {
                active.task.abort();
            }
            is_wanted
        });
    }

    fn keep_running(&mut self, key: &RunKey, run: &Run, lineage: &Lineage) {
        if self.active.get(key).is_some_and(|active| !active.task.is_finished()) {
            return;
        }
        let task = Task {
            agent: self.agent.clone(),
            checker: self.checker.clone(),
            revision: key.revision.clone(),
            lineage: lineage.clone(),
            run: run.clone(),
        };
        let has_result = Arc::new(AtomicBool::new(false));
        let task = self.tasks.spawn(task.drive(has_result.clone()));
        self.active.insert(key.clone(), ActiveRun { task, has_result });
    }

    /// A window that has closed, or a canary that has sickened, takes its pass back until the release.
    fn reopen_if_lapsed(&self, view: &View<'_>, revision: &Revision, run: &Run, wake: &mut Wake) {
        let Ok(spec) = view.desired.config.check(&run.check) else { return };
        let Some(look) = momentary::look(spec, &view.desired.canaries, view.now) else { return };
        wake.merge(look.changes);
        if let Err(saw) = look.verdict {
            let mut run = Run { consecutive_passes: 0, ..run.clone() };
            run.start(&saw, view.now);
            report(&self.agent, &revision.id, &run);
        }
    }
}

fn report(agent: &Agent, revision: &str, run: &Run) {
    agent.offer(
        format!("run/{revision}/{}", run.check),
        Report::Progress(pb::RunProgress { revision_id: revision.to_owned(), run: Some(run.into()) }),
    );
}

/// One run, from where the store says that it stands. It is aborted when the stream shows it finished.
struct Task {
    agent: Arc<Agent>,
    checker: Arc<Checker>,
    revision: String,
    lineage: Lineage,
    run: Run,
}

impl Task {
    async fn drive(mut self, has_result: Arc<AtomicBool>) {
        let mut is_resumed = true;
        while self.run.state.is_open() {
            let (spec, revision) = self.ready_to_attempt().await;
            self.announce_start(&spec);
            // Time in which no pod or no agent was there to make attempts does not count against the run.
            let is_overdue =
                |run: &Run| run.deadline(&spec).is_some_and(|deadline| deadline <= Timestamp::now());
            if std::mem::take(&mut is_resumed)
                && is_overdue(&self.run)
                && matches!(spec.source(), Some(ResultSource::Call | ResultSource::Present))
            {
                self.run.started_at = Some(Timestamp::now());
            }
            // The wait for a slot does not count against the run either.
            let queued_at = Timestamp::now();
            let slot = self.checker.slot(&self.run.check, &spec, &revision).await;
            if slot.is_some() {
                self.run.started_at =
                    self.run.started_at.map(|start| after(start, elapsed(queued_at, Timestamp::now())));
            }
            // A Job watches the deadline itself, so that it is cleaned up and says why it did not end.
            let grace = if spec.source() == Some(ResultSource::Job) { JOB_GRACE } else { Duration::ZERO };
            let left = self
                .run
                .deadline(&spec)
                .map_or(Duration::MAX, |deadline| elapsed(Timestamp::now(), deadline) + grace);
            tokio::time::timeout(left, self.attempt_and_pause(&spec, &revision, slot)).await.ok();
            if self.run.state.is_open() && is_overdue(&self.run) {
                if spec.source() == Some(ResultSource::Server) {
                    self.take_stored_message();
                }
                self.run.time_out(&spec, Timestamp::now());
            }
        }
        has_result.store(true, Relaxed);
        tracing::info!(revision = self.revision, check = self.run.check, "a run ended as {}", self.run.state);
        loop {
            report(&self.agent, &self.revision, &self.run);
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }

    /// No attempt rewrites the message of a run that waits for a person, so an obstacle that has gone is
    /// taken out here.
    fn announce_start(&mut self, spec: &CheckSpec) {
        let awaits_person = spec.source() == Some(ResultSource::Verdict);
        let message = if awaits_person { "waiting for `slipway approve`" } else { "started" };
        if self.run.state == RunState::Pending || (awaits_person && self.run.message != message) {
            self.run.start(message, Timestamp::now());
            report(&self.agent, &self.revision, &self.run);
        }
    }

    fn take_stored_message(&mut self) {
        self.agent.view(|view| {
            let revision = view.desired.revisions.get(&self.revision);
            if let Some(stored) = revision.and_then(|revision| revision.runs.get(&self.run.check)) {
                self.run.message.clone_from(&stored.message);
            }
        });
    }

    /// Waits until nothing stands in the run's way. Workloads that are applied together appear one by one, so
    /// an app's run also waits for those, unless they say which version of it they are.
    async fn ready_to_attempt(&mut self) -> (Arc<CheckSpec>, Arc<Revision>) {
        loop {
            let (spec, revision) = self.unblocked().await;
            if self.run.lead.is_empty()
                || self.run.state != RunState::Pending
                || !revision.app_version.is_empty()
            {
                return (spec, revision);
            }
            let members = || self.agent.view(|view| view.judge.round(&self.run).len());
            let before = members();
            if tokio::time::timeout(GATHERING, self.agent.wait_until(|| members() > before)).await.is_err() {
                return self.unblocked().await;
            }
        }
    }

    /// Waits for the Check to exist and for those that it runs after to pass.
    async fn unblocked(&mut self) -> (Arc<CheckSpec>, Arc<Revision>) {
        let mut changes = self.agent.changes.subscribe();
        loop {
            let ready = self.agent.view(|view| {
                let spec = view.desired.config.check(&self.run.check)?;
                let revision =
                    view.desired.revisions.get(&self.revision).ok_or("the revision is not recorded")?;
                if let Some(first) = blocker(spec, revision) {
                    return Err(format!("runs after {first}"));
                }
                match view.judge.obstacle_in_app(revision, &self.run, spec) {
                    Some(why) => Err(why),
                    None => Ok((spec.clone(), revision.clone())),
                }
            });
            match ready {
                Ok(ready) => return ready,
                Err(why) if why != self.run.message => {
                    self.run.message = why;
                    report(&self.agent, &self.revision, &self.run);
                }
                Err(_) => {}
            }
            changes.changed().await.ok();
        }
    }

    async fn attempt_and_pause(&mut self, spec: &Arc<CheckSpec>, revision: &Revision, slot: Option<Slot>) {
        let look = || self.agent.view(|view| momentary::look(spec, &view.desired.canaries, view.now));
        let (seen, before) = (look(), (self.run.state, self.run.message.clone()));
        let span = Span::new("check attempt", Some(revision.trace()))
            .with("check", &self.run.check)
            .with("type", spec.type_name());
        let outcome = match &seen {
            _ if matches!(spec.source(), Some(ResultSource::Verdict | ResultSource::Server)) => None,
            Some(look) => {
                Some(Outcome::of(look.verdict.is_ok(), look.verdict.clone().unwrap_or_else(|saw| saw)))
            }
            None => {
                let attempt =
                    Attempt { spec, revision, lineage: &self.lineage, run: &self.run, trace: span.context };
                Some(self.checker.attempt(&attempt).await)
            }
        };
        drop(slot);
        if let Some(outcome) = outcome {
            let span = span
                .with("result", outcome.state)
                .with("message", &outcome.message)
                .failed((outcome.state != RunState::Passed).then_some(outcome.state));
            self.run.record(spec, outcome, Timestamp::now());
            // A window may stay shut for days, and need not say so every few seconds.
            if seen.is_none() || before != (self.run.state, self.run.message.clone()) {
                span.with("attempt", self.run.attempts).emit();
                report(&self.agent, &self.revision, &self.run);
            }
        }
        if self.run.state.is_open() {
            let mut wake = seen.as_ref().map(|look| look.changes).unwrap_or_default();
            wake.at(after(Timestamp::now(), spec.interval));
            wake.merge(Wake(self.run.deadline(spec)));
            let pause = wake.0.map_or(spec.interval, |time| elapsed(Timestamp::now(), time));
            let is_different =
                || look().map(|now| now.verdict) != seen.as_ref().map(|then| then.verdict.clone());
            tokio::time::timeout(pause, self.agent.wait_until(is_different)).await.ok();
        }
    }
}
