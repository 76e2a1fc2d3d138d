//! One message, as it waits in the outbox. A later release must be able to read what is stored here.

use serde::{Deserialize, Serialize};

use super::News;
use crate::gate::{AGENT, Revision, Run, RunRole, RunState};
use crate::names;
use crate::spec::{EventType, ExternalCheck};
use crate::text::{count, list, printable, shorten};
use crate::time::Timestamp;

/// These keep a message within a CloudEvent's 64 KiB and what Slack shows.
const MAX_ITEMS: usize = 10;
const MAX_TEXT_CHARS: usize = 1200;
const MAX_LINE_CHARS: usize = 300;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    pub id: String,
    pub time: Timestamp,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub data: Data,
}

/// A CloudEvent's `data`. What does not apply is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Data {
    pub cluster: String,
    /// One sentence.
    pub summary: String,
    /// What the check saw, or the reason that a person gave.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// What answers it, the likeliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<String>,
    /// Its page in the console. The replica that delivers it fills this in.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub url: String,
    #[serde(flatten)]
    pub workload: Option<Workload>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub check: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<RunState>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approvers: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub app: String,
    /// The other workloads that share the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Workload>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alerts: Vec<AlertLine>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Workload {
    pub namespace: String,
    pub workload: String,
    pub version: String,
    pub images: Vec<String>,
    pub revision: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AlertLine {
    pub subject: String,
    pub message: String,
}

fn line(text: &str, max: usize) -> String {
    shorten(&printable(text), max)
}

impl Workload {
    fn of(revision: &Revision, most_images: usize) -> Workload {
        let identity = &revision.identity;
        Workload {
            namespace: identity.namespace.clone(),
            workload: identity.workload.clone(),
            version: identity.version.clone(),
            images: identity
                .images
                .iter()
                .take(most_images)
                .map(|image| line(image, MAX_LINE_CHARS))
                .collect(),
            revision: revision.id.clone(),
        }
    }
}

impl AlertLine {
    pub fn new(subject: &str, message: &str) -> AlertLine {
        AlertLine { subject: line(subject, MAX_LINE_CHARS), message: line(message, MAX_LINE_CHARS) }
    }
}

impl Event {
    pub fn namespace(&self) -> Option<&str> {
        self.data.workload.as_ref().map(|workload| workload.namespace.as_str())
    }

    pub fn of_alerts(id: String, time: Timestamp, cluster: &str, mut alerts: Vec<AlertLine>) -> Event {
        let summary = format!("The cluster {cluster} has {}.", count(alerts.len(), "new alert"));
        alerts.truncate(MAX_ITEMS);
        let commands = vec![format!("slipway status --cluster {cluster}")];
        let data = Data { cluster: cluster.to_owned(), summary, commands, alerts, ..Data::default() };
        Event { id, time, kind: EventType::Alert, data }
    }

    /// `external` is the run's Check, if it is of that type, and `round` has the revisions that share the run.
    pub fn of_news(
        id: String,
        time: Timestamp,
        cluster: &str,
        news: &News,
        external: Option<&ExternalCheck>,
        round: &[Revision],
    ) -> Option<Event> {
        let revision = &news.revision;
        let others: Vec<&Revision> = round.iter().filter(|other| other.id != revision.id).collect();
        let subject = match others.len() {
            0 => format!("{} in {cluster}", revision.identity),
            more => {
                format!(
                    "The app {}/{} in {cluster}, with {}",
                    revision.identity.namespace,
                    revision.app,
                    count(more + 1, "workload")
                ) + ","
            }
        };
        let mut data = Data {
            cluster: cluster.to_owned(),
            workload: Some(Workload::of(revision, MAX_ITEMS)),
            app: revision.app.clone(),
            others: others.iter().take(MAX_ITEMS).map(|other| Workload::of(other, 1)).collect(),
            ..Data::default()
        };
        let Some(run) = &news.run else {
            let passed =
                revision.runs.values().filter(|run| run.role == RunRole::Required && run.state.clears());
            let passed: Vec<&str> = passed.map(|run| run.check.as_str()).collect();
            data.summary = format!("{subject} is released, after {}.", list(&passed, 5));
            return Some(Event { id, time, kind: news.event, data });
        };

        let check = &run.check;
        let command =
            |verb: &str| format!("slipway {verb} {check} --cluster {cluster} --revision {}", revision.id);
        if news.event == EventType::ApprovalNeeded {
            data.approvers = external?.approvers.iter().take(MAX_ITEMS).cloned().collect();
            data.summary = format!("{subject} waits for someone to approve {check}.{}", consequence(run));
            data.commands = vec![command("approve"), command("reject")];
        } else {
            data.summary = format!("{subject} {}.{}", failure(run), consequence(run));
            data.message = line(&run.message, MAX_TEXT_CHARS);
            data.commands = vec![command("retry"), command("override") + " --reason REASON"];
        }
        // A pod may name any text as a check, and that must not end up in someone's shell.
        if names::object(check).is_err() {
            data.commands.clear();
        }
        (data.check, data.state) = (check.clone(), Some(run.state));
        Some(Event { id, time, kind: news.event, data })
    }
}

fn failure(run: &Run) -> String {
    let Run { check, decided_by, .. } = run;
    match run.state {
        RunState::Revoked => format!("was revoked by {decided_by}, under {check}"),
        RunState::Failed if decided_by != AGENT => format!("was rejected by {decided_by}, under {check}"),
        state => format!("did not pass {check}, which ended as {state}"),
    }
}

fn consequence(run: &Run) -> &'static str {
    match run.role {
        RunRole::Required => " Its new pods are held.",
        RunRole::Audit => " The check is only audited, and holds nothing.",
        RunRole::Post => " It is running, and is not verified.",
    }
}
