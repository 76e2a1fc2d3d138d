//! A Kubernetes pod template inside a spec.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::Value as Json;
use serde_path_to_error::Segment;

use super::scalars::{parse_bool, parse_text};
use super::{Field, Reader, Shape, slip_of};
use crate::document::{Node, Value};
use crate::names::{self, Verdict};
use crate::quantity::Quantity;
use crate::taint::TaintEffect;

/// Keys whose values are always text in a pod, however much they look like a number or a boolean.
const TEXT_KEYS: &[&str] = &[
    "annotations",
    "args",
    "command",
    "image",
    "key",
    "labels",
    "limits",
    "matchLabels",
    "name",
    "nodeSelector",
    "requests",
    "sizeLimit",
    "value",
    "values",
];

/// The Kubernetes types cannot list their fields, so a suggestion is one of these.
const USUAL_FIELDS: &str = "affinity annotations args command configMap configMapKeyRef containers emptyDir env envFrom image \
    imagePullPolicy imagePullSecrets initContainers key labels limits metadata mountPath name nodeSelector ports priorityClassName \
    requests resources restartPolicy secret secretKeyRef securityContext serviceAccountName spec tolerations value valueFrom \
    volumeMounts volumes workingDir";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodTemplate(pub Box<PodTemplateSpec>);

impl Field for PodTemplate {
    type Leaf = Self;

    fn shape() -> Shape {
        Shape::PodTemplate
    }

    fn read(node: Option<&Node>, at: &mut Reader) -> Self {
        let Some(node) = node else {
            at.problem("this field is required");
            return Self::default();
        };
        // A bad value is taken out and the rest read again, so that each is reported at its own path.
        let mut json = infer_json(node);
        let template = loop {
            match serde_path_to_error::deserialize::<_, PodTemplateSpec>(&json) {
                Ok(template) => break template,
                Err(error) => {
                    if !report_and_remove(&mut json, &Vec::from_iter(error.path()), error.inner(), at) {
                        return Self::default();
                    }
                }
            }
        };
        compare(node, "", &serde_json::to_value(&template).unwrap_or_default(), at);
        let containers = template.spec.iter().flat_map(|spec| &spec.containers).collect::<Vec<_>>();
        if containers.is_empty() || containers.iter().any(|c| c.name.is_empty() || c.image.is_none()) {
            at.key("spec", |at| {
                at.problem_at("containers", "give at least one container, each with a name and an image")
            });
        }
        PodTemplate(Box::new(template))
    }

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&Self) -> Verdict) {
        at.verdict(rule(self));
    }
}

/// Returns whether a field could be removed, so that reading can go on.
fn report_and_remove(json: &mut Json, path: &[&Segment], error: &serde_json::Error, at: &mut Reader) -> bool {
    match path {
        [Segment::Seq { index }, rest @ ..] => json
            .get_mut(index)
            .is_some_and(|item| at.item(*index, |at| report_and_remove(item, rest, error, at))),
        [Segment::Map { key }, rest @ ..] if json.get(key).is_some() => {
            let is_mended = at.key(key, |at| report_and_remove(&mut json[key], rest, error, at));
            at.problems.len() < super::MAX_PROBLEMS
                && (is_mended || json.as_object_mut().and_then(|fields| fields.remove(key)).is_some())
        }
        _ => {
            at.problem(crate::text::shorten(&error.to_string(), 200));
            false
        }
    }
}

/// Reports what the Kubernetes types dropped on the way, which is unknown, and what they let through unchecked.
fn compare(node: &Node, key: &str, kept: &Json, at: &mut Reader) {
    match &node.value {
        Value::Scalar { text, .. } => at.verdict(match key {
            "effect" if !text.is_empty() => text.parse::<TaintEffect>().map(drop),
            "cpu" | "memory" => text.parse::<Quantity>().map(drop),
            _ => parse_text(text).map(drop),
        }),
        Value::List(items) => {
            for (index, item) in items.iter().enumerate() {
                at.item(index, |at| compare(item, key, &kept[index], at));
            }
        }
        Value::Map(_) => {
            if key == "env"
                && node.get("value").is_some()
                && node.text_at(&["name"]).is_some_and(names::is_credential)
            {
                at.problem_at("value", "specs are stored and shown in the clear; use valueFrom.secretKeyRef");
            }
            let holds_labels = matches!(key, "labels" | "annotations" | "nodeSelector" | "matchLabels");
            for entry in at.entries(Some(node)).iter().filter(|entry| !entry.node.is_null()) {
                at.key(&entry.key, |at| match kept.get(&entry.key) {
                    Some(kept) => {
                        at.verdict(parse_text(&entry.key).map(drop));
                        compare(&entry.node, if holds_labels { "" } else { &entry.key }, kept, at);
                    }
                    None => at.problem(unknown_field(&entry.key)),
                });
            }
        }
    }
}

fn unknown_field(typed: &str) -> String {
    match slip_of(typed, USUAL_FIELDS.split(' ')) {
        Some(name) if name == typed => {
            "unknown field; a pod has one of this name, but not at this level".to_owned()
        }
        Some(name) => format!("unknown field; did you mean \"{name}\"?"),
        None => "unknown field".to_owned(),
    }
}

/// Part of a Kubernetes object as JSON, with scalars typed as a pod would have them.
pub fn infer_json(node: &Node) -> Json {
    infer(node, false)
}

fn infer(node: &Node, is_text: bool) -> Json {
    match &node.value {
        Value::List(items) => items.iter().map(|item| infer(item, is_text)).collect(),
        Value::Map(entries) => {
            let entries = entries.iter().filter(|entry| is_text || !entry.node.is_null());
            entries
                .map(|e| (e.key.clone(), infer(&e.node, is_text || TEXT_KEYS.contains(&e.key.as_str()))))
                .collect()
        }
        Value::Scalar { text, quoted } if *quoted || is_text => text.as_str().into(),
        Value::Scalar { text, .. } => {
            // File modes are written in octal.
            let octal = text
                .strip_prefix("0o")
                .or_else(|| text.strip_prefix('0'))
                .filter(|digits| !digits.starts_with(['+', '-']))
                .and_then(|o| i64::from_str_radix(o, 8).ok());
            match (parse_bool(text), octal.or_else(|| text.parse().ok())) {
                (Ok(flag), _) => flag.into(),
                (_, Some(number)) => number.into(),
                _ => text.as_str().into(),
            }
        }
    }
}
