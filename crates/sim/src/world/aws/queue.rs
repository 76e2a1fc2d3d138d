//! The interruption queue, and the messages that AWS puts on it.

use std::time::Duration;

use serde_json::{Value as Json, json};
use slipway_core::cloud::Message;
use slipway_core::time::{Timestamp, after, rfc3339};

const VISIBILITY: Duration = Duration::from_secs(20);
const RETENTION: Duration = Duration::from_secs(600);
const BATCH: usize = 10;

struct Stored {
    number: u32,
    body: String,
    visible_at: Timestamp,
    expires_at: Timestamp,
}

#[derive(Default)]
pub struct Queue {
    messages: Vec<Stored>,
    sent: u32,
}

impl Queue {
    pub fn send(&mut self, body: String, now: Timestamp) {
        self.sent += 1;
        self.messages.push(Stored {
            number: self.sent,
            body,
            visible_at: now,
            expires_at: after(now, RETENTION),
        });
    }

    /// As EventBridge delivers it.
    pub fn announce(&mut self, source: &str, detail_type: &str, detail: Json, now: Timestamp) {
        let event =
            json!({"source": source, "detail-type": detail_type, "time": rfc3339(now), "detail": detail});
        self.send(event.to_string(), now);
    }

    pub fn next_visible(&self) -> Option<Timestamp> {
        self.messages.iter().map(|message| message.visible_at).min()
    }

    pub fn receive(&mut self, now: Timestamp) -> Vec<Message> {
        self.messages.retain(|message| now < message.expires_at);
        let mut received = Vec::new();
        for message in self.messages.iter_mut().filter(|message| message.visible_at <= now).take(BATCH) {
            message.visible_at = after(now, VISIBILITY);
            received.push(Message::new(message.body.clone(), message.number.to_string()));
        }
        received
    }

    pub fn delete(&mut self, receipt: &str) {
        self.messages.retain(|message| message.number.to_string() != receipt);
    }
}
