//! A store with a long past: what is pruned, and what a new pod or a `wait` has to touch.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::json;
use slipway_api::mirror::Watch;
use slipway_api::pb::{self, change::Change, report::Report};
use slipway_integration::history::add_old_revisions;
use slipway_integration::host::block_on;
use slipway_integration::objects::{deployment, name, spec};
use slipway_integration::{eventually, until};

use crate::gate::{approve, gated};
use crate::server;
use crate::store::{report, revision};

fn versions(update: &pb::Update) -> Vec<&str> {
    fn version(change: &pb::Change) -> &str {
        match &change.change {
            Some(Change::Revision(revision)) => &revision.version,
            other => panic!("{other:?} was not asked for"),
        }
    }
    update.changes.iter().map(version).collect()
}

#[test]
fn a_watch_of_some_revisions_is_sent_those_alone() {
    let (_host, postgres, server) = server(false, &[]);
    let client = server.client();
    server.apply(&[spec("Check", "a", "external: {}")]);
    add_old_revisions(&postgres, "shop", "a", 3);
    let digest = format!("sha256:{}", "ab".repeat(32));
    let seen = [revision("1", &format!("web:1@{digest}"), &["a"]), revision("2", "web", &["a"])];
    assert!(report(&client, seen.clone().map(Report::Seen).into()).is_empty());
    let watch = |only| Watch::of_revisions(client.clone(), "default", only);
    let shop = || pb::RevisionSelector { namespace: "shop".into(), ..Default::default() };

    for (only, expected) in [
        (pb::RevisionSelector { revision_id: seen[1].id.clone(), ..Default::default() }, vec!["2"]),
        (pb::RevisionSelector { workload: "web".into(), ..shop() }, vec!["2", "1"]),
        (pb::RevisionSelector { version: "b2".into(), ..shop() }, vec!["b2"]),
        (pb::RevisionSelector { image: "registry.example.com/ci:b3".into(), ..shop() }, vec!["b3"]),
        (pb::RevisionSelector { image: digest, ..shop() }, vec!["1"]),
        (pb::RevisionSelector { image: "web:latest".into(), ..shop() }, vec!["2"]),
        (pb::RevisionSelector { namespace: "other".into(), ..Default::default() }, vec![]),
    ] {
        assert_eq!(versions(&block_on(watch(only.clone()).next()).unwrap()), expected, "{only:?}");
    }

    let mut coming = watch(pb::RevisionSelector { version: "4".into(), ..shop() });
    block_on(coming.next()).unwrap();
    report(&client, ["3", "4"].map(|version| Report::Seen(revision(version, "web", &["a"]))).into());
    assert_eq!(versions(&block_on(coming.next()).unwrap()), ["4"]);

    let refusal = block_on(watch(pb::RevisionSelector::default()).next()).unwrap_err();
    assert!(refusal.message().contains("only.namespace"), "{refusal}");
}

#[test]
fn a_new_pod_and_a_new_leader_rewrite_no_old_page_and_the_pages_outlast_the_server() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(deployment("shop", "web", 1, "100m", json!({})));
    kubernetes.await_held("web", 1, "sign-off");
    approve(&sandbox, "web", "1");
    kubernetes.await_running("web", 1);
    agent.process.stop(Signal::SIGTERM);
    // The release of web ends up in the oldest page.
    add_old_revisions(&sandbox.postgres, "ci", "sign-off", 3000);
    sandbox
        .postgres
        .query("UPDATE revisions SET created_at = now() - interval '1 day' WHERE workload = 'web'");
    kubernetes.delete("ConfigMap", "kube-system/slipway-scheduler-config");

    let agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    let head = || kubernetes.get("ConfigMap", "kube-system/slipway-scheduler-config");
    until("the history is kept", || !head().is_null());
    let pages = || -> BTreeSet<String> {
        let shards = kubernetes.list("ConfigMap", "kube-system", "slipway.dev/shard-of");
        shards.iter().map(|shard| format!("{} {}", name(shard), shard["metadata"]["uid"])).collect()
    };
    let before = pages();
    assert!(before.len() > 10, "{before:?}");

    agent.process.stop(Signal::SIGTERM);
    let agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    let written = head()["metadata"]["resourceVersion"].clone();
    kubernetes.create(deployment("shop", "api", 1, "100m", json!({})));
    kubernetes.await_held("api", 1, "sign-off");
    until("the new revision is kept", || head()["metadata"]["resourceVersion"] != written);
    // The agent may have had news of web.
    assert!(before.difference(&pages()).count() <= 1);

    sandbox.server.stop(Signal::SIGKILL);
    agent.process.stop(Signal::SIGKILL);
    let _agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"replicas": 2}}));
    kubernetes.await_running("web", 2);
}

#[test]
fn the_last_releases_of_a_workload_go_once_it_has_had_no_pod_for_400_days() {
    let (_host, postgres, _server) = server(false, &["--run-retention=1s"]);
    postgres.query("INSERT INTO clusters (name) VALUES ('default')");
    postgres.query(
        "INSERT INTO revisions (cluster, id, namespace, workload, version, images, traceparent, created_at, seen_at, released_at, revocations)
         SELECT 'default', workload || days, 'shop', workload, days, '{}', '', at, at, at, 0
         FROM (VALUES ('preview', 401), ('yearly', 366), ('yearly', 731)) old (workload, days),
              LATERAL (SELECT now() - days * interval '1 day' AS at) past",
    );
    let left = || postgres.query("SELECT string_agg(id, ' ' ORDER BY id) FROM revisions");
    eventually("the abandoned workload is pruned", left, |left| left == "yearly366 yearly731");
}

#[test]
fn old_versions_of_a_spec_and_long_dead_tokens_are_pruned() {
    let (_host, postgres, server) = server(true, &["--change-retention=1s"]);
    server.apply(&[spec("Check", "a", "external: {}")]);
    for name in ["old", "recent", "alive"] {
        server.token(name, "--role viewer");
    }
    postgres.query(
        "INSERT INTO history SELECT cluster, kind, name, n, outcome, spec, labels, annotations, source, updated_by, updated_at
         FROM history, generate_series(2, 150) n;
         UPDATE history SET updated_at = now() - interval '401 days' WHERE version <> 7;
         UPDATE tokens SET revoked_at = now() - interval '401 days' WHERE name IN ('old', 'first-admin');
         UPDATE tokens SET expires_at = now() - interval '399 days' WHERE name = 'recent'",
    );
    let left = || {
        postgres.query(
            "SELECT min(version), count(*), (SELECT string_agg(name, ' ' ORDER BY name) FROM tokens) FROM history",
        )
    };
    eventually("both are pruned", left, |left| left == "7|101|alive first-admin recent");
}
