//! `slipway wait`.

use std::collections::BTreeMap;
use std::time::Duration;

use slipway_api::mirror::Watch;
use slipway_api::pb::{self, change::Change};
use slipway_core::gate::{Milestone, Revision, Standing};
use slipway_core::text::list;
use slipway_core::time::show;

use super::Session;
use super::output::{note, say};
use super::verdicts::Target;
use crate::args::RevisionName;
use crate::failure::{Exit, Failure, Result};

pub async fn wait(
    session: &Session,
    name: RevisionName,
    until: Milestone,
    timeout: Option<Duration>,
) -> Result {
    let target = Target::new(name)?;
    let limit = timeout.unwrap_or(Duration::MAX);
    match tokio::time::timeout(limit, follow(session, &target, until)).await {
        Ok(result) => result,
        Err(_) => {
            Err(Failure::new(Exit::TimedOut, format!("{target} was not {until} within {}", show(limit))))
        }
    }
}

async fn follow(session: &Session, target: &Target, until: Milestone) -> Result {
    let mut stream = Watch::of_revisions(session.client.clone(), &session.cluster, target.selector());
    let (mut revisions, mut shown) = (BTreeMap::new(), BTreeMap::new());
    loop {
        let update = stream.next().await.map_err(|status| Failure::of(&session.client, &status))?;
        let is_snapshot = update.snapshot;
        apply_update(update, target, &mut revisions);
        let current = Standing::current(revisions.values());
        for revision in &current {
            show_runs(revision, current.len() > 1, &mut shown);
        }
        let standings = current.iter().map(|revision| (revision.standing(until), *revision));
        let Some((standing, revision)) = standings.min_by(|(a, _), (b, _)| a.cmp(b)) else {
            if is_snapshot {
                note(format!("waiting for a pod of {target}"));
            }
            continue;
        };
        if is_snapshot && standing != Standing::Waiting {
            target.note_if_it_may_be_outdated(&revision.identity.images);
        }
        match standing {
            Standing::Failed(why) => return Err(Failure::new(Exit::No, format!("{target} {why}"))),
            Standing::Reached => return say(format!("{target} is {until}")),
            Standing::Unheld => return say(format!("{target} is held by no check")),
            _ => {}
        }
    }
}

/// Keeps `revisions` equal to those on the server that the target names.
fn apply_update(update: pb::Update, target: &Target, revisions: &mut BTreeMap<String, Revision>) {
    if update.snapshot {
        revisions.clear();
    }
    for change in update.changes {
        match change.change {
            Some(Change::Revision(message)) => {
                let revision = Revision::from(message);
                if target.matches(&revision) {
                    revisions.insert(revision.id.clone(), revision);
                }
            }
            Some(Change::DeletedRevision(id)) => {
                revisions.remove(&id);
            }
            _ => {}
        }
    }
}

/// Prints each run whose line differs from that in `shown`, which is by revision and check.
fn show_runs(revision: &Revision, is_one_of_several: bool, shown: &mut BTreeMap<(String, String), String>) {
    for run in revision.runs.values() {
        let mut line = format!("{}: {}", run.check, run.state);
        if !run.message.is_empty() {
            line = format!("{line}: {}", run.message);
        }
        if shown.insert((revision.id.clone(), run.check.clone()), line.clone()).as_ref() == Some(&line) {
            continue;
        }
        match is_one_of_several {
            true => note(format!("{}: {line}", list(&revision.identity.images, 1))),
            false => note(line),
        }
    }
}
