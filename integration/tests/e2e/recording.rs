//! Records what today's code stores, as the files that `upgrade.rs` opens. With `RECORD_RELEASE=0.3` they
//! are kept in `integration/released/0.3`.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_core::drain::{ANNOTATION, LOAD_BALANCER_LABEL};
use slipway_integration::console::Visitor;
use slipway_integration::host::tool;
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, name, namespace, node, pod, spec};
use slipway_integration::server::{ADMIN_SECRET, run};
use slipway_integration::{Sandbox, eventually, until};

use crate::ROOT;
use crate::gate::approve;
use crate::shapes::await_shape;
use crate::upgrade::{RELEASED, Release, create_main_group};

/// `get notifiers` is left out, since a running server counts its failed deliveries.
const COMMANDS: [&str; 10] = [
    "get approvals",
    "get autoscalers",
    "get canaries",
    "get checks",
    "get decisions",
    "get gates",
    "get nodegroups",
    "get runs",
    "history nodegroup main",
    "token list",
];
/// Its rows last only for a call.
const TRANSIENT_TABLE: &str = "agent_requests";

#[test]
fn what_is_stored_today_fills_every_table_and_opens_again() {
    let sandbox = Sandbox::with_aws();
    let agents = [sandbox.agent("scheduler", &sandbox.gate_flags()), sandbox.agent("autoscaler", "")];
    apply_one_of_each_kind(&sandbox);
    give_verdicts(&sandbox);
    let draining = begin_drain(&sandbox);
    sandbox.server.token("pipeline", "--role reporter");
    Visitor::new(&sandbox.host, &sandbox.console).signed_in(ADMIN_SECRET);
    eventually("every table has a row", || empty_tables(&sandbox), Vec::is_empty);

    // A leader that is stopped saves its state first.
    for agent in &agents {
        agent.process.stop(Signal::SIGTERM);
    }
    sandbox.server.cli("pause").ok();

    let folder = match std::env::var_os("RECORD_RELEASE") {
        Some(version) => Path::new(RELEASED).join(version),
        None => PathBuf::from(sandbox.host.path("release")),
    };
    std::fs::create_dir(&folder).expect("a release is recorded only once");
    write_files(&sandbox, &draining, &folder);
    Release(folder).assert_same_answers();
}

fn apply_one_of_each_kind(sandbox: &Sandbox) {
    create_main_group(sandbox.aws());
    sandbox.apply(&[spec("NodeGroup", "main", "autoScalingGroup: main, maxSize: 3")]);
    sandbox.apply(&[
        spec("NodeGroup", "main", "autoScalingGroup: main, maxSize: 5"),
        spec("Autoscaler", "default", "drain: {settleTime: 1h}"),
        spec("Check", "sign-off", "external: {}"),
        spec("Check", "smoke", "http: {url: 'http://127.0.0.1:1/${version}'}, retries: 0, per: app"),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
        spec("Gate", "blog", "namespaces: [blog], checks: [smoke], revision: template"),
        spec("Canary", "canary", "interval: 20s"),
        spec("Notifier", "unreachable", "url: 'http://127.0.0.1:1/'"),
    ]);
}

fn give_verdicts(sandbox: &Sandbox) {
    let (kubernetes, server) = (&sandbox.kubernetes, &sandbox.server);
    sandbox.install_webhook();
    sandbox.add_node(node("a", "4", json!({})));
    for name in ["shop", "blog"] {
        kubernetes.create(namespace(name, true));
    }
    kubernetes.create(deployment("blog", "posts", 1, "100m", json!({})));
    kubernetes.create(pod("shop", "bare", "100m", json!({})));
    for app in ["web", "api", "bad"] {
        kubernetes.create(deployment("shop", app, 1, "100m", json!({})));
        kubernetes.await_held(app, 1, "slipway approve");
    }
    for app in ["web", "bare"] {
        approve(sandbox, app, "1");
        kubernetes.await_running(app, 1);
    }
    let mut reject = server.command("reject sign-off -n shop --workload bad --version 1 --reason");
    run(reject.arg("breaks checkout"), b"").ok();
    approve(sandbox, "web", "2");
    server.cli("approve sign-off -n shop --image web:3").ok();
    kubernetes.await_held("bad", 1, "breaks checkout");
    kubernetes.await_held("posts", 1, "smoke ended as");
}

/// Returns the node, from which its group has learned an extended resource.
fn begin_drain(sandbox: &Sandbox) -> Json {
    let fpga = json!({"example.com/fpga": "1"});
    let node = json!({"status": {"capacity": fpga, "allocatable": fpga}});
    sandbox.machines.set_boot("main", Boot { node, ..Boot::default() });
    sandbox.aws().set_desired("main", 1);
    await_shape(sandbox, "main", |shape| shape["allocatable"]["example.com/fpga"] == "1");
    let instance = sandbox.aws().instances("main").remove(0);
    let _command = sandbox.host.spawn("drain", &mut sandbox.server.command(&format!("drain {instance}")));
    let node = || sandbox.kubernetes.get("Node", &instance);
    until("the drain has begun", || node()["metadata"]["annotations"][ANNOTATION].is_string());
    node()
}

fn empty_tables(sandbox: &Sandbox) -> Vec<String> {
    let postgres = &sandbox.postgres;
    let tables = postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'");
    let is_empty = |table: &&str| postgres.query(&format!("SELECT count(*) FROM {table}")) == "0";
    tables.lines().filter(|table| *table != TRANSIENT_TABLE).filter(is_empty).map(str::to_owned).collect()
}

fn write_files(sandbox: &Sandbox, draining: &Json, folder: &Path) {
    let write = |file: &str, value: Json| std::fs::write(folder.join(file), format!("{value:#}\n")).unwrap();

    let mut maps = Vec::new();
    for map in sandbox.kubernetes.list("ConfigMap", "kube-system", "app.kubernetes.io/managed-by!=Helm") {
        if name(&map).starts_with("slipway-") {
            let metadata =
                json!({"name": name(&map), "namespace": "kube-system", "labels": map["metadata"]["labels"]});
            maps.push(json!({"kind": "ConfigMap", "metadata": metadata, "data": map["data"], "binaryData": map["binaryData"]}));
        }
    }
    write("configmaps.json", maps.into());

    let marks = json!({
        "annotations": {ANNOTATION: draining["metadata"]["annotations"][ANNOTATION]},
        "labels": {LOAD_BALANCER_LABEL: draining["metadata"]["labels"][LOAD_BALANCER_LABEL]},
    });
    write("draining-node.json", json!({"metadata": marks, "spec": {"taints": draining["spec"]["taints"]}}));

    let answers = COMMANDS.map(|command| (command.to_owned(), sandbox.server.json(command)));
    assert!(answers.iter().all(|(_, answer)| !answer.is_null()), "{answers:?}");
    write("answers.json", Json::from_iter(answers));
    std::fs::write(folder.join("postgres.sql"), sandbox.postgres.backup()).unwrap();

    let mut buf = sandbox.host.command(tool("buf"));
    buf.current_dir(ROOT).args(["build", "--exclude-source-info", "--output"]).arg(folder.join("api.binpb"));
    run(&mut buf, b"").ok();
}
