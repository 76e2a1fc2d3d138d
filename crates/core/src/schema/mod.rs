//! Reads a [`Node`] into typed values and collects every problem on the way.
//!
//! Serde would stop at the first error. A scalar is read as its field's type,
//! so `1.10` stays a label value and `"2"` is a number where one is wanted.

mod advice;
mod collections;
mod embedded;
mod macros;
mod pattern;
mod scalars;
mod shape;

pub(crate) use advice::slip_of;
pub use collections::{Given, Labels};
pub use embedded::{PodTemplate, infer_json};
pub(crate) use macros::{choice, record};
pub use pattern::Pattern;
pub use scalars::{above_zero, between, fraction};
pub use shape::{FieldShape, Shape};

use std::collections::HashSet;
use std::fmt;

use crate::document::{Entry, Node, Value, is_within, item_path, key_path};
use crate::names::Verdict;

/// Past this many, a file is probably not meant for Slipway at all.
pub const MAX_PROBLEMS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub path: String,
    pub message: String,
}

impl Problem {
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Problem { path: path.into(), message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.as_str() {
            "" => f.write_str(&self.message),
            path => write!(f, "{path}: {}", self.message),
        }
    }
}

/// All problems on one line.
pub fn describe(problems: &[Problem]) -> String {
    problems.iter().map(Problem::to_string).collect::<Vec<_>>().join("; ")
}

/// A type that can stand in a spec.
pub trait Field: Sized {
    /// What a field's rule is applied to: the value itself, or each one inside a collection.
    type Leaf;

    fn shape() -> Shape;

    /// Always returns a value, so that reading can go on. After a problem it is a placeholder.
    fn read(node: Option<&Node>, at: &mut Reader) -> Self;

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&Self::Leaf) -> Verdict);
}

/// The position in a document, and the problems found so far.
#[derive(Default)]
pub struct Reader {
    path: String,
    pub problems: Vec<Problem>,
}

impl Reader {
    /// Reads a whole value, or says all that is wrong with it.
    pub fn read<T: Field>(node: Option<&Node>) -> Result<T, Vec<Problem>> {
        let mut reader = Reader::default();
        let value = T::read(node, &mut reader);
        if reader.problems.is_empty() { Ok(value) } else { Err(reader.problems) }
    }

    fn within<T>(&mut self, path: String, read: impl FnOnce(&mut Self) -> T) -> T {
        let parent = std::mem::replace(&mut self.path, path);
        let value = read(self);
        self.path = parent;
        value
    }

    pub fn key<T>(&mut self, key: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        self.within(key_path(&self.path, key), read)
    }

    pub fn item<T>(&mut self, index: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        self.within(item_path(&self.path, index), read)
    }

    /// Records a problem here, unless one is known here or above: it would be about a placeholder.
    pub fn problem(&mut self, message: impl Into<String>) {
        let known =
            |p: &Problem| p.path == self.path || (!p.path.is_empty() && is_within(&self.path, &p.path));
        if self.problems.len() < MAX_PROBLEMS && !self.problems.iter().any(known) {
            self.problems.push(Problem::new(self.path.clone(), message));
        }
    }

    pub fn problem_at(&mut self, key: &str, message: impl Into<String>) {
        self.key(key, |at| at.problem(message));
    }

    pub fn verdict(&mut self, verdict: Verdict) {
        if let Err(message) = verdict {
            self.problem(message);
        }
    }

    /// Whether these fields were read without a problem, so that they may be compared.
    pub fn sound(&self, keys: &[&str]) -> bool {
        keys.iter()
            .map(|key| key_path(&self.path, key))
            .all(|path| !self.problems.iter().any(|p| is_within(&p.path, &path)))
    }

    /// The entries of a map, with duplicate keys reported.
    pub fn entries<'n>(&mut self, node: Option<&'n Node>) -> &'n [Entry] {
        let Some(node) = node else { return &[] };
        if !matches!(node.value, Value::Map(_)) {
            self.problem(format!("expected a map of keys and values, found {}", found(node)));
        }
        let mut seen = HashSet::new();
        for entry in node.entries() {
            if !seen.insert(entry.key.as_str()) {
                self.problem_at(&entry.key, "this key is given more than once");
            }
        }
        node.entries()
    }

    /// Checks that `node` is a map with no keys but `known`.
    pub fn fields(&mut self, node: Option<&Node>, known: &[&str]) {
        self.fields_of(node, known, || Shape::Record(Vec::new()));
    }

    /// The same for a record, whose shape can tell where a stray field belongs.
    pub(crate) fn fields_of(&mut self, node: Option<&Node>, known: &[&str], shape: fn() -> Shape) {
        for entry in self.entries(node).iter().filter(|entry| !known.contains(&entry.key.as_str())) {
            if self.problems.len() >= MAX_PROBLEMS {
                break;
            }
            self.problem_at(&entry.key, advice::on_unknown_field(&entry.key, known, shape().fields()));
        }
    }

    /// Reads one field of a record. `default` is YAML, as the reference shows it.
    pub fn field<T: Field>(&mut self, parent: Option<&Node>, key: &str, default: Option<&str>) -> T {
        let given = parent.and_then(|parent| parent.get(key));
        let fallback = match given {
            Some(_) => None,
            None => default.and_then(|yaml| crate::document::parse_str(yaml).ok()?.pop()),
        };
        self.key(key, |at| T::read(given.or(fallback.as_ref()), at))
    }
}

fn found(node: &Node) -> String {
    match &node.value {
        Value::Scalar { text, .. } => crate::text::quote(text),
        Value::List(_) => "a list".into(),
        Value::Map(_) => "a map".into(),
    }
}

/// `min_size` as `minSize`.
pub fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |mut out, word| {
        let mut letters = word.chars();
        out.extend(letters.next().map(|c| c.to_ascii_uppercase()).into_iter().chain(letters));
        out
    })
}
