//! Peers that stop answering without closing the connection, and Postgres as it is really run.

use nix::sys::signal::Signal;
use serde_json::json;
use slipway_integration::host::Host;
use slipway_integration::objects::{deployment, namespace, node, pod, spec};
use slipway_integration::postgres::Postgres;
use slipway_integration::relay::WatchProxy;
use slipway_integration::server::Server;
use slipway_integration::silencer::Silencer;
use slipway_integration::{Sandbox, until};

use crate::gate::{approve, gated};
use crate::scale_up::{group, on};
use crate::server;

fn sign_off(name: &str) -> String {
    spec("Check", name, "external: {}")
}

#[test]
fn an_agent_cut_off_from_the_api_server_says_that_its_view_is_stale_and_recovers() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    let relay = Silencer::start(kubernetes.address());
    let kubeconfig =
        kubernetes.account("kube-system", "slipway-scheduler", &format!("https://{}", relay.address));
    let agent = sandbox
        .spawn_agent_with("scheduler", &sandbox.gate_flags(), |command| {
            command.env("KUBECONFIG", kubeconfig);
        })
        .ready();
    sandbox.install_webhook();
    sandbox.add_node(node("a", "4", json!({})));
    kubernetes.create(namespace("shop", true));
    sandbox.apply(&[sign_off("sign-off"), spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]")]);
    kubernetes.create(deployment("shop", "web", 1, "100m", json!({})));
    kubernetes.await_held("web", 1, "sign-off");

    relay.silence_all();
    sandbox.await_output("status", "is stale");
    until("the agent is not ready", || !agent.is_ready());
    let metrics = agent.metrics();
    let silence = metrics.lines().find_map(|line| line.strip_prefix("slipway_agent_watch_silence_seconds "));
    assert!(silence.unwrap().parse::<u32>().unwrap() >= 35, "{silence:?}");

    relay.silence_open_connections();
    approve(&sandbox, "web", "1");
    kubernetes.await_running("web", 1);
    until("the agent is ready again", || agent.is_ready());
    until("the alert has gone", || !sandbox.server.cli("status").stdout.contains("is stale"));
}

#[test]
fn the_server_replaces_database_connections_that_have_gone_silent() {
    let host = Host::new();
    let postgres = Postgres::start(&host);
    let relay = Silencer::start(&postgres.address());
    let url = postgres.url().replace(&postgres.address(), &relay.address);
    let server = Server::new(&host, &postgres, false, &["--database-connections=3"]).with_database(&url);
    server.start();
    server.apply(&[sign_off("before")]);

    relay.silence_open_connections();
    until("a write succeeds", || server.cli_with("apply -f -", sign_off("after")).code == 0);

    relay.silence_all();
    until("the server is not ready", || !server.is_ready());
    relay.silence_open_connections();
    until("both writes can be read", || server.cli("get checks").stdout.contains("after"));
    assert_eq!(server.items("get checks").len(), 2);
}

#[test]
fn a_server_on_a_read_only_database_is_not_ready_until_it_takes_writes() {
    let (_host, postgres, server) = server(false, &[]);
    let set_read_only = |value: &str| {
        postgres.query(&format!("ALTER SYSTEM SET default_transaction_read_only = {value}"));
        postgres.query("SELECT pg_reload_conf()");
    };
    set_read_only("on");
    until("the server is not ready", || !server.is_ready());
    until("the log says why", || server.log().contains("read-only"));
    set_read_only("off");
    until("the server is ready", || server.is_ready());
    server.apply(&[sign_off("after")]);
}

