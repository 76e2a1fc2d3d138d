//! The drains under way, and the reasons to call one off.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Effect, Plans, Snapshot};
use crate::cluster::{Cluster, Name, Node};
use crate::decision::{Action, Decision, Event, EventObject, Span, Subject};
use crate::drain::{Cause, Clearance, Drain, Ending, Record, node_protection};
use crate::fleet::HandsOff;
use crate::gate::Judge;
use crate::node_change::NodeChange;
use crate::scale_down::Stay;

enum Progress {
    Running,
    CalledOff,
    /// The Node is yet to be deleted, or to lose its marks. The decision is recorded after that.
    Ended(Box<Decision>),
}

struct Entry {
    node: Arc<Node>,
    /// As it was at the start.
    record: Record,
    cause: Option<Cause>,
    /// The last clearance that the drain was given.
    clearance: Clearance,
    span: Span,
    /// The index has shown its record, so plans have counted it.
    is_seen: bool,
    progress: Progress,
}

#[derive(Default)]
pub struct Drains(BTreeMap<Name, Entry>);

impl Drains {
    pub fn contains(&self, node: &str) -> bool {
        self.0.contains_key(node)
    }

    pub fn begin(
        &mut self,
        node: &Arc<Node>,
        record: Record,
        cause: Option<Cause>,
        judge: &Judge<'_>,
    ) -> Effect {
        let span = self.add(node, &record, cause, judge);
        Effect::Drain(Box::new(Drain::begin(node, record, judge.cluster, span.context).with_cause(cause)))
    }

    pub fn resume(&mut self, node: &Arc<Node>, record: Record, judge: &Judge<'_>) -> Effect {
        let span = self.add(node, &record, Cause::of(node), judge);
        Effect::Drain(Box::new(Drain::resume(node, record, judge.cluster, span.context)))
    }

    fn add(&mut self, node: &Arc<Node>, record: &Record, cause: Option<Cause>, judge: &Judge<'_>) -> Span {
        let span = Span::new("drain", &node.uid, Vec::new(), judge.now);
        let entry = Entry {
            node: node.clone(),
            record: record.clone(),
            cause,
            clearance: Clearance::default(),
            span: span.clone(),
            is_seen: false,
            progress: Progress::Running,
        };
        self.0.insert(node.name.clone(), entry);
        span
    }

    /// Whether no drain is missing from the budgets and limits of a plan that is made from `cluster`.
    pub fn are_all_seen(&mut self, cluster: &Cluster) -> bool {
        for (name, entry) in &mut self.0 {
            entry.is_seen |= cluster.nodes.get(name).is_none_or(|node| Record::of(node).is_some());
        }
        self.0.values().all(|entry| entry.is_seen || matches!(entry.progress, Progress::Ended(_)))
    }

    /// Calls off the drains that an operator no longer wants, whether or not the index shows them yet.
    pub fn heed_operators(&mut self, snapshot: Snapshot<'_>) -> Vec<Effect> {
        let mut objections = Vec::new();
        for (name, entry) in &self.0 {
            let node = snapshot.judge.cluster.nodes.get(name).unwrap_or(&entry.node);
            let record = Record::of(node).unwrap_or_else(|| entry.record.clone());
            if let Some(why) = operators_objection(node, &record, entry.cause, snapshot) {
                objections.push((name.clone(), why));
            }
        }
        objections.into_iter().filter_map(|(node, why)| self.call_off(&node, why)).collect()
    }

    pub fn cause(&self, node: &str) -> Option<Cause> {
        self.0.get(node)?.cause
    }

