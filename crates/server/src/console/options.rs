//! Where the console is served, and where people reach it.

use std::io;
use std::net::SocketAddr;

use slipway_api::tls::{self, TlsAcceptor};
use url::Url;

use crate::Security;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConsoleOptions {
    /// `None` serves no console.
    pub listen: Option<SocketAddr>,
    /// What notifications link to. By default `listen`, unless that stands for every address.
    pub url: Option<Url>,
    /// Leaves TLS to a proxy. Tokens are still checked.
    pub is_plain_http: bool,
}

impl ConsoleOptions {
    pub(crate) fn acceptor(&self, security: Option<&Security>) -> io::Result<Option<TlsAcceptor>> {
        match security {
            Some(security) if self.listen.is_some() && !self.is_plain_http => {
                tls::acceptor(security.keys.clone(), b"http/1.1").map(Some)
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn public_url(&self, has_tls: bool) -> Option<Url> {
        if self.url.is_some() {
            return self.url.clone();
        }
        let address = self.listen.filter(|address| !address.ip().is_unspecified())?;
        Url::parse(&format!("{}://{address}", if has_tls { "https" } else { "http" })).ok()
    }
}

/// The console's links begin at the root, so it needs a host of its own.
pub fn parse_console_url(text: &str) -> Result<Url, String> {
    let is_origin = |url: &Url| url.as_str() == url.origin().ascii_serialization() + "/";
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && is_origin(&url) => Ok(url),
        _ => {
            Err("give a scheme, a host and perhaps a port, and no path, like https://slipway.example.com"
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_console_url_is_an_origin_and_nothing_more() {
        for good in ["https://a.example", "https://a.example/", "http://[::1]:7448"] {
            assert!(parse_console_url(good).is_ok(), "{good}");
        }
        for bad in [
            "",
            "a.example",
            "ftp://a.example",
            "https://a.example/x",
            "https://u:p@a.example",
            "https://a?b",
        ] {
            assert!(parse_console_url(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_address_that_stands_for_all_is_no_link() {
        let url = |address: &str| {
            let options = ConsoleOptions { listen: address.parse().ok(), ..Default::default() };
            options.public_url(true).map(String::from)
        };
        assert_eq!(url("10.0.0.1:7448").as_deref(), Some("https://10.0.0.1:7448/"));
        assert_eq!((url("[::]:7448"), url("0.0.0.0:7448"), url("")), (None, None, None));
    }
}
