//! What the memory holds of a fleet's launches. It is JSON, so a field may be added but never renamed.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cloud::{FleetRequest, Instance, Lifecycle, Market, ScalingGroup};
use crate::fleet::GroupMemory;
use crate::time::Timestamp;

/// A request that may have been sent, and whose answer has not come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Order {
    pub request: FleetRequest,
    pub since: Timestamp,
    /// The instances that have been found with its token.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub found: BTreeSet<String>,
}

impl Order {
    pub fn outstanding(&self) -> u32 {
        self.request.count.saturating_sub(self.found.len() as u32)
    }
}

/// An instance that has been launched, and that its group does not show yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Unattached {
    pub instance_type: String,
    pub zone: String,
    pub market: Market,
    pub since: Timestamp,
}

impl GroupMemory {
    pub fn is_launching(&self) -> bool {
        !self.orders.is_empty() || !self.unattached.is_empty()
    }

    pub(crate) fn ordered_count(&self) -> u32 {
        self.orders.iter().map(Order::outstanding).sum()
    }
}

/// The group as it will be once all that has been ordered is attached.
pub(crate) fn with_launches(group: &ScalingGroup, memory: &GroupMemory) -> Arc<ScalingGroup> {
    let mut future = group.clone();
    // To the group itself, any instance of another type than its template's looks outdated.
    let own_types = group.launch.as_ref().map_or(&[][..], |launch| &launch.types);
    for instance in &mut future.instances {
        instance.outdated &= own_types.iter().any(|machine| machine.name == instance.instance_type);
    }
    for (id, launched) in memory.unattached.iter().filter(|(id, _)| group.instance(id).is_none()) {
        future.desired += 1;
        future.instances.push(Instance {
            id: id.clone(),
            zone: launched.zone.clone(),
            instance_type: launched.instance_type.clone(),
            state: Lifecycle::Live,
            weight: 1,
            protected: true,
            outdated: false,
        });
    }
    future.desired += memory.ordered_count();
    Arc::new(future)
}
