//! An event as a receiver gets it.

use serde_json::{Value as Json, json};

use super::Event;
use crate::spec::NotifierFormat;
use crate::text::shorten;

/// Slack refuses a block with more than 3,000, and may count a character as two.
const MAX_BLOCK_CHARS: usize = 1500;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Payload {
    pub content_type: &'static str,
    pub body: Json,
}

impl Event {
    pub fn payload(&self, format: NotifierFormat) -> Payload {
        match format {
            NotifierFormat::CloudEvents => {
                Payload { content_type: "application/cloudevents+json", body: self.cloud_event() }
            }
            NotifierFormat::Slack => Payload { content_type: "application/json", body: self.slack_message() },
        }
    }

    fn cloud_event(&self) -> Json {
        let mut event = json!({
            "specversion": "1.0",
            "id": self.id,
            "source": format!("/slipway/clusters/{}", self.data.cluster),
            "type": format!("dev.slipway.{}", self.kind),
            "time": self.time,
            "datacontenttype": "application/json",
            "data": self.data,
        });
        if let Some(about) = &self.data.workload {
            event["subject"] = format!("{}/{}", about.namespace, about.workload).into();
        }
        event
    }

    /// Users' text goes in plain blocks, in which Slack reads no mention, link or emphasis. `text` is what a phone
    /// shows, and all that a receiver without blocks does.
    fn slack_message(&self) -> Json {
        let data = &self.data;
        let mut details = Vec::new();
        for about in data.workload.iter().chain(&data.others) {
            details.push(format!("{} {}: {}", about.workload, about.version, about.images.join(", ")));
        }
        if !data.approvers.is_empty() {
            details.push(format!("Approvers: {}", data.approvers.join(", ")));
        }
        details.extend(data.alerts.iter().map(|alert| format!("{}: {}", alert.subject, alert.message)));

        let parts =
            [data.summary.clone(), data.message.clone(), details.join("\n"), data.commands.join("\n")];
        let mut parts: Vec<String> =
            parts.iter().filter(|part| !part.is_empty()).map(|part| inert(part)).collect();
        let block = |text: &String| json!({"type": "section", "text": {"type": "plain_text", "text": text, "emoji": false}});
        let mut blocks = Vec::from_iter(parts.iter().map(block));
        if !data.url.is_empty() {
            let url = data.url.replace('&', "&amp;");
            let link =
                json!({"type": "mrkdwn", "text": format!("<{url}|Open in the console>"), "verbatim": true});
            blocks.push(json!({"type": "section", "text": link}));
            parts.push(url);
        }
        json!({
            "text": parts.join("\n"),
            "blocks": blocks,
            "mrkdwn": false,
            "unfurl_links": false,
        })
    }
}

/// Slack's escapes. Receivers such as Mattermost read a bare `@channel` too, so a zero-width space follows such an `@`.
fn inert(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    shorten(&escaped.replace('@', "@\u{200b}").replace("@\u{200b}sha256:", "@sha256:"), MAX_BLOCK_CHARS)
}
