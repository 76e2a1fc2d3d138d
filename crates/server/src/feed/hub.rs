//! What this replica's streams share.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, watch};

use crate::error::Result;
use crate::store::{Commit, Continuation, Position, Snapshot, Store};

/// Bounds on the commits that each watched cluster keeps in memory.
const RECENT_COMMITS: usize = 128;
const RECENT_BYTES: usize = 8 << 20;

/// The end of a cluster's log, so that a subscriber that keeps up need not read Postgres.
#[derive(Default)]
pub struct Recent {
    /// `None` until the log has been read once.
    pub head: Option<Position>,
    pub commits: VecDeque<Arc<Commit>>,
    bytes: usize,
}

impl Recent {
    fn push(&mut self, commit: Arc<Commit>) {
        let size = |commit: &Commit| commit.changes.iter().map(Message::encoded_len).sum::<usize>();
        self.head = Some(commit.head.position);
        self.bytes += size(&commit);
        self.commits.push_back(commit);
        while self.commits.len() > RECENT_COMMITS || (self.bytes > RECENT_BYTES && self.commits.len() > 1) {
            self.bytes -= self.commits.pop_front().map_or(0, |oldest| size(&oldest));
        }
    }
}

/// What the subscribers of one cluster share. It lives for as long as one of them does.
#[derive(Default)]
pub struct Topic {
    pub recent: watch::Sender<Recent>,
    snapshot: tokio::sync::Mutex<Weak<Snapshot>>,
}

impl Topic {
    /// The current state. Subscribers that arrive together share one copy.
    pub async fn snapshot(&self, store: &Store, cluster: &str) -> Result<Arc<Snapshot>> {
        let head = store.head(cluster).await?;
        let mut cached = self.snapshot.lock().await;
        if let Some(snapshot) = cached.upgrade().filter(|snapshot| snapshot.head == head) {
            return Ok(snapshot);
        }
        let snapshot = Arc::new(store.snapshot(cluster).await?);
        *cached = Arc::downgrade(&snapshot);
        Ok(snapshot)
    }

    async fn catch_up(&self, store: &Store, cluster: &str) -> Result<()> {
        loop {
            let position = self.recent.borrow().head;
            let next = match position {
                Some(position) => store.since(cluster, position).await?,
                None => Continuation::Gone,
            };
            match next {
                Continuation::Commits(commits) if commits.is_empty() => return Ok(()),
                Continuation::Commits(commits) => self.recent.send_modify(|recent| {
                    for commit in commits {
                        recent.push(commit);
                    }
                }),
                // Start again from the head. Each subscriber finds out for itself what that means for it.
                Continuation::Gone | Continuation::Foreign => {
                    let head = Some(store.head(cluster).await?.position);
                    self.recent.send_replace(Recent { head, ..Recent::default() });
                    return Ok(());
                }
            }
        }
    }
}

#[derive(Default)]
pub struct Hub {
    topics: Mutex<HashMap<String, Weak<Topic>>>,
    streams: Mutex<HashMap<i64, Weak<Notify>>>,
    /// Changes whenever a token may have been revoked.
    pub revocations: watch::Sender<()>,
}

impl Hub {
    pub fn topic(&self, cluster: &str) -> Arc<Topic> {
        let mut topics = self.topics.lock();
        topics.get(cluster).and_then(Weak::upgrade).unwrap_or_else(|| {
            let topic = Arc::default();
            topics.insert(cluster.to_owned(), Arc::downgrade(&topic));
            topic
        })
    }

    /// Notified when a request waits for this agent stream.
    pub fn doorbell(&self, stream: i64) -> Arc<Notify> {
        let bell = Arc::default();
        self.streams.lock().insert(stream, Arc::downgrade(&bell));
        bell
    }

    pub(super) fn ring(&self, stream: i64) {
        if let Some(bell) = self.streams.lock().get(&stream).and_then(Weak::upgrade) {
            bell.notify_one();
        }
    }

    pub(super) async fn catch_up(&self, store: &Store, cluster: &str) -> Result<()> {
        let topic = self.topics.lock().get(cluster).and_then(Weak::upgrade);
        match topic {
            Some(topic) => topic.catch_up(store, cluster).await,
            None => Ok(()),
        }
    }

    /// The watched clusters whose log has moved, found without relying on any notice.
    pub(super) async fn lagging(&self, store: &Store) -> Result<Vec<String>> {
        self.streams.lock().retain(|_, bell| bell.strong_count() > 0);
        let known: HashMap<String, Option<i64>> = {
            let mut topics = self.topics.lock();
            topics.retain(|_, topic| topic.strong_count() > 0);
            topics
                .iter()
                .filter_map(|(name, topic)| {
                    Some((name.clone(), topic.upgrade()?.recent.borrow().head.map(|head| head.mark)))
                })
                .collect()
        };
        let marks: HashMap<String, i64> =
            store.marks(&known.keys().cloned().collect::<Vec<_>>()).await?.into_iter().collect();
        Ok(known
            .into_iter()
            .filter(|(name, mark)| *mark != Some(marks.get(name).copied().unwrap_or(0)))
            .map(|(name, _)| name)
            .collect())
    }
}
