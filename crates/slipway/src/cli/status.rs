//! `slipway status`.

use serde_json::json;
use slipway_api::json::{to_full_json, word};
use slipway_api::pb::{self, AgentType};
use slipway_core::spec::Kind;
use slipway_core::text::count;

use super::output::{print_value, say};
use super::table::{Overflow, print_table};
use super::{Session, get, rows};
use crate::args::{Format, Listed};
use crate::failure::{Exit, Failure, Result};

fn alerts(agents: &[pb::Agent], resources: &[pb::Resource]) -> Vec<pb::Alert> {
    let mut alerts = Vec::from_iter(
        (agents.is_empty() && resources.is_empty())
            .then(|| pb::Alert::new("cluster", "has no objects and no agents; check --cluster")),
    );
    for (agent_type, kinds) in [
        (AgentType::Scheduler, [Kind::Gate, Kind::Check].as_slice()),
        (AgentType::Autoscaler, &[Kind::NodeGroup]),
        (AgentType::Canary, &[Kind::Canary]),
    ] {
        let subject = format!("agent/{}", agent_type.name());
        let states: Vec<_> = agents
            .iter()
            .filter(|agent| agent.r#type() == agent_type && agent.connected)
            .filter_map(|agent| agent.state.as_ref())
            .collect();
        let is_stored = |kind: &&Kind| resources.iter().any(|resource| resource.kind() == (**kind).into());
        if let Some(kind) = kinds.iter().find(is_stored).filter(|_| !states.iter().any(|state| state.leader))
        {
            alerts.push(pb::Alert::new(
                &subject,
                format!("has no connected leader, and there is a {kind} for it"),
            ));
        }
        for state in states {
            let rejected = |rejection: &pb::Rejection| {
                let object = format!("{}/{}", word("Kind", rejection.kind).to_lowercase(), rejection.name);
                pb::Alert::new(
                    object,
                    format!(
                        "version {} is rejected by the {} agent: {}",
                        rejection.resource_version,
                        agent_type.name(),
                        rejection.reason
                    ),
                )
            };
            alerts.extend(state.rejections.iter().map(rejected).chain(state.alerts.clone()));
        }
    }
    alerts.sort_by(|a, b| (a.advisory, &a.subject, &a.message).cmp(&(b.advisory, &b.subject, &b.message)));
    alerts.dedup();
    alerts
}

/// A verdict may rightly come before its rollout, so this is only a note.
fn untaken_verdicts(approvals: &[pb::Approval]) -> Option<pb::Alert> {
    let untaken = approvals.iter().filter(|approval| approval.revision_id.is_empty()).count();
    let message = format!("no pod has taken up {}; see `slipway get approvals`", count(untaken, "verdict"));
    (untaken > 0).then(|| pb::Alert { advisory: true, ..pb::Alert::new("approvals", message) })
}

pub async fn status(session: &Session, format: Format) -> Result {
    let (agents, resources) =
        (get::agents(session, 0).await?, get::resources(session, &session.cluster, None, &[]).await?);
    let mut alerts = alerts(&agents, &resources);
    // A server of Slipway 0.1 has no such list.
    alerts.extend(untaken_verdicts(
        &get::approvals(session, String::new(), String::new()).await.unwrap_or_default(),
    ));
    let is_healthy = alerts.iter().all(|alert| alert.advisory);
    if matches!(format, Format::Yaml | Format::Json) {
        let (agents, alerts): (Vec<_>, Vec<_>) =
            (agents.iter().map(to_full_json).collect(), alerts.iter().map(to_full_json).collect());
        print_value(
            &json!({"cluster": session.cluster, "healthy": is_healthy, "agents": agents, "alerts": alerts}),
            format,
        )?;
    } else {
        say(format!(
            "The cluster {} {}.",
            session.cluster,
            if is_healthy { "is in order" } else { "needs attention" }
        ))?;
        let rows::Columns { all, narrow } = rows::columns(Listed::Agents);
        let level = |alert: &pb::Alert| if alert.advisory { "note" } else { "ALERT" }.to_owned();
        let tables: [(&[&str], Vec<_>); 2] = [
            (
                if format == Format::Wide { all } else { &all[..narrow] },
                agents.iter().map(|agent| rows::agent(agent).cells).collect(),
            ),
            (
                &["LEVEL", "SUBJECT", "MESSAGE"],
                alerts
                    .iter()
                    .map(|alert| vec![level(alert), alert.subject.clone(), alert.message.clone()])
                    .collect(),
            ),
        ];
        tables.iter().filter(|(_, rows)| !rows.is_empty()).try_for_each(|(header, rows)| {
            say("").and_then(|()| print_table(header, rows, Overflow::Wrap.unless_wide(format)))
        })?;
    }
    if is_healthy { Ok(()) } else { Err(Failure::silent(Exit::No)) }
}
