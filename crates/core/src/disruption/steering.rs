//! Has evicted pods land where their moves have room for them.
//!
//! The scheduler puts a new pod on whichever node suits it best, within milliseconds, and may so take the
//! room of a larger pod that is yet to come. So pods are evicted in rounds. In each, a pod fits only one of
//! the nodes that are waiting for pods and are not fenced off with a `PreferNoSchedule` taint. One that lands
//! on any other node of the cluster does no harm.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::scene::{Landing, Scene};
use super::workloads::Tallies;
use crate::cluster::{Cluster, Name, Pod, Resources};
use crate::fit::admits;
use crate::fleet::taints;
use crate::time::{Timestamp, Wake, after};

/// A round goes ahead after this long even if a node refuses its fence.
const FENCE_PATIENCE: Duration = Duration::from_secs(3);
/// A controller gets this long to replace a pod, beyond the pod's grace period.
const LANDING_PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_ROUND: Duration = Duration::from_secs(120);

pub(super) struct Round {
    pods: Vec<Arc<Pod>>,
    /// The nodes that these pods must keep off.
    pub fences: BTreeSet<Name>,
    /// And those that they are meant for.
    pub targets: BTreeSet<Name>,
    chosen_at: Timestamp,
    cleared: Option<Cleared>,
}

struct Cleared {
    at: Timestamp,
    /// By a controller's UID, how many of its pods had a node.
    placed: BTreeMap<Name, u32>,
}

impl Round {
    /// `landings` are those of all moves, played out on the scene's board. `due` are those whose pods may be
    /// evicted now.
    pub fn choose(scene: &Scene<'_>, landings: &[Landing], due: &[&Landing]) -> Option<Round> {
        let room = Room::new(scene, landings);
        let mut by_target: BTreeMap<usize, Vec<&Landing>> = BTreeMap::new();
        for landing in within_budgets(scene, due) {
            by_target.entry(landing.slot).or_default().push(landing);
        }
        let mut by_target: Vec<_> = by_target.into_iter().collect();
        // Small pods come last, when it matters least where they land.
        by_target.sort_by_key(|(_, landings)| {
            Reverse(landings.iter().map(|landing| landing.pod.needs.requests.weight()).max())
        });

        let is_roomy = room.takes_all_in_any_order(landings);
        let (mut targets, mut pods): (Vec<usize>, Vec<Arc<Pod>>) = (Vec::new(), Vec::new());
        for (target, landings) in by_target {
            let may_mix_up = pods.iter().any(|pod| room.takes(target, pod))
                || landings
                    .iter()
                    .any(|landing| targets.iter().any(|other| room.takes(*other, &landing.pod)));
            if is_roomy || !may_mix_up {
                targets.push(target);
                pods.extend(landings.iter().map(|landing| landing.pod.clone()));
            }
        }
        let mut fences = BTreeSet::new();
        for slot in
            landings.iter().map(|landing| landing.slot).filter(|slot| !is_roomy && !targets.contains(slot))
        {
            let node = scene.node(slot);
            if taints::is_fenced(node) || pods.iter().any(|pod| room.takes(slot, pod)) {
                fences.insert(node.name.clone());
            }
        }
        let targets = targets.into_iter().map(|slot| scene.node(slot).name.clone()).collect();
        let chosen_at = scene.inputs.judge.now;
        (!pods.is_empty()).then_some(Round { pods, fences, targets, chosen_at, cleared: None })
    }

    /// Clears its pods once the index shows the `fences`, and none on its targets.
    pub fn start_if_ready(
        &mut self,
        fences: &BTreeSet<Name>,
        tallies: &Tallies<'_>,
        cluster: &Cluster,
        now: Timestamp,
        wake: &mut Wake,
    ) {
        let is_fenced = |node: &Name| cluster.nodes.get(node).map(|node| taints::is_fenced(node));
        let is_set = fences.iter().all(|node| is_fenced(node) != Some(false))
            && self.targets.iter().all(|node| is_fenced(node) != Some(true));
        if self.cleared.is_none() && (is_set || wake.reached(after(self.chosen_at, FENCE_PATIENCE), now)) {
            let owners = self.pods.iter().filter_map(|pod| pod.owner.as_ref());
            let placed = owners.map(|owner| (owner.uid.clone(), tallies.of(&owner.uid).placed)).collect();
            self.cleared = Some(Cleared { at: now, placed });
            wake.at(self.deadline(now));
        }
    }

