//! The verdicts of people and pipelines.

use std::sync::Arc;

use serde_json::Value as Json;
use slipway_api::json::word;
use slipway_api::pb;
use slipway_core::gate::{
    Action, Identity, ImageName, MAX_NAME_CHARS, Revision, RevisionFilter, RunState, for_one_verdict,
    rivals_for_name,
};
use slipway_core::names::{self, Verdict};
use slipway_core::schema::Problem;
use slipway_core::spec::{Key, Kind};
use slipway_core::text::{list as list_of, printable, quote, shorten};
use tonic::Code;

use super::config::not_found;
use crate::access::{ADMINS, Caller, DECIDERS, PIPELINES};
use crate::error::{Error, Result};
use crate::store::Writer;
use crate::{App, promoter};

const MAX_REASON_CHARS: usize = 2000;
/// Keeps the cluster's lock for about a second.
const MAX_RETRIES_PER_CALL: usize = 200;

fn short(text: &str, max: usize) -> Verdict {
    if text.chars().count() > max { Err(format!("longer than {max} characters")) } else { Ok(()) }
}

/// The action, and the name of the revision unless the request gives its id.
fn validate(request: &pb::DecideRequest) -> Result<(Action, Option<RevisionFilter>)> {
    let mut problems = Vec::new();
    let mut check = |path: &str, verdict: Verdict| {
        if let Err(message) = verdict {
            problems.push(Problem::new(path, message));
        }
    };
    let action = word("Action", request.action).parse::<Action>();
    check("action", action.clone().map(drop));
    check("check", names::not_blank(&request.check).and(short(&request.check, MAX_NAME_CHARS)));
    let pb::DecideRequest { namespace, workload, version, image, .. } = request;
    let mut name = None;
    if request.revision_id.is_empty() {
        check("namespace", names::namespace(namespace));
        for (path, text) in [("workload", workload), ("version", version)] {
            if image.is_empty() || !text.is_empty() {
                check(path, names::not_blank(text).and(short(text, MAX_NAME_CHARS)));
            }
        }
        let image = (!image.is_empty()).then(|| image.parse::<ImageName>()).transpose();
        check("image", image.clone().map(drop));
        name = Some(RevisionFilter::new(namespace, workload, version, image.unwrap_or_default()));
    } else if [namespace, workload, version, image].iter().any(|part| !part.is_empty()) {
        check("revisionId", Err("give either this, or namespace, workload and version, or an image".into()));
    }
    check("reason", short(&request.reason, MAX_REASON_CHARS));
    if action == Ok(Action::Override) {
        check("reason", names::not_blank(&request.reason).map_err(|_| "an override needs a reason".into()));
    }
    match action {
        Ok(action) if problems.is_empty() => Ok((action, name)),
        _ => Err(Error::invalid(problems)),
    }
}

/// One verdict, on its way into the store.
struct Ruling<'a> {
    caller: &'a Caller,
    cluster: &'a str,
    check: &'a str,
    action: Action,
    reason: String,
}

pub async fn decide(app: Arc<App>, caller: Caller, request: pb::DecideRequest) -> Result<pb::DecideResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    let (action, name) = validate(&request)?;
    require_role(&caller, action)?;
    let reason = printable(&request.reason);
    let ruling = Ruling { caller: &caller, cluster: &cluster, check: &request.check, action, reason };
    let (mut writer, dependents) = match action {
        Action::Reject | Action::Revoke => promoter::write_with_dependents(&app.store, &cluster).await?,
        Action::Approve | Action::Retry | Action::Override => {
            (app.store.write(&cluster).await?, Default::default())
        }
    };
    let response = match name {
        Some(name) => {
            let mut given = None;
            for revision in ruling.choose(&mut writer, &name).await? {
                given = Some(ruling.give(&mut writer, revision).await?);
            }
            match given {
                Some(response) => response,
                None => ruling.keep_for_later(&mut writer, &name).await?,
            }
        }
        None => {
            let revision = writer.revision(&cluster, &request.revision_id).await?;
            ruling.give(&mut writer, revision.ok_or_else(|| no_such_revision(&request.revision_id))?).await?
        }
    };
    if !dependents.is_empty() {
        promoter::withdraw(&mut writer, &cluster, &dependents).await?;
    }
    writer.commit_traced(&caller.traceparent).await?;
    Ok(response)
}

pub(super) fn no_such_revision(id: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no revision {}", quote(id)))
}

