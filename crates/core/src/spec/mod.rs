//! The kinds of object that operators write.

mod autoscaler;
mod canary;
mod check;
mod disruption;
mod fleet;
mod gate;
mod json_schema;
mod manifest;
mod node_group;
mod notifier;
mod relations;
mod window;

pub use autoscaler::*;
pub use canary::*;
pub use check::*;
pub use disruption::*;
pub use fleet::*;
pub use gate::*;
pub use json_schema::json_schema;
pub use manifest::*;
pub use node_group::*;
pub use notifier::*;
pub use relations::*;
pub use window::*;

use serde_json::Value as Json;

use crate::document::Node;
use crate::schema::{Field, Problem, Reader, Shape, choice};

choice! {
    pub enum Kind {
        NodeGroup = "NodeGroup",
        Autoscaler = "Autoscaler",
        Check = "Check",
        Gate = "Gate",
        Canary = "Canary",
        Notifier = "Notifier",
    }
}

impl Kind {
    pub fn shape(self) -> Shape {
        match self {
            Kind::NodeGroup => NodeGroupSpec::shape(),
            Kind::Autoscaler => AutoscalerSpec::shape(),
            Kind::Check => CheckSpec::shape(),
            Kind::Gate => GateSpec::shape(),
            Kind::Canary => CanarySpec::shape(),
            Kind::Notifier => NotifierSpec::shape(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Spec {
    NodeGroup(Box<NodeGroupSpec>),
    Autoscaler(Box<AutoscalerSpec>),
    Check(Box<CheckSpec>),
    Gate(Box<GateSpec>),
    Canary(Box<CanarySpec>),
    Notifier(Box<NotifierSpec>),
}

impl Spec {
    fn read(kind: Kind, node: Option<&Node>, at: &mut Reader) -> Spec {
        match kind {
            Kind::NodeGroup => Spec::NodeGroup(Box::new(Field::read(node, at))),
            Kind::Autoscaler => Spec::Autoscaler(Box::new(Field::read(node, at))),
            Kind::Check => Spec::Check(Box::new(Field::read(node, at))),
            Kind::Gate => Spec::Gate(Box::new(Field::read(node, at))),
            Kind::Canary => Spec::Canary(Box::new(Field::read(node, at))),
            Kind::Notifier => Spec::Notifier(Box::new(Field::read(node, at))),
        }
    }

    /// Reads a stored spec. One with a field that this version does not know is refused whole.
    pub fn from_json(kind: Kind, json: &Json) -> Result<Spec, Vec<Problem>> {
        let mut reader = Reader::default();
        let spec = reader.key("spec", |at| Spec::read(kind, Some(&json.into()), at));
        if reader.problems.is_empty() { Ok(spec) } else { Err(reader.problems) }
    }
}
