//! Shrinking groups, with the real Deployment and disruption controllers.

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::fault_proxy::Fault;
use slipway_integration::objects::{
    deployment, has_taint, merged, name, node, pod, spec, template, workload,
};
use slipway_integration::relay::WatchProxy;
use slipway_integration::{Sandbox, eventually, until};

use crate::scale_up::{group, on};

const TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const TERMINATE: &str = "TerminateInstanceInAutoScalingGroup";

fn settings(unneeded: &str, drain: &str) -> String {
    spec(
        "Autoscaler",
        "default",
        &format!(
            "scaleDown: {{unneededTime: {unneeded}, delayAfterAdd: 0s, delayAfterFailure: 1s}}, drain: {{{drain}}}"
        ),
    )
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group("main", "m5.xlarge");
    sandbox
}

fn node_of(pod: &Json) -> String {
    pod["spec"]["nodeName"].as_str().unwrap().to_owned()
}

fn step(sandbox: &Sandbox, node: &str) -> Json {
    let record = sandbox.kubernetes.get("Node", node)["metadata"]["annotations"]["slipway.dev/drain"].clone();
    serde_json::from_str::<Json>(record.as_str().unwrap_or("null")).unwrap()["step"].clone()
}

#[track_caller]
fn await_unmarked(sandbox: &Sandbox, node: &str) -> Json {
    let is_clean = |node: &Json| {
        !node.is_null()
            && !has_taint(node, TAINT)
            && !node["metadata"].to_string().contains("\"slipway.dev/drain\"")
            && node["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"].is_null()
    };
    eventually("our marks have gone", || sandbox.kubernetes.get("Node", node), is_clean)
}

#[test]
fn a_group_goes_from_zero_to_three_and_back_and_a_budget_is_never_violated() {
    let sandbox = sandbox();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", ""), settings("1h", "settleTime: 200ms")]);
    kubernetes.create(workload("DaemonSet", "default", "logs", 0, template("logs", "10m", on("main"))));
    kubernetes.create(deployment("default", "filler", 3, "3", json!({})));
    kubernetes.await_running("filler", 3);
    let slow = json!({"containers": [{"name": "main", "image": "slow-to-stop:1", "resources": {"requests": {"cpu": "400m"}}}]});
    kubernetes.create(deployment("default", "web", 6, "400m", slow));
    kubernetes.await_running("web", 6);
    let budget = json!({"minAvailable": 6, "selector": {"matchLabels": {"app": "web"}}});
    kubernetes.create(json!({"kind": "PodDisruptionBudget", "metadata": {"name": "web", "namespace": "default"}, "spec": budget}));
    kubernetes.delete("Deployment", "default/filler");
    sandbox.add_node(node("spare", "8", json!({})));
    let first = aws.instances("main").remove(0);
    sandbox
        .await_output(&format!("explain node {first}"), "the disruption budget web allows no more evictions");
    sandbox.server.cli(&format!("drain {first}")).fails(1, "cannot be drained");
    assert_eq!(aws.desired("main"), 3);

    sandbox.apply(&[settings("500ms", "settleTime: 200ms, minReplicaCount: 7")]);
    kubernetes.patch("PodDisruptionBudget", "default/web", json!({"spec": {"minAvailable": 5}}));
    sandbox.await_output(&format!("explain node {first}"), "has 6 replicas, fewer than minReplicaCount (7)");
    sandbox.apply(&[settings("500ms", "settleTime: 200ms")]);
    until("the group is empty", || {
        assert!(kubernetes.pods("web").iter().filter(|pod| pod["status"]["phase"] == "Running").count() >= 5);
        kubernetes.list("Node", "", "").len() == 1
    });
    kubernetes.await_running("web", 6);
    let (killed, stopped) = (sandbox.machines.killed(), sandbox.machines.stopped());
    assert_eq!((aws.desired("main"), aws.proxy.calls(TERMINATE).len(), killed.len()), (0, 3, 0));
    assert!(
        aws.proxy.resizes("main").is_sorted() && stopped.last().unwrap().starts_with("default/logs-"),
        "{stopped:?}"
    );
}

