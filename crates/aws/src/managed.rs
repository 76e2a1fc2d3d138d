//! What EKS adds to the nodes of a managed node group.

use std::collections::HashMap;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_sdk_autoscaling::types::AutoScalingGroup;
use aws_sdk_eks::types::{AmiTypes, Nodegroup, NodegroupStatus};
use parking_lot::Mutex;
use slipway_core::cloud::{CloudError, Launch};
use slipway_core::taint::{Taint, TaintEffect};

use crate::images::Family;
use crate::{failure, groups};

/// Every group's poll waits for this, and a private cluster may have no route to EKS at all.
const EKS_LIMIT: Duration = Duration::from_secs(3);
const TEMPLATE_TAGS: &str = "k8s.io/cluster-autoscaler/node-template/";

#[derive(Default)]
pub struct Managed {
    name: Option<String>,
    group: Option<Nodegroup>,
    /// EKS gave no answer, so the group is known by its nodes and tags for now.
    pub is_unread: bool,
}

pub struct ManagedGroups {
    eks: aws_sdk_eks::Client,
    /// The last answer, by cluster and name.
    known: Mutex<HashMap<(String, String), Nodegroup>>,
}

impl ManagedGroups {
    pub fn new(config: &aws_config::SdkConfig) -> ManagedGroups {
        // A retry could turn throttling into a timeout. The next poll asks again.
        let config = aws_sdk_eks::config::Builder::from(config).retry_config(RetryConfig::disabled()).build();
        ManagedGroups { eks: aws_sdk_eks::Client::from_conf(config), known: Mutex::default() }
    }

    pub async fn read(&self, group: &AutoScalingGroup) -> Result<Managed, CloudError> {
        let tags = groups::tags(group);
        let Some((cluster, name)) = tags.get("eks:cluster-name").zip(tags.get("eks:nodegroup-name")) else {
            return Ok(Managed::default());
        };
        let key = (cluster.clone(), name.clone());
        let mut managed = Managed { name: Some(name.clone()), ..Managed::default() };
        let error = match self.describe(cluster, name).await {
            Ok(found) => {
                if let Some(found) = &found {
                    self.known.lock().insert(key, found.clone());
                }
                return Ok(Managed { group: found, ..managed });
            }
            Err(error) => error,
        };
        managed.group = self.known.lock().get(&key).cloned();
        if let Some(known) = &mut managed.group {
            // An update that can no longer be seen must not hold scale-down off for good.
            known.status = None;
            return Ok(managed);
        }
        let has_nodes = !group.instances().is_empty();
        let has_tags = tags.keys().any(|key| key.starts_with(TEMPLATE_TAGS));
        match &error {
            // Many policies lack this permission, and the group's tags may say all that matters.
            CloudError::Refused(_) => {}
            CloudError::Unknown(_) if has_tags => managed.is_unread = true,
            _ if has_nodes => managed.is_unread = true,
            _ => return Err(error),
        }
        tracing::debug!("the managed node group {name} is known by its nodes and tags alone: {error}");
        Ok(managed)
    }

    async fn describe(&self, cluster: &str, name: &str) -> Result<Option<Nodegroup>, CloudError> {
        let call = self.eks.describe_nodegroup().cluster_name(cluster).nodegroup_name(name).send();
        let silent = || format!("DescribeNodegroup: no answer within {}s", EKS_LIMIT.as_secs());
        let reply = tokio::time::timeout(EKS_LIMIT, call).await.map_err(|_| CloudError::Unknown(silent()))?;
        Ok(reply.map_err(failure("DescribeNodegroup"))?.nodegroup)
    }
}

impl Managed {
    pub fn disk_gib(&self) -> Option<i32> {
        self.group.as_ref()?.disk_size()
    }

    /// `None` where the launch template chooses the image.
    pub fn family(&self) -> Option<Family> {
        let ami_type = self.group.as_ref()?.ami_type().filter(|ami_type| **ami_type != AmiTypes::Custom)?;
        Some(Family::named(ami_type.as_str()))
    }

    pub fn add_to(&self, launch: &mut Launch) {
        launch.labels.extend(self.name.clone().map(|name| ("eks.amazonaws.com/nodegroup".to_owned(), name)));
        let Some(managed) = &self.group else { return };
        launch.is_updating = managed.status() == Some(&NodegroupStatus::Updating);
        launch.tags = managed.tags().cloned().unwrap_or_default().into_iter().collect();
        let tagged = managed.tags().into_iter().flatten().filter_map(|(key, value)| {
            Some((key.strip_prefix("k8s.io/cluster-autoscaler/node-template/label/")?, value))
        });
        launch.labels.extend(
            tagged
                .map(|(key, value)| (key.to_owned(), value.clone()))
                .chain(managed.labels().cloned().unwrap_or_default()),
        );
        if let Some(kind) = managed.capacity_type() {
            launch.labels.insert("eks.amazonaws.com/capacityType".to_owned(), kind.as_str().to_owned());
        }
        for taint in managed.taints() {
            let effect = match taint.effect().map(|effect| effect.as_str()) {
                Some("NO_EXECUTE") => TaintEffect::NoExecute,
                Some("PREFER_NO_SCHEDULE") => TaintEffect::PreferNoSchedule,
                _ => TaintEffect::NoSchedule,
            };
            if let Some(key) = taint.key() {
                launch.taints.push(Taint::new(key, taint.value().unwrap_or_default(), effect));
            }
        }
    }
}
