//! Probes every canary pod, and publishes each change of verdict.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use slipway_agent::{Agent, View, sleep_until};
use slipway_api::pb::{self, status::Detail};
use slipway_core::canary::{
    Health, PORT_ANNOTATION, Place, Probes, Report, TRACE_ANNOTATION, condition_type, places,
};
use slipway_core::cluster::{Condition, Name, Node};
use slipway_core::config::Object;
use slipway_core::decision::Subject;
use slipway_core::fleet::taints::{UNPROVEN, is_departing};
use slipway_core::spec::{CanarySpec, Kind};
use slipway_core::time::{Timestamp, Wake, after};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::probe::fetch;
use crate::writes::Write;
use crate::{NodeCounts, Problems};

/// At once, for each Canary.
const MAX_PROBES: usize = 64;
const MAX_WRITES: usize = 16;
const MAX_NAMED_NODES: usize = 200;
const PAUSE: Duration = Duration::from_millis(100);
const REWRITE_PAUSE: Duration = Duration::from_secs(2);

/// What is probed.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    canary: String,
    /// The UID of one of the Canary's nodes. `None` stands for its URL.
    node: Option<Name>,
}

/// A probe that has ended.
struct Probed {
    key: Key,
    pod: Option<Name>,
    result: Result<(), String>,
}

#[derive(Default)]
struct Target {
    probes: Probes,
    /// The pod that is probed. A result for another is dropped.
    pod: Option<Name>,
    /// `None` while a probe is under way.
    due: Option<Timestamp>,
    /// The sweep under way has come across it. A target that a sweep misses is forgotten.
    is_current: bool,
}

struct Prober<'a> {
    agent: &'a Arc<Agent>,
    direct: reqwest::Client,
    targets: HashMap<Key, Target>,
    probes: JoinSet<Probed>,
    /// By Canary. First come, first served, so that nodes that hang cannot keep the others from being probed.
    turns: HashMap<String, Arc<Semaphore>>,
    writes: JoinSet<()>,
    /// By node and topic, until when a write to it is taken to be on its way to the index.
    written: HashMap<Name, Timestamp>,
}

pub async fn gather(
    agent: &Arc<Agent>,
    mut problems: watch::Receiver<Problems>,
    counts: &NodeCounts,
) -> anyhow::Result<()> {
    // A new connection each time, since that is part of what is being tested.
    let direct = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .build()?;
    let mut prober = Prober {
        agent,
        direct,
        targets: HashMap::new(),
        probes: JoinSet::new(),
        turns: HashMap::new(),
        writes: JoinSet::new(),
        written: HashMap::new(),
    };
    let mut changes = agent.changes.subscribe();
    loop {
        let mut wake = Wake::default();
        agent.view(|view| prober.sweep(view, &problems.borrow_and_update(), counts, &mut wake));
        let mut results = Vec::new();
        tokio::select! {
            _ = changes.changed() => {}
            _ = problems.changed() => {}
            () = sleep_until(wake) => {}
            Some(result) = prober.probes.join_next() => results.push(result),
        }
        tokio::time::sleep(PAUSE).await;
        results.extend(std::iter::from_fn(|| prober.probes.try_join_next()));
        for probed in results.into_iter().collect::<Result<Vec<_>, _>>()? {
            agent.view(|view| prober.record(view, probed));
        }
    }
}

