//! Pods, with what they need of a node as kube-scheduler counts it.

use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};
use slipway_core::cluster::{
    self as model, HostPort, Name, Needs, OwnerRef, Phase, Resources, Spread, effective_requests, qualified,
};
use slipway_core::drain::surge;
use slipway_core::gate::{CONDITION, template_digest};
use slipway_core::schema::Labels;
use slipway_core::taint::Toleration;
use slipway_core::text::shorten;
use slipway_core::time::Timestamp;

use super::{Condition, Interner, Meta, Wire, lenient, ours};

const MAX_MESSAGE: usize = 400;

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
        preemption_policy: String,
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
        init_container_statuses: Vec<ContainerStatus>,
        start_time: Option<Timestamp>,
        /// Before Kubernetes 1.33, in place of the condition `PodResizePending`.
        resize: String,
    }

    struct ContainerStatus {
        name: String,
        #[serde(rename = "imageID")]
        image_id: String,
        allocated_resources: Labels,
        resources: Option<Requirements>,
    }
}

impl Requirements {
    /// The API server copies a limit to a missing request in a pod, but not in a template.
    fn requested(&self) -> Resources {
        self.limits.iter().chain(&self.requests).collect()
    }
}

impl Pod {
    /// During a resize a container holds the most of what it asks, was granted and runs with. What it asks
    /// does not count once the kubelet has said that it can never have it.
    fn held_by(&self, container: &Container) -> Resources {
        let mut statuses = self.status.container_statuses.iter().chain(&self.status.init_container_statuses);
        let Some(status) = statuses.find(|status| status.name == container.name) else {
            return container.resources.requested();
        };
        let mut held: Resources = status.allocated_resources.iter().collect();
        if let Some(actual) = &status.resources {
            held.raise_to(&actual.requests.iter().collect());
        }
        if status.resources.is_none() || !self.is_resize_infeasible() {
            held.raise_to(&container.resources.requested());
        }
        held
    }

    /// An id with no `@` is that of an image which came from no registry, and is no digest to pull by.
    fn pinned_images(&self) -> Vec<String> {
        let pin = |status: &ContainerStatus| {
            let (_, digest) = status.image_id.rsplit_once('@')?;
            let mut containers = self.spec.containers.iter().chain(&self.spec.init_containers);
            let image = &containers.find(|container| container.name == status.name)?.image;
            (!image.contains('@')).then(|| format!("{image}@{digest}"))
        };
        self.status
            .container_statuses
            .iter()
            .chain(&self.status.init_container_statuses)
            .filter_map(pin)
            .collect()
    }

    fn is_resize_infeasible(&self) -> bool {
        let says_so = |found: &Condition| found.r#type == "PodResizePending" && found.reason == "Infeasible";
        self.status.resize == "Infeasible" || self.status.conditions.iter().any(says_so)
    }

