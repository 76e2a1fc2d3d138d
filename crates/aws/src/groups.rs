//! An Auto Scaling group, reduced to what the planners use.

use std::collections::BTreeMap;

use aws_sdk_autoscaling::types::{self as aws, AutoScalingGroup};
use slipway_core::cloud::{Instance, Lifecycle, ScalingGroup};

use crate::launch::Resolved;

/// Only AWS may set `aws:` tags. Karpenter ends an instance that has its tags and is not its own.
const BARRED_TAGS: [&str; 3] = ["aws:", "karpenter.sh/", "karpenter.k8s.aws/"];

pub fn tags(group: &AutoScalingGroup) -> BTreeMap<String, String> {
    group
        .tags()
        .iter()
        .filter_map(|tag| Some((tag.key()?.to_owned(), tag.value().unwrap_or_default().to_owned())))
        .collect()
}

/// The tags that the group gives to its instances, and that we may set.
pub fn instance_tags(group: &AutoScalingGroup) -> BTreeMap<String, String> {
    let mut own = tags(group);
    let is_propagated = |key: &str| {
        group.tags().iter().any(|tag| tag.key() == Some(key) && tag.propagate_at_launch() == Some(true))
    };
    own.retain(|key, _| is_propagated(key) && !BARRED_TAGS.iter().any(|prefix| key.starts_with(prefix)));
    own
}

pub fn subnets(group: &AutoScalingGroup) -> Vec<String> {
    let listed = group.vpc_zone_identifier().unwrap_or_default().split(',').map(str::trim);
    let mut subnets: Vec<String> = listed.filter(|id| !id.is_empty()).map(str::to_owned).collect();
    subnets.sort();
    subnets
}

pub fn convert(group: &AutoScalingGroup, resolved: &Result<Resolved, String>) -> ScalingGroup {
    let size = |size: Option<i32>| size.unwrap_or(0).max(0).unsigned_abs();
    let mut zones = group.availability_zones().to_vec();
    zones.sort();
    ScalingGroup {
        name: group.auto_scaling_group_name().unwrap_or_default().to_owned(),
        min: size(group.min_size()),
        max: size(group.max_size()),
        desired: size(group.desired_capacity()),
        zones,
        instances: group
            .instances()
            .iter()
            .filter_map(|found| instance(found, resolved.as_ref().ok()))
            .collect(),
        tags: tags(group),
        suspended: group
            .suspended_processes()
            .iter()
            .filter_map(|process| process.process_name())
            .map(str::to_owned)
            .collect(),
        protects_new_instances: group.new_instances_protected_from_scale_in().unwrap_or(false),
        launch: resolved.as_ref().map(|resolved| resolved.launch.clone()).map_err(String::clone),
    }
}

fn instance(instance: &aws::Instance, resolved: Option<&Resolved>) -> Option<Instance> {
    let instance_type = instance.instance_type().unwrap_or_default();
    let listed_weight = resolved
        .and_then(|resolved| resolved.launch.types.iter().find(|known| known.name == instance_type))
        .map(|known| known.weight);
    let version = instance.launch_template().and_then(|template| template.version()?.parse::<i64>().ok());
    let template = instance.launch_template().and_then(|template| template.launch_template_id());
    let origin = template.or(instance.launch_configuration_name()).filter(|origin| !origin.is_empty());
    Some(Instance {
        id: instance.instance_id()?.to_owned(),
        zone: instance.availability_zone().unwrap_or_default().to_owned(),
        instance_type: instance_type.to_owned(),
        state: match instance.lifecycle_state().map_or("", aws::LifecycleState::as_str) {
            "Pending" | "Pending:Wait" | "Pending:Proceed" | "InService" => Lifecycle::Live,
            "Terminating" | "Terminating:Wait" | "Terminating:Proceed" | "Terminated" => {
                Lifecycle::Terminating
            }
            other => Lifecycle::Other(other.to_owned()),
        },
        weight: instance
            .weighted_capacity()
            .and_then(|weight| weight.parse().ok())
            .or(listed_weight)
            .unwrap_or(1)
            .max(1),
        protected: instance.protected_from_scale_in().unwrap_or(false),
        outdated: resolved.is_some_and(|resolved| {
            let is_of_other_type = listed_weight.is_none();
            let is_of_other_origin =
                origin.is_some_and(|origin| !resolved.origins.iter().any(|own| own == origin));
            let is_of_other_version = version.is_some_and(|version| {
                !resolved.versions.is_empty() && !resolved.versions.contains(&version)
            });
            is_of_other_type || is_of_other_origin || is_of_other_version
        }),
    })
}
