//! How many more nodes may be disrupted now.

use std::collections::{BTreeMap, HashMap};

use super::Inputs;
use crate::drain::{Cause, Record};
use crate::fleet::{Fleet, Stage};
use crate::gate::momentary::window;
use crate::scale_down::Removal;
use crate::spec::{DisruptionBudget, DisruptionCause};
use crate::time::{Timestamp, Wake};

/// For moves to which no budget applies.
const DEFAULT_PERCENT: u32 = 10;

/// The cluster, or one group.
#[derive(Clone, Default)]
struct Scope {
    /// The lowest of the budgets that apply now.
    limits: BTreeMap<DisruptionCause, u32>,
    /// Nodes that are being drained or are unready.
    disrupted: u32,
    /// Nodes that moves under way are about to drain.
    promised: u32,
}

impl Scope {
    fn new(budgets: &[DisruptionBudget], total: u32, now: Timestamp, wake: &mut Wake) -> Scope {
        let mut scope = Scope::default();
        for budget in budgets {
            if let Some(during) = &budget.during {
                let look = window(during, now);
                wake.merge(look.changes);
                if look.verdict.is_err() {
                    continue;
                }
            }
            let causes = if budget.causes.is_empty() { DisruptionCause::ALL } else { &budget.causes };
            for cause in causes {
                let limit = scope.limits.entry(*cause).or_insert(u32::MAX);
                *limit = budget.allows(total).min(*limit);
            }
        }
        scope
    }
}

#[derive(Clone)]
pub(crate) struct Allowance {
    cluster: Scope,
    /// By the group's place in the fleet.
    groups: Vec<Scope>,
    default_limit: u32,
    /// `maxParallelDrains`, less the drains that count against it.
    turns: u32,
}

impl Allowance {
    pub fn new(fleet: &Fleet, now: Timestamp, wake: &mut Wake) -> Allowance {
        let sizes: Vec<u32> = fleet
            .groups
            .iter()
            .map(|group| group.members.len() as u32 - group.count(Stage::Starting))
            .collect();
        let total = sizes.iter().sum();
        let scopes = fleet.groups.iter().zip(sizes);
        let mut allowance = Allowance {
            groups: scopes
                .map(|(group, size)| Scope::new(&group.spec.disruption.budgets, size, now, wake))
                .collect(),
            cluster: Scope::new(&fleet.settings.disruption.budgets, total, now, wake),
            default_limit: (total * DEFAULT_PERCENT).div_ceil(100),
            turns: fleet.settings.scale_down.max_parallel_drains,
        };
        for (index, group) in fleet.groups.iter().enumerate() {
            for (member, node) in group.nodes() {
                if matches!(member.stage, Stage::Draining | Stage::Unready) {
                    allowance.disrupt(index);
                }
                if Record::of(node).is_some_and(|record| !record.reason.expects_empty()) {
                    allowance.turns = allowance.turns.saturating_sub(1);
                }
            }
        }
        allowance.count_moves(fleet);
        allowance
    }

    /// What is left once the removals of this step's plan have begun.
    pub fn after_removals(inputs: Inputs<'_>, wake: &mut Wake) -> Allowance {
        let mut allowance = Allowance::new(inputs.fleet, inputs.judge.now, wake);
        for Removal { record, .. } in &inputs.down.removals {
            match inputs.fleet.groups.iter().position(|group| group.name == record.group && !group.dry_run) {
                Some(group) if record.reason.expects_empty() => allowance.disrupt(group),
                Some(group) => allowance.take_turn(group),
                None => {}
            }
        }
        allowance
    }

    fn count_moves(&mut self, fleet: &Fleet) {
        let mut moves = fleet.groups.iter().flat_map(|group| &group.memory.moves).peekable();
        if moves.peek().is_none() {
            return;
        }
        let mut stages = HashMap::new();
        for (index, group) in fleet.groups.iter().enumerate() {
            stages.extend(group.members.iter().map(|member| (&member.instance.id, (index, member.stage))));
        }
        for under_way in moves {
            let nodes = under_way.nodes.iter().filter_map(|id| stages.get(id));
            let (draining, waiting): (Vec<_>, Vec<_>) =
                nodes.partition(|(_, stage)| *stage == Stage::Draining);
            for &(group, _) in
                waiting.into_iter().take((under_way.width as usize).saturating_sub(draining.len()))
            {
                self.promise(group);
            }
        }
    }

    /// What the user's own budgets leave for a removal that is no move. Without one there is no limit.
    pub fn left_for_removals(&self, group: usize, cause: DisruptionCause) -> u32 {
        let left =
            |scope: &Scope| Some(scope.limits.get(&cause)?.saturating_sub(scope.disrupted + scope.promised));
        [&self.cluster, &self.groups[group]].into_iter().filter_map(left).min().unwrap_or(u32::MAX)
    }

    /// Each limit on moves, with the scope that it counts.
    fn limits(&self, group: usize, cause: Cause) -> Vec<(u32, &Scope)> {
        let Some(cause) = cause.budgeted() else { return Vec::new() };
        let scopes = [&self.cluster, &self.groups[group]].into_iter();
        let limits: Vec<_> = scopes.filter_map(|scope| Some((*scope.limits.get(&cause)?, scope))).collect();
        if limits.is_empty() { vec![(self.default_limit, &self.cluster)] } else { limits }
    }

    /// What is left for a new move.
    pub fn left_for_moves(&self, group: usize, cause: Cause) -> u32 {
        let limits = self.limits(group, cause).into_iter();
        let left = limits.map(|(limit, scope)| limit.saturating_sub(scope.disrupted + scope.promised));
        left.fold(self.turns.saturating_sub(self.cluster.promised), u32::min)
    }

    /// Whether a move that is under way may drain one more node.
    pub fn lets_drain(&self, group: usize, cause: Cause) -> bool {
        self.turns > 0 && self.limits(group, cause).iter().all(|(limit, scope)| scope.disrupted < *limit)
    }

    /// Whether a budget allows none, however few nodes are disrupted.
    pub fn is_frozen(&self, group: usize, cause: Cause) -> bool {
        self.limits(group, cause).iter().any(|(limit, _)| *limit == 0)
    }

    pub fn disrupt(&mut self, group: usize) {
        self.cluster.disrupted += 1;
        self.groups[group].disrupted += 1;
    }

    pub fn promise(&mut self, group: usize) {
        self.cluster.promised += 1;
        self.groups[group].promised += 1;
    }

    /// For a drain that a move had been promised.
    pub fn redeem(&mut self, group: usize) {
        self.cluster.promised = self.cluster.promised.saturating_sub(1);
        self.groups[group].promised = self.groups[group].promised.saturating_sub(1);
        self.take_turn(group);
    }

    /// For a drain of a node that has pods.
    pub fn take_turn(&mut self, group: usize) {
        self.turns = self.turns.saturating_sub(1);
        self.disrupt(group);
    }
}
