//! What the three agents share: a compact index of the cluster, the link to the server with the
//! last config kept in the cluster, leader election, reports and Events.

pub mod answers;
pub mod bypass;
mod cache;
mod custom_owners;
mod desired;
mod election;
mod events;
mod feed;
mod freshness;
pub mod index;
pub mod kubernetes;
mod link;
pub mod listing;
mod outbox;
mod pages;
pub mod shelf;
mod transport;
pub mod watch;
pub mod wire;

pub use desired::Desired;
pub use events::Subject;
pub use link::Request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use slipway_api::client::Client;
use slipway_api::trace::Span;
use slipway_api::{convert, pb};
use slipway_core::cluster::{Cluster, OwnerRef};
use slipway_core::decision;
use slipway_core::gate::{Judge, Scope};
use slipway_core::spec::Kind;
use slipway_core::time::{Timestamp, Wake, elapsed};
use tokio::sync::mpsc;
use tokio::sync::watch::Sender as WatchSender;
use tokio_util::sync::CancellationToken;

/// Work is driven by events. This sweep repairs whatever one may have missed.
const SWEEP: Duration = Duration::from_secs(30);

pub struct Options {
    pub client: slipway_api::client::Options,
    pub scope: Scope,
    /// Holds the agent's Lease and what it keeps in the cluster.
    pub namespace: String,
    /// `None` turns leader election off.
    pub lease_duration: Option<Duration>,
}

#[derive(Default)]
struct Metrics {
    leader: Gauge,
    connected: Gauge,
    store_changed: Gauge,
    alerts: Gauge,
    watch_silence: Gauge,
    dropped_reports: Counter,
    decisions: Family<[(&'static str, String); 1], Counter>,
}

pub struct Agent {
    pub kube: kubernetes::Kube,
    pub server: Client,
    pub origin: pb::Origin,
    pub namespace: String,
    pub scope: Scope,
    /// Changes with the config and with the cluster. Its value counts the pods that began to wait for a node.
    pub changes: WatchSender<u64>,
    pub shutdown: CancellationToken,
    // Taken in this order, and never across an await.
    desired: RwLock<Desired>,
    index: Arc<index::Index>,
    bypass: RwLock<Option<bypass::Bypass>>,
    election: Arc<election::Election>,
    outbox: outbox::Outbox,
    events: events::Queue,
    /// What the server is told of this agent.
    state: WatchSender<pb::AgentState>,
    alerts: Mutex<BTreeMap<&'static str, Vec<pb::Alert>>>,
    requests: (mpsc::Sender<Request>, tokio::sync::Mutex<mpsc::Receiver<Request>>),
    metrics: Metrics,
}

/// The config and the cluster at one moment.
pub struct View<'a> {
    pub desired: &'a Desired,
    pub cluster: &'a Cluster,
    pub judge: Judge<'a>,
    pub bypass: Option<&'a bypass::Bypass>,
    pub now: Timestamp,
}

impl Agent {
    pub async fn new(
        kind: pb::AgentType,
        mut options: Options,
        registry: &mut Registry,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Arc<Agent>> {
        let server = Client::new(&options.client)?;
        let kube = kubernetes::Kube::connect().await?;
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "agent".into());
        let origin = pb::Origin {
            cluster: options.scope.cluster.clone(),
            cluster_uid: kube.cluster_uid().await?,
            r#type: kind.into(),
            // A restarted container has the same host name, and must not inherit the Lease.
            instance: format!("{host}-{:05x}", rand::random_range(0..1 << 20)),
        };
        options.scope.exempt.extend(["kube-system".to_owned(), options.namespace.clone()]);

        let metrics = Metrics::default();
        registry.register("agent_leader", "1 on the replica that acts", metrics.leader.clone());
        registry.register("agent_connected", "1 while the config stream is open", metrics.connected.clone());
        registry.register(
            "agent_store_changed",
            "1 while a replaced or restored store awaits acceptance",
            metrics.store_changed.clone(),
        );
        registry.register("agent_alerts", "Alerts that `slipway status` shows", metrics.alerts.clone());
        registry.register(
            "agent_dropped_reports",
            "Reports dropped from a full queue",
            metrics.dropped_reports.clone(),
        );
        registry.register(
            "agent_watch_silence_seconds",
            "Since the quietest watch of the Kubernetes API last showed life",
            metrics.watch_silence.clone(),
        );
        registry.register("agent_decisions", "Decisions, by action", metrics.decisions.clone());

        let changes = WatchSender::new(0);
        let (requests, inbox) = mpsc::channel(16);
        Ok(Arc::new(Agent {
            election: election::Election::new(
                &kube,
                &options.namespace,
                kind,
                &origin.instance,
                options.lease_duration,
            )
            .into(),
            index: index::Index::new(changes.clone()),
            namespace: options.namespace,
            scope: options.scope,
            desired: RwLock::default(),
            bypass: RwLock::default(),
            outbox: outbox::Outbox::default(),
            events: events::Queue::default(),
            state: WatchSender::default(),
            alerts: Mutex::default(),
            requests: (requests, inbox.into()),
            kube,
            server,
            origin,
            changes,
            shutdown,
            metrics,
        }))
    }

