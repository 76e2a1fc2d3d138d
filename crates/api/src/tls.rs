//! A TLS listener whose certificate follows its files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpStream};
pub use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 1024;

#[derive(Clone, Debug)]
pub struct KeyFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl KeyFiles {
    fn read(&self) -> io::Result<[Vec<u8>; 2]> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|e| io::Error::other(format!("cannot read {}: {e}", path.display())))
        };
        Ok([read(&self.certificate)?, read(&self.key)?])
    }

    fn parse(&self, [chain, key]: &[Vec<u8>; 2]) -> io::Result<Arc<CertifiedKey>> {
        let invalid = |path: &Path, what: &str| io::Error::other(format!("{} {what}", path.display()));
        let chain = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| invalid(&self.certificate, "holds no PEM certificate"))?;
        let key =
            PrivateKeyDer::from_pem_slice(key).map_err(|_| invalid(&self.key, "holds no PEM private key"))?;
        let pair = CertifiedKey::from_der(chain, key, &rustls::crypto::aws_lc_rs::default_provider());
        pair.map(Arc::new)
            .map_err(|error| invalid(&self.key, &format!("does not go with the certificate: {error}")))
    }
}

/// Compares the files at each handshake: two small reads, and no window of serving an old certificate.
struct Reloading {
    files: KeyFiles,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    /// What the files held when they were last read, valid or not.
    contents: [Vec<u8>; 2],
    /// From the last contents that were valid.
    key: Arc<CertifiedKey>,
}

impl std::fmt::Debug for Reloading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.files.fmt(f)
    }
}

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut loaded = self.loaded.lock();
        if let Ok(contents) = self.files.read()
            && contents != loaded.contents
        {
            match self.files.parse(&contents) {
                Ok(key) => loaded.key = key,
                Err(error) => tracing::warn!("keeping the previous certificate: {error}"),
            }
            loaded.contents = contents;
        }
        Some(loaded.key.clone())
    }
}

pub fn acceptor(files: KeyFiles, protocol: &[u8]) -> io::Result<TlsAcceptor> {
    let contents = files.read()?;
    let key = files.parse(&contents)?;
    let resolver = Arc::new(Reloading { files, loaded: Mutex::new(Loaded { contents, key }) });
    let builder =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(resolver);
    config.alpn_protocols = vec![protocol.to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

/// Accepted connections, without end.
pub fn connections(listener: TcpListener) -> impl Stream<Item = TcpStream> {
    futures::stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    stream.set_nodelay(true).ok();
                    crate::net::keep_alive(&stream).ok();
                    return Some((stream, listener));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
    })
}

/// Connections that completed a handshake. Handshakes run side by side, so a silent peer blocks nobody.
pub fn secured(listener: TcpListener, acceptor: TlsAcceptor) -> impl Stream<Item = TlsStream<TcpStream>> {
    connections(listener)
        .map(move |stream| tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)))
        .buffer_unordered(MAX_HANDSHAKES)
        .filter_map(|handshake| std::future::ready(handshake.ok().and_then(Result::ok)))
}
