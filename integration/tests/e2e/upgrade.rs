//! What each release stored and promised. `integration/released/README.md` says what the files hold.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::routing::post;
use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::aws::{Aws, IMAGE};
use slipway_integration::host::{Host, Task, block_on, tool};
use slipway_integration::objects::{deployment, has_taint, merged, namespace, node, spec};
use slipway_integration::postgres::Postgres;
use slipway_integration::server::{Server, run};
use slipway_integration::{Sandbox, eventually, until};
use tonic::Status;
use tonic::transport::Endpoint;
use tonic::transport::server::TcpIncoming;
use tower::ServiceExt;

use crate::ROOT;
use crate::gate::approve;

pub const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/released");

/// The folder with one release's files.
pub struct Release(pub PathBuf);

impl Release {
    fn all() -> Vec<Release> {
        let paths = std::fs::read_dir(RELEASED).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.is_dir()).map(Release).collect()
    }

    fn text(&self, name: &str) -> String {
        println!("reading {name} of {}", self.0.display());
        std::fs::read_to_string(self.0.join(name)).unwrap()
    }

    fn json(&self, name: &str) -> Json {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    fn database(&self, host: &Arc<Host>) -> Postgres {
        let postgres = Postgres::start(host);
        postgres.restore(&self.text("postgres.sql"));
        postgres
    }

    /// A cluster with the ConfigMaps of its agents, and no server.
    fn cluster(&self) -> Sandbox {
        let sandbox = Sandbox::with_aws();
        sandbox.server.stop(Signal::SIGTERM);
        for map in self.json("configmaps.json").as_array().unwrap() {
            sandbox.kubernetes.create(map.clone());
        }
        sandbox
    }

    pub fn assert_same_answers(&self) {
        let host = Host::new();
        let postgres = self.database(&host);
        let server = Server::new(&host, &postgres, true, &[]);
        for (command, then) in self.json("answers.json").as_object().unwrap() {
            // No server lives to its first upkeep, which would prune what has aged in this repository.
            server.start();
            assert_eq!(first_loss(then, &server.json(command)), None, "slipway {command}");
            server.stop(Signal::SIGKILL);
        }
    }
}

/// By name, since a learned shape is tied to it and a launch template's id is random.
pub fn create_main_group(aws: &Aws) {
    let configuration = aws.autoscaling.create_launch_configuration().launch_configuration_name("main");
    block_on(configuration.image_id(IMAGE).instance_type("m5.xlarge").send()).unwrap();
    aws.custom_group("main", |group| group.launch_configuration_name("main"));
}

/// The path of the first part of `old` that `new` lacks or has changed.
fn first_loss(old: &Json, new: &Json) -> Option<String> {
    match old {
        Json::Object(fields) => {
            fields.iter().find_map(|(key, value)| Some(format!(".{key}{}", first_loss(value, &new[key])?)))
        }
        Json::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(n, item)| Some(format!("[{n}]{}", first_loss(item, &new[n])?))),
        _ => (old != new).then(|| format!(" was {old} and is {new}")),
    }
}

#[test]
fn the_api_breaks_no_client_of_any_release() {
    let host = Host::new();
    for Release(folder) in Release::all() {
        let mut buf = host.command(tool("buf"));
        run(buf.current_dir(ROOT).args(["breaking", "--against"]).arg(folder.join("api.binpb")), b"").ok();
    }
}

#[test]
fn each_database_is_migrated_and_every_answer_still_holds_what_it_did() {
    for release in Release::all() {
        release.assert_same_answers();
    }
}

#[test]
fn of_the_first_releases_revisions_only_a_short_lived_one_is_taken_for_a_one_off() {
    let host = Host::new();
    let postgres = Release(Path::new(RELEASED).join("0.1")).database(&host);
    postgres.query(
        "UPDATE revisions SET created_at = now() - interval '40 days', seen_at = now() - interval '40 days';
         UPDATE revisions SET created_at = now() - interval '50 days' WHERE workload = 'web'",
    );
    let server = Server::new(&host, &postgres, true, &["--change-retention=1s"]);
    server.start();
    let left = || postgres.query("SELECT string_agg(workload, ' ') FROM revisions");
    eventually("only the long-lived release is left", left, |left| left == "web");
}

#[test]
fn the_scheduler_agent_starts_from_its_configmap_and_resumes_from_its_cursor() {
    for release in Release::all() {
        resume_scheduler(&release);
    }
}

