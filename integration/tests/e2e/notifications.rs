//! Notifiers, against a receiver on loopback. The test plays the agent.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, StatusCode};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::Value as Json;
use slipway_api::pb::{self, report::Report};
use slipway_core::gate::{Identity, Revision, RunRole};
use slipway_core::time::Timestamp;
use slipway_integration::host::{Task, block_on, fetch, free_port};
use slipway_integration::objects::spec;
use slipway_integration::server::Server;
use slipway_integration::{eventually, until};

use crate::server;

#[derive(Clone, Debug)]
pub struct Post {
    at: Instant,
    content_type: String,
    pub body: Json,
}

pub struct Receiver {
    pub url: String,
    posts: Arc<Mutex<Vec<Post>>>,
    _task: Task,
}

impl Receiver {
    /// Answers with these codes, and from then on with 200.
    pub fn start(codes: &[u16]) -> Receiver {
        let posts = Arc::new(Mutex::new(Vec::new()));
        let (log, codes) = (posts.clone(), Arc::new(Mutex::new(VecDeque::from(codes.to_vec()))));
        let (_task, url) =
            Task::serve(axum::Router::new().fallback(async move |headers: HeaderMap, body: String| {
                let content_type = headers["content-type"].to_str().unwrap().to_owned();
                log.lock().push(Post {
                    at: Instant::now(),
                    content_type,
                    body: serde_json::from_str(&body).unwrap(),
                });
                (
                    StatusCode::from_u16(codes.lock().pop_front().unwrap_or(200)).unwrap(),
                    [("retry-after", "3")],
                )
            }));
        Receiver { url, posts, _task }
    }

    pub fn notifier(&self, name: &str, fields: &str) -> String {
        spec("Notifier", name, &format!("url: '{}', {fields}", self.url))
    }

    #[track_caller]
    pub fn await_posts(&self, count: usize) -> Vec<Post> {
        eventually(
            &format!("{count} posts have come"),
            || self.posts.lock().clone(),
            |posts| posts.len() >= count,
        )
    }
}

/// Versions of `shop/web` begin to wait for the external check `sign-off`.
pub fn ask(server: &Server, cluster: &str, versions: std::ops::Range<u32>) {
    server
        .cli_with(&format!("apply -f - --cluster {cluster}"), spec("Check", "sign-off", "external: {}"))
        .ok();
    let mut reports = Vec::new();
    for version in versions {
        let (version, images) = (version.to_string(), vec![format!("web:{version}")]);
        let identity = Identity { namespace: "shop".into(), workload: "web".into(), version, images };
        let mut revision = Revision::new(cluster, identity, Timestamp::now());
        revision.expect("sign-off", RunRole::Required);
        let needs = vec!["sign-off".into()];
        let owners =
            vec![pb::Owner { name: "Deployment/web".into(), needs, present: true, ..Default::default() }];
        reports.push(Report::Seen(pb::Revision { owners, ..(&revision).into() }));
        let mut run = revision.runs["sign-off"].clone();
        run.start("waiting", Timestamp::now());
        reports
            .push(Report::Progress(pb::RunProgress { revision_id: revision.id, run: Some((&run).into()) }));
    }
    let origin = crate::store::origin(pb::AgentType::Scheduler)
        .map(|own| pb::Origin { cluster: cluster.into(), ..own });
    let token = server.options.token_file.as_ref().map(|_| {
        server.token(&format!("agents-{}", free_port()), &format!("--role agent --cluster {cluster}"))
    });
    let agent = server.client_with(token.as_deref());
    for part in reports.chunks(100) {
        let reports = part.iter().map(|report| pb::Report { report: Some(report.clone()) }).collect();
        let request = pb::ReportRequest { origin: origin.clone(), reports };
        assert_eq!(block_on(agent.agents().report(request)).unwrap().into_inner().refusals, []);
    }
}

#[track_caller]
fn await_status(server: &Server, text: &str) {
    eventually(text, || server.json("status").to_string(), |status| status.contains(text));
}

#[test]
fn an_approver_is_told_what_waits_and_the_command_in_the_message_answers_it() {
    let (host, _postgres, server) = server(false, &["--secrets-dir=."]);
    let (events, slack, elsewhere) = (Receiver::start(&[]), Receiver::start(&[]), Receiver::start(&[]));
    host.write("hook", format!("{}/secret-path\r\n", slack.url));
    server.apply(&[
        events.notifier("events", "namespaces: [shop]"),
        spec("Notifier", "slack", "format: slack, urlFromSecret: hook, events: [CheckFailed]"),
        elsewhere.notifier("elsewhere", "namespaces: [blog], events: [ApprovalNeeded]"),
    ]);
    ask(&server, "default", 1..2);
    let asked = events.await_posts(1).remove(0);
    assert_eq!(
        [&asked.body["type"], &asked.body["subject"], &asked.content_type.into()],
        ["dev.slipway.ApprovalNeeded", "shop/web", "application/cloudevents+json"]
    );

    let reject = asked.body["data"]["commands"][1].as_str().unwrap().strip_prefix("slipway ").unwrap();
    server.cli(&format!("{reject} --reason <!channel>")).ok();
    let text = slack.await_posts(1)[0].body["text"].to_string();
    assert!(text.contains("was rejected") && text.contains("&lt;!channel&gt;"), "{text}");
    assert_eq!(events.await_posts(2)[1].body["type"], "dev.slipway.CheckFailed");
    assert_eq!((slack.posts.lock().len(), elsewhere.posts.lock().len()), (1, 0));
    assert!(!(server.cli("get notifiers -o yaml").ok() + &server.log()).contains("secret-path"));
}

