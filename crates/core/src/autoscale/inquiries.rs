//! What is asked of AWS beyond the groups: prices, catalogues, and the market and image of instances. Each
//! topic fails alone, and costs only itself when it does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::Effect;
use super::catalogues::Catalogues;
use crate::cloud::{Catalogue, CatalogueQuery, CloudError, InstanceDetails, Market, Quote, TaggedInstance};
use crate::decision::{Alert, Subject};
use crate::fleet::{Fleet, Group, Member, Memory};
use crate::offering::Assortment;
use crate::time::{Timestamp, Wake, after, backoff};

const ON_DEMAND_LIFE: Duration = Duration::from_secs(12 * 3600);
const SPOT_LIFE: Duration = Duration::from_secs(3600);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
/// EC2 may not know a new instance for a few seconds.
const FIRST_PAUSE_FOR_INSTANCES: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);
const MAX_INSTANCES: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Inquiry {
    Prices {
        market: Market,
        types: Vec<String>,
    },
    Instances(Vec<String>),
    Catalogue(CatalogueQuery),
    /// The instances that are to be attached to these Auto Scaling groups.
    Tagged(Vec<String>),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Reply {
    Prices(Market, Result<Vec<Quote>, CloudError>),
    Instances(Result<Vec<InstanceDetails>, CloudError>),
    Catalogue(CatalogueQuery, Result<Catalogue, CloudError>),
    Tagged(Result<Vec<TaggedInstance>, CloudError>),
}

/// By Auto Scaling group, instance types or instance ids.
type Wishes = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
struct Topic {
    under_way: Option<Wishes>,
    has_replied: bool,
    failures: u32,
    not_before: Timestamp,
    error: Option<CloudError>,
}

impl Topic {
    /// Returns all that is to be asked for, if it is time to ask.
    fn begin(&mut self, wishes: Wishes, now: Timestamp, wake: &mut Wake) -> Option<Vec<String>> {
        if wishes.is_empty() {
            self.error = None;
        }
        if wishes.is_empty() || self.under_way.is_some() || !wake.reached(self.not_before, now) {
            return None;
        }
        let all: BTreeSet<String> = wishes.values().flatten().cloned().collect();
        self.under_way = Some(wishes);
        Some(all.into_iter().collect())
    }

    fn end(&mut self, error: Option<CloudError>) -> Wishes {
        (self.error, self.has_replied) = (error, true);
        self.under_way.take().unwrap_or_default()
    }

    fn pause(&mut self, first: Duration, now: Timestamp) {
        self.not_before = after(now, backoff(first, LONGEST_PAUSE, self.failures));
        self.failures = self.failures.saturating_add(1);
    }
}

#[derive(Default)]
pub(super) struct Inquiries {
    prices: BTreeMap<Market, Topic>,
    instances: Topic,
    catalogues: Catalogues,
    /// A fleet has types whose prices are about to be known.
    is_fleet_unpriced: bool,
}

impl Inquiries {
    pub fn ask(&mut self, fleet: &Fleet, now: Timestamp, wake: &mut Wake) -> Vec<Effect> {
        let mut effects = self.catalogues.ask(fleet, now, wake);
        self.is_fleet_unpriced = false;
        for market in [Market::OnDemand, Market::Spot] {
            let (topic, mut wishes) = (self.prices.entry(market).or_default(), Wishes::new());
            // A list that was read for a fleet before its catalogue would drop the prices that it has kept.
            let is_ready = |group: &&Group| {
                !group.is_fleet() || group.assortment().is_some() || group.no_growth.is_some()
            };
            for group in fleet.groups.iter().filter(is_ready) {
                let types = wanted_types(fleet, group, market);
                if !types.is_empty() && is_stale(group, market, &types, now, wake) {
                    self.is_fleet_unpriced |=
                        group.is_fleet() && topic.failures == 0 && lacks_some(group, market, &types);
                    wishes.insert(group.cloud.name.clone(), types.into_iter().map(str::to_owned).collect());
                }
            }
            let types = topic.begin(wishes, now, wake);
            effects.extend(types.map(|types| Effect::Inquire(Inquiry::Prices { market, types })));
        }
        let unknown = fleet.groups.iter().flat_map(|group| {
            let members = group.members.iter().filter(|member| needs_details(group, member));
            members.map(|member| (&group.cloud.name, &member.instance.id))
        });
        let mut wishes = Wishes::new();
        for (group, id) in unknown.take(MAX_INSTANCES) {
            wishes.entry(group.clone()).or_default().insert(id.clone());
        }
        effects.extend(
            self.instances.begin(wishes, now, wake).map(|ids| Effect::Inquire(Inquiry::Instances(ids))),
        );
        effects
    }

    /// Whether a first answer is still to come.
    pub fn are_awaited(&self) -> bool {
        self.prices
            .values()
            .chain([&self.instances])
            .any(|topic| topic.under_way.is_some() && !topic.has_replied)
    }

    /// Whether a fleet would choose better in a moment.
    pub fn are_awaited_by_a_fleet(&self) -> bool {
        self.is_fleet_unpriced || self.catalogues.are_awaited()
    }

    pub fn settle(&mut self, reply: Reply, memory: &mut Memory, now: Timestamp) {
        match reply {
            Reply::Prices(market, result) => {
                let topic = self.prices.entry(market).or_default();
                let wishes = topic.end(result.as_ref().err().cloned());
                let Ok(quotes) = result else { return topic.pause(FIRST_PAUSE, now) };
                topic.failures = 0;
                keep_prices(market, &quotes, wishes, memory, now);
            }
            Reply::Instances(result) => {
                let wishes = self.instances.end(result.as_ref().err().cloned());
                if keep_details(&result, &wishes, memory) {
                    self.instances.failures = 0;
                } else if result.is_ok() {
                    self.instances.pause(FIRST_PAUSE_FOR_INSTANCES, now);
                } else {
                    self.instances.pause(FIRST_PAUSE, now);
                }
            }
            Reply::Catalogue(query, result) => self.catalogues.settle(&query.group, result, memory, now),
            // The Engine's launches have asked for it.
            Reply::Tagged(_) => {}
        }
    }

    pub fn notes(&self) -> Vec<Alert> {
        let mut messages = Vec::new();
        for (market, topic) in &self.prices {
            let Some(error) = &topic.error else { continue };
            let permission =
                if *market == Market::Spot { "ec2:DescribeSpotPriceHistory" } else { "pricing:GetProducts" };
            messages.push(format!(
                "gives no {} prices, so they are the last known or modelled; allow {permission}, or set pricing ({error})",
                market.as_str()
            ));
        }
        if let Some(error) = &self.instances.error {
            messages.push(format!(
                "does not tell the market and image of instances; allow ec2:DescribeInstances ({error})"
            ));
        }
        messages.into_iter().map(|message| Alert { subject: Subject::Aws, message, advisory: true }).collect()
    }
}

fn wanted_types<'g>(fleet: &Fleet, group: &'g Group, market: Market) -> BTreeSet<&'g str> {
    if group.spec.price_per_hour.is_some() {
        return BTreeSet::new();
    }
    let may_launch = group.cloud.launch.as_ref().is_ok_and(|launch| match launch.market {
        Some(own) => own == market,
        None => market == Market::OnDemand || launch.mix.is_some(),
    });
    let mut types = BTreeSet::new();
    if may_launch {
        types.extend(group.priced_types().iter().map(|machine| machine.name.as_str()));
    }
    if group.spec.fleet.as_ref().is_some_and(|spec| spec.allowed_markets().contains(&market)) {
        types.extend(group.assortment().into_iter().flat_map(Assortment::types));
    }
    let running =
        group.members.iter().filter(|member| group.market_of(member).unwrap_or(Market::OnDemand) == market);
    types.extend(running.map(|member| member.instance.instance_type.as_str()));
    types.retain(|name| !name.is_empty() && fleet.tariff(group).needs_listed(name, market));
    types
}

