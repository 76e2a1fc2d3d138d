//! Each type of check, against real servers and the real Job controller.

use std::sync::Arc;

use axum::extract::{Query, Request};
use axum::http::StatusCode;
use axum::routing::get;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::json;
use slipway_integration::host::{Task, free_port};
use slipway_integration::objects::{deployment, merged, namespace, node, pod, spec};
use slipway_integration::relay::WatchProxy;
use slipway_integration::{Sandbox, eventually, until};

use crate::gate::gated;

/// A pod in an ungated namespace that asks for these checks.
fn ask(sandbox: &Sandbox, app: &str, checks: &str, version: &str) {
    let annotations =
        json!({"metadata": {"annotations": {"slipway.dev/checks": checks, "slipway.dev/version": version}}});
    sandbox.kubernetes.create(merged(pod("webhook-test", app, "10m", json!({})), annotations));
}

#[track_caller]
fn await_run(sandbox: &Sandbox, check: &str, state: &str, message: &str) -> serde_json::Value {
    let is_expected = |run: &serde_json::Value| {
        run["state"] == state && run["message"].as_str().is_some_and(|text| text.contains(message))
    };
    eventually(
        &format!("{check} is {state}"),
        || sandbox.server.items(&format!("get runs {check}")).pop().unwrap_or_default(),
        is_expected,
    )
}