#[test]
fn a_drain_gives_way_to_a_pod_that_lands_to_new_demand_and_to_the_stop_button() {
    let sandbox = sandbox();
    let (kubernetes, aws, server) = (&sandbox.kubernetes, sandbox.aws(), &sandbox.server);
    aws.set_desired("main", 1);
    let node = aws.instances("main").remove(0);
    let agent = sandbox.agent("autoscaler", "");
    let await_taint = || until("the node is tainted", || has_taint(&kubernetes.get("Node", &node), TAINT));
    sandbox.apply(&[group("main", ""), settings("500ms", "settleTime: 8s")]);

    await_taint();
    kubernetes.create(pod("default", "late", "10m", json!({"nodeName": node})));
    kubernetes.patch("Node", &node, json!({"spec": {"unschedulable": true}}));
    sandbox.await_decision("DrainUndone", "default/late landed");
    assert_eq!(await_unmarked(&sandbox, &node)["spec"]["unschedulable"], true);
    kubernetes.await_running("late", 1);
    sandbox.await_output(&format!("explain node {node}"), "no controller to replace it");
    sandbox.apply(&[settings("500ms", "settleTime: 1h")]);
    kubernetes.patch("Node", &node, json!({"spec": {"unschedulable": false}}));
    kubernetes.delete("Pod", "default/late");

    await_taint();
    kubernetes.create(pod("default", "new", "1", json!({})));
    assert_eq!(node_of(&kubernetes.await_running("new", 1)[0]), node);
    kubernetes.delete("Pod", "default/new");

    await_taint();
    server.stop(Signal::SIGKILL);
    server
        .cli("pause mian")
        .fails(0, "knows no NodeGroup \"mian\", so this stops nothing yet; it knows: main");
    server.cli("resume mian").ok();
    server.cli("pause main").fails(0, "paused for main");
    await_unmarked(&sandbox, &node);
    agent.process.stop(Signal::SIGTERM);
    let _agent = sandbox.agent("autoscaler", "");
    server.start();
    sandbox.await_output(&format!("explain node {node}"), "it is paused");
    server.cli("resume main").ok();

    await_taint();
    server.cli("delete nodegroup main").ok();
    await_unmarked(&sandbox, &node);
    assert_eq!(
        (aws.desired("main"), aws.proxy.calls(TERMINATE).len(), aws.proxy.resizes("main").len()),
        (1, 0, 0)
    );
}

