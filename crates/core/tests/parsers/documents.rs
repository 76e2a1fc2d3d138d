//! The YAML and JSON reader, and the schema reader on top of it.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value as Json, json};
use slipway_core::document::{MAX_DEPTH, Node, Value, parse, parse_str};
use slipway_core::schema::infer_json;
use slipway_core::spec::{Draft, Spec};

use crate::property::{any_json, check, check_mutants, json_mutant, mutant};

const EXAMPLES: [&str; 2] =
    [include_str!("../../../../examples/quickstart.yaml"), include_str!("../../../../examples/checks.yaml")];

/// The tree, with each plain scalar that is JSON read as JSON.
pub fn to_json(node: &Node) -> Json {
    match &node.value {
        Value::Scalar { text, quoted: true } => json!(text),
        Value::Scalar { text, quoted: false } => serde_json::from_str(text).unwrap_or(json!(text)),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => {
            entries.iter().map(|entry| (entry.key.clone(), to_json(&entry.node))).collect()
        }
    }
}

#[test]
fn json_reads_as_serde_wrote_it_in_any_layout_and_encoding() {
    let astral = proptest::char::range('\u{10000}', char::MAX);
    let documents = (any_json(4), astral).prop_map(|(json, key)| json!([json, {key: "\u{85}"}]));
    check(300, documents, |json| {
        let (compact, pretty) = (json.to_string(), format!("{json:#}"));
        let escape =
            |unit: u16| if unit < 127 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        let files: [Vec<u8>; 4] = [
            compact.encode_utf16().map(escape).collect::<String>().into(),
            format!("\u{feff}{pretty}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            pretty.replace("\n  ", "\r\n\t").into(),
            compact.into(),
        ];
        for (form, file) in files.iter().enumerate() {
            assert_eq!(parse(file).map(|nodes| to_json(&nodes[0])).as_ref(), Ok(json), "form {form}");
        }
    });
}

#[test]
fn nesting_is_refused_exactly_past_the_limit_even_through_an_alias() {
    let nestings = (select(&[("[", "]"), ("{a: ", "}")]), 0..40usize, select(&[0, 1, 16, 31, 32, 20_000]));
    check(200, nestings, |&((open, close), inner, outer)| {
        let nest = |depth, core: &str| format!("{}{core}{}", open.repeat(depth), close.repeat(depth));
        assert_eq!(parse_str(&nest(inner + outer, "x")).is_ok(), inner + outer <= MAX_DEPTH);
        let aliased = format!("- &a {}\n- {}", nest(inner, "x"), nest(outer, "*a "));
        assert_eq!(parse_str(&aliased).is_ok(), inner + outer < MAX_DEPTH);
    });
}

/// A document is refused with reasons, or else the form that is stored means the same.
fn assert_refused_or_stable(document: &Node) {
    match Draft::read(document, "default").finish() {
        Ok(manifest) => {
            let stored = parse_str(&manifest.json.to_string()).unwrap();
            assert_eq!(manifest.key.kind.shape().normalize(&stored[0]), manifest.json);
            assert_eq!(Spec::from_json(manifest.key.kind, &manifest.json), Ok(manifest.spec));
        }
        Err(problems) => {
            assert!(!problems.is_empty() && problems.iter().all(|problem| !problem.message.is_empty()));
            assert!(problems.iter().all(|problem| document.line_of(&problem.path) >= document.line.min(1)));
        }
    }
}

#[test]
fn a_damaged_file_is_refused_with_a_reason_or_means_the_same_once_stored() {
    let texts: Vec<&str> = EXAMPLES.iter().flat_map(|file| file.split("---\n")).collect();
    let read = |text: &str| match parse(text.as_bytes()) {
        Ok(documents) => documents.iter().for_each(assert_refused_or_stable),
        Err(error) => assert!(!error.message.is_empty() && error.line >= 1),
    };
    check_mutants(&["a: &a {b: [1, 'c']}\nd:\n  <<: *a\n  e: |\n    f\n---\n- !!str \"\\u00e9\" # g"], read);
    for escape in [r"\x7f", r"\x85", r"\ufeff", r"\ufffe", r"\uffff"] {
        read(&EXAMPLES[1].replace("year end", &format!("\"{escape}\"")));
    }
    let damaged = select(texts).prop_flat_map(|text| {
        let json = to_json(&parse_str(text).unwrap()[0]);
        prop_oneof![mutant(text.to_owned()), json_mutant(json).prop_map(|json| json.to_string())]
    });
    check(2000, damaged, |text| read(text));
}

#[test]
fn a_plain_scalar_in_a_pod_is_a_number_only_if_it_is_written_as_one() {
    let number = regex::Regex::new("^([+-]?[0-9]+|0o[0-7]+)$").unwrap();
    let infer =
        |text: &str| infer_json(&Node { line: 1, value: Value::Scalar { text: text.into(), quoted: false } });
    assert_eq!(["0644", "0o644", "420"].map(infer), [420; 3]);
    check_mutants(&["0644", "0o17", "80"], |text| assert!(infer(text) == text || number.is_match(text)));
}
