//! The annotations that Slipway reads. Others can be most of an object's size, so the index drops them.
//! Defining a key here is what keeps it.

macro_rules! annotations {
    ($($name:ident = $key:literal;)+) => {
        $(pub const $name: &str = $key;)+
        const KEYS: &[&str] = &[$($name),+];
    };
}

annotations! {
    SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict";
    SAFE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    EVICT_DAEMON = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
    DAEMON_POD = "cluster-autoscaler.kubernetes.io/daemonset-pod";
    SCALE_UP_DELAY = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay";
    SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
    DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt";
    DO_NOT_EVICT = "karpenter.sh/do-not-evict";
    DO_NOT_CONSOLIDATE = "karpenter.sh/do-not-consolidate";
    NO_DELETE = "atlassian.com/no-delete";
    MIRROR_POD = "kubernetes.io/config.mirror";
    DELETION_COST = "controller.kubernetes.io/pod-deletion-cost";
    DEPLOYMENT_REVISION = "deployment.kubernetes.io/revision";
}

/// Any key under this keeps an emptied node for a while.
pub const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";

/// Every key that begins with one of these is kept.
const FAMILIES: [&str; 7] = [
    DELAY_DELETION,
    "slipway.dev/",
    "keptn.sh/",
    "app.kubernetes.io/",
    "helm.sh/hook",
    "argocd.argoproj.io/hook",
    "traceparent",
];

pub fn is_read(key: &str) -> bool {
    KEYS.contains(&key) || FAMILIES.iter().any(|family| key.starts_with(family))
}
