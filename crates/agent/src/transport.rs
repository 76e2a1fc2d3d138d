//! The client of the Kubernetes API.
//!
//! kube's own leaves Nagle's algorithm on, which stalls the first call on each new TLS connection for
//! 40ms. It also reads a client certificate once, and leaves it to its user to notice when that expires.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Builder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder};

/// Credentials are read again at most this often, since that may run a plugin.
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);
const RENEWAL_WAIT: Duration = Duration::from_secs(15);
/// kube cannot end a plugin, so one that hangs is left behind after this long.
const PLUGIN_LIMIT: Duration = Duration::from_secs(60);

/// `idle` is how long an unused connection is kept.
pub fn client(config: Config, idle: Duration) -> kube::Result<Client> {
    let namespace = config.default_namespace.clone();
    let transport = Arc::new(Transport {
        current: Mutex::new(connect(config.clone(), idle)?),
        last_renewal: Arc::default(),
        config,
        idle,
    });
    let service = tower::service_fn(move |request| transport.clone().send(request));
    Ok(Client::new(service, namespace))
}

struct Transport {
    config: Config,
    idle: Duration,
    current: Mutex<Client>,
    last_renewal: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

impl Transport {
    /// A call that is refused with 401 has had no effect, so it is safe to make again.
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let copy = body.try_clone().map(|body| Request::from_parts(head.clone(), body));
        let response = self.current().send(Request::from_parts(head, body)).await?;
        match copy {
            Some(copy) if response.status() == StatusCode::UNAUTHORIZED => {
                self.renew().await;
                self.current().send(copy).await
            }
            _ => Ok(response),
        }
    }

    fn current(&self) -> Client {
        self.current.lock().clone()
    }

    /// The work is a task of its own, so that callers who give up do not each leave a plugin running.
    async fn renew(self: &Arc<Self>) {
        let transport = self.clone();
        let renewal = async move {
            let mut last_renewal = transport.last_renewal.clone().lock_owned().await;
            if last_renewal.is_some_and(|at| at.elapsed() < RENEWAL_PAUSE) {
                return;
            }
            let task = tokio::spawn(async move {
                match tokio::time::timeout(PLUGIN_LIMIT, transport.with_new_credentials()).await {
                    Ok(Ok(client)) => *transport.current.lock() = client,
                    Ok(Err(error)) => tracing::warn!("cannot renew the Kubernetes credentials: {error:#}"),
                    Err(_) => tracing::warn!("cannot renew the Kubernetes credentials: their plugin hangs"),
                }
                *last_renewal = Some(Instant::now());
            });
            task.await.ok();
        };
        tokio::time::timeout(RENEWAL_WAIT, renewal).await.ok();
    }

    async fn with_new_credentials(&self) -> anyhow::Result<Client> {
        let (mut config, idle) = (self.config.clone(), self.idle);
        // The kubeconfig may have been switched to another cluster since.
        if let Ok(latest) = Config::infer().await
            && latest.cluster_url == config.cluster_url
        {
            config.auth_info = latest.auth_info;
        }
        Ok(tokio::task::spawn_blocking(move || connect(config, idle)).await??)
    }
}

/// Builds kube's own client without two of its layers. Its retries would hide a broken watch, and its
/// tracing logs as errors the failures that callers handle.
fn connect(mut config: Config, idle: Duration) -> kube::Result<Client> {
    if config.proxy_url.is_some() {
        config.default_retry = false;
        return config.try_into();
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(
            Builder::new(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(idle)
                .build(connector),
        );
    Ok(Client::new(service, config.default_namespace))
}
