//! What the autoscaler writes on Nodes. It never cordons, so it can never undo somebody else's cordon.

use crate::canary::TRACE_ANNOTATION;
use crate::cluster::Node;
use crate::drain::{ANNOTATION, Cause, LOAD_BALANCER_LABEL, Record, Step, Stored, node_protection};
use crate::fleet::taints::{DRAINING, RETIRING, fence, is_fenced, stamped};
use crate::taint::{Taint, TaintEffect};
use crate::time::Timestamp;

/// The value of the load balancer label where a drain has set it.
const OUR_LABEL_VALUE: &str = "slipway";

/// A value of `None` removes its key.
#[derive(Debug, Default, PartialEq)]
pub struct NodeEdit {
    pub add_taint: Option<Taint>,
    pub remove_taints: Vec<&'static str>,
    pub labels: Vec<(&'static str, Option<String>)>,
    pub annotations: Vec<(&'static str, Option<String>)>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum NodeChange {
    /// Begins a drain.
    Mark(Record, Option<Cause>),
    /// Records a drain's next step, if the node is still ours to drain.
    Advance {
        step: Step,
        volumes: Vec<String>,
    },
    /// Undoes a drain.
    Unmark,
    /// Sets the headroom policy's taint.
    Retire(TaintEffect),
    /// Gives the headroom policy's taint the effect `NoExecute`.
    Evacuate,
    /// Puts it back to `NoSchedule`, which spares the pods that still tolerate it.
    Reprieve,
    /// Lifts the headroom policy's taint.
    Reclaim,
    /// Asks the scheduler to pass the node over while a move's pods land.
    Fence,
    Unfence,
    /// Hands the traces of a boot to the canary agent.
    Trace(Vec<String>),
    /// Sets labels that follow from its instance's type, zone and market.
    Label(Vec<(&'static str, String)>),
}

impl NodeChange {
    /// The edit that makes this change to the node as it is now, or why it must not be made.
    pub fn edit(&self, live: &Node, now: Timestamp) -> Result<NodeEdit, String> {
        match self {
            NodeChange::Mark(record, cause) => mark(live, record, *cause, now),
            NodeChange::Advance { step, volumes } => advance(live, *step, volumes, now),
            NodeChange::Unmark => Ok(unmark(live)),
            NodeChange::Retire(effect) => {
                require_unprotected(live)?;
                Ok(NodeEdit { add_taint: Some(stamped(RETIRING, *effect, now)), ..NodeEdit::default() })
            }
            NodeChange::Evacuate => {
                require_unprotected(live)?;
                retaint(live, TaintEffect::NoExecute)
            }
            NodeChange::Reprieve => retaint(live, TaintEffect::NoSchedule),
            NodeChange::Reclaim => Ok(NodeEdit { remove_taints: vec![RETIRING], ..NodeEdit::default() }),
            NodeChange::Fence => Ok(NodeEdit { add_taint: Some(fence()), ..NodeEdit::default() }),
            NodeChange::Unfence if is_fenced(live) => NodeChange::Reclaim.edit(live, now),
            NodeChange::Unfence => Ok(NodeEdit::default()),
            NodeChange::Trace(traces) => Ok(NodeEdit {
                annotations: vec![(TRACE_ANNOTATION, Some(traces.join(" ")))],
                ..NodeEdit::default()
            }),
            NodeChange::Label(labels) => Ok(NodeEdit {
                labels: labels.iter().map(|(key, value)| (*key, Some(value.clone()))).collect(),
                ..NodeEdit::default()
            }),
        }
    }
}

fn require_unprotected(live: &Node) -> Result<(), String> {
    match node_protection(live) {
        Some(annotation) => Err(format!("the node is protected by {annotation}")),
        None => Ok(()),
    }
}

fn retaint(live: &Node, effect: TaintEffect) -> Result<NodeEdit, String> {
    let taint = live.taint(RETIRING).ok_or("the node is no longer retired")?;
    Ok(NodeEdit {
        remove_taints: vec![RETIRING],
        add_taint: Some(Taint { effect, ..taint.clone() }),
        ..NodeEdit::default()
    })
}

/// A node's protection is against us, and does not keep AWS from taking it.
fn require_drainable(live: &Node, cause: Option<Cause>) -> Result<(), String> {
    if cause == Some(Cause::Interruption) { Ok(()) } else { require_unprotected(live) }
}

fn store(record: Record, cause: Option<Cause>) -> Result<NodeEdit, String> {
    let json = serde_json::to_string(&Stored { record, cause }).map_err(|error| error.to_string())?;
    Ok(NodeEdit { annotations: vec![(ANNOTATION, Some(json))], ..NodeEdit::default() })
}

/// Taint, label and record go on in one write, so that none is ever there without the others.
fn mark(live: &Node, record: &Record, cause: Option<Cause>, now: Timestamp) -> Result<NodeEdit, String> {
    if live.taint(DRAINING).is_some() {
        return Err("another autoscaler has marked the node".into());
    }
    require_drainable(live, cause)?;
    let added_label = live.label(LOAD_BALANCER_LABEL).is_none();
    let mut edit = store(Record { since: now, added_label, ..record.clone() }, cause)?;
    edit.add_taint = Some(stamped(DRAINING, TaintEffect::NoSchedule, now));
    if added_label {
        edit.labels.push((LOAD_BALANCER_LABEL, Some(OUR_LABEL_VALUE.to_owned())));
    }
    Ok(edit)
}

fn advance(live: &Node, step: Step, volumes: &[String], now: Timestamp) -> Result<NodeEdit, String> {
    let (Some(record), Some(_)) = (Record::of(live), live.taint(DRAINING)) else {
        return Err("somebody removed the drain's marks".into());
    };
    if record.reason.terms().needs_unready_node && live.ready {
        return Err("the node is ready again".into());
    }
    let cause = Cause::of(live);
    require_drainable(live, cause)?;
    store(Record { step, since: now, volumes: volumes.to_vec(), ..record }, cause)
}

/// Without our annotation, the taint is not ours to lift.
fn unmark(live: &Node) -> NodeEdit {
    let added_label = match Record::of(live) {
        Some(record) => record.added_label,
        None if Record::is_unreadable(live) => live.label(LOAD_BALANCER_LABEL) == Some(OUR_LABEL_VALUE),
        None => return NodeEdit::default(),
    };
    let mut edit = NodeEdit {
        remove_taints: vec![DRAINING],
        annotations: vec![(ANNOTATION, None)],
        ..NodeEdit::default()
    };
    if added_label {
        edit.labels.push((LOAD_BALANCER_LABEL, None));
    }
    edit
}
