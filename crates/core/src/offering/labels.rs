//! The labels that follow from an instance's type, zone and market, under Karpenter's names.

use crate::cloud::{InstanceType, Market};
use crate::cluster::{OS_LABEL, ZONE_LABEL};
use crate::schema::Labels;

pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const ARCHITECTURE: &str = "kubernetes.io/arch";
pub const ZONE_ID: &str = "topology.k8s.aws/zone-id";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const CATEGORY: &str = "karpenter.k8s.aws/instance-category";
pub const FAMILY: &str = "karpenter.k8s.aws/instance-family";
pub const GENERATION: &str = "karpenter.k8s.aws/instance-generation";
pub const SIZE: &str = "karpenter.k8s.aws/instance-size";
pub const CPU: &str = "karpenter.k8s.aws/instance-cpu";
pub const CPU_MANUFACTURER: &str = "karpenter.k8s.aws/instance-cpu-manufacturer";
pub const CLOCK_SPEED: &str = "karpenter.k8s.aws/instance-cpu-sustained-clock-speed-mhz";
pub const MEMORY: &str = "karpenter.k8s.aws/instance-memory";
pub const HYPERVISOR: &str = "karpenter.k8s.aws/instance-hypervisor";
pub const LOCAL_NVME: &str = "karpenter.k8s.aws/instance-local-nvme";
pub const NETWORK_BANDWIDTH: &str = "karpenter.k8s.aws/instance-network-bandwidth";
pub const EBS_BANDWIDTH: &str = "karpenter.k8s.aws/instance-ebs-bandwidth";
pub const ENCRYPTION_IN_TRANSIT: &str = "karpenter.k8s.aws/instance-encryption-in-transit-supported";
pub const FLEX: &str = "karpenter.k8s.aws/instance-capability-flex";
pub const GPU_NAME: &str = "karpenter.k8s.aws/instance-gpu-name";
pub const GPU_MANUFACTURER: &str = "karpenter.k8s.aws/instance-gpu-manufacturer";
pub const GPU_COUNT: &str = "karpenter.k8s.aws/instance-gpu-count";
pub const GPU_MEMORY: &str = "karpenter.k8s.aws/instance-gpu-memory";
pub const ACCELERATOR_NAME: &str = "karpenter.k8s.aws/instance-accelerator-name";
pub const ACCELERATOR_MANUFACTURER: &str = "karpenter.k8s.aws/instance-accelerator-manufacturer";
pub const ACCELERATOR_COUNT: &str = "karpenter.k8s.aws/instance-accelerator-count";

/// Of Karpenter's labels that follow from the type.
pub(crate) const INSTANCE_PREFIX: &str = "karpenter.k8s.aws/instance-";

const OLD_INSTANCE_TYPE: &str = "beta.kubernetes.io/instance-type";
const OLD_ARCHITECTURE: &str = "beta.kubernetes.io/arch";
const EKS_CAPACITY_TYPE: &str = "eks.amazonaws.com/capacityType";

pub(crate) const OF_THE_TYPE: [&str; 25] = [
    INSTANCE_TYPE,
    OLD_INSTANCE_TYPE,
    ARCHITECTURE,
    OLD_ARCHITECTURE,
    CATEGORY,
    FAMILY,
    GENERATION,
    SIZE,
    CPU,
    CPU_MANUFACTURER,
    CLOCK_SPEED,
    MEMORY,
    HYPERVISOR,
    LOCAL_NVME,
    NETWORK_BANDWIDTH,
    EBS_BANDWIDTH,
    ENCRYPTION_IN_TRANSIT,
    FLEX,
    GPU_NAME,
    GPU_MANUFACTURER,
    GPU_COUNT,
    GPU_MEMORY,
    ACCELERATOR_NAME,
    ACCELERATOR_MANUFACTURER,
    ACCELERATOR_COUNT,
];

/// The keys that a fleet's requirements may have.
pub(crate) fn requirable<'a>() -> impl Iterator<Item = &'a str> {
    OF_THE_TYPE.into_iter().chain([OS_LABEL, ZONE_LABEL, ZONE_ID, CAPACITY_TYPE])
}

/// Those that its name and size give.
pub fn of_type(machine: &InstanceType) -> Labels {
    let (family, size) = machine.name.split_once('.').unwrap_or((&machine.name, ""));
    let category = category(family);
    // The generation of u-6tb1 comes after its terabytes.
    let rest = &family[category.len()..];
    let rest = rest.strip_prefix('-').and_then(|rest| rest.split_once("tb")).map_or(rest, |(_, rest)| rest);
    let generation: String = rest.chars().take_while(char::is_ascii_digit).collect();
    let labels = [
        (INSTANCE_TYPE, machine.name.clone()),
        (OLD_INSTANCE_TYPE, machine.name.clone()),
        (ARCHITECTURE, machine.architecture.clone()),
        (OLD_ARCHITECTURE, machine.architecture.clone()),
        (CATEGORY, category.to_owned()),
        (FAMILY, family.to_owned()),
        (GENERATION, generation),
        (SIZE, size.to_owned()),
        (CPU, machine.vcpus.to_string()),
        (MEMORY, machine.memory_mib.to_string()),
        (FLEX, family.ends_with("-flex").to_string()),
    ];
    labels
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

/// The letters that the type's name begins with.
pub(super) fn category(instance_type: &str) -> &str {
    instance_type.split(|c: char| !c.is_ascii_lowercase()).next().unwrap_or_default()
}

pub(crate) fn of_market(market: Market) -> [(&'static str, &'static str); 2] {
    let in_eks_words = match market {
        Market::OnDemand => "ON_DEMAND",
        Market::Spot => "SPOT",
    };
    [(CAPACITY_TYPE, market.as_str()), (EKS_CAPACITY_TYPE, in_eks_words)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_types_name_gives_its_category_family_generation_and_size() {
        for (name, expected) in [
            ("m7i-flex.2xlarge", ["m", "m7i-flex", "7", "2xlarge", "true"]),
            ("inf2.xlarge", ["inf", "inf2", "2", "xlarge", "false"]),
            ("u-6tb1.metal", ["u", "u-6tb1", "1", "metal", "false"]),
            ("u7i-12tb.224xlarge", ["u", "u7i-12tb", "7", "224xlarge", "false"]),
        ] {
            let labels = of_type(&InstanceType { name: name.into(), ..InstanceType::default() });
            assert_eq!([CATEGORY, FAMILY, GENERATION, SIZE, FLEX].map(|key| labels[key].as_str()), expected);
        }
    }
}
