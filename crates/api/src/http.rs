//! Serves plain HTTP with deadlines, of which axum's own server has none.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures::{Stream, StreamExt};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tower::ServiceExt;

/// For a request's head, or for the next request. Go's clients give up an idle connection after 90s,
/// and a POST that they send on one that is being closed fails.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// Enough for any handler that does not wait on purpose.
pub const REQUEST_LIMIT: Duration = Duration::from_secs(30);

/// `limit` covers a request's body and its handler.
pub async fn serve<Io>(connections: impl Stream<Item = Io>, routes: Router, limit: Duration) -> Infallible
where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let mut connections = pin!(connections.fuse());
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            Some(io) = connections.next() => {
                open.spawn(serve_connection(io, routes.clone(), IDLE_LIMIT, limit));
            }
            Some(_) = open.join_next() => {}
            else => return std::future::pending().await,
        }
    }
}

async fn serve_connection(
    io: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    idle_limit: Duration,
    limit: Duration,
) {
    let service = hyper::service::service_fn(move |request| {
        let answer = tokio::time::timeout(limit, routes.clone().oneshot(request));
        async { answer.await.unwrap_or_else(|_| Ok(StatusCode::REQUEST_TIMEOUT.into_response())) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle_limit);
    if let Err(error) = builder.serve_connection(TokioIo::new(io), service).await {
        tracing::debug!("an HTTP connection has ended: {error}");
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// All that a client gets until the server hangs up.
    async fn answer_to(request: &str) -> String {
        let (mut client, server) = tokio::io::duplex(1024);
        let routes = Router::new().fallback(|body: String| async { body });
        client.write_all(request.as_bytes()).await.unwrap();
        let limit = Duration::from_millis(200);
        tokio::spawn(serve_connection(server, routes, limit, limit));
        let mut answer = String::new();
        tokio::time::timeout(REQUEST_LIMIT, client.read_to_string(&mut answer)).await.unwrap().unwrap();
        answer
    }

    #[tokio::test]
    async fn a_client_that_falls_silent_anywhere_is_hung_up_on() {
        assert_eq!(answer_to("").await, "");
        assert_eq!(answer_to("POST / HTTP/1.1\r\nHost").await, "");
        let head = "POST / HTTP/1.1\r\nContent-Length: 4\r\n\r\n";
        assert!(answer_to(&format!("{head}ha")).await.starts_with("HTTP/1.1 408"));
        assert!(answer_to(&format!("{head}full")).await.ends_with("full"));
    }
}
