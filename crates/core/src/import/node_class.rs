//! What an Auto Scaling group and its launch template must provide in place of an EC2NodeClass.

use serde_json::Value as Json;

use super::{Imported, set};
use crate::document::{Node, Value};
use crate::text::{list, shorten};

/// Each field of an EC2NodeClass, with the place where its equivalent is set.
const PLACES: [(&str, &str); 17] = [
    ("subnetSelectorTerms", "the Auto Scaling group's subnets"),
    ("tags", "the Auto Scaling group's tags, propagated at launch"),
    ("securityGroupSelectorTerms", "the launch template's SecurityGroupIds"),
    ("amiSelectorTerms", "the launch template's ImageId, which may be resolve:ssm: and a parameter"),
    ("amiFamily", "the launch template's ImageId and the format of its UserData"),
    ("role", "the launch template's IamInstanceProfile"),
    ("instanceProfile", "the launch template's IamInstanceProfile"),
    ("userData", "the launch template's UserData"),
    ("kubelet", "the kubelet's settings in the launch template's UserData"),
    ("instanceStorePolicy", "the launch template's UserData"),
    ("blockDeviceMappings", "the launch template's BlockDeviceMappings"),
    ("metadataOptions", "the launch template's MetadataOptions"),
    ("detailedMonitoring", "the launch template's Monitoring"),
    ("associatePublicIPAddress", "the launch template's NetworkInterfaces"),
    ("networkInterfaces", "the launch template's NetworkInterfaces"),
    ("placementGroupSelector", "the launch template's Placement"),
    ("capacityReservationSelectorTerms", "the launch template's CapacityReservationSpecification"),
];

fn class_name(pool: &Node) -> Option<&str> {
    pool.text_at(&["spec", "template", "spec", "nodeClassRef", "name"])
}

fn is_kind(object: &Node, kind: &str) -> bool {
    object.text_at(&["kind"]) == Some(kind)
}

/// Notes what the NodePool's group needs, and adds to its `spec` what the class says of a node's size.
pub(super) fn describe(pool: &Node, objects: &[&Node], spec: &mut Json, out: &mut Imported) {
    let is_its_class = |object: &&Node| {
        is_kind(object, "EC2NodeClass") && object.text_at(&["metadata", "name"]) == class_name(pool)
    };
    let class = objects.iter().copied().find(is_its_class);
    if let Some(pods) =
        class.and_then(|class| class.text_at(&["spec", "kubelet", "maxPods"])?.parse::<u32>().ok())
    {
        set(spec, "template.resources.pods", pods.to_string());
    }
    let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
    let labels = spec["template"]["labels"].as_object().into_iter().flatten();
    let labels: Vec<String> = labels.map(|(key, value)| format!("{key}={}", text(value))).collect();
    let taints =
        ["taints", "startupTaints"].into_iter().filter_map(|key| pool.at(&["spec", "template", "spec", key]));
    let taint = |taint: &Node| {
        let part = |key: &str| taint.text_at(&[key]).unwrap_or_default();
        format!("{}={}:{}", part("key"), part("value"), part("effect"))
    };
    let taints: Vec<String> = taints.flat_map(Node::items).map(taint).collect();
    let taints =
        if taints.is_empty() { String::new() } else { format!(" and the taints {}", list(&taints, 20)) };
    let advice = if class.is_some() { "" } else { "; add it to the input to have its settings listed" };
    out.notes.push(format!(
        "line {}: make the Auto Scaling group {} with its subnets, a minimum of 0, a maximum that it will not reach, scale-in \
         protection, AZRebalance suspended and no weights. In place of the \
         EC2NodeClass {}, its launch template must give the image, the instance profile, the security groups, one \
         instance type, and user data that joins the cluster with the labels {}{taints}{advice}",
        pool.line,
        text(&spec["autoScalingGroup"]),
        class_name(pool).unwrap_or("that it names"),
        list(&labels, 20),
    ));
}

/// Says where each of an EC2NodeClass's settings goes.
pub(super) fn list_settings(class: &Node, out: &mut Imported) {
    let name = class.text_at(&["metadata", "name"]).unwrap_or_default();
    for entry in class.get("spec").map_or(&[][..], Node::entries).iter().filter(|entry| !entry.node.is_null())
    {
        let (key, value) = (&entry.key, shorten(&inline(&entry.node), 200));
        out.notes.push(match PLACES.iter().find(|(field, _)| field == key) {
            // User data may hold secrets.
            Some((_, place)) if key == "userData" => format!("line {}: {key} of the EC2NodeClass {name} goes in {place}", entry.line),
            Some((_, place)) => format!("line {}: {key} of the EC2NodeClass {name} goes in {place}: {value}", entry.line),
            None => format!("line {}: {key} of the EC2NodeClass {name} is not carried: set its like in the launch template", entry.line),
        });
    }
}

fn inline(node: &Node) -> String {
    match &node.value {
        Value::Scalar { text, .. } => text.clone(),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(inline)).join(", ")),
        Value::Map(entries) => {
            let entries = entries.iter().map(|entry| format!("{}: {}", entry.key, inline(&entry.node)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
    }
}
