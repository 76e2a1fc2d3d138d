//! `slipway plan`: one pass on a copy of what the Engine knows, under a config that may not be in force.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::inquiries::Inquiries;
use super::plans::{DryRuns, Hindsight};
use super::{Answer, Effect, Inquiry, Plans, Poll, Reply, Snapshot};
use crate::cloud::ScalingGroup;
use crate::cluster::Name;
use crate::config::Config;
use crate::decision::Subject;
use crate::disruption::{self, Allowance};
use crate::fleet::{Group, Member, Memory, NoGrowth, Survey};
use crate::gate::Judge;
use crate::ids::ScalingGroupName;
use crate::price::Price;
use crate::scale_down::{Remark, Stay};
use crate::text::count;
use crate::time::{Timestamp, Wake};

const MAX_UNPLACED: usize = 100;

pub struct Preview {
    pub(super) groups: BTreeMap<String, Arc<ScalingGroup>>,
    pub(super) memory: Memory,
    pub(super) hindsight: Hindsight,
    pub(super) inquiries: Inquiries,
    pub(super) cost_now: Price,
}

impl Preview {
    /// The groups of `config` that must be looked up first.
    pub fn unknown_groups(&self, config: &Config) -> Vec<ScalingGroupName> {
        let mut groups = Poll::of(config).groups;
        groups.retain(|group| !self.groups.contains_key(group.as_str()));
        groups
    }

    /// What the fleets of the config need to know of AWS first. The replies may lead to more.
    pub fn inquiries(&mut self, looked_up: &[ScalingGroup], snapshot: Snapshot<'_>) -> Vec<Inquiry> {
        self.groups.extend(looked_up.iter().map(|group| (group.name.clone(), Arc::new(group.clone()))));
        let (Judge { config, cluster, now, .. }, pauses) = (*snapshot.judge, snapshot.pauses);
        let mut fleet = Survey { config, cloud: &self.groups, cluster, pauses, now }.fleet(&mut self.memory);
        fleet.groups.retain(Group::is_fleet);
        let mut inquiries = Vec::new();
        for effect in self.inquiries.ask(&fleet, now, &mut Wake::default()) {
            if let Effect::Inquire(inquiry) = effect {
                inquiries.push(inquiry);
            }
        }
        if self.inquiries.are_awaited_by_a_fleet() { inquiries } else { Vec::new() }
    }

    pub fn settle(&mut self, reply: Reply, now: Timestamp) {
        self.inquiries.settle(reply, &mut self.memory, now);
    }

    pub fn answer(mut self, looked_up: Vec<ScalingGroup>, snapshot: Snapshot<'_>) -> Answer {
        self.groups.extend(looked_up.into_iter().map(|group| (group.name.clone(), Arc::new(group))));
        let plans =
            Plans::around(snapshot, &self.groups, &mut self.memory, self.hindsight, DryRuns::AsIfLive);

        let mut findings = Vec::new();
        for name in snapshot.judge.config.node_groups.keys().filter(|name| plans.group(name).is_none()) {
            findings.push((Subject::group(name), "its Auto Scaling group does not exist".to_owned()));
        }
        let (mut spending, mut saving) = (Price::default(), Price::default());
        let (mut added, mut removed) = (0, 0);
        let proposals = disruption::proposals(&plans, snapshot.judge);
        let mut is_held_up = false;
        for group in &plans.fleet.groups {
            let tariff = plans.fleet.tariff(group);
            if let Some(why @ NoGrowth::NoShape(_)) = &group.no_growth {
                findings.push((Subject::group(&group.name), format!("would not grow: {why}")));
            }
            if let Some(growth) = plans.up.growth.get(&group.name) {
                let condition = if group.dry_run { ", if it were not in dry run" } else { "" };
                findings.push((Subject::group(&group.name), format!("would {growth}{condition}")));
                spending = spending.plus(tariff.of_growth(growth, growth.zones.len()));
                added += growth.zones.len();
            }
            for (member, node, stay) in leaving(group, &plans) {
                // A move's saving has the price of the nodes that it keeps taken off.
                saving = saving.plus(tariff.of_member(member));
                if proposals.iter().any(|proposal| proposal.kept.contains(node)) {
                    continue;
                }
                if let Some(remark) = plans.down.remarks.get(node).filter(|remark| remark.is_of_a_budget()) {
                    findings.push((Subject::Node(node.clone()), format!("would go, but {}", remark.text)));
                    is_held_up = true;
                } else if *stay != Stay::Destination {
                    findings.push((Subject::Node(node.clone()), stay.to_string()));
                }
                removed += 1;
            }
            for under_way in group.memory.moves.iter().filter(|under_way| under_way.stopped.is_none()) {
                let text = format!("a move is under way to {}", under_way.summary);
                findings.push((Subject::Node(under_way.id.as_str().into()), text));
            }
        }
        let allowance = Allowance::new(&plans.fleet, snapshot.judge.now, &mut Wake::default());
        for proposal in proposals {
            let mut text = format!("would {proposal}");
            if proposal.is_frozen(&allowance) {
                text = format!("{text}; but {}", Remark::frozen().text);
                is_held_up = true;
            }
            findings.push((Subject::Node(proposal.nodes[0].clone()), text));
            saving = saving.plus(proposal.saving);
            added += proposal.replacements.len();
            removed += proposal.nodes.len();
        }
        for unplaced in plans.up.unplaced.iter().take(MAX_UNPLACED) {
            let Some(first) = unplaced.pods.first() else { continue };
            let reasons: Vec<_> =
                unplaced.reasons.iter().map(|(group, why)| format!("{group}: {why}")).collect();
            let text =
                format!("no node for {} like it ({})", count(unplaced.pods.len(), "pod"), reasons.join("; "));
            findings.push((Subject::pod(first), text));
        }
        let cost_then = plans.fleet.cost().plus(spending).minus(saving);
        let summary = format!(
            "The autoscaler would add {} and remove {removed}. The groups cost {:.2} an hour now, and would \
             cost {:.2}.{}{}",
            count(added, "node"),
            self.cost_now.per_hour,
            // A sum that has come down to nothing may be left a hair below it.
            cost_then.per_hour.abs(),
            if cost_then.plus(self.cost_now).is_modelled() {
                " Some of the prices are modelled."
            } else {
                ""
            },
            if is_held_up { " Budgets hold some of this up for now." } else { "" },
        );
        let state = if added + removed == 0 { "Settled" } else { "Changes" };
        Answer { state, summary, findings, saving: Some(saving) }
    }
}

/// The group's nodes that are unneeded or on their way out.
fn leaving<'p>(group: &'p Group, plans: &'p Plans) -> Vec<(&'p Member, &'p Name, &'p Stay)> {
    let mut leaving = Vec::new();
    for (member, node) in group.nodes() {
        let Some(stay) = plans.down.stays.get(&node.name) else { continue };
        let mut moves = plans.fleet.groups.iter().flat_map(|group| &group.memory.moves);
        let is_moving = moves
            .any(|under_way| under_way.stopped.is_none() && under_way.nodes.contains(&member.instance.id));
        let is_leaving = is_moving
            || plans.down.unneeded.contains_key(&member.instance.id)
            || matches!(stay, Stay::Removed(_) | Stay::Draining(..) | Stay::Retiring(..));
        if is_leaving && !plans.up.reclaim.contains(&node.name) {
            leaving.push((member, &node.name, stay));
        }
    }
    leaving
}