#[test]
fn killing_the_agent_at_each_step_or_losing_a_reply_leaves_no_taint_and_no_second_decrement() {
    let sandbox = sandbox();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let start = || sandbox.agent("autoscaler", "--leader-elect=false");
    let mut agent = start();
    sandbox.apply(&[group("main", ""), settings("1h", "settleTime: 4s")]);
    let volume = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": "vol-1"}});
    kubernetes.create(json!({"kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": volume}));
    let claim = json!({"volumeName": "data", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    kubernetes.create(json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": claim}));
    let stateful = json!({"containers": [{"name": "main", "image": "slow-to-stop:1"}], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    kubernetes.create(workload("StatefulSet", "default", "db", 1, template("db", "1", stateful)));
    let first = node_of(&kubernetes.await_running("db", 1)[0]);
    kubernetes.create(json!({"kind": "VolumeAttachment", "metadata": {"name": "data"}, "spec": {"attacher": "ebs.csi.aws.com", "nodeName": first, "source": {"persistentVolumeName": "data"}}}));
    aws.set_desired("main", 4);
    sandbox.await_output("get nodegroups -o json", "\"ready\": 4");

    sandbox.server.cli(&format!("drain {first} --dry-run")).fails(0, "would be evicted");
    assert!(step(&sandbox, &first).is_null());
    aws.proxy.fail_next(TERMINATE, &[Fault::Hang]);
    let command = sandbox.host.spawn("drain", &mut sandbox.server.command(&format!("drain {first}")));
    for expected in ["Settling", "Evicting", "Detaching", "Terminating"] {
        eventually(expected, || step(&sandbox, &first), |step| step == expected);
        if expected == "Terminating" {
            until("the call is made", || aws.proxy.calls(TERMINATE).len() == 1);
        }
        agent.process.stop(Signal::SIGKILL);
        agent = start();
        if expected == "Detaching" {
            sandbox.await_output(&format!("explain node {first}"), "(Detaching)");
            kubernetes.delete("VolumeAttachment", "data");
        }
    }
    assert!(
        eventually("the command ends", || command.exit_status(), Option::is_some).unwrap().success(),
        "{}",
        command.log()
    );
    assert_eq!((aws.desired("main"), aws.instance_state(&first).as_str()), (3, "terminated"));
    let replacement = kubernetes.await_running("db", 1).remove(0);

    // AWS carries the call out, and the reply is lost.
    aws.proxy.fail_next(TERMINATE, &[Fault::LoseReply]);
    sandbox.apply(&[group("main", "maxSize: 2"), settings("1h", "settleTime: 0s")]);
    sandbox.await_decision("ScaleDown", "above maxSize");
    assert_eq!((aws.desired("main"), aws.proxy.calls(TERMINATE).len()), (2, 3));
    assert_eq!(kubernetes.pods("db")[0]["metadata"]["uid"], replacement["metadata"]["uid"]);
    assert!(
        kubernetes.list("Node", "", "").iter().all(|node| !has_taint(node, TAINT))
            && sandbox.machines.killed().is_empty()
    );

    // A timer that is running survives a restart.
    let idle = aws.instances("main").into_iter().find(|node| *node != node_of(&replacement)).unwrap();
    let timer = sandbox.await_output(&format!("explain node {idle}"), "it is unneeded, and goes at");
    agent.process.stop(Signal::SIGKILL);
    let _agent = start();
    assert_eq!(sandbox.await_output(&format!("explain node {idle}"), "it is unneeded, and goes at"), timer);

    let dead = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"}]}});
    kubernetes.patch("Node", &format!("{idle}/status"), dead);
    sandbox.await_decision("ScaleDown", "unready for too long");
}

#[test]
fn a_headroom_group_keeps_spare_room_and_lets_jobs_finish_before_it_shrinks() {
    let sandbox = sandbox();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let _agent = sandbox.agent("autoscaler", "");
    let policy = |soft: &str, hard: &str| {
        let rates = "scaleUpPercent: 50, slowRemovalBelowPercent: 40, fastRemovalBelowPercent: 30, removalInterval: 200ms, scaleUpCoolDown: 1s";
        group(
            "main",
            &format!("headroom: {{{rates}, softDeleteGracePeriod: {soft}, hardDeleteGracePeriod: {hard}}}"),
        )
    };
    sandbox.apply(&[policy("1h", "2h"), settings("1h", "settleTime: 0s")]);
    kubernetes.create(pod("default", "giant", "64", on("main")));
    kubernetes.create(deployment("default", "build", 7, "1", on("main")));
    kubernetes.await_running("build", 7);
    // 7 CPUs at no more than 50% of 3.9 each.
    sandbox.await_output("get nodegroups -o json", "\"ready\": 4");

    let nodes = aws.instances("main");
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    // Without requests, so that they count for no load.
    let job = |app: &str, node: &String| {
        pod(
            "default",
            app,
            "0",
            json!({"nodeName": node, "containers": [{"name": "main", "image": "job:1"}]}),
        )
    };
    kubernetes.create(job("job", &nodes[0]));
    kubernetes.create(merged(job("precious", &nodes[1]), protected));
    let retired = || {
        kubernetes
            .list("Node", "", "")
            .iter()
            .filter(|node| has_taint(node, "slipway.dev/retiring"))
            .map(|node| name(node).to_owned())
            .collect::<Vec<_>>()
    };
    let scale = |replicas: u32| {
        kubernetes.patch("Deployment", "default/build", json!({"spec": {"replicas": replicas}}))
    };
    scale(0);
    eventually("all are tainted", retired, |nodes| nodes.len() == 4);
    scale(3);
    kubernetes.await_running("build", 3);
    eventually("two are untainted", retired, |nodes| nodes.len() == 2);
    assert_eq!(aws.desired("main"), 4);

    scale(0);
    sandbox.apply(&[policy("1s", "2h")]);
    until("the empty nodes have gone", || aws.desired("main") == 2);
    kubernetes.await_running("job", 1);
    sandbox.apply(&[policy("1s", "2s")]);
    sandbox.await_decision("ScaleDown", "hard grace period is over");
    sandbox.await_output(&format!("explain node {}", nodes[1]), "protected by karpenter.sh/do-not-disrupt");
    assert_eq!(aws.instances("main"), [nodes[1].clone()]);
}

#[test]
fn a_pod_that_lands_amid_evictions_fails_the_drain_and_a_second_node_keeps_the_instance() {
    let sandbox = sandbox();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.set_desired("main", 1);
    let first = aws.instances("main").remove(0);
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("main", ""), settings("1h", "settleTime: 0s")]);
    sandbox.await_output("get nodegroups -o json", "\"ready\": 1");
    // Its finalizer keeps the drain at Evicting.
    let drain_with = |app: &str| {
        let annotations = json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"});
        let slow = json!({"metadata": {"finalizers": ["example.com/hold"], "annotations": annotations}});
        kubernetes.create(merged(pod("default", app, "10m", json!({})), slow));
        kubernetes.await_running(app, 1);
        sandbox.await_output(&format!("drain {first} --dry-run"), app);
        let command = sandbox.host.spawn("drain", &mut sandbox.server.command(&format!("drain {first}")));
        let evicted =
            || kubernetes.get("Pod", &format!("default/{app}"))["metadata"]["deletionTimestamp"].take();
        eventually("the pod is evicted", evicted, Json::is_string);
        command
    };
    let let_go = |app: &str| {
        kubernetes.patch("Pod", &format!("default/{app}"), json!({"metadata": {"finalizers": null}}))
    };

    let _command = drain_with("one");
    kubernetes.create(pod("default", "late", "10m", json!({"nodeName": first})));
    sandbox.await_decision("ScaleDownFailed", "default/late landed");
    await_unmarked(&sandbox, &first);
    let_go("one");
    kubernetes.delete("Pod", "default/late");
    until("the node is empty", || kubernetes.list("Pod", "default", "").is_empty());

    let _command = drain_with("two");
    let provider = kubernetes.get("Node", &first)["spec"]["providerID"].take();
    sandbox.add_node(merged(node("renamed", "4", json!({})), json!({"spec": {"providerID": provider}})));
    until("the agent knows the node", || sandbox.server.cli("explain node renamed").code == 0);
    let_go("two");
    sandbox.await_decision("DrainUndone", "has registered again, as renamed");
    assert_eq!((aws.desired("main"), aws.proxy.calls(TERMINATE).len()), (1, 0));
}

#[test]
fn an_eviction_that_comes_late_spares_the_replacement_of_the_same_name() {
    let sandbox = sandbox();
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    let proxy = WatchProxy::start(&kubernetes.api);
    let kubeconfig = kubernetes.account("kube-system", "slipway-autoscaler", &proxy.url);
    let _agent = sandbox
        .spawn_agent_with("autoscaler", "", |command| _ = command.env("KUBECONFIG", kubeconfig))
        .ready();
    sandbox.apply(&[group("main", ""), settings("1h", "settleTime: 0s")]);
    kubernetes.create(workload("StatefulSet", "default", "db", 1, template("db", "1", json!({}))));
    let first = node_of(&kubernetes.await_running("db", 1)[0]);
    sandbox.add_node(node("spare", "8", json!({})));

    proxy.hold_evictions(true);
    let _command = sandbox.host.spawn("drain", &mut sandbox.server.command(&format!("drain {first}")));
    until("the eviction is on its way", || proxy.held_evictions() == 1);
    kubernetes.delete("Pod", "default/db-0");
    let replacement = kubernetes.await_pods("db", 1, |pod| pod["spec"]["nodeName"] == "spare").remove(0);
    proxy.hold_evictions(false);

    until("the node has gone", || aws.desired("main") == 0);
    assert_eq!(kubernetes.await_running("db", 1)[0]["metadata"]["uid"], replacement["metadata"]["uid"]);
}
