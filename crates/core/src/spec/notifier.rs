//! The Notifier: where the server posts events, and which ones.

use super::check::{certificates, http_url};
use crate::names::{self, Verdict};
use crate::schema::{Reader, choice, record};

choice! {
    #[non_exhaustive]
    pub enum NotifierFormat { CloudEvents = "cloudevents", Slack = "slack" }
}

choice! {
    #[non_exhaustive]
    pub enum EventType {
        ApprovalNeeded = "ApprovalNeeded",
        CheckFailed = "CheckFailed",
        PostCheckFailed = "PostCheckFailed",
        Released = "Released",
        Alert = "Alert",
    }
}

record! {
    /// Where the server tells of what happens in the cluster.
    #[non_exhaustive]
    pub struct NotifierSpec {
        /// A CloudEvent in structured mode, or a message for Slack's incoming webhooks.
        format: NotifierFormat = "cloudevents",
        /// Where to post, if that is no secret.
        url: Option<String> => public_url,
        /// A file in the server's `--secrets-dir` that holds the URL.
        url_from_secret: Option<String> => file_name,
        /// What to tell of. Leave it out for all.
        events: Vec<EventType>,
        /// Only tell of the revisions in these. An `Alert` belongs to none, and is always sent.
        namespaces: Vec<String> => names::namespace,
        /// PEM certificates to trust, in place of the system's.
        ca: Option<String> => certificates,
    }
    checked by check_notifier
}

fn check_notifier(spec: &NotifierSpec, at: &mut Reader) {
    match (&spec.url, &spec.url_from_secret) {
        (Some(_), Some(_)) => at.problem_at("urlFromSecret", "give either this or url"),
        (None, None) => at.problem_at("url", "give this, or urlFromSecret"),
        (Some(_), None) | (None, Some(_)) => {}
    }
}

fn public_url(text: &str) -> Verdict {
    if text.contains("${") {
        return Err("a Notifier's URL takes no ${...}".into());
    }
    http_url(text)?;
    let host = url::Url::parse(text).ok().and_then(|url| url.host_str().map(str::to_owned));
    if matches!(host.as_deref(), Some("hooks.slack.com" | "hooks.slack-gov.com")) {
        return Err(
            "specs are stored and shown in the clear, and Slack's URL is its secret; use urlFromSecret"
                .into(),
        );
    }
    Ok(())
}

/// As a key of a Secret. It cannot lead out of the folder.
fn file_name(text: &str) -> Verdict {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=253).contains(&text.len()) && text.chars().all(is_allowed) && !text.starts_with('.') {
        return Ok(());
    }
    Err("give a file's name, of letters, digits, '-', '_' and '.', and not the URL itself".into())
}

impl NotifierSpec {
    /// `namespace` is that of the event's revision.
    pub fn wants(&self, event: EventType, namespace: Option<&str>) -> bool {
        let is_listed = |namespace: &str| self.namespaces.iter().any(|listed| listed == namespace);
        (self.events.is_empty() || self.events.contains(&event))
            && (self.namespaces.is_empty() || namespace.is_none_or(is_listed))
    }
}
