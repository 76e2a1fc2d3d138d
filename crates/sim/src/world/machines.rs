//! An instance as the cluster sees it: it boots, registers, gets Ready, and may fall silent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{GPU, HOSTNAME_LABEL, Name, Node, Phase, ZONE_LABEL};
use slipway_core::taint::{Taint, TaintEffect};
use slipway_core::time::{Timestamp, after};

use super::aws::Power;
use super::env::Env;
use super::kube::api::Api;
use crate::agenda::Agenda;
use crate::fault::Outage;
use crate::scenario::Pool;

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const DISK_PRESSURE: &str = "node.kubernetes.io/disk-pressure";
const STARTUP_TAINT: &str = "node.cilium.io/agent-not-ready";
/// How long a kubelet may be silent before its node is no longer Ready,
const HEARTBEAT_LIMIT: Duration = Duration::from_secs(50);
/// and how long pods tolerate that.
const TOLERATION: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
enum Event {
    Register,
    GetReady,
    LiftStartupTaint,
    SetLateLabels,
    AdvertiseDevices,
    MissHeartbeats,
    EvictForTaint,
    Thaw,
}

struct Machine {
    pool: Arc<Pool>,
    instance: String,
    zone: Name,
    is_on: bool,
    is_frozen: bool,
}

/// By the name of each one's Node.
#[derive(Default)]
pub struct Machines {
    machines: BTreeMap<Name, Machine>,
    events: Agenda<(Name, Event)>,
    /// The nodes of a real cluster that were there before the run. They have no `Machine`.
    adopted: BTreeSet<Name>,
}

pub fn node_name(instance: &str) -> Name {
    instance.replacen("i-", "node-", 1).into()
}

/// A node of the pool as it is once it is Ready and has its late labels and resources.
pub fn finished_node(pool: &Pool, instance: &str, zone: &str) -> Node {
    let name = node_name(instance);
    if let Some(original) = pool.original.as_ref().and_then(|original| original.nodes.get(zone)) {
        let mut node =
            Node { uid: name.clone(), instance: Some(instance.to_owned()), ..Node::clone(original) };
        node.labels.insert(HOSTNAME_LABEL.to_owned(), name.to_string());
        return Node { name, ..node };
    }
    let mut labels = pool.labels.clone();
    labels.extend(pool.late_labels.clone());
    for (key, value) in [
        (HOSTNAME_LABEL, &*name),
        (ZONE_LABEL, zone),
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", "amd64"),
        ("node.kubernetes.io/instance-type", &pool.machine.name),
    ] {
        labels.insert(key.to_owned(), value.to_owned());
    }
    Node {
        uid: name.clone(),
        name,
        labels,
        taints: pool.taints.clone(),
        capacity: pool.machine.capacity(),
        allocatable: pool.allocatable(),
        instance: Some(instance.to_owned()),
        ready: true,
        ..Node::default()
    }
}

impl Machine {
    fn first_node(&self, now: Timestamp) -> Node {
        let mut node = finished_node(&self.pool, &self.instance, &self.zone);
        (node.created, node.ready_changed) = (now, now);
        if self.pool.boot.is_some() {
            return node;
        }
        node.ready = false;
        node.labels.retain(|key, _| !self.pool.late_labels.contains_key(key));
        node.capacity.set(GPU, 0);
        node.allocatable.extended.clear();
        node.taints.push(Taint::new(NOT_READY, "", TaintEffect::NoSchedule));
        if self.pool.has_startup_taint {
            node.taints.push(Taint::new(STARTUP_TAINT, "", TaintEffect::NoSchedule));
        }
        node
    }
}

impl Machines {
    pub fn next_due(&self) -> Option<Timestamp> {
        self.events.next_due()
    }

    pub fn is_kubelet_up(&self, node: &str) -> bool {
        self.adopted.contains(node)
            || self.machines.get(node).is_some_and(|machine| machine.is_on && !machine.is_frozen)
    }

    /// For a node that was there before the run. Its kubelet never fails.
    pub fn adopt(&mut self, node: Name) {
        self.adopted.insert(node);
    }

    pub fn switch(&mut self, power: Power, env: &mut Env) {
        match power {
            Power::On { pool, instance, zone } => {
                let name = node_name(&instance);
                if env.has(&Outage::BootsFail(pool.name.clone())) {
                    env.note(format!("{instance} will never register"));
                } else {
                    let when = match pool.boot {
                        Some(boot) => after(env.now, boot),
                        None => env.in_seconds(35..=105),
                    };
                    self.events.add(when, (name.clone(), Event::Register));
                }
                self.machines.insert(name, Machine { pool, instance, zone, is_on: true, is_frozen: false });
            }
            Power::Off { instance } => {
                let name = node_name(&instance);
                if let Some(machine) = self.machines.get_mut(&name) {
                    machine.is_on = false;
                    self.events.add(after(env.now, HEARTBEAT_LIMIT), (name, Event::MissHeartbeats));
                }
            }
        }
    }

