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

enum Step {
    Reserve(Arc<Pod>),
    Bind(Arc<Pod>),
    Done(Result<(), String>),
}

struct Call {
    pod: Name,
    node: Name,
    steps: mpsc::Sender<Step>,
    arrived: Instant,
    is_known: bool,
    is_reserved: bool,
    /// The version of the pod for which a bind has been tried. Another is tried only for a newer one.
    tried: Option<String>,
    why_held: String,
}

#[derive(Default)]
struct Calls {
    next: u64,
    /// In the order in which the scheduler placed them, which is an order in which they fit.
    waiting: BTreeMap<u64, Call>,
    /// Binds that the index does not show yet, by pod.
    binding: HashMap<Name, (Arc<Pod>, Name, Instant)>,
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
        refusal.filter(|_| self.agent.is_synced()).map_or(Ok(()), Err)
    }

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
                            drop(self.calls.lock().binding.remove(&pod.uid))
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
        if let Err(error) = self
            .agent
            .kube
            .namespaced::<k8s::Pod>(&pod.namespace)
            .patch_status(&pod.name, &Default::default(), &patch)
            .await
        {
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
        binding.retain(|uid, (.., at)| {
            view.cluster.pods.get(uid).is_some_and(|pod| pod.node.is_none())
                && at.elapsed() < Duration::from_secs(30)
        });
        let in_flight = binding.clone();
        let mut board = LazyCell::new(|| {
            let mut board = Board::new(view.cluster);
            in_flight.values().for_each(|(pod, node, _)| {
                board.find(node).into_iter().for_each(|slot| board.place(pod, slot))
            });
            board
        });
        let mut assessor = Assessor::new(view.judge);
        waiting.retain(|_, call| {
            let step = match view.cluster.pods.get(&call.pod) {
                _ if call.steps.is_closed() => return false,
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
                    match (
                        &assessment.verdict,
                        view.cluster.nodes.get(&call.node).filter(|node| !is_departing(node)),
                    ) {
                        (_, None)
                            if call.arrived.elapsed() < INDEX_LAG
                                && !call.is_reserved
                                && !view.cluster.nodes.contains_key(&call.node) =>
                        {
                            wake.at(after(view.now, INDEX_LAG));
                            return true;
                        }
                        (_, None) => {
                            Step::Done(Err(format!("the node {} has gone or is being drained", call.node)))
                        }
                        (Verdict::Held(hold), _) => {
                            match forfeit(pod, hold, self.reservation_limit, view, wake) {
                                Some(why) => Step::Done(Err(why)),
                                None => {
                                    call.why_held = hold.to_string();
                                    // An owner that is not known yet usually is within milliseconds.
                                    if matches!(hold, Hold::Unknown(_))
                                        || std::mem::replace(&mut call.is_reserved, true)
                                        || (pod.annotation(RESERVED_NODE) == Some(&call.node)
                                            && !pod.unschedulable)
                                    {
                                        return true;
                                    }
                                    Step::Reserve(pod.clone())
                                }
                            }
                        }
                        (verdict, Some(_)) => match claim_room(
                            LazyCell::force_mut(&mut board),
                            in_flight.get(&pod.uid),
                            pod,
                            &call.node,
                        ) {
                            Err(misfit) => {
                                Step::Done(Err(format!("the pod no longer fits {}: {misfit}", call.node)))
                            }
                            Ok(()) => {
                                if *verdict == Verdict::Passed {
                                    record_release(&self.agent, &view.judge, pod, &assessment);
                                }
                                call.tried = Some(pod.resource_version.clone());
                                binding.insert(
                                    pod.uid.clone(),
                                    (pod.clone(), call.node.clone(), Instant::now()),
                                );
                                Step::Bind(pod.clone())
                            }
                        },
                    }
                }
                _ => Step::Done(Err("the pod has been deleted, or bound to another node".into())),
            };
            let goes_on = !matches!(step, Step::Done(_));
            call.steps.try_send(step).is_ok() && goes_on
        });
    }
}

/// The default scheduler cannot see our reservation and may have used the room, so it is checked again.
fn claim_room(
    board: &mut Board<'_>,
    earlier: Option<&(Arc<Pod>, Name, Instant)>,
    pod: &Arc<Pod>,
    node: &str,
) -> Result<(), Misfit> {
    if let Some((earlier, slot)) = earlier.and_then(|(earlier, node, _)| Some((earlier, board.find(node)?))) {
        board.remove(earlier, slot);
    }
    let Some(slot) = board.find(node) else { return Ok(()) };
    Probe::new(board, pod).check_schedulers_choice(&board.slots()[slot])?;
    board.place(pod, slot);
    Ok(())
}