#[test]
fn a_role_with_few_connections_is_named_and_a_smaller_pool_fits_it() {
    let host = Host::new();
    let postgres = Postgres::start(&host);
    postgres.query("CREATE ROLE few LOGIN PASSWORD 'few' CONNECTION LIMIT 3");
    postgres.query("CREATE DATABASE few OWNER few");
    let url = format!("postgres://few:few@{}/few", postgres.address());

    let greedy = Server::new(&host, &postgres, false, &[]).with_database(&url);
    greedy.start();
    assert!(greedy.log().contains("the role allows only 3 connections"), "{}", greedy.log());
    greedy.stop(Signal::SIGTERM);

    postgres.query("ALTER ROLE few CONNECTION LIMIT 100");
    let modest = Server::new(&host, &postgres, false, &["--database-connections=3"]).with_database(&url);
    modest.start();
    std::thread::scope(|scope| {
        for writer in 0..12 {
            let modest = &modest;
            scope.spawn(move || modest.apply(&[sign_off(&format!("check-{writer}"))]));
        }
    });
    let open = postgres.query("SELECT count(*) FROM pg_stat_activity WHERE usename = 'few'");
    assert!(open.parse::<u32>().unwrap() <= 3, "{open} connections are open");
}

#[test]
fn a_call_during_a_migration_is_told_so() {
    let (_host, postgres, server) = server(false, &[]);
    server.stop(Signal::SIGTERM);
    std::thread::scope(|scope| {
        scope.spawn(|| postgres.try_query("BEGIN; LOCK TABLE _sqlx_migrations; SELECT pg_sleep(100)"));
        let sleepers = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        until("the table is locked", || postgres.query(&format!("SELECT count(*) {sleepers}")) == "1");
        server.spawn();
        until("a call is refused", || server.cli("get checks").stderr.contains("preparing its database"));
        postgres.query(&format!("SELECT pg_terminate_backend(pid) {sleepers}"));
    });
    until("the server is ready", || server.is_ready());
}

#[test]
fn a_replica_that_is_cut_off_with_the_migration_lock_does_not_keep_the_other_unready() {
    let (host, postgres, server) = server(false, &[]);
    server.stop(Signal::SIGTERM);
    let relay = Silencer::start(&postgres.address());
    let url = postgres.url().replace(&postgres.address(), &relay.address);
    let cut_off = Server::new(&host, &postgres, false, &[]).with_database(&url);
    let count = |rows: &str| postgres.query(&format!("SELECT count(*) FROM {rows}"));
    std::thread::scope(|scope| {
        scope.spawn(|| postgres.try_query("BEGIN; LOCK TABLE _sqlx_migrations; SELECT pg_sleep(100)"));
        let sleepers = "pg_stat_activity WHERE wait_event = 'PgSleep'";
        until("the table is locked", || count(sleepers) == "1");
        cut_off.spawn();
        until("it holds the migration lock", || count("pg_locks WHERE locktype = 'advisory'") == "1");
        relay.silence_all();
        postgres.query(&format!("SELECT pg_terminate_backend(pid) FROM {sleepers}"));
    });
    server.start();
}

#[test]
fn the_server_follows_a_failover_and_is_not_ready_while_it_reaches_the_standby() {
    let (_host, postgres, server) = server(false, &[]);
    server.apply(&[sign_off("before")]);
    postgres.fail_over_to_standby();
    until("the log says why it waits", || server.log().contains("read-only"));
    assert!(!server.is_ready());
    postgres.promote();
    until("the server is ready", || server.is_ready());
    for n in 0..10 {
        server.apply(&[sign_off(&format!("after-{n}"))]);
    }
    assert_eq!(server.items("get checks").len(), 11);
}

