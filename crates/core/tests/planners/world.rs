//! A cluster and a cloud in which plans can be carried out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slipway_core::autoscale::{Plans, Snapshot};
use slipway_core::cloud::{Instance, InstanceType, Launch, Lifecycle, ScalingGroup};
use slipway_core::cluster::{
    Cluster, Controller, HOSTNAME_LABEL, Needs, Node, OwnerRef, Phase, Pod, PodTerm, Resources,
};
use slipway_core::config::{Config, Stamp};
use slipway_core::fit::{Board, Probe};
use slipway_core::fleet::{Fleet, Memory, Pauses, Survey};
use slipway_core::gate::{Judge, Revision, Revisions, Scope};
use slipway_core::selector::Selector;
use slipway_core::spec::Kind;
use slipway_core::time::{Timestamp, after};
use slipway_core::{disruption, scale_down, scale_up};

#[derive(Default)]
pub struct World {
    pub config: Config,
    pub cloud: BTreeMap<String, Arc<ScalingGroup>>,
    pub cluster: Cluster,
    pub memory: Memory,
    pub now: Timestamp,
    pub bypassed: bool,
    revisions: Revisions,
    serial: u32,
}

pub fn needs(cpu: i64, memory_mib: i64) -> Needs {
    Needs {
        requests: Resources { cpu, memory: memory_mib << 20, pods: 1, ..Default::default() },
        ..Default::default()
    }
}

pub fn needs_resource(name: &str, amount: i64) -> Needs {
    let mut needs = needs(3000, 64);
    needs.requests.set(name, amount);
    needs
}

pub fn needs_label(key: &str, value: &str) -> Needs {
    Needs { node_selector: [(key.into(), value.into())].into(), ..needs(3000, 64) }
}

pub fn app_selector(app: &str) -> Option<Selector> {
    Some(Selector { match_labels: [("app".into(), app.into())].into(), ..Default::default() })
}

pub fn one_per_node(app: &str) -> Vec<PodTerm> {
    vec![PodTerm {
        label_selector: app_selector(app),
        topology_key: HOSTNAME_LABEL.into(),
        ..Default::default()
    }]
}

impl World {
    pub fn put(&mut self, kind: Kind, name: &str, yaml: &str) {
        let node = slipway_core::document::parse_str(&format!("{{{yaml}}}")).unwrap().remove(0);
        assert!(
            self.config.put(
                kind,
                name,
                &kind.shape().normalize(&node),
                Stamp { updated_at: self.now, ..Default::default() }
            ),
            "{:?}",
            self.config.rejected
        );
    }

    /// An empty group in the zone `a`, whose nodes have exactly this much to allocate.
    pub fn group(&mut self, name: &str, cpu: i64, memory_gib: i64, more: &str) -> &mut ScalingGroup {
        let max_size = if more.contains("maxSize") { "" } else { "maxSize: 2000," };
        let template = format!("template: {{resources: {{cpu: {cpu}, memory: {memory_gib}Gi, pods: 110}}}}");
        self.put(Kind::NodeGroup, name, &format!("autoScalingGroup: {name}, {max_size} {template}, {more}"));
        let machine = InstanceType {
            name: name.into(),
            vcpus: cpu,
            memory_mib: memory_gib << 10,
            weight: 1,
            ..Default::default()
        };
        let group = ScalingGroup {
            name: name.into(),
            min: 0,
            max: 10_000,
            desired: 0,
            zones: vec!["a".into()],
            instances: Vec::new(),
            tags: BTreeMap::new(),
            suspended: Vec::new(),
            protects_new_instances: false,
            launch: Ok(Arc::new(Launch { types: vec![machine], ..Default::default() })),
        };
        self.cloud.entry(name.into()).or_insert(Arc::new(group));
        self.cloud(name)
    }

    pub fn cloud(&mut self, name: &str) -> &mut ScalingGroup {
        Arc::make_mut(self.cloud.get_mut(name).unwrap())
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(self.cluster.nodes.get_mut(name).unwrap())
    }

