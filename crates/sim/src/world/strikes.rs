//! Does to the world what a fault says.

use rand::seq::IteratorRandom;
use slipway_core::cluster::Node;
use slipway_core::time::after;

use super::World;
use super::aws::managed_update::ManagedUpdate;
use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Entry};

impl World {
    pub fn random_node(&mut self) -> Option<Node> {
        let ready = self.api.hosts().values().filter(|host| host.node.ready);
        ready.choose(&mut self.env.random).map(|host| Node::clone(&host.node))
    }

    /// A fault that finds nothing to strike is not logged, and so not counted.
    pub fn strike(&mut self, fault: &Fault) -> Option<()> {
        let now = self.env.now;
        let target = match fault {
            Fault::Outage(outage, length) => {
                self.env.outages.begin(outage.clone(), *length, now);
                None
            }
            Fault::InstanceDies => {
                let node = self.random_node()?;
                let id = node.instance.as_ref()?;
                self.machines.freeze(&node.name, None, now);
                self.aws.group_of(id)?.find_unhealthy(id, &mut self.env);
                Some(node.name)
            }
            Fault::NodeFreezes(length) => {
                let node = self.random_node()?;
                self.machines.freeze(&node.name, *length, now);
                Some(node.name)
            }
            Fault::NodeRefusesWrites(length) => {
                let node = self.random_node()?;
                self.env.outages.begin(Outage::NodeRefusesWrites(node.name.clone()), *length, now);
                Some(node.name)
            }
            Fault::Standby(length) => {
                let node = self.random_node()?;
                let id = node.instance.as_ref()?;
                self.aws.group_of(id)?.enter_standby(id, *length, &mut self.env);
                Some(node.name)
            }
            Fault::Cordon(length) => {
                let node = self.random_node()?;
                self.api.edit_node(&node.name, |node| node.cordoned = true);
                self.uncordons.add(after(now, *length), node.name.clone());
                Some(node.name)
            }
            Fault::SizeIsRaised(pool) => {
                let group = self.aws.group_mut(pool)?;
                group.set_desired(group.desired + 2, Actor::Operator, &mut self.env).ok()?;
                None
            }
            Fault::InstanceRefresh(pool) => {
                self.aws.group_mut(pool)?.refresh(&mut self.env);
                None
            }
            Fault::ManagedUpdate(pool) => {
                if self.updates.iter().any(|update| update.pool == *pool) {
                    return None;
                }
                self.updates.push(ManagedUpdate::begin(self.aws.group_mut(pool)?, &mut self.env));
                None
            }
            // These strike the agent.
            Fault::Kill(_) | Fault::DrainIsRequested => return None,
        };
        self.env.log(Entry::Struck(match target {
            Some(node) => format!("{fault}: {node}"),
            None => fault.to_string(),
        }));
        Some(())
    }
}
