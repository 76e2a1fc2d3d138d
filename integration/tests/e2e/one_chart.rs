//! The chart `slipway`: what it renders, and its keeper.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use slipway_integration::chart::{AGENT_VALUES, CHARTS, find, helm, render};
use slipway_integration::host::{Host, tool};
use slipway_integration::objects::{name, now};
use slipway_integration::server::run;
use slipway_integration::{Sandbox, until};

use crate::site::Site;

const LEAST: &str = "--kube-version v1.34.1 --set global.slipwayImage.registry=r.example.com";

#[test]
fn it_renders_the_same_every_time_with_no_secret_and_one_image() {
    let host = Host::new();
    helm(&host, "lint", "slipway", &format!("--strict {LEAST}")).ok();
    let flags = format!(
        "{LEAST},keeper.lifetime=48h,keeper.extraHosts={{s.example.com}},keeper.resources.limits.cpu=3"
    );
    let objects = render(&host, "slipway", &flags);
    assert!(objects == render(&host, "slipway", &flags));
    assert!(objects.iter().all(|object| object["kind"] != "Secret"));
    for object in
        objects.iter().filter(|object| ["Deployment", "Job"].iter().any(|kind| object["kind"] == *kind))
    {
        let image = object["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap();
        assert!(image.starts_with("r.example.com/slipway:"), "{} runs {image}", name(object));
    }
    let keeper = &find(&objects, "Deployment", "slipway-keeper")["spec"]["template"]["spec"]["containers"][0];
    assert!(
        ["--lifetime=48h", ",s.example.com"].iter().all(|text| keeper["args"].to_string().contains(text))
    );
    assert_eq!(keeper["resources"]["limits"]["cpu"], 3);
    let server = find(&objects, "Deployment", "slipway-server").to_string();
    assert!(server.contains("--secrets-dir=") && server.contains(r#""secretName":"slipway-notifiers""#));
    helm(&host, "template", "slipway", "--kube-version v1.34.1 --set image.registry=r")
        .fails(1, "global.slipwayImage");
}

#[test]
fn a_copied_chart_renders_with_its_rules_and_the_webhook_takes_a_secret() {
    let host = Host::new();
    for (chart, values) in [("slipway-agents", AGENT_VALUES), ("slipway-server", "postgres.enabled=true")] {
        run(host.command("cp").args(["-RP", &format!("{CHARTS}/{chart}"), "."]), b"").ok();
        let values = format!("{values},prometheusRule.enabled=true,dashboard.enabled=true");
        let flags = ["template", chart, "--kube-version=v1.34.1", "--set", &values];
        assert!(run(host.command(tool("helm")).args(flags), b"").ok().contains("alert: Slipway"));
    }
    let ca = host.certificates("mine");
    let webhook =
        "--set scheduler.webhook.existingSecret=mine --set-file scheduler.webhook.caBundle=mine-ca.crt";
    let objects =
        render(&host, "slipway-agents", &format!("--kube-version v1.34.1 --set {AGENT_VALUES} {webhook}"));
    assert!(objects.iter().all(|object| object["kind"] != "Secret"));
    assert!(find(&objects, "Deployment", "slipway-scheduler").to_string().contains(r#""secretName":"mine""#));
    let webhooks = &find(&objects, "MutatingWebhookConfiguration", "slipway")["webhooks"];
    assert_eq!(slipway_integration::replay::decoded(&webhooks[0]["clientConfig"]["caBundle"]), ca);
}

#[test]
fn the_servers_chart_has_the_same_dashboard_and_rules_as_the_agents() {
    let files = |file: &str| {
        ["slipway-server", "slipway-agents"].map(|chart| {
            let text = std::fs::read_to_string(format!("{CHARTS}/{chart}/files/{file}")).unwrap();
            serde_saphyr::from_str::<Json>(&text).unwrap()
        })
    };
    let ([own_dashboard, dashboard], [own_rules, rules]) = (files("dashboard.json"), files("alerts.yaml"));
    assert!(own_dashboard == dashboard);
    assert!(rules["groups"].as_array().unwrap().contains(&own_rules["groups"][0]));
}

#[test]
fn the_keeper_makes_the_secrets_renews_them_in_time_and_replaces_a_revoked_token() {
    let site = Site::start();
    let database = "server.postgres.enabled=false,server.database.existingSecret=database";
    let address = &site.server_address;
    helm(
        &site.host,
        "install",
        "slipway",
        &format!("-n slipway --set {database},agents.server.url=https://{address}"),
    )
    .ok();
    let pod = site.running("slipway-keeper");
    let _keeper = site.host.spawn("keeper", &mut site.replay(&pod).slipway("--lifetime 72h"));
    let server = site.start_server_with("slipway-tls", "slipway-admin");

    let current = || {
        let secrets =
            ["slipway-tls", "slipway-webhook-certificate", "slipway-agent-token", "slipway-deployer-token"];
        BTreeMap::from(secrets.map(|name| (name, site.secret(name))))
    };
    until("all are made", || current().values().all(Json::is_object));
    let (first, lasting) = (current(), ["slipway-ca", "slipway-admin"].map(|name| site.secret(name)));
    let webhook = site.kubernetes.get("MutatingWebhookConfiguration", "slipway");
    assert_eq!(webhook["webhooks"][0]["clientConfig"]["caBundle"], lasting[0]["tls.crt"]);

    let as_deployer = || {
        let file = site.host.write("deployer.token", site.secret_value("slipway-deployer-token", "token"));
        site.cli(&format!("get gates --token-file {file}")).code
    };
    assert_eq!(as_deployer(), 0);
    let annotations =
        site.kubernetes.get("Secret", "slipway/slipway-deployer-token")["metadata"]["annotations"].take();
    site.cli(&format!("token revoke {}", annotations["slipway.dev/subject"].as_str().unwrap())).ok();
    until("it has been replaced", || as_deployer() == 0);
    let due: jiff::Timestamp = annotations["slipway.dev/renew-at"].as_str().unwrap().parse().unwrap();
    assert_eq!(due.duration_since(jiff::Timestamp::now()).as_hours(), 47);
    assert!(current()["slipway-tls"] == first["slipway-tls"]);

    let before = current();
    let overdue = json!({"metadata": {"annotations": {"slipway.dev/renew-at": now()}}});
    for name in before.keys() {
        site.kubernetes.patch("Secret", &format!("slipway/{name}"), overdue.clone());
    }
    until("all are renewed", || current().iter().all(|(name, secret)| *secret != before[name]));
    assert!(lasting == ["slipway-ca", "slipway-admin"].map(|name| site.secret(name)));

    // Clients go on with the CA's old certificate.
    site.kubernetes.patch("Secret", "slipway/slipway-ca", overdue);
    until("the CA is renewed", || site.secret("slipway-tls")["ca.crt"] != lasting[0]["tls.crt"]);
    drop(server);
    let server_pod = site.running("slipway-server");
    let server =
        site.host.spawn("server", &mut site.replay(&server_pod).slipway(&format!("--listen {address}")));
    server.await_ready(|| as_deployer() == 0);
}

#[test]
fn outside_aws_the_autoscaler_starts_only_if_it_is_told_to() {
    let sandbox = Sandbox::with_aws();
    let spawn =
        |flags| sandbox.spawn_agent_with("autoscaler", flags, |command| _ = command.env_remove("AWS_REGION"));
    let strict = spawn("");
    until("it has given up", || strict.process.exit_status().is_some());
    assert!(strict.process.log().contains("no AWS region is configured"));

    let _lenient = spawn("--start-without-region").ready();
    sandbox.server.apply(&[crate::scale_up::group("main", "")]);
    sandbox.await_output("status", "missing signing region");
}
