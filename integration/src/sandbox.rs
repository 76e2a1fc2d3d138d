//! A whole installation on loopback, and the steps that tests take with it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value as Json, json};

use crate::aws::Aws;
use crate::chart;
use crate::host::{Host, Process, block_on, fetch, free_port};
use crate::kubernetes::Kubernetes;
use crate::machines::{Machines, register};
use crate::postgres::Postgres;
use crate::replay::Replay;
use crate::server::Server;

/// A cluster and a server, with TLS and tokens. Each test starts the agents that it needs, which run
/// with the arguments and the ServiceAccounts of the Helm chart.
pub struct Sandbox {
    // Dropped in this order.
    pub machines: Machines,
    permit_scheduler: Mutex<Option<Process>>,
    pub server: Server,
    pub kubernetes: Kubernetes,
    pub postgres: Postgres,
    /// The console's URL. It asks for a token, and has no TLS, whose certificate a browser would not trust.
    pub console: String,
    aws: Option<Aws>,
    /// Where the permit scheduler looks for its extender, and the API server for the webhook.
    pub(crate) extender: String,
    pub(crate) webhook: String,
    expected_refusals: Mutex<Vec<&'static str>>,
    pub host: Arc<Host>,
}

/// Even a call whose failure an agent shrugs off must be one that the chart allows.
impl Drop for Sandbox {
    fn drop(&mut self) {
        let mut refusals = self.kubernetes.refusals();
        refusals.retain(|call| !self.expected_refusals.lock().iter().any(|path| call.contains(path)));
        assert!(refusals.is_empty() || std::thread::panicking(), "the chart's roles refused {refusals:#?}");
    }
}

/// A scheduler retries a pod this soon, so that tests need not wait for it.
fn eager() -> Json {
    json!({"podMaxBackoffSeconds": 2})
}

pub struct AgentProcess {
    pub process: Process,
    metrics: String,
}

impl AgentProcess {
    pub fn metrics(&self) -> String {
        fetch(&format!("http://{}/metrics", self.metrics)).unwrap_or_default()
    }

    pub fn is_leader(&self) -> bool {
        self.metrics().contains("\nslipway_agent_leader 1\n")
    }

    pub fn is_ready(&self) -> bool {
        fetch(&format!("http://{}/readyz", self.metrics)).is_some()
    }

    #[track_caller]
    pub fn ready(self) -> AgentProcess {
        self.process.await_ready(|| self.is_ready());
        self
    }
}

impl Sandbox {
    pub fn start() -> Sandbox {
        Sandbox::build(false, true)
    }

    pub fn with_aws() -> Sandbox {
        Sandbox::build(true, true)
    }

    /// For benchmarks. It has no controllers or kubelets, so pods stay as they are written.
    pub fn bare() -> Sandbox {
        Sandbox::build(true, false)
    }

    fn build(has_aws: bool, is_whole: bool) -> Sandbox {
        let host = Host::new();
        let (kubernetes, aws) = (Kubernetes::launch(&host, is_whole), has_aws.then(|| Aws::launch(&host)));
        let postgres = Postgres::start(&host);
        let console = format!("127.0.0.1:{}", free_port());
        let server =
            Server::new(&host, &postgres, true, &["--console-listen", &console, "--console-plain-http"]);
        server.start();
        kubernetes.await_ready();
        chart::install_without_pods(&host, &kubernetes);
        let [token, ca] = [server.token("agents", "--role agent"), host.path("server-ca.crt")]
            .map(|file| std::fs::read_to_string(file).unwrap());
        chart::create_agent_secrets(&kubernetes, "kube-system", &token, &ca);
        kubernetes.start_scheduler("default-scheduler", if is_whole { eager() } else { json!({}) });
        aws.iter().for_each(Aws::await_ready);
        let mut machines = Machines::start(&kubernetes, aws.as_ref());
        if is_whole {
            kubernetes.start_controllers();
            machines.start_kubelets(&host, &kubernetes);
        }
        let [extender, webhook] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        Sandbox {
            machines,
            permit_scheduler: Mutex::default(),
            server,
            kubernetes,
            postgres,
            console: format!("http://{console}"),
            aws,
            extender,
            webhook,
            expected_refusals: Mutex::default(),
            host,
        }
    }

