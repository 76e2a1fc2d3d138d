//! The store and its streams, on real Postgres.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use slipway_api::client::Client;
use slipway_api::mirror::Watch;
use slipway_api::pb::{self, change::Change, report::Report};
use slipway_core::gate::{Identity, Revision, RunRole};
use slipway_integration::host::{Host, Task, block_on};
use slipway_integration::objects::spec;
use slipway_integration::postgres::Postgres;
use slipway_integration::server::Server;
use slipway_integration::{eventually, until};
use tonic::Code;

use crate::server;

pub fn group(name: &str, max_size: u32) -> pb::Resource {
    let spec = pb::NodeGroupSpec {
        auto_scaling_group: Some(name.into()),
        max_size: Some(max_size),
        ..Default::default()
    };
    let metadata = Some(pb::Metadata { name: name.into(), ..Default::default() });
    pb::Resource { metadata, spec: Some(pb::resource::Spec::NodeGroup(spec)), ..Default::default() }
}

pub fn origin(kind: pb::AgentType) -> Option<pb::Origin> {
    Some(pb::Origin {
        cluster: "default".into(),
        cluster_uid: "uid-1".into(),
        r#type: kind.into(),
        instance: "test".into(),
    })
}

/// Reports as the scheduler agent, and returns the refusals.
pub fn report(client: &Client, reports: Vec<Report>) -> Vec<String> {
    let request = pb::ReportRequest {
        origin: origin(pb::AgentType::Scheduler),
        reports: reports.into_iter().map(|report| pb::Report { report: Some(report) }).collect(),
    };
    block_on(client.agents().report(request))
        .unwrap()
        .into_inner()
        .refusals
        .into_iter()
        .map(|refusal| refusal.reason)
        .collect()
}

pub fn revision(version: &str, image: &str, checks: &[&str]) -> pb::Revision {
    let identity = Identity {
        namespace: "shop".into(),
        workload: "web".into(),
        version: version.into(),
        images: vec![image.into()],
    };
    let mut revision = Revision::new("default", identity, Default::default());
    checks.iter().for_each(|check| revision.expect(check, RunRole::Required));
    (&revision).into()
}

fn first_update(client: &Client, cursor: &str) -> Result<pb::Update, Code> {
    let request = pb::WatchRequest { cursor: cursor.into(), ..Default::default() };
    block_on(async { client.config().watch(request).await?.into_inner().message().await })
        .map(|first| first.unwrap().update.unwrap())
        .map_err(|status| status.code())
}

type Copy = Arc<Mutex<(u64, BTreeMap<String, String>)>>;

/// Follows the stream, and poisons its copy if a commit is ever skipped, repeated or partial.
fn subscriber(client: Client) -> (Task, Copy) {
    let copy = Copy::default();
    let (shared, mut watch) = (copy.clone(), Watch::new(client, "default", false));
    let task = Task::spawn(async move {
        while let Ok(update) = watch.next().await {
            let (revision, objects) = &mut *shared.lock();
            let is_next = update.store_revision == *revision + u64::from(!update.changes.is_empty());
            if update.changes.len() % 2 == 1 || !(update.snapshot || is_next) {
                objects.insert("out of order".into(), format!("{revision}, then {update:?}"));
            }
            *revision = update.store_revision;
            for change in update.changes {
                let Some(Change::Resource(resource)) = change.change else { panic!("{change:?}") };
                objects.insert(resource.meta().name.clone(), resource.json()["maxSize"].to_string());
            }
        }
    });
    (task, copy)
}

