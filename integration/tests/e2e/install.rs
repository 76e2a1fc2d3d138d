//! A real `helm install`, `upgrade` and `uninstall`, with the installed pods run as processes, and `slipway bypass`.

use reqwest::Method;
use serde_json::{Value as Json, json};
use slipway_integration::chart::{self, AGENT_VALUES, helm};
use slipway_integration::host::{Host, binary, block_on, free_port, tool};
use slipway_integration::kubernetes::Kubernetes;
use slipway_integration::machines::{Machines, register};
use slipway_integration::objects::{deployment, merged, name, namespace, node, pod, spec};
use slipway_integration::postgres::Postgres;
use slipway_integration::replay::{Replay, decoded};
use slipway_integration::server::run;
use slipway_integration::{eventually, until};

const UNGATE: &str = r#"{"spec":{"schedulingGates":null}}"#;

#[test]
fn the_charts_install_guard_the_gate_can_be_bypassed_with_everything_dead_and_uninstall() {
    let host = Host::new();
    let (kubernetes, postgres) = (Kubernetes::launch(&host, true), Postgres::start(&host));
    kubernetes.await_ready();
    kubernetes.start_controllers();
    kubernetes.start_scheduler("default-scheduler", json!({}));
    let mut machines = Machines::start(&kubernetes, None);
    machines.start_kubelets(&host, &kubernetes);
    block_on(register(&kubernetes.api, &node("a", "16", json!({})))).unwrap();
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    kubernetes.create(merged(namespace("slipway", false), restricted));
    let secret = |name: &str| kubernetes.get("Secret", &format!("slipway/{name}"))["data"].take();
    // A pod that the controllers made and the restricted profile let in.
    let running = |workload: &str| {
        let is_its = |pod: &Json| {
            name(pod).starts_with(workload)
                && pod["status"]["phase"] == "Running"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        eventually(
            &format!("{workload} runs"),
            || kubernetes.list("Pod", "slipway", "").into_iter().find(is_its),
            Option::is_some,
        )
        .unwrap()["spec"]
            .take()
    };
    let replay = |pod| Replay { host: &host, kubernetes: &kubernetes, namespace: "slipway", pod };

    // The server, first on the bundled database and then on a real one.
    helm(&host, "install", "slipway-server", "-n slipway --set postgres.enabled=true").ok();
    // With no volumes here it stays Pending.
    until("the database's pod is let in", || {
        kubernetes.get("Pod", "slipway/slipway-server-postgres-0").is_object()
    });
    let generated = || ["slipway-server-tls", "slipway-server-admin"].map(secret);
    let before = generated();
    kubernetes.create(json!({"kind": "Secret", "metadata": {"name": "database", "namespace": "slipway"}, "stringData": {"url": postgres.url()}}));
    helm(&host, "upgrade", "slipway-server", "-n slipway --set database.existingSecret=database").ok();
    assert!(generated() == before, "an upgrade keeps the certificate and the token");
    let (address, server_pod) = (
        format!("127.0.0.1:{}", free_port()),
        kubernetes.get("Deployment", "slipway/slipway-server")["spec"]["template"]["spec"].take(),
    );
    let server = host.spawn("server", &mut replay(&server_pod).slipway(&format!("--listen {address}")));
    let (ca, admin) = (decoded(&before[0]["ca.crt"]), decoded(&before[1]["token"]));
    let variables = [
        ("SLIPWAY_SERVER", format!("https://{address}")),
        ("SLIPWAY_CA_FILE", host.write("ca.crt", &ca)),
        ("SLIPWAY_TOKEN_FILE", host.write("admin.token", admin)),
    ];
    let cli = |arguments: &str, input: &str| {
        run(
            host.command(binary()).envs(variables.clone()).args(arguments.split_whitespace()),
            input.as_bytes(),
        )
    };
    server.await_ready(|| cli("get gates", "").code == 0);
    cli(
        "apply -f -",
        &[
            spec("Check", "sign-off", "external: {}"),
            spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
        ]
        .join("---\n"),
    )
    .ok();

    // The agents. The webhook's Service is all that has to be changed, to lead to a local process.
    chart::create_agent_secrets(
        &kubernetes,
        "slipway",
        &cli("token create agents --role agent", "").ok(),
        &ca,
    );
    let values = format!("-n slipway --set {AGENT_VALUES},server.url=https://{address}");
    helm(&host, "install", "slipway-agents", &values).ok();
    helm(&host, "install", "slipway-agents", &format!("{values} -n default"))
        .fails(1, "exists and cannot be imported");
    chart::await_roles(&kubernetes, "slipway", "scheduler");
    let [scheduler_pod, ..] = ["slipway-scheduler", "slipway-autoscaler", "slipway-canary"].map(running);
    let (extender, port) = (format!("127.0.0.1:{}", free_port()), free_port());
    let start_agent = || {
        let flags =
            format!("--extender-listen {extender} --webhook-listen 127.0.0.1:{port} --lease-duration 10s");
        host.spawn("scheduler", &mut replay(&scheduler_pod).slipway(&flags))
    };
    let (agent, _permit_scheduler) =
        (start_agent(), replay(&scheduler_pod).kube_scheduler(&extender, json!({})));
    let lead_here = || {
        kubernetes.patch(
            "Service",
            "slipway/slipway-webhook",
            merged(
                json!({"spec": chart::on_loopback()}),
                json!({"spec": {"clusterIP": null, "clusterIPs": null}}),
            ),
        );
        let mut webhooks = kubernetes.get("MutatingWebhookConfiguration", "slipway")["webhooks"].take();
        for webhook in webhooks.as_array_mut().unwrap() {
            webhook["clientConfig"]["service"]["port"] = port.into();
        }
        kubernetes.patch("MutatingWebhookConfiguration", "slipway", json!({"webhooks": webhooks}));
    };
    lead_here();
    chart::await_webhook(&kubernetes);
    kubernetes.create(namespace("shop", true));
    let roll_out = |app: &str| {
        kubernetes.create(deployment("shop", &format!("{app}-gated"), 2, "10m", json!({})));
        kubernetes.create(deployment(
            "shop",
            &format!("{app}-permit"),
            2,
            "10m",
            json!({"schedulerName": "slipway"}),
        ));
        [format!("{app}-gated"), format!("{app}-permit")]
    };
    let held = roll_out("web").map(|app| kubernetes.await_held(&app, 2, "sign-off"));

    // Not even an admin may lift the gate or forge a reservation, outside the break-glass group.
    let kubectl = |arguments: &str| {
        run(
            host.command(tool("kubectl"))
                .env("KUBECONFIG", &kubernetes.kubeconfig)
                .args(arguments.split_whitespace()),
            b"",
        )
    };
    let patch =
        |pod: &Json, rest: &str| kubectl(&format!("patch pod -n shop {} --type merge -p {rest}", name(pod)));
    until("the policy is in force", || patch(&held[0][0], &format!("{UNGATE} --dry-run=server")).code != 0);
    patch(&held[0][0], UNGATE).fails(1, "may remove the scheduling gate");
    let forged = r#"{"metadata":{"annotations":{"slipway.dev/reserved-node":"b"}}}"#;
    patch(&held[1][0], forged).fails(1, "slipway.dev/reserved-node");
    patch(&held[1][0], &format!("{forged} --subresource status")).fails(1, "slipway.dev/reserved-node");
    let create_job = |name: &str| kubectl(&format!("create job {name} --image x --dry-run=server"));
    until("the names of checks' Jobs are the agent's", || create_job("slipway-check-1").code != 0);
    create_job("slipway-check-1").fails(1, "only Slipway's scheduler agent may make a Job");
    create_job("migrate").ok();
    patch(&held[0][0], r#"{"metadata":{"labels":{"team":"shop"}}}"#).ok();
    patch(
        &held[0][0],
        &format!("{UNGATE} --as on-call --as-group system:masters --as-group slipway:break-glass"),
    )
    .ok();

    // With the server and the agent dead, nothing starts.
    drop((agent, server));
    let admit = || {
        kubernetes.call(
            Method::POST,
            "/api/v1/namespaces/shop/pods?dryRun=All",
            Some(&merged(pod("shop", "trial", "1m", json!({})), json!({"apiVersion": "v1"}))),
        )
    };
    assert!(admit().unwrap_err().contains("failed calling webhook"));
    let offline = |arguments: &str| {
        run(
            host.command(binary())
                .env("KUBECONFIG", &kubernetes.kubeconfig)
                .args(arguments.split_whitespace()),
            b"",
        )
    };
    offline("bypass on -n default").fails(8, "installed in slipway, not in default");
    assert!(offline("bypass on --reason outage").ok().contains("Freed 1 gated pod."));
    assert!(offline("bypass on").ok().contains("(outage)"), "it may be run again");
    let bypass_pod = running("slipway-bypass-scheduler");
    let bypass_scheduler = replay(&bypass_pod).kube_scheduler("", json!({}));
    let pods = kubernetes.await_running("web-gated", 2);
    assert!(pods.iter().any(|pod| pod["metadata"]["annotations"]["slipway.dev/bypassed"].is_string()));
    kubernetes.await_running("web-permit", 2);

    // An upgrade, which may be what mends the agents, leaves the bypass on.
    let certificate = secret("slipway-webhook-tls");
    helm(&host, "upgrade", "slipway-agents", &format!("{values},image.tag=next --force-conflicts")).ok();
    assert!(secret("slipway-webhook-tls") == certificate);
    assert_eq!(
        kubernetes.get("MutatingWebhookConfiguration", "slipway")["webhooks"][0]["matchConditions"][0]["expression"],
        "false"
    );
    roll_out("api").iter().for_each(|app| _ = kubernetes.await_running(app, 2));

    // An agent that comes back obeys the bypass, and puts it on record.
    let _server = host.spawn("server", &mut replay(&server_pod).slipway(&format!("--listen {address}")));
    let _agent = start_agent();
    let says = |arguments: &str, text: &str| {
        drop(eventually(text, || cli(arguments, "").stdout, |said| said.contains(text)))
    };
    says("status", "no pod is held: it was turned on by admin");
    says("get decisions --action BypassOn -o wide", "(outage)");
    kubernetes.create(pod(
        "shop",
        "own-gate",
        "10m",
        json!({"schedulingGates": [{"name": "slipway.dev/checks"}]}),
    ));
    kubernetes.await_running("own-gate", 1);

    lead_here();
    assert!(offline("bypass off").ok().contains("Deleted the Deployment slipway/slipway-bypass-scheduler."));
    offline("bypass off").ok();
    drop(bypass_scheduler);
    says("get decisions --action BypassOff -o wide", "and off by admin");
    says("status", "ran unchecked");
    until("the webhook is back", || admit().is_ok_and(|pod| pod["spec"]["schedulingGates"].is_array()));
    let held = roll_out("cart").map(|app| kubernetes.await_held(&app, 2, "sign-off"));
    until("the policy is back", || patch(&held[0][0], &format!("{UNGATE} --dry-run=server")).code != 0);
    cli("approve sign-off -n shop --workload cart-permit --version 1", "").ok();
    kubernetes.await_running("cart-permit", 2);
    assert_eq!(kubernetes.refusals(), [""; 0]);

    offline("pause").fails(3, "no autoscaler agent has run");
    kubernetes.create(json!({"kind": "ConfigMap", "metadata": {"name": "slipway-autoscaler-config", "namespace": "slipway"}}));
    offline("pause").ok();
    assert!(kubernetes.get("ConfigMap", "slipway/slipway-pause")["data"]["all"].is_string());

    // The documented way out strands no pod.
    offline("bypass on").ok();
    ["slipway-agents", "slipway-server"]
        .into_iter()
        .for_each(|chart| drop(helm(&host, "uninstall", chart, "-n slipway").ok()));
    kubernetes.await_running("cart-gated", 2);
    kubernetes.create(pod("shop", "afterwards", "10m", json!({})));
    kubernetes.await_running("afterwards", 1);
    eventually("Slipway's pods have gone", || kubernetes.list("Pod", "slipway", "").len(), |pods| *pods == 0);
    assert!(
        ["MutatingWebhookConfiguration", "ValidatingAdmissionPolicy"]
            .iter()
            .all(|kind| kubernetes.list(kind, "", "").is_empty())
    );
}
