//! Records releases, and traces the writes that follow them.

use slipway_agent::Agent;
use slipway_api::pb::{self, report::Report};
use slipway_api::trace::Span;
use slipway_core::cluster::Pod;
use slipway_core::decision::{Action, Subject};
use slipway_core::gate::{Assessment, Grant, Judge, Revision, lineage};
use slipway_core::text::list;

/// For a pod that has passed its checks.
pub fn record_release(agent: &Agent, judge: &Judge<'_>, pod: &Pod, assessment: &Assessment) {
    if let Some(grant) = judge.grant(pod, assessment)
        && let Some(revision) = judge.revisions.get(&grant.revision_id)
    {
        record_grant(agent, revision, &grant);
    }
}

/// Has the server record that an owner's pods may start, from now on.
pub fn record_grant(agent: &Agent, revision: &Revision, grant: &Grant) {
    let checks: Vec<&str> = grant.release.checks.iter().map(String::as_str).collect();
    let (action, why) = match grant.release.is_adoption {
        true => (Action::Adopt, format!("it was there before {} applied to it", list(&checks, 10))),
        false => (Action::Release, format!("{} passed", list(&checks, 10))),
    };
    let key = format!("grant/{}/{}/{}", revision.id, grant.owner, checks.join(","));
    agent.offer(key, Report::Grant(grant.into()));
    let reason = format!("{}: {why}, for {}", revision.identity, grant.owner);
    let decision = slipway_agent::report_of(Subject::Revision(revision.id.clone()), action, reason);
    agent.decide(pb::Decision { trace_id: revision.trace_id(), ..decision });
}

/// Traces the write that lets a pod go. Every pod gets a span, and the first of its workload a decision.
pub async fn traced<T>(
    agent: &Agent,
    action: Action,
    pod: &Pod,
    write: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    let span = Span::new(action.to_string().to_lowercase(), agent.view(|view| view.judge.trace_of(pod)))
        .with("pod", pod);
    let written = write.await?;
    if let Ok(lineage) = agent.view(|view| lineage(pod, view.cluster)) {
        let identity = lineage.identity;
        let decision =
            slipway_agent::report_of(Subject::workload(&identity), action, format!("{identity} may start"));
        agent.decide(slipway_agent::timed(decision, &span));
    }
    span.emit();
    Ok(written)
}
