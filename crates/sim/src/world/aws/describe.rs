//! What `DescribeAutoScalingGroups` says of a group, now or a few seconds ago.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cloud::{self, Blueprint, InstanceType, Launch, Lifecycle, ScalingGroup};
use slipway_core::cluster::GPU;
use slipway_core::time::{Timestamp, elapsed};

use super::{Group, State};
use crate::scenario::Machine;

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
    let made_up = describe_pool(group);
    match &group.pool.original {
        Some(original) => in_likeness_of(made_up, &original.group),
        None => made_up,
    }
}

/// It counts in instances, whatever the weights of the original.
fn in_likeness_of(mut group: ScalingGroup, original: &ScalingGroup) -> ScalingGroup {
    let mut launch = original.launch.clone();
    let mut next_type = String::new();
    if let Ok(launch) = &mut launch {
        for machine in &mut Arc::make_mut(launch).types {
            machine.weight = 1;
        }
        let smallest = launch.types.iter().min_by_key(|machine| (machine.vcpus, machine.memory_mib));
        next_type = smallest.map(|machine| machine.name.clone()).unwrap_or_default();
    }
    let types: BTreeMap<_, _> =
        original.instances.iter().map(|instance| (&instance.id, &instance.instance_type)).collect();
    for instance in &mut group.instances {
        // One that a fleet has launched has a type of its own.
        if instance.instance_type.is_empty() {
            instance.instance_type = types.get(&instance.id).copied().unwrap_or(&next_type).clone();
        }
    }
    let (min, tags) = (original.min.div_ceil(original.unit()), original.tags.clone());
    ScalingGroup { min, tags, launch, suspended: original.suspended.clone(), ..group }
}

pub fn subnet_of(zone: &str) -> String {
    format!("subnet-{zone}")
}

pub fn instance_type(machine: &Machine) -> InstanceType {
    let (network_interfaces, addresses_per_interface) = machine.network();
    let mut instance_type = InstanceType {
        name: machine.name.to_string(),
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
    instance_type
}

fn describe_pool(group: &Group) -> ScalingGroup {
    let pool = &group.pool;
    let subnets = pool.zones.iter().map(|zone| subnet_of(zone)).collect();
    let launch = Launch {
        blueprint: Some(Blueprint::new(pool.name.clone(), group.version.into(), subnets)),
        fingerprint: format!("{} version {}", pool.name, group.version),
        template: format!("version {}", group.version),
        market: Some(pool.market()),
        region: "region".to_owned(),
        types: vec![instance_type(&pool.machine)],
        ..Launch::default()
    };
    let instances =
        group.instances.iter().filter(|instance| instance.is_attached()).map(|instance| cloud::Instance {
            id: instance.id.clone(),
            zone: instance.zone.to_string(),
            instance_type: instance.pool.machine.name.to_string(),
            state: match instance.state {
                State::Pending | State::InService => Lifecycle::Live,
                State::Standby => Lifecycle::Other("Standby".to_owned()),
                State::Terminating => Lifecycle::Terminating,
            },
            weight: 1,
            protected: group.is_protected(instance),
            outdated: instance.version != group.version || instance.pool.machine.name != pool.machine.name,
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
