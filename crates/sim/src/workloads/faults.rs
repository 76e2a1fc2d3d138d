//! A small, restless cluster with some of everything, under overlapping faults.

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use slipway_core::cloud::Market;
use slipway_core::taint::{Taint, TaintEffect, Toleration};

use super::{
    C5_4XLARGE, G5_2XLARGE, HOUR, M5_2XLARGE, M5_4XLARGE, M5_XLARGE, MINUTE, R5_4XLARGE, daemons, for_gpus,
    one_of, one_per_node, spread_over_zones, with_gpus,
};
use crate::fault::{Fault, Milestone, Outage, Watch};
use crate::scenario::{Action, App, FleetPool, Machine, Pool, Scenario, Ware, ZONES};

/// Some find nothing to strike, so that about fifty do.
pub const USUAL_COUNT: u32 = 54;
/// The faults of one run strike about this far apart.
const SPACING: Duration = Duration::from_secs(150);
/// The groups get their first nodes before any fault, since one that has never had a node is not touched.
const HEAD_START: Duration = Duration::from_secs(5 * 60);

const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";

/// Faults that a run can ask to have more of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Extra {
    InstanceRefreshes,
    ManagedUpdates,
    /// Turns consolidation, replacement and surge on, and adds a Spot group, its notices and new images.
    Disruption,
    /// Gives two groups a fleet, and adds kills around launches, stock-outs and refused attachments.
    Fleets,
}

pub fn scenario(seed: u64, faults: u32, extras: &[Extra]) -> Scenario {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut scenario = Scenario {
        seed,
        pools: pools(random),
        daemons: daemons(),
        settings: json!({
            "scaleUp": {"maxNodeProvisionTime": "5m", "initialBackoff": "1m", "maxBackoff": "5m"},
            "scaleDown": {
                "unneededTime": one_of(["20s", "1m", "3m"], random),
                "delayAfterAdd": one_of(["0s", "2m"], random),
                "delayAfterFailure": "1m",
                "unreadyTime": "6m",
                "utilizationThreshold": one_of([0.5, 0.7, 1.0], random),
            },
        }),
        length: HEAD_START + faults * SPACING,
        calm: 3 * HOUR,
        ..Scenario::default()
    };
    scenario.daemons[0].admitted_cpu = one_of([0, 150], random);
    add_services(&mut scenario, random);
    add_jobs(&mut scenario, random);
    if extras.contains(&Extra::Disruption) {
        add_disruption(&mut scenario, random);
    }
    if extras.contains(&Extra::Fleets) {
        add_fleets(&mut scenario, random);
    }
    for _ in 0..faults {
        let time =
            HEAD_START + Duration::from_millis(random.random_range(0..(faults * SPACING).as_millis() as u64));
        let fault = fault(&scenario.pools, extras, random);
        scenario.at(time, Action::Strike(fault));
    }
    scenario
}

fn add_disruption(scenario: &mut Scenario, random: &mut StdRng) {
    let spot = Machine { price: M5_XLARGE.price * 0.4, ..M5_XLARGE };
    scenario.pools.push(Pool { is_spot: true, ..Pool::new("spot", spot, 8) });
    for pool in &mut scenario.pools {
        pool.announces_hooks = random.random_bool(0.5);
    }
    let budgets = [json!({"nodes": one_of(["1", "2", "4"], random)})];
    scenario.settings["disruption"] =
        json!({"consolidate": true, "replaceOutdated": true, "surge": true, "budgets": budgets});
    scenario.calm_settings = Some(scenario.settings.clone());
    scenario.settings["disruption"]["maxNodeAge"] = one_of(["40m", "90m"], random).into();
    for name in ["lone", "lone-guarded"] {
        let app = App { budget: name.ends_with("guarded").then_some(0), ..App::new(name, 400, 512) };
        scenario.at(Duration::ZERO, Action::Scale(Arc::new(app), 1));
    }
}

