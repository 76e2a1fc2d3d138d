//! Where Keptn's definitions are used: by an app, or by a workload both before and after its release.
//! The definitions must have been imported already.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::Imported;
use super::keptn::{SHARED_NAMESPACE, find, keptn_check_name, place, post_check_name};
use crate::document::Node;
use crate::names::slug;
use crate::spec::Kind;

/// In the order in which Keptn runs them.
const BEFORE: [&str; 2] = ["preDeploymentTasks", "preDeploymentEvaluations"];
const AFTER: [&str; 3] = ["postDeploymentTasks", "postDeploymentEvaluations", "promotionTasks"];

fn names<'a>(app: &'a Node, phase: &str) -> Vec<&'a str> {
    app.at(&["spec", phase]).map_or(&[][..], Node::items).iter().filter_map(Node::text).collect()
}

fn imported<'o>(out: &'o Imported, name: &str) -> Option<&'o Json> {
    let found = out.objects.iter().find(|object| object.key.kind == Kind::Check && object.key.name == name);
    found.map(|object| &object.json)
}

/// The Check that a definition's name means in a namespace.
fn resolve(out: &Imported, namespace: &str, name: &str) -> Option<String> {
    let candidates = [namespace, SHARED_NAMESPACE].map(|namespace| keptn_check_name(namespace, name));
    candidates.into_iter().find(|check| imported(out, check).is_some())
}

/// A Check and the further objectives that it runs after, under new names and with `changes`. The Check is last.
fn copies(
    out: &Imported,
    check: &str,
    rename: impl Fn(&str) -> String,
    changes: &Json,
) -> Vec<(String, Json)> {
    let spec = imported(out, check).cloned().unwrap_or_default();
    let objectives: Vec<&str> =
        spec["after"].as_array().into_iter().flatten().filter_map(Json::as_str).collect();
    let copy = |name: &str| {
        let mut spec = imported(out, name).cloned().unwrap_or_default();
        for (key, value) in changes.as_object().into_iter().flatten() {
            spec[key] = value.clone();
        }
        (rename(name), spec)
    };
    let mut all: Vec<_> = objectives.iter().map(|name| copy(name)).collect();
    let (name, mut last) = copy(check);
    if !objectives.is_empty() {
        last["after"] = all.iter().map(|(name, _)| name.clone()).collect();
    }
    all.push((name, last));
    all
}

/// A KeptnAppContext, or a KeptnApp from before there were any, becomes a Gate with checks `per: app`.
pub(super) fn convert(app: &Node, objects: &[&Node], out: &mut Imported) {
    let (namespace, name) = place(app);
    let has_checks = |app: &Node| BEFORE.iter().chain(&AFTER).any(|phase| !names(app, phase).is_empty());
    let context = find(objects, "KeptnAppContext", [namespace; 2], name);
    if !has_checks(app) {
        if context.is_none_or(|context| !has_checks(context)) {
            out.notes.push(format!(
                "the app {namespace}/{name} names no checks; they are in its KeptnAppContext, if it has one"
            ));
        }
        return;
    }
    if context.is_some_and(|context| !std::ptr::eq(context, app) && has_checks(context)) {
        return;
    }
    let mut gate = json!({"namespaces": [namespace], "apps": [name]});
    let mut checks = Vec::new();
    for (field, stage, phases) in [("checks", "pre", &BEFORE[..]), ("postChecks", "post", &AFTER[..])] {
        let (mut all, mut earlier) = (Vec::new(), Vec::new());
        for phase in phases.iter().filter(|phase| !names(app, phase).is_empty()) {
            let mut of_phase = Vec::new();
            for definition in names(app, phase) {
                // A part of an app's checks would be a weaker gate than the whole.
                let Some(check) = resolve(out, namespace, definition) else {
                    let why = format!(
                        "no {definition} for its {phase} is carried from {namespace} or {SHARED_NAMESPACE}"
                    );
                    return out.notes.push(format!("the app {namespace}/{name} is not carried: {why}"));
                };
                let rename = |check: &str| {
                    let definition = check.strip_prefix(&format!("{namespace}.")).unwrap_or(check);
                    slug(&format!("{namespace}.{name}.{stage}.{definition}"))
                };
                if !all.contains(&rename(&check)) {
                    checks.extend(copies(out, &check, rename, &json!({"per": "app", "after": earlier})));
                    all.push(rename(&check));
                    of_phase.push(rename(&check));
                }
            }
            earlier.append(&mut of_phase);
        }
        gate[field] = all.into();
    }
    for (name, spec) in &checks {
        out.add(Kind::Check, name, spec);
    }
    out.add(Kind::Gate, &slug(&format!("{namespace}.{name}")), &gate);
    for key in ["metadata", "spanLinks"].into_iter().filter(|key| app.at(&["spec", key]).is_some()) {
        out.notes
            .push(format!("{key} of the app {namespace}/{name} is not carried: Slipway has no such setting"));
    }
}

fn annotated<'a>(workload: &'a Node, stage: &str) -> BTreeSet<&'a str> {
    let mut names = BTreeSet::new();
    let places = [workload.get("metadata"), workload.at(&["spec", "template", "metadata"])];
    for metadata in places.into_iter().flatten() {
        for (map, what) in
            ["annotations", "labels"].into_iter().flat_map(|map| [(map, "tasks"), (map, "evaluations")])
        {
            let list = metadata.text_at(&[map, &format!("keptn.sh/{stage}-deployment-{what}")]);
            names.extend(list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty()));
        }
    }
    names
}

pub(super) fn names_checks(workload: &Node) -> bool {
    !annotated(workload, "pre").is_empty() || !annotated(workload, "post").is_empty()
}

/// A Check runs once for a revision, so one that a workload names for before and for after needs a twin.
pub(super) fn add_twins(workload: &Node, out: &mut Imported) {
    let (namespace, name) = place(workload);
    let (before, after) = (annotated(workload, "pre"), annotated(workload, "post"));
    for definition in before.union(&after) {
        let Some(check) = resolve(out, namespace, definition) else {
            out.notes.push(format!(
                "{namespace}/{name} names {definition}, which is not in the input or is not carried"
            ));
            continue;
        };
        if before.contains(definition)
            && after.contains(definition)
            && imported(out, &post_check_name(&check)).is_none()
        {
            for (name, spec) in copies(out, &check, post_check_name, &json!({})) {
                out.add(Kind::Check, &name, &spec);
            }
        }
    }
}
