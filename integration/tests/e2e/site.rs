//! A cluster in which charts are really installed, with their pods run as processes.

use std::process::Command;
use std::sync::Arc;

use reqwest::Method;
use serde_json::{Value as Json, json};
use slipway_integration::chart::{self, AGENT_VALUES, helm};
use slipway_integration::host::{Host, Process, binary, block_on, free_port, tool};
use slipway_integration::kubernetes::Kubernetes;
use slipway_integration::machines::{Machines, register};
use slipway_integration::objects::{deployment, merged, name, namespace, node, pod, spec};
use slipway_integration::postgres::Postgres;
use slipway_integration::replay::{Replay, decoded};
use slipway_integration::server::{Output, run};
use slipway_integration::{eventually, until};

pub const UNGATE: &str = r#"{"spec":{"schedulingGates":null}}"#;

/// A cluster with one node, a database, and the namespace `slipway` under the restricted profile.
pub struct Site {
    // Dropped in this order.
    _machines: Machines,
    pub kubernetes: Kubernetes,
    pub postgres: Postgres,
    pub host: Arc<Host>,
    pub server_address: String,
    extender: String,
    webhook_port: u16,
}

/// Both charts are installed, and a Gate holds the pods of `shop` for the check `sign-off`.
pub struct Installed {
    pub server: Process,
    pub agent: Process,
    pub _permit_scheduler: Process,
    pub site: Site,
}

impl Site {
    pub fn start() -> Site {
        let host = Host::new();
        let (kubernetes, postgres) = (Kubernetes::launch(&host, true), Postgres::start(&host));
        kubernetes.await_ready();
        kubernetes.start_controllers();
        kubernetes.start_scheduler("default-scheduler", json!({}));
        let mut machines = Machines::start(&kubernetes, None);
        machines.start_kubelets(&host, &kubernetes);
        block_on(register(&kubernetes.api, &node("a", "16", json!({})))).unwrap();
        let restricted =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        kubernetes.create(merged(namespace("slipway", false), restricted));
        let metadata = json!({"name": "database", "namespace": "slipway"});
        kubernetes
            .create(json!({"kind": "Secret", "metadata": metadata, "stringData": {"url": postgres.url()}}));
        let [server_address, extender] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        Site {
            _machines: machines,
            kubernetes,
            postgres,
            host,
            server_address,
            extender,
            webhook_port: free_port(),
        }
    }

    pub fn install(self) -> Installed {
        helm(&self.host, "install", "slipway-server", "-n slipway --set database.existingSecret=database")
            .ok();
        let server = self.start_server();
        let gate = [
            spec("Check", "sign-off", "external: {}"),
            spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
        ];
        run(&mut self.cli_command("apply -f -"), gate.join("---\n").as_bytes()).ok();

        let token = self.cli("token create agents --role agent").ok();
        chart::create_agent_secrets(
            &self.kubernetes,
            "slipway",
            &token,
            &self.secret_value("slipway-server-tls", "ca.crt"),
        );
        helm(&self.host, "install", "slipway-agents", &self.agent_values()).ok();
        chart::await_roles(&self.kubernetes, "slipway", "scheduler");
        let agent = self.start_agent();
        let permit_scheduler =
            self.replay(&self.running("slipway-scheduler")).kube_scheduler(&self.extender, json!({}));
        self.lead_webhook_here();
        chart::await_webhook(&self.kubernetes);
        self.kubernetes.create(namespace("shop", true));
        Installed { server, agent, _permit_scheduler: permit_scheduler, site: self }
    }

    pub fn agent_values(&self) -> String {
        format!("-n slipway --set {AGENT_VALUES},server.url=https://{}", self.server_address)
    }

    pub fn secret(&self, name: &str) -> Json {
        self.kubernetes.get("Secret", &format!("slipway/{name}"))["data"].take()
    }

    pub fn secret_value(&self, name: &str, key: &str) -> String {
        decoded(&self.secret(name)[key])
    }

