//! Between the API's messages and the gate's records.

use serde::Deserialize;
use serde_json::json;
use slipway_core::gate::{
    EnforcedGate, Enforcement, Grant, Identity, Lapse, Owner, Readiness, Release, Revision, Run, RunRole,
    RunState, Soak,
};
use slipway_core::selector::Selector;

use crate::convert::{time, timestamp};
use crate::json::{from_json, number, to_json, word};
use crate::pb;

impl From<&Run> for pb::Run {
    fn from(run: &Run) -> Self {
        pb::Run {
            check: run.check.clone(),
            state: number("RunState", run.state.as_str()),
            role: number("RunRole", run.role.as_str()),
            message: run.message.clone(),
            generation: run.generation,
            attempts: run.attempts,
            failures: run.failures,
            consecutive_passes: run.consecutive_passes,
            started_at: timestamp(run.started_at),
            finished_at: timestamp(run.finished_at),
            decided_by: run.decided_by.clone(),
            lead: run.lead.clone(),
        }
    }
}

impl From<pb::Run> for Run {
    fn from(run: pb::Run) -> Self {
        Run {
            check: run.check,
            // A state from a later version holds the pod.
            state: word("RunState", run.state).parse().unwrap_or(RunState::Error),
            role: word("RunRole", run.role).parse().unwrap_or(RunRole::Required),
            message: run.message,
            generation: run.generation,
            attempts: run.attempts,
            failures: run.failures,
            consecutive_passes: run.consecutive_passes,
            started_at: time(run.started_at),
            finished_at: time(run.finished_at),
            decided_by: run.decided_by,
            lead: run.lead,
        }
    }
}

impl From<&Revision> for pb::Revision {
    fn from(revision: &Revision) -> Self {
        let Identity { namespace, workload, version, images } = revision.identity.clone();
        pb::Revision {
            id: revision.id.clone(),
            namespace,
            workload,
            version,
            images,
            created_at: timestamp(revision.created_at),
            released_at: timestamp(revision.released_at),
            revocations: revision.revocations,
            runs: revision.runs.values().map(pb::Run::from).collect(),
            traceparent: revision.traceparent.clone(),
            template: revision.template.clone(),
            image: revision.image.clone(),
            owners: revision.owners.iter().map(|(name, owner)| owner_message(name, owner)).collect(),
            released_by_owner: revision.is_released_by_owner,
            released_until: timestamp(revision.released_until),
            app: revision.app.clone(),
            app_version: revision.app_version.clone(),
        }
    }
}

impl From<pb::Revision> for Revision {
    fn from(revision: pb::Revision) -> Self {
        let pb::Revision { namespace, workload, version, images, .. } = revision;
        Revision {
            id: revision.id,
            identity: Identity { namespace, workload, version, images },
            traceparent: revision.traceparent,
            created_at: time(revision.created_at).unwrap_or_default(),
            released_at: time(revision.released_at),
            revocations: revision.revocations,
            runs: revision.runs.into_iter().map(|run| (run.check.clone(), run.into())).collect(),
            template: revision.template,
            image: revision.image,
            owners: revision.owners.into_iter().map(|owner| (owner.name.clone(), owner.into())).collect(),
            is_released_by_owner: revision.released_by_owner,
            released_until: time(revision.released_until),
            app: revision.app,
            app_version: revision.app_version,
        }
    }
}

fn owner_message(name: &str, owner: &Owner) -> pb::Owner {
    pb::Owner {
        name: name.to_owned(),
        needs: owner.needs.iter().cloned().collect(),
        post_checks: owner.post_checks.iter().cloned().collect(),
        present: owner.is_present,
        readiness: number("Readiness", owner.readiness.as_str()),
        required: owner.required.iter().cloned().collect(),
        releases: owner.releases.iter().map(Into::into).collect(),
        controllers: owner.controllers.clone(),
        soak: owner.soak.as_ref().map(|soak| pb::Soak {
            since: timestamp(soak.since),
            until: timestamp(soak.until),
            pinned_images: soak.pinned_images.iter().cloned().collect(),
        }),
    }
}

fn soak(message: pb::Soak) -> Option<Soak> {
    let mut soak = Soak::default();
    soak.since = time(message.since)?;
    soak.until = time(message.until);
    soak.pinned_images = message.pinned_images.into_iter().collect();
    Some(soak)
}

impl From<pb::Owner> for Owner {
    fn from(message: pb::Owner) -> Self {
        let mut owner = Owner::default();
        owner.needs = message.needs.into_iter().collect();
        owner.post_checks = message.post_checks.into_iter().collect();
        owner.is_present = message.present;
        owner.readiness = word("Readiness", message.readiness).parse().unwrap_or(Readiness::Waiting);
        owner.required = message.required.into_iter().collect();
        owner.releases = message.releases.into_iter().map(Into::into).collect();
        owner.controllers = message.controllers;
        owner.soak = message.soak.and_then(soak);
        owner
    }
}

