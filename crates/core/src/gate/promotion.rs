//! The `promoted` check: whether a revision's images have run well in another cluster.

use super::image::Image;
use super::owner::runs_to_completion;
use super::{AGENT, Milestone, Owner, Revision, Run, RunState, Standing};
use crate::spec::PromotedCheck;
use crate::text::list;
use crate::time::{Timestamp, after, rfc3339, show};

/// What the store has of the cluster that a check names.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Source<'a> {
    /// At least those that have the images.
    pub revisions: &'a [Revision],
    /// When its scheduler agent last confirmed the stored soaks. No later time counts towards one.
    pub confirmed_at: Option<Timestamp>,
}

impl<'a> Source<'a> {
    pub fn new(revisions: &'a [Revision], confirmed_at: Option<Timestamp>) -> Source<'a> {
        Source { revisions, confirmed_at }
    }
}

/// Where both digests are known they decide, whatever the registry. Otherwise repository and tag do.
fn has_run(wanted: &str, revision: &Revision, owner: &Owner) -> bool {
    let wanted = Image::parse(wanted);
    revision.identity.images.iter().any(|named| {
        let found = Image::parse(named);
        let pinned = owner.soak.iter().flat_map(|soak| &soak.pinned_images);
        let pinned = pinned.filter_map(|image| image.strip_prefix(named.as_str())?.strip_prefix('@'));
        let digests: Vec<&str> = found.digest.into_iter().chain(pinned).collect();
        match wanted.digest {
            Some(digest) if !digests.is_empty() => digests.contains(&digest),
            Some(_) | None => {
                wanted.tag.is_some() && (wanted.repository, wanted.tag) == (found.repository, found.tag)
            }
        }
    })
}

/// An owner in the source cluster that has had all of the images.
struct Witness<'a> {
    revision: &'a Revision,
    name: &'a str,
    owner: &'a Owner,
}

/// Keeps only the better witnesses, if there are any.
fn prefer<'a>(witnesses: &mut Vec<Witness<'a>>, is_better: impl Fn(&Witness<'a>) -> bool) {
    if witnesses.iter().any(&is_better) {
        witnesses.retain(is_better);
    }
}

/// `Ok` if the check passes. Both results say what was seen, in text that stays the same for as long as
/// nothing happens.
pub fn look(check: &PromotedCheck, target: &Revision, source: Source<'_>) -> Result<String, String> {
    let (cluster, images) = (&check.cluster, &target.identity.images);
    let mut witnesses = Vec::new();
    for revision in source.revisions.iter().filter(|revision| revision.id != target.id) {
        if check.namespaces.is_empty() || check.namespaces.contains(&revision.identity.namespace) {
            let owners = revision.owners.iter().map(|(name, owner)| Witness { revision, name, owner });
            witnesses
                .extend(owners.filter(|it| images.iter().all(|image| has_run(image, revision, it.owner))));
        }
    }
    // A person's no counts wherever it was given.
    for Witness { revision, .. } in &witnesses {
        if let Some(run) = revision.runs.values().find(|run| run.is_rejected()) {
            let verb = if run.state == RunState::Revoked { "revoked" } else { "rejected" };
            let by = &run.decided_by;
            return Err(format!(
                "{} was {verb} in {cluster} by {by}, under {}",
                revision.identity, run.check
            ));
        }
    }
    // A migration that has succeeded says little of the service beside it.
    prefer(&mut witnesses, |it| it.revision.identity.workload == target.identity.workload);
    prefer(&mut witnesses, |it| !runs_to_completion(it.name));
    prefer(&mut witnesses, |it| it.owner.is_present);

    let testimonies: Vec<_> = witnesses.iter().map(|it| it.testify(check, source.confirmed_at)).collect();
    // All that still have pods must be well. Of those that have gone, one that did well is enough.
    let is_present = witnesses.iter().any(|it| it.owner.is_present);
    let decisive = if is_present {
        testimonies.iter().find(|testimony| testimony.is_err())
    } else {
        testimonies.iter().find(|testimony| testimony.is_ok())
    };
    decisive.or(testimonies.first()).cloned().unwrap_or_else(|| Err(no_witness(check, images, source)))
}

fn no_witness(check: &PromotedCheck, images: &[String], source: Source<'_>) -> String {
    let mut text = format!("nothing that has a check in {} has run {}", check.cluster, list(images, 3));
    if !check.namespaces.is_empty() {
        text += &format!(" in {}", list(&check.namespaces, 3));
    }
    if source.confirmed_at.is_none() {
        text += "; no scheduler agent reports from there, so check the cluster's name";
    }
    text
}

impl Witness<'_> {
    fn testify(&self, check: &PromotedCheck, confirmed_at: Option<Timestamp>) -> Result<String, String> {
        let Witness { revision, owner, .. } = self;
        let subject = format!("in {}, {}", check.cluster, revision.identity);
        if let Standing::Failed(why) = revision.standing_of_owner(owner, Milestone::Verified) {
            return Err(format!("{subject} {why}"));
        }
        if !owner.needs.is_empty() {
            return Err(format!("{subject} has not been released"));
        }
        let Some(soak) = &owner.soak else { return Err(format!("{subject} is not Ready")) };
        if let Some(open) = owner.post_checks.iter().find(|name| !revision.has_cleared(name)) {
            return Err(format!("{subject} has not passed the post-check {open}"));
        }
        let (due, length) = (after(soak.since, check.soak), show(check.soak));
        match soak.until {
            Some(until) if until < due => {
                Err(format!("{subject} went before it had been Ready for {length}"))
            }
            None if confirmed_at < Some(due) => Err(format!(
                "{subject} must stay Ready until {}, and the scheduler agent there must confirm it",
                rfc3339(due)
            )),
            Some(_) | None => {
                Ok(format!("{subject} was released, and Ready for {length} from {}", rfc3339(soak.since)))
            }
        }
    }
}

impl Revision {
    /// Whether the server keeps this run in step with the source: from its start until it has released all it can.
    pub fn awaits_promotion(&self, check: &str) -> bool {
        self.runs.get(check).is_some_and(|run| match run.state {
            RunState::Running => true,
            RunState::Passed => self.still_needs(check),
            _ => false,
        })
    }

    /// Passes the run, or takes its pass back.
    pub fn note_promotion(&mut self, check: &str, look: Result<String, String>, now: Timestamp) {
        if !self.awaits_promotion(check) {
            return;
        }
        let Some(run) = self.runs.get_mut(check) else { return };
        match (look, run.state.clears()) {
            (Ok(_), true) => {}
            (Ok(saw), false) => run.finish(RunState::Passed, &saw, AGENT, now),
            (Err(saw), false) => run.message = saw,
            (Err(saw), true) => {
                *run = Run { generation: run.generation.saturating_add(1), ..Run::pending(check, run.role) };
                run.start(&saw, now);
            }
        }
    }
}
