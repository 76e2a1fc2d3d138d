//! What keeps other sites from reading the console, or acting through it.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tonic::Status;
use tower_http::csrf::{CsrfLayer, ProtectionError};

use super::Console;
use super::failure::Failure;

/// No inline script or style, and nothing from another origin.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub async fn add_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // Under `no-referrer` a browser would hide the origin of the console's own forms too.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Refuses a write that the browser says is from another origin.
pub fn cross_site_layer() -> CsrfLayer<fn(ProtectionError) -> Response> {
    fn refuse(_: ProtectionError) -> Response {
        let why = "this request came from another site, so nothing was changed";
        Failure::from(Status::permission_denied(why))
            .advising("Open the console itself, and do it there.")
            .into_response()
    }
    CsrfLayer::new().with_rejection_response(refuse as fn(ProtectionError) -> Response)
}

/// Without tokens there is no cookie to miss, so a site could point its own name at the console's address
/// and be its origin.
pub async fn refuse_foreign_hosts(
    State(console): State<Arc<Console>>,
    request: Request,
    next: Next,
) -> Response {
    let host =
        request.headers().get(header::HOST).and_then(|value| Authority::try_from(value.as_bytes()).ok());
    let is_own = |host: &str| {
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || console.public_host.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(host))
    };
    if console.app.checks_tokens || host.is_some_and(|host| is_own(host.host())) {
        return next.run(request).await;
    }
    let failure = Failure::from(Status::permission_denied(
        "a server with --insecure does not answer to this host name",
    ));
    failure
        .advising("Use localhost or its IP address, or give the server this name in --console-url.")
        .into_response()
}
