//! Making, listing and revoking tokens.

use std::sync::Arc;

use slipway_api::pb::{self, Role};
use slipway_core::schema::{Problem, above_zero};
use slipway_core::text::quote;
use slipway_core::{names, time};
use tonic::Code;

use crate::App;
use crate::access::{self, Caller};
use crate::error::{Error, Result};
use crate::page::Page;

pub async fn create(
    app: Arc<App>,
    caller: Caller,
    request: pb::CreateTokenRequest,
) -> Result<pb::CreateTokenResponse> {
    let mut problems = Vec::new();
    let mut check = |path: &str, verdict: Result<(), String>| {
        problems.extend(verdict.err().map(|m| Problem::new(path, m)))
    };
    check("name", names::object(&request.name));
    request.clusters.iter().for_each(|cluster| check("clusters", names::object(cluster)));
    match (request.role(), request.clusters.len()) {
        (Role::Unspecified, _) => check("role", Err("give one of the roles".into())),
        (Role::Agent, 0 | 2..) => {
            check("clusters", Err("an agent's token is for exactly one cluster".into()))
        }
        (Role::Reporter, 0) => check("clusters", Err("a reporter's token must name its clusters".into())),
        (Role::Deployer, 0) => check("clusters", Err("a deployer's token must name its clusters".into())),
        _ => {}
    }
    let lifetime =
        (!request.expires_in.is_empty()).then(|| time::parse_duration(&request.expires_in)).transpose();
    check("expiresIn", lifetime.clone().and_then(|lifetime| lifetime.as_ref().map_or(Ok(()), above_zero)));
    if !problems.is_empty() {
        return Err(Error::invalid(problems));
    }
    if !caller.spans(&request.clusters) {
        return Err(Error::new(
            Code::PermissionDenied,
            format!("the token {} can make tokens only for its own clusters", caller.name()),
        ));
    }

    let pb::CreateTokenRequest { name, role, clusters, .. } = request;
    let token =
        pb::Token { name, role, clusters, created_by: caller.name().to_owned(), ..Default::default() };
    // A token does not outlive the one that made it.
    let left = slipway_api::convert::time(caller.token.expires_at)
        .map(|end| time::elapsed(time::Timestamp::now(), end));
    let lifetime = lifetime.unwrap_or_default().into_iter().chain(left).min();
    let secret = access::new_secret();
    let created = app.store.create_token(&token, &access::hash(&secret), lifetime).await?;
    let created = created.ok_or_else(|| {
        Error::new(Code::AlreadyExists, format!("there is a token named {}; revoke it first", token.name))
    })?;
    tracing::info!(token = token.name, by = caller.name(), "a token was made");
    Ok(pb::CreateTokenResponse { token: Some(created), secret })
}

pub async fn list(
    app: Arc<App>,
    caller: Caller,
    request: pb::ListTokensRequest,
) -> Result<pb::ListTokensResponse> {
    let (tokens, next_page_token) =
        app.store.tokens(&caller.token.clusters, &Page::new(request.page_size, &request.page_token)?).await?;
    Ok(pb::ListTokensResponse { tokens, next_page_token })
}

pub async fn revoke(
    app: Arc<App>,
    caller: Caller,
    request: pb::RevokeTokenRequest,
) -> Result<pb::RevokeTokenResponse> {
    // Not repeated in the error, in case a secret was given in place of a name.
    names::object(&request.name)
        .map_err(|_| Error::field("name", "give the token's name, as `slipway token list` shows it"))?;
    if !app.store.revoke_token(&caller.token.clusters, &request.name).await? {
        return Err(Error::new(Code::NotFound, format!("there is no token named {}", quote(&request.name))));
    }
    tracing::info!(token = request.name, by = caller.name(), "a token was revoked");
    Ok(pb::RevokeTokenResponse {})
}
