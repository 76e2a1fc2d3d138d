//! The `http` and `prometheus` checks.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response};
use slipway_agent::kubernetes::explain;
use slipway_core::gate::attempt::{Outcome, judge_query};
use slipway_core::gate::template::{Escape, fill, fill_url};
use slipway_core::spec::{HttpCheck, PrometheusCheck, SecretRef};
use slipway_core::text::quote;

use super::{Attempt, Checker, cause};

const MAX_BODY_BYTES: usize = 1 << 20;

/// One client for each set of trusted certificates.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<Option<String>, Client>>);

impl Clients {
    fn trusting(&self, ca: &Option<String>) -> Result<Client, String> {
        let mut clients = self.0.lock();
        if let Some(client) = clients.get(ca) {
            return Ok(client.clone());
        }
        // A redirect is the answer, and is not followed: it would carry the secret headers elsewhere.
        let mut builder = Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent("slipway")
            .pool_max_idle_per_host(0);
        if let Some(pem) = ca {
            builder = builder.tls_certs_only(
                Certificate::from_pem_bundle(pem.as_bytes())
                    .map_err(|error| format!("ca: {}", cause(&error)))?,
            );
        }
        let client = builder.build().map_err(|error| cause(&error))?;
        if clients.len() >= 100 {
            clients.clear();
        }
        Ok(clients.entry(ca.clone()).or_insert(client).clone())
    }
}

fn failed(error: reqwest::Error) -> String {
    cause(&error.without_url())
}

/// Reads the first MiB, or less once `is_enough`: a body may be a stream that never ends.
async fn read_body(mut response: Response, is_enough: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && !is_enough(&body)
        && let Some(chunk) = response.chunk().await.map_err(failed)?
    {
        body.extend(chunk);
    }
    Ok(body)
}

impl Checker {
    async fn send(
        &self,
        request: RequestBuilder,
        secret: Option<&SecretRef>,
        attempt: &Attempt<'_>,
    ) -> Result<Response, String> {
        let mut headers = HeaderMap::new();
        if let Some(SecretRef { name }) = secret {
            let secret = self.agent.kube.namespaced::<Secret>(&self.agent.namespace).get(name).await;
            let secret =
                secret.map_err(|error| format!("cannot read the Secret {name}: {:#}", explain(error)))?;
            for (key, bytes) in secret.data.unwrap_or_default() {
                let header =
                    HeaderName::try_from(&key).ok().zip(HeaderValue::from_bytes(bytes.0.trim_ascii()).ok());
                let (key, mut value) = header
                    .ok_or_else(|| format!("the key {key} of the Secret {name} does not hold a header"))?;
                value.set_sensitive(true);
                headers.insert(key, value);
            }
        }
        request.header("traceparent", attempt.trace.to_string()).headers(headers).send().await.map_err(failed)
    }

    pub(super) async fn http(&self, check: &HttpCheck, attempt: &Attempt<'_>) -> Result<Outcome, String> {
        let method =
            Method::from_bytes(check.method.as_str().as_bytes()).map_err(|error| error.to_string())?;
        let mut request =
            self.clients.trusting(&check.ca)?.request(method, fill_url(&check.url, attempt.revision)?);
        for (name, value) in &check.headers {
            request = request.header(name, value);
        }
        if let Some(body) = &check.body {
            request = request.body(fill(body, attempt.revision, Escape::Json));
        }
        let response = self.send(request, check.headers_from_secret.as_ref(), attempt).await?;
        let status = response.status();
        let is_expected = if check.expect_status.is_empty() {
            status.is_success()
        } else {
            check.expect_status.contains(&status.as_u16().into())
        };
        let saw = format!("HTTP {}", status.as_u16());
        if is_expected && let Some(text) = &check.expect_body {
            let has_text = |body: &[u8]| String::from_utf8_lossy(body).contains(text);
            if !has_text(&read_body(response, has_text).await?) {
                // The body is never repeated: it could echo a secret header.
                return Ok(Outcome::of(false, format!("{saw}, without {} in the body", quote(text))));
            }
        }
        Ok(Outcome::of(is_expected, saw))
    }

    pub(super) async fn prometheus(
        &self,
        check: &PrometheusCheck,
        attempt: &Attempt<'_>,
    ) -> Result<Outcome, String> {
        let mut url = reqwest::Url::parse(&fill_url(&check.url, attempt.revision)?)
            .map_err(|error| error.to_string())?;
        url.set_path(&format!("{}/api/v1/query", url.path().trim_end_matches('/')));
        let request = self
            .clients
            .trusting(&check.ca)?
            .get(url)
            .query(&[("query", fill(&check.query, attempt.revision, Escape::Query))]);
        let response = self.send(request, check.headers_from_secret.as_ref(), attempt).await?;
        let status = response.status();
        // Any other status is a proxy's, whose words could echo a secret header.
        if !matches!(status.as_u16(), 200 | 400 | 422 | 503) {
            return Err(format!("HTTP {}", status.as_u16()));
        }
        let reply = serde_json::from_slice(&read_body(response, |_| false).await?)
            .map_err(|_| format!("HTTP {}, and the reply is no JSON of at most 1 MiB", status.as_u16()))?;
        Ok(judge_query(&reply, check.condition.parse()?))
    }
}
