//! Each test plans the same cluster with and without one setting.

use std::sync::Arc;

use slipway_core::canary::{Place, daemon_set, places};
use slipway_core::cluster::{GPU, Needs, OwnerRef, Pod};
use slipway_core::scale_down::Stay;
use slipway_core::spec::Kind;
use slipway_core::taint::{Taint, TaintEffect};

use crate::world::{World, needs};

/// The group `main`, with nodes of 4 cores.
fn world<const N: usize>(settings: &str, group: &str) -> (World, [String; N]) {
    let mut world = World::default();
    world.put(Kind::Autoscaler, "default", settings);
    world.group("main", 4, 16, group);
    let nodes = [(); N].map(|()| world.launch("main", "a"));
    (world, nodes)
}

fn stay(world: &mut World, node: &str) -> Stay {
    world.plan().1.stays[node].clone()
}

fn edit_pods(world: &mut World, edit: impl Fn(&mut Pod)) {
    for pod in world.cluster.pods.values_mut() {
        edit(Arc::make_mut(pod));
    }
}

fn owner(api_version: &str, kind: &str) -> Option<Arc<OwnerRef>> {
    Some(Arc::new(OwnerRef { api_version: api_version.into(), kind: kind.into(), ..OwnerRef::default() }))
}

#[test]
fn delay_after_delete_keeps_a_group_that_has_just_lost_a_node() {
    let is_kept = |delay: &str| {
        let (mut world, [node]) = world(&format!("scaleDown: {{unneededTime: 0s, {delay}}}"), "");
        world.plan();
        world.memory.get_mut("main").unwrap().shrank_at = Some(world.now);
        world.pass(59);
        matches!(stay(&mut world, &node), Stay::CoolingDown("its group lost a node", _))
    };
    assert_eq!(["", "delayAfterDelete: 1m", "delayAfterDelete: 59s"].map(is_kept), [false, true, false]);
}

#[test]
fn the_gpu_threshold_of_the_group_wins_over_the_autoscalers() {
    let judged = |settings: &str, group: &str| {
        let (mut world, [node]) = world(settings, group);
        world.node(&node).allocatable.set(GPU, 4);
        let mut with_gpus = needs(100, 64);
        with_gpus.requests.set(GPU, 3);
        world.pods("train", 1, with_gpus, Some(&node));
        stay(&mut world, &node)
    };
    let at = |threshold| format!("scaleDown: {{gpuUtilizationThreshold: {threshold}}}");
    assert_eq!(judged("", ""), Stay::Busy { used: 0.75, threshold: 0.5 });
    assert_eq!(judged(&at(0.6), ""), Stay::Busy { used: 0.75, threshold: 0.6 });
    assert_eq!(judged(&at(0.6), &at(0.7)), Stay::Busy { used: 0.75, threshold: 0.7 });
}

#[test]
fn daemons_count_towards_utilization_unless_the_autoscaler_or_the_group_says_not() {
    let is_busy = |settings: &str, group: &str| {
        let (mut world, [node]) = world(settings, group);
        world.pods("logs", 1, needs(2000, 64), Some(&node));
        edit_pods(&mut world, |pod| pod.owner = owner("apps/v1", "DaemonSet"));
        world.pods("web", 1, needs(500, 64), Some(&node));
        matches!(stay(&mut world, &node), Stay::Busy { .. })
    };
    let ignore = "scaleDown: {ignoreDaemonSetsUtilization: true}";
    assert_eq!([is_busy("", ""), is_busy(ignore, ""), is_busy("", ignore)], [true, false, false]);
}

#[test]
fn removals_stop_only_above_both_the_unready_count_and_the_unready_share() {
    let is_stopped = |limit: &str| {
        let (mut world, nodes) = world::<8>(&format!("scaleDown: {{{limit}}}"), "");
        world.plan();
        for node in &nodes[..4] {
            world.node(node).ready = false;
        }
        stay(&mut world, &nodes[7]) == Stay::ClusterUnready
    };
    assert_eq!(["", "okUnreadyCount: 4", "maxUnreadyPercent: 50"].map(is_stopped), [true, false, false]);
}

#[test]
fn a_pod_younger_than_new_pod_delay_buys_nothing_yet() {
    let (mut world, []) = world("scaleUp: {newPodDelay: 30s}", "");
    world.pods("web", 1, needs(100, 64), None);
    world.pass(29);
    assert_eq!(world.growth(), "");
    world.pass(1);
    assert_eq!(world.growth(), "main:1");
}