    /// Runs until shutdown. `lead` is started each time this replica becomes the leader, with config and
    /// cluster in hand, and is dropped the moment that it no longer is.
    pub async fn run<F>(
        self: &Arc<Self>,
        tables: &[index::Table],
        ready: &WatchSender<bool>,
        lead: impl Fn() -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let cache = cache::Cache::new(self);
        let follow = async {
            cache.restore().await;
            link::run(self).await
        };
        let act = async {
            let synced = async {
                self.wait_until(|| self.is_synced()).await;
                tracing::info!("config and cluster are in hand");
                ready.send_replace(true);
            };
            if self.shutdown.run_until_cancelled(synced).await.is_none() {
                return Ok(());
            }
            let term = || async {
                cache.catch_up().await;
                tokio::select! {
                    result = lead() => result,
                    never = cache.keep() => match never {},
                }
            };
            let led = self.election.run(&self.shutdown, |is_leader| self.set_leader(is_leader), term).await;
            self.outbox.flush(Duration::from_secs(2)).await;
            led
        };
        tokio::select! {
            result = act => result,
            error = follow => Err(error),
            error = self.index.run(&self.kube, tables) => Err(error).context("the cluster is no longer watched"),
            never = self.outbox.deliver(self) => match never {},
            never = self.report_freshness(ready) => match never {},
            never = self.events.deliver(self) => match never {},
        }
    }

    pub fn is_synced(&self) -> bool {
        self.desired.read().is_loaded() && self.index.is_synced()
    }

    pub fn is_connected(&self) -> bool {
        self.metrics.connected.get() == 1
    }

