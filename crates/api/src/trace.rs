//! Spans. Each is emitted whole when it ends, from times that are stored, so a restart loses none.

use std::sync::OnceLock;

use slipway_core::time::Timestamp;
pub use slipway_core::trace::Context;

type Sink = Box<dyn Fn(Span) + Send + Sync>;

static SINK: OnceLock<Sink> = OnceLock::new();

/// Without a sink, spans are dropped. The sink must not block.
pub fn set_sink(sink: impl Fn(Span) + Send + Sync + 'static) {
    SINK.set(Box::new(sink)).ok();
}

#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    pub context: Context,
    pub parent: Option<u64>,
    pub start: Timestamp,
    /// `None` is the moment at which it is emitted.
    pub end: Option<Timestamp>,
    pub attributes: Vec<(String, String)>,
    pub links: Vec<Context>,
    pub error: Option<String>,
}

impl Span {
    /// Starts now, under `parent` or as the root of a new trace.
    pub fn new(name: impl Into<String>, parent: Option<Context>) -> Span {
        let root = || Context { trace: rand::random_range(1..=u128::MAX), span: 0, sampled: true };
        Span {
            name: name.into(),
            context: Context { span: rand::random_range(1..=u64::MAX), ..parent.unwrap_or_else(root) },
            parent: parent.map(|parent| parent.span),
            start: Timestamp::now(),
            end: None,
            attributes: Vec::new(),
            links: Vec::new(),
            error: None,
        }
    }

    /// For work that serves several traces: it is part of the first, and links to the others.
    pub fn serving(name: impl Into<String>, contexts: &[Context]) -> Span {
        Span {
            links: contexts.iter().skip(1).copied().collect(),
            ..Span::new(name, contexts.first().copied())
        }
    }

    pub fn since(self, start: Timestamp) -> Span {
        Span { start, ..self }
    }

    pub fn with(mut self, key: &str, value: impl ToString) -> Span {
        self.attributes.push((format!("slipway.{key}"), value.to_string()));
        self
    }

    pub fn failed(self, error: Option<impl ToString>) -> Span {
        Span { error: error.map(|error| error.to_string()), ..self }
    }

    pub fn emit(self) {
        if self.context.sampled
            && let Some(sink) = SINK.get()
        {
            sink(self);
        }
    }
}
