//! A real control plane with no kubelet, and plain JSON access to it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::host::{Host, Process, block_on, free_port, tool};

/// The controllers that the tests rely on. Without the node lifecycle controller, nodes need no heartbeat.
const CONTROLLERS: &str = "deployment,replicaset,replicationcontroller,statefulset,daemonset,job,cronjob,disruption,garbagecollector,namespace";

const API_SERVER: &str = "kube-apiserver";

/// A client for use inside background tasks.
#[derive(Clone)]
pub struct Api {
    pub(crate) http: reqwest::Client,
    pub(crate) url: String,
    token: String,
}

impl Api {
    pub async fn call(&self, method: Method, path: &str, body: Option<&Json>) -> Result<Json, String> {
        let media = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.send(method, path, media, body).await
    }

    /// `apiVersion` is filled in.
    pub async fn create(&self, mut object: Json) -> Result<Json, String> {
        let kind = object["kind"].as_str().unwrap().to_owned();
        let all = path(&kind, "");
        object["apiVersion"] =
            all.trim_start_matches("/apis/").trim_start_matches("/api/").rsplit_once('/').unwrap().0.into();
        let path = path(&kind, object["metadata"]["namespace"].as_str().unwrap_or_default());
        self.call(Method::POST, &path, Some(&object)).await
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        media: &str,
        body: Option<&Json>,
    ) -> Result<Json, String> {
        let request = self
            .http
            .request(method, format!("{}{path}", self.url))
            .bearer_auth(&self.token)
            .header("content-type", media);
        let response = request
            .body(body.map(Json::to_string).unwrap_or_default())
            .send()
            .await
            .map_err(|error| error.to_string())?;
        let (status, text) = (response.status(), response.text().await.map_err(|error| error.to_string())?);
        if status.is_success() {
            Ok(serde_json::from_str(&text).unwrap_or(Json::String(text)))
        } else {
            Err(format!("{path}: {status}: {text}"))
        }
    }
}

/// A process of the control plane, with what is needed to start it again.
struct Component {
    process: Process,
    program: &'static str,
    flags: String,
}

pub struct Kubernetes {
    pub api: Api,
    pub kubeconfig: String,
    /// By name.
    processes: Mutex<HashMap<String, Component>>,
    host: Arc<Host>,
}

/// The path of a kind's objects, in one namespace or, given "", in all.
pub fn path(kind: &str, namespace: &str) -> String {
    let group = match kind {
        "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" => "apis/apps",
        "Job" | "CronJob" => "apis/batch",
        "PodDisruptionBudget" => "apis/policy",
        "StorageClass" | "CSINode" | "VolumeAttachment" => "apis/storage.k8s.io",
        "PriorityClass" => "apis/scheduling.k8s.io",
        "RuntimeClass" => "apis/node.k8s.io",
        "Lease" => "apis/coordination.k8s.io",
        "Role" | "RoleBinding" | "ClusterRole" | "ClusterRoleBinding" => "apis/rbac.authorization.k8s.io",
        _ if kind.starts_with("Mutating") || kind.starts_with("Validating") => {
            "apis/admissionregistration.k8s.io"
        }
        _ => "api",
    };
    let plural = format!("{}s", kind.to_lowercase()).replace("sss", "sses").replace("policys", "policies");
    if namespace.is_empty() {
        format!("/{group}/v1/{plural}")
    } else {
        format!("/{group}/v1/namespaces/{namespace}/{plural}")
    }
}

/// `name` is `namespace/name`, or a name alone. Anything after that is a subresource.
fn object_path(kind: &str, name: &str) -> String {
    let is_cluster_scoped = matches!(kind, "Node" | "PersistentVolume");
    match name.split_once('/') {
        Some((namespace, name)) if !is_cluster_scoped => format!("{}/{name}", path(kind, namespace)),
        _ => format!("{}/{name}", path(kind, "")),
    }
}

/// Returns the file's path.
fn write_kubeconfig(host: &Host, file: &str, url: &str, token: &str) -> String {
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": {"server": url, "certificate-authority": host.path("kubernetes-ca.crt")}}],
        "users": [{"name": "user", "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "user"}}],
    });
    host.write(file, kubeconfig.to_string())
}

