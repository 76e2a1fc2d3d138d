//! The receiving end of the change stream.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tonic::{Code, Status, Streaming};

use crate::client::Client;
use crate::pb;

/// Joins the parts of a snapshot or commit, so that none is ever applied in part.
#[derive(Default)]
pub struct Assembler(pb::Update);

impl Assembler {
    pub fn push(&mut self, mut part: pb::Update) -> Option<pb::Update> {
        self.0.snapshot |= part.snapshot;
        self.0.changes.append(&mut part.changes);
        (!part.cursor.is_empty()).then(|| {
            let pb::Update { snapshot, changes, .. } = std::mem::take(&mut self.0);
            pb::Update { snapshot, changes, ..part }
        })
    }
}

/// Pauses between attempts to reach the server: jittered, and never longer than a few seconds.
pub fn reconnect_delays() -> impl Iterator<Item = Duration> + Send {
    let delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(2));
    delays.with_jitter().without_max_times().build()
}

/// Whether the same call may succeed later. A broken connection shows as any of these.
pub fn is_transient(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal | Code::DeadlineExceeded
    )
}

/// A watch that resumes from its cursor when the connection breaks.
pub struct Watch {
    client: Client,
    request: pb::WatchRequest,
    stream: Option<(Streaming<pb::WatchResponse>, Assembler)>,
}

impl Watch {
    pub fn new(client: Client, cluster: &str, revisions: bool) -> Watch {
        let request = pb::WatchRequest { cluster: cluster.to_owned(), revisions, ..Default::default() };
        Watch { client, request, stream: None }
    }

    /// A server of Slipway 0.1 sends everything all the same.
    pub fn of_revisions(client: Client, cluster: &str, only: pb::RevisionSelector) -> Watch {
        let mut watch = Watch::new(client, cluster, true);
        watch.request.only = Some(only);
        watch
    }

    /// The next whole snapshot or commit. Until the first has come, any failure is returned.
    pub async fn next(&mut self) -> Result<pb::Update, Status> {
        let mut delays = reconnect_delays();
        loop {
            match self.receive().await {
                Ok(update) => {
                    self.request.cursor.clone_from(&update.cursor);
                    return Ok(update);
                }
                Err(status) => {
                    self.stream = None;
                    if self.request.cursor.is_empty() || !is_transient(&status) {
                        return Err(status);
                    }
                    tokio::time::sleep(delays.next().unwrap_or_default()).await;
                }
            }
        }
    }

    async fn receive(&mut self) -> Result<pb::Update, Status> {
        let (stream, parts) = match &mut self.stream {
            Some(open) => open,
            closed => closed.insert((
                self.client.config().watch(self.request.clone()).await?.into_inner(),
                Assembler::default(),
            )),
        };
        while let Some(response) = stream.message().await? {
            if let Some(update) = response.update.and_then(|part| parts.push(part)) {
                return Ok(update);
            }
        }
        Err(Status::unavailable("the server ended the stream"))
    }
}
