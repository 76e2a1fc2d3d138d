//! The keeper's Secrets. What it needs to know of one stands in its annotations.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ObjectMeta;
use kube::{Api, ResourceExt};
use slipway_agent::kubernetes::{Kube, explain};
use slipway_core::time::{Timestamp, after, rfc3339};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const KEEPER: &str = "slipway-keeper";
const RENEW_AT: &str = "slipway.dev/renew-at";
/// What it was made for. When that changes, it is made anew.
const SUBJECT: &str = "slipway.dev/subject";

pub struct Secrets(Api<Secret>);

pub struct Stored(Secret);

pub struct Content {
    pub data: Vec<(&'static str, String)>,
    pub subject: String,
    /// `None` for what never expires.
    pub lifetime: Option<Duration>,
}

impl Stored {
    pub fn text(&self, key: &str) -> Option<String> {
        String::from_utf8(self.0.data.as_ref()?.get(key)?.0.clone()).ok()
    }

    pub fn subject(&self) -> &str {
        self.0.annotations().get(SUBJECT).map_or("", String::as_str)
    }

    pub fn is_due(&self) -> bool {
        let renew_at = self.0.annotations().get(RENEW_AT).and_then(|text| text.parse::<Timestamp>().ok());
        renew_at.is_none_or(|time| time <= Timestamp::now())
    }
}

impl Secrets {
    pub fn new(kube: &Kube, namespace: &str) -> Secrets {
        Secrets(kube.namespaced(namespace))
    }

    pub async fn read(&self, name: &str) -> anyhow::Result<Option<Stored>> {
        let found = self.0.get_opt(name).await.map_err(explain);
        Ok(found.with_context(|| format!("cannot read the Secret {name}"))?.map(Stored))
    }

    /// Reads a Secret that may be replaced, and so fails on one that the keeper did not make.
    pub async fn read_own(&self, name: &str) -> anyhow::Result<Option<Stored>> {
        let stored = self.read(name).await?;
        if let Some(Stored(secret)) = &stored
            && secret.labels().get(MANAGED_BY).is_none_or(|by| by != KEEPER)
        {
            bail!("a Secret named {name} exists that the keeper did not make; give yours another name");
        }
        Ok(stored)
    }

    pub async fn make_once(&self, name: &str, data: Vec<(&'static str, String)>) -> anyhow::Result<()> {
        if self.read(name).await?.is_some() {
            return Ok(());
        }
        self.write(name, None, Content { data, subject: String::new(), lifetime: None }).await
    }

    /// Fails if the Secret is no longer as it was `before`, so two keepers never overwrite each other.
    pub async fn write(&self, name: &str, before: Option<Stored>, content: Content) -> anyhow::Result<()> {
        let metadata = ObjectMeta { name: Some(name.to_owned()), ..Default::default() };
        let mut secret = before.map_or(Secret { metadata, ..Default::default() }, |stored| stored.0);
        secret.labels_mut().insert(MANAGED_BY.to_owned(), KEEPER.to_owned());
        if let Some(lifetime) = content.lifetime {
            secret.annotations_mut().insert(SUBJECT.to_owned(), content.subject);
            secret
                .annotations_mut()
                .insert(RENEW_AT.to_owned(), rfc3339(after(Timestamp::now(), lifetime / 3 * 2)));
        }
        let data =
            content.data.into_iter().map(|(key, text)| (key.to_owned(), ByteString(text.into_bytes())));
        secret.data = Some(BTreeMap::from_iter(data));
        let written = match secret.resource_version() {
            Some(_) => self.0.replace(name, &Default::default(), &secret).await,
            None => self.0.create(&Default::default(), &secret).await,
        };
        written.map_err(explain).with_context(|| format!("cannot write the Secret {name}"))?;
        tracing::info!(secret = name, "a Secret was written");
        Ok(())
    }
}
