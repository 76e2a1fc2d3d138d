//! Growing and shrinking together reach a fixed point.

use std::collections::HashMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use slipway_core::cluster::{HOSTNAME_LABEL, Needs, Resources, Spread, ZONE_LABEL};

use crate::world::{World, app_selector, needs, one_per_node};

fn random_world(random: &mut StdRng) -> World {
    let mut world = World::default();
    for n in 0..random.random_range(1..=3) {
        let (cpu, more) = (4 << random.random_range(0..3), format!("minSize: {}", random.random_range(0..2)));
        world.group(&format!("g{n}"), cpu, cpu << random.random_range(1..4), &more).zones =
            vec!["a".into(), "b".into()];
    }
    for app in (0..random.random_range(1..8)).map(|n| format!("app{n}")) {
        let mut needs: Needs = needs(random.random_range(1..40) * 100, random.random_range(1..32) * 256);
        let spread = |key: &str| {
            vec![Spread {
                max_skew: 1,
                topology_key: key.into(),
                label_selector: app_selector(&app),
                ..Default::default()
            }]
        };
        match random.random_range(0..8) {
            0 => needs.anti_affinity = one_per_node(&app),
            1 => needs.spread = spread(HOSTNAME_LABEL),
            2 => needs.spread = spread(ZONE_LABEL),
            _ => {}
        }
        world.pods(&app, random.random_range(1..20), needs, None);
    }
    world
}

/// Carries plans out until nothing has changed for an hour. Returns the nodes added after the first removal.
fn settle(world: &mut World, seed: u64) -> usize {
    let (mut quiet_rounds, mut has_removed, mut regrown) = (0, false, 0);
    for _ in 0..200 {
        world.schedule();
        let growth = world.request().growth;
        for (name, growth) in &growth {
            for zone in &growth.zones {
                world.launch(name, zone);
            }
        }
        if has_removed {
            regrown += growth.values().map(|growth| growth.zones.len()).sum::<usize>();
        }
        world.schedule();
        let removals = world.plan().1.removals;
        for removal in &removals {
            world.terminate(&removal.node.name);
        }
        has_removed |= !removals.is_empty();
        quiet_rounds = if growth.is_empty() && removals.is_empty() { quiet_rounds + 1 } else { 0 };
        if quiet_rounds == 12 {
            return regrown;
        }
        world.pass(300);
    }
    panic!("seed {seed} does not settle");
}

/// Knows nothing of `fit`.
fn audit(world: &World, seed: u64) {
    let mut used: HashMap<_, Resources> = HashMap::new();
    for pod in world.cluster.pods.values() {
        used.entry(pod.node.clone().unwrap_or_else(|| panic!("seed {seed}: {pod} has no node")))
            .or_default()
            .add(&pod.needs.requests);
    }
    assert!(
        used.iter().all(|(node, used)| used
            .iter()
            .all(|(name, amount)| amount <= world.cluster.nodes[node].allocatable.get(name))),
        "seed {seed}"
    );
    assert!(
        world.config.node_groups.iter().all(|(name, group)| world.cloud[name].desired >= group.spec.min_size),
        "seed {seed}"
    );
}

#[test]
fn grow_and_shrink_reach_a_fixed_point_and_do_not_oscillate() {
    let mut regrown = 0;
    for seed in 0..100 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut world = random_world(&mut random);
        regrown += settle(&mut world, seed);
        audit(&world, seed);

        let mut uids: Vec<_> = world.cluster.pods.keys().cloned().collect();
        uids.sort();
        for uid in &uids {
            if random.random_bool(0.6) {
                world.cluster.pods.remove(uid);
            }
        }
        regrown += settle(&mut world, seed);
        audit(&world, seed);

        world.cluster.pods.clear();
        settle(&mut world, seed);
        assert_eq!(
            world.cluster.nodes.len() as u32,
            world.config.node_groups.values().map(|group| group.spec.min_size).sum::<u32>(),
            "seed {seed}"
        );
    }
    // The scheduler may place evicted pods otherwise than the plan did, which can cost a node now and then.
    assert!(regrown <= 10, "{regrown} nodes were bought back");
}
