//! Drains the nodes of the moves whose replacements are Ready, a round of evictions at a time.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Current, Mover, Pass, Phase};
use crate::capacity::Spare;
use crate::cluster::Name;
use crate::disruption::progress::{self, Blame, Source, Stop};
use crate::disruption::proposal::{self, Target};
use crate::disruption::scene::{Landing, Scene, sites};
use crate::disruption::steering::Round;
use crate::disruption::{Departure, Move, replacements};
use crate::drain::{Cause, Clearance, Record, Step};
use crate::fleet::Stage;
use crate::scale_down;

impl Mover {
    /// Plays the move out on the board again. Returns where the pods that it has yet to move will land.
    pub(super) fn seat(&mut self, scene: &mut Scene<'_>, record: &Move) -> Option<Vec<Landing>> {
        let mut new_slots = Vec::new();
        for replacement in &record.replacements {
            let (_, group) = replacements::group_of(scene.inputs, replacement)?;
            let member = replacements::member_of(group, replacement);
            let started = member.filter(|member| member.stage != Stage::Starting);
            let slot = match started.and_then(|member| member.node.as_ref()) {
                Some(node) => scene.board.find(&node.name),
                None if record.began.is_some() => None,
                None => replacements::shape_of(group, replacement).map(|shape| scene.add_unborn(shape)),
            };
            new_slots.push(slot?);
        }
        let notes = self.notes.entry(record.id.clone()).or_default();
        let slot_of = |target: &Target| match target {
            Target::Node(name) => scene.board.find(name),
            Target::Replacement(index) => new_slots.get(*index).copied(),
        };
        let planned =
            notes.targets.iter().filter_map(|(pod, target)| Some((pod.clone(), slot_of(target)?))).collect();
        let sources = scene.slots_of_instances(&record.nodes);
        let landings = scene.reseat(&sources, &new_slots, &planned)?;
        notes.targets = proposal::targets(scene, &landings, &new_slots);
        Some(landings)
    }

