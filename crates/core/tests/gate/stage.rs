//! One namespace, a store and a scheduler agent. Each step takes two seconds, and the agent then settles.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use slipway_core::cluster::{Cluster, Container, Controller, Namespace, OwnerRef, Phase, Pod, Workload};
use slipway_core::config::{Config, Stamp};
use slipway_core::gate::{
    Action, Assessment, Assessor, Enforcements, GATE, Judge, Milestone, NAMESPACE_LABEL, Preview, Revision,
    Revisions, Scope, Standing, Survey, TroubleKind, Verdict, template_digest,
};
use slipway_core::schema::Labels;
use slipway_core::spec::Kind;
use slipway_core::time::{Timestamp, after};

/// A fault of Slipway 0.1, put back into the agent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A release is one of the whole revision, and time stamps say what it stands for.
    ReleasesWholeRevisions,
    /// A revision whose pod starts because no Gate holds it is released.
    ReleasesInALapse,
    /// A new leader adopts whatever runs in a pod that is older than the Gates.
    AdoptsAtRestart,
}

/// A workload as a team would write it. All go by the name `shop`.
#[derive(Clone, Debug)]
pub struct App {
    pub kind: &'static str,
    pub name: &'static str,
    pub images: Vec<String>,
    pub labels: Labels,
    pub pod_annotations: Labels,
    pub annotations: Labels,
    pub env: &'static str,
    pub replicas: u32,
    pub owner: Option<Arc<OwnerRef>>,
}

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

/// A Deployment, or for the name `hook` a Job. Its label `tier` is its name.
pub fn app(name: &'static str, image: &str) -> App {
    App {
        kind: if name == "hook" { "Job" } else { "Deployment" },
        name,
        images: vec![image.into()],
        labels: labels(&[("app.kubernetes.io/name", "shop"), ("tier", name)]),
        pod_annotations: Labels::new(),
        annotations: Labels::new(),
        env: "",
        replicas: 1,
        owner: None,
    }
}

fn reference(kind: &str, name: &str) -> Arc<OwnerRef> {
    let api_version = if kind == "Job" { "batch/v1" } else { "apps/v1" }.into();
    Arc::new(OwnerRef { api_version, kind: kind.into(), name: name.into(), uid: name.into() })
}

impl App {
    pub fn controller(&self, written: Timestamp) -> Controller {
        let container =
            |(index, image): (usize, &String)| Container { name: format!("c{index}"), image: image.clone() };
        let mut workload = Workload::default();
        workload.namespace = "shop".into();
        workload.reference = reference(self.kind, self.name);
        workload.containers_written = written;
        workload.is_idle = self.replicas == 0 && self.kind != "Job";
        workload.template.labels = Arc::new(self.labels.clone());
        workload.template.annotations = Arc::new(self.pod_annotations.clone());
        workload.template.containers = Arc::new(self.images.iter().enumerate().map(container).collect());
        let template = json!({
            "metadata": {"labels": self.labels, "annotations": self.pod_annotations},
            "spec": {"images": self.images, "env": self.env},
        });
        workload.template.digest = template_digest(&template).into();
        Controller {
            annotations: self.annotations.clone(),
            owner: self.owner.clone(),
            created: written,
            containers: workload.template.containers.iter().map(|container| container.name.clone()).collect(),
            workload: Some(Arc::new(workload)),
            ..Controller::default()
        }
    }
}

#[derive(Default)]
pub struct Stage {
    pub config: Config,
    pub cluster: Cluster,
    pub revisions: Revisions,
    pub enforcements: Enforcements,
    pub preflights: Vec<App>,
    pub survey: Survey,
    pub now: Timestamp,
    pub is_bypassed: bool,
    pub is_agent_down: bool,
    pub fault: Option<Fault>,
    pub apps: BTreeMap<&'static str, App>,
    serial: u32,
}

impl Stage {
    /// The labelled namespace `shop`, and the external checks `a`, `b` and `post`.
    pub fn new() -> Stage {
        let mut stage = Stage::default();
        stage.label_namespace(&[(NAMESPACE_LABEL, "enabled")]);
        for check in ["a", "b", "post"] {
            stage.put(Kind::Check, check, "external: {}");
        }
        stage
    }

    pub fn label_namespace(&mut self, pairs: &[(&str, &str)]) {
        let written = Some(self.tick(2));
        let namespace =
            Namespace { labels: labels(pairs), gate_label_written: written, labels_written: written };
        self.cluster.namespaces.insert("shop".into(), Arc::new(namespace));
        self.settle();
    }

    pub fn tick(&mut self, seconds: u64) -> Timestamp {
        self.now = after(self.now, Duration::from_secs(seconds));
        self.now
    }

