//! One Auto Scaling group: it launches and terminates until it has its desired capacity.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use serde_json::json;
use slipway_core::cloud::{CloudError, LaunchFailure, ScalingGroup};
use slipway_core::cluster::Name;
use slipway_core::time::{Timestamp, after, elapsed};

use super::describe::{History, LONGEST_LAG, describe};
use super::fleets::FleetOrigin;
use super::{Ec2, Power};
use crate::agenda::Agenda;
use crate::fault::Outage;
use crate::journal::{Actor, Cause, Entry};
use crate::scenario::Pool;
use crate::world::env::Env;

/// How long an instance that replaces another is in service before that one is terminated.
const WARM_UP: Duration = Duration::from_secs(180);
/// No client can have seen a launch that is newer than this.
const UNSEEN: Duration = LONGEST_LAG.saturating_add(Duration::from_secs(1));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    InService,
    Standby,
    Terminating,
}

#[derive(Clone, Debug)]
pub struct Instance {
    pub id: String,
    pub zone: Name,
    pub state: State,
    /// Of the launch template.
    pub version: u32,
    /// The group's own pool, unless a fleet has launched it as another type.
    pub pool: Arc<Pool>,
    pub by_fleet: Option<FleetOrigin>,
    pub is_on: bool,
}

impl Instance {
    pub fn is_attached(&self) -> bool {
        self.by_fleet.as_ref().is_none_or(|origin| origin.is_attached)
    }
}

enum Event {
    Reconcile,
    EnterService(String),
    LeaveStandby(String),
    Reclaim(String),
    AnnounceHook(String),
    ShutDown(String),
    Forget(String),
    EndSwap,
}

/// AWS has launched an instance ahead of terminating another.
struct Swap {
    old: String,
    new: String,
    cause: Cause,
    began: Timestamp,
}

pub struct Group {
    pub pool: Arc<Pool>,
    pub max: u32,
    pub desired: u32,
    pub version: u32,
    /// Oldest first.
    pub instances: Vec<Instance>,
    /// What is to blame if it finds itself above its size.
    scale_in: Cause,
    is_refreshing: bool,
    swap: Option<Swap>,
    /// The zones in which a launch has just failed.
    avoided_zones: Vec<Name>,
    last_failure: Option<LaunchFailure>,
    events: Agenda<Event>,
    history: History,
}

impl Group {
    pub fn new(pool: Pool, now: Timestamp) -> Group {
        let mut group = Group {
            // Users give AWS a looser bound than Slipway, which must keep to its own.
            max: pool.max_size * 2,
            pool: Arc::new(pool),
            desired: 0,
            version: 1,
            instances: Vec::new(),
            scale_in: Cause::ScaleIn(Actor::Operator),
            is_refreshing: false,
            swap: None,
            avoided_zones: Vec::new(),
            last_failure: None,
            events: Agenda::default(),
            history: History::default(),
        };
        if let Some(original) = group.pool.clone().original.as_ref().map(|original| &original.group) {
            let running = |instance: &slipway_core::cloud::Instance| Instance {
                id: instance.id.clone(),
                zone: instance.zone.as_str().into(),
                state: State::InService,
                version: 1,
                pool: group.pool.clone(),
                by_fleet: None,
                is_on: true,
            };
            group.instances = original.live().map(running).collect();
            (group.desired, group.max) = (group.instances.len() as u32, original.max / original.unit());
        }
        group.history.add(describe(&group), now);
        group
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.events.next_due()
    }

