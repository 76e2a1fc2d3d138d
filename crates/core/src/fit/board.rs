//! A copy of the cluster on which pods and nodes can be moved about, and put back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::volumes::{self, VolumeId};
use crate::cluster::{
    AttachLimits, CPU, Cluster, HOSTNAME_LABEL, MEMORY, Name, Node, PODS, Phase, Pod, Resources, STORAGE,
};

/// A board hashes several times for every pod of the cluster, and is made for every plan.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// A node and what is on it.
#[derive(Clone, Debug)]
pub struct Slot {
    pub node: Arc<Node>,
    pub pods: Vec<Arc<Pod>>,
    pub free: Resources,
    pub attach_limits: Arc<AttachLimits>,
    /// Each attached volume, with how many pods and VolumeAttachments keep it there.
    pub(super) attached: BTreeMap<VolumeId, u32>,
}

impl Slot {
    pub fn new(node: Arc<Node>, attach_limits: Arc<AttachLimits>) -> Slot {
        Slot {
            free: node.allocatable.clone(),
            node,
            pods: Vec::new(),
            attach_limits,
            attached: BTreeMap::new(),
        }
    }

    pub fn push(&mut self, cluster: &Cluster, pod: &Arc<Pod>) {
        self.free.subtract(&pod.needs.requests);
        self.pods.push(pod.clone());
        for id in volumes::ids(cluster, pod) {
            *self.attached.entry(id).or_default() += 1;
        }
    }

    /// A copy that stands for one more node of this kind.
    pub fn named(&self, name: &str) -> Slot {
        let mut node = Node { name: name.into(), ..(*self.node).clone() };
        node.labels.insert(HOSTNAME_LABEL.to_owned(), name.to_owned());
        Slot { node: Arc::new(node), ..self.clone() }
    }

    /// The first resource of which there is too little, with the amounts wanted and free.
    pub fn shortage<'r>(&self, requests: &'r Resources) -> Option<(&'r str, i64, i64)> {
        let free = &self.free;
        let core = [
            (CPU, requests.cpu, free.cpu),
            (MEMORY, requests.memory, free.memory),
            (STORAGE, requests.storage, free.storage),
            (PODS, requests.pods, free.pods),
        ];
        let extended =
            requests.extended.iter().map(|(name, wanted)| (name.as_str(), *wanted, free.get(name)));
        core.into_iter().chain(extended).find(|(_, wanted, free)| *wanted > 0 && wanted > free)
    }

    pub fn has_workloads(&self) -> bool {
        self.pods.iter().any(|pod| pod.is_workload())
    }
}

/// Pods that no selector can tell apart, and how many of them each slot has.
pub(super) struct Peers {
    pub sample: Arc<Pod>,
    pub slots: HashMap<usize, u32>,
}

/// The addresses of a pod's shared parts. The sample keeps them from being reused. Equal pods that
/// share nothing are counted apart, which is slower and gives the same sums.
#[derive(PartialEq, Eq, Hash)]
struct PeerKey {
    namespace: usize,
    labels: usize,
    needs: usize,
    is_deleted: bool,
}

fn peer_key(pod: &Pod) -> PeerKey {
    PeerKey {
        namespace: Arc::as_ptr(&pod.namespace).addr(),
        labels: Arc::as_ptr(&pod.labels).addr(),
        needs: Arc::as_ptr(&pod.needs).addr(),
        is_deleted: pod.deleted.is_some(),
    }
}

/// A state that a board can be put back to. Checkpoints nest, and the latest is closed first.
#[must_use = "roll back to it or commit it"]
pub struct Checkpoint(usize);

/// A change to a board, with what it takes to undo it.
enum Change {
    SlotAdded,
    Placed(Arc<Pod>, usize),
    Removed(Arc<Pod>, usize),
    NodeReplaced(Arc<Node>, usize),
}

pub struct Board<'c> {
    pub cluster: &'c Cluster,
    slots: Vec<Slot>,
    by_name: HashMap<Name, usize>,
    pub(super) peers: Vec<Peers>,
    peer_index: HashMap<PeerKey, usize>,
    /// The peers that have an anti-affinity. Most pods need look at no others.
    pub(super) repellers: Vec<usize>,
    pub(super) claim_users: HashMap<Name, u32>,
    /// What has changed since the oldest open checkpoint.
    journal: Vec<Change>,
    open_checkpoints: usize,
}

