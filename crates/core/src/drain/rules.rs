//! One function judges each pod, for the planner and for the drain itself.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::protection::pod_protection;
use super::surge;
use crate::annotations::{EVICT_DAEMON, SAFE_TO_EVICT, SAFE_VOLUMES};
use crate::cluster::{Budget, Cluster, Name, Phase, Pod};
use crate::fleet::taints::DRAINING;
use crate::fleet::{Fleet, Group};
use crate::gate::Judge;
use crate::spec::Drain;
use crate::taint::{Taint, TaintEffect};
use crate::time::{Timestamp, after};

/// A pod still there this long after its grace period is stuck, and is not waited for.
const OVERDUE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    /// It is evicted, and needs a place elsewhere.
    Move,
    /// It is evicted, and no place is sought for it.
    Evict,
    /// It is already going, and is waited for.
    Await,
    /// It is evicted after the workloads.
    Daemon,
    /// It goes with the node.
    Ignore(&'static str),
    Block(Blocker),
}

impl std::fmt::Display for Fate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Fate::Move => f.write_str("would be evicted"),
            Fate::Evict => {
                f.write_str("would be evicted; it is below the priority cut-off and needs no other place")
            }
            Fate::Await => f.write_str("is terminating, and would be waited for"),
            Fate::Daemon => f.write_str("is a DaemonSet's, and would be evicted last"),
            Fate::Ignore(why) => write!(f, "would go with the node: {why}"),
            Fate::Block(blocker) => write!(f, "keeps the node: {blocker}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Blocker {
    #[error("it is protected by {0}")]
    Protected(&'static str),
    #[error("it has no controller to replace it")]
    NoController,
    #[error("its {0} no longer exists")]
    MissingController(String),
    #[error("its controller, {0}, is not one of Kubernetes' own")]
    CustomController(String),
    #[error("its {owner} has {replicas} replicas, fewer than minReplicaCount ({minimum})")]
    TooFewReplicas { owner: String, replicas: u32, minimum: u32 },
    #[error("it runs in kube-system and no disruption budget covers it")]
    System,
    #[error("it keeps data on the node, in the volume {0}")]
    LocalStorage(String),
    #[error("it tolerates the taint {DRAINING}, so its replacement could come back to the node")]
    ToleratesDrain,
    #[error("the disruption budget {0} allows no more evictions")]
    Budget(String),
    #[error("more than one disruption budget covers it, which the Eviction API refuses")]
    SeveralBudgets,
    #[error("the gate would hold its replacement: {0}")]
    Gate(String),
}

pub struct Rules<'a> {
    settings: &'a Drain,
    priority_cutoff: i32,
    drain_taint: Taint,
    judge: &'a Judge<'a>,
    budgets: HashMap<&'a Name, Vec<&'a Arc<Budget>>>,
    /// One pod of each owner and template, once that is needed.
    by_template: OnceCell<HashMap<(&'a str, &'a str), &'a Pod>>,
    /// The nodes whose groups have `surge` on.
    surging: HashSet<Name>,
    now: Timestamp,
}

impl<'a> Rules<'a> {
    pub fn new(settings: &'a crate::spec::AutoscalerSpec, judge: &'a Judge<'a>) -> Rules<'a> {
        let mut budgets: HashMap<_, Vec<_>> = HashMap::new();
        for budget in judge.cluster.budgets.values() {
            budgets.entry(&budget.namespace).or_default().push(budget);
        }
        Rules {
            settings: &settings.drain,
            priority_cutoff: settings.scale_up.priority_cutoff,
            drain_taint: Taint::new(DRAINING, "", TaintEffect::NoSchedule),
            judge,
            budgets,
            by_template: OnceCell::new(),
            surging: HashSet::new(),
            now: judge.now,
        }
    }

    pub(crate) fn for_fleet(fleet: &'a Fleet, judge: &'a Judge<'a>) -> Rules<'a> {
        let groups = fleet.groups.iter().filter(|group| group.spec.policy(&fleet.settings).surge);
        let nodes = groups.flat_map(Group::nodes).map(|(_, node)| node.name.clone());
        Rules::new(&fleet.settings, judge).surging_on(nodes)
    }

    pub(crate) fn surging_on(self, nodes: impl IntoIterator<Item = Name>) -> Rules<'a> {
        Rules { surging: nodes.into_iter().collect(), ..self }
    }

    /// Whether the pod gets a Ready successor before it is evicted.
    pub(crate) fn surges(&self, pod: &Pod) -> bool {
        pod.node.as_ref().is_some_and(|node| self.surging.contains(node))
            && (pod.is_released() || surge::is_possible(pod, self.cluster()))
    }

    fn cluster(&self) -> &'a Cluster {
        self.judge.cluster
    }

