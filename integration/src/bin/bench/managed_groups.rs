//! Sixty EKS managed node groups, in a cloud that answers as slowly as AWS does.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use serde_json::json;
use slipway_integration::objects::{pod, spec};
use slipway_integration::{Sandbox, until};

use crate::report::{Report, median, millis};
use crate::scaling::autoscaler;
use crate::workloads::NAMESPACE;

const GROUPS: usize = 60;
const CALL_TIME: Duration = Duration::from_millis(150);
const MINUTES_AT_REST: u32 = 2;
const STARTS: usize = 3;

pub fn run(report: &mut Report) {
    let sandbox = Sandbox::bare();
    let (aws, names) = (sandbox.aws(), Vec::from_iter((0..GROUPS).map(|n| format!("pool-{n}"))));
    aws.create_managed_groups(&names, "m5.xlarge");
    let group = |name: &String| spec("NodeGroup", name, &format!("autoScalingGroup: {name}, maxSize: 10"));
    sandbox.server.apply(&Vec::from_iter(names.iter().map(group)));
    aws.proxy.faults.lock().answers_at_once = true;
    let mut agent = autoscaler(&sandbox).ready();
    let has_shape = |group: &serde_json::Value| group["status"]["shapes"][0].is_object();
    until("every group is known", || sandbox.server.items("get nodegroups").iter().all(has_shape));
    aws.proxy.faults.lock().delay = CALL_TIME;

    let calls = || aws.proxy.faults.lock().calls.len();
    let before = calls();
    std::thread::sleep(Duration::from_secs(60) * MINUTES_AT_REST);
    let rate = (calls() - before) as f64 / f64::from(MINUTES_AT_REST);
    report.add("60 managed groups: AWS calls at rest", rate, "a minute", 30.0);

    let mut times = Vec::new();
    for (n, name) in names.iter().rev().take(STARTS).enumerate() {
        agent.process.stop(Signal::SIGTERM);
        let selector = json!({"nodeSelector": {"eks.amazonaws.com/nodegroup": name}});
        sandbox.kubernetes.create(pod(NAMESPACE, name, "3", selector));
        let started = SystemTime::now();
        agent = autoscaler(&sandbox);
        let resized_at = || aws.proxy.faults.lock().resized_at.get(n).copied();
        until("a node is asked for", || resized_at().is_some());
        times.push(millis(resized_at().unwrap().duration_since(started).unwrap()));
        sandbox.kubernetes.delete("Pod", &format!("{NAMESPACE}/{name}"));
        until("the group has grown", || aws.desired(name) == 1);
    }
    report.add("60 managed groups: process start to the first scaling request", median(times), "ms", 3000.0);
}
