//! A real `helm install`, `upgrade` and `uninstall`, with the installed pods run as processes, and `slipway bypass`.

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

const UNGATE: &str = r#"{"spec":{"schedulingGates":null}}"#;

/// A cluster with one node, a database, and the namespace `slipway` under the restricted profile.
struct Site {
    // Dropped in this order.
    _machines: Machines,
    kubernetes: Kubernetes,
    postgres: Postgres,
    host: Arc<Host>,
    server_address: String,
    extender: String,
    webhook_port: u16,
}

/// Both charts are installed, and a Gate holds the pods of `shop` for the check `sign-off`.
struct Installed {
    server: Process,
    agent: Process,
    _permit_scheduler: Process,
    site: Site,
}

impl Site {
    fn start() -> Site {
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

    fn install(self) -> Installed {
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

    fn agent_values(&self) -> String {
        format!("-n slipway --set {AGENT_VALUES},server.url=https://{}", self.server_address)
    }

    fn secret(&self, name: &str) -> Json {
        self.kubernetes.get("Secret", &format!("slipway/{name}"))["data"].take()
    }

    fn secret_value(&self, name: &str, key: &str) -> String {
        decoded(&self.secret(name)[key])
    }

    /// The spec of a pod that the controllers made and the restricted profile let in.
    fn running(&self, workload: &str) -> Json {
        let is_its = |pod: &Json| {
            name(pod).starts_with(workload)
                && pod["status"]["phase"] == "Running"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let find = || self.kubernetes.list("Pod", "slipway", "").into_iter().find(is_its);
        eventually(&format!("{workload} runs"), find, Option::is_some).unwrap()["spec"].take()
    }

    fn replay<'a>(&'a self, pod: &'a Json) -> Replay<'a> {
        Replay { host: &self.host, kubernetes: &self.kubernetes, namespace: "slipway", pod }
    }

    fn start_server(&self) -> Process {
        let pod = self.running("slipway-server");
        let server = self
            .host
            .spawn("server", &mut self.replay(&pod).slipway(&format!("--listen {}", self.server_address)));
        self.host.write("ca.crt", self.secret_value("slipway-server-tls", "ca.crt"));
        self.host.write("admin.token", self.secret_value("slipway-server-admin", "token"));
        server.await_ready(|| self.cli("get gates").code == 0);
        server
    }

    fn start_agent(&self) -> Process {
        let (extender, port) = (&self.extender, self.webhook_port);
        let flags =
            format!("--extender-listen {extender} --webhook-listen 127.0.0.1:{port} --lease-duration 10s");
        self.host.spawn("scheduler", &mut self.replay(&self.running("slipway-scheduler")).slipway(&flags))
    }

    /// The webhook's Service is all that has to be changed, to lead to a local process.
    fn lead_webhook_here(&self) {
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

    fn cli_command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(binary());
        command.env("SLIPWAY_SERVER", format!("https://{}", self.server_address));
        command
            .env("SLIPWAY_CA_FILE", self.host.path("ca.crt"))
            .env("SLIPWAY_TOKEN_FILE", self.host.path("admin.token"));
        command.args(arguments.split_whitespace());
        command
    }

    fn cli(&self, arguments: &str) -> Output {
        run(&mut self.cli_command(arguments), b"")
    }

    #[track_caller]
    fn await_output(&self, arguments: &str, text: &str) {
        eventually(text, || self.cli(arguments).stdout, |said| said.contains(text));
    }

    fn with_kubeconfig(&self, mut command: Command, arguments: &str) -> Output {
        run(command.env("KUBECONFIG", &self.kubernetes.kubeconfig).args(arguments.split_whitespace()), b"")
    }

    /// The CLI, with no server.
    fn offline(&self, arguments: &str) -> Output {
        self.with_kubeconfig(self.host.command(binary()), arguments)
    }

    fn kubectl(&self, arguments: &str) -> Output {
        self.with_kubeconfig(self.host.command(tool("kubectl")), arguments)
    }

    fn patch(&self, pod: &Json, rest: &str) -> Output {
        self.kubectl(&format!("patch pod -n shop {} --type merge -p {rest}", name(pod)))
    }

    fn await_policy(&self, gated: &Json) {
        until("the policy is in force", || {
            self.patch(gated, &format!("{UNGATE} --dry-run=server")).code != 0
        });
    }

    /// What admission makes of a new pod in `shop`.
    fn admit(&self) -> Result<Json, String> {
        let trial = merged(pod("shop", "trial", "1m", json!({})), json!({"apiVersion": "v1"}));
        self.kubernetes.call(Method::POST, "/api/v1/namespaces/shop/pods?dryRun=All", Some(&trial))
    }

    /// Returns the names of two Deployments: one under the scheduling gate, and one under the permit scheduler.
    fn roll_out(&self, app: &str) -> [String; 2] {
        let [gated, permit] = [format!("{app}-gated"), format!("{app}-permit")];
        self.kubernetes.create(deployment("shop", &gated, 2, "10m", json!({})));
        self.kubernetes.create(deployment("shop", &permit, 2, "10m", json!({"schedulerName": "slipway"})));
        [gated, permit]
    }

    /// Returns a held pod of each of those.
    fn hold(&self, app: &str) -> [Json; 2] {
        self.roll_out(app).map(|name| self.kubernetes.await_held(&name, 2, "sign-off").remove(0))
    }

    fn start_bypass_scheduler(&self) -> Process {
        self.replay(&self.running("slipway-bypass-scheduler")).kube_scheduler("", json!({}))
    }
}

#[test]
fn the_servers_chart_keeps_its_certificate_and_token_when_it_moves_off_the_bundled_database() {
    let site = Site::start();
    helm(&site.host, "install", "slipway-server", "-n slipway --set postgres.enabled=true").ok();
    // With no volumes here it stays Pending.
    until("the database's pod is let in", || {
        site.kubernetes.get("Pod", "slipway/slipway-server-postgres-0").is_object()
    });
    let generated = || ["slipway-server-tls", "slipway-server-admin"].map(|name| site.secret(name));
    let before = generated();
    helm(&site.host, "upgrade", "slipway-server", "-n slipway --set database.existingSecret=database").ok();
    assert!(generated() == before);

    let pod = site.kubernetes.get("Deployment", "slipway/slipway-server")["spec"]["template"]["spec"].take();
    let _server = site
        .host
        .spawn("server", &mut site.replay(&pod).slipway(&format!("--listen {}", site.server_address)));
    until("it has made its tables there", || {
        site.postgres.query("SELECT to_regclass('clusters')") == "clusters"
    });
}

#[test]
fn the_agents_chart_installs_once_in_a_cluster_and_its_gate_holds_pods_until_their_checks_pass() {
    let Installed { site, .. } = &Site::start().install();
    helm(&site.host, "install", "slipway-agents", &format!("{} -n default", site.agent_values()))
        .fails(1, "exists and cannot be imported");
    site.running("slipway-autoscaler");
    site.running("slipway-canary");
    site.hold("web");
    for app in ["web-gated", "web-permit"] {
        site.cli(&format!("approve sign-off -n shop --workload {app} --version 1")).ok();
        site.kubernetes.await_running(app, 2);
    }
    assert_eq!(site.kubernetes.refusals(), [""; 0]);
}

#[test]
fn not_even_an_admin_may_lift_the_gate_or_forge_a_reservation_outside_the_break_glass_group() {
    let Installed { site, .. } = &Site::start().install();
    let [gated, permit] = &site.hold("web");
    site.await_policy(gated);
    site.patch(gated, UNGATE).fails(1, "may remove the scheduling gate");
    let forged = r#"{"metadata":{"annotations":{"slipway.dev/reserved-node":"b"}}}"#;
    site.patch(permit, forged).fails(1, "slipway.dev/reserved-node");
    site.patch(permit, &format!("{forged} --subresource status")).fails(1, "slipway.dev/reserved-node");

    let create_job = |name: &str| site.kubectl(&format!("create job {name} --image x --dry-run=server"));
    until("the names of checks' Jobs are the agent's", || create_job("slipway-check-1").code != 0);
    create_job("slipway-check-1").fails(1, "only Slipway's scheduler agent may make a Job");
    create_job("migrate").ok();

    site.patch(gated, r#"{"metadata":{"labels":{"team":"shop"}}}"#).ok();
    site.patch(
        gated,
        &format!("{UNGATE} --as on-call --as-group system:masters --as-group slipway:break-glass"),
    )
    .ok();
}

#[test]
fn a_bypass_frees_the_pods_with_everything_dead_and_outlasts_an_upgrade() {
    let Installed { site, server, agent, _permit_scheduler } = Site::start().install();
    site.hold("web");
    drop((agent, server));
    assert!(site.admit().unwrap_err().contains("failed calling webhook"));

    site.offline("bypass on -n default").fails(8, "installed in slipway, not in default");
    assert!(site.offline("bypass on --reason outage").ok().contains("Freed 2 gated pods."));
    assert!(site.offline("bypass on").ok().contains("(outage)"), "it may be run again");
    let _bypass_scheduler = site.start_bypass_scheduler();
    let pods = site.kubernetes.await_running("web-gated", 2);
    assert!(pods.iter().all(|pod| pod["metadata"]["annotations"]["slipway.dev/bypassed"].is_string()));
    site.kubernetes.await_running("web-permit", 2);

    // An upgrade may be what mends the agents.
    let certificate = site.secret("slipway-webhook-tls");
    let values = format!("{},image.tag=next --force-conflicts", site.agent_values());
    helm(&site.host, "upgrade", "slipway-agents", &values).ok();
    assert!(site.secret("slipway-webhook-tls") == certificate);
    let webhook = &site.kubernetes.get("MutatingWebhookConfiguration", "slipway")["webhooks"][0];
    assert_eq!(webhook["matchConditions"][0]["expression"], "false");
    for app in site.roll_out("api") {
        site.kubernetes.await_running(&app, 2);
    }
}

#[test]
fn an_agent_that_comes_back_obeys_a_bypass_records_it_and_holds_pods_again_after_it() {
    let Installed { site, server: _server, agent, _permit_scheduler } = Site::start().install();
    site.hold("web");
    drop(agent);
    site.offline("bypass on --reason outage").ok();
    site.kubernetes.await_running("web-gated", 2);

    let _agent = site.start_agent();
    site.await_output("status", "no pod is held: it was turned on by admin");
    site.await_output("get decisions --action BypassOn -o wide", "(outage)");
    site.kubernetes.create(pod(
        "shop",
        "own-gate",
        "10m",
        json!({"schedulingGates": [{"name": "slipway.dev/checks"}]}),
    ));
    site.kubernetes.await_running("own-gate", 1);

    assert!(
        site.offline("bypass off").ok().contains("Deleted the Deployment slipway/slipway-bypass-scheduler.")
    );
    site.offline("bypass off").ok();
    site.await_output("get decisions --action BypassOff -o wide", "and off by admin");
    site.await_output("status", "ran unchecked");
    until("the webhook is back", || site.admit().is_ok_and(|pod| pod["spec"]["schedulingGates"].is_array()));
    let [gated, _] = &site.hold("cart");
    site.await_policy(gated);
    assert_eq!(site.kubernetes.refusals(), [""; 0]);
}

#[test]
fn pause_finds_the_namespace_in_which_the_autoscaler_has_run() {
    let site = Site::start();
    site.offline("pause").fails(3, "no autoscaler agent has run");
    let metadata = json!({"name": "slipway-autoscaler-config", "namespace": "slipway"});
    site.kubernetes.create(json!({"kind": "ConfigMap", "metadata": metadata}));
    site.offline("pause").ok();
    assert!(site.kubernetes.get("ConfigMap", "slipway/slipway-pause")["data"]["all"].is_string());
}

#[test]
fn the_documented_way_to_uninstall_strands_no_pod() {
    let Installed { site, .. } = &Site::start().install();
    let kubernetes = &site.kubernetes;
    site.hold("cart");
    site.offline("bypass on").ok();
    for chart in ["slipway-agents", "slipway-server"] {
        helm(&site.host, "uninstall", chart, "-n slipway").ok();
    }
    kubernetes.await_running("cart-gated", 2);
    kubernetes.create(pod("shop", "afterwards", "10m", json!({})));
    kubernetes.await_running("afterwards", 1);
    eventually("Slipway's pods have gone", || kubernetes.list("Pod", "slipway", "").len(), |pods| *pods == 0);
    for kind in ["MutatingWebhookConfiguration", "ValidatingAdmissionPolicy"] {
        assert!(kubernetes.list(kind, "", "").is_empty(), "{kind}");
    }
}