impl From<&Release> for pb::OwnerRelease {
    fn from(release: &Release) -> Self {
        pb::OwnerRelease {
            at: timestamp(release.at),
            adopted: release.is_adoption,
            checks: release.checks.iter().cloned().collect(),
            named_checks: release.named_checks.iter().cloned().collect(),
            labels: release.labels.clone(),
        }
    }
}

impl From<pb::OwnerRelease> for Release {
    fn from(message: pb::OwnerRelease) -> Self {
        let mut release = Release::default();
        release.at = time(message.at).unwrap_or_default();
        release.is_adoption = message.adopted;
        release.checks = message.checks.into_iter().collect();
        release.named_checks = message.named_checks.into_iter().collect();
        release.labels = message.labels;
        release
    }
}

impl From<&Grant> for pb::Grant {
    fn from(grant: &Grant) -> Self {
        pb::Grant {
            revision_id: grant.revision_id.clone(),
            revocations: grant.revocations,
            owner: grant.owner.clone(),
            release: Some((&grant.release).into()),
        }
    }
}

impl From<pb::Grant> for Grant {
    fn from(message: pb::Grant) -> Self {
        let mut grant = Grant::default();
        grant.revision_id = message.revision_id;
        grant.revocations = message.revocations;
        grant.owner = message.owner;
        grant.release = message.release.unwrap_or_default().into();
        grant
    }
}

fn gate_message(name: &str, gate: &EnforcedGate) -> pb::EnforcedGate {
    pb::EnforcedGate {
        name: name.to_owned(),
        selector: Some(from_json(&json!(gate.selector))),
        checks: gate.checks.clone(),
        audits_annotated_checks: gate.audits_annotated_checks,
        by_template: gate.is_by_template,
        apps: gate.apps.clone(),
    }
}

impl From<pb::EnforcedGate> for EnforcedGate {
    fn from(message: pb::EnforcedGate) -> Self {
        let mut gate = EnforcedGate::default();
        // One that cannot be read covers every pod, and so has none adopted.
        gate.selector =
            Selector::deserialize(to_json(&message.selector.unwrap_or_default())).unwrap_or_default();
        gate.checks = message.checks;
        gate.audits_annotated_checks = message.audits_annotated_checks;
        gate.is_by_template = message.by_template;
        gate.apps = message.apps;
        gate
    }
}

impl From<&Enforcement> for pb::Enforcement {
    fn from(record: &Enforcement) -> Self {
        let lapse = |lapse: &Lapse| pb::Lapse {
            at: timestamp(lapse.at),
            gate: Some(gate_message("", &lapse.gate)),
            labelled_at: timestamp(lapse.labelled_at),
        };
        pb::Enforcement {
            namespace: record.namespace.clone(),
            since: timestamp(record.since),
            labelled_at: timestamp(record.labelled_at),
            gates: record.gates.iter().map(|(name, gate)| gate_message(name, gate)).collect(),
            lapses: record.lapses.iter().map(lapse).collect(),
        }
    }
}

impl From<pb::Enforcement> for Enforcement {
    fn from(message: pb::Enforcement) -> Self {
        let mut record = Enforcement::default();
        record.namespace = message.namespace;
        record.since = time(message.since).unwrap_or_default();
        record.labelled_at = time(message.labelled_at);
        record.gates = message.gates.into_iter().map(|gate| (gate.name.clone(), gate.into())).collect();
        for found in message.lapses {
            let mut lapse = Lapse::default();
            lapse.at = time(found.at).unwrap_or_default();
            lapse.gate = found.gate.unwrap_or_default().into();
            lapse.labelled_at = time(found.labelled_at);
            record.lapses.push(lapse);
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The agent renews a record until the store's equals its own.
    #[test]
    fn an_enforcement_comes_back_as_it_was_sent() {
        let selector = json!({
            "matchLabels": {"tier": "web", "empty": ""},
            "matchExpressions": [
                {"key": "a", "operator": "NotIn", "values": ["1", ""]},
                {"key": "b", "operator": "DoesNotExist"},
            ],
        });
        let mut gate = EnforcedGate::default();
        gate.selector = Selector::deserialize(selector).unwrap();
        gate.checks = vec!["sign-off".into()];
        gate.audits_annotated_checks = true;
        gate.is_by_template = true;
        gate.apps = vec!["store".into()];
        let mut record = Enforcement::default();
        record.labelled_at = "2026-01-01T00:00:00Z".parse().ok();
        let mut lapse = Lapse::default();
        (lapse.gate, lapse.labelled_at) = (gate.clone(), record.labelled_at);
        record.lapses.push(lapse);
        record.gates.insert("shop".into(), gate);
        assert_eq!(Enforcement::from(pb::Enforcement::from(&record)), record);
    }
}
