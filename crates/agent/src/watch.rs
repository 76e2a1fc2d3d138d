//! Lists and watches that notice a silent connection, and say how fresh they are.
//!
//! A proxy may answer TCP's keep-alives for a peer that has gone, and the API server sends none of its
//! own. So each watch asks to be ended soon, and one that outlives that is taken for dead. kube's watcher
//! has no deadline for a list, and does not tell its caller that a quiet watch is still alive.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::index::PAGE_SIZE;
use crate::kubernetes::has_code;

/// Spread, so that an agent's watches do not all start again at once.
const WATCH_SECONDS: std::ops::RangeInclusive<u32> = 15..=20;
/// An open watch that says nothing for this long has outlived [`WATCH_SECONDS`], and is taken for dead.
const SILENCE: Duration = Duration::from_secs(25);
const START_LIMIT: Duration = Duration::from_secs(10);
const PAGE_LIMIT: Duration = Duration::from_secs(30);
/// A watch that has shown no life for this long has also failed to start again.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(35);
/// Keeps a watch that is ended at once from being started without a pause.
const SHORTEST_WATCH: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WatchError {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error("the Kubernetes API has not answered for {}s", .0.as_secs())]
    Silent(Duration),
}

/// How one watch is doing.
#[derive(Clone, Debug)]
pub(crate) struct Pulse {
    pub name: String,
    pub last_heard: Instant,
    /// It may have missed changes, and has yet to catch up.
    pub is_broken: bool,
}

/// The pulses of the watches that are running.
#[derive(Clone, Default)]
pub(crate) struct Pulses {
    running: Arc<Mutex<Vec<Weak<Mutex<Pulse>>>>>,
    has_broken: Arc<AtomicBool>,
}

/// Notifies at each event. Run it beside the work that it wakes, since a watch that nobody reads goes stale.
pub async fn notify_of<T>(events: impl futures::Stream<Item = T>, notify: &Notify) -> Infallible {
    let mut events = std::pin::pin!(events);
    while events.next().await.is_some() {
        notify.notify_one();
    }
    std::future::pending().await
}

impl Pulses {
    /// Whether any watch has broken since this was last asked.
    pub fn take_news_of_break(&self) -> bool {
        self.has_broken.swap(false, Ordering::Relaxed)
    }

    pub fn all(&self) -> Vec<Pulse> {
        let mut pulses = self.running.lock();
        pulses.retain(|pulse| pulse.strong_count() > 0);
        pulses.iter().filter_map(Weak::upgrade).map(|pulse| pulse.lock().clone()).collect()
    }
}

enum State<K> {
    Unlisted,
    /// With the token of the next page.
    Listing(Option<String>),
    Listed,
    /// With the time at which the watch began.
    Watching(BoxStream<'static, kube::Result<WatchEvent<K>>>, Instant),
}

struct Watcher<K> {
    api: Api<K>,
    filter: ListParams,
    state: State<K>,
    version: String,
    ready: VecDeque<Event<K>>,
    pulse: Arc<Mutex<Pulse>>,
    pulses: Pulses,
    pauses: ExponentialBackoff,
    has_failed: bool,
}

fn pauses() -> ExponentialBackoff {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
    pauses.with_max_delay(Duration::from_secs(4)).with_jitter().without_max_times().build()
}

/// Never ends. After an error it pauses, and goes on from where it was or with a new list.
pub(crate) fn watch<K>(
    api: Api<K>,
    filter: ListParams,
    name: &str,
    pulses: &Pulses,
) -> BoxStream<'static, Result<Event<K>, WatchError>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let pulse =
        Arc::new(Mutex::new(Pulse { name: name.to_owned(), last_heard: Instant::now(), is_broken: false }));
    pulses.running.lock().push(Arc::downgrade(&pulse));
    let watcher = Watcher {
        api,
        filter,
        state: State::Unlisted,
        version: String::new(),
        ready: VecDeque::new(),
        pulse,
        pulses: pulses.clone(),
        pauses: pauses(),
        has_failed: false,
    };
    futures::stream::unfold(watcher, |mut watcher| async { Some((watcher.next().await, watcher)) }).boxed()
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Watcher<K> {
    async fn next(&mut self) -> Result<Event<K>, WatchError> {
        if std::mem::take(&mut self.has_failed) {
            tokio::time::sleep(self.pauses.next().unwrap_or_default()).await;
        }
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            if let Err(error) = self.step().await {
                // 410: the version is too old. 504: it is too new, as after a restore of etcd.
                let is_lost =
                    matches!(&error, WatchError::Api(error) if has_code(error, 410) || has_code(error, 504));
                self.state = match self.state {
                    State::Listed | State::Watching(..) if !is_lost => State::Listed,
                    _ => State::Unlisted,
                };
                self.has_failed = true;
                self.pulse.lock().is_broken = true;
                self.pulses.has_broken.store(true, Ordering::Relaxed);
                return Err(error);
            }
        }
    }

    async fn step(&mut self) -> Result<(), WatchError> {
        match &mut self.state {
            State::Unlisted => {
                self.ready.push_back(Event::Init);
                self.state = State::Listing(None);
                return Ok(());
            }
            State::Listing(token) => {
                let page =
                    ListParams { continue_token: token.take(), ..self.filter.clone().limit(PAGE_SIZE) };
                let list = within(PAGE_LIMIT, self.api.list(&page)).await??;
                self.ready.extend(list.items.into_iter().map(Event::InitApply));
                self.version = list.metadata.resource_version.unwrap_or_default();
                self.state = match list.metadata.continue_.filter(|token| !token.is_empty()) {
                    Some(token) => State::Listing(Some(token)),
                    None => {
                        self.ready.push_back(Event::InitDone);
                        State::Listed
                    }
                };
            }
            State::Listed => {
                let params = WatchParams {
                    label_selector: self.filter.label_selector.clone(),
                    field_selector: self.filter.field_selector.clone(),
                    timeout: Some(rand::random_range(WATCH_SECONDS)),
                    ..WatchParams::default()
                };
                let events = within(START_LIMIT, self.api.watch(&params, &self.version)).await??;
                self.state = State::Watching(events.boxed(), Instant::now());
                self.pulse.lock().is_broken = false;
            }
            State::Watching(events, started) => match within(SILENCE, events.next()).await?.transpose()? {
                Some(event) => self.take(event)?,
                // A broken connection may look like an end too, so only the next start is a sign of life.
                None => {
                    tokio::time::sleep_until(*started + SHORTEST_WATCH).await;
                    self.state = State::Listed;
                    return Ok(());
                }
            },
        }
        self.pulse.lock().last_heard = Instant::now();
        Ok(())
    }

    fn take(&mut self, event: WatchEvent<K>) -> Result<(), WatchError> {
        let (version, event) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                (object.resource_version(), Some(Event::Apply(object)))
            }
            WatchEvent::Deleted(object) => (object.resource_version(), Some(Event::Delete(object))),
            WatchEvent::Bookmark(bookmark) => (Some(bookmark.metadata.resource_version), None),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status.boxed()).into()),
        };
        if let Some(version) = version.filter(|version| !version.is_empty()) {
            self.version = version;
        }
        self.ready.extend(event);
        self.pauses = pauses();
        Ok(())
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, WatchError> {
    timeout(limit, work).await.map_err(|_| WatchError::Silent(limit))
}
