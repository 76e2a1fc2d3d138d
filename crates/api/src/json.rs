//! Messages as JSON in the manner of Slipway's YAML files, driven by the API's descriptors.
//!
//! It differs from protobuf's own JSON in what people notice: an enum is `TimedOut` and not
//! `RUN_STATE_TIMED_OUT`, 64-bit integers are numbers, and a `Given…` wrapper is its content.

use std::sync::LazyLock;

use prost::{Message, Name};
use prost_reflect::{
    DescriptorPool, DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor,
    ReflectMessage, Value,
};
use serde_json::Value as Json;

pub static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(crate::DESCRIPTORS).expect("the build script wrote valid descriptors")
});

/// What becomes of a field that is zero or empty.
#[derive(Clone, Copy, PartialEq)]
enum Zeros {
    Omitted,
    Written,
}

/// The fields that are set, as a spec has them.
pub fn to_json<M: Message + Name>(message: &M) -> Json {
    reflect(message).map_or(Json::Null, |message| write_message(&message, Zeros::Omitted))
}

/// The same with zeros, empty text and empty lists written out, so that scripts find every key.
pub fn to_full_json<M: Message + Name>(message: &M) -> Json {
    reflect(message).map_or(Json::Null, |message| write_message(&message, Zeros::Written))
}

/// What `json` has of the message's fields. Anything else is left out.
pub fn from_json<M: Message + Name + Default>(json: &Json) -> M {
    let message = POOL.get_message_by_name(&M::full_name()).map(|descriptor| read_message(descriptor, json));
    message.and_then(|message| message.transcode_to().ok()).unwrap_or_default()
}

fn reflect<M: Message + Name>(message: &M) -> Option<DynamicMessage> {
    DynamicMessage::decode(POOL.get_message_by_name(&M::full_name())?, message.encode_to_vec().as_slice())
        .ok()
}

/// The content of a `Given…` wrapper. `None` for any other message.
fn wrapped_field(descriptor: &MessageDescriptor) -> Option<FieldDescriptor> {
    if descriptor.name().starts_with("Given") { descriptor.get_field_by_name("items") } else { None }
}

/// `TimedOut` for the value `RUN_STATE_TIMED_OUT` of `RunState`.
fn enum_word(descriptor: &EnumDescriptor, number: i32) -> Option<String> {
    let prefix_words = descriptor.name().matches(char::is_uppercase).count();
    let value = descriptor.get_value(number)?;
    Some(
        value
            .name()
            .split('_')
            .skip(prefix_words)
            .map(|word| word[..1].to_owned() + &word[1..].to_lowercase())
            .collect(),
    )
}

/// The word for a value of the API's enum `name`. One from a later version is shown as its number.
pub fn word(name: &str, number: i32) -> String {
    let descriptor = POOL.get_enum_by_name(&format!("slipway.v1.{name}"));
    descriptor.and_then(|descriptor| enum_word(&descriptor, number)).unwrap_or_else(|| number.to_string())
}

/// The reverse of [`word`], ignoring case and dashes. 0 when there is no such value.
pub fn number(name: &str, word: &str) -> i32 {
    POOL.get_enum_by_name(&format!("slipway.v1.{name}"))
        .map_or(0, |descriptor| enum_number(&descriptor, word))
}

fn enum_number(descriptor: &EnumDescriptor, word: &str) -> i32 {
    let word = word.replace('-', "");
    let mut numbers = descriptor.values().map(|value| value.number());
    numbers
        .find(|&n| enum_word(descriptor, n).is_some_and(|known| known.eq_ignore_ascii_case(&word)))
        .unwrap_or(0)
}

fn write_message(message: &DynamicMessage, zeros: Zeros) -> Json {
    let descriptor = message.descriptor();
    let write_field = |field: &FieldDescriptor| write_value(&message.get_field(field), &field.kind(), zeros);
    match descriptor.full_name() {
        "google.protobuf.Timestamp" => {
            crate::convert::time(message.transcode_to().ok()).map(|t| t.to_string()).into()
        }
        "google.protobuf.Struct" => message.transcode_to().map_or(Json::Null, write_struct),
        _ => match wrapped_field(&descriptor) {
            Some(field) => write_field(&field),
            None => {
                let shown = descriptor.fields().filter(|field| {
                    message.has_field(field) || (zeros == Zeros::Written && !field.supports_presence())
                });
                shown.map(|field| (field.json_name().to_owned(), write_field(&field))).collect()
            }
        },
    }
}

/// JSON has no NaN or infinity. As text they are refused by validation, where null would pass.
fn float(n: f64) -> Json {
    if n.is_finite() { n.into() } else { n.to_string().into() }
}

fn write_value(value: &Value, kind: &Kind, zeros: Zeros) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::I32(n) => (*n).into(),
        Value::I64(n) => (*n).into(),
        Value::U32(n) => (*n).into(),
        Value::U64(n) => (*n).into(),
        Value::F32(n) => float((*n).into()),
        Value::F64(n) => float(*n),
        Value::String(text) => text.as_str().into(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
        Value::EnumNumber(n) => {
            kind.as_enum().and_then(|e| enum_word(e, *n)).unwrap_or_else(|| n.to_string()).into()
        }
        Value::Message(message) => write_message(message, zeros),
        Value::List(items) => items.iter().map(|item| write_value(item, kind, zeros)).collect(),
        Value::Map(entries) => {
            let mut entries: Vec<_> = entries.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            entries
                .into_iter()
                .map(|(key, v)| {
                    (key.as_str().unwrap_or_default().to_owned(), write_value(v, &Kind::String, zeros))
                })
                .collect()
        }
    }
}

