//! `slipway drain`.

use std::time::Duration;

use slipway_api::pb::{self, AgentType, question::Question};
use slipway_core::time::show;

use super::Session;
use super::explain::{ask, print_answers};
use super::output::say;
use crate::args::Format;
use crate::failure::{Exit, Failure, Result};

const POLL: Duration = Duration::from_millis(500);

pub async fn drain(session: &Session, node: String, dry_run: bool, timeout: Option<Duration>) -> Result {
    let request = pb::DrainNodeRequest { cluster: session.cluster.clone(), node: node.clone(), dry_run };
    let answer = session.reply(session.client.fleet().drain_node(request).await)?.answer.unwrap_or_default();
    print_answers(std::slice::from_ref(&answer), Format::Table)?;
    match answer.state.as_str() {
        "Blocked" => Err(Failure::silent(Exit::No)),
        _ if dry_run => Ok(()),
        _ => {
            let limit = timeout.unwrap_or(Duration::MAX);
            tokio::time::timeout(limit, follow(session, &node)).await.unwrap_or_else(|_| {
                let message = format!("{node} was not removed within {}; its drain goes on", show(limit));
                Err(Failure::new(Exit::TimedOut, message))
            })
        }
    }
}

/// The drain goes on without this command, and across a change of leader.
async fn follow(session: &Session, node: &str) -> Result {
    let mut shown = String::new();
    loop {
        tokio::time::sleep(POLL).await;
        let question = Question::ExplainNode(pb::ExplainNode { name: node.to_owned() });
        let line = match ask(session, AgentType::Autoscaler, question).await {
            Ok(answer) if answer.state == "Draining" => format!(
                "{} {} on it.",
                answer.summary,
                slipway_core::text::count(answer.findings.len(), "pod")
            ),
            Ok(_) => return report_ending(session, node).await,
            Err(failure) if failure.exit == Exit::NotFound => {
                return say(format!("{node} has been removed."));
            }
            Err(failure) if failure.exit == Exit::Unreachable => {
                format!("waiting: {}", failure.lines.join("; "))
            }
            Err(failure) => return Err(failure),
        };
        if line != shown {
            say(&line)?;
            shown = line;
        }
    }
}

/// For a node that is known and no longer draining, the last decision says how its drain ended.
async fn report_ending(session: &Session, node: &str) -> Result {
    // The agent's reason may still be on its way to the server.
    tokio::time::sleep(POLL).await;
    let request = pb::ListDecisionsRequest {
        cluster: session.cluster.clone(),
        subject: format!("node/{node}"),
        page_size: 5,
        ..Default::default()
    };
    let decisions = session.reply(session.client.fleet().list_decisions(request).await)?.decisions;
    let last = decisions
        .iter()
        .find(|decision| matches!(decision.action.as_str(), "ScaleDown" | "ScaleDownFailed" | "DrainUndone"));
    match last {
        Some(last) if last.action == "ScaleDown" => say(format!("{node} has been removed.")),
        last => Err(Failure::new(
            Exit::No,
            format!(
                "the drain was undone: {}",
                last.map_or("see `slipway get decisions`", |last| &last.reason)
            ),
        )),
    }
}
