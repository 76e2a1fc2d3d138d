//! Auto Scaling groups behind `core`'s [`Cloud`] trait. The only user of the AWS SDK.

mod cache;
mod fleets;
mod groups;
mod images;
mod instance_labels;
mod instance_types;
mod instances;
mod launch;
mod managed;
mod offerings;
mod parameters;
mod prices;
mod queue;

use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_autoscaling::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_autoscaling::types::{Filter, ScalingActivityStatusCode};
use slipway_core::cloud::{
    Call, Catalogue, CatalogueQuery, Cloud, CloudError, FleetReply, FleetRequest, InstanceDetails,
    LaunchFailure, Market, Message, Quote, ScalingGroup, TagFilter, TaggedInstance,
};
use slipway_core::interruption::Hook;
use slipway_core::time::Timestamp;

/// The most names that one call takes. With no names it would list every group.
const NAMES_PER_CALL: u8 = 100;
/// How EKS throttles. The other services answer 400 or 503, with a code.
const TOO_MANY_REQUESTS: u16 = 429;
const CONNECT_LIMIT: Duration = Duration::from_secs(3);
/// `CreateFleet` answers only once it has launched every instance.
const LAUNCH_LIMIT: Duration = Duration::from_secs(60);

pub struct Options {
    pub assume_role: Option<String>,
    /// How often one unchanged group has its launch template read again. The groups take turns.
    pub template_ttl: Duration,
}

pub struct Aws {
    reads: aws_sdk_autoscaling::Client,
    /// Never retries: a second terminate could lower the desired capacity twice.
    writes: aws_sdk_autoscaling::Client,
    launches: launch::Resolver,
    ec2: aws_sdk_ec2::Client,
    /// Never retries either, since the Engine looks for a launch's instances before it repeats one.
    ec2_writes: aws_sdk_ec2::Client,
    offerings: offerings::Offerings,
    prices: prices::Prices,
    queues: queue::Queues,
}

impl Aws {
    /// Takes region, endpoint and credentials from the SDK's default chain.
    pub async fn new(options: Options) -> Result<Aws, String> {
        let config = Aws::configuration().await;
        config.region().ok_or("no AWS region is configured; set AWS_REGION")?;
        Ok(Aws::with(config, options).await)
    }

    /// Without a region, every call fails and says so.
    pub async fn wherever(options: Options) -> Aws {
        Aws::with(Aws::configuration().await, options).await
    }

    async fn configuration() -> aws_config::SdkConfig {
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(CONNECT_LIMIT)
            .operation_attempt_timeout(Duration::from_secs(10))
            .build();
        aws_config::from_env().timeout_config(timeouts).load().await
    }

    async fn with(mut config: aws_config::SdkConfig, options: Options) -> Aws {
        let region = config.region().map(ToString::to_string).unwrap_or_default();
        if let Some(role) = options.assume_role {
            let provider = aws_config::sts::AssumeRoleProvider::builder(role)
                .session_name("slipway")
                .configure(&config)
                .build()
                .await;
            config = config
                .into_builder()
                .credentials_provider(aws_sdk_autoscaling::config::SharedCredentialsProvider::new(provider))
                .build();
        }
        let reads = aws_sdk_autoscaling::Client::new(&config);
        let writes = aws_sdk_autoscaling::Client::from_conf(
            reads.config().to_builder().retry_config(RetryConfig::disabled()).build(),
        );
        let ec2 = aws_sdk_ec2::Client::new(&config);
        let patient =
            TimeoutConfig::builder().connect_timeout(CONNECT_LIMIT).operation_attempt_timeout(LAUNCH_LIMIT);
        let ec2_writes =
            ec2.config().to_builder().retry_config(RetryConfig::disabled()).timeout_config(patient.build());
        Aws {
            ec2_writes: aws_sdk_ec2::Client::from_conf(ec2_writes.build()),
            offerings: offerings::Offerings::new(ec2.clone()),
            ec2,
            prices: prices::Prices::new(&config, region.clone()),
            queues: queue::Queues::new(&config),
            launches: launch::Resolver::new(&config, region, options.template_ttl),
            reads,
            writes,
        }
    }

    fn convert(&self, group: &aws_sdk_autoscaling::types::AutoScalingGroup) -> ScalingGroup {
        let resolved = self.launches.last(group.auto_scaling_group_name().unwrap_or_default());
        groups::convert(group, &resolved.unwrap_or_else(|| Err("it has not been read yet".into())))
    }

    async fn list(
        &self,
        names: Option<&[String]>,
        filters: Option<Vec<Filter>>,
    ) -> Result<Vec<aws_sdk_autoscaling::types::AutoScalingGroup>, CloudError> {
        let request = self
            .reads
            .describe_auto_scaling_groups()
            .set_auto_scaling_group_names(names.map(<[_]>::to_vec))
            .max_records(NAMES_PER_CALL.into())
            .set_filters(filters);
        request
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .map_err(failure("DescribeAutoScalingGroups"))
    }
}

