//! Believes a scheduler that keeps refusing a pod for which `fit` finds room.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::{Plans, Snapshot};
use crate::cluster::{Cluster, Name, Needs, Pod};
use crate::decision::{Action, Decision, Subject};
use crate::fit::{Board, Probe};
use crate::fleet::Stage;
use crate::scale_up::{Ban, Bans};
use crate::schema::Labels;
use crate::time::{Timestamp, Wake, after, backoff, elapsed};

/// How long the scheduler gets to bind a pod for which there was room when it first refused it.
const PATIENCE: Duration = Duration::from_secs(10);
/// And where the room came later, when the pod may be in the scheduler's longest back-off.
const LATE_PATIENCE: Duration = Duration::from_secs(30);
/// It gets this much more for each pod that it has to place.
const PER_POD: Duration = Duration::from_millis(50);
/// A pod that is refused this many times on nodes that are new to it gets no more of their group.
const MAX_STRIKES: u32 = 3;
const LONGEST_BAN: Duration = Duration::from_secs(24 * 3600);
const MAX_RECORDED: usize = 20;
/// The next plan follows this soon after a change of the bans.
const REPLAN: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Case {
    /// Since when there has been room for the pod on a node that is in service.
    room_since: Option<Timestamp>,
    strikes: u32,
    group_bans: u32,
    group_bans_end: Option<Timestamp>,
}

/// By pod UID.
#[derive(Default)]
pub(super) struct Refusals {
    cases: HashMap<Name, Case>,
    bans: Bans,
}

/// The nodes that the scheduler sees as the plan does.
struct InService<'a> {
    names: Arc<BTreeSet<Name>>,
    /// By node.
    origins: BTreeMap<&'a Name, Origin<'a>>,
}

struct Origin<'a> {
    group: &'a String,
    /// The node has taken no workload since we bought it.
    is_unused: bool,
}

impl<'a> InService<'a> {
    fn new(plans: &'a Plans, cluster: &Cluster) -> InService<'a> {
        let ready =
            cluster.nodes.values().filter(|node| node.ready && !plans.up.reclaim.contains(&node.name));
        let mut names: BTreeSet<Name> = ready.map(|node| node.name.clone()).collect();
        let mut origins = BTreeMap::new();
        for group in &plans.fleet.groups {
            for (member, node) in group.nodes() {
                if member.stage != Stage::Ready || member.sighting.is_settling {
                    names.remove(&node.name);
                }
                let is_unused = member.sighting.on_trial_since.is_some();
                origins.insert(&node.name, Origin { group: &group.name, is_unused });
            }
        }
        InService { names: Arc::new(names), origins }
    }
}

/// The cluster as the scheduler sees it, without the nodes and placements of a plan.
struct Unplanned<'a> {
    cluster: &'a Cluster,
    board: Option<Board<'a>>,
    probes: HashMap<Kind<'a>, Probe>,
}

/// What a probe depends on.
type Kind<'a> = (&'a Name, &'a Labels, &'a Needs, &'a [Name]);

impl<'a> Unplanned<'a> {
    fn new(cluster: &'a Cluster) -> Unplanned<'a> {
        Unplanned { cluster, board: None, probes: HashMap::new() }
    }

    /// A spread or an affinity may let a pod onto a node only after another pod has been placed elsewhere.
    fn has_room(&mut self, pod: &'a Arc<Pod>, node: &str) -> bool {
        if pod.needs.spread.is_empty() && pod.needs.affinity.is_empty() {
            return true;
        }
        let board = self.board.get_or_insert_with(|| Board::new(self.cluster));
        let kind = (&pod.namespace, &*pod.labels, &*pod.needs, &pod.claims[..]);
        let probe = self.probes.entry(kind).or_insert_with(|| Probe::new(board, pod));
        board.find(node).is_some_and(|slot| probe.fits(&board.slots()[slot]))
    }
}

/// Its message begins "0/N nodes are available". With fewer than there are, it has not tried since one joined.
fn has_scheduler_looked(pod: &Pod, cluster: &Cluster) -> bool {
    let counted = pod.scheduler_message.as_deref().and_then(|message| {
        let (count, _) = message.strip_prefix("0/")?.split_once(' ')?;
        count.parse::<usize>().ok()
    });
    counted.is_none_or(|counted| counted >= cluster.nodes.len())
}

impl Refusals {
    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// Since when the pod has had room that the scheduler does not use.
    pub fn room_since(&self, pod: &Pod) -> Option<Timestamp> {
        self.cases.get(&pod.uid)?.room_since
    }

