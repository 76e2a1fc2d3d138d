//! Notes, from a watch, the moment at which each pod first meets a condition.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures::StreamExt;
use k8s_openapi::api::core::v1 as k8s;
use kube::api::{Api, ApiResource};
use kube::runtime::{WatchStreamExt, watcher};
use slipway_agent::wire::{self, Interner, Watched, Wire};
use slipway_core::cluster::{Name, Pod};
use tokio::sync::watch;

use crate::host::{Task, block_on};
use crate::kubernetes::Kubernetes;

pub struct Sightings {
    seen: Arc<watch::Sender<HashMap<Name, SystemTime>>>,
    _task: Task,
}

impl Sightings {
    pub fn start(kubernetes: &Kubernetes, holds: impl Fn(&Pod) -> bool + Send + 'static) -> Sightings {
        let pods: Api<Watched<wire::Pod>> =
            Api::all_with(kubernetes.client(), &ApiResource::erase::<k8s::Pod>(&()));
        let mut events = watcher(pods, Default::default()).default_backoff().boxed();
        let seen = Arc::new(watch::Sender::new(HashMap::new()));
        let noted = seen.clone();
        let mut interner = Interner::default();
        let (listed, has_listed) = watch::channel(false);
        let _task = Task::spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(watcher::Event::Apply(pod) | watcher::Event::InitApply(pod)) => {
                        let is_met = holds(&pod.wire.unwrap().reduce(&mut interner));
                        if is_met && !noted.borrow().contains_key(&pod.key) {
                            noted.send_modify(|seen| _ = seen.insert(pod.key, SystemTime::now()));
                        }
                    }
                    Ok(watcher::Event::InitDone) => _ = listed.send_replace(true),
                    _ => {}
                }
            }
        });
        crate::until("the pods are listed", || *has_listed.borrow());
        Sightings { seen, _task }
    }

    /// Waits for this many pods, and returns when the last of them was seen.
    #[track_caller]
    pub fn await_count(&self, count: usize) -> SystemTime {
        let mut seen = self.seen.subscribe();
        block_on(async {
            tokio::time::timeout(crate::PATIENCE * 3, seen.wait_for(|seen| seen.len() >= count))
                .await
                .map(drop)
                .ok()
        });
        let seen = seen.borrow();
        assert!(seen.len() >= count, "only {} of {count} pods were seen", seen.len());
        *seen.values().max().unwrap()
    }
}
