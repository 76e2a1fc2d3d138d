//! Claims, volumes and storage classes, as far as they decide where a pod can run.

use std::collections::BTreeMap;

use super::{Name, NodeSelector};
use crate::schema::Labels;

pub const EBS_DRIVER: &str = "ebs.csi.aws.com";

/// How many volumes each CSI driver can attach to a node.
pub type AttachLimits = BTreeMap<String, u32>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    /// Its PersistentVolume, once binding is complete.
    pub volume: Option<Name>,
    pub class: Option<Name>,
    /// The node for which its volume is being provisioned.
    pub selected_node: Option<Name>,
    /// `ReadWriteOncePod`.
    pub exclusive: bool,
    /// It can be mounted on several nodes at once.
    pub is_shared: bool,
    /// Being deleted, lost, or half bound: no pod can be placed with it.
    pub unusable: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub node_affinity: Option<NodeSelector>,
    /// Zone and region labels, which volumes had before node affinity.
    pub topology: Labels,
    /// The CSI driver and the volume's handle. In-tree EBS volumes count for the EBS driver.
    pub attachment: Option<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageClass {
    /// `None` when its volumes are made by hand.
    pub driver: Option<String>,
    pub waits_for_consumer: bool,
    pub allowed_topologies: Option<NodeSelector>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    pub node: Name,
    pub volume: Option<Name>,
}
