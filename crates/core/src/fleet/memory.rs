//! What the autoscaler must not forget at a restart. It is kept in the cluster as JSON, so a field
//! may be added but never renamed or given another meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::learned::Learned;
use crate::cloud::Market;
use crate::cluster::Resources;
use crate::disruption::{Bar, Move, Setback};
use crate::interruption::{Doom, Interruption};
use crate::offering::{Order, Shortage, Stock, Unattached};
use crate::price::PriceList;
use crate::scale_down;
use crate::spec::ScaleUp;
use crate::time::{Timestamp, after, elapsed};

/// A group that has not failed for this long starts again at the initial backoff.
pub(super) const BACKOFF_RESET: Duration = Duration::from_secs(3 * 3600);
/// How long AWS is given to launch in another zone.
const ZONE_RETRY: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupMemory {
    /// A digest of all that decides what a new node looks like.
    pub fingerprint: String,
    pub learned: Option<Learned>,
    /// One of its instances has had a Node here, which proves that the group is this cluster's.
    pub has_joined: bool,
    /// The live instances, by id.
    pub instances: BTreeMap<String, Sighting>,
    /// The desired capacity when it was last seen or set. `None` before the first look.
    pub desired: Option<u32>,
    /// Units that we asked for and that have not appeared.
    pub owed: u32,
    /// The requests for those units, oldest first, each with how many.
    pub requests: Vec<(u32, Request)>,
    /// The zone for which each of those nodes was planned.
    pub planned_zones: Vec<String>,
    /// By zone: how many requests in a row have brought no instance there, and when the last did not.
    pub zone_misses: BTreeMap<String, (u32, Timestamp)>,
    /// Since when AWS has had less capacity than is desired.
    pub short_since: Option<Timestamp>,
    /// AWS has failed to deliver that capacity, so it is not on its way.
    pub failing: bool,
    pub backoff: Option<Backoff>,
    /// When someone else changed the size against our last change.
    pub undone: Vec<Timestamp>,
    /// New nodes in a row that failed their canary.
    pub failed_proofs: u32,
    pub grew_at: Option<Timestamp>,
    pub shrank_at: Option<Timestamp>,
    pub drain_failed_at: Option<Timestamp>,
    pub retired_at: Option<Timestamp>,
    pub reaped_at: Option<Timestamp>,
    /// When AWS last launched an instance beyond the desired capacity, while it is still beyond it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launched_ahead_at: Option<Timestamp>,
    /// Instances that something else has lately taken out of service, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub departed: BTreeMap<String, Departure>,
    /// What nodes of an earlier template have shown, until one of the current template has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outdated: Option<Learned>,
    /// A pod with device claims has run on one of its nodes, which therefore need advertise no accelerator.
    #[serde(skip_serializing_if = "is_false")]
    pub has_device_claims: bool,
    /// The latest nodes that were bought in vain since one last helped.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub duds: Vec<Dud>,
    /// When the latest node that has helped was bought.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub helped_at: Option<Timestamp>,
    /// A launch has failed in some of its zones, and AWS may yet deliver in another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// AWS is taken to be replacing its instances until then, unless there is another sign of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout_until: Option<Timestamp>,
    /// When someone else raised the desired capacity above `maxSize`, while that may be the surge of an update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raised_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_false")]
    pub is_last_change_undone: bool,
    /// AWS's prices for its types, which outlast an outage.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub prices: BTreeMap<Market, Arc<PriceList>>,
    /// The instances that AWS is about to take back, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub doomed: BTreeMap<String, Doom>,
    /// The interruptions of the last day, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interruptions: Vec<Interruption>,
    /// A digest of its launch template and image. `edition_since` is when that was first seen.
    pub edition: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edition_since: Option<Timestamp>,
    /// When it last grew for anything but a move.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grew_for_demand_at: Option<Timestamp>,
    /// The moves under way whose first node is this group's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<Move>,
    /// Since when every search has found a saving among its nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saving_since: Option<Timestamp>,
    /// When consolidation last removed one, while a purchase would show that to have been a mistake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consolidated_at: Option<Timestamp>,
    /// The latest moves in a row that failed: of consolidation, and of outdated and aged nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consolidation_setback: Option<Setback>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal_setback: Option<Setback>,
    /// The pods that moves leave alone: by their controller's UID, or by a digest of one node's pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub barred: BTreeMap<String, Bar>,
    /// A fleet's requests, from before each is sent until its answer is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub orders: Vec<Order>,
    /// By id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unattached: BTreeMap<String, Unattached>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shortages: Vec<Shortage>,
    /// When each order was placed that AWS has found fault with, since one last brought an instance.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub misfires: BTreeSet<Timestamp>,
    #[serde(skip)]
    pub stock: Stock,
}

