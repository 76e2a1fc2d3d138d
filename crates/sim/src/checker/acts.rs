//! The rules that hold throughout a run, checked at each entry of the journal.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use slipway_core::cluster::{Name, Node, Phase, Pod};
use slipway_core::config::Config;
use slipway_core::spec::NodeGroupSpec;
use slipway_core::time::{Timestamp, elapsed, show};

use super::moves::Moves;
use super::{Judgement, Rule, Violation};
use crate::agent::STALE_AFTER;
use crate::fault::Outage;
use crate::journal::{Actor, Cause, Entry};
use crate::world::World;
use crate::world::aws::State;
use crate::world::kube::api::Change;
use crate::world::machines::node_name;

/// A call that was on its way when a pause began, or a view went stale, may land this much later.
const IN_FLIGHT: Duration = Duration::from_secs(2);
/// A purchase may be for pods that waited this long ago, since watches and saves can be slow.
const DEMAND_WINDOW: Duration = Duration::from_secs(10 * 60);

pub struct Checker {
    config: Config,
    /// How much of the journal has been read.
    read: usize,
    waiting: BTreeSet<Name>,
    /// Since when each number of pods has waited, oldest first.
    backlog: VecDeque<(Timestamp, usize)>,
    moves: Moves,
}

fn is_protected(pod: &Pod) -> bool {
    pod.annotation("cluster-autoscaler.kubernetes.io/safe-to-evict") == Some("false")
}

impl Checker {
    pub fn new(config: Config) -> Checker {
        Checker {
            moves: Moves::new(&config),
            config,
            read: 0,
            waiting: BTreeSet::new(),
            backlog: VecDeque::new(),
        }
    }

    /// Judges what has happened since the last call.
    pub fn check(&mut self, world: &World, changes: &[Change]) -> Result<(), Violation> {
        self.note_backlog(changes, world.env.now);
        self.moves.observe(changes);
        for (at, entry) in &world.env.journal.0[self.read..] {
            self.read += 1;
            let judgement = self.moves.judge(entry, world).and_then(|()| self.judge(entry, world));
            judgement.map_err(|(rule, what)| Violation { at: *at, rule, what })?;
        }
        Ok(())
    }