impl<'c> Board<'c> {
    pub fn new(cluster: &'c Cluster) -> Board<'c> {
        let mut board = Board {
            cluster,
            slots: Vec::new(),
            by_name: HashMap::default(),
            peers: Vec::new(),
            peer_index: HashMap::default(),
            repellers: Vec::new(),
            claim_users: HashMap::default(),
            journal: Vec::new(),
            open_checkpoints: 0,
        };
        for node in cluster.sorted_nodes() {
            board.add(Slot::new(
                node.clone(),
                cluster.attach_limits.get(&node.name).cloned().unwrap_or_default(),
            ));
        }
        for pod in cluster.pods.values().filter(|pod| pod.phase != Phase::Finished) {
            if let Some(slot) = pod.node.as_deref().and_then(|name| board.find(name)) {
                board.place(pod, slot);
            }
        }
        for attachment in cluster.attachments.values() {
            let id =
                attachment.volume.as_ref().and_then(|name| cluster.volumes.get(name)?.attachment.clone());
            if let Some((slot, id)) = board.find(&attachment.node).zip(id) {
                *board.slots[slot].attached.entry(id).or_default() += 1;
            }
        }
        board
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// One of each kind of pod on the board that has an anti-affinity.
    pub fn repelling_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.repellers.iter().map(|&index| &self.peers[index].sample)
    }

    pub fn find(&self, node: &str) -> Option<usize> {
        self.by_name.get(node).copied()
    }

    pub fn checkpoint(&mut self) -> Checkpoint {
        self.open_checkpoints += 1;
        Checkpoint(self.journal.len())
    }

    /// Keeps the changes since the checkpoint, unless an earlier one is rolled back to.
    pub fn commit(&mut self, _: Checkpoint) {
        self.open_checkpoints -= 1;
        if self.open_checkpoints == 0 {
            self.journal.clear();
        }
    }

    pub fn rollback(&mut self, checkpoint: Checkpoint) {
        for change in self.journal.split_off(checkpoint.0).into_iter().rev() {
            match change {
                Change::SlotAdded => self.remove_last_slot(),
                Change::Placed(pod, slot) => self.remove(&pod, slot),
                Change::Removed(pod, slot) => self.place(&pod, slot),
                Change::NodeReplaced(node, slot) => {
                    self.replace_node(slot, node);
                }
            }
        }
        // The undoing has been noted too.
        self.journal.truncate(checkpoint.0);
        self.commit(checkpoint);
    }

    fn note(&mut self, change: impl FnOnce() -> Change) {
        if self.open_checkpoints > 0 {
            self.journal.push(change());
        }
    }

    fn remove_last_slot(&mut self) {
        let index = self.slots.len() - 1;
        for pod in self.slots[index].pods.clone() {
            self.remove(&pod, index);
        }
        self.by_name.remove(&self.slots[index].node.name);
        self.slots.truncate(index);
    }

    pub fn add(&mut self, slot: Slot) -> usize {
        self.note(|| Change::SlotAdded);
        let index = self.slots.len();
        self.by_name.insert(slot.node.name.clone(), index);
        for pod in &slot.pods {
            self.enlist(pod, index);
        }
        self.slots.push(slot);
        index
    }

    pub fn place(&mut self, pod: &Arc<Pod>, slot: usize) {
        self.note(|| Change::Placed(pod.clone(), slot));
        self.slots[slot].push(self.cluster, pod);
        self.enlist(pod, slot);
    }

    fn enlist(&mut self, pod: &Arc<Pod>, slot: usize) {
        let index = *self.peer_index.entry(peer_key(pod)).or_insert_with(|| {
            if !pod.needs.anti_affinity.is_empty() {
                self.repellers.push(self.peers.len());
            }
            self.peers.push(Peers { sample: pod.clone(), slots: HashMap::default() });
            self.peers.len() - 1
        });
        *self.peers[index].slots.entry(slot).or_default() += 1;
        for claim in &pod.claims {
            *self.claim_users.entry(claim.clone()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, pod: &Arc<Pod>, index: usize) {
        let slot = &mut self.slots[index];
        let Some(at) = slot.pods.iter().rposition(|placed| placed == pod) else { return };
        let pod = &slot.pods.swap_remove(at);
        slot.free.add(&pod.needs.requests);
        for id in volumes::ids(self.cluster, pod) {
            slot.attached.entry(id).and_modify(|holders| *holders -= 1);
        }
        slot.attached.retain(|_, holders| *holders > 0);
        if let Some(&peers) = self.peer_index.get(&peer_key(pod)) {
            let slots = &mut self.peers[peers].slots;
            if let Some(count) = slots.remove(&index).filter(|count| *count > 1) {
                slots.insert(index, count - 1);
            }
        }
        for claim in &pod.claims {
            self.claim_users.entry(claim.clone()).and_modify(|users| *users -= 1);
        }
        self.note(|| Change::Removed(pod.clone(), index));
    }

    /// Swaps a slot's node for a changed copy of it, and returns the old one.
    pub fn replace_node(&mut self, index: usize, node: Arc<Node>) -> Arc<Node> {
        let slot = &mut self.slots[index];
        slot.free.subtract(&slot.node.allocatable);
        slot.free.add(&node.allocatable);
        let old = std::mem::replace(&mut slot.node, node);
        self.note(|| Change::NodeReplaced(old.clone(), index));
        old
    }
}
