//! Karpenter's labels for an instance type, from what EC2 says of it.

use aws_sdk_ec2::types::{EphemeralNvmeSupport, InstanceTypeInfo};
use slipway_core::cloud::InstanceType;
use slipway_core::names::label_value;
use slipway_core::offering::labels;
use slipway_core::schema::Labels;

pub fn of(info: &InstanceTypeInfo, machine: &InstanceType) -> Labels {
    let (processor, network) = (info.processor_info(), info.network_info());
    let clock_ghz = processor.and_then(|it| it.sustained_clock_speed_in_ghz());
    let disks = info
        .instance_storage_info()
        .filter(|it| it.nvme_support() != Some(&EphemeralNvmeSupport::Unsupported));
    let cards = network.map_or(&[][..], |network| network.network_cards());
    let gbps = cards.iter().filter_map(|card| card.baseline_bandwidth_in_gbps()).reduce(|a, b| a + b);
    let ebs = info.ebs_info().and_then(|ebs| ebs.ebs_optimized_info());
    let gpu = info.gpu_info().and_then(|gpus| gpus.gpus().first());
    let neuron = info.neuron_info().and_then(|neurons| neurons.neuron_devices().first());
    let found = [
        (labels::CPU_MANUFACTURER, processor.and_then(|it| it.manufacturer()).map(word)),
        (labels::CLOCK_SPEED, clock_ghz.map(thousands)),
        (labels::HYPERVISOR, info.hypervisor().map(ToString::to_string)),
        (labels::LOCAL_NVME, disks.and_then(|disks| disks.total_size_in_gb()).map(text)),
        (labels::NETWORK_BANDWIDTH, gbps.map(thousands)),
        (labels::EBS_BANDWIDTH, ebs.and_then(|ebs| ebs.maximum_bandwidth_in_mbps()).map(text)),
        (
            labels::ENCRYPTION_IN_TRANSIT,
            network.and_then(|it| it.encryption_in_transit_supported()).map(text),
        ),
        (labels::GPU_NAME, gpu.and_then(|gpu| gpu.name()).map(word)),
        (labels::GPU_MANUFACTURER, gpu.and_then(|gpu| gpu.manufacturer()).map(word)),
        (labels::GPU_COUNT, gpu.and_then(|gpu| gpu.count()).map(text)),
        (labels::GPU_MEMORY, gpu.and_then(|gpu| gpu.memory_info()?.size_in_mib()).map(text)),
        (labels::ACCELERATOR_NAME, neuron.and_then(|neuron| neuron.name()).map(word)),
        (labels::ACCELERATOR_MANUFACTURER, neuron.map(|_| "aws".to_owned())),
        (labels::ACCELERATOR_COUNT, neuron.and_then(|neuron| neuron.count()).map(text)),
    ];
    let mut all = labels::of_type(machine);
    for (key, value) in found {
        // One value that Kubernetes refuses would keep every label off the node.
        all.extend(value.filter(|value| label_value(value).is_ok()).map(|value| (key.to_owned(), value)));
    }
    all
}

fn word(name: &str) -> String {
    name.to_lowercase().replace(' ', "-")
}

fn text(value: impl ToString) -> String {
    value.to_string()
}

fn thousands(value: f64) -> String {
    format!("{:.0}", value * 1000.0)
}
