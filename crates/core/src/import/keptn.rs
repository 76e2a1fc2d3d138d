//! Keptn's task and evaluation definitions.

use serde_json::{Value as Json, json};

use super::{Imported, keptn_script};
use crate::document::Node;
use crate::gate::job_template::keep_shell_variables;
use crate::names::slug;
use crate::schema::{Reader, describe, infer_json};
use crate::spec::Kind;

/// Keptn looks here for a definition that a workload's own namespace lacks.
pub(super) const SHARED_NAMESPACE: &str = "keptn-system";

/// The Check for a definition in a namespace. A namespace holds no dot, so no two share a name.
pub fn keptn_check_name(namespace: &str, name: &str) -> String {
    slug(&if namespace == SHARED_NAMESPACE { name.to_owned() } else { format!("{namespace}.{name}") })
}

/// The twin of a Check that runs both before and after a release.
pub(crate) fn post_check_name(check: &str) -> String {
    slug(&format!("{check}.post"))
}

/// An object of this kind and name, from the first of the namespaces that has one.
pub(super) fn find<'o>(
    objects: &[&'o Node],
    kind: &str,
    namespaces: [&str; 2],
    name: &str,
) -> Option<&'o Node> {
    namespaces.iter().find_map(|namespace| {
        let is_it =
            |object: &&Node| object.text_at(&["kind"]) == Some(kind) && place(object) == (*namespace, name);
        objects.iter().copied().find(is_it)
    })
}

pub(super) fn place(object: &Node) -> (&str, &str) {
    (
        object.text_at(&["metadata", "namespace"]).unwrap_or("default"),
        object.text_at(&["metadata", "name"]).unwrap_or_default(),
    )
}

/// The default stands in only for a value that is absent. A bad one is kept, to be refused.
fn setting(object: &Node, key: &str, default: &str) -> Json {
    let given = |node: &Node| node.text().map_or_else(|| infer_json(node), Json::from);
    object.at(&["spec", key]).map_or(default.into(), given)
}

pub(super) fn task(task: &Node, objects: &[&Node], out: &mut Imported) {
    let (namespace, name) = place(task);
    let pod = match task.at(&["spec", "container"]) {
        Some(container) => Ok(container_pod(container)),
        None => keptn_script::pod(task, objects, &mut out.notes),
    };
    let mut pod = match pod {
        Ok(pod) => pod,
        Err(why) => return out.notes.push(format!("the task {namespace}/{name} is not carried: {why}")),
    };
    let (retries, timeout) = (setting(task, "retries", "10"), setting(task, "timeout", "5m"));
    for entry in task.get("spec").map_or(&[][..], Node::entries) {
        match entry.key.as_str() {
            "container" | "deno" | "python" | "function" | "retries" | "timeout" => {}
            "serviceAccount" => pod["spec"]["serviceAccountName"] = entry.node.text_at(&["name"]).into(),
            "automountServiceAccountToken" => {
                pod["spec"]["automountServiceAccountToken"] = entry.node.get("type").map(infer_json).into()
            }
            "imagePullSecrets" => pod["spec"]["imagePullSecrets"] = infer_json(&entry.node),
            key => out.notes.push(format!(
                "{key} of the task {namespace}/{name} is not carried: Slipway has no such setting"
            )),
        }
    }
    let spec =
        json!({"job": {"template": pod}, "retries": retries, "timeout": timeout, "attemptTimeout": timeout});
    out.add(Kind::Check, &keptn_check_name(namespace, name), &spec);
}

fn container_pod(container: &Node) -> Json {
    let mut container = container.clone();
    container.edit_texts(&mut keep_shell_variables);
    let mut pod = json!({"containers": [infer_json(&container)]});
    // Keptn gives each mount of a task's container an empty volume.
    let mounts = container.get("volumeMounts").map_or(&[][..], Node::items);
    let names: std::collections::BTreeSet<_> =
        mounts.iter().filter_map(|mount| mount.text_at(&["name"])).collect();
    if !names.is_empty() {
        pod["volumes"] = names.into_iter().map(|name| json!({"name": name, "emptyDir": {}})).collect();
    }
    json!({"spec": pod})
}

/// Each objective becomes a Check. The last takes the definition's name and runs after the others.
pub(super) fn evaluation(definition: &Node, objects: &[&Node], out: &mut Imported) {
    let (namespace, name) = place(definition);
    let mut notes = Vec::new();
    let convert = |objective: &Node| {
        let metric_name = objective.text_at(&["keptnMetricRef", "name"]).unwrap_or_default();
        let namespaces = objective
            .text_at(&["keptnMetricRef", "namespace"])
            .map_or([namespace, SHARED_NAMESPACE], |named| [named; 2]);
        let metric = find(objects, "KeptnMetric", namespaces, metric_name)
            .ok_or(format!("its KeptnMetric {metric_name} is not in the input"))?;
        let provider_name = metric.text_at(&["spec", "provider", "name"]).unwrap_or_default();
        let provider =
            find(objects, "KeptnMetricsProvider", [place(metric).0, SHARED_NAMESPACE], provider_name);
        let provider =
            provider.ok_or(format!("its KeptnMetricsProvider {provider_name} is not in the input"))?;
        if !matches!(
            provider.text_at(&["spec", "type"]).unwrap_or(provider_name),
            "prometheus" | "thanos" | "cortex"
        ) {
            return Err(format!("its provider {provider_name} is not Prometheus"));
        }
        if metric.at(&["spec", "range"]).is_some() {
            return Err(format!(
                "its metric {metric_name} is a range query; write it with an _over_time function"
            ));
        }
        if provider.at(&["spec", "secretKeyRef"]).is_some() {
            notes.push(format!("the credentials of the provider {provider_name} are not carried: name a Secret in headersFromSecret"));
        }
        let query = json!({
            "url": provider.text_at(&["spec", "targetServer"]),
            "query": metric.text_at(&["spec", "query"]),
            "condition": objective.text_at(&["evaluationTarget"]),
        });
        let attempts: Option<u32> = Reader::read(definition.at(&["spec", "retries"]))
            .map_err(|problems| format!("retries: {}", describe(&problems)))?;
        Ok(
            json!({"prometheus": query, "retries": attempts.unwrap_or(10).saturating_sub(1), "interval": setting(definition, "retryInterval", "5s")}),
        )
    };
    let objectives = definition.at(&["spec", "objectives"]).map_or(&[][..], Node::items);
    // A part of an evaluation would be a weaker gate than the whole, so it is all or nothing.
    let specs: Result<Vec<Json>, String> = objectives.iter().map(convert).collect();
    let not_carried = |why: &str| format!("the evaluation {namespace}/{name} is not carried: {why}");
    let mut earlier = match specs {
        Ok(specs) => specs,
        Err(why) => return out.notes.push(not_carried(&why)),
    };
    let Some(mut last) = earlier.pop() else {
        return out.notes.push(not_carried("it has no objectives"));
    };
    let names: Vec<_> =
        (1..=earlier.len()).map(|number| keptn_check_name(namespace, &format!("{name}.{number}"))).collect();
    for (name, spec) in names.iter().zip(&earlier) {
        out.add(Kind::Check, name, spec);
    }
    last["after"] = names.into();
    out.add(Kind::Check, &keptn_check_name(namespace, name), &last);
    out.notes.append(&mut notes);
}