pub async fn retry_all(
    app: Arc<App>,
    caller: Caller,
    request: pb::RetryAllRequest,
) -> Result<pb::RetryAllResponse> {
    let cluster = caller.cluster(&request.cluster)?;
    names::object(&request.check).map_err(|message| Error::field("check", message))?;
    short(&request.reason, MAX_REASON_CHARS).map_err(|message| Error::field("reason", message))?;
    let (check, reason) = (&request.check, printable(&request.reason));
    let ruling = Ruling { caller: &caller, cluster: &cluster, check, action: Action::Retry, reason };
    let mut writer = app.store.write(&cluster).await?;
    ruling.authorize(&mut writer, None).await?;
    let failed = writer.failed_under(&cluster, check, &request.namespace).await?;
    if request.dry_run {
        return Ok(pb::RetryAllResponse {
            retried: failed.len().try_into().unwrap_or(u32::MAX),
            more: false,
        });
    }
    let mut response = pb::RetryAllResponse { retried: 0, more: failed.len() > MAX_RETRIES_PER_CALL };
    for id in failed.iter().take(MAX_RETRIES_PER_CALL) {
        if let Some(revision) = writer.revision(&cluster, id).await? {
            ruling.give(&mut writer, revision).await?;
            response.retried += 1;
        }
    }
    writer.commit_traced(&caller.traceparent).await?;
    Ok(response)
}

impl Ruling<'_> {
    /// A name may stand for several revisions. A verdict never goes to one that it may not be meant for.
    async fn choose(&self, writer: &mut Writer, name: &RevisionFilter) -> Result<Vec<Revision>> {
        let mut revisions = match &name.image {
            Some(_) => writer.revisions_named(self.cluster, name).await?,
            None => self.of_one_program(writer, name).await?,
        };
        let has_run = |revision: &Revision| revision.runs.contains_key(self.check);
        // An image may be a hook's too, and that must not use up the verdict that its Deployment waits for.
        if name.image.is_some() {
            revisions.retain(has_run);
        }
        let is_moot = |revision: &Revision| match self.action {
            Action::Revoke => !has_run(revision),
            _ => revision.released_at.is_some() && (!has_run(revision) || revision.has_cleared(self.check)),
        };
        if revisions.iter().all(is_moot) {
            revisions.truncate(1);
            return Ok(revisions);
        }
        revisions.retain(|revision| !is_moot(revision));
        // Services of one app may have one image, and a verdict on any of them goes to all.
        let lead_of = |revision: &Revision| revision.runs.get(self.check).map(|run| run.lead.clone());
        let lead = revisions.first().and_then(lead_of).filter(|lead| !lead.is_empty());
        if lead.is_some() && revisions.iter().all(|revision| lead_of(revision) == lead) {
            revisions.truncate(1);
        }
        let choices: Vec<_> = revisions.iter().map(describe_with_owners).collect();
        for_one_verdict(revisions, matches!(self.action, Action::Reject | Action::Revoke)).ok_or_else(|| {
            let what = if name.image.is_some() { "image" } else { "version" };
            let message = format!(
                "several revisions show this {what}; choose one with --revision: {}",
                list_of(&choices, 5)
            );
            Error::new(Code::FailedPrecondition, shorten(&message, 2000))
        })
    }

    /// The revisions of a workload and version, unless several programs go by that workload's name.
    async fn of_one_program(&self, writer: &mut Writer, name: &RevisionFilter) -> Result<Vec<Revision>> {
        let mut any_version = name.clone();
        any_version.version = None;
        let mut revisions = writer.revisions_named(self.cluster, &any_version).await?;
        let rivals = rivals_for_name(&revisions);
        if !rivals.is_empty() {
            let choices: Vec<_> = rivals
                .iter()
                .map(|(owner, revision)| format!("{owner} is at {}", describe(revision)))
                .collect();
            let message = format!(
                "{} is the name of several workloads with different images; choose with --image or --revision: {}",
                printable(&any_version.to_string()),
                list_of(&choices, 5)
            );
            return Err(Error::new(Code::FailedPrecondition, shorten(&message, 2000)));
        }
        revisions.retain(|revision| name.matches(&revision.identity));
        Ok(revisions)
    }

    async fn give(&self, writer: &mut Writer, stored: Revision) -> Result<pb::DecideResponse> {
        let mut revision = stored.clone();
        let has_changed = self.apply(writer, &mut revision).await?;
        if has_changed {
            let decision = self.decision(format!("revision/{}", revision.id), &revision.identity);
            writer
                .add_decision(self.cluster, &pb::Decision { trace_id: revision.trace_id(), ..decision })
                .await?;
        }
        writer.save(self.cluster, Some(&stored), &revision).await?;
        Ok(pb::DecideResponse {
            run: revision.runs.get(self.check).map(Into::into),
            revision_id: revision.id,
            images: revision.identity.images,
            unchanged: !has_changed,
        })
    }

    async fn keep_for_later(&self, writer: &mut Writer, name: &RevisionFilter) -> Result<pb::DecideResponse> {
        let workload = name.workload.as_deref().unwrap_or_default();
        let mut placeholder = Revision::new(self.cluster, Identity::default(), writer.now);
        for earlier in writer.early_verdicts(self.cluster, &name.namespace, workload).await? {
            if earlier.name == *name && earlier.run.check == self.check {
                placeholder.runs.insert(earlier.run.check.clone(), earlier.run);
            }
        }
        if placeholder.runs.is_empty() && matches!(self.action, Action::Retry | Action::Revoke) {
            let message = format!("no pod has shown {} and needed {}", name, self.check);
            return Err(Error::new(Code::NotFound, printable(&message)));
        }
        let has_changed = self.apply(writer, &mut placeholder).await?;
        let run = placeholder.runs.get(self.check);
        if let Some(run) = run
            && has_changed
        {
            let subject = match &name.image {
                Some(image) if workload.is_empty() => format!("image/{}/{image}", name.namespace),
                _ => format!("workload/{}/{workload}", name.namespace),
            };
            writer.add_decision(self.cluster, &self.decision(printable(&subject), name)).await?;
            writer.save_early_verdict(self.cluster, name, run).await?;
        }
        Ok(pb::DecideResponse { run: run.map(Into::into), unchanged: !has_changed, ..Default::default() })
    }

    /// Returns whether the run has changed.
    async fn apply(&self, writer: &mut Writer, revision: &mut Revision) -> Result<bool> {
        let before = revision.runs.get(self.check).cloned();
        self.authorize(writer, before.as_ref().map(|run| run.state)).await?;
        let decided = revision.decide(self.check, self.action, &self.reason, self.caller.name(), writer.now);
        decided.map_err(|why| Error::new(Code::FailedPrecondition, why))?;
        Ok(revision.runs.get(self.check) != before.as_ref())
    }

    /// A run keeps only its last verdict, and an early one has no run yet, so each is also a decision.
    fn decision(&self, subject: String, revision: impl std::fmt::Display) -> pb::Decision {
        let reason = format!("{revision}: {} by {}: {}", self.check, self.caller.name(), self.reason);
        pb::Decision {
            agent: pb::AgentType::Scheduler.into(),
            subject,
            action: format!("{:?}", self.action),
            reason: printable(reason.trim_end_matches([':', ' '])),
            ..Default::default()
        }
    }

    /// `state` is that of the run, if there is one.
    async fn authorize(&self, writer: &mut Writer, state: Option<RunState>) -> Result<()> {
        let key = Key { cluster: self.cluster.to_owned(), kind: Kind::Check, name: self.check.to_owned() };
        let spec = writer.resource(&key).await?.map(|check| check.spec);
        permit(self.caller, self.action, &key, spec.as_ref(), state)
    }
}

