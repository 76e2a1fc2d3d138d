//! Karpenter's NodePools.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::{Imported, UNBOUNDED, cron, node_class, set};
use crate::cluster::ZONE_LABEL;
use crate::document::Node;
use crate::names::slug;
use crate::offering::labels::{self, ARCHITECTURE, CAPACITY_TYPE};
use crate::spec::{AUTOSCALER_NAME, Kind};
use crate::text::{list, quote};
use crate::time::parse_duration;

const POOL_LABEL: &str = "karpenter.sh/nodepool";
const DEFAULT_EXPIRY: &str = "720h";
/// A utilisation threshold that only an empty node is below. At 0 not even that one would go.
const ONLY_EMPTY: f64 = 0.0001;

/// What the NodePools need of the one Autoscaler.
#[derive(Default)]
pub(super) struct Shared {
    startup_taints: BTreeSet<String>,
    has_weights: bool,
    /// Where the last of them begins.
    line: usize,
}

struct Pool<'a> {
    name: &'a str,
    spec: Json,
    out: &'a mut Imported,
}

pub(super) fn convert(object: &Node, objects: &[&Node], shared: &mut Shared, out: &mut Imported) {
    let Some(name) = object.text_at(&["metadata", "name"]).filter(|name| !name.is_empty()) else {
        return out.errors.push("a NodePool needs a name".to_owned());
    };
    let spec = json!({
        "autoScalingGroup": name,
        "maxSize": UNBOUNDED,
        "dryRun": true,
        "fleet": {},
        "template": {"labels": {POOL_LABEL: name}},
        "scaleDown": {"unneededTime": "0s"},
        "disruption": {"consolidate": true, "replaceOutdated": true, "maxNodeAge": DEFAULT_EXPIRY},
    });
    shared.line = object.line;
    let mut pool = Pool { name, spec, out };
    for (key, node) in pool.fields(object.get("spec"), "spec") {
        match key {
            "template" => pool.template(node, shared),
            "limits" => pool.limits(node),
            "disruption" => pool.disruption(node),
            "weight" => {
                pool.carry(node, "priority");
                shared.has_weights = true;
            }
            "replicas" => {
                pool.carry(node, "minSize");
                pool.note(
                    node,
                    "replicas",
                    "is carried as minSize; unlike Karpenter's, the group also grows for pods",
                );
            }
            _ => pool.skip(node, key, "Slipway has no such setting"),
        }
    }
    if pool.spec["fleet"]["markets"].is_null() {
        let remark =
            "allows any capacity type, and is carried as on-demand; add spot to fleet.markets if you want it";
        pool.out.notes.push(format!("line {}: the NodePool {name} {remark}", object.line));
    }
    let Pool { mut spec, out, .. } = pool;
    node_class::describe(object, objects, &mut spec, out);
    out.add(Kind::NodeGroup, &slug(name), &spec);
}

/// Adds to the Autoscaler of the input, or makes one if the NodePools need it.
pub(super) fn finish(shared: Shared, out: &mut Imported) {
    if shared.startup_taints.is_empty() && !shared.has_weights {
        return;
    }
    let known = out.objects.iter().position(|object| object.key.kind == Kind::Autoscaler);
    if known.is_none() {
        let advice = "if the cluster has an Autoscaler, add its settings to this one, which would replace it";
        out.notes
            .push(format!("line {}: weights and startupTaints need an Autoscaler; {advice}", shared.line));
    }
    let mut spec = known.map_or_else(|| json!({}), |at| out.objects.remove(at).json);
    let listed = |list: &Json| list.as_array().cloned().unwrap_or_default();
    if !shared.startup_taints.is_empty() {
        let mut taints = listed(&spec["scaleUp"]["startupTaints"]);
        taints.extend(shared.startup_taints.into_iter().map(Json::from));
        set(&mut spec, "scaleUp.startupTaints", taints);
    }
    let mut expanders = listed(&spec["scaleUp"]["expanders"]);
    if shared.has_weights && !expanders.contains(&"priority".into()) {
        expanders.insert(0, "priority".into());
        set(&mut spec, "scaleUp.expanders", expanders);
    }
    out.add(Kind::Autoscaler, AUTOSCALER_NAME, &spec);
}

/// EKS Auto Mode has Karpenter's labels under another prefix.
fn usual_name(key: &str) -> String {
    match key.strip_prefix("eks.amazonaws.com/instance-") {
        Some(rest) => format!("{}{rest}", labels::INSTANCE_PREFIX),
        None if key == "failure-domain.beta.kubernetes.io/zone" => ZONE_LABEL.to_owned(),
        None => key.to_owned(),
    }
}

/// Whatever is not a single value is left for the reader of specs to refuse.
fn value(node: &Node) -> Json {
    node.text().map_or_else(|| json!([]), Json::from)
}

