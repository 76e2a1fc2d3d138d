//! Sends each Notifier's messages in order, and those of different Notifiers side by side.

use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Certificate, Client, Response, Url};
use slipway_core::notify::{Answer, Event};
use slipway_core::spec::{NotifierFormat, NotifierSpec};
use slipway_core::text::{printable, shorten};
use slipway_core::time::Timestamp;

use super::Delivery;
use crate::console::links;
use crate::error::Result;
use crate::store::{Claim, Letter, Store, timely};

const POLL: Duration = Duration::from_millis(500);
const MAX_IN_FLIGHT: usize = 256;
const SEND_LIMIT: Duration = Duration::from_secs(10);
/// Slack takes one message a second.
const SLACK_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(store: &Store, delivery: &Delivery) {
    let mut in_flight = FuturesUnordered::new();
    loop {
        // The deliveries go on meanwhile, or one could keep a connection that this call waits for.
        let mut claiming = std::pin::pin!(timely(store.claim_receivers(MAX_IN_FLIGHT - in_flight.len())));
        let claims = loop {
            tokio::select! {
                claims = &mut claiming => break claims.unwrap_or_default(),
                Some(()) = in_flight.next() => {}
            }
        };
        in_flight.extend(claims.into_iter().map(|claim| async move {
            if let Err(error) = deliver(store, &claim, delivery).await {
                tracing::debug!(notifier = claim.name, "a delivery is put off: {error}");
            }
        }));
        tokio::select! {
            () = tokio::time::sleep(POLL) => {}
            Some(()) = in_flight.next() => {}
        }
    }
}

async fn deliver(store: &Store, claim: &Claim, delivery: &Delivery) -> Result<()> {
    let Some(letter) = timely(store.oldest_letter(claim)).await? else {
        return timely(store.end_claim(claim, 0, "", Duration::ZERO)).await;
    };
    let spec = claim.spec();
    let sent = match spec.as_ref().zip(letter.event.as_ref()) {
        Some((spec, event)) => send(spec, event, delivery).await,
        None => Err("a later version of the server wrote it or its message".to_owned()),
    };
    let answer = match sent {
        Ok(response) => {
            let retry_after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            Answer::of_status(response.status().as_u16(), retry_after, claim.failures(), Timestamp::now())
        }
        Err(why) => Answer::unreachable(shorten(&printable(&why), 300), claim.failures()),
    };
    let is_slack = spec.is_some_and(|spec| spec.format == NotifierFormat::Slack);
    timely(settle(store, claim, &letter, answer, if is_slack { SLACK_PAUSE } else { Duration::ZERO })).await
}

async fn settle(store: &Store, claim: &Claim, letter: &Letter, answer: Answer, pace: Duration) -> Result<()> {
    let Claim { cluster, name, .. } = claim;
    match answer {
        Answer::Failed { why, pause, failures } => {
            if claim.failures() == 0 {
                tracing::warn!(cluster, notifier = name, "cannot deliver, and will keep trying: {why}");
            }
            store.end_claim(claim, failures, &why, pause).await
        }
        Answer::Dropped(why) => {
            tracing::warn!(cluster, notifier = name, "a message is given up: {why}");
            store.finish_letter(claim, letter, Some(&why), pace).await
        }
        _ => store.finish_letter(claim, letter, None, pace).await,
    }
}

/// No error repeats any part of the file, which is a secret.
async fn url_of(spec: &NotifierSpec, secrets_dir: Option<&Path>) -> Result<Url, String> {
    let Some(name) = &spec.url_from_secret else {
        return spec
            .url
            .as_deref()
            .unwrap_or_default()
            .parse()
            .map_err(|_| "its url is not valid".to_owned());
    };
    let folder = secrets_dir.ok_or("it has urlFromSecret, and the server has no --secrets-dir")?;
    let text = tokio::fs::read_to_string(folder.join(name)).await;
    let text = text.map_err(|error| format!("the server cannot read the secret {name}: {error}"))?;
    match Url::parse(text.trim_start_matches('\u{feff}').trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) | Err(_) => Err(format!("the secret {name} must hold one http:// or https:// URL")),
    }
}

/// A redirect is not followed and the reply's body is not read, so a Notifier cannot be used to fetch anything.
async fn send(spec: &NotifierSpec, event: &Event, delivery: &Delivery) -> Result<Response, String> {
    let url = url_of(spec, delivery.secrets_dir.as_deref()).await?;
    let mut builder = Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent("slipway")
        .timeout(SEND_LIMIT);
    if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    } else if let Some(pem) = &spec.ca {
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes()).map_err(describe)?);
    }
    let mut event = event.clone();
    if let Some(console) = &delivery.console_url {
        event.data.url = console.origin().ascii_serialization() + &links::of_event(&event);
    }
    let payload = event.payload(spec.format);
    let request = builder.build().map_err(describe)?.post(url).header(CONTENT_TYPE, payload.content_type);
    request.body(payload.body.to_string()).send().await.map_err(describe)
}

/// The innermost cause, since the outer ones repeat the URL.
fn describe(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("no answer within {}s", SEND_LIMIT.as_secs());
    }
    anyhow::Error::new(error.without_url()).root_cause().to_string()
}
