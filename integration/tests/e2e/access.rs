//! TLS, tokens, roles and scopes.

use futures::StreamExt;
use slipway_api::client::Client;
use slipway_api::json::POOL;
use slipway_api::pb::{self, report::Report};
use slipway_integration::eventually;
use slipway_integration::host::block_on;
use slipway_integration::objects::spec;
use slipway_integration::server::{ADMIN_SECRET, run};
use tonic::{Code, Status};

use crate::server;
use crate::store::{group, origin, report, revision};

const READERS: &str = "admin viewer reporter deployer";
const SPEC_WRITERS: &str = "admin deployer";
const PIPELINES: &str = "admin reporter deployer";

/// Every RPC, with the roles that may call it.
const POLICY: [(&str, &str); 33] = [
    ("Apply", SPEC_WRITERS),
    ("Sync", SPEC_WRITERS),
    ("Get", READERS),
    ("List", READERS),
    ("Delete", SPEC_WRITERS),
    ("DeleteAll", SPEC_WRITERS),
    ("History", READERS),
    ("ListChanges", READERS),
    ("Rollback", SPEC_WRITERS),
    ("Watch", READERS),
    ("ListRevisions", READERS),
    ("Decide", PIPELINES),
    ("RetryAll", PIPELINES),
    ("ListApprovals", READERS),
    ("ListReviews", READERS),
    ("DescribeRevision", READERS),
    ("Preflight", PIPELINES),
    ("ListClusters", READERS),
    ("ListAgents", READERS),
    ("GetHealth", READERS),
    ("ListCostSamples", READERS),
    ("ListDecisions", READERS),
    ("Ask", READERS),
    ("DrainNode", "admin"),
    ("ForgetGroup", "admin"),
    ("AcceptStore", "admin"),
    ("UnbindCluster", "admin"),
    ("Connect", "agent"),
    ("Report", "agent"),
    ("Publish", "agent"),
    ("CreateToken", "admin"),
    ("ListTokens", "admin"),
    ("RevokeToken", "admin"),
];

fn hello() -> impl futures::Stream<Item = pb::ConnectRequest> {
    let hello = pb::Hello { origin: origin(pb::AgentType::Canary), ..Default::default() };
    futures::stream::iter([pb::ConnectRequest { message: Some(pb::connect_request::Message::Hello(hello)) }])
        .chain(futures::stream::pending())
}

/// Each request is about the cluster `default`.
async fn call(client: &Client, method: &str) -> Result<(), Status> {
    let origin = origin(pb::AgentType::Autoscaler);
    macro_rules! empty {
        ($service:ident.$method:ident($request:ident)) => {
            client.$service().$method(pb::$request::default()).await.map(drop)
        };
    }
    match method {
        "Apply" => client
            .config()
            .apply(pb::ApplyRequest { resources: vec![group("a", 1)], dry_run: false })
            .await
            .map(drop),
        "Sync" => {
            let labels = [("from".to_owned(), "git".to_owned())].into();
            client
                .config()
                .sync(pb::SyncRequest { resources: vec![group("a", 1)], labels, dry_run: false })
                .await
                .map(drop)
        }
        "DeleteAll" => {
            let request = pb::DeleteAllRequest { objects: vec![Default::default()], ..Default::default() };
            client.config().delete_all(request).await.map(drop)
        }
        "Get" => empty!(config.get(GetRequest)),
        "List" => empty!(config.list(ListRequest)),
        "Delete" => empty!(config.delete(DeleteRequest)),
        "History" => empty!(config.history(HistoryRequest)),
        "Rollback" => empty!(config.rollback(RollbackRequest)),
        "Watch" => empty!(config.watch(WatchRequest)),
        "ListRevisions" => empty!(runs.list_revisions(ListRevisionsRequest)),
        "Decide" => empty!(runs.decide(DecideRequest)),
        "RetryAll" => empty!(runs.retry_all(RetryAllRequest)),
        "ListApprovals" => empty!(runs.list_approvals(ListApprovalsRequest)),
        "Preflight" => empty!(runs.preflight(PreflightRequest)),
        "ListClusters" => empty!(fleet.list_clusters(ListClustersRequest)),
        "ListAgents" => empty!(fleet.list_agents(ListAgentsRequest)),
        "ListDecisions" => empty!(fleet.list_decisions(ListDecisionsRequest)),
        "ListChanges" => empty!(config.list_changes(ListChangesRequest)),
        "ListReviews" => {
            let request = pb::ListReviewsRequest { cluster: "default".into(), ..Default::default() };
            client.runs().list_reviews(request).await.map(drop)
        }
        "DescribeRevision" => empty!(runs.describe_revision(DescribeRevisionRequest)),
        "GetHealth" => empty!(fleet.get_health(GetHealthRequest)),
        "ListCostSamples" => empty!(fleet.list_cost_samples(ListCostSamplesRequest)),
        "Ask" => empty!(fleet.ask(AskRequest)),
        "ForgetGroup" => empty!(fleet.forget_group(ForgetGroupRequest)),
        "DrainNode" => empty!(fleet.drain_node(DrainNodeRequest)),
        "AcceptStore" => empty!(fleet.accept_store(AcceptStoreRequest)),
        "UnbindCluster" => empty!(fleet.unbind_cluster(UnbindClusterRequest)),
        "Connect" => client.agents().connect(hello()).await.map(drop),
        "Report" => client.agents().report(pb::ReportRequest { origin, reports: vec![] }).await.map(drop),
        "Publish" => {
            client.agents().publish(pb::PublishRequest { origin, resources: vec![] }).await.map(drop)
        }
        "CreateToken" => {
            let request = pb::CreateTokenRequest {
                name: "new".into(),
                role: pb::Role::Viewer.into(),
                clusters: vec!["default".into()],
                ..Default::default()
            };
            client.tokens().create_token(request).await.map(drop)
        }
        "ListTokens" => empty!(tokens.list_tokens(ListTokensRequest)),
        "RevokeToken" => empty!(tokens.revoke_token(RevokeTokenRequest)),
        _ => panic!("{method} has no request in this test"),
    }
}