const WARES: [Machine; 5] = [M5_XLARGE, M5_2XLARGE, C5_4XLARGE, M5_4XLARGE, R5_4XLARGE];

fn add_fleets(scenario: &mut Scenario, random: &mut StdRng) {
    let ware = |machine: Machine| Ware {
        spot_price: Some(machine.price * random.random_range(0.3..0.6)),
        interruption_band: random.random_range(0..5),
        machine,
    };
    let fleet =
        Arc::new(FleetPool { wares: WARES.map(ware).into(), markets: vec![Market::Spot, Market::OnDemand] });
    for pool in scenario.pools.iter_mut().filter(|pool| matches!(pool.name.as_str(), "general" | "batch")) {
        pool.fleet = Some(fleet.clone());
    }
    let mut steady = App::new("steady", 900, 2048);
    steady.needs.node_selector.insert("karpenter.sh/capacity-type".to_owned(), "on-demand".to_owned());
    scenario.at(HEAD_START, Action::Scale(Arc::new(steady), 5));
}

fn pools(random: &mut StdRng) -> Vec<Pool> {
    let label = |key: &str| [(key.to_owned(), "true".to_owned())].into();
    let mut pools = vec![
        Pool {
            min_size: random.random_range(1..=3),
            late_resources: [(POD_ENI.to_owned(), 4)].into(),
            ..Pool::new("general", M5_XLARGE, 30)
        },
        Pool {
            zones: vec![ZONES[0].into()],
            late_labels: label("large"),
            ..Pool::new("large", M5_2XLARGE, 6)
        },
        for_gpus(Pool::new("gpu", G5_2XLARGE, 3)),
        Pool {
            labels: label("batch"),
            taints: vec![Taint::new("batch", "", TaintEffect::NoSchedule)],
            headroom: Some(json!({
                "scaleUpPercent": 80,
                "slowRemovalBelowPercent": 50,
                "fastRemovalBelowPercent": 20,
                "hardDeleteGracePeriod": "10m",
            })),
            ..Pool::new("batch", M5_XLARGE, 10)
        },
    ];
    for pool in &mut pools {
        pool.has_scale_in_protection = random.random_bool(0.5);
        pool.rebalances_zones = random.random_bool(0.3);
        pool.has_startup_taint = random.random_bool(0.5);
        pool.termination_hook = Duration::from_secs(one_of([0, 0, 45, 200], random));
    }
    pools
}

fn on_pool(mut app: App, label: &str) -> App {
    app.needs.node_selector.insert(label.to_owned(), "true".to_owned());
    app.needs.tolerations.push(Toleration::exists(label));
    app
}

fn add_services(scenario: &mut Scenario, random: &mut StdRng) {
    let slow = Duration::from_secs(50);
    let mut secured = App::new("secured", 300, 512);
    secured.needs.requests.set(POD_ENI, 1);
    // Each with the most replicas that it has.
    let services = [
        (App::new("small", 250, 512), 40),
        (App { budget: Some(1), ..App::new("guarded", 700, 1024) }, 12),
        (App { budget: Some(2), start_time: slow, stop_time: slow, ..App::new("slow", 1000, 6000) }, 8),
        (secured, 12),
        (one_per_node(App::new("apart", 500, 512)), 8),
        (spread_over_zones(App::new("spread", 800, 1024), 2), 10),
        (on_pool(App::new("big", 5000, 8192), "large"), 7),
        (with_gpus(App::new("model", 2000, 8192), 1), 4),
        (on_pool(App::new("worker", 900, 1024), "batch"), 12),
    ];
    for (app, most) in services {
        let app = Arc::new(app);
        scenario.at(Duration::ZERO, Action::Scale(app.clone(), 1));
        let mut time = HEAD_START;
        while time < scenario.length {
            let action = match random.random_range(0..6) {
                0 => Action::Rollout(app.clone()),
                1 => Action::Scale(app.clone(), 0),
                _ => Action::Scale(app.clone(), random.random_range(1..=most)),
            };
            scenario.at(time, action);
            time += Duration::from_secs(random.random_range(20..900));
        }
    }
    // It would fit the largest machine, but for the daemons.
    let too_large = App::new("too-large", M5_2XLARGE.allocatable().cpu - 100, 1024);
    scenario.at(HEAD_START, Action::Scale(Arc::new(too_large), 1));
}

