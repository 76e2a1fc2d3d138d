//! Chromium without a window, driven by WebDriver. It can reach nothing but loopback.

use std::path::Path;

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value as Json, json};
use slipway_integration::eventually;
use slipway_integration::host::{Host, Process, block_on, fetch, free_port, http};

pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";

pub struct Browser {
    client: Client,
    console: String,
    /// Where the driver takes this session's commands.
    session: String,
    _driver: Process,
}

impl Browser {
    /// `console` is the URL that paths are added to.
    pub fn start(host: &Host, console: &str) -> Browser {
        let port = free_port();
        let driver = host.spawn("chromedriver", host.command("chromedriver").arg(format!("--port={port}")));
        let url = format!("http://127.0.0.1:{port}");
        driver.await_ready(|| fetch(&format!("{url}/status")).is_some());
        let arguments = [
            "--headless".to_owned(),
            // Its own sandbox does not start for root, or in most containers.
            "--no-sandbox".to_owned(),
            "--disable-dev-shm-usage".to_owned(),
            "--disable-background-networking".to_owned(),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned(),
            "--no-proxy-server".to_owned(),
            "--hide-scrollbars".to_owned(),
            format!("--user-data-dir={}", host.path(&format!("browser-{port}"))),
        ];
        let wishes = json!({
            "acceptInsecureCerts": true,
            "goog:chromeOptions": {"args": arguments},
            "goog:loggingPrefs": {"browser": "WARNING"},
        });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        let client =
            block_on(builder.capabilities(wishes.as_object().unwrap().clone()).connect(&url)).unwrap();
        let session = format!("{url}/session/{}", block_on(client.session_id()).unwrap().unwrap());
        let browser = Browser { client, console: console.to_owned(), session, _driver: driver };
        browser.resize(1280, 800);
        browser
    }

    /// For the commands that only Chromium's driver has.
    fn command(&self, path: &str, body: Json) -> Json {
        let request = http().post(format!("{}/{path}", self.session)).json(&body);
        block_on(async { request.send().await?.error_for_status()?.json::<Json>().await }).unwrap()["value"]
            .take()
    }

    pub fn resize(&self, width: u64, height: u64) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.command(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen}),
        );
    }

    pub fn open(&self, path: &str) {
        block_on(self.client.goto(&format!("{}{path}", self.console))).unwrap();
    }

    /// From the sign-in form, whose field has the focus.
    pub fn sign_in(&self, token: &str) {
        self.type_into("#token", &format!("{token}{ENTER}"));
        self.await_text("Sign out");
    }

    pub fn evaluate(&self, expression: &str) -> Json {
        block_on(self.client.execute(&format!("return {expression}"), Vec::new())).unwrap()
    }

    /// What a person can read. It is empty while another page is being loaded.
    pub fn text(&self) -> String {
        let text =
            block_on(self.client.execute("return document.body.innerText", Vec::new())).unwrap_or_default();
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    /// It loads nothing itself, so it also shows that a page keeps up to date.
    #[track_caller]
    pub fn await_text(&self, text: &str) -> String {
        eventually(&format!("the page says {text:?}"), || self.text(), |said| said.contains(text))
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        block_on(async { self.client.find(Locator::Css(selector)).await?.click().await }).unwrap();
    }

    #[track_caller]
    pub fn type_into(&self, selector: &str, keys: &str) {
        block_on(async { self.client.find(Locator::Css(selector)).await?.send_keys(keys).await }).unwrap();
    }

    /// To whatever has the focus.
    pub fn press(&self, keys: &str) {
        block_on(async { self.client.active_element().await?.send_keys(keys).await }).unwrap();
    }

    /// The errors and warnings since the last call, such as those of the content security policy.
    pub fn complaints(&self) -> Json {
        self.command("se/log", json!({"type": "browser"}))
    }

    pub fn save_picture(&self, path: &Path) {
        std::fs::write(path, block_on(self.client.screenshot()).unwrap()).unwrap();
    }
}
