//! Applies a fault to the world.

use std::time::Duration;

use rand::seq::IteratorRandom;
use serde_json::json;
use slipway_core::cluster::{Name, Node};
use slipway_core::time::after;

use super::World;
use super::aws::managed_update::ManagedUpdate;
use super::machines::node_name;
use crate::fault::{Fault, Outage};
use crate::journal::{Actor, Entry};

const SPOT_WARNING: &str = "EC2 Spot Instance Interruption Warning";

impl World {
    pub fn random_node(&mut self) -> Option<Node> {
        let ready = self.api.hosts().values().filter(|host| host.node.ready);
        ready.choose(&mut self.env.random).map(|host| Node::clone(&host.node))
    }

    fn random_spot_instance(&mut self) -> Option<(Name, String)> {
        let live = self.aws.groups().values().flat_map(|group| group.live());
        let instance = live.filter(|instance| instance.pool.is_spot).choose(&mut self.env.random)?;
        Some((node_name(&instance.id), instance.id.clone()))
    }

    /// Returns `None` if the fault finds nothing to strike. It is then not logged, and so not counted.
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
                self.aws.group_of(id)?.fail_health_check(id, &mut self.env);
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
            Fault::SpotInterruption => {
                let (node, id) = self.random_spot_instance()?;
                for _ in 0..2 {
                    let detail = json!({"instance-id": id, "instance-action": "terminate"});
                    self.aws.queue().announce("aws.ec2", SPOT_WARNING, detail, now);
                }
                self.aws.group_of(&id)?.reclaim_at(&id, after(now, Duration::from_secs(120)));
                self.env.log(Entry::Warned(id));
                Some(node)
            }
            Fault::RebalanceRecommendation => {
                let (node, id) = self.random_spot_instance()?;
                self.aws.queue().announce(
                    "aws.ec2",
                    "EC2 Instance Rebalance Recommendation",
                    json!({"instance-id": id}),
                    now,
                );
                self.env.log(Entry::Warned(id));
                Some(node)
            }
            Fault::QueueNoise => {
                let (id, long_ago) =
                    (self.random_node()?.instance?, now.checked_sub(Duration::from_secs(3600)).ok()?);
                let queue = self.aws.queue();
                queue.send("not JSON".to_owned(), now);
                queue.announce("aws.ec2", SPOT_WARNING, json!({"instance-id": "i-foreign"}), now);
                let late = json!({"source": "aws.ec2", "detail-type": SPOT_WARNING, "time": long_ago, "detail": {"instance-id": id}});
                queue.send(late.to_string(), now);
                None
            }
            Fault::NewImage(pool) => {
                self.aws.group_mut(pool)?.use_new_template(&mut self.env);
                None
            }
            // These strike the agent.
            Fault::Kill(_) | Fault::KillAt(..) | Fault::DrainIsRequested => return None,
        };
        self.env.log(Entry::Struck(match target {
            Some(node) => format!("{fault}: {node}"),
            None => fault.to_string(),
        }));
        Some(())
    }
}
