//! The reasons for which a pod does not fit a node.

use crate::cluster::show_amount;
use crate::taint::Taint;

/// Why a pod does not fit a node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("the node lacks the label {key}={value}")]
    Label { key: String, value: String },
    #[error("the pod's node affinity rules the node out ({0})")]
    NodeAffinity(String),
    #[error("the pod does not tolerate the taint {0}")]
    Taint(Taint),
    #[error("the node is cordoned")]
    Cordoned,
    #[error("the pod needs {} of {resource} and {} is free", show_amount(resource, *wanted), show_amount(resource, *free.max(&0)))]
    Short { resource: String, wanted: i64, free: i64 },
    #[error("the host port {0} is taken")]
    HostPort(u16),
    #[error("the pod's affinity finds no matching pod in the same {0}")]
    Affinity(String),
    #[error("anti-affinity keeps the pod from a pod in the same {0}")]
    AntiAffinity(String),
    #[error("the pod's spread over {0} rules the node out")]
    Spread(String),
    #[error("the claim {0} {1}")]
    Claim(String, &'static str),
    #[error("the volume of the claim {0} cannot be reached from the node")]
    VolumeTopology(String),
    #[error("the node has no attachments left for {0}")]
    AttachLimit(String),
    #[error("the pod uses {0}, which Slipway does not model")]
    Unmodelled(String),
}
