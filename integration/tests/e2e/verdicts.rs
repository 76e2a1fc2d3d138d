//! Which revision a verdict goes to. The test plays the agent, so these need no cluster.

use slipway_api::client::Client;
use slipway_api::pb::{self, report::Report};
use slipway_integration::objects::spec;
use slipway_integration::server::{Server, run};

use crate::server;
use crate::store::{report, revision};

/// Reports a pod of the workload `web`, version 1, that this owner has made.
pub fn show(agent: &Client, owner: &str, image: &str, checks: &[&str]) -> pb::Revision {
    let needs = checks.iter().map(|check| check.to_string()).collect();
    let owners = vec![pb::Owner { name: owner.into(), needs, present: true, ..Default::default() }];
    let seen = pb::Revision { owners, ..revision("1", image, checks) };
    assert_eq!(report(agent, vec![Report::Seen(seen.clone())]), [""; 0]);
    seen
}

pub fn grant(revision: &pb::Revision, adopted: bool) -> Report {
    let release = pb::OwnerRelease { checks: vec!["sign-off".into()], adopted, ..Default::default() };
    let owner = revision.owners[0].name.clone();
    Report::Grant(pb::Grant {
        revision_id: revision.id.clone(),
        owner,
        release: Some(release),
        revocations: 0,
    })
}

pub fn state(server: &Server, revision: &pb::Revision) -> String {
    server.items(&format!("get runs --revision {}", revision.id))[0]["state"].as_str().unwrap().to_owned()
}

pub fn with_sign_off(server: &Server) -> Client {
    server.apply(&[spec("Check", "sign-off", "external: {}")]);
    server.client()
}

#[test]
fn a_name_that_several_programs_share_needs_an_image() {
    let (_host, _postgres, server) = server(false, &[]);
    let agent = with_sign_off(&server);
    let web = show(&agent, "Deployment/web", "r.io/web:a@sha256:ab", &["sign-off"]);
    let payments = show(&agent, "Deployment/payments", "r.io/payments:a", &["sign-off"]);
    for version in [1, 2] {
        let refused = server.cli(&format!("approve sign-off -n shop --workload web --version {version}"));
        refused.fails(4, &format!("Deployment/payments is at {} (r.io/payments:a)", payments.id));
    }
    server.cli("approve sign-off -n shop --image a").fails(2, "does not name an image");
    server.cli("approve sign-off -n shop --image sha256:ab").ok();
    assert_eq!([state(&server, &web), state(&server, &payments)], ["Passed", "Pending"]);

    assert_eq!(
        report(&agent, vec![grant(&web, false), grant(&payments, false)]),
        ["sign-off has not passed"]
    );
    server.cli("wait -n shop --image r.io/web:a").ok();
    for name in ["--image r.io/web:b", "--image r.io/web:a --version 2", "--workload web --version 1"] {
        server.cli(&format!("wait -n shop {name} --timeout 300ms")).fails(7, "was not released");
    }
}

#[test]
fn a_verdict_by_image_waits_for_a_revision_that_needs_it() {
    let (_host, _postgres, server) = server(false, &[]);
    let agent = with_sign_off(&server);
    server.cli("approve sign-off -n shop --image r.io/web:b").fails(0, "no pod has shown this image yet");
    show(&agent, "Job", "r.io/web:b@sha256:ab", &[]);
    let other = show(&agent, "Deployment/web", "r.io/web:a", &["sign-off"]);
    let listed = server.cli("get approvals").ok();
    assert!(listed.contains("Passed, not taken up by a pod") && listed.contains(&other.id), "{listed}");
    assert_eq!(server.items("get approvals --workload web").len(), 1);
    assert_eq!(server.items("get approvals -n other").len() + server.items("get approvals other").len(), 0);
    assert!(server.cli("status").stdout.contains("no pod has taken up 1 verdict"));

    let meant = show(&agent, "Deployment/web", "r.io/web:b", &["sign-off"]);
    assert_eq!([state(&server, &meant), state(&server, &other)], ["Passed", "Pending"]);
    assert!(!server.cli("get approvals").ok().contains("not taken up"));
}

