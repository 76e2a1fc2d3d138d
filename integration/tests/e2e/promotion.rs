//! Promotion, between two control planes that share a server.

use serde_json::{Value as Json, json};
use slipway_integration::objects::{deployment, namespace, node, spec};
use slipway_integration::{Sandbox, eventually};

use crate::gate::{approve, gated};

#[test]
fn an_image_is_promoted_after_its_soak_and_a_revocation_withdraws_an_unused_pass() {
    let (staging, _staging_agent) = gated("");
    let (server, prod) = (&staging.server, Sandbox::start());
    let token = server.token("prod-agents", "--role agent --cluster prod");
    let (url, ca) = (&server.options.server, staging.host.path("server-ca.crt"));
    let flags =
        format!("{} --server {url} --cluster prod --token-file {token} --ca-file {ca}", prod.gate_flags());
    let specs = [
        spec("Check", "staged", "promoted: {cluster: default, soak: 5s}"),
        spec("Check", "go", "external: {}"),
        spec("Gate", "shop", "namespaces: [shop], checks: [staged, go]"),
    ];
    server.cli_with("apply -f - --cluster prod", specs.join("---\n")).ok();
    let _prod_agent = prod.agent("scheduler", &flags);
    prod.install_webhook();
    prod.add_node(node("a", "4", json!({})));
    prod.kubernetes.create(namespace("shop", true));

    let run_of = |app: &str| {
        server
            .items(&format!("get runs staged --cluster prod -n shop --workload {app}"))
            .pop()
            .unwrap_or_default()
    };
    let await_run = |app: &str, state: &str, text: &str| {
        let is_so = |run: &Json| run["state"] == state && run["message"].to_string().contains(text);
        eventually(&format!("{app} is {state}: {text}"), || run_of(app), is_so)
    };
    let go = |app: &str| {
        server.cli(&format!("approve go --cluster prod -n shop --workload {app} --version 1")).ok()
    };
    for app in ["web", "cart"] {
        prod.kubernetes.create(deployment("shop", app, 1, "10m", json!({})));
        await_run(app, "Running", "nothing that has a check in default has run");
        staging.kubernetes.create(deployment("shop", app, 1, "10m", json!({})));
        await_run(app, "Running", "has not been released");
    }
    go("web");
    let approved_at = jiff::Timestamp::now();
    approve(&staging, "web", "1");
    approve(&staging, "cart", "1");
    let passed = await_run("web", "Passed", "Ready for 5s");
    let passed_at: jiff::Timestamp = passed["finishedAt"].as_str().unwrap().parse().unwrap();
    assert!(passed_at.as_second() - approved_at.as_second() >= 5);
    prod.kubernetes.await_running("web", 1);
    await_run("cart", "Passed", "Ready for 5s");

    for app in ["web", "cart"] {
        server.cli(&format!("revoke sign-off -n shop --workload {app} --version 1")).ok();
    }
    assert_eq!([&run_of("web")["state"], &run_of("cart")["state"]], ["Passed", "Running"]);
    go("cart");
    prod.kubernetes.await_held("cart", 1, "was revoked in default");
    assert_eq!(server.items("get decisions --cluster prod --action WithdrawPromotion").len(), 1);
}
