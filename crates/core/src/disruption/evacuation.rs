//! Drains the nodes that AWS is about to take back. Each pod goes when there is Ready room for it, or else
//! as late as leaves it its grace period.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::{Departure, Inputs, Orders};
use crate::capacity::Spare;
use crate::cluster::{Name, Pod};
use crate::decision::{Action, Alert, Decision, Subject};
use crate::drain::{Blocker, Cause, Clearance, Fate, Record, Rules, Step};
use crate::fleet::{Group, Stage, taints};
use crate::interruption::{Doomed, Kind, doomed_nodes};
use crate::scale_down::Remark;
use crate::text::{count, list};
use crate::time::{Timestamp, after};

/// Between the end of a pod's grace period and the end of its node.
const MARGIN: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(2);

pub(crate) fn evacuate(inputs: Inputs<'_>, orders: &mut Orders) {
    let Inputs { judge, fleet, .. } = inputs;
    let mut doomed = doomed_nodes(fleet, judge.cluster, judge.now, &mut orders.wake);
    for Doomed { group, node, doom, .. } in &doomed {
        orders.remarks.insert(node.name.clone(), Remark::new("Interrupted", doom.to_string()));
        // The inbox records the other kinds.
        if doom.kind == Kind::HandlerTaint && doom.since == judge.now {
            let decision = Decision::act(Subject::node(node), Action::Interrupt, doom);
            orders.decisions.push(decision.in_dry_run(group.dry_run));
        }
    }
    doomed.retain(|doomed| doomed.group.is_live() && doomed.doom.kind != Kind::HandlerTaint);
    if doomed.is_empty() {
        return;
    }
    let mut pods: HashMap<&Name, Vec<&Pod>> =
        doomed.iter().map(|doomed| (&doomed.node.name, Vec::new())).collect();
    for pod in judge.cluster.pods.values().filter(|pod| pod.is_workload() && pod.deleted.is_none()) {
        if let Some(pods) = pod.node.as_ref().and_then(|node| pods.get_mut(node)) {
            pods.push(pod);
        }
    }
    let members = fleet.groups.iter().flat_map(Group::nodes);
    let starting: HashSet<&Name> =
        members.filter(|(member, _)| member.stage != Stage::Ready).map(|(_, node)| &node.name).collect();
    let displaced: HashSet<&Name> = inputs.demand.displaced.iter().map(|pod| &pod.uid).collect();
    let has_room = |pod: &Pod| {
        let expected = inputs.up.expected.get(&pod.uid).and_then(|node| judge.cluster.nodes.get(node));
        !displaced.contains(&pod.uid)
            || expected.is_some_and(|node| node.ready && !starting.contains(&node.name))
    };

    let rules = Rules::for_fleet(fleet, judge);
    let mut spares: HashMap<&str, Spare> = HashMap::new();
    for doomed in &doomed {
        let name = &doomed.node.name;
        match Record::of(doomed.node) {
            None if doomed.node.taint(taints::DRAINING).is_some() => continue,
            None => {
                let failed_at = doomed.group.memory.drain_failed_at;
                if failed_at.is_some_and(|at| !orders.wake.reached(after(at, RETRY), judge.now)) {
                    continue;
                }
                let spare = spares.entry(&doomed.group.name).or_insert_with(|| spare(inputs, doomed.group));
                orders.departures.push(departure(doomed, spare.take(doomed.instance.weight), judge.now));
            }
            // Any other drain would stop at a pod that cannot go, and put the node back in service.
            Some(record) if Cause::of(doomed.node) != Some(Cause::Interruption) => {
                if record.step <= Step::Evicting {
                    orders.call_offs.insert(name.clone(), doomed.doom.to_string());
                }
                continue;
            }
            Some(_) => {}
        }
        let mut clearance = Clearance { may_finish: true, ..Clearance::default() };
        for pod in &pods[name] {
            let lead = pod.grace.saturating_add(MARGIN);
            let last_moment = doomed.doom.deadline.map(|end| end.checked_sub(lead).unwrap_or(Timestamp::MIN));
            if last_moment.is_some_and(|moment| orders.wake.reached(moment, judge.now)) {
                clearance.overdue.insert(pod.uid.clone());
                clearance.pods.insert(pod.uid.clone());
            } else if has_room(pod) {
                clearance.pods.insert(pod.uid.clone());
            }
        }
        orders.alerts.extend(casualties(doomed, &pods[name], &clearance, &rules));
        orders.clearances.insert(name.clone(), clearance);
    }
}

/// The alert for the pods that cannot be evicted. It is advisory while there is time, since a disruption
/// budget may yet let them go.
fn casualties(doomed: &Doomed<'_>, pods: &[&Pod], clearance: &Clearance, rules: &Rules<'_>) -> Option<Alert> {
    let (mut kept, mut advisory) = (Vec::new(), true);
    for pod in pods {
        if matches!(rules.fate(pod), Fate::Block(Blocker::Protected(_) | Blocker::Budget(_))) {
            kept.push(pod.to_string());
            advisory &= !clearance.overdue.contains(&pod.uid);
        }
    }
    if kept.is_empty() {
        return None;
    }
    kept.sort();
    let number = count(kept.len(), "pod");
    let message = format!("has {number} that cannot be evicted: {}; {}", list(&kept, 3), doomed.doom);
    Some(Alert { advisory, ..Alert::new(Subject::node(doomed.node), message) })
}

/// What the group can give up, counting the nodes on their way. Waiting for those to join would have AWS
/// replace the doomed node as well.
fn spare(inputs: Inputs<'_>, group: &Group) -> Spare {
    let planned = inputs.up.growth.get(&group.name).map_or(0, |growth| growth.now().len() as u32);
    Spare::once_grown(group, planned)
}

fn departure(doomed: &Doomed<'_>, decrement: bool, now: Timestamp) -> Departure {
    let record = Record {
        step: Step::Settling,
        since: now,
        reason: Cause::Interruption.reason(),
        group: doomed.group.name.clone(),
        auto_scaling_group: doomed.group.cloud.name.clone(),
        instance: doomed.instance.id.clone(),
        decrement,
        added_label: false,
        volumes: Vec::new(),
    };
    Departure { node: doomed.node.clone(), record, cause: Cause::Interruption }
}