/// A node that could not take the pods that its group's shape promised room to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Dud {
    pub bought_at: Timestamp,
    pub found_at: Timestamp,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Retry {
    pub until: Timestamp,
    pub failed_zones: BTreeSet<String>,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Departure {
    /// The requests of the replicas that it ran, which will come back on other nodes.
    pub replicas: Resources,
    /// When it was first seen to have stopped terminating.
    pub ended_at: Option<Timestamp>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sighting {
    /// When it was first seen. Cleared once its node has started, or has had its time to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub starting_since: Option<Timestamp>,
    /// We have known it since its launch, and it has never had a Node.
    #[serde(skip_serializing_if = "is_false")]
    pub awaited: bool,
    /// If it was launched for us: when the last request before it appeared was made, while it is awaited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked_at: Option<Timestamp>,
    /// It was launched before the group's template, tags or spec last changed.
    #[serde(skip_serializing_if = "is_false")]
    pub outdated: bool,
    /// Its canary found it unhealthy before it was ever used.
    #[serde(skip_serializing_if = "is_false")]
    pub failed_proof: bool,
    /// Kept for programs that set it. Labels are learned whenever they come, so it has no effect.
    #[serde(skip_serializing_if = "is_false")]
    pub lacks_label: bool,
    /// We saw it launched, and its node may still gain labels, resources and daemons.
    #[serde(skip_serializing_if = "is_false")]
    pub is_settling: bool,
    /// When we bought it, until it has taken a workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_trial_since: Option<Timestamp>,
    /// It has been counted as bought in vain.
    #[serde(skip_serializing_if = "is_false")]
    pub is_dud: bool,
    /// What its node lacked when its time to start was up, until it has started or is in use after all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_start: Option<String>,
    /// We are removing it.
    #[serde(skip_serializing_if = "is_false")]
    pub leaving: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unneeded_since: Option<Timestamp>,
    /// What it was launched for, until its boot has been traced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// If it was launched for us: when it was first seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrived_at: Option<Timestamp>,
    /// EC2 has been asked for its market and image, and has answered or refused to.
    #[serde(skip_serializing_if = "is_false")]
    pub is_described: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub market: Option<Market>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The group's template at a time when this instance was of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// The same for the images of the template's SSM parameters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<String>,
    /// It was bought for a move that has been called off, and goes without a wait unless it is in use.
    #[serde(skip_serializing_if = "is_false")]
    pub is_released: bool,
}

impl Sighting {
    /// Whether its node is taken to get what its group's shape has and it still lacks.
    pub(crate) fn may_yet_gain(&self) -> bool {
        self.is_settling && !self.outdated && self.failed_start.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub at: Timestamp,
    /// The span of the scale-up, and then those of the other revisions that it served.
    pub traces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub since: Timestamp,
    pub until: Timestamp,
    pub reason: String,
}

impl GroupMemory {
    /// Records a request before it is made. If it never happens, the next look at the group forgets it.
    pub fn request(&mut self, units: u32, desired: u32, zones: &[String], now: Timestamp) {
        self.owed += units;
        self.desired = Some(desired);
        self.planned_zones.extend_from_slice(zones);
        (self.short_since, self.grew_at) = (Some(now), Some(now));
        self.is_last_change_undone = false;
    }

    /// The group will launch another kind of node from now on.
    pub(super) fn outdate(&mut self, fingerprint: String, now: Timestamp) {
        self.fingerprint = fingerprint;
        if let Some(learned) = self.learned.take() {
            self.outdated = Some(Learned { fell_short: false, ..learned });
        }
        self.failed_proofs = 0;
        self.zone_misses.clear();
        self.shortages.clear();
        self.acquit(Timestamp::MAX, now);
    }

    /// Drops what nodes have taught, and all that holds the group back. Its nodes count as outdated.
    pub(crate) fn forget(&mut self) {
        (self.learned, self.outdated, self.backoff) = (None, None, None);
        (self.failed_proofs, self.has_device_claims) = (0, false);
        (self.rollout_until, self.raised_at) = (None, None);
        (self.consolidation_setback, self.renewal_setback) = (None, None);
        for under_way in &mut self.moves {
            under_way.workloads.clear();
        }
        self.barred.clear();
        self.shortages.clear();
        self.misfires.clear();
        self.interruptions.clear();
        self.duds.clear();
        self.undone.clear();
        self.zone_misses.clear();
        for sighting in self.instances.values_mut().filter(|sighting| sighting.starting_since.is_none()) {
            (sighting.outdated, sighting.on_trial_since, sighting.is_dud) = (true, None, false);
        }
    }

    /// Forgets the duds that were bought up to then, and ends a back-off that they caused.
    pub(super) fn acquit(&mut self, bought_until: Timestamp, now: Timestamp) {
        for dud in self.duds.extract_if(.., |dud| dud.bought_at <= bought_until) {
            if let Some(backoff) = self.backoff.as_mut().filter(|backoff| backoff.since == dud.found_at) {
                backoff.until = backoff.until.min(now);
            }
        }
    }

    /// `desired` is what AWS has said since, and `withdrawn` the units that the change was to take back.
    pub(crate) fn resize_failed(&mut self, desired: Option<u32>, withdrawn: u32) {
        // Whatever the size is now, nobody has undone a change of ours.
        let has_taken_effect = self.desired.take() == desired;
        if !has_taken_effect {
            self.planned_zones.clear();
            self.owed += withdrawn;
            self.failing |= withdrawn > 0;
        }
    }

    pub(crate) fn booted(&mut self, instance: &str) {
        if let Some(sighting) = self.instances.get_mut(instance) {
            sighting.request = None;
        }
    }

    pub(crate) fn note_unneeded(&mut self, plan: &scale_down::Plan) {
        for (id, sighting) in &mut self.instances {
            sighting.unneeded_since = plan.unneeded.get(id).or(plan.held_up.get(id)).copied();
        }
    }

    pub(crate) fn reaping(&mut self, instance: &str, now: Timestamp) {
        self.reaped_at = Some(now);
        self.set_leaving(instance, true);
    }

    pub(crate) fn removed(&mut self, instance: &str, now: Timestamp) {
        self.shrank_at = Some(now);
        self.is_last_change_undone = false;
        self.set_leaving(instance, true);
    }

    /// A drain has ended with the node kept.
    pub(crate) fn kept(&mut self, instance: &str) {
        self.set_leaving(instance, false);
    }

    fn set_leaving(&mut self, instance: &str, leaving: bool) {
        if let Some(sighting) = self.instances.get_mut(instance) {
            sighting.leaving = leaving;
            sighting.unneeded_since = None;
        }
    }

    pub fn back_off(&mut self, reason: String, settings: &ScaleUp, now: Timestamp) {
        let pause = match &self.backoff {
            Some(last) if now < last.until => return,
            Some(last) if elapsed(last.since, now) < BACKOFF_RESET => {
                elapsed(last.since, last.until).saturating_mul(2).max(settings.initial_backoff)
            }
            _ => settings.initial_backoff,
        };
        self.backoff =
            Some(Backoff { since: now, until: after(now, pause.min(settings.max_backoff)), reason });
    }

    /// Takes a failed launch as AWS words it. One that another of the `zones` could make good is waited out.
    pub(crate) fn activity_failed(
        &mut self,
        message: &str,
        zones: &[String],
        settings: &ScaleUp,
        now: Timestamp,
    ) {
        let reason = format!("a launch failed: {message}");
        let lower = message.to_lowercase();
        let is_zonal = ["capacity", "availability zone", "subnet"].iter().any(|word| lower.contains(word))
            && !lower.contains("limit");
        if is_zonal && zones.len() > 1 {
            let retry = self.retry.get_or_insert(Retry { until: after(now, ZONE_RETRY), ..Retry::default() });
            retry
                .failed_zones
                .extend(zones.iter().filter(|zone| message.contains(&format!("({zone})"))).cloned());
            if retry.failed_zones.len() < zones.len() {
                retry.reason = reason;
                return;
            }
        }
        self.launch_failed(reason, settings, now);
    }

    /// AWS has said that it cannot launch what is outstanding.
    pub fn launch_failed(&mut self, reason: String, settings: &ScaleUp, now: Timestamp) {
        self.failing = true;
        self.retry = None;
        self.planned_zones.clear();
        self.back_off(reason, settings, now);
    }
}