    pub fn forget_group(&mut self, group: &str) {
        for ban in self.bans.values_mut().filter(|ban| ban.groups.contains(group)) {
            Arc::make_mut(ban).groups.remove(group);
        }
    }

    /// Takes the plans that were made under the bans so far. Wakes soon if it changes any.
    pub fn review(&mut self, plans: &Plans, snapshot: Snapshot<'_>, wake: &mut Wake) -> Vec<Decision> {
        let (cluster, now) = (snapshot.judge.cluster, snapshot.judge.now);
        self.cases.retain(|uid, _| cluster.pods.get(uid).is_some_and(|pod| pod.is_waiting()));
        self.bans.retain(|uid, _| self.cases.contains_key(uid));
        self.end_group_bans(now, wake);

        let in_service = std::cell::LazyCell::new(|| InService::new(plans, cluster));
        let backlog = PER_POD.saturating_mul(plans.up.expected.len().try_into().unwrap_or(u32::MAX));
        let mut earlier: HashMap<Name, Timestamp> = HashMap::new();
        for (uid, case) in &mut self.cases {
            if let Some(since) = case.room_since.take() {
                earlier.insert(uid.clone(), since);
            }
        }
        let (mut decisions, mut unplanned) = (Vec::new(), Unplanned::new(cluster));
        for (uid, node) in &plans.up.expected {
            let Some(pod) = cluster.pods.get(uid).filter(|pod| pod.unschedulable) else { continue };
            if !snapshot.is_fresh || !in_service.names.contains(node) || !unplanned.has_room(pod, node) {
                continue;
            }
            let since = earlier.get(uid).copied().unwrap_or(now);
            self.cases.entry(uid.clone()).or_default().room_since = Some(since);
            let had_room_at_once = elapsed(pod.unschedulable_since.unwrap_or(pod.created), since) < PATIENCE;
            let patience = if had_room_at_once { PATIENCE } else { LATE_PATIENCE };
            if wake.reached(after(since, patience + backlog), now) && has_scheduler_looked(pod, cluster) {
                let decision = self.believe(pod, node, &in_service, plans, now);
                if decisions.len() < MAX_RECORDED {
                    decisions.push(decision);
                }
                wake.at(after(now, REPLAN));
            }
        }
        decisions
    }

    fn end_group_bans(&mut self, now: Timestamp, wake: &mut Wake) {
        for (uid, case) in &mut self.cases {
            if case.group_bans_end.take_if(|end| wake.reached(*end, now)).is_some()
                && let Some(ban) = self.bans.get_mut(uid)
            {
                Arc::make_mut(ban).groups.clear();
                wake.at(after(now, REPLAN));
            }
        }
    }

    fn believe(
        &mut self,
        pod: &Pod,
        node: &Name,
        in_service: &InService<'_>,
        plans: &Plans,
        now: Timestamp,
    ) -> Decision {
        let case = self.cases.entry(pod.uid.clone()).or_default();
        case.room_since = None;
        case.strikes += 1;
        let mut groups = self.bans.get(&pod.uid).map(|ban| ban.groups.clone()).unwrap_or_default();
        // A node that is as it was bought shows that another would not help.
        for name in in_service.names.iter() {
            let Some(Origin { group, is_unused }) = in_service.origins.get(name) else { continue };
            if *is_unused || (name == node && case.strikes >= MAX_STRIKES) {
                groups.insert((*group).clone());
            }
        }
        if !groups.is_empty() {
            let first = plans.fleet.settings.scale_up.max_backoff;
            case.group_bans_end = Some(after(now, backoff(first, LONGEST_BAN.max(first), case.group_bans)));
            case.group_bans += 1;
        }
        let message = pod.scheduler_message.clone().unwrap_or_else(|| "no reason".into());
        let why =
            format!("there seemed to be room on {node}, but the scheduler keeps refusing the pod: {message}");
        self.bans.insert(pod.uid.clone(), Arc::new(Ban { nodes: in_service.names.clone(), groups, message }));
        Decision::act(Subject::pod(pod), Action::Mispredict, why)
    }
}
