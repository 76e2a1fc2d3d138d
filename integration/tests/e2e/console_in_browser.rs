//! The console in Chromium, against the sandbox.

use std::path::Path;

use nix::sys::signal::Signal;
use prost::Message;
use serde_json::{Value as Json, json};
use slipway_api::pb;
use slipway_integration::host::binary;
use slipway_integration::objects::{deployment, merged, namespace, spec, template};
use slipway_integration::server::ADMIN_SECRET;
use slipway_integration::until;
use slipway_integration::{Sandbox, showcase, story};

use crate::ROOT;
use crate::browser::{Browser, ENTER, TAB};
use crate::console::{PAGES, Stage};
use crate::gate::gated;
use crate::notifications::ask;

const MARKUP: &str = "<img src=x onerror=alert(1)></pre><b id=injected>\"'&amp;";

fn signed_in(sandbox: &Sandbox, role: &str, path: &str) -> Browser {
    let browser = Browser::start(&sandbox.host, &sandbox.console);
    browser.open(path);
    browser.sign_in(sandbox.server.cli(&format!("token create {role} --role {role}")).ok().trim());
    browser
}

#[test]
fn a_viewer_cannot_approve_and_a_reporters_click_starts_the_held_pod() {
    let (sandbox, _agent) = gated("");
    let viewer = signed_in(&sandbox, "viewer", "/approvals");
    viewer.await_text("Nothing waits for a person");
    sandbox.kubernetes.create(deployment("shop", "web", 1, "10m", json!({})));
    viewer.await_text("You cannot decide this");
    assert_eq!(viewer.evaluate("document.querySelectorAll('main [method=post]').length"), 0);
    assert_eq!(viewer.evaluate("document.cookie"), "");
    let by_hand =
        "fetch('/verdicts', {method: 'POST', body: new URLSearchParams({action: 'approve', check: 'sign-off',
        revision: document.querySelector('article').id})}).then((response) => response.status)";
    assert_eq!(viewer.evaluate(by_hand), 403);
    sandbox.kubernetes.await_held("web", 1, "sign-off");

    let reporter = signed_in(&sandbox, "reporter", "/approvals");
    reporter.type_into("textarea", "looks fine");
    reporter.click("button.approve");
    reporter.await_text("sign-off is Passed for shop/web 1");
    sandbox.kubernetes.await_running("web", 1);
    let run = sandbox.server.items("get runs").remove(0);
    assert_eq!([&run["decidedBy"], &run["message"]], ["reporter", "looks fine"]);

    viewer.await_text("Nothing waits for a person");
    sandbox.server.cli("token revoke viewer").ok();
    viewer.await_text("Sign in");
}

#[test]
fn a_reason_stays_with_its_revision_while_the_list_changes_and_the_keyboard_is_enough() {
    let stage = Stage::secure();
    ask(&stage.server, "default", 1..3);
    let browser = Browser::start(&stage.host, &stage.stranger.url);
    browser.open("/approvals");
    browser.sign_in(ADMIN_SECRET);
    let focus = || browser.evaluate("document.activeElement.getAttribute('aria-label')");
    let field = "Reason for your verdict on sign-off of shop/web 2";
    for _ in 0..30 {
        if focus() != field {
            browser.press(TAB);
        }
    }
    browser.press(&format!("too{ENTER}late"));

    let place = || browser.evaluate("document.querySelectorAll('article')[1].offsetTop");
    let before = place();
    stage.server.cli("approve sign-off -n shop --workload web --version 1").ok();
    ask(&stage.server, "default", 3..4);
    assert!(browser.await_text("shop/web 3").contains("shop/web 1 No longer waits"));
    assert_eq!(place(), before);
    assert_eq!(browser.evaluate("document.querySelector('button.approve').disabled"), true);
    assert_eq!([focus(), browser.evaluate("document.activeElement.value")], [field, "too\nlate"]);
    for key in [TAB, TAB, ENTER] {
        browser.press(key);
    }
    browser.await_text("sign-off is Rejected for shop/web 2");
    until("the receipt has the focus", || browser.evaluate("document.activeElement.id") == "receipt");
    assert_eq!(stage.server.items("get runs --workload web --version 2")[0]["message"], "too late");
}

#[test]
fn a_page_says_when_it_is_out_of_date_and_catches_up_by_itself() {
    let stage = Stage::secure();
    let browser = Browser::start(&stage.host, &stage.stranger.url);
    browser.open("/");
    browser.sign_in(ADMIN_SECRET);
    stage.server.process.lock().as_ref().unwrap().signal(Signal::SIGSTOP);
    browser.await_text("The server is slow to answer");
    stage.server.stop(Signal::SIGKILL);
    browser.await_text("The server does not answer");
    stage.server.start();
    stage.hold_web();
    assert!(!browser.await_text("To approve 1").contains("Not updated"));
}

