//! Signing in and out. The cookie holds a session's secret and never the token, so it is of no use to the API.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Form;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::CookieJar;
use axum_extra::extract::cookie::{Cookie, SameSite};
use serde::Deserialize;
use slipway_api::convert::time;
use slipway_core::time::{Timestamp, elapsed};
use tonic::{Code, Request};

use super::failure::{Failure, Result, render};
use super::frame::Frame;
use super::wording::sentence;
use super::{Console, links};
use crate::access::{self, Caller, READERS, TokenHash};
use crate::error::{self, Error};
use crate::rpc::Services;
use crate::store::timely;

/// The prefix keeps other hosts of the domain from setting it.
const COOKIE: &str = "__Host-slipway";
const LONGEST_SESSION: Duration = Duration::from_secs(7 * 24 * 3600);

/// Someone who has signed in, or anyone if the server checks no tokens.
#[derive(Clone)]
pub struct Visitor {
    pub caller: Caller,
    pub console: Arc<Console>,
}

impl Visitor {
    pub fn services(&self) -> Services {
        self.console.services()
    }

    /// A request in the name of the visitor's token.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(hash) = self.caller.token_hash() {
            request.extensions_mut().insert(hash);
        }
        request
    }

    async fn of(console: &Arc<Console>, cookies: &CookieJar) -> error::Result<Visitor> {
        let app = &console.app;
        if !app.checks_tokens {
            return Ok(Visitor { caller: Caller::anonymous(), console: console.clone() });
        }
        let signed_out = || Error::new(Code::Unauthenticated, "the session has ended");
        let secret = cookies.get(COOKIE).ok_or_else(signed_out)?.value();
        let token =
            timely(app.store.token_of_session(&access::hash(secret))).await?.ok_or_else(signed_out)?;
        Ok(Visitor { caller: Caller::of_token(app, TokenHash(token)).await?, console: console.clone() })
    }
}

impl FromRequestParts<Arc<Console>> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        console: &Arc<Console>,
    ) -> std::result::Result<Visitor, Response> {
        match Visitor::of(console, &CookieJar::from_headers(&parts.headers)).await {
            Ok(visitor) => Ok(visitor),
            Err(Error(status)) if status.code() == Code::Unauthenticated && parts.method != Method::POST => {
                let here = parts.uri.path_and_query().map_or("", |address| address.as_str());
                Err(Redirect::to(&links::to("/sign-in", &[("next", here)])).into_response())
            }
            Err(error) => Err(Failure::from(error).into_response()),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SignIn {
    token: String,
    next: String,
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage {
    frame: Frame,
    next: String,
    problem: String,
}

fn sign_in_page(next: &str, problem: String) -> Response {
    render(&SignInPage { frame: Frame::bare("Sign in"), next: links::within_console(next), problem })
}

pub async fn form(State(console): State<Arc<Console>>, Query(query): Query<SignIn>) -> Response {
    if !console.app.checks_tokens {
        return Redirect::to(&links::within_console(&query.next)).into_response();
    }
    sign_in_page(&query.next, String::new())
}

pub async fn sign_in(
    State(console): State<Arc<Console>>,
    cookies: CookieJar,
    Form(form): Form<SignIn>,
) -> Result {
    match open_session(&console, form.token.trim_start_matches('\u{feff}').trim()).await {
        Ok(cookie) => {
            Ok((cookies.add(cookie), Redirect::to(&links::within_console(&form.next))).into_response())
        }
        Err(Error(status)) if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) => {
            Ok((StatusCode::UNAUTHORIZED, sign_in_page(&form.next, sentence(status.message())))
                .into_response())
        }
        Err(error) => Err(error.into()),
    }
}

/// The cookie ends when the token expires. A revocation ends it too, since each request looks the token up.
async fn open_session(console: &Console, token: &str) -> error::Result<Cookie<'static>> {
    let token_hash = access::hash(token);
    let caller = Caller::of_token(&console.app, TokenHash(token_hash.clone())).await?;
    caller.require(READERS)?;
    let left = time(caller.token.expires_at).map_or(LONGEST_SESSION, |end| elapsed(Timestamp::now(), end));
    let (secret, lifetime) = (access::new_secret(), left.min(LONGEST_SESSION));
    timely(console.app.store.open_session(&access::hash(&secret), &token_hash, lifetime)).await?;
    Ok(cookie(secret, lifetime))
}

fn cookie(secret: String, lifetime: Duration) -> Cookie<'static> {
    // `Strict` would sign out whoever follows a notification's link.
    let cookie =
        Cookie::build((COOKIE, secret)).path("/").secure(true).http_only(true).same_site(SameSite::Lax);
    cookie.max_age(lifetime.try_into().unwrap_or_default()).build()
}

pub async fn sign_out(State(console): State<Arc<Console>>, cookies: CookieJar) -> Result {
    if let Some(session) = cookies.get(COOKIE) {
        timely(console.app.store.close_session(&access::hash(session.value()))).await?;
    }
    Ok((cookies.add(cookie(String::new(), Duration::ZERO)), Redirect::to("/sign-in")).into_response())
}
