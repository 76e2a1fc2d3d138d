//! The loop: survey, plan, record, act.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use slipway_agent::{Agent, View, decision, sleep_until};
use slipway_api::pb;
use slipway_core::cloud::Cloud;
use slipway_core::cluster::Name;
use slipway_core::fleet::{Fleet, Pauses, Stage, Survey};
use slipway_core::scale_down;
use slipway_core::scale_up::{self, Demand};
use slipway_core::time::{Timestamp, Wake, after};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::cloud::{CloudView, Look, Poll};
use crate::memory::Keeper;
use crate::shadow::Shadow;
use crate::{drain, grow, status};

/// Changes that bring no new demand are planned for at most this often,
const REST: Duration = Duration::from_millis(200);
/// and in a large cluster so seldom that planning takes at most one part in this many of a CPU.
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(2);
/// A stream of new pods puts planning off for at most this many batch windows.
const MAX_WINDOWS: u32 = 20;

pub enum Done {
    Polled(Poll),
    Resized(grow::Resized),
    Drained(drain::Outcome),
    Looked(Look),
    Marked(Name),
    Nothing,
}

pub type Work = Pin<Box<dyn Future<Output = Done> + Send>>;

/// What one pass over the cluster concluded.
pub struct Plans {
    pub fleet: Fleet,
    pub up: scale_up::Plan,
    /// What would happen if the groups in dry run were live.
    pub shadow: Option<scale_up::Plan>,
    pub down: scale_down::Plan,
    pub wake: Wake,
}

pub struct Control {
    pub agent: Arc<Agent>,
    pub cloud: CloudView,
    pub memory: Keeper,
    pub pauses: Pauses,
    /// The drains under way, each with the means to call it off.
    pub drains: HashMap<Name, watch::Sender<Option<String>>>,
    /// Nodes whose retirement taint is being written.
    pub marking: BTreeSet<Name>,
    /// By group, its size changes that have failed in a row.
    pub failed_writes: HashMap<String, u32>,
    /// Work that starts once the memory that records it has been saved.
    pub queued: Vec<Work>,
    /// Why the memory cannot be saved, and so nothing starts.
    pub save_error: Option<String>,
    shadow: Shadow,
    pub tasks: JoinSet<Done>,
}

pub async fn run(
    agent: &Arc<Agent>,
    cloud: Arc<dyn Cloud>,
    scan_interval: Duration,
    metrics: &crate::Metrics,
    mut pauses: watch::Receiver<Option<Pauses>>,
) -> anyhow::Result<()> {
    let mut cloud = CloudView::new(cloud, scan_interval);
    let mut tasks = JoinSet::new();
    // AWS is asked first, and given a moment to answer, since a plan without it would be made again at once.
    let wanted = agent.view(wanted_groups);
    if !wanted.is_empty() {
        let poll = cloud.poll(&wanted, BTreeMap::new());
        tasks.spawn(async { Done::Polled(poll.await) });
    }
    let (memory, known) =
        tokio::join!(Keeper::load(agent), async { pauses.wait_for(Option::is_some).await.map(drop) });
    known?;
    let mut control = Control {
        agent: agent.clone(),
        cloud,
        memory,
        pauses: Pauses::default(),
        drains: HashMap::new(),
        marking: BTreeSet::new(),
        failed_writes: HashMap::new(),
        queued: Vec::new(),
        save_error: None,
        shadow: Shadow::default(),
        tasks,
    };
    if let Ok(Some(done)) = tokio::time::timeout(REST, control.tasks.join_next()).await {
        control.finish(done?);
    }
    let mut changes = agent.changes.subscribe();
    let (mut request, mut last_plan) = (None, Instant::now());
    loop {
        while let Some(done) = control.tasks.try_join_next() {
            control.finish(done?);
        }
        control.pauses = pauses.borrow_and_update().clone().unwrap_or_default();
        let (waiting, planned_at) = (*changes.borrow_and_update(), Instant::now());
        let (wanted, mut plans) = agent.view(|view| {
            let wanted = wanted_groups(view);
            let plans = control.step(view, &wanted);
            request.take().into_iter().for_each(|request| control.answer(view, &plans, request));
            (wanted, plans)
        });
        let planning = planned_at.elapsed();
        metrics.observe(&plans.fleet, planning, planned_at - std::mem::replace(&mut last_plan, planned_at));
        control.commit(&mut plans.wake).await;

        let is_coming = |group: &slipway_core::fleet::Group| {
            group.unlaunched > 0
                || group.members.iter().any(|member| member.stage == Stage::Starting && member.node.is_none())
        };
        let in_flight = plans.fleet.groups.iter().any(is_coming);
        let window = plans.fleet.settings.scale_up.batch_window;
        let mut changed = pin!(batch(
            &mut changes,
            waiting,
            window,
            planned_at + (planning * REST_FACTOR).clamp(REST, LONGEST_REST)
        ));
        let mut due = pin!(sleep_until(plans.wake));
        loop {
            let next_poll = control.cloud.next_poll(&wanted, in_flight);
            tokio::select! {
                () = &mut changed => {}
                () = &mut due => {}
                changed = pauses.changed() => changed?,
                asked = agent.request() => request = Some(asked),
                Some(done) = control.tasks.join_next() => if !control.finish(done?) {
                    continue;
                },
                () = tokio::time::sleep_until(next_poll.unwrap_or_else(Instant::now)), if next_poll.is_some() => {
                    let short = control.memory.groups.iter().filter(|(_, memory)| !memory.failing).filter_map(|(name, memory)| Some((name.clone(), memory.short_since?)));
                    let poll = control.cloud.poll(&wanted, short.collect::<BTreeMap<_, _>>());
                    control.tasks.spawn(async { Done::Polled(poll.await) });
                    continue;
                }
            }
            break;
        }
    }
}