    pub(crate) fn budgets_of(&self, pod: &Pod) -> Vec<&'a Arc<Budget>> {
        self.budgets
            .get(&pod.namespace)
            .into_iter()
            .flatten()
            .copied()
            .filter(|budget| budget.covers(pod))
            .collect()
    }

    /// The budget that evicting the pod would use up one disruption of.
    pub fn charged_budget(&self, pod: &Pod) -> Option<&'a Arc<Budget>> {
        let is_free = |budget: &Budget| {
            !pod.ready
                && (budget.always_allows_unhealthy
                    || (budget.current_healthy >= budget.desired_healthy && budget.desired_healthy > 0))
        };
        let is_made_good =
            |budget: &Budget| budget.current_healthy >= budget.desired_healthy && self.surges(pod);
        let budget = self.budgets_of(pod).pop()?;
        (pod.phase == Phase::Running && !is_free(budget) && !is_made_good(budget)).then_some(budget)
    }

    pub(crate) fn is_expendable(&self, pod: &Pod) -> bool {
        pod.needs.priority < self.priority_cutoff
    }

    pub fn fate(&self, pod: &Pod) -> Fate {
        match pod.deleted {
            _ if pod.is_mirror() => return Fate::Ignore("it is a static pod"),
            _ if pod.phase == Phase::Finished => return Fate::Ignore("it has finished"),
            Some(end) if self.now > after(end, OVERDUE) => {
                return Fate::Ignore("it is long past its grace period");
            }
            Some(_) if !pod.is_daemon() => return Fate::Await,
            _ => {}
        }
        let spares_daemon = pod.annotation(EVICT_DAEMON).is_some_and(|value| value != "true");
        match (pod_protection(pod, self.now), pod.is_daemon()) {
            // Such a pod is on every node, so it is never evicted, but it cannot keep its node either.
            (Some(_), true) => Fate::Ignore("it is a DaemonSet's, and asks not to be evicted"),
            (None, true) if spares_daemon => Fate::Ignore("it is a DaemonSet's, and asks not to be evicted"),
            (None, true) => Fate::Daemon,
            (Some(annotation), false) => Fate::Block(Blocker::Protected(annotation)),
            (None, false) => match self.blocker(pod) {
                Some(blocker) => Fate::Block(blocker),
                None if self.is_expendable(pod) => Fate::Evict,
                None => Fate::Move,
            },
        }
    }

    /// Whether a `NoExecute` taint may take the pod. Kubernetes then deletes it and asks no budget.
    pub(crate) fn allows_deletion(&self, pod: &Pod, taint: &Taint) -> bool {
        let is_spared = pod.is_mirror() || (pod.is_daemon() && !taint.repels(&pod.needs.tolerations));
        if is_spared || pod.phase == Phase::Finished || pod.deleted.is_some() {
            return true;
        }
        pod_protection(pod, self.now).is_none()
            && self.budgets_of(pod).is_empty()
            && self.gate_blocker(pod).is_none()
    }

    fn blocker(&self, pod: &Pod) -> Option<Blocker> {
        let is_expendable = self.is_expendable(pod);
        let is_safe = pod.annotation(SAFE_TO_EVICT) == Some("true") || is_expendable;
        if !is_expendable && let Some(blocker) = self.replica_blocker(pod) {
            return Some(blocker);
        }
        if !is_safe && let Some(blocker) = self.loss_blocker(pod) {
            return Some(blocker);
        }
        self.budget_blocker(pod).or_else(|| self.gate_blocker(pod))
    }

    fn replica_blocker(&self, pod: &Pod) -> Option<Blocker> {
        let owner = pod.owner.as_ref().filter(|owner| owner.is_watched())?;
        let Some(controller) = self.cluster().controllers.get(&owner.uid) else {
            return Some(Blocker::MissingController(owner.to_string()));
        };
        let (replicas, minimum) = (controller.replicas?, self.settings.min_replica_count);
        let is_counted = matches!(&*owner.kind, "ReplicaSet" | "ReplicationController");
        (is_counted && replicas < minimum).then(|| Blocker::TooFewReplicas {
            owner: owner.to_string(),
            replicas,
            minimum,
        })
    }

    /// What `safe-to-evict: "true"` waives.
    fn loss_blocker(&self, pod: &Pod) -> Option<Blocker> {
        let Some(owner) = &pod.owner else { return Some(Blocker::NoController) };
        if self.settings.skip_nodes_with_custom_controller_pods && !owner.is_watched() {
            return Some(Blocker::CustomController(owner.to_string()));
        }
        if self.settings.skip_nodes_with_system_pods
            && &*pod.namespace == "kube-system"
            && self.budgets_of(pod).is_empty()
        {
            return Some(Blocker::System);
        }
        if pod.needs.tolerations.iter().any(|toleration| toleration.tolerates(&self.drain_taint)) {
            return Some(Blocker::ToleratesDrain);
        }
        if !self.settings.skip_nodes_with_local_storage {
            return None;
        }
        let is_waived = |volume: &str| {
            pod.annotation(SAFE_VOLUMES)
                .is_some_and(|list| list.split(',').any(|listed| listed.trim() == volume))
        };
        let kept = pod.needs.local_volumes.iter().find(|volume| !is_waived(volume));
        kept.cloned().map(Blocker::LocalStorage)
    }

    fn budget_blocker(&self, pod: &Pod) -> Option<Blocker> {
        if pod.phase == Phase::Running && self.budgets_of(pod).len() > 1 {
            return Some(Blocker::SeveralBudgets);
        }
        self.charged_budget(pod)
            .filter(|budget| budget.stale || budget.disruptions_allowed < 1)
            .map(|budget| Blocker::Budget(budget.name.clone()))
    }

    fn gate_blocker(&self, pod: &Pod) -> Option<Blocker> {
        let owner = pod.owner.as_ref()?;
        if !self.judge.can_hold(pod) {
            return None;
        }
        let mut own = self.judge.assess(pod);
        // Its replacement takes the version that the owner shows now.
        if own.lineage.mutable_version {
            own = self.judge.assess(&Pod { node: None, ..pod.clone() });
        }
        let next = self.cluster().controllers.get(&owner.uid).and_then(|set| set.update_revision.as_deref());
        let Some(next) = next.filter(|next| pod.template_hash() != Some(next)) else {
            return own.hold().map(|hold| Blocker::Gate(hold.to_string()));
        };
        // A StatefulSet brings it back from its new template, of which only a pod can tell us more.
        let by_template = self.by_template.get_or_init(|| {
            let pods = self.cluster().pods.values();
            pods.filter_map(|pod| Some(((&*pod.owner.as_ref()?.uid, pod.template_hash()?), &**pod))).collect()
        });
        match by_template.get(&(&*owner.uid, next)) {
            Some(sibling) => self.judge.assess(sibling).hold().map(|hold| Blocker::Gate(hold.to_string())),
            None => (!own.required().is_empty()).then(|| {
                Blocker::Gate(format!("no pod has yet been made from the new template of its {owner}"))
            }),
        }
    }
}
