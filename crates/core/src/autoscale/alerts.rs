//! What `slipway status` says of AWS and the groups.

use std::time::Duration;

use super::cloud_view::CloudView;
use super::{MAX_NAMED_PODS, Plans, StuckPod};
use crate::cloud::Lifecycle;
use crate::cloud::Market;
use crate::cluster::Cluster;
use crate::decision::{Alert, Subject};
use crate::drain::unreadable_protection;
use crate::fleet::{Fleet, Group, HandsOff, Proof, Stage, difference};
use crate::gate::Judge;
use crate::scale_down::Stay;
use crate::spec::{AutoscalerSpec, ScaleUp};
use crate::text::{count, list, quote};
use crate::time::{Timestamp, Wake, after};

const MAX_ODD_INSTANCES: usize = 5;
const MAX_ODD_PODS: usize = 5;
/// A node that AWS takes back is unready for a moment before it goes.
const UNREADY_PATIENCE: Duration = Duration::from_secs(60);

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
            for message in
                advice(group, &plans.fleet.settings).into_iter().chain(imbalance(group, &plans.fleet))
            {
                alerts.push(Alert { subject: Subject::group(name), message, advisory: true });
            }
        } else if cloud.has_seen(scaling_group) {
            alerts.push(Alert::new(Subject::group(name), no_such_group(scaling_group)));
        }
    }
    alerts.extend(dry_runs(&plans.fleet));
    alerts.extend(unprotected_pods(judge.cluster));
    alerts
}

fn dry_runs(fleet: &Fleet) -> Option<Alert> {
    let names = Vec::from_iter(fleet.groups.iter().filter(|group| group.dry_run).map(|group| &group.name));
    if names.is_empty() {
        return None;
    }
    let message = format!("is in dry run for {}, and only records what it would do", list(&names, 5));
    Some(Alert { subject: Subject::Autoscaler, message, advisory: true })
}

fn unprotected_pods(cluster: &Cluster) -> Vec<Alert> {
    let mut found: Vec<_> =
        cluster.pods.values().filter_map(|pod| Some((pod, unreadable_protection(pod)?))).collect();
    found.sort_unstable_by_key(|(pod, _)| (&pod.namespace, &pod.name));
    let mut notes = Vec::new();
    for (pod, (key, value)) in found.into_iter().take(MAX_ODD_PODS) {
        let message = format!("has {key}: {}, which cannot be read and protects nothing", quote(value));
        notes.push(Alert { subject: Subject::pod(pod), message, advisory: true });
    }
    notes
}

pub fn stuck_pods(stuck: &[StuckPod]) -> Vec<Alert> {
    let alert = |StuckPod { pod, reason }: &StuckPod| {
        Alert::new(Subject::pod(pod), format!("has waited over a minute with no node coming: {reason}"))
    };
    let mut alerts: Vec<Alert> = stuck.iter().take(MAX_NAMED_PODS).map(alert).collect();
    if stuck.len() > MAX_NAMED_PODS {
        let message =
            format!("has no node coming for {}", count(stuck.len() - MAX_NAMED_PODS, "further pod"));
        alerts.push(Alert::new(Subject::Cluster, message));
    }
    alerts
}

