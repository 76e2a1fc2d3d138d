//! `slipway status`.

use serde_json::json;
use slipway_api::json::to_full_json;
use slipway_api::{health, pb};
use tonic::Code;

use super::output::{print_value, say};
use super::table::{Overflow, print_table};
use super::{Session, get, rows};
use crate::args::{Format, Listed};
use crate::failure::{Exit, Failure, Result};

pub async fn status(session: &Session, format: Format) -> Result {
    let health = fetch(session).await?;
    if matches!(format, Format::Yaml | Format::Json) {
        let agents: Vec<_> = health.agents.iter().map(to_full_json).collect();
        let alerts: Vec<_> = health.alerts.iter().map(to_full_json).collect();
        let value = json!({"cluster": session.cluster, "healthy": health.healthy, "agents": agents, "alerts": alerts});
        print_value(&value, format)?;
    } else {
        let verdict = if health.healthy { "is in order" } else { "needs attention" };
        say(format!("The cluster {} {verdict}.", session.cluster))?;
        print_agents(&health.agents, format)?;
        print_alerts(&health.alerts, format)?;
    }
    if health.healthy { Ok(()) } else { Err(Failure::silent(Exit::No)) }
}

async fn fetch(session: &Session) -> Result<pb::GetHealthResponse> {
    let request = pb::GetHealthRequest { cluster: session.cluster.clone() };
    match session.client.fleet().get_health(request).await {
        Err(status) if status.code() == Code::Unimplemented => judge_for_an_old_server(session).await,
        reply => session.reply(reply),
    }
}

/// A server of Slipway 0.1 has no such call, and no list of verdicts either.
async fn judge_for_an_old_server(session: &Session) -> Result<pb::GetHealthResponse> {
    let agents = get::agents(session, 0).await?;
    let resources = get::resources(session, &session.cluster, None, &[]).await?;
    Ok(health::judge(agents, &resources, 0))
}

fn print_agents(agents: &[pb::Agent], format: Format) -> Result {
    let rows::Columns { all, narrow } = rows::columns(Listed::Agents);
    let header = if format == Format::Wide { all } else { &all[..narrow] };
    print_section(header, &Vec::from_iter(agents.iter().map(|agent| rows::agent(agent).cells)), format)
}

fn print_alerts(alerts: &[pb::Alert], format: Format) -> Result {
    let row = |alert: &pb::Alert| {
        let level = if alert.advisory { "note" } else { "ALERT" };
        vec![level.to_owned(), alert.subject.clone(), alert.message.clone()]
    };
    print_section(&["LEVEL", "SUBJECT", "MESSAGE"], &Vec::from_iter(alerts.iter().map(row)), format)
}

fn print_section(header: &[&str], rows: &[Vec<String>], format: Format) -> Result {
    if rows.is_empty() {
        return Ok(());
    }
    say("")?;
    print_table(header, rows, Overflow::Wrap.unless_wide(format))
}
