//! `core`'s answers to operators, as the API carries them.

use slipway_api::pb::{self, Finding};
use slipway_core::autoscale::{Answer, Refusal, describe_node};
use tonic::Status;

use crate::View;

pub fn encode(answer: Answer) -> pb::Answer {
    let findings = answer.findings.iter().map(|(subject, text)| Finding::new(subject.to_string(), text));
    pb::Answer {
        state: answer.state.to_owned(),
        summary: answer.summary,
        findings: findings.collect(),
        saving_per_hour: answer.saving.map(|saving| rounded(saving.per_hour)),
        ..Default::default()
    }
}

/// To a hundredth of a cent. A sum that has come down to nothing may be left a hair below it.
pub fn rounded(per_hour: f64) -> f64 {
    (per_hour * 1e4).round() / 1e4 + 0.0
}

pub fn refuse(refusal: Refusal) -> Status {
    match refusal {
        Refusal::NoSuchNode(_) | Refusal::NoSuchGroup(_) => Status::not_found(refusal.to_string()),
        _ => Status::failed_precondition(refusal.to_string()),
    }
}

/// `slipway explain node`, as far as an agent other than the autoscaler can tell.
pub fn explain_node(view: &View<'_>, named: &pb::ExplainNode) -> Result<pb::Answer, Status> {
    let settings = view.desired.config.settings();
    describe_node(&named.name, view.judge.cluster, &settings.scale_up).map(encode).map_err(refuse)
}
