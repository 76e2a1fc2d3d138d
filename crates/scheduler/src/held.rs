//! The leader's sweep over waiting pods: it says why each is held, and removes the gate of those that may start.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as k8s;
use kube::api::Patch;
use serde_json::{Value, json};
use slipway_agent::kubernetes::{explain, has_code};
use slipway_agent::{Agent, Subject, View};
use slipway_api::pb;
use slipway_core::cluster::{Condition, Name, Pod};
use slipway_core::decision::{self, Action};
use slipway_core::fit::Board;
use slipway_core::gate::{Assessment, Assessor, CONDITION, GATE, Hold, RESERVED_NODE, Survey, Verdict};
use slipway_core::text::{printable, shorten};
use slipway_core::time::{Timestamp, Wake, after, rfc3339};
use tokio::task::JoinSet;

use crate::explain::advice_for_outdated_pod;
use crate::outlook::Outlooks;
use crate::overdue::Overdue;
use crate::release::{record_release, traced};
use crate::write_queue::WriteQueue;

/// A pod is written to at most this often, unless it changes or may start.
const REWRITE_PAUSE: Duration = Duration::from_secs(2);
/// How long pods that are starting may put off the writes to those that have started.
const RUSH: Duration = Duration::from_secs(5);

enum Write {
    Ungate,
    Status { condition: Option<Condition>, drop_reservation: bool },
}

/// A hold that a workload has had an Event for.
#[derive(PartialEq, Eq, Hash)]
struct Announcement {
    owner_uid: Name,
    revision_id: String,
    reason: &'static str,
}

/// The pods that a sweep found held.
#[derive(Default)]
pub struct Waiting {
    pub total: u32,
    pub by_gate: BTreeMap<String, u32>,
    /// A waiting pod needs a check that the last survey did not start.
    pub needs_survey: bool,
}

pub struct Sweeper {
    agent: Arc<Agent>,
    reservation_limit: Duration,
    /// What the last sweep found to write.
    queue: WriteQueue<Write>,
    /// Each ends with its error, if it failed.
    writes: JoinSet<(Arc<Pod>, Option<String>)>,
    pub overdue: Overdue,
    has_failed: bool,
    /// Since when pods have been starting without a break.
    starting_since: Option<Timestamp>,
    /// The version of each pod that was last written to, and when.
    written: HashMap<Name, (String, Instant)>,
    outlooks: Outlooks,
    announced: HashSet<Announcement>,
}

impl Sweeper {
    pub fn new(agent: Arc<Agent>, reservation_limit: Duration) -> Sweeper {
        Sweeper {
            agent,
            reservation_limit,
            queue: WriteQueue::default(),
            writes: JoinSet::new(),
            overdue: Overdue::default(),
            has_failed: false,
            starting_since: None,
            written: HashMap::new(),
            outlooks: Outlooks::default(),
            announced: HashSet::new(),
        }
    }

    /// Works through the queue. Resolves at its end if a write has failed, since no event will call for another.
    pub async fn write(&mut self) {
        loop {
            while let Some((pod, write)) = self.queue.begin_next() {
                self.start(pod, write);
            }
            match self.writes.join_next().await {
                Some(Ok((pod, error))) => {
                    self.queue.finish(&pod);
                    if let Some(error) = error {
                        tracing::warn!(%pod, "cannot update the pod: {error}");
                        self.overdue.note_error(&pod, &error);
                        self.has_failed = true;
                    }
                }
                Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
                None if std::mem::take(&mut self.has_failed) => return,
                None => std::future::pending().await,
            }
        }
    }