fn is_stale(group: &Group, market: Market, types: &BTreeSet<&str>, now: Timestamp, wake: &mut Wake) -> bool {
    let Some(list) = group.memory.prices.get(&market) else { return true };
    let life = if market == Market::Spot { SPOT_LIFE } else { ON_DEMAND_LIFE };
    lacks_some(group, market, types) || wake.reached(after(list.read_at, life), now)
}

fn lacks_some(group: &Group, market: Market, types: &BTreeSet<&str>) -> bool {
    let list = group.memory.prices.get(&market);
    list.is_none_or(|list| types.iter().any(|name| !list.by_type.contains_key(*name)))
}

/// Most groups tell all that is needed by themselves.
fn needs_details(group: &Group, member: &Member) -> bool {
    let Ok(launch) = &group.cloud.launch else { return false };
    member.sighting.market.is_none()
        && (group.is_fleet()
            || launch.mix.is_some()
            || !launch.parameter_images.is_empty()
            || group.outdated(member).is_some())
}

/// A type for which AWS has no price this time keeps its last one.
fn keep_prices(market: Market, quotes: &[Quote], wishes: Wishes, memory: &mut Memory, now: Timestamp) {
    let mut quoted: BTreeMap<&str, BTreeMap<String, f64>> = BTreeMap::new();
    for quote in quotes.iter().filter(|quote| quote.per_hour.is_finite() && quote.per_hour > 0.0) {
        quoted
            .entry(&quote.instance_type)
            .or_default()
            .insert(quote.zone.clone().unwrap_or_default(), quote.per_hour);
    }
    for (group, types) in wishes {
        let Some(memory) = memory.get_mut(&group) else { continue };
        let list = Arc::make_mut(memory.prices.entry(market).or_default());
        list.read_at = now;
        list.by_type.retain(|name, _| types.contains(name));
        for name in types {
            let new = quoted.get(name.as_str()).cloned().unwrap_or_default();
            list.by_type.entry(name).or_default().extend(new);
        }
    }
}

/// Returns whether every instance was answered for.
fn keep_details(
    result: &Result<Vec<InstanceDetails>, CloudError>,
    wishes: &Wishes,
    memory: &mut Memory,
) -> bool {
    let found: BTreeMap<&String, &InstanceDetails> =
        result.iter().flatten().map(|details| (&details.id, details)).collect();
    for (group, ids) in wishes {
        let Some(memory) = memory.get_mut(group) else { continue };
        for (id, sighting) in memory.instances.iter_mut().filter(|(id, _)| ids.contains(*id)) {
            if let Some(details) = found.get(id) {
                (sighting.market, sighting.image) = (Some(details.market), details.image.clone());
            }
            sighting.is_described |= found.contains_key(id) || matches!(result, Err(CloudError::Refused(_)));
        }
    }
    wishes.values().flatten().all(|id| found.contains_key(id))
}