pub(super) fn require_role(caller: &Caller, action: Action) -> Result<()> {
    caller.require(match action {
        Action::Override | Action::Revoke => ADMINS,
        Action::Approve | Action::Reject => DECIDERS,
        Action::Retry => PIPELINES,
    })
}

/// Whether the Check lets a caller with the role for an action do it. `state` is that of the run, if there is one.
pub(super) fn permit(
    caller: &Caller,
    action: Action,
    key: &Key,
    spec: Option<&Json>,
    state: Option<RunState>,
) -> Result<()> {
    if state == Some(RunState::Revoked) {
        caller.require(ADMINS)?;
    }
    let spec = match spec {
        Some(spec) => spec,
        // A pod may name a Check that does not exist, and an admin must be able to free it.
        None if state.is_some() && !matches!(action, Action::Approve | Action::Reject) => return Ok(()),
        None => return Err(not_found(key)),
    };
    let external = match (spec.get("external"), action) {
        (_, Action::Override | Action::Revoke) | (None, Action::Retry) => return Ok(()),
        (_, Action::Retry) if caller.require(ADMINS).is_ok() => return Ok(()),
        (Some(external), _) => external,
        (None, _) => {
            let message =
                format!("{key} is not external, so it gives its own verdict; an admin can override it");
            return Err(Error::new(Code::FailedPrecondition, message));
        }
    };
    caller.require(DECIDERS)?;
    let approvers: Vec<&str> =
        external["approvers"].as_array().into_iter().flatten().filter_map(|name| name.as_str()).collect();
    if !approvers.is_empty() && !approvers.contains(&caller.name()) {
        let message = format!(
            "{key} takes verdicts only from {}, and you are {}",
            list_of(&approvers, 10),
            caller.name()
        );
        return Err(Error::new(Code::PermissionDenied, message));
    }
    Ok(())
}

fn describe(revision: &Revision) -> String {
    format!("{} ({})", revision.id, list_of(&revision.identity.images, 2))
}

fn describe_with_owners(revision: &Revision) -> String {
    let since = slipway_core::time::rfc3339(revision.created_at);
    match list_of(&Vec::from_iter(revision.owners.keys()), 2) {
        owners if owners.is_empty() => format!("{} since {since}", describe(revision)),
        owners => format!("{} of {owners} since {since}", describe(revision)),
    }
}
