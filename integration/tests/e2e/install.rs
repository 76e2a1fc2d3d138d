//! A real `helm install`, `upgrade` and `uninstall`, `slipway bypass` and `slipway uninstall`.

use serde_json::json;
use slipway_core::fleet::taints::DRAINING;
use slipway_integration::chart::helm;
use slipway_integration::objects::{has_taint, merged, name, node, pod, spec};
use slipway_integration::server::run;
use slipway_integration::{Sandbox, eventually, until};

use crate::scale_up::group;
use crate::site::{Installed, Site, UNGATE};

#[test]
fn the_servers_chart_keeps_its_certificate_and_token_when_it_moves_off_the_bundled_database() {
    let site = Site::start();
    helm(&site.host, "install", "slipway-server", "-n slipway --set postgres.enabled=true").ok();
    // With no volumes here it stays Pending.
    until("the database's pod is let in", || {
        site.kubernetes.get("Pod", "slipway/slipway-server-postgres-0").is_object()
    });
    let generated = || ["slipway-server-tls", "slipway-server-admin"].map(|name| site.secret(name));
    let before = generated();
    helm(&site.host, "upgrade", "slipway-server", "-n slipway --set database.existingSecret=database").ok();
    assert!(generated() == before);

    let pod = site.kubernetes.get("Deployment", "slipway/slipway-server")["spec"]["template"]["spec"].take();
    let _server = site
        .host
        .spawn("server", &mut site.replay(&pod).slipway(&format!("--listen {}", site.server_address)));
    until("it has made its tables there", || {
        site.postgres.query("SELECT to_regclass('clusters')") == "clusters"
    });
}

#[test]
fn the_agents_chart_installs_once_in_a_cluster_and_its_gate_holds_pods_until_their_checks_pass() {
    let Installed { site, .. } = &Site::start().install();
    helm(&site.host, "install", "slipway-agents", &format!("{} -n default", site.agent_values()))
        .fails(1, "exists and cannot be imported");
    site.running("slipway-autoscaler");
    site.running("slipway-canary");
    site.hold("web");
    for app in ["web-gated", "web-permit"] {
        site.cli(&format!("approve sign-off -n shop --workload {app} --version 1")).ok();
        site.kubernetes.await_running(app, 2);
    }
    assert_eq!(site.kubernetes.refusals(), [""; 0]);
}

#[test]
fn not_even_an_admin_may_lift_the_gate_or_forge_a_reservation_outside_the_break_glass_group() {
    let Installed { site, .. } = &Site::start().install();
    let [gated, permit] = &site.hold("web");
    site.await_policy(gated);
    site.patch(gated, UNGATE).fails(1, "may remove the scheduling gate");
    let forged = r#"{"metadata":{"annotations":{"slipway.dev/reserved-node":"b"}}}"#;
    site.patch(permit, forged).fails(1, "slipway.dev/reserved-node");
    site.patch(permit, &format!("{forged} --subresource status")).fails(1, "slipway.dev/reserved-node");

    let create_job = |name: &str| site.kubectl(&format!("create job {name} --image x --dry-run=server"));
    until("the names of checks' Jobs are the agent's", || create_job("slipway-check-1").code != 0);
    create_job("slipway-check-1").fails(1, "only Slipway's scheduler agent may make a Job");
    create_job("migrate").ok();

    site.patch(gated, r#"{"metadata":{"labels":{"team":"shop"}}}"#).ok();
    site.patch(
        gated,
        &format!("{UNGATE} --as on-call --as-group system:masters --as-group slipway:break-glass"),
    )
    .ok();
}

#[test]
fn a_bypass_frees_the_pods_with_everything_dead_and_outlasts_an_upgrade() {
    let Installed { site, server, agent, _permit_scheduler } = Site::start().install();
    site.hold("web");
    drop((agent, server));
    assert!(site.admit().unwrap_err().contains("failed calling webhook"));

    site.offline("bypass on -n default").fails(8, "installed in slipway, not in default");
    assert!(site.offline("bypass on --reason outage").ok().contains("Freed 2 gated pods."));
    assert!(site.offline("bypass on").ok().contains("(outage)"), "it may be run again");
    let _bypass_scheduler = site.start_bypass_scheduler();
    let pods = site.kubernetes.await_running("web-gated", 2);
    assert!(pods.iter().all(|pod| pod["metadata"]["annotations"]["slipway.dev/bypassed"].is_string()));
    site.kubernetes.await_running("web-permit", 2);

    // An upgrade may be what mends the agents.
    let certificate = site.secret("slipway-webhook-tls");
    let values = format!("{},image.tag=next --force-conflicts", site.agent_values());
    helm(&site.host, "upgrade", "slipway-agents", &values).ok();
    assert!(site.secret("slipway-webhook-tls") == certificate);
    let webhook = &site.kubernetes.get("MutatingWebhookConfiguration", "slipway")["webhooks"][0];
    assert_eq!(webhook["matchConditions"][0]["expression"], "false");
    for app in site.roll_out("api") {
        site.kubernetes.await_running(&app, 2);
    }
}

#[test]
fn an_agent_that_comes_back_obeys_a_bypass_records_it_and_holds_pods_again_after_it() {
    let Installed { site, server: _server, agent, _permit_scheduler } = Site::start().install();
    site.hold("web");
    drop(agent);
    site.offline("bypass on --reason outage").ok();
    site.kubernetes.await_running("web-gated", 2);

    let _agent = site.start_agent();
    site.await_output("status", "no pod is held: it was turned on by admin");
    site.await_output("get decisions --action BypassOn -o wide", "(outage)");
    site.kubernetes.create(pod(
        "shop",
        "own-gate",
        "10m",
        json!({"schedulingGates": [{"name": "slipway.dev/checks"}]}),
    ));
    site.kubernetes.await_running("own-gate", 1);

    assert!(
        site.offline("bypass off").ok().contains("Deleted the Deployment slipway/slipway-bypass-scheduler.")
    );
    site.offline("bypass off").ok();
    site.await_output("get decisions --action BypassOff -o wide", "and off by admin");
    site.await_output("status", "ran unchecked");
    until("the webhook is back", || site.admit().is_ok_and(|pod| pod["spec"]["schedulingGates"].is_array()));
    let [gated, _] = &site.hold("cart");
    site.await_policy(gated);
    assert_eq!(site.kubernetes.refusals(), [""; 0]);
}

#[test]
fn pause_finds_the_namespace_in_which_the_autoscaler_has_run() {
    let site = Site::start();
    site.offline("pause").fails(3, "no autoscaler agent has run");
    let metadata = json!({"name": "slipway-autoscaler-config", "namespace": "slipway"});
    site.kubernetes.create(json!({"kind": "ConfigMap", "metadata": metadata}));
    site.offline("pause").ok();
    assert!(site.kubernetes.get("ConfigMap", "slipway/slipway-pause")["data"]["all"].is_string());
}

#[test]
fn uninstall_refuses_while_new_nodes_would_wait_for_a_canary() {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group("main", "m5.large");
    let _autoscaler = sandbox.agent("autoscaler", "");
    sandbox.apply(&[spec("Canary", "network", ""), group("main", "canary: network")]);
    let attempt = || sandbox.server.cli("uninstall -n kube-system --dry-run");
    eventually("it is refused", attempt, |output| output.code != 0)
        .fails(4, "NodeGroup main has its nodes proven");

    // An account that may list everything, and cannot get the autoscaler's ConfigMap.
    let kubernetes = &sandbox.kubernetes;
    let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]}]);
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "lister"});
    let account = json!({"kind": "ServiceAccount", "name": "lister", "namespace": "default"});
    kubernetes
        .create(json!({"kind": "ServiceAccount", "metadata": {"name": "lister", "namespace": "default"}}));
    kubernetes.create(json!({"kind": "ClusterRole", "metadata": {"name": "lister"}, "rules": rules}));
    let metadata = json!({"name": "lister"});
    kubernetes.create(
        json!({"kind": "ClusterRoleBinding", "metadata": metadata, "roleRef": role, "subjects": [account]}),
    );
    sandbox.expect_refusals("/");
    let kubeconfig = kubernetes.account("default", "lister", &format!("https://{}", kubernetes.address()));
    let attempt = || {
        run(sandbox.server.command("uninstall -n kube-system --dry-run").env("KUBECONFIG", &kubeconfig), b"")
    };
    eventually("it is not taken to be safe", attempt, |output| {
        output.stderr.contains("cannot read the ConfigMap")
    });
}