#[test]
fn http_grpc_prometheus_and_window_checks_end_in_their_own_states() {
    let (sandbox, _agent) = gated("");
    let (seen, is_up) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(false)));
    let (log, up) = (seen.clone(), is_up.clone());
    let query = async |Query(query): Query<std::collections::HashMap<String, String>>| {
        let result = if query["query"] == r#"errors{v="a/b\"c"}"# {
            json!([{"value": [0, "0.5"]}])
        } else {
            json!([])
        };
        axum::Json(json!({"status": "success", "data": {"resultType": "vector", "result": result}}))
    };
    let routes = axum::Router::new()
        .route("/api/v1/query", get(query))
        .route(
            "/guarded/api/v1/query",
            get(async || (StatusCode::UNAUTHORIZED, r#"{"error": "Bearer s3cret is wrong"}"#)),
        )
        .route("/hang", get(std::future::pending::<()>))
        .route("/flaky", get(async move || if *up.lock() { StatusCode::OK } else { StatusCode::BAD_GATEWAY }))
        .fallback(async move |request: Request| {
            log.lock().push(format!(
                "{} {} {:?}",
                request.method(),
                request.uri(),
                request.headers().get("authorization")
            ));
            (StatusCode::ACCEPTED, "all is well")
        });
    let (_server, url) = Task::serve(routes);
    sandbox.kubernetes.create(json!({"kind": "Secret", "metadata": {"name": "api", "namespace": "kube-system"}, "stringData": {"Authorization": "Bearer s3cret\n"}}));
    let ca = json!(std::fs::read_to_string(sandbox.host.path("server-ca.crt")).unwrap());
    let kubernetes_ca = json!(std::fs::read_to_string(sandbox.host.path("kubernetes-ca.crt")).unwrap());
    let kubeconfig: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&sandbox.kubernetes.kubeconfig).unwrap()).unwrap();
    let livez = format!("{}/livez", kubeconfig["clusters"][0]["cluster"]["server"].as_str().unwrap());
    let checks = [
        (
            "web",
            format!(
                "http: {{url: '{url}/v/${{version}}', method: POST, headersFromSecret: {{name: api}}, expectStatus: [202], expectBody: well}}, consecutivePasses: 2, interval: 50ms"
            ),
            "Passed",
            "HTTP 202",
        ),
        (
            "body",
            format!("http: {{url: '{url}/flaky', expectStatus: [502], expectBody: absent}}, retries: 0"),
            "Failed",
            "without \"absent\"",
        ),
        ("trusted", format!("http: {{url: '{livez}', ca: {kubernetes_ca}}}"), "Passed", "HTTP 200"),
        ("untrusted", format!("http: {{url: '{livez}', ca: {ca}}}, retries: 0"), "Error", "certificate"),
        (
            "slow",
            format!("http: {{url: '{url}/hang'}}, attemptTimeout: 100ms, interval: 50ms, timeout: 2s"),
            "TimedOut",
            "no pass within 2s",
        ),
        ("health", format!("grpc: {{address: '{}', ca: {ca}}}", sandbox.server.address), "Passed", "SERVING"),
        (
            "rate",
            format!(
                r#"prometheus: {{url: '{url}', query: 'errors{{v="${{version}}"}}', condition: '<= 0.5'}}"#
            ),
            "Passed",
            "0.5 is <= 0.5",
        ),
        (
            "silent",
            format!(
                "prometheus: {{url: '{url}', query: none, condition: '< 1'}}, retries: 1, interval: 50ms"
            ),
            "NoData",
            "empty",
        ),
        (
            "guarded",
            format!("prometheus: {{url: '{url}/guarded', query: up, condition: '> 0'}}, retries: 0"),
            "Error",
            "HTTP 401",
        ),
        (
            "frozen",
            "window: {freezes: [{from: 2000-01-01, to: 2999-01-01, reason: audit}]}".into(),
            "Running",
            "audit",
        ),
        ("nobody", "external: {}, timeout: 1s".into(), "TimedOut", "slipway approve"),
    ];
    sandbox.apply(&checks.each_ref().map(|(name, body, ..)| spec("Check", name, body)));
    ask(&sandbox, "all", &checks.each_ref().map(|(name, ..)| *name).join(","), "a/b\"c");
    checks.iter().for_each(|(name, _, state, message)| _ = await_run(&sandbox, name, state, message));
    assert_eq!(*seen.lock(), [r#"POST /v/a%2Fb%22c Some("Bearer s3cret")"#; 2]);
    assert_eq!(await_run(&sandbox, "silent", "NoData", "")["attempts"], 2);
    assert!(!sandbox.postgres.backup().contains("s3cret"));
    sandbox.kubernetes.await_held("all", 1, "ended as");

    sandbox.apply(&[
        spec("Check", "first", &format!("http: {{url: '{url}/flaky'}}, retries: 0")),
        spec("Check", "second", "window: {}, after: [first]"),
    ]);
    ask(&sandbox, "ordered", "second", "1");
    let revision = "-n webhook-test --workload ordered --version 1";
    sandbox.server.cli(&format!("wait {revision}")).fails(1, "first ended as Failed");
    await_run(&sandbox, "second", "Pending", "runs after first");
    *is_up.lock() = true;
    sandbox.server.cli(&format!("retry first {revision}")).ok();
    sandbox.server.cli(&format!("wait {revision}")).ok();
    sandbox.kubernetes.await_running("ordered", 1);

    // A window must be open at the moment of release, and not only at some time before it.
    sandbox.apply(&[spec("Check", "hours", "window: {}")]);
    ask(&sandbox, "timed", "hours,sign-off", "1");
    await_run(&sandbox, "hours", "Passed", "open");
    sandbox.apply(&[spec("Check", "hours", "window: {freezes: [{from: 2000-01-01, to: 2999-01-01}]}")]);
    sandbox.server.cli("approve sign-off -n webhook-test --workload timed --version 1").ok();
    await_run(&sandbox, "hours", "Running", "frozen");
    sandbox.kubernetes.await_held("timed", 1, "waiting for hours (frozen");
    sandbox.apply(&[spec("Check", "hours", "window: {}")]);
    sandbox.kubernetes.await_running("timed", 1);
}

#[test]
fn a_job_check_runs_once_for_five_hundred_replicas_and_across_a_restart() {
    let (sandbox, agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    let job = |image: &str, selector: &str| {
        format!(
            "job: {{template: {{spec: {{nodeSelector: {{{selector}}}, containers: [{{name: test, image: {image}}}]}}}}}}"
        )
    };
    sandbox.apply(&[
        spec("Check", "migrate", &job("exits-0", "runs: checks")),
        spec("Check", "broken", &format!("{}, retries: 1, interval: 50ms", job("exits-1", ""))),
        spec("Check", "unpullable", &format!("{}, attemptTimeout: 15s", job("missing", ""))),
        spec("Gate", "big", "namespaces: [big], checks: [migrate]"),
    ]);
    // While this webhook is there, the API server answers each new Job with a 500.
    let rules = json!([{"operations": ["CREATE"], "apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"]}]);
    let dead = json!({"name": "dead.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": rules, "clientConfig": {"url": format!("https://127.0.0.1:{}", free_port())}});
    kubernetes.create(
        json!({"kind": "MutatingWebhookConfiguration", "metadata": {"name": "dead"}, "webhooks": [dead]}),
    );
    until("the webhook is in force", || {
        let trial = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "trial"}});
        let answer = kubernetes.call(
            reqwest::Method::POST,
            "/apis/batch/v1/namespaces/shop/jobs?dryRun=All",
            Some(&trial),
        );
        answer.is_err_and(|error| error.contains("failed calling webhook"))
    });
    ask(&sandbox, "bad", "broken,unpullable", "1");
    until("the agent has met the error", || agent.process.log().contains("cannot create the Job yet"));
    kubernetes.delete("MutatingWebhookConfiguration", "dead");
    assert_eq!(
        await_run(&sandbox, "broken", "Failed", "exit code 1, Error: the end of the log")["attempts"],
        2
    );
    await_run(&sandbox, "unpullable", "Error", "did not start in time: ErrImagePull");

    // The Job's pod has no node yet, so the Job is still open when the agent is killed.
    kubernetes.create(namespace("big", true));
    kubernetes.create(deployment("big", "many", 500, "1m", json!({"nodeSelector": {"no": "node"}})));
    kubernetes.await_held("many", 500, "migrate");
    let job =
        eventually("the Job exists", || kubernetes.list("Job", "big", ""), |jobs| jobs.len() == 1).remove(0);
    let environment = job["spec"]["template"]["spec"]["containers"][0]["env"].to_string();
    assert!(
        ["SLIPWAY_REVISION", "TRACEPARENT", r#"\"workloadVersion\":\"1\""#]
            .iter()
            .all(|text| environment.contains(text)),
        "{environment}"
    );
    agent.process.stop(Signal::SIGKILL);
    let _agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    sandbox.add_node(node("c", "4", json!({"runs": "checks"})));
    kubernetes.await_pods("many", 500, |pod| pod["spec"]["schedulingGates"].is_null());
    assert_eq!(await_run(&sandbox, "migrate", "Passed", "completed")["attempts"], 1);
    assert_eq!(
        [kubernetes.list("Job", "big", "").len(), kubernetes.list("Job", "webhook-test", "").len()],
        [1, 2]
    );
}

