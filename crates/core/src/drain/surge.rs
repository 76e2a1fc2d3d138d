//! Gives a Deployment's only pod a Ready successor before it is evicted.
//!
//! The pod loses the one label that ties it to its ReplicaSet, which therefore makes another. Services and
//! disruption budgets still select it, and the Deployment is not touched.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::annotations::SAFE_TO_EVICT;
use crate::cluster::{Cluster, Controller, HOSTNAME_LABEL, OwnerRef, Pod};
use crate::schema::Labels;
use crate::time::{Timestamp, after};

const ANNOTATION: &str = "slipway.dev/surge";
const HASH_LABEL: &str = "pod-template-hash";
/// Kubernetes' default for `progressDeadlineSeconds`.
const USUAL_DEADLINE: Duration = Duration::from_secs(600);
/// A ReplicaSet that is able to make a pod does so well within this.
const CREATION: Duration = Duration::from_secs(30);

/// All that it takes to put the pod back. It is JSON in an annotation on the pod.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Release {
    since: Timestamp,
    replica_set: String,
    replica_set_uid: String,
    hash: String,
    added_safe_to_evict: bool,
}

impl Release {
    fn of(annotations: &Labels) -> Option<Release> {
        serde_json::from_str(annotations.get(ANNOTATION)?).ok()
    }
}

/// One write to a pod's metadata. A value of `None` removes its key.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PodEdit {
    pub labels: Vec<(&'static str, Option<String>)>,
    pub annotations: Vec<(&'static str, Option<String>)>,
    /// To be made its controller.
    pub owner: Option<OwnerRef>,
}

/// The ReplicaSet that a released pod has come from. It goes on counting as that one's.
pub fn former_owner(annotations: &Labels) -> Option<OwnerRef> {
    let release = Release::of(annotations)?;
    Some(OwnerRef {
        api_version: "apps/v1".into(),
        kind: "ReplicaSet".into(),
        name: release.replica_set.into(),
        uid: release.replica_set_uid.into(),
    })
}

impl Pod {
    /// Whether it has been let go from its ReplicaSet, and has a successor or soon will.
    pub fn is_released(&self) -> bool {
        Release::of(&self.annotations).is_some()
    }
}

/// The pod's ReplicaSet and that one's Deployment.
fn owners<'c>(pod: &Pod, cluster: &'c Cluster) -> Option<(&'c Controller, &'c Controller)> {
    let owner = pod.owner.as_ref().filter(|owner| owner.is_watched() && &*owner.kind == "ReplicaSet")?;
    let set = cluster.controllers.get(&owner.uid)?;
    let deployment = set.owner.as_ref().filter(|owner| owner.is_watched() && &*owner.kind == "Deployment")?;
    Some((set, cluster.controllers.get(&deployment.uid)?))
}

fn can_run_twice(pod: &Pod, cluster: &Cluster) -> bool {
    // An ephemeral volume's claim is named after its pod, so the successor gets one of its own.
    let own = format!("{pod}-");
    let is_no_obstacle = |claim: &str| {
        claim.starts_with(&own) || cluster.claims.get(claim).is_some_and(|claim| claim.is_shared)
    };
    pod.claims.iter().all(|claim| is_no_obstacle(claim))
        && pod.needs.inline_volumes.is_empty()
        && pod.needs.anti_affinity.iter().all(|term| term.topology_key == HOSTNAME_LABEL)
}

pub(super) fn is_possible(pod: &Pod, cluster: &Cluster) -> bool {
    let Some((set, deployment)) = owners(pod, cluster) else { return false };
    pod.ready
        && pod.labels.contains_key(HASH_LABEL)
        && set.replicas == Some(1)
        && deployment.replicas == Some(1)
        && !deployment.never_surges
        && can_run_twice(pod, cluster)
}

/// The pod is marked safe to evict, so that an older Slipway, which does not surge, still finishes the drain.
pub(super) fn release(pod: &Pod, now: Timestamp) -> Option<PodEdit> {
    let owner = pod.owner.as_ref()?;
    let release = Release {
        since: now,
        replica_set: owner.name.to_string(),
        replica_set_uid: owner.uid.to_string(),
        hash: pod.labels.get(HASH_LABEL)?.clone(),
        added_safe_to_evict: pod.annotation(SAFE_TO_EVICT).is_none(),
    };
    let mut annotations = vec![(ANNOTATION, Some(serde_json::to_string(&release).ok()?))];
    if release.added_safe_to_evict {
        annotations.push((SAFE_TO_EVICT, Some("true".to_owned())));
    }
    Some(PodEdit { labels: vec![(HASH_LABEL, None)], annotations, owner: None })
}

/// The ReplicaSet then has one pod too many, and deletes the less ready. If it has gone meanwhile, the
/// garbage collector takes this one.
pub(crate) fn restore(pod: &Pod) -> Option<PodEdit> {
    let release = Release::of(&pod.annotations)?;
    let mut annotations = vec![(ANNOTATION, None)];
    if release.added_safe_to_evict && pod.annotation(SAFE_TO_EVICT) == Some("true") {
        annotations.push((SAFE_TO_EVICT, None));
    }
    let owner = former_owner(&pod.annotations);
    Some(PodEdit { labels: vec![(HASH_LABEL, Some(release.hash))], annotations, owner })
}

pub(super) enum Successor {
    Ready,
    Awaited,
    /// It has had as long as its Deployment gives a rollout.
    Late,
    /// Its ReplicaSet has made none.
    Missing,
}

/// Where a released pod's successor stands. It counts as Ready if the ReplicaSet no longer wants a pod.
pub(super) fn successor(pod: &Pod, cluster: &Cluster, now: Timestamp) -> Successor {
    let (Some(release), Some((set, deployment))) = (Release::of(&pod.annotations), owners(pod, cluster))
    else {
        return Successor::Ready;
    };
    let is_successor = |other: &Pod| {
        other.owner.as_ref().is_some_and(|owner| *owner.uid == release.replica_set_uid)
            && other.uid != pod.uid
            && other.deleted.is_none()
            && !other.is_released()
    };
    let patience = deployment.workload.as_ref().and_then(|workload| workload.progress_deadline);
    let successors: Vec<_> = cluster.pods.values().filter(|other| is_successor(other)).collect();
    if set.replicas == Some(0) || successors.iter().any(|successor| successor.ready) {
        Successor::Ready
    } else if successors.is_empty() && now >= after(release.since, CREATION) {
        Successor::Missing
    } else if now < after(release.since, patience.unwrap_or(USUAL_DEADLINE).min(USUAL_DEADLINE * 6)) {
        Successor::Awaited
    } else {
        Successor::Late
    }
}