#[test]
fn an_event_keeps_its_id_and_its_place_across_a_429_a_crash_and_two_replicas() {
    let (host, postgres, first) = server(false, &[]);
    let receiver = Receiver::start(&[429, 503]);
    first.apply(&[receiver.notifier("events", "events: [ApprovalNeeded]")]);
    ask(&first, "default", 0..1);
    ask(&first, "default", 1..20);
    receiver.await_posts(1);
    first.stop(Signal::SIGKILL);
    let second = Server::new(&host, &postgres, false, &[]);
    second.start();
    first.start();

    until("all have gone out", || postgres.query("SELECT count(*) FROM outbox") == "0");
    let posts = receiver.await_posts(22);
    assert!(posts[2].at - posts[1].at >= Duration::from_secs(3));
    let ids: Vec<String> = posts.iter().map(|post| post.body["id"].to_string()).collect();
    assert!(ids[0] == ids[1] && ids[1] == ids[2], "{ids:?}");
    assert_eq!((ids.len(), BTreeSet::from_iter(&ids).len()), (22, 20));
}

#[test]
fn a_dead_receiver_delays_no_other_is_bounded_and_shows_in_status_and_as_an_alert() {
    let (_host, postgres, server) = server(false, &[]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (alive, alerts) = (Receiver::start(&[]), Receiver::start(&[]));
    let at = |name, port: u16| {
        spec("Notifier", name, &format!("url: 'http://127.0.0.1:{port}', events: [ApprovalNeeded]"))
    };
    server.apply(&[
        at("a-silent", silent.local_addr().unwrap().port()),
        at("dead", free_port()),
        alive.notifier("alive", "events: [ApprovalNeeded]"),
        alerts.notifier("alerts", "events: [Alert]"),
    ]);
    ask(&server, "default", 0..5);
    alive.await_posts(5);
    assert_eq!(postgres.query("SELECT failures FROM receivers WHERE name = 'a-silent'"), "0");
    await_status(&server, "cannot deliver 5 messages");
    assert!(fetch(&format!("http://{}/metrics", server.metrics)).unwrap().contains("notifier=\"dead\"} 1\n"));

    postgres.query("INSERT INTO outbox (cluster, receiver, event) SELECT cluster, receiver, event FROM outbox, generate_series(1, 199) WHERE receiver = 'dead'");
    ask(&server, "default", 5..8);
    await_status(&server, "has given up 3 messages");
    assert_eq!(server.json("get notifiers dead")["status"]["waiting"], 1000);
    until("the alert has been sent", || format!("{:?}", alerts.posts.lock()).contains("notifier/dead"));

    server.cli("delete notifier dead").ok();
    assert_eq!(postgres.query("SELECT count(*) FROM outbox WHERE receiver = 'dead'"), "0");
}

#[test]
fn a_receiver_with_a_private_ca_is_trusted_only_once_the_notifier_names_it() {
    // The server itself will do as a receiver, since only the handshake matters.
    let (host, _postgres, server) = server(true, &[]);
    let ca = Json::from(std::fs::read_to_string(host.path("server-ca.crt")).unwrap());
    let fields = format!("url: '{}', events: [CheckFailed]", server.options.server);
    server.apply(&[
        spec("Notifier", "wary", &fields),
        spec("Notifier", "trusting", &format!("{fields}, ca: {ca}")),
    ]);
    server.apply(&[spec("Check", "sign-off", "external: {}")]);
    let agent = server.client_with(Some(&server.token("agent", "--role agent")));
    crate::store::report(&agent, vec![Report::Seen(crate::store::revision("1", "web:1", &["sign-off"]))]);
    server.cli("reject sign-off -n shop --workload web --version 1").ok();

    let outcome = |name: &str| {
        let status = || server.json(&format!("get notifiers {name}"))["status"].take();
        let has_ended =
            |status: &Json| status["deliveredAt"].is_string() || status["failure"].as_str() > Some("");
        eventually("it has been tried", status, has_ended).to_string()
    };
    assert!(outcome("wary").contains("certificate"));
    assert!(!outcome("trusting").contains("certificate"));
}

#[test]
fn what_waits_for_a_person_is_listed_and_counted_across_clusters() {
    let (_host, _postgres, server) = server(false, &[]);
    ask(&server, "staging", 0..2);
    ask(&server, "prod", 0..1);
    let clusters = |flags: &str| {
        let approvals = server.items(&format!("get approvals {flags}"));
        let mut names: Vec<_> =
            approvals.iter().map(|it| it["cluster"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    };
    assert_eq!(clusters(""), ["prod", "staging", "staging"]);
    assert_eq!(clusters("--cluster prod"), ["prod"]);

    let await_count = |count: u32| {
        let line = format!("slipway_server_approvals_waiting{{cluster=\"prod\"}} {count}\n");
        until(&line, || fetch(&format!("http://{}/metrics", server.metrics)).unwrap().contains(&line));
    };
    await_count(1);
    server.cli("approve sign-off --cluster prod -n shop --workload web --version 0").ok();
    await_count(0);
}
