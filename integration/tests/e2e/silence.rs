//! Peers that stop answering without closing the connection, and Postgres as it is really run.

use serde_json::json;
use slipway_integration::host::Host;
use slipway_integration::objects::{deployment, namespace, node, spec};
use slipway_integration::postgres::Postgres;
use slipway_integration::server::Server;
use slipway_integration::silencer::Silencer;
use slipway_integration::{Sandbox, until};

use crate::gate::approve;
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
    greedy.stop(nix::sys::signal::Signal::SIGTERM);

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
    server.stop(nix::sys::signal::Signal::SIGTERM);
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
