//! How quickly, and how well, the real autoscaler answers pods that have no place.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use serde_json::{Value as Json, json};
use slipway_integration::fault_proxy::Fault;
use slipway_integration::machines::Boot;
use slipway_integration::objects::{merged, node, pod, spec};
use slipway_integration::sightings::Sightings;
use slipway_integration::{AgentProcess, Sandbox, until};

use crate::report::{Report, median, millis};
use crate::workloads::{
    self, BURST, NAMESPACE, Shape, replica, replica_set, requesting, shuffled, three_groups,
};

const RESIZE: &str = "SetDesiredCapacity";
const MAX_SIZE: u32 = 2000;
const REACTIONS: usize = 12;
const STARTS: usize = 5;

/// The three groups, empty, in a cloud that answers at once. No node boots until `boot_in` says so.
pub fn cloud() -> Sandbox {
    with_three_groups(Sandbox::bare())
}

pub fn with_three_groups(sandbox: Sandbox) -> Sandbox {
    let aws = sandbox.aws();
    for group in three_groups() {
        aws.custom_group(&group.name, |new| {
            new.max_size(MAX_SIZE.cast_signed())
                .launch_template(aws.launch_template(&group.name, group.instance_type))
        });
    }
    boot_in(&sandbox, None);
    // With no node at all, kube-scheduler would retry every pod without end, and take a core to do it.
    sandbox.add_node(merged(
        node("system", "2", json!({})),
        json!({"spec": {"taints": [{"key": "system", "effect": "NoSchedule"}]}}),
    ));
    sandbox.server.apply(&Vec::from_iter(three_groups().iter().map(|group| group.spec(MAX_SIZE))));
    aws.proxy.faults.lock().answers_at_once = true;
    sandbox
}

pub fn boot_in(sandbox: &Sandbox, time: Option<Duration>) {
    for group in three_groups() {
        sandbox.machines.set_boot(
            &group.name,
            Boot { time, node: json!({"status": {"allocatable": group.allocatable()}}) },
        );
    }
}

/// With the default settings: the sandbox would otherwise shorten the scan interval.
pub fn autoscaler(sandbox: &Sandbox) -> AgentProcess {
    sandbox.spawn_agent_with("autoscaler", "", |command| _ = command.env_remove("SLIPWAY_SCAN_INTERVAL"))
}

fn resizes(sandbox: &Sandbox) -> Vec<SystemTime> {
    sandbox.aws().proxy.faults.lock().resized_at.clone()
}

/// The median time from the call that creates a pod to the scaling request. The first trial warms the cloud up.
pub fn react(sandbox: &Sandbox) -> f64 {
    let trial = |_| {
        std::thread::sleep(Duration::from_millis(rand::random_range(1200..2200)));
        let (before, created) = (resizes(sandbox).len(), SystemTime::now());
        sandbox.kubernetes.create(merged(
            pod(NAMESPACE, &format!("trial-{before}"), "", json!({})),
            requesting(15_000, 1024),
        ));
        until("a node is asked for", || resizes(sandbox).len() > before);
        millis(resizes(sandbox)[before].duration_since(created).unwrap())
    };
    median((0..=REACTIONS).map(trial).skip(1).collect())
}

pub fn reaction(report: &mut Report) {
    let sandbox = cloud();
    let _agent = autoscaler(&sandbox).ready();
    report.add("reaction: pod created to the scaling request", react(&sandbox), "ms", 100.0);
    sandbox.aws().proxy.faults.lock().answers_at_once = false;
    report.add("reaction, with moto's own delay", react(&sandbox), "ms", None);
}

/// Creates the pods, and waits until the scheduler has refused them all.
fn fill(sandbox: &Sandbox, shapes: &[Shape], more: impl Fn(&str) -> Json) -> usize {
    let kubernetes = &sandbox.kubernetes;
    let refused = Sightings::start(kubernetes, |pod| pod.unschedulable);
    let owners: Vec<_> =
        (0..shapes.len()).map(|at| kubernetes.create(replica_set(&format!("app-{at}")))).collect();
    let pods = shuffled(shapes, 1);
    kubernetes.for_each(&pods, async |api, &(at, n)| {
        api.create(replica(
            &owners[at],
            n,
            merged(requesting(shapes[at].1, shapes[at].2), more(&format!("app-{at}"))),
        ))
        .await
    });
    refused.await_count(pods.len());
    pods.len()
}

