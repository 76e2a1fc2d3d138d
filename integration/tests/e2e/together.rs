//! The agents as one: previews, drains under the gate, and metrics.

use std::collections::BTreeSet;

use serde_json::json;
use slipway_integration::host::fetch;
use slipway_integration::objects::{deployment, namespace, node, pod, spec};
use slipway_integration::{AgentProcess, Sandbox, until};

use crate::ROOT;
use crate::scale_up::group;

/// `web` has been held, approved and given a node of the group `main`.
struct Released {
    scheduler: AgentProcess,
    autoscaler: AgentProcess,
    node: String,
    sandbox: Sandbox,
}

impl Released {
    fn start() -> Released {
        let sandbox = Sandbox::with_aws();
        sandbox.aws().create_group("main", "m5.xlarge");
        sandbox.start_permit_scheduler("slipway");
        let (scheduler, autoscaler) =
            (sandbox.agent("scheduler", &sandbox.gate_flags()), sandbox.agent("autoscaler", ""));
        sandbox.apply(&[
            group("main", ""),
            spec("Check", "sign-off", "external: {}"),
            spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
        ]);
        let kubernetes = &sandbox.kubernetes;
        kubernetes.create(namespace("shop", false));
        kubernetes.create(deployment("shop", "web", 2, "1", json!({"schedulerName": "slipway"})));
        kubernetes.await_held("web", 2, "waiting for sign-off");
        sandbox.server.cli("approve sign-off -n shop --workload web --version 1").ok();
        let node = kubernetes.await_running("web", 2)[0]["spec"]["nodeName"].as_str().unwrap().to_owned();
        Released { scheduler, autoscaler, node, sandbox }
    }
}

#[test]
fn a_preview_uses_the_planners_and_changes_nothing() {
    let sandbox = Sandbox::with_aws();
    let (aws, server) = (sandbox.aws(), &sandbox.server);
    aws.create_group("main", "m5.xlarge");
    let _autoscaler = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", "minSize: 1, pricePerHour: 0.25")]);
    until("the node has joined", || server.json("get nodegroups main")["status"]["ready"] == 1);

    aws.create_group("extra", "m5.large");
    let preview = server.cli_with("plan -f -", group("extra", "minSize: 2, pricePerHour: 0.1")).ok();
    assert!(
        preview.contains("would add 2 nodes to reach the minimum size")
            && preview.contains("cost 0.25 an hour now, and would cost 0.45"),
        "{preview}"
    );
    server.cli("plan").fails(0, "would add 0 nodes and remove 0");
    assert_eq!((aws.desired("extra"), server.items("get nodegroups").len()), (0, 1));
}

#[test]
fn the_pods_of_a_revoked_revision_are_not_evicted_since_their_replacements_would_be_held() {
    let Released { sandbox, node: node_name, scheduler, .. } = &Released::start();
    let server = &sandbox.server;
    sandbox.add_node(node("spare", "8", json!({})));
    server.cli("revoke sign-off -n shop --workload web --version 1").ok();
    sandbox.await_output(&format!("drain {node_name} --dry-run"), "the gate would hold its replacement");
    server.cli(&format!("drain {node_name}")).fails(1, "cannot be drained");
    server.cli("override sign-off -n shop --workload web --version 1 --reason mended").ok();
    sandbox.await_output(&format!("drain {node_name} --dry-run"), "can be drained");
    server.cli(&format!("drain {node_name}")).ok();
    assert!(scheduler.metrics().contains("slipway_gate_deployments_total{outcome=\"failed\"} 1"));
}

#[test]
fn the_alert_rules_the_dashboard_and_the_manual_name_the_metrics_that_are_exposed() {
    let Released { sandbox, scheduler, autoscaler, .. } = &Released::start();
    let (server, canary) = (&sandbox.server, sandbox.agent("canary", "--image slipway:1"));
    sandbox.apply(&[spec("Canary", "canary", "interval: 200ms")]);
    server.apply(&[spec("Notifier", "quiet", "urlFromSecret: absent, events: [PostCheckFailed]")]);
    let server_metrics = || fetch(&format!("http://{}/metrics", server.metrics)).unwrap();
    until("the Notifier has been looked at", || server_metrics().contains("notifier=\"quiet\""));
    sandbox.await_decision("Healthy", "canary");
    // One metric is exposed only while a pod is stuck, so this one has been since long ago.
    let never_scheduled = json!({"schedulerName": "absent"});
    sandbox.kubernetes.create(pod("default", "giant", "999", never_scheduled));
    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    sandbox.kubernetes.patch("Pod", "default/giant/status", json!({"status": {"conditions": [refused]}}));
    until("the pod is stuck", || autoscaler.metrics().contains("pod_name=\"giant\""));
    let exposed = [scheduler.metrics(), autoscaler.metrics(), canary.metrics(), server_metrics()].concat();
    for file in ["alerts.yaml", "dashboard.json"] {
        let text = std::fs::read_to_string(format!("{ROOT}/monitoring/{file}")).unwrap();
        assert_eq!(slipway_core::document::parse_str(&text).unwrap().len(), 1);
        let names: BTreeSet<_> = text
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("slipway_"))
            .collect();
        let is_exposed = |name: &str| exposed.lines().any(|line| line.split([' ', '{']).next() == Some(name));
        let unknown: Vec<_> = names.iter().filter(|name| !is_exposed(name)).collect();
        assert!(names.len() > 5 && unknown.is_empty(), "{file} names {unknown:?}");
    }
    let declared = exposed.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let manual = std::fs::read_to_string(format!("{ROOT}/docs/observability.md")).unwrap();
    let rows = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let documented =
        rows.filter(|name| name.starts_with("slipway_")).map(|name| name.trim_end_matches("_total"));
    assert_eq!(BTreeSet::from_iter(declared), BTreeSet::from_iter(documented));
}
