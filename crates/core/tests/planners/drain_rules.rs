//! What a drain does with each pod, and which pods keep their node.

use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{Budget, OwnerRef, Phase, Pod};
use slipway_core::drain::Rules;
use slipway_core::spec::Kind;
use slipway_core::taint::Toleration;

use crate::world::{World, app_selector, needs};

const SAFE: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// The fate of a running pod of a ReplicaSet of two, after `change`.
fn fate(change: impl FnOnce(&mut Pod, &mut World)) -> String {
    let mut world = World::default();
    world.pass(3600);
    world.pods("web", 2, needs(1, 1), Some("a"));
    let mut pod = (**world.cluster.pods.values().next().unwrap()).clone();
    change(&mut pod, &mut world);
    format!("{:?}", world.judge(|judge| Rules::new(&world.config.settings(), judge).fate(&pod)))
}

fn annotate(pod: &mut Pod, key: &str, value: &str) {
    Arc::make_mut(&mut pod.annotations).insert(key.into(), value.into());
}

fn tolerate_all(pod: &mut Pod) {
    Arc::make_mut(&mut pod.needs).tolerations.push(Toleration { key: None, ..Toleration::exists("") });
}

fn owner(pod: &mut Pod) -> &mut OwnerRef {
    Arc::make_mut(pod.owner.as_mut().unwrap())
}

fn budget(world: &mut World, name: &str, budget: Budget) {
    world.cluster.budgets.insert(
        name.into(),
        Arc::new(Budget {
            namespace: "default".into(),
            name: name.into(),
            selector: app_selector("web"),
            ..budget
        }),
    );
}

macro_rules! expect {
    ($($expected:literal, |$pod:pat_param, $world:pat_param| $change:expr;)+) => {$(
        let found = fate(|$pod, $world| {
 let _changed = $change;
 });
        assert!(found.starts_with($expected), "{}: {found}", stringify!($change));
    )+};
}

#[test]
fn each_rule_gives_its_verdict() {
    expect! {
        "Move", |_, _| 0;
        "Ignore", |pod, _| annotate(pod, "kubernetes.io/config.mirror", "");
        "Ignore", |pod, _| pod.phase = Phase::Finished;
        "Await", |pod, world| pod.deleted = Some(world.now);
        "Ignore", |pod, world| pod.deleted = Some(world.now - Duration::from_secs(31));
        "Daemon", |pod, _| owner(pod).kind = "DaemonSet".into();
        "Evict", |pod, _| Arc::make_mut(&mut pod.needs).priority = -11;
        "Block(NoController", |pod, _| pod.owner = None;
        "Block(MissingController", |_, world| world.cluster.controllers.clear();
        "Block(CustomController", |pod, _| owner(pod).kind = "Cluster".into();
        "Block(TooFewReplicas", |_, world| world.put(Kind::Autoscaler, "default", "drain: {minReplicaCount: 3}");
        "Move", |_, world| world.put(Kind::Autoscaler, "default", "drain: {minReplicaCount: 2}");
        "Block(TooFewReplicas", |pod, world| {
            (owner(pod).api_version, owner(pod).kind) = ("v1".into(), "ReplicationController".into());
            world.put(Kind::Autoscaler, "default", "drain: {minReplicaCount: 3}")
        };
        "Block(System", |pod, _| pod.namespace = "kube-system".into();
        "Block(LocalStorage", |pod, _| Arc::make_mut(&mut pod.needs).local_volumes.push("cache".into());
        "Move", |pod, _| (Arc::make_mut(&mut pod.needs).local_volumes.push("cache".into()), annotate(pod, &format!("{SAFE}-local-volumes"), "logs, cache"));
        "Move", |pod, _| (pod.owner.take(), annotate(pod, SAFE, "true"));
        "Block(ToleratesDrain", |pod, _| tolerate_all(pod);
        "Move", |pod, _| (tolerate_all(pod), annotate(pod, SAFE, "true"));
        "Block(Gate", |pod, _| (annotate(pod, "slipway.dev/checks", "smoke"), pod.scheduler = "slipway".into());
    }
}

#[test]
fn do_not_evict_always_wins() {
    expect! {
        "Block(Protected", |pod, _| (annotate(pod, SAFE, "false"), pod.namespace = "kube-system".into());
        "Block(Protected", |pod, _| (annotate(pod, SAFE, "on-completion"), Arc::make_mut(&mut pod.needs).priority = -11);
        "Block(Protected", |pod, _| (annotate(pod, SAFE, "true"), annotate(pod, "karpenter.sh/do-not-disrupt", "true"));
        "Block(Protected", |pod, _| annotate(pod, "atlassian.com/no-delete", "busy");
        "Ignore", |pod, _| (annotate(pod, SAFE, "false"), owner(pod).kind = "DaemonSet".into());
    }
}

#[test]
fn budgets_are_judged_as_the_eviction_api_will() {
    let open = || Budget { disruptions_allowed: 1, ..Default::default() };
    expect! {
        "Move", |_, world| budget(world, "a", open());
        "Block(Budget", |pod, world| (budget(world, "a", Budget::default()), annotate(pod, SAFE, "true"));
        "Block(Budget", |_, world| budget(world, "a", Budget { stale: true, ..open() });
        "Block(SeveralBudgets", |_, world| (budget(world, "a", open()), budget(world, "b", open()));
        "Move", |pod, world| (budget(world, "a", Budget::default()), pod.phase = Phase::Pending);
        "Move", |pod, world| (budget(world, "a", Budget { always_allows_unhealthy: true, ..Default::default() }), pod.ready = false);
        "Block(Budget", |pod, world| (budget(world, "a", Budget { desired_healthy: 2, current_healthy: 1, ..Default::default() }), pod.ready = false);
    }
}

#[test]
fn a_stateful_sets_pod_is_judged_by_the_template_that_it_would_come_back_from() {
    let mut world = World::default();
    world.pods("db", 1, needs(1, 1), Some("a"));
    let mut old = (**world.cluster.pods.values().next().unwrap()).clone();
    (owner(&mut old).kind, old.scheduler) = ("StatefulSet".into(), "slipway".into());
    let made_from = |hash: &str| {
        let labels = [("controller-revision-hash", hash), ("slipway.dev/version", hash)];
        Pod { labels: Arc::new(labels.map(|(key, value)| (key.into(), value.into())).into()), ..old.clone() }
    };
    let (old, new) = (made_from("v1"), made_from("v2"));
    world
        .cluster
        .pinned_templates
        .extend(["default/v1", "default/v2"].map(|name| (name.into(), Arc::default())));
    world.put(Kind::Check, "smoke", "external: {}");
    world.put(Kind::Gate, "all", "checks: [smoke]");
    let fate = |world: &mut World, update: &str| {
        Arc::make_mut(world.cluster.controllers.get_mut("db").unwrap()).update_revision = Some(update.into());
        format!("{:?}", world.judge(|judge| Rules::new(&world.config.settings(), judge).fate(&old)))
    };

    world.release(&old);
    assert_eq!(fate(&mut world, "v1"), "Move");
    assert!(fate(&mut world, "v2").contains("no pod has yet been made from the new template"));
    world.cluster.pods.insert("new".into(), Arc::new(new.clone()));
    assert!(fate(&mut world, "v2").contains("waiting for smoke"));
    world.release(&new);
    assert_eq!(fate(&mut world, "v2"), "Move");
}
