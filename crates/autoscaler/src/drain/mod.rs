//! The drain of one node. Each step is recorded on the Node before it is taken, so that whoever
//! leads next can finish it or undo it.

mod evict;
mod marks;
mod terminate;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slipway_agent::Agent;
use slipway_api::trace::Span;
use slipway_core::cluster::{Name, Node};
use slipway_core::drain::{Reason, Record, Step};
use slipway_core::spec::AutoscalerSpec;
use slipway_core::time::{Timestamp, after, elapsed};
use tokio::sync::watch;

use crate::cloud::{Access, Look};

const RETRY: Duration = Duration::from_secs(1);
const TIDYING_PATIENCE: Duration = Duration::from_secs(10);
const ALERTS: &str = "drains";

pub struct Drain {
    pub agent: Arc<Agent>,
    pub access: Arc<Access>,
    pub node: Arc<Node>,
    /// The pods that were on the node when it was chosen. No other workload is ever evicted.
    pub judged: HashSet<Name>,
    /// Holds a reason once the drain is to be called off.
    pub aborted: watch::Receiver<Option<String>>,
    pub span: Span,
}

pub enum Ending {
    Removed(Box<Look>),
    CalledOff(String),
    Failed(String),
}

impl From<anyhow::Error> for Ending {
    fn from(error: anyhow::Error) -> Ending {
        Ending::Failed(format!("{error:#}"))
    }
}

pub struct Outcome {
    pub node: Arc<Node>,
    /// `None` when there turned out to be nothing to resume.
    pub record: Option<Record>,
    pub ending: Ending,
    pub span: Span,
}

impl Drain {
    pub async fn run(mut self, start: Option<Record>) -> Outcome {
        let is_resumed = start.is_none();
        let found = match start {
            Some(record) => Some(record),
            None => self
                .agent
                .kube
                .live_node(&self.node)
                .await
                .ok()
                .flatten()
                .and_then(|(node, _)| Record::of(&node)),
        };
        let Some(mut record) = found else {
            tokio::time::sleep(RETRY / 4).await;
            return Outcome {
                span: self.span,
                node: self.node,
                record: None,
                ending: Ending::CalledOff(String::new()),
            };
        };
        let (Ok(ending) | Err(ending)) = self.steps(&mut record, is_resumed).await;
        self.tidy_up(&ending).await;
        Outcome { span: self.span, node: self.node, record: Some(record), ending }
    }

    /// Deletes the Node or lifts the drain's marks, and alerts for as long as that keeps failing.
    async fn tidy_up(&self, ending: &Ending) {
        let (subject, began) = (format!("node/{}", self.node.name), Instant::now());
        loop {
            let tidied = match ending {
                Ending::Removed(_) => self.delete_node().await,
                Ending::CalledOff(_) | Ending::Failed(_) => self.unmark().await,
            };
            let Err(error) = tidied else { break };
            let message = format!("its drain cannot be finished yet: {error:#}");
            if began.elapsed() >= TIDYING_PATIENCE {
                self.agent.set_alert(ALERTS, &subject, Some(message));
            } else {
                tracing::warn!(subject, "{message}");
            }
            tokio::time::sleep(RETRY).await;
        }
        self.agent.set_alert(ALERTS, &subject, None);
    }

    async fn steps(&mut self, record: &mut Record, is_resumed: bool) -> Result<Ending, Ending> {
        match (is_resumed, record.step, &record.reason) {
            (false, ..) => self.mark(record).await?,
            // Which pods the plan saw is lost with its leader, so the choice is made afresh.
            (true, Step::Settling, Reason::Unneeded) => {
                return Err(Ending::CalledOff("a new leader found it not yet begun".into()));
            }
            _ => {}
        }
        if record.step == Step::Settling {
            self.pause_until(after(record.since, self.settings().drain.settle_time)).await?;
            record.volumes = self.judge_again(record).await?;
            self.advance(record, Step::Evicting).await?;
        }
        if record.step == Step::Evicting {
            self.evict_workloads(record).await?;
            self.advance(record, Step::Detaching).await?;
        }
        if record.step == Step::Detaching && record.reason != Reason::Unready {
            // The volumes' driver is a DaemonSet too, so those go last.
            self.await_detachment(record).await?;
            self.evict_daemons(record).await?;
        }
        self.terminate(record).await.map(|look| Ending::Removed(Box::new(look)))
    }

    fn settings(&self) -> Arc<AutoscalerSpec> {
        self.agent.view(|view| view.desired.config.settings())
    }

    fn check_abort(&self) -> Result<(), Ending> {
        self.aborted.borrow().clone().map_or(Ok(()), |why| Err(Ending::CalledOff(why)))
    }

    /// Waits until `is_done`, or at most until `deadline`. Ends early if the drain is called off.
    async fn wait(&self, deadline: Timestamp, is_done: impl Fn() -> bool) -> Result<(), Ending> {
        let mut aborted = self.aborted.clone();
        tokio::select! {
            () = tokio::time::sleep(elapsed(Timestamp::now(), deadline)) => {}
            () = self.agent.wait_until(is_done) => {}
            _ = aborted.wait_for(Option::is_some) => {}
        }
        self.check_abort()
    }

    /// A pod's fate also depends on its owner, its budgets and the gate, which come from the index.
    async fn await_fresh_view(&self) -> Result<(), Ending> {
        if self.agent.has_fresh_view() {
            return Ok(());
        }
        self.wait(Timestamp::MAX, || self.agent.has_fresh_view()).await
    }

    async fn pause_until(&self, deadline: Timestamp) -> Result<(), Ending> {
        self.wait(deadline, || false).await
    }
}
