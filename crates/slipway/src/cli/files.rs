//! Reads the files of `-f`, and reports their problems by file and line.

use std::io::Read;
use std::path::Path;

use slipway_core::document::{self, MAX_MANIFEST_BYTES, Node, SyntaxError};
use slipway_core::schema::{Labels, MAX_PROBLEMS, Problem};
use slipway_core::spec::{DEFAULT_CLUSTER, Draft, MAX_OBJECTS_PER_APPLY, objects_of, relate};
use slipway_core::text::count;

use super::folders::Listing;
use super::output::note;
use crate::args::Files;
use crate::failure::{Exit, Failure, Result};

fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    // One byte past the widest limit is enough for the parser to refuse it.
    source.take(MAX_MANIFEST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Each document with its file's name, and an error for each file that could not be parsed.
pub fn documents(files: &Files) -> (Vec<(String, Node)>, Vec<String>) {
    documents_by(files, document::parse)
}

pub fn documents_by(
    files: &Files,
    parse: fn(&[u8]) -> std::result::Result<Vec<Node>, SyntaxError>,
) -> (Vec<(String, Node)>, Vec<String>) {
    parse_all(Listing::of(files), parse)
}

fn parse_all(
    listing: Listing,
    parse: fn(&[u8]) -> std::result::Result<Vec<Node>, SyntaxError>,
) -> (Vec<(String, Node)>, Vec<String>) {
    if let Some(omission) = listing.omission() {
        note(format!("note: {omission}"));
    }
    let (mut documents, mut errors) = (Vec::new(), listing.errors);
    for path in listing.files {
        let name = if path == Path::new("-") { "<stdin>".to_owned() } else { path.display().to_string() };
        match read(&path).map(|bytes| parse(&bytes)) {
            Ok(Ok(found)) => documents.extend(found.into_iter().map(|document| (name.clone(), document))),
            Ok(Err(error)) => errors.push(format!("{name}:{}: {error}", error.line)),
            Err(error) => errors.push(format!("cannot read {name}: {error}")),
        }
    }
    (documents, errors)
}

/// The objects of the files, each with its problems.
pub struct Input {
    pub drafts: Vec<Draft>,
    /// The file and the node of each draft.
    origins: Vec<(String, Node)>,
    errors: Vec<String>,
    /// The stored objects that have these labels and are not among the drafts are to be deleted.
    pub prune_labels: Labels,
}

impl Input {
    pub fn read(files: &Files, cluster: Option<&str>) -> Result<Input> {
        Input::read_to_prune(files, cluster, &[])
    }

    /// With labels, an input that may be only a part of what was meant is refused.
    pub fn read_to_prune(files: &Files, cluster: Option<&str>, labels: &[(String, String)]) -> Result<Input> {
        let listing = Listing::of(files);
        if !labels.is_empty()
            && let Some(omission) = listing.omission().or_else(|| listing.blank_file())
        {
            return Err(Failure::new(
                Exit::Invalid,
                format!("--prune would delete what is not read: {omission}"),
            ));
        }
        let (documents, errors) = parse_all(listing, document::parse);
        let total: usize = documents.iter().map(|(_, document)| objects_of(document).len()).sum();
        if total > MAX_OBJECTS_PER_APPLY {
            return Err(Failure::new(
                Exit::Invalid,
                format!(
                    "{total} objects are more than the {MAX_OBJECTS_PER_APPLY} of one apply; split the input"
                ),
            ));
        }
        let is_empty = documents.is_empty() || (total == 0 && !labels.is_empty());
        if is_empty && errors.is_empty() {
            return Err(Failure::new(Exit::Invalid, "the input holds no objects"));
        }
        let origins: Vec<_> = documents
            .iter()
            .flat_map(|(file, document)| {
                objects_of(document).iter().map(|object| (file.clone(), object.clone()))
            })
            .collect();
        let mut drafts: Vec<_> = origins
            .iter()
            .map(|(_, object)| Draft::read(object, cluster.unwrap_or(DEFAULT_CLUSTER)))
            .collect();
        for draft in &mut drafts {
            if let Some(given) = cluster
                && let Some(manifest) = &draft.manifest
                && manifest.key.cluster != given
            {
                let named = &manifest.key.cluster;
                draft.problems.push(Problem::new(
                    "metadata.cluster",
                    format!("says {named}, but --cluster says {given}"),
                ));
            }
        }
        relate(&mut drafts, None);
        Ok(Input { drafts, origins, errors, prune_labels: labels.iter().cloned().collect() })
    }

    /// Fails with every problem, if there is one.
    pub fn check(&self) -> Result {
        let mut lines = self.errors.clone();
        for (draft, (file, node)) in self.drafts.iter().zip(&self.origins) {
            let mut located: Vec<_> =
                draft.problems.iter().map(|problem| (node.line_of(&problem.path), problem)).collect();
            located.sort_by_key(|(line, _)| *line);
            lines.extend(located.iter().map(|(line, problem)| format!("{file}:{line}: {problem}")));
        }
        if lines.len() > MAX_PROBLEMS {
            let more = lines.split_off(MAX_PROBLEMS).len();
            lines.push(format!("and {}", count(more, "more problem")));
        }
        if lines.is_empty() { Ok(()) } else { Err(Failure { exit: Exit::Invalid, lines }) }
    }
}