    pub fn instance(&self, id: &str) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.id == id)
    }

    /// The instances that count towards the desired capacity.
    pub fn live(&self) -> impl Iterator<Item = &Instance> {
        let attached = self.instances.iter().filter(|instance| instance.is_attached());
        attached.filter(|instance| matches!(instance.state, State::Pending | State::InService))
    }

    /// Those that a fleet has launched for it, and that are neither in it nor ending.
    pub fn unattached(&self) -> impl Iterator<Item = &Instance> {
        self.instances
            .iter()
            .filter(|instance| !instance.is_attached() && instance.state != State::Terminating)
    }

    /// Of the instances that are being paid for.
    pub fn price_per_hour(&self) -> f64 {
        self.instances
            .iter()
            .filter(|instance| instance.is_on)
            .map(|instance| instance.pool.machine.price)
            .sum()
    }

    /// All or none. The caller has seen that each runs.
    pub fn attach(&mut self, ids: &[String], env: &mut Env) -> Result<(), CloudError> {
        if self.desired + ids.len() as u32 > self.max {
            return Err(CloudError::Refused(format!(
                "that would take the group above its maximum of {}",
                self.max
            )));
        }
        for instance in self.instances.iter_mut().filter(|instance| ids.contains(&instance.id)) {
            if let Some(origin) = &mut instance.by_fleet {
                origin.is_attached = true;
            }
            self.desired += 1;
            self.events.add(env.in_seconds(1..=5), Event::EnterService(instance.id.clone()));
            env.note(format!("{} is attached to {}", instance.id, self.pool.name));
        }
        self.changed(env);
        Ok(())
    }

    /// Protection begins when an instance enters service.
    pub fn is_protected(&self, instance: &Instance) -> bool {
        self.pool.has_scale_in_protection && instance.state != State::Pending
    }

    pub fn read(&self, env: &mut Env) -> Option<ScalingGroup> {
        let lag = match env.has(&Outage::AwsReadsLag) {
            true => env.random.random_range(Duration::ZERO..LONGEST_LAG),
            false => Duration::ZERO,
        };
        self.history.read(lag, env.now)
    }

    /// AWS gives an activity's time to the second.
    pub fn failure_since(&self, since: Timestamp) -> Option<LaunchFailure> {
        self.last_failure.clone().filter(|failure| failure.at.as_second() >= since.as_second())
    }

    /// Makes the change visible to reads, and has the group look at its size soon.
    fn changed(&mut self, env: &mut Env) {
        self.history.add(describe(self), env.now);
        let when = if self.pool.boot.is_some() { env.now } else { env.in_seconds(2..=6) };
        self.events.add(when, Event::Reconcile);
    }

    pub fn set_desired(&mut self, to: u32, by: Actor, env: &mut Env) -> Result<(), CloudError> {
        if to > self.max {
            return Err(CloudError::Refused(format!("{to} is above the group's maximum of {}", self.max)));
        }
        env.log(Entry::Resized { pool: self.pool.name.clone(), from: self.desired, to, by });
        if to < self.desired {
            self.scale_in = Cause::ScaleIn(by);
        }
        self.desired = to;
        self.changed(env);
        Ok(())
    }

    /// A second call for the same instance decrements again.
    pub fn terminate(
        &mut self,
        id: &str,
        decrement: bool,
        by: Actor,
        env: &mut Env,
    ) -> Result<(), CloudError> {
        if decrement {
            let refusal = || CloudError::Refused("that would take the group below its minimum".into());
            self.desired = self.desired.checked_sub(1).ok_or_else(refusal)?;
            // AWS has no way to make the call conditional on what the caller read.
            let unseen = self.swap.as_ref().filter(|swap| elapsed(swap.began, env.now) < UNSEEN);
            self.scale_in = unseen.map_or(Cause::ScaleIn(by), |swap| swap.cause);
        }
        self.end(id, Cause::Call { by, decrement }, env);
        self.changed(env);
        Ok(())
    }

    pub fn fail_health_check(&mut self, id: &str, env: &mut Env) {
        self.end(id, Cause::Unhealthy, env);
        self.changed(env);
    }

    /// It ends at that time, whatever runs on it.
    pub fn reclaim_at(&mut self, id: &str, time: Timestamp) {
        self.events.add(time, Event::Reclaim(id.to_owned()));
    }

    pub fn complete_hook(&mut self, id: &str, env: &mut Env) {
        if self.instance(id).is_some_and(|instance| instance.state == State::Terminating && instance.is_on) {
            env.log(Entry::HookCompleted(id.to_owned()));
            self.events.add(env.in_seconds(1..=3), Event::ShutDown(id.to_owned()));
        }
    }

    /// With a decrement, so that nothing is launched in its place.
    pub fn enter_standby(&mut self, id: &str, length: Duration, env: &mut Env) {
        if self.desired > 0 && self.change_state(id, State::InService, State::Standby) {
            self.desired -= 1;
            self.scale_in = Cause::ScaleIn(Actor::Operator);
            self.events.add(after(env.now, length), Event::LeaveStandby(id.to_owned()));
            self.changed(env);
        }
    }

    pub fn use_new_template(&mut self, env: &mut Env) {
        self.version += 1;
        self.changed(env);
    }

    /// Replaces the instances one at a time, protected ones too, launching before it terminates.
    pub fn refresh(&mut self, env: &mut Env) {
        self.is_refreshing = true;
        self.use_new_template(env);
    }

    pub fn run(&mut self, ec2: &mut Ec2, env: &mut Env) {
        while let Some(event) = self.events.take_due(env.now) {
            match event {
                Event::Reconcile => self.reconcile(ec2, env),
                Event::EnterService(id) => {
                    self.change_state(&id, State::Pending, State::InService);
                    self.changed(env);
                }
                Event::LeaveStandby(id) => {
                    if self.change_state(&id, State::Standby, State::InService) {
                        self.desired += 1;
                        env.note(format!("{id} leaves standby"));
                        self.changed(env);
                    }
                }
                Event::Reclaim(id) => {
                    self.end(&id, Cause::Interruption, env);
                    self.events.add(env.now, Event::ShutDown(id));
                    self.changed(env);
                }
                Event::AnnounceHook(id) => {
                    let action = json!({
                        "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
                        "LifecycleHookName": "slipway",
                        "EC2InstanceId": id,
                    });
                    ec2.queue.announce(
                        "aws.autoscaling",
                        "EC2 Instance-terminate Lifecycle Action",
                        action,
                        env.now,
                    );
                    env.log(Entry::Warned(id));
                }
                Event::ShutDown(id) if !self.instance(&id).is_some_and(|instance| instance.is_on) => {}
                Event::ShutDown(id) => {
                    for instance in self.instances.iter_mut().filter(|instance| instance.id == id) {
                        instance.is_on = false;
                    }
                    ec2.switches.push(Power::Off { instance: id.clone() });
                    self.events.add(env.in_seconds(10..=40), Event::Forget(id));
                }
                Event::Forget(id) => {
                    self.instances.retain(|instance| instance.id != id);
                    self.changed(env);
                }
                Event::EndSwap => self.end_swap(env),
            }
        }
    }

    fn change_state(&mut self, id: &str, from: State, to: State) -> bool {
        let found = self.instances.iter_mut().find(|instance| instance.id == id && instance.state == from);
        let Some(instance) = found else { return false };
        instance.state = to;
        true
    }

    fn end(&mut self, id: &str, cause: Cause, env: &mut Env) {
        let Some(instance) = self.instances.iter_mut().find(|instance| instance.id == id) else { return };
        env.log(Entry::Terminating { pool: self.pool.name.clone(), instance: id.to_owned(), cause });
        if instance.state != State::Terminating {
            instance.state = State::Terminating;
            let is_sudden =
                matches!(cause, Cause::Unhealthy | Cause::Interruption) || !instance.is_attached();
            let hook = if is_sudden { Duration::ZERO } else { self.pool.termination_hook };
            if self.pool.announces_hooks && !hook.is_zero() {
                self.events.add(env.now, Event::AnnounceHook(id.to_owned()));
            }
            self.events.add(after(env.in_seconds(1..=3), hook), Event::ShutDown(id.to_owned()));
        }
    }

    fn is_live(&self, id: &str) -> bool {
        self.live().any(|instance| instance.id == id)
    }

    /// The live instances, not counting one that a swap is about to end.
    fn capacity(&self) -> u32 {
        let is_swapping =
            self.swap.as_ref().is_some_and(|swap| self.is_live(&swap.old) && self.is_live(&swap.new));
        self.live().count() as u32 - u32::from(is_swapping)
    }

    fn zone_size(&self, zone: &str) -> usize {
        self.live().filter(|instance| *instance.zone == *zone).count()
    }

    fn reconcile(&mut self, ec2: &mut Ec2, env: &mut Env) {
        let before = env.journal.0.len();
        while self.capacity() < self.desired && self.launch(ec2, env).is_some() {}
        while self.capacity() > self.desired {
            let Some(victim) = self.victim() else { break };
            self.end(&victim, self.scale_in, env);
        }
        if self.capacity() == self.desired && self.swap.is_none() {
            self.avoided_zones.clear();
            self.begin_swap(ec2, env);
        }
        if env.journal.0.len() > before {
            self.history.add(describe(self), env.now);
        }
    }

    /// The default termination policy: the fullest zone, then the oldest template, then the oldest instance.
    fn victim(&self) -> Option<String> {
        let unprotected = self.live().filter(|instance| !self.is_protected(instance));
        let victim =
            unprotected.min_by_key(|instance| (Reverse(self.zone_size(&instance.zone)), instance.version));
        victim.map(|instance| instance.id.clone())
    }

    /// Into the emptiest zone. After a failure there, a later try goes to another.
    fn launch(&mut self, ec2: &mut Ec2, env: &mut Env) -> Option<String> {
        let open = self.pool.zones.iter().filter(|zone| !self.avoided_zones.contains(zone));
        let zone = open.min_by_key(|zone| self.zone_size(zone))?.clone();
        if env.has(&Outage::StockOut(self.pool.name.clone(), zone.clone())) {
            self.fail_to_launch(zone, env);
            return None;
        }
        let id = ec2.power_on(&self.pool, &zone);
        env.log(Entry::Launched { pool: self.pool.name.clone(), instance: id.clone(), zone: zone.clone() });
        self.events.add(env.in_seconds(5..=30), Event::EnterService(id.clone()));
        let (state, version) = (State::Pending, self.version);
        let pool = self.pool.clone();
        self.instances.push(Instance {
            id: id.clone(),
            zone,
            state,
            version,
            pool,
            by_fleet: None,
            is_on: true,
        });
        Some(id)
    }

    fn fail_to_launch(&mut self, zone: Name, env: &mut Env) {
        let message = format!("there is not enough {} capacity in {zone}", self.pool.machine.name);
        env.note(format!("{} fails to launch: {message}", self.pool.name));
        self.last_failure = Some(LaunchFailure { at: env.now, message });
        self.avoided_zones.push(zone);
        if self.avoided_zones.len() < self.pool.zones.len() {
            self.events.add(env.in_seconds(5..=20), Event::Reconcile);
        } else {
            self.avoided_zones.clear();
            self.events.add(env.in_seconds(50..=70), Event::Reconcile);
        }
    }

    fn begin_swap(&mut self, ec2: &mut Ec2, env: &mut Env) {
        let outdated = self.live().find(|instance| instance.version != self.version);
        let outdated = outdated.map(|instance| instance.id.clone());
        if outdated.is_none() {
            self.is_refreshing = false;
        }
        let (old, cause) = match self.is_refreshing {
            true => (outdated, Cause::Refresh),
            false => (self.unbalancing_instance(), Cause::Rebalance),
        };
        let Some(old) = old else { return };
        let Some(new) = self.launch(ec2, env) else { return };
        env.note(format!("{old} will make way for {new}, {cause}"));
        self.swap = Some(Swap { old, new, cause, began: env.now });
        self.events.add(after(env.now, WARM_UP), Event::EndSwap);
    }

    /// An instance of a zone that has at least two more than another.
    fn unbalancing_instance(&self) -> Option<String> {
        if !self.pool.rebalances_zones {
            return None;
        }
        let fewest = self.pool.zones.iter().map(|zone| self.zone_size(zone)).min()?;
        let victim = self.victim()?;
        (self.zone_size(&self.instance(&victim)?.zone) > fewest + 1).then_some(victim)
    }

    fn end_swap(&mut self, env: &mut Env) {
        let Some(Swap { old, new, cause, .. }) = self.swap.take() else { return };
        if self.is_live(&old) && self.is_live(&new) {
            self.end(&old, cause, env);
        }
        self.changed(env);
    }
}