    /// The spec of a pod that the controllers made and the restricted profile let in.
    pub fn running(&self, workload: &str) -> Json {
        let is_its = |pod: &Json| {
            name(pod).starts_with(workload)
                && pod["status"]["phase"] == "Running"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let find = || self.kubernetes.list("Pod", "slipway", "").into_iter().find(is_its);
        eventually(&format!("{workload} runs"), find, Option::is_some).unwrap()["spec"].take()
    }

    pub fn replay<'a>(&'a self, pod: &'a Json) -> Replay<'a> {
        Replay { host: &self.host, kubernetes: &self.kubernetes, namespace: "slipway", pod }
    }

    pub fn start_server(&self) -> Process {
        self.start_server_with("slipway-server-tls", "slipway-server-admin")
    }

    pub fn start_server_with(&self, tls_secret: &str, admin_secret: &str) -> Process {
        let pod = self.running("slipway-server");
        let server = self
            .host
            .spawn("server", &mut self.replay(&pod).slipway(&format!("--listen {}", self.server_address)));
        self.host.write("ca.crt", self.secret_value(tls_secret, "ca.crt"));
        self.host.write("admin.token", self.secret_value(admin_secret, "token"));
        server.await_ready(|| self.cli("get gates").code == 0);
        server
    }

    pub fn start_agent(&self) -> Process {
        let (extender, port) = (&self.extender, self.webhook_port);
        let flags =
            format!("--extender-listen {extender} --webhook-listen 127.0.0.1:{port} --lease-duration 10s");
        self.host.spawn("scheduler", &mut self.replay(&self.running("slipway-scheduler")).slipway(&flags))
    }

    /// The webhook's Service is all that has to be changed, to lead to a local process.
    pub fn lead_webhook_here(&self) {
        let headless = json!({"spec": {"clusterIP": null, "clusterIPs": null}});
        self.kubernetes.patch(
            "Service",
            "slipway/slipway-webhook",
            merged(json!({"spec": chart::on_loopback()}), headless),
        );
        let mut webhooks = self.kubernetes.get("MutatingWebhookConfiguration", "slipway")["webhooks"].take();
        for webhook in webhooks.as_array_mut().unwrap() {
            webhook["clientConfig"]["service"]["port"] = self.webhook_port.into();
        }
        self.kubernetes.patch("MutatingWebhookConfiguration", "slipway", json!({"webhooks": webhooks}));
    }

    pub fn cli_command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(binary());
        command.env("SLIPWAY_SERVER", format!("https://{}", self.server_address));
        command
            .env("SLIPWAY_CA_FILE", self.host.path("ca.crt"))
            .env("SLIPWAY_TOKEN_FILE", self.host.path("admin.token"));
        command.args(arguments.split_whitespace());
        command
    }

    pub fn cli(&self, arguments: &str) -> Output {
        run(&mut self.cli_command(arguments), b"")
    }

    #[track_caller]
    pub fn await_output(&self, arguments: &str, text: &str) {
        eventually(text, || self.cli(arguments).stdout, |said| said.contains(text));
    }

    pub fn with_kubeconfig(&self, mut command: Command, arguments: &str) -> Output {
        run(command.env("KUBECONFIG", &self.kubernetes.kubeconfig).args(arguments.split_whitespace()), b"")
    }

    /// The CLI, with no server.
    pub fn offline(&self, arguments: &str) -> Output {
        self.with_kubeconfig(self.host.command(binary()), arguments)
    }

    pub fn kubectl(&self, arguments: &str) -> Output {
        self.with_kubeconfig(self.host.command(tool("kubectl")), arguments)
    }

    pub fn patch(&self, pod: &Json, rest: &str) -> Output {
        self.kubectl(&format!("patch pod -n shop {} --type merge -p {rest}", name(pod)))
    }

    pub fn await_policy(&self, gated: &Json) {
        until("the policy is in force", || {
            self.patch(gated, &format!("{UNGATE} --dry-run=server")).code != 0
        });
    }

    /// What admission makes of a new pod in `shop`.
    pub fn admit(&self) -> Result<Json, String> {
        let trial = merged(pod("shop", "trial", "1m", json!({})), json!({"apiVersion": "v1"}));
        self.kubernetes.call(Method::POST, "/api/v1/namespaces/shop/pods?dryRun=All", Some(&trial))
    }

    /// Returns the names of two Deployments: one under the scheduling gate, and one under the permit scheduler.
    pub fn roll_out(&self, app: &str) -> [String; 2] {
        let [gated, permit] = [format!("{app}-gated"), format!("{app}-permit")];
        self.kubernetes.create(deployment("shop", &gated, 2, "10m", json!({})));
        self.kubernetes.create(deployment("shop", &permit, 2, "10m", json!({"schedulerName": "slipway"})));
        [gated, permit]
    }

    /// Returns a held pod of each of those.
    pub fn hold(&self, app: &str) -> [Json; 2] {
        self.roll_out(app).map(|name| self.kubernetes.await_held(&name, 2, "sign-off").remove(0))
    }

    pub fn start_bypass_scheduler(&self) -> Process {
        self.replay(&self.running("slipway-bypass-scheduler")).kube_scheduler("", json!({}))
    }
}
