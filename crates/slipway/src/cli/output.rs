//! Printing. Whatever came from elsewhere is made harmless to a terminal on its way out.

use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value as Json, json};
use slipway_api::json::{to_full_json, word};
use slipway_api::{convert, pb};
use slipway_core::spec::API_VERSION;
use slipway_core::text::{is_unsafe, printable};
use slipway_core::time::{Timestamp, elapsed, rfc3339, show};

use crate::args::Format;
use crate::failure::{Exit, Failure, Result};

static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// A reader that has seen enough, as `head` does, changes neither what a command does nor its exit code.
pub fn write(text: &str) -> Result {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => READER_LEFT.store(true, Ordering::Relaxed),
        Err(error) => return Err(Failure::new(Exit::Other, format!("cannot write the output: {error}"))),
        Ok(()) => {}
    }
    Ok(())
}

pub fn has_reader() -> bool {
    !READER_LEFT.load(Ordering::Relaxed)
}

pub fn say(line: impl AsRef<str>) -> Result {
    write(&(printable(line.as_ref()) + "\n"))
}

/// For people, on standard error, so that standard output stays for scripts.
pub fn note(line: impl AsRef<str>) {
    writeln!(std::io::stderr(), "{}", printable(line.as_ref())).ok();
}

/// Both formats escape the low control characters themselves; the rest can only be inside quotes.
fn escape(text: &str) -> String {
    text.chars()
        .map(|c| if c >= '\u{7f}' && is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() })
        .collect()
}

pub fn yaml(value: &Json) -> Result<String> {
    /// Puts an object's identity first, as people write it.
    fn ordered(value: &Json) -> Vec<Json> {
        let rank = |key: &str| {
            ["apiVersion", "kind", "metadata", "spec"]
                .iter()
                .position(|known| *known == key)
                .unwrap_or(usize::MAX)
        };
        let mut fields: Vec<_> = value.as_object().into_iter().flatten().collect();
        fields.sort_by_key(|(key, _)| rank(key));
        if fields.is_empty() {
            vec![value.clone()]
        } else {
            fields.into_iter().map(|(key, field)| json!({key: field})).collect()
        }
    }
    let parts = ordered(value).into_iter().map(|part| {
        serde_saphyr::to_string(&part).map_err(|error| Failure::new(Exit::Other, error.to_string()))
    });
    Ok(escape(&parts.collect::<Result<String>>()?))
}

/// One value, in YAML unless `format` is JSON.
pub fn print_value(value: &Json, format: Format) -> Result {
    write(&if format == Format::Json { escape(&format!("{value:#}\n")) } else { yaml(value)? })
}

/// YAML documents, or a JSON object with `items`. Objects printed either way can be applied again.
pub fn print_list(items: &[Json], format: Format) -> Result {
    match format {
        Format::Json => {
            print_value(&json!({"apiVersion": API_VERSION, "kind": "List", "items": items}), format)
        }
        _ => write(&items.iter().map(yaml).collect::<Result<Vec<_>>>()?.join("---\n")),
    }
}

/// One item of a stream: a YAML document, or a line of JSON.
pub fn print_item(item: &Json, format: Format) -> Result {
    write(&if format == Format::Json {
        escape(&format!("{item}\n"))
    } else {
        format!("---\n{}", yaml(item)?)
    })
}

/// An object as a file would have it.
pub fn manifest(resource: &pb::Resource) -> Json {
    let mut object = json!({
        "apiVersion": API_VERSION,
        "kind": word("Kind", resource.kind),
        "metadata": slipway_api::json::to_json(resource.meta()),
        "spec": resource.json(),
    });
    if let Some(Json::Object(fields)) = resource.status.as_ref().map(to_full_json) {
        // The kind already says which detail this is.
        let flat = fields.into_iter().flat_map(|(key, value)| {
            if let Json::Object(detail) = value { detail.into_iter().collect() } else { vec![(key, value)] }
        });
        object["status"] = flat.collect();
    }
    object
}

pub fn age(time: Option<prost_types::Timestamp>) -> String {
    convert::time(time)
        .map(|time| show(std::time::Duration::from_secs(elapsed(time, Timestamp::now()).as_secs())))
        .unwrap_or_default()
}

pub fn clock(time: Option<prost_types::Timestamp>) -> String {
    convert::time(time).map(rfc3339).unwrap_or_default()
}
