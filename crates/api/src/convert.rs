//! Between the API's messages and `core`'s types.

use serde_json::{Value as Json, json};
use slipway_core::config::Stamp;
use slipway_core::schema::Problem;
use slipway_core::spec::{API_VERSION, DEFAULT_CLUSTER, Draft, Kind, Manifest};
use slipway_core::time::Timestamp;

use crate::json::{from_json, to_json, word};
use crate::pb::{self, resource::Spec};

pub fn time(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

pub fn timestamp(time: impl Into<Option<Timestamp>>) -> Option<prost_types::Timestamp> {
    time.into()
        .map(|time| prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() })
}

impl From<Kind> for pb::Kind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::NodeGroup => pb::Kind::NodeGroup,
            Kind::Autoscaler => pb::Kind::Autoscaler,
            Kind::Check => pb::Kind::Check,
            Kind::Gate => pb::Kind::Gate,
            Kind::Canary => pb::Kind::Canary,
            Kind::Notifier => pb::Kind::Notifier,
        }
    }
}

pub fn kind_number(kind: Kind) -> i32 {
    pb::Kind::from(kind).into()
}

/// `None` for an unspecified kind, and for one from a later version.
pub fn kind(number: i32) -> Option<Kind> {
    Kind::ALL.iter().copied().find(|&kind| kind_number(kind) == number)
}

pub fn typed_spec(kind: Kind, json: &Json) -> Spec {
    match kind {
        Kind::NodeGroup => Spec::NodeGroup(from_json(json)),
        Kind::Autoscaler => Spec::Autoscaler(from_json(json)),
        Kind::Check => Spec::Check(from_json(json)),
        Kind::Gate => Spec::Gate(from_json(json)),
        Kind::Canary => Spec::Canary(from_json(json)),
        Kind::Notifier => Spec::Notifier(from_json(json)),
    }
}

impl Spec {
    pub fn to_json(&self) -> (Kind, Json) {
        match self {
            Spec::NodeGroup(spec) => (Kind::NodeGroup, to_json(spec)),
            Spec::Autoscaler(spec) => (Kind::Autoscaler, to_json(spec)),
            Spec::Check(spec) => (Kind::Check, to_json(spec)),
            Spec::Gate(spec) => (Kind::Gate, to_json(spec)),
            Spec::Canary(spec) => (Kind::Canary, to_json(spec)),
            Spec::Notifier(spec) => (Kind::Notifier, to_json(spec)),
        }
    }
}

impl pb::Resource {
    pub fn meta(&self) -> &pb::Metadata {
        static EMPTY: std::sync::LazyLock<pb::Metadata> = std::sync::LazyLock::new(Default::default);
        self.metadata.as_ref().unwrap_or(&EMPTY)
    }

    pub fn json(&self) -> Json {
        serde_json::from_str(&self.spec_json).unwrap_or_else(|_| self.spec_json.as_str().into())
    }

    /// As its author wrote it, without what the server adds.
    pub fn authored(&self) -> Json {
        let mut metadata = to_json(self.meta());
        if let Some(fields) = metadata.as_object_mut() {
            fields.retain(|key, _| matches!(key.as_str(), "name" | "cluster" | "labels" | "annotations"));
        }
        json!({"apiVersion": API_VERSION, "kind": word("Kind", self.kind), "metadata": metadata, "spec": self.json()})
    }

    pub fn stamp(&self) -> Stamp {
        let meta = self.meta();
        Stamp {
            version: meta.resource_version(),
            source: meta.source.clone(),
            updated_at: time(meta.updated_at).unwrap_or_default(),
        }
    }

    /// Validates a client's object exactly as a file's is.
    pub fn draft(&self) -> Draft {
        let refuse = |path: &str, message: String| Draft {
            manifest: None,
            problems: vec![Problem::new(path, message)],
        };
        let meta = self.meta();
        let mut metadata = json!({
            "name": meta.name,
            "labels": meta.labels,
            "annotations": meta.annotations,
            "resourceVersion": meta.resource_version,
        });
        if !meta.cluster.is_empty() {
            metadata["cluster"] = meta.cluster.as_str().into();
        }
        match (self.spec.as_ref().map(Spec::to_json), kind(self.kind)) {
            (Some((typed, _)), Some(named)) if typed != named => {
                refuse("kind", format!("says {named}, but the spec is that of a {typed}"))
            }
            (Some((typed, spec)), _) => Draft::from_parts(typed, &metadata, (&spec).into(), DEFAULT_CLUSTER),
            (None, None) => refuse("kind", "give a typed spec, or a kind and specJson".into()),
            // Only JSON, which has no aliases to expand. It is then read as YAML, which keeps duplicate keys.
            (None, Some(_))
                if serde_json::from_str::<&serde_json::value::RawValue>(&self.spec_json).is_err() =>
            {
                refuse("spec", "give a typed spec, or one JSON object in specJson".into())
            }
            (None, Some(named)) => {
                match slipway_core::document::parse(self.spec_json.as_bytes()).map(<[_; 1]>::try_from) {
                    Ok(Ok([spec])) => Draft::from_parts(named, &metadata, spec, DEFAULT_CLUSTER),
                    Ok(Err(_)) => refuse("spec", "give a typed spec, or one JSON object in specJson".into()),
                    Err(error) => refuse("specJson", error.message),
                }
            }
        }
    }
}

impl From<&Manifest> for pb::Resource {
    fn from(manifest: &Manifest) -> Self {
        let metadata = pb::Metadata {
            name: manifest.key.name.clone(),
            cluster: manifest.key.cluster.clone(),
            labels: manifest.metadata.labels.clone(),
            annotations: manifest.metadata.annotations.clone(),
            resource_version: manifest.metadata.resource_version,
            ..Default::default()
        };
        let (kind, spec_json) = (kind_number(manifest.key.kind), manifest.json.to_string());
        pb::Resource { kind, metadata: Some(metadata), spec_json, ..Default::default() }
    }
}

impl pb::AgentType {
    pub fn name(self) -> String {
        word("AgentType", self.into()).to_lowercase()
    }
}

impl pb::Alert {
    pub fn new(subject: impl Into<String>, message: impl Into<String>) -> Self {
        pb::Alert { subject: subject.into(), message: message.into(), advisory: false }
    }
}

impl pb::Finding {
    pub fn new(subject: impl Into<String>, text: impl ToString) -> Self {
        pb::Finding { subject: subject.into(), text: text.to_string() }
    }
}
