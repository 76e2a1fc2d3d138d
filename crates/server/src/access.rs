//! Who is calling, and what they may do.

use std::sync::Arc;
use std::time::Duration;

use sha2::Digest;
use slipway_api::json::word;
use slipway_api::pb::{self, Role};
use slipway_core::names;
use slipway_core::spec::DEFAULT_CLUSTER;
use slipway_core::time::{Timestamp, elapsed};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use crate::App;
use crate::error::{Error, Result};

pub const MIN_SECRET_LEN: usize = 16;
/// An open stream's token is looked up this often, in case the notice of its revocation was lost.
const RECHECK: Duration = Duration::from_secs(30);

pub const READERS: &[Role] = &[Role::Admin, Role::Viewer, Role::Reporter, Role::Deployer];
/// Those who may have checks run.
pub const PIPELINES: &[Role] = &[Role::Admin, Role::Reporter, Role::Deployer];
pub const DECIDERS: &[Role] = &[Role::Admin, Role::Reporter];
pub const SPEC_WRITERS: &[Role] = &[Role::Admin, Role::Deployer];
pub const ADMINS: &[Role] = &[Role::Admin];
pub const AGENTS: &[Role] = &[Role::Agent];

/// Secrets are long and random, so a fast hash is enough.
pub fn hash(secret: &str) -> Vec<u8> {
    sha2::Sha256::digest(secret).to_vec()
}

pub fn new_secret() -> String {
    format!("slw_{}", hex::encode(rand::random::<[u8; 32]>()))
}

#[derive(Clone)]
pub struct TokenHash(pub Vec<u8>);

#[derive(Clone)]
pub struct Caller {
    pub token: pb::Token,
    /// The span of this call.
    pub traceparent: String,
    /// `None` on a server that checks no tokens.
    hash: Option<Vec<u8>>,
}

impl Caller {
    /// The caller of an RPC. Only the console can put a `TokenHash` in a request; nothing on the wire does.
    pub async fn of_request(
        app: &App,
        metadata: &MetadataMap,
        signed_in: Option<&TokenHash>,
    ) -> Result<Caller> {
        if !app.checks_tokens {
            return Ok(Caller::anonymous());
        }
        if let Some(hash) = signed_in {
            return Caller::of_token(app, hash.clone()).await;
        }
        let header = metadata
            .get("authorization")
            .and_then(|value| value.to_str().ok())
            .and_then(|text| text.split_once(' '));
        let Some((_, secret)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            return Err(Error::new(
                Code::Unauthenticated,
                "a token is needed; give --token-file, or the header `authorization: Bearer TOKEN`",
            ));
        };
        Caller::of_token(app, TokenHash(hash(secret.trim()))).await
    }

    pub async fn of_token(app: &App, TokenHash(hash): TokenHash) -> Result<Caller> {
        Ok(Caller { token: valid_token(app, &hash).await?, hash: Some(hash), traceparent: String::new() })
    }

    /// Anyone, on a server that checks no tokens.
    pub fn anonymous() -> Caller {
        let token = pb::Token { name: "anonymous".into(), role: Role::Admin.into(), ..Default::default() };
        Caller { token, hash: None, traceparent: String::new() }
    }

    pub fn token_hash(&self) -> Option<TokenHash> {
        self.hash.clone().map(TokenHash)
    }

    pub fn name(&self) -> &str {
        &self.token.name
    }

    pub fn require(&self, allowed: &[Role]) -> Result<()> {
        if self.hash.is_none() || allowed.contains(&self.token.role()) {
            return Ok(());
        }
        let show = |role: i32| word("Role", role).to_lowercase();
        let needed = allowed.iter().map(|&role| show(role.into())).collect::<Vec<_>>().join(" or ");
        let message = format!(
            "this needs the role {needed}, and the token {} has the role {}",
            self.name(),
            show(self.token.role)
        );
        Err(Error::new(Code::PermissionDenied, message))
    }

    /// Whether all of `clusters` lie within the caller's. An empty list means every cluster.
    pub fn spans(&self, clusters: &[String]) -> bool {
        self.token.clusters.is_empty()
            || (!clusters.is_empty() && clusters.iter().all(|c| self.token.clusters.contains(c)))
    }

    /// The cluster that a request names, if the caller may reach it.
    pub fn cluster(&self, named: &str) -> Result<String> {
        let cluster = if named.is_empty() { DEFAULT_CLUSTER } else { named }.to_owned();
        names::object(&cluster).map_err(|message| Error::field("cluster", message))?;
        if !self.spans(std::slice::from_ref(&cluster)) {
            return Err(Error::new(
                Code::PermissionDenied,
                format!("the token {} is not for the cluster {cluster}", self.name()),
            ));
        }
        Ok(cluster)
    }

    /// Resolves when this caller's stream must end: at revocation, expiry or shutdown.
    pub async fn dismissal(self, app: Arc<App>) -> Status {
        let lapse = async {
            let Some(hash) = &self.hash else { return std::future::pending().await };
            let mut revocations = app.hub.revocations.subscribe();
            loop {
                match valid_token(&app, hash).await {
                    Err(Error(status)) if status.code() == Code::Unauthenticated => return status,
                    _ => {}
                }
                let left = slipway_api::convert::time(self.token.expires_at)
                    .map(|end| elapsed(Timestamp::now(), end));
                if left == Some(Duration::ZERO) {
                    return Status::unauthenticated(format!("the token {} has expired", self.name()));
                }
                tokio::time::timeout(left.map_or(RECHECK, |left| left.min(RECHECK)), revocations.changed())
                    .await
                    .ok();
            }
        };
        tokio::select! {
            status = lapse => status,
            () = app.shutdown.cancelled() => Status::unavailable("this replica is shutting down"),
        }
    }
}

async fn valid_token(app: &App, hash: &[u8]) -> Result<pb::Token> {
    let problem = match crate::store::timely(app.store.token(hash)).await? {
        None => "the token is not known to this server".to_owned(),
        Some(token) if token.revoked_at.is_some() => format!("the token {} has been revoked", token.name),
        Some(token)
            if slipway_api::convert::time(token.expires_at).is_some_and(|end| end <= Timestamp::now()) =>
        {
            format!("the token {} has expired", token.name)
        }
        Some(token) => return Ok(token),
    };
    Err(Error::new(Code::Unauthenticated, problem))
}
