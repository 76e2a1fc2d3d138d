//! The DaemonSet that a Canary stands for.

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::cluster::{Needs, NodeSelector, Pod, Resources};
use crate::fleet::taints::{UNPROVEN, daemon_tolerations};
use crate::schema::Labels;
use crate::spec::CanarySpec;
use crate::taint::Toleration;

/// Marks what Slipway made, and may therefore change or remove.
pub const OWNER_LABEL: &str = "app.kubernetes.io/managed-by";
pub const OWNER_VALUE: &str = "slipway";
pub const NAME_LABEL: &str = "slipway.dev/canary";
/// On a namespace that Slipway made for canaries. It is set once, at creation.
pub const MADE_LABEL: &str = "slipway.dev/canary-namespace";
/// On each pod, so that one from before a change of port is probed on its own.
pub const PORT_ANNOTATION: &str = "slipway.dev/port";
/// On a new Node until its first healthy verdict: the trace contexts that it was launched for.
pub const TRACE_ANNOTATION: &str = "slipway.dev/launched-for";
pub const SELECTOR_ANNOTATIONS: [&str; 2] =
    ["openshift.io/node-selector", "scheduler.alpha.kubernetes.io/node-selector"];

const REQUESTS: [(&str, &str); 2] = [("cpu", "5m"), ("memory", "16Mi")];

fn node_affinity(spec: &CanarySpec) -> Json {
    let mut expressions =
        vec![json!({"key": "eks.amazonaws.com/compute-type", "operator": "NotIn", "values": ["fargate"]})];
    if !spec.include_control_plane {
        let roles = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
        expressions.extend(roles.map(|key| json!({"key": key, "operator": "DoesNotExist"})));
    }
    json!({"nodeSelectorTerms": [{"matchExpressions": expressions}]})
}

fn tolerations(spec: &CanarySpec) -> Vec<Toleration> {
    spec.tolerations.0.iter().cloned().chain([Toleration::exists(UNPROVEN)]).collect()
}

fn namespace_selector(spec: &CanarySpec) -> impl Iterator<Item = (String, String)> {
    let pairs = spec.namespace_node_selector.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
}

fn full_selector(spec: &CanarySpec) -> Labels {
    spec.node_selector.0.clone().into_iter().chain(namespace_selector(spec)).collect()
}

/// What a canary pod asks of a node, once admission and the DaemonSet controller have added their parts.
pub fn needs(spec: &CanarySpec) -> Needs {
    Needs {
        requests: Resources { pods: 1, ..REQUESTS.into_iter().collect() },
        node_selector: full_selector(spec),
        node_affinity: NodeSelector::deserialize(node_affinity(spec)).ok(),
        tolerations: tolerations(spec).into_iter().chain(daemon_tolerations()).collect(),
        ..Needs::default()
    }
}

pub fn is_canary_pod(pod: &Pod, name: &str, spec: &CanarySpec) -> bool {
    *pod.namespace == *spec.namespace
        && pod.is_daemon()
        && pod.labels.get(NAME_LABEL).is_some_and(|label| label == name)
}

/// A pod keeps the selector that its namespace had when it was made, so only a new one can start.
pub fn is_stuck(pod: &Pod, spec: &CanarySpec) -> bool {
    pod.is_waiting() && pod.unschedulable && pod.needs.node_selector != full_selector(spec)
}

/// Every field here is kept as it is. So are those that are null, which must stay unset.
pub fn daemon_set(name: &str, spec: &CanarySpec, image: &str) -> Json {
    let labels = json!({NAME_LABEL: name, OWNER_LABEL: OWNER_VALUE});
    let targets = [("dns", &spec.targets.dns), ("tcp", &spec.targets.tcp), ("http", &spec.targets.http)];
    let mut args = vec![
        "probe".to_owned(),
        format!("--listen=[::]:{}", spec.port),
        format!("--timeout={}ms", spec.timeout.as_millis().max(1)),
    ];
    // The kubelet expands $(NAME) in arguments, and reads $$ as one dollar.
    args.extend(targets.iter().flat_map(|(flag, values)| {
        values.iter().map(move |value| format!("--{flag}={}", value.replace('$', "$$")))
    }));
    let tolerations = tolerations(spec).into_iter().map(|t| {
        json!({"key": t.key, "operator": t.operator, "value": t.value, "effect": t.effect, "tolerationSeconds": t.toleration_seconds})
    });
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}});
    let container = json!({
        "name": "probe",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": args,
        "env": [field("SLIPWAY_NODE_NAME", "spec.nodeName")],
        "ports": [{"name": "http", "containerPort": spec.port, "protocol": "TCP"}],
        "resources": {"requests": Labels::from(REQUESTS.map(|(k, v)| (k.to_owned(), v.to_owned()))), "limits": {"memory": "64Mi"}},
        "readinessProbe": {
            "httpGet": {"path": "/healthz", "port": "http", "scheme": "HTTP"},
            "periodSeconds": 5, "timeoutSeconds": 3, "successThreshold": 1, "failureThreshold": 3,
        },
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": spec.namespace, "labels": labels},
        "spec": {
            "selector": {"matchLabels": {NAME_LABEL: name}},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%", "maxSurge": 0}},
            "template": {
                "metadata": {"labels": labels, "annotations": {PORT_ANNOTATION: spec.port.to_string()}},
                "spec": {
                    "nodeSelector": full_selector(spec),
                    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": node_affinity(spec)}},
                    "tolerations": tolerations.collect::<Vec<_>>(),
                    "schedulerName": "default-scheduler",
                    "priorityClassName": spec.priority_class_name,
                    "imagePullSecrets": spec.image_pull_secrets.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
                    "automountServiceAccountToken": false,
                    "enableServiceLinks": false,
                    "terminationGracePeriodSeconds": 5,
                    "dnsPolicy": "ClusterFirst",
                    "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
                    "nodeName": null,
                    "hostNetwork": null,
                    "hostPID": null,
                    "hostIPC": null,
                    "initContainers": null,
                    "volumes": null,
                    "schedulingGates": null,
                    "topologySpreadConstraints": null,
                    "containers": [container],
                },
            },
        },
    })
}
