//! The permit hold: a bind call waits here until its pod may start.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as k8s;
use kube::api::Patch;
use parking_lot::Mutex;
use serde_json::{Value, json};
use slipway_agent::kubernetes::{explain, has_code};
use slipway_agent::{Agent, View, rest_after, sleep_until};
use slipway_core::cluster::{Name, Pod};
use slipway_core::decision::Action;
use slipway_core::fit::{Board, Misfit, Probe};
use slipway_core::fleet::taints::is_departing;
use slipway_core::gate::{Assessor, Hold, RESERVED_NODE, Verdict};
use slipway_core::time::{Wake, after, show};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};

use crate::release::{record_release, traced};

/// A pod that the scheduler knows and our index does not is waited for this long.
const INDEX_LAG: Duration = Duration::from_secs(5);
const MAX_WRITES: usize = 32;

/// What the sweep tells a waiting call to do.
enum Step {
    Reserve(Arc<Pod>),
    Bind(Arc<Pod>),
    Done(Result<(), String>),
}

/// A bind call of kube-scheduler that has yet to be answered.
struct Call {
    pod: Name,
    node: Name,
    steps: mpsc::Sender<Step>,
    arrived: Instant,
    /// The index has shown the pod, so its absence from now on means that it was deleted.
    is_known: bool,
    is_reserved: bool,
    /// The version of the pod for which a bind has been tried. Another is tried only for a newer one.
    tried: Option<String>,
    why_held: String,
}

/// A bind that the index does not show yet.
#[derive(Clone)]
struct PendingBind {
    pod: Arc<Pod>,
    node: Name,
    began: Instant,
}

#[derive(Default)]
struct Calls {
    next: u64,
    /// In the order in which the scheduler placed them, which is an order in which they fit.
    waiting: BTreeMap<u64, Call>,
    /// By pod UID.
    binding: HashMap<Name, PendingBind>,
}

pub struct Permits {
    agent: Arc<Agent>,
    bind_timeout: Duration,
    reservation_limit: Duration,
    calls: Mutex<Calls>,
    arrivals: Notify,
    writes: Semaphore,
}

/// Why a held pod may keep no room on a node, if so.
pub fn forfeit(pod: &Pod, hold: &Hold, limit: Duration, view: &View<'_>, wake: &mut Wake) -> Option<String> {
    match hold {
        Hold::Failed { .. } => Some(format!("held by Slipway: {hold}")),
        _ => wake
            .reached(after(pod.created, limit), view.now)
            .then(|| format!("held by Slipway for over {}, so no room is kept: {hold}", show(limit))),
    }
}

impl Permits {
    pub fn new(agent: Arc<Agent>, bind_timeout: Duration, reservation_limit: Duration) -> Permits {
        Permits {
            agent,
            bind_timeout,
            reservation_limit,
            calls: Mutex::default(),
            arrivals: Notify::new(),
            writes: Semaphore::new(MAX_WRITES),
        }
    }

    pub fn may_reserve(&self, pod: &Pod) -> Result<(), String> {
        let refusal = self.agent.view(|view| {
            forfeit(pod, view.judge.assess(pod).hold()?, self.reservation_limit, view, &mut Wake::default())
        });
        match refusal {
            Some(why) if self.agent.is_synced() => Err(why),
            _ => Ok(()),
        }
    }

    /// A held pod gets no victims, since it may never pass. After its pass it waits for the scheduler's next try.
    pub fn may_preempt(&self, pod: &Pod) -> bool {
        self.agent.is_synced() && self.agent.view(|view| view.judge.assess(pod).hold().is_none())
    }

    pub async fn bind(&self, pod: Name, node: Name) -> Result<(), String> {
        let (steps, mut inbox) = mpsc::channel(4);
        let arrived = Instant::now();
        let why_held = "the agent has no config or no view of the cluster yet".to_owned();
        let id = {
            let calls = &mut *self.calls.lock();
            calls.next += 1;
            calls.waiting.insert(
                calls.next,
                Call {
                    pod: pod.clone(),
                    node: node.clone(),
                    steps,
                    arrived,
                    is_known: false,
                    is_reserved: false,
                    tried: None,
                    why_held,
                },
            );
            calls.next
        };
        self.arrivals.notify_one();
        while let Ok(Some(step)) = timeout_at(arrived + self.bind_timeout, inbox.recv()).await {
            match step {
                Step::Reserve(pod) => self.reserve(&pod, &node).await,
                Step::Done(result) => return result,
                Step::Bind(pod) => {
                    match traced(&self.agent, Action::Bind, &pod, self.create_binding(&pod, &node)).await {
                        Ok(()) => return Ok(()),
                        // The pod has changed since it was judged. It is judged again when the index shows how.
                        Err(error) if has_code(&error, 409) => {
                            self.calls.lock().binding.remove(&pod.uid);
                        }
                        Err(error) => return Err(format!("cannot bind: {:#}", explain(error))),
                    }
                }
            }
        }
        let why = self.calls.lock().waiting.remove(&id).map(|call| call.why_held).unwrap_or_default();
        Err(format!("still held by Slipway, and will be tried again: {why}"))
    }

    async fn reserve(&self, pod: &Pod, node: &str) {
        let _turn = self.writes.acquire().await;
        let mut patch = json!({"metadata": {"uid": &*pod.uid, "annotations": {RESERVED_NODE: node}}});
        // The scheduler leaves this condition as it was until the bind ends, and autoscalers would act on it.
        if pod.unschedulable {
            patch["status"]["conditions"] = json!([{"type": "PodScheduled", "status": "False", "reason": "Reserved", "message": format!("held by Slipway, with room kept on {node}")}]);
        }
        let patch = Patch::Strategic(patch);
        let pods = self.agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
        if let Err(error) = pods.patch_status(&pod.name, &Default::default(), &patch).await {
            tracing::warn!(%pod, "cannot note the reservation: {:#}", explain(error));
        }
    }

