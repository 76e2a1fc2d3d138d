//! The Check: one test of a revision, in each of its types.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::WindowCheck;
use crate::gate::template::{self, Escape};
use crate::names::{self, Verdict};
use crate::schema::{Labels, PodTemplate, Reader, above_zero, between, choice, record};
use crate::text::quote;

record! {
    /// One test of a revision. Set exactly one of the eight types.
    pub struct CheckSpec {
        /// Passes when a URL answers as expected.
        http: Option<HttpCheck>,
        /// Passes when a gRPC health service says SERVING.
        grpc: Option<GrpcCheck>,
        /// Passes when every sample of a query meets a condition.
        prometheus: Option<PrometheusCheck>,
        /// Passes when a Job completes.
        job: Option<JobCheck>,
        /// Passes when a person or a pipeline approves.
        external: Option<ExternalCheck>,
        /// Passes inside the allowed hours and outside every freeze.
        window: Option<WindowCheck>,
        /// Passes while enough of a Canary's nodes are healthy.
        canary: Option<CanaryCheck>,
        /// The pause between attempts.
        interval: Duration = "10s" => above_zero,
        /// The limit for one attempt: by default 10s, and 5m for a `job`.
        attempt_timeout: Option<Duration> => above_zero,
        /// The limit for the whole run: by default 10m, and none for `external`, `window`, `canary` and `promoted`.
        timeout: Option<Duration> => above_zero,
        /// How many attempts may fail before the run does: by default any number, and none for a `job`.
        retries: Option<u32>,
        /// How many attempts in a row must pass.
        consecutive_passes: u32 = "1" => above_zero,
        /// Checks that must pass first. They are run even where no Gate names them.
        after: Vec<String> => names::object,
        /// Passes when the same images have run well in another cluster.
        promoted: Option<PromotedCheck>,
        /// `app` runs it once for all the workloads of an app's version, and holds them all.
        per: CheckScope = "revision",
    }
    checked by check_type
}

choice! {
    #[non_exhaustive]
    pub enum CheckScope { Revision = "revision", App = "app" }
}

const TYPES: [&str; 8] = ["http", "grpc", "prometheus", "job", "external", "window", "canary", "promoted"];

