//! Sends the Engine's decisions to the server, the tracer and Kubernetes' Events.

use slipway_agent::{Agent, Subject};
use slipway_api::pb;
use slipway_api::trace::Span;
use slipway_core::decision::{Decision, EventObject};

pub fn record(agent: &Agent, decision: Decision) {
    let report = pb::Decision {
        details: decision.details,
        dry_run: decision.dry_run,
        ..slipway_agent::report_of(decision.subject, decision.action, &decision.reason)
    };
    if let Some(step) = decision.span {
        let mut span = Span { context: step.context, ..Span::serving(step.name, &step.served) };
        for (key, value) in step.attributes {
            span = span.with(key, value);
        }
        agent.record_span(report, span.since(step.since).failed(step.has_failed.then_some(decision.reason)));
    } else if !decision.may_repeat {
        agent.record(report);
    } else if !agent.decide(report) {
        return;
    }
    for event in decision.events {
        let subject = match &event.object {
            EventObject::Pod(pod) => Subject::pod(pod),
            EventObject::Node(node) => Subject::node(node),
            _ => continue,
        };
        agent.event(subject, event.is_warning, &event.reason, &event.message);
    }
}
