//! Runs a container of a pod as a local process, with the pod's arguments, files and ServiceAccount.

use std::process::Command;

use k8s_openapi::ByteString;
use serde_json::Value as Json;

use crate::host::{Host, Process, binary, free_port, tool};
use crate::kubernetes::Kubernetes;
use crate::objects::merged;

pub struct Replay<'a> {
    pub host: &'a Host,
    pub kubernetes: &'a Kubernetes,
    pub namespace: &'a str,
    /// A pod's `spec`.
    pub pod: &'a Json,
}

fn each(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap()
}

/// The value of a Secret's key.
#[track_caller]
pub fn decoded(encoded: &Json) -> String {
    String::from_utf8(serde_json::from_value::<ByteString>(encoded.clone()).unwrap().0).unwrap()
}

impl Replay<'_> {
    fn data(&self, kind: &str, name: &Json) -> Json {
        let name = format!("{}/{}", self.namespace, text(name));
        crate::eventually(
            &format!("the {kind} {name} can be read"),
            || self.kubernetes.get(kind, &name)["data"].take(),
            Json::is_object,
        )
    }

    fn kubeconfig(&self) -> String {
        self.kubernetes.account(
            self.namespace,
            text(&self.pod["serviceAccountName"]),
            &self.kubernetes.api.url,
        )
    }

    /// Writes the container's volumes to a folder of their own, and returns its arguments as they then read.
    fn mount(&self, container: &Json) -> Vec<String> {
        let root = self.host.path(&format!("pod-{}", free_port()));
        for mount in each(&container["volumeMounts"]) {
            let volume = each(&self.pod["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap();
            let (folder, is_secret) =
                (format!("{root}{}", text(&mount["mountPath"])), volume["secret"].is_object());
            std::fs::create_dir_all(&folder).unwrap();
            if volume["emptyDir"].is_object() || volume["secret"]["optional"] == true {
                continue;
            }
            let files = if is_secret {
                self.data("Secret", &volume["secret"]["secretName"])
            } else {
                self.data("ConfigMap", &volume["configMap"]["name"])
            };
            for (file, content) in files.as_object().unwrap() {
                std::fs::write(
                    format!("{folder}/{file}"),
                    if is_secret { decoded(content) } else { text(content).to_owned() },
                )
                .unwrap();
            }
        }
        each(&container["args"]).map(|argument| text(argument).replace("=/", &format!("={root}/"))).collect()
    }

    /// The first container. `flags` replace its own of the same name, and other listeners get a free port.
    pub fn slipway(&self, flags: &str) -> Command {
        let container = &self.pod["containers"][0];
        let name = |word: &str| word.split('=').next().unwrap().to_owned();
        let replaced: Vec<_> =
            flags.split_whitespace().filter(|word| word.starts_with("--")).map(name).collect();
        let own = self.mount(container).into_iter().filter(|argument| !replaced.contains(&name(argument)));
        let own = own.map(|argument| match name(&argument) {
            flag if flag.ends_with("listen") => format!("{flag}=127.0.0.1:{}", free_port()),
            _ => argument,
        });
        let mut command = self.host.command(binary());
        command.args(own).args(flags.split_whitespace()).env("KUBECONFIG", self.kubeconfig());
        for variable in each(&container["env"]) {
            let source = &variable["valueFrom"]["secretKeyRef"];
            let value = match variable["value"].as_str() {
                Some(value) => value.to_owned(),
                None => decoded(&self.data("Secret", &source["name"])[text(&source["key"])]),
            };
            command.env(text(&variable["name"]), value);
        }
        command
    }

    /// The container `kube-scheduler`, with `changes` laid over its config, and its extender at `extender`.
    pub fn kube_scheduler(&self, extender: &str, changes: Json) -> Process {
        let arguments = self.mount(
            each(&self.pod["containers"]).find(|container| container["name"] == "kube-scheduler").unwrap(),
        );
        let file = arguments.iter().find_map(|argument| argument.strip_prefix("--config=")).unwrap();
        let mut config =
            merged(serde_saphyr::from_str(&std::fs::read_to_string(file).unwrap()).unwrap(), changes);
        config["clientConnection"]["kubeconfig"] = self.kubeconfig().into();
        if let Some(url) = config.pointer_mut("/extenders/0/urlPrefix") {
            *url = format!("http://{extender}").into();
        }
        std::fs::write(file, config.to_string()).unwrap();
        self.host.spawn("kube-scheduler", self.host.command(tool("kube-scheduler")).args(&arguments))
    }
}
