//! One stream's way through a cluster's log.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::Stream;
use prost::Message;
use slipway_api::convert::timestamp;
use slipway_api::pb;
use tokio::sync::watch;

use super::hub::{Recent, Topic};
use super::{Interest, cursor};
use crate::App;
use crate::error::{Error, Result};
use crate::store::{Commit, Continuation, Position, Snapshot, timely};

const PART_BYTES: usize = 1 << 20;

pub enum Item {
    Update(pb::Update),
    /// The cursor is from another history. Nothing follows until an admin accepts this one.
    StoreChanged,
}

enum Batch {
    Snapshot(Arc<Snapshot>),
    Commit(Arc<Commit>),
}

/// What is known of a subscriber's position.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// It has only the client's word, or there is no position yet.
    Claimed,
    /// It has been found in the store.
    Verified,
    /// It is from another history, and the client has been told.
    Foreign,
}

struct Subscriber {
    app: Arc<App>,
    cluster: String,
    interest: Interest,
    topic: Arc<Topic>,
    recent: watch::Receiver<Recent>,
    /// The end of what has been queued. `None` asks for a snapshot.
    position: Option<Position>,
    trust: Trust,
    queue: VecDeque<Batch>,
    /// How many changes of the first queued batch have been sent.
    sent: usize,
}

/// Does its work only when polled, so a slow reader holds one read of the log and delays nobody.
pub fn subscribe(
    app: Arc<App>,
    cluster: String,
    from: &str,
    interest: Interest,
) -> Result<impl Stream<Item = Result<Item>> + use<>> {
    let position = match from {
        "" => None,
        text => Some(
            cursor::decode(text)
                .ok_or_else(|| Error::field("cursor", "this is not a cursor from an earlier update"))?,
        ),
    };
    let topic = app.hub.topic(&cluster);
    app.metrics.streams.inc();
    let recent = topic.recent.subscribe();
    let subscriber = Subscriber {
        app,
        cluster,
        interest,
        topic,
        recent,
        position,
        trust: Trust::Claimed,
        queue: VecDeque::new(),
        sent: 0,
    };
    Ok(futures::stream::try_unfold(subscriber, |mut subscriber| async move {
        Ok(Some((subscriber.next().await?, subscriber)))
    }))
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.app.metrics.streams.dec();
    }
}

impl Subscriber {
    async fn next(&mut self) -> Result<Item> {
        loop {
            if let Some(part) = self.next_part() {
                return Ok(Item::Update(part));
            }
            let Some(position) = self.position else {
                let snapshot = timely(self.snapshot()).await?;
                self.position = Some(snapshot.head.position);
                self.trust = Trust::Verified;
                self.queue.push_back(Batch::Snapshot(snapshot));
                continue;
            };
            match self.continuation(position).await? {
                Continuation::Commits(commits) => match commits.last() {
                    Some(last) => {
                        self.position = Some(last.head.position);
                        self.trust = Trust::Verified;
                        self.queue.extend(commits.into_iter().map(Batch::Commit));
                    }
                    None if self.trust != Trust::Verified => self.confirm(position).await?,
                    None => self.wait().await,
                },
                Continuation::Gone => self.position = None,
                Continuation::Foreign if self.trust == Trust::Foreign => self.wait().await,
                Continuation::Foreign => {
                    self.trust = Trust::Foreign;
                    return Ok(Item::StoreChanged);
                }
            }
        }
    }

    /// Queues an empty update, which tells a client that resumed at the head that its cursor holds.
    async fn confirm(&mut self, position: Position) -> Result<()> {
        self.trust = Trust::Verified;
        let head = crate::store::Head { position, ..timely(self.app.store.head(&self.cluster)).await? };
        let empty = Commit { previous: position, head, changes: Vec::new(), traceparent: String::new() };
        self.queue.push_back(Batch::Commit(Arc::new(empty)));
        Ok(())
    }

    /// Only a stream that wants everything pays for the whole history.
    async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let (store, cluster) = (&self.app.store, &self.cluster);
        match &self.interest {
            Interest::Everything => self.topic.snapshot(store, cluster).await,
            Interest::Specs => store.snapshot_of_specs(cluster).await.map(Arc::new),
            Interest::Revisions(wanted) => store.snapshot_of_revisions(cluster, wanted).await.map(Arc::new),
        }
    }

    async fn wait(&mut self) {
        // The topic is held, so the sender cannot have gone.
        self.recent.changed().await.ok();
    }

    async fn continuation(&mut self, position: Position) -> Result<Continuation> {
        let remembered = {
            let recent = self.recent.borrow_and_update();
            let commits: Vec<_> =
                recent.commits.iter().skip_while(|commit| commit.previous != position).cloned().collect();
            let is_recent = recent.head == Some(position) || !commits.is_empty();
            (self.trust == Trust::Verified && is_recent).then_some(commits)
        };
        match remembered {
            Some(commits) => Ok(Continuation::Commits(commits)),
            None => timely(self.app.store.since(&self.cluster, position)).await,
        }
    }

    /// A large batch goes out in parts. Only the last has a cursor, so no client resumes within a batch.
    fn next_part(&mut self) -> Option<pb::Update> {
        let (changes, head, is_snapshot) = match self.queue.front()? {
            Batch::Snapshot(snapshot) => (&snapshot.changes, snapshot.head, true),
            Batch::Commit(commit) => (&commit.changes, commit.head, false),
        };
        let mut part = pb::Update { snapshot: is_snapshot && self.sent == 0, ..Default::default() };
        let mut bytes = 0;
        while bytes < PART_BYTES
            && let Some(change) = changes.get(self.sent)
        {
            self.sent += 1;
            if change.change.as_ref().is_some_and(|change| self.interest.covers(change)) {
                bytes += change.encoded_len();
                part.changes.push(change.clone());
            }
        }
        if self.sent == changes.len() {
            part.cursor = cursor::encode(head.position);
            part.store_revision = head.position.revision.unsigned_abs();
            part.gating_since = timestamp(head.gating_since);
            if let Some(Batch::Commit(commit)) = self.queue.pop_front() {
                part.traceparent.clone_from(&commit.traceparent);
            }
            self.sent = 0;
        }
        Some(part)
    }
}
