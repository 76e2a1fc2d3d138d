//! What EC2 says of instance types. There is no built-in table.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aws_sdk_ec2::types as ec2;
use parking_lot::Mutex;
use slipway_core::cloud::{CloudError, InstanceType};
use slipway_core::cluster::GPU;

use crate::failure;

pub struct InstanceTypes {
    ec2: aws_sdk_ec2::Client,
    /// An instance type never changes.
    known: Mutex<HashMap<String, InstanceType>>,
    /// Of the groups that want the same types at the same time, one asks and the others wait.
    askers: Mutex<HashMap<Vec<String>, Arc<tokio::sync::Mutex<()>>>>,
}

impl InstanceTypes {
    pub fn new(ec2: aws_sdk_ec2::Client) -> InstanceTypes {
        InstanceTypes { ec2, known: Mutex::default(), askers: Mutex::default() }
    }

    pub async fn get(&self, names: &[String]) -> Result<Vec<InstanceType>, CloudError> {
        let asker = self.askers.lock().entry(names.to_vec()).or_default().clone();
        let _turn = asker.lock().await;
        let unknown: Vec<_> = names
            .iter()
            .filter(|name| !self.known.lock().contains_key(*name))
            .map(|name| ec2::InstanceType::from(name.as_str()))
            .collect();
        for batch in unknown.chunks(100) {
            let pages = self
                .ec2
                .describe_instance_types()
                .set_instance_types(Some(batch.to_vec()))
                .into_paginator()
                .items()
                .send();
            let found = pages.try_collect().await.map_err(failure("DescribeInstanceTypes"))?;
            self.known
                .lock()
                .extend(found.iter().map(convert).map(|machine| (machine.name.clone(), machine)));
        }
        let known = self.known.lock();
        names
            .iter()
            .map(|name| {
                known
                    .get(name)
                    .cloned()
                    .ok_or_else(|| CloudError::Refused(format!("EC2 does not know the instance type {name}")))
            })
            .collect()
    }

    /// The types that meet the requirements and can boot the image.
    pub async fn matching(
        &self,
        requirements: ec2::InstanceRequirementsRequest,
        image: Option<&str>,
    ) -> Result<Vec<String>, CloudError> {
        let image = image.ok_or_else(|| CloudError::Refused("the launch template names no image".into()))?;
        let images =
            self.ec2.describe_images().image_ids(image).send().await.map_err(failure("DescribeImages"))?;
        let found = images
            .images()
            .first()
            .ok_or_else(|| CloudError::Refused(format!("the image {image} does not exist")))?;
        let request = self
            .ec2
            .get_instance_types_from_instance_requirements()
            .architecture_types(
                found.architecture().map_or("x86_64", |architecture| architecture.as_str()).into(),
            )
            .virtualization_types(
                found.virtualization_type().cloned().unwrap_or(ec2::VirtualizationType::Hvm),
            )
            .instance_requirements(requirements);
        let types = request
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .map_err(failure("GetInstanceTypesFromInstanceRequirements"))?;
        Ok(types.iter().filter_map(|machine| machine.instance_type()).map(str::to_owned).collect())
    }
}

