//! Other tools' configuration, as Slipway's objects.

mod argo;
mod cluster_autoscaler;
mod command;
mod cron;
mod escalator;
mod karpenter;
mod keptn;
mod keptn_app;
mod keptn_script;
mod node_class;
mod sources;

pub use keptn::keptn_check_name;
pub(crate) use keptn::post_check_name;
pub use sources::{ListedGroup, parse_discovery, parse_nodes_flag, read_settings};

use serde_json::{Value as Json, json};

use crate::document::Node;
use crate::schema::describe;
use crate::spec::{DEFAULT_CLUSTER, Draft, Kind, Manifest, objects_of};

/// The `maxSize` of a group for which the other tool gives none. The Auto Scaling group's maximum still holds.
const UNBOUNDED: u32 = 10_000;

#[derive(Default)]
pub struct Imported {
    pub objects: Vec<Manifest>,
    /// Each setting that was not carried over, with the reason.
    pub notes: Vec<String>,
    /// What could not be converted at all.
    pub errors: Vec<String>,
}

/// How many messages there were before an object was converted. The later ones are about that object.
#[derive(Clone, Copy)]
struct MessageCounts {
    notes: usize,
    errors: usize,
}

impl Imported {
    fn add(&mut self, kind: Kind, name: &str, spec: &Json) {
        let shares_group = |other: &&Manifest| {
            kind == Kind::NodeGroup && other.json["autoScalingGroup"] == spec["autoScalingGroup"]
        };
        if let Some(other) = self.objects.iter().find(shares_group) {
            return self
                .errors
                .push(format!("{kind} {name} names the same Auto Scaling group as {}", other.key));
        }
        match Draft::from_parts(kind, &json!({"name": name}), spec.into(), DEFAULT_CLUSTER).finish() {
            Ok(manifest) if self.objects.iter().any(|other| other.key == manifest.key) => {
                self.errors.push(format!("{} is defined more than once", manifest.key))
            }
            Ok(manifest) => self.objects.push(manifest),
            Err(problems) => self.errors.push(format!("{kind} {name}: {}", describe(&problems))),
        }
    }

    fn message_counts(&self) -> MessageCounts {
        MessageCounts { notes: self.notes.len(), errors: self.errors.len() }
    }

    /// Puts the file and line before each note and error past the `known` counts.
    fn locate(&mut self, known: MessageCounts, file: &str, object: &Node) {
        for message in self.notes[known.notes..].iter_mut().chain(&mut self.errors[known.errors..]) {
            *message = match message.strip_prefix("line ") {
                Some(rest) => format!("{file}:{rest}"),
                None => format!("{file}:{}: {message}", object.line),
            };
        }
    }

    /// Imported groups start in dry run, so that two autoscalers never act on one group.
    fn add_group(&mut self, group: &ListedGroup) {
        let mut spec = group.spec();
        spec["dryRun"] = true.into();
        self.add(Kind::NodeGroup, &group.name(), &spec);
    }
}

/// Sets a field under a dotted path.
fn set(spec: &mut Json, path: &str, value: impl Into<Json>) {
    *path.split('.').fold(spec, |parent, key| &mut parent[key]) = value.into();
}

/// The values of Cluster Autoscaler's chart, alone, under a parent chart's key, or in Flux's or Argo CD's object.
fn is_helm_values(object: &Node) -> bool {
    const KEYS: [&str; 7] = [
        "autoDiscovery",
        "autoscalingGroups",
        "extraArgs",
        "expanderPriorities",
        "awsRegion",
        "cloudProvider",
        "cluster-autoscaler",
    ];
    match object.text_at(&["kind"]) {
        Some(kind) => kind == "HelmRelease" || object.at(&["spec", "source", "helm"]).is_some(),
        None => KEYS.iter().any(|key| object.get(key).is_some()),
    }
}

/// Escalator's file, if the object is a ConfigMap that holds it under any key.
fn embedded_escalator_file(object: &Node) -> Option<Node> {
    let texts = object.get("data")?.entries().iter().filter_map(|entry| entry.node.text());
    let mut files = texts.filter_map(|text| crate::document::parse_str(text).ok()?.pop());
    files.find(|file| file.get("node_groups").is_some())
}