    fn note_backlog(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            let Change::Pod { old, new } = change else { continue };
            if let Some(pod) = new
                && pod.unschedulable
            {
                self.waiting.insert(pod.uid.clone());
            } else if let Some(pod) = old {
                self.waiting.remove(&pod.uid);
            }
        }
        if self.backlog.back().is_none_or(|(_, count)| *count != self.waiting.len()) {
            self.backlog.push_back((now, self.waiting.len()));
        }
        while self.backlog.get(1).is_some_and(|(since, _)| elapsed(*since, now) > DEMAND_WINDOW) {
            self.backlog.pop_front();
        }
    }

    /// The most pods that have waited at once within `DEMAND_WINDOW`.
    fn most_waiting(&self) -> usize {
        self.backlog.iter().map(|(_, count)| *count).max().unwrap_or(0)
    }

    fn spec(&self, pool: &str) -> &NodeGroupSpec {
        &self.config.node_groups[pool].spec
    }

    fn judge(&self, entry: &Entry, world: &World) -> Judgement {
        match entry {
            Entry::Resized { pool, from, to, by: Actor::Slipway } => {
                require_no_pause(world)?;
                if to > from { self.judge_growth(pool, *from, *to, world) } else { Ok(()) }
            }
            Entry::FleetCreated { pool, count, .. } => {
                require_no_pause(world)?;
                self.judge_launch(pool, *count, world)
            }
            Entry::Terminating { pool, instance, cause: Cause::Call { by: Actor::Slipway, decrement } } => {
                require_no_pause(world)?;
                require_fresh_view(world)?;
                self.judge_victim(pool, instance, world)?;
                // An instance with no Node never made up the minimum.
                let had_node = world.api.node(&node_name(instance)).is_some();
                if *decrement && had_node { self.judge_decrement(pool, world) } else { Ok(()) }
            }
            Entry::Terminating { pool, instance, cause: Cause::ScaleIn(Actor::Slipway) } => {
                self.judge_victim(pool, instance, world)
            }
            Entry::HookCompleted(instance) => {
                match world.aws.groups().values().find(|group| group.instance(instance).is_some()) {
                    Some(group) => self.judge_victim(&group.pool.name, instance, world),
                    None => Ok(()),
                }
            }
            Entry::Evicted { pod, by: Actor::Slipway } if is_protected(pod) => {
                Err((Rule::ProtectionHolds, format!("{} is evicted", pod.name)))
            }
            Entry::Evicted { by: Actor::Slipway, .. } => {
                require_no_pause(world).and(require_fresh_view(world))
            }
            Entry::NodeDeleted(node) => require_no_instance(node, world),
            Entry::Decided(decision) if decision.reason.trim().is_empty() => Err((
                Rule::EveryDecisionHasAReason,
                format!("{} of {} has none", decision.action, decision.subject),
            )),
            Entry::Breach(what) => Err((Rule::EngineKeepsItsContract, what.clone())),
            _ => Ok(()),
        }
    }

    fn judge_growth(&self, pool: &str, from: u32, to: u32, world: &World) -> Judgement {
        let spec = self.spec(pool);
        if to > spec.max_size {
            return Err((
                Rule::SizesHold,
                format!("{pool} is set to {to}, above its maxSize of {}", spec.max_size),
            ));
        }
        let running = world.aws.groups()[pool].live().count() as u32;
        let most_waiting = self.most_waiting();
        let is_for_pods = spec.headroom.is_none() && to > spec.min_size;
        let bought = to.saturating_sub(from.max(running)) as usize;
        let called_for = most_waiting + spec.min_size as usize + self.moves.may_buy(world.env.now);
        if is_for_pods && bought > called_for {
            let what =
                format!("{pool} goes from {from} to {to}, though at most {most_waiting} pods have waited");
            return Err((Rule::NoNodeIsBoughtTwice, what));
        }
        Ok(())
    }

    /// Only the fleet's own instances count against its size, since others may have come meanwhile.
    fn judge_launch(&self, pool: &str, count: u32, world: &World) -> Judgement {
        let (spec, group) = (self.spec(pool), &world.aws.groups()[pool]);
        let own =
            group.live().filter(|instance| instance.by_fleet.is_some()).count() + group.unattached().count();
        if own > spec.max_size as usize {
            let what = format!("{pool} has launched {own} instances, above its maxSize of {}", spec.max_size);
            return Err((Rule::SizesHold, what));
        }
        let most_waiting = self.most_waiting();
        let called_for = most_waiting + spec.min_size as usize + self.moves.may_buy(world.env.now);
        if spec.headroom.is_none() && count as usize > called_for {
            let what =
                format!("{pool} launches {count} instances, though at most {most_waiting} pods have waited");
            return Err((Rule::NoNodeIsBoughtTwice, what));
        }
        Ok(())
    }

    fn judge_decrement(&self, pool: &str, world: &World) -> Judgement {
        // An operator may put an instance on standby while a drain is under way.
        let group = &world.aws.groups()[pool];
        let on_standby = group.instances.iter().filter(|instance| instance.state == State::Standby).count();
        let (desired, min_size) = (group.desired + on_standby as u32, self.spec(pool).min_size);
        if desired < min_size {
            return Err((
                Rule::SizesHold,
                format!("{pool} is down to {desired}, below its minSize of {min_size}"),
            ));
        }
        Ok(())
    }

    /// Pods may go with a node that is long dead, and unprotected ones at a headroom policy's deadline.
    fn judge_victim(&self, pool: &str, instance: &str, world: &World) -> Judgement {
        let (name, now) = (node_name(instance), world.env.now);
        let Some(host) = world.api.hosts().get(&name) else { return Ok(()) };
        let unready_time = self.config.settings().scale_down.unready_time;
        if !host.node.ready && elapsed(host.node.ready_changed, now) >= unready_time {
            return Ok(());
        }
        let deadline = self.spec(pool).headroom.as_ref().map(|policy| policy.hard_delete_grace_period);
        let is_past_deadline =
            retired_for(&host.node, now).zip(deadline).is_some_and(|(age, most)| age >= most);
        for pod in host.workloads() {
            let is_undrained = pod.phase != Phase::Finished && pod.deleted.is_none_or(|end| now < end);
            if is_undrained && (is_protected(pod) || !is_past_deadline) {
                return Err((Rule::NoPodIsKilled, format!("{instance} is terminated under {}", pod.name)));
            }
        }
        Ok(())
    }
}

fn retired_for(node: &Node, now: Timestamp) -> Option<Duration> {
    let stamp = node.taint("slipway.dev/retiring")?.value().parse().ok()?;
    Some(elapsed(Timestamp::from_second(stamp).ok()?, now))
}

fn require_no_pause(world: &World) -> Judgement {
    match world.env.outages.age(&Outage::Paused, world.env.now) {
        Some(age) if age > IN_FLIGHT => {
            Err((Rule::PauseHolds, format!("it acts {} into a pause", show(age))))
        }
        Some(_) | None => Ok(()),
    }
}

fn require_fresh_view(world: &World) -> Judgement {
    let silence = world.env.outages.longest_silence(world.env.now);
    if silence > STALE_AFTER + IN_FLIGHT {
        return Err((Rule::NoActOnStaleView, format!("it acts with a watch silent for {}", show(silence))));
    }
    Ok(())
}

fn require_no_instance(node: &Node, world: &World) -> Judgement {
    let mut instances = world.aws.groups().values().flat_map(|group| &group.instances);
    if instances
        .any(|instance| node.instance.as_ref() == Some(&instance.id) && instance.state != State::Terminating)
    {
        return Err((Rule::NoPodIsKilled, format!("{} is deleted while its instance runs", node.name)));
    }
    Ok(())
}
