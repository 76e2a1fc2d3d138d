//! The flags of a Cluster Autoscaler Deployment, and its priority expander's ConfigMap.

use serde_json::{Value as Json, json};

use super::command::Command;
use super::{Imported, parse_nodes_flag, set};
use crate::document::{Node, Value, parse_str};
use crate::schema::Pattern;
use crate::spec::{AUTOSCALER_NAME, Kind};
use crate::text::quote;

const FIELDS: [(&str, &str); 27] = [
    ("balance-similar-node-groups", "scaleUp.balanceSimilarGroups"),
    ("expendable-pods-priority-cutoff", "scaleUp.priorityCutoff"),
    ("new-pod-scale-up-delay", "scaleUp.newPodDelay"),
    ("max-node-provision-time", "scaleUp.maxNodeProvisionTime"),
    ("initial-node-group-backoff-duration", "scaleUp.initialBackoff"),
    ("max-node-group-backoff-duration", "scaleUp.maxBackoff"),
    ("max-nodes-total", "limits.maxNodes"),
    ("scale-down-enabled", "scaleDown.enabled"),
    ("scale-down-unneeded-time", "scaleDown.unneededTime"),
    ("scale-down-unready-time", "scaleDown.unreadyTime"),
    ("scale-down-utilization-threshold", "scaleDown.utilizationThreshold"),
    ("scale-down-gpu-utilization-threshold", "scaleDown.gpuUtilizationThreshold"),
    ("ignore-daemonsets-utilization", "scaleDown.ignoreDaemonSetsUtilization"),
    ("scale-down-delay-after-add", "scaleDown.delayAfterAdd"),
    ("scale-down-delay-after-delete", "scaleDown.delayAfterDelete"),
    ("scale-down-delay-after-failure", "scaleDown.delayAfterFailure"),
    ("max-empty-bulk-delete", "scaleDown.maxEmptyBulk"),
    ("max-scale-down-parallelism", "scaleDown.maxEmptyBulk"),
    ("max-drain-parallelism", "scaleDown.maxParallelDrains"),
    ("ok-total-unready-count", "scaleDown.okUnreadyCount"),
    ("max-total-unready-percentage", "scaleDown.maxUnreadyPercent"),
    ("min-replica-count", "drain.minReplicaCount"),
    ("skip-nodes-with-local-storage", "drain.skipNodesWithLocalStorage"),
    ("skip-nodes-with-system-pods", "drain.skipNodesWithSystemPods"),
    ("skip-nodes-with-custom-controller-pods", "drain.skipNodesWithCustomControllerPods"),
    ("node-delete-delay-after-taint", "drain.settleTime"),
    ("max-pod-eviction-time", "drain.maxEvictionTime"),
];

const LISTS: [(&str, &str); 4] = [
    ("startup-taint", "startupTaints"),
    ("ignore-taint", "startupTaints"),
    ("status-taint", "statusTaints"),
    ("balancing-ignore-label", "balancingIgnoreLabels"),
];

/// The priority expander's patterns, if `object` is its ConfigMap.
pub(super) fn priorities(object: &Node, out: &mut Imported) -> Vec<(i32, Pattern)> {
    let table = match parse_str(object.text_at(&["data", "priorities"]).unwrap_or_default()) {
        Ok(table) => table,
        Err(error) => {
            out.errors.push(format!("data.priorities: {error}"));
            return Vec::new();
        }
    };
    if table.iter().any(|document| !matches!(document.value, Value::Map(_))) {
        out.errors.push("data.priorities must map each priority to a list of patterns".into());
    }
    let mut rules = Vec::new();
    for entry in table.iter().flat_map(Node::entries) {
        if !matches!(entry.node.value, Value::List(_)) {
            out.notes
                .push(format!("the priority {} is not carried: it must hold a list of patterns", entry.key));
        }
        for item in entry.node.items() {
            let pattern = if item.is_null() { None } else { item.text() };
            match rule(&entry.key, pattern) {
                Ok(rule) => rules.push(rule),
                Err(why) => {
                    out.notes.push(format!("an item of the priority {} is not carried: {why}", entry.key))
                }
            }
        }
    }
    rules
}

