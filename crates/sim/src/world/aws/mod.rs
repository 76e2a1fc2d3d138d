//! EC2 Auto Scaling, as AWS documents it.

mod describe;
mod fleets;
mod group;
pub mod managed_update;
mod queue;

pub use group::{Group, Instance, State};

use std::collections::BTreeMap;
use std::sync::Arc;

use slipway_core::cloud::{CloudError, FleetReply, FleetRequest};
use slipway_core::cluster::Name;
use slipway_core::time::Timestamp;

use super::env::Env;
use crate::agenda::earliest;
use crate::journal::Actor;
use crate::scenario::Pool;
use queue::Queue;

/// A machine starts or stops.
pub enum Power {
    On { pool: Arc<Pool>, instance: String, zone: Name },
    Off { instance: String },
}

/// What all groups share.
#[derive(Default)]
pub struct Ec2 {
    launched: u32,
    switches: Vec<Power>,
    queue: Queue,
    /// By token, each request for a fleet with its answer.
    fleets: BTreeMap<String, (FleetRequest, FleetReply)>,
}

impl Ec2 {
    /// Returns the new instance's id.
    fn power_on(&mut self, pool: &Arc<Pool>, zone: &Name) -> String {
        self.launched += 1;
        let id = format!("i-{:05}", self.launched);
        self.switches.push(Power::On { pool: pool.clone(), instance: id.clone(), zone: zone.clone() });
        id
    }
}

pub struct Aws {
    groups: BTreeMap<String, Group>,
    ec2: Ec2,
}

impl Aws {
    pub fn new(pools: &[Pool], now: Timestamp) -> Aws {
        let groups = pools.iter().map(|pool| (pool.name.clone(), Group::new(pool.clone(), now)));
        Aws { groups: groups.collect(), ec2: Ec2::default() }
    }

    pub fn groups(&self) -> &BTreeMap<String, Group> {
        &self.groups
    }

    pub fn queue(&mut self) -> &mut Queue {
        &mut self.ec2.queue
    }

    pub fn next_message(&self) -> Option<Timestamp> {
        self.ec2.queue.next_visible()
    }

    pub fn group_mut(&mut self, name: &str) -> Option<&mut Group> {
        self.groups.get_mut(name)
    }

    pub fn group_of(&mut self, instance: &str) -> Option<&mut Group> {
        self.groups.values_mut().find(|group| group.instance(instance).is_some())
    }

    pub fn instance(&self, id: &str) -> Option<&Instance> {
        self.groups.values().find_map(|group| group.instance(id))
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        earliest(self.groups.values().map(Group::next_due))
    }

    /// Returns the machines that start or stop.
    pub fn run(&mut self, env: &mut Env) -> Vec<Power> {
        for group in self.groups.values_mut() {
            group.run(&mut self.ec2, env);
        }
        std::mem::take(&mut self.ec2.switches)
    }

    pub fn set_desired(&mut self, name: &str, to: u32, by: Actor, env: &mut Env) -> Result<(), CloudError> {
        let group =
            self.group_mut(name).ok_or_else(|| CloudError::Refused("there is no such group".into()))?;
        group.set_desired(to, by, env)
    }

    pub fn terminate(
        &mut self,
        id: &str,
        decrement: bool,
        by: Actor,
        env: &mut Env,
    ) -> Result<(), CloudError> {
        let group =
            self.group_of(id).ok_or_else(|| CloudError::Refused("there is no such instance".into()))?;
        if !group.instance(id).is_some_and(Instance::is_attached) {
            return Err(CloudError::Refused("the instance is in no group".into()));
        }
        group.terminate(id, decrement, by, env)
    }
}
