//! The two holds.

use serde_json::{Value as Json, json};
use slipway_integration::host::free_port;
use slipway_integration::objects::{
    condition, deployment, merged, namespace, node, pod, spec, template, workload,
};
use slipway_integration::{AgentProcess, Sandbox, until};

/// Two nodes of 4 CPUs, the webhook, and the external check `sign-off` on all of the namespace `shop`.
pub fn gated(flags: &str) -> (Sandbox, AgentProcess) {
    let sandbox = Sandbox::start();
    let agent = sandbox.agent("scheduler", &format!("{} --lease-duration 10s {flags}", sandbox.gate_flags()));
    sandbox.install_webhook();
    ["a", "b"].into_iter().for_each(|name| sandbox.add_node(node(name, "4", json!({}))));
    sandbox.kubernetes.create(namespace("shop", true));
    sandbox.apply(&[
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
    ]);
    (sandbox, agent)
}

#[track_caller]
pub fn approve(sandbox: &Sandbox, workload: &str, version: &str) {
    sandbox.server.cli(&format!("approve sign-off -n shop --workload {workload} --version {version}")).ok();
}

fn reserved(pod: &Json) -> &Json {
    &pod["metadata"]["annotations"]["slipway.dev/reserved-node"]
}

#[test]
fn the_scheduling_gate_holds_every_kind_of_workload_and_touches_only_its_own_gate() {
    let (sandbox, _agent) = gated("--exempt-namespace exempt");
    let kubernetes = &sandbox.kubernetes;
    let once = |app: &str| template(app, "10m", json!({"restartPolicy": "Never"}));
    kubernetes.create(deployment("shop", "web", 2, "10m", json!({})));
    kubernetes.create(workload("StatefulSet", "shop", "db", 1, template("db", "10m", json!({}))));
    kubernetes.create(workload("DaemonSet", "shop", "logs", 0, template("logs", "10m", json!({}))));
    kubernetes.create(json!({"kind": "Job", "metadata": {"name": "batch", "namespace": "shop"}, "spec": {"template": once("batch")}}));
    let nightly = json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": {"spec": {"template": once("nightly")}}});
    let nightly = kubernetes.create(
        json!({"kind": "CronJob", "metadata": {"name": "nightly", "namespace": "shop"}, "spec": nightly}),
    );
    let owner = json!([{"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": nightly["metadata"]["uid"], "controller": true}]);
    kubernetes.create(json!({"kind": "Job", "metadata": {"name": "nightly-123", "namespace": "shop", "ownerReferences": owner}, "spec": {"template": once("nightly")}}));
    kubernetes.create(pod("shop", "bare", "10m", json!({})));
    for (app, count) in [("web", 2), ("db", 1), ("logs", 2), ("batch", 1), ("nightly", 1), ("bare", 1)] {
        kubernetes.await_held(app, count, "waiting for sign-off");
        approve(&sandbox, app, "1");
        kubernetes.await_pods(app, count, |pod| {
            pod["status"]["phase"] == "Running"
                && condition(pod, "slipway.dev/ChecksPassed")["status"] == "True"
        });
    }
    kubernetes.await_event("ChecksRunning", "waiting for sign-off");

    // An injected sidecar changes nothing, and a released revision gets no gate at all.
    let mut injected = kubernetes.pods("web").remove(0);
    injected["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .insert(0, json!({"name": "proxy", "image": "proxy:7"}));
    let metadata = json!({"name": "injected", "namespace": "shop", "labels": injected["metadata"]["labels"], "ownerReferences": injected["metadata"]["ownerReferences"]});
    let admitted = kubernetes.create(
        json!({"kind": "Pod", "metadata": metadata, "spec": {"containers": injected["spec"]["containers"]}}),
    );
    assert!(admitted["spec"]["schedulingGates"].is_null());

    // A StatefulSet keeps its UID, and its old pass must not free the new image. Rolling back is not held.
    let set_image = |image: &str| {
        kubernetes.patch("StatefulSet", "shop/db", json!({"spec": {"template": template("db", "10m", json!({"containers": [{"name": "main", "image": image}]}))}}))
    };
    set_image("db:2");
    kubernetes.await_held("db", 1, "sign-off");
    set_image("db:1");
    until("the rollback runs", || {
        let pods = kubernetes.pods("db");
        pods.iter().filter(|pod| pod["spec"]["containers"][0]["image"] == "db:2").for_each(|_| {
            _ = kubernetes.call(reqwest::Method::DELETE, "/api/v1/namespaces/shop/pods/db-0", None)
        });
        pods.iter().any(|pod| pod["status"]["phase"] == "Running")
    });

    let gates = |pod: &Json| {
        pod["spec"]["schedulingGates"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|gate| gate["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let queued = kubernetes.create(pod(
        "shop",
        "queued",
        "10m",
        json!({"schedulingGates": [{"name": "example.com/queue"}]}),
    ));
    assert_eq!(gates(&queued), ["example.com/queue", "slipway.dev/checks"]);
    kubernetes.await_held("queued", 1, "sign-off");
    kubernetes.call(reqwest::Method::PATCH, "/api/v1/namespaces/shop/pods/queued", Some(&json!({"spec": {"containers": [merged(queued["spec"]["containers"][0].clone(), json!({"image": "queued:2"}))]}}))).unwrap();
    sandbox.await_output("get runs --workload queued --version 2", "Running");
    approve(&sandbox, "queued", "1");
    sandbox.await_output("explain pod queued -n shop", "Run `slipway approve sign-off --revision v1-");
    approve(&sandbox, "queued", "2");
    kubernetes.await_pods("queued", 1, |pod| gates(pod) == ["example.com/queue"]);

    assert!(
        kubernetes
            .try_create(pod("shop", "pinned", "10m", json!({"nodeName": "a"})))
            .unwrap_err()
            .contains("sets nodeName cannot be held")
    );
    kubernetes.create(pod("shop", "huge", "64", json!({})));
    kubernetes.await_held("huge", 1, "no node or group could take this pod");
    kubernetes.create(namespace("exempt", true));
    let names_a_check = json!({"metadata": {"annotations": {"slipway.dev/checks": "sign-off"}}});
    assert!(
        gates(&kubernetes.create(merged(pod("exempt", "free", "10m", json!({})), names_a_check))).is_empty()
    );

    // A pod of a released revision still waits for a check that the first pods did not need.
    sandbox.apply(&[spec("Check", "review", "external: {}")]);
    let of_web = json!({"slipway.dev/workload": "web", "slipway.dev/checks": "review"});
    let same_image = json!({"containers": [{"name": "main", "image": "web:1"}]});
    kubernetes.create(merged(
        pod("shop", "sibling", "10m", same_image),
        json!({"metadata": {"annotations": of_web}}),
    ));
    kubernetes.await_held("sibling", 1, "waiting for review (waiting for `slipway approve`)");
    sandbox.server.cli("wait -n shop --workload web --version 1 --timeout 1s").fails(7, "was not released");
    sandbox.server.cli("approve review -n shop --workload web --version 1").ok();
    kubernetes.await_running("sibling", 1);

    sandbox.server.cli("revoke sign-off -n shop --workload web --version 1").ok();
    sandbox.apply(&[spec("Check", "sync", "external: {}")]);
    kubernetes.patch("Deployment", "shop/web", json!({"spec": {"replicas": 3}}));
    until("a new pod of the revoked revision is held", || {
        kubernetes
            .pods("web")
            .iter()
            .any(|pod| condition(pod, "slipway.dev/ChecksPassed")["reason"] == "CheckFailed")
    });
}

#[test]
fn a_permit_hold_keeps_room_rechecks_it_and_never_preempts_before_a_pass() {
    let (sandbox, _agent) = gated("--scheduler-name keptn-scheduler --bind-timeout 4s");
    let kubernetes = &sandbox.kubernetes;
    sandbox.start_permit_scheduler("keptn-scheduler");
    let permit = |extra: Json| merged(json!({"schedulerName": "keptn-scheduler"}), extra);

    // The default scheduler cannot see the reservation, and takes the room.
    let prefers_a = json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
        {"weight": 100, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}},
    ]}}});
    kubernetes.create(deployment("shop", "web", 1, "3", permit(prefers_a)));
    kubernetes.await_event(
        "FailedScheduling",
        "still held by Slipway, and will be tried again: waiting for sign-off",
    );
    let held = kubernetes.await_pods("web", 1, |pod| reserved(pod) == "a").remove(0);
    assert!(held["spec"]["schedulingGates"].is_null());
    kubernetes.create(pod(
        "default",
        "intruder",
        "3",
        json!({"nodeSelector": {"kubernetes.io/hostname": "a"}}),
    ));
    kubernetes.await_running("intruder", 1);
    approve(&sandbox, "web", "1");
    let running = kubernetes
        .await_pods("web", 1, |pod| pod["status"]["phase"] == "Running" && reserved(pod).is_null())
        .remove(0);
    assert_eq!(
        (&running["spec"]["nodeName"], &running["metadata"]["uid"]),
        (&json!("b"), &held["metadata"]["uid"])
    );

    // A failed check frees the room for the next pod.
    let on_a = || permit(json!({"nodeSelector": {"kubernetes.io/hostname": "a"}}));
    kubernetes.create(pod("shop", "failing", "1", on_a()));
    kubernetes.await_pods("failing", 1, |pod| reserved(pod) == "a");
    sandbox.server.cli("reject sign-off -n shop --workload failing --version 1 --reason broken").ok();
    kubernetes.await_held("failing", 1, "sign-off ended as Failed: broken");
    kubernetes.await_pods("failing", 1, |pod| reserved(pod).is_null());
    kubernetes.create(pod("default", "next", "500m", on_a()));
    kubernetes.await_running("next", 1);

    kubernetes.create(json!({"kind": "PriorityClass", "metadata": {"name": "high"}, "value": 1000}));
    let urgent =
        |namespace, app| pod(namespace, app, "3", merged(on_a(), json!({"priorityClassName": "high"})));
    until("the priority class is known", || kubernetes.try_create(urgent("shop", "urgent")).is_ok());
    kubernetes.await_pods("urgent", 1, |pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable");
    sandbox.server.cli("reject sign-off -n shop --workload urgent --version 1").ok();
    kubernetes.await_held("urgent", 1, "ended as Failed");
    assert!(kubernetes.pods("urgent")[0]["status"]["nominatedNodeName"].is_null());
    assert_eq!(kubernetes.pods("intruder").len(), 1);
    // The same pod with no check does preempt, so it was the hold that kept it from doing so.
    kubernetes.create(urgent("default", "unchecked"));
    kubernetes.await_running("unchecked", 1);
    kubernetes.await_pods("intruder", 0, |_| true);
    kubernetes.await_held("failing", 1, "Failed");

    sandbox.server.cli("override sign-off -n shop --workload failing --version 1 --reason hotfix").ok();
    kubernetes.delete("Pod", "default/next");
    kubernetes.await_running("failing", 1);
}

