//! `CreateFleet` of the type `instant`, and the calls around it, as AWS documents them.

use std::collections::BTreeMap;
use std::sync::Arc;

use slipway_core::cloud::{
    ATTACH_TAG, Catalogue, CloudError, FleetError, FleetReply, FleetRequest, Life, Market, Model, Quote,
    Subnet, TaggedInstance,
};
use slipway_core::cluster::Name;
use slipway_core::offering::labels;
use slipway_core::time::Timestamp;

use super::describe::{instance_type, subnet_of};
use super::{Aws, Instance, State};
use crate::fault::Outage;
use crate::journal::{Actor, Entry};
use crate::scenario::{Pool, Ware};
use crate::world::env::Env;

const MAX_ATTACHED_AT_ONCE: usize = 20;
/// How much dearer `price-capacity-optimized` takes a pool to be for each band of interruptions.
const PER_BAND: f64 = 0.05;

/// What an instance has from the fleet that launched it.
#[derive(Clone, Debug)]
pub struct FleetOrigin {
    pub tags: BTreeMap<String, String>,
    pub is_attached: bool,
    /// EC2 does not list it before then.
    listed_at: Timestamp,
    running_at: Timestamp,
}

fn refused<T>(why: impl Into<String>) -> Result<T, CloudError> {
    Err(CloudError::Refused(why.into()))
}

/// The error for one of a request's types, if it cannot be launched now.
fn obstacle(pool: &Pool, name: &str, request: &FleetRequest, env: &Env) -> Option<&'static str> {
    let (zone, is_spot) = (request.selection.zone.as_str(), request.selection.market == Market::Spot);
    if is_spot && env.has(&Outage::SpotQuotaIsReached) {
        Some("MaxSpotInstanceCountExceeded")
    } else if env.has(&Outage::StockOut(pool.name.clone(), zone.into()))
        || env.has(&Outage::SoldOut(name.to_owned()))
    {
        Some("InsufficientInstanceCapacity")
    } else {
        pool.launching(name, zone, request.selection.market).is_none().then_some("Unsupported")
    }
}

impl Aws {
    pub fn catalogue(&self, group: &str) -> Result<Catalogue, CloudError> {
        let Some(pool) = self.groups.get(group).map(|group| &group.pool) else {
            return refused("no such group");
        };
        let surveyed = pool.original.as_ref().and_then(|original| original.fleet.as_ref());
        if let Some(catalogue) = surveyed.and_then(|group| group.memory.stock.catalogue.as_deref()) {
            return Ok(catalogue.clone());
        }
        let zones: Vec<String> = pool.zones.iter().map(ToString::to_string).collect();
        let model = |ware: &Ware| {
            let machine = instance_type(&ware.machine);
            let markets =
                [Market::OnDemand, Market::Spot].into_iter().filter(|market| ware.price(*market).is_some());
            let labels = Arc::new(labels::of_type(&machine));
            Model::new(machine, labels, zones.clone(), markets.collect())
        };
        let models = pool.fleet.iter().flat_map(|fleet| &fleet.wares).map(model).collect();
        Ok(Catalogue::new(
            models,
            zones.iter().map(|zone| (zone.clone(), Subnet::new(subnet_of(zone), None))).collect(),
        ))
    }

    /// Only fleets' types are quoted. Other prices are in the specs, or in the memory that a run begins with.
    pub fn quotes(&self, market: Market) -> Vec<Quote> {
        let wares = self.groups.values().flat_map(|group| &group.pool.fleet).flat_map(|fleet| &fleet.wares);
        wares
            .filter_map(|ware| Some(Quote::new(ware.machine.name.to_string(), None, ware.price(market)?)))
            .collect()
    }