#[test]
fn an_agent_whose_credentials_have_expired_reads_new_ones() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    // A token dies with the Secret that it is bound to.
    let secret = kubernetes
        .create(json!({"kind": "Secret", "metadata": {"name": "bond", "namespace": "kube-system"}}));
    let bond =
        json!({"apiVersion": "v1", "kind": "Secret", "name": "bond", "uid": secret["metadata"]["uid"]});
    let path = "/api/v1/namespaces/kube-system/serviceaccounts/slipway-scheduler/token";
    let token = kubernetes
        .call(reqwest::Method::POST, path, Some(&json!({"spec": {"boundObjectRef": bond}})))
        .unwrap();
    let lasting = std::fs::read(kubernetes.account(
        "kube-system",
        "slipway-scheduler",
        &format!("https://{}", kubernetes.address()),
    ))
    .unwrap();
    let mut brief: serde_json::Value = serde_json::from_slice(&lasting).unwrap();
    brief["users"][0]["user"]["token"] = token["status"]["token"].clone();
    let kubeconfig = sandbox.host.write("rotating-kubeconfig", brief.to_string());
    let flags = format!("{} --lease-duration 5s", sandbox.gate_flags());
    let _agent = sandbox
        .spawn_agent_with("scheduler", &flags, |command| _ = command.env("KUBECONFIG", kubeconfig))
        .ready();

    sandbox.host.write("rotating-kubeconfig", lasting);
    kubernetes.delete("Secret", "kube-system/bond");
    let refusals = || kubernetes.call(reqwest::Method::GET, "/metrics", None).unwrap().to_string();
    until("the old token is refused", || refusals().contains("authentication_attempts{result=\\\"error"));
    let renewed_at =
        || kubernetes.get("Lease", "kube-system/slipway-scheduler-agent")["spec"]["renewTime"].clone();
    let before = renewed_at();
    until("the Lease is renewed all the same", || renewed_at() != before);
}

#[test]
fn a_report_that_the_store_always_refuses_is_dropped_and_the_rest_get_through() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    sandbox.postgres.query("ALTER TABLE revisions ADD CHECK (workload <> 'poison')");
    // Both wait in one batch.
    sandbox.server.stop(Signal::SIGTERM);
    for app in ["poison", "web"] {
        kubernetes.create(deployment("shop", app, 1, "100m", json!({})));
        kubernetes.await_held(app, 1, "sign-off");
    }
    sandbox.server.start();
    approve(&sandbox, "web", "1");
    kubernetes.await_running("web", 1);
    sandbox.await_output("status", "is not being stored");
    assert!(!agent.metrics().contains("slipway_agent_dropped_reports_total 0"));
}

#[test]
fn a_job_that_passes_while_its_watch_is_silent_is_not_taken_for_timed_out() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    let proxy = WatchProxy::start(&kubernetes.api);
    let kubeconfig = kubernetes.account("kube-system", "slipway-scheduler", &proxy.url);
    proxy.mute("namespaces/shop/jobs");
    let _agent = sandbox
        .spawn_agent_with("scheduler", &sandbox.gate_flags(), |command| {
            _ = command.env("KUBECONFIG", kubeconfig)
        })
        .ready();
    sandbox.install_webhook();
    kubernetes.create(namespace("shop", true));
    let job = "attemptTimeout: 15s, job: {template: {spec: {containers: [{name: test, image: exits-0}]}}}";
    sandbox.apply(&[
        spec("Check", "migrate", job),
        spec("Gate", "shop", "namespaces: [shop], checks: [migrate]"),
    ]);
    kubernetes.create(deployment("shop", "web", 1, "100m", json!({})));
    until("the Job is made", || !kubernetes.list("Job", "shop", "").is_empty());
    until("its pod waits", || kubernetes.list("Pod", "shop", "job-name").len() == 1);
    sandbox.add_node(node("a", "4", json!({})));
    sandbox.await_output("get runs", "Passed");
    assert_eq!(sandbox.postgres.query("SELECT attempts FROM runs"), "1");
}

