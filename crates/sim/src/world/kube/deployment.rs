//! A Deployment, with its ReplicaSets and its disruption budget.

use std::cmp::Reverse;
use std::sync::Arc;

use slipway_core::cluster::{Budget, Controller, Name, OwnerRef, Phase, Pod, qualified};
use slipway_core::selector::Selector;
use slipway_core::time::Timestamp;

use super::api::Api;
use super::template::{HASH_LABEL, NAMESPACE, Template, app_labels};
use crate::scenario::App;

struct ReplicaSet {
    template: Template,
    replicas: u32,
    /// The UIDs of its pods that are not being deleted.
    pods: Vec<Name>,
    /// Those that it has let go for lacking its label, and would take back with it.
    released: Vec<Name>,
    parent: Arc<OwnerRef>,
}

fn count_ready(pods: &[Name], api: &Api) -> u32 {
    pods.iter().filter(|uid| api.pods().get(*uid).is_some_and(|pod| pod.ready)).count() as u32
}

impl ReplicaSet {
    fn ready(&self, api: &Api) -> u32 {
        count_ready(&self.pods, api)
    }

    fn claim_pods(&mut self, api: &Api) {
        let all = [std::mem::take(&mut self.pods), std::mem::take(&mut self.released)].concat();
        for pod in all.iter().filter_map(|uid| api.pods().get(uid)).filter(|pod| pod.deleted.is_none()) {
            let list = if pod.labels.contains_key(HASH_LABEL) { &mut self.pods } else { &mut self.released };
            list.push(pod.uid.clone());
        }
    }

    fn reconcile(&mut self, api: &mut Api, now: Timestamp) {
        let controller = Controller {
            replicas: Some(self.replicas),
            owner: Some(self.parent.clone()),
            ..Controller::default()
        };
        api.put_controller(&self.template.owner, Some(controller));
        while self.pods.len() < self.replicas as usize {
            let pod = self.template.make(now);
            self.pods.push(pod.uid.clone());
            api.put_pod(pod);
        }
        if self.pods.len() > self.replicas as usize {
            self.pods.sort_by_cached_key(|uid| api.pods().get(uid).map(|pod| worth(pod, api)));
            for uid in self.pods.drain(..self.pods.len() - self.replicas as usize) {
                api.delete_pod(&uid, now);
            }
        }
    }
}

/// The lowest is deleted first: unbound, unstarted, unready, beside most of its kind, newest.
fn worth(pod: &Pod, api: &Api) -> impl Ord + use<> {
    let host = pod.node.as_ref().and_then(|node| api.hosts().get(node));
    let siblings = host.map_or(0, |host| host.siblings(pod));
    (pod.node.is_some(), pod.phase == Phase::Running, pod.ready, Reverse(siblings), Reverse(pod.created))
}

pub struct Deployment {
    app: Arc<App>,
    pub replicas: u32,
    current: ReplicaSet,
    /// Oldest first.
    earlier: Vec<ReplicaSet>,
    revision: u32,
}

fn replica_set(app: &App, revision: u32) -> ReplicaSet {
    let template = Template::new(app, "ReplicaSet", format!("{}-r{revision}", app.name).into());
    let name: Name = app.name.as_str().into();
    let parent =
        OwnerRef { api_version: "apps/v1".into(), kind: "Deployment".into(), uid: name.clone(), name };
    ReplicaSet { template, replicas: 0, pods: Vec::new(), released: Vec::new(), parent: Arc::new(parent) }
}

impl Deployment {
    pub fn new(app: Arc<App>) -> Deployment {
        Deployment { current: replica_set(&app, 1), app, replicas: 0, earlier: Vec::new(), revision: 1 }
    }

    pub fn template(&self) -> &Template {
        &self.current.template
    }

    pub fn roll_out(&mut self) {
        self.revision += 1;
        self.earlier.push(std::mem::replace(&mut self.current, replica_set(&self.app, self.revision)));
    }

    pub fn reconcile(&mut self, api: &mut Api, now: Timestamp) {
        for set in self.earlier.iter_mut().chain([&mut self.current]) {
            set.claim_pods(api);
        }
        api.put_controller(
            &self.current.parent.uid,
            Some(Controller { replicas: Some(self.replicas), ..Controller::default() }),
        );
        self.roll(api);
        for set in self.earlier.iter_mut().chain([&mut self.current]) {
            set.reconcile(api, now);
        }
        for set in self.earlier.extract_if(.., |set| set.replicas == 0 && set.released.is_empty()) {
            api.put_controller(&set.template.owner, None);
        }
        api.put_budget(&qualified(NAMESPACE, &self.app.name), self.budget(api));
    }

    pub fn delete(mut self, api: &mut Api, now: Timestamp) {
        self.replicas = 0;
        self.reconcile(api, now);
        for set in self.earlier.iter().chain([&self.current]) {
            api.put_controller(&set.template.owner, None);
        }
        api.put_controller(&self.current.parent.uid, None);
        api.put_budget(&qualified(NAMESPACE, &self.app.name), None);
    }

    /// A rolling update with the default `maxSurge` and `maxUnavailable`, both 25%.
    fn roll(&mut self, api: &Api) {
        let (most, fewest) = (self.replicas + self.replicas.div_ceil(4), self.replicas - self.replicas / 4);
        let ready = self.current.ready(api).min(self.replicas);
        let old: u32 = self.earlier.iter().map(|set| set.replicas).sum();
        let mut surplus = (old + ready).saturating_sub(fewest).min(old);
        let old = old - surplus;
        for set in &mut self.earlier {
            let fewer = surplus.min(set.replicas);
            set.replicas -= fewer;
            surplus -= fewer;
        }
        self.current.replicas = self.current.replicas.max(most.saturating_sub(old)).min(self.replicas);
    }

    fn budget(&self, api: &Api) -> Option<Budget> {
        let desired_healthy = i64::from(self.replicas.saturating_sub(self.app.budget?));
        let sets = self.earlier.iter().chain([&self.current]);
        let current_healthy =
            i64::from(sets.map(|set| set.ready(api) + count_ready(&set.released, api)).sum::<u32>());
        Some(Budget {
            namespace: NAMESPACE.into(),
            name: self.app.name.clone(),
            selector: Some(Selector { match_labels: app_labels(&self.app), ..Selector::default() }),
            disruptions_allowed: (current_healthy - desired_healthy).max(0),
            current_healthy,
            desired_healthy,
            ..Budget::default()
        })
    }
}
