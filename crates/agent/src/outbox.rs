//! Reports on their way to the server, in a bounded queue.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slipway_api::client::is_unreachable;
use slipway_api::mirror::reconnect_delays;
use slipway_api::pb::{self, report::Report};
use tokio::sync::Notify;
use tonic::{Code, Status};

use crate::Agent;

const CAPACITY: usize = 5000;
/// Small enough that a batch holds its cluster's lock only briefly.
const BATCH_REPORTS: usize = 100;
const BATCH_BYTES: usize = 2 << 20;
/// A report that has been delivered is not sent again for this long: its echo is on the way.
const ECHO_TIME: Duration = Duration::from_secs(3);
const REPEAT_DECISIONS: Duration = Duration::from_secs(60);

/// The server gives a call up after 20s.
const TOO_SLOW: Duration = Duration::from_secs(19);

/// Whether the server was reached, and failed on what it was sent.
fn is_batch_at_fault(status: &Status, took: Duration) -> bool {
    let is_refused =
        matches!(status.code(), Code::InvalidArgument | Code::OutOfRange | Code::Internal | Code::DataLoss);
    !is_unreachable(status) && (is_refused || (status.code() == Code::Unavailable && took >= TOO_SLOW))
}

const ALERTS: &str = "reports";
/// Reports may fail for this long before an alert is raised. The alert for a dropped report lasts as long.
const PATIENCE: Duration = Duration::from_secs(10);

/// Why reports are not being stored, though the server is there.
#[derive(Default)]
struct Trouble {
    failing_since: Option<Instant>,
    last_drop: Option<Instant>,
    cause: String,
}

impl Trouble {
    fn alert(&self, agent: &Agent) -> Option<pb::Alert> {
        let is_failing = self.failing_since.is_some_and(|since| since.elapsed() >= PATIENCE);
        let is_dropping = self.last_drop.is_some_and(|at| at.elapsed() < PATIENCE);
        let subject = format!("agent/{}", agent.origin.r#type().name());
        let message = format!("what it reports is not being stored: {}", self.cause);
        (is_failing || is_dropping).then(|| pb::Alert::new(subject, message))
    }
}

/// The last decision that was sent about a subject.
struct Decided {
    action: String,
    reason: String,
    at: Instant,
}

#[derive(Default)]
struct Queue {
    next: u64,
    /// Each report with its key, by its place in the queue.
    waiting: BTreeMap<u64, (String, Report)>,
    /// The place of each waiting report, by its key.
    places: HashMap<String, u64>,
    /// What was last delivered under each key, and when.
    delivered: HashMap<String, (Report, Instant)>,
    /// By subject.
    decided: HashMap<String, Decided>,
}

impl Queue {
    fn remove(&mut self, place: u64) -> Option<(String, Report)> {
        let (key, report) = self.waiting.remove(&place)?;
        self.places.remove(&key);
        Some((key, report))
    }
}

#[derive(Default)]
pub struct Outbox {
    queue: Mutex<Queue>,
    filled: Notify,
}

impl Outbox {
    /// Returns how many reports had to make room. Decisions go first: the others are offered again anyway,
    /// but results that are lost with a restart would have to be earned again.
    pub fn offer(&self, key: String, report: Report) -> u64 {
        let queue = &mut *self.queue.lock();
        let is_echoing =
            queue.delivered.get(&key).is_some_and(|(sent, at)| *sent == report && at.elapsed() < ECHO_TIME);
        if is_echoing && !queue.places.contains_key(&key) {
            return 0;
        }
        queue.next += 1;
        let place = *queue.places.entry(key.clone()).or_insert(queue.next);
        queue.waiting.insert(place, (key, report));
        self.filled.notify_one();
        if queue.waiting.len() <= CAPACITY {
            return 0;
        }
        let decision = queue.waiting.iter().find(|(_, (_, report))| matches!(report, Report::Decision(_)));
        let victim = decision.or(queue.waiting.last_key_value()).map(|(place, _)| *place);
        let dropped = victim.and_then(|place| queue.remove(place));
        u64::from(dropped.is_some())
    }

    /// Whether a report with this key is queued, or so recent that the stream may not show it yet.
    pub fn knows(&self, key: &str) -> bool {
        let queue = self.queue.lock();
        queue.places.contains_key(key)
            || queue.delivered.get(key).is_some_and(|(_, at)| at.elapsed() < ECHO_TIME)
    }