#[test]
fn an_instance_whose_node_the_watch_has_missed_is_not_reaped() {
    let sandbox = Sandbox::with_aws();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group("main", "m5.xlarge");
    let proxy = WatchProxy::start(&kubernetes.api);
    let kubeconfig = kubernetes.account("kube-system", "slipway-autoscaler", &proxy.url);
    let _agent = sandbox
        .spawn_agent_with("autoscaler", "", |command| _ = command.env("KUBECONFIG", kubeconfig))
        .ready();
    sandbox.apply(&[
        group("main", "maxSize: 2"),
        spec("Autoscaler", "default", "scaleUp: {maxNodeProvisionTime: 4s}"),
    ]);
    kubernetes.create(deployment("default", "first", 1, "3", on("main")));
    kubernetes.await_running("first", 1);
    sandbox.await_output("get nodegroups main -o json", "\"ready\": 1");

    proxy.mute("nodes");
    kubernetes.create(deployment("default", "second", 1, "3", on("main")));
    kubernetes.await_running("second", 1);
    sandbox.await_decision("Keep", "has registered after all");
    assert_eq!(aws.proxy.calls("TerminateInstanceInAutoScalingGroup"), []);
}

#[test]
fn a_canarys_namespace_is_kept_for_a_pod_that_the_watch_has_missed() {
    let sandbox = Sandbox::start();
    let kubernetes = &sandbox.kubernetes;
    let proxy = WatchProxy::start(&kubernetes.api);
    let kubeconfig = kubernetes.account("kube-system", "slipway-canary", &proxy.url);
    let _agent = sandbox
        .spawn_agent_with("canary", "--image slipway:1", |command| _ = command.env("KUBECONFIG", kubeconfig))
        .ready();
    sandbox.apply(&["shared", "unshared"].map(|name| spec("Canary", name, &format!("namespace: {name}"))));
    until("both are placed", || kubernetes.list("DaemonSet", "", "slipway.dev/canary").len() == 2);

    proxy.mute("pods");
    kubernetes.create(pod("shared", "guest", "100m", json!({})));
    for name in ["shared", "unshared"] {
        sandbox.server.cli(&format!("delete canary {name}")).ok();
    }
    let is_going = |name| {
        let found = kubernetes.get("Namespace", name);
        found.is_null() || found["metadata"]["deletionTimestamp"].is_string()
    };
    until("the empty namespace goes", || is_going("unshared"));
    assert!(!is_going("shared"));
}

#[test]
fn a_gate_that_cannot_be_removed_is_an_alert_and_is_explained() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(pod("shop", "web", "100m", json!({})));
    kubernetes.await_held("web", 1, "sign-off");
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false", "message": "frozen"}]});
    let binding = json!({"policyName": "freeze", "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)]
    {
        kubernetes.create(json!({"kind": kind, "metadata": {"name": "freeze"}, "spec": spec}));
    }
    let touch = || json!({"metadata": {"labels": {"touched": rand::random::<u32>().to_string()}}});
    until("the policy is in force", || kubernetes.try_merge("Pod", "shop/web", touch()).is_err());

    approve(&sandbox, "web", "1");
    assert!(sandbox.await_output("explain pod web -n shop", "its gate cannot be removed").contains("frozen"));
    assert!(sandbox.await_output("status", "has been free to start").contains("frozen"));
    kubernetes.delete("ValidatingAdmissionPolicyBinding", "freeze");
    sandbox.await_output("status", "is in order");
}

#[test]
fn a_forgotten_transaction_is_named_by_the_call_and_the_agent_that_it_blocks() {
    let (sandbox, _agent) = gated("");
    let postgres = &sandbox.postgres;
    let sleepers = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    std::thread::scope(|scope| {
        scope.spawn(|| postgres.try_query("BEGIN; SELECT FROM clusters FOR UPDATE; SELECT pg_sleep(150)"));
        until("the lock is held", || postgres.query(&format!("SELECT count(*) {sleepers}")) == "1");
        sandbox.kubernetes.create(pod("shop", "web", "100m", json!({})));
        sandbox.server.cli_with("apply -f -", sign_off("late")).fails(6, "has held a lock");
        assert!(sandbox.await_output("status", "is not being stored").contains("has held a lock"));
        postgres.query(&format!("SELECT pg_terminate_backend(pid) {sleepers}"));
    });
    sandbox.await_output("status", "is in order");
}
