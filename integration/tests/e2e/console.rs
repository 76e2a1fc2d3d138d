//! What the console's pages say. The test plays the agents, so these need no cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures::StreamExt;
use serde_json::Value as Json;
use slipway_api::pb::{
    self, connect_request::Message as Up, connect_response::Message as Down, report::Report,
};
use slipway_core::gate::{Identity, Revision, RunRole};
use slipway_integration::console::{Page, Visitor};
use slipway_integration::host::{Host, Task, block_on, free_port};
use slipway_integration::objects::spec;
use slipway_integration::postgres::Postgres;
use slipway_integration::server::Server;
use slipway_integration::until;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::notifications::{Receiver, ask};
use crate::store::{origin, report};
use crate::verdicts::{grant, show, with_sign_off};

/// Those that need no more than a cluster. The Fleet page is the first.
pub const PAGES: [&str; 7] =
    ["/", "/approvals", "/revisions", "/capacity", "/cost", "/decisions", "/changes"];

pub struct Stage {
    /// Has not signed in, which a server without tokens does not ask for.
    pub stranger: Visitor,
    pub server: Server,
    pub postgres: Postgres,
    pub host: Arc<Host>,
}

impl Stage {
    pub fn start(is_secure: bool, flags: &[&str]) -> Stage {
        let address = format!("127.0.0.1:{}", free_port());
        let (host, postgres, server) =
            crate::server(is_secure, &[&["--console-listen", &address], flags].concat());
        let scheme = if is_secure && !flags.contains(&"--console-plain-http") { "https" } else { "http" };
        Stage { stranger: Visitor::new(&host, &format!("{scheme}://{address}")), server, postgres, host }
    }

    pub fn secure() -> Stage {
        Stage::start(true, &[])
    }

    fn open() -> Stage {
        Stage::start(false, &[])
    }

    fn get(&self, path: &str) -> Page {
        self.stranger.get(path)
    }

    pub fn token(&self, name: &str, flags: &str) -> String {
        self.server.cli(&format!("token create {name} {flags}")).ok().trim().to_owned()
    }

    pub fn visitor(&self, name: &str, flags: &str) -> Visitor {
        self.stranger.signed_in(&self.token(name, flags))
    }

    /// `shop/web` 1 begins to wait for `sign-off`. Returns its revision's id.
    pub fn hold_web(&self) -> String {
        self.hold_web_in("default")
    }

    pub fn hold_web_in(&self, cluster: &str) -> String {
        ask(&self.server, cluster, 1..2);
        let runs = self.server.items(&format!("get runs --cluster {cluster}"));
        runs[0]["revision"]["id"].as_str().unwrap().to_owned()
    }

    pub fn run(&self) -> Json {
        self.server.items("get runs").remove(0)
    }

    pub fn decide(visitor: &Visitor, id: &str, action: &str, reason: &str) -> Page {
        let what = [("cluster", "default"), ("revision", id), ("check", "sign-off"), ("back", "/approvals")];
        visitor.post("/verdicts", &[&what[..], &[("action", action), ("reason", reason)]].concat(), &[])
    }

    /// A leader with this state, which gives the same answer to every question, and counts them.
    fn agent(
        &self,
        kind: pb::AgentType,
        state: pb::AgentState,
        answer: pb::Answer,
    ) -> (Task, Arc<AtomicU32>) {
        let (up, outgoing) = tokio::sync::mpsc::unbounded_channel();
        up.send(Up::Hello(pb::Hello { origin: origin(kind), ..Default::default() })).unwrap();
        up.send(Up::State(pb::AgentState { leader: true, ..state })).unwrap();
        let outgoing = UnboundedReceiverStream::new(outgoing)
            .map(|message| pb::ConnectRequest { message: Some(message) });
        let mut down = block_on(self.server.client().agents().connect(outgoing)).unwrap().into_inner();
        let questions = Arc::new(AtomicU32::new(0));
        let counter = questions.clone();
        let task = Task::spawn(async move {
            while let Ok(Some(response)) = down.message().await {
                if let Some(Down::Request(request)) = response.message {
                    counter.fetch_add(1, Ordering::Relaxed);
                    let reply =
                        pb::Reply { id: request.id, answer: Some(answer.clone()), ..Default::default() };
                    up.send(Up::Reply(reply)).unwrap();
                }
            }
        });
        (task, questions)
    }