#[test]
fn a_hold_past_its_limit_keeps_no_room_and_still_starts_on_a_pass() {
    let (sandbox, _agent) = gated("--reservation-limit 3s");
    sandbox.start_permit_scheduler("slipway");
    sandbox.kubernetes.create(pod("shop", "slow", "1", json!({"schedulerName": "slipway"})));
    sandbox.kubernetes.await_event("FailedScheduling", "for over 3s, so no room is kept");
    sandbox.kubernetes.await_pods("slow", 1, |pod| reserved(pod).is_null());
    approve(&sandbox, "slow", "1");
    sandbox.kubernetes.await_running("slow", 1);
    let refused = sandbox.spawn_agent("scheduler", "--extender-listen 0.0.0.0:1");
    until("a public extender address is refused", || {
        refused.process.log().contains("must be a loopback address")
    });
}

#[test]
fn running_revisions_are_adopted_audits_hold_nothing_and_gaps_are_named() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    [("old", true), ("open", false), ("trial", true)]
        .into_iter()
        .for_each(|(name, labelled)| _ = kubernetes.create(namespace(name, labelled)));
    kubernetes.create(deployment("old", "veteran", 1, "10m", json!({})));
    kubernetes.create(pod("old", "hermit", "10m", json!({})));
    ["veteran", "hermit"].into_iter().for_each(|app| _ = kubernetes.await_running(app, 1));
    sandbox.apply(&[
        spec("Check", "down", &format!("http: {{url: 'http://127.0.0.1:{}'}}, retries: 0", free_port())),
        spec("Check", "always", "window: {}"),
        spec("Gate", "late", "namespaces: [old, open], checks: [sign-off]"),
        spec("Gate", "trial", "namespaces: [trial], checks: [down], postChecks: [always], mode: audit, auditAnnotatedChecks: true"),
    ]);
    sandbox.await_output("get runs --workload veteran", "Adopted");
    kubernetes.patch("Deployment", "old/veteran", json!({"spec": {"replicas": 2}}));
    kubernetes.await_running("veteran", 2);

    kubernetes.create(pod("open", "slipped", "10m", json!({})));
    let status = sandbox.await_output("status", "1 pod ran unchecked: open/slipped");
    assert!(status.contains("cannot be enforced in open"));
    until("the metrics name the Gate", || {
        ["unchecked_pods", "unenforced_namespaces"]
            .iter()
            .all(|name| agent.metrics().contains(&format!("slipway_gate_{name}{{gate=\"late\"}} 1")))
    });

    sandbox.await_output("get runs --workload hermit", "Adopted");

    kubernetes.create(merged(
        deployment("trial", "audited", 1, "10m", json!({})),
        json!({"metadata": {"annotations": {"slipway.dev/checks": "sign-off"}}}),
    ));
    kubernetes.await_running("audited", 1);
    let runs = || {
        sandbox.postgres.query("SELECT string_agg(concat_ws(' ', check_name, role, state), ', ' ORDER BY check_name) FROM runs JOIN revisions ON id = revision_id WHERE workload = 'audited'")
    };
    slipway_integration::eventually("the audit is recorded", runs, |runs| {
        runs == "always Post Passed, down Audit Error, sign-off Audit Running"
    });

    // Keptn's keys name the workload and its checks, and a missing Check holds.
    let keptn = json!({"keptn.sh/workload": "cart", "keptn.sh/version": "7", "keptn.sh/pre-deployment-tasks": "smoke, always"});
    kubernetes.create(merged(
        deployment("webhook-test", "migrated", 1, "10m", json!({})),
        json!({"metadata": {"annotations": keptn}}),
    ));
    kubernetes.await_held("migrated", 1, "smoke (there is no Check of that name)");
    sandbox.apply(&[spec("Check", "webhook-test.smoke", "window: {}")]);
    kubernetes.await_running("migrated", 1);
    sandbox.server.cli("wait -n webhook-test --workload cart --version 7").ok();
}

