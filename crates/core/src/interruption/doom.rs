//! What a group remembers of an instance that it is going to lose.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::{self, Interruption};
use super::{Hook, Kind, Notice};
use crate::cloud::{Instance, ScalingGroup};
use crate::cluster::{Cluster, Node};
use crate::fleet::taints::HANDLER_PREFIX;
use crate::fleet::{Fleet, Group, GroupMemory};
use crate::time::{Timestamp, Wake, after};

/// An instance that outlives its deadline by this long is taken to have been spared.
const REPRIEVE: Duration = Duration::from_secs(5 * 60);
/// A hook may hold an instance for two hours.
const LONGEST_HOOK: Duration = Duration::from_secs(2 * 3600);
/// With no deadline in sight, a node is worked on for this long. Work begins again this long before one.
const ATTENTION: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Doom {
    pub kind: Kind,
    pub since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// Until it has been completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
}

impl fmt::Display for Doom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it is to go after {}", self.kind)?;
        if let Some(deadline) = self.deadline {
            write!(f, ", and ends at {}", deadline.strftime("%Y-%m-%d %H:%M:%S UTC"))?;
        }
        Ok(())
    }
}

impl Doom {
    fn end(&self) -> Timestamp {
        match (self.kind, self.deadline) {
            (Kind::LifecycleHook, _) => after(self.since, LONGEST_HOOK),
            (_, Some(deadline)) => after(deadline, REPRIEVE),
            (_, None) => after(self.since, ATTENTION),
        }
    }

    fn is_urgent(&self, now: Timestamp, wake: &mut Wake) -> bool {
        let is_new = !wake.reached(after(self.since, ATTENTION), now);
        let approach = self.deadline.map(|deadline| deadline.checked_sub(ATTENTION).unwrap_or(deadline));
        is_new || approach.is_some_and(|approach| wake.reached(approach, now))
    }

    /// Whether `self` leaves less time than `other`.
    fn outranks(&self, other: &Doom) -> bool {
        let time_left =
            |doom: &Doom| (doom.deadline.unwrap_or(Timestamp::MAX), doom.kind == Kind::HandlerTaint);
        time_left(self) < time_left(other)
    }
}

/// Returns what to tell the operator, unless the notice is a repeat or comes too late to matter.
pub(crate) fn take_notice(
    memory: &mut GroupMemory,
    instance: &Instance,
    node: Option<&Node>,
    notice: &Notice,
    now: Timestamp,
) -> Option<String> {
    let mut doom =
        Doom { kind: notice.kind, since: notice.at, deadline: notice.deadline, hook: notice.hook.clone() };
    if doom.end() <= now {
        return None;
    }
    let pool = Interruption {
        at: notice.at,
        zone: instance.zone.clone(),
        instance_type: instance.instance_type.clone(),
    };
    if let Some(known) = memory.doomed.get_mut(&instance.id) {
        known.hook = doom.hook.take().or(known.hook.take());
        if !doom.outranks(known) {
            return None;
        }
        doom.hook = known.hook.take();
    } else if notice.kind == Kind::Rebalance
        && history::was_bought_into(memory, &pool, node.map_or(now, |node| node.created))
    {
        // Its own replacement would go to the same pool, and be told the same.
        return Some(format!("it stays despite {}, as its pool was chosen after the last one", notice.kind));
    } else if matches!(notice.kind, Kind::SpotWarning | Kind::Rebalance) {
        history::add(memory, pool);
    }
    let message = doom.to_string();
    memory.doomed.insert(instance.id.clone(), doom);
    Some(message)
}

/// A handler's taint is its own notice, and lasts as long as the node has it.
pub(crate) fn note_handler_taints<'n>(
    memory: &mut GroupMemory,
    nodes: impl Iterator<Item = (&'n Instance, &'n Node)>,
    now: Timestamp,
) {
    for (instance, node) in nodes {
        let taint = node.taints.iter().find_map(|taint| taint.key.strip_prefix(HANDLER_PREFIX));
        match (taint, memory.doomed.get(&instance.id).map(|doom| doom.kind)) {
            (Some(event), None) => {
                let doom = Doom { kind: Kind::HandlerTaint, since: now, deadline: None, hook: None };
                memory.doomed.insert(instance.id.clone(), doom);
                if matches!(event, "spot-itn" | "rebalance-recommendation") {
                    let (zone, instance_type) = (instance.zone.clone(), instance.instance_type.clone());
                    history::add(memory, Interruption { at: now, zone, instance_type });
                }
            }
            (None, Some(Kind::HandlerTaint)) => {
                memory.doomed.remove(&instance.id);
            }
            (Some(_), Some(_)) | (None, _) => {}
        }
    }
}

pub(crate) fn forget_past(memory: &mut GroupMemory, group: &ScalingGroup, now: Timestamp, wake: &mut Wake) {
    memory.doomed.retain(|id, doom| {
        (group.instance(id).is_some() || doom.hook.is_some())
            && (doom.kind == Kind::HandlerTaint || !wake.reached(doom.end(), now))
    });
    history::forget_old(memory, now, wake);
}

/// A node that is to be emptied now.
pub(crate) struct Doomed<'a> {
    pub group: &'a Group,
    pub instance: &'a Instance,
    pub node: &'a Arc<Node>,
    pub doom: &'a Doom,
}

/// An instance that a hook holds is no member of its group any more, and still has its node.
pub(crate) fn doomed_nodes<'a>(
    fleet: &'a Fleet,
    cluster: &'a Cluster,
    now: Timestamp,
    wake: &mut Wake,
) -> Vec<Doomed<'a>> {
    let mut found = Vec::new();
    for group in &fleet.groups {
        for (id, doom) in &group.memory.doomed {
            if doom.is_urgent(now, wake)
                && !group.is_unattached(id)
                && let (Some(instance), Some(node)) = (group.cloud.instance(id), cluster.find_node(id))
            {
                found.push(Doomed { group, instance, node, doom });
            }
        }
    }
    found
}
