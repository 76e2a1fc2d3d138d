//! Bugs that the checker must catch. Each falsifies something that the Engine is told or asks for, so
//! that it behaves as if the bug were in its own code.

use std::sync::Arc;

use slipway_core::cloud::CloudError;
use slipway_core::cluster::{Cluster, Node, Pod};
use slipway_core::config::Config;
use slipway_core::drain::Reply;
use slipway_core::fleet::{Memory, Pauses};
use slipway_core::node_change::{NodeChange, NodeEdit};
use slipway_core::time::Timestamp;

use crate::checker::{Rule, Violation};
use crate::journal::Actor;
use crate::run::run;
use crate::workloads::faults::{self, Extra};
use crate::world::World;
use crate::world::kube::api::Change;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Bug {
    /// A drain takes its node to be empty, without a live list of its pods.
    SkipsTheListOfPods,
    /// A node is removed by lowering the group's size, so that AWS chooses the victim.
    ShrinksBySize,
    /// An instance is terminated without a decrement, so that AWS replaces it.
    OmitsTheDecrement,
    /// `safe-to-evict: "false"` is not read.
    IgnoresProtection,
    /// `maxSize` is not read.
    IgnoresMaxSize,
    /// `minSize` is not read.
    IgnoresMinSize,
    /// A pause is not read.
    IgnoresPauses,
    /// A silent watch is taken to be fresh.
    TrustsStaleViews,
    /// A pod that the scheduler has refused is taken to be untried.
    OverlooksWaitingPods,
    /// A drain that is undone leaves its taint.
    LeavesItsTaint,
    /// No deadline wakes the Engine.
    Oversleeps,
    /// A save is reported as done, and is not.
    DropsItsSaves,
    /// A new leader starts with no memory.
    ForgetsItsMemory,
    /// A node that has registered is taken to be Ready.
    TakesNodesForReady,
    /// `disruption.budgets` allow every node.
    IgnoresBudgets,
    /// No node is fenced while a move's pods land. It breaks no rule, and only makes moves fail.
    #[value(skip)]
    #[cfg(test)]
    SetsNoFence,
}

impl Bug {
    /// The first of the seeds up to `last` whose faults make it break its rule.
    pub fn first_catch(self, last: u64, faults: u32) -> Result<Option<(u64, Violation)>, String> {
        for seed in 1..=last {
            let is_in_moves = matches!(self, Bug::TakesNodesForReady | Bug::IgnoresBudgets);
            let extras = if is_in_moves { &[Extra::Disruption][..] } else { &[] };
            let run = run(&faults::scenario(seed, faults, extras), Planted(Some(self)))?;
            if let Some(violation) = run.violation.filter(|violation| violation.rule == self.breaks()) {
                return Ok(Some((seed, violation)));
            }
        }
        Ok(None)
    }

    fn breaks(self) -> Rule {
        match self {
            Bug::SkipsTheListOfPods | Bug::ShrinksBySize => Rule::NoPodIsKilled,
            Bug::OmitsTheDecrement => Rule::ComesToRest,
            Bug::OverlooksWaitingPods => Rule::NoPodIsLeftWaiting,
            Bug::IgnoresProtection => Rule::ProtectionHolds,
            Bug::IgnoresMaxSize | Bug::IgnoresMinSize => Rule::SizesHold,
            Bug::IgnoresPauses => Rule::PauseHolds,
            Bug::TrustsStaleViews => Rule::NoActOnStaleView,
            Bug::LeavesItsTaint => Rule::NoMarkIsLeft,
            Bug::Oversleeps | Bug::DropsItsSaves => Rule::EngineKeepsItsContract,
            Bug::ForgetsItsMemory => Rule::NoStrayIsLeft,
            Bug::TakesNodesForReady => Rule::MakeBeforeBreak,
            Bug::IgnoresBudgets => Rule::BudgetsHold,
            #[cfg(test)]
            Bug::SetsNoFence => Rule::ComesToRest,
        }
    }
}