#[test]
fn a_result_that_waits_for_the_server_is_not_earned_again_by_a_new_pod() {
    let (sandbox, agent) = gated("");
    let (calls, answer) = (Arc::new(Mutex::new(0)), Arc::new(tokio::sync::Notify::new()));
    let (count, may_answer) = (calls.clone(), answer.clone());
    let (_server, url) = Task::serve(axum::Router::new().fallback(async move || {
        *count.lock() += 1;
        may_answer.notified().await;
        StatusCode::BAD_GATEWAY
    }));
    sandbox.apply(&[spec(
        "Check",
        "once",
        &format!("http: {{url: '{url}'}}, retries: 0, attemptTimeout: 5m"),
    )]);
    ask(&sandbox, "web", "once", "1");
    sandbox.kubernetes.await_held("web", 1, "once (started)");

    sandbox.server.stop(Signal::SIGKILL);
    answer.notify_one();
    until("the run has failed", || agent.process.log().contains("a run ended as Failed"));
    sandbox.kubernetes.delete("Pod", "webhook-test/web");
    until("the agent knows that the pod has gone", || agent.metrics().contains("slipway_gate_held_pods 0"));
    ask(&sandbox, "web", "once", "1");
    sandbox.kubernetes.await_held("web", 1, "once");
    sandbox.server.start();
    await_run(&sandbox, "once", "Failed", "HTTP 502");
    assert_eq!(*calls.lock(), 1);
}

