//! What the agent's tasks share: virtual time, the network to the world, and when they are killed.
//!
//! A kill is timed in moments. One moment passes as each effect begins, and one before and one after each
//! write, so a test can kill the agent at every point where that makes a difference.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::pending;
use futures::lock::{Mutex, OwnedMutexGuard};
use rand::RngExt;
use slipway_core::cloud::CloudError;
use slipway_core::cluster::Name;
use slipway_core::config::Config;
use slipway_core::drain::Clearance;
use slipway_core::fleet::Pauses;
use slipway_core::gate::{Judge, Scope};
use slipway_core::time::{Timestamp, after, elapsed};

use super::index::{Index, STALE_AFTER};
use crate::agenda::Agenda;
use crate::fault::{Milestone, Outage};
use crate::journal::START;
use crate::planted::Planted;
use crate::world::World;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// While AWS throttles or replies are lost, this share of the calls is hit.
const HIT_RATE: f64 = 0.6;
/// How many milliseconds a call takes each way.
const AWS_LATENCY: RangeInclusive<u64> = 20..=100;
const KUBE_LATENCY: RangeInclusive<u64> = 1..=5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Read,
    Write,
}

/// The agent dies this many moments after it next reaches the milestone.
#[derive(Clone, Copy)]
struct PlannedKill {
    milestone: Milestone,
    moments: u32,
}

pub struct Process {
    pub world: Rc<RefCell<World>>,
    pub config: Config,
    pub planted: Planted,
    pub index: RefCell<Index>,
    /// By node, why its drain is called off.
    pub call_offs: RefCell<BTreeMap<Name, String>>,
    pub clearances: RefCell<BTreeMap<Name, Clearance>>,
    /// After how many more moments it dies. Zero once it has.
    moments_left: Cell<Option<u32>>,
    planned_kill: Cell<Option<PlannedKill>>,
    timers: RefCell<Agenda<oneshot::Sender<()>>>,
    listeners: RefCell<Vec<oneshot::Sender<()>>>,
    locks: RefCell<BTreeMap<String, std::sync::Arc<Mutex<()>>>>,
    /// Stands for the start of the run. Only differences from it are ever used.
    epoch: Instant,
}