    pub fn view<T>(&self, look: impl FnOnce(&View<'_>) -> T) -> T {
        let (desired, cluster, now) = (self.desired.read(), self.index.read(), Timestamp::now());
        let bypass = self.bypass.read().clone();
        let judge = Judge {
            scope: &self.scope,
            config: &desired.config,
            revisions: &desired.revisions,
            canaries: &desired.canaries,
            cluster: &cluster,
            gating_since: desired.gating_since,
            bypassed: bypass.as_ref().is_some_and(bypass::Bypass::is_on),
            now,
        };
        look(&View { desired: &desired, cluster: &cluster, judge, bypass: bypass.as_ref(), now })
    }

    /// Has the kind of an owner read from now on, if it is a custom resource. The index does this by
    /// itself for the objects that it holds.
    pub fn follow_owner(&self, owner: &OwnerRef) {
        self.index.follow_owner(owner);
    }

    pub async fn wait_until(&self, holds: impl Fn() -> bool) {
        let mut changes = self.changes.subscribe();
        while !holds() {
            changes.changed().await.ok();
        }
    }

    /// Asks Kubernetes whether this replica still holds the Lease. Call it just before a destructive step.
    pub async fn confirm_lease(&self) -> anyhow::Result<()> {
        self.election.confirm().await
    }

    fn set_leader(&self, is_leader: bool) {
        self.metrics.leader.set(is_leader.into());
        self.state.send_modify(|state| {
            state.leader = is_leader;
            state.held_pods = None;
            state.bill = None;
        });
        let topics: Vec<_> = self
            .alerts
            .lock()
            .keys()
            .copied()
            .filter(|topic| !is_leader && ![link::ALERTS, freshness::ALERTS].contains(topic))
            .collect();
        topics.into_iter().for_each(|topic| self.set_alerts(topic, Vec::new()));
    }

    /// Tells the server that the soaks which it has stored were true at this time.
    pub fn confirm_soaks(&self, as_of: Timestamp) {
        self.state.send_modify(|state| state.soaks_confirmed_at = convert::timestamp(as_of));
    }

    pub fn report_held_pods(&self, count: u32) {
        self.state.send_if_modified(|state| state.held_pods.replace(count) != Some(count));
    }

    pub fn report_bill(&self, bill: pb::Bill) {
        self.state.send_if_modified(|state| state.bill.replace(bill) != state.bill);
    }

    /// Replaces the alerts of one topic.
    pub fn set_alerts(&self, topic: &'static str, alerts: Vec<pb::Alert>) {
        self.change_alerts(topic, |_| alerts);
    }

    /// Raises or clears the alert on one subject, in a topic that several tasks share.
    pub fn set_alert(&self, topic: &'static str, subject: &str, message: Option<String>) {
        self.change_alerts(topic, |known| {
            let mut alerts: Vec<_> = known.iter().filter(|alert| alert.subject != subject).cloned().collect();
            alerts.extend(message.map(|message| pb::Alert::new(subject, message)));
            alerts.sort_by(|a, b| a.subject.cmp(&b.subject));
            alerts
        });
    }

    fn change_alerts(&self, topic: &'static str, change: impl FnOnce(&[pb::Alert]) -> Vec<pb::Alert>) {
        let mut all = self.alerts.lock();
        let known = all.entry(topic).or_default();
        let alerts = change(known);
        if *known == alerts {
            return;
        }
        alerts
            .iter()
            .filter(|alert| !known.contains(alert))
            .for_each(|alert| tracing::warn!(subject = alert.subject, "{}", alert.message));
        *known = alerts;
        self.metrics.alerts.set(all.values().flatten().filter(|alert| !alert.advisory).count() as i64);
        self.state.send_modify(|state| state.alerts = all.values().flatten().take(500).cloned().collect());
    }

    /// Queues a report, in place of any with the same key. Offer it again for as long as the stream does not show it.
    pub fn offer(&self, key: String, report: pb::report::Report) {
        self.metrics.dropped_reports.inc_by(self.outbox.offer(key, report));
    }

    /// Reports an object's status, unless the stream shows it already.
    pub fn report_status(
        &self,
        desired: &Desired,
        kind: Kind,
        name: &str,
        version: u32,
        detail: pb::status::Detail,
    ) {
        let status = Some(pb::Status { observed_version: version, stale: false, detail: Some(detail) });
        let key = format!("status/{kind}/{name}");
        if desired.status(kind, name) != status.as_ref() || self.outbox.knows(&key) {
            self.offer(
                key,
                pb::report::Report::Status(pb::StatusReport {
                    kind: convert::kind_number(kind),
                    name: name.to_owned(),
                    status,
                }),
            );
        }
    }

    /// Records a conclusion that every sweep may reach again. One that only repeats itself is sent
    /// once a minute. Returns whether this one was sent.
    pub fn decide(&self, decision: pb::Decision) -> bool {
        self.outbox.is_news(&decision).then(|| self.record(decision)).is_some()
    }

    /// Logs something that was done, and records it on the server. Outside any trace it gets one of its own.
    pub fn record(&self, mut decision: pb::Decision) {
        if decision.trace_id.is_empty() {
            let span = Span::new(&decision.action, None);
            decision.trace_id = span.context.trace_id();
            describe(span, &decision).emit();
        }
        let pb::Decision { subject, action, dry_run, trace_id, reason, .. } = &decision;
        tracing::info!(subject, action, dry_run, trace_id, "{reason}");
        self.metrics.decisions.get_or_create(&[("action", action.clone())]).inc();
        decision.last_at = convert::timestamp(Timestamp::now());
        self.offer(format!("decision/{}", rand::random::<u64>()), pb::report::Report::Decision(decision));
    }

    /// Ends the span of a step that took time, and records the step as a decision in the same trace.
    pub fn record_span(&self, decision: pb::Decision, span: Span) {
        let decision = timed(decision, &span);
        describe(span, &decision).emit();
        self.record(decision);
    }

    pub fn event(&self, subject: Subject, is_warning: bool, reason: &str, message: &str) {
        self.events.push(subject, is_warning, reason, message);
    }
}

/// The decision, as a step of the span's trace.
pub fn timed(decision: pb::Decision, span: &Span) -> pb::Decision {
    let linked_trace_ids = span.links.iter().map(|link| link.trace_id()).collect();
    pb::Decision {
        trace_id: span.context.trace_id(),
        started_at: convert::timestamp(span.start),
        linked_trace_ids,
        ..decision
    }
}

fn describe(span: Span, decision: &pb::Decision) -> Span {
    let span = span
        .with("subject", &decision.subject)
        .with("reason", &decision.reason)
        .with("dryRun", decision.dry_run);
    decision.details.iter().fold(span, |span, (key, value)| span.with(key, value))
}

/// A decision as the server takes it.
pub fn report_of(
    subject: decision::Subject,
    action: decision::Action,
    reason: impl ToString,
) -> pb::Decision {
    decision(subject, &action.to_string(), reason)
}

pub fn decision(subject: impl Into<String>, action: &str, reason: impl ToString) -> pb::Decision {
    pb::Decision {
        subject: subject.into(),
        action: action.to_owned(),
        reason: reason.to_string(),
        ..Default::default()
    }
}

/// Sleeps until `wake`, or until the repair sweep is due.
pub async fn sleep_until(wake: Wake) {
    // A millisecond more, so that the deadline has passed by the wall clock too.
    tokio::time::sleep(
        wake.0.map_or(SWEEP, |time| elapsed(Timestamp::now(), time).min(SWEEP)) + Duration::from_millis(1),
    )
    .await;
}

/// Follows a sweep that began at `began`, so that a flood of changes is taken in batches and leaves
/// most of the CPU to others. A quick sweep gets no rest, and none gets a long one.
pub fn rest_after(began: std::time::Instant) -> impl Future<Output = ()> {
    let rest = (began.elapsed() * 9).min(Duration::from_millis(100));
    async move {
        if rest > Duration::from_millis(2) {
            tokio::time::sleep(rest).await;
        }
    }
}