impl Kubernetes {
    /// Starts etcd and the API server, and returns without waiting for them.
    pub fn launch(host: &Arc<Host>, is_audited: bool) -> Kubernetes {
        let [etcd, peer, api] = [(); 3].map(|()| free_port());
        let (etcd, peer, url) = (
            format!("http://127.0.0.1:{etcd}"),
            format!("http://127.0.0.1:{peer}"),
            format!("https://127.0.0.1:{api}"),
        );
        let (ca, token) = (host.certificates("kubernetes"), format!("{:032x}", rand::random::<u128>()));
        host.write("tokens.csv", format!("{token},admin,admin,system:masters\n"));
        let trusted = reqwest::Certificate::from_pem(ca.as_bytes()).unwrap();
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([trusted])
            .timeout(crate::PATIENCE)
            .build()
            .unwrap();
        let kubernetes = Kubernetes {
            kubeconfig: write_kubeconfig(host, "kubeconfig", &url, &token),
            api: Api { http, url, token },
            processes: Mutex::default(),
            host: host.clone(),
        };
        kubernetes.run("etcd", "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        );
        let rules = json!([{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
        host.write("audit.json", policy.to_string());
        let audit = if is_audited { "--audit-policy-file=audit.json --audit-log-path=audit.log" } else { "" };
        // A loopback advertise address needs the endpoint reconciler off. The plugins that are turned off
        // wait for controllers that do not run here.
        kubernetes.run(API_SERVER, "kube-apiserver",
            &format!(
                "--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
                 --secure-port={api} --tls-cert-file=kubernetes.crt --tls-private-key-file=kubernetes.key --token-auth-file=tokens.csv \
                 --authorization-mode=RBAC --service-account-key-file=kubernetes.crt --service-account-signing-key-file=kubernetes.key \
                 --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=127.96.0.0/16 \
                 --enable-admission-plugins=PodNodeSelector --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection {audit}"
            ),
        );
        kubernetes
    }

    fn run(&self, name: &str, program: &'static str, flags: &str) {
        let process = self.host.spawn(name, self.host.command(tool(program)).args(flags.split_whitespace()));
        self.processes
            .lock()
            .insert(name.to_owned(), Component { process, program, flags: flags.to_owned() });
    }

    /// Kills the API server and starts it again, without waiting for it.
    pub fn restart_api_server(&self) {
        let Component { process, program, flags } = self.processes.lock().remove(API_SERVER).unwrap();
        drop(process);
        // While it starts it refuses calls that the roles allow, so the audit ends here.
        let flags = flags.split("--audit").next().unwrap().to_owned();
        self.run(API_SERVER, program, &flags);
    }

    pub fn signal_api_server(&self, signal: nix::sys::signal::Signal) {
        self.processes.lock()[API_SERVER].process.signal(signal);
    }

    pub fn stop_scheduler(&self, name: &str) {
        self.processes.lock().remove(name).unwrap();
    }

    pub fn await_ready(&self) {
        self.processes.lock()[API_SERVER].process.await_ready(|| {
            self.call(Method::GET, "/readyz", None).is_ok() && !self.get("Namespace", "kube-system").is_null()
        });
    }

    pub fn start_controllers(&self) {
        let flags = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=500 --kube-api-burst=1000";
        self.run("controllers", "kube-controller-manager", &format!("{flags} --controllers={CONTROLLERS}"));
    }

    /// A stock kube-scheduler, with `changes` laid over its config.
    pub fn start_scheduler(&self, name: &str, changes: Json) {
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig, "qps": 500, "burst": 1000},
            "leaderElection": {"leaderElect": false},
            "profiles": [{"schedulerName": name}],
        });
        self.host.write(&format!("{name}.json"), crate::objects::merged(config, changes).to_string());
        self.run(name, "kube-scheduler", &format!("--config={name}.json --secure-port=0"));
    }

    pub fn address(&self) -> &str {
        self.api.url.trim_start_matches("https://")
    }

    /// A kubeconfig with a token of the ServiceAccount, for the API server at `url`. Returns its path.
    pub fn account(&self, namespace: &str, name: &str, url: &str) -> String {
        let file = format!("{namespace}.{name}.{}", url.rsplit(':').next().unwrap());
        if self.host.dir.join(&file).exists() {
            return self.host.path(&file);
        }
        write_kubeconfig(&self.host, &file, url, &self.api_as(namespace, name).token)
    }

    /// A client with a token of the ServiceAccount.
    pub fn api_as(&self, namespace: &str, name: &str) -> Api {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {"expirationSeconds": 86_400}});
        let issued = self
            .call(
                Method::POST,
                &format!("{}/{name}/token", path("ServiceAccount", namespace)),
                Some(&request),
            )
            .unwrap();
        Api { token: issued["status"]["token"].as_str().unwrap().to_owned(), ..self.api.clone() }
    }

    /// The calls of ServiceAccounts that their roles did not allow.
    pub fn refusals(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.host.path("audit.log")).unwrap_or_default();
        let refused = log
            .lines()
            .filter(|line| line.contains(r#"decision":"forbid"#))
            .filter_map(|line| serde_json::from_str::<Json>(line).ok());
        refused
            .map(|call| format!("{} {} {}", call["user"]["username"], call["verb"], call["requestURI"]))
            .collect()
    }

    /// For watches.
    pub fn client(&self) -> kube::Client {
        let kubeconfig = kube::config::Kubeconfig::read_from(&self.kubeconfig).unwrap();
        block_on(async {
            let mut config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
            config.proxy_url = None;
            kube::Client::try_from(config).unwrap()
        })
    }

    /// Does `work` for every item, 32 at a time.
    pub fn for_each<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: impl AsyncFn(&Api, T) -> Result<Json, String>,
    ) {
        let each = futures::stream::iter(items)
            .for_each_concurrent(32, async |item| _ = work(&self.api, item).await.unwrap());
        block_on(each);
    }

    pub fn call(&self, method: Method, path: &str, body: Option<&Json>) -> Result<Json, String> {
        block_on(self.api.call(method, path, body))
    }

    pub fn try_create(&self, object: Json) -> Result<Json, String> {
        block_on(self.api.create(object))
    }

    #[track_caller]
    pub fn create(&self, object: Json) -> Json {
        self.try_create(object).unwrap()
    }

    /// Null when there is no such object.
    pub fn get(&self, kind: &str, name: &str) -> Json {
        self.call(Method::GET, &object_path(kind, name), None).unwrap_or_default()
    }

    #[track_caller]
    pub fn list(&self, kind: &str, namespace: &str, labels: &str) -> Vec<Json> {
        let path = format!("{}?labelSelector={labels}", path(kind, namespace));
        self.call(Method::GET, &path, None).unwrap()["items"].as_array().cloned().unwrap_or_default()
    }

    /// A JSON merge patch.
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Json) -> Json {
        self.call(Method::PATCH, &object_path(kind, name), Some(&patch)).unwrap()
    }

    /// A strategic merge patch, which merges containers by name.
    pub fn try_merge(&self, kind: &str, name: &str, patch: Json) -> Result<Json, String> {
        let media = "application/strategic-merge-patch+json";
        block_on(self.api.send(Method::PATCH, &object_path(kind, name), media, Some(&patch)))
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        self.call(
            Method::DELETE,
            &object_path(kind, name),
            Some(&json!({"propagationPolicy": "Background"})),
        )
        .unwrap();
    }

    /// The pods with the label `app` that are not being deleted.
    #[track_caller]
    pub fn pods(&self, app: &str) -> Vec<Json> {
        self.list("Pod", "", &format!("app={app}"))
            .into_iter()
            .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
            .collect()
    }

    /// Waits until the app has exactly `count` pods and each satisfies `holds`.
    #[track_caller]
    pub fn await_pods(&self, app: &str, count: usize, holds: impl Fn(&Json) -> bool) -> Vec<Json> {
        let mut pods = Vec::new();
        let look = || {
            pods = self.pods(app);
            let unmet = pods.iter().find(|pod| !holds(pod));
            (
                pods.len(),
                unmet.map(|pod| {
                    json!([pod["metadata"]["name"], pod["spec"]["nodeName"], pod["status"]]).to_string()
                }),
            )
        };
        crate::eventually(&format!("{app} has {count} pods as expected"), look, |(found, unmet)| {
            *found == count && unmet.is_none()
        });
        pods
    }

    #[track_caller]
    pub fn await_running(&self, app: &str, count: usize) -> Vec<Json> {
        self.await_pods(app, count, |pod| pod["status"]["phase"] == "Running")
    }

    /// Waits until every pod of the app is unbound, with `message` in Slipway's condition.
    #[track_caller]
    pub fn await_held(&self, app: &str, count: usize, message: &str) -> Vec<Json> {
        let says = |pod: &Json| {
            crate::objects::condition(pod, "slipway.dev/ChecksPassed")["message"]
                .as_str()
                .is_some_and(|text| text.contains(message))
        };
        self.await_pods(app, count, |pod| pod["spec"]["nodeName"].is_null() && says(pod))
    }

    /// Waits for an Event with this reason whose message holds `text`.
    #[track_caller]
    pub fn await_event(&self, reason: &str, text: &str) {
        let messages = || {
            self.list("Event", "", "")
                .iter()
                .filter(|event| event["reason"] == reason)
                .map(|event| event["message"].to_string())
                .collect::<Vec<_>>()
        };
        crate::eventually(&format!("an Event {reason} says {text:?}"), messages, |messages| {
            messages.iter().any(|message| message.contains(text))
        });
    }
}