    pub fn autoscaler(&self, per_hour: f64, answer: pb::Answer) -> (Task, Arc<AtomicU32>) {
        let group =
            pb::GroupBill { group: "general".into(), nodes: 4, per_hour, packed_per_hour: per_hour / 2.0 };
        let bill = Some(pb::Bill { groups: vec![group], modelled: false });
        self.agent(pb::AgentType::Autoscaler, pb::AgentState { bill, ..Default::default() }, answer)
    }
}

#[test]
fn the_fleet_page_and_status_pass_the_same_judgement() {
    let stage = Stage::open();
    stage.hold_web();
    let absence = "has no connected leader, and there is a Check for it";
    stage.server.cli("status").fails(1, "needs attention").fails(1, absence);
    stage.get("/").expect(200, "default Needs attention").expect(200, absence).expect(200, "Held pods –");

    let note = pb::Alert { advisory: true, ..pb::Alert::new("gate/shop", "is worth a look") };
    let state = pb::AgentState { held_pods: Some(7), alerts: vec![note], ..Default::default() };
    let _scheduler = stage.agent(pb::AgentType::Scheduler, state, pb::Answer::default());
    let _autoscaler = stage.autoscaler(8.0, pb::Answer { saving_per_hour: Some(2.0), ..Default::default() });
    let text = stage.stranger.await_text(
        "/",
        "Held pods 7 Nodes in groups 4 Cost per hour $8.00 $5,840 a month Possible saving $2.00 an hour (25%)",
    );
    assert!(
        text.contains("In order")
            && text.contains("To approve 1")
            && text.contains("Note gate/shop is worth a look")
    );
    assert!(stage.server.cli("status").ok().contains("is worth a look"));
}

#[test]
fn an_approver_sees_what_changed_and_can_reject_retry_and_approve_with_reasons() {
    let stage = Stage::open();
    let agent = with_sign_off(&stage.server);
    let old = show(&agent, "Deployment/web", "r.io/web:a", &["sign-off"]);
    stage.server.cli("approve sign-off -n shop --image r.io/web:a").ok();
    report(&agent, vec![grant(&old, false)]);
    let new = show(&agent, "Deployment/web", "r.io/web:b", &["sign-off", "smoke"]);
    let page = stage
        .get("/approvals")
        .expect(200, "image r.io/web:a → r.io/web:b")
        .expect(200, "smoke Pending no such Check");
    assert_eq!(page.html.matches("<article").count(), 1);

    let decide =
        |action, reason| stage.get(Stage::decide(&stage.stranger, &new.id, action, reason).location());
    decide("reject", "not on\r\na Friday")
        .expect(200, "sign-off is Rejected")
        .expect(200, "not on a Friday Retry");
    Stage::decide(&stage.stranger, &new.id, "approve", "").expect(409, "retry it first");
    Stage::decide(&stage.stranger, &new.id, "retry", &"x".repeat(2001)).expect(400, "longer than 2000");
    decide("retry", "it is Monday")
        .expect(200, "Approve Reject")
        .expect(200, "Reject sign-off by anonymous: not on a Friday");
    decide("approve", "looks fine")
        .expect(200, "sign-off is Passed")
        .expect(200, "Nothing waits for a person");
    let decisions = stage.get("/decisions?subject=shop/web").text();
    assert!(
        ["a Friday", "it is Monday", "looks fine"].iter().all(|reason| decisions.contains(reason)),
        "{decisions}"
    );
}

