//! The removal of an instance that never registered.

use std::collections::BTreeSet;

use crate::capacity::{Decrement, is_surplus};
use crate::cloud::ScalingGroup;
use crate::cluster::{Cluster, Name, Node};
use crate::fleet::{Group, Pauses};
use crate::ids::{InstanceId, NodeGroupName, ScalingGroupName};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reap {
    pub node_group: NodeGroupName,
    pub group: ScalingGroupName,
    pub instance: InstanceId,
    /// The Nodes without a provider id that the plan has ruled out.
    ruled_out: BTreeSet<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reaping {
    Terminate {
        raise_desired_to: Option<u32>,
        decrement: bool,
    },
    /// It has a Node after all, or may have.
    HasRegistered,
    /// It has gone, or its group is paused.
    Skip,
}

impl Reap {
    pub(super) fn new(group: &Group, instance: &str, cluster: &Cluster) -> Reap {
        let anonymous = cluster.nodes.values().filter(|node| node.anonymous);
        Reap {
            node_group: NodeGroupName::new(&group.name),
            group: ScalingGroupName::new(&group.cloud.name),
            instance: InstanceId::new(instance),
            ruled_out: anonymous.map(|node| node.name.clone()).collect(),
        }
    }

    /// Takes live reads. `nodes` are the instance's, and those with no provider id.
    pub fn check(&self, group: Option<&ScalingGroup>, nodes: &[Node], pauses: &Pauses) -> Reaping {
        if nodes.iter().any(|node| !node.anonymous || !self.ruled_out.contains(&node.name)) {
            return Reaping::HasRegistered;
        }
        let Some(group) = group else { return Reaping::Skip };
        let Some(instance) = group.live().find(|live| live.id == self.instance.as_str()) else {
            return Reaping::Skip;
        };
        if pauses.covers(self.node_group.as_str()) {
            return Reaping::Skip;
        }
        if is_surplus(group, instance) {
            return Reaping::Terminate { raise_desired_to: None, decrement: false };
        }
        match Decrement::of(group, instance) {
            Decrement::Allowed => Reaping::Terminate { raise_desired_to: None, decrement: true },
            Decrement::AfterRaising(to) => Reaping::Terminate { raise_desired_to: Some(to), decrement: true },
            Decrement::AtMinimum | Decrement::Unsafe => {
                Reaping::Terminate { raise_desired_to: None, decrement: false }
            }
        }
    }
}
