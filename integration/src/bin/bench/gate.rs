//! From a verdict to running pods, under both holds.

use std::time::{Duration, SystemTime};

use reqwest::Method;
use serde_json::{Value as Json, json};
use slipway_api::client::Client;
use slipway_api::pb;
use slipway_core::cluster::Pod;
use slipway_core::gate::{GATE, RESERVED_NODE};
use slipway_integration::Sandbox;
use slipway_integration::host::block_on;
use slipway_integration::kubernetes::{Api, path};
use slipway_integration::objects::{merged, node, spec};
use slipway_integration::sightings::Sightings;

use crate::report::{Report, median, millis};
use crate::workloads::{NAMESPACE, replica, replica_set, requesting};

const TRIALS: usize = 20;
const CROWD: usize = 1000;
const NODES: usize = 50;
const STRATEGIC: &str = "application/strategic-merge-patch+json";

#[derive(Clone, Copy, PartialEq)]
enum Hold {
    Gate,
    Permit,
}

struct Bench {
    sandbox: Sandbox,
    client: Client,
}

fn is_of(pod: &Pod, app: &str) -> bool {
    pod.labels.get("app").is_some_and(|label| label == app)
}

impl Bench {
    fn create(&self, app: &str, count: usize, spec: Json) {
        let kubernetes = &self.sandbox.kubernetes;
        let (owner, body) =
            (kubernetes.create(replica_set(app)), merged(requesting(10, 16), json!({"spec": spec})));
        kubernetes.for_each(0..count, async |api, n| api.create(replica(&owner, n, body.clone())).await);
    }

    fn sightings(&self, app: &str, holds: impl Fn(&Pod) -> bool + Send + 'static) -> Sightings {
        let app = app.to_owned();
        Sightings::start(&self.sandbox.kubernetes, move |pod| is_of(pod, &app) && holds(pod))
    }

    /// Returns once the pods wait for nothing but the verdict.
    fn hold(&self, app: &str, count: usize, hold: Hold) {
        let held = self.sightings(app, move |pod| {
            pod.checks_condition.as_ref().is_some_and(|says| says.message.contains("sign-off"))
                && (hold == Hold::Gate || pod.annotation(RESERVED_NODE).is_some())
        });
        let spec = if hold == Hold::Gate {
            json!({"schedulingGates": [{"name": GATE}]})
        } else {
            json!({"schedulerName": "slipway"})
        };
        self.create(app, count, spec);
        held.await_count(count);
        self.sandbox.await_output(&format!("get runs --workload {app}"), "Running");
    }

    /// The time from the call that stores the verdict until `holds` is true of every pod.
    fn approve(&self, app: &str, count: usize, holds: fn(&Pod) -> bool) -> f64 {
        let request = pb::DecideRequest {
            action: pb::Action::Approve.into(),
            check: "sign-off".into(),
            namespace: NAMESPACE.into(),
            workload: app.into(),
            version: "1".into(),
            ..Default::default()
        };
        self.time(app, count, holds, || drop(block_on(self.client.runs().decide(request)).unwrap()))
    }

    fn time(&self, app: &str, count: usize, holds: fn(&Pod) -> bool, act: impl FnOnce()) -> f64 {
        let done = self.sightings(app, holds);
        // For the writes that are still under way: reworded conditions and Events.
        std::thread::sleep(Duration::from_millis(if count == 1 { 200 } else { 10_000 }));
        let started = SystemTime::now();
        act();
        millis(done.await_count(count).duration_since(started).unwrap())
    }

    /// The same writes, made by a client that has nothing to decide.
    fn directly(&self, app: &str, hold: Hold, holds: fn(&Pod) -> bool) -> f64 {
        let kubernetes = &self.sandbox.kubernetes;
        let other_gate = "example.com/direct";
        let spec = if hold == Hold::Gate {
            json!({"schedulingGates": [{"name": other_gate}]})
        } else {
            json!({"schedulerName": "none"})
        };
        self.create(app, CROWD, spec);
        // A held pod has a condition too, which makes each write to it dearer.
        let held = json!({"status": {"conditions": [{"type": "example.com/Held", "status": "False", "reason": "Held", "message": "waiting"}]}});
        kubernetes.for_each(0..CROWD, async |api, n| {
            let path = format!("{}/{app}-{n}/status", path("Pod", NAMESPACE));
            api.send(Method::PATCH, &path, STRATEGIC, Some(&held)).await
        });
        let write = async |api: &Api, n: usize| {
            let path = format!("{}/{app}-{n}", path("Pod", NAMESPACE));
            let ungate = json!({"spec": {"schedulingGates": [{"$patch": "delete", "name": other_gate}]}});
            let binding = json!({"metadata": {"name": format!("{app}-{n}")}, "target": {"name": format!("node-{}", n % NODES)}});
            match hold {
                Hold::Gate => api.send(Method::PATCH, &path, STRATEGIC, Some(&ungate)).await,
                Hold::Permit => {
                    api.call(Method::POST, &format!("{path}/binding"), Some(&binding)).await?;
                    // kube-scheduler writes one for each pod that the agent has bound.
                    let pod = json!({"kind": "Pod", "namespace": NAMESPACE, "name": format!("{app}-{n}")});
                    let metadata = json!({"generateName": "scheduled-", "namespace": NAMESPACE});
                    api.create(json!({"kind": "Event", "metadata": metadata, "involvedObject": pod, "reason": "Scheduled"})).await
                }
            }
        };
        // As the agent's account, since an admin skips the API server's fair queuing.
        let api = kubernetes.api_as("kube-system", "slipway-scheduler");
        self.time(app, CROWD, holds, || kubernetes.for_each(0..CROWD, async |_, n| write(&api, n).await))
    }
}

pub fn run(report: &mut Report) {
    let sandbox = Sandbox::bare();
    for n in 0..NODES {
        sandbox.add_node(node(&format!("node-{n}"), "16", json!({})));
    }
    let _agent = sandbox.agent("scheduler", &sandbox.gate_flags());
    sandbox.start_permit_scheduler("slipway");
    let selector =
        "selector: {matchExpressions: [{key: app, operator: NotIn, values: [direct-gate, direct-permit]}]}";
    sandbox.apply(&[
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "all", &format!("namespaces: [{NAMESPACE}], checks: [sign-off], {selector}")),
    ]);
    let bench = Bench { client: sandbox.server.client(), sandbox };
    let holds = [("gate", Hold::Gate), ("permit", Hold::Permit)];
    let is_bound: fn(&Pod) -> bool = |pod| pod.node.is_some();

    for (name, hold) in holds {
        let trial = |n| {
            let app = format!("{name}-{n}");
            bench.hold(&app, 1, hold);
            bench.approve(&app, 1, is_bound)
        };
        report.add(
            &format!("verdict to pod bound: {name}"),
            median((0..TRIALS).map(trial).collect()),
            "ms",
            50.0,
        );
    }
    for (name, hold) in holds {
        let is_released =
            if hold == Hold::Gate { |pod: &Pod| pod.scheduling_gates.is_empty() } else { is_bound };
        let direct = bench.directly(&format!("direct-{name}"), hold, is_released);
        let app = format!("crowd-{name}");
        bench.hold(&app, CROWD, hold);
        let ours = bench.approve(&app, CROWD, is_released);
        report.add(&format!("1,000 pods released at once: {name}"), ours, "ms", None);
        report.add(
            &format!("1,000 pods released at once: {name}, against direct writes"),
            ours / direct,
            "times",
            1.3,
        );
    }
}
