//! Where a pod's volumes can be reached, and how many a node can attach.

use std::collections::BTreeSet;

use super::{Board, Misfit, Slot};
use crate::cluster::{Cluster, EBS_DRIVER, Name, NodeSelector, Pod};
use crate::schema::Labels;

/// A CSI driver, and a handle that is unique within it.
pub(super) type VolumeId = (String, String);

const LEGACY_PREFIX: &str = "failure-domain.beta.kubernetes.io/";
const TOPOLOGY_PREFIX: &str = "topology.kubernetes.io/";

/// The volumes that a pod keeps attached. One that is yet to be made goes by its claim's name.
pub(super) fn ids<'a>(cluster: &'a Cluster, pod: &'a Pod) -> impl Iterator<Item = VolumeId> + 'a {
    let claimed = pod.claims.iter().filter_map(|name| {
        let claim = cluster.claims.get(name)?;
        match claim.volume.as_ref().and_then(|volume| cluster.volumes.get(volume)) {
            Some(volume) => volume.attachment.clone(),
            None => {
                Some((cluster.storage_classes.get(claim.class.as_ref()?)?.driver.clone()?, name.to_string()))
            }
        }
    });
    claimed.chain(pod.needs.inline_volumes.iter().map(|id| (EBS_DRIVER.to_owned(), id.clone())))
}

#[derive(Default)]
struct Reach {
    claim: String,
    selector: Option<NodeSelector>,
    topology: Labels,
    node: Option<Name>,
}

#[derive(Default)]
pub(super) struct Wanted {
    reaches: Vec<Reach>,
    ids: BTreeSet<VolumeId>,
    pub is_exclusive: bool,
}

impl Wanted {
    pub fn new(board: &Board<'_>, pod: &Pod) -> Result<Wanted, Misfit> {
        let cluster = board.cluster;
        let mut wanted = Wanted { ids: ids(cluster, pod).collect(), ..Wanted::default() };
        for name in &pod.claims {
            let refuse = |why| Misfit::Claim(name.to_string(), why);
            let claim = cluster.claims.get(name).ok_or_else(|| refuse("does not exist"))?;
            if claim.unusable {
                return Err(refuse("is being deleted, is lost or is not fully bound"));
            }
            if claim.exclusive && board.claim_users.get(name).is_some_and(|users| *users > 0) {
                return Err(refuse("is ReadWriteOncePod, and another pod has it"));
            }
            wanted.is_exclusive |= claim.exclusive;
            let mut reach = Reach { claim: name.to_string(), ..Reach::default() };
            if let Some(volume) = &claim.volume {
                let volume = cluster
                    .volumes
                    .get(volume)
                    .ok_or_else(|| refuse("is bound to a volume that does not exist"))?;
                (reach.selector, reach.topology) = (volume.node_affinity.clone(), volume.topology.clone());
            } else {
                let class = claim.class.as_ref().and_then(|class| cluster.storage_classes.get(class));
                let class = class
                    .filter(|class| class.waits_for_consumer)
                    .ok_or_else(|| refuse("is not bound yet"))?;
                if class.driver.is_none() {
                    return Err(Misfit::Unmodelled("a claim that waits for a hand-made volume".into()));
                }
                (reach.selector, reach.node) =
                    (class.allowed_topologies.clone(), claim.selected_node.clone());
            }
            wanted.reaches.push(reach);
        }
        Ok(wanted)
    }

    pub fn check(&self, slot: &Slot) -> Result<(), Misfit> {
        let node = &slot.node;
        for reach in &self.reaches {
            let reachable =
                reach.selector.as_ref().is_none_or(|selector| selector.matches(&node.name, &node.labels))
                    && reach.node.as_ref().is_none_or(|selected| *selected == node.name)
                    && in_topology(&reach.topology, &node.labels);
            if !reachable {
                return Err(Misfit::VolumeTopology(reach.claim.clone()));
            }
        }
        if self.ids.is_empty() {
            return Ok(());
        }
        for (driver, &limit) in slot.attach_limits.iter() {
            let new = self.ids.iter().filter(|id| id.0 == *driver && !slot.attached.contains_key(id)).count();
            if new > 0 && new + slot.attached.keys().filter(|id| id.0 == *driver).count() > limit as usize {
                return Err(Misfit::AttachLimit(driver.clone()));
            }
        }
        Ok(())
    }
}

/// A node with no zone or region label at all is taken to be in a cluster of one zone.
fn in_topology(volume: &Labels, node: &Labels) -> bool {
    let is_topology = |key: &String| {
        matches!(
            key.strip_prefix(TOPOLOGY_PREFIX).or(key.strip_prefix(LEGACY_PREFIX)),
            Some("zone" | "region")
        )
    };
    let agrees = |(key, values): (&String, &String)| {
        let value = node.get(key).or_else(|| node.get(&key.replace(LEGACY_PREFIX, TOPOLOGY_PREFIX)));
        value.is_some_and(|value| values.split("__").any(|allowed| allowed.trim() == value))
    };
    volume.iter().all(agrees) || !node.keys().any(is_topology)
}
