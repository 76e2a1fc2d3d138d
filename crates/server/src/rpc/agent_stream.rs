//! An agent's stream: config and requests go down, its state and replies come up.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use prost::Message;
use slipway_api::pb::{
    self, change::Change, connect_request::Message as Up, connect_response::Message as Down,
};
use slipway_core::names;
use slipway_core::text::{printable, shorten};
use slipway_core::time::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::time::MissedTickBehavior;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

use super::{Replies, while_allowed};
use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};
use crate::feed::{self, Interest, Item};
use crate::store::{BILL_EVERY, Presence, timely};

const HEARTBEAT: Duration = Duration::from_secs(10);
const MAX_STATE_BYTES: usize = 1 << 20;

/// The origin with its cluster resolved, if the caller may speak for it.
pub(super) fn origin(caller: &Caller, origin: Option<pb::Origin>) -> Result<pb::Origin> {
    let mut origin = origin.unwrap_or_default();
    origin.cluster = caller.cluster(&origin.cluster)?;
    if origin.r#type() == pb::AgentType::Unspecified {
        return Err(Error::field("origin.type", "give one of the agent types"));
    }
    names::subdomain(&origin.cluster_uid).map_err(|message| Error::field("origin.clusterUid", message))?;
    names::not_blank(&origin.instance).map_err(|message| Error::field("origin.instance", message))?;
    origin.instance = shorten(&printable(&origin.instance), 300);
    Ok(origin)
}

pub async fn connect(
    app: Arc<App>,
    caller: Caller,
    mut incoming: Streaming<pb::ConnectRequest>,
) -> Result<Replies<pb::ConnectResponse>> {
    let Some(Up::Hello(hello)) = incoming.message().await.map_err(Error)?.and_then(|first| first.message)
    else {
        return Err(Error::field("hello", "the stream must open with a hello"));
    };
    let origin = origin(&caller, hello.origin)?;
    let interest =
        if origin.r#type() == pb::AgentType::Canary { Interest::Specs } else { Interest::Everything };
    let items = feed::subscribe(app.clone(), origin.cluster.clone(), &hello.cursor, interest)?;

    let mut writer = app.store.write(&origin.cluster).await?;
    writer.bind(&origin.cluster, &origin.cluster_uid).await?;
    if origin.r#type() == pb::AgentType::Scheduler {
        writer.start_gating(&origin.cluster).await?;
    }
    let stream = writer.enrol(&origin, &shorten(&printable(&hello.version), 100)).await?;
    writer.commit().await?;

    let (store_changed, flag) = watch::channel(false);
    let updates = items.map_ok(move |item| {
        let is_changed = matches!(item, Item::StoreChanged);
        store_changed.send_if_modified(|flag| std::mem::replace(flag, is_changed) != is_changed);
        match item {
            Item::Update(update) => Down::Update(without_notifiers(update)),
            Item::StoreChanged => Down::StoreChanged(pb::StoreChanged {}),
        }
    });
    let (outgoing, requests) = mpsc::channel(16);
    let link =
        Link { app: app.clone(), cluster: origin.cluster, stream, presence: Presence::default(), outgoing };
    // It ends with the stream, and the stream with it: either drops an end of the channel.
    tokio::spawn(link.run(incoming, flag));
    let closed = futures::stream::once(async {
        Err(Error::new(Code::Unavailable, "the stream was closed; connect again"))
    });
    let messages = futures::stream::select(updates, ReceiverStream::new(requests).map(Ok).chain(closed));
    Ok(while_allowed(app, caller, messages.map_ok(|message| pb::ConnectResponse { message: Some(message) })))
}

/// No agent needs them, and one of Slipway 0.1 would raise an alert for a kind that it does not know.
fn without_notifiers(mut update: pb::Update) -> pb::Update {
    update.changes.retain(|change| match &change.change {
        Some(Change::Resource(resource) | Change::DeletedResource(resource)) => {
            resource.kind() != pb::Kind::Notifier
        }
        _ => true,
    });
    update
}

struct Link {
    app: Arc<App>,
    cluster: String,
    stream: i64,
    presence: Presence,
    outgoing: mpsc::Sender<Down>,
}

impl Link {
    async fn run(mut self, incoming: Streaming<pb::ConnectRequest>, store_changed: watch::Receiver<bool>) {
        if let Err(error) = self.serve(incoming, store_changed).await {
            tracing::debug!(cluster = self.cluster, "an agent's stream ends: {error}");
        }
        timely(self.app.store.note_presence(&self.cluster, self.stream, &self.presence, false)).await.ok();
    }

    /// A sample that is lost is no reason to end the stream.
    async fn note_bill(&self) {
        let Some(bill) = &self.presence.state.bill else { return };
        if let Err(error) = timely(self.app.store.note_bill(&self.cluster, bill, Timestamp::now())).await {
            tracing::debug!(cluster = self.cluster, "a bill is not noted: {error}");
        }
    }

    async fn serve(
        &mut self,
        mut incoming: Streaming<pb::ConnectRequest>,
        mut store_changed: watch::Receiver<bool>,
    ) -> Result<()> {
        let store = &self.app.store;
        let doorbell = self.app.hub.doorbell(self.stream);
        let mut billing = tokio::time::interval(BILL_EVERY);
        billing.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let state = &self.presence.state;
            tokio::select! {
                () = self.outgoing.closed() => return Ok(()),
                _ = billing.tick(), if state.leader && state.bill.is_some() => self.note_bill().await,
                () = tokio::time::sleep(HEARTBEAT) => {}
                Ok(()) = store_changed.changed() => self.presence.store_changed = *store_changed.borrow(),
                () = doorbell.notified() => {
                    for request in timely(store.take_requests(self.stream)).await? {
                        // An agent with a full queue is not reading; its caller times out.
                        self.outgoing.try_send(Down::Request(request)).ok();
                    }
                }
                received = incoming.message() => match received.map_err(Error)?.map(|request| request.message) {
                    None => return Ok(()),
                    Some(Some(Up::State(state))) if state.encoded_len() <= MAX_STATE_BYTES => self.presence.state = state,
                    Some(Some(Up::Reply(reply))) => timely(store.post_reply(self.stream, &reply)).await?,
                    Some(_) => {}
                },
            }
            if !timely(store.note_presence(&self.cluster, self.stream, &self.presence, true)).await? {
                return Ok(());
            }
        }
    }
}