    /// Pods of one ReplicaSet, on a node or waiting for one.
    pub fn pods(&mut self, app: &str, count: u32, needs: Needs, node: Option<&str>) {
        let owner = OwnerRef {
            api_version: "apps/v1".into(),
            kind: "ReplicaSet".into(),
            name: app.into(),
            uid: app.into(),
        };
        self.cluster
            .controllers
            .insert(app.into(), Arc::new(Controller { replicas: Some(count), ..Default::default() }));
        let sample = Pod {
            namespace: "default".into(),
            labels: Arc::new([("app".into(), app.into())].into()),
            owner: Some(Arc::new(owner)),
            needs: Arc::new(needs),
            node: node.map(Into::into),
            phase: if node.is_some() { Phase::Running } else { Phase::Pending },
            ready: node.is_some(),
            unschedulable: node.is_none(),
            ..Default::default()
        };
        for _ in 0..count {
            self.serial += 1;
            let name = format!("{app}-{:05}", self.serial);
            self.cluster.pods.insert(
                name.as_str().into(),
                Arc::new(Pod { uid: name.as_str().into(), name, ..sample.clone() }),
            );
        }
    }

    pub fn edit_pods(&mut self, app: &str, edit: impl Fn(&mut Pod)) {
        self.cluster
            .pods
            .values_mut()
            .filter(|pod| pod.name.starts_with(app))
            .map(Arc::make_mut)
            .for_each(edit);
    }

    pub fn annotate(&mut self, app: &str, key: &str, value: &str) {
        self.edit_pods(app, |pod| pod.annotations = Arc::new([(key.into(), value.into())].into()));
    }

    pub fn launch_of(&mut self, group: &str) -> &mut Launch {
        Arc::make_mut(self.cloud(group).launch.as_mut().unwrap())
    }

    pub fn pass(&mut self, seconds: u64) {
        self.now = after(self.now, Duration::from_secs(seconds));
    }

    pub fn fleet(&mut self) -> Fleet {
        Survey {
            config: &self.config,
            cloud: &self.cloud,
            cluster: &self.cluster,
            pauses: &Pauses::default(),
            now: self.now,
        }
        .fleet(&mut self.memory)
    }