/// Each document comes with the name of its file.
pub fn import(documents: &[(String, Node)]) -> Imported {
    let mut out = Imported::default();
    let (files, objects): (Vec<&String>, Vec<&Node>) = documents
        .iter()
        .flat_map(|(file, document)| objects_of(document).iter().map(move |object| (file, object)))
        .unzip();
    let mut priorities = Vec::new();
    for (file, object) in files.iter().zip(&objects) {
        let known = out.message_counts();
        priorities.extend(cluster_autoscaler::priorities(object, &mut out));
        out.locate(known, file, object);
    }
    priorities.sort_by_key(|(priority, _)| std::cmp::Reverse(*priority));
    let autoscaler = objects.iter().find_map(|object| cluster_autoscaler::container(object));
    let holds_variables = |object: &Node| {
        autoscaler
            .zip(object.text_at(&["metadata", "name"]))
            .is_some_and(|(it, name)| command::reads(it, name))
    };
    let mut for_node_pools = karpenter::Shared::default();
    for (file, object) in files.iter().zip(&objects) {
        let known = out.message_counts();
        let kind = object.text_at(&["kind"]).unwrap_or_default();
        match (kind, object.text_at(&["data", "settings"])) {
            _ if object.get("node_groups").is_some() => escalator::convert(object, &mut out),
            ("ConfigMap", Some(settings)) => match read_settings(settings) {
                Ok(groups) => {
                    for group in &groups {
                        out.add_group(group);
                    }
                }
                Err(why) => {
                    out.errors.push(format!("line {}: data.settings: {why}", object.line_of("data.settings")))
                }
            },
            ("ConfigMap", _) if object.at(&["data", "priorities"]).is_some() => {
                if autoscaler.is_none() {
                    let advice = "add Cluster Autoscaler's Deployment to the input";
                    out.notes.push(format!("line {}: the priorities are not carried: {advice}", object.line));
                }
            }
            ("ConfigMap", _) if holds_variables(object) => {}
            ("Deployment", _) if cluster_autoscaler::convert(object, &objects, &priorities, &mut out) => {}
            ("NodePool", _) => karpenter::convert(object, &objects, &mut for_node_pools, &mut out),
            ("EC2NodeClass", _) => node_class::list_settings(object, &mut out),
            (kind, _) if kind.starts_with("Keptn") && object.text_at(&["metadata", "name"]).is_none() => {
                out.errors.push(format!("a {kind} needs a name"))
            }
            ("KeptnTaskDefinition", _) => keptn::task(object, &objects, &mut out),
            ("KeptnEvaluationDefinition", _) => keptn::evaluation(object, &objects, &mut out),
            ("KeptnMetric" | "KeptnMetricsProvider" | "KeptnApp" | "KeptnAppContext", _) => {}
            ("AnalysisTemplate" | "ClusterAnalysisTemplate", _) => argo::convert(object, &mut out),
            _ if keptn_app::names_checks(object) => {}
            _ if is_helm_values(object) => out.notes.push(format!(
                "line {}: Helm values are not read; import what they render, as in \
                 `helm get manifest RELEASE | slipway import -f -`",
                object.line
            )),
            _ => match embedded_escalator_file(object) {
                Some(file) => escalator::convert(&file, &mut out),
                None => out.notes.push(format!(
                    "line {}: nothing is imported from {} {}",
                    object.line,
                    object.text_at(&["kind"]).unwrap_or("this document"),
                    object.text_at(&["metadata", "name"]).unwrap_or_default()
                )),
            },
        }
        out.locate(known, file, object);
    }
    // These build on the Checks of the definitions, wherever those stand in the input.
    for (file, object) in files.iter().zip(&objects) {
        let known = out.message_counts();
        match object.text_at(&["kind"]) {
            Some("KeptnApp" | "KeptnAppContext") => keptn_app::convert(object, &objects, &mut out),
            _ => keptn_app::add_twins(object, &mut out),
        }
        out.locate(known, file, object);
    }
    if let Some(at) = objects.iter().position(|object| object.text_at(&["kind"]) == Some("NodePool")) {
        let known = out.message_counts();
        karpenter::finish(for_node_pools, &mut out);
        out.locate(known, files[at], objects[at]);
    }
    out
}
