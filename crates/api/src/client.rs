//! A connection to the server.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::pb;
use crate::trace::Context;

/// Longer than the server's own limit for a call, so that its more telling error comes first.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 20;
/// Pings go out this often, and a peer that leaves one unanswered for as long is taken for dead.
pub const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `https://host:port`, or `http://host:port` for a server run with `--insecure`.
    pub server: String,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The span that every call is part of.
    pub trace: Option<Context>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "--server must look like https://host:port, or http://host:port for a server run with --insecure"
    )]
    Address,
    #[error("cannot read {}: {source}", path.display())]
    File { path: PathBuf, source: std::io::Error },
    #[error("{} must hold one token and nothing else", .0.display())]
    Token(PathBuf),
    #[error("{} holds no PEM certificate", .0.display())]
    Certificate(PathBuf),
    #[error("a token is not sent over plain http:// to another machine; use https://")]
    TokenInTheClear,
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] tonic::transport::Error),
}

fn read(path: &Path) -> Result<String, Error> {
    std::fs::read_to_string(path).map_err(|source| Error::File { path: path.to_owned(), source })
}

pub fn read_token(path: &Path) -> Result<String, Error> {
    let text = read(path)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    let valid = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    if valid { Ok(token.to_owned()) } else { Err(Error::Token(path.to_owned())) }
}

/// Adds the token and the trace context to each call. The file is read each time, so that a token can be rotated.
#[derive(Clone)]
pub struct Bearer {
    token_file: Option<Arc<Path>>,
    trace: Option<Context>,
}

impl tonic::service::Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = self.trace.and_then(|context| context.to_string().parse().ok()) {
            request.metadata_mut().insert("traceparent", value);
        }
        if let Some(path) = &self.token_file {
            let token = read_token(path).map_err(|error| Status::unauthenticated(error.to_string()))?;
            if let Ok(mut value) = AsciiMetadataValue::try_from(format!("Bearer {token}")) {
                value.set_sensitive(true);
                request.metadata_mut().insert("authorization", value);
            }
        }
        Ok(request)
    }
}

type Transport = InterceptedService<Channel, Bearer>;

/// Connects on first use, and again whenever the connection has broken.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    address: Arc<str>,
}

macro_rules! services {
    ($($name:ident: $module:ident::$client:ident),+) => {$(
        pub fn $name(&self) -> pb::$module::$client<Transport> {
            pb::$module::$client::new(self.transport.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
        }
    )+};
}

impl Client {
    pub fn new(options: &Options) -> Result<Client, Error> {
        let secure = options.token_file.is_some() || options.ca_file.is_some();
        let address = match options.server.contains("://") {
            true => options.server.clone(),
            false => format!("{}://{}", if secure { "https" } else { "http" }, options.server),
        };
        let url = url::Url::parse(&address).map_err(|_| Error::Address)?;
        let has_credentials = url.authority().contains('@');
        if has_credentials || !matches!(url.scheme(), "http" | "https") {
            return Err(Error::Address);
        }
        let mut endpoint = Endpoint::from_shared(address.clone())
            .map_err(|_| Error::Address)?
            .connect_timeout(Duration::from_secs(5))
            .timeout(CALL_TIMEOUT)
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE)
            .keep_alive_while_idle(true);
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(trust(options.ca_file.as_deref())?)?;
        }
        if let Some(path) = &options.token_file {
            read_token(path)?;
            if url.scheme() == "http" && !is_loopback(&url) {
                return Err(Error::TokenInTheClear);
            }
        }
        let bearer =
            Bearer { token_file: options.token_file.as_deref().map(Arc::from), trace: options.trace };
        Ok(Client {
            transport: InterceptedService::new(endpoint.connect_lazy(), bearer),
            address: address.into(),
        })
    }

    services! {
        config: config_service_client::ConfigServiceClient,
        runs: run_service_client::RunServiceClient,
        fleet: fleet_service_client::FleetServiceClient,
        agents: agent_service_client::AgentServiceClient,
        tokens: token_service_client::TokenServiceClient
    }

    /// What went wrong, in a sentence.
    pub fn describe(&self, status: &Status) -> String {
        if !is_unreachable(status) {
            return status.message().to_owned();
        }
        let root = std::iter::successors(status.source(), |&cause| cause.source()).last();
        let cause = root.map(ToString::to_string).unwrap_or_default();
        let hint = match cause.to_lowercase() {
            text if text.contains("certificate") => "; check --ca-file and the host name",
            text if text.contains("corrupt message") => "; if it runs with --insecure, use http://",
            text if text.contains("refused")
                || text.contains("lookup")
                || self.address.starts_with("https") =>
            {
                ""
            }
            _ => "; if it uses TLS, use https://",
        };
        format!("cannot reach the server at {}: {cause}{hint}", self.address)
    }
}

/// Whether the failure came from the connection and not from the server.
pub fn is_unreachable(status: &Status) -> bool {
    status.source().is_some()
}

fn trust(ca_file: Option<&Path>) -> Result<ClientTlsConfig, Error> {
    let config = ClientTlsConfig::new().timeout(Duration::from_secs(5));
    let Some(path) = ca_file else { return Ok(config.with_native_roots()) };
    let pem = read(path)?;
    CertificateDer::from_pem_slice(pem.as_bytes()).map_err(|_| Error::Certificate(path.to_owned()))?;
    Ok(config.ca_certificate(Certificate::from_pem(pem)))
}

fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(url::Host::Domain("localhost")),
    }
}
