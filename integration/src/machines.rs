//! The one simulated part: a group's instances become Nodes, and go when they are terminated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::aws::Aws;
use crate::host::{Host, Process, Task};
use crate::kubelets::{Kubelets, pod_path, qualified};
use crate::kubernetes::{Api, Kubernetes};
use crate::objects::{self, merged};

const TICK: Duration = Duration::from_millis(50);
/// moto is asked again this often, even if nobody is known to have written to it.
const POLL: Duration = Duration::from_secs(10);

/// What a group's instances do when they boot, which AWS knows nothing of.
#[derive(Clone)]
pub struct Boot {
    /// `None` never registers.
    pub time: Option<Duration>,
    /// Laid over the Node that it would register.
    pub node: Json,
}

impl Default for Boot {
    fn default() -> Boot {
        Boot { time: Some(Duration::from_millis(500)), node: json!({}) }
    }
}

pub(crate) struct RunningProbe {
    pub pod_uid: String,
    pub process: Process,
}

/// What the instances, the kubelets and the test share.
#[derive(Default)]
pub(crate) struct World {
    pub boots: HashMap<String, Boot>,
    /// By node, the probe that runs there.
    pub probes: HashMap<String, RunningProbe>,
    pub killed: Vec<String>,
    pub stopped: Vec<String>,
    pub linger: Duration,
    pub time_to_ready: Duration,
    /// The Nodes that linger, each with when its instance went.
    pub dead: HashMap<String, Instant>,
}

pub struct Machines {
    /// Never lent out: whoever held it across a blocking call would stop the runtime that the call needs.
    world: Arc<Mutex<World>>,
    _tasks: Vec<Task>,
}

/// Registers a node, and lifts the not-ready taint as the node lifecycle controller would.
pub async fn register(api: &Api, node: &Json) -> Result<Json, String> {
    match api.call(Method::POST, "/api/v1/nodes", Some(node)).await {
        Err(error) if !error.contains("AlreadyExists") => return Err(error),
        _ => {}
    }
    let untainted = json!({"spec": {"taints": node["spec"]["taints"]}});
    api.call(Method::PATCH, &format!("/api/v1/nodes/{}", objects::name(node)), Some(&untainted)).await
}

impl Machines {
    pub fn start(kubernetes: &Kubernetes, aws: Option<&Aws>) -> Machines {
        let world = Arc::<Mutex<World>>::default();
        let instances = aws.map(|aws| {
            Instances {
                api: kubernetes.api.clone(),
                autoscaling: aws.autoscaling.clone(),
                ec2: aws.ec2.clone(),
                world: world.clone(),
                alive: HashMap::new(),
                registered: HashSet::new(),
                starting: Vec::new(),
                sizes: HashMap::new(),
            }
            .run(aws.writes.clone())
        });
        Machines { world, _tasks: instances.map(Task::spawn).into_iter().collect() }
    }

    pub fn start_kubelets(&mut self, host: &Arc<Host>, kubernetes: &Kubernetes) {
        let kubelets = Kubelets::new(host, kubernetes.api.clone(), self.world.clone());
        self._tasks.push(Task::spawn(kubelets.run(kubernetes.client())));
    }

    pub fn set_boot(&self, group: &str, boot: Boot) {
        self.world.lock().boots.insert(group.to_owned(), boot);
    }

    /// Sets how long the Node and pods of a terminated instance stay.
    pub fn set_linger(&self, time: Duration) {
        self.world.lock().linger = time;
    }

    /// Pods, as `namespace/name`, that were running when their instance was terminated.
    pub fn killed(&self) -> Vec<String> {
        self.world.lock().killed.clone()
    }

    /// How long a new Node is not Ready, and has Kubernetes' taint for that.
    pub fn set_time_to_ready(&self, time: Duration) {
        self.world.lock().time_to_ready = time;
    }

    /// Pods that have terminated gracefully, in order.
    pub fn stopped(&self) -> Vec<String> {
        self.world.lock().stopped.clone()
    }

    pub fn signal_probe(&self, node: &str, signal: Signal) {
        self.world.lock().probes[node].process.signal(signal);
    }
}

struct Instance {
    group: String,
    zone: String,
    instance_type: String,
    launched: Instant,
}

struct Size {
    vcpus: i32,
    mib: i64,
}

struct Instances {
    api: Api,
    autoscaling: aws_sdk_autoscaling::Client,
    ec2: aws_sdk_ec2::Client,
    world: Arc<Mutex<World>>,
    alive: HashMap<String, Instance>,
    registered: HashSet<String>,
    /// The Nodes that are not Ready yet, each as it will be and with when it registered.
    starting: Vec<(Instant, Json)>,
    /// By instance type.
    sizes: HashMap<String, Size>,
}

impl Instances {
    async fn run(mut self, writes: Arc<tokio::sync::Notify>) {
        let mut looked = Instant::now();
        loop {
            if tokio::time::timeout(TICK, writes.notified()).await.is_ok() || looked.elapsed() > POLL {
                self.look().await;
                looked = Instant::now();
            }
            self.boot().await;
            let dead: Vec<_> = {
                let world = self.world.lock();
                world
                    .dead
                    .iter()
                    .filter(|(_, at)| at.elapsed() >= world.linger)
                    .map(|(id, _)| id.clone())
                    .collect()
            };
            for id in dead {
                if self.clear_away(&id).await.is_ok() {
                    self.world.lock().dead.remove(&id);
                }
            }
        }
    }

