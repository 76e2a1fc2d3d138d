//! The console over HTTP, as a client with no JavaScript sees it.

use reqwest::header::{COOKIE, HeaderMap, LOCATION, SET_COOKIE};
use reqwest::{Certificate, Client, RequestBuilder, redirect};

use crate::host::{Host, block_on};

#[derive(Clone)]
pub struct Visitor {
    pub url: String,
    /// `NAME=VALUE`, once it has signed in.
    pub cookie: String,
    client: Client,
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    pub headers: HeaderMap,
    pub html: String,
}

impl Visitor {
    /// It trusts the host's certificate `server`, if there is one, and follows no redirect.
    pub fn new(host: &Host, url: &str) -> Visitor {
        let authority = std::fs::read(host.path("server-ca.crt")).unwrap_or_default();
        let roots = Certificate::from_pem_bundle(&authority).unwrap();
        let client = Client::builder().no_proxy().redirect(redirect::Policy::none()).tls_certs_only(roots);
        Visitor { url: url.to_owned(), cookie: String::new(), client: client.build().unwrap() }
    }

    #[track_caller]
    pub fn signed_in(&self, token: &str) -> Visitor {
        let page = self.post("/sign-in", &[("token", token)], &[]).expect(303, "");
        Visitor { cookie: page.header(SET_COOKIE).split(';').next().unwrap().to_owned(), ..self.clone() }
    }

    pub fn get(&self, path: &str) -> Page {
        self.get_with(path, &[])
    }

    pub fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Page {
        self.send(self.client.get(format!("{}{path}", self.url)), headers)
    }

    pub fn post(&self, path: &str, fields: &[(&str, &str)], headers: &[(&str, &str)]) -> Page {
        let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let request = self.client.post(format!("{}{path}", self.url)).body(body);
        self.send(request.header("content-type", "application/x-www-form-urlencoded"), headers)
    }

    /// Waits until the page's text holds `text`.
    #[track_caller]
    pub fn await_text(&self, path: &str, text: &str) -> String {
        crate::eventually(
            &format!("{path} says {text:?}"),
            || self.get(path).text(),
            |said| said.contains(text),
        )
    }

    fn send(&self, mut request: RequestBuilder, headers: &[(&str, &str)]) -> Page {
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        block_on(async {
            let response = request.header(COOKIE, &self.cookie).send().await.unwrap();
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            Page { status, headers, html: response.text().await.unwrap() }
        })
    }
}

impl Page {
    /// Without tags, and with single spaces. Entities stay as they are.
    pub fn text(&self) -> String {
        let pieces = self.html.split('<').filter_map(|piece| Some(piece.split_once('>')?.1));
        Vec::from_iter(pieces.flat_map(str::split_whitespace)).join(" ")
    }

    pub fn header(&self, name: impl reqwest::header::AsHeaderName) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn location(&self) -> &str {
        self.header(LOCATION)
    }

    /// Where the link with this text leads, if there is one.
    pub fn link(&self, text: &str) -> Option<String> {
        let (before, _) = self.html.split_once(&format!("\">{text}</a>"))?;
        Some(before.rsplit_once("href=\"")?.1.replace("&#38;", "&"))
    }

    #[track_caller]
    pub fn expect(self, status: u16, text: &str) -> Page {
        let said = self.text();
        assert!(
            self.status == status && said.contains(text),
            "expected {status} and {text:?}, got {} and {said:?}",
            self.status
        );
        self
    }
}