fn logged(agent: &AgentProcess) -> Vec<Json> {
    agent.process.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// When it had a synced cache and the Lease. Cluster Autoscaler takes its Lease first, and this agent last.
fn synced_at(agent: &AgentProcess) -> SystemTime {
    let line = logged(agent).into_iter().find(|line| line["message"] == "became the leader").unwrap();
    line["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().into()
}

/// Starts an agent afresh several times, in a cloud that accepts each request and launches nothing.
/// Returns the median time from its synced cache to its first request, and the nodes that it plans for each group.
///
/// Planning is the smaller part of that time. The rest is mostly the calls that keep a write safe: loading
/// and saving the agent's memory, and reading the group, the Lease and the pause again.
fn first_plan(sandbox: &Sandbox) -> (f64, BTreeMap<String, u32>) {
    let (proxy, mut plan) = (&sandbox.aws().proxy, BTreeMap::new());
    proxy
        .faults
        .lock()
        .always
        .insert(RESIZE.into(), Fault::Answer(format!("<{RESIZE}Response></{RESIZE}Response>")));
    let start = |_| {
        let (before, agent) = (resizes(sandbox).len(), autoscaler(sandbox));
        until("nodes are asked for", || resizes(sandbox).len() > before);
        std::thread::sleep(Duration::from_millis(300));
        agent.process.stop(Signal::SIGTERM);
        sandbox.kubernetes.delete("ConfigMap", "kube-system/slipway-autoscaler-memory");
        let decisions = logged(&agent).into_iter().filter(|line| line["action"] == "ScaleUp").rev();
        let nodes = |line: &Json| line["message"].as_str()?.split(' ').nth(1)?.parse().ok();
        plan = decisions
            .map(|line| (line["subject"].as_str().unwrap().replace("nodegroup/", ""), nodes(&line).unwrap()))
            .collect();
        millis(resizes(sandbox)[before].duration_since(synced_at(&agent)).unwrap())
    };
    let time = median((0..=STARTS).map(start).skip(1).collect());
    proxy.faults.lock().always.clear();
    (time, plan)
}

fn cost(nodes_of: impl Fn(&str) -> u32) -> f64 {
    three_groups().iter().map(|group| group.price * f64::from(nodes_of(&group.name))).sum()
}

pub fn burst(report: &mut Report) {
    let sandbox = cloud();
    let pods = fill(&sandbox, &BURST, |_| json!({}));
    let (time, plan) = first_plan(&sandbox);
    report.add("burst: synced cache to the first scaling request", time, "ms", 50.0);
    report.add(
        "burst: cost of the plan",
        cost(|group| plan.get(group).copied().unwrap_or(0)),
        "USD/h",
        326.0,
    );

    let (cost, time) = realise(&sandbox, pods);
    report.add("burst, realised by the real scheduler: cost", cost, "USD/h", 326.0);
    report.add("burst, realised: until every pod is bound", time, "s", 115.0);
}

/// What nominations save, with and without waves in their place.
///
/// Nominations need their spare nodes: with five in place of seven, one pod was left for a second boot.
pub fn burst_unguided(report: &mut Report) {
    for settings in ["nominate: false", "nominate: false, wavePercent: 50"] {
        let sandbox = cloud();
        sandbox.server.apply(&[spec("Autoscaler", "default", &format!("scaleUp: {{{settings}}}"))]);
        let (cost, time) = realise(&sandbox, fill(&sandbox, &BURST, |_| json!({})));
        report.add(&format!("burst, realised with {settings}: cost"), cost, "USD/h", None);
        report.add(&format!("burst, realised with {settings}: until every pod is bound"), time, "s", None);
    }
}

/// Nodes register 50s after each request and are Ready at 60s. Returns their cost once every pod is bound, and the seconds until then.
fn realise(sandbox: &Sandbox, pods: usize) -> (f64, f64) {
    boot_in(sandbox, Some(Duration::from_secs(50)));
    sandbox.machines.set_time_to_ready(Duration::from_secs(10));
    let bound = Sightings::start(&sandbox.kubernetes, |pod| pod.node.is_some());
    let agent = autoscaler(sandbox);
    let time = bound.await_count(pods).duration_since(synced_at(&agent)).unwrap();
    (cost(|group| sandbox.aws().desired(group).cast_unsigned()), time.as_secs_f64())
}

pub fn anti_affinity(report: &mut Report) {
    let sandbox = cloud();
    fill(&sandbox, &[(200, 1000, 1024); 10], workloads::one_per_node);
    let (time, plan) = first_plan(&sandbox);
    report.add("antiAffinity: synced cache to the first scaling request", time, "ms", 35.0);
    report.add("antiAffinity: size of the plan", plan.values().sum::<u32>().into(), "nodes", 200.0);
}
