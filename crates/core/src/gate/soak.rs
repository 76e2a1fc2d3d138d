//! For how long an owner's pods have been Ready without a break. A promotion rests on this.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::cluster::Pod;
use crate::text::printable;
use crate::time::{Timestamp, after, elapsed};

/// A pod that became Ready this recently is taken to have done so while the agent was watching.
const JUST_NOW: Duration = Duration::from_secs(5);
/// A pod's first status, in which it is not Ready yet, is written within this time of its start.
const FIRST_STATUS: Duration = Duration::from_secs(5);
/// A pod that has not become Ready in this time is no longer taken to be starting.
const START_LIMIT: Duration = Duration::from_secs(300);
const MAX_PINNED_IMAGES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Soak {
    pub since: Timestamp,
    /// Set once its pods have gone.
    pub until: Option<Timestamp>,
    /// The images that the kubelets ran, each as the pod names it and with its digest.
    pub pinned_images: BTreeSet<String>,
}

/// What one survey sees of an owner's pods that have been let go.
#[derive(Default)]
pub(super) struct Sample {
    /// When the pod that has been Ready the longest became so.
    ready_since: Option<Timestamp>,
    has_lost_a_pod: bool,
    /// When the first of the pods that are still starting must be Ready.
    pub start_deadline: Option<Timestamp>,
    pinned_images: BTreeSet<String>,
}

/// What was known before that survey.
pub(super) struct Past<'a> {
    pub soak: Option<&'a Soak>,
    /// When this leader last looked. `None` for a soak that comes from the store.
    pub seen_at: Option<Timestamp>,
}

impl Sample {
    pub fn add(&mut self, pod: &Pod) {
        if pod.ready || pod.has_succeeded {
            let since = pod.readiness_changed.unwrap_or(pod.created);
            self.ready_since = Some(self.ready_since.map_or(since, |known| known.min(since)));
            let images = pod.pinned_images.iter().flat_map(|images| images.iter());
            self.pinned_images.extend(images.map(|image| printable(image)));
        } else if let Some(started) = pod.started {
            // One that is still starting, as after a scale-up, is no break.
            self.has_lost_a_pod |= pod.readiness_changed > Some(after(started, FIRST_STATUS));
            let deadline = after(started, START_LIMIT);
            self.start_deadline = Some(self.start_deadline.map_or(deadline, |known| known.min(deadline)));
        }
    }

    fn images(&self) -> BTreeSet<String> {
        self.pinned_images.iter().take(MAX_PINNED_IMAGES).cloned().collect()
    }

    fn begin(&self, now: Timestamp) -> Soak {
        Soak { since: now, until: None, pinned_images: self.images() }
    }
}

/// For an owner whose pods keep running. `sample` is `None` if it has none.
pub(super) fn of_service(past: &Past<'_>, sample: Option<&Sample>, now: Timestamp) -> Option<Soak> {
    let Some(sample) = sample else {
        let soak = past.soak?;
        // A new leader does not know when the pods went, so it cannot say how long they lasted.
        if soak.until.is_none() && past.seen_at.is_none() {
            return None;
        }
        return Some(Soak { until: soak.until.or(Some(now)), ..soak.clone() });
    };
    let is_broken = sample.has_lost_a_pod || sample.start_deadline.is_some_and(|deadline| deadline <= now);
    if is_broken {
        return None;
    }
    let ready_since = sample.ready_since?;
    let Some(soak) = past.soak.filter(|soak| soak.until.is_none()) else {
        return sample.start_deadline.is_none().then(|| sample.begin(now));
    };
    // A tag has moved, and what it stands for now has not soaked.
    if !soak.pinned_images.is_empty() && !sample.images().is_subset(&soak.pinned_images) {
        return Some(sample.begin(now));
    }
    let is_unbroken =
        past.seen_at.is_some_and(|seen| ready_since <= seen || elapsed(ready_since, now) <= JUST_NOW);
    let since = if is_unbroken { soak.since } else { soak.since.max(ready_since.min(now)) };
    let pinned_images =
        if soak.pinned_images.is_empty() { sample.images() } else { soak.pinned_images.clone() };
    Some(Soak { since, until: None, pinned_images })
}

/// A Job's pods come and go, so its soak runs from its first success.
pub(super) fn of_job(past: &Past<'_>, successes: Option<&Sample>, now: Timestamp) -> Option<Soak> {
    past.soak.cloned().or_else(|| Some(successes?.begin(now)))
}
