//! Escalator's `node_groups` file.

use serde_json::{Value as Json, json};

use super::{Imported, UNBOUNDED, set};
use crate::document::Node;
use crate::names::slug;
use crate::offering::labels::INSTANCE_TYPE;
use crate::spec::Kind;

const FIELDS: [(&str, &str); 14] = [
    ("cloud_provider_group_name", "autoScalingGroup"),
    ("min_nodes", "minSize"),
    ("max_nodes", "maxSize"),
    ("scale_up_threshold_percent", "headroom.scaleUpPercent"),
    ("taint_upper_capacity_threshold_percent", "headroom.slowRemovalBelowPercent"),
    ("taint_lower_capacity_threshold_percent", "headroom.fastRemovalBelowPercent"),
    ("slow_node_removal_rate", "headroom.slowRemovalRate"),
    ("fast_node_removal_rate", "headroom.fastRemovalRate"),
    ("scale_up_cool_down_period", "headroom.scaleUpCoolDown"),
    ("soft_delete_grace_period", "headroom.softDeleteGracePeriod"),
    ("hard_delete_grace_period", "headroom.hardDeleteGracePeriod"),
    ("taint_effect", "headroom.taintEffect"),
    ("scale_on_starve", "headroom.scaleOnStarve"),
    ("max_node_age", "headroom.maxNodeAge"),
];

pub(super) fn convert(file: &Node, out: &mut Imported) {
    let groups = file.get("node_groups").map_or(&[][..], Node::items);
    if groups.is_empty() {
        out.errors
            .push(format!("line {}: node_groups must be a list of groups", file.line_of("node_groups")));
    }
    for group in groups {
        let Some(name) = group.text_at(&["name"]).filter(|name| !name.is_empty()) else {
            out.errors.push(format!("line {}: a node group needs a name", group.line));
            continue;
        };
        let mut spec = json!({"dryRun": true, "headroom": {"slowRemovalRate": 0, "fastRemovalRate": 0, "scaleOnStarve": false}});
        let mut seen = std::collections::BTreeSet::new();
        for entry in group.entries() {
            let key = entry.key.as_str();
            if !seen.insert(key) {
                out.errors.push(format!("line {}: {key} is given more than once", entry.line));
                continue;
            }
            let is_off = |text: &str| {
                text.is_empty()
                    || (key == "max_node_age"
                        && crate::time::parse_duration(text).is_ok_and(|age| age.is_zero()))
            };
            let why = match (FIELDS.iter().find(|(theirs, _)| *theirs == key), entry.node.text()) {
                (Some(_), Some(text)) if entry.node.is_null() || is_off(text) => continue,
                (Some((_, ours)), Some(text)) => {
                    set(&mut spec, ours, text);
                    continue;
                }
                (Some(_), None) => "it must be a single value",
                _ if matches!(key, "name" | "label_key" | "label_value" | "dry_mode") => continue,
                _ if key == "aws" => {
                    carry_fleet(&entry.node, name, &mut spec, out);
                    continue;
                }
                _ if key.contains("health") => {
                    "see scaleDown.unreadyTime and the Autoscaler's maxUnreadyPercent"
                }
                _ if key == "scale_up_cool_down_timeout" => "Escalator ignores it too",
                _ => "Slipway has no such setting",
            };
            out.notes.push(format!("line {}: {key} of {name} is not carried: {why}", entry.line));
        }
        if let Some((key, value)) = group.text_at(&["label_key"]).zip(group.text_at(&["label_value"])) {
            spec["template"]["labels"][key] = value.into();
        }
        if spec["maxSize"].is_null() || spec["maxSize"] == "0" {
            spec["maxSize"] = UNBOUNDED.into();
        }
        out.add(Kind::NodeGroup, &slug(name), &spec);
    }
}

/// Escalator launches by fleets only if it is given a launch template.
fn carry_fleet(aws: &Node, name: &str, spec: &mut Json, out: &mut Imported) {
    let given = |key: &str| aws.get(key).filter(|node| node.text() != Some(""));
    let template = given("launch_template_id").and_then(Node::text);
    for entry in aws.entries().iter().filter(|entry| given(&entry.key).is_some()) {
        let (key, node) = (entry.key.as_str(), &entry.node);
        let remark = match (key, template) {
            ("resource_tagging", _) => {
                "is not carried: instances get the Auto Scaling group's own tags".to_owned()
            }
            (_, None) => "is not carried: Escalator ignores it without launch_template_id".to_owned(),
            ("launch_template_id", Some(id)) => {
                let version = aws.text_at(&["launch_template_version"]).unwrap_or("$Default");
                format!(
                    "is not carried: a fleet launches from the Auto Scaling group's template, which must be {id}, version {version}"
                )
            }
            ("launch_template_version" | "lifecycle", _) => continue,
            ("instance_type_overrides", _) if node.text().is_none() && node.entries().is_empty() => continue,
            ("instance_type_overrides", _) => {
                out.errors.push(format!("line {}: aws.{key} of {name} must be a list", entry.line));
                continue;
            }
            ("fleet_instance_ready_timeout", _) => {
                "is not carried: an instance is attached as soon as it runs; see scaleUp.maxNodeProvisionTime"
                    .to_owned()
            }
            _ => "is not carried: Slipway has no such setting".to_owned(),
        };
        out.notes.push(format!("line {}: aws.{key} of {name} {remark}", entry.line));
    }
    let types: Vec<_> =
        given("instance_type_overrides").map_or(&[][..], Node::items).iter().map(Node::text).collect();
    let market = given("lifecycle").map_or("on-demand", |node| node.text().unwrap_or_default());
    // The template's own type on demand is what the group launches by itself.
    if template.is_none() || (types.is_empty() && market == "on-demand") {
        return;
    }
    spec["fleet"] = json!({"markets": [market]});
    if types.is_empty() {
        let advice =
            "so its fleet may launch any; list the template's type in fleet.requirements to keep to that";
        out.notes.push(format!("line {}: {name} has no instance_type_overrides, {advice}", aws.line));
    } else {
        spec["fleet"]["requirements"] = json!([{"key": INSTANCE_TYPE, "operator": "In", "values": types}]);
    }
}