/// Tells from an SDK error whether the call was throttled, was refused, or may have had its effect.
fn failure<E: ProvideErrorMetadata + std::error::Error + 'static>(
    call: &'static str,
) -> impl Fn(SdkError<E>) -> CloudError {
    move |error| {
        let root = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source())
            .last()
            .map(ToString::to_string);
        let detail = error
            .code()
            .map(|code| format!("{code}: {}", error.message().unwrap_or_default()))
            .or(root)
            .unwrap_or_default();
        let message = format!("{call}: {}", slipway_core::text::shorten(&detail, 500));
        let status = error.raw_response().map(|response| response.status());
        match error.code() {
            _ if status.is_some_and(|status| status.as_u16() == TOO_MANY_REQUESTS) => {
                CloudError::Throttled(message)
            }
            Some(
                "Throttling"
                | "ThrottlingException"
                | "RequestLimitExceeded"
                | "ResourceContention"
                | "ScalingActivityInProgress",
            ) => CloudError::Throttled(message),
            _ if status.is_some_and(|status| status.is_client_error()) => CloudError::Refused(message),
            _ => CloudError::Unknown(message),
        }
    }
}

impl Cloud for Aws {
    fn describe<'a>(&'a self, names: &'a [String]) -> Call<'a, Vec<ScalingGroup>> {
        Box::pin(async move {
            let mut found = Vec::new();
            for batch in names.chunks(NAMES_PER_CALL.into()) {
                found.extend(self.list(Some(batch), None).await?);
            }
            self.launches.update(&found).await;
            Ok(found.iter().map(|group| self.convert(group)).collect())
        })
    }

    fn refresh<'a>(&'a self, name: &'a str) -> Call<'a, Option<ScalingGroup>> {
        Box::pin(async move {
            let Some(group) = self.list(Some(&[name.to_owned()]), None).await?.pop() else { return Ok(None) };
            if self.launches.last(name).is_none() {
                self.launches.update(std::slice::from_ref(&group)).await;
            }
            Ok(Some(self.convert(&group)))
        })
    }

    fn discover<'a>(&'a self, tags: &'a TagFilter) -> Call<'a, Vec<(String, u32)>> {
        let filter = |(key, value): &(String, Option<String>)| match value {
            Some(value) => Filter::builder().name(format!("tag:{key}")).values(value).build(),
            None => Filter::builder().name("tag-key").values(key).build(),
        };
        Box::pin(async move {
            let listed = self.list(None, Some(tags.iter().map(filter).collect())).await?;
            // Checked again here: a group taken by mistake could be another cluster's.
            let groups = listed.iter().map(|group| groups::convert(group, &Err(String::new())));
            let has_tags = |group: &ScalingGroup| {
                tags.iter().all(|(key, value)| {
                    group.tags.get(key).is_some_and(|has| value.as_ref().is_none_or(|wanted| has == wanted))
                })
            };
            Ok(groups.filter(has_tags).map(|group| (group.name, group.max)).collect())
        })
    }

    fn launch_failure<'a>(&'a self, group: &'a str, since: Timestamp) -> Call<'a, Option<LaunchFailure>> {
        Box::pin(async move {
            // Those in progress come first, and then the others from the newest down.
            let mut activities = self
                .reads
                .describe_scaling_activities()
                .auto_scaling_group_name(group)
                .into_paginator()
                .items()
                .send();
            while let Some(activity) =
                activities.try_next().await.map_err(failure("DescribeScalingActivities"))?
            {
                let at = activity
                    .start_time()
                    .and_then(|time| Timestamp::new(time.secs(), time.subsec_nanos().cast_signed()).ok())
                    .unwrap_or_default();
                let has_failed = match activity.status_code() {
                    Some(ScalingActivityStatusCode::Failed | ScalingActivityStatusCode::Cancelled) => true,
                    Some(ScalingActivityStatusCode::Successful) => false,
                    _ => continue,
                };
                if at.as_second() < since.as_second() {
                    break;
                }
                let is_rebalancing = activity.cause().is_some_and(|cause| cause.contains("balanc"));
                let is_termination =
                    activity.description().is_some_and(|text| text.starts_with("Terminating"));
                if has_failed && !is_rebalancing && !is_termination {
                    let message = slipway_core::text::shorten(
                        activity.status_message().unwrap_or("AWS gave no reason"),
                        500,
                    );
                    return Ok(Some(LaunchFailure { at, message }));
                }
            }
            Ok(None)
        })
    }