    /// Passes on the clearances that have changed, and calls off each drain with a cause that has none.
    pub fn direct(
        &mut self,
        clearances: &BTreeMap<Name, Clearance>,
        mut call_offs: BTreeMap<Name, String>,
    ) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (node, entry) in self.0.iter_mut().filter(|(_, entry)| entry.cause.is_some()) {
            match clearances.get(node) {
                Some(clearance) if *clearance != entry.clearance => {
                    entry.clearance = clearance.clone();
                    effects.push(Effect::Clear { node: node.clone(), clearance: clearance.clone() });
                }
                Some(_) => {}
                None => {
                    call_offs.entry(node.clone()).or_insert_with(|| "its cause has passed".to_owned());
                }
            }
        }
        effects.extend(call_offs.into_iter().filter_map(|(node, why)| self.call_off(&node, why)));
        effects
    }

    pub fn call_off(&mut self, node: &Name, why: String) -> Option<Effect> {
        let entry = self.0.get_mut(node)?;
        if !matches!(entry.progress, Progress::Running) {
            return None;
        }
        entry.progress = Progress::CalledOff;
        Some(Effect::CallOff { node: node.clone(), why })
    }

    pub fn end(&mut self, drain: &Drain, ending: &Ending) {
        let (action, message) = match ending {
            Ending::Removed(_) => (Action::ScaleDown, format!("removed, because {}", drain.record().reason)),
            Ending::CalledOff(why) => (Action::DrainUndone, why.clone()),
            Ending::Failed(why) => (Action::ScaleDownFailed, why.clone()),
            Ending::NothingToResume => {
                self.0.remove(&drain.node().name);
                return;
            }
        };
        let Some(entry) = self.0.get_mut(&drain.node().name) else { return };
        let has_failed = action == Action::ScaleDownFailed;
        let mut decision = Decision::act(Subject::node(&entry.node), action, &message);
        decision.span = Some(Span { has_failed, ..entry.span.clone() });
        let object = EventObject::Node(entry.node.clone());
        decision.events.push(Event { object, is_warning: has_failed, reason: action.to_string(), message });
        entry.progress = Progress::Ended(Box::new(decision));
    }

    /// For each drain that has ended, its node and the write that is left to make.
    pub fn last_writes(&self) -> Vec<(Name, Effect)> {
        let mut writes = Vec::new();
        for (name, entry) in &self.0 {
            let Progress::Ended(decision) = &entry.progress else { continue };
            let node = entry.node.clone();
            let write = if decision.action == Action::ScaleDown {
                Effect::DeleteNode(node)
            } else {
                Effect::EditNode { node, change: NodeChange::Unmark }
            };
            writes.push((name.clone(), write));
        }
        writes
    }

    /// Forgets a drain whose last write has been made. Returns what to record.
    pub fn finish(&mut self, node: &str) -> Option<Effect> {
        let Progress::Ended(decision) = &self.0.get(node)?.progress else { return None };
        let record = Effect::Record(decision.clone());
        self.0.remove(node);
        Some(record)
    }
}

/// Why an operator no longer wants this drain. It needs nothing from AWS, which may be slow to answer.
fn operators_objection(
    node: &Node,
    record: &Record,
    cause: Option<Cause>,
    snapshot: Snapshot<'_>,
) -> Option<String> {
    if snapshot.pauses.covers(&record.group) {
        return Some(HandsOff::Paused.to_string());
    }
    if let Some(annotation) = node_protection(node)
        && cause != Some(Cause::Interruption)
    {
        return Some(Stay::Protected(annotation).to_string());
    }
    record.objection(snapshot.judge.config).map(str::to_owned)
}

pub fn plans_objection(node: &Node, record: &Record, plans: &Plans) -> Option<String> {
    let Some(group) = plans.fleet.groups.iter().find(|group| group.cloud.name == record.auto_scaling_group)
    else {
        return Some("its Auto Scaling group has gone".to_owned());
    };
    if record.reason.terms().needs_oversized_group && group.size() <= group.spec.max_size {
        return Some("its group is within maxSize".to_owned());
    }
    if let Some(why) = &group.hands_off {
        return Some(why.to_string());
    }
    let is_needed = plans.up.reclaim.contains(&node.name)
        || (record.may_be_reclaimed() && plans.up.wanted.contains(&node.name));
    is_needed.then(|| "new pods need the node".to_owned())
}