#[test]
fn no_acknowledged_write_is_lost_while_replicas_are_killed_and_postgres_crashes() {
    let host = Host::new();
    let postgres = Postgres::start(&host);
    // Both migrate the empty database at once.
    let replicas = [(); 2].map(|()| Server::new(&host, &postgres, false, &[]));
    replicas.iter().for_each(Server::spawn);
    until("both replicas are ready", || replicas.iter().all(Server::is_ready));
    let subscribers = [0, 1, 0, 1].map(|replica| subscriber(replicas[replica].client()));

    let (stop, count, acknowledged) = (AtomicBool::new(false), AtomicU32::new(0), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for writer in 0..6 {
            let (client, stop, count, acknowledged) =
                (replicas[writer % 2].client(), &stop, &count, &acknowledged);
            scope.spawn(move || {
                for size in (1..100_000).take_while(|_| !stop.load(SeqCst)) {
                    let resources =
                        vec![group(&format!("a{writer}"), size), group(&format!("b{writer}"), size)];
                    match block_on(client.config().apply(pb::ApplyRequest { resources, dry_run: false })) {
                        Ok(_) => acknowledged
                            .lock()
                            .push((count.fetch_add(1, SeqCst), format!("a{writer}|{size}"))),
                        Err(_) => std::thread::sleep(std::time::Duration::from_millis(20)),
                    }
                }
            });
        }
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let _stop = Stop(&stop);
        let progress = || {
            let target = count.load(SeqCst) + 60;
            until("writes go on", || count.load(SeqCst) >= target);
        };
        for round in 0..4 {
            progress();
            replicas[round % 2].stop(Signal::SIGKILL);
            progress();
            replicas[round % 2].start();
            progress();
            if round % 2 == 0 {
                postgres.crash();
                postgres.resume();
            } else {
                postgres.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'slipway'");
            }
        }
        progress();
    });

    let history = postgres.query("SELECT name, spec->'maxSize' FROM history");
    let stored: std::collections::HashSet<&str> = history.lines().collect();
    assert!(acknowledged.lock().iter().all(
        |(_, write)| stored.contains(write.as_str()) && stored.contains(write.replace('a', "b").as_str())
    ));
    let rows = postgres.query("SELECT name, spec->'maxSize' FROM resources");
    let store: BTreeMap<_, _> = rows
        .lines()
        .map(|row| row.split_once('|').unwrap())
        .map(|(name, size)| (name.to_owned(), size.to_owned()))
        .collect();
    for (_, copy) in &subscribers {
        eventually("a subscriber equals the store", || copy.lock().1.clone(), |objects| *objects == store);
    }
}

#[test]
fn a_cursor_resumes_until_it_is_compacted_and_a_restore_is_seen_even_after_the_store_overtook_it() {
    let (_host, postgres, server) = server(false, &["--change-retention=3s"]);
    let (client, resize) = (server.client(), |size: u32| {
        server.apply(&[spec("NodeGroup", "a", &format!("autoScalingGroup: a, maxSize: {size}"))])
    });
    report(&client, vec![]);
    resize(1);
    let (backup, early) = (postgres.backup(), first_update(&client, "").unwrap());
    resize(2);
    let late = first_update(&client, "").unwrap();
    assert_eq!((early.snapshot, early.store_revision, late.store_revision), (true, 1, 2));
    let resumed = first_update(&client, &late.cursor).unwrap();
    assert_eq!((resumed.snapshot, resumed.changes.len(), &resumed.cursor), (false, 0, &late.cursor));
    eventually(
        "the early cursor gets a snapshot",
        || first_update(&client, &early.cursor),
        |update| update.as_ref().is_ok_and(|update| update.snapshot),
    )
    .unwrap();
    assert_eq!(first_update(&client, "nonsense"), Err(Code::InvalidArgument));

    server.stop(Signal::SIGTERM);
    postgres.restore(&backup);
    server.start();
    assert_eq!(first_update(&client, &late.cursor), Err(Code::FailedPrecondition));
    (3..8).for_each(|size| _ = resize(size));
    until("all changes are compacted", || postgres.query("SELECT count(changes) FROM commits") == "0");
    assert_eq!(first_update(&client, &late.cursor), Err(Code::FailedPrecondition));

    server.cli("--cluster typo cluster accept-store").fails(3, "no agent of a cluster named typo");
    server.cli("cluster accept-store").ok();
    assert!(first_update(&client, &late.cursor).unwrap().snapshot);
    // An acceptance in the backup does not cover the next restore.
    let backup = postgres.backup();
    resize(9);
    let latest = first_update(&client, "").unwrap();
    server.stop(Signal::SIGTERM);
    postgres.restore(&backup);
    server.start();
    assert_eq!(first_update(&client, &latest.cursor), Err(Code::FailedPrecondition));
}

