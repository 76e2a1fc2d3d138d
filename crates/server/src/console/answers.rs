//! The autoscalers' latest answers. Each costs an agent a plan of its whole cluster, so all who look share
//! one, and the longer it took the longer it is kept. Nothing is asked while nobody looks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slipway_api::pb::fleet_service_server::FleetService;
use slipway_api::pb::{self, question::Question};
use slipway_core::time::{Timestamp, elapsed};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::session::Visitor;

/// A page waits this long for an answer that it can do without.
const BRIEFLY: Duration = Duration::from_millis(100);
/// An answer that has been due for renewal this long is no longer shown.
const OVERDUE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic {
    Nodes,
    /// The plan with consolidation on.
    Saving,
}

impl Topic {
    fn question(self) -> Question {
        match self {
            Topic::Nodes => Question::ListNodes(pb::ListNodes {}),
            Topic::Saving => Question::Plan(pb::Plan { resources: Vec::new(), consolidate: true }),
        }
    }

    fn shelf_life(self, took: Duration) -> Duration {
        match self {
            Topic::Nodes => (took * 20).clamp(Duration::from_secs(2), Duration::from_secs(30)),
            Topic::Saving => (took * 100).clamp(Duration::from_secs(15), Duration::from_secs(300)),
        }
    }

    /// How long a page waits if there is no earlier answer to show.
    fn patience(self) -> Duration {
        match self {
            Topic::Nodes => Duration::from_secs(2),
            Topic::Saving => BRIEFLY,
        }
    }
}

pub struct Heard {
    pub answer: Result<pb::Answer, Status>,
    pub at: Timestamp,
    took: Duration,
    shelf_life: Duration,
}

impl Heard {
    fn is_due_for(&self, time: Duration) -> bool {
        elapsed(self.at, Timestamp::now()) >= self.shelf_life + time
    }
}

#[derive(Default)]
struct Entry {
    latest: watch::Sender<Option<Arc<Heard>>>,
    asking: Option<AbortOnDropHandle<()>>,
}

impl Entry {
    fn is_asking(&self) -> bool {
        self.asking.as_ref().is_some_and(|task| !task.is_finished())
    }

    fn is_of_use(&self) -> bool {
        self.is_asking() || self.latest.borrow().as_ref().is_some_and(|heard| !heard.is_due_for(OVERDUE))
    }
}

#[derive(Default)]
pub struct Cache(Mutex<HashMap<(String, Topic), Entry>>);

/// `None` while the first answer is on its way.
pub async fn latest(visitor: &Visitor, cluster: &str, topic: Topic) -> Result<Option<Arc<Heard>>, Status> {
    // Another visitor's token may have fetched the answer.
    let cluster = visitor.caller.cluster(cluster)?;
    let mut latest = renew_if_due(visitor, cluster, topic);
    let known = latest.borrow_and_update().clone();
    let patience = match known {
        None => topic.patience(),
        Some(heard) if heard.is_due_for(Duration::ZERO) && heard.took < BRIEFLY => BRIEFLY,
        Some(heard) => return Ok(Some(heard)),
    };
    tokio::time::timeout(patience, latest.changed()).await.ok();
    Ok(latest.borrow().clone())
}

fn renew_if_due(visitor: &Visitor, cluster: String, topic: Topic) -> watch::Receiver<Option<Arc<Heard>>> {
    let mut entries = visitor.console.answers.0.lock();
    entries.retain(|_, entry| entry.is_of_use());
    let entry = entries.entry((cluster.clone(), topic)).or_default();
    let is_due = entry.latest.borrow().as_ref().is_none_or(|heard| heard.is_due_for(Duration::ZERO));
    if is_due && !entry.is_asking() {
        let (visitor, latest) = (visitor.clone(), entry.latest.clone());
        entry.asking = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let began = Instant::now();
            let answer = ask(&visitor, &cluster, topic.question()).await;
            let took = began.elapsed();
            let shelf_life = if answer.is_ok() { topic.shelf_life(took) } else { RETRY };
            latest.send_replace(Some(Arc::new(Heard { answer, at: Timestamp::now(), took, shelf_life })));
        })));
    }
    entry.latest.subscribe()
}

/// Asks the cluster's autoscaler now.
pub async fn ask(visitor: &Visitor, cluster: &str, question: Question) -> Result<pb::Answer, Status> {
    let request = visitor.request(pb::AskRequest {
        cluster: cluster.to_owned(),
        agent: pb::AgentType::Autoscaler.into(),
        question: Some(pb::Question { question: Some(question) }),
    });
    Ok(visitor.services().ask(request).await?.into_inner().answer.unwrap_or_default())
}