    pub fn freeze(&mut self, node: &Name, length: Option<Duration>, now: Timestamp) {
        let Some(machine) = self.machines.get_mut(node).filter(|machine| !machine.is_frozen) else { return };
        machine.is_frozen = true;
        self.events.add(after(now, HEARTBEAT_LIMIT), (node.clone(), Event::MissHeartbeats));
        if let Some(length) = length {
            self.events.add(after(now, length), (node.clone(), Event::Thaw));
        }
    }

    pub fn run(&mut self, api: &mut Api, env: &mut Env) {
        while let Some((name, event)) = self.events.take_due(env.now) {
            let is_up = self.is_kubelet_up(&name);
            let Some(machine) = self.machines.get_mut(&name) else { continue };
            match event {
                Event::Register if is_up => {
                    let mut node = machine.first_node(env.now);
                    if env.has(&Outage::DisksAreFull(machine.pool.name.clone())) {
                        env.note(format!("{name} is under disk pressure"));
                        node.taints.push(Taint::new(DISK_PRESSURE, "", TaintEffect::NoSchedule));
                    }
                    api.add_node(node);
                    if env.has(&Outage::NodesStayUnready(machine.pool.name.clone())) {
                        env.note(format!("{name} registers, and will never be Ready"));
                        machine.is_frozen = true;
                    } else if machine.pool.boot.is_none() {
                        self.events.add(env.in_seconds(5..=15), (name, Event::GetReady));
                    }
                }
                Event::GetReady if is_up => {
                    set_ready(&name, true, api, env);
                    for late in [Event::LiftStartupTaint, Event::SetLateLabels, Event::AdvertiseDevices] {
                        self.events.add(env.in_seconds(1..=20), (name.clone(), late));
                    }
                }
                Event::LiftStartupTaint => {
                    api.edit_node(&name, |node| node.taints.retain(|taint| taint.key != STARTUP_TAINT));
                }
                Event::SetLateLabels => {
                    api.edit_node(&name, |node| node.labels.extend(machine.pool.late_labels.clone()));
                }
                Event::AdvertiseDevices => api.edit_node(&name, |node| {
                    node.capacity = machine.pool.machine.capacity();
                    node.allocatable = machine.pool.allocatable();
                }),
                // The cloud controller deletes an unready Node whose instance has gone.
                Event::MissHeartbeats if !machine.is_on => {
                    api.remove_node(&name);
                    self.machines.remove(&name);
                }
                Event::MissHeartbeats if !is_up => {
                    set_ready(&name, false, api, env);
                    self.events.add(after(env.now, TOLERATION), (name, Event::EvictForTaint));
                }
                Event::EvictForTaint if !is_up => evict_for_taint(&name, api, env.now),
                Event::Thaw => {
                    machine.is_frozen = false;
                    self.events.add(env.now, (name, Event::GetReady));
                }
                Event::Register | Event::GetReady | Event::MissHeartbeats | Event::EvictForTaint => {}
            }
        }
    }
}

fn set_ready(name: &Name, ready: bool, api: &mut Api, env: &mut Env) {
    let Some(host) = api.hosts().get(name).filter(|host| host.node.ready != ready) else { return };
    let running = host.pods.values().filter(|pod| pod.phase == Phase::Running);
    for uid in running.map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
        api.edit_pod(&uid, |pod| pod.ready = ready);
    }
    api.edit_node(name, |node| {
        (node.ready, node.ready_changed) = (ready, env.now);
        node.taints.retain(|taint| taint.key != NOT_READY && taint.key != UNREACHABLE);
        if !ready {
            node.taints.push(Taint::new(UNREACHABLE, "", TaintEffect::NoSchedule));
            node.taints.push(Taint::new(UNREACHABLE, "", TaintEffect::NoExecute));
        }
    });
    env.note(format!("{name} is {}", if ready { "Ready" } else { "unreachable" }));
}

fn evict_for_taint(name: &Name, api: &mut Api, now: Timestamp) {
    let Some(host) = api.hosts().get(name) else { return };
    for uid in host.workloads().map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
        api.delete_pod(&uid, now);
    }
}
