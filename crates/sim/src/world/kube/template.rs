//! The pods that a controller makes.

use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{Name, OwnerRef, Pod};
use slipway_core::schema::Labels;
use slipway_core::time::Timestamp;

use crate::scenario::App;

pub const NAMESPACE: &str = "default";
pub const HASH_LABEL: &str = "pod-template-hash";
const LOCAL_DISKS_ANNOTATION: &str = "example.com/local-disks";
const SHORTEST_GRACE: Duration = Duration::from_secs(30);

/// What a pod's containers do once they are started.
#[derive(Clone, Copy)]
pub struct Behaviour {
    pub start_time: Duration,
    pub stop_time: Duration,
    /// For a Job's pod.
    pub run_time: Option<Duration>,
}

pub struct Template {
    /// Its controller's name, which is also its UID.
    pub owner: Name,
    pub sample: Pod,
    pub behaviour: Behaviour,
    made: u32,
}

pub fn app_labels(app: &App) -> Labels {
    [("app".to_owned(), app.name.clone())].into()
}

pub fn local_disks(pod: &Pod) -> u32 {
    pod.annotation(LOCAL_DISKS_ANNOTATION).and_then(|count| count.parse().ok()).unwrap_or(0)
}

impl Template {
    pub fn new(app: &App, kind: &str, owner: Name) -> Template {
        let api_version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
        let reference = OwnerRef {
            api_version: api_version.into(),
            kind: kind.into(),
            name: owner.clone(),
            uid: owner.clone(),
        };
        let mut annotations = Labels::new();
        if app.is_protected {
            annotations.insert("cluster-autoscaler.kubernetes.io/safe-to-evict".into(), "false".into());
        }
        if app.local_disks > 0 {
            annotations.insert(LOCAL_DISKS_ANNOTATION.into(), app.local_disks.to_string());
        }
        let mut needs = app.needs.clone();
        needs.requests.cpu += app.admitted_cpu;
        let mut labels = app_labels(app);
        if kind == "ReplicaSet" {
            labels.insert(HASH_LABEL.to_owned(), owner.to_string());
        }
        let sample = Pod {
            namespace: NAMESPACE.into(),
            labels: Arc::new(labels),
            annotations: Arc::new(annotations),
            owner: Some(Arc::new(reference)),
            needs: Arc::new(needs),
            scheduler: "default-scheduler".into(),
            grace: app.stop_time.max(SHORTEST_GRACE),
            ..Pod::default()
        };
        let behaviour = Behaviour { start_time: app.start_time, stop_time: app.stop_time, run_time: None };
        Template { owner, sample, behaviour, made: 0 }
    }

    pub fn make(&mut self, now: Timestamp) -> Pod {
        self.made += 1;
        let name = format!("{}-{}", self.owner, self.made);
        Pod { uid: name.as_str().into(), name, created: now, ..self.sample.clone() }
    }
}
