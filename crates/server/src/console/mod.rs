//! The web console. Its pages are rendered here, and whatever they show or change goes through the RPCs'
//! own entry points, so that roles and cluster scope hold as they do for any client.

mod answers;
mod approvals;
mod capacity;
mod changes;
mod chart;
mod cost;
mod decisions;
mod failure;
mod fleet;
mod frame;
mod guards;
pub mod links;
mod notices;
mod options;
mod review;
mod revisions;
mod session;
mod wording;

pub use options::{ConsoleOptions, parse_console_url};

use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::{MethodRouter, get, post};
use slipway_api::tls::{self, TlsAcceptor};
use slipway_api::{http, net};
use tokio_util::task::AbortOnDropHandle;
use tower_http::CompressionLevel;
use tower_http::compression::CompressionLayer;

use crate::App;
use crate::rpc::Services;

/// The longest reason, percent-encoded, and room for the other fields.
const MAX_FORM_BYTES: usize = 64 << 10;

/// What every page shares.
struct Console {
    app: Arc<App>,
    answers: answers::Cache,
    /// The host in `--console-url`.
    public_host: Option<String>,
}

impl Console {
    fn services(&self) -> Services {
        Services(self.app.clone())
    }
}

/// Returns only if the console cannot be served.
pub async fn serve(app: &Arc<App>, options: &ConsoleOptions, acceptor: Option<TlsAcceptor>) -> anyhow::Error {
    let Some(address) = options.listen else { return std::future::pending().await };
    let listener = match net::listen(address)
        .await
        .with_context(|| format!("--console-listen: cannot listen on {address}"))
    {
        Ok(listener) => listener,
        Err(error) => return error,
    };
    tracing::info!(%address, tls = acceptor.is_some(), "serving the console");
    let routes = routes(Arc::new(Console {
        app: app.clone(),
        answers: answers::Cache::default(),
        public_host: options.url.as_ref().and_then(|url| url.host_str()).map(str::to_owned),
    }));
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        match acceptor {
            Some(acceptor) => {
                http::serve(tls::secured(listener, acceptor), routes, http::REQUEST_LIMIT).await
            }
            None => http::serve(tls::connections(listener), routes, http::REQUEST_LIMIT).await,
        }
    }));
    let Err(error) = task.await;
    anyhow!("the console stopped: {error}")
}

fn routes(console: Arc<Console>) -> Router {
    Router::new()
        .route("/", get(fleet::page))
        .route("/approvals", get(approvals::page))
        .route("/verdicts", post(approvals::decide))
        .route("/revisions", get(revisions::list))
        .route("/revision", get(revisions::page))
        .route("/capacity", get(capacity::page))
        .route("/node", get(capacity::node))
        .route("/cost", get(cost::page))
        .route("/decisions", get(decisions::page))
        .route("/changes", get(changes::page))
        .route("/sign-in", get(session::form).post(session::sign_in))
        .route("/sign-out", post(session::sign_out))
        .route("/console.css", asset("text/css; charset=utf-8", include_str!("../../assets/console.css")))
        .route(
            "/console.js",
            asset("text/javascript; charset=utf-8", include_str!("../../assets/console.js")),
        )
        .route("/icon.svg", asset("image/svg+xml", include_str!("../../assets/icon.svg")))
        .fallback(failure::no_such_page)
        .method_not_allowed_fallback(failure::no_such_page)
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .layer(guards::cross_site_layer())
        .layer(from_fn_with_state(console.clone(), guards::refuse_foreign_hosts))
        .layer(map_response(guards::add_headers))
        .layer(CompressionLayer::new().quality(CompressionLevel::Fastest))
        .with_state(console)
}

fn asset(content_type: &'static str, body: &'static str) -> MethodRouter<Arc<Console>> {
    get(move || async move { ([(CONTENT_TYPE, content_type)], body) })
}