    pub fn sweep<'a>(
        &mut self,
        view: &View<'a>,
        assessor: &mut Assessor<'a>,
        survey: &Survey,
        wake: &mut Wake,
    ) -> Waiting {
        self.written.retain(|_, (_, at)| at.elapsed() < REWRITE_PAUSE);
        self.outlooks.drop_expired();
        let earlier = std::mem::take(&mut self.announced);
        let board = LazyCell::new(|| Board::new(view.cluster));
        let (mut waiting, mut writes, mut starting) = (Waiting::default(), Vec::new(), Vec::new());
        for pod in view.cluster.pods.values().filter(|pod| pod.deleted.is_none()) {
            let is_gated = pod.is_gated();
            let says_held = pod.checks_condition.as_ref().is_some_and(|condition| !condition.holds);
            let has_reservation = pod.annotation(RESERVED_NODE).is_some();
            let clear_marks = || {
                let condition = says_held.then(|| Condition {
                    holds: true,
                    reason: "Released".into(),
                    message: "no check holds this pod".into(),
                });
                Write::Status { condition, drop_reservation: has_reservation }
            };
            if !pod.is_waiting() || !(is_gated || view.judge.is_permit(pod)) {
                if says_held || has_reservation {
                    writes.push((pod, clear_marks()));
                }
                continue;
            }
            let assessment = assessor.assess(pod);
            waiting.needs_survey |= !survey.provides_for(&assessment);
            let Some(hold) = assessment.hold() else {
                if assessment.verdict == Verdict::Passed {
                    record_release(&self.agent, &view.judge, pod, &assessment);
                }
                if is_gated || (!pod.unschedulable && pod.scheduling_gates.is_empty()) {
                    starting.push(pod);
                }
                // A pod that is about to be bound is left alone: a write would make that bind conflict.
                if is_gated {
                    writes.push((pod, Write::Ungate));
                } else if says_held && pod.unschedulable {
                    writes.push((pod, clear_marks()));
                }
                continue;
            };
            waiting.total += 1;
            for gate in &assessment.gates {
                *waiting.by_gate.entry(gate.clone()).or_default() += 1;
            }
            let advice = advice_for_outdated_pod(view.cluster, pod);
            self.announce(&earlier, &assessment, hold);
            let outlook = if is_gated { self.outlooks.obstacle(view, &board, pod) } else { None };
            let wanted = self.condition(view, &assessment, hold, advice.or(outlook));
            let condition =
                if pod.checks_condition.as_deref() == Some(&wanted) { None } else { Some(wanted) };
            let drop_reservation = has_reservation
                && (pod.unschedulable
                    || crate::permit::forfeit(pod, hold, self.reservation_limit, view, wake).is_some());
            if condition.is_some() || drop_reservation {
                writes.push((pod, Write::Status { condition, drop_reservation }));
            }
        }
        let alert = self.overdue.update(&starting, view.now, wake);
        self.agent.set_alerts("overdue", Vec::from_iter(alert));
        // Letting pods go comes first. The others' conditions are brought up to date a little later.
        self.starting_since = (!starting.is_empty()).then(|| self.starting_since.unwrap_or(view.now));
        let is_rushed = self.starting_since.is_some_and(|since| !wake.reached(after(since, RUSH), view.now));
        writes.retain(|(pod, write)| {
            (!is_rushed || pod.node.is_none()) && self.is_due(pod, write, view.now, wake)
        });
        writes.sort_by_key(|(pod, write)| (!matches!(write, Write::Ungate), pod.created));
        self.queue.replace(writes.into_iter().map(|(pod, write)| (pod.clone(), write)));
        waiting
    }

    /// People look at a Deployment's Events before they look at its pods'.
    fn announce(&mut self, earlier: &HashSet<Announcement>, assessment: &Assessment, hold: &Hold) {
        let Some(owner) = &assessment.lineage.top_owner else { return };
        let key = Announcement {
            owner_uid: owner.uid.clone(),
            revision_id: assessment.revision_id.clone(),
            reason: hold.reason(),
        };
        let is_new = !earlier.contains(&key);
        if self.announced.insert(key) && is_new {
            let identity = &assessment.lineage.identity;
            let message = format!("pods of version {} are held: {}", identity.version, in_short(hold));
            let subject = Subject::owner(&identity.namespace, owner);
            self.agent.event(subject, hold.reason() != Hold::RUNNING, hold.reason(), &message);
        }
    }

    /// The condition that a held pod should have. It also reports the hold as a decision.
    fn condition(
        &self,
        view: &View<'_>,
        assessment: &Assessment,
        hold: &Hold,
        remark: Option<String>,
    ) -> Condition {
        if let Some(revision) = view.desired.revisions.get(&assessment.revision_id) {
            let decision = slipway_agent::report_of(
                decision::Subject::Revision(revision.id.clone()),
                Action::Hold,
                format!("{}: {}", revision.identity, in_short(hold)),
            );
            self.agent.decide(pb::Decision { trace_id: revision.trace_id(), ..decision });
        }
        let cut_off = (!self.agent.is_connected())
            .then(|| "no result can be recorded until the agent follows the Slipway server again".to_owned());
        let message =
            [hold.to_string()].into_iter().chain(cut_off).chain(remark).collect::<Vec<_>>().join("; ");
        Condition {
            holds: false,
            reason: hold.reason().to_owned(),
            message: shorten(&printable(&message), 2000),
        }
    }

    fn is_due(&self, pod: &Pod, write: &Write, now: Timestamp, wake: &mut Wake) -> bool {
        let only_rewords = match (write, &pod.checks_condition) {
            (Write::Status { condition: Some(new), .. }, Some(old)) => old.reason == new.reason,
            _ => false,
        };
        let is_recent = self.queue.is_in_flight(pod)
            || self
                .written
                .get(&pod.uid)
                .is_some_and(|(version, _)| only_rewords || *version == pod.resource_version);
        if is_recent {
            wake.at(after(now, REWRITE_PAUSE));
        }
        !is_recent
    }

    fn start(&mut self, pod: Arc<Pod>, write: Write) {
        self.written.insert(pod.uid.clone(), (pod.resource_version.clone(), Instant::now()));
        let agent = self.agent.clone();
        self.writes.spawn(async move {
            match apply(&agent, &pod, write).await {
                Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => {
                    (pod, Some(format!("{:#}", explain(error))))
                }
                _ => (pod, None),
            }
        });
    }
}

