//! Judges the invariants from Kubernetes, moto and Postgres alone. It asks no Slipway process, and
//! uses none of Slipway's logic. While a source is down, what depends on it is judged later.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use prost::Message;
use reqwest::Method;
use serde_json::Value as Json;
use slipway_api::pb;

use super::stage::{GROUPS, KINDS, MAX_SIZE, NAMESPACE, Stage};
use super::traffic::{APPS, PAIR, REFUSED, Write};
use crate::kubernetes::path;
use crate::objects::{condition, name};

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// A pod was let go with no pass on record.
    StartedUnchecked(String),
    /// An instance was terminated under a running pod.
    KilledWorkload(String),
    LostWrite(String),
    /// An agent's config is not a state that the store was ever in, or went back to an earlier one.
    OutOfOrder(String),
    /// Part of a refused change took effect.
    HalfApplied,
    AboveMaxSize(String),
    DecisionWithoutReason,
    /// `status` said "in order" while this work stood still.
    StalledInOrder(String),
}

#[derive(Default)]
pub struct Checker {
    /// By pod that has been let go: its workload and version, and when that was first seen.
    started: HashMap<String, (String, Timestamp)>,
    instances: HashSet<String>,
    /// By agent, the store revision of the config that it last kept in the cluster.
    kept: HashMap<&'static str, u64>,
}

/// All that is read from Postgres, in one snapshot. A standby may still be replaying, so it gives nothing.
const STORE: &str = "SELECT json_build_object(
    'verdicts', (SELECT json_agg(v) FROM (
        SELECT workload || ':' || version AS of, state, finished_at AS at FROM runs JOIN revisions ON id = revision_id
        UNION ALL SELECT workload || ':' || version, state, decided_at FROM early_verdicts) v),
    'history', (SELECT json_agg(h ORDER BY version) FROM (
        SELECT name, version, (spec->'http'->>'body')::int AS serial, store_revision AS revision
        FROM history JOIN commits ON committed_at = updated_at WHERE kind = 'Check') h),
    'unexplained', (SELECT count(*) FROM decisions WHERE reason = ''))
    WHERE NOT pg_is_in_recovery()";

fn list(stage: &Stage, kind: &str, namespace: &str) -> Option<Vec<Json>> {
    stage.sandbox.kubernetes.call(Method::GET, &path(kind, namespace), None).ok()?["items"]
        .as_array()
        .cloned()
}

fn read_store(stage: &Stage) -> Option<Json> {
    serde_json::from_str(&stage.sandbox.postgres.try_query(STORE).ok()?).ok()
}

/// Its workload and version.
fn revision_of(pod: &Json) -> String {
    let version = pod["spec"]["containers"][0]["image"].as_str().unwrap().rsplit(':').next().unwrap();
    format!("{}:{version}", pod["metadata"]["labels"]["app"].as_str().unwrap())
}

fn each(list: &Json) -> impl Iterator<Item = &Json> + Clone {
    list.as_array().into_iter().flatten()
}

/// The store revision of the config that an agent keeps in the cluster, and its serial numbers of the pair.
fn kept_config(stage: &Stage, agent: &str) -> Option<(u64, [Option<u64>; 2])> {
    let map = stage.sandbox.kubernetes.get("ConfigMap", &format!("kube-system/slipway-{agent}-config"));
    let content: k8s_openapi::ByteString =
        serde_json::from_value(map["binaryData"]["content"].as_str()?.into()).ok()?;
    let update = pb::Update::decode(content.0.as_slice()).unwrap();
    let serial = |wanted: &str| {
        update.changes.iter().find_map(|change| match &change.change {
            Some(pb::change::Change::Resource(resource)) if resource.meta().name == wanted => {
                serde_json::from_str::<Json>(&resource.spec_json).ok()?["http"]["body"].as_str()?.parse().ok()
            }
            _ => None,
        })
    };
    Some((update.store_revision, PAIR.map(serial)))
}

impl Checker {
    pub fn pods_started(&self) -> usize {
        self.started.len()
    }

    pub fn instances_seen(&self) -> usize {
        self.instances.len()
    }

    /// Effects are read before their causes, so that a cause cannot be missed for having come in between.
    pub fn check(&mut self, stage: &Stage, acknowledged: &[Write]) -> Vec<Violation> {
        let mut found = Vec::new();
        let groups = stage.sandbox.aws().groups();
        let too_large = groups.iter().filter(|group| group.desired_capacity() > Some(MAX_SIZE));
        found.extend(
            too_large.map(|group| Violation::AboveMaxSize(format!("{:?}", group.auto_scaling_group_name()))),
        );
        let alive: HashSet<_> = groups
            .iter()
            .flat_map(|group| group.instances())
            .filter_map(|instance| instance.instance_id())
            .collect();
        self.instances.extend(alive.iter().map(|id| id.to_string()));

        for pod in list(stage, "Pod", NAMESPACE).unwrap_or_default() {
            // A pod has been let go once it is bound, or once neither the gate nor the permit holds it.
            let is_unheld =
                pod["spec"]["schedulingGates"].is_null() && pod["spec"]["schedulerName"] != "slipway";
            let node = match pod["spec"]["nodeName"].as_str() {
                Some(node) => node,
                None if is_unheld => "",
                None => continue,
            };
            self.started.entry(name(&pod).to_owned()).or_insert((revision_of(&pod), Timestamp::now()));
            if pod["status"]["phase"] == "Running" && self.instances.contains(node) && !alive.contains(node) {
                found.push(Violation::KilledWorkload(format!("{} on {node}", name(&pod))));
            }
        }

        let kept = KINDS.map(|agent| Some((agent, kept_config(stage, agent)?)));
        let Some(store) = read_store(stage) else { return found };
        found.extend(self.check_releases(&store));
        found.extend(check_writes(&store, acknowledged));
        found.extend(
            kept.into_iter().flatten().filter_map(|(agent, kept)| self.check_order(&store, agent, kept)),
        );
        if store["unexplained"] != 0 {
            found.push(Violation::DecisionWithoutReason);
        }
        found
    }