    /// The version is a precondition, so that a pod whose image has just changed is not bound on the old pass.
    async fn create_binding(&self, pod: &Pod, node: &str) -> kube::Result<()> {
        let _turn = self.writes.acquire().await;
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "uid": &*pod.uid, "resourceVersion": pod.resource_version},
            "target": {"kind": "Node", "name": node},
        });
        let pods = self.agent.kube.namespaced::<k8s::Pod>(&pod.namespace);
        pods.create_subresource::<_, Value>("binding", &pod.name, &Default::default(), &binding)
            .await
            .map(drop)
    }

    /// Judges all waiting calls together, whenever anything changes.
    pub async fn run(&self) -> Infallible {
        let mut changes = self.agent.changes.subscribe();
        loop {
            let (mut wake, began) = (Wake::default(), std::time::Instant::now());
            if self.agent.is_synced() {
                self.agent.view(|view| self.sweep(view, &mut wake));
            }
            rest_after(began).await;
            tokio::select! {
                _ = changes.changed() => {}
                () = self.arrivals.notified() => {}
                () = sleep_until(wake) => {}
            }
        }
    }

    fn sweep(&self, view: &View<'_>, wake: &mut Wake) {
        let Calls { waiting, binding, .. } = &mut *self.calls.lock();
        binding.retain(|uid, bind| {
            view.cluster.pods.get(uid).is_some_and(|pod| pod.node.is_none())
                && bind.began.elapsed() < Duration::from_secs(30)
        });
        let in_flight = binding.clone();
        let mut board = LazyCell::new(|| {
            let mut board = Board::new(view.cluster);
            for bind in in_flight.values() {
                if let Some(slot) = board.find(&bind.node) {
                    board.place(&bind.pod, slot);
                }
            }
            board
        });
        let mut assessor = Assessor::new(view.judge);
        waiting.retain(|_, call| {
            if call.steps.is_closed() {
                return false;
            }
            let step = match view.cluster.pods.get(&call.pod) {
                None if !call.is_known && call.arrived.elapsed() < INDEX_LAG => {
                    wake.at(after(view.now, INDEX_LAG));
                    return true;
                }
                Some(pod) if pod.node.as_ref() == Some(&call.node) => Step::Done(Ok(())),
                Some(pod) if pod.is_waiting() => {
                    call.is_known = true;
                    let assessment = assessor.assess(pod);
                    if call.tried.as_ref() == Some(&pod.resource_version) {
                        return true;
                    }
                    let node = view.cluster.nodes.get(&call.node);
                    if node.is_none() && !call.is_reserved && call.arrived.elapsed() < INDEX_LAG {
                        wake.at(after(view.now, INDEX_LAG));
                        return true;
                    }
                    if node.is_none_or(|node| is_departing(node)) {
                        Step::Done(Err(format!("the node {} has gone or is being drained", call.node)))
                    } else if let Some(hold) = assessment.hold() {
                        match self.step_while_held(call, pod, hold, view, wake) {
                            Some(step) => step,
                            None => return true,
                        }
                    } else if let Err(misfit) =
                        claim_room(LazyCell::force_mut(&mut board), in_flight.get(&pod.uid), pod, &call.node)
                    {
                        Step::Done(Err(format!("the pod no longer fits {}: {misfit}", call.node)))
                    } else {
                        if assessment.verdict == Verdict::Passed {
                            record_release(&self.agent, &view.judge, pod, &assessment);
                        }
                        call.tried = Some(pod.resource_version.clone());
                        let bind =
                            PendingBind { pod: pod.clone(), node: call.node.clone(), began: Instant::now() };
                        binding.insert(pod.uid.clone(), bind);
                        Step::Bind(pod.clone())
                    }
                }
                _ => Step::Done(Err("the pod has been deleted, or bound to another node".into())),
            };
            let goes_on = !matches!(step, Step::Done(_));
            call.steps.try_send(step).is_ok() && goes_on
        });
    }

    /// `None` if the call only has to go on waiting.
    fn step_while_held(
        &self,
        call: &mut Call,
        pod: &Arc<Pod>,
        hold: &Hold,
        view: &View<'_>,
        wake: &mut Wake,
    ) -> Option<Step> {
        if let Some(why) = forfeit(pod, hold, self.reservation_limit, view, wake) {
            return Some(Step::Done(Err(why)));
        }
        call.why_held = hold.to_string();
        // An owner that is not known yet usually is within milliseconds.
        if matches!(hold, Hold::Unknown(_)) || call.is_reserved {
            return None;
        }
        call.is_reserved = true;
        let is_noted = pod.annotation(RESERVED_NODE) == Some(&call.node) && !pod.unschedulable;
        if is_noted { None } else { Some(Step::Reserve(pod.clone())) }
    }
}

/// The default scheduler cannot see our reservation and may have used the room, so it is checked again.
fn claim_room(
    board: &mut Board<'_>,
    earlier: Option<&PendingBind>,
    pod: &Arc<Pod>,
    node: &str,
) -> Result<(), Misfit> {
    if let Some(earlier) = earlier
        && let Some(slot) = board.find(&earlier.node)
    {
        board.remove(&earlier.pod, slot);
    }
    let Some(slot) = board.find(node) else { return Ok(()) };
    Probe::new(board, pod).check_schedulers_choice(&board.slots()[slot])?;
    board.place(pod, slot);
    Ok(())
}