    /// Whether the decision is no recent repeat of its subject's last. If so, it is remembered as the last.
    pub fn is_news(&self, decision: &pb::Decision) -> bool {
        let decided = &mut self.queue.lock().decided;
        let is_repeat = |Decided { action, reason, at }: &Decided| {
            *action == decision.action && *reason == decision.reason && at.elapsed() < REPEAT_DECISIONS
        };
        if decided.get(&decision.subject).is_some_and(is_repeat) {
            return false;
        }
        if decided.len() == decided.capacity() {
            decided.retain(|_, last| last.at.elapsed() < REPEAT_DECISIONS);
        }
        decided.insert(
            decision.subject.clone(),
            Decided { action: decision.action.clone(), reason: decision.reason.clone(), at: Instant::now() },
        );
        true
    }

    fn batch(&self, size: usize) -> Vec<(u64, Report)> {
        let mut bytes = 0;
        let queue = self.queue.lock();
        let fitting = queue.waiting.iter().take(size).take_while(|(_, (_, report))| {
            let has_room = bytes < BATCH_BYTES;
            bytes += report.encoded_len();
            has_room
        });
        fitting.map(|(place, (_, report))| (*place, report.clone())).collect()
    }

    /// Reports stay queued until the server has answered, and while its store awaits acceptance.
    pub async fn deliver(&self, agent: &Agent) -> Infallible {
        let (mut delays, mut size) = (reconnect_delays(), BATCH_REPORTS);
        let mut trouble = Trouble::default();
        loop {
            if !agent.is_connected() {
                trouble = Trouble::default();
            }
            agent.set_alerts(ALERTS, Vec::from_iter(trouble.alert(agent)));
            agent.wait_until(|| agent.is_connected()).await;
            let batch = self.batch(size);
            let sent_at = Instant::now();
            if batch.is_empty() {
                tokio::time::timeout(PATIENCE, self.filled.notified()).await.ok();
                continue;
            }
            let reports =
                batch.iter().map(|(_, report)| pb::Report { report: Some(report.clone()) }).collect();
            let request = pb::ReportRequest { origin: Some(agent.origin.clone()), reports };
            match agent.server.agents().report(request).await {
                Ok(response) => {
                    for refusal in response.into_inner().refusals {
                        tracing::info!("a report was refused: {}", refusal.reason);
                    }
                }
                // One report may be at fault, and halving finds it.
                Err(status) if is_batch_at_fault(&status, sent_at.elapsed()) && batch.len() > 1 => {
                    size = batch.len() / 2;
                    continue;
                }
                // Sending it again would only block the reports behind it. What matters is offered anew.
                Err(status) if is_batch_at_fault(&status, sent_at.elapsed()) => {
                    tracing::error!("a report cannot be stored, and is dropped: {}", status.message());
                    agent.metrics.dropped_reports.inc();
                    trouble.last_drop = Some(Instant::now());
                    trouble.cause = status.message().to_owned();
                }
                Err(status) => {
                    trouble.failing_since.get_or_insert(sent_at);
                    trouble.cause = agent.server.describe(&status);
                    tracing::debug!("reports are put off: {}", trouble.cause);
                    tokio::time::sleep(delays.next().unwrap_or_default()).await;
                    continue;
                }
            }
            trouble.failing_since = None;
            delays = reconnect_delays();
            size = (size * 2).min(BATCH_REPORTS);
            let mut queue = self.queue.lock();
            queue.delivered.retain(|_, (_, at)| at.elapsed() < ECHO_TIME);
            for (place, sent) in batch {
                if queue.waiting.get(&place).is_some_and(|(_, latest)| *latest == sent)
                    && let Some((key, report)) = queue.remove(place)
                {
                    queue.delivered.insert(key, (report, Instant::now()));
                }
            }
        }
    }

    pub async fn flush(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while !self.queue.lock().waiting.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_its_oldest_decision_and_keeps_results() {
        let outbox = Outbox::default();
        let progress = |id: &str| Report::Progress(pb::RunProgress { revision_id: id.into(), run: None });
        outbox.offer("run".into(), progress("first"));
        let decide =
            |n: usize| outbox.offer(n.to_string(), Report::Decision(crate::decision(n.to_string(), "", "")));
        assert_eq!((0..CAPACITY + 9).map(decide).sum::<u64>(), 10);
        outbox.offer("run".into(), progress("latest"));

        let batch = outbox.batch(BATCH_REPORTS);
        assert_eq!(outbox.queue.lock().waiting.len(), CAPACITY);
        assert_eq!(batch[0].1, progress("latest"));
        assert_eq!(batch[1].1, Report::Decision(crate::decision("10", "", "")));
    }
}