#[test]
fn a_held_pod_is_told_of_its_own_obstacle_and_a_missing_check_is_an_alert() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    let claiming = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    let elsewhere = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "disk", "operator": "Exists"}]}]}});
    let size = json!({"storage": "1Gi"});
    let volume = json!({"capacity": size, "accessModes": ["ReadWriteOnce"], "local": {"path": "/data"}, "nodeAffinity": elsewhere});
    kubernetes.create(json!({"kind": "PersistentVolume", "metadata": {"name": "far"}, "spec": volume}));
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": "far"});
    kubernetes.create(json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "shop"}, "spec": claim}));
    let alike = json!({"metadata": {"labels": {"app": "web"}}});
    kubernetes.create(merged(pod("shop", "stuck", "10m", claiming), alike.clone()));
    kubernetes.await_held("web", 1, "no node or group could take this pod");

    let names_a_typo = json!({"metadata": {"annotations": {"slipway.dev/checks": "sing-off"}}});
    kubernetes.create(merged(merged(pod("shop", "plain", "10m", json!({})), alike), names_a_typo));
    let message =
        || condition(&kubernetes.get("Pod", "shop/plain"), "slipway.dev/ChecksPassed")["message"].clone();
    let first = slipway_integration::eventually("it is judged", message, Json::is_string);
    assert!(!first.to_string().contains("no node"), "{first}");
    sandbox.await_output("status", "it names a Check that does not exist: sing-off (pods: plain)");
    until("a metric says so", || agent.metrics().contains("slipway_gate_missing_checks 1"));
}
