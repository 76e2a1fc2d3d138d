//! What to say of a field that is not known. A wrong guess costs more than none, so only a likely one is made.

use super::{FieldShape, Shape};
use crate::text::{list, shorten};

/// Other tools' names for Slipway's fields.
const SYNONYMS: [(&str, &str); 5] = [
    ("expireAfter", "maxNodeAge"),
    ("consolidateAfter", "unneededTime"),
    ("consolidationPolicy", "consolidate"),
    ("schedule", "during"),
    ("reasons", "causes"),
];

/// The candidate from which `typed` differs by a slip: case, separators, or about one letter in five.
pub(crate) fn slip_of<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| shorten(name, 100).to_lowercase().replace(['_', '-'], "");
    let typed = plain(typed);
    let distances = candidates.into_iter().map(|name| (strsim::osa_distance(&typed, &plain(name)), name));
    let (distance, nearest) = distances.min_by_key(|(distance, _)| *distance)?;
    (distance <= ((typed.len() + 2) / 5).min(2)).then_some(nearest)
}

/// `nested` describes the fields `known`, where it is at hand.
pub(super) fn on_unknown_field(typed: &str, known: &[&str], nested: &[FieldShape]) -> String {
    let synonym = SYNONYMS.iter().find(|(theirs, _)| *theirs == typed).map(|(_, ours)| *ours);
    let mut paths = Vec::new();
    find(synonym.unwrap_or(typed), "", nested, &mut paths);
    match (slip_of(typed, known.iter().copied()), paths.as_slice()) {
        (Some(name), _) => format!("unknown field; did you mean \"{name}\"?"),
        (None, []) if typed == "namespace" && known.contains(&"cluster") && known.contains(&"labels") => {
            "unknown field; an object belongs to a cluster, and not to a namespace".to_owned()
        }
        (None, []) if known.is_empty() => "unknown field".to_owned(),
        (None, []) => format!("unknown field; the fields here are {}", list(known, 20)),
        (None, [path]) => format!("unknown field; did you mean \"{path}\"?"),
        (None, paths) => format!("unknown field; did you mean one of {}?", list(paths, 4)),
    }
}

/// Adds the path of each field of this name, however deep it lies.
fn find(name: &str, prefix: &str, fields: &[FieldShape], paths: &mut Vec<String>) {
    for field in fields {
        let path = format!("{prefix}{}", field.name);
        if field.name == name {
            paths.push(path.clone());
        }
        find(name, &format!("{path}."), field.shape.fields(), paths);
    }
}

impl Shape {
    /// The fields of a record, or of the records that it holds.
    pub(super) fn fields(&self) -> &[FieldShape] {
        match self {
            Shape::Record(fields) => fields,
            Shape::Optional(shape) | Shape::Given(shape) | Shape::List(shape) | Shape::Map(shape) => {
                shape.fields()
            }
            Shape::Text(_)
            | Shape::Integer
            | Shape::Number
            | Shape::Bool
            | Shape::Choice(_)
            | Shape::PodTemplate => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::document::parse_str;
    use crate::spec::Draft;

    fn advice(kind: &str, metadata: &str, spec: &str) -> String {
        let yaml = format!(
            "{{apiVersion: slipway.dev/v1, kind: {kind}, metadata: {{name: default, {metadata}}}, spec: {{{spec}}}}}"
        );
        let problems = Draft::read(&parse_str(&yaml).unwrap()[0], "default").problems;
        problems
            .iter()
            .find_map(|problem| problem.message.strip_prefix("unknown field; "))
            .unwrap()
            .to_owned()
    }

    #[test]
    fn a_slip_a_wrong_level_and_another_tools_name_lead_to_the_field() {
        for (kind, spec, expected) in [
            ("Gate", "namespace: [a]", "namespaces"),
            ("Gate", "post_checks: [a]", "postChecks"),
            ("Gate", "mdoe: audit", "mode"),
            ("Gate", "matchLabels: {}, ", "selector.matchLabels, namespaceSelector.matchLabels"),
            ("Check", "approvers: [a]", "external.approvers"),
            ("Autoscaler", "disruption: {expireAfter: 1h}", "\"maxNodeAge"),
            ("Autoscaler", "consolidateAfter: 1h", "scaleDown.unneededTime"),
        ] {
            let advice = advice(kind, "", spec);
            assert!(advice.starts_with("did you mean") && advice.contains(expected), "{spec}: {advice}");
        }
    }

    #[test]
    fn no_field_is_suggested_for_its_mere_likeness() {
        assert_eq!(
            advice("Gate", "namespace: a", ""),
            "an object belongs to a cluster, and not to a namespace"
        );
        for (kind, spec) in [("NodeGroup", "maxPods: 3"), ("Gate", "model-name: a"), ("Check", "time: 1s")] {
            assert!(advice(kind, "", spec).starts_with("the fields here are "), "{spec}");
        }
    }
}