    /// Sees that each move's pods still have their places, and chooses the next round of evictions.
    pub(super) fn play<'a>(
        &mut self,
        pass: &mut Pass<'_, 'a>,
        moves: &mut [Current<'a>],
        scene: &mut Scene<'a>,
    ) {
        let (mut landings, mut evicting) = (Vec::new(), BTreeSet::new());
        let is_halted =
            moves.iter().any(|current| current.record.stopped.is_some() && current.phase != Phase::Over);
        for current in
            moves.iter_mut().filter(|current| !matches!(current.phase, Phase::Recovering(_) | Phase::Over))
        {
            let Some(seated) = self.seat(scene, &current.record) else {
                // Its nodes are paid for by now, and there may be room again when they have come.
                if matches!(current.phase, Phase::Buying(_)) {
                    continue;
                }
                let blame = blame_for_misfit(scene, &current.record);
                pass.stop(current, Stop::new("its pods no longer fit where it had room for them", blame));
                continue;
            };
            if current.phase == Phase::Delivered {
                let slots = scene.slots_of_instances(&current.record.nodes);
                let hindrances = slots.into_iter().flat_map(|slot| scene.hindrances(slot));
                if let Some(hindrance) = hindrances.into_iter().find(|hindrance| !hindrance.is_passing()) {
                    pass.stop(current, Stop::new(hindrance.remark().text, Blame::Nothing));
                    continue;
                }
                if is_halted {
                    pass.stop(current, Stop::new("the pods of another move are not Ready", Blame::Nothing));
                    continue;
                }
                current.record.began = Some(pass.now);
                current.record.workloads = pass.tallies.workloads(seated.iter().map(|landing| &landing.pod));
                current.phase = Phase::Evicting;
            }
            let has_settled = |source: &&Source<'_>| {
                source.is_draining
                    && Record::of(source.site.node).is_some_and(|record| record.step > Step::Settling)
            };
            evicting.extend(current.sources.iter().filter(has_settled).map(|source| source.name().clone()));
            landings.extend(seated);
        }
        if pass.readiness.may_start {
            let is_due =
                |landing: &&Landing| landing.pod.node.as_ref().is_some_and(|node| evicting.contains(node));
            self.round = Round::choose(scene, &landings, &landings.iter().filter(is_due).collect::<Vec<_>>());
        }
    }

    /// Begins the drains that the budgets allow. A move's next node waits until the pods of its last are Ready.
    pub(super) fn drain(&mut self, pass: &mut Pass<'_, '_>, moves: &mut [Current<'_>]) {
        let mut spares: HashMap<usize, Spare> = HashMap::new();
        let mut leaving: Vec<&str> = Vec::new();
        for current in moves.iter_mut().filter(|current| current.phase == Phase::Evicting) {
            let record = &current.record;
            let saved = pass.readiness.saved.get(&current.home).map_or(&[][..], |group| &group.moves);
            let is_saved = saved.iter().any(|other| other.id == record.id && other.began == record.began);
            if !pass.readiness.may_start
                || !is_saved
                || !progress::unrecovered(record, &pass.tallies).is_empty()
            {
                continue;
            }
            let mut room = (record.width as usize)
                .saturating_sub(current.sources.iter().filter(|source| source.is_draining).count());
            let mut stop = None;
            for source in current.sources.iter_mut().filter(|source| !source.is_draining) {
                let site = source.site;
                if room == 0 || !pass.allowance.lets_drain(site.index, record.cause) {
                    break;
                }
                let has_own =
                    record.replacements.iter().any(|new| new.auto_scaling_group == site.group.cloud.name);
                let may_shrink =
                    has_own || (site.group.scale_down.enabled && site.group.spec.headroom.is_none());
                let decrement = may_shrink
                    && !site.group.needs_for_its_base(site.member, &leaving)
                    && spares
                        .entry(site.index)
                        .or_insert_with(|| Spare::of(site.group))
                        .take(site.member.instance.weight);
                if !decrement && record.cause == Cause::Consolidation {
                    stop = Some(Stop::new(format!("{} is at its minimum", site.group.name), Blame::Demand));
                    break;
                }
                room -= 1;
                source.is_draining = true;
                leaving.push(&site.member.instance.id);
                pass.allowance.redeem(site.index);
                let drain =
                    scale_down::record(site.group, site.member, record.cause.reason(), decrement, pass.now);
                pass.orders.departures.push(Departure {
                    node: site.node.clone(),
                    record: drain,
                    cause: record.cause,
                });
            }
            if let Some(stop) = stop {
                pass.stop(current, stop);
            }
        }
    }

    /// Says which nodes are fenced, and how far each drain may go.
    pub(super) fn steer(&mut self, pass: &mut Pass<'_, '_>, moves: &[Current<'_>]) {
        let Pass { inputs, orders, .. } = pass;
        if moves.iter().any(|current| current.phase == Phase::Evicting) {
            let going_on = moves.iter().filter(|current| current.record.stopped.is_none());
            let waiting = going_on.flat_map(|current| &current.sources).filter(|source| !source.is_draining);
            orders.fences.extend(waiting.map(|source| source.name().clone()));
            let next = self.starter.next_nodes().iter();
            orders.fences.extend(next.filter(|node| !self.is_a_target(node)).cloned());
        }
        if let Some(round) = &self.round {
            orders.fences.extend(round.fences.iter().cloned());
        }
        // A node of no group may take pods, and is not ours to taint.
        let ours = sites(*inputs).filter(|site| site.group.takes_fences() && Record::of(site.node).is_none());
        let ours: HashSet<&Name> = ours.map(|site| &site.node.name).collect();
        orders.fences.retain(|node| ours.contains(node));
        if pass.readiness.may_start
            && let Some(round) = &mut self.round
        {
            round.start_if_ready(
                &orders.fences,
                &pass.tallies,
                inputs.judge.cluster,
                pass.now,
                &mut orders.wake,
            );
        }

        let cleared: BTreeSet<&Name> =
            self.round.iter().flat_map(Round::cleared_pods).map(|pod| &pod.uid).collect();
        let cutoff = inputs.fleet.settings.scale_up.priority_cutoff;
        for current in moves.iter().filter(|current| current.record.stopped.is_none()) {
            for source in current.sources.iter().filter(|source| source.is_draining) {
                // Pods that need no place go last, or their successors would take those of others.
                let has_only_fillers = source.pods.iter().all(|pod| pod.needs.priority < cutoff);
                let pods = source
                    .pods
                    .iter()
                    .filter(|pod| has_only_fillers || pod.is_released() || cleared.contains(&pod.uid));
                let may_finish = !current.record.is_trial || current.phase == Phase::Over;
                let clearance = Clearance {
                    pods: pods.map(|pod| pod.uid.clone()).collect(),
                    may_finish,
                    ..Clearance::default()
                };
                orders.clearances.insert(source.name().clone(), clearance);
            }
        }
    }
}

/// New nodes that no pod has taken, and that still will not do, are not what the move had counted on: AWS has
/// chosen another zone or type. It would do so again.
fn blame_for_misfit(scene: &Scene<'_>, record: &Move) -> Blame {
    let new: Vec<String> = record.replacements.iter().filter_map(|new| new.instance.clone()).collect();
    // The board also has the waiting pods that are about to land.
    let is_untouched = |slot: &usize| !scene.board.slots()[*slot].has_workloads();
    if new.is_empty() || !scene.slots_of_instances(&new).iter().all(is_untouched) {
        return Blame::Demand;
    }
    let sources = scene.slots_of_instances(&record.nodes).into_iter();
    Blame::Barred(sources.map(|slot| scene.lodger_key(slot)).collect())
}
