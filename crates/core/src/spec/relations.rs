//! Rules that span objects.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use serde_json::Value as Json;

use super::{Draft, Key, Kind};
use crate::schema::Problem;
use crate::text::quote;

pub const MAX_OBJECTS_PER_CLUSTER: usize = 5000;

/// Stored specs. They are looked at as JSON, so that these rules also hold for an object that
/// a later version wrote and this one cannot read in full.
pub type Stored = BTreeMap<Key, Json>;

fn names_in<'a>(spec: &'a Json, field: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    spec[field].as_array().into_iter().flatten().filter_map(Json::as_str)
}

/// What a spec names: the field's path, and the kind and name of its target.
pub fn references(kind: Kind, spec: &Json) -> Vec<(String, Kind, &str)> {
    let checks = |field: &'static str| {
        names_in(spec, field)
            .enumerate()
            .map(move |(i, name)| (format!("spec.{field}[{i}]"), Kind::Check, name))
    };
    let canary = |path: &str, name: Option<_>| name.map(|name| (path.to_owned(), Kind::Canary, name));
    match kind {
        Kind::Gate => checks("checks").chain(checks("postChecks")).collect(),
        Kind::Check => {
            checks("after").chain(canary("spec.canary.name", spec["canary"]["name"].as_str())).collect()
        }
        Kind::NodeGroup => canary("spec.canary", spec["canary"].as_str()).into_iter().collect(),
        Kind::Autoscaler | Kind::Canary | Kind::Notifier => Vec::new(),
    }
}

/// The objects that name `target`, and so keep it from being deleted.
pub fn dependents<'a>(target: &Key, stored: &'a Stored) -> Vec<&'a Key> {
    let names_target = |key: &Key, spec| {
        key.cluster == target.cluster
            && references(key.kind, spec)
                .iter()
                .any(|(_, kind, name)| *kind == target.kind && *name == target.name)
    };
    stored
        .iter()
        .filter(|(key, spec)| *key != target && names_target(key, spec))
        .map(|(key, _)| key)
        .collect()
}

/// Adds to each draft the problems that it has beside the others. Without `stored`, as in offline
/// validation, a name that no draft defines is taken on trust.
pub fn relate(drafts: &mut [Draft], stored: Option<&Stored>) {
    let mut all: BTreeMap<&Key, &Json> = stored.into_iter().flatten().collect();
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    let manifests =
        || drafts.iter().enumerate().filter_map(|(index, draft)| Some((index, draft.manifest.as_ref()?)));
    for (index, manifest) in manifests() {
        if seen.insert(&manifest.key) {
            all.insert(&manifest.key, &manifest.json);
        } else {
            found.push((
                index,
                Problem::new("metadata.name", format!("{} is defined more than once", manifest.key)),
            ));
        }
    }
    let mut owners: BTreeMap<(&str, &str), Vec<&Key>> = BTreeMap::new();
    let mut sizes: BTreeMap<&str, usize> = BTreeMap::new();
    for (key, spec) in &all {
        *sizes.entry(&key.cluster).or_default() += 1;
        if let Some(group) = spec["autoScalingGroup"].as_str() {
            owners.entry((&key.cluster, group)).or_default().push(key);
        }
    }
    let circles = circles(&all);
    for (index, manifest) in manifests() {
        let key = &manifest.key;
        let circle_of = |check: &str| circles.get(&(key.cluster.as_str(), check)).copied();
        let mut report = |path: &str, message| found.push((index, Problem::new(path, message)));
        if let Some(group) = manifest.json["autoScalingGroup"].as_str()
            && let Some(other) =
                owners.get(&(key.cluster.as_str(), group)).into_iter().flatten().find(|other| **other != key)
        {
            report(
                "spec.autoScalingGroup",
                format!("{other} also names the Auto Scaling group {}", quote(group)),
            );
        }
        for (path, kind, name) in references(key.kind, &manifest.json) {
            let target = Key { cluster: key.cluster.clone(), kind, name: name.to_owned() };
            if stored.is_some() && !all.contains_key(&target) {
                report(&path, format!("there is no {kind} {} in the cluster {}", quote(name), key.cluster));
            } else if key.kind == Kind::Check
                && kind == Kind::Check
                && circle_of(name).is_some()
                && circle_of(name) == circle_of(&key.name)
            {
                report(
                    &path,
                    format!("{} in turn waits for {}, so neither could start", quote(name), key.name),
                );
            }
        }
        let is_new = stored.is_none_or(|stored| !stored.contains_key(key));
        if is_new && sizes.get(key.cluster.as_str()) > Some(&MAX_OBJECTS_PER_CLUSTER) {
            report("metadata.name", format!("a cluster holds at most {MAX_OBJECTS_PER_CLUSTER} objects"));
        }
    }
    for (index, problem) in found {
        let problems = &mut drafts[index].problems;
        if !problems.iter().any(|known| known.path == problem.path) {
            problems.push(problem);
        }
    }
}

/// A number for each Check, which two share only if each waits for the other, however indirectly.
fn circles<'a>(all: &BTreeMap<&'a Key, &'a Json>) -> BTreeMap<(&'a str, &'a str), usize> {
    let mut waits = DiGraphMap::<_, ()>::new();
    for (key, spec) in all.iter().filter(|(key, _)| key.kind == Kind::Check) {
        for earlier in names_in(spec, "after") {
            waits.add_edge((key.cluster.as_str(), key.name.as_str()), (key.cluster.as_str(), earlier), ());
        }
    }
    let mut numbers = BTreeMap::new();
    // Unlike Tarjan's, this algorithm does not recurse, so a long chain cannot overflow the stack.
    for (number, circle) in kosaraju_scc(&waits).into_iter().enumerate() {
        numbers.extend(circle.into_iter().map(|check| (check, number)));
    }
    numbers
}