/// The hold in words, without what each check saw last, which keeps changing.
fn in_short(hold: &Hold) -> String {
    match hold {
        Hold::Waiting(checks) => {
            let names: Vec<&str> = checks.iter().map(|(check, _)| check.as_str()).collect();
            format!("waiting for {}", names.join(", "))
        }
        other => other.to_string(),
    }
}

async fn apply(agent: &Agent, pod: &Pod, write: Write) -> kube::Result<()> {
    let pods = agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
    // The version is a precondition: the pod that was judged is the one that is written to.
    let mut patch = json!({"metadata": {"resourceVersion": pod.resource_version}});
    let Write::Status { condition, drop_reservation } = write else {
        patch["spec"]["schedulingGates"] = json!([{"$patch": "delete", "name": GATE}]);
        let (params, patch) = (Default::default(), Patch::Strategic(patch));
        return traced(agent, Action::Ungate, pod, pods.patch_metadata(&pod.name, &params, &patch))
            .await
            .map(drop);
    };
    if drop_reservation {
        patch["metadata"]["annotations"][RESERVED_NODE] = Value::Null;
    }
    let before = pod.checks_condition.as_deref();
    if let Some(Condition { holds, reason, message }) = &condition {
        let mut entry = json!({"type": CONDITION, "status": if *holds { "True" } else { "False" }, "reason": reason, "message": message});
        if before.is_none_or(|before| before.holds != *holds) {
            entry["lastTransitionTime"] = rfc3339(Timestamp::now()).into();
        }
        patch["status"]["conditions"] = json!([entry]);
    }
    pods.patch_status(&pod.name, &Default::default(), &Patch::Strategic(patch)).await?;
    if let Some(condition) = condition {
        agent.event(
            Subject::pod(pod),
            !condition.holds && condition.reason != Hold::RUNNING,
            &condition.reason,
            &condition.message,
        );
    }
    Ok(())
}
