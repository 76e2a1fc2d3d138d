//! A pod template.

use serde::Deserialize;
use serde_json::Value as Json;
use slipway_core::cluster::{Container, Template};
use slipway_core::gate::template_digest;
use slipway_core::schema::Labels;

use super::{Interner, lenient, ours};

lenient! {
    struct Parts {
        metadata: Meta,
        spec: Spec,
    }

    struct Meta {
        labels: Labels,
        annotations: Labels,
    }

    struct Spec {
        containers: Vec<Named>,
        init_containers: Vec<Named>,
        scheduler_name: String,
    }

    struct Named {
        name: String,
        image: String,
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Json")]
pub(super) struct PodTemplate {
    parts: Parts,
    digest: String,
}

impl TryFrom<Json> for PodTemplate {
    type Error = serde_json::Error;

    fn try_from(json: Json) -> Result<Self, Self::Error> {
        Ok(PodTemplate { parts: Parts::deserialize(&json)?, digest: template_digest(&json) })
    }
}

impl PodTemplate {
    pub fn reduce(self, interner: &mut Interner) -> Template {
        let Parts { metadata, spec } = self.parts;
        let containers = spec.containers.into_iter().chain(spec.init_containers);
        let containers: Vec<_> =
            containers.map(|named| Container { name: named.name, image: named.image }).collect();
        let mut template = Template::default();
        template.labels = interner.labels.share(metadata.labels);
        template.annotations = interner.labels.share(ours(metadata.annotations));
        template.containers = interner.containers.share(containers);
        template.scheduler = interner.names.share(spec.scheduler_name);
        template.digest = self.digest.into();
        template
    }
}