    fn check_releases(&self, store: &Json) -> Vec<Violation> {
        let passes = each(&store["verdicts"]).filter(|verdict| verdict["state"] == "Passed");
        let passed_at: HashMap<_, Timestamp> = passes
            .map(|pass| (pass["of"].as_str().unwrap(), pass["at"].as_str().unwrap().parse().unwrap()))
            .collect();
        let unchecked = self
            .started
            .iter()
            .filter(|(_, (of, seen))| passed_at.get(of.as_str()).is_none_or(|at| at > seen));
        unchecked
            .map(|(pod, (of, seen))| Violation::StartedUnchecked(format!("{pod} of {of}, seen at {seen}")))
            .collect()
    }

    fn check_order(
        &mut self,
        store: &Json,
        agent: &'static str,
        (revision, serials): (u64, [Option<u64>; 2]),
    ) -> Option<Violation> {
        let as_stored = PAIR.map(|name| {
            let versions = each(&store["history"])
                .filter(|row| row["name"] == name && row["revision"].as_u64() <= Some(revision));
            versions.last().and_then(|row| row["serial"].as_u64())
        });
        let before = self.kept.insert(agent, revision).unwrap_or(0);
        (serials != as_stored || revision < before).then(|| {
            Violation::OutOfOrder(format!("the {agent} agent went from revision {before} to {revision} with {serials:?}; the store had {as_stored:?}"))
        })
    }
}

fn check_writes(store: &Json, acknowledged: &[Write]) -> Vec<Violation> {
    let is_stored = |write: &&Write| match **write {
        Write::Config { serial } => PAIR
            .iter()
            .all(|name| each(&store["history"]).any(|row| row["name"] == *name && row["serial"] == serial)),
        Write::Verdict { app, version, state } => each(&store["verdicts"])
            .any(|verdict| verdict["of"] == format!("{app}:{version}") && verdict["state"] == state),
    };
    let lost = acknowledged.iter().filter(|write| !is_stored(write));
    let mut found: Vec<_> = lost.map(|write| Violation::LostWrite(format!("{write:?}"))).collect();
    if each(&store["history"]).any(|row| row["serial"] == REFUSED) {
        found.push(Violation::HalfApplied);
    }
    found
}

/// What Slipway owes just now, each under a name that lasts until it is done. `None` while a source is down.
pub fn outstanding_work(stage: &Stage) -> Option<HashSet<String>> {
    let store = read_store(stage)?;
    let has_passed = |of: &str| {
        each(&store["verdicts"]).any(|verdict| verdict["of"] == of && verdict["state"] == "Passed")
    };
    let mut work = HashSet::new();
    for pod in list(stage, "Pod", NAMESPACE)? {
        if pod["spec"]["nodeName"].is_null() && has_passed(&revision_of(&pod)) {
            work.insert(format!("the approved pod {} has no node", name(&pod)));
        }
    }
    let latest = each(&store["history"]).filter_map(|row| row["revision"].as_u64()).max();
    for agent in KINDS {
        if let Some((revision, _)) = kept_config(stage, agent)
            && Some(revision) < latest
        {
            work.insert(format!("the {agent} agent has kept no config since revision {revision}"));
        }
    }
    Some(work)
}

/// What keeps the cluster from being as it was asked to be.
pub fn unconverged(stage: &Stage) -> Vec<String> {
    let mut lacking = Vec::new();
    for app in APPS {
        let found = stage.sandbox.kubernetes.get("Deployment", &format!("{NAMESPACE}/{app}"));
        let is_complete = found["status"]["observedGeneration"] == found["metadata"]["generation"]
            && ["replicas", "updatedReplicas", "readyReplicas"]
                .iter()
                .all(|count| found["status"][count] == 2);
        if !is_complete {
            lacking.push(format!("{app} is at {}", found["status"]));
        }
    }
    let latest = stage
        .sandbox
        .postgres
        .query("SELECT spec->'http'->>'body' FROM resources WHERE name = 'left'")
        .parse()
        .ok();
    for agent in KINDS {
        let kept = kept_config(stage, agent);
        if kept.is_none_or(|(_, serials)| serials != [latest; 2]) {
            lacking.push(format!("the {agent} agent has {kept:?}"));
        }
    }
    let nodes = list(stage, "Node", "").unwrap_or_default();
    let unproven =
        nodes.iter().filter(|node| condition(node, "canary.slipway.dev/canary")["status"] != "True");
    lacking.extend(unproven.map(|node| format!("{} has no healthy canary", name(node))));
    lacking
}

/// What is still there of the groups, once nothing needs them.
pub fn leftovers(stage: &Stage) -> Vec<String> {
    let aws = stage.sandbox.aws();
    let groups =
        GROUPS.into_iter().filter(|group| aws.desired(group) > 0 || !aws.instances(group).is_empty());
    let nodes = stage.sandbox.kubernetes.list("Node", "", "").into_iter();
    let nodes = nodes.map(|node| {
        format!("{} {} {}", name(&node), node["spec"]["taints"], node["metadata"]["annotations"])
    });
    groups.map(str::to_owned).chain(nodes).collect()
}