/// The Auto Scaling groups that NodeGroups name.
pub fn wanted_groups(view: &View<'_>) -> BTreeSet<String> {
    view.desired.config.node_groups.values().map(|group| group.spec.auto_scaling_group.clone()).collect()
}

/// Resolves when it is time to plan again: soon after new pods stop coming, or at `rested` for any other change.
async fn batch(changes: &mut watch::Receiver<u64>, mut waiting: u64, window: Duration, rested: Instant) {
    changes.changed().await.ok();
    let mut more = async |within: Instant| {
        let latest = tokio::time::timeout_at(within, changes.wait_for(|count| *count != waiting))
            .await
            .ok()
            .and_then(|count| Some(*count.ok()?));
        latest.inspect(|latest| waiting = *latest).is_some()
    };
    if more(rested).await {
        let deadline = Instant::now() + window * MAX_WINDOWS;
        while Instant::now() < deadline && more(Instant::now() + window).await {}
    }
}

impl Control {
    fn step(&mut self, view: &View<'_>, wanted: &BTreeSet<String>) -> Plans {
        self.cloud.retain(wanted);
        self.memory.groups.retain(|name, _| wanted.contains(name));
        self.failed_writes.retain(|name, _| wanted.contains(name));
        let survey = Survey {
            config: &view.desired.config,
            cloud: &self.cloud.groups,
            cluster: view.cluster,
            pauses: &self.pauses,
            now: view.now,
        };
        let fleet = survey.fleet(&mut self.memory.groups);
        let demand = Demand::gather(view.cluster, &fleet.settings, &view.judge, view.now);
        let up = scale_up::plan(view.cluster, &fleet, &demand, false, view.now);
        let shadow = fleet
            .groups
            .iter()
            .any(|group| group.dry_run)
            .then(|| scale_up::plan(view.cluster, &fleet, &demand, true, view.now));
        let down = scale_down::plan(&fleet, &view.judge, &up.in_use());
        let mut wake = fleet.wake;
        wake.merge(demand.wake);
        wake.merge(up.wake);
        wake.merge(down.wake);
        let mut plans = Plans { fleet, up, shadow, down, wake };

        self.resume_drains(view);
        // A plan made before every group has been seen would buy from the first that answered.
        if wanted.iter().all(|group| self.cloud.has_seen(group)) {
            self.grow(view, &plans);
            self.trace_boots(view, &plans.fleet);
            self.shrink(view, &plans);
            self.shadow.compare(&self.agent, &mut plans, view.now);
        }
        status::report(&self.agent, view, &self.cloud, &plans);
        plans
    }

    /// Nothing is asked of AWS that a successor would not know of.
    async fn commit(&mut self, wake: &mut Wake) {
        let saved = self.memory.save().await;
        match &saved {
            Ok(()) => self.queued.drain(..).for_each(|work| drop(self.tasks.spawn(work))),
            Err(_) => wake.at(after(Timestamp::now(), Duration::from_secs(1))),
        }
        self.save_error =
            saved.err().map(|error| format!("starts nothing while it cannot record it: {error:#}"));
        let alert = self.save_error.as_ref().map(|why| pb::Alert::new("autoscaler", why));
        self.agent.set_alerts(crate::memory::ALERTS, alert.into_iter().collect());
    }

    /// Returns whether it calls for a new plan.
    fn finish(&mut self, done: Done) -> bool {
        let (now, settings) = self.agent.view(|view| (view.now, view.desired.config.settings()));
        match done {
            Done::Polled(poll) => {
                let (has_changed, failures) = self.cloud.polled(poll);
                if !has_changed && failures.is_empty() {
                    return false;
                }
                for (group, failure) in failures {
                    let reason = format!("a launch failed: {}", failure.message);
                    self.agent.decide(decision(self.subject(&group), "BackOff", &reason));
                    self.memory.groups.entry(group).or_default().launch_failed(
                        reason,
                        &settings.scale_up,
                        now,
                    );
                }
            }
            Done::Resized(resized) => self.resized(resized, &settings.scale_up, now),
            Done::Drained(outcome) => self.drained(outcome, now),
            Done::Nothing => {}
            Done::Looked(look) => _ = self.cloud.take(look),
            Done::Marked(node) => drop(self.marking.remove(&node)),
        }
        true
    }

    /// The subject of decisions about an Auto Scaling group.
    pub fn subject(&self, scaling_group: &str) -> String {
        let name = self.agent.view(|view| {
            view.desired
                .config
                .node_groups
                .iter()
                .find(|(_, group)| group.spec.auto_scaling_group == scaling_group)
                .map(|(name, _)| name.clone())
        });
        format!("nodegroup/{}", name.as_deref().unwrap_or(scaling_group))
    }
}
