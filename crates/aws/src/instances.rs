//! What AWS knows of single instances.

use std::collections::BTreeSet;

use aws_sdk_ec2::types::{Filter, Instance, InstanceLifecycleType};
use slipway_core::cloud::{CloudError, InstanceDetails, Market};

use crate::failure;

const IDS_PER_FILTER: usize = 200;
const IDS_PER_GROUP_CALL: usize = 50;

pub fn market_of(instance: &Instance) -> Market {
    if instance.instance_lifecycle == Some(InstanceLifecycleType::Spot) {
        Market::Spot
    } else {
        Market::OnDemand
    }
}

/// By a filter, since one id that EC2 does not know yet would fail a call that names it.
pub async fn details(ec2: &aws_sdk_ec2::Client, ids: &[String]) -> Result<Vec<InstanceDetails>, CloudError> {
    let mut found = Vec::new();
    for batch in ids.chunks(IDS_PER_FILTER) {
        let filter = Filter::builder().name("instance-id").set_values(Some(batch.to_vec())).build();
        let pages = ec2.describe_instances().filters(filter).into_paginator().items().send();
        let reservations = pages.try_collect().await.map_err(failure("DescribeInstances"))?;
        for instance in
            reservations.into_iter().flat_map(|reservation| reservation.instances.unwrap_or_default())
        {
            let market = market_of(&instance);
            let image = instance.image_id.filter(|image| image.starts_with("ami-"));
            found.extend(instance.instance_id.map(|id| InstanceDetails::new(id, market, image)));
        }
    }
    Ok(found)
}

pub async fn groups(
    autoscaling: &aws_sdk_autoscaling::Client,
    ids: &[String],
) -> Result<Vec<String>, CloudError> {
    let mut names = BTreeSet::new();
    for batch in ids.chunks(IDS_PER_GROUP_CALL) {
        let request = autoscaling.describe_auto_scaling_instances().set_instance_ids(Some(batch.to_vec()));
        let members = request.into_paginator().items().send().try_collect().await;
        let members = members.map_err(failure("DescribeAutoScalingInstances"))?;
        names.extend(members.into_iter().filter_map(|member| member.auto_scaling_group_name));
    }
    Ok(names.into_iter().collect())
}