fn rule(priority: &str, pattern: Option<&str>) -> Result<(i32, Pattern), String> {
    let priority = priority.parse().map_err(|_| "it is not a whole number")?;
    Ok((priority, Pattern::parse(pattern.ok_or("it is not text")?)?))
}

/// Cluster Autoscaler's container, if `object` is its Deployment.
pub(super) fn container(object: &Node) -> Option<&Node> {
    if object.text_at(&["kind"]) != Some("Deployment") {
        return None;
    }
    let is_autoscaler = |container: &&Node| {
        ["image", "name"]
            .iter()
            .any(|key| container.text_at(&[key]).is_some_and(|text| text.contains("cluster-autoscaler")))
    };
    let containers = object.at(&["spec", "template", "spec", "containers"])?.items();
    containers.iter().find(is_autoscaler)
}

const SWITCHES: [&str; 6] = [
    "balance-similar-node-groups",
    "scale-down-enabled",
    "ignore-daemonsets-utilization",
    "skip-nodes-with-local-storage",
    "skip-nodes-with-system-pods",
    "skip-nodes-with-custom-controller-pods",
];

/// Flags that are carried, or passed on, in a way of their own.
const OTHERS: [&str; 6] = [
    "max-graceful-termination-sec",
    "cores-total",
    "memory-total",
    "expander",
    "nodes",
    "node-group-auto-discovery",
];

