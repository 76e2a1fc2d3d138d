//! `slipway approve`, `reject`, `retry`, `override` and `revoke`, and how a command names a revision.

use std::fmt;

use slipway_api::json::word;
use slipway_api::pb;
use slipway_core::gate::{ImageName, Revision, RevisionFilter};
use slipway_core::text::{count, list};

use super::Session;
use super::output::{note, say};
use crate::args::{Decide, RevisionName};
use crate::failure::{Exit, Failure, Result};

/// The revision that a command is about.
pub enum Target {
    Id(String),
    Named(RevisionFilter),
}

impl Target {
    pub fn new(flags: RevisionName) -> Result<Target> {
        // An empty variable in a script must not widen the name.
        for (flag, value) in
            [("--revision", &flags.revision), ("--workload", &flags.workload), ("--version", &flags.version)]
        {
            if value.as_ref().is_some_and(|text| text.trim().is_empty()) {
                return Err(Failure::new(Exit::Invalid, format!("{flag} must not be empty")));
            }
        }
        if let Some(id) = flags.revision {
            return Ok(Target::Id(id));
        }
        let image = flags.image.map(|text| text.parse::<ImageName>()).transpose();
        let image = image.map_err(|why| Failure::new(Exit::Invalid, format!("--image: {why}")))?;
        let [namespace, workload, version] =
            [flags.namespace, flags.workload, flags.version].map(Option::unwrap_or_default);
        Ok(Target::Named(RevisionFilter::new(&namespace, &workload, &version, image)))
    }

    pub fn matches(&self, revision: &Revision) -> bool {
        match self {
            Target::Id(id) => *id == revision.id,
            Target::Named(name) => name.matches(&revision.identity),
        }
    }

    pub fn selector(&self) -> pb::RevisionSelector {
        match self {
            Target::Id(id) => pb::RevisionSelector { revision_id: id.clone(), ..Default::default() },
            Target::Named(name) => pb::RevisionSelector {
                revision_id: String::new(),
                namespace: name.namespace.clone(),
                workload: name.workload.clone().unwrap_or_default(),
                version: name.version.clone().unwrap_or_default(),
                image: name.image.as_ref().map(ToString::to_string).unwrap_or_default(),
            },
        }
    }

    /// A version may outlast its images, so an answer that was there already may be for the last rollout.
    pub fn note_if_it_may_be_outdated(&self, images: &[String]) {
        if matches!(self, Target::Named(name) if name.image.is_none()) {
            let images = list(images, 3);
            note(format!(
                "note: this is about the revision with {images}; for a rollout that has not begun, give --image"
            ));
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Id(id) => f.write_str(id),
            Target::Named(name) => name.fmt(f),
        }
    }
}

pub async fn decide(
    session: &Session,
    action: pb::Action,
    Decide { check, revision, reason }: Decide,
) -> Result {
    let target = Target::new(revision)?;
    let mut request = pb::DecideRequest {
        cluster: session.cluster.clone(),
        action: action.into(),
        check: check.clone(),
        reason: reason.unwrap_or_default(),
        ..Default::default()
    };
    match &target {
        Target::Id(id) => request.revision_id.clone_from(id),
        Target::Named(name) => {
            request.namespace.clone_from(&name.namespace);
            request.workload = name.workload.clone().unwrap_or_default();
            request.version = name.version.clone().unwrap_or_default();
            request.image = name.image.as_ref().map(ToString::to_string).unwrap_or_default();
        }
    }
    if !request.image.is_empty() {
        // A server of Slipway 0.1 would ignore the image, and decide on whatever has that version. Such a
        // server cannot list approvals either, so this call stops the command before it decides.
        let filter = pb::ListApprovalsRequest {
            namespace: request.namespace.clone(),
            check: check.clone(),
            ..Default::default()
        };
        super::get::approvals(session, filter).await?;
    }
    let what = if request.image.is_empty() { "version" } else { "image" };
    let reply = session.reply(session.client.runs().decide(request).await)?;
    if reply.revision_id.is_empty() {
        note(format!(
            "note: no pod has shown this {what} yet; the verdict goes to the first revision that does"
        ));
    } else if reply.unchanged {
        target.note_if_it_may_be_outdated(&reply.images);
    }
    say(format!("{check} is {} for {target}", word("RunState", reply.run.unwrap_or_default().state)))
}

pub async fn retry_all(session: &Session, Decide { check, revision, reason }: Decide) -> Result {
    let namespace = revision.namespace.unwrap_or_default();
    let request = pb::RetryAllRequest {
        cluster: session.cluster.clone(),
        check: check.clone(),
        namespace,
        dry_run: false,
        reason: reason.unwrap_or_default(),
    };
    // Runs that fail again at once must not keep this going, so it stops at what had failed at its start.
    let failed = failed_runs(session, &session.cluster, &check, &request.namespace).await?;
    let mut retried = 0;
    loop {
        let reply = session.reply(session.client.runs().retry_all(request.clone()).await)?;
        retried += reply.retried as usize;
        if !reply.more || retried >= failed {
            return say(format!("{check} is retried for {}", count(retried, "revision")));
        }
    }
}

/// How many runs of a check `retry --all` would start again.
pub async fn failed_runs(session: &Session, cluster: &str, check: &str, namespace: &str) -> Result<usize> {
    let request = pb::RetryAllRequest {
        cluster: cluster.to_owned(),
        check: check.to_owned(),
        namespace: namespace.to_owned(),
        dry_run: true,
        ..Default::default()
    };
    Ok(session.reply(session.client.runs().retry_all(request).await)?.retried as usize)
}