#[test]
fn a_revoked_release_is_still_what_the_next_revision_is_compared_with() {
    let stage = Stage::open();
    let agent = with_sign_off(&stage.server);
    let old = show(&agent, "Deployment/web", "web:a", &["sign-off"]);
    stage.server.cli("approve sign-off -n shop --image web:a").ok();
    report(&agent, vec![grant(&old, false)]);
    show(&agent, "Deployment/web", "web:never-released", &["sign-off"]);
    for image in ["web:a", "web:never-released"] {
        stage.server.cli(&format!("revoke sign-off -n shop --image {image}")).ok();
    }
    let new = show(&agent, "Deployment/web", "web:b", &["sign-off"]);
    stage
        .get(&format!("/revision?id={}", new.id))
        .expect(200, "image web:a → web:b")
        .expect(200, ", revoked ");
}

#[test]
fn a_revoked_revision_is_said_to_be_held_only_for_the_owners_that_are() {
    let stage = Stage::open();
    let agent = with_sign_off(&stage.server);
    let path = format!("/revision?id={}", show(&agent, "Deployment/a", "web:1", &["sign-off"]).id);
    stage.server.cli("revoke sign-off -n shop --image web:1").ok();
    show(&agent, "Deployment/b", "web:1", &[]);
    stage
        .get(&path)
        .expect(200, "Revoked: new pods are held")
        .expect(200, "Deployment/a · Deployment/b (not held)");
    show(&agent, "Deployment/a", "web:1", &[]);
    stage.get(&path).expect(200, "Revoked, but no check holds it");
}

#[test]
fn a_saving_above_the_cost_is_from_another_moment_and_is_not_shown() {
    let stage = Stage::open();
    let (_agent, questions) =
        stage.autoscaler(1.0, pb::Answer { saving_per_hour: Some(5.0), ..Default::default() });
    stage.stranger.await_text("/", "Cost per hour $1.00");
    until("the saving has been asked for", || questions.load(Ordering::Relaxed) > 0);
    stage.get("/").expect(200, "being worked out");
}

#[test]
fn an_approver_is_told_of_a_newer_revision_and_of_a_cluster_with_no_leader() {
    let stage = Stage::open();
    let old = stage.hold_web();
    ask(&stage.server, "default", 2..3);
    let leaderless = "No scheduler agent leads in default";
    for path in ["/approvals", &format!("/revision?id={old}")] {
        let text = stage.get(path).expect(200, leaderless).text();
        assert_eq!(text.matches("A newer revision of this workload, version 2").count(), 1, "{text}");
    }
    let _agent = stage.agent(pb::AgentType::Scheduler, Default::default(), Default::default());
    until("the notice has gone", || !stage.get("/approvals").text().contains(leaderless));
}

#[test]
fn a_run_that_an_app_shares_names_the_others_and_shows_their_verdicts() {
    let stage = Stage::open();
    stage.server.apply(&[spec("Check", "sign-off", "external: {}, per: app")]);
    let part = |workload: &str| {
        let (images, version) = (vec![format!("{workload}:1")], "1".to_owned());
        let identity = Identity { namespace: "shop".into(), workload: workload.into(), version, images };
        let mut revision = Revision::new("default", identity, jiff::Timestamp::now());
        revision.expect("sign-off", RunRole::Required);
        revision.app = "store".into();
        let owner = pb::Owner {
            name: "Pod".into(),
            needs: vec!["sign-off".into()],
            present: true,
            ..Default::default()
        };
        pb::Revision { owners: vec![owner], ..(&revision).into() }
    };
    let [api, web] = ["api", "web"].map(part);
    report(&stage.server.client(), vec![Report::Seen(api.clone()), Report::Seen(web.clone())]);
    Stage::decide(&stage.stranger, &api.id, "reject", "not today").expect(303, "");
    stage
        .get(&format!("/revision?id={}", web.id))
        .expect(200, "also decides for api")
        .expect(200, "Reject shop/api 1: sign-off by");
}

