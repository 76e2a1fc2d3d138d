//! Seeded properties of the wire structs.

#[path = "../../../core/tests/parsers/property.rs"]
mod property;

use serde_json::{Value as Json, json};

use self::property::{check, check_mutants, json_mutant};
use super::*;

fn reduce<W: Wire>(json: &Json) -> Result<W::Reduced, String> {
    let watched: Watched<W> = serde_json::from_str(&json.to_string()).expect("an object fails only itself");
    watched.wire.map(|wire| wire.reduce(&mut Interner::default()))
}

#[test]
fn a_damaged_object_is_reduced_or_refused_without_failing_its_page() {
    let resources = json!({"cpu": "500m", "memory": "8Ei", "nvidia.com/gpu": "1"});
    let container = json!({"name": "a", "resources": {"requests": resources}, "ports": [{"hostPort": 80}]});
    let term = json!({"labelSelector": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}, "topologyKey": "z"});
    let pod = json!({
        "containers": [container, container], "initContainers": [container], "overhead": resources,
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "tolerations": [{"operator": "Exists", "effect": "NoExecute"}], "terminationGracePeriodSeconds": 30,
        "volumes": [{"name": "v", "awsElasticBlockStore": {"volumeID": "aws://a/vol-1"}}],
    });
    let other = json!({
        "taints": [{"key": "a", "effect": "NoSchedule"}], "selector": {"matchLabels": {"a": "b"}}, "replicas": 2,
        "template": {"spec": pod}, "drivers": [{"name": "d", "allocatable": {"count": 25}}], "volumeName": "v",
    });
    let status = json!({"podIP": "10.0.0.1", "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]});
    let refusals = |json: &Json| {
        macro_rules! each {
            ($($wire:ty),+) => { [$(reduce::<$wire>(json).err()),+] };
        }
        let workloads =
            each!(Pod, Node, Namespace, Controller, DaemonSet, PinnedTemplate, CustomOwner, Budget);
        Vec::from_iter(
            workloads.into_iter().chain(each!(Claim, Volume, StorageClass, CsiNode, Attachment)).flatten(),
        )
    };
    for spec in [pod, other] {
        let whole = json!({"metadata": {"name": "a"}, "spec": spec, "status": status});
        assert_eq!(refusals(&whole), [""; 0]);
        check(200, (json_mutant(spec), json_mutant(status.clone())), |(spec, status)| {
            let json =
                json!({"metadata": {"name": "a"}, "spec": spec, "status": status, "data": {"spec": spec}});
            assert!(refusals(&json).iter().all(|why| !why.is_empty()));
        });
    }
}

#[test]
fn an_instance_is_the_last_part_of_an_aws_provider_id() {
    check_mutants(&["aws:///us-east-1a/i-0abc", "gce://p/z/i-0abc"], |text| {
        let last = &text[text.rfind('/').map_or(0, |at| at + 1)..];
        let expected = (text.starts_with("aws://") && last.starts_with("i-")).then_some(last);
        assert_eq!(
            reduce::<Node>(&json!({"spec": {"providerID": text}})).unwrap().instance.as_deref(),
            expected
        );
    });
}
