//! The Helm charts, and what the sandbox takes from the agents' one.

use std::sync::OnceLock;

use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::host::{Host, tool};
use crate::kubernetes::Kubernetes;
use crate::objects::{merged, name, namespace, pod};
use crate::server::{Output, run};

pub const CHARTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts");
/// The least that the agents' chart must be told.
pub const AGENT_VALUES: &str =
    "server.url=https://127.0.0.1:7447,server.tokenSecret=agent-token,server.caSecret=server-ca";

/// `helm VERB RELEASE CHART`, against the host's cluster if it has one.
pub fn helm(host: &Host, verb: &str, chart: &str, flags: &str) -> Output {
    let mut command = host.command(tool("helm"));
    command.env("KUBECONFIG", host.path("kubeconfig")).arg(verb);
    // `lint` takes no release, and `uninstall` no chart.
    if verb != "lint" {
        command.arg(chart);
    }
    if verb != "uninstall" {
        command.arg(format!("{CHARTS}/{chart}"));
    }
    run(command.args(flags.split_whitespace()), b"")
}

#[track_caller]
pub fn render(host: &Host, chart: &str, flags: &str) -> Vec<Json> {
    let all: Vec<Json> = serde_saphyr::from_multiple(&helm(host, "template", chart, flags).ok()).unwrap();
    all.into_iter().filter(Json::is_object).collect()
}

#[track_caller]
pub fn find<'o>(objects: &'o [Json], kind: &str, called: &str) -> &'o Json {
    objects
        .iter()
        .find(|object| object["kind"] == kind && name(object) == called)
        .unwrap_or_else(|| panic!("there is no {kind} {called}"))
}

/// The agents' chart as the sandbox uses it.
pub(crate) fn agents(host: &Host) -> &'static [Json] {
    static RENDERED: OnceLock<Vec<Json>> = OnceLock::new();
    let flags = format!(
        "--namespace kube-system --kube-version 1.34.3 --set {AGENT_VALUES},scheduler.checkSecrets={{api}}"
    );
    RENDERED.get_or_init(|| render(host, "slipway-agents", &flags))
}

/// The two Secrets that [`AGENT_VALUES`] names.
pub fn create_agent_secrets(kubernetes: &Kubernetes, namespace: &str, token: &str, ca: &str) {
    for (name, data) in [("agent-token", json!({"token": token})), ("server-ca", json!({"ca.crt": ca}))] {
        kubernetes.create(
            json!({"kind": "Secret", "metadata": {"name": name, "namespace": namespace}, "stringData": data}),
        );
    }
}

/// The permit scheduler shares the agent's account, and its roles would hide a verb that the agent's own lack.
fn is_for_permit_scheduler(object: &Json) -> bool {
    object["kind"] == "ClusterRoleBinding" && name(object).starts_with("slipway-kube-scheduler")
}

/// Creates the chart's accounts, roles, policy and files. Its pods are run as processes instead.
pub(crate) fn install_without_pods(host: &Host, kubernetes: &Kubernetes) {
    let left_out = ["Deployment", "Service", "PodDisruptionBudget", "MutatingWebhookConfiguration"];
    let is_wanted = |object: &&Json| {
        !is_for_permit_scheduler(object) && left_out.iter().all(|kind| object["kind"] != *kind)
    };
    kubernetes.for_each(agents(host).iter().filter(is_wanted), async |api, object| {
        api.create(object.clone()).await
    });
    for kind in ["scheduler", "autoscaler", "canary"] {
        await_roles(kubernetes, "kube-system", kind);
    }
}

pub(crate) fn allow_permit_scheduler(host: &Host, kubernetes: &Kubernetes) {
    for object in agents(host).iter().filter(|object| is_for_permit_scheduler(object)) {
        kubernetes.create(object.clone());
    }
    let asked = [
        json!({"verb": "watch", "resource": "services"}),
        json!({"verb": "update", "resource": "persistentvolumes"}),
    ];
    for attributes in asked {
        await_allowed(kubernetes, "kube-system", "scheduler", attributes);
    }
}

pub fn await_roles(kubernetes: &Kubernetes, namespace: &str, kind: &str) {
    let asked = [
        json!({"verb": "watch", "resource": "pods"}),
        json!({"verb": "watch", "resource": "namespaces"}),
        json!({"verb": "update", "resource": "configmaps", "namespace": namespace}),
    ];
    for attributes in asked {
        await_allowed(kubernetes, namespace, kind, attributes);
    }
}

/// The API server learns of new roles a moment after they are made.
fn await_allowed(kubernetes: &Kubernetes, namespace: &str, kind: &str, attributes: Json) {
    let spec = json!({"user": format!("system:serviceaccount:{namespace}:slipway-{kind}"), "resourceAttributes": attributes});
    let review =
        json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
    crate::until(&format!("the chart allows {spec}"), || {
        let answer = kubernetes.call(
            Method::POST,
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            Some(&review),
        );
        answer.is_ok_and(|answer| answer["status"]["allowed"] == true)
    });
}

/// The spec of a Service that leads to this machine. The API server still checks the certificate for the Service's name.
pub fn on_loopback() -> Json {
    json!({"type": "ExternalName", "externalName": "127.0.0.1"})
}

/// Waits until the API server calls the webhook, for the namespace `webhook-test`, which this makes.
pub fn await_webhook(kubernetes: &Kubernetes) {
    kubernetes.create(namespace("webhook-test", true));
    let names_a_check =
        json!({"apiVersion": "v1", "metadata": {"annotations": {"slipway.dev/checks": "none"}}});
    let trial = merged(pod("webhook-test", "trial", "1m", json!({})), names_a_check);
    let admit =
        || kubernetes.call(Method::POST, "/api/v1/namespaces/webhook-test/pods?dryRun=All", Some(&trial));
    let is_gated = |admitted: &Result<Json, String>| {
        admitted.as_ref().is_ok_and(|pod| pod["spec"]["schedulingGates"].is_array())
    };
    crate::eventually("the webhook is called", admit, is_gated).unwrap();
}