#[test]
fn approvals_come_in_pages_and_by_namespace() {
    let stage = Stage::open();
    ask(&stage.server, "default", 1..28);
    let first = stage.get("/approvals");
    let second = stage.get(&first.link("Newer ones").unwrap());
    assert_eq!([&first, &second].map(|page| page.html.matches("<article").count()), [25, 2]);
    assert_eq!(second.link("Newer ones"), None);
    stage.get("/approvals?namespace=blog").expect(200, "Nothing waits here");
    stage.get("/revisions?workload=web").expect(200, "shop/web 27");
    stage.get("/revisions?workload=blog").expect(200, "No revision matches");
    stage.get("/revisions?namespace=blog").expect(200, "No revision matches");
}

#[test]
fn a_notification_links_to_what_it_tells_of() {
    let stage = Stage::start(false, &["--console-url=https://console.example", "--secrets-dir=."]);
    let (events, slack) = (Receiver::start(&[]), Receiver::start(&[]));
    stage.host.write("hook", &slack.url);
    stage.server.apply(&[
        events.notifier("events", ""),
        spec("Notifier", "slack", "format: slack, urlFromSecret: hook"),
    ]);
    ask(&stage.server, "default", 1..3);

    let link =
        |post: usize| events.await_posts(post + 1)[post].body["data"]["url"].as_str().unwrap().to_owned();
    let path = link(0).strip_prefix("https://console.example").unwrap().to_owned();
    assert_eq!(stage.get(&path).expect(200, "Approve").html.matches("<article").count(), 1);
    let blocks = slack.await_posts(1)[0].body["blocks"].to_string();
    assert!(blocks.contains(&format!("<{}|Open in the console>", link(0).replace('&', "&amp;"))), "{blocks}");

    stage.server.cli("approve sign-off -n shop --workload web --version 1").ok();
    stage.get(&path).expect(200, "waits for nobody");
    stage.server.cli("reject sign-off -n shop --workload web --version 2").ok();
    stage.get(link(2).strip_prefix("https://console.example").unwrap()).expect(200, "Held: rejected");
}

#[test]
fn a_revision_keeps_its_last_attempts_with_their_line_breaks() {
    let stage = Stage::open();
    let agent = stage.server.client();
    stage.server.apply(&[spec("Check", "smoke", "http: {url: 'http://a.example'}")]);
    let web = show(&agent, "Deployment/web", "web:a", &["smoke"]);
    for attempts in 1..=25 {
        let run = pb::Run {
            state: pb::RunState::Running.into(),
            message: format!("try {attempts}\n\u{1b}[31mfailed"),
            attempts,
            failures: attempts,
            ..web.runs[0].clone()
        };
        let progress = Report::Progress(pb::RunProgress { revision_id: web.id.clone(), run: Some(run) });
        assert_eq!(report(&agent, vec![progress.clone(), progress]), [""; 0]);
    }
    let page = stage
        .get(&format!("/revision?id={}", web.id))
        .expect(200, "25 attempts")
        .expect(200, "19 earlier attempts");
    assert!(page.html.contains("try 25\n\\u{1b}[31mfailed") && page.html.contains("try 6\n"));
    assert!(!page.html.contains("try 5\n"));
}

#[test]
fn a_revision_says_where_else_its_image_runs() {
    let stage = Stage::open();
    ask(&stage.server, "staging", 1..3);
    let page = stage.get(&format!("/revision?cluster=default&id={}", stage.hold_web()));
    let text = page.expect(200, "hold").text();
    assert!(text.contains("staging shop/web 1 Held") && !text.contains("shop/web 2"), "{text}");
}