impl Pool<'_> {
    fn note(&mut self, node: &Node, field: &str, remark: &str) {
        self.out.notes.push(format!("line {}: {field} of {} {remark}", node.line, self.name));
    }

    fn skip(&mut self, node: &Node, field: &str, why: &str) {
        self.note(node, field, &format!("is not carried: {why}"));
    }

    fn refuse(&mut self, node: &Node, field: &str, why: &str) {
        self.out.errors.push(format!("line {}: {field} of {}: {why}", node.line, self.name));
    }

    fn carry(&mut self, node: &Node, path: &str) {
        set(&mut self.spec, path, value(node));
    }

    /// The entries of a map that have a value. Anything but a map, and a repeated key, is refused.
    fn fields<'n>(&mut self, node: Option<&'n Node>, field: &str) -> Vec<(&'n str, &'n Node)> {
        let Some(node) = node.filter(|node| !node.is_null()) else { return Vec::new() };
        if node.text().is_some() || !node.items().is_empty() {
            self.refuse(node, field, "it must be a map");
        }
        let (mut seen, mut fields) = (BTreeSet::new(), Vec::new());
        for entry in node.entries() {
            if !seen.insert(&entry.key) {
                self.refuse(&entry.node, &entry.key, "it is given more than once");
            } else if !entry.node.is_null() {
                fields.push((entry.key.as_str(), &entry.node));
            }
        }
        fields
    }

    fn items<'n>(&mut self, node: Option<&'n Node>, field: &str) -> &'n [Node] {
        let Some(node) = node.filter(|node| !node.is_null()) else { return &[] };
        if node.text().is_some() || !node.entries().is_empty() {
            self.refuse(node, field, "it must be a list");
        }
        node.items()
    }

    fn template(&mut self, template: &Node, shared: &mut Shared) {
        for (key, label) in self.fields(template.at(&["metadata", "labels"]), "labels") {
            self.require(label, key, "In", vec![value(label)]);
        }
        if let Some(annotations) =
            template.at(&["metadata", "annotations"]).filter(|it| !it.entries().is_empty())
        {
            self.skip(annotations, "annotations", "Slipway sets none on nodes");
        }
        for (key, node) in self.fields(template.get("spec"), "template.spec") {
            match key {
                "requirements" => {
                    for requirement in self.items(Some(node), key) {
                        self.requirement(requirement);
                    }
                }
                "taints" => {
                    let taint = |taint: &Node| {
                        let given = ["key", "value", "effect"]
                            .into_iter()
                            .filter_map(|key| Some((key, taint.get(key)?)));
                        given.map(|(key, node)| (key, value(node))).collect::<Json>()
                    };
                    self.spec["template"]["taints"] = self.items(Some(node), key).iter().map(taint).collect();
                }
                "startupTaints" => {
                    let keys = self.items(Some(node), key).iter().map(|taint| taint.text_at(&["key"]));
                    shared.startup_taints.extend(keys.map(|key| key.unwrap_or_default().to_owned()));
                }
                "expireAfter" => self.expiry(node),
                "nodeClassRef" => {}
                "terminationGracePeriod" => {
                    self.skip(node, key, "Slipway never ends a node under a protected pod")
                }
                "kubelet" => self.skip(node, key, "put these settings in the launch template's user data"),
                _ => self.skip(node, key, "Slipway has no such setting"),
            }
        }
    }

    fn requirement(&mut self, node: &Node) {
        let (key, operator) = (node.text_at(&["key"]), node.text_at(&["operator"]));
        let (Some(key), Some(operator)) = (key, operator) else {
            return self.refuse(node, "a requirement", "it needs a key and an operator");
        };
        let values: Vec<Json> = self.items(node.get("values"), "values").iter().map(value).collect();
        if let Some(least) = node.get("minValues") {
            self.skip(least, "minValues", "every Spot launch names up to 16 types that would do");
        }
        let shifted = |by: i64| {
            Some(vec![values.first()?.as_str()?.parse::<i64>().ok()?.checked_add(by)?.to_string().into()])
        };
        match (operator, shifted(-1), shifted(1)) {
            // A label's value cannot be negative, and any number is at least 0.
            ("Gte", Some(less), _) if less == ["-1"] && values.len() == 1 => {
                self.require(node, key, "Exists", Vec::new())
            }
            ("Gte", Some(less), _) if values.len() == 1 => self.require(node, key, "Gt", less),
            ("Lte", _, Some(more)) if values.len() == 1 => self.require(node, key, "Lt", more),
            ("Gte" | "Lte", ..) => self.refuse(node, key, &format!("{operator} needs one whole number")),
            _ => self.require(node, key, operator, values),
        }
    }

    fn require(&mut self, node: &Node, key: &str, operator: &str, values: Vec<Json>) {
        let key = &*usual_name(key);
        if key == CAPACITY_TYPE {
            return self.markets(node, operator, &values);
        }
        if !labels::requirable().any(|known| known == key) {
            return match &values[..] {
                [only] if operator == "In" && !key.starts_with("karpenter.k8s.aws/") => {
                    self.spec["template"]["labels"][key] = only.clone();
                }
                _ => self.skip(
                    node,
                    &quote(key),
                    "a fleet chooses only type, zone and market; make a group for each value",
                ),
            };
        }
        if key == ARCHITECTURE && operator == "In" && values.len() > 1 {
            self.note(
                node,
                key,
                "allows several, and a group has only that of its image; make a group for each",
            );
        }
        let mut requirements = self.spec["fleet"]["requirements"].as_array().cloned().unwrap_or_default();
        requirements.push(json!({"key": key, "operator": operator, "values": values}));
        self.spec["fleet"]["requirements"] = requirements.into();
    }

    fn markets(&mut self, node: &Node, operator: &str, values: &[Json]) {
        const KNOWN: [&str; 3] = ["spot", "on-demand", "reserved"];
        let is_listed = |market: &str| values.iter().any(|value| value == market);
        if !matches!(operator, "In" | "NotIn" | "Exists")
            || values.iter().any(|value| KNOWN.iter().all(|known| value != known))
        {
            return self.refuse(node, CAPACITY_TYPE, &format!("write In or NotIn, with {}", list(&KNOWN, 3)));
        }
        let mut markets = vec!["spot", "on-demand"];
        markets.retain(|market| is_listed(market) == (operator == "In"));
        if operator == "In" && is_listed("reserved") {
            self.skip(
                node,
                "the capacity type reserved",
                "on-demand launches use open reservations by themselves",
            );
            if markets.is_empty() {
                markets.push("on-demand");
            }
        }
        if let Some(earlier) = self.spec["fleet"]["markets"].as_array() {
            markets.retain(|market| earlier.iter().any(|listed| listed == market));
        }
        if markets.is_empty() {
            self.refuse(node, CAPACITY_TYPE, "it allows neither spot nor on-demand");
        }
        self.spec["fleet"]["markets"] = markets.into();
    }

    fn expiry(&mut self, node: &Node) {
        match (node.text(), self.spec["disruption"].as_object_mut()) {
            (Some("Never"), Some(disruption)) => {
                disruption.remove("maxNodeAge");
            }
            _ => self.carry(node, "disruption.maxNodeAge"),
        }
    }

    fn limits(&mut self, limits: &Node) {
        for (key, node) in self.fields(Some(limits), "limits") {
            match key {
                "cpu" => self.carry(node, "fleet.maxCpu"),
                "memory" => self.carry(node, "fleet.maxMemory"),
                "nodes" => self.carry(node, "maxSize"),
                _ => self.skip(
                    node,
                    &format!("the limit on {}", quote(key)),
                    "lower maxSize or fleet.maxCpu instead",
                ),
            }
        }
    }

    fn disruption(&mut self, disruption: &Node) {
        for (key, node) in self.fields(Some(disruption), "disruption") {
            match (key, node.text()) {
                (
                    "consolidationPolicy",
                    Some("WhenEmptyOrUnderutilized" | "WhenUnderutilized" | "Balanced"),
                ) => {}
                ("consolidationPolicy", Some("WhenEmpty")) => {
                    set(&mut self.spec, "disruption.consolidate", false);
                    set(&mut self.spec, "scaleDown.utilizationThreshold", ONLY_EMPTY);
                    set(&mut self.spec, "scaleDown.gpuUtilizationThreshold", ONLY_EMPTY);
                }
                ("consolidationPolicy", _) => {
                    self.refuse(node, key, "write WhenEmpty or WhenEmptyOrUnderutilized")
                }
                ("consolidateAfter", Some("Never")) => set(&mut self.spec, "scaleDown.enabled", false),
                ("consolidateAfter", _) => self.carry(node, "scaleDown.unneededTime"),
                ("expireAfter", _) => self.expiry(node),
                ("budgets", _) => {
                    let budgets = self.items(Some(node), key).iter().map(|budget| self.budget(budget));
                    self.spec["disruption"]["budgets"] = budgets.collect::<Vec<_>>().into();
                }
                _ => self.skip(node, key, "Slipway has no such setting"),
            }
        }
    }

    fn budget(&mut self, node: &Node) -> Json {
        let mut budget = json!({"nodes": "10%"});
        for (key, field) in self.fields(Some(node), "a budget") {
            match key {
                "nodes" => budget["nodes"] = value(field),
                "reasons" => {
                    let cause = |reason: &Node| match reason.text() {
                        Some("Underutilized") => "Consolidation".into(),
                        Some("Drifted") => "Outdated".into(),
                        _ => value(reason),
                    };
                    budget["causes"] = self.items(Some(field), key).iter().map(cause).collect();
                }
                "schedule" | "duration" => {}
                _ => self.skip(field, key, "a budget has no such setting"),
            }
        }
        let given = |key: &str| node.get(key).map(Node::text);
        match (given("schedule"), given("duration")) {
            (None, None) => {}
            (Some(Some(schedule)), Some(Some(duration))) => {
                match parse_duration(duration).and_then(|duration| cron::weekly_hours(schedule, duration)) {
                    Ok(hours) => budget["during"] = json!({"allow": hours}),
                    Err(why) => self.skip(
                        node,
                        "the schedule of a budget",
                        &format!("{why}; the budget now always applies"),
                    ),
                }
            }
            _ => self.refuse(node, "a budget", "schedule and duration go together, each a single value"),
        }
        budget
    }
}
