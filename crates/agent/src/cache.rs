//! The last config and passes, kept in the cluster for when the server is down.

use std::convert::Infallible;
use std::time::Duration;

use prost::Message;
use slipway_api::pb;
use tokio::sync::Mutex;

use crate::pages::{Pages, Place};
use crate::shelf::{CONFIG, Shelf};
use crate::{Agent, Desired};

const PAUSE_BETWEEN_SAVES: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);

pub struct Cache<'a> {
    agent: &'a Agent,
    shelf: Mutex<Shelf>,
}

impl<'a> Cache<'a> {
    pub fn new(agent: &'a Agent) -> Cache<'a> {
        Cache { agent, shelf: Shelf::new(agent, CONFIG).into() }
    }

    /// Comes before the first connection: the kept cursor is how a restored store is noticed.
    pub async fn restore(&self) {
        let kept = loop {
            match self.shelf.lock().await.load().await {
                Ok(bytes) => break bytes.map(|bytes| pb::Update::decode(bytes.as_slice())),
                Err(error) => tracing::warn!("{error:#}"),
            }
            tokio::time::sleep(RETRY).await;
        };
        match kept {
            Some(Ok(update))
                if !self.agent.is_connected()
                    && update.store_revision >= self.agent.desired.read().store_revision =>
            {
                tracing::info!(
                    store_revision = update.store_revision,
                    "starting from the config kept in the cluster"
                );
                self.agent.apply(update);
            }
            Some(Err(error)) => {
                tracing::warn!("the config kept in the cluster is damaged, and is not used: {error}")
            }
            _ => {}
        }
    }

    /// The previous leader may have heard more from the server than this replica has.
    pub async fn catch_up(&self) {
        if !self.agent.is_connected() {
            self.restore().await;
        }
    }

    /// Saves the config whenever it changes. Only the leader runs this.
    pub async fn keep(&self) -> Infallible {
        let (mut saved, mut paged) = (None, None);
        let mut pages = Pages::default();
        loop {
            self.agent.wait_until(|| saved != Some(self.agent.desired.read().generation)).await;
            let (generation, records) = {
                let desired = self.agent.desired.read();
                update_pages(&mut pages, paged, &desired);
                let mut records = pages.newest(&desired.revisions);
                records
                    .extend(desired.export().into_iter().map(|(key, update)| (key, update.encode_to_vec())));
                (desired.generation, records)
            };
            paged = Some(generation);
            let result = self.shelf.lock().await.save_with(records, &pages.full()).await;
            saved = result.is_ok().then_some(generation);
            let alert = result.err().map(|error| {
                pb::Alert::new("config", format!("cannot be kept for when the server is down: {error:#}"))
            });
            self.agent.set_alerts("cache", alert.into_iter().collect());
            tokio::time::sleep(if saved.is_some() { PAUSE_BETWEEN_SAVES } else { RETRY }).await;
        }
    }
}

/// `paged` is the generation that the pages show.
fn update_pages(pages: &mut Pages, paged: Option<u64>, desired: &Desired) {
    match paged.and_then(|generation| desired.changed_places(generation)) {
        Some(changed) => pages.update(changed.cloned(), &desired.revisions),
        None => {
            *pages = Pages::default();
            pages.update(desired.revisions.values().map(|revision| Place::of(revision)), &desired.revisions);
        }
    }
}