    pub fn judge<T>(&self, with: impl FnOnce(&Judge<'_>) -> T) -> T {
        let (scope, canaries) =
            (Scope { schedulers: vec!["slipway".into()], ..Default::default() }, Default::default());
        with(&Judge {
            scope: &scope,
            config: &self.config,
            revisions: &self.revisions,
            canaries: &canaries,
            cluster: &self.cluster,
            gating_since: None,
            bypassed: self.bypassed,
            now: self.now,
        })
    }

    /// The record of the pod's revision, which is made if there is none.
    pub fn revision(&mut self, pod: &Pod) -> &mut Revision {
        let new = Revision::new("", self.judge(|judge| judge.assess(pod)).lineage.identity, self.now);
        Arc::make_mut(self.revisions.entry(new.id.clone()).or_insert(Arc::new(new)))
    }

    /// Clears the checks that the pod needs, and records its revision as released.
    pub fn release(&mut self, pod: &Pod) {
        let (checks, now) = (self.judge(|judge| judge.assess(pod)).required(), self.now);
        self.revision(pod).adopt(&checks, now).unwrap();
    }

    /// The plans as they are now, with nothing remembered of them.
    pub fn with_plans<T>(&self, with: impl FnOnce(&Plans, &Judge<'_>) -> T) -> T {
        let (mut memory, pauses) = (self.memory.clone(), Pauses::default());
        self.judge(|judge| {
            with(&Plans::new(Snapshot::new(judge, &pauses, true), &self.cloud, &mut memory), judge)
        })
    }

    /// Each as a sentence.
    pub fn moves(&self) -> Vec<String> {
        self.with_plans(disruption::proposals).iter().map(ToString::to_string).collect()
    }

    pub fn plan(&mut self) -> (scale_up::Plan, scale_down::Plan) {
        let (mut memory, pauses) = (std::mem::take(&mut self.memory), Pauses::default());
        let Plans { up, down, .. } =
            self.judge(|judge| Plans::new(Snapshot::new(judge, &pauses, true), &self.cloud, &mut memory));
        self.memory = memory;
        for (id, sighting) in self.memory.values_mut().flat_map(|memory| &mut memory.instances) {
            sighting.unneeded_since = down.unneeded.get(id).copied();
        }
        (up, down)
    }

    /// As "group:nodes group:nodes".
    pub fn growth(&mut self) -> String {
        self.plan()
            .0
            .growth
            .iter()
            .map(|(group, growth)| format!("{group}:{}", growth.zones.len()))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Asks for what the plan says, and delivers nothing.
    pub fn request(&mut self) -> scale_up::Plan {
        let plan = self.plan().0;
        for (name, growth) in &plan.growth {
            let (group, now) = (self.cloud(name).clone(), self.now);
            let units = growth.zones.len() as u32 * group.unit();
            self.memory.get_mut(name).unwrap().request(units, group.desired + units, &growth.zones, now);
            self.cloud(name).desired += units;
        }
        plan
    }

    /// Starts one more instance, with a ready node like the group's shape. Returns its name.
    pub fn launch(&mut self, name: &str, zone: &str) -> String {
        self.serial += 1;
        let (id, now) = (format!("i-{:05}", self.serial), self.now);
        let fleet = self.fleet();
        let shape = fleet
            .groups
            .iter()
            .find(|group| group.name == name)
            .unwrap()
            .shapes
            .iter()
            .find(|shape| shape.zone == zone)
            .unwrap()
            .slot
            .named(&id);
        let node =
            Node { instance: Some(id.clone()), created: now, ready_changed: now, ..(*shape.node).clone() };
        self.cluster.nodes.insert(id.as_str().into(), Arc::new(node));
        let group = self.cloud(name);
        let weight = group.unit();
        group.instances.push(Instance {
            id: id.clone(),
            zone: zone.into(),
            instance_type: name.into(),
            state: Lifecycle::Live,
            weight,
            protected: false,
            outdated: false,
        });
        group.desired = group.desired.max(group.live_units());
        id
    }

    /// Its pods wait for a place again.
    pub fn terminate(&mut self, id: &str) {
        self.cluster.nodes.remove(id);
        for group in self.cloud.values_mut().filter(|group| group.instance(id).is_some()).map(Arc::make_mut) {
            group.instances.retain(|instance| instance.id != id);
            group.desired -= group.unit();
            self.memory
                .get_mut(&group.name)
                .unwrap()
                .instances
                .entry(id.into())
                .and_modify(|sighting| sighting.leaving = true);
        }
        for pod in
            self.cluster.pods.values_mut().filter(|pod| pod.node.as_deref() == Some(id)).map(Arc::make_mut)
        {
            (pod.node, pod.phase, pod.unschedulable) = (None, Phase::Pending, true);
        }
    }

    /// Like kube-scheduler, puts each waiting pod on the emptiest node that it fits.
    pub fn schedule(&mut self) {
        let snapshot = self.cluster.clone();
        let mut board = Board::new(&snapshot);
        let mut waiting: Vec<_> = snapshot.pods.values().filter(|pod| pod.is_waiting()).collect();
        waiting.sort_by_key(|pod| &pod.name);
        for pod in waiting {
            let probe = Probe::new(&board, pod);
            if let Some(slot) = (0..board.slots().len())
                .filter(|&slot| probe.fits(&board.slots()[slot]))
                .max_by_key(|&slot| board.slots()[slot].free.cpu)
            {
                board.place(pod, slot);
                let placed = Pod {
                    node: Some(board.slots()[slot].node.name.clone()),
                    phase: Phase::Running,
                    unschedulable: false,
                    ..(**pod).clone()
                };
                self.cluster.pods.insert(pod.uid.clone(), Arc::new(placed));
            }
        }
    }
}