impl Prober<'_> {
    fn record(&mut self, view: &View<'_>, Probed { key, pod, result }: Probed) {
        let Some(target) = self.targets.get_mut(&key) else { return };
        let Some(canary) = view.desired.config.canaries.get(&key.canary) else { return };
        if target.pod != pod {
            return;
        }
        // The jitter spreads the nodes' probes out, so that they do not all reach a target at once.
        target.due = Some(after(view.now, canary.spec.interval.mul_f64(rand::random_range(0.9..1.1))));
        // A pod that began to go while it was probed has not failed.
        if result.is_ok()
            || pod.is_none_or(|uid| view.cluster.pods.get(&uid).is_some_and(|pod| pod.deleted.is_none()))
        {
            target.probes.record(result, canary.spec.failure_threshold);
        }
    }

    fn sweep(&mut self, view: &View<'_>, problems: &Problems, counts: &NodeCounts, wake: &mut Wake) {
        while self.writes.try_join_next().is_some() {}
        self.written.retain(|_, until| !wake.reached(*until, view.now));
        self.turns.retain(|name, _| view.desired.config.canaries.contains_key(name));
        counts.clear();
        let mut alerts = Vec::new();
        for (name, canary) in &view.desired.config.canaries {
            let status = pb::CanaryStatus {
                problem: problems.get(name).cloned().unwrap_or_default(),
                ..self.survey(view, name, canary, wake)
            };
            for (state, nodes) in [
                ("expected", status.expected),
                ("ready", status.ready),
                ("failing", status.failing),
                ("uncovered", status.uncovered),
            ] {
                counts
                    .get_or_create(&[("canary", name.clone()), ("state", state.to_owned())])
                    .set(nodes.into());
            }
            let failing = (status.failing > 0)
                .then(|| format!("fails on {}", slipway_core::text::count(status.failing as usize, "node")));
            let url =
                (!status.url_failure.is_empty()).then(|| format!("its URL fails: {}", status.url_failure));
            for message in [problems.get(name).cloned(), failing, url].into_iter().flatten() {
                alerts.push(pb::Alert::new(Subject::Canary(name.to_string()), message));
            }
            self.agent.report_status(
                view.desired,
                Kind::Canary,
                name,
                canary.stamp.version,
                Detail::Canary(status),
            );
        }
        self.agent.set_alerts("canaries", alerts);
        self.targets.retain(|_, target| std::mem::take(&mut target.is_current));

        let config = &view.desired.config;
        for node in view.cluster.nodes.values() {
            let canaries = node.conditions.keys().filter_map(|kind| kind.strip_prefix(&condition_type("")));
            if let Some(gone) = canaries.into_iter().find(|name| {
                !config.canaries.contains_key(*name) && config.rejection(Kind::Canary, name).is_none()
            }) {
                self.write(view, node, Write::Condition(gone.to_owned(), None));
            }
        }
    }

    fn survey(
        &mut self,
        view: &View<'_>,
        name: &str,
        canary: &Object<CanarySpec>,
        wake: &mut Wake,
    ) -> pb::CanaryStatus {
        let spec = &canary.spec;
        let mut status = pb::CanaryStatus::default();
        let note = |list: &mut Vec<pb::NodeNote>, count: &mut u32, node: &Node, cause: String| {
            *count += 1;
            if list.len() < MAX_NAMED_NODES {
                list.push(pb::NodeNote { node: node.name.to_string(), cause });
            }
        };
        for (node, place) in places(name, spec, view.cluster) {
            status.expected += u32::from(matches!(place, Place::Covered(_) | Place::Missing(_)));
            let stored = node.conditions.get(&condition_type(name));
            if stored.is_some()
                && matches!(place, Place::Repelled(_) | Place::Irrelevant)
                && !is_departing(&node)
            {
                self.write(view, &node, Write::Condition(name.to_owned(), None));
            }
            let pod = match place {
                Place::Covered(pod) => pod,
                Place::Missing(cause) | Place::Repelled(cause) => {
                    note(&mut status.uncovered_nodes, &mut status.uncovered, &node, cause);
                    continue;
                }
                Place::Irrelevant => continue,
            };
            let health = match stored {
                None => Health::Unknown,
                Some(stored) if stored.holds => Health::Healthy,
                Some(stored) => Health::Unhealthy(stored.message.clone()),
            };
            let port: Option<u16> = pod.annotation(PORT_ANNOTATION).and_then(|port| port.parse().ok());
            let address = SocketAddr::new(pod.ip.unwrap_or([0; 4].into()), port.unwrap_or(spec.port as u16));
            let url = format!("http://{address}/");
            // The pod tests its targets side by side, each within the time-out.
            let (patience, expected) =
                (spec.timeout.saturating_add(Duration::from_secs(2)), node.name.clone());
            let probe = self.ask(url, patience, move |body| {
                serde_json::from_slice::<Report>(body)
                    .map_err(|_| "the answer is not a canary's".to_owned())?
                    .judge(&expected)
            });
            let key = Key { canary: name.to_owned(), node: Some(node.uid.clone()) };
            let wanted = match self.probe(key, Some(pod.uid.clone()), health, probe, view.now, wake) {
                Health::Unknown => continue,
                Health::Healthy => {
                    status.ready += 1;
                    Condition {
                        holds: true,
                        reason: "Healthy".into(),
                        message: "the canary and its targets answer".into(),
                    }
                }
                Health::Unhealthy(cause) => {
                    note(&mut status.failing_nodes, &mut status.failing, &node, cause.clone());
                    Condition { holds: false, reason: "Unhealthy".into(), message: cause }
                }
            };
            let is_required = || {
                view.desired
                    .config
                    .node_groups
                    .values()
                    .any(|group| group.spec.canary.as_deref() == Some(name))
            };
            if stored != Some(&wanted) {
                self.write(view, &node, Write::Condition(name.to_owned(), Some(wanted)));
            } else if wanted.holds
                && node
                    .taint(UNPROVEN)
                    .is_some_and(|taint| taint.value() == name || (taint.value().is_empty() && is_required()))
            {
                self.write(view, &node, Write::Prove);
            } else if wanted.holds
                && node.annotation(TRACE_ANNOTATION).is_some()
                && node.taint(UNPROVEN).is_none()
            {
                self.write(view, &node, Write::Trace);
            }
        }
        if let Some(url) = &spec.url {
            let probe = self.ask(url.clone(), spec.timeout.saturating_add(Duration::from_secs(2)), |body| {
                serde_json::from_slice::<Report>(body)
                    .map(drop)
                    .map_err(|_| "the answer is not a canary's".to_owned())
            });
            let key = Key { canary: name.to_owned(), node: None };
            if let Health::Unhealthy(cause) = self.probe(key, None, Health::Unknown, probe, view.now, wake) {
                status.url_failure = cause;
            }
        }
        status
    }

    fn ask<J: FnOnce(&[u8]) -> Result<(), String> + Send>(
        &self,
        url: String,
        patience: Duration,
        judge: J,
    ) -> impl Future<Output = Result<(), String>> + use<J> {
        let client = self.direct.clone();
        async move { judge(&fetch(client.get(url).timeout(patience)).await?) }
    }

    /// Starts `probe` if one is due, and returns the verdict so far.
    fn probe(
        &mut self,
        key: Key,
        pod: Option<Name>,
        stored: Health,
        probe: impl Future<Output = Result<(), String>> + Send + 'static,
        now: Timestamp,
        wake: &mut Wake,
    ) -> Health {
        let target = self.targets.entry(key.clone()).or_insert_with(|| Target {
            probes: Probes::resume(stored),
            pod: pod.clone(),
            due: Some(now),
            is_current: true,
        });
        target.is_current = true;
        if target.pod != pod {
            target.probes.interrupt();
            (target.pod, target.due) = (pod.clone(), Some(now));
        }
        if target.due.is_some_and(|due| wake.reached(due, now)) {
            target.due = None;
            let turns = self
                .turns
                .entry(key.canary.clone())
                .or_insert_with(|| Arc::new(Semaphore::new(MAX_PROBES)))
                .clone();
            self.probes.spawn(async move {
                let _turn = turns.acquire().await;
                Probed { key, pod, result: probe.await }
            });
        }
        target.probes.health.clone()
    }

    fn write(&mut self, view: &View<'_>, node: &Arc<Node>, write: Write) {
        let key = Name::from(format!("{}/{}", node.name, write.topic()));
        if self.writes.len() >= MAX_WRITES || self.written.contains_key(&key) {
            return;
        }
        self.written.insert(key, after(view.now, REWRITE_PAUSE));
        let (agent, node) = (self.agent.clone(), node.clone());
        self.writes.spawn(async move {
            if let Err(error) = write.apply(&agent, &node).await {
                tracing::warn!(node = %node.name, "cannot update the node: {error:#}");
            }
        });
    }
}