fn add_jobs(scenario: &mut Scenario, random: &mut StdRng) {
    for number in 0..scenario.length.as_secs() / 120 {
        let mut app = App::new(format!("job-{number}"), random.random_range(1..=8) * 200, 512);
        app.is_protected = random.random_bool(0.6);
        if random.random_bool(0.4) {
            app = on_pool(app, "batch");
        }
        let time = Duration::from_secs(random.random_range(0..scenario.length.as_secs()));
        scenario.at(time, Action::RunJob(Arc::new(app), random.random_range(1..=20) * MINUTE));
    }
}

fn fault(pools: &[Pool], extras: &[Extra], random: &mut StdRng) -> Fault {
    let pool = pools.choose(random).expect("there are pools");
    let (name, zone) = (|| pool.name.clone(), pool.zones.choose(random).expect("it has zones").clone());
    let watch = one_of(Watch::ALL, random);
    let length = Duration::from_secs(random.random_range(10..=400));
    let outages = [
        Outage::AwsThrottles,
        Outage::AwsLosesReplies,
        Outage::AwsReadsLag,
        Outage::AwsIsDown,
        Outage::ApiServerIsDown,
        Outage::ApiServerLosesReplies,
        Outage::SavesFail,
        Outage::WatchLags(watch),
        Outage::WatchIsSilent(watch),
        Outage::StockOut(name(), zone),
        Outage::BootsFail(name()),
        Outage::NodesStayUnready(name()),
        Outage::DisksAreFull(name()),
        Outage::Paused,
    ];
    let mut faults = Vec::from(outages.map(|outage| Fault::Outage(outage, length)));
    faults.extend((0..5).map(|_| Fault::Kill(random.random_range(1..=30))));
    faults.extend([
        Fault::InstanceDies,
        Fault::NodeFreezes(random.random_bool(0.7).then_some(length * 2)),
        Fault::NodeRefusesWrites(length * 2),
        Fault::Standby(length),
        Fault::Cordon(length),
        Fault::DrainIsRequested,
        Fault::SizeIsRaised(name()),
        Fault::InstanceRefresh(name()),
        Fault::ManagedUpdate(name()),
    ]);
    for extra in extras {
        match extra {
            Extra::InstanceRefreshes => faults.push(Fault::InstanceRefresh(name())),
            Extra::ManagedUpdates => faults.push(Fault::ManagedUpdate(name())),
            Extra::Fleets => {
                let sold_out = Outage::SoldOut(WARES[random.random_range(0..WARES.len())].name.to_string());
                let outages = [
                    sold_out,
                    Outage::SpotQuotaIsReached,
                    Outage::LaunchesFallShort,
                    Outage::AttachmentsAreRefused,
                ];
                faults.extend(outages.map(|outage| Fault::Outage(outage, length)));
                for milestone in [Milestone::Launch, Milestone::Attachment].repeat(4) {
                    faults.push(Fault::KillAt(milestone, random.random_range(1..=8)));
                }
                faults.push(Fault::SpotInterruption);
            }
            Extra::Disruption => faults.extend([
                Fault::SpotInterruption,
                Fault::SpotInterruption,
                Fault::RebalanceRecommendation,
                Fault::QueueNoise,
                Fault::NewImage(name()),
                Fault::Outage(Outage::PodsStayUnready(one_of(["small", "lone"], random).to_owned()), length),
            ]),
        }
    }
    faults.swap_remove(random.random_range(0..faults.len()))
}
