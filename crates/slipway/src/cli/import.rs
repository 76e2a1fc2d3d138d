//! `slipway import`.

use serde_json::{Value as Json, json};
use slipway_core::spec::{API_VERSION, Manifest};

use super::files::documents;
use super::output::{note, print_list};
use crate::args::{Files, Format};
use crate::failure::{Exit, Failure, Result};

pub fn import(files: &Files) -> Result {
    let (documents, mut errors) = documents(files);
    let imported = slipway_core::import::import(&documents);
    for line in &imported.notes {
        note(format!("note: {line}"));
    }
    errors.extend(imported.errors);
    if errors.is_empty() && imported.objects.is_empty() {
        errors.push("the input holds nothing that can be imported".to_owned());
    }
    if !errors.is_empty() {
        return Err(Failure { exit: Exit::Invalid, lines: errors });
    }
    print_list(&imported.objects.iter().map(as_written).collect::<Vec<_>>(), Format::Yaml)
}

/// The object as a file would have it.
fn as_written(manifest: &Manifest) -> Json {
    json!({
        "apiVersion": API_VERSION,
        "kind": manifest.key.kind,
        "metadata": {"name": manifest.key.name},
        "spec": manifest.json,
    })
}
