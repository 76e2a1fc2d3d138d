//! What stands between the parts in a fault run: a load balancer, and a proxy for the API server.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::host::{Task, block_on};
use crate::kubernetes::Api;

/// Hands each connection to any backend that accepts it, as a Service does.
pub struct Balancer {
    cuts: watch::Sender<()>,
    _task: Task,
}

impl Balancer {
    pub fn start(address: &str, backends: Vec<String>) -> Balancer {
        let listener = block_on(TcpListener::bind(address)).unwrap();
        let (cuts, mut cut) = watch::channel(());
        let _task = Task::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok((client, _)) = listener.accept() => drop(connections.spawn(connect(client, backends.clone()))),
                    Ok(()) = cut.changed() => connections.abort_all(),
                    Some(_) = connections.join_next() => {}
                }
            }
        });
        Balancer { cuts, _task }
    }

    pub fn cut(&self) {
        self.cuts.send_replace(());
    }
}

async fn connect(mut client: TcpStream, mut backends: Vec<String>) {
    backends.shuffle(&mut rand::rng());
    for backend in backends {
        if let Ok(mut backend) = TcpStream::connect(backend).await {
            for stream in [&client, &backend] {
                stream.set_nodelay(true).ok();
            }
            tokio::io::copy_bidirectional(&mut client, &mut backend).await.ok();
            return;
        }
    }
}

const EXPIRED: &str = r#"{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure","message":"too old resource version","reason":"Expired","code":410}}"#;

/// Passes calls to the API server with their caller's token, and can end every watch as expired,
/// let the watches of one resource fall silent, fail some calls, or keep evictions waiting.
pub struct WatchProxy {
    pub url: String,
    shared: Arc<Shared>,
    _task: Task,
}

struct Shared {
    api: Api,
    expiries: watch::Sender<()>,
    /// The end of the path whose watches deliver nothing.
    muted: Mutex<Option<String>>,
    /// A text in the URL of the calls that fail.
    failing: Mutex<Option<String>>,
    /// Each eviction that waits has a receiver.
    holds_evictions: watch::Sender<bool>,
}

impl WatchProxy {
    pub fn start(api: &Api) -> WatchProxy {
        let shared = Arc::new(Shared {
            api: api.clone(),
            expiries: watch::Sender::new(()),
            muted: Mutex::default(),
            failing: Mutex::default(),
            holds_evictions: watch::Sender::new(false),
        });
        let (_task, url) = Task::serve(axum::Router::new().fallback(forward).with_state(shared.clone()));
        WatchProxy { url, shared, _task }
    }

    pub fn expire(&self) {
        self.shared.expiries.send_replace(());
    }

    /// Lists of the resource still work.
    pub fn mute(&self, resource: &str) {
        *self.shared.muted.lock() = Some(format!("/{resource}"));
    }

    pub fn fail_calls_with(&self, text: &str) {
        *self.shared.failing.lock() = Some(text.to_owned());
    }

    pub fn hold_evictions(&self, holds: bool) {
        self.shared.holds_evictions.send_replace(holds);
    }

    pub fn held_evictions(&self) -> usize {
        self.shared.holds_evictions.receiver_count()
    }
}

async fn forward(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Response {
    if shared.failing.lock().as_ref().is_some_and(|text| uri.to_string().contains(text)) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    if uri.path().ends_with("/eviction") {
        shared.holds_evictions.subscribe().wait_for(|holds| !holds).await.unwrap();
    }
    let (api, expiry) = (&shared.api, shared.expiries.subscribe());
    headers.remove("host");
    let Ok(response) =
        api.http.request(method, format!("{}{uri}", api.url)).headers(headers).body(body).send().await
    else {
        return StatusCode::BAD_GATEWAY.into_response();
    };
    let (status, is_watch) =
        (response.status(), uri.query().is_some_and(|query| query.contains("watch=true")));
    // The error goes between two events, never into one.
    let next = move |state: Option<(reqwest::Response, watch::Receiver<()>, bool)>| async move {
        let Some((mut response, mut expiry, is_between)) = state else { return Ok(None) };
        tokio::select! {
            chunk = response.chunk() => chunk.map(|chunk| {
                chunk.map(|chunk| (chunk.clone(), Some((response, expiry, chunk.ends_with(b"\n")))))
            }),
            _ = expiry.changed(), if is_watch && is_between => Ok(Some((format!("{EXPIRED}\n").into(), None))),
        }
    };
    let is_heard = move |_: &Bytes| {
        let is_muted = is_watch && shared.muted.lock().as_ref().is_some_and(|end| uri.path().ends_with(end));
        std::future::ready(!is_muted)
    };
    let chunks = futures::stream::try_unfold(Some((response, expiry, true)), next).try_filter(is_heard);
    (status, Body::from_stream(chunks)).into_response()
}