#[test]
fn every_rpc_is_tried_with_every_role_with_another_clusters_token_and_with_none() {
    let mut methods: Vec<_> = POOL
        .services()
        .flat_map(|service| service.methods().map(|method| method.name().to_owned()).collect::<Vec<_>>())
        .collect();
    methods.retain(|method| !POLICY.iter().any(|(listed, _)| listed == method));
    assert_eq!(methods, [""; 0], "these RPCs are missing from the table");

    let (host, _postgres, server) = server(true, &[]);
    let outcome = |token: Option<&str>, method| {
        block_on(call(&server.client_with(token), method)).map_or_else(|status| status.code(), |()| Code::Ok)
    };
    let unknown = host.write("unknown.token", "slw_unknown");
    for (method, _) in POLICY {
        assert_eq!(
            [outcome(None, method), outcome(Some(&unknown), method)],
            [Code::Unauthenticated; 2],
            "{method}"
        );
    }
    for role in ["admin", "viewer", "reporter", "deployer", "agent"] {
        let (own, foreign) = (
            server.token(role, &format!("--role {role}")),
            server.token(&format!("other-{role}"), &format!("--role {role} --cluster other")),
        );
        for (method, roles) in POLICY {
            let (code, is_allowed) = (outcome(Some(&own), method), roles.contains(role));
            assert!(
                (code == Code::PermissionDenied) != is_allowed && code != Code::Unauthenticated,
                "{role} got {code:?} from {method}"
            );
            // These three name no cluster, and show only what lies within the token's own.
            if !matches!(method, "ListClusters" | "ListTokens" | "RevokeToken") {
                assert_eq!(
                    outcome(Some(&foreign), method),
                    Code::PermissionDenied,
                    "another cluster's {role}, {method}"
                );
            }
        }
    }
    let foreign = format!("--token-file {}", host.path("other-admin.token"));
    assert_eq!(server.items(&format!("get clusters {foreign}")).len(), 0);
    assert!(
        server.items(&format!("token list {foreign}")).iter().all(|token| token["clusters"][0] == "other")
    );
    server.cli(&format!("token revoke viewer {foreign}")).fails(3, "no token named");
    server
        .cli(&format!("token create wide --role admin --all-clusters {foreign}"))
        .fails(5, "only for its own clusters");
    server
        .cli_with("diff -f - --token-file viewer.token", spec("Check", "a", "external: {}"))
        .fails(1, "+kind: Check");
}

#[test]
fn revocation_and_expiry_end_open_streams_and_no_secret_is_stored() {
    let (_host, postgres, server) = server(true, &[]);
    let (agent, viewer) =
        (server.token("agent", "--role agent"), server.token("viewer", "--role viewer --expires-in 1h"));
    let mut stream =
        block_on(server.client_with(Some(&agent)).agents().connect(hello())).unwrap().into_inner();
    let mut watch = block_on(server.client_with(Some(&viewer)).config().watch(pb::WatchRequest::default()))
        .unwrap()
        .into_inner();
    block_on(stream.message()).unwrap();
    block_on(watch.message()).unwrap();

    postgres.query("UPDATE tokens SET expires_at = now() WHERE name = 'viewer'");
    server.cli("token revoke agent").ok();
    assert_eq!(block_on(stream.message()).unwrap_err().message(), "the token agent has been revoked");
    assert_eq!(block_on(watch.message()).unwrap_err().message(), "the token viewer has expired");
    server.cli(&format!("get gates --token-file {viewer}")).fails(5, "has expired");

    let everything = postgres.backup() + &server.log() + &server.cli("token list -o json").ok();
    assert!(
        ![std::fs::read_to_string(agent).unwrap().trim(), ADMIN_SECRET]
            .iter()
            .any(|secret| everything.contains(secret))
    );

    let temporary = server.token("temporary", "--role admin --expires-in 1h");
    server.cli(&format!("token create heir --role admin --token-file {temporary}")).ok();
    assert_eq!(
        postgres.query("SELECT expires_at < now() + interval '61 minutes' FROM tokens WHERE name = 'heir'"),
        "t"
    );
}

