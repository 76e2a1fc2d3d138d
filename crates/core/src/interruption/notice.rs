//! The messages that EventBridge and lifecycle hooks put on the queue.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::text::shorten;
use crate::time::{Timestamp, after};

const SPOT_LEAD: Duration = Duration::from_secs(120);
/// A hook's message does not say when the hook times out, so pods are given this long to find a place.
const HOOK_LEAD: Duration = Duration::from_secs(300);
/// No name or token of AWS's is longer.
const MAX_FIELD: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    SpotWarning,
    Rebalance,
    Maintenance,
    StateChange,
    LifecycleHook,
    /// The node termination handler has tainted the node, and does the draining itself.
    HandlerTaint,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::SpotWarning => "a Spot interruption warning",
            Kind::Rebalance => "a rebalance recommendation",
            Kind::Maintenance => "a notice of scheduled maintenance",
            Kind::StateChange => "a shutdown of its instance",
            Kind::LifecycleHook => "a terminate lifecycle hook",
            Kind::HandlerTaint => "the node termination handler's taint",
        })
    }
}

/// A lifecycle action that waits to be completed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Hook {
    pub name: String,
    pub token: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Notice {
    pub instance: String,
    pub kind: Kind,
    /// When AWS sent it.
    pub at: Timestamp,
    /// When the instance ends, if that is certain.
    pub deadline: Option<Timestamp>,
    pub hook: Option<Hook>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unreadable {
    #[error("it is not JSON: {0}")]
    NotJson(String),
    #[error("it lacks {0}")]
    Lacks(&'static str),
}

/// A message that is about something else holds no notice. One with no time counts as sent `now`.
pub fn read_message(body: &str, now: Timestamp) -> Result<Vec<Notice>, Unreadable> {
    let mut message = parse(body)?;
    // SNS wraps what it forwards.
    if let Some(wrapped) = message["Message"].as_str() {
        message = parse(wrapped)?;
    }
    let sent = message["time"].as_str().or(message["Time"].as_str()).and_then(|time| time.parse().ok());
    let (at, detail) = (sent.unwrap_or(now).min(now), &message["detail"]);
    let about_instance = |kind, deadline| {
        let instance = field(detail, "instance-id")?;
        Ok(vec![Notice { instance, kind, at, deadline, hook: None }])
    };
    match (message["source"].as_str(), message["detail-type"].as_str()) {
        (
            Some("aws.ec2"),
            Some(
                "EC2 Spot Instance Interruption Warning"
                | "EC2 Capacity Reservation Instance Interruption Warning",
            ),
        ) => about_instance(Kind::SpotWarning, Some(after(at, SPOT_LEAD))),
        (Some("aws.ec2"), Some("EC2 Instance Rebalance Recommendation")) => {
            about_instance(Kind::Rebalance, None)
        }
        (Some("aws.ec2"), Some("EC2 Instance State-change Notification")) => match detail["state"].as_str() {
            Some("stopping" | "stopped" | "shutting-down" | "terminated") => {
                about_instance(Kind::StateChange, Some(at))
            }
            _ => Ok(Vec::new()),
        },
        (Some("aws.health"), Some("AWS Health Event")) => Ok(maintenance(detail, at)),
        (Some("aws.autoscaling"), Some("EC2 Instance-terminate Lifecycle Action")) => hook(detail, at),
        (None, None) => hook(&message, at),
        _ => Ok(Vec::new()),
    }
}

fn parse(text: &str) -> Result<Json, Unreadable> {
    serde_json::from_str(text).map_err(|error| Unreadable::NotJson(error.to_string()))
}

fn field(object: &Json, key: &'static str) -> Result<String, Unreadable> {
    object[key].as_str().map(|text| shorten(text, MAX_FIELD)).ok_or(Unreadable::Lacks(key))
}

fn maintenance(detail: &Json, at: Timestamp) -> Vec<Notice> {
    let is_scheduled = detail["service"] == "EC2" && detail["eventTypeCategory"] == "scheduledChange";
    if !is_scheduled || detail["statusCode"] == "closed" {
        return Vec::new();
    }
    let start = detail["startTime"].as_str();
    let deadline = start.and_then(|time| {
        jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_timestamp(time).ok()
    });
    let mut notices = Vec::new();
    for entity in detail["affectedEntities"].as_array().into_iter().flatten() {
        if let Ok(instance) = field(entity, "entityValue") {
            // Maintenance has a window, and may be yet to come when that has begun.
            let deadline = deadline.map(|start| start.max(after(at, HOOK_LEAD)));
            notices.push(Notice { instance, kind: Kind::Maintenance, at, deadline, hook: None });
        }
    }
    notices
}

fn hook(action: &Json, at: Timestamp) -> Result<Vec<Notice>, Unreadable> {
    if action["LifecycleTransition"] != "autoscaling:EC2_INSTANCE_TERMINATING" {
        return Ok(Vec::new());
    }
    let hook =
        Hook { name: field(action, "LifecycleHookName")?, token: field(action, "LifecycleActionToken").ok() };
    Ok(vec![Notice {
        instance: field(action, "EC2InstanceId")?,
        kind: Kind::LifecycleHook,
        at,
        deadline: Some(after(at, HOOK_LEAD)),
        hook: Some(hook),
    }])
}
