//! Simulated nodes run their pods as a kubelet would.
//!
//! A pod's image says how it behaves: `exits-0` and `exits-1` end at once, `missing` cannot be
//! pulled, and `slow-to-stop` takes its time to terminate. A canary pod runs the real `slipway probe`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1 as k8s;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value as Json, json};
use slipway_agent::wire::{self, Interner, Wire};
use slipway_core::cluster::Resources;

use crate::host::{Host, binary};
use crate::kubernetes::Api;
use crate::machines::{RunningProbe, World};
use crate::objects::{self, now};

/// What a pod whose image is `exits-1` leaves as the end of its log.
const LOG_ANNOTATION: &str = "sandbox.slipway.dev/log";

const SLOW_STOP: Duration = Duration::from_secs(3);

pub fn qualified(pod: &Json) -> String {
    format!("{}/{}", pod["metadata"]["namespace"].as_str().unwrap(), objects::name(pod))
}

pub fn pod_path(pod: &Json) -> String {
    format!("/api/v1/namespaces/{}", qualified(pod).replace('/', "/pods/"))
}

/// A pod that a kubelet has dealt with. One that does not run takes nothing of its node.
#[derive(Default)]
struct Admitted {
    node: String,
    taken: Resources,
}

pub struct Kubelets {
    host: std::sync::Weak<Host>,
    api: Api,
    world: Arc<Mutex<World>>,
    /// By pod UID.
    admitted: HashMap<String, Admitted>,
    stopping: HashMap<String, Instant>,
}

impl Kubelets {
    pub(crate) fn new(host: &Arc<Host>, api: Api, world: Arc<Mutex<World>>) -> Kubelets {
        Kubelets {
            host: Arc::downgrade(host),
            api,
            world,
            admitted: HashMap::new(),
            stopping: HashMap::new(),
        }
    }

    pub async fn run(mut self, client: kube::Client) {
        let (pods, writer) = reflector::store();
        let bound =
            watcher(kube::Api::<k8s::Pod>::all(client), watcher::Config::default().fields("spec.nodeName!="));
        let mut events = bound.default_backoff().reflect(writer).boxed().ready_chunks(1000);
        loop {
            tokio::time::timeout(Duration::from_millis(200), events.next()).await.ok();
            let pods = pods.state();
            let uids: HashSet<_> = pods.iter().filter_map(|pod| pod.metadata.uid.as_ref()).collect();
            self.admitted.retain(|uid, _| uids.contains(uid));
            self.world.lock().probes.retain(|_, probe| uids.contains(&probe.pod_uid));
            for pod in pods
                .iter()
                .filter(|pod| {
                    pod.metadata.deletion_timestamp.is_some()
                        || !self.admitted.contains_key(pod.metadata.uid.as_ref().unwrap())
                })
                .collect::<Vec<_>>()
            {
                self.sync(&serde_json::to_value(&**pod).unwrap()).await.ok();
            }
        }
    }

    async fn sync(&mut self, pod: &Json) -> Result<(), String> {
        let [uid, node, image] =
            [&pod["metadata"]["uid"], &pod["spec"]["nodeName"], &pod["spec"]["containers"][0]["image"]]
                .map(|text| text.as_str().unwrap().to_owned());
        let found = self.api.call(Method::GET, &format!("/api/v1/nodes/{node}"), None).await?;
        if objects::condition(&found, "Ready")["status"] != "True"
            || self.world.lock().dead.contains_key(&node)
        {
            return Ok(());
        }
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            if self.stopping.entry(uid.clone()).or_insert_with(Instant::now).elapsed() >= SLOW_STOP
                || !image.starts_with("slow-to-stop")
            {
                self.admitted.insert(uid.clone(), Admitted::default());
                self.api
                    .call(
                        Method::DELETE,
                        &pod_path(pod),
                        Some(&json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})),
                    )
                    .await?;
                self.world.lock().stopped.push(qualified(pod));
            }
            return Ok(());
        }
        let requests = serde_json::from_value::<wire::Pod>(pod.clone())
            .unwrap()
            .reduce(&mut Interner::default())
            .needs
            .requests
            .clone();
        let mut free: Resources = found["status"]["allocatable"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, amount)| (name, amount.as_str().unwrap()))
            .collect();
        for other in self.admitted.values().filter(|other| other.node == node) {
            free.subtract(&other.taken);
        }
        let container = |state: Json| json!([{"name": pod["spec"]["containers"][0]["name"], "image": image, "imageID": "", "ready": false, "restartCount": 0, "state": state}]);
        let log = pod["metadata"]["annotations"][LOG_ANNOTATION].as_str().unwrap_or("the end of the log");
        let ended = |phase: &str, code: u8| json!({"phase": phase, "containerStatuses": container(json!({"terminated": {"exitCode": code, "reason": "Error", "message": log}}))});
        let status = match (
            requests.iter().find(|(name, amount)| *amount > free.get(name)),
            image.split(':').next(),
        ) {
            (Some((resource, _)), _) => json!({"phase": "Failed", "reason": format!("OutOf{resource}")}),
            (_, Some("exits-0")) => ended("Succeeded", 0),
            (_, Some("exits-1")) => ended("Failed", 1),
            (_, Some("missing")) => {
                json!({"phase": "Pending", "containerStatuses": container(json!({"waiting": {"reason": "ErrImagePull"}}))})
            }
            _ => {
                let [a, b, c] = [(); 3].map(|()| rand::random_range(2..=95u8));
                let address = format!("127.{a}.{b}.{c}");
                self.run_probe(pod, &uid, &node, &address).await;
                json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now()}]})
            }
        };
        let is_running = status["phase"] == "Running";
        let patch = json!({"metadata": {"uid": uid}, "status": status});
        self.api
            .send(
                Method::PATCH,
                &format!("{}/status", pod_path(pod)),
                "application/strategic-merge-patch+json",
                Some(&patch),
            )
            .await?;
        let taken = if is_running { requests } else { Resources::default() };
        self.admitted.insert(uid, Admitted { node, taken });
        Ok(())
    }

    /// Each probe listens on its pod's own loopback address.
    async fn run_probe(&self, pod: &Json, uid: &str, node: &str, address: &str) {
        let arguments =
            pod["spec"]["containers"][0]["args"].as_array().into_iter().flatten().filter_map(Json::as_str);
        let arguments: Vec<_> = arguments.map(|argument| argument.replace("[::]", address)).collect();
        let Some(listen) = arguments.get(1).and_then(|flag| flag.strip_prefix("--listen=")) else { return };
        if arguments[0] != "probe" {
            return;
        }
        let Some(process) = self.host.upgrade().map(|host| {
            host.spawn("probe", host.command(binary()).args(&arguments).env("SLIPWAY_NODE_NAME", node))
        }) else {
            return;
        };
        while process.exit_status().is_none() && tokio::net::TcpStream::connect(listen).await.is_err() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.world.lock().probes.insert(node.to_owned(), RunningProbe { pod_uid: uid.to_owned(), process });
    }
}
