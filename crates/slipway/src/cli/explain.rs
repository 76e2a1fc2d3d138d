//! `slipway explain`, and other questions to agents.

use slipway_api::json::to_full_json;
use slipway_api::pb::{self, AgentType, question::Question};
use slipway_api::timeline;
use slipway_core::spec::Kind;

use super::output::{age, note, print_value, say};
use super::table::{Overflow, print_table};
use super::{Session, get, waterfall};
use crate::args::{Explained, Format};
use crate::failure::{Exit, Result};

pub async fn ask(session: &Session, agent: AgentType, question: Question) -> Result<pb::Answer> {
    let request = pb::AskRequest {
        cluster: session.cluster.clone(),
        agent: agent.into(),
        question: Some(pb::Question { question: Some(question) }),
    };
    Ok(session.reply(session.client.fleet().ask(request).await)?.answer.unwrap_or_default())
}

pub fn print_answers(answers: &[pb::Answer], format: Format) -> Result {
    let steps: Vec<_> = answers.iter().flat_map(|answer| answer.timeline.clone()).collect();
    let bars = waterfall::rows(&steps, slipway_core::time::Timestamp::now());
    if !bars.is_empty() {
        print_table(&["STEP", "TIMELINE", "TOOK"], &bars, Overflow::Keep)?;
        say("")?;
    }
    let findings: Vec<_> = answers
        .iter()
        .flat_map(|answer| &answer.findings)
        .map(|finding| vec![finding.subject.clone(), finding.text.clone()])
        .collect();
    if !findings.is_empty() {
        print_table(&["SUBJECT", "FINDING"], &findings, Overflow::Wrap.unless_wide(format))?;
        say("")?;
    }
    let mut summaries: Vec<&String> = answers.iter().map(|answer| &answer.summary).collect();
    summaries.dedup();
    summaries.into_iter().filter(|summary| !summary.is_empty()).try_for_each(say)
}

pub async fn explain(
    session: &Session,
    what: Explained,
    name: String,
    namespace: String,
    format: Format,
) -> Result {
    let answered = match what {
        Explained::Pod => explain_pod(session, named_pod(&name, namespace)).await?,
        Explained::Node => vec![explain_node(session, name.trim_start_matches("node/").to_owned()).await?],
    };
    match format {
        Format::Yaml | Format::Json => print_value(
            &answered.iter().map(|(agent, answer)| (agent, to_full_json(answer))).collect(),
            format,
        ),
        _ => print_answers(&answered.into_iter().map(|(_, answer)| answer).collect::<Vec<_>>(), format),
    }
}

/// Takes a name as `status` or kubectl prints it, too.
fn named_pod(text: &str, namespace: String) -> pb::ExplainPod {
    let text = text.strip_prefix("pod/").unwrap_or(text);
    match text.split_once('/') {
        Some((namespace, name)) => pb::ExplainPod { namespace: namespace.to_owned(), name: name.to_owned() },
        None => pb::ExplainPod { namespace, name: text.to_owned() },
    }
}

/// An answer, with who gave it.
type Answered = (String, pb::Answer);

/// Without the autoscaler another agent describes the Node, and the server has the last decisions on it.
async fn explain_node(session: &Session, name: String) -> Result<Answered> {
    let question = Question::ExplainNode(pb::ExplainNode { name: name.clone() });
    let failure = match ask(session, AgentType::Autoscaler, question.clone()).await {
        Ok(answer) => return Ok((AgentType::Autoscaler.name().to_string(), answer)),
        Err(failure) if failure.exit == Exit::Unreachable => failure,
        Err(failure) => return Err(failure),
    };
    for agent in [AgentType::Canary, AgentType::Scheduler] {
        match ask(session, agent, question.clone()).await {
            Ok(mut answer) => {
                let node = answer.summary.split(' ').next().unwrap_or(&name).to_owned();
                answer.findings.extend(last_decisions(session, &node).await?);
                return Ok((agent.name().to_string(), answer));
            }
            Err(missing) if missing.exit == Exit::NotFound => return Err(missing),
            Err(_) => {}
        }
    }
    let findings = last_decisions(session, &name).await?;
    if findings.is_empty() {
        return Err(failure);
    }
    let summary = format!("No agent answers, so only the last decisions on {name} are known.");
    Ok((
        "server".to_owned(),
        pb::Answer { state: "NoAutoscaler".into(), summary, findings, ..Default::default() },
    ))
}

async fn last_decisions(session: &Session, node: &str) -> Result<Vec<pb::Finding>> {
    let request = pb::ListDecisionsRequest {
        cluster: session.cluster.clone(),
        subject: format!("node/{node}"),
        page_size: 3,
        ..Default::default()
    };
    let decisions = session.reply(session.client.fleet().list_decisions(request).await)?.decisions;
    let finding = |decision: &pb::Decision| {
        let text = format!("{} ago: {}", age(decision.last_at), decision.reason);
        pb::Finding::new(format!("decision/{}", decision.action), text)
    };
    Ok(decisions.iter().rev().map(finding).collect())
}

async fn explain_pod(session: &Session, pod: pb::ExplainPod) -> Result<Vec<Answered>> {
    let question = Question::ExplainPod(pod);
    let (scheduler, autoscaler) = tokio::join!(
        ask(session, AgentType::Scheduler, question.clone()),
        ask(session, AgentType::Autoscaler, question)
    );
    let from = |agent: AgentType, answer| (agent.name().to_string(), answer);
    // A cluster may run only one of the two agents.
    let mut answered = match (scheduler, autoscaler) {
        (Ok(gate), Ok(nodes)) => vec![from(AgentType::Scheduler, gate), from(AgentType::Autoscaler, nodes)],
        (Err(_), Ok(nodes)) => vec![from(AgentType::Autoscaler, nodes)],
        (Ok(gate), Err(failure)) => {
            if failure.exit == Exit::Unreachable && has_node_groups(session).await {
                note("the autoscaler agent does not answer, so no node is being bought for any pod");
            }
            vec![from(AgentType::Scheduler, gate)]
        }
        (Err(gate), Err(nodes)) => {
            let is_autoscalers = nodes.exit != Exit::Unreachable || has_node_groups(session).await;
            return Err(if gate.exit == Exit::Unreachable && is_autoscalers { nodes } else { gate });
        }
    };
    if let Some((_, answer)) = answered.iter_mut().find(|(_, answer)| !answer.trace_id.is_empty()) {
        let request = pb::ListDecisionsRequest {
            cluster: session.cluster.clone(),
            trace_id: answer.trace_id.clone(),
            page_size: 500,
            ..Default::default()
        };
        answer.timeline.extend(timeline::of_decisions(
            &session.reply(session.client.fleet().list_decisions(request).await)?.decisions,
        ));
    }
    Ok(answered)
}

async fn has_node_groups(session: &Session) -> bool {
    let groups = get::resources(session, &session.cluster, Some(Kind::NodeGroup), &[]).await;
    groups.is_ok_and(|groups| !groups.is_empty())
}
