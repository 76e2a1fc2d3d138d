//! Nodes and Namespaces.

use serde::Deserialize;
use serde_json::Value as Json;
use slipway_core::canary::condition_type;
use slipway_core::cluster as model;
use slipway_core::gate::NAMESPACE_LABEL;
use slipway_core::schema::Labels;
use slipway_core::taint::Taint;

use super::{Condition, Interner, Meta, Wire, lenient, ours};

lenient! {
    pub struct Node {
        metadata: Meta,
        spec: Spec,
        status: Status,
    }

    struct Spec {
        #[serde(rename = "providerID")]
        provider_id: String,
        unschedulable: bool,
        taints: Vec<Json>,
    }

    struct Status {
        capacity: Labels,
        allocatable: Labels,
        conditions: Vec<Condition>,
    }
}

impl Node {
    pub(crate) fn raw_taints(&self) -> Vec<Json> {
        self.spec.taints.clone()
    }
}

/// From `aws:///ZONE/ID`, which may have further segments before the id.
fn instance_id(provider_id: &str) -> Option<String> {
    provider_id
        .strip_prefix("aws://")?
        .rsplit('/')
        .next()
        .filter(|id| id.starts_with("i-"))
        .map(str::to_owned)
}

impl Wire for Node {
    type Reduced = model::Node;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn reduce(self, _: &mut Interner) -> model::Node {
        let Node { metadata, spec, status } = self;
        let created = metadata.creation_timestamp.unwrap_or_default();
        let ready = status.conditions.iter().find(|condition| condition.r#type == "Ready");
        let verdicts =
            status.conditions.iter().filter(|condition| condition.r#type.starts_with(&condition_type("")));
        model::Node {
            name: metadata.name.into(),
            uid: metadata.uid.into(),
            labels: metadata.labels,
            annotations: ours(metadata.annotations),
            taints: spec.taints.iter().filter_map(|taint| Taint::deserialize(taint).ok()).collect(),
            cordoned: spec.unschedulable,
            capacity: status.capacity.iter().collect(),
            allocatable: status.allocatable.iter().collect(),
            instance: instance_id(&spec.provider_id),
            anonymous: spec.provider_id.is_empty(),
            ready: ready.is_some_and(|ready| ready.status == "True"),
            ready_changed: ready.and_then(|ready| ready.last_transition_time).unwrap_or(created),
            created,
            deleting: metadata.deletion_timestamp.is_some(),
            conditions: verdicts.map(|condition| (condition.r#type.clone(), condition.into())).collect(),
        }
    }
}

lenient! {
    pub struct Namespace {
        metadata: Meta,
    }
}

impl Wire for Namespace {
    type Reduced = model::Namespace;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn reduce(self, _: &mut Interner) -> model::Namespace {
        model::Namespace {
            gate_label_written: self.metadata.writes_of(NAMESPACE_LABEL).min(),
            labels_written: self.metadata.writes_of("labels").max(),
            labels: self.metadata.labels,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ec2_provider_id_names_an_instance() {
        assert_eq!(instance_id("aws:///us-east-1a/i-0abc").as_deref(), Some("i-0abc"));
        assert_eq!(instance_id("aws:///us-east-1a/extra/i-0abc").as_deref(), Some("i-0abc"));
        for other in ["", "eks-hybrid:///us-west-2/c/i-0abc", "aws:///us-east-1a/abc/fargate-ip-10-0-0-1"] {
            assert_eq!(instance_id(other), None, "{other}");
        }
    }
}
