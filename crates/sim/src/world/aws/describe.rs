//! What `DescribeAutoScalingGroups` says of a group, now or a few seconds ago.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cloud::{self, InstanceType, Launch, Lifecycle, ScalingGroup};
use slipway_core::cluster::GPU;
use slipway_core::time::{Timestamp, elapsed};

use super::{Group, State};

/// No read is further behind than this.
pub const LONGEST_LAG: Duration = Duration::from_secs(5);

/// Each description with since when it holds, oldest first.
#[derive(Default)]
pub struct History(VecDeque<(Timestamp, ScalingGroup)>);

impl History {
    pub fn add(&mut self, description: ScalingGroup, now: Timestamp) {
        while self.0.get(1).is_some_and(|(since, _)| elapsed(*since, now) > LONGEST_LAG) {
            self.0.pop_front();
        }
        self.0.push_back((now, description));
    }

    pub fn read(&self, lag: Duration, now: Timestamp) -> Option<ScalingGroup> {
        let old_enough = self.0.iter().rfind(|(since, _)| elapsed(*since, now) >= lag);
        old_enough.or(self.0.front()).map(|(_, description)| description.clone())
    }
}

pub fn describe(group: &Group) -> ScalingGroup {
    let (pool, machine) = (&group.pool, &group.pool.machine);
    let (network_interfaces, addresses_per_interface) = machine.network();
    let mut instance_type = InstanceType {
        name: machine.name.to_owned(),
        vcpus: machine.vcpus,
        memory_mib: machine.memory_gib << 10,
        architecture: "amd64".to_owned(),
        network_interfaces,
        addresses_per_interface,
        weight: 1,
        ..InstanceType::default()
    };
    if machine.gpus > 0 {
        instance_type.accelerators.insert(GPU.to_owned(), machine.gpus);
    }
    let launch = Launch {
        fingerprint: format!("{} version {}", pool.name, group.version),
        region: "region".to_owned(),
        types: vec![instance_type],
        ..Launch::default()
    };
    let instances = group.instances.iter().map(|instance| cloud::Instance {
        id: instance.id.clone(),
        zone: instance.zone.to_owned(),
        instance_type: machine.name.to_owned(),
        state: match instance.state {
            State::Pending | State::InService => Lifecycle::Live,
            State::Standby => Lifecycle::Other("Standby".to_owned()),
            State::Terminating => Lifecycle::Terminating,
        },
        weight: 1,
        protected: group.is_protected(instance),
        outdated: instance.version != group.version,
    });
    ScalingGroup {
        name: pool.name.clone(),
        min: 0,
        max: group.max,
        desired: group.desired,
        zones: pool.zones.iter().map(ToString::to_string).collect(),
        instances: instances.collect(),
        tags: BTreeMap::new(),
        suspended: if pool.rebalances_zones { Vec::new() } else { vec!["AZRebalance".to_owned()] },
        protects_new_instances: pool.has_scale_in_protection,
        launch: Ok(Arc::new(launch)),
    }
}
