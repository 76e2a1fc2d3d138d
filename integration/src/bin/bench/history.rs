//! What a new pod costs when the store holds few old revisions, and when it holds very many.

use std::time::{Duration, Instant};

use serde_json::json;
use slipway_core::gate::GATE;
use slipway_integration::history::add_old_revisions;
use slipway_integration::host::peak_memory;
use slipway_integration::objects::{merged, spec};
use slipway_integration::{Sandbox, until};

use crate::report::{Report, median, millis};
use crate::workloads::{NAMESPACE, replica, replica_set};

const PODS: usize = 100;
/// Long enough that the agent keeps each pod's changes in a write of their own.
const PAUSE: Duration = Duration::from_millis(300);

/// The times are in milliseconds, each for one pod or one `wait`.
struct Costs {
    agent_cpu: f64,
    server_cpu: f64,
    wait: f64,
    agent_memory_mib: f64,
}

/// Creates a held pod whose owner carries its version, approves its image, and returns how long `wait` takes.
fn release_one(sandbox: &Sandbox, n: usize) -> f64 {
    let (kubernetes, server) = (&sandbox.kubernetes, &sandbox.server);
    let (app, image) = (format!("new-{n}"), format!("app:n{n}"));
    let body = json!({"spec": {"containers": [{"name": "main", "image": image}]}});
    let versioned =
        json!({"metadata": {"labels": {"app.kubernetes.io/version": "1"}}, "spec": {"template": body}});
    let owner = kubernetes.create(merged(replica_set(&app), versioned));
    kubernetes.create(replica(
        &owner,
        0,
        merged(body, json!({"spec": {"schedulingGates": [{"name": GATE}]}})),
    ));
    server.cli(&format!("approve sign-off -n {NAMESPACE} --image {image}")).ok();
    let pod = format!("{NAMESPACE}/{app}-0");
    until("the pod is let go", || kubernetes.get("Pod", &pod)["spec"]["schedulingGates"].is_null());
    std::thread::sleep(PAUSE);

    let started = Instant::now();
    server.cli(&format!("wait -n {NAMESPACE} --image {image}")).ok();
    let waited = started.elapsed();
    kubernetes.delete("Pod", &pod);
    millis(waited)
}

fn measure(old_revisions: usize) -> Costs {
    let sandbox = Sandbox::bare();
    sandbox.server.apply(&[
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "all", &format!("namespaces: [{NAMESPACE}], checks: [sign-off]")),
    ]);
    add_old_revisions(&sandbox.postgres, NAMESPACE, "sign-off", old_revisions);
    let agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    until("the history is kept in the cluster", || {
        !sandbox.kubernetes.get("ConfigMap", "kube-system/slipway-scheduler-config").is_null()
    });
    release_one(&sandbox, PODS);

    let server_cpu = || sandbox.server.process.lock().as_ref().unwrap().cpu_time();
    let (agent_before, server_before) = (agent.process.cpu_time(), server_cpu());
    let waits = (0..PODS).map(|n| release_one(&sandbox, n)).collect();
    Costs {
        agent_cpu: millis(agent.process.cpu_time() - agent_before) / PODS as f64,
        server_cpu: millis(server_cpu() - server_before) / PODS as f64,
        wait: median(waits),
        agent_memory_mib: peak_memory(agent.process.id()),
    }
}

pub fn run(report: &mut Report) {
    let (few, many) = (measure(1000), measure(100_000));
    for (what, few, many) in [
        ("the agent's CPU for a new pod", few.agent_cpu, many.agent_cpu),
        ("the server's CPU for a new pod and its wait", few.server_cpu, many.server_cpu),
        ("the time of a wait", few.wait, many.wait),
    ] {
        report.add(&format!("history of 1,000: {what}"), few, "ms", None);
        report.add(&format!("history of 100,000: {what}"), many, "ms", few.round().max(1.0) * 1.5);
    }
    report.add("history of 1,000: the agent's peak memory", few.agent_memory_mib, "MiB", None);
    report.add("history of 100,000: the agent's peak memory", many.agent_memory_mib, "MiB", None);
}