    pub fn put(&mut self, kind: Kind, name: &str, yaml: &str) {
        let node = slipway_core::document::parse_str(&format!("{{{yaml}}}")).unwrap().remove(0);
        let stamp = Stamp { updated_at: self.tick(2), ..Stamp::default() };
        assert!(
            self.config.put(kind, name, &kind.shape().normalize(&node), stamp),
            "{:?}",
            self.config.rejected
        );
        self.settle();
    }

    pub fn gate(&mut self, name: &str, yaml: &str) {
        self.put(Kind::Gate, name, yaml);
    }

    pub fn delete_gate(&mut self, name: &str) {
        self.tick(2);
        self.config.remove(Kind::Gate, name);
        self.settle();
    }

    /// Replaces the workload's pods, as `Recreate` would.
    pub fn deploy(&mut self, app: &App) {
        self.declare(app);
        self.replace_pods(app.name);
    }

    /// Changes the workload and leaves its pods.
    pub fn declare(&mut self, app: &App) {
        let controller = app.controller(self.tick(2));
        self.cluster.controllers.insert(app.name.into(), Arc::new(controller));
        self.apps.insert(app.name, app.clone());
        self.settle();
    }

    pub fn scale(&mut self, name: &'static str, replicas: u32) {
        let app = self.apps.get_mut(name).unwrap();
        app.replicas = replicas;
        let controller = app.controller(self.cluster.controllers[name].created);
        self.cluster.controllers.insert(name.into(), Arc::new(controller));
        self.replace_pods(name);
    }

    pub fn replace_pods(&mut self, name: &str) {
        let (now, app) = (self.tick(2), self.apps[name].clone());
        self.cluster
            .pods
            .retain(|_, pod| pod.labels["tier"] != app.labels["tier"] && !pod.name.starts_with(name));
        let template = app.controller(now).workload.unwrap().template.clone();
        let mut owner = reference(app.kind, name);
        if app.kind == "Deployment" {
            let set_name = format!("{name}-{}", template.digest);
            let set = Controller { owner: Some(owner), ..app.controller(now) };
            self.cluster.controllers.entry(set_name.as_str().into()).or_insert(Arc::new(set));
            owner = reference("ReplicaSet", &set_name);
        }
        for _ in 0..app.replicas {
            self.serial += 1;
            let name = format!("{name}-{}", self.serial);
            let pod = Pod {
                uid: name.as_str().into(),
                name,
                owner: Some(owner.clone()),
                scheduling_gates: vec![GATE.into()],
                created: now,
                ..template.pod(&"shop".into())
            };
            self.cluster.pods.insert(pod.uid.clone(), Arc::new(pod));
        }
        self.settle();
    }

    pub fn pod(&self, app: &str) -> Option<&Arc<Pod>> {
        self.cluster.pods.values().filter(|pod| pod.name.starts_with(app)).min_by_key(|pod| &pod.name)
    }

    pub fn edit_pod(&mut self, app: &str, edit: impl FnOnce(&mut Pod)) {
        self.tick(2);
        let uid = self.pod(app).unwrap().uid.clone();
        edit(Arc::make_mut(self.cluster.pods.get_mut(&uid).unwrap()));
        self.settle();
    }

    pub fn set_image_in_place(&mut self, app: &str, image: &str) {
        let written = after(self.now, Duration::from_secs(2));
        self.edit_pod(app, |pod| {
            Arc::make_mut(&mut pod.containers)[0].image = image.into();
            pod.containers_written = written;
        });
    }

    pub fn runs(&self, app: &str) -> bool {
        self.pod(app).unwrap().node.is_some()
    }

    /// Whether a new pod of the workload starts.
    pub fn starts_again(&mut self, app: &str) -> bool {
        self.replace_pods(app);
        self.runs(app)
    }

    pub fn assess(&self, app: &str) -> Assessment {
        self.judge(|judge| judge.assess(self.pod(app).unwrap()))
    }

    pub fn revision(&self, app: &str) -> &Revision {
        &self.revisions[&self.assess(app).revision_id]
    }

    pub fn standing(&self, app: &str, until: Milestone) -> Standing {
        self.revision(app).standing(until)
    }

    /// A verdict on the revision of the workload's pod.
    pub fn decide(&mut self, app: &str, action: Action, check: &str) {
        self.decide_by_id(&self.assess(app).revision_id, action, check).unwrap();
    }

    pub fn decide_by_id(&mut self, id: &str, action: Action, check: &str) -> Result<(), String> {
        let now = self.tick(2);
        let revision = self.revisions.get_mut(id).ok_or("no such revision")?;
        Arc::make_mut(revision).decide(check, action, "", "someone", now)?;
        self.settle();
        Ok(())
    }

    pub fn troubles(&self) -> Vec<TroubleKind> {
        self.survey.findings.troubles().map(|trouble| trouble.kind).collect()
    }

