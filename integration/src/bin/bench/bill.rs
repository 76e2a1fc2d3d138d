//! What a cluster costs with consolidation on: under the real scheduler, and in the simulator.

use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};
use slipway_integration::objects::{merged, name, spec, template, workload};
use slipway_integration::{PATIENCE, Sandbox};

use crate::report::{Report, median};
use crate::scaling::{autoscaler, boot_in, with_three_groups};
use crate::workloads::{BURST, NAMESPACE, requesting, three_groups};

const RUNS: usize = 3;
/// Each phase has this share of the burst's pods, and a target in USD an hour.
const PHASES: [(&str, f64, f64); 2] = [("grown to 400 pods", 0.08, 26.9), ("cut to 160 pods", 0.032, 10.7)];
/// A phase is over once no pod or node has changed for this long.
const STILLNESS: Duration = Duration::from_secs(30);
const SETTINGS: &str = "scaleDown: {unneededTime: 10s, delayAfterAdd: 0s, delayAfterFailure: 10s, maxParallelDrains: 100}, \
    disruption: {consolidate: true, budgets: [{nodes: 100%}]}";

struct Phase {
    cost: f64,
    seconds: f64,
}

pub fn shrink(report: &mut Report) {
    let runs: Vec<_> = (0..RUNS).map(|_| grow_and_shrink()).collect();
    let simulated = simulate(&["shrink"]);
    for (index, (title, _, target)) in PHASES.into_iter().enumerate() {
        let of_runs = |figure: fn(&Phase) -> f64| {
            median(runs.iter().map(|(phases, _)| figure(&phases[index])).collect())
        };
        let cost = of_runs(|phase| phase.cost);
        report.add(&format!("shrink, {title}: cost"), cost, "USD/h", target);
        report.add(&format!("shrink, {title}: until settled"), of_runs(|phase| phase.seconds), "s", 120.0);
        let gap = simulated["phases"][index]["usdPerHour"].as_f64().unwrap() / cost - 1.0;
        report.add(&format!("shrink, {title}: the simulator's cost differs by"), 100.0 * gap.abs(), "%", 5.0);
    }
    report.add(
        "shrink: evictions",
        median(runs.iter().map(|(_, evictions)| *evictions).collect()),
        "pods",
        130.0,
    );
}

/// Returns the phases, and the evictions of both.
fn grow_and_shrink() -> (Vec<Phase>, f64) {
    let sandbox = with_three_groups(Sandbox::with_aws());
    boot_in(&sandbox, Some(Duration::from_secs(10)));
    sandbox.server.apply(&[spec("Autoscaler", "default", SETTINGS)]);
    let _agent = autoscaler(&sandbox).ready();
    for (number, (_, cpu, memory)) in BURST.into_iter().enumerate() {
        let app = format!("app-{number}");
        let pods = merged(template(&app, "", json!({})), requesting(cpu, memory));
        sandbox.kubernetes.create(workload("Deployment", NAMESPACE, &app, 0, pods));
    }
    let phases = PHASES.iter().map(|(_, share, _)| scale_and_settle(&sandbox, *share)).collect();
    (phases, evictions(&sandbox))
}

fn scale_and_settle(sandbox: &Sandbox, share: f64) -> Phase {
    let (kubernetes, started) = (&sandbox.kubernetes, Instant::now());
    for (number, (count, ..)) in BURST.into_iter().enumerate() {
        let replicas = (count as f64 * share).round() as u32;
        kubernetes.patch(
            "Deployment",
            &format!("{NAMESPACE}/app-{number}"),
            json!({"spec": {"replicas": replicas}}),
        );
    }
    let (mut last, mut changed_at) = (Vec::new(), started);
    while changed_at.elapsed() < STILLNESS && started.elapsed() < PATIENCE * 5 {
        std::thread::sleep(Duration::from_secs(2));
        let objects = [kubernetes.list("Pod", NAMESPACE, ""), kubernetes.list("Node", "", "")].concat();
        let places: Vec<_> =
            objects.iter().map(|object| format!("{} {}", name(object), object["spec"]["nodeName"])).collect();
        if places != last {
            (last, changed_at) = (places, Instant::now());
        }
    }
    let cost =
        three_groups().iter().map(|group| group.price * f64::from(sandbox.aws().desired(&group.name))).sum();
    Phase { cost, seconds: (changed_at - started).as_secs_f64() }
}

/// As the API server has counted them.
fn evictions(sandbox: &Sandbox) -> f64 {
    let metrics = sandbox.kubernetes.call(reqwest::Method::GET, "/metrics", None).unwrap();
    let labels = ["apiserver_request_total", r#"code="201""#, r#"subresource="eviction""#];
    let counters =
        metrics.as_str().unwrap().lines().filter(|line| labels.iter().all(|label| line.contains(label)));
    counters.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

pub fn days(report: &mut Report) {
    for day in ["web", "ci"] {
        let figures = simulate(&[day, "--consolidate"]);
        let figure = |name: &str| figures[name].as_f64().unwrap();
        let excess = 100.0 * (figure("bill") / figure("lowerBound") - 1.0);
        report.add(&format!("a simulated day of {day}: bill above the lower bound"), excess, "%", 8.0);
        report.add(&format!("a simulated day of {day}: evictions"), figure("evictions"), "pods", None);
    }
}

fn simulate(arguments: &[&str]) -> Json {
    let simulator = std::env::current_exe().unwrap().with_file_name("slipway-sim");
    let output = std::process::Command::new(simulator).args(arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
