//! Checks that run once for an app, with the real Job controller.

use serde_json::json;
use slipway_integration::eventually;
use slipway_integration::objects::{deployment, merged, spec};

use crate::gate::{approve, gated};

const SERVICES: [&str; 3] = ["web", "cart", "mail"];

#[test]
fn three_services_share_one_sign_off_and_one_migration_for_each_version() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    let job = "job: {template: {spec: {containers: [{name: migrate, image: exits-0}]}}}";
    sandbox.apply(&[
        spec("Check", "sign-off", "external: {}, per: app"),
        spec("Check", "migrate", &format!("{job}, per: app, after: [sign-off]")),
        spec("Check", "smoke", &format!("{job}, per: app")),
        spec("Gate", "shop", "namespaces: [shop], checks: [migrate], postChecks: [smoke]"),
    ]);
    let label =
        json!({"spec": {"template": {"metadata": {"labels": {"app.kubernetes.io/part-of": "store"}}}}});
    for name in SERVICES {
        kubernetes.create(merged(deployment("shop", name, 1, "10m", json!({})), label.clone()));
    }
    let approve_one_and_count_jobs = |version: &str| {
        let waiting =
            || sandbox.server.items(&format!("get runs sign-off --version {version} --state Running")).len();
        eventually("all of them wait", waiting, |count| *count == 3);
        approve(&sandbox, "cart", version);
        for name in SERVICES {
            sandbox
                .server
                .cli(&format!("wait -n shop --image {name}:{version} --until verified --timeout 2m"))
                .ok();
        }
        kubernetes.list("Job", "shop", "")
    };
    let jobs = approve_one_and_count_jobs("1");
    assert_eq!(jobs.len(), 2);
    let environment = jobs[0]["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    assert!(environment.contains(&json!({"name": "SLIPWAY_APP", "value": "store"})), "{environment:?}");

    for name in SERVICES {
        let containers = json!([{"name": "main", "image": format!("{name}:2")}]);
        let update = json!({"spec": {"template": {"spec": {"containers": containers}}}});
        kubernetes.try_merge("Deployment", &format!("shop/{name}"), update).unwrap();
    }
    assert_eq!(approve_one_and_count_jobs("2").len(), 4);

    sandbox.server.cli("revoke sign-off -n shop --image mail:2").ok();
    assert_eq!(sandbox.server.items("get runs sign-off --state Revoked").len(), 3);
}