    fn requests(&self) -> Resources {
        let spec = &self.spec;
        let running = spec.containers.iter().map(|container| self.held_by(container));
        let init = spec.init_containers.iter().map(|container| {
            let is_sidecar = container.restart_policy == "Always";
            (if is_sidecar { self.held_by(container) } else { container.resources.requested() }, is_sidecar)
        });
        let mut requests = effective_requests(running, init);
        let pod_level: Resources = spec.resources.requests.iter().collect();
        for name in spec.resources.requests.keys() {
            requests.set(name, pod_level.get(name));
        }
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
            match Option::<T>::deserialize(json) {
                Ok(read) => read.unwrap_or_default(),
                Err(error) => {
                    *unmodelled = Some(format!("a placement rule that cannot be read ({error})"));
                    T::default()
                }
            }
        }
        let spec = &self.spec;
        let mut unmodelled = (!spec.resource_claims.is_empty()).then(|| model::DEVICE_CLAIMS.to_owned());
        let required = |kind: &str| &spec.affinity[kind]["requiredDuringSchedulingIgnoredDuringExecution"];
        let preferred = |kind: &str| &spec.affinity[kind]["preferredDuringSchedulingIgnoredDuringExecution"];
        let mut spread: Vec<Spread> = rule(&spec.topology_spread_constraints, &mut unmodelled);
        let soft_spreads =
            spread.extract_if(.., |constraint| constraint.when_unsatisfiable != "DoNotSchedule").count();
        let prefers = |kind: &str| preferred(kind).as_array().is_some_and(|terms| !terms.is_empty());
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
            never_preempts: spec.preemption_policy == "Never",
            node_selector: spec.node_selector.clone(),
            node_affinity: rule(required("nodeAffinity"), &mut unmodelled),
            node_preferences: Deserialize::deserialize(preferred("nodeAffinity")).unwrap_or_default(),
            tolerations: tolerations.unwrap_or_default(),
            host_ports: self.host_ports(),
            affinity: rule(required("podAffinity"), &mut unmodelled),
            anti_affinity: rule(required("podAntiAffinity"), &mut unmodelled),
            spread,
            has_pod_preferences: soft_spreads > 0 || prefers("podAffinity") || prefers("podAntiAffinity"),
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
        let (needs, mut owner) = (self.needs(), self.metadata.owner());
        if owner.is_none() && self.status.phase == "Running" {
            owner = surge::former_owner(&self.metadata.annotations);
        }
        let has_template = owner.as_ref().is_some_and(OwnerRef::is_watched);
        let containers_digest = (!has_template).then(|| interner.names.share(self.containers_digest()));
        let containers_written = self.metadata.containers_written();
        // A scheduler's binding leaves no mark in the managed fields.
        let is_pinned = needs.names_a_node() || self.metadata.writes_of("nodeName").next().is_some();
        let is_nominated_by_us =
            self.status.nominated_node_name.is_some() && self.metadata.is_nominated_by_us();
        let pinned_images = self.pinned_images();
        let Pod { metadata, spec, status } = self;
        let condition = |name: &str| status.conditions.iter().find(|condition| condition.r#type == name);
        let refusal = condition("PodScheduled")
            .filter(|scheduled| scheduled.status == "False" && scheduled.reason == "Unschedulable");
        let claim = |volume: &Volume| {
            let ephemeral = volume.ephemeral.map(|_| format!("{}-{}", metadata.name, volume.name));
            let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
            Some(qualified(&metadata.namespace, &named.or(ephemeral)?))
        };
        let mut name = |name: Option<String>| {
            name.filter(|name| !name.is_empty()).map(|name| interner.names.share(name))
        };
        model::Pod {
            claims: spec.volumes.iter().filter_map(claim).collect(),
            node: name(spec.node_name),
            nominated_node: name(status.nominated_node_name.clone()),
            is_nominated_by_us,
            scheduler_message: name(refusal.map(|refusal| shorten(&refusal.message, MAX_MESSAGE))),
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
            readiness_changed: condition("Ready").and_then(|ready| ready.last_transition_time),
            pinned_images: (!pinned_images.is_empty()).then(|| interner.images.share(pinned_images)),
            unschedulable: refusal.is_some(),
            unschedulable_since: refusal.and_then(|refusal| refusal.last_transition_time),
            is_pinned,
            started: status.start_time,
            ip: status.pod_ip.parse().ok(),
            created: metadata.creation_timestamp.unwrap_or_default(),
            deleted: metadata.deletion_timestamp,
            grace: Duration::from_secs(spec.termination_grace_period_seconds.map_or(30, i64::unsigned_abs)),
            checks_condition: condition(CONDITION)
                .map(|condition| interner.conditions.share(model::Condition::from(condition))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced(pod: Json) -> model::Pod {
        serde_json::from_str::<Pod>(&pod.to_string()).unwrap().reduce(&mut Interner::default())
    }

    #[test]
    fn a_resize_in_progress_is_read_as_the_scheduler_reads_it() {
        let infeasible = json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]);
        for (asked, granted, actual, conditions, held) in [
            ("3", "1", "1", json!([]), 3000),
            ("1", "2", "1", json!([]), 2000),
            ("1", "1", "2", json!([]), 2000),
            ("64", "1", "1", infeasible, 1000),
        ] {
            let container =
                json!([{"name": "a", "restartPolicy": "Always", "resources": {"requests": {"cpu": asked}}}]);
            let status = json!([
                {"name": "a", "allocatedResources": {"cpu": granted}, "resources": {"requests": {"cpu": actual}}}
            ]);
            for (kind, statuses) in
                [("containers", "containerStatuses"), ("initContainers", "initContainerStatuses")]
            {
                let pod = json!({"spec": {kind: container}, "status": {statuses: status, "conditions": conditions}});
                assert_eq!(reduced(pod).needs.requests.cpu, held, "{kind}: {asked} {granted} {actual}");
            }
        }
    }

    #[test]
    fn the_schedulers_refusal_the_start_and_the_preemption_policy_are_kept() {
        let time = "2026-01-01T00:00:00Z";
        let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable",
            "message": "0/1 nodes are available", "lastTransitionTime": time});
        let pod = reduced(
            json!({"spec": {"preemptionPolicy": "Never"}, "status": {"startTime": time, "conditions": [refused]}}),
        );
        assert_eq!(pod.scheduler_message.as_deref(), Some("0/1 nodes are available"));
        assert_eq!([pod.unschedulable_since, pod.started], [time.parse().ok(); 2]);
        assert!(pod.needs.never_preempts);
    }

    #[test]
    fn the_digest_that_the_kubelet_pulled_and_the_last_change_of_readiness_are_kept() {
        let time = "2026-01-01T00:00:00Z";
        let containers = json!([{"name": "pulled", "image": "web:1"}, {"name": "loaded", "image": "side:1"}]);
        let status = json!({
            "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": time}],
            "containerStatuses": [{"name": "loaded", "imageID": "sha256:bb"}, {"name": "pulled", "imageID": "r.io/web@sha256:aa"}],
        });
        let pod = reduced(json!({"spec": {"containers": containers}, "status": status}));
        assert_eq!(*pod.pinned_images.unwrap(), ["web:1@sha256:aa"]);
        assert_eq!(pod.readiness_changed, time.parse().ok());
    }

    #[test]
    fn a_nomination_is_ours_only_while_we_own_the_field() {
        let is_ours = |manager: &str, field: &str| {
            let owners =
                json!([{"manager": manager, "subresource": "status", "fieldsV1": {"f:status": {field: {}}}}]);
            reduced(json!({"metadata": {"managedFields": owners}, "status": {"nominatedNodeName": "n"}}))
                .is_nominated_by_us
        };
        assert!(is_ours("slipway-nominator", "f:nominatedNodeName"));
        assert!(!is_ours("kube-scheduler", "f:nominatedNodeName"));
        assert!(!is_ours("slipway-nominator", "f:phase"));
    }

    #[test]
    fn every_kind_of_preference_is_noticed() {
        let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]});
        let spread = |when: &str| json!({"topologySpreadConstraints": [{"whenUnsatisfiable": when}]});
        let has_preferences = |spec: Json| reduced(json!({"spec": spec})).needs.has_preferences();
        for kind in ["nodeAffinity", "podAffinity", "podAntiAffinity"] {
            assert!(has_preferences(json!({"affinity": {kind: preferred}})), "{kind}");
        }
        assert!(has_preferences(spread("ScheduleAnyway")));
        assert!(!has_preferences(spread("DoNotSchedule")));
    }

    #[test]
    fn a_pod_is_pinned_if_its_maker_chose_its_node() {
        let written = json!([{"time": "2026-01-01T00:00:00Z", "fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
        assert!(
            reduced(json!({"metadata": {"managedFields": written}, "spec": {"nodeName": "n"}})).is_pinned
        );
        assert!(reduced(json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "n"}}})).is_pinned);
        assert!(!reduced(json!({"spec": {"nodeName": "n"}})).is_pinned);
    }
}