#[test]
fn uninstall_names_what_it_would_strand_and_then_leaves_nothing_behind() {
    let Installed { site, server: _server, agent, _permit_scheduler } = Site::start().install();
    let kubernetes = &site.kubernetes;
    site.hold("cart");
    let taint = |key: &str| json!({"key": key, "effect": "PreferNoSchedule"});
    kubernetes.patch(
        "Node",
        "a",
        json!({"spec": {"taints": [taint("slipway.dev/unproven"), taint("mine")]}}),
    );
    let drained_by_another = json!({"spec": {"taints": [{"key": DRAINING, "effect": "NoSchedule"}]}});
    kubernetes.create(merged(node("foreign", "4", json!({})), drained_by_another));

    site.offline("uninstall").fails(4, "Deployment shop/cart-permit has schedulerName: slipway");
    site.offline("uninstall -n default").fails(8, "installed in slipway, not in default");
    let trial = site.offline("uninstall --force --dry-run").fails(0, "would be stopped");
    assert!(trial.stderr.contains("warning: Deployment shop/cart-permit"), "{trial:?}");
    kubernetes.await_held("cart-gated", 2, "sign-off");

    drop((agent, _permit_scheduler));
    let steps = site.offline("uninstall --force").ok();
    assert!(
        steps.contains("off 1 node.")
            && steps.contains("helm uninstall slipway-agents -n slipway --no-hooks"),
        "{steps}"
    );
    assert!(has_taint(&kubernetes.get("Node", "foreign"), DRAINING));
    kubernetes.await_running("cart-gated", 2);
    site.offline("uninstall --force").ok();
    for chart in ["slipway-agents", "slipway-server"] {
        helm(&site.host, "uninstall", chart, "-n slipway").ok();
    }
    kubernetes.create(pod("shop", "afterwards", "10m", json!({})));
    kubernetes.await_running("afterwards", 1);
    eventually("Slipway's pods have gone", || kubernetes.list("Pod", "slipway", "").len(), |pods| *pods == 0);
    for kind in ["MutatingWebhookConfiguration", "ValidatingAdmissionPolicy"] {
        assert!(kubernetes.list(kind, "", "").is_empty(), "{kind}");
    }
    assert_eq!(kubernetes.get("Node", "a")["spec"]["taints"], json!([taint("mine")]));
    assert!(kubernetes.list("Namespace", "", "slipway.dev/gate").is_empty());
    assert!(kubernetes.list("ConfigMap", "slipway", "").iter().all(|map| !name(map).starts_with("slipway")));
    site.offline("uninstall").fails(3, "no chart has installed");
}
