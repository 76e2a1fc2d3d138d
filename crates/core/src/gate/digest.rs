//! The digest that stands for a pod template under `revision: template`.
//!
//! A manifest and the object that Kubernetes makes of it must give the same digest, so defaults, empty
//! values and what controllers add are left out. Stored releases are found by it: any change here needs
//! a new prefix for revision ids.

use serde_json::{Value as Json, json};

use crate::quantity::Quantity;
use crate::text::digest;

/// Each key with the value that the API server fills in, or drops.
const DEFAULTS: &[(&str, &str)] = &[
    ("apiVersion", "v1"),
    ("defaultMode", "420"),
    ("divisor", "0"),
    ("dnsPolicy", "ClusterFirst"),
    ("expirationSeconds", "3600"),
    ("failureThreshold", "0"),
    ("failureThreshold", "3"),
    ("hostIPC", "false"),
    ("hostNetwork", "false"),
    ("hostPID", "false"),
    ("hostPort", "0"),
    ("initialDelaySeconds", "0"),
    ("periodSeconds", "0"),
    ("periodSeconds", "10"),
    ("protocol", "TCP"),
    ("readOnly", "false"),
    ("schedulerName", "default-scheduler"),
    ("scheme", "HTTP"),
    ("stdin", "false"),
    ("stdinOnce", "false"),
    ("successThreshold", "0"),
    ("successThreshold", "1"),
    ("terminationGracePeriodSeconds", "30"),
    ("terminationMessagePath", "/dev/termination-log"),
    ("terminationMessagePolicy", "File"),
    ("timeoutSeconds", "0"),
    ("timeoutSeconds", "1"),
    ("tty", "false"),
    ("volumeMode", "Filesystem"),
];

/// The same for keys that mean something else under another parent: parent, key and value.
const NESTED_DEFAULTS: &[(&str, &str, &str)] =
    &[("httpGet", "path", "/"), ("spec", "restartPolicy", "Always")];

/// Keys that differ between a manifest and its pods, or between restarts of the same thing.
const IGNORED: &[&str] = &[
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
    "controller-uid",
    "job-name",
    "kubectl.kubernetes.io/restartedAt",
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "slipway.dev/traceparent",
    "traceparent",
    // Their default depends on the first image that the workload had.
    "imagePullPolicy",
    "pullPolicy",
];

pub fn template_digest(template: &Json) -> String {
    let mut spec = template["spec"].clone();
    if let Some(fields) = spec.as_object_mut()
        && let Some(account) = fields.remove("serviceAccount")
    {
        fields.entry("serviceAccountName").or_insert(account);
    }
    let metadata = &template["metadata"];
    let whole = json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "spec": spec});
    let mut lines = Vec::new();
    flatten(&whole, "", "", "", &mut lines);
    lines.sort();
    digest(lines, 24)
}

/// Adds a line for each value that says something: its path, then its text.
fn flatten(value: &Json, path: &str, parent: &str, key: &str, lines: &mut Vec<String>) {
    let text = match value {
        Json::Object(fields) => {
            for (name, field) in fields.iter().filter(|(name, _)| !IGNORED.contains(&name.as_str())) {
                flatten(field, &format!("{path}{name:?}"), key, name, lines);
            }
            return;
        }
        Json::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten(item, &format!("{path}[{index}]"), key, "", lines);
            }
            return;
        }
        Json::Null => return,
        Json::String(text) => text.clone(),
        other => other.to_string(),
    };
    let is_default = DEFAULTS.contains(&(key, &text)) || NESTED_DEFAULTS.contains(&(parent, key, &text));
    if text.is_empty() || is_default {
        return;
    }
    let is_quantity =
        matches!(parent, "limits" | "requests" | "overhead") || matches!(key, "sizeLimit" | "divisor");
    match text.parse::<Quantity>() {
        Ok(quantity) if is_quantity => lines.push(format!("{path}={}m", quantity.millis())),
        _ => lines.push(format!("{path}={text}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_container(container: Json) -> String {
        template_digest(&json!({"spec": {"containers": [container]}}))
    }

    #[test]
    fn the_digest_of_a_template_is_fixed() {
        assert_eq!(with_container(json!({"name": "a", "image": "web:1"})), "09a71201b92a4c56d48aca67");
    }

    #[test]
    fn spelling_and_defaults_change_nothing() {
        let typed =
            json!({"name": "a", "ports": [{"containerPort": 80}], "resources": {"requests": {"cpu": 0.5}}});
        let stored = json!({
            "name": "a", "imagePullPolicy": "Always", "env": [], "securityContext": {},
            "ports": [{"containerPort": 80, "protocol": "TCP"}], "resources": {"requests": {"cpu": "500m"}},
        });
        assert_eq!(with_container(typed), with_container(stored));
    }

    #[test]
    fn every_change_of_meaning_changes_it() {
        let containers = [
            json!({}),
            json!({"args": ["a", "b"]}),
            json!({"args": ["b", "a"]}),
            json!({"args": ["", "b", "a"]}),
            json!({"command": ["a", "b"]}),
            json!({"env": [{"name": "A", "value": "1"}]}),
            json!({"env": [{"name": "A", "value": "1000m"}]}),
            json!({"restartPolicy": "Always"}),
            json!({"securityContext": {"allowPrivilegeEscalation": false}}),
        ];
        let digests: std::collections::BTreeSet<_> = containers.iter().cloned().map(with_container).collect();
        assert_eq!(digests.len(), containers.len());
    }
}
