//! A `slipway server` process, and the CLI pointed at it.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::Value as Json;
use slipway_api::client::{Client, Options};

use crate::host::{Host, Process, binary, fetch, free_port, runtime};
use crate::postgres::Postgres;

pub const ADMIN_SECRET: &str = "the-first-admin-secret";

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).ok();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Output {
        assert!(
            self.code == code && (self.stderr.contains(message) || self.stdout.contains(message)),
            "expected {code} and {message:?}, got {self:?}"
        );
        self
    }
}

pub struct Server {
    pub process: Mutex<Option<Process>>,
    pub address: String,
    pub options: Options,
    pub metrics: String,
    /// Further environment variables for the next start.
    pub variables: Mutex<Vec<(&'static str, String)>>,
    flags: Vec<String>,
    host: Arc<Host>,
}

impl Server {
    /// Not yet started. A secure one uses the host's certificate `server` and has one admin token.
    pub fn new(host: &Arc<Host>, postgres: &Postgres, secure: bool, extra: &[&str]) -> Server {
        let (address, metrics) = (format!("127.0.0.1:{}", free_port()), format!("127.0.0.1:{}", free_port()));
        let mut flags = vec![
            format!("--database-url={}", postgres.url()),
            format!("--listen={address}"),
            format!("--metrics-listen={metrics}"),
        ];
        let mut options = Options { server: format!("http://{address}"), ..Default::default() };
        if secure {
            if !host.dir.join("server.crt").exists() {
                host.certificates("server");
            }
            let token = host.write("first-admin.token", ADMIN_SECRET);
            flags.extend(
                [
                    "--tls-cert-file=server.crt",
                    "--tls-key-file=server.key",
                    "--admin-token-file=first-admin.token",
                ]
                .map(str::to_owned),
            );
            options = Options {
                server: format!("https://{address}"),
                token_file: Some(token.into()),
                ca_file: Some(host.path("server-ca.crt").into()),
                trace: None,
            };
        } else {
            flags.push("--insecure".into());
        }
        flags.extend(extra.iter().map(|flag| flag.to_string()));
        Server {
            process: Mutex::new(None),
            address,
            options,
            metrics,
            variables: Mutex::default(),
            flags,
            host: host.clone(),
        }
    }

    pub fn with_database(mut self, url: &str) -> Server {
        self.flags.retain(|flag| !flag.starts_with("--database-url="));
        self.flags.push(format!("--database-url={url}"));
        self
    }

    pub fn spawn(&self) {
        *self.process.lock() = Some(self.host.spawn(
            "server",
            self.host.command(binary()).arg("server").args(&self.flags).envs(self.variables.lock().clone()),
        ));
    }

    pub fn is_ready(&self) -> bool {
        fetch(&format!("http://{}/readyz", self.metrics)).is_some()
    }

    pub fn start(&self) {
        self.spawn();
        self.process.lock().as_ref().unwrap().await_ready(|| self.is_ready());
    }

    pub fn stop(&self, signal: Signal) -> std::process::ExitStatus {
        self.process.lock().as_ref().unwrap().stop(signal)
    }

    pub fn log(&self) -> String {
        self.process.lock().as_ref().unwrap().log()
    }

    /// The variables with which the CLI and the agents find this server.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let files =
            [("SLIPWAY_TOKEN_FILE", &self.options.token_file), ("SLIPWAY_CA_FILE", &self.options.ca_file)];
        let files =
            files.into_iter().filter_map(|(name, path)| Some((name, path.as_ref()?.to_str()?.to_owned())));
        [("SLIPWAY_SERVER", self.options.server.clone())].into_iter().chain(files).collect()
    }

    /// `slipway` with arguments that hold no spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(binary());
        command
            .envs(self.environment())
            .env("KUBECONFIG", self.host.path("kubeconfig"))
            .args(arguments.split_whitespace());
        command
    }

    pub fn cli(&self, arguments: &str) -> Output {
        run(&mut self.command(arguments), b"")
    }

    pub fn cli_with(&self, arguments: &str, input: impl AsRef<[u8]>) -> Output {
        run(&mut self.command(arguments), input.as_ref())
    }

    #[track_caller]
    pub fn apply(&self, objects: &[String]) -> String {
        self.cli_with("apply -f -", objects.join("---\n")).ok()
    }

    /// What a command prints with `-o json`, or null.
    pub fn json(&self, arguments: &str) -> Json {
        serde_json::from_str(&self.cli(&format!("{arguments} -o json")).stdout).unwrap_or_default()
    }

    pub fn items(&self, arguments: &str) -> Vec<Json> {
        self.json(arguments)["items"].as_array().cloned().unwrap_or_default()
    }

    /// Makes a token, and returns the file that holds it.
    #[track_caller]
    pub fn token(&self, name: &str, flags: &str) -> String {
        self.host.write(&format!("{name}.token"), self.cli(&format!("token create {name} {flags}")).ok())
    }

    pub fn client(&self) -> Client {
        self.client_with(self.options.token_file.as_ref().and_then(|path| path.to_str()))
    }

    pub fn client_with(&self, token_file: Option<&str>) -> Client {
        let _inside = runtime().enter();
        Client::new(&Options { token_file: token_file.map(Into::into), ..self.options.clone() }).unwrap()
    }
}
