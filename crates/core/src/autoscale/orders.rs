//! A fleet's requests for instances, each carried out exactly once.
//!
//! A request is saved with its token before it is sent. If its answer is lost, or the leader is, its
//! instances are first looked for by their tag. Only if some are missing is it sent again, unchanged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Effect;
use crate::cloud::{ATTACH_TAG, FleetRequest, LAUNCH_TAG, Selection};
use crate::decision::Decision;
use crate::fleet::{Fleet, Group, GroupMemory, Memory};
use crate::ids::{NodeGroupName, ScalingGroupName};
use crate::offering::Order;
use crate::text::digest;
use crate::time::{Timestamp, after, backoff, elapsed};
use crate::trace::Context;

/// AWS does not say how long it remembers a token, so an older request is never sent again.
const REPLAY_LIMIT: Duration = Duration::from_secs(5 * 60);
/// By then a sweep shows whatever the last call has launched.
const VISIBLE_AFTER: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// EC2 lets an account launch this many instances at once.
const MAX_COUNT: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FleetLaunch {
    pub node_group: NodeGroupName,
    pub group: ScalingGroupName,
    pub request: FleetRequest,
    pub trace: Option<Context>,
}

#[derive(Clone, Copy)]
enum Flight {
    UnderWay { failures: u32 },
    Lost { at: Timestamp, failures: u32 },
}

#[derive(Default)]
pub(super) struct Orders {
    /// By token.
    flights: BTreeMap<String, Flight>,
    /// Each is recorded when the first of these tokens has brought an instance.
    announcements: Vec<(BTreeSet<String>, Decision)>,
    placed: u64,
}

impl Orders {
    /// Notes the orders in the memory, and returns the effects that must wait until that is saved.
    pub fn place(
        &mut self,
        group: &Group,
        selections: &[Selection],
        announcement: Decision,
        memory: &mut GroupMemory,
        now: Timestamp,
    ) -> Vec<Effect> {
        let mut sorted: Vec<&Selection> = selections.iter().collect();
        sorted.sort();
        let trace = announcement.span.as_ref().map(|span| span.context);
        let (mut effects, mut tokens) = (Vec::new(), BTreeSet::new());
        for alike in sorted.chunk_by(|a, b| a == b).flat_map(|alike| alike.chunks(MAX_COUNT)) {
            self.placed += 1;
            let key = format!("{now} {} {:?}", self.placed, alike[0]);
            let token = digest([&group.cloud.name, &key], 32);
            let Some(request) = request(group, alike[0], alike.len() as u32, token) else { continue };
            self.flights.insert(request.token.clone(), Flight::UnderWay { failures: 0 });
            tokens.insert(request.token.clone());
            effects.push(launch(group, &request, trace));
            memory.orders.push(Order { request, since: now, found: BTreeSet::new() });
        }
        self.announcements.push((tokens, announcement));
        effects
    }

    /// The call may or may not have launched anything.
    pub fn lose(&mut self, token: &str, now: Timestamp) {
        if let Some(flight) = self.flights.get_mut(token)
            && let Flight::UnderWay { failures } = *flight
        {
            *flight = Flight::Lost { at: now, failures };
        }
    }

    /// What to record now that the order has brought an instance.
    pub fn announce(&mut self, token: &str) -> Option<Decision> {
        let at = self.announcements.iter().position(|(tokens, _)| tokens.contains(token))?;
        Some(self.announcements.remove(at).1)
    }

    /// Whether the answer to some order has been lost, so that it waits for a sweep.
    pub fn are_in_doubt(&self) -> bool {
        self.flights.values().any(|flight| matches!(flight, Flight::Lost { .. }))
    }

    /// Ends the orders that have been filled or can be given up. `swept_at` is when the last sweep began.
    pub fn review(&mut self, memory: &mut Memory, swept_at: Option<Timestamp>, now: Timestamp) {
        let mut flights = BTreeMap::new();
        for memory in memory.values_mut() {
            let before = memory.orders.len();
            memory.orders.retain(|order| {
                let token = &order.request.token;
                // One that is not known is the last leader's.
                let flight =
                    self.flights.get(token).copied().unwrap_or(Flight::Lost { at: now, failures: 0 });
                let is_over = match flight {
                    Flight::UnderWay { .. } => false,
                    Flight::Lost { at, .. } => {
                        let is_void = swept_at >= Some(after(at, VISIBLE_AFTER));
                        order.outstanding() == 0 || (is_void && elapsed(order.since, now) >= REPLAY_LIMIT)
                    }
                };
                if !is_over {
                    flights.insert(token.clone(), flight);
                }
                !is_over
            });
            if memory.orders.len() < before {
                memory.desired = None;
            }
        }
        self.announcements.retain(|(tokens, _)| tokens.iter().any(|token| flights.contains_key(token)));
        self.flights = flights;
    }

    /// Sends again each request that a sweep has found too few instances of.
    pub fn replay(&mut self, fleet: &Fleet, swept_at: Option<Timestamp>, now: Timestamp) -> Vec<Effect> {
        let mut effects = Vec::new();
        for group in fleet.groups.iter().filter(|group| group.is_live()) {
            for order in group.memory.orders.iter().filter(|order| elapsed(order.since, now) < REPLAY_LIMIT) {
                let Some(flight) = self.flights.get_mut(&order.request.token) else { continue };
                if let Flight::Lost { at, failures } = *flight
                    && swept_at >= Some(after(at, backoff(FIRST_PAUSE, LONGEST_PAUSE, failures)))
                {
                    *flight = Flight::UnderWay { failures: failures + 1 };
                    effects.push(launch(group, &order.request, None));
                }
            }
        }
        effects
    }
}

fn request(group: &Group, selection: &Selection, count: u32, token: String) -> Option<FleetRequest> {
    let blueprint = group.cloud.launch.as_ref().ok()?.blueprint.as_ref()?;
    let mut tags = blueprint.tags.clone();
    tags.insert(LAUNCH_TAG.to_owned(), token.clone());
    tags.insert(ATTACH_TAG.to_owned(), group.cloud.name.clone());
    Some(FleetRequest {
        token,
        template_id: blueprint.template_id.clone(),
        version: blueprint.version,
        subnet: group.assortment()?.subnet_in(&selection.zone)?.to_owned(),
        selection: selection.clone(),
        count,
        tags,
    })
}

fn launch(group: &Group, request: &FleetRequest, trace: Option<Context>) -> Effect {
    Effect::Launch(Box::new(FleetLaunch {
        node_group: NodeGroupName::new(&group.name),
        group: ScalingGroupName::new(&group.cloud.name),
        request: request.clone(),
        trace,
    }))
}
