//! Who may see and do what in the console. The test plays the agent.

use slipway_integration::objects::spec;
use slipway_integration::server::ADMIN_SECRET;
use slipway_integration::until;

use crate::console::{PAGES, Stage};
use crate::notifications::ask;

#[test]
fn every_page_asks_for_a_token_and_then_leads_back_to_itself() {
    let stage = Stage::secure();
    stage.hold_web();
    for path in PAGES {
        let form = stage.stranger.get(path).expect(303, "").location().to_owned();
        let page = stage.stranger.get(&form).expect(200, "Sign in");
        assert!(page.header("content-security-policy").starts_with("default-src 'none'; script-src 'self';"));
    }
    let sign_in =
        |token: &str, next: &str| stage.stranger.post("/sign-in", &[("token", token), ("next", next)], &[]);
    let signed_in = sign_in(&format!(" {ADMIN_SECRET}\r\n"), "/cost?days=7").expect(303, "");
    assert_eq!(signed_in.location(), "/cost?days=7");
    for attribute in ["__Host-", "; Secure", "; HttpOnly", "; SameSite=Lax"] {
        assert!(signed_in.header("set-cookie").contains(attribute), "{signed_in:?}");
    }
    assert_eq!(sign_in(ADMIN_SECRET, "//elsewhere.example").location(), "/");
    sign_in("a guess", "/").expect(401, "not known to this server");
    sign_in(&stage.token("agents", "--role agent"), "/").expect(401, "has the role agent");
}

#[test]
fn a_session_ends_with_its_token_or_at_sign_out_and_is_no_token_itself() {
    let stage = Stage::secure();
    let revoked = stage.visitor("revoked", "--role viewer");
    revoked.get("/").expect(200, "revoked (viewer)");
    stage.server.cli("token revoke revoked").ok();
    revoked.get("/").expect(303, "");

    let brief = stage.token("brief", "--role viewer --expires-in 1h");
    let page = stage.stranger.post("/sign-in", &[("token", &brief)], &[]);
    let seconds: u32 = page.header("set-cookie").rsplit("Max-Age=").next().unwrap().parse().unwrap();
    assert!((3000..=3600).contains(&seconds), "{page:?}");
    let expiring = stage.stranger.signed_in(&brief);
    stage.postgres.query("UPDATE tokens SET expires_at = now() WHERE name = 'brief'");
    expiring.get("/").expect(303, "");

    let admin = stage.stranger.signed_in(ADMIN_SECRET);
    let cookie = stage.host.write("cookie", admin.cookie.split_once('=').unwrap().1);
    stage.server.cli(&format!("status --token-file {cookie}")).fails(5, "not known");
    admin.post("/sign-out", &[], &[]).expect(303, "");
    admin.get("/").expect(303, "");
}

#[test]
fn sessions_are_bounded_in_number_and_in_time() {
    let stage = Stage::start(true, &["--change-retention=1s"]);
    let visitors: Vec<_> = (0..101).map(|_| stage.stranger.signed_in(ADMIN_SECRET)).collect();
    assert_eq!([visitors[0].get("/").status, visitors[1].get("/").status], [303, 200]);
    stage.postgres.query("UPDATE console_sessions SET expires_at = now()");
    visitors[100].get("/").expect(303, "");
    until("they are pruned", || stage.postgres.query("SELECT count(*) FROM console_sessions") == "0");
}

#[test]
fn a_verdict_takes_the_role_and_the_approvers_that_the_api_asks_for() {
    let stage = Stage::secure();
    let id = stage.hold_web();
    stage.server.apply(&[spec("Check", "sign-off", "external: {approvers: [lead]}")]);
    for (name, role, why) in [
        ("viewer", "viewer", "has the role viewer"),
        ("deployer", "deployer", "has the role deployer"),
        ("other", "reporter", "takes verdicts only from lead"),
    ] {
        let visitor = stage.visitor(name, &format!("--role {role}"));
        assert!(!visitor.get("/approvals").expect(200, why).html.contains("/verdicts"));
        Stage::decide(&visitor, &id, "approve", "mine").expect(403, why).expect(403, "that you gave: mine");
    }
    Stage::decide(&stage.stranger, &id, "approve", "").expect(401, "signed out");
    assert_eq!(stage.run()["state"], "Running");

    let lead = stage.visitor("lead", "--role reporter");
    Stage::decide(&lead, &id, "override", "").expect(400, "approve, reject or retry");
    Stage::decide(&lead, &id, "approve", "").expect(303, "");
    assert_eq!([&stage.run()["state"], &stage.run()["decidedBy"]], ["Passed", "lead"]);
}

#[test]
fn a_token_sees_nothing_of_another_cluster() {
    let stage = Stage::secure();
    let own = stage.hold_web();
    let other = stage.hold_web_in("secret");
    let admin = stage.stranger.signed_in(ADMIN_SECRET);
    admin.get(&format!("/revision?cluster=default&id={own}")).expect(200, "secret shop/web");
    // The answer of that cluster's autoscaler is now at hand.
    admin.get("/capacity?cluster=secret").expect(200, "");

    let reporter = stage.visitor("reporter", "--role reporter");
    for path in PAGES.into_iter().chain([&*format!("/revision?id={own}")]) {
        assert!(!reporter.get(path).expect(200, "").html.contains("secret"), "{path}");
    }
    for path in PAGES.into_iter().skip(1).chain(["/revision", "/node"]) {
        reporter.get(&format!("{path}?cluster=secret&id={other}&name=a")).expect(403, "not for the cluster");
    }
    assert!(!reporter.get(&format!("/approvals?decided=secret/{other}/sign-off")).html.contains("receipt"));
    let verdict = [("cluster", "secret"), ("revision", &other), ("check", "sign-off"), ("action", "approve")];
    reporter.post("/verdicts", &verdict, &[]).expect(403, "not for the cluster");
}

#[test]
fn a_write_from_another_site_changes_nothing() {
    let stage = Stage::secure();
    let id = stage.hold_web();
    let admin = stage.stranger.signed_in(ADMIN_SECRET);
    let fields = [("revision", &*id), ("check", "sign-off"), ("action", "approve"), ("token", ADMIN_SECRET)];
    for header in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "https://a.example"),
        ("origin", "null"),
    ] {
        for path in ["/verdicts", "/sign-out", "/sign-in"] {
            admin.post(path, &fields, &[header]).expect(403, "came from another site");
        }
    }
    admin.get(&format!("/verdicts?revision={id}&check=sign-off&action=approve")).expect(404, "no such page");
    assert_eq!(stage.run()["state"], "Running");
    admin.post("/verdicts", &fields, &[("origin", &admin.url)]).expect(303, "");
}

#[test]
fn without_tokens_only_the_consoles_own_names_are_answered() {
    let stage = Stage::start(false, &["--console-url=http://console.example"]);
    for (host, status) in
        [("localhost:1", 200), ("[::1]:1", 200), ("console.example", 200), ("a.example", 403)]
    {
        stage.stranger.get_with("/", &[("host", host)]).expect(status, "Slipway");
    }
}

#[test]
fn plain_http_still_asks_for_a_token() {
    let stage = Stage::start(true, &["--console-plain-http"]);
    ask(&stage.server, "default", 1..2);
    assert!(stage.stranger.url.starts_with("http://"));
    stage.stranger.get("/approvals").expect(303, "");
    stage.stranger.signed_in(ADMIN_SECRET).get("/approvals").expect(200, "shop/web");
}
