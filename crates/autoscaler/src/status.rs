//! Each group's status, and the alerts that `slipway status` shows.

use std::collections::BTreeMap;

use slipway_agent::answers::rounded;
use slipway_agent::{Agent, View};
use slipway_api::json::number;
use slipway_api::pb::{self, status::Detail};
use slipway_core::autoscale::{Engine, Round, no_such_group};
use slipway_core::cloud::Market;
use slipway_core::cluster::HOSTNAME_LABEL;
use slipway_core::decision::Alert;
use slipway_core::fleet::{Fleet, Group, Shape, Stage};
use slipway_core::offering::Assortment;
use slipway_core::spec::Kind;
use slipway_core::time::Timestamp;

const ALERTS: &str = "groups";
const MAX_LISTED: usize = 100;

pub fn report(agent: &Agent, view: &View<'_>, engine: &Engine, round: &Round) {
    for (name, object) in &view.desired.config.node_groups {
        let scaling_group = &object.spec.auto_scaling_group;
        let status = match round.plans.group(name) {
            Some(group) => status(&round.plans.fleet, group, view.now),
            None if engine.has_seen(scaling_group) => {
                pb::NodeGroupStatus { message: no_such_group(scaling_group), ..Default::default() }
            }
            None => continue,
        };
        agent.report_status(
            view.desired,
            Kind::NodeGroup,
            name,
            object.stamp.version,
            Detail::NodeGroup(status),
        );
    }
    agent.set_alerts(ALERTS, round.alerts.iter().map(alert).collect());
}

fn alert(alert: &Alert) -> pb::Alert {
    pb::Alert { subject: alert.subject.to_string(), message: alert.message.clone(), advisory: alert.advisory }
}

fn status(fleet: &Fleet, group: &Group, now: Timestamp) -> pb::NodeGroupStatus {
    let (starting, draining) = (
        group.count(Stage::Starting) + group.unlaunched,
        group.count(Stage::Draining) + group.count(Stage::Retiring),
    );
    let message = match &group.no_growth {
        Some(why) => why.to_string(),
        None if starting > 0 => "growing".into(),
        None if draining > 0 => "shrinking".into(),
        None if group.memory.rollout_until.is_some() => "being updated by AWS".into(),
        None if group.is_at_maximum() => "at its maximum size".into(),
        None => "steady".into(),
    };
    pb::NodeGroupStatus {
        desired: group.cloud.desired,
        ready: group.count(Stage::Ready),
        starting,
        draining,
        message,
        dry_run: group.dry_run,
        price_per_hour: rounded(group.price),
        price_basis: fleet.tariff(group).of_next().basis.as_str().to_owned(),
        market: market(group).to_owned(),
        fleet: group.is_fleet().then(|| summarize_fleet(group, now)),
        outdated: group.members.iter().filter(|member| group.outdated(member).is_some()).count() as u32,
        shapes: group.shapes.iter().map(|found| shape(group, found)).collect(),
        scale_in_protected: group.is_scale_in_protected(),
    }
}

fn market(group: &Group) -> &'static str {
    if let Some(spec) = &group.spec.fleet {
        return if let [only] = spec.allowed_markets()[..] { only.as_str() } else { "mixed" };
    }
    group.cloud.launch.as_ref().map_or("", |launch| launch.market.map_or("mixed", Market::as_str))
}

fn summarize_fleet(group: &Group, now: Timestamp) -> pb::FleetStatus {
    let offerings = group.assortment().map_or(&[][..], Assortment::offerings);
    let mut running: BTreeMap<String, u32> = BTreeMap::new();
    for member in &group.members {
        let market =
            group.market_of(member).map(|market| format!("{} ", market.as_str())).unwrap_or_default();
        *running.entry(format!("{market}{}", member.instance.instance_type)).or_default() += 1;
    }
    pb::FleetStatus {
        instance_types: group.assortment().map_or(0, Assortment::type_count) as u32,
        offerings: offerings.len() as u32,
        modelled_prices: offerings.iter().filter(|offering| offering.price().is_modelled()).count() as u32,
        running: running.into_iter().take(MAX_LISTED).collect(),
        unattached: group.memory.unattached.len() as u32,
        shortages: group.shortages(now).take(MAX_LISTED).map(ToString::to_string).collect(),
    }
}

fn shape(group: &Group, shape: &Shape) -> pb::NodeShape {
    let node = &shape.slot.node;
    let taint = |taint: &slipway_core::taint::Taint| pb::Taint {
        key: Some(taint.key.clone()),
        value: taint.value.clone(),
        effect: number("TaintEffect", taint.effect.as_str()),
    };
    pb::NodeShape {
        zone: shape.zone.clone(),
        instance_types: group
            .cloud
            .launch
            .iter()
            .flat_map(|launch| &launch.types)
            .take(40)
            .map(|machine| machine.name.clone())
            .collect(),
        allocatable: node.allocatable.show(),
        available: shape.slot.free.show(),
        labels: node.labels.clone().into_iter().filter(|(key, _)| key != HOSTNAME_LABEL).collect(),
        taints: node.taints.iter().map(taint).collect(),
        learned: shape.learned,
    }
}