#[test]
fn the_server_needs_tls_or_insecure_and_follows_its_certificate_files() {
    let (host, postgres, server) = server(true, &[]);
    run(&mut server.command(&format!("server --database-url {}", postgres.url())), b"")
        .fails(8, "or --insecure");
    let old = host.write("old-ca.crt", std::fs::read(host.path("server-ca.crt")).unwrap());
    host.certificates("server");
    eventually("the new certificate is served", || server.cli("get gates"), |output| output.code == 0);
    server.cli(&format!("get gates --ca-file {old}")).fails(6, "check --ca-file");
    host.write("server.crt", "half written");
    server.cli("get gates").ok();
}

#[test]
fn verdicts_come_only_from_those_who_may_give_them() {
    let (_host, _postgres, server) = server(true, &[]);
    server.apply(&[
        spec("Check", "sign-off", "external: {approvers: [alice]}"),
        spec("Check", "smoke", "http: {url: 'http://127.0.0.1:1'}"),
    ]);
    ["alice", "ci"].into_iter().for_each(|name| _ = server.token(name, "--role reporter"));
    let agent = server.client_with(Some(&server.token("agent", "--role agent")));
    let by = |token: &str, command: &str| {
        server.cli(&format!("{command} -n shop --workload web --version 1 --token-file {token}.token"))
    };

    by("ci", "approve sign-off").fails(5, "only from alice");
    by("alice", "approve smoke").fails(4, "is not external");
    by("alice", "override smoke --reason hurry").fails(5, "needs the role admin");
    by("first-admin", "override smoke").fails(2, "needs a reason");
    by("alice", "approve sign-off").fails(0, "goes to the first revision");

    let (first, second) =
        (revision("1", "web:a", &["sign-off", "smoke"]), revision("1", "web:b", &["sign-off"]));
    report(&agent, vec![Report::Seen(first.clone()), Report::Seen(second.clone())]);
    let states = || {
        server
            .items("get runs sign-off")
            .iter()
            .map(|run| format!("{} {}", run["state"], run["decidedBy"]).replace('"', ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(states(), ["Passed alice", "Pending "]);
    by("alice", "reject sign-off").fails(4, "several revisions show this version");

    let forged = pb::Run { state: pb::RunState::Passed.into(), ..second.runs[0].clone() };
    let release =
        pb::Release { revision_id: second.id.clone(), checks: vec!["sign-off".into()], ..Default::default() };
    let refusals = report(
        &agent,
        vec![
            Report::Progress(pb::RunProgress { revision_id: second.id.clone(), run: Some(forged) }),
            Report::Release(release),
        ],
    );
    assert_eq!(
        refusals,
        ["an agent cannot pass an external check, or one that does not exist", "sign-off has not passed"]
    );

    let on_first = |token: &str, command: &str| {
        server.cli(&format!("{command} --revision {} --token-file {token}.token", first.id))
    };
    on_first("alice", "revoke sign-off").fails(5, "needs the role admin");
    on_first("first-admin", "revoke sign-off --reason bad-build").ok();
    on_first("alice", "retry sign-off").fails(5, "needs the role admin");
    on_first("ci", "wait").fails(1, "sign-off ended as Revoked");
    assert!(server.cli("get decisions").ok().contains("sign-off by first-admin: bad-build"));

    let publish = |mut resource: pb::Resource, source: &str| {
        resource.metadata.as_mut().unwrap().source = source.into();
        block_on(agent.agents().publish(pb::PublishRequest {
            origin: origin(pb::AgentType::Autoscaler),
            resources: vec![resource],
        }))
    };
    server.apply(&[spec("NodeGroup", "applied", "autoScalingGroup: applied, maxSize: 1")]);
    assert_eq!(publish(group("applied", 9), "a flag").unwrap().into_inner().refusals.len(), 1);
    assert_eq!(publish(group("other", 9), "").unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(server.json("get nodegroups applied")["spec"]["maxSize"], 1);
}
