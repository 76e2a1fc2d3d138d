//! What AWS has failed to launch, and is not asked for again for a while.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Offering, Order, labels};
use crate::cloud::{FleetError, FleetReply, Market};
use crate::fleet::{Group, GroupMemory};
use crate::spec::ScaleUp;
use crate::text::shorten;
use crate::time::{Timestamp, Wake, after, elapsed};

/// How long an offering is left out after its first stock-out, unless `initialBackoff` is less.
const FIRST_STOCK_OUT: Duration = Duration::from_secs(3 * 60);
/// A shortage that comes again this soon after its end lasts twice as long.
const REMEMBERED: Duration = Duration::from_secs(3600);
const MAX_SHORTAGES: usize = 200;
/// With this many types sold out in one zone and market, the rest are not tried one by one.
const WIDESPREAD: usize = 30;
/// After this many rounds in which AWS has only found fault with requests, the fault is not the types'.
const MAX_MISFIRES: usize = 3;

/// The offerings that match every part that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Scope {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// The types that share one of EC2's quotas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota_class: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub market: Option<Market>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Shortage {
    pub scope: Scope,
    pub since: Timestamp,
    pub until: Timestamp,
    pub reason: String,
    /// It will not end without an operator.
    pub is_fault: bool,
}

/// EC2 counts the vCPUs of each class against a quota of its own.
pub(crate) fn quota_class(instance_type: &str) -> &str {
    match labels::category(instance_type) {
        "g" | "gr" | "vt" => "g",
        own @ ("p" | "f" | "x" | "u" | "inf" | "trn" | "dl" | "hpc") => own,
        _ => "standard",
    }
}

impl Scope {
    pub(crate) fn of_quota(market: Market, class: &str) -> Scope {
        Scope { market: Some(market), quota_class: Some(class.to_owned()), ..Scope::default() }
    }

    fn covers(&self, offering: &Offering) -> bool {
        self.market.is_none_or(|market| market == offering.market())
            && self.instance_type.as_ref().is_none_or(|name| name == offering.instance_type())
            && self.zone.as_ref().is_none_or(|zone| zone == offering.zone())
            && self.quota_class.as_ref().is_none_or(|class| class == quota_class(offering.instance_type()))
    }
}

/// "spot m5.large in us-east-1a".
impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(market) = self.market {
            write!(f, "{} ", market.as_str())?;
        }
        match (&self.instance_type, &self.quota_class) {
            (Some(name), _) => f.write_str(name)?,
            (None, Some(class)) => write!(f, "{class} types")?,
            (None, None) => f.write_str("instances")?,
        }
        match &self.zone {
            Some(zone) => write!(f, " in {zone}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} until {} ({})", self.scope, self.until.strftime("%H:%M:%S UTC"), self.reason)
    }
}

impl Group {
    /// Those in force.
    pub fn shortages(&self, now: Timestamp) -> impl Iterator<Item = &Shortage> {
        self.memory.shortages.iter().filter(move |shortage| now < shortage.until)
    }

    pub(crate) fn shortage_of(&self, offering: &Offering, now: Timestamp) -> Option<&Shortage> {
        self.shortages(now).find(|shortage| shortage.scope.covers(offering))
    }
}

impl GroupMemory {
    pub(crate) fn forget_old_shortages(&mut self, now: Timestamp, wake: &mut Wake) {
        self.shortages.retain(|past| !wake.reached(past.until, now) || elapsed(past.until, now) < REMEMBERED);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Failure {
    StockOut,
    /// The type is not sold in the zone after all.
    Unsupported,
    Quota,
    NoAddresses,
    NoSpotRole,
    BadRequest,
}

impl Failure {
    fn of(error: &FleetError) -> Failure {
        match error.code.as_str() {
            "InsufficientInstanceCapacity"
            | "InsufficientCapacity"
            | "InsufficientHostCapacity"
            | "InsufficientVolumeCapacity"
            | "UnfulfillableCapacity"
            | "ReservationCapacityExceeded"
            | "SpotMaxPriceTooLow"
            | "RequestLimitExceeded"
            | "InternalError"
            | "ServiceUnavailable" => Failure::StockOut,
            "Unsupported" => Failure::Unsupported,
            "MaxSpotInstanceCountExceeded"
            | "VcpuLimitExceeded"
            | "InstanceLimitExceeded"
            | "MaxFleetCountExceeded" => Failure::Quota,
            "InsufficientFreeAddressesInSubnet" => Failure::NoAddresses,
            "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => Failure::NoSpotRole,
            _ => Failure::BadRequest,
        }
    }
}

/// How a shortage is expected to end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ends {
    ByItself,
    ByAnOperator,
}

/// Notes in one group's memory what its launches have run into.
pub(crate) struct Setbacks<'a> {
    pub memory: &'a mut GroupMemory,
    pub settings: &'a ScaleUp,
    pub now: Timestamp,
}