pub fn convert(info: &ec2::InstanceTypeInfo) -> InstanceType {
    let mut accelerators: BTreeMap<String, i64> = BTreeMap::new();
    for gpu in info.gpu_info().iter().flat_map(|info| info.gpus()) {
        let resource = match gpu.manufacturer() {
            Some("AMD") => "amd.com/gpu",
            Some("Habana") => "habana.ai/gaudi",
            _ => GPU,
        };
        // A type with a fraction of a GPU has a count of zero, and its node offers one.
        *accelerators.entry(resource.to_owned()).or_default() += i64::from(gpu.count().unwrap_or(0).max(1));
    }
    let (mut neurons, mut neuron_cores) = (0, 0);
    for device in info.neuron_info().iter().flat_map(|info| info.neuron_devices()) {
        let count = i64::from(device.count().unwrap_or(0));
        neurons += count;
        neuron_cores += count * i64::from(device.core_info().and_then(|cores| cores.count()).unwrap_or(0));
    }
    accelerators.insert("aws.amazon.com/neuron".to_owned(), neurons);
    let mut devices = BTreeMap::from([("aws.amazon.com/neuroncore".to_owned(), neuron_cores)]);
    devices.retain(|_, count| *count > 0);
    accelerators.retain(|_, count| *count > 0);

    let network = info.network_info();
    // The VPC CNI uses the default network card alone.
    let default_card = network.and_then(|network| {
        network
            .network_cards()
            .iter()
            .find(|card| card.network_card_index() == network.default_network_card_index())
    });
    let interfaces = default_card
        .and_then(|card| card.maximum_network_interfaces())
        .or(network.and_then(|network| network.maximum_network_interfaces()));
    let is_arm = info
        .processor_info()
        .iter()
        .flat_map(|info| info.supported_architectures())
        .any(|architecture| architecture.as_str().starts_with("arm64"));
    // The root disk takes one attachment, and where they are shared the first network interface takes another.
    let volume_limit = info.ebs_info().and_then(|ebs| {
        let is_shared = ebs.attachment_limit_type().is_some_and(|kind| kind.as_str() == "shared");
        u32::try_from(ebs.maximum_ebs_attachments()? - 1 - i32::from(is_shared)).ok()
    });
    InstanceType {
        name: info.instance_type().map_or("", |name| name.as_str()).to_owned(),
        vcpus: info.v_cpu_info().and_then(|cpus| cpus.default_v_cpus()).unwrap_or(0).into(),
        memory_mib: info.memory_info().and_then(|memory| memory.size_in_mib()).unwrap_or(0),
        accelerators,
        devices,
        enabled_vcpus: None,
        architecture: if is_arm { "arm64" } else { "amd64" }.to_owned(),
        network_interfaces: interfaces.unwrap_or(0).into(),
        addresses_per_interface: network
            .and_then(|network| network.ipv4_addresses_per_interface())
            .unwrap_or(0)
            .into(),
        volume_limit,
        weight: 1,
    }
}

/// Auto Scaling and launch templates each have their own copy of the requirements' type, with the same fields.
macro_rules! requirements_request {
    ($given:expr) => {{
        use aws_sdk_ec2::types as ec2;
        let given = $given;
        macro_rules! range {
            ($field:ident, $request:ident) => {
                given
                    .$field()
                    .map(|range| ec2::$request::builder().set_min(range.min()).set_max(range.max()).build())
            };
        }
        macro_rules! words {
            ($field:ident) => {
                given.$field.as_ref().map(|words| words.iter().map(|word| word.as_str().into()).collect())
            };
        }
        ec2::InstanceRequirementsRequest::builder()
            .set_v_cpu_count(range!(v_cpu_count, VCpuCountRangeRequest))
            .set_memory_mib(range!(memory_mib, MemoryMiBRequest))
            .set_memory_gib_per_v_cpu(range!(memory_gib_per_v_cpu, MemoryGiBPerVCpuRequest))
            .set_network_interface_count(range!(network_interface_count, NetworkInterfaceCountRequest))
            .set_accelerator_count(range!(accelerator_count, AcceleratorCountRequest))
            .set_accelerator_total_memory_mib(range!(
                accelerator_total_memory_mib,
                AcceleratorTotalMemoryMiBRequest
            ))
            .set_accelerator_types(words!(accelerator_types))
            .set_accelerator_manufacturers(words!(accelerator_manufacturers))
            .set_accelerator_names(words!(accelerator_names))
            .set_cpu_manufacturers(words!(cpu_manufacturers))
            .set_instance_generations(words!(instance_generations))
            .set_allowed_instance_types(words!(allowed_instance_types))
            .set_excluded_instance_types(words!(excluded_instance_types))
            .set_bare_metal(given.bare_metal().map(|word| word.as_str().into()))
            .set_burstable_performance(given.burstable_performance().map(|word| word.as_str().into()))
            .set_local_storage(given.local_storage().map(|word| word.as_str().into()))
            .build()
    }};
}
pub(crate) use requirements_request;