    fn set_desired<'a>(&'a self, group: &'a str, units: u32) -> Call<'a, ()> {
        let request = self
            .writes
            .set_desired_capacity()
            .auto_scaling_group_name(group)
            .desired_capacity(units.try_into().unwrap_or(i32::MAX));
        Box::pin(async move {
            request.honor_cooldown(false).send().await.map(drop).map_err(failure("SetDesiredCapacity"))
        })
    }

    fn terminate<'a>(&'a self, instance: &'a str, decrement: bool) -> Call<'a, ()> {
        let request = self
            .writes
            .terminate_instance_in_auto_scaling_group()
            .instance_id(instance)
            .should_decrement_desired_capacity(decrement);
        Box::pin(async move {
            request.send().await.map(drop).map_err(failure("TerminateInstanceInAutoScalingGroup"))
        })
    }

    fn quotes<'a>(&'a self, market: Market, types: &'a [String]) -> Call<'a, Vec<Quote>> {
        if market == Market::Spot {
            Box::pin(self.prices.spot(types))
        } else {
            Box::pin(self.prices.on_demand(types))
        }
    }

    fn instance_details<'a>(&'a self, ids: &'a [String]) -> Call<'a, Vec<InstanceDetails>> {
        Box::pin(instances::details(&self.ec2, ids))
    }

    fn groups_of<'a>(&'a self, ids: &'a [String]) -> Call<'a, Vec<String>> {
        Box::pin(instances::groups(&self.reads, ids))
    }

    fn receive<'a>(&'a self, queue: &'a str) -> Call<'a, Vec<Message>> {
        Box::pin(self.queues.receive(queue))
    }

    fn delete_message<'a>(&'a self, queue: &'a str, receipt: &'a str) -> Call<'a, ()> {
        Box::pin(self.queues.delete(queue, receipt))
    }

    fn complete_hook<'a>(&'a self, group: &'a str, instance: &'a str, hook: &'a Hook) -> Call<'a, ()> {
        let request = self
            .writes
            .complete_lifecycle_action()
            .auto_scaling_group_name(group)
            .instance_id(instance)
            .lifecycle_hook_name(&hook.name)
            .set_lifecycle_action_token(hook.token.clone())
            .lifecycle_action_result("CONTINUE");
        Box::pin(async move { request.send().await.map(drop).map_err(failure("CompleteLifecycleAction")) })
    }

    fn catalogue<'a>(&'a self, query: &'a CatalogueQuery) -> Call<'a, Catalogue> {
        Box::pin(async move {
            let unread = || Err("the group has not been read yet".to_owned());
            let group =
                self.launches.last(&query.group).unwrap_or_else(unread).map_err(CloudError::Unknown)?;
            self.offerings.catalogue(&group, &query.types).await
        })
    }

    fn launch<'a>(&'a self, request: &'a FleetRequest) -> Call<'a, FleetReply> {
        Box::pin(fleets::launch(&self.ec2_writes, request))
    }

    fn tagged_instances<'a>(&'a self, groups: &'a [String]) -> Call<'a, Vec<TaggedInstance>> {
        Box::pin(fleets::tagged(&self.ec2, groups))
    }

    fn attach<'a>(&'a self, group: &'a str, instances: &'a [String]) -> Call<'a, ()> {
        let request = self
            .writes
            .attach_instances()
            .auto_scaling_group_name(group)
            .set_instance_ids(Some(instances.to_vec()));
        Box::pin(async move { request.send().await.map(drop).map_err(failure("AttachInstances")) })
    }

    fn untag<'a>(&'a self, instances: &'a [String]) -> Call<'a, ()> {
        Box::pin(fleets::untag(&self.ec2, instances))
    }

    fn terminate_unattached<'a>(&'a self, instance: &'a str) -> Call<'a, ()> {
        let request = self.ec2_writes.terminate_instances().instance_ids(instance);
        Box::pin(async move { request.send().await.map(drop).map_err(failure("TerminateInstances")) })
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_autoscaling::config::http::HttpResponse;
    use aws_sdk_autoscaling::error::ErrorMetadata;

    use super::*;

    fn sorted(status: u16, code: &str) -> CloudError {
        let response = HttpResponse::new(status.try_into().unwrap(), "".into());
        failure("Call")(SdkError::service_error(ErrorMetadata::builder().code(code).build(), response))
    }

    #[test]
    fn throttling_is_not_taken_for_a_refusal() {
        assert!(matches!(sorted(429, "TooManyRequestsException"), CloudError::Throttled(_)));
        assert!(matches!(sorted(400, "Throttling"), CloudError::Throttled(_)));
        assert!(matches!(sorted(403, "AccessDeniedException"), CloudError::Refused(_)));
        assert!(matches!(sorted(500, "ServerException"), CloudError::Unknown(_)));
    }
}
