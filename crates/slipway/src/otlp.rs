//! Sends spans by OTLP, as the standard `OTEL_*` variables say. They wait in a bounded queue that a
//! thread of its own empties, so a missing collector slows nothing.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::{Link, SpanContext, SpanId, SpanKind, Status, TraceFlags};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanData, SpanLinks, SpanProcessor};
use slipway_api::trace::{Context, Span, set_sink};
use slipway_core::time::Timestamp;

/// How long the last spans may delay the end of the process.
const FLUSH: Duration = Duration::from_millis(500);

pub struct Exporter(Option<Arc<BatchSpanProcessor>>);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Exporter {
    /// Does nothing unless an endpoint is set.
    pub fn start(service: &'static str) -> Exporter {
        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none");
        let has_endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT").is_some()
            || variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_some();
        if is_off || !has_endpoint {
            return Exporter(None);
        }
        let exporter = match opentelemetry_otlp::SpanExporter::builder().build() {
            Ok(exporter) => exporter,
            Err(error) => {
                crate::cli::note(format!("warning: no traces are sent: {error}"));
                return Exporter(None);
            }
        };
        let name = variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned());
        let mut processor = BatchSpanProcessor::builder(exporter).build();
        processor.set_resource(
            &Resource::builder()
                .with_service_name(name)
                .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
                .build(),
        );
        let processor = Arc::new(processor);
        let sink = processor.clone();
        set_sink(move |span| sink.on_end(convert(span)));
        Exporter(Some(processor))
    }

    /// On another thread, since a gRPC export needs this runtime to go on turning.
    pub async fn flush(self) {
        if let Some(processor) = self.0 {
            tokio::task::spawn_blocking(move || processor.shutdown_with_timeout(FLUSH)).await.ok();
        }
    }
}

fn context(context: Context) -> SpanContext {
    SpanContext::new(
        context.trace.into(),
        context.span.into(),
        TraceFlags::SAMPLED,
        false,
        Default::default(),
    )
}

fn convert(span: Span) -> SpanData {
    let mut links = SpanLinks::default();
    links.links = span.links.into_iter().map(|link| Link::with_context(context(link))).collect();
    let end = span.end.unwrap_or_else(Timestamp::now);
    SpanData {
        span_context: context(span.context),
        parent_span_id: span.parent.map_or(SpanId::INVALID, SpanId::from),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: span.name.into(),
        start_time: span.start.min(end).into(),
        end_time: end.into(),
        attributes: span.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links,
        status: span.error.map_or(Status::Unset, Status::error),
        instrumentation_scope: InstrumentationScope::builder("slipway").build(),
    }
}