#[test]
fn a_job_runs_the_releases_own_image_and_fails_at_once_if_admission_refuses_its_pod() {
    let (sandbox, _agent) = gated("");
    let kubernetes = &sandbox.kubernetes;
    let job = |container: &str| {
        format!("job: {{template: {{spec: {{containers: [{{name: test, {container}}}]}}}}}}")
    };
    sandbox.apply(&[
        spec(
            "Check",
            "migrate",
            &job("image: '${image}', args: ['--to=${version}'], env: [{name: APP, value: '${workload}'}]"),
        ),
        spec(
            "Check",
            "root",
            &format!(
                "{}, attemptTimeout: 1h, timeout: 1h",
                job("image: a, securityContext: {capabilities: {add: [NET_ADMIN]}}")
            ),
        ),
        spec("Gate", "shop", "namespaces: [shop], checks: [migrate]"),
    ]);
    let containers =
        json!({"containers": [{"name": "proxy", "image": "proxy:9"}, {"name": "app", "image": "exits-0:7"}]});
    let names_its_container = json!({"metadata": {"annotations": {"keptn.sh/container": "app"}}});
    kubernetes.create(merged(pod("shop", "web", "10m", containers), names_its_container));
    kubernetes.await_running("web", 1);
    let container =
        kubernetes.list("Job", "shop", "")[0]["spec"]["template"]["spec"]["containers"][0].clone();
    let last_variable = container["env"].as_array().unwrap().last().unwrap();
    assert_eq!(
        [&container["image"], &container["args"][0], &last_variable["value"]],
        ["exits-0:7", "--to=7", "web"]
    );

    let baseline = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
    kubernetes.patch("Namespace", "webhook-test", baseline);
    ask(&sandbox, "careful", "root", "1");
    await_run(&sandbox, "root", "Error", "violates PodSecurity");
    until("the Job has gone", || kubernetes.list("Job", "webhook-test", "").is_empty());
}

#[test]
fn a_jobs_pod_that_cannot_be_read_is_not_said_to_be_missing() {
    let sandbox = Sandbox::start();
    let proxy = WatchProxy::start(&sandbox.kubernetes.api);
    proxy.fail_calls_with("job-name");
    let kubeconfig = sandbox.kubernetes.account("kube-system", "slipway-scheduler", &proxy.url);
    let _agent = sandbox
        .spawn_agent_with("scheduler", &sandbox.gate_flags(), |command| {
            command.env("KUBECONFIG", kubeconfig);
        })
        .ready();
    sandbox.install_webhook();
    sandbox.add_node(node("a", "4", json!({})));
    let endless = "job: {template: {spec: {containers: [{name: test, image: endless}]}}}";
    sandbox.apply(&[spec("Check", "slow", &format!("{endless}, attemptTimeout: 3s, retries: 0"))]);
    ask(&sandbox, "web", "slow", "1");
    await_run(&sandbox, "slow", "TimedOut", "did not end in time: its pod cannot be read");
}

#[test]
fn a_waiting_run_says_that_its_check_is_missing_only_while_it_is() {
    let (sandbox, _agent) = gated("");
    let check = [spec("Check", "ok", "external: {}, interval: 200ms")];
    sandbox.apply(&check);
    ask(&sandbox, "web", "ok", "1");
    await_run(&sandbox, "ok", "Running", "slipway approve");
    sandbox.server.cli("delete check ok").ok();
    await_run(&sandbox, "ok", "Running", "there is no Check of that name");
    sandbox.apply(&check);
    await_run(&sandbox, "ok", "Running", "slipway approve");
}

#[test]
fn an_http_check_reads_no_more_of_a_body_than_it_needs() {
    let (sandbox, _agent) = gated("");
    let endless = async || {
        let first = futures::stream::iter([Ok::<_, std::io::Error>("data: ready")]);
        axum::body::Body::from_stream(futures::StreamExt::chain(first, futures::stream::pending()))
    };
    let (_server, url) = Task::serve(axum::Router::new().fallback(endless));
    sandbox.apply(&[
        spec("Check", "status", &format!("http: {{url: '{url}'}}, retries: 0")),
        spec("Check", "text", &format!("http: {{url: '{url}', expectBody: ready}}, retries: 0")),
    ]);
    ask(&sandbox, "web", "status,text", "1");
    sandbox.server.cli("wait -n webhook-test --workload web --version 1").ok();
}
