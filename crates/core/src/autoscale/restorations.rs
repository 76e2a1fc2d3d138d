//! Gives a pod back to its ReplicaSet when the drain that released it has ended without evicting it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Effect;
use super::drains::Drains;
use crate::cluster::{Cluster, Name, Pod};
use crate::decision::{Alert, Subject};
use crate::drain::{Record, surge};
use crate::time::{Timestamp, Wake, after};

/// For the index to show a write, or before one that failed is tried again.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Attempt {
    /// `None` while a write is under way.
    again_at: Option<Timestamp>,
    error: Option<String>,
}

/// By a pod's UID. It rests on the pods' own annotations, so a new leader needs no record of it.
#[derive(Default)]
pub(super) struct Restorations(BTreeMap<Name, Attempt>);

impl Restorations {
    pub fn begin(
        &mut self,
        cluster: &Cluster,
        drains: &Drains,
        now: Timestamp,
        wake: &mut Wake,
    ) -> Vec<Effect> {
        let is_draining = |node: &Name| {
            drains.contains(node) || cluster.nodes.get(node).is_some_and(|node| Record::of(node).is_some())
        };
        let is_left = |pod: &Pod| {
            pod.is_released() && pod.deleted.is_none() && !pod.node.as_ref().is_some_and(is_draining)
        };
        let (mut earlier, mut effects) = (std::mem::take(&mut self.0), Vec::new());
        let mut pods: Vec<_> = cluster.pods.values().filter(|pod| is_left(pod)).collect();
        pods.sort_unstable_by_key(|pod| &pod.uid);
        for pod in pods {
            let mut attempt =
                earlier.remove(&pod.uid).unwrap_or(Attempt { again_at: Some(now), error: None });
            if attempt.again_at.take_if(|at| wake.reached(*at, now)).is_some() {
                effects.extend(surge::restore(pod).map(|edit| Effect::EditPod { pod: pod.clone(), edit }));
            }
            self.0.insert(pod.uid.clone(), attempt);
        }
        effects
    }

    pub fn end(&mut self, pod: &Name, result: Result<(), String>, now: Timestamp) {
        if let Some(attempt) = self.0.get_mut(pod) {
            *attempt = Attempt { again_at: Some(after(now, PAUSE)), error: result.err() };
        }
    }

    pub fn alerts(&self, cluster: &Cluster) -> Vec<Alert> {
        let mut alerts = Vec::new();
        for (uid, attempt) in &self.0 {
            if let Some(pod) = cluster.pods.get(uid)
                && let Some(error) = &attempt.error
            {
                let message = format!("cannot be given back to its ReplicaSet: {error}");
                alerts.push(Alert::new(Subject::pod(pod), message));
            }
        }
        alerts
    }
}
