//! Builds [`Node`] trees from parser events, within fixed limits.

use std::collections::{HashMap, HashSet};

use granit_parser::{Event, Parser, ScalarStyle};

use super::{Entry, Node, Value};

pub const MAX_FILE_BYTES: usize = 2 << 20;
pub const MAX_DEPTH: usize = 32;
/// Values in one file, counting each alias as a full copy.
pub const MAX_NODES: usize = 200_000;
pub const MAX_MANIFEST_BYTES: usize = 16 << 20;
/// The anchor id that the parser gives to a node without an anchor.
const NO_ANCHOR: usize = 0;

#[derive(Clone, Copy)]
struct Limits {
    file_bytes: usize,
    depth: usize,
    nodes: usize,
}

const FOR_SPECS: Limits = Limits { file_bytes: MAX_FILE_BYTES, depth: MAX_DEPTH, nodes: MAX_NODES };
/// A rendered chart may hold CustomResourceDefinitions, which are long and deep.
const FOR_MANIFESTS: Limits = Limits { file_bytes: MAX_MANIFEST_BYTES, depth: 100, nodes: 1_000_000 };

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

fn refuse<T>(line: usize, message: impl Into<String>) -> Result<T, SyntaxError> {
    Err(SyntaxError { line, message: message.into() })
}

/// Reads every non-empty document of a file in UTF-8, or in UTF-16 with a byte order mark.
pub fn parse(bytes: &[u8]) -> Result<Vec<Node>, SyntaxError> {
    decode(bytes, FOR_SPECS)
}

/// The same for Kubernetes objects, within wider limits.
pub fn parse_manifests(bytes: &[u8]) -> Result<Vec<Node>, SyntaxError> {
    decode(bytes, FOR_MANIFESTS)
}

fn decode(bytes: &[u8], limits: Limits) -> Result<Vec<Node>, SyntaxError> {
    if bytes.len() > limits.file_bytes {
        return refuse(1, format!("the file is larger than {} MiB; split it", limits.file_bytes >> 20));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or(0);
        return refuse(line + 1, "this line is not valid UTF-8; save the file as UTF-8");
    }
    build(&text, limits)
}

pub fn parse_str(text: &str) -> Result<Vec<Node>, SyntaxError> {
    build(text, FOR_SPECS)
}

fn build(text: &str, limits: Limits) -> Result<Vec<Node>, SyntaxError> {
    // YAML parsers take NUL for the end of input, which would drop the rest unseen.
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        return refuse(line + 1, "this line holds a NUL byte; save the file as UTF-8");
    }
    let mut builder = Builder {
        limits,
        documents: Vec::new(),
        open: Vec::new(),
        anchors: HashMap::new(),
        spent: Size::default(),
    };
    let mut parser = Parser::new_from_str(text);
    while let Some(next) = parser.next_event() {
        let (event, span) =
            next.or_else(|e| refuse(e.marker().line(), format!("invalid YAML: {}", e.info())))?;
        let line = span.start.line();
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                let implied = plain && span.is_empty();
                let quoted = !plain || tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let text = if implied { String::new() } else { value.into_owned() };
                let size = Size { nodes: 1, bytes: text.len(), depth: 0 };
                builder.spend(size, line)?;
                builder.attach(Node { line, value: Value::Scalar { text, quoted } }, size, anchor_id)?;
            }
            Event::SequenceStart { anchor_id, .. } => builder.open(line, anchor_id, CollectionKind::List)?,
            Event::MappingStart { anchor_id, .. } => builder.open(line, anchor_id, CollectionKind::Map)?,
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => builder.close()?,
            Event::Alias { anchor_id, .. } => builder.alias(anchor_id, line)?,
            _ => {}
        }
    }
    Ok(builder.documents)
}

#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

enum CollectionKind {
    List,
    Map,
}

/// A list or map whose end has not been read yet.
struct Collection {
    line: usize,
    anchor: usize,
    kind: CollectionKind,
    children: Vec<Node>,
    size: Size,
}

struct Builder {
    limits: Limits,
    documents: Vec<Node>,
    open: Vec<Collection>,
    anchors: HashMap<usize, (Node, Size)>,
    spent: Size,
}

impl Builder {
    fn spend(&mut self, size: Size, line: usize) -> Result<(), SyntaxError> {
        self.spent.nodes += size.nodes;
        self.spent.bytes += size.bytes;
        let Limits { file_bytes, depth, nodes } = self.limits;
        if self.open.len() + size.depth > depth {
            return refuse(line, format!("nested more than {depth} levels deep"));
        }
        let expanded_bytes = 4 * file_bytes;
        if self.spent.nodes > nodes || self.spent.bytes > expanded_bytes {
            let mib = expanded_bytes >> 20;
            return refuse(line, format!("the file expands to more than {nodes} values or {mib} MiB"));
        }
        Ok(())
    }

    fn open(&mut self, line: usize, anchor: usize, kind: CollectionKind) -> Result<(), SyntaxError> {
        let size = Size { nodes: 1, bytes: 0, depth: 1 };
        self.spend(size, line)?;
        self.open.push(Collection { line, anchor, kind, children: Vec::new(), size });
        Ok(())
    }

    fn close(&mut self) -> Result<(), SyntaxError> {
        let Some(Collection { line, anchor, kind, children, size }) = self.open.pop() else {
            return Ok(());
        };
        let value = match kind {
            CollectionKind::List => Value::List(children),
            CollectionKind::Map => Value::Map(entries(children)?),
        };
        self.attach(Node { line, value }, size, anchor)
    }

    fn alias(&mut self, anchor: usize, line: usize) -> Result<(), SyntaxError> {
        let Some((node, size)) = self.anchors.get(&anchor).cloned() else {
            return refuse(line, "an alias may not refer to a value that contains it");
        };
        self.spend(size, line)?;
        self.attach(node, size, NO_ANCHOR)
    }

    fn attach(&mut self, node: Node, size: Size, anchor: usize) -> Result<(), SyntaxError> {
        if anchor != NO_ANCHOR {
            self.anchors.insert(anchor, (node.clone(), size));
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.size.nodes += size.nodes;
                parent.size.bytes += size.bytes;
                parent.size.depth = parent.size.depth.max(size.depth + 1);
                parent.children.push(node);
            }
            None if node.is_null() => {}
            None => self.documents.push(node),
        }
        Ok(())
    }
}

/// Pairs keys with values and resolves `<<`: a map's own keys win, then the earlier merge.
fn entries(children: Vec<Node>) -> Result<Vec<Entry>, SyntaxError> {
    let (mut own, mut merged) = (Vec::new(), Vec::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(node)) = (children.next(), children.next()) {
        match key.value {
            Value::Scalar { text, quoted: false } if text == "<<" => {
                let sources = if let Value::List(items) = node.value { items } else { vec![node] };
                for source in sources {
                    let Value::Map(entries) = source.value else {
                        return refuse(key.line, "<< takes a map or a list of maps");
                    };
                    merged.extend(entries);
                }
            }
            Value::Scalar { text, .. } => own.push(Entry { key: text, line: key.line, node }),
            _ => return refuse(key.line, "a key must be text; quote a value that starts with { or ["),
        }
    }
    if !merged.is_empty() {
        let mut seen: HashSet<String> = own.iter().map(|entry| entry.key.clone()).collect();
        own.extend(merged.into_iter().filter(|entry| seen.insert(entry.key.clone())));
    }
    Ok(own)
}