    pub fn judge<T>(&self, with: impl FnOnce(Judge<'_>) -> T) -> T {
        let mut index = slipway_core::gate::RevisionIndex::default();
        for revision in self.revisions.values() {
            index.insert(revision);
        }
        with(Judge {
            scope: &Scope::default(),
            config: &Config { revision_index: Some(Arc::new(index)), ..self.config.clone() },
            revisions: &self.revisions,
            canaries: &BTreeMap::new(),
            cluster: &self.cluster,
            gating_since: Some(Timestamp::UNIX_EPOCH),
            bypassed: self.is_bypassed,
            now: self.now,
        })
    }

    pub fn start_agent(&mut self) {
        self.tick(2);
        self.is_agent_down = false;
        self.survey = Survey::default();
        if self.fault == Some(Fault::AdoptsAtRestart) {
            self.adopt_by_age();
        }
        self.settle();
    }

    /// Lets the agent and the store go on until neither has more to say.
    pub fn settle(&mut self) {
        if self.is_agent_down {
            // A bypass needs no agent.
            return self.start_pods(|stage, _| stage.is_bypassed);
        }
        for _ in 0..10 {
            let before = (self.revisions.clone(), self.enforcements.clone(), self.cluster.pods.clone());
            self.survey = self.judge(|judge| {
                let preview = |app: &App| {
                    let blueprint = slipway_core::gate::Blueprint::Controller(app.controller(self.now));
                    judge.preview(&blueprint, &Labels::new()).unwrap()
                };
                let previews: Vec<Preview> = self.preflights.iter().map(preview).collect();
                self.survey.next(&mut Assessor::new(judge), &self.enforcements, &previews)
            });
            self.store_survey();
            self.start_pods(|stage, pod| stage.judge(|judge| judge.assess(pod).hold().is_none()));
            if before == (self.revisions.clone(), self.enforcements.clone(), self.cluster.pods.clone()) {
                return;
            }
        }
        panic!("the agent and the store never agree: {:#?}", self.survey);
    }

    fn store_survey(&mut self) {
        for (id, usage) in &self.survey.usage {
            let sighting = &usage.sighting;
            let new = Revision::with_template("", sighting.identity.clone(), &sighting.template, self.now);
            assert_eq!(*id, new.id);
            Arc::make_mut(self.revisions.entry(id.clone()).or_insert(Arc::new(new))).observe(sighting);
        }
        for (id, check) in &self.survey.revocations {
            Arc::make_mut(self.revisions.get_mut(id).unwrap()).revoke_after(check, self.now).unwrap();
        }
        for grant in self.survey.grants.values() {
            let revision = Arc::make_mut(self.revisions.get_mut(&grant.revision_id).unwrap());
            revision.grant(grant, self.now).unwrap();
            if self.fault == Some(Fault::ReleasesWholeRevisions) {
                revision.is_released_by_owner = false;
            }
        }
        for record in &self.survey.enforcements {
            self.enforcements.insert(record.namespace.clone(), record.clone());
        }
    }

    fn start_pods(&mut self, may_start: impl Fn(&Stage, &Pod) -> bool) {
        let starting: Vec<Arc<Pod>> = self
            .cluster
            .pods
            .values()
            .filter(|pod| pod.is_waiting() && may_start(self, pod))
            .cloned()
            .collect();
        for pod in starting {
            let assessment = self.judge(|judge| judge.assess(&pod));
            if self.fault == Some(Fault::ReleasesInALapse)
                && assessment.verdict == Verdict::Free
                && assessment.needs.is_empty()
                && let Some(revision) = self.revisions.get_mut(&assessment.revision_id)
            {
                let revision = Arc::make_mut(revision);
                revision.owners.clear();
                revision.released_at.get_or_insert(self.now);
            }
            let started = Pod {
                node: Some("node".into()),
                phase: Phase::Running,
                scheduling_gates: Vec::new(),
                ..(*pod).clone()
            };
            self.cluster.pods.insert(pod.uid.clone(), Arc::new(started));
        }
    }

    fn adopt_by_age(&mut self) {
        let newest_gate = self.config.gates.values().map(|gate| gate.stamp.updated_at).max();
        let is_in_place =
            |pod: &&Arc<Pod>| pod.containers_written > pod.created && Some(pod.created) <= newest_gate;
        for pod in self.cluster.pods.values().filter(is_in_place) {
            let assessment = self.judge(|judge| judge.assess(pod));
            let new = Revision::new("", assessment.lineage.identity.clone(), self.now);
            let revision = self.revisions.entry(new.id.clone()).or_insert(Arc::new(new));
            Arc::make_mut(revision).adopt(&assessment.required(), self.now).ok();
        }
    }
}
