//! Makes the certificates, passwords and tokens of an installation, and renews them. They are made in the
//! cluster so that the chart renders the same every time. Every step may be repeated.

mod certificates;
mod secrets;
mod tokens;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::Patch;
use serde_json::json;
use slipway_agent::kubernetes::{Kube, explain};
use slipway_api::client::{self, Client};
use slipway_api::pb::Role;
use tokio::sync::watch;

use certificates::Authority;
use secrets::Secrets;

const PAUSE: Duration = Duration::from_secs(10);
/// During an install the server is about to come up, and the agents wait for their token.
const RETRY: Duration = Duration::from_secs(1);
const WEBHOOK: &str = "slipway";

/// Each Secret that is named here is made. One that is left out is somebody else's.
#[derive(Default)]
#[non_exhaustive]
pub struct Options {
    pub namespace: String,
    pub cluster: String,
    pub server: String,
    /// Of certificates and tokens. Each is renewed when two thirds of it have passed.
    pub lifetime: Duration,
    /// Where the admin token and the CA are written, for this process and for a CLI beside it.
    pub folder: PathBuf,
    /// The Secret that the admin token is read from.
    pub admin_secret: String,
    /// The Secret that the CA is read from.
    pub trust_secret: Option<String>,
    pub makes_admin_secret: bool,
    pub postgres_secret: Option<String>,
    pub postgres_host: String,
    pub server_secret: Option<String>,
    pub server_hosts: Vec<String>,
    pub webhook_secret: Option<String>,
    pub agent_secret: Option<String>,
    pub deployer_secret: Option<String>,
}

/// `ready` says whether the last round did all of its work.
pub async fn run(kube: Kube, options: Options, ready: watch::Sender<bool>) -> Infallible {
    let keeper = Keeper { secrets: Secrets::new(&kube, &options.namespace), kube, options };
    let mut logged = Vec::new();
    loop {
        // A step that fails does not keep the others from their turn.
        let results = [
            keeper.keep_passwords().await,
            keeper.keep_server_certificate().await,
            keeper.keep_webhook_certificate().await,
            keeper.keep_tokens().await,
        ];
        let problems: Vec<String> =
            results.iter().filter_map(|result| Some(format!("{:#}", result.as_ref().err()?))).collect();
        for problem in problems.iter().filter(|problem| !logged.contains(*problem)) {
            tracing::warn!("will keep trying: {problem}");
        }
        ready.send_replace(problems.is_empty());
        let pause = PAUSE.min(keeper.options.lifetime / 10).max(RETRY);
        tokio::time::sleep(if problems.is_empty() { pause } else { RETRY }).await;
        logged = problems;
    }
}

struct Keeper {
    kube: Kube,
    secrets: Secrets,
    options: Options,
}

fn random_text() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

impl Keeper {
    async fn keep_passwords(&self) -> anyhow::Result<()> {
        if self.options.makes_admin_secret {
            self.secrets.make_once(&self.options.admin_secret, vec![("token", random_text())]).await?;
        }
        if let Some(name) = &self.options.postgres_secret {
            let password = random_text();
            let url = format!("postgres://slipway:{password}@{}:5432/slipway", self.options.postgres_host);
            self.secrets.make_once(name, vec![("password", password), ("url", url)]).await?;
        }
        Ok(())
    }

    async fn keep_server_certificate(&self) -> anyhow::Result<()> {
        let Some(name) = &self.options.server_secret else { return Ok(()) };
        let authority = Authority::keep(&self.secrets).await?;
        authority
            .keep_certificate(&self.secrets, name, &self.options.server_hosts, self.options.lifetime)
            .await
    }

    /// The chart leaves `caBundle` out, so neither Helm nor a GitOps tool takes it away.
    async fn keep_webhook_certificate(&self) -> anyhow::Result<()> {
        let Some(name) = &self.options.webhook_secret else { return Ok(()) };
        let authority = Authority::keep(&self.secrets).await?;
        let host = format!("slipway-webhook.{}.svc", self.options.namespace);
        authority.keep_certificate(&self.secrets, name, &[host], self.options.lifetime).await?;

        let api = self.kube.global::<MutatingWebhookConfiguration>();
        let found = api.get(WEBHOOK).await.map_err(explain).context("cannot read the webhook")?;
        let bundle = Some(ByteString(authority.certificate.into_bytes()));
        let outdated =
            found.webhooks.iter().flatten().filter(|webhook| webhook.client_config.ca_bundle != bundle);
        let patches: Vec<_> = outdated
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
            .collect();
        if !patches.is_empty() {
            let patch = Patch::Strategic(json!({"webhooks": patches}));
            api.patch(WEBHOOK, &Default::default(), &patch)
                .await
                .map_err(explain)
                .context("cannot give the webhook its CA")?;
        }
        Ok(())
    }

    async fn keep_tokens(&self) -> anyhow::Result<()> {
        let mut connection = client::Options { server: self.options.server.clone(), ..Default::default() };
        connection.token_file = Some(self.copy_out(&self.options.admin_secret, "token").await?);
        if let Some(name) = &self.options.trust_secret {
            connection.ca_file = Some(self.copy_out(name, "ca.crt").await?);
        }
        let issuer = tokens::Issuer {
            client: Client::new(&connection)?,
            secrets: &self.secrets,
            cluster: &self.options.cluster,
            lifetime: self.options.lifetime,
        };
        for (name, role) in
            [(&self.options.agent_secret, Role::Agent), (&self.options.deployer_secret, Role::Deployer)]
        {
            if let Some(name) = name {
                issuer.keep(name, role).await?;
            }
        }
        Ok(())
    }

    /// Writes one key of a Secret to a file. The kubelet would take a minute to update a mounted Secret.
    async fn copy_out(&self, secret: &str, key: &str) -> anyhow::Result<PathBuf> {
        let stored = self.secrets.read(secret).await?;
        let text = stored
            .and_then(|stored| stored.text(key))
            .with_context(|| format!("there is no {key} in a Secret {secret}"))?;
        let path = self.options.folder.join(key);
        if tokio::fs::read_to_string(&path).await.ok().as_ref() != Some(&text) {
            tokio::fs::write(&path, text)
                .await
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(path)
    }
}
