//! One pass over the cluster: survey the groups, plan growth, then plan removals.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cloud::ScalingGroup;
use crate::cluster::Name;
use crate::disruption::Inputs;
use crate::fleet::{Fleet, Group, Memory, Pauses, Survey, trial};
use crate::gate::Judge;
use crate::interruption::doomed_nodes;
use crate::scale_down;
use crate::scale_up::{self, Bans, Demand, Party};
use crate::time::{Timestamp, Wake};

/// The config and the cluster at one moment.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Snapshot<'a> {
    pub judge: &'a Judge<'a>,
    pub pauses: &'a Pauses,
    /// Every watch is alive. Nothing destructive begins otherwise.
    pub is_fresh: bool,
}

impl<'a> Snapshot<'a> {
    pub fn new(judge: &'a Judge<'a>, pauses: &'a Pauses, is_fresh: bool) -> Snapshot<'a> {
        Snapshot { judge, pauses, is_fresh }
    }
}

/// How groups in dry run take part.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DryRuns {
    /// They grow in a plan of their own.
    Apart,
    AsIfLive,
}

/// What an Engine has found out in its term, beyond what it saves.
#[derive(Clone, Default)]
pub(super) struct Hindsight {
    /// The nodes that are left alone for now, each with until when.
    pub resting: BTreeMap<Name, Timestamp>,
    pub bans: Bans,
    /// The pods that the last plan put on each new node.
    pub parties: Vec<Party>,
    /// The nodes that moves count on, by name or instance id.
    pub reserved: BTreeSet<String>,
    /// The empty nodes that planned moves are to fill.
    pub awaited: BTreeSet<Name>,
}

#[non_exhaustive]
pub struct Plans {
    pub fleet: Fleet,
    pub demand: Demand,
    /// The nodes that this pass has found to have been bought in vain, each with the reason.
    pub duds: Vec<(Name, String)>,
    pub up: scale_up::Plan,
    /// What would happen if the groups in dry run were live.
    pub shadow: Option<scale_up::Plan>,
    pub down: scale_down::Plan,
    pub wake: Wake,
}

impl Plans {
    /// What a new Engine would plan. `memory` is brought up to date with the groups.
    pub fn new(
        snapshot: Snapshot<'_>,
        cloud: &BTreeMap<String, Arc<ScalingGroup>>,
        memory: &mut Memory,
    ) -> Plans {
        Plans::around(snapshot, cloud, memory, Hindsight::default(), DryRuns::Apart)
    }

    pub(super) fn around(
        snapshot: Snapshot<'_>,
        cloud: &BTreeMap<String, Arc<ScalingGroup>>,
        memory: &mut Memory,
        hindsight: Hindsight,
        dry_runs: DryRuns,
    ) -> Plans {
        let Snapshot { judge, pauses, .. } = snapshot;
        let Hindsight { resting, bans, parties, reserved, awaited } = hindsight;
        let (cluster, now) = (judge.cluster, judge.now);
        let survey = Survey { config: judge.config, cloud, cluster, pauses, now };
        let mut fleet = survey.fleet(memory);
        let mut demand = Demand { bans, parties, ..Demand::gather(cluster, &fleet.settings, judge, now) };
        let verdicts = trial::judge(&fleet, cluster, &demand.pending, memory, now);
        if verdicts.outdate_fleet {
            let first = std::mem::replace(&mut fleet, survey.fleet(memory));
            for (group, before) in fleet.groups.iter_mut().zip(first.groups) {
                group.resized_from = before.resized_from;
            }
        }
        let mut wake = Wake::default();
        let mut doomed = doomed_nodes(&fleet, cluster, now, &mut wake);
        doomed.retain(|doomed| !doomed.group.dry_run || dry_runs == DryRuns::AsIfLive);
        demand.displace(&doomed.iter().map(|doomed| &doomed.node.name).collect(), cluster, &fleet.settings);
        let up = scale_up::plan(cluster, &fleet, &demand, dry_runs == DryRuns::AsIfLive, now);
        let has_shadow = dry_runs == DryRuns::Apart && fleet.groups.iter().any(|group| group.dry_run);
        let shadow = has_shadow.then(|| scale_up::plan(cluster, &fleet, &demand, true, now));
        let claims = scale_down::Claims { wanted: up.in_use(), resting, reserved, awaited };
        let down = scale_down::plan_around(&fleet, judge, claims);

        let shadow_wake = shadow.as_ref().map(|plan| plan.wake).unwrap_or_default();
        for part in [fleet.wake, demand.wake, up.wake, shadow_wake, down.wake] {
            wake.merge(part);
        }
        Plans { fleet, demand, duds: verdicts.duds, up, shadow, down, wake }
    }

    pub(crate) fn inputs<'a>(&'a self, judge: &'a Judge<'a>) -> Inputs<'a> {
        Inputs { judge, fleet: &self.fleet, demand: &self.demand, up: &self.up, down: &self.down }
    }

    /// By the NodeGroup's name.
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.fleet.groups.iter().find(|group| group.name == name)
    }
}
