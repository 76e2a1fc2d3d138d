//! Which pods get a successor before they go.

use std::sync::Arc;

use slipway_core::cluster::{Budget, Claim, Controller, OwnerRef, Pod};
use slipway_core::spec::Kind;

use crate::world::{World, app_selector, needs, one_per_node};

fn controller<'w>(world: &'w mut World, uid: &str) -> &'w mut Controller {
    Arc::make_mut(world.cluster.controllers.entry(uid.into()).or_default())
}

/// Whether a Deployment's only pod, which its disruption budget keeps, is moved all the same.
fn surges(change: impl FnOnce(&mut Pod, &mut World)) -> bool {
    let mut world = World::default();
    world.put(Kind::Autoscaler, "default", "disruption: {consolidate: true, surge: true}");
    world.group("big", 32, 128, "pricePerHour: 1.6");
    world.group("small", 2, 8, "pricePerHour: 0.1");
    let node = world.launch("big", "a");
    world.pods("web", 1, needs(250, 64), Some(&node));
    let owner = OwnerRef {
        api_version: "apps/v1".into(),
        kind: "Deployment".into(),
        name: "web".into(),
        uid: "d".into(),
    };
    controller(&mut world, "web").owner = Some(Arc::new(owner));
    controller(&mut world, "d").replicas = Some(1);
    let budget = Budget {
        namespace: "default".into(),
        selector: app_selector("web"),
        current_healthy: 1,
        desired_healthy: 1,
        ..Budget::default()
    };
    world.cluster.budgets.insert("web".into(), Arc::new(budget));

    let mut pod = Pod::clone(world.cluster.pods.values().next().unwrap());
    Arc::make_mut(&mut pod.labels).insert("pod-template-hash".into(), "1".into());
    change(&mut pod, &mut world);
    world.cluster.pods.insert(pod.uid.clone(), Arc::new(pod));
    world.pass(7200);
    !world.moves().is_empty()
}

fn mount(pod: &mut Pod, world: &mut World, is_shared: bool) {
    pod.claims = vec!["default/data".into()];
    let claim = Claim { volume: Some("data".into()), is_shared, ..Claim::default() };
    world.cluster.claims.insert("default/data".into(), Arc::new(claim));
    world.cluster.volumes.insert("data".into(), Arc::default());
}

#[test]
fn a_lone_replica_surges_where_its_group_allows_it() {
    assert!(surges(|_, _| {}));
    assert!(surges(|pod, world| mount(pod, world, true)));
    assert!(surges(|pod, _| Arc::make_mut(&mut pod.needs).anti_affinity = one_per_node("web")));
    assert!(!surges(|_, world| {
        world.group("big", 32, 128, "pricePerHour: 1.6, disruption: {surge: false}");
    }));
}

#[test]
fn what_cannot_run_twice_is_skipped() {
    assert!(!surges(|_, world| controller(world, "d").never_surges = true));
    assert!(!surges(|_, world| controller(world, "d").replicas = Some(2)));
    assert!(!surges(|pod, world| mount(pod, world, false)));
    assert!(!surges(|pod, _| Arc::make_mut(pod.owner.as_mut().unwrap()).kind = "StatefulSet".into()));
    assert!(!surges(|pod, _| Arc::make_mut(&mut pod.needs).inline_volumes.push("vol-1".into())));
    assert!(!surges(|pod, _| {
        let mut terms = one_per_node("web");
        terms[0].topology_key = "topology.kubernetes.io/zone".into();
        Arc::make_mut(&mut pod.needs).anti_affinity = terms;
    }));
}
