//! `slipway explain pod`, as far as the gate is concerned.

use slipway_agent::View;
use slipway_api::pb::{self, Finding};
use slipway_api::timeline;
use slipway_core::cluster::{Cluster, Pod};
use slipway_core::gate::{GATE, Hold, RESERVED_NODE, RunRole, Verdict};
use slipway_core::spec::ResultSource;
use tonic::Status;

/// A StatefulSet replaces no pod that has yet to become Ready, even after `rollout undo`.
pub fn advice_for_outdated_pod(cluster: &Cluster, pod: &Pod) -> Option<String> {
    let owner = pod.owner.as_ref().filter(|owner| &*owner.kind == "StatefulSet")?;
    let wanted = cluster.controllers.get(&owner.uid)?.update_revision.as_deref()?;
    (pod.template_hash()? != wanted).then(|| {
        format!(
            "its StatefulSet has moved to another template and waits for this pod, so delete it: `kubectl delete pod {} -n {}`",
            pod.name, pod.namespace
        )
    })
}

pub fn explain(
    view: &View<'_>,
    named: &pb::ExplainPod,
    overdue: &crate::overdue::Overdue,
) -> Result<pb::Answer, Status> {
    let pod = view.pod(named)?;
    let assessment = view.judge.assess(pod);
    let mut findings: Vec<_> =
        assessment.gates.iter().map(|gate| Finding::new(format!("gate/{gate}"), "covers the pod")).collect();
    if !assessment.checks.is_empty() {
        findings
            .push(Finding::new(format!("revision/{}", assessment.revision_id), &assessment.lineage.identity));
    }
    let revision = view.desired.revisions.get(&assessment.revision_id);
    for (check, role) in &assessment.checks {
        let state = revision
            .and_then(|revision| revision.runs.get(check))
            .map_or_else(|| "has not run".to_owned(), |run| format!("{}: {}", run.state, run.message));
        findings.push(Finding::new(
            format!("check/{check}"),
            format!(
                "{}{}",
                state.trim_end_matches([':', ' ']),
                if *role == RunRole::Required { "" } else { " (holds nothing)" }
            ),
        ));
    }
    findings.extend(
        pod.annotation(RESERVED_NODE)
            .map(|node| Finding::new(format!("node/{node}"), "is reserved for the pod")),
    );
    findings.extend(
        pod.scheduling_gates
            .iter()
            .filter(|gate| *gate != GATE)
            .map(|gate| Finding::new(gate, "another controller's gate also holds the pod")),
    );

    if let Some(unread) = &assessment.lineage.unread_owner {
        findings.push(Finding::new("owner", unread));
    }

    let advice = advice_for_outdated_pod(view.cluster, pod);
    let remedy =
        |verb: &str, check: &str| format!("`slipway {verb} {check} --revision {}`", assessment.revision_id);
    let (state, summary) = match (&pod.node, &assessment.verdict) {
        (Some(node), _) => ("Placed", format!("The pod is on the node {node}.")),
        (None, Verdict::Held(_)) if !view.judge.can_hold(pod) => {
            ("Unenforced", "The pod has checks outstanding, and neither hold can reach it.".to_owned())
        }
        (None, Verdict::Held(hold)) if advice.is_some() => {
            ("Held", format!("The pod is held ({hold}), but {}.", advice.unwrap_or_default()))
        }
        (None, Verdict::Held(hold @ Hold::Failed { check, .. })) => (
            "Held",
            format!("The pod is held: {hold}. Run {}, or have an admin override it.", remedy("retry", check)),
        ),
        (None, Verdict::Held(hold @ Hold::Waiting(checks))) => {
            let external = checks.iter().find(|(check, _)| {
                view.desired
                    .config
                    .check(check)
                    .is_ok_and(|spec| spec.source() == Some(ResultSource::Verdict))
            });
            (
                "Held",
                format!(
                    "The pod is held, {hold}.{}",
                    external
                        .map(|(check, _)| format!(" Run {}.", remedy("approve", check)))
                        .unwrap_or_default()
                ),
            )
        }
        (None, Verdict::Held(hold)) => ("Held", format!("The pod is held: {hold}.")),
        (None, _) => match overdue.cause(pod) {
            Some(cause) => ("Free", format!("No check holds the pod, but {cause}.")),
            None => ("Free", "No check holds the pod.".to_owned()),
        },
    };
    let mut steps = Vec::new();
    if let Some(revision) = revision {
        if !assessment.required().is_empty() {
            let end = if assessment.hold().is_some() { None } else { revision.released_at };
            steps.push(timeline::of_hold(revision, end));
        }
        steps.extend(timeline::of_runs(revision));
    }
    let trace_id = view.judge.trace_of(pod).map(|context| context.trace_id()).unwrap_or_default();
    Ok(pb::Answer {
        state: state.to_owned(),
        summary,
        findings,
        trace_id,
        timeline: steps,
        ..Default::default()
    })
}