#[test]
fn capacity_is_filtered_and_all_who_look_share_one_answer() {
    let stage = Stage::open();
    let node = |n: usize| pb::NodeSummary {
        name: format!("node-{n}"),
        group: if n < 400 { "general" } else { "gpu" }.into(),
        zone: ["a", "b"][n % 2].into(),
        market: if n == 7 { "spot" } else { "on-demand" }.into(),
        price_per_hour: Some(0.5),
        requested: [("cpu".into(), "1".into())].into(),
        allocatable: [("cpu".into(), "4".into())].into(),
        reason: "it is needed".into(),
        ..Default::default()
    };
    let moves = vec![pb::MoveSummary {
        summary: "remove node-1".into(),
        stage: "draining".into(),
        ..Default::default()
    }];
    let answer = pb::Answer { nodes: (0..402).map(node).collect(), moves, ..Default::default() };
    let (_agent, questions) = stage.autoscaler(1.0, answer);
    stage.stranger.await_text("/capacity", "general 400 nodes · $200 an hour");

    let before = questions.load(Ordering::Relaxed);
    let began = std::time::Instant::now();
    for (filter, shown) in
        [("", 402), ("group=gpu", 2), ("group=general&zone=a", 200), ("find=SPOT+b", 1), ("find=none", 0)]
    {
        let page = stage.get(&format!("/capacity?{filter}")).expect(200, "Remove node-1. Draining.");
        assert_eq!(page.html.matches("href=\"/node?").count(), shown, "{filter}");
        assert_eq!(page.text().contains("CPU 25% It is needed."), (1..=300).contains(&shown), "{filter}");
    }
    let first = stage.get(&stage.get("/capacity").link("Show details.").unwrap());
    let second = stage.get(&first.link("More nodes").unwrap());
    assert_eq!([first, second].map(|page| page.text().matches("It is needed.").count()), [300, 102]);
    let asked = questions.load(Ordering::Relaxed) - before;
    assert!(u64::from(asked) <= 1 + began.elapsed().as_secs() / 2, "{asked}");
}

#[test]
fn bills_are_averaged_into_samples_that_are_kept_for_30_days() {
    let stage = Stage::start(false, &["--change-retention=1s"]);
    let samples = |days| {
        let request = pb::ListCostSamplesRequest { days, ..Default::default() };
        block_on(stage.server.client().fleet().list_cost_samples(request)).unwrap().into_inner()
    };
    let bills = || stage.postgres.query("SELECT sum(bills) FROM cost_samples WHERE seconds = 3600");
    for (per_hour, noted) in [(2.0, "1"), (4.0, "2")] {
        let _agent = stage.autoscaler(per_hour, pb::Answer::default());
        until("the bill is noted", || bills() == noted);
    }
    for (days, seconds) in [(1, 300), (0, 3600)] {
        let listed = samples(days);
        assert_eq!(listed.samples.iter().map(|sample| sample.observed_seconds).sum::<u32>(), 60);
        // The two bills may lie on either side of a sample's end.
        let mean = |of: fn(&pb::CostSample) -> f64| {
            listed.samples.iter().map(of).sum::<f64>() / listed.samples.len() as f64
        };
        assert_eq!(
            (listed.seconds, mean(|it| it.per_hour["general"]), mean(|it| it.packed_per_hour)),
            (seconds, 3.0, 1.5)
        );
    }

    stage.postgres.query("UPDATE cost_samples SET start = start - interval '10 days'");
    stage.get("/cost").expect(200, "packed perfectly");
    stage.get("/cost?days=7").expect(200, "No cost is on record");
    let resolutions = || stage.postgres.query("SELECT DISTINCT seconds FROM cost_samples");
    until("the fine samples are pruned", || resolutions() == "3600");
    stage.postgres.query("UPDATE cost_samples SET start = start - interval '21 days'");
    until("all are pruned", || resolutions().is_empty());
}