impl Setbacks<'_> {
    /// Returns why, if it has run into a quota. That is the account's, and so binds other groups too.
    pub fn take_reply(&mut self, order: &Order, reply: &FleetReply) -> Option<String> {
        let selection = &order.request.selection;
        let (zone, market) = (Some(selection.zone.clone()), Some(selection.market));
        let offering = |name: &String| Scope {
            instance_type: Some(name.clone()),
            zone: zone.clone(),
            market,
            quota_class: None,
        };
        let (mut quota, mut bad_request, mut is_explained) = (None, None, false);
        for error in &reply.errors {
            let reason = shorten(&error.to_string(), 300);
            let failure = Failure::of(error);
            is_explained |= matches!(failure, Failure::Quota | Failure::NoAddresses | Failure::NoSpotRole);
            let of_type = error.instance_type.as_ref().map(offering);
            match (failure, of_type) {
                (Failure::Quota, _) => quota = Some(reason),
                (Failure::NoAddresses, _) => {
                    self.bar_for_fault(Scope { zone: zone.clone(), ..Scope::default() }, reason);
                    // The zone may have another subnet.
                    self.memory.stock.read = None;
                }
                (Failure::NoSpotRole, _) => self.bar_for_fault(Scope { market, ..Scope::default() }, reason),
                (Failure::StockOut, Some(scope)) => self.bar_sold_out(scope, error.code.clone()),
                (Failure::Unsupported, Some(scope)) => {
                    self.bar_unusable(Scope { market: None, ..scope }, reason)
                }
                (Failure::BadRequest, Some(scope)) => {
                    self.bar_unusable(Scope { zone: None, ..scope }, reason.clone());
                    bad_request = Some(reason);
                }
                (Failure::BadRequest, None) if reply.instances.is_empty() => {
                    self.give_up(selection.market, reason);
                    is_explained = true;
                }
                (Failure::StockOut | Failure::Unsupported | Failure::BadRequest, None) => {}
            }
        }
        if reply.instances.len() < order.request.count as usize && !is_explained {
            let reason = reply.errors.first().map_or("AWS gave no reason", |error| &error.code);
            for name in &selection.types {
                self.bar_sold_out(offering(name), reason.to_owned());
            }
            self.bar_zone_if_sold_out(order);
        }
        match bad_request {
            _ if !reply.instances.is_empty() => self.memory.misfires.clear(),
            Some(reason) => self.misfire(order, reason),
            None => {}
        }
        quota
    }

    fn misfire(&mut self, order: &Order, reason: String) {
        self.memory.misfires.insert(order.since);
        if self.memory.misfires.len() >= MAX_MISFIRES {
            self.memory.misfires.clear();
            self.give_up(order.request.selection.market, reason);
        }
    }

    /// No launch in this market can work. One on demand still may, if it was Spot.
    pub fn give_up(&mut self, market: Market, reason: String) {
        match market {
            Market::Spot => self.bar_for_fault(Scope { market: Some(market), ..Scope::default() }, reason),
            Market::OnDemand => {
                self.memory.back_off(format!("a launch failed: {reason}"), self.settings, self.now)
            }
        }
    }

    fn bar_zone_if_sold_out(&mut self, order: &Order) {
        let selection = &order.request.selection;
        let class = quota_class(selection.planned_type());
        let wide = Scope { zone: Some(selection.zone.clone()), ..Scope::of_quota(selection.market, class) };
        let is_within = |shortage: &&Shortage| {
            let Scope { instance_type, zone, market, .. } = &shortage.scope;
            self.now < shortage.until
                && (zone, market) == (&wide.zone, &wide.market)
                && instance_type.as_ref().is_some_and(|name| quota_class(name) == class)
        };
        let sold_out = self.memory.shortages.iter().filter(is_within).count();
        if sold_out >= WIDESPREAD {
            self.bar_sold_out(wide, format!("{sold_out} of them are sold out"));
        }
    }

    fn bar_sold_out(&mut self, scope: Scope, reason: String) {
        self.bar(scope, reason, FIRST_STOCK_OUT.min(self.settings.initial_backoff), Ends::ByItself);
    }

    fn bar_unusable(&mut self, scope: Scope, reason: String) {
        self.bar(scope, reason, self.settings.max_backoff, Ends::ByItself);
    }

    pub fn bar_for_fault(&mut self, scope: Scope, reason: String) {
        self.bar(scope, reason, self.settings.initial_backoff, Ends::ByAnOperator);
    }

    fn bar(&mut self, scope: Scope, reason: String, first: Duration, ends: Ends) {
        let (shortages, mut length) = (&mut self.memory.shortages, first);
        if let Some(at) = shortages.iter().position(|last| last.scope == scope) {
            if self.now < shortages[at].until {
                return;
            }
            let last = shortages.remove(at);
            length = length.max(elapsed(last.since, last.until).saturating_mul(2));
        }
        if shortages.len() >= MAX_SHORTAGES
            && let Some(first_to_end) = (0..shortages.len()).min_by_key(|at| shortages[*at].until)
        {
            shortages.remove(first_to_end);
        }
        let until = after(self.now, length.min(self.settings.max_backoff));
        let is_fault = ends == Ends::ByAnOperator;
        shortages.push(Shortage { scope, since: self.now, until, reason, is_fault });
    }
}