/// A Check's type, with its settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum CheckKind<'a> {
    Http(&'a HttpCheck),
    Grpc(&'a GrpcCheck),
    Prometheus(&'a PrometheusCheck),
    Job(&'a JobCheck),
    External(&'a ExternalCheck),
    Window(&'a WindowCheck),
    Canary(&'a CanaryCheck),
    Promoted(&'a PromotedCheck),
}

/// Where a check's result comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResultSource {
    /// A call that the scheduler agent makes.
    Call,
    Job,
    /// A person or a pipeline.
    Verdict,
    /// The state of things now, which the agent knows without asking.
    Present,
    /// The server, which knows every cluster.
    Server,
}

impl CheckKind<'_> {
    /// The field that sets it.
    pub fn name(self) -> &'static str {
        match self {
            CheckKind::Http(_) => "http",
            CheckKind::Grpc(_) => "grpc",
            CheckKind::Prometheus(_) => "prometheus",
            CheckKind::Job(_) => "job",
            CheckKind::External(_) => "external",
            CheckKind::Window(_) => "window",
            CheckKind::Canary(_) => "canary",
            CheckKind::Promoted(_) => "promoted",
        }
    }

    pub fn source(self) -> ResultSource {
        match self {
            CheckKind::Http(_) | CheckKind::Grpc(_) | CheckKind::Prometheus(_) => ResultSource::Call,
            CheckKind::Job(_) => ResultSource::Job,
            CheckKind::External(_) => ResultSource::Verdict,
            CheckKind::Window(_) | CheckKind::Canary(_) => ResultSource::Present,
            CheckKind::Promoted(_) => ResultSource::Server,
        }
    }
}

fn check_type(spec: &CheckSpec, at: &mut Reader) {
    let mut kinds = spec.kinds();
    let Some(first) = kinds.next() else {
        let types = TYPES.join(", ");
        return at.problem(format!("set one of {types}; one without settings is written `external: {{}}`"));
    };
    for extra in kinds {
        at.problem_at(extra.name(), format!("a check has one type, and this one has {}", first.name()));
    }
    if spec.per == CheckScope::App && matches!(first.source(), ResultSource::Present | ResultSource::Server) {
        at.problem_at(
            "per",
            format!("a {} check is looked at for each release, and has no run to share", first.name()),
        );
    }
}

impl CheckSpec {
    fn kinds(&self) -> impl Iterator<Item = CheckKind<'_>> {
        let kinds = [
            self.http.as_ref().map(CheckKind::Http),
            self.grpc.as_ref().map(CheckKind::Grpc),
            self.prometheus.as_ref().map(CheckKind::Prometheus),
            self.job.as_ref().map(CheckKind::Job),
            self.external.as_ref().map(CheckKind::External),
            self.window.as_ref().map(CheckKind::Window),
            self.canary.as_ref().map(CheckKind::Canary),
            self.promoted.as_ref().map(CheckKind::Promoted),
        ];
        kinds.into_iter().flatten()
    }

    /// `None` only for a spec that is not valid.
    pub fn kind(&self) -> Option<CheckKind<'_>> {
        self.kinds().next()
    }

    pub fn source(&self) -> Option<ResultSource> {
        self.kind().map(CheckKind::source)
    }

    pub fn type_name(&self) -> &'static str {
        self.kind().map_or("", CheckKind::name)
    }

    /// Whether it describes the present, and so must hold at the moment of first release.
    pub fn is_momentary(&self) -> bool {
        self.source() == Some(ResultSource::Present)
    }

    pub fn attempt_limit(&self) -> Duration {
        let seconds = if self.source() == Some(ResultSource::Job) { 300 } else { 10 };
        self.attempt_timeout.unwrap_or(Duration::from_secs(seconds))
    }

    pub fn run_limit(&self) -> Option<Duration> {
        match self.source() {
            Some(ResultSource::Verdict | ResultSource::Present | ResultSource::Server) => self.timeout,
            Some(ResultSource::Call | ResultSource::Job) | None => {
                self.timeout.or(Some(Duration::from_secs(600)))
            }
        }
    }

    pub fn retry_limit(&self) -> Option<u32> {
        if self.source() == Some(ResultSource::Job) { self.retries.or(Some(0)) } else { self.retries }
    }
}

record! {
    pub struct SecretRef {
        /// A Secret in the scheduler agent's namespace. Each key is a header's name.
        name: String => names::subdomain,
    }
}

choice! {
    pub enum HttpMethod { Get = "GET", Head = "HEAD", Post = "POST", Put = "PUT" }
}

record! {
    pub struct HttpCheck {
        /// May hold `${namespace}`, `${workload}`, `${version}`, `${image}` and `${revision}`, which are percent-encoded.
        url: String => http_url,
        /// The request's method.
        method: HttpMethod = "GET",
        /// Headers that are no secret.
        headers: Labels,
        /// Headers that are.
        headers_from_secret: Option<SecretRef>,
        /// The request's body. Values are put in as in a JSON string.
        body: Option<String> => template::validate,
        /// The status codes that pass. By default, 200 to 299.
        expect_status: Vec<u32> => between(100, 599),
        /// Text that the first MiB of the reply must contain.
        expect_body: Option<String>,
        /// PEM certificates to trust, in place of the system's.
        ca: Option<String> => certificates,
    }
    checked by check_http
}

/// The values come from pods, which must not choose who is sent a Secret.
fn check_host(url: &str, secret: Option<&SecretRef>, at: &mut Reader) {
    let host = |value| {
        url::Url::parse(&template::fill(url, &template::Example(value), Escape::Url))
            .map(|url| url.origin())
            .ok()
    };
    if secret.is_some() && at.sound(&["url"]) && host("a") != host("b") {
        at.problem_at(
            "url",
            "with headersFromSecret the host may hold no ${...}, or a pod could choose who gets the Secret",
        );
    }
}

fn check_prometheus(check: &PrometheusCheck, at: &mut Reader) {
    check_host(&check.url, check.headers_from_secret.as_ref(), at);
}

fn check_http(check: &HttpCheck, at: &mut Reader) {
    check_host(&check.url, check.headers_from_secret.as_ref(), at);
    for (name, value) in &check.headers {
        let problem = if names::is_credential(name)
            || ["Bearer ", "Basic "].iter().any(|scheme| value.starts_with(scheme))
        {
            "specs are stored and shown in the clear; put this header in a Secret and name it in headersFromSecret"
        } else if name.contains('/') || value.contains(['\n', '\r']) {
            "a header is one line, and its name has no '/'"
        } else {
            continue;
        };
        at.key("headers", |at| at.problem_at(name, problem));
    }
}

/// Never repeats the URL, which may hold the very password that it is refused for.
pub(super) fn http_url(text: &str) -> Verdict {
    template::validate(text)?;
    let example = template::fill(text, &template::Example("x"), Escape::Url);
    let url = url::Url::parse(&example)
        .map_err(|error| format!("not a URL ({error}); write it like https://host/path"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the URL must start with http:// or https://".into());
    }
    if !url.username().is_empty()
        || url.password().is_some()
        || url.query_pairs().any(|(key, _)| names::is_credential(&key))
    {
        return Err("specs are stored and shown in the clear; take the credentials out of the URL".into());
    }
    Ok(())
}

pub(super) fn host_and_port(text: &str) -> Verdict {
    template::validate(text)?;
    let example = template::fill(text, &template::Example("x"), Escape::Url);
    match example.rsplit_once(':') {
        Some((host, port))
            if !port.starts_with('+')
                && port.parse::<u16>().is_ok_and(|port| port > 0)
                && url::Host::parse(host).is_ok() =>
        {
            Ok(())
        }
        _ => Err("not an address; write it like host:443".into()),
    }
}

pub(super) fn certificates(pem: &str) -> Verdict {
    if pem.contains("PRIVATE KEY") {
        return Err("holds a private key; give certificates only".into());
    }
    if pem.contains("-----BEGIN CERTIFICATE-----") { Ok(()) } else { Err("holds no PEM certificate".into()) }
}

record! {
    pub struct GrpcCheck {
        /// `host:port`. May hold the same values as an `http` URL.
        address: String => host_and_port,
        /// The service to ask about. By default, the whole server.
        service: Option<String>,
        /// Connect with TLS. Setting `ca` implies it.
        tls: bool = "false",
        /// PEM certificates to trust, in place of the system's.
        ca: Option<String> => certificates,
    }
}

record! {
    pub struct PrometheusCheck {
        /// The server, without `/api/v1/query`.
        url: String => http_url,
        /// An instant query. Values such as `${workload}` must stand inside double quotes, and are escaped.
        query: String => template::validate_query,
        /// `<`, `<=`, `>`, `>=` or `==`, then a number: `"< 0.01"`.
        condition: String => |text: &str| text.parse::<Condition>().map(drop),
        /// Headers for the server, such as `Authorization`.
        headers_from_secret: Option<SecretRef>,
        /// PEM certificates to trust, in place of the system's.
        ca: Option<String> => certificates,
    }
    checked by check_prometheus
}

/// A comparison with a number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Condition {
    operator: &'static str,
    threshold: f64,
}

impl Condition {
    pub fn holds(self, value: f64) -> bool {
        match self.operator {
            "<" => value < self.threshold,
            "<=" => value <= self.threshold,
            ">" => value > self.threshold,
            ">=" => value >= self.threshold,
            _ => value == self.threshold,
        }
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |operator| {
            let threshold =
                text.trim().strip_prefix(operator)?.trim().parse().ok().filter(|n: &f64| n.is_finite())?;
            Some(Condition { operator, threshold })
        };
        let condition = ["<=", ">=", "==", "<", ">"].into_iter().find_map(parse);
        condition.ok_or_else(|| {
            format!("{} is not a condition; write <, <=, >, >= or == and a number", quote(text))
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.operator, self.threshold)
    }
}

record! {
    pub struct JobCheck {
        /// Where the Job runs. By default, in the workload's namespace.
        namespace: Option<String> => names::namespace,
        /// The pod to run, as in a Job. Images, commands, arguments and `env` values may hold `${version}` and its kin.
        template: PodTemplate,
    }
}

record! {
    pub struct ExternalCheck {
        /// Names of the tokens that may approve or reject. By default, any admin or reporter.
        approvers: Vec<String> => names::object,
    }
}

record! {
    pub struct CanaryCheck {
        /// The Canary.
        name: String => names::object,
        /// The share of the nodes that it should run on that must be healthy.
        min_healthy_percent: u32 = "100" => between(1, 100),
    }
}

record! {
    #[non_exhaustive]
    pub struct PromotedCheck {
        /// The cluster in which the images must have been released, and have passed their post-checks.
        cluster: String => names::object,
        /// For how long they must have been Ready there without a break.
        soak: Duration = "0s",
        /// The namespaces there that count. Leave it out for all.
        namespaces: Vec<String> => names::namespace,
    }
}