    fn pod_of(&self, kind: &str) -> Replay<'_> {
        let deployment = chart::find(chart::agents(&self.host), "Deployment", &format!("slipway-{kind}"));
        Replay {
            host: &self.host,
            kubernetes: &self.kubernetes,
            namespace: "kube-system",
            pod: &deployment["spec"]["template"]["spec"],
        }
    }

    /// For a test of what an agent does without a right.
    pub fn expect_refusals(&self, path: &'static str) {
        self.expected_refusals.lock().push(path);
    }

    pub fn aws(&self) -> &Aws {
        self.aws.as_ref().expect("this sandbox was started without AWS")
    }

    /// A node that belongs to no group.
    pub fn add_node(&self, node: Json) {
        block_on(register(&self.kubernetes.api, &node)).unwrap();
    }

    /// Returns without waiting for the agent to be ready.
    pub fn spawn_agent(&self, kind: &str, flags: &str) -> AgentProcess {
        self.spawn_agent_with(kind, flags, |_| {})
    }

    pub fn spawn_agent_with(
        &self,
        kind: &str,
        flags: &str,
        adjust: impl FnOnce(&mut std::process::Command),
    ) -> AgentProcess {
        let metrics = format!("127.0.0.1:{}", free_port());
        let server = if flags.contains("--server") {
            String::new()
        } else {
            format!("--server {}", self.server.options.server)
        };
        let mut command = self.pod_of(kind).slipway(&format!("--metrics-listen {metrics} {server} {flags}"));
        if kind == "autoscaler" {
            command.env("AWS_ENDPOINT_URL", &self.aws().proxy.url).env("SLIPWAY_SCAN_INTERVAL", "2s");
        }
        adjust(&mut command);
        AgentProcess { process: self.host.spawn(kind, &mut command), metrics }
    }

    #[track_caller]
    pub fn agent(&self, kind: &str, flags: &str) -> AgentProcess {
        self.spawn_agent(kind, flags).ready()
    }

    /// The flags of the scheduler agent that the permit scheduler and the API server call.
    pub fn gate_flags(&self) -> String {
        format!("--extender-listen {} --webhook-listen {}", self.extender, self.webhook)
    }

    pub fn start_permit_scheduler(&self, name: &str) {
        chart::allow_permit_scheduler(&self.host, &self.kubernetes);
        self.run_permit_scheduler(name);
    }

    fn run_permit_scheduler(&self, name: &str) {
        let changes = crate::objects::merged(eager(), json!({"profiles": [{"schedulerName": name}]}));
        *self.permit_scheduler.lock() =
            Some(self.pod_of("scheduler").kube_scheduler(&self.extender, changes));
    }

    /// As its kubelet would: kube-scheduler exits when it cannot renew its Lease.
    pub(crate) fn revive_permit_scheduler(&self, name: &str) {
        if self.permit_scheduler.lock().take_if(|process| process.exit_status().is_some()).is_some() {
            self.run_permit_scheduler(name);
        }
    }

    /// Registers the chart's webhook, and waits until the API server calls it. The agent must be running.
    pub fn install_webhook(&self) {
        let mut webhook =
            chart::find(chart::agents(&self.host), "MutatingWebhookConfiguration", "slipway").clone();
        let port: u16 = self.webhook.rsplit(':').next().unwrap().parse().unwrap();
        for entry in webhook["webhooks"].as_array_mut().unwrap() {
            entry["clientConfig"]["service"]["port"] = port.into();
        }
        let service = &webhook["webhooks"][0]["clientConfig"]["service"];
        let metadata = json!({"name": service["name"], "namespace": service["namespace"]});
        self.kubernetes
            .create(json!({"kind": "Service", "metadata": metadata, "spec": chart::on_loopback()}));
        self.kubernetes.create(webhook);
        chart::await_webhook(&self.kubernetes);
    }

    /// Applies objects, and waits until every connected agent runs them.
    #[track_caller]
    pub fn apply(&self, objects: &[String]) {
        self.server.apply(objects);
        self.await_agents();
    }

    /// Waits until every connected agent runs the latest config.
    #[track_caller]
    pub fn await_agents(&self) {
        let revision = self.server.items("get clusters default")[0]["storeRevision"].as_u64();
        let is_current = |agent: &Json| {
            agent["connected"] == false || agent["state"]["storeRevision"].as_u64() >= revision
        };
        crate::eventually(
            "the agents run the new config",
            || self.server.items("get agents"),
            |agents| agents.iter().all(is_current),
        );
    }

    /// Waits for a decision with this action whose reason holds `text`.
    #[track_caller]
    pub fn await_decision(&self, action: &str, text: &str) -> Json {
        let says = |decision: &&Json| decision["reason"].as_str().is_some_and(|reason| reason.contains(text));
        let found = crate::eventually(
            &format!("a decision {action} says {text:?}"),
            || self.server.items(&format!("get decisions --action {action}")),
            |all| all.iter().any(|d| says(&d)),
        );
        found.iter().find(says).cloned().unwrap()
    }

    /// Waits until a command prints `text`, however its tables wrap it.
    #[track_caller]
    pub fn await_output(&self, arguments: &str, text: &str) -> String {
        let unwrapped = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        crate::eventually(
            &format!("`slipway {arguments}` says {text:?}"),
            || self.server.cli(arguments),
            |output| output.stdout.contains(text) || unwrapped(&output.stdout).contains(text),
        )
        .stdout
    }
}