#[test]
fn a_second_click_gives_no_verdict_and_an_ended_session_keeps_what_was_typed() {
    let stage = Stage::secure();
    stage.hold_web();
    let browser = Browser::start(&stage.host, &stage.stranger.url);
    browser.open("/approvals");
    browser.sign_in(&stage.token("lead", "--role reporter"));
    let second_click = "new MouseEvent('click', {detail: 2, bubbles: true, cancelable: true})";
    let was_taken =
        browser.evaluate(&format!("document.querySelector('button.approve').dispatchEvent({second_click})"));
    assert_eq!(was_taken, false);

    browser.type_into("textarea", "a long thought");
    stage.server.cli("token revoke lead").ok();
    browser.await_text("Your session has ended");
    assert_eq!(browser.evaluate("document.querySelector('textarea').value"), "a long thought");
    assert_eq!(stage.run()["state"], "Running");
}

#[test]
fn markup_in_a_workloads_name_a_reason_and_a_log_is_shown_as_text() {
    let (sandbox, _agent) = gated("");
    let metadata = json!({"annotations": {"sandbox.slipway.dev/log": format!("log {MARKUP}")}});
    let job = json!({"template": {"metadata": metadata, "spec": {"containers": [{"name": "test", "image": "exits-1"}]}}});
    sandbox.apply(&[
        spec("Check", "migrate", &format!("job: {job}")),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off, migrate]"),
    ]);
    let named = json!({"spec": {"template": {"metadata": {"annotations": {"slipway.dev/workload": format!("name {MARKUP}")}}}}});
    sandbox.kubernetes.create(merged(deployment("shop", "web", 1, "10m", json!({})), named));

    let browser = signed_in(&sandbox, "reporter", "/approvals");
    let shows = |texts: &[&str]| {
        for text in texts {
            browser.await_text(&format!("{text} {MARKUP}"));
        }
        assert_eq!(browser.evaluate("document.querySelectorAll('main img, #injected').length"), 0);
    };
    shows(&["name", "log"]);
    browser.type_into("form:has(.reject) textarea", &format!("reason {MARKUP}"));
    browser.click("button.reject");
    browser.await_text("sign-off is Rejected");
    shows(&["name", "log", "reason"]);
    browser.click("article h2 a");
    browser.await_text("Timeline");
    shows(&["name", "log", "reason"]);
    for (path, text) in [("/revisions", "name"), ("/decisions", "reason"), ("/changes", "log")] {
        browser.open(path);
        browser.await_text(&format!("{text} <img src=x"));
        shows(&[]);
    }
    assert_eq!(browser.complaints(), json!([]));
}

/// Opens each page on a desktop and on a phone, and leaves its pictures beside the binary.
fn tour(browser: &Browser, title: &str, paths: &[String]) {
    let folder = binary().with_file_name("console-pictures");
    std::fs::create_dir_all(&folder).unwrap();
    for path in paths {
        for width in [1280, 360] {
            browser.resize(width, 600);
            browser.open(path);
            let size = browser
                .evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]");
            browser.resize(width, size[1].as_u64().unwrap());
            let page = path.split('?').next().unwrap().replace('/', "-");
            browser.save_picture(&folder.join(format!("{title}-{width}{page}.png")));
            assert!(size[0].as_u64() <= Some(width), "{path} is {} wide on a screen of {width}", size[0]);
        }
    }
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
fn every_page_of_an_empty_fleet_fits_a_phone_and_keeps_to_its_policy() {
    let stage = Stage::start(false, &[]);
    let browser = Browser::start(&stage.host, &stage.stranger.url);
    tour(&browser, "no-cluster", &["/".to_owned(), "/cost".to_owned()]);
    stage.server.apply(&[spec("Check", "sign-off", "external: {}")]);
    tour(&browser, "empty", &PAGES.map(str::to_owned));
}

/// 1,500 nodes in three groups and zones.
fn many_nodes() -> Vec<pb::NodeSummary> {
    let node = |n: usize| pb::NodeSummary {
        name: format!("ip-10-0-{}-{}.ec2.internal", n / 250, n % 250),
        group: ["batch", "general", "memory"][n / 500].into(),
        zone: ["us-east-1a", "us-east-1b", "us-east-1c"][n % 3].into(),
        market: if n < 400 { "spot" } else { "on-demand" }.into(),
        price_per_hour: Some(0.768),
        utilization: 1.0 - ((n * 37 % 101) as f64 / 101.0).powi(3),
        state: if n.is_multiple_of(97) { "Draining" } else { "Busy" }.into(),
        ..Default::default()
    };
    (0..1500).map(node).collect()
}

