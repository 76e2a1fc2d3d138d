//! `slipway status`.

use serde_json::json;
use slipway_api::json::to_full_json;
use slipway_api::{health, pb};
use slipway_core::text::count;

use super::output::{print_value, say};
use super::table::{Overflow, print_table};
use super::{Session, get, rows};
use crate::args::{Format, Listed};
use crate::failure::{Exit, Failure, Result};

/// A verdict may rightly come before its rollout, so this is only a note.
fn untaken_verdicts(approvals: &[pb::Approval]) -> Option<pb::Alert> {
    let untaken = approvals.iter().filter(|approval| approval.revision_id.is_empty()).count();
    let message = format!("no pod has taken up {}; see `slipway get approvals`", count(untaken, "verdict"));
    (untaken > 0).then(|| pb::Alert { advisory: true, ..pb::Alert::new("approvals", message) })
}

pub async fn status(session: &Session, format: Format) -> Result {
    let (agents, resources) =
        (get::agents(session, 0).await?, get::resources(session, &session.cluster, None, &[]).await?);
    let mut alerts = health::alerts(&agents, &resources);
    // A server of Slipway 0.1 has no such list.
    alerts.extend(untaken_verdicts(
        &get::approvals(session, pb::ListApprovalsRequest::default()).await.unwrap_or_default(),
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
