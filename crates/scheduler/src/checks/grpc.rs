//! The `grpc` check: the standard health protocol.

use slipway_core::gate::attempt::Outcome;
use slipway_core::gate::template::fill_url;
use slipway_core::spec::GrpcCheck;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{Attempt, cause};

pub async fn ask(check: &GrpcCheck, attempt: &Attempt<'_>) -> Result<Outcome, String> {
    let tls = match &check.ca {
        Some(pem) => Some(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))),
        None => check.tls.then(|| ClientTlsConfig::new().with_native_roots()),
    };
    let address = format!(
        "{}://{}",
        if tls.is_some() { "https" } else { "http" },
        fill_url(&check.address, attempt.revision)?
    );
    let mut endpoint = Endpoint::from_shared(address).map_err(|error| cause(&error))?;
    if let Some(tls) = tls {
        endpoint = endpoint.tls_config(tls).map_err(|error| cause(&error))?;
    }
    let channel = endpoint.connect().await.map_err(|error| cause(&error))?;
    let reply = HealthClient::new(channel)
        .check(HealthCheckRequest { service: check.service.clone().unwrap_or_default() })
        .await;
    let status = reply
        .map_err(|status| {
            format!("{:?}: {}", status.code(), slipway_core::text::shorten(status.message(), 200))
        })?
        .into_inner()
        .status();
    Ok(Outcome::of(status == ServingStatus::Serving, status.as_str_name()))
}
