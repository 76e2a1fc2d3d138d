//! Short ways to write the objects that the demo and the tests use.

use serde_json::{Value as Json, json};

/// One of Slipway's objects. `spec` is YAML on one line.
pub fn spec(kind: &str, name: &str, spec: &str) -> String {
    format!("apiVersion: slipway.dev/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n")
}

/// `base` with `extra` laid over it, map by map.
pub fn merged(mut base: Json, extra: Json) -> Json {
    match extra {
        Json::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                base[&key] = merged(base[&key].take(), value);
            }
        }
        other => base = other,
    }
    base
}

pub fn namespace(name: &str, has_webhook: bool) -> Json {
    json!({"kind": "Namespace", "metadata": {"name": name, "labels": if has_webhook { json!({"slipway.dev/gate": "enabled"}) } else { json!({}) }}})
}

/// A pod template with the label `app`, running `APP:1`.
pub fn template(app: &str, cpu: &str, spec: Json) -> Json {
    let container = json!({"name": "main", "image": format!("{app}:1"), "resources": {"requests": {"cpu": cpu, "memory": "16Mi"}}});
    json!({"metadata": {"labels": {"app": app}}, "spec": merged(json!({"containers": [container]}), spec)})
}

pub fn pod(namespace: &str, app: &str, cpu: &str, spec: Json) -> Json {
    merged(
        template(app, cpu, spec),
        json!({"kind": "Pod", "metadata": {"name": app, "namespace": namespace}}),
    )
}

/// A Deployment, StatefulSet or DaemonSet.
pub fn workload(kind: &str, namespace: &str, app: &str, replicas: u32, template: Json) -> Json {
    json!({
        "kind": kind,
        "metadata": {"name": app, "namespace": namespace},
        "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": app}}, "template": template},
    })
}

pub fn deployment(namespace: &str, app: &str, replicas: u32, cpu: &str, spec: Json) -> Json {
    workload("Deployment", namespace, app, replicas, template(app, cpu, spec))
}

/// A ready Linux node.
pub fn node(name: &str, cpu: &str, labels: Json) -> Json {
    let resources = json!({"cpu": cpu, "memory": "14Gi", "pods": "110", "ephemeral-storage": "17Gi"});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": merged(json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}), labels)},
        "spec": {"taints": []},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now()}]},
    })
}

pub fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// A pod's or node's condition of this type, or null.
pub fn condition<'a>(object: &'a Json, kind: &str) -> &'a Json {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Json::Null)
}

pub fn name(object: &Json) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn has_taint(node: &Json, key: &str) -> bool {
    node["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == key)
}
