//! The console's pages, with the real autoscaler on 5,000 nodes and with a long past.

use std::time::{Duration, Instant};

use prost::Message;
use serde_json::json;
use slipway_api::pb;
use slipway_integration::console::Visitor;
use slipway_integration::history::add_old_revisions;
use slipway_integration::objects::{merged, name, spec};
use slipway_integration::server::ADMIN_SECRET;
use slipway_integration::{Sandbox, until};

use crate::report::{Report, millis, quantile};
use crate::scaling::{autoscaler, boot_in, cloud};
use crate::workloads::{NAMESPACE, replica, replica_set, requesting};

const GROUPS: [(&str, i32); 3] = [("compute", 1500), ("general", 2000), ("memory", 1500)];
const NODES: usize = 5000;
const APPS: usize = 100;
const OLD_DECISIONS: usize = 100_000;
const OLD_REVISIONS: usize = 10_000;
const OLD_GROUPS: usize = 50;
const LOOKS: usize = 20;
const TARGET_MS: f64 = 200.0;

pub fn run(report: &mut Report) {
    let sandbox = cloud();
    fill_cluster(&sandbox);
    fill_store(&sandbox);
    let _agent = autoscaler(&sandbox).ready();
    let visitor = Visitor::new(&sandbox.host, &sandbox.console).signed_in(ADMIN_SECRET);
    until("the autoscaler has every node", || {
        sandbox.server.items("get nodes").iter().filter(|node| node["group"] != "").count() == NODES
    });

    let began = Instant::now();
    until("the nodes are shown", || visitor.get("/capacity").html.matches("href=\"/node?").count() > NODES);
    report.add("console: Capacity, the first look in a minute", millis(began.elapsed()), "ms", TARGET_MS);

    let revision = sandbox.postgres.query("SELECT id FROM revisions LIMIT 1");
    for (title, path) in [
        ("Fleet", "/"),
        ("Approvals", "/approvals"),
        ("Revision", &format!("/revision?id={revision}")),
        ("Capacity", "/capacity"),
        ("Cost", "/cost"),
        ("Decisions, filtered", "/decisions?subject=no-such-node"),
    ] {
        let look = |_| {
            std::thread::sleep(Duration::from_millis(500));
            let began = Instant::now();
            assert_eq!(visitor.get_with(path, &[("accept-encoding", "gzip")]).status, 200);
            millis(began.elapsed())
        };
        let times: Vec<f64> = (0..LOOKS).map(look).collect();
        report.add(&format!("console: {title}, median"), quantile(times.clone(), 0.5), "ms", TARGET_MS);
        report.add(&format!("console: {title}, slowest of {LOOKS}"), quantile(times, 1.0), "ms", TARGET_MS);
    }
}

/// Each node gets two pods, which take from half of it to nearly all.
fn fill_cluster(sandbox: &Sandbox) {
    let kubernetes = &sandbox.kubernetes;
    kubernetes.stop_scheduler("default-scheduler");
    boot_in(sandbox, Some(Duration::ZERO));
    let joined = || {
        let mut nodes = kubernetes.list("Node", "", "");
        nodes.retain(|node| node["spec"]["taints"].is_null());
        nodes
    };
    let mut wanted = 0;
    for (group, size) in GROUPS {
        sandbox.aws().set_desired(group, size);
        wanted += size as usize;
        until("the group's nodes have joined", || joined().len() == wanted);
    }
    boot_in(sandbox, None);
    let nodes = joined();
    let owners = Vec::from_iter((0..APPS).map(|n| kubernetes.create(replica_set(&format!("app-{n}")))));
    kubernetes.for_each(0..2 * NODES, async |api, n| {
        let placed = json!({"spec": {"nodeName": name(&nodes[n % NODES])}});
        let requests = requesting(4100 + 35 * (n % APPS) as i64, 8192);
        api.create(replica(&owners[n % APPS], n, merged(requests, placed))).await
    });
}

/// A week of decisions, 30 days of costs, and a full page of revisions that wait for a person.
fn fill_store(sandbox: &Sandbox) {
    let postgres = &sandbox.postgres;
    sandbox.server.apply(&[spec("Check", "sign-off", "external: {}")]);
    add_old_revisions(postgres, NAMESPACE, "sign-off", OLD_REVISIONS);
    let per_hour = (0..OLD_GROUPS).map(|n| (format!("group-{n}"), 10.0 + n as f64)).collect();
    let sums = hex::encode(
        pb::CostSample { per_hour, packed_per_hour: 1000.0, ..Default::default() }.encode_to_vec(),
    );
    postgres.query(&format!(
        "INSERT INTO cost_samples
         SELECT 'default', 3600, date_trunc('hour', now()) - n * interval '1 hour', 120, '\\x{sums}' FROM generate_series(1, 719) n;
         INSERT INTO decisions (cluster, agent, subject, action, reason, details, dry_run, trace_id, count, first_at, last_at, linked_trace_ids)
         SELECT 'default', 'Autoscaler', 'node/old-' || n, 'Keep', repeat('a reason ', 10), '{{}}', false, md5(n::text), 1, now(), now(), '{{}}'
         FROM generate_series(1, {OLD_DECISIONS}) n;
         UPDATE revisions SET present = true WHERE serial <= 30;
         UPDATE runs SET state = 'Running' WHERE revision_id IN (SELECT id FROM revisions WHERE present);
         ANALYZE"
    ));
}
