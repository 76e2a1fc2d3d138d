//! What the canary agent writes on Nodes.

use k8s_openapi::api::core::v1 as k8s;
use kube::api::Patch;
use serde_json::json;
use slipway_agent::kubernetes::{NodeEdit, explain};
use slipway_agent::{Agent, Subject, report_of};
use slipway_api::trace::{Context, Span};
use slipway_core::canary::{TRACE_ANNOTATION, condition_type};
use slipway_core::cluster::{Condition, Node};
use slipway_core::decision::{self, Action};
use slipway_core::fleet::taints::UNPROVEN;
use slipway_core::time::{Timestamp, rfc3339};

pub enum Write {
    /// A Canary's verdict, or the removal of one.
    Condition(String, Option<Condition>),
    /// Lifts the start-up taint.
    Prove,
    /// Ends the trace that the node was launched for.
    Trace,
}

impl Write {
    pub fn topic(&self) -> &str {
        match self {
            Write::Condition(canary, _) => canary,
            Write::Prove => "(taint)",
            Write::Trace => "(trace)",
        }
    }

    pub async fn apply(self, agent: &Agent, node: &Node) -> anyhow::Result<()> {
        let subject = decision::Subject::node(node);
        match self {
            Write::Trace => {
                let edit = |_: &_| {
                    Ok(NodeEdit { annotations: vec![(TRACE_ANNOTATION, None)], ..Default::default() })
                };
                agent.kube.edit_node(node, edit).await?;
                let traces = node.annotation(TRACE_ANNOTATION).unwrap_or_default().split(' ');
                let span = Span::serving("canary proof", &Vec::from_iter(traces.filter_map(Context::parse)));
                agent.record_span(
                    report_of(subject, Action::Proof, "its first healthy verdict"),
                    span.since(node.ready_changed),
                );
            }
            Write::Prove => {
                let edit = |_: &_| Ok(NodeEdit { remove_taints: vec![UNPROVEN], ..Default::default() });
                agent.kube.edit_node(node, edit).await?;
                agent.record(report_of(
                    subject,
                    Action::Prove,
                    "its canary is healthy, so workloads may use it",
                ));
            }
            Write::Condition(canary, condition) => {
                set_condition(agent, node, &canary, condition.as_ref()).await?;
                if let Some(Condition { holds, reason, message }) = condition {
                    let message = format!("{canary}: {message}");
                    agent.event(Subject::node(node), !holds, &format!("Canary{reason}"), &message);
                    let action = if holds { Action::Healthy } else { Action::Unhealthy };
                    agent.record(report_of(subject, action, message));
                }
            }
        }
        Ok(())
    }
}

async fn set_condition(
    agent: &Agent,
    node: &Node,
    canary: &str,
    condition: Option<&Condition>,
) -> anyhow::Result<()> {
    let entry = match condition {
        Some(Condition { holds, reason, message }) => json!({
            "type": condition_type(canary), "status": if *holds { "True" } else { "False" },
            "reason": reason, "message": message, "lastTransitionTime": rfc3339(Timestamp::now()),
        }),
        None => json!({"type": condition_type(canary), "$patch": "delete"}),
    };
    let patch = Patch::Strategic(json!({"metadata": {"uid": &*node.uid}, "status": {"conditions": [entry]}}));
    agent
        .kube
        .global::<k8s::Node>()
        .patch_status(&node.name, &Default::default(), &patch)
        .await
        .map(drop)
        .map_err(explain)
}
