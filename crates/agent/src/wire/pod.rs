use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};
use slipway_core::cluster::{
    self as model, HostPort, Name, Needs, OwnerRef, Phase, Resources, Spread, effective_requests, qualified,
};
use slipway_core::gate::{CONDITION, template_digest};
use slipway_core::schema::Labels;
use slipway_core::taint::Toleration;

use super::{Condition, Interner, Meta, Wire, lenient, ours};

lenient! {
    /// Also a pod template.
    pub struct Pod {
        pub metadata: Meta,
        spec: Spec,
        status: Status,
    }

    struct Spec {
        node_name: Option<String>,
        scheduler_name: String,
        scheduling_gates: Vec<Named>,
        priority: i32,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        overhead: Labels,
        resources: Requirements,
        node_selector: Labels,
        affinity: Json,
        topology_spread_constraints: Json,
        tolerations: Vec<WireToleration>,
        volumes: Vec<Volume>,
        resource_claims: Vec<IgnoredAny>,
        host_network: bool,
        termination_grace_period_seconds: Option<i64>,
    }

    struct Named {
        name: String,
    }

    struct Container {
        name: String,
        image: String,
        resources: Requirements,
        ports: Vec<Port>,
        restart_policy: String,
        command: Option<Box<RawValue>>,
        args: Option<Box<RawValue>>,
        env: Option<Box<RawValue>>,
        env_from: Option<Box<RawValue>>,
    }

    struct Requirements {
        requests: Labels,
        limits: Labels,
    }

    struct Port {
        container_port: u16,
        host_port: u16,
        protocol: Option<String>,
        #[serde(rename = "hostIP")]
        host_ip: String,
    }

    struct WireToleration {
        key: String,
        operator: String,
        value: String,
        effect: String,
    }

    struct Volume {
        name: String,
        persistent_volume_claim: Option<ClaimSource>,
        ephemeral: Option<IgnoredAny>,
        empty_dir: Option<EmptyDir>,
        host_path: Option<IgnoredAny>,
        aws_elastic_block_store: Option<super::storage::Ebs>,
    }

    struct ClaimSource {
        claim_name: String,
    }

    struct EmptyDir {
        medium: String,
    }

    struct Status {
        phase: String,
        conditions: Vec<Condition>,
        nominated_node_name: Option<String>,
        #[serde(rename = "podIP")]
        pod_ip: String,
        container_statuses: Vec<ContainerStatus>,
    }

    struct ContainerStatus {
        name: String,
        allocated_resources: Labels,
    }
}

impl Requirements {
    /// The API server copies a limit to a missing request in a pod, but not in a template.
    fn requested(&self) -> Resources {
        self.limits.iter().chain(&self.requests).collect()
    }
}

impl Pod {
    fn requests(&self) -> Resources {
        let spec = &self.spec;
        // While a container shrinks in place, it still holds what it was given.
        let held = |container: &Container| {
            let mut requests = container.resources.requested();
            let status = self.status.container_statuses.iter().find(|status| status.name == container.name);
            status
                .into_iter()
                .for_each(|status| requests.raise_to(&status.allocated_resources.iter().collect()));
            requests
        };
        let init = spec
            .init_containers
            .iter()
            .map(|container| (container.resources.requested(), container.restart_policy == "Always"));
        let mut requests = effective_requests(spec.containers.iter().map(held), init);
        let pod_level: Resources = spec.resources.requests.iter().collect();
        spec.resources.requests.keys().for_each(|name| requests.set(name, pod_level.get(name)));
        requests.add(&spec.overhead.iter().collect());
        Resources { pods: 1, ..requests }
    }

    /// Admission adds much to a pod's spec, so only what its containers run stands for a pod with no template.
    fn containers_digest(&self) -> String {
        let containers = self.spec.containers.iter().chain(&self.spec.init_containers);
        let call = |c: &Container| json!({"command": c.command, "args": c.args, "env": c.env, "envFrom": c.env_from});
        template_digest(&json!({"spec": {"containers": containers.map(call).collect::<Vec<_>>()}}))
    }

    fn host_ports(&self) -> Vec<HostPort> {
        let sidecars =
            self.spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
        let host_port = |port: &Port| HostPort {
            port: if self.spec.host_network { port.container_port } else { port.host_port },
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            ip: Some(port.host_ip.clone()).filter(|ip| !ip.is_empty() && ip != "0.0.0.0"),
        };
        self.spec
            .containers
            .iter()
            .chain(sidecars)
            .flat_map(|container| &container.ports)
            .map(host_port)
            .filter(|port| port.port > 0)
            .collect()
    }

