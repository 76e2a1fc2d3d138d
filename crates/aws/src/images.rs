//! What a machine image means for the node that boots from it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use slipway_core::cloud::{CloudError, InstanceType, Launch};
use slipway_core::cluster::OS_LABEL;
use tokio::sync::OnceCell;

use crate::failure;

const WINDOWS_BUILDS: [(&str, &str); 3] =
    [("2019", "10.0.17763"), ("2022", "10.0.20348"), ("2025", "10.0.26100")];
const WINDOWS_DISK_GIB: i32 = 50;
const WINDOWS_ADDRESSES: &str = "vpc.amazonaws.com/PrivateIPv4Address";

/// Each disk's device name and size in GiB.
pub type Disks = Vec<(String, Option<i32>)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Linux,
    Bottlerocket,
    Windows {
        build: Option<&'static str>,
    },
}

impl Family {
    /// From a managed group's AMI type, or the name of one of AWS's images or of its SSM parameter.
    pub fn named(name: &str) -> Family {
        let name = name.to_lowercase();
        let is_for_eks =
            ["eks_optimized", "windows_core_", "windows_full_"].iter().any(|word| name.contains(word));
        if name.contains("bottlerocket") {
            Family::Bottlerocket
        } else if name.contains("windows") && is_for_eks {
            let year =
                |year: &str| name.contains(&format!("_{year}_")) || name.contains(&format!("-{year}-"));
            Family::Windows {
                build: WINDOWS_BUILDS.iter().find(|(known, _)| year(known)).map(|(_, build)| *build),
            }
        } else {
            Family::Linux
        }
    }

    /// Pods' storage is on the root disk, or on Bottlerocket's second, which a tiny root disk gives away.
    pub fn pod_disk_gib(self, disks: &Disks) -> Option<i32> {
        let size_of =
            |devices: &[&str]| disks.iter().find(|(device, _)| devices.contains(&device.as_str()))?.1;
        let (root, second) = (size_of(&["/dev/xvda", "/dev/sda1"]), size_of(&["/dev/xvdb"]));
        match self {
            Family::Bottlerocket => second,
            Family::Linux | Family::Windows { .. } => root.filter(|root| *root > 4).or(second),
        }
    }

    /// The attachments that disks other than the root take.
    pub fn extra_disks(self, disks: &Disks) -> u32 {
        let is_built_in = |device: &str| {
            matches!(device, "/dev/xvda" | "/dev/sda1")
                || (self == Family::Bottlerocket && device == "/dev/xvdb")
        };
        let added = disks.iter().filter(|(device, _)| !is_built_in(device)).count() as u32;
        added + u32::from(self == Family::Bottlerocket)
    }

    pub fn add_to(self, launch: &mut Launch) {
        let Family::Windows { build } = self else { return };
        launch.labels.insert(OS_LABEL.to_owned(), "windows".to_owned());
        if let Some(build) = build {
            launch.labels.insert("node.kubernetes.io/windows-build".to_owned(), build.to_owned());
        }
        launch.disk_bytes.get_or_insert(i64::from(WINDOWS_DISK_GIB) << 30);
    }

    /// Windows pods get their addresses from the first interface alone.
    pub fn apply(self, machine: &mut InstanceType) {
        if matches!(self, Family::Windows { .. }) {
            machine.network_interfaces = 1;
            machine
                .devices
                .insert(WINDOWS_ADDRESSES.to_owned(), (machine.addresses_per_interface - 1).max(1));
        }
    }
}

pub struct Images {
    ec2: aws_sdk_ec2::Client,
    /// An image never changes. `None` is for one that EC2 would not describe.
    known: Mutex<HashMap<String, Arc<OnceCell<Option<Family>>>>>,
}

impl Images {
    pub fn new(ec2: aws_sdk_ec2::Client) -> Images {
        Images { ec2, known: Mutex::default() }
    }

    pub async fn family(&self, image: &str) -> Result<Family, CloudError> {
        if image.starts_with("resolve:") {
            return Ok(Family::named(image));
        }
        let cell = self.known.lock().entry(image.to_owned()).or_default().clone();
        let described = cell.get_or_try_init(|| self.describe(image)).await?;
        Ok(described.unwrap_or(Family::Linux))
    }

    /// The permission may have been granted since, or the image shared.
    pub fn forget_undescribed(&self) {
        self.known.lock().retain(|_, cell| matches!(cell.get(), Some(Some(_))));
    }

    async fn describe(&self, image: &str) -> Result<Option<Family>, CloudError> {
        match self.ec2.describe_images().image_ids(image).send().await.map_err(failure("DescribeImages")) {
            Ok(found) => {
                Ok(found.images().first().map(|image| Family::named(image.name().unwrap_or_default())))
            }
            // Many policies lack this permission, and an image that has been deregistered still boots in a warm pool.
            Err(CloudError::Refused(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_told_from_each_kind_of_name() {
        let windows = |build| Family::Windows { build: Some(build) };
        for (name, family) in [
            ("WINDOWS_FULL_2019_x86_64", windows("10.0.17763")),
            ("Windows_Server-2022-English-Core-EKS_Optimized-1.33-2025.06.17", windows("10.0.20348")),
            ("BOTTLEROCKET_ARM_64_NVIDIA", Family::Bottlerocket),
            (
                "resolve:ssm:/aws/service/bottlerocket/aws-k8s-1.33/x86_64/latest/image_id",
                Family::Bottlerocket,
            ),
            ("AL2023_x86_64_STANDARD", Family::Linux),
            ("linux-with-maintenance-windows", Family::Linux),
        ] {
            assert_eq!(Family::named(name), family, "{name}");
        }
    }

    #[test]
    fn bottlerockets_pods_have_its_second_disk_however_large_the_first() {
        let disks = vec![("/dev/xvda".to_owned(), Some(10)), ("/dev/xvdb".to_owned(), Some(200))];
        assert_eq!(
            [Family::Bottlerocket, Family::Linux].map(|family| family.pod_disk_gib(&disks)),
            [Some(200), Some(10)]
        );
        assert_eq!(Family::Bottlerocket.pod_disk_gib(&disks[..1].to_vec()), None);
        assert_eq!(
            [Family::Bottlerocket, Family::Linux].map(|family| family.extra_disks(&Vec::new())),
            [1, 0]
        );
        assert_eq!([Family::Bottlerocket, Family::Linux].map(|family| family.extra_disks(&disks)), [1, 1]);
    }
}
