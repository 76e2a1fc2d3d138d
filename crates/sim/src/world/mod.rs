//! The cluster and the cloud. They have their own facts, and never ask Slipway's planners anything.
//!
//! They differ from the planners' predictions on purpose. The scheduler filters by local disks, which `fit`
//! does not know, DaemonSet pods may outgrow their template, and labels and resources come after Ready.

pub mod aws;
pub mod env;
pub mod kube;
pub mod machines;
mod strikes;

use std::sync::Arc;

use slipway_core::cluster::{Cluster, Name};
use slipway_core::time::Timestamp;

use crate::agenda::{Agenda, earliest};
use crate::scenario::{Pool, Scenario};
use aws::Aws;
use aws::managed_update::ManagedUpdate;
use env::Env;
use kube::api::{Api, Change, Host};
use kube::controllers::Controllers;
use kube::copy::StandIn;
use kube::kubelets::Kubelets;
use kube::scheduler::Scheduler;
use machines::{Machines, finished_node};

pub struct World {
    pub env: Env,
    pub api: Api,
    pub aws: Aws,
    pub controllers: Controllers,
    /// The autoscaler's memory, as JSON.
    pub saved_memory: String,
    /// In place of the controllers and the scheduler, in the copy of a real cluster.
    stand_in: Option<StandIn>,
    scheduler: Scheduler,
    kubelets: Kubelets,
    machines: Machines,
    updates: Vec<ManagedUpdate>,
    uncordons: Agenda<Name>,
}

impl World {
    pub fn new(scenario: &Scenario) -> World {
        let env = Env::new(scenario.seed);
        let mut world = World {
            api: Api::default(),
            aws: Aws::new(&scenario.pools, env.now),
            env,
            controllers: Controllers::default(),
            saved_memory: "{}".to_owned(),
            stand_in: None,
            scheduler: Scheduler::default(),
            kubelets: Kubelets::default(),
            machines: Machines::default(),
            updates: Vec::new(),
            uncordons: Agenda::default(),
        };
        for daemon in &scenario.daemons {
            world.controllers.add_daemon(daemon, &mut world.api);
        }
        world
    }

    /// A real cluster as it is `now`, whose groups the `pools` are copies of.
    pub fn copy_of(cluster: Cluster, pools: Vec<Pool>, now: Timestamp) -> World {
        let mut world = World::new(&Scenario { pools, ..Scenario::default() });
        world.env.now = now;
        for node in cluster.nodes.values().filter(|node| node.ready) {
            world.machines.adopt(node.name.clone());
        }
        world.api = Api::copy_of(cluster);
        world.stand_in = Some(StandIn::new(&world.api));
        world
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        earliest([
            self.aws.next_due(),
            self.scheduler.next_due(),
            self.kubelets.next_due(),
            self.machines.next_due(),
            self.updates.iter().map(|update| update.due).min(),
            self.uncordons.next_due(),
        ])
    }

    /// Does all that is due, and all that follows from it at once. Returns the changes to the cluster.
    pub fn run(&mut self) -> Vec<Change> {
        let now = self.env.now;
        self.run_updates();
        for power in self.aws.run(&mut self.env) {
            self.machines.switch(power, &mut self.env);
        }
        while let Some(node) = self.uncordons.take_due(now) {
            self.api.edit_node(&node, |node| node.cordoned = false);
        }
        self.machines.run(&mut self.api, &mut self.env);
        self.kubelets.run(&mut self.api, &self.machines, &self.env);
        self.scheduler.run(&mut self.api, &mut self.env);

        let mut all = Vec::new();
        let mut changes = self.api.take_changes();
        loop {
            for change in &changes {
                if let Some(stand_in) = &mut self.stand_in {
                    stand_in.observe(change);
                } else {
                    self.controllers.observe(change);
                    self.scheduler.observe(change, now);
                }
                self.kubelets.observe(change, &self.api, &self.controllers, now);
            }
            all.append(&mut changes);
            self.controllers.run(&mut self.api, now);
            if let Some(stand_in) = &mut self.stand_in {
                stand_in.run(&mut self.api, now);
            }
            changes = self.api.take_changes();
            if changes.is_empty() {
                return all;
            }
        }
    }

    fn run_updates(&mut self) {
        for update in &mut self.updates {
            if update.due <= self.env.now
                && let Some(group) = self.aws.group_mut(&update.pool)
            {
                update.run(group, &mut self.api, &mut self.env);
            }
        }
        self.updates.retain(|update| !update.is_over());
    }

    /// What one more node of the pool would be, with its daemons running.
    pub fn new_host(&self, pool: &Pool, zone: &str) -> Host {
        let node = Arc::new(finished_node(pool, "i-new", zone));
        let mut host = Host::new(node.clone());
        for daemon in self.controllers.daemons_for(&node) {
            host.requested.add(&daemon.needs.requests);
        }
        host
    }
}
