//! What `slipway status` says of AWS and the groups.

use super::Plans;
use super::cloud_view::CloudView;
use crate::cloud::Lifecycle;
use crate::decision::{Alert, Subject};
use crate::fleet::{Group, HandsOff, Proof};
use crate::gate::Judge;
use crate::scale_down::Stay;
use crate::spec::ScaleUp;
use crate::text::quote;
use crate::time::{Timestamp, Wake, after};

const MAX_ODD_INSTANCES: usize = 5;

pub fn alerts(judge: &Judge<'_>, cloud: &CloudView, plans: &Plans, wake: &mut Wake) -> Vec<Alert> {
    let mut alerts = Vec::new();
    if let Some(error) = cloud.error() {
        alerts.push(Alert::new(Subject::Aws, error));
    }
    if plans.down.stays.values().any(|stay| *stay == Stay::ClusterUnready) {
        alerts.push(Alert::new(Subject::Cluster, Stay::ClusterUnready));
    }
    if let Some(node) = &plans.down.anonymous {
        let message = "has no provider id and may be any instance, so those that never registered are kept";
        alerts.push(Alert::new(Subject::Node(node.clone()), message));
    }
    for (name, object) in &judge.config.node_groups {
        let scaling_group = &object.spec.auto_scaling_group;
        if let Some(group) = plans.group(name) {
            alerts.extend(troubles(group, &plans.fleet.settings.scale_up, judge.now, wake));
            for message in advice(group) {
                alerts.push(Alert { subject: Subject::group(name), message, advisory: true });
            }
        } else if cloud.has_seen(scaling_group) {
            alerts.push(Alert::new(Subject::group(name), no_such_group(scaling_group)));
        }
    }
    alerts
}

pub fn no_such_group(scaling_group: &str) -> String {
    format!("there is no Auto Scaling group {}", quote(scaling_group))
}

fn troubles(group: &Group, settings: &ScaleUp, now: Timestamp, wake: &mut Wake) -> Vec<Alert> {
    let alert = |message: &str| Alert::new(Subject::group(&group.name), message);
    let mut alerts = Vec::new();
    if let Some(why) = &group.no_growth {
        let advisory = group.hands_off == Some(HandsOff::Paused);
        alerts.push(Alert { advisory, ..alert(&format!("does not grow: {why}")) });
    }
    let mut unproven = group.nodes().map(|(_, node)| node).filter(|node| group.proof(node) == Proof::Awaited);
    let limit = settings.max_node_provision_time;
    if let Some(node) = unproven.find(|node| wake.reached(after(node.created, limit), now)) {
        let name = &node.name;
        alerts.push(alert(&format!(
            "the node {name} still waits for its canary's verdict; check the canary agent"
        )));
    }
    if group.memory.learned.as_ref().is_some_and(|learned| learned.fell_short) {
        alerts.push(alert(
            "its last node came without a resource that the group declares, so none is bought for pods that \
             need it; mend that node, launch another, or change the group's template",
        ));
    }
    alerts
}

fn advice(group: &Group) -> Vec<String> {
    let mut advice = Vec::new();
    if !group.is_scale_in_protected() {
        advice.push(
            "lacks scale-in protection, which alone keeps AWS from choosing a busy node if its size is ever \
             lowered"
                .to_owned(),
        );
    }
    if group.cloud.zones.len() > 1 && !group.cloud.is_suspended("AZRebalance") {
        advice.push("has AZRebalance on, so AWS may terminate nodes without a drain".to_owned());
    }
    let odd_instances = group.cloud.instances.iter().filter_map(|instance| match &instance.state {
        Lifecycle::Other(state) if !state.starts_with("Warmed") => {
            Some(format!("the instance {} is in the state {state}, and is left out", instance.id))
        }
        Lifecycle::Other(_) | Lifecycle::Live | Lifecycle::Terminating => None,
    });
    advice.extend(odd_instances.take(MAX_ODD_INSTANCES));
    advice.extend(group.tag_problems.iter().cloned());
    advice
}