    pub fn create_fleet(&mut self, request: &FleetRequest, env: &mut Env) -> Result<FleetReply, CloudError> {
        if let Some((first, reply)) = self.ec2.fleets.get(&request.token) {
            if first != request {
                env.log(Entry::Breach(format!("the token {} is used for two requests", request.token)));
                return refused("IdempotentParameterMismatch: the arguments have changed");
            }
            env.note(format!("a request is repeated, and launches nothing: {}", request.token));
            return Ok(reply.clone());
        }
        let Some(group) = request.tags.get(ATTACH_TAG).and_then(|name| self.groups.get_mut(name)) else {
            return refused("InvalidLaunchTemplateId.NotFound: there is no such template");
        };
        let (selection, mut reply) = (&request.selection, FleetReply::default());
        let error = |code: &str, name: &String| {
            FleetError::new(code.to_owned(), "none is left".into(), Some(name.clone()))
        };
        let mut open = Vec::new();
        for name in &selection.types {
            match obstacle(&group.pool, name, request, env) {
                Some(code) => reply.errors.push(error(code, name)),
                None => open.extend(group.pool.launching(name, &selection.zone, selection.market)),
            }
        }
        let score = |pool: &Pool| {
            let ware = pool.fleet.as_ref().and_then(|fleet| fleet.ware(&pool.machine.name));
            pool.machine.price * (1.0 + PER_BAND * f64::from(ware.map_or(0, |ware| ware.interruption_band)))
        };
        if let Some(pool) = open.into_iter().min_by(|a, b| score(a).total_cmp(&score(b))).map(Arc::new) {
            let count = if env.has(&Outage::LaunchesFallShort) { request.count / 2 } else { request.count };
            if count < request.count {
                reply.errors =
                    selection.types.iter().map(|name| error("InsufficientInstanceCapacity", name)).collect();
            }
            let zone = Name::from(selection.zone.as_str());
            let version = if pool.original.is_some() { group.version } else { request.version as u32 };
            for _ in 0..count {
                let id = self.ec2.power_on(&pool, &zone);
                let listed_at = env.in_seconds(if env.has(&Outage::AwsReadsLag) { 5..=30 } else { 0..=2 });
                let running_at = env.in_seconds(4..=15);
                let origin =
                    FleetOrigin { tags: request.tags.clone(), is_attached: false, listed_at, running_at };
                env.log(Entry::Launched {
                    pool: pool.name.clone(),
                    instance: id.clone(),
                    zone: zone.clone(),
                });
                reply.instances.insert(id.clone(), pool.machine.name.to_string());
                let (zone, pool, state, by_fleet) =
                    (zone.clone(), pool.clone(), State::Pending, Some(origin));
                group.instances.push(Instance { id, zone, state, version, pool, by_fleet, is_on: true });
            }
            let machine = format!("{} {}", selection.market.as_str(), pool.machine.name);
            env.log(Entry::FleetCreated { pool: pool.name.clone(), count, machine });
        }
        self.ec2.fleets.insert(request.token.clone(), (request.clone(), reply.clone()));
        Ok(reply)
    }

    pub fn tagged_instances(&self, groups: &[String], now: Timestamp) -> Vec<TaggedInstance> {
        let describe = |instance: &Instance| {
            let origin = instance.by_fleet.as_ref().filter(|origin| origin.listed_at <= now)?;
            origin.tags.get(ATTACH_TAG).filter(|group| groups.contains(group))?;
            let life = match instance.state {
                State::Terminating if !instance.is_on || !origin.is_attached => {
                    Life::Ended("it was terminated".into())
                }
                _ if now < origin.running_at => Life::Pending,
                _ => Life::Started,
            };
            let (name, zone) = (instance.pool.machine.name.to_string(), instance.zone.to_string());
            let mut tagged =
                TaggedInstance::new(instance.id.clone(), name, zone, instance.pool.market(), life);
            tagged.tags = origin.tags.clone();
            Some(tagged)
        };
        self.groups.values().flat_map(|group| &group.instances).filter_map(describe).collect()
    }

    pub fn attach(&mut self, name: &str, ids: &[String], env: &mut Env) -> Result<(), CloudError> {
        let Some(group) = self.groups.get_mut(name) else { return refused("there is no such group") };
        if ids.len() > MAX_ATTACHED_AT_ONCE {
            env.log(Entry::Breach(format!("{} instances are attached in one call", ids.len())));
        }
        if env.has(&Outage::AttachmentsAreRefused) {
            return refused("AccessDenied: the caller may not attach instances");
        }
        for id in ids {
            let origin =
                group.unattached().find(|instance| instance.id == *id).and_then(|it| it.by_fleet.as_ref());
            if origin.is_none_or(|origin| env.now < origin.running_at) {
                return refused(format!("ValidationError: {id} is not running, or is in a group already"));
            }
        }
        group.attach(ids, env)
    }

    pub fn untag(&mut self, ids: &[String]) {
        let instances = self.groups.values_mut().flat_map(|group| &mut group.instances);
        for origin in instances.filter(|it| ids.contains(&it.id)).filter_map(|it| it.by_fleet.as_mut()) {
            origin.tags.remove(ATTACH_TAG);
        }
    }

    /// Through EC2, whether or not it is in a group.
    pub fn terminate_instance(&mut self, id: &str, env: &mut Env) -> Result<(), CloudError> {
        match self.group_of(id) {
            Some(group) => group.terminate(id, false, Actor::Slipway, env),
            None => refused("InvalidInstanceID.NotFound: there is no such instance"),
        }
    }
}
