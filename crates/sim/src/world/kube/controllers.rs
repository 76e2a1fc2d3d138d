//! The controllers that make pods: of Deployments, Jobs and DaemonSets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{Controller, Name, Node, Pod};
use slipway_core::time::Timestamp;

use super::api::{Api, Change, is_daemon};
use super::deployment::Deployment;
use super::template::{Behaviour, Template};
use crate::scenario::App;

struct Job {
    template: Template,
    pod: Option<Name>,
    is_complete: bool,
}

/// Each is known by its app's name.
#[derive(Default)]
pub struct Controllers {
    deployments: BTreeMap<String, Deployment>,
    jobs: BTreeMap<String, Job>,
    daemons: BTreeMap<String, Template>,
    changed_apps: BTreeSet<String>,
    /// The nodes that may lack a DaemonSet's pod.
    changed_nodes: BTreeSet<Name>,
}

pub fn app_of(pod: &Pod) -> &str {
    pod.labels.get("app").map_or("", String::as_str)
}

impl Controllers {
    pub fn scale(&mut self, app: &Arc<App>, replicas: u32) {
        let deployment =
            self.deployments.entry(app.name.clone()).or_insert_with(|| Deployment::new(app.clone()));
        deployment.replicas = replicas;
        self.changed_apps.insert(app.name.clone());
    }

    pub fn roll_out(&mut self, app: &App) {
        if let Some(deployment) = self.deployments.get_mut(&app.name) {
            deployment.roll_out();
            self.changed_apps.insert(app.name.clone());
        }
    }

    pub fn delete(&mut self, app: &App, api: &mut Api, now: Timestamp) {
        if let Some(deployment) = self.deployments.remove(&app.name) {
            deployment.delete(api, now);
        }
    }

    pub fn run_job(&mut self, app: &App, run_time: Duration, api: &mut Api) {
        let mut template = Template::new(app, "Job", app.name.as_str().into());
        template.behaviour.run_time = Some(run_time);
        api.put_controller(&template.owner, Some(Controller::default()));
        self.jobs.insert(app.name.clone(), Job { template, pod: None, is_complete: false });
        self.changed_apps.insert(app.name.clone());
    }

    /// Its pods tolerate every taint, as those of a network or log agent do.
    pub fn add_daemon(&mut self, app: &App, api: &mut Api) {
        let template = Template::new(app, "DaemonSet", app.name.as_str().into());
        let as_written = Pod { needs: Arc::new(app.needs.clone()), ..template.sample.clone() };
        let controller = Controller { daemon: Some(Arc::new(as_written)), ..Controller::default() };
        api.put_controller(&template.owner, Some(controller));
        self.daemons.insert(app.name.clone(), template);
    }

    /// One pod of each DaemonSet that would run on the node.
    pub fn daemons_for<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        let samples = self.daemons.values().map(|template| &template.sample);
        samples.filter(|pod| runs_on(pod, node))
    }

    /// `None` if the pod's controller has been deleted.
    pub fn behaviour(&self, pod: &Pod) -> Option<Behaviour> {
        let app = app_of(pod);
        let template = (self.deployments.get(app).map(Deployment::template))
            .or_else(|| self.jobs.get(app).map(|job| &job.template))
            .or_else(|| self.daemons.get(app));
        template.map(|template| template.behaviour)
    }

    pub fn observe(&mut self, change: &Change) {
        match change {
            Change::Pod { old: Some(pod), new: None } if is_daemon(pod) => {
                self.changed_nodes.extend(pod.node.clone());
            }
            Change::Pod { old: Some(old), new } => {
                if let (Some(job), Some(new)) = (self.jobs.get_mut(app_of(old)), new) {
                    job.is_complete |= new.has_succeeded;
                }
                self.changed_apps.insert(app_of(old).to_owned());
            }
            Change::Node { new: Some(node), .. } => {
                self.changed_nodes.insert(node.name.clone());
            }
            Change::Pod { .. } | Change::Node { .. } | Change::Controller { .. } | Change::Budget { .. } => {}
        }
    }

    pub fn run(&mut self, api: &mut Api, now: Timestamp) {
        for app in std::mem::take(&mut self.changed_apps) {
            if let Some(deployment) = self.deployments.get_mut(&app) {
                deployment.reconcile(api, now);
            }
            self.reconcile_job(&app, api, now);
        }
        for node in std::mem::take(&mut self.changed_nodes) {
            self.reconcile_daemons(&node, api, now);
        }
    }

    fn reconcile_job(&mut self, app: &str, api: &mut Api, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(app) else { return };
        let pod = job.pod.as_ref().and_then(|uid| api.pods().get(uid));
        if job.is_complete {
            if let Some(uid) = &job.pod {
                api.remove_pod(uid);
            }
            api.put_controller(&job.template.owner, None);
            self.jobs.remove(app);
        } else if pod.is_none_or(|pod| pod.deleted.is_some()) {
            let pod = job.template.make(now);
            job.pod = Some(pod.uid.clone());
            api.put_pod(pod);
        }
    }

    fn reconcile_daemons(&mut self, node: &Name, api: &mut Api, now: Timestamp) {
        for template in self.daemons.values_mut() {
            let Some(host) = api.hosts().get(node) else { return };
            let has_one = host.pods.values().any(|pod| pod.owner == template.sample.owner);
            if !has_one && runs_on(&template.sample, &host.node) {
                api.put_pod(Pod { node: Some(node.clone()), ..template.make(now) });
            }
        }
    }
}

fn runs_on(daemon: &Pod, node: &Node) -> bool {
    daemon.needs.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
}