#[test]
fn an_early_rejection_stops_an_adoption_and_an_early_approval_goes_to_no_namesake() {
    let (_host, _postgres, server) = server(false, &[]);
    let agent = with_sign_off(&server);
    server.cli("reject sign-off -n shop --image web:a").ok();
    let running = show(&agent, "Deployment/web", "web:a", &[]);
    assert_eq!(
        report(&agent, vec![grant(&running, true)]),
        ["the revision is not adopted: it was rejected under sign-off"]
    );

    server.cli("approve sign-off -n shop --workload web --version 2").ok();
    let owners = vec![pb::Owner { name: "Deployment/payments".into(), present: true, ..Default::default() }];
    let payments = pb::Revision { owners, ..revision("2", "payments:a", &["sign-off"]) };
    report(&agent, vec![Report::Seen(payments.clone())]);
    assert_eq!(state(&server, &payments), "Pending");
}

#[test]
fn the_canarys_image_variable_does_not_narrow_a_verdict() {
    let (_host, _postgres, server) = server(false, &[]);
    let web = show(&with_sign_off(&server), "Deployment/web", "web:a", &["sign-off"]);
    run(
        server.command("approve sign-off -n shop --workload web --version 1").env("SLIPWAY_IMAGE", "slipway"),
        b"",
    )
    .ok();
    assert_eq!(state(&server, &web), "Passed");
}

#[test]
fn mending_a_check_offers_one_retry_that_leaves_rejections_alone() {
    let (_host, _postgres, server) = server(false, &[]);
    let check = |path: &str| spec("Check", "sign-off", &format!("external: {{}}, timeout: {path}"));
    let first = server.cli_with("apply -f -", check("1s"));
    assert!(
        first.stderr.contains(
            "applied to the cluster default\nwarning: no agent has ever served the cluster default"
        )
    );
    let agent = server.client();
    let revisions =
        ["web:a", "web:b", "web:c"].map(|image| show(&agent, "Deployment/web", image, &["sign-off"]));
    for revision in &revisions[..2] {
        let run = pb::Run { state: pb::RunState::TimedOut.into(), ..revision.runs[0].clone() };
        report(
            &agent,
            vec![Report::Progress(pb::RunProgress { revision_id: revision.id.clone(), run: Some(run) })],
        );
    }
    server.cli("reject sign-off -n shop --image web:c").ok();

    let mended = server.cli_with("apply -f -", check("1h"));
    let offer = "applied to the cluster default\nnote: sign-off has failed for 2 revisions; `slipway retry sign-off --all` runs it again\n";
    assert_eq!((mended.stdout.as_str(), mended.stderr.as_str()), ("check/sign-off updated\n", offer));
    server.cli("retry sign-off --all --workload web").fails(2, "only by --namespace");
    assert_eq!(server.cli("retry sign-off --all -n other").ok(), "sign-off is retried for 0 revisions\n");
    assert_eq!(
        server.cli("retry sign-off --all --reason mended").ok(),
        "sign-off is retried for 2 revisions\n"
    );
    assert!(
        server.items("get decisions --action Retry")[0]["reason"].as_str().unwrap().ends_with(": mended")
    );
    assert_eq!(revisions.map(|revision| state(&server, &revision)), ["Pending", "Pending", "Failed"]);
}

#[test]
fn a_revocation_by_the_first_release_takes_back_the_releases_that_it_cannot_see() {
    let (_host, postgres, server) = server(false, &[]);
    let agent = with_sign_off(&server);
    let web = show(&agent, "Deployment/web", "web:a", &["sign-off"]);
    server.cli("approve sign-off -n shop --image web:a").ok();
    report(&agent, vec![grant(&web, false)]);
    server.cli("wait -n shop --image web:a").ok();
    // All that its `revoke` and `retry` write.
    postgres
        .query("UPDATE revisions SET released_at = NULL, revocations = 1; UPDATE runs SET state = 'Pending'");
    server.cli("wait -n shop --image web:a --timeout 300ms").fails(7, "was not released");
}
