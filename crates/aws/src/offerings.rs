//! Which instance types are sold in a group's subnets.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_ec2::types::{self as ec2, Filter};
use slipway_core::cloud::{Catalogue, CloudError, Market, Model, Subnet};

use crate::launch::Resolved;
use crate::{failure, instance_labels, instance_types};

/// The lists of all types, and of all that a zone has, are shared by the groups for this long.
const LIFE: Duration = Duration::from_secs(3600);
/// A longer list of types does not fit a filter, and is picked from all.
const VALUES_PER_FILTER: usize = 150;
const TYPES_PER_PAGE: i32 = 100;
const OFFERINGS_PER_PAGE: i32 = 1000;

/// Answers by what was asked. Whoever asks first holds the others up, who then need not ask.
struct Shared<K, V>(tokio::sync::Mutex<HashMap<K, (Instant, Arc<V>)>>);

impl<K: Eq + std::hash::Hash, V> Shared<K, V> {
    fn new() -> Self {
        Shared(tokio::sync::Mutex::default())
    }

    async fn get(
        &self,
        key: K,
        read: impl Future<Output = Result<V, CloudError>>,
    ) -> Result<Arc<V>, CloudError> {
        let mut known = self.0.lock().await;
        known.retain(|_, (at, _)| at.elapsed() < LIFE);
        if let Some((_, value)) = known.get(&key) {
            return Ok(value.clone());
        }
        let value = Arc::new(read.await?);
        known.insert(key, (Instant::now(), value.clone()));
        Ok(value)
    }
}

pub struct Offerings {
    ec2: aws_sdk_ec2::Client,
    /// By the names that were asked for. They have no zones.
    models: Shared<Vec<String>, Vec<Model>>,
    /// By zone and those names.
    sold: Shared<(String, Vec<String>), BTreeSet<String>>,
}

fn filter(name: &str, values: &[String]) -> Filter {
    Filter::builder().name(name).set_values(Some(values.to_vec())).build()
}

impl Offerings {
    pub fn new(ec2: aws_sdk_ec2::Client) -> Offerings {
        Offerings { ec2, models: Shared::new(), sold: Shared::new() }
    }

    /// With no `types`, the catalogue has every type.
    pub async fn catalogue(&self, group: &Resolved, types: &[String]) -> Result<Catalogue, CloudError> {
        let (Some(blueprint), Some(base)) = (&group.launch.blueprint, &group.base) else {
            return Err(CloudError::Refused(
                "the group launches no type from its main launch template".into(),
            ));
        };
        let names = if types.len() <= VALUES_PER_FILTER { types } else { &[] };
        let all = self.models.get(names.to_vec(), self.read_models(names));
        let (all, subnets) = futures::try_join!(all, self.read_subnets(&blueprint.subnets))?;
        let mut sold = Vec::new();
        for zone in subnets.keys() {
            sold.push((
                zone,
                self.sold.get((zone.clone(), names.to_vec()), self.read_sold(zone, names)).await?,
            ));
        }
        let mut models = Vec::new();
        for mut model in all.iter().filter(|model| model.machine.architecture == base.architecture).cloned() {
            let zones = sold.iter().filter(|(_, types)| types.contains(&model.machine.name));
            model.zones = zones.map(|(zone, _)| (*zone).clone()).collect();
            base.apply(&mut model.machine);
            if !model.zones.is_empty() {
                models.push(model);
            }
        }
        Ok(Catalogue::new(models, subnets))
    }

    /// By a filter, since one name that EC2 does not know would fail a call that lists it.
    async fn read_models(&self, names: &[String]) -> Result<Vec<Model>, CloudError> {
        let filters = (!names.is_empty()).then(|| vec![filter("instance-type", names)]);
        let request = self.ec2.describe_instance_types().set_filters(filters).max_results(TYPES_PER_PAGE);
        let (mut pages, mut models) = (request.into_paginator().items().send(), Vec::new());
        while let Some(info) = pages.try_next().await.map_err(failure("DescribeInstanceTypes"))? {
            models.extend(model(&info));
        }
        models.sort_by(|a, b| a.machine.name.cmp(&b.machine.name));
        Ok(models)
    }

    async fn read_sold(&self, zone: &str, names: &[String]) -> Result<BTreeSet<String>, CloudError> {
        let mut filters = vec![filter("location", &[zone.to_owned()])];
        if !names.is_empty() {
            filters.push(filter("instance-type", names));
        }
        let request = self
            .ec2
            .describe_instance_type_offerings()
            .location_type(ec2::LocationType::AvailabilityZone)
            .set_filters(Some(filters))
            .max_results(OFFERINGS_PER_PAGE);
        let found = request.into_paginator().items().send().try_collect().await;
        let found = found.map_err(failure("DescribeInstanceTypeOfferings"))?;
        Ok(found.iter().filter_map(|offering| Some(offering.instance_type()?.to_string())).collect())
    }

    async fn read_subnets(&self, ids: &[String]) -> Result<BTreeMap<String, Subnet>, CloudError> {
        let pages =
            self.ec2.describe_subnets().filters(filter("subnet-id", ids)).into_paginator().items().send();
        let mut found = pages.try_collect().await.map_err(failure("DescribeSubnets"))?;
        // The last subnet of each zone is kept, which is the one with the most free addresses.
        found.sort_by_key(|subnet| (subnet.available_ip_address_count, subnet.subnet_id.clone()));
        let by_zone = |subnet: ec2::Subnet| {
            Some((subnet.availability_zone?, Subnet::new(subnet.subnet_id?, subnet.availability_zone_id)))
        };
        Ok(found.into_iter().filter_map(by_zone).collect())
    }
}

/// `None` for a type that cannot be a node: a Mac, or one that is too old for today's images.
fn model(info: &ec2::InstanceTypeInfo) -> Option<Model> {
    let is_usual = |architecture: &ec2::ArchitectureType| matches!(architecture.as_str(), "x86_64" | "arm64");
    if !info.processor_info()?.supported_architectures().iter().any(is_usual)
        || !info.supported_virtualization_types().contains(&ec2::VirtualizationType::Hvm)
    {
        return None;
    }
    let markets =
        [(ec2::UsageClassType::OnDemand, Market::OnDemand), (ec2::UsageClassType::Spot, Market::Spot)];
    let markets = markets.into_iter().filter(|(class, _)| info.supported_usage_classes().contains(class));
    let machine = instance_types::convert(info);
    let labels = Arc::new(instance_labels::of(info, &machine));
    Some(Model::new(machine, labels, Vec::new(), markets.map(|(_, market)| market).collect()))
}