/// The instances that have had their time and are not ready nodes, by node name or instance id.
pub fn missing_nodes(group: &Group, now: Timestamp, wake: &mut Wake) -> Vec<String> {
    let mut missing = Vec::new();
    for member in &group.members {
        match (member.stage, &member.node) {
            (Stage::Lost, _) => missing.push(format!("{} has no Node", member.instance.id)),
            (Stage::Unready, Some(node))
                if wake.reached(after(node.ready_changed, UNREADY_PATIENCE), now) =>
            {
                missing.push(format!("{} is not ready", node.name));
            }
            (Stage::Ready, Some(node)) => {
                let lack = member.sighting.failed_start.as_ref();
                missing.extend(lack.map(|lack| format!("{} has not started ({lack})", node.name)));
            }
            _ => {}
        }
    }
    missing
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
    let (faults, stock_outs): (Vec<_>, Vec<_>) = group.shortages(now).partition(|shortage| shortage.is_fault);
    alerts.extend(faults.iter().map(|fault| alert(&format!("does not launch {fault}"))));
    if !stock_outs.is_empty() {
        let stock_outs: Vec<_> = stock_outs.iter().map(ToString::to_string).collect();
        alerts.push(Alert { advisory: true, ..alert(&format!("does not launch {}", list(&stock_outs, 3))) });
    }
    let missing = missing_nodes(group, now, wake);
    if !missing.is_empty() {
        alerts.push(alert(&format!("is short of ready nodes: {}", list(&missing, MAX_ODD_INSTANCES))));
    }
    if group.no_growth.is_none()
        && let Some(dud) = group.on_probation()
    {
        let message = format!("grows by one node at a time until one is of use; {}", dud.reason);
        alerts.push(Alert { advisory: true, ..alert(&message) });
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

fn advice(group: &Group, settings: &AutoscalerSpec) -> Vec<String> {
    let mut advice = Vec::new();
    if group.is_at_maximum() && group.spec.min_size < group.spec.max_size {
        let nodes = count(group.size() as usize, "node");
        advice.push(format!("is at its maximum size, with {nodes}{}", group.remark_on_maximum()));
    }
    for taint in group.undeclared_taints() {
        advice.push(format!(
            "has learned the taint {taint} from a node, and nothing declares it; add it to template.taints if \
             new nodes have it, or else run `slipway forget {}`",
            group.name
        ));
    }
    // EKS drains the nodes that AWS ends in a managed group, and protection would stall its updates.
    let is_self_managed = !group.cloud.is_managed();
    if is_self_managed && !group.is_scale_in_protected() {
        advice.push(
            "lacks scale-in protection, which alone keeps AWS from choosing a busy node if its size is ever \
             lowered"
                .to_owned(),
        );
    }
    if is_self_managed && group.cloud.zones.len() > 1 && !group.cloud.is_suspended("AZRebalance") {
        advice.push("has AZRebalance on, so AWS may terminate nodes without a drain".to_owned());
    }
    let odd_instances = group.cloud.instances.iter().filter_map(|instance| match &instance.state {
        Lifecycle::Other(state) if !state.starts_with("Warmed") => {
            Some(format!("the instance {} is in the state {state}, and is left out", instance.id))
        }
        Lifecycle::Other(_) | Lifecycle::Live | Lifecycle::Terminating => None,
    });
    advice.extend(odd_instances.take(MAX_ODD_INSTANCES));
    let outdated: Vec<_> = group.members.iter().filter_map(|member| group.outdated(member)).collect();
    if let Some(why) = outdated.first() {
        let nodes = count(outdated.len(), "outdated node");
        let remedy = if group.spec.policy(settings).replace_outdated {
            ""
        } else {
            "; disruption.replaceOutdated replaces them"
        };
        advice.push(format!("has {nodes}, by {}{remedy}", why.word()));
    }
    if let Some(error) = group.cloud.launch.as_ref().ok().and_then(|launch| launch.parameter_error.as_ref()) {
        advice.push(format!(
            "would not see a new image in its SSM parameter; allow ssm:GetParameters ({error})"
        ));
    }
    advice.extend(fleet_advice(group));
    advice.extend(group.tag_problems.iter().cloned());
    advice
}

fn fleet_advice(group: &Group) -> Vec<String> {
    let (Some(spec), Some(assortment)) = (&group.spec.fleet, group.assortment()) else { return Vec::new() };
    let mut advice = Vec::new();
    let mut unsold = spec.listed_types();
    unsold.retain(|name| assortment.basis.catalogue.model(name).is_none());
    if !unsold.is_empty() && !assortment.offerings().is_empty() {
        let types = list(&unsold, MAX_ODD_INSTANCES);
        advice.push(format!(
            "lists types that are not sold in its zones for its image's architecture: {types}"
        ));
    }
    if let Ok(launch) = &group.cloud.launch
        && launch.market == Some(Market::Spot)
        && launch.mix.is_none()
    {
        advice.push(
            "has a launch template that asks for Spot; take that out, since its fleet chooses the market"
                .to_owned(),
        );
    }
    if let Some(error) = &group.memory.stock.error {
        advice.push(format!("chooses from the types and subnets that AWS last gave ({error})"));
    }
    advice
}

/// Groups of the same instance types in other zones are nearly always meant to be balanced.
fn imbalance(group: &Group, fleet: &Fleet) -> Option<String> {
    let settings = &fleet.settings.scale_up;
    if !settings.balance_similar_groups || group.is_fleet() {
        return None;
    }
    let types = |group: &Group| group.cloud.launch.as_ref().ok().map(|launch| launch.types.clone());
    let siblings = fleet.groups.iter().filter(|other| {
        !other.is_fleet() && other.cloud.zones != group.cloud.zones && types(other) == types(group)
    });
    let mut first = None;
    for other in siblings {
        let (ours, theirs) = ((group, group.shapes.first()?), (other, other.shapes.first()?));
        // A group that is balanced with one sibling belongs to a family of its own.
        let difference = difference(ours, theirs, settings)?;
        first.get_or_insert_with(|| {
            format!("is not balanced with {}: they differ in {difference}", other.name)
        });
    }
    first
}