#[test]
fn a_subscriber_that_stops_reading_delays_nobody_and_later_misses_nothing() {
    let (_host, _postgres, server) = server(false, &[]);
    let (client, mut stalled) = (server.client(), Watch::new(server.client(), "default", false));
    block_on(stalled.next()).unwrap();
    let (_task, copy) = subscriber(server.client());
    // More commits than a replica keeps in memory, and more bytes than HTTP/2 buffers.
    for size in 1..=200 {
        let mut resources = vec![group("a", size), group("b", size)];
        resources[0].metadata.as_mut().unwrap().annotations.insert("padding".into(), "x".repeat(30_000));
        block_on(client.config().apply(pb::ApplyRequest { resources, dry_run: false })).unwrap();
    }
    eventually(
        "the reading subscriber has all",
        || copy.lock().clone(),
        |(revision, objects)| *revision == 200 && objects.len() == 2,
    );
    assert!((1..=200).all(|revision| block_on(stalled.next()).unwrap().store_revision == revision));
}

#[test]
fn without_postgres_calls_are_unavailable_and_the_server_recovers_by_itself() {
    let (_host, postgres, server) = server(true, &[]);
    postgres.crash();
    until("the server is not ready", || !server.is_ready());
    assert_eq!(
        block_on(server.client().config().list(pb::ListRequest::default())).unwrap_err().code(),
        Code::Unavailable
    );
    server.cli("get gates").fails(6, "cannot reach its database");
    postgres.resume();
    until("the server answers again", || server.cli("get gates").code == 0);

    let mut watch =
        block_on(server.client().config().watch(pb::WatchRequest::default())).unwrap().into_inner();
    block_on(watch.message()).unwrap();
    assert!(server.stop(Signal::SIGTERM).success());
    assert_eq!(block_on(watch.message()).unwrap_err().message(), "this replica is shutting down");
    server.cli("get gates").fails(6, &format!("cannot reach the server at https://{}", server.address));
    assert!(!server.log().contains("database-password") && !server.log().contains("admin-secret"));
}

#[test]
fn a_database_that_opens_and_fails_at_once_is_tried_only_twice_a_second() {
    let (_host, postgres, server) = server(false, &[]);
    let began = std::time::Instant::now();
    // Only the connection that listens for notices finds no level.
    postgres.query(
        "ALTER TABLE schema_level RENAME TO levels;
         CREATE VIEW schema_level AS SELECT level FROM levels WHERE NOT EXISTS (SELECT FROM pg_listening_channels())",
    );
    let openings = || server.log().matches("the database is ready").count();
    until("it has been opened 13 times more", || openings() > 13);
    assert!(began.elapsed().as_secs() >= 6, "{:?}", began.elapsed());
}

#[test]
fn a_later_additive_migration_is_no_obstacle_and_a_raised_level_is_refused() {
    let (_host, postgres, server) = server(false, &[]);
    server.apply(&[spec("Check", "a", "external: {}")]);
    postgres.query(
        "ALTER TABLE resources ADD COLUMN later text NOT NULL DEFAULT '';
         INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, 'later', true, '', 0)",
    );
    server.apply(&[spec("Check", "b", "external: {}")]);
    server.stop(Signal::SIGTERM);
    server.start();
    assert_eq!(server.items("get checks").len(), 2);

    server.stop(Signal::SIGTERM);
    postgres.query("UPDATE schema_level SET level = 2");
    server.spawn();
    until("the server has refused the schema", || {
        server.process.lock().as_ref().unwrap().exit_status().is_some_and(|status| !status.success())
    });
    assert!(server.log().contains("the database schema is at level 2"));
}