fn ours(table: &[(&str, &'static str)], flag: &str) -> Option<&'static str> {
    table.iter().find(|(theirs, _)| *theirs == flag).map(|(_, ours)| *ours)
}

/// Returns whether the Deployment is Cluster Autoscaler's. `priorities` are in falling order.
pub(super) fn convert(
    deployment: &Node,
    objects: &[&Node],
    priorities: &[(i32, Pattern)],
    out: &mut Imported,
) -> bool {
    let Some(container) = container(deployment) else { return false };
    let command = Command::of(container, objects);
    let unknown = |variable: &str| {
        format!("the value of {} is not in the input; write it in, or add its ConfigMap", quote(variable))
    };
    out.errors.extend(command.unknown_words().map(unknown));

    let mut conversion = Conversion { spec: json!({"scaleUp": {}}), priorities, lists_groups: false, out };
    for (flag, value) in command.flags() {
        let matters =
            ours(&FIELDS, &flag).or(ours(&LISTS, &flag)).is_some() || OTHERS.contains(&flag.as_str());
        match command.unknown_variable(value) {
            Some(variable) if matters => {
                conversion.out.errors.push(format!("--{flag}: {}", unknown(variable)))
            }
            _ => conversion.take(&flag, value),
        }
    }
    conversion.finish(objects);
    true
}

/// The Autoscaler so far.
struct Conversion<'a> {
    spec: Json,
    priorities: &'a [(i32, Pattern)],
    lists_groups: bool,
    out: &'a mut Imported,
}

impl Conversion<'_> {
    fn push(&mut self, list: &str, value: &str) {
        let mut items = self.spec["scaleUp"][list].as_array().cloned().unwrap_or_default();
        items.push(value.into());
        self.spec["scaleUp"][list] = items.into();
    }

    fn skip(&mut self, flag: &str, value: &str, why: &str) {
        self.out.notes.push(format!("--{flag}={value} is not carried: {why}"));
    }

    fn take(&mut self, flag: &str, value: &str) {
        if let Some(field) = ours(&FIELDS, flag) {
            return self.set_field(flag, field, value);
        }
        if let Some(list) = ours(&LISTS, flag) {
            for item in value.split(',') {
                self.push(list, item);
            }
            return;
        }
        match flag {
            "max-graceful-termination-sec" => {
                set(&mut self.spec, "drain.maxGracePeriod", format!("{value}s"))
            }
            "cores-total" => self.set_limit(flag, value, "limits.maxCpu", ""),
            "memory-total" => self.set_limit(flag, value, "limits.maxMemory", "Gi"),
            "expander" => self.add_expanders(flag, value),
            "nodes" => self.add_group(value),
            "node-group-auto-discovery" => {
                self.spec["dryRun"] = true.into();
                let why = "give it as it is to `slipway agent autoscaler`; the Autoscaler below is in dry run \
                           until you change that";
                self.skip(flag, value, why);
            }
            "scan-interval" | "namespace" | "leader-elect" => {
                self.skip(flag, value, "it is a flag of `slipway agent autoscaler`");
            }
            "cloud-provider" if value == "aws" => {}
            _ => self.skip(flag, value, "Slipway has no such setting"),
        }
    }

    fn set_field(&mut self, flag: &str, field: &str, value: &str) {
        match (flag, value) {
            ("max-nodes-total", "0") => {}
            (_, "1" | "t" | "T") if SWITCHES.contains(&flag) => set(&mut self.spec, field, true),
            (_, "0" | "f" | "F") if SWITCHES.contains(&flag) => set(&mut self.spec, field, false),
            ("max-total-unready-percentage", _) => match value.parse::<f64>() {
                // Rounding down stops removals sooner, never later.
                Ok(percent) if percent.fract() > 0.0 => {
                    let whole = percent.floor();
                    self.out.notes.push(format!("--{flag}={value} is rounded down to {whole}"));
                    set(&mut self.spec, field, whole.to_string());
                }
                _ => set(&mut self.spec, field, value),
            },
            _ => set(&mut self.spec, field, value),
        }
    }

    fn set_limit(&mut self, flag: &str, range: &str, field: &str, unit: &str) {
        let upper = range.split_once(':').map_or(range, |(_, upper)| upper);
        set(&mut self.spec, field, format!("{upper}{unit}"));
        if !range.starts_with("0:") {
            self.skip(flag, range, "only its upper bound is; use minSize for a lower one");
        }
    }

    fn add_expanders(&mut self, flag: &str, value: &str) {
        for name in value.split(',') {
            match name {
                "least-waste" | "most-pods" | "priority" => self.push("expanders", name),
                "price" => self.push("expanders", "lowest-cost"),
                _ => {
                    let why = format!("there is no {name} expander, so the lowest cost decides");
                    self.skip(flag, value, &why);
                }
            }
        }
    }

    fn add_group(&mut self, flag_value: &str) {
        match parse_nodes_flag(flag_value) {
            Ok(group) => {
                let rule = self.priorities.iter().find(|(_, pattern)| pattern.matches(&group.name));
                let mut spec = group.spec();
                spec["dryRun"] = true.into();
                spec["priority"] = rule.map(|(priority, _)| *priority).into();
                self.out.add(Kind::NodeGroup, &group.name(), &spec);
                self.lists_groups = true;
            }
            Err(why) => self.out.errors.push(format!("--nodes: {why}")),
        }
    }

    fn finish(mut self, objects: &[&Node]) {
        let expanders = self.spec["scaleUp"].get("expanders").and_then(Json::as_array);
        let has_table = objects.iter().any(|object| object.at(&["data", "priorities"]).is_some());
        if expanders.is_some_and(|names| names.contains(&"priority".into())) && !has_table {
            self.out.notes.push(
                "--expander=priority has no priorities, so all groups rank alike: add the ConfigMap \
                 cluster-autoscaler-priority-expander to the input"
                    .into(),
            );
        }
        let has_discovery = self.spec.get("dryRun").is_some();
        if (has_discovery || !self.lists_groups) && !self.priorities.is_empty() {
            let rule = |(priority, pattern): &(i32, Pattern)| json!({"namePattern": pattern.as_str(), "priority": priority});
            self.spec["groupRules"] = self.priorities.iter().map(rule).collect();
        }
        self.out.add(Kind::Autoscaler, AUTOSCALER_NAME, &self.spec);
    }
}