impl Process {
    pub fn new(world: Rc<RefCell<World>>, config: Config, planted: Planted) -> Process {
        let cluster = planted.list(world.borrow().api.list());
        Process {
            world,
            config: planted.config(config),
            planted,
            index: RefCell::new(Index::new(cluster)),
            call_offs: RefCell::default(),
            clearances: RefCell::default(),
            moments_left: Cell::new(None),
            planned_kill: Cell::new(None),
            timers: RefCell::default(),
            listeners: RefCell::default(),
            locks: RefCell::default(),
            epoch: Instant::now(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.world.borrow().env.now
    }

    pub fn instant(&self) -> Instant {
        self.epoch + elapsed(START, self.now())
    }

    pub fn has(&self, outage: &Outage) -> bool {
        self.world.borrow().env.has(outage)
    }

    pub fn is_view_fresh(&self) -> bool {
        let silence = self.world.borrow().env.outages.longest_silence(self.now());
        self.planted.freshness(silence < STALE_AFTER)
    }

    pub fn pauses(&self) -> Pauses {
        self.planted.pauses(Pauses { all: self.has(&Outage::Paused), ..Pauses::default() })
    }

    pub fn judge<T>(&self, with: impl FnOnce(&Judge<'_>) -> T) -> T {
        with(&Judge {
            scope: &Scope::default(),
            config: &self.config,
            revisions: &Default::default(),
            canaries: &Default::default(),
            cluster: &self.index.borrow().cluster,
            gating_since: None,
            bypassed: false,
            now: self.now(),
        })
    }

    /// Replaces any kill that was planned. With `None` it lives on.
    pub fn kill_after(&self, moments: Option<u32>) {
        self.moments_left.set(moments);
        self.planned_kill.set(None);
    }

    pub fn kill_at(&self, milestone: Milestone, moments: u32) {
        self.planned_kill.set(Some(PlannedKill { milestone, moments }));
    }

    pub fn reach(&self, milestone: Milestone) {
        if let Some(kill) = self.planned_kill.get()
            && kill.milestone == milestone
            && !self.is_dead()
        {
            self.kill_after(Some(kill.moments));
        }
    }

    pub fn is_dead(&self) -> bool {
        self.moments_left.get() == Some(0)
    }

    /// A moment at which it may be killed. Returns whether it lives on.
    pub fn survives(&self) -> bool {
        self.moments_left.update(|moments| moments.map(|left| left.saturating_sub(1)));
        !self.is_dead()
    }

    /// Never returns once the agent is dead, so that its tasks do nothing more.
    async fn moment(&self, call: Call) {
        if self.is_dead() || (call == Call::Write && !self.survives()) {
            pending::<()>().await;
        }
    }

    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.borrow().next_due()
    }

    pub fn fire_timers(&self) {
        while let Some(timer) = self.timers.borrow_mut().take_due(self.now()) {
            timer.send(()).ok();
        }
    }

    pub async fn sleep_until(&self, time: Timestamp) {
        let (timer, fired) = oneshot::channel();
        self.timers.borrow_mut().add(time, timer);
        fired.await.ok();
    }

    pub async fn sleep(&self, pause: Duration) {
        self.sleep_until(after(self.now(), pause)).await;
    }

    /// Resolves at the next change to the index, its freshness, the call-offs or the clearances.
    pub async fn change(&self) {
        let (listener, told) = oneshot::channel();
        self.listeners.borrow_mut().push(listener);
        told.await.ok();
    }

    pub fn announce_change(&self) {
        for listener in self.listeners.take() {
            listener.send(()).ok();
        }
    }

    /// Held from the read that a write to the group rests on until the write.
    pub async fn lock(&self, group: &str) -> OwnedMutexGuard<()> {
        let lock = self.locks.borrow_mut().entry(group.to_owned()).or_default().clone();
        lock.lock_owned().await
    }

    fn is_hit_by(&self, outage: &Outage) -> bool {
        self.has(outage) && self.world.borrow_mut().env.random.random_bool(HIT_RATE)
    }

    /// The way there, the work, and the way back, each way taking a random time within `millis`.
    async fn round_trip<T>(
        &self,
        call: Call,
        millis: RangeInclusive<u64>,
        work: impl FnOnce(&mut World) -> T,
    ) -> T {
        let one_way = || self.world.borrow_mut().env.in_millis(millis.clone());
        self.sleep_until(one_way()).await;
        self.moment(call).await;
        let answer = work(&mut self.world.borrow_mut());
        self.moment(call).await;
        self.sleep_until(one_way()).await;
        answer
    }

    pub async fn aws<T>(
        &self,
        call: Call,
        work: impl FnOnce(&mut World) -> Result<T, CloudError>,
    ) -> Result<T, CloudError> {
        let timed_out = async || {
            self.sleep(CALL_TIMEOUT).await;
            Err(CloudError::Unknown("AWS did not answer in time".into()))
        };
        if self.has(&Outage::AwsIsDown) {
            return timed_out().await;
        }
        if self.is_hit_by(&Outage::AwsThrottles) {
            return self
                .round_trip(Call::Read, AWS_LATENCY, |_| Err(CloudError::Throttled("rate exceeded".into())))
                .await;
        }
        let answer = self.round_trip(call, AWS_LATENCY, work).await;
        if self.is_hit_by(&Outage::AwsLosesReplies) { timed_out().await } else { answer }
    }

    pub async fn kube<T>(
        &self,
        call: Call,
        work: impl FnOnce(&mut World) -> Result<T, String>,
    ) -> Result<T, String> {
        if self.has(&Outage::ApiServerIsDown) {
            return self
                .round_trip(Call::Read, KUBE_LATENCY, |_| Err("the connection was refused".into()))
                .await;
        }
        let answer = self.round_trip(call, KUBE_LATENCY, work).await;
        if call == Call::Write && self.is_hit_by(&Outage::ApiServerLosesReplies) {
            self.sleep(CALL_TIMEOUT).await;
            return Err("the API server did not answer in time".into());
        }
        answer
    }
}