#[test]
fn retention_keeps_the_last_ten_releases_of_a_workload() {
    let (_host, postgres, server) = server(false, &["--run-retention=1s", "--decision-retention=1s"]);
    let client = server.client();
    for version in 1..=13 {
        let seen = revision(&version.to_string(), "web", &[]);
        let release = pb::Release {
            revision_id: seen.id.clone(),
            checks: vec!["a".into()],
            adopted: true,
            revocations: 0,
        };
        let decision = Report::Decision(slipway_agent::decision("node/a", "Keep", version));
        assert!(
            report(
                &client,
                [Report::Seen(seen), decision]
                    .into_iter()
                    .chain((version < 13).then_some(Report::Release(release)))
                    .collect()
            )
            .is_empty()
        );
    }
    let left = || {
        postgres.query("SELECT string_agg(version, ' ' ORDER BY serial), (SELECT count(*) FROM runs), (SELECT count(*) FROM decisions) FROM revisions")
    };
    eventually("old revisions and decisions are pruned", left, |left| left == "3 4 5 6 7 8 9 10 11 12|10|0");
}

#[test]
fn released_revisions_of_bare_pods_are_pruned_once_their_workload_stops_coming() {
    let (_host, postgres, server) = server(false, &["--run-retention=1s"]);
    let client = server.client();
    for (version, is_present) in [("gone", false), ("running", true)] {
        let identity = Identity {
            namespace: "ci".into(),
            workload: format!("build-{version}"),
            version: version.into(),
            images: vec!["builder".into()],
        };
        let mut seen = Revision::new("default", identity, Default::default());
        seen.owners.entry("Pod".into()).or_default().is_present = is_present;
        let release = pb::Release {
            revision_id: seen.id.clone(),
            checks: vec!["a".into()],
            adopted: true,
            revocations: 0,
        };
        assert!(report(&client, vec![Report::Seen((&seen).into()), Report::Release(release)]).is_empty());
    }
    let left = || postgres.query("SELECT string_agg(version, ' ') FROM revisions");
    eventually("only the revision that has a pod is left", left, |left| left == "running");
}

#[test]
fn lists_are_paged_and_filtered_and_repeated_decisions_are_folded() {
    let (_host, _postgres, server) = server(false, &[]);
    let client = server.client();
    let mut resources: Vec<_> = (0..7).map(|n| group(&format!("g{n}"), 1)).collect();
    resources[3].metadata.as_mut().unwrap().labels.insert("team".into(), "a".into());
    block_on(client.config().apply(pb::ApplyRequest { resources, dry_run: false })).unwrap();
    let (mut pages, mut page_token) = (Vec::new(), String::new());
    while pages.is_empty() || !page_token.is_empty() {
        let page = block_on(client.config().list(pb::ListRequest {
            page_size: 3,
            page_token,
            ..Default::default()
        }))
        .unwrap()
        .into_inner();
        pages.push(page.resources.iter().map(|resource| resource.meta().name.as_str()).collect::<String>());
        page_token = page.next_page_token;
    }
    assert_eq!(pages, ["g0g1g2", "g3g4g5", "g6"]);
    assert_eq!(server.items("get nodegroups -l team=a").len(), 1);

    for (subject, reason) in
        [("node/a", "x"), ("node/b", "x"), ("node/a", "x"), ("node/a", "\u{1b}[2J\0'; DROP TABLE decisions")]
    {
        report(&client, vec![Report::Decision(slipway_agent::decision(subject, "Keep", reason))]);
    }
    let counts: Vec<_> =
        server.items("get decisions a").iter().map(|decision| decision["count"].clone()).collect();
    assert_eq!(counts, [2, 1]);
    assert!(server.cli("get decisions").ok().contains(r"\u{1b}[2J\u{0}'; DROP TABLE decisions"));
}
