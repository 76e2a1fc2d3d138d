//! Launches instances beside a group, and finds, attaches or ends them.

use aws_sdk_ec2::types as ec2;
use slipway_core::cloud::{
    ATTACH_TAG, CloudError, FleetError, FleetReply, FleetRequest, Life, Market, TaggedInstance,
};
use slipway_core::text::shorten;

use crate::failure;
use crate::instances::market_of;

const VALUES_PER_FILTER: usize = 200;
const INSTANCES_PER_PAGE: i32 = 1000;
const IDS_PER_TAG_CALL: usize = 500;

pub async fn launch(client: &aws_sdk_ec2::Client, request: &FleetRequest) -> Result<FleetReply, CloudError> {
    let template = ec2::FleetLaunchTemplateSpecificationRequest::builder()
        .launch_template_id(&request.template_id)
        .version(request.version.to_string());
    let mut config =
        ec2::FleetLaunchTemplateConfigRequest::builder().launch_template_specification(template.build());
    for name in &request.selection.types {
        let choice = ec2::FleetLaunchTemplateOverridesRequest::builder().subnet_id(&request.subnet);
        config = config.overrides(choice.instance_type(name.as_str().into()).build());
    }
    let mut tags = ec2::TagSpecification::builder().resource_type(ec2::ResourceType::Instance);
    for (key, value) in &request.tags {
        tags = tags.tags(ec2::Tag::builder().key(key).value(value).build());
    }
    let target = ec2::TargetCapacitySpecificationRequest::builder()
        .total_target_capacity(request.count.try_into().unwrap_or(i32::MAX));
    // Any other type of fleet would go on launching by itself.
    let call = client
        .create_fleet()
        .r#type(ec2::FleetType::Instant)
        .client_token(&request.token)
        .launch_template_configs(config.build())
        .tag_specifications(tags.build());
    let call = if request.selection.market == Market::Spot {
        let strategy = ec2::SpotAllocationStrategy::PriceCapacityOptimized;
        let target = target.default_target_capacity_type(ec2::DefaultTargetCapacityType::Spot);
        call.target_capacity_specification(target.build())
            .spot_options(ec2::SpotOptionsRequest::builder().allocation_strategy(strategy).build())
    } else {
        let target = target.default_target_capacity_type(ec2::DefaultTargetCapacityType::OnDemand);
        call.target_capacity_specification(target.build())
    };
    let output = call.send().await.map_err(failure("CreateFleet"))?;

    let mut reply = FleetReply::default();
    for launched in output.instances() {
        let named =
            launched.instance_type().or_else(|| overridden_type(launched.launch_template_and_overrides()));
        let instance_type = named.map_or(request.selection.planned_type(), ec2::InstanceType::as_str);
        reply
            .instances
            .extend(launched.instance_ids().iter().map(|id| (id.clone(), instance_type.to_owned())));
    }
    for error in output.errors() {
        reply.errors.push(FleetError::new(
            shorten(error.error_code().unwrap_or_default(), 100),
            shorten(error.error_message().unwrap_or_default(), 500),
            overridden_type(error.launch_template_and_overrides()).map(ToString::to_string),
        ));
    }
    Ok(reply)
}

fn overridden_type(choice: Option<&ec2::LaunchTemplateAndOverridesResponse>) -> Option<&ec2::InstanceType> {
    choice?.overrides()?.instance_type()
}

pub async fn tagged(
    client: &aws_sdk_ec2::Client,
    groups: &[String],
) -> Result<Vec<TaggedInstance>, CloudError> {
    let mut found = Vec::new();
    for batch in groups.chunks(VALUES_PER_FILTER) {
        let names = batch.iter().map(|name| literal(name)).collect();
        let filter = ec2::Filter::builder().name(format!("tag:{ATTACH_TAG}")).set_values(Some(names)).build();
        let request = client.describe_instances().filters(filter).max_results(INSTANCES_PER_PAGE);
        let reservations = request.into_paginator().items().send().try_collect().await;
        let reservations = reservations.map_err(failure("DescribeInstances"))?;
        found.extend(reservations.iter().flat_map(ec2::Reservation::instances).filter_map(convert));
    }
    Ok(found)
}

/// A filter takes `*` and `?` for wildcards.
fn literal(text: &str) -> String {
    text.replace('\\', "\\\\").replace('*', "\\*").replace('?', "\\?")
}

fn convert(instance: &ec2::Instance) -> Option<TaggedInstance> {
    let life = match instance.state()?.name()? {
        ec2::InstanceStateName::Pending => Life::Pending,
        ec2::InstanceStateName::ShuttingDown | ec2::InstanceStateName::Terminated => {
            let reason = instance.state_reason().and_then(ec2::StateReason::message);
            Life::Ended(shorten(reason.unwrap_or("EC2 gave no reason"), 300))
        }
        _ => Life::Started,
    };
    let mut tagged = TaggedInstance::new(
        instance.instance_id()?.to_owned(),
        instance.instance_type()?.to_string(),
        instance.placement()?.availability_zone()?.to_owned(),
        market_of(instance),
        life,
    );
    tagged.tags = instance.tags().iter().filter_map(|tag| tag.key.clone().zip(tag.value.clone())).collect();
    Some(tagged)
}

pub async fn untag(client: &aws_sdk_ec2::Client, instances: &[String]) -> Result<(), CloudError> {
    for batch in instances.chunks(IDS_PER_TAG_CALL) {
        let tag = ec2::Tag::builder().key(ATTACH_TAG).build();
        let request = client.delete_tags().set_resources(Some(batch.to_vec())).tags(tag);
        request.send().await.map_err(failure("DeleteTags"))?;
    }
    Ok(())
}
