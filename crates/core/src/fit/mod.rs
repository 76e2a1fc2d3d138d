//! Whether a pod fits a node, as kube-scheduler's filters would judge it.
//!
//! A [`Board`] is a cluster on which pods and nodes can be moved about. A [`Probe`] gathers what
//! one pod's placement depends on, once, and then judges any number of nodes.

mod board;
mod misfit;
mod pod_affinity;
mod topology_spread;
mod volumes;

pub use board::{Board, Checkpoint, Slot};
pub use misfit::Misfit;
pub use pod_affinity::term_matches;

use std::sync::Arc;

use crate::cluster::{Cluster, Needs, Node, Pod};
use crate::taint::{Taint, TaintEffect};

pub struct Probe {
    pod: Arc<Pod>,
    affinity: pod_affinity::Domains,
    spread: topology_spread::Counts,
    volumes: Result<volumes::Wanted, Misfit>,
}

impl Probe {
    /// `pod` must not be on the board.
    pub fn new(board: &Board<'_>, pod: &Arc<Pod>) -> Probe {
        Probe {
            pod: pod.clone(),
            affinity: pod_affinity::Domains::new(board, pod),
            spread: topology_spread::Counts::new(board, pod),
            volumes: volumes::Wanted::new(board, pod),
        }
    }

    pub fn check(&self, slot: &Slot) -> Result<(), Misfit> {
        self.check_with(slot, &pod_affinity::Domains::default())
    }

    /// The same for a node that is not on the board yet, whose DaemonSet pods the probe has not counted.
    pub fn check_new(&self, cluster: &Cluster, slot: &Slot) -> Result<(), Misfit> {
        self.check_with(slot, &pod_affinity::Domains::of_residents(cluster, &self.pod, slot))
    }

    /// For a node that the scheduler has chosen, which has judged what we cannot: device claims, and
    /// extended resources that the node does not advertise because such claims provide them.
    pub fn check_schedulers_choice(&self, slot: &Slot) -> Result<(), Misfit> {
        let mut slot = slot.clone();
        for (name, amount) in &self.pod.needs.requests.extended {
            if slot.node.allocatable.get(name) == 0 {
                slot.free.set(name, *amount);
            }
        }
        match self.check(&slot) {
            Err(Misfit::Unmodelled(_)) => Ok(()),
            verdict => verdict,
        }
    }

    /// For callers that try many nodes and need no reason: most fail on size alone.
    pub fn fits(&self, slot: &Slot) -> bool {
        slot.shortage(&self.pod.needs.requests).is_none() && self.check(slot).is_ok()
    }

    fn check_with(&self, slot: &Slot, residents: &pod_affinity::Domains) -> Result<(), Misfit> {
        let needs = &self.pod.needs;
        admits(needs, &slot.node)?;
        if let Some((resource, wanted, free)) = slot.shortage(&needs.requests) {
            return Err(Misfit::Short { resource: resource.to_owned(), wanted, free });
        }
        let taken = |port: &&crate::cluster::HostPort| {
            slot.pods.iter().flat_map(|pod| &pod.needs.host_ports).any(|used| used.clashes_with(port))
        };
        if let Some(port) = needs.host_ports.iter().find(taken) {
            return Err(Misfit::HostPort(port.port));
        }
        self.spread.check(&slot.node)?;
        self.affinity.check(&slot.node, residents)?;
        self.volumes.as_ref().map_err(Misfit::clone)?.check(slot)?;
        if let Some(what) = &needs.unmodelled {
            return Err(Misfit::Unmodelled(what.clone()));
        }
        Ok(())
    }

    /// Whether a node that has refused the pod could take it after more like it have been placed.
    pub fn may_change_its_mind(&self) -> bool {
        !self.pod.needs.spread.is_empty()
    }

    /// Puts `pod`, which must be like the probed one, on a slot and keeps the probe current.
    pub fn place(&mut self, board: &mut Board<'_>, pod: &Arc<Pod>, slot: usize) {
        board.place(pod, slot);
        let node = &board.slots()[slot].node;
        self.affinity.count(board.cluster, &self.pod, pod, node);
        self.spread.count(&self.pod, pod, node);
        if let Ok(wanted) = &self.volumes
            && wanted.is_exclusive
        {
            self.volumes = volumes::Wanted::new(board, &self.pod);
        }
    }

    /// Adds a slot to the board and keeps the probe current.
    pub fn open(&mut self, board: &mut Board<'_>, slot: Slot) -> usize {
        self.spread.add_node(&self.pod, &slot.node);
        for resident in &slot.pods {
            self.affinity.count(board.cluster, &self.pod, resident, &slot.node);
            self.spread.count(&self.pod, resident, &slot.node);
        }
        board.add(slot)
    }
}

/// The filters that look at the node alone: labels, taints and a cordon.
pub fn admits(needs: &Needs, node: &Node) -> Result<(), Misfit> {
    selects(needs, node)?;
    if let Some(taint) = node.taints.iter().find(|taint| taint.repels(&needs.tolerations)) {
        return Err(Misfit::Taint(taint.clone()));
    }
    if node.cordoned
        && Taint::new("node.kubernetes.io/unschedulable", "", TaintEffect::NoSchedule)
            .repels(&needs.tolerations)
    {
        return Err(Misfit::Cordoned);
    }
    Ok(())
}

fn selects(needs: &Needs, node: &Node) -> Result<(), Misfit> {
    if let Some((key, value)) =
        needs.node_selector.iter().find(|(key, value)| node.labels.get(*key) != Some(value))
    {
        return Err(Misfit::Label { key: key.clone(), value: value.clone() });
    }
    match &needs.node_affinity {
        Some(affinity) if !affinity.matches(&node.name, &node.labels) => {
            Err(Misfit::NodeAffinity(affinity.unmet_keys(&node.name, &node.labels).join(", ")))
        }
        _ => Ok(()),
    }
}
