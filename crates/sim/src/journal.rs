//! What has happened, in order. The checker and the meter read it, and it prints as the timeline.

use std::fmt;
use std::sync::Arc;

use slipway_core::cluster::{Name, Node, Pod};
use slipway_core::decision::Decision;
use slipway_core::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Slipway,
    Eks,
    Operator,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Actor::Slipway => "Slipway",
            Actor::Eks => "EKS",
            Actor::Operator => "an operator",
        })
    }
}

/// Why an instance is terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Call {
        by: Actor,
        decrement: bool,
    },
    /// The group is above the size that this actor lowered it to.
    ScaleIn(Actor),
    Unhealthy,
    Rebalance,
    Refresh,
    Interruption,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Cause::Call { by, decrement: true } => write!(f, "by {by}, with a decrement"),
            Cause::Call { by, decrement: false } => write!(f, "by {by}, to be replaced"),
            Cause::ScaleIn(by) => write!(f, "to reach the size that {by} set"),
            Cause::Unhealthy => f.write_str("as unhealthy"),
            Cause::Rebalance => f.write_str("to balance the zones"),
            Cause::Refresh => f.write_str("by an instance refresh"),
            Cause::Interruption => f.write_str("to take its capacity back"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Entry {
    Resized {
        pool: String,
        from: u32,
        to: u32,
        by: Actor,
    },
    Launched {
        pool: String,
        instance: String,
        zone: Name,
    },
    /// It follows the launch of each of its instances.
    FleetCreated {
        pool: String,
        count: u32,
        machine: String,
    },
    Terminating {
        pool: String,
        instance: String,
        cause: Cause,
    },
    Evicted {
        pod: Arc<Pod>,
        by: Actor,
    },
    NodeEdited {
        node: Name,
        change: String,
    },
    NodeDeleted(Arc<Node>),
    Decided(Box<Decision>),
    /// What `slipway status` has begun to say.
    Alerted(String),
    Struck(String),
    /// AWS has sent word that it will take the instance back, or may.
    Warned(String),
    HookCompleted(String),
    /// The Engine has broken its contract with the loop that drives it.
    Breach(String),
    Note(String),
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Entry::Resized { pool, from, to, by } => {
                write!(f, "aws      {by} sets {pool} from {from} to {to}")
            }
            Entry::Launched { pool, instance, zone } => {
                write!(f, "aws      {pool} launches {instance} in {zone}")
            }
            Entry::FleetCreated { pool, count, machine } => {
                write!(f, "aws      Slipway's fleet for {pool} has {count} {machine}")
            }
            Entry::Terminating { pool, instance, cause } => {
                write!(f, "aws      {instance} of {pool} is terminated {cause}")
            }
            Entry::Evicted { pod, by } => {
                write!(
                    f,
                    "cluster  {by} evicts {} from {}",
                    pod.name,
                    pod.node.as_deref().unwrap_or_default()
                )
            }
            Entry::NodeEdited { node, change } => write!(f, "cluster  Slipway edits {node}: {change}"),
            Entry::NodeDeleted(node) => write!(f, "cluster  Slipway deletes {}", node.name),
            Entry::Decided(decision) => {
                write!(f, "slipway  {} {}: {}", decision.action, decision.subject, decision.reason)
            }
            Entry::Alerted(alert) => write!(f, "status   {alert}"),
            Entry::Struck(fault) => write!(f, "FAULT    {fault}"),
            Entry::Warned(instance) => write!(f, "aws      sends a notice for {instance}"),
            Entry::HookCompleted(instance) => write!(f, "aws      Slipway completes the hook of {instance}"),
            Entry::Breach(what) => write!(f, "BREACH   {what}"),
            Entry::Note(text) => write!(f, "         {text}"),
        }
    }
}

#[derive(Default)]
pub struct Journal(pub Vec<(Timestamp, Entry)>);

/// Every run begins at the Unix epoch plus this, which is a midnight.
pub const START: Timestamp = Timestamp::constant(1_767_571_200, 0);

/// Hours, minutes and seconds from the start.
pub fn clock(time: Timestamp) -> String {
    let millis = time.duration_since(START).as_millis();
    let seconds = millis / 1000;
    format!("{:02}:{:02}:{:02}.{:03}", seconds / 3600, seconds / 60 % 60, seconds % 60, millis % 1000)
}

impl Journal {
    pub fn timeline(&self) -> Vec<String> {
        self.0.iter().map(|(at, entry)| format!("{} {entry}", clock(*at))).collect()
    }

    /// The last `most` lines, after as many earlier ones on the first instance or node that `text` names.
    pub fn last_lines_about(&self, text: &str, most: usize) -> Vec<String> {
        let mut lines = self.timeline();
        let last = lines.split_off(lines.len().saturating_sub(most));
        let mut words = text.split([' ', ',']);
        match words.find_map(|word| word.strip_prefix("i-").or(word.strip_prefix("node-"))) {
            Some(number) => lines.retain(|line| line.contains(&format!("-{number}"))),
            None => lines.clear(),
        }
        lines.drain(..lines.len().saturating_sub(most));
        lines.push("...".to_owned());
        lines.extend(last);
        lines
    }
}
