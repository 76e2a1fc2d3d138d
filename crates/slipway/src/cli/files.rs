//! Reads the files of `-f`, and reports their problems by file and line.

use std::io::Read;
use std::path::{Path, PathBuf};

use slipway_core::document::{self, MAX_MANIFEST_BYTES, Node, SyntaxError};
use slipway_core::schema::{MAX_PROBLEMS, Problem};
use slipway_core::spec::{DEFAULT_CLUSTER, Draft, MAX_OBJECTS_PER_APPLY, objects_of, relate};
use slipway_core::text::count;

use crate::args::Files;
use crate::failure::{Exit, Failure, Result};

/// A folder stands for the YAML and JSON files directly in it, in name order.
fn expand(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let is_wanted = |file: &PathBuf| {
        let extension =
            file.extension().and_then(|extension| extension.to_str()).unwrap_or_default().to_lowercase();
        !file.is_dir()
            && matches!(extension.as_str(), "yaml" | "yml" | "json")
            && !file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    let mut files =
        std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(is_wanted);
    files.sort();
    Ok(files)
}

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
    let (mut documents, mut errors) = (Vec::new(), Vec::new());
    for given in &files.files {
        for path in expand(given).unwrap_or_else(|_| vec![given.clone()]) {
            let name = if path == Path::new("-") { "<stdin>".to_owned() } else { path.display().to_string() };
            match read(&path).map(|bytes| parse(&bytes)) {
                Ok(Ok(found)) => documents.extend(found.into_iter().map(|document| (name.clone(), document))),
                Ok(Err(error)) => errors.push(format!("{name}:{}: {error}", error.line)),
                Err(error) => errors.push(format!("cannot read {name}: {error}")),
            }
        }
    }
    (documents, errors)
}

pub struct Input {
    pub drafts: Vec<Draft>,
    /// The file and the node of each draft.
    origins: Vec<(String, Node)>,
    errors: Vec<String>,
}

impl Input {
    pub fn read(files: &Files, cluster: Option<&str>) -> Result<Input> {
        let (documents, errors) = documents(files);
        let total: usize = documents.iter().map(|(_, document)| objects_of(document).len()).sum();
        if total > MAX_OBJECTS_PER_APPLY {
            return Err(Failure::new(
                Exit::Invalid,
                format!(
                    "{total} objects are more than the {MAX_OBJECTS_PER_APPLY} of one apply; split the input"
                ),
            ));
        }
        if documents.is_empty() && errors.is_empty() {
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
            if let Some((given, named)) = cluster
                .zip(draft.manifest.as_ref().map(|manifest| &manifest.key.cluster))
                .filter(|(given, named)| given != named)
            {
                draft.problems.push(Problem::new(
                    "metadata.cluster",
                    format!("says {named}, but --cluster says {given}"),
                ));
            }
        }
        relate(&mut drafts, None);
        Ok(Input { drafts, origins, errors })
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
