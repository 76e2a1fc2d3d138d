//! What agents report.

use std::sync::Arc;

use prost::Message;
use slipway_api::pb::{self, AgentType, report::Report};
use slipway_api::{MAX_REPORTS_PER_CALL, convert};
use slipway_core::gate::{MAX_NAME_CHARS, Revision, Run};
use slipway_core::names;
use slipway_core::spec::{Key, Kind};
use slipway_core::text::{printable, shorten};
use slipway_core::time::Timestamp;

use super::agent_stream::origin;
use super::sightings;
use crate::App;
use crate::access::Caller;
use crate::error::{Error, Result};
use crate::store::Writer;

const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_MESSAGE_CHARS: usize = 4000;

/// Why one report was not stored. The others of its call still are.
pub(super) type Verdict = Result<(), String>;

pub async fn report(app: Arc<App>, caller: Caller, request: pb::ReportRequest) -> Result<pb::ReportResponse> {
    let origin = origin(&caller, request.origin)?;
    if request.reports.len() > MAX_REPORTS_PER_CALL {
        return Err(Error::field("reports", format!("send at most {MAX_REPORTS_PER_CALL} in one call")));
    }
    let mut writer = app.store.write(&origin.cluster).await?;
    writer.bind(&origin.cluster, &origin.cluster_uid).await?;
    let (cluster, agent) = (origin.cluster.as_str(), origin.r#type());
    let mut refusals = Vec::new();
    for (index, report) in (0..).zip(request.reports) {
        let verdict = match (report.encoded_len() > MAX_REPORT_BYTES, report.report, agent) {
            (true, ..) => Err(format!("larger than {} KiB", MAX_REPORT_BYTES >> 10)),
            (_, Some(Report::Seen(revision)), AgentType::Scheduler) => {
                sightings::seen(&mut writer, cluster, revision.into()).await?
            }
            (_, Some(Report::Progress(report)), AgentType::Scheduler) => {
                progress(&mut writer, cluster, report).await?
            }
            (_, Some(Report::Release(report)), AgentType::Scheduler) => {
                release(&mut writer, cluster, report).await?
            }
            (_, Some(Report::Grant(grant)), AgentType::Scheduler) => {
                sightings::grant(&mut writer, cluster, grant.into()).await?
            }
            (_, Some(Report::Revocation(report)), AgentType::Scheduler) => {
                let revoke = |revision: &mut Revision, now| revision.revoke_after(&report.check, now);
                change(&mut writer, cluster, &report.revision_id, revoke).await?
            }
            (_, Some(Report::Enforcement(record)), AgentType::Scheduler) => {
                match names::namespace(&record.namespace) {
                    Ok(()) => Ok(writer.save_enforcement(cluster, record).await?),
                    refused => refused,
                }
            }
            (_, Some(Report::DeletedEnforcement(namespace)), AgentType::Scheduler) => {
                Ok(writer.delete_enforcements(cluster, Some(&printable(&namespace))).await?)
            }
            (_, Some(Report::Status(report)), _) => status(&mut writer, cluster, agent, report).await?,
            (_, Some(Report::Decision(decision)), _) => {
                Ok(writer.add_decision(cluster, &tidy(decision, agent)).await?)
            }
            _ => Err("this server takes no such report from this agent".into()),
        };
        refusals.extend(verdict.err().map(|reason| pb::Refusal { index, reason }));
    }
    writer.commit().await?;
    Ok(pb::ReportResponse { refusals })
}

pub(super) fn line(text: &str, max: usize) -> String {
    shorten(&printable(text), max)
}

pub(super) fn is_name(text: &str) -> bool {
    !text.is_empty() && text == line(text, MAX_NAME_CHARS)
}

fn tidy(decision: pb::Decision, agent: AgentType) -> pb::Decision {
    pb::Decision {
        agent: agent.into(),
        subject: line(&decision.subject, 400),
        action: line(&decision.action, 60),
        reason: line(&decision.reason, MAX_MESSAGE_CHARS),
        details: decision
            .details
            .iter()
            .map(|(key, value)| (line(key, 300), line(value, MAX_MESSAGE_CHARS)))
            .collect(),
        trace_id: line(&decision.trace_id, 32),
        linked_trace_ids: decision.linked_trace_ids.iter().map(|id| line(id, 32)).collect(),
        ..decision
    }
}

async fn change(
    writer: &mut Writer,
    cluster: &str,
    id: &str,
    change: impl FnOnce(&mut Revision, Timestamp) -> Verdict,
) -> Result<Verdict> {
    let Some(stored) = writer.revision(cluster, &printable(id)).await? else {
        return Ok(Err("there is no such revision".into()));
    };
    let mut revision = stored.clone();
    match change(&mut revision, writer.now) {
        Ok(()) => writer.save(cluster, Some(&stored), &revision).await.map(Ok),
        refused => Ok(refused),
    }
}

async fn progress(writer: &mut Writer, cluster: &str, report: pb::RunProgress) -> Result<Verdict> {
    let mut run = Run::from(report.run.unwrap_or_default());
    let lines: Vec<String> = run.message.lines().map(printable).collect();
    run.message = line(&run.message, MAX_MESSAGE_CHARS);
    // Postgres keeps microseconds, and a stream must carry what the store holds.
    for time in run.started_at.iter_mut().chain(&mut run.finished_at) {
        *time = Timestamp::from_microsecond(time.as_microsecond().max(0)).unwrap_or(writer.now);
    }
    let key = Key { cluster: cluster.to_owned(), kind: Kind::Check, name: printable(&run.check) };
    let spec = writer.resource(&key).await?.map(|check| check.spec).unwrap_or_default();
    let has_type = |name: &str| spec.get(name).is_some();
    if run.state.clears() && (has_type("external") || spec.is_null()) {
        return Ok(Err("an agent cannot pass an external check, or one that does not exist".into()));
    }
    if run.state.clears() && has_type("promoted") {
        return Ok(Err("only the server passes a promoted check".into()));
    }
    let is_momentary = has_type("window") || has_type("canary");
    let apply = |revision: &mut Revision, _| revision.progress(run.clone(), is_momentary);
    let verdict = change(writer, cluster, &report.revision_id, apply).await?;
    if verdict.is_ok() && run.attempts > 0 {
        let message = shorten(&lines.join("\n"), MAX_MESSAGE_CHARS);
        writer.note_attempt(cluster, &printable(&report.revision_id), &run, &message).await?;
    }
    Ok(verdict)
}

async fn release(writer: &mut Writer, cluster: &str, report: pb::Release) -> Result<Verdict> {
    let pb::Release { revision_id, revocations, checks, adopted } = report;
    if !checks.iter().all(|check| is_name(check)) {
        return Ok(Err("a check's name is empty, too long or not printable".into()));
    }
    let apply = |revision: &mut Revision, now| {
        if adopted { revision.adopt(&checks, now) } else { revision.release(&checks, revocations, now) }
    };
    change(writer, cluster, &revision_id, apply).await
}

async fn status(
    writer: &mut Writer,
    cluster: &str,
    agent: AgentType,
    report: pb::StatusReport,
) -> Result<Verdict> {
    match (convert::kind(report.kind), agent) {
        (Some(kind @ Kind::NodeGroup), AgentType::Autoscaler)
        | (Some(kind @ Kind::Gate), AgentType::Scheduler)
        | (Some(kind @ Kind::Canary), AgentType::Canary) => {
            let key = Key { cluster: cluster.to_owned(), kind, name: printable(&report.name) };
            writer.set_status(&key, &report.status.unwrap_or_default()).await.map(Ok)
        }
        _ => Ok(Err("this agent does not report on that kind".into())),
    }
}
