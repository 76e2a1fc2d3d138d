//! The taints that autoscalers and Kubernetes put on nodes, and what each says of a node.

use crate::cluster::Node;
use crate::spec::ScaleUp;
use crate::taint::{Taint, TaintEffect, Toleration};
use crate::time::Timestamp;

/// Cluster Autoscaler's key, kept because load balancer controllers deregister a node that has it.
pub const DRAINING: &str = "ToBeDeletedByClusterAutoscaler";
/// The headroom policy's taint. Its value is the time at which it was set.
pub const RETIRING: &str = "slipway.dev/retiring";
/// The value of [`RETIRING`] on a node that a move asks the scheduler to pass over for a moment. The two
/// share a key because every release lifts that key from a node that no headroom policy acts on.
const FENCE_VALUE: &str = "move";
pub(crate) const HANDLER_PREFIX: &str = "aws-node-termination-handler/";
/// A node registers with this, and loses it at its first healthy verdict. The value names the Canary.
pub const UNPROVEN: &str = "slipway.dev/unproven";

/// Taints whose value is the time at which an autoscaler set them.
pub const AUTOSCALERS: [&str; 3] =
    [DRAINING, "DeletionCandidateOfClusterAutoscaler", "atlassian.com/escalator"];

const STARTUP_PREFIXES: [&str; 2] =
    ["startup-taint.cluster-autoscaler.kubernetes.io/", "ignore-taint.cluster-autoscaler.kubernetes.io/"];
const STARTUP_KEYS: [&str; 8] = [
    UNPROVEN,
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/network-unavailable",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.cilium.io/agent-not-ready",
    "ebs.csi.aws.com/agent-not-ready",
    "efs.csi.aws.com/agent-not-ready",
    "cni.istio.io/not-ready",
];
const STATUS_PREFIXES: [&str; 8] = [
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    HANDLER_PREFIX,
    "atlassian.com/escalator",
    "karpenter.sh/",
    "NodeWithImpairedVolumes",
    RETIRING,
];

pub fn is_startup(taint: &Taint, settings: &ScaleUp) -> bool {
    STARTUP_KEYS.contains(&taint.key.as_str())
        || STARTUP_PREFIXES.iter().any(|prefix| taint.key.starts_with(prefix))
        || settings.startup_taints.contains(&taint.key)
}

/// EKS sets it on the old nodes of a managed group that it updates.
pub(crate) fn is_managed_update(taint: &Taint) -> bool {
    taint.key == "eks.amazonaws.com/nodegroup" && taint.value() == "unschedulable"
}

/// Whether the next node of the group will have this taint too, once it has started.
pub fn is_lasting(taint: &Taint, settings: &ScaleUp) -> bool {
    !is_startup(taint, settings)
        && !is_managed_update(taint)
        && !AUTOSCALERS.contains(&taint.key.as_str())
        && !STATUS_PREFIXES.iter().any(|prefix| taint.key.starts_with(prefix))
        && !settings.status_taints.contains(&taint.key)
}

pub fn is_departing(node: &Node) -> bool {
    let leaving = [
        DRAINING,
        "karpenter.sh/disrupted",
        "node.cloudprovider.kubernetes.io/shutdown",
        "node.kubernetes.io/out-of-service",
    ];
    node.deleting
        || node
            .taints
            .iter()
            .any(|taint| leaving.contains(&taint.key.as_str()) || taint.key.starts_with(HANDLER_PREFIX))
}

pub(crate) fn fence() -> Taint {
    Taint::new(RETIRING, FENCE_VALUE, TaintEffect::PreferNoSchedule)
}

pub(crate) fn is_fenced(node: &Node) -> bool {
    node.taint(RETIRING).is_some_and(|taint| taint.value() == FENCE_VALUE)
}

/// Whether a headroom policy has tainted it.
pub(crate) fn is_retired(node: &Node) -> bool {
    node.taint(RETIRING).is_some() && !is_fenced(node)
}

pub fn stamped(key: &str, effect: TaintEffect, now: Timestamp) -> Taint {
    Taint::new(key, &now.as_second().to_string(), effect)
}

pub fn stamp_of(taint: &Taint) -> Option<Timestamp> {
    Timestamp::from_second(taint.value().parse().ok()?).ok()
}

/// What the DaemonSet controller adds to every pod that it makes.
pub fn daemon_tolerations() -> impl Iterator<Item = Toleration> {
    let tolerate = |name: &str, effect| Toleration {
        effect: Some(effect),
        ..Toleration::exists(&format!("node.kubernetes.io/{name}"))
    };
    let evicting = ["not-ready", "unreachable"].map(|name| tolerate(name, TaintEffect::NoExecute));
    evicting.into_iter().chain(
        ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"]
            .map(|name| tolerate(name, TaintEffect::NoSchedule)),
    )
}