#[test]
fn decisions_are_filtered_by_each_field() {
    let stage = Stage::open();
    let decision = |subject: &str, action: &str, trace_id: &str, seconds_ago: i64| {
        let last_at = slipway_api::convert::timestamp(
            jiff::Timestamp::now() - jiff::SignedDuration::from_secs(seconds_ago),
        );
        let record = slipway_agent::decision(subject, action, format!("because of {action}"));
        Report::Decision(pb::Decision { trace_id: trace_id.into(), last_at, ..record })
    };
    report(
        &stage.server.client(),
        vec![decision("node/a", "Hold", "t1", 7200), decision("pod/shop/b", "Bind", "t2", 0)],
    );
    for (filter, expected) in [
        ("", [true, true]),
        ("subject=a", [true, false]),
        ("action=bind", [false, true]),
        ("since=1h", [false, true]),
        ("trace=t1", [true, false]),
        ("agent=canary", [false, false]),
    ] {
        let text = stage.get(&format!("/decisions?{filter}")).expect(200, "").text();
        assert_eq!(
            ["because of Hold", "because of Bind"].map(|reason| text.contains(reason)),
            expected,
            "{filter}"
        );
    }
    // The node has gone, and its decisions are still to be read.
    stage.get("/node?name=a").expect(200, "because of Hold");
}

#[test]
fn spec_history_is_shown_as_diffs_in_pages_that_miss_nothing() {
    let stage = Stage::open();
    stage.server.apply(&Vec::from_iter((0..25).map(|n| spec("Check", &format!("c{n}"), "external: {}"))));
    for size in [5, 8] {
        stage.server.apply(&[spec(
            "NodeGroup",
            "general",
            &format!("autoScalingGroup: general, maxSize: {size}"),
        )]);
    }
    stage.server.cli("delete check c3").ok();
    let first =
        stage.get("/changes").expect(200, "- maxSize: 5 + maxSize: 8").expect(200, "Check c3 Deleted");
    let both = first.text() + &stage.get(&first.link("Older ones").unwrap()).text();
    for n in 0..25 {
        assert_eq!(both.matches(&format!("Check c{n} Created")).count(), 1, "{n}");
    }
    for (filter, shown) in [("kind=NodeGroup", 2), ("name=c4", 1), ("kind=Gate", 0)] {
        assert_eq!(
            stage.get(&format!("/changes?{filter}")).html.matches("<article").count(),
            shown,
            "{filter}"
        );
    }
}

#[test]
fn an_empty_page_says_what_to_do() {
    let stage = Stage::open();
    stage.get("/").expect(200, "slipway token create");
    stage.get("/cost").expect(200, "No cluster yet");
    stage.server.apply(&[spec("Check", "sign-off", "external: {}")]);
    for (path, advice) in [
        ("/approvals", "name a Check with external: {} in a Gate"),
        ("/revisions", "Apply a Gate"),
        ("/capacity", "install it, or read its log"),
        ("/cost", "Install that agent"),
        ("/decisions", "Deploy something under a Gate"),
    ] {
        stage.get(path).expect(200, advice);
    }
}

#[test]
fn a_bad_address_or_a_lost_database_is_named_as_the_cause() {
    let stage = Stage::open();
    stage.hold_web();
    for (path, status, cause) in [
        ("/nowhere", 404, "no such page"),
        ("/cost?cluster=other", 404, "no cluster other"),
        ("/revision?id=v1-0", 404, "no revision"),
        ("/cost?days=31", 400, "kept for 30 days"),
        ("/cost?days=x", 400, "whole number"),
        ("/decisions?since=yesterday", 400, "not a duration"),
        ("/decisions?agent=x", 400, "not scheduler, autoscaler or canary"),
        ("/decisions?subject=%00", 400, "NUL"),
        ("/changes?kind=Pod", 400, "no kind"),
        ("/changes?page=cDp4", 400, "not a token from an earlier page"),
        ("/node?name=..", 400, "Name:"),
    ] {
        stage.get(path).expect(status, cause);
    }
    stage.postgres.crash();
    stage.stranger.await_text("/", "cannot reach its database");
    stage.postgres.resume();
    stage.stranger.await_text("/", "To approve 1");
}
