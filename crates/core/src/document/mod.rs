//! YAML and JSON as a tree that remembers line numbers and keeps each scalar as it was typed.

mod yaml;

pub use yaml::{
    MAX_DEPTH, MAX_FILE_BYTES, MAX_MANIFEST_BYTES, MAX_NODES, SyntaxError, parse, parse_manifests, parse_str,
};

use serde_json::Value as Json;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Counted from 1; 0 when the node did not come from a file.
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Scalar {
        text: String,
        quoted: bool,
    },
    List(Vec<Node>),
    /// In file order, duplicate keys included, so that they can be reported with their path.
    Map(Vec<Entry>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, quoted: false }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    /// How many lists and maps lie within one another.
    pub fn depth(&self) -> usize {
        let children = self.items().iter().chain(self.entries().iter().map(|entry| &entry.node));
        children.map(Node::depth).max().unwrap_or(0) + usize::from(self.text().is_none())
    }

    /// The value of `key`, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.node).filter(|n| !n.is_null())
    }

    /// Hands every scalar's text to `edit`.
    pub(crate) fn edit_texts(&mut self, edit: &mut impl FnMut(&mut String)) {
        match &mut self.value {
            Value::Scalar { text, .. } => edit(text),
            Value::List(items) => {
                for item in items {
                    item.edit_texts(edit);
                }
            }
            Value::Map(entries) => {
                for entry in entries {
                    entry.node.edit_texts(edit);
                }
            }
        }
    }

    /// The node under a chain of keys.
    pub fn at(&self, keys: &[&str]) -> Option<&Node> {
        keys.iter().try_fold(self, |node, key| node.get(key))
    }

    pub fn text_at(&self, keys: &[&str]) -> Option<&str> {
        self.at(keys)?.text()
    }

    /// The line of the field at `path`, or of its nearest parent when the field is missing.
    pub fn line_of(&self, path: &str) -> usize {
        let (mut node, mut line, mut walked) = (self, self.line, String::new());
        loop {
            // From the back, so that a duplicate key is reported where it is repeated.
            let keys = node.entries().iter().rev().map(|e| (key_path(&walked, &e.key), e.line, &e.node));
            let items = node.items().iter().enumerate().map(|(i, n)| (item_path(&walked, i), n.line, n));
            match keys.chain(items).find(|(step, ..)| is_within(path, step)) {
                Some(next) => (walked, line, node) = next,
                None => return line,
            }
        }
    }
}

impl From<&Json> for Node {
    fn from(json: &Json) -> Self {
        let value = match json {
            Json::String(text) => Value::Scalar { text: text.clone(), quoted: true },
            Json::Array(items) => Value::List(items.iter().map(Node::from).collect()),
            Json::Object(fields) => Value::Map(
                fields.iter().map(|(key, v)| Entry { key: key.clone(), line: 0, node: v.into() }).collect(),
            ),
            other => Value::Scalar { text: other.to_string(), quoted: false },
        };
        Node { line: 0, value }
    }
}

pub fn key_path(parent: &str, key: &str) -> String {
    let simple = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    match (simple, parent.is_empty()) {
        (true, true) => key.to_owned(),
        (true, false) => format!("{parent}.{key}"),
        (false, _) => format!("{parent}[{}]", crate::text::quote(key)),
    }
}

pub fn item_path(parent: &str, index: usize) -> String {
    format!("{parent}[{index}]")
}

/// Whether `path` is `parent` or lies below it.
pub fn is_within(path: &str, parent: &str) -> bool {
    parent.is_empty()
        || path.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}