    pub fn cleared_pods(&self) -> &[Arc<Pod>] {
        if self.cleared.is_some() { &self.pods } else { &[] }
    }

    /// A StatefulSet makes the next pod only when the last has gone.
    fn deadline(&self, cleared_at: Timestamp) -> Timestamp {
        let grace = self.pods.iter().map(|pod| pod.grace).max().unwrap_or_default();
        after(cleared_at, grace.saturating_add(LANDING_PATIENCE).min(LONGEST_ROUND))
    }

    /// Whether each of its pods has a successor on a node, or has had the time to.
    pub fn is_over(&self, tallies: &Tallies<'_>, cluster: &Cluster, now: Timestamp, wake: &mut Wake) -> bool {
        let Some(cleared) = &self.cleared else { return false };
        let has_left = |pod: &Arc<Pod>| {
            cluster.pods.get(&pod.uid).is_none_or(|pod| pod.deleted.is_some() || pod.is_released())
        };
        let has_landed = |(owner, before): (&Name, &u32)| {
            tallies.of(owner).placed
                >= tallies.replicas(owner).map_or(*before, |replicas| replicas.min(*before))
        };
        (self.pods.iter().all(has_left) && cleared.placed.iter().all(has_landed))
            || wake.reached(self.deadline(cleared.at), now)
    }
}

/// Leaves out the pods that their disruption budgets would refuse.
fn within_budgets<'l>(scene: &Scene<'_>, due: &[&'l Landing]) -> Vec<&'l Landing> {
    let mut spent: HashMap<(&str, &str), i64> = HashMap::new();
    let mut allowed = Vec::new();
    for &landing in due {
        if let Some(budget) = scene.rules.charged_budget(&landing.pod) {
            let spent = spent.entry((&budget.namespace, &budget.name)).or_default();
            if budget.stale || *spent >= budget.disruptions_allowed {
                continue;
            }
            *spent += 1;
        }
        allowed.push(landing);
    }
    allowed
}

/// What is free now, before any of the landings.
struct Room<'s, 'a> {
    scene: &'s Scene<'a>,
    /// By slot, where that differs from the board.
    free: HashMap<usize, Resources>,
}

impl<'s, 'a> Room<'s, 'a> {
    fn new(scene: &'s Scene<'a>, landings: &[Landing]) -> Room<'s, 'a> {
        let mut free: HashMap<usize, Resources> = HashMap::new();
        for Landing { pod, slot } in landings {
            free.entry(*slot)
                .or_insert_with(|| scene.board.slots()[*slot].free.clone())
                .add(&pod.needs.requests);
        }
        Room { scene, free }
    }

    /// How many times these requests fit.
    fn places(&self, slot: usize, requests: &Resources) -> i64 {
        let free = self.free.get(&slot).unwrap_or(&self.scene.board.slots()[slot].free);
        requests.iter().map(|(name, amount)| free.get(name).max(0) / amount.max(1)).min().unwrap_or(0)
    }

    fn takes(&self, slot: usize, pod: &Pod) -> bool {
        self.places(slot, &pod.needs.requests) > 0 && admits(&pod.needs, self.scene.node(slot)).is_ok()
    }

    /// Whether there would be a place for each pod even if each were as large as all of them at once.
    fn takes_all_in_any_order(&self, landings: &[Landing]) -> bool {
        let mut largest = Resources::default();
        for Landing { pod, .. } in landings {
            let needs = &pod.needs;
            let minds_others =
                !(needs.affinity.is_empty() && needs.anti_affinity.is_empty() && needs.spread.is_empty());
            if minds_others || !needs.host_ports.is_empty() || !pod.claims.is_empty() {
                return false;
            }
            largest.raise_to(&needs.requests);
        }
        let mut missing = landings.len() as i64;
        for &slot in &self.scene.open {
            let places = self.places(slot, &largest);
            if places > 0
                && landings.iter().all(|landing| admits(&landing.pod.needs, self.scene.node(slot)).is_ok())
            {
                missing -= places;
            }
            if missing <= 0 {
                return true;
            }
        }
        false
    }
}
