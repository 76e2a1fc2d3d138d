//! Finds out where each move stands, and calls off those that must not go on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Current, Mover, Pass, Phase};
use crate::cluster::Name;
use crate::decision::{Action, Alert, Decision, Subject};
use crate::disruption::progress::{self, Blame, Source, Stop};
use crate::disruption::replacements::{Deliveries, Delivery};
use crate::drain::{Record, Step};
use crate::text::{list, shorten};
use crate::time::{Timestamp, after, show};

impl Mover {
    /// Takes the moves out of the memory, and finds out where each stands.
    pub(super) fn review<'a>(&mut self, pass: &mut Pass<'_, 'a>) -> Vec<Current<'a>> {
        let mut records = Vec::new();
        for (home, group) in pass.memory.iter_mut() {
            records.extend(std::mem::take(&mut group.moves).into_iter().map(|record| (home.clone(), record)));
        }
        records.sort_by_key(|(_, record)| (record.began.is_none(), record.since));
        let all = || records.iter().map(|(_, record)| record);
        let mut sources = progress::sources(pass.inputs, all(), pass.readiness.has_drain);
        let mut deliveries = Deliveries::new(pass.inputs, all());
        let cluster = pass.inputs.judge.cluster;
        self.round.take_if(|round| round.is_over(&pass.tallies, cluster, pass.now, &mut pass.orders.wake));

        let mut moves = Vec::new();
        for (home, mut record) in records {
            let had_nodes = record.nodes.len();
            record.nodes.retain(|id| sources.contains_key(id.as_str()));
            let sources = record.nodes.iter().filter_map(|id| sources.remove(id.as_str())).collect();
            let mut current = Current { home, record, sources, phase: Phase::Evicting };
            let verdict = match current.record.began {
                Some(began) => self.review_evictions(pass, &mut current, began),
                None if current.sources.len() < had_nodes => {
                    Err(Stop::new("one of its nodes has gone", Blame::Demand))
                }
                None => review_purchases(pass, &mut current, &mut deliveries),
            };
            if let Err(stop) = verdict {
                pass.stop(&mut current, stop);
            }
            moves.push(current);
        }
        pass.orders.purchases.append(&mut deliveries.purchases);
        moves
    }

    fn review_evictions(
        &mut self,
        pass: &mut Pass<'_, '_>,
        current: &mut Current<'_>,
        began: Timestamp,
    ) -> Result<(), Stop> {
        let Current { record, sources, .. } = &*current;
        let left: usize =
            sources.iter().filter(|source| !source.is_emptied()).map(|source| 1 + source.pods.len()).sum();
        let is_waiting_by_design =
            self.round.is_some() || sources.iter().any(|source| is_in_a_timed_wait(source, left));
        let notes = self.notes.entry(record.id.clone()).or_default();
        if record.stopped.is_none() && (notes.left != left || (is_waiting_by_design && left > 0)) {
            (notes.left, notes.still_since) = (left, None);
        }
        let limit = pass.inputs.fleet.settings.drain.max_eviction_time;
        let is_overdue =
            pass.orders.wake.reached(after(*notes.still_since.get_or_insert(pass.now), limit), pass.now);

        let lacking = progress::unrecovered(record, &pass.tallies);
        if !lacking.is_empty() && is_overdue {
            let message =
                format!("starts no move until the pods that it has moved are Ready: {}", list(&lacking, 5));
            pass.orders.alerts.push(Alert::new(Subject::Autoscaler, message));
        }
        if record.stopped.is_none() {
            if let Some(stop) = progress::misprediction(record, began, pass.inputs, &pass.tallies) {
                return Err(stop);
            }
            if let Some(stop) = sources.iter().find_map(|source| self.undone.remove(source.name())) {
                return Err(stop);
            }
            pass.heed_objections(current)?;
            if is_overdue && !lacking.is_empty() && (record.is_trial || left > 0) {
                let why = format!(
                    "the pods of {} are not Ready {} after their move",
                    list(&lacking, 3),
                    show(limit)
                );
                return Err(Stop::new(why, Blame::Group));
            }
            if is_overdue && left > 0 {
                return Err(stall(sources, limit));
            }
        }
        if left == 0 || record.stopped.is_some() {
            current.phase = if lacking.is_empty() { Phase::Over } else { Phase::Recovering(lacking) };
        }
        Ok(())
    }
}

/// Whether the node's drain is in a wait that has a limit of its own: for its taint to settle, for a
/// successor, or for the last pods to stop while other nodes are `left`.
fn is_in_a_timed_wait(source: &Source<'_>, left: usize) -> bool {
    let is_settling = Record::of(source.site.node).is_none_or(|record| record.step == Step::Settling);
    source.is_draining
        && (is_settling
            || source.pods.iter().any(|pod| pod.is_released())
            || (source.is_emptied() && left > 0))
}

fn stall(sources: &[Source<'_>], limit: Duration) -> Stop {
    let stuck = sources.iter().filter(|source| source.is_draining).flat_map(|source| &source.pods);
    let owners: BTreeSet<String> =
        stuck.filter_map(|pod| Some(pod.owner.as_ref()?.uid.to_string())).collect();
    if owners.is_empty() {
        return Stop::new(
            format!("no budget has let it drain its next node for {}", show(limit)),
            Blame::Nothing,
        );
    }
    Stop::new(
        format!("no pod could be evicted for {}", show(limit)),
        Blame::Barred(owners.into_iter().collect()),
    )
}

fn review_purchases<'a>(
    pass: &mut Pass<'_, 'a>,
    current: &mut Current<'a>,
    deliveries: &mut Deliveries<'a>,
) -> Result<(), Stop> {
    pass.heed_objections(current)?;
    let nodes: Vec<Name> = current.sources.iter().map(|source| source.name().clone()).collect();
    current.phase = match deliveries.review(&mut current.record, &nodes, &mut pass.orders.wake) {
        Delivery::Complete => Phase::Delivered,
        Delivery::Awaited(what) => Phase::Buying(what),
        Delivery::Failed(why) => return Err(Stop::new(why, Blame::Group)),
    };
    Ok(())
}

impl Pass<'_, '_> {
    fn heed_objections(&self, current: &Current<'_>) -> Result<(), Stop> {
        for source in &current.sources {
            if let Some(why) = progress::objection(&current.record, source, self.inputs, &self.allowance) {
                return Err(Stop::new(why, Blame::Nothing));
            }
        }
        Ok(())
    }

    /// A node that it has emptied still goes, unless it is on trial and its pods may need to come back.
    pub(super) fn stop(&mut self, current: &mut Current<'_>, stop: Stop) {
        let why = shorten(&stop.why, 500);
        stop.remember(&current.record, &current.home, self.memory, self.inputs);
        let subject = Subject::Node(current.record.id.as_str().into());
        let reason = format!("{why}; the move was to {}", current.record.summary);
        self.orders.decisions.push(Decision::act(subject, Action::MoveCalledOff, reason));
        current.sources.retain(|source| current.record.is_trial || !source.is_emptied());
        for source in current.sources.iter_mut().filter(|source| source.is_draining) {
            source.is_draining = false;
            self.orders.call_offs.insert(source.name().clone(), why.clone());
            self.orders.departures.retain(|departure| departure.node.name != *source.name());
        }
        current.record.nodes =
            current.sources.iter().map(|source| source.site.member.instance.id.clone()).collect();
        (current.record.stopped, current.record.width) = (Some(why), 0);
        let lacking = progress::unrecovered(&current.record, &self.tallies);
        current.phase = if lacking.is_empty() { Phase::Over } else { Phase::Recovering(lacking) };
    }
}
