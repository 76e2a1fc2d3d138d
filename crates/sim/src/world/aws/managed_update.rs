//! EKS's update of a managed node group: surge, drain and replace each old node, then shrink back.

use std::time::Duration;

use slipway_core::cluster::Name;
use slipway_core::taint::{Taint, TaintEffect};
use slipway_core::time::{Timestamp, after, elapsed};

use super::Group;
use crate::journal::{Actor, Entry};
use crate::world::env::Env;
use crate::world::kube::api::Api;
use crate::world::machines::node_name;

const TICK: Duration = Duration::from_secs(15);
/// How long it waits for new nodes, and for one node's pods. Then it goes on by force.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
const TAINT: &str = "eks.amazonaws.com/nodegroup";

enum Phase {
    ScalingUp,
    Upgrading,
    ScalingDown,
}

pub struct ManagedUpdate {
    pub pool: String,
    pub due: Timestamp,
    phase: Phase,
    /// When the phase began, or the drain of the present node.
    since: Timestamp,
    /// How much of what it added to the group's size and maximum it has yet to take back.
    surge: u32,
}

impl ManagedUpdate {
    pub fn begin(group: &mut Group, env: &mut Env) -> ManagedUpdate {
        let surge = 2 * group.pool.zones.len() as u32;
        group.use_new_template(env);
        group.max += surge;
        group.set_desired(group.desired + surge, Actor::Eks, env).ok();
        let pool = group.pool.name.clone();
        ManagedUpdate { pool, due: after(env.now, TICK), phase: Phase::ScalingUp, since: env.now, surge }
    }

    pub fn is_over(&self) -> bool {
        self.surge == 0
    }

    pub fn run(&mut self, group: &mut Group, api: &mut Api, env: &mut Env) {
        self.due = after(env.now, TICK);
        let outdated = group.live().filter(|instance| instance.version != group.version);
        let outdated: Vec<String> = outdated.map(|instance| instance.id.clone()).collect();
        let is_overdue = elapsed(self.since, env.now) > PATIENCE;
        match (&self.phase, outdated.first()) {
            (Phase::ScalingUp, _) if is_overdue || are_new_nodes_ready(group, api) => {
                for instance in &outdated {
                    let taint = Taint::new(TAINT, "unschedulable", TaintEffect::NoSchedule);
                    api.edit_node(&node_name(instance), |node| node.taints.push(taint));
                }
                (self.phase, self.since) = (Phase::Upgrading, env.now);
            }
            (Phase::ScalingUp, _) => {}
            (Phase::Upgrading, Some(instance)) => {
                if drain(&node_name(instance), api, env) || is_overdue {
                    group.terminate(instance, false, Actor::Eks, env).ok();
                    self.since = env.now;
                }
            }
            (Phase::Upgrading, None) => self.phase = Phase::ScalingDown,
            (Phase::ScalingDown, _) => {
                self.surge -= 1;
                group.max -= 1;
                group.set_desired(group.desired.saturating_sub(1), Actor::Eks, env).ok();
            }
        }
    }
}

fn are_new_nodes_ready(group: &Group, api: &Api) -> bool {
    let mut current = group.live().filter(|instance| instance.version == group.version);
    group.live().count() as u32 >= group.desired
        && current.all(|instance| api.node(&node_name(&instance.id)).is_some_and(|node| node.ready))
}

/// Returns whether the node is empty.
fn drain(node: &Name, api: &mut Api, env: &mut Env) -> bool {
    api.edit_node(node, |node| node.cordoned = true);
    let Some(host) = api.hosts().get(node) else { return true };
    let workloads: Vec<Name> = host.workloads().map(|pod| pod.uid.clone()).collect();
    for uid in &workloads {
        if let Ok(Some(pod)) = api.evict(uid, env.now) {
            env.log(Entry::Evicted { pod, by: Actor::Eks });
        }
    }
    workloads.is_empty()
}
