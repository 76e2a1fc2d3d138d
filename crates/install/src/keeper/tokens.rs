//! The tokens of the agents and of the Job that applies the chart's specs.

use std::time::Duration;

use anyhow::{Context, anyhow};
use slipway_api::client::Client;
use slipway_api::json::word;
use slipway_api::pb::{self, Role};

use super::secrets::{Content, Secrets};

pub struct Issuer<'a> {
    /// An admin's.
    pub client: Client,
    pub secrets: &'a Secrets,
    pub cluster: &'a str,
    pub lifetime: Duration,
}

impl Issuer<'_> {
    /// The old token is left to expire, since pods get the new one only some time later.
    pub async fn keep(&self, secret: &str, role: Role) -> anyhow::Result<()> {
        let stored = self.secrets.read_own(secret).await?;
        if let Some(stored) = &stored
            && !stored.is_due()
            && self.is_valid(stored.subject()).await.context("cannot list the tokens")?
        {
            return Ok(());
        }
        let role_name = word("Role", role.into()).to_lowercase();
        let name = format!("chart-{role_name}-{}", hex::encode(rand::random::<[u8; 4]>()));
        let request = pb::CreateTokenRequest {
            name: name.clone(),
            role: role.into(),
            clusters: vec![self.cluster.to_owned()],
            expires_in: format!("{}s", self.lifetime.as_secs()),
        };
        let made = self.client.tokens().create_token(request).await;
        let made =
            made.map_err(|status| anyhow!("cannot make a token: {}", self.client.describe(&status)))?;
        let content = Content {
            data: vec![("token", made.into_inner().secret)],
            subject: name.clone(),
            lifetime: Some(self.lifetime),
        };
        let written = self.secrets.write(secret, stored, content).await;
        if written.is_err() {
            self.client.tokens().revoke_token(pb::RevokeTokenRequest { name }).await.ok();
        }
        written
    }

    /// A token that is not due may still have been revoked, or the server may have a new database.
    async fn is_valid(&self, name: &str) -> anyhow::Result<bool> {
        let mut page_token = String::new();
        loop {
            let page =
                self.client.tokens().list_tokens(pb::ListTokensRequest { page_size: 500, page_token }).await;
            let page = page.map_err(|status| anyhow!(self.client.describe(&status)))?.into_inner();
            if let Some(token) = page.tokens.iter().find(|token| token.name == name) {
                return Ok(token.revoked_at.is_none() && token.clusters == [self.cluster]);
            }
            if page.next_page_token.is_empty() {
                return Ok(false);
            }
            page_token = page.next_page_token;
        }
    }
}
