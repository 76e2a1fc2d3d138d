//! The objects as JSON Schema, for editors. It comes from the shapes that the reader goes by, and accepts all
//! that the reader does. Rules on values, and those between fields, are the reader's alone.

use serde_json::{Value as Json, json};

use super::{API_VERSION, Kind, Metadata};
use crate::document::parse_str;
use crate::schema::{Field, FieldShape, Shape};

pub fn json_schema() -> Json {
    let of_kind = |kind: &Kind| {
        let shape = kind.shape();
        let mut then = json!({"properties": {"spec": describe(&shape)}});
        if must_be_given(&shape) {
            then["required"] = json!(["spec"]);
        }
        json!({"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": then})
    };
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Slipway object",
        "type": "object",
        "required": ["apiVersion", "kind", "metadata"],
        "additionalProperties": false,
        "properties": {
            "apiVersion": {"const": API_VERSION},
            "kind": {"enum": Kind::ALL},
            "metadata": describe(&Metadata::shape()),
            "spec": {},
            "status": {"description": "Ignored on input."},
        },
        "allOf": Vec::from_iter(Kind::ALL.iter().map(of_kind)),
    })
}

/// The field decides a scalar's type, so `1.10` may stand for text and `"2"` for a number. Null stands for nothing.
fn describe(shape: &Shape) -> Json {
    match shape {
        Shape::Text("duration") => {
            json!({"type": ["string", "integer", "null"], "examples": ["90s", "1h30m"]})
        }
        Shape::Text(_) => json!({"type": ["string", "number", "boolean", "null"]}),
        Shape::Integer => json!({"type": ["integer", "string", "null"], "pattern": NUMBER}),
        Shape::Number => json!({"type": ["number", "string", "null"], "pattern": NUMBER}),
        Shape::Bool => json!({"type": ["boolean", "string", "null"], "pattern": BOOLEAN}),
        Shape::Choice(words) => {
            let offered = Vec::from_iter(words.iter().map(|(word, _)| *word));
            let variants = Vec::from_iter(words.iter().map(|(_, variant)| *variant));
            json!({"anyOf": [{"enum": offered}, {"enum": variants, "doNotSuggest": true}, {"type": "null"}]})
        }
        Shape::Optional(shape) | Shape::Given(shape) => describe(shape),
        Shape::List(shape) => json!({"type": ["array", "null"], "items": describe(shape)}),
        Shape::Map(shape) => json!({"type": ["object", "null"], "additionalProperties": describe(shape)}),
        Shape::Record(fields) => json!({
            "type": ["object", "null"],
            "additionalProperties": false,
            "required": Vec::from_iter(fields.iter().filter(|field| is_required(field)).map(|field| &field.name)),
            "properties": Json::from_iter(fields.iter().map(|field| (field.name.clone(), describe_field(field)))),
        }),
        Shape::PodTemplate => json!({"type": "object", "required": ["spec"]}),
    }
}

const NUMBER: &str = "^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$";
const BOOLEAN: &str = "^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$";

fn describe_field(field: &FieldShape) -> Json {
    let mut schema = describe(&field.shape);
    if !field.doc.trim().is_empty() {
        schema["description"] = field.doc.trim().into();
    }
    if let Some(default) = field.default.and_then(|yaml| parse_str(yaml).ok()?.pop()) {
        schema["default"] = field.shape.normalize(&default);
    }
    schema
}

fn is_required(field: &FieldShape) -> bool {
    field.default.is_none() && must_be_given(&field.shape)
}

fn must_be_given(shape: &Shape) -> bool {
    match shape {
        Shape::Optional(_) | Shape::List(_) | Shape::Map(_) => false,
        Shape::Given(shape) => must_be_given(shape),
        Shape::Record(fields) => fields.iter().any(is_required),
        Shape::Text(_)
        | Shape::Integer
        | Shape::Number
        | Shape::Bool
        | Shape::Choice(_)
        | Shape::PodTemplate => true,
    }
}