fn resume_scheduler(release: &Release) {
    let sandbox = release.cluster();
    let kubernetes = &sandbox.kubernetes;
    let _agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    sandbox.install_webhook();
    sandbox.add_node(node("a", "4", json!({})));
    kubernetes.create(namespace("shop", true));
    for app in ["web", "api", "bad"] {
        kubernetes.create(deployment("shop", app, 1, "100m", json!({})));
    }
    kubernetes.await_running("web", 1);
    kubernetes.await_held("api", 1, "sign-off");
    kubernetes.await_held("bad", 1, "breaks checkout");

    // The store is bound to the cluster that wrote it, whose UID cannot be made again.
    let uid = kubernetes.get("Namespace", "kube-system")["metadata"]["uid"].clone();
    let tokens = sandbox.postgres.query("SELECT encode(hash, 'hex') FROM tokens WHERE name = 'agents'");
    sandbox.postgres.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
    sandbox.postgres.restore(&release.text("postgres.sql"));
    sandbox.postgres.query(&format!(
        "UPDATE clusters SET uid = '{}'; UPDATE tokens SET hash = decode('{tokens}', 'hex') WHERE name = 'agents';
         UPDATE revisions SET seen_at = now()",
        uid.as_str().unwrap()
    ));
    sandbox.server.start();
    approve(&sandbox, "api", "1");
    kubernetes.await_running("api", 1);
    kubernetes.await_held("bad", 1, "breaks checkout");
}

#[test]
fn the_autoscaler_takes_up_its_learned_shapes_and_undoes_its_drain_while_paused() {
    for release in Release::all() {
        resume_autoscaler(&release);
    }
}

fn resume_autoscaler(release: &Release) {
    let sandbox = release.cluster();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    create_main_group(aws);
    let marks = release.json("draining-node.json");
    let record = marks["metadata"]["annotations"]["slipway.dev/drain"].as_str().unwrap();
    let instance = serde_json::from_str::<Json>(record).unwrap()["instance"].as_str().unwrap().to_owned();
    let provider = json!({"spec": {"providerID": format!("aws:///us-east-1a/{instance}")}});
    sandbox.add_node(merged(merged(node("old", "4", json!({})), provider), marks));
    let _agent = sandbox.agent("autoscaler", "");
    until("the drain is undone", || {
        !has_taint(&kubernetes.get("Node", "old"), "ToBeDeletedByClusterAutoscaler")
    });

    // Only the old agent's memory says that the group's nodes have this resource.
    let container =
        json!({"name": "main", "image": "fpga:1", "resources": {"limits": {"example.com/fpga": "1"}}});
    kubernetes.create(deployment("default", "fpga", 1, "", json!({"containers": [container]})));
    sandbox.server.cli("resume").ok();
    until("the group grows", || aws.desired("main") == 1);
}

#[test]
fn a_verdict_by_image_is_not_sent_to_a_server_that_would_ignore_the_image() {
    // It answers every call as 0.1 answers one that it lacks.
    let (listener, host) = (block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap(), Host::new());
    let address = listener.local_addr().unwrap();
    let paths = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let seen = paths.clone();
    let routes = axum::Router::new().fallback(async move |uri: axum::http::Uri| {
        seen.lock().push(uri.path().to_owned());
        [("content-type", "application/grpc"), ("grpc-status", "12")]
    });
    let _server = Task::spawn(async move {
        let incoming = tonic::transport::server::TcpIncoming::from(listener);
        tonic::transport::Server::builder()
            .add_routes(routes.into())
            .serve_with_incoming(incoming)
            .await
            .unwrap();
    });
    let mut approve = host.command(slipway_integration::host::binary());
    approve.env("SLIPWAY_SERVER", format!("http://{address}"));
    approve.args("approve ok -n shop --workload web --version 1 --image web:999".split(' '));
    run(&mut approve, b"").fails(8, "the server is too old");
    assert_eq!(*paths.lock(), ["/slipway.v1.RunService/ListApprovals"]);
}

#[test]
fn status_judges_by_itself_for_a_server_that_cannot() {
    let (_host, _postgres, server) = crate::server(false, &[]);
    server.apply(&[spec("Check", "sign-off", "external: {}")]);
    let channel = block_on(Endpoint::new(server.options.server.clone()).unwrap().connect()).unwrap();
    let routes = axum::Router::new()
        .route(
            "/slipway.v1.FleetService/GetHealth",
            post(async || Status::unimplemented("").into_http::<Body>()),
        )
        .fallback(async move |request: Request| {
            channel.oneshot(request.map(tonic::body::Body::new)).await.unwrap()
        });
    let incoming = block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) }).unwrap();
    let old = format!("status -o json --server http://{}", incoming.local_addr().unwrap());
    let _relay = Task::spawn(async {
        let mut relay = tonic::transport::Server::builder();
        relay.add_routes(routes.into()).serve_with_incoming(incoming).await.unwrap();
    });
    let judged = server.cli(&old).fails(1, "has no connected leader");
    assert_eq!(judged.stdout, server.cli("status -o json").stdout);
}
