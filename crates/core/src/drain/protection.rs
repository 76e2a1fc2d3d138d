//! The annotations with which Cluster Autoscaler, Karpenter and Escalator keep a pod or a node.

use std::time::Duration;

use jiff::SpanRelativeTo;
use jiff::fmt::friendly::SpanParser;

use crate::annotations::{
    DO_NOT_CONSOLIDATE, DO_NOT_DISRUPT, DO_NOT_EVICT, NO_DELETE, SAFE_TO_EVICT, SCALE_DOWN_DISABLED,
};
use crate::cluster::{Node, Pod};
use crate::time::{Timestamp, after};

/// Whoever writes `"True"` means it, even though the other tools would not see that.
fn is_one_of(value: Option<&str>, words: &[&str]) -> bool {
    value.is_some_and(|value| words.iter().any(|word| value.eq_ignore_ascii_case(word)))
}

/// The annotation that keeps a node, if it has one.
pub fn node_protection(node: &Node) -> Option<&'static str> {
    for key in [SCALE_DOWN_DISABLED, DO_NOT_DISRUPT, DO_NOT_CONSOLIDATE] {
        if is_one_of(node.annotation(key), &["true"]) {
            return Some(key);
        }
    }
    node.annotation(NO_DELETE).is_some_and(|why| !why.is_empty()).then_some(NO_DELETE)
}

/// The annotation that keeps a pod, if it has one.
pub(crate) fn pod_protection(pod: &Pod, now: Timestamp) -> Option<&'static str> {
    if is_one_of(pod.annotation(SAFE_TO_EVICT), &["false", "on-completion"]) {
        Some(SAFE_TO_EVICT)
    } else if is_one_of(pod.annotation(DO_NOT_DISRUPT), &["true"])
        || protected_until(pod).is_some_and(|end| now < end)
    {
        Some(DO_NOT_DISRUPT)
    } else if is_one_of(pod.annotation(DO_NOT_EVICT), &["true"]) {
        Some(DO_NOT_EVICT)
    } else if pod.annotation(NO_DELETE).is_some_and(|why| !why.is_empty()) {
        Some(NO_DELETE)
    } else {
        None
    }
}

fn parse_duration(text: &str) -> Option<Duration> {
    let span = SpanParser::new().parse_span(text).ok()?;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

/// The end of a `do-not-disrupt` that is a duration. It runs from the pod's start.
pub(crate) fn protected_until(pod: &Pod) -> Option<Timestamp> {
    let duration = parse_duration(pod.annotation(DO_NOT_DISRUPT)?)?;
    Some(pod.started.map_or(Timestamp::MAX, |started| after(started, duration)))
}

/// A protection annotation whose value means nothing, with that value.
pub(crate) fn unreadable_protection(pod: &Pod) -> Option<(&'static str, &str)> {
    for key in [SAFE_TO_EVICT, DO_NOT_DISRUPT, DO_NOT_EVICT] {
        let Some(value) = pod.annotation(key) else { continue };
        let is_readable = is_one_of(Some(value), &["true", "false"])
            || (key == SAFE_TO_EVICT && is_one_of(Some(value), &["on-completion"]))
            || (key == DO_NOT_DISRUPT && parse_duration(value).is_some());
        if !is_readable {
            return Some((key, value));
        }
    }
    None
}