    async fn look(&mut self) -> Option<()> {
        let launched = Instant::now();
        let groups = self.autoscaling.describe_auto_scaling_groups().send().await.ok()?;
        let mut known = std::mem::take(&mut self.alive);
        for group in groups.auto_scaling_groups() {
            for instance in group.instances() {
                let [id, group, zone, instance_type] = [
                    instance.instance_id(),
                    group.auto_scaling_group_name(),
                    instance.availability_zone(),
                    instance.instance_type(),
                ]
                .map(|text| text.unwrap_or_default().to_owned());
                let instance = known.remove(&id).unwrap_or(Instance { group, zone, instance_type, launched });
                self.alive.insert(id, instance);
            }
        }
        self.world.lock().dead.extend(known.into_keys().map(|id| (id, launched)));
        for name in self.alive.values().map(|instance| &instance.instance_type) {
            if !self.sizes.contains_key(name) {
                let found = self
                    .ec2
                    .describe_instance_types()
                    .instance_types(name.as_str().into())
                    .send()
                    .await
                    .ok()?;
                let info = found.instance_types().first()?;
                let size = Size {
                    vcpus: info.v_cpu_info()?.default_v_cpus()?,
                    mib: info.memory_info()?.size_in_mib()?,
                };
                self.sizes.insert(name.clone(), size);
            }
        }
        Some(())
    }

    /// The Node of an instance that has had its time to boot.
    fn node(&self, id: &str, instance: &Instance) -> Option<Json> {
        let Instance { group, zone, instance_type, launched } = instance;
        let boot = self.world.lock().boots.get(group).cloned().unwrap_or_default();
        if launched.elapsed() < boot.time? {
            return None;
        }
        let Size { vcpus, mib } = self.sizes.get(instance_type)?;
        let labels = json!({"topology.kubernetes.io/zone": zone, "node.kubernetes.io/instance-type": instance_type, "group": group});
        let machine = json!({
            "spec": {"providerID": format!("aws:///{zone}/{id}")},
            "status": {"capacity": {"memory": format!("{mib}Mi")}, "allocatable": {"cpu": format!("{}m", vcpus * 1000 - 100), "memory": format!("{}Mi", mib * 85 / 100)}},
        });
        Some(merged(merged(objects::node(id, &vcpus.to_string(), labels), machine), boot.node))
    }

    async fn boot(&mut self) {
        let waiting = self.alive.iter().filter(|(id, _)| !self.registered.contains(*id));
        let nodes: Vec<_> = waiting.filter_map(|(id, instance)| self.node(id, instance)).collect();
        let time_to_ready = self.world.lock().time_to_ready;
        if !time_to_ready.is_zero() {
            return self.boot_in_two_steps(nodes, time_to_ready).await;
        }
        let api = &self.api;
        let join = |node: Json| async move {
            register(api, &node).await.ok().map(|_| objects::name(&node).to_owned())
        };
        let joined: Vec<_> = futures::stream::iter(nodes).map(join).buffer_unordered(32).collect().await;
        self.registered.extend(joined.into_iter().flatten());
    }

    async fn boot_in_two_steps(&mut self, nodes: Vec<Json>, time_to_ready: Duration) {
        let api = &self.api;
        let join = |node: Json| async move {
            let mut unready = node.clone();
            unready["status"]["conditions"] = json!([{"type": "Ready", "status": "False"}]);
            api.call(Method::POST, "/api/v1/nodes", Some(&unready)).await.ok().map(|_| node)
        };
        let joined: Vec<_> = futures::stream::iter(nodes).map(join).buffer_unordered(32).collect().await;
        for node in joined.into_iter().flatten() {
            self.registered.insert(objects::name(&node).to_owned());
            self.starting.push((Instant::now(), node));
        }
        let due: Vec<_> =
            self.starting.extract_if(.., |(since, _)| since.elapsed() >= time_to_ready).collect();
        let get_ready = |(since, node): (Instant, Json)| async move {
            let path = format!("/api/v1/nodes/{}/status", objects::name(&node));
            let status = json!({"status": {"conditions": node["status"]["conditions"]}});
            let is_ready = api.call(Method::PATCH, &path, Some(&status)).await.is_ok();
            (!is_ready || register(api, &node).await.is_err()).then_some((since, node))
        };
        let failed: Vec<_> = futures::stream::iter(due).map(get_ready).buffer_unordered(32).collect().await;
        self.starting.extend(failed.into_iter().flatten());
    }

    /// What the cloud controller and the pod garbage collector do for a machine that has gone.
    async fn clear_away(&self, id: &str) -> Result<(), String> {
        let delete = async |path: String| match self
            .api
            .call(Method::DELETE, &path, Some(&json!({"gracePeriodSeconds": 0})))
            .await
        {
            Err(error) if !error.contains("NotFound") => Err(error),
            _ => Ok(()),
        };
        delete(format!("/api/v1/nodes/{id}")).await?;
        let pods = self
            .api
            .call(Method::GET, &format!("/api/v1/pods?fieldSelector=spec.nodeName={id}"), None)
            .await?;
        for pod in pods["items"].as_array().into_iter().flatten() {
            if pod["status"]["phase"] == "Running"
                && pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
            {
                self.world.lock().killed.push(qualified(pod));
            }
            delete(pod_path(pod)).await?;
        }
        Ok(())
    }
}
