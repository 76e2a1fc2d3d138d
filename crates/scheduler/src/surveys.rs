//! Takes the survey of all pods when it is due, and tells the server what the store lacks.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use slipway_agent::{Agent, View};
use slipway_api::pb::{self, report::Report};
use slipway_core::gate::{Assessor, Revision, Survey};
use slipway_core::time::{Timestamp, Wake, after};

use crate::preflight::Preflights;
use crate::release::record_grant;

/// A survey looks at every pod, so a busy cluster has one at most this often.
const PAUSE: Duration = Duration::from_millis(500);
/// A revision that has pods is reported this often, which keeps it from being pruned.
const REFRESH: Duration = Duration::from_secs(600);
/// A report that the stream has not shown after this long is sent again.
const RESEND: Duration = Duration::from_secs(4);
/// The server is told this often that the soaks in the store still hold.
pub const CONFIRM_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Surveys {
    pub latest: Survey,
    next: Timestamp,
    generation: u64,
    refreshed: HashMap<String, Instant>,
    /// The store had every soak of the latest survey.
    are_soaks_stored: bool,
}

impl Surveys {
    /// A change of config does not wait for the pause, so that adoption follows it closely.
    pub fn is_due(&self, view: &View<'_>, wake: &mut Wake) -> bool {
        let has_deadline_come = self.latest.wake.0.is_some_and(|deadline| deadline <= view.now);
        self.generation != view.desired.generation || has_deadline_come || wake.reached(self.next, view.now)
    }

    pub fn take<'a>(
        &mut self,
        agent: &Agent,
        view: &View<'a>,
        assessor: &mut Assessor<'a>,
        preflights: &mut Preflights,
    ) {
        self.next = after(view.now, PAUSE);
        self.generation = view.desired.generation;
        self.refreshed.retain(|_, at| at.elapsed() < REFRESH);
        let previews = preflights.previews(view);
        let mut survey = self.latest.next(assessor, &view.desired.enforcements, &previews);

        self.are_soaks_stored = survey.usage.iter().all(|(id, usage)| {
            view.desired.revisions.get(id).is_none_or(|stored| has_no_false_soak(stored, &usage.sighting))
        });
        let mut reports = Vec::new();
        for (id, usage) in &survey.usage {
            let is_recorded =
                view.desired.revisions.get(id).is_some_and(|stored| shows(stored, &usage.sighting));
            if !is_recorded || !self.refreshed.contains_key(id) {
                self.refreshed.insert(id.clone(), Instant::now());
                reports.push((format!("seen/{id}"), Report::Seen((&usage.sighting).into())));
            }
        }
        for (id, check) in &survey.revocations {
            let revocation = pb::Revocation { revision_id: id.clone(), check: check.clone() };
            reports.push((format!("revocation/{id}/{check}"), Report::Revocation(revocation)));
        }
        for record in &survey.enforcements {
            reports.push((format!("namespace/{}", record.namespace), Report::Enforcement(record.into())));
        }
        for namespace in &survey.gone_namespaces {
            reports.push((format!("namespace/{namespace}"), Report::DeletedEnforcement(namespace.clone())));
        }
        if !reports.is_empty() || !survey.grants.is_empty() {
            survey.wake.at(after(view.now, RESEND));
        }
        for (key, report) in reports {
            agent.offer(key, report);
        }
        // After the sightings, since an adoption may be the first that the store hears of a revision.
        for grant in survey.grants.values() {
            let stored = view.desired.revisions.get(&grant.revision_id).map(|revision| &**revision);
            if let Some(revision) =
                stored.or(survey.usage.get(&grant.revision_id).map(|usage| &usage.sighting))
            {
                record_grant(agent, revision, grant);
            }
        }
        self.latest = survey;
    }

    /// `as_of` is the last time at which the latest survey is known to have held.
    pub fn confirm_soaks(&self, agent: &Agent, as_of: Timestamp) {
        if self.are_soaks_stored && agent.has_fresh_view() {
            agent.confirm_soaks(as_of);
        }
    }
}

/// A soak that the store has yet to hear of promotes nothing, and so does no harm.
fn has_no_false_soak(stored: &Revision, sighting: &Revision) -> bool {
    sighting.owners.iter().all(|(name, seen)| {
        stored.owners.get(name).is_none_or(|owner| owner.soak.is_none() || owner.soak == seen.soak)
    })
}

/// Whether the sighting would add nothing to the record.
fn shows(stored: &Revision, sighting: &Revision) -> bool {
    let mut updated = stored.clone();
    updated.observe(sighting);
    updated == *stored
}
