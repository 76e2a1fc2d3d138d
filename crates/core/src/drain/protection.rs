//! The annotations with which Cluster Autoscaler, Karpenter and Escalator keep a pod or a node.

use std::time::Duration;

use crate::annotations::{
    DO_NOT_CONSOLIDATE, DO_NOT_DISRUPT, DO_NOT_EVICT, NO_DELETE, SAFE_TO_EVICT, SCALE_DOWN_DISABLED,
};
use crate::cluster::{Node, Pod};
use crate::time::{Timestamp, after};

/// The annotation that keeps a node, if it has one.
pub fn node_protection(node: &Node) -> Option<&'static str> {
    let is_true = |key: &&str| node.annotation(key) == Some("true");
    [SCALE_DOWN_DISABLED, DO_NOT_DISRUPT, DO_NOT_CONSOLIDATE]
        .into_iter()
        .find(is_true)
        .or(node.annotation(NO_DELETE).filter(|why| !why.is_empty()).map(|_| NO_DELETE))
}

/// The annotation that keeps a pod, if it has one.
pub(crate) fn pod_protection(pod: &Pod, now: Timestamp) -> Option<&'static str> {
    if matches!(pod.annotation(SAFE_TO_EVICT), Some("false" | "on-completion")) {
        Some(SAFE_TO_EVICT)
    } else if pod.annotation(DO_NOT_DISRUPT) == Some("true")
        || protected_until(pod).is_some_and(|end| now < end)
    {
        Some(DO_NOT_DISRUPT)
    } else if pod.annotation(DO_NOT_EVICT) == Some("true") {
        Some(DO_NOT_EVICT)
    } else if pod.annotation(NO_DELETE).is_some_and(|why| !why.is_empty()) {
        Some(NO_DELETE)
    } else {
        None
    }
}

/// The end of a `do-not-disrupt` that is a duration. It runs from the pod's start.
pub(crate) fn protected_until(pod: &Pod) -> Option<Timestamp> {
    let parser = jiff::fmt::friendly::SpanParser::new();
    let duration: Duration = parser.parse_unsigned_duration(pod.annotation(DO_NOT_DISRUPT)?).ok()?;
    Some(pod.started.map_or(Timestamp::MAX, |started| after(started, duration)))
}
