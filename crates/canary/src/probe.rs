//! `slipway probe`: answers with its node's name and with how the targets look from there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use futures::FutureExt;
use slipway_api::{http, tls};
use slipway_core::canary::{Report, TargetResult};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::Instant;

const MAX_BODY_BYTES: usize = 256 << 10;
/// Callers within this time share one round of tests, so that the pod cannot be used to flood its targets.
const REUSE: Duration = Duration::from_millis(100);

pub struct Options {
    pub listen: SocketAddr,
    pub node: String,
    pub dns: Vec<String>,
    pub tcp: Vec<String>,
    pub http: Vec<String>,
    pub timeout: Duration,
}

struct Probe {
    options: Options,
    client: Option<reqwest::Client>,
    last: Mutex<Option<(Instant, Report)>>,
}

pub async fn serve(options: Options, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    let listener = slipway_api::net::listen(options.listen)
        .await
        .with_context(|| format!("cannot listen on {}", options.listen))?;
    let client = || {
        let builder =
            reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
        // The system's certificates take a good part of the probe's memory.
        let is_plain = options.http.iter().all(|url| url.starts_with("http://"));
        if is_plain { builder.tls_certs_only([]) } else { builder }.build()
    };
    let limit = http::REQUEST_LIMIT.saturating_add(options.timeout);
    let probe = Probe {
        client: (!options.http.is_empty()).then(client).transpose()?,
        options,
        last: Mutex::default(),
    };
    let routes = Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .fallback(get(answer))
        .with_state(Arc::new(probe));
    tokio::select! {
        never = http::serve(tls::connections(listener), routes, limit) => match never {},
        () = shutdown => Ok(()),
    }
}

async fn answer(State(probe): State<Arc<Probe>>) -> Json<Report> {
    let mut last = probe.last.lock().await;
    if let Some((_, report)) = last.as_ref().filter(|(at, _)| at.elapsed() < REUSE) {
        return Json(report.clone());
    }
    let Options { dns, tcp, http, timeout, node, .. } = &probe.options;
    let failed = |error: std::io::Error| error.to_string();
    let dns = dns.iter().map(|name| {
        (
            format!("dns {name}"),
            tokio::net::lookup_host((name.as_str(), 0))
                .map(move |found| found.map(drop).map_err(failed))
                .boxed(),
        )
    });
    let tcp = tcp.iter().map(|address| {
        (
            format!("tcp {address}"),
            TcpStream::connect(address).map(move |stream| stream.map(drop).map_err(failed)).boxed(),
        )
    });
    let http = probe.client.iter().flat_map(|client| {
        http.iter()
            .map(|url| (format!("http {url}"), fetch(client.get(url)).map(|body| body.map(drop)).boxed()))
    });
    let tests: Vec<_> = dns.chain(tcp).chain(http).collect();
    let mut results = Vec::new();
    for (target, test) in tests {
        results.push(async move {
            let result = tokio::time::timeout(*timeout, test)
                .await
                .unwrap_or_else(|_| Err(format!("no answer within {}", slipway_core::time::show(*timeout))));
            TargetResult { target, error: result.err() }
        });
    }
    let report = Report { node: node.clone(), targets: futures::future::join_all(results).await };
    Json(last.insert((Instant::now(), report)).1.clone())
}

/// The start of the body of a reply with a status below 400.
pub(crate) async fn fetch(request: reqwest::RequestBuilder) -> Result<Vec<u8>, String> {
    let cause = |error: reqwest::Error| anyhow::Error::new(error.without_url()).root_cause().to_string();
    let mut response = request.send().await.map_err(cause)?;
    if response.status().as_u16() >= 400 {
        return Err(format!("HTTP {}", response.status().as_u16()));
    }
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Some(chunk) = response.chunk().await.map_err(cause)?
    {
        body.extend(chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::http::StatusCode;

    use super::*;

    #[tokio::test]
    async fn a_fetch_fails_on_an_error_status_and_stops_reading_a_body_without_end() {
        let chunks = || futures::stream::repeat_with(|| std::io::Result::Ok(vec![b'x'; 4096]));
        let routes = Router::new()
            .route("/endless", get(move || async move { Body::from_stream(chunks()) }))
            .fallback(StatusCode::SERVICE_UNAVAILABLE);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());

        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let ask = |path: &str| fetch(client.get(format!("http://{address}/{path}")));
        assert_eq!(ask("down").await, Err("HTTP 503".to_owned()));
        assert!(ask("endless").await.unwrap().len() < 4 * MAX_BODY_BYTES);
    }
}