fn write_struct(fields: prost_types::Struct) -> Json {
    fn write(value: prost_types::Value) -> Json {
        use prost_types::value::Kind::*;
        match value.kind {
            None | Some(NullValue(_)) => Json::Null,
            Some(NumberValue(n)) if n.fract() == 0.0 && n.abs() <= i64::MAX as f64 => (n as i64).into(),
            Some(NumberValue(n)) => float(n),
            Some(StringValue(text)) => text.into(),
            Some(BoolValue(flag)) => flag.into(),
            Some(StructValue(fields)) => write_struct(fields),
            Some(ListValue(list)) => list.values.into_iter().map(write).collect(),
        }
    }
    fields.fields.into_iter().map(|(key, value)| (key, write(value))).collect()
}

fn read_struct(json: &Json) -> prost_types::Struct {
    fn read(json: &Json) -> prost_types::Value {
        use prost_types::value::Kind::*;
        let kind = match json {
            Json::Null => NullValue(0),
            Json::Bool(flag) => BoolValue(*flag),
            Json::Number(n) => NumberValue(n.as_f64().unwrap_or_default()),
            Json::String(text) => StringValue(text.clone()),
            Json::Array(items) => {
                ListValue(prost_types::ListValue { values: items.iter().map(read).collect() })
            }
            Json::Object(_) => StructValue(read_struct(json)),
        };
        prost_types::Value { kind: Some(kind) }
    }
    prost_types::Struct {
        fields: json.as_object().into_iter().flatten().map(|(key, v)| (key.clone(), read(v))).collect(),
    }
}

fn read_message(descriptor: MessageDescriptor, json: &Json) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    if descriptor.full_name() == "google.protobuf.Struct" {
        message.transcode_from(&read_struct(json)).ok();
        return message;
    }
    let is_wrapper = wrapped_field(&descriptor).is_some();
    for field in descriptor.fields() {
        let given = if is_wrapper { Some(json) } else { json.get(field.json_name()) };
        if let Some(value) = given.and_then(|given| read_field(&field, given)) {
            message.try_set_field(&field, value).ok();
        }
    }
    message
}

fn read_field(field: &FieldDescriptor, json: &Json) -> Option<Value> {
    if field.is_map() {
        let entries = json
            .as_object()?
            .iter()
            .map(|(key, v)| Some((MapKey::String(key.clone()), read_value(&Kind::String, v)?)));
        return entries.collect::<Option<_>>().map(Value::Map);
    }
    if field.is_list() {
        return json
            .as_array()?
            .iter()
            .map(|item| read_value(&field.kind(), item))
            .collect::<Option<_>>()
            .map(Value::List);
    }
    read_value(&field.kind(), json)
}

fn read_value(kind: &Kind, json: &Json) -> Option<Value> {
    Some(match kind {
        Kind::Bool => Value::Bool(json.as_bool()?),
        Kind::Int32 => Value::I32(json.as_i64()?.try_into().ok()?),
        Kind::Uint32 => Value::U32(json.as_u64()?.try_into().ok()?),
        Kind::Double => Value::F64(json.as_f64()?),
        Kind::String => Value::String(json.as_str()?.to_owned()),
        Kind::Enum(descriptor) => Value::EnumNumber(enum_number(descriptor, json.as_str()?)),
        Kind::Message(descriptor) => Value::Message(read_message(descriptor.clone(), json)),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::json;
    use slipway_core::document::parse_str;
    use slipway_core::spec::{Draft, Spec};

    use super::*;
    use crate::convert::typed_spec;
    use crate::property::{any_json, check, json_mutant};

    #[test]
    fn a_valid_spec_means_the_same_after_a_trip_through_its_message() {
        let files = [
            include_str!("../../../examples/quickstart.yaml"),
            include_str!("../../../examples/checks.yaml"),
        ];
        let documents = files.iter().flat_map(|file| parse_str(file).unwrap());
        let examples = Vec::from_iter(documents.map(|node| Draft::read(&node, "default").finish().unwrap()));
        let damaged =
            select(examples).prop_flat_map(|example| (Just(example.key.kind), json_mutant(example.json)));
        check(2000, damaged, |(kind, json)| {
            let trip = |json: &Json| typed_spec(*kind, json).to_json().1;
            assert_eq!(trip(&trip(json)), trip(json));
            if let Ok(spec) = Spec::from_json(*kind, json) {
                assert_eq!(Spec::from_json(*kind, &trip(&kind.shape().normalize(&json.into()))), Ok(spec));
            }
        });
    }

    #[test]
    fn free_form_json_keeps_its_values_as_closely_as_a_double_can() {
        check(1000, any_json(3).prop_map(|json| json!({"a": json})), |json| {
            assert_eq!(read_struct(&write_struct(read_struct(json))), read_struct(json))
        });
        let not_a_number = prost_types::Struct { fields: [("a".into(), f64::NAN.into())].into() };
        assert_eq!(write_struct(not_a_number), json!({"a": "NaN"}));
    }

    #[test]
    fn every_value_of_every_enum_reads_back_from_its_word() {
        for descriptor in POOL.all_enums().filter(|descriptor| descriptor.package_name() == "slipway.v1") {
            for value in descriptor.values() {
                assert_eq!(
                    number(descriptor.name(), &word(descriptor.name(), value.number())),
                    value.number()
                );
            }
        }
    }
}
