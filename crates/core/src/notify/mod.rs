//! What a Notifier is told: which changes are news, how they are worded, and what a receiver's answer means.

mod answer;
mod event;
mod format;
mod news;

pub use answer::{Answer, FAILURES_TO_REPORT};
pub use event::{AlertLine, Data, Event, Workload};
pub use format::Payload;
pub use news::News;
