//! The decisions that tell of a scale-up, of pods that get none, and of a node's boot.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cloud::Instance;
use crate::cluster::{Name, Node, Pod};
use crate::decision::{Action, Decision, Event, EventObject, Span, Subject};
use crate::fleet::{Fleet, Group, Request};
use crate::gate::Judge;
use crate::scale_up::{Growth, Unplaced};
use crate::text::{count, list};
use crate::trace::Context;

/// Of one decision's pods, only this many get an Event.
const MAX_EVENTS: usize = 20;
/// A scale-up links to this many revisions, and each of its nodes remembers the first few.
const MAX_LINKS: usize = 128;
const MAX_KEPT_LINKS: usize = 4;

fn events(pods: &[Arc<Pod>], reason: &str, message: &str) -> Vec<Event> {
    let event = |pod: &Arc<Pod>| Event {
        object: EventObject::Pod(pod.clone()),
        is_warning: false,
        reason: reason.to_owned(),
        message: message.to_owned(),
    };
    pods.iter().take(MAX_EVENTS).map(event).collect()
}

pub fn describe(fleet: &Fleet, group: &Group, growth: &Growth) -> Decision {
    let price = fleet.tariff(group).of_growth(growth, growth.now().len());
    let pods: Vec<String> = growth.pods.iter().map(ToString::to_string).collect();
    let mut decision = Decision::conclusion(Subject::group(&group.name), Action::ScaleUp, growth);
    for (key, value) in [
        ("nodes", growth.now().len().to_string()),
        ("nodesLater", growth.later.to_string()),
        ("sizeBefore", group.size().to_string()),
        ("pricePerHour", format!("{:.3}", price.per_hour)),
        ("priceBasis", price.basis.as_str().to_owned()),
        ("pods", list(&pods, 10)),
    ] {
        decision.details.insert(key.to_owned(), value);
    }
    decision.details.extend(growth.machines(20).map(|machines| ("machines".to_owned(), machines)));
    for (other, why) in &growth.passed_over {
        decision.details.insert(format!("passedOver.{other}"), why.clone());
    }
    decision.in_dry_run(group.dry_run)
}

/// The spans of the revisions whose pods the nodes are for, the one with the most pods first.
fn served(growth: &Growth, judge: &Judge<'_>) -> Vec<Context> {
    let mut by_owner: BTreeMap<&Name, Vec<&Arc<Pod>>> = BTreeMap::new();
    for pod in &growth.pods {
        let owner = pod.owner.as_ref().map_or(&pod.uid, |owner| &owner.uid);
        by_owner.entry(owner).or_default().push(pod);
    }
    let mut owners: Vec<_> = by_owner.into_values().collect();
    owners.sort_by_key(|pods| Reverse(pods.len()));
    owners.iter().filter_map(|pods| judge.trace_of(pods.first()?)).take(MAX_LINKS).collect()
}

/// What to record once AWS has taken the request, and what to remember of it until its nodes boot.
pub fn scale_up(fleet: &Fleet, group: &Group, growth: &Growth, judge: &Judge<'_>) -> (Decision, Request) {
    let key = format!("{} {}", judge.scope.cluster, group.name);
    let span = Span::new("scale-up", &key, served(growth, judge), judge.now);
    let mut traces = vec![span.context.to_string()];
    traces.extend(span.served.iter().skip(1).take(MAX_KEPT_LINKS).map(Context::to_string));

    let mut decision = Decision { may_repeat: false, span: Some(span), ..describe(fleet, group, growth) };
    let message = format!("{}: {}", decision.subject, decision.reason);
    decision.events = events(&growth.pods, "TriggeredScaleUp", &message);
    (decision, Request { at: judge.now, traces })
}

pub fn no_scale_up(unplaced: &Unplaced) -> Option<Decision> {
    let first = unplaced.pods.iter().min_by_key(|pod| &pod.name)?;
    let reasons: Vec<_> = unplaced.reasons.iter().map(|(group, why)| format!("{group}: {why}")).collect();
    let why = if reasons.is_empty() { "there is no NodeGroup".to_owned() } else { list(&reasons, 5) };
    let reason = format!("no group can take {} like this one: {why}", count(unplaced.pods.len(), "pod"));
    Some(Decision {
        details: unplaced.reasons.clone(),
        events: events(&unplaced.pods, "NotTriggerScaleUp", &why),
        ..Decision::conclusion(Subject::pod(first), Action::NoScaleUp, reason)
    })
}

pub fn boot(group: &Group, instance: &Instance, node: &Node, request: &Request) -> Decision {
    let served = request.traces.iter().filter_map(|text| Context::parse(text)).collect();
    let mut span = Span::new("node boot", &instance.id, served, request.at);
    span.attributes.push(("instanceType", instance.instance_type.clone()));
    let reason = format!("joined the group {} in {}", group.name, instance.zone);
    Decision { span: Some(span), ..Decision::act(Subject::node(node), Action::Boot, reason) }
}