/// Each method passes its argument on as it is, unless the bug that concerns it is planted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Planted(pub Option<Bug>);

impl Planted {
    fn is(self, bug: Bug) -> bool {
        self.0 == Some(bug)
    }

    pub fn config(self, mut config: Config) -> Config {
        for group in config.node_groups.values_mut() {
            if self.is(Bug::IgnoresMaxSize) {
                Arc::make_mut(&mut group.spec).max_size = u32::MAX / 2;
            }
            if self.is(Bug::IgnoresMinSize) {
                Arc::make_mut(&mut group.spec).min_size = 0;
            }
        }
        if self.is(Bug::IgnoresBudgets)
            && let Some(settings) = &mut config.autoscaler
        {
            for budget in &mut Arc::make_mut(&mut settings.spec).disruption.budgets {
                budget.nodes = "100%".to_owned();
            }
        }
        config
    }

    pub fn memory(self, memory: Memory) -> Memory {
        if self.is(Bug::ForgetsItsMemory) { Memory::new() } else { memory }
    }

    pub fn saves(self) -> bool {
        !self.is(Bug::DropsItsSaves)
    }

    pub fn wake(self, wake: Option<Timestamp>) -> Option<Timestamp> {
        if self.is(Bug::Oversleeps) { None } else { wake }
    }

    pub fn freshness(self, is_fresh: bool) -> bool {
        is_fresh || self.is(Bug::TrustsStaleViews)
    }

    pub fn pauses(self, pauses: Pauses) -> Pauses {
        if self.is(Bug::IgnoresPauses) { Pauses::default() } else { pauses }
    }

    fn pod(self, pod: Arc<Pod>) -> Arc<Pod> {
        match self.0 {
            Some(Bug::IgnoresProtection) => Arc::new(Pod { annotations: Arc::default(), ..Pod::clone(&pod) }),
            Some(Bug::OverlooksWaitingPods) => Arc::new(Pod { unschedulable: false, ..Pod::clone(&pod) }),
            _ => pod,
        }
    }

    pub fn list(self, mut cluster: Cluster) -> Cluster {
        for pod in cluster.pods.values_mut() {
            *pod = self.pod(pod.clone());
        }
        cluster
    }

    pub fn change(self, change: Change) -> Change {
        match change {
            Change::Pod { old, new } => Change::Pod { old, new: new.map(|pod| self.pod(pod)) },
            Change::Node { old, new: Some(node) } if self.is(Bug::TakesNodesForReady) => {
                let mut node = Node { ready: true, ..Node::clone(&node) };
                node.taints.retain(|taint| !taint.key.ends_with("not-ready"));
                Change::Node { old, new: Some(Arc::new(node)) }
            }
            other => other,
        }
    }

    pub fn reply(self, reply: Reply) -> Reply {
        match reply {
            Reply::Pods(_) if self.is(Bug::SkipsTheListOfPods) => Reply::Pods(Vec::new()),
            Reply::Pods(pods) => Reply::Pods(pods.into_iter().map(|pod| self.pod(pod)).collect()),
            other => other,
        }
    }

    pub fn node_edit(self, change: &NodeChange, mut edit: NodeEdit) -> NodeEdit {
        if self.is(Bug::LeavesItsTaint) && *change == NodeChange::Unmark {
            edit.remove_taints.clear();
        }
        #[cfg(test)]
        if self.is(Bug::SetsNoFence) && *change == NodeChange::Fence {
            edit.add_taint = None;
        }
        edit
    }

    pub fn terminate(self, world: &mut World, instance: &str, decrement: bool) -> Result<(), CloudError> {
        if self.is(Bug::ShrinksBySize)
            && let Some(group) = world.aws.group_of(instance)
        {
            return group.set_desired(group.desired.saturating_sub(1), Actor::Slipway, &mut world.env);
        }
        let decrement = decrement && !self.is(Bug::OmitsTheDecrement);
        world.aws.terminate(instance, decrement, Actor::Slipway, &mut world.env)
    }
}
