//! The loop that drives the Engine: it takes a step when something has changed, and starts the effects.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use slipway_agent::{Agent, Request, sleep_until};
use slipway_core::autoscale::{Engine, Outcome, Poll, Snapshot};
use slipway_core::cloud::Cloud;
use slipway_core::fleet::Pauses;
use slipway_core::time::Wake;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::bill::Biller;
use crate::execute::Executor;
use crate::memory::Store;
use crate::{Metrics, requests, status};

/// Changes that bring no new demand are planned for at most this often,
const REST: Duration = Duration::from_millis(200);
/// and in a large cluster so seldom that planning takes at most one part in this many of a CPU.
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(2);
/// A stream of new pods puts planning off for at most this many batch windows.
const MAX_WINDOWS: u32 = 20;

struct Control<'a> {
    agent: &'a Arc<Agent>,
    metrics: &'a Metrics,
    engine: Engine,
    executor: Executor,
    biller: Biller,
    last_step: Instant,
}

/// When the step after this one is due.
struct Rest {
    wake: Wake,
    batch_window: Duration,
    until: Instant,
}

pub async fn run(
    agent: &Arc<Agent>,
    cloud: Arc<dyn Cloud>,
    queue: Option<&str>,
    scan_interval: Duration,
    metrics: &Metrics,
    mut pauses: watch::Receiver<Option<Pauses>>,
) -> anyhow::Result<()> {
    let store = Arc::new(Store::new(agent));
    let mut executor = Executor::new(agent.clone(), cloud, store.clone(), queue);
    // AWS is asked first, and given a moment to answer, since a plan without it would be made again at once.
    let poll = agent.view(|view| Poll::of(&view.desired.config));
    let has_groups = !poll.groups.is_empty();
    if has_groups {
        executor.poll(poll);
    }
    let (memory, known) =
        tokio::join!(store.load(agent), async { pauses.wait_for(Option::is_some).await.map(drop) });
    known?;
    let mut control = Control {
        agent,
        metrics,
        engine: Engine::new(memory),
        executor,
        biller: Biller::default(),
        last_step: Instant::now(),
    };
    if has_groups && let Ok(outcome) = tokio::time::timeout(REST, control.executor.outcome()).await {
        control.settle(outcome?)?;
    }

    control.executor.receive(false);
    let mut changes = agent.changes.subscribe();
    let mut request = None;
    loop {
        while let Some(outcome) = control.executor.ready_outcome()? {
            control.settle(outcome)?;
        }
        let paused = pauses.borrow_and_update().clone().unwrap_or_default();
        let waiting = *changes.borrow_and_update();
        let rest = control.step(&paused, request.take())?;

        let mut changed = pin!(batch(&mut changes, waiting, rest.batch_window, rest.until));
        let mut due = pin!(sleep_until(rest.wake));
        let mut needs_step = false;
        while !needs_step {
            let next_poll = control.executor.next_poll(control.engine.poll_pause(scan_interval));
            needs_step = true;
            tokio::select! {
                () = &mut changed => {}
                () = &mut due => {}
                changed = pauses.changed() => changed?,
                asked = agent.request() => request = Some(asked),
                outcome = control.executor.outcome() => needs_step = control.settle(outcome?)?,
                () = next_poll => {
                    control.executor.poll(control.engine.poll());
                    needs_step = false;
                }
            }
        }
    }
}

/// Resolves when it is time to plan again: soon after new pods stop coming, or at `rested` for any other change.
async fn batch(changes: &mut watch::Receiver<u64>, mut waiting: u64, window: Duration, rested: Instant) {
    changes.changed().await.ok();
    let mut more = async |within: Instant| {
        let latest = tokio::time::timeout_at(within, changes.wait_for(|count| *count != waiting)).await;
        let Ok(Ok(latest)) = latest else { return false };
        waiting = *latest;
        true
    };
    if more(rested).await {
        let deadline = Instant::now() + window * MAX_WINDOWS;
        while Instant::now() < deadline && more(Instant::now() + window).await {}
    }
}

impl Control<'_> {
    fn step(&mut self, pauses: &Pauses, request: Option<Request>) -> anyhow::Result<Rest> {
        let (began, is_fresh) = (Instant::now(), self.agent.has_fresh_view());
        let mut round = self.agent.view(|view| {
            let snapshot = Snapshot::new(&view.judge, pauses, is_fresh);
            let mut round = self.engine.step(snapshot);
            status::report(self.agent, view, &self.engine, &round);
            if let Some(request) = request {
                requests::answer(request, view, pauses, &mut self.engine, &mut round, &mut self.executor);
            }
            round
        });
        let planning = began.elapsed();
        self.executor.start(std::mem::take(&mut round.effects))?;
        self.metrics.observe_round(&round, planning, began - self.last_step);
        self.last_step = began;
        // A bill that lacks a group would be a dip in the chart.
        if self.engine.poll().groups.iter().all(|group| self.engine.has_seen(group.as_str())) {
            self.biller.report(self.agent, &round.plans.fleet);
        }
        Ok(Rest {
            wake: round.wake,
            batch_window: round.plans.fleet.settings.scale_up.batch_window,
            until: began + (planning * REST_FACTOR).clamp(REST, LONGEST_REST),
        })
    }

    /// Returns whether it calls for a step.
    fn settle(&mut self, outcome: Outcome) -> anyhow::Result<bool> {
        let settled = self.agent.view(|view| self.engine.settle(outcome, &view.desired.config, view.now));
        self.executor.start(settled.effects)?;
        Ok(settled.needs_step)
    }
}