#[test]
fn a_pod_below_the_priority_cutoff_buys_nothing() {
    let growth = |cutoff: i32| {
        let (mut world, []) = world(&format!("scaleUp: {{priorityCutoff: {cutoff}}}"), "");
        world.pods("web", 1, Needs { priority: 5, ..needs(100, 64) }, None);
        world.growth()
    };
    assert_eq!([5, 6].map(growth), ["main:1", ""]);
}

#[test]
fn each_kind_of_pod_keeps_its_node_until_its_own_setting_is_off() {
    type Edit = fn(&mut Pod);
    let kinds: [(&str, Edit); 3] = [
        ("skipNodesWithSystemPods", |pod| pod.namespace = "kube-system".into()),
        ("skipNodesWithCustomControllerPods", |pod| pod.owner = owner("example.com/v1", "Shard")),
        ("skipNodesWithLocalStorage", |pod| Arc::make_mut(&mut pod.needs).local_volumes.push("tmp".into())),
    ];
    for (kind, edit) in kinds {
        for (turned_off, _) in kinds {
            let (mut world, [node, _]) = world(&format!("drain: {{{turned_off}: false}}"), "");
            world.pods("web", 1, needs(100, 64), Some(&node));
            edit_pods(&mut world, edit);
            let is_blocked = matches!(stay(&mut world, &node), Stay::Blocked(..));
            assert_eq!(is_blocked, kind != turned_off, "{kind}, with {turned_off} off");
        }
    }
}

#[test]
fn a_startup_taint_keeps_a_node_starting_and_neither_it_nor_a_status_taint_is_learned() {
    let seen = |setting: &str| {
        let (mut world, [node]) = world(&format!("scaleUp: {{{setting}}}"), "");
        world.node(&node).taints.push(Taint::new("warming", "", TaintEffect::NoSchedule));
        let is_learned = !world.fleet().groups[0].shapes[0].slot.node.taints.is_empty();
        (stay(&mut world, &node) == Stay::Starting, is_learned)
    };
    assert_eq!(seen(""), (false, true));
    assert_eq!(seen("startupTaints: [warming]"), (true, false));
    assert_eq!(seen("statusTaints: [warming]"), (false, false));
}

#[test]
fn groups_that_differ_in_a_label_are_balanced_once_it_is_ignored() {
    let growth = |ignored: &str| {
        let mut world = World::default();
        let settings = format!("scaleUp: {{balanceSimilarGroups: true, balancingIgnoreLabels: [{ignored}]}}");
        world.put(Kind::Autoscaler, "default", &settings);
        let launch = world.group("a", 4, 16, "").launch.clone();
        let other = world.group("b", 4, 16, "");
        other.launch = launch;
        other.tags.insert("k8s.io/cluster-autoscaler/node-template/label/rack".into(), "7".into());
        world.pods("web", 4, needs(3000, 64), None);
        world.plan().0.growth.len()
    };
    assert_eq!(["row", "rack"].map(growth), [1, 2]);
}

fn canary_pod(spec: &str) -> serde_json::Value {
    let mut world = World::default();
    world.put(Kind::Canary, "probe", spec);
    daemon_set("probe", &world.config.canaries["probe"].spec, "image")["spec"]["template"]["spec"].take()
}

#[test]
fn a_canary_stays_off_the_control_plane_unless_it_is_included() {
    let is_placed = |spec: &str| {
        let (mut world, [node]) = world("", "");
        world.put(Kind::Canary, "probe", spec);
        world.node(&node).labels.insert("node-role.kubernetes.io/control-plane".into(), String::new());
        let (_, place) = places("probe", &world.config.canaries["probe"].spec, &world.cluster).remove(0);
        matches!(place, Place::Missing(_))
    };
    assert_eq!(["", "includeControlPlane: true"].map(is_placed), [false, true]);
}

#[test]
fn a_canarys_pod_keeps_its_toleration_seconds() {
    let pod =
        canary_pod("tolerations: [{key: spot, operator: Exists, effect: NoExecute, tolerationSeconds: 45}]");
    let own = pod["tolerations"].as_array().unwrap().iter().find(|toleration| toleration["key"] == "spot");
    assert_eq!(own.unwrap()["tolerationSeconds"], 45);
}

#[test]
fn a_canary_belongs_only_on_nodes_that_its_namespace_selects() {
    let belongs = |spec: &str| {
        let (mut world, [_]) = world("", "");
        world.put(Kind::Canary, "probe", spec);
        let (_, place) = places("probe", &world.config.canaries["probe"].spec, &world.cluster).remove(0);
        place != Place::Irrelevant
    };
    assert_eq!(["", "namespaceNodeSelector: tier=edge"].map(belongs), [true, false]);
}