/// Nine groups for 20 days, with a daily swing and a day on which nothing was reported.
fn add_costs(stage: &Stage) {
    let row = |hour: u32| {
        let swing = 1.0 + 0.3 * (f64::from(hour) * std::f64::consts::TAU / 24.0).sin();
        let per_hour =
            (1..=9).map(|n| (format!("group-{n}"), 120.0 * swing * 400.0 / f64::from(n * n))).collect();
        let sums = pb::CostSample { per_hour, packed_per_hour: 120.0 * swing * 500.0, ..Default::default() };
        let start = format!("date_trunc('hour', now()) - interval '{hour} hours'");
        format!("('default', 3600, {start}, 120, '\\x{}')", hex::encode(sums.encode_to_vec()))
    };
    let rows: Vec<_> = (2..480).filter(|hour| hour / 24 != 7).map(row).collect();
    for part in rows.chunks(100) {
        stage.postgres.query(&format!("INSERT INTO cost_samples VALUES {}", part.join(",")));
    }
}

#[test]
fn a_large_fleet_and_weeks_of_costs_fit_a_phone() {
    let stage = Stage::start(false, &[]);
    let summary =
        "replace ip-10-0-0-97 and ip-10-0-0-194 by 1 node of general, moving 14 pods, to save 0.768 an hour";
    let under_way = pb::MoveSummary {
        cause: "Consolidation".into(),
        summary: summary.into(),
        stage: "draining, with 2 nodes left".into(),
        since: slipway_api::convert::timestamp(jiff::Timestamp::now()),
    };
    let _agent = stage
        .autoscaler(700.0, pb::Answer { nodes: many_nodes(), moves: vec![under_way], ..Default::default() });
    add_costs(&stage);
    stage.stranger.await_text("/capacity", "1500 nodes");
    let browser = Browser::start(&stage.host, &stage.stranger.url);
    tour(&browser, "large", &["/capacity".to_owned(), "/cost".to_owned()]);
    browser.await_text("other groups");
}

/// A release with a failed Job in another namespace, a pod that fits nowhere, and a second cluster.
fn add_troubles(sandbox: &Sandbox) {
    let log = "applying 0042_orders_index\nERROR: could not create unique index \"orders_key\"\nDETAIL: Key (id)=(7) is duplicated.";
    let pod = json!({"containers": [{"name": "test", "image": "exits-1"}]});
    let job =
        json!({"template": {"metadata": {"annotations": {"sandbox.slipway.dev/log": log}}, "spec": pod}});
    sandbox.apply(&[
        spec("Check", "migrate", &format!("job: {job}, retries: 1, interval: 1s")),
        spec("Gate", "orders", "namespaces: [orders], checks: [migrate, sign-off], prewarm: false"),
    ]);
    let kubernetes = &sandbox.kubernetes;
    kubernetes.create(namespace("orders", true));
    let image = |tag: &str| -> Json {
        let containers = json!([{"name": "main", "image": format!("registry.example.com/orders/api:{tag}")}]);
        json!({"spec": {"template": template("api", "10m", json!({"containers": containers}))}})
    };
    kubernetes.create(merged(deployment("orders", "api", 2, "10m", json!({})), image("4.12.0")));
    kubernetes.create(deployment("default", "training", 2, "90", json!({})));
    ask(&sandbox.server, "staging", 2..3);
    sandbox.server.cli("approve sign-off --cluster staging -n shop --workload web --version 2").ok();
    sandbox.await_output("get runs migrate", "Failed");
}

#[test]
fn every_page_of_a_busy_fleet_says_why_fits_a_phone_and_keeps_to_its_policy() {
    let sandbox = Sandbox::with_aws();
    let _agents = story::play(&sandbox, |_| {});
    showcase::leave(&sandbox, |_| {});
    let browser = Browser::start(&sandbox.host, &sandbox.console);
    tour(&browser, "busy", &["/sign-in".to_owned()]);
    browser.sign_in(ADMIN_SECRET);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        browser.resize(1100, 650);
        browser.open("/capacity");
        browser.save_picture(&Path::new(ROOT).join("docs/console.png"));
    }
    add_troubles(&sandbox);

    browser.open("/");
    browser.await_text(
        "To approve 2 Held pods 3 Nodes in groups 3 Cost per hour $2.30 $1,682 a month Possible saving $0.768",
    );
    browser.open("/capacity");
    let text = browser.await_text("and 1 more No node is coming No node or group can take the pod");
    assert!(
        text.contains("The pod is held: waiting for sign-off") && text.contains("which is not below 50%"),
        "{text}"
    );
    let link = |selector: &str| {
        browser.evaluate(&format!("document.querySelector('{selector}').getAttribute('href')"))
    };
    let node = link(".nodes a");
    browser.open("/approvals?namespace=orders");
    let mut paths = PAGES.map(str::to_owned).to_vec();
    paths.extend([node, link("article h2 a")].map(|href| href.as_str().unwrap().to_owned()));
    tour(&browser, "busy", &paths);

    browser.open("/revisions?workload=web");
    browser.click("tbody tr:last-child a");
    let text = browser.await_text("Timeline");
    assert!(
        ["hold", "scaleup general", "boot i-", "check sign-off"].iter().all(|step| text.contains(step)),
        "{text}"
    );
    tour(
        &browser,
        "released",
        &[browser.evaluate("location.pathname + location.search").as_str().unwrap().to_owned()],
    );
}
