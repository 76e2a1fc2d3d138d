//! What a group costs, beside what its pods would cost if packed perfectly.

use std::sync::Arc;

use slipway_core::autoscale::bills;
use slipway_core::cloud::Market;

use crate::rig::Rig;
use crate::shop::Shop;
use crate::world::{needs, needs_resource};

/// The cost and the packed cost of the one group, in cents.
fn cents(rig: &mut Rig) -> [i64; 2] {
    let bill = bills(&rig.step().plans.fleet, &rig.world.cluster).remove(0);
    [bill.cost.per_hour, bill.packed].map(|dollars| (dollars * 100.0).round() as i64)
}

#[test]
fn the_scarcest_resource_sets_the_packed_cost() {
    // Two nodes of 4 CPUs, 16 GiB and 110 pods.
    for (pods, cpu, memory_mib, packed) in
        [(0, 0, 0, 0), (2, 1000, 64, 50), (2, 100, 6144, 75), (88, 1, 1, 80)]
    {
        let (mut rig, nodes) = Rig::new(2, "pricePerHour: 1", "");
        rig.world.pods("web", pods, needs(cpu, memory_mib), Some(&nodes[0]));
        assert_eq!(cents(&mut rig), [200, packed], "{pods} of {cpu}m and {memory_mib}Mi");
    }
}

#[test]
fn a_gpu_in_use_is_paid_for_whatever_else_is_requested() {
    let (mut rig, nodes) = Rig::new(2, "pricePerHour: 1", "");
    for node in &nodes {
        rig.world.node(node).allocatable.set("nvidia.com/gpu", 1);
    }
    rig.world.pods("training", 1, needs_resource("nvidia.com/gpu", 1), Some(&nodes[0]));
    assert_eq!(cents(&mut rig), [200, 100]);
}

#[test]
fn daemons_take_room_and_pending_pods_cost_nothing() {
    let (mut rig, nodes) = Rig::new(1, "pricePerHour: 1, maxSize: 1", "");
    rig.world.pods("logs", 1, needs(2000, 64), Some(&nodes[0]));
    rig.world.edit_pods("logs", |pod| Arc::make_mut(pod.owner.as_mut().unwrap()).kind = "DaemonSet".into());
    rig.world.pods("web", 1, needs(1000, 64), Some(&nodes[0]));
    rig.world.pods("pending", 1, needs(9000, 64), None);
    assert_eq!(cents(&mut rig), [100, 50]);
}

#[test]
fn a_fleet_is_measured_against_types_that_it_does_not_run() {
    let mut shop = Shop::new("", "", "");
    shop.run();
    let node = shop.add_node("r5.4xlarge", Market::OnDemand);
    shop.rig.world.pods("web", 15, needs(1000, 64), Some(&node));
    shop.run();
    let [cost, packed] = cents(&mut shop.rig);
    assert!(cost == 104 && (30..=65).contains(&packed), "{cost} {packed}");
}