    pub(super) fn needs(&self) -> Needs {
        /// A rule in a form from a later Kubernetes makes the pod one that is not modelled.
        fn rule<T: DeserializeOwned + Default>(json: &Json, unmodelled: &mut Option<String>) -> T {
            let read = Option::<T>::deserialize(json).map_err(|error| {
                *unmodelled = Some(format!("a placement rule that cannot be read ({error})"))
            });
            read.ok().flatten().unwrap_or_default()
        }
        let spec = &self.spec;
        let mut unmodelled = (!spec.resource_claims.is_empty()).then(|| "device claims".to_owned());
        let required = |kind: &str| &spec.affinity[kind]["requiredDuringSchedulingIgnoredDuringExecution"];
        let mut spread: Vec<Spread> = rule(&spec.topology_spread_constraints, &mut unmodelled);
        spread.retain(|constraint| constraint.when_unsatisfiable == "DoNotSchedule");
        let tolerations: Option<Vec<_>> = spec.tolerations.iter().map(WireToleration::reduce).collect();
        if tolerations.is_none() {
            unmodelled = Some("a toleration of an unknown kind".into());
        }
        let is_local = |volume: &&Volume| {
            volume.host_path.is_some() || volume.empty_dir.as_ref().is_some_and(|dir| dir.medium != "Memory")
        };
        Needs {
            requests: self.requests(),
            priority: spec.priority,
            node_selector: spec.node_selector.clone(),
            node_affinity: rule(required("nodeAffinity"), &mut unmodelled),
            tolerations: tolerations.unwrap_or_default(),
            host_ports: self.host_ports(),
            affinity: rule(required("podAffinity"), &mut unmodelled),
            anti_affinity: rule(required("podAntiAffinity"), &mut unmodelled),
            spread,
            inline_volumes: spec
                .volumes
                .iter()
                .filter_map(|volume| Some(volume.aws_elastic_block_store.as_ref()?.handle()))
                .collect(),
            local_volumes: spec.volumes.iter().filter(is_local).map(|volume| volume.name.clone()).collect(),
            unmodelled,
        }
    }
}

impl WireToleration {
    fn reduce(&self) -> Option<Toleration> {
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        Some(Toleration {
            key: given(&self.key),
            operator: given(&self.operator).as_deref().unwrap_or("Equal").parse().ok()?,
            value: given(&self.value),
            effect: given(&self.effect).map(|effect| effect.parse()).transpose().ok()?,
            toleration_seconds: None,
        })
    }
}

impl Wire for Pod {
    type Reduced = model::Pod;

    fn meta(&self) -> &Meta {
        &self.metadata
    }

    fn key(meta: &Meta) -> Name {
        meta.uid.as_str().into()
    }

    fn own_key(pod: &model::Pod) -> Option<Name> {
        Some(pod.uid.clone())
    }

    fn owner(pod: &model::Pod) -> Option<&OwnerRef> {
        pod.owner.as_deref()
    }

    fn began_to_wait(before: Option<&model::Pod>, now: &model::Pod) -> bool {
        let waits =
            |pod: &model::Pod| pod.is_waiting() && (pod.unschedulable || !pod.scheduling_gates.is_empty());
        waits(now) && !before.is_some_and(waits)
    }

    fn reduce(self, interner: &mut Interner) -> model::Pod {
        let (needs, owner) = (self.needs(), self.metadata.owner());
        let has_template = owner.as_ref().is_some_and(OwnerRef::is_watched);
        let containers_digest = (!has_template).then(|| interner.names.share(self.containers_digest()));
        let containers_written = self.metadata.containers_written();
        let Pod { metadata, spec, status } = self;
        let condition = |name: &str| status.conditions.iter().find(|condition| condition.r#type == name);
        let claim = |volume: &Volume| {
            let ephemeral = volume.ephemeral.map(|_| format!("{}-{}", metadata.name, volume.name));
            Some(qualified(
                &metadata.namespace,
                &volume
                    .persistent_volume_claim
                    .as_ref()
                    .map(|source| source.claim_name.clone())
                    .or(ephemeral)?,
            ))
        };
        let mut name = |name: Option<String>| {
            name.filter(|name| !name.is_empty()).map(|name| interner.names.share(name))
        };
        model::Pod {
            claims: spec.volumes.iter().filter_map(claim).collect(),
            node: name(spec.node_name),
            nominated_node: name(status.nominated_node_name.clone()),
            uid: metadata.uid.into(),
            namespace: interner.names.share(metadata.namespace),
            name: metadata.name,
            resource_version: metadata.resource_version,
            labels: interner.labels.share(metadata.labels),
            annotations: interner.labels.share(ours(metadata.annotations)),
            owner: owner.map(|owner| interner.owners.share(owner)),
            containers: interner.containers.share(
                spec.containers
                    .into_iter()
                    .chain(spec.init_containers)
                    .map(|c| model::Container { name: c.name, image: c.image })
                    .collect::<Vec<_>>(),
            ),
            containers_written,
            containers_digest,
            needs: interner.needs.share(needs),
            scheduler: interner.names.share(spec.scheduler_name),
            scheduling_gates: spec.scheduling_gates.into_iter().map(|gate| gate.name).collect(),
            phase: match status.phase.as_str() {
                "Succeeded" | "Failed" => Phase::Finished,
                "Pending" | "" => Phase::Pending,
                _ => Phase::Running,
            },
            has_succeeded: status.phase == "Succeeded",
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            unschedulable: condition("PodScheduled")
                .is_some_and(|scheduled| scheduled.status == "False" && scheduled.reason == "Unschedulable"),
            ip: status.pod_ip.parse().ok(),
            created: metadata.creation_timestamp.unwrap_or_default(),
            deleted: metadata.deletion_timestamp,
            grace: Duration::from_secs(spec.termination_grace_period_seconds.map_or(30, i64::unsigned_abs)),
            checks_condition: condition(CONDITION)
                .map(|condition| interner.conditions.share(model::Condition::from(condition))),
        }
    }
}
