//! A whole object: kind, metadata and spec.

use std::fmt;

use serde_json::{Value as Json, json};

use super::{Kind, Spec};
use crate::document::{Entry, MAX_DEPTH, Node, Value};
use crate::names;
use crate::schema::{Labels, Problem, Reader, record};
use crate::text::quote;

pub const API_VERSION: &str = "slipway.dev/v1";
pub const DEFAULT_CLUSTER: &str = "default";
/// The name of the one Autoscaler that a cluster may have.
pub const AUTOSCALER_NAME: &str = "default";
pub const MAX_OBJECT_BYTES: usize = 64 << 10;
/// Below a file's limit, so that a spec can be printed inside a list and read again.
const MAX_SPEC_DEPTH: usize = MAX_DEPTH - 4;
pub const MAX_OBJECTS_PER_APPLY: usize = 1000;

record! {
    pub struct Metadata {
        /// Unique within the kind and cluster.
        name: String => names::object,
        /// The cluster that it belongs to. Defaults to `--cluster`, then `default`.
        cluster: Option<String> => names::object,
        /// For your own use, and for `slipway get -l`.
        labels: Labels => names::label_value,
        /// For your own use.
        annotations: Labels,
        /// Refuse the change unless the stored object has this version. `0` means that it must not exist.
        resource_version: Option<u32>,
        /// Set by the server: what owns the object, when it is not the API.
        source: Option<String>,
        /// Set by the server: who changed it last.
        updated_by: Option<String>,
        /// Set by the server: when.
        updated_at: Option<String>,
    }
}

/// What identifies an object in the store.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub cluster: String,
    pub kind: Kind,
    pub name: String,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub key: Key,
    pub metadata: Metadata,
    pub spec: Spec,
    /// The spec as it is stored.
    pub json: Json,
}

/// A document that has been read, whether or not it is valid.
pub struct Draft {
    /// Present whenever kind and name could be read. With problems, parts of it are placeholders.
    pub manifest: Option<Manifest>,
    pub problems: Vec<Problem>,
}

impl Draft {
    pub fn read(document: &Node, default_cluster: &str) -> Draft {
        let mut reader = Reader::default();
        let manifest = read(document, default_cluster, &mut reader);
        Draft { manifest, problems: reader.problems }
    }

    pub fn from_parts(kind: Kind, metadata: &Json, spec: Node, default_cluster: &str) -> Draft {
        let mut document =
            Node::from(&json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata}));
        if let Value::Map(entries) = &mut document.value {
            entries.push(Entry { key: "spec".into(), line: 0, node: spec });
        }
        Draft::read(&document, default_cluster)
    }

    pub fn finish(self) -> Result<Manifest, Vec<Problem>> {
        match self.manifest {
            Some(manifest) if self.problems.is_empty() => Ok(manifest),
            _ => Err(self.problems),
        }
    }
}

fn read(document: &Node, default_cluster: &str, at: &mut Reader) -> Option<Manifest> {
    let root = Some(document);
    if document.entries().is_empty() {
        at.problem("expected an object with apiVersion, kind, metadata and spec");
        return None;
    }
    let version: String = at.field(root, "apiVersion", None);
    if version != API_VERSION {
        at.problem_at("apiVersion", format!("{} is not {API_VERSION}", quote(&version)));
    }
    let kind: Kind = at.field(root, "kind", None);
    if !at.sound(&["kind"]) && !at.sound(&["apiVersion"]) && !version.is_empty() {
        // Somebody else's object: listing its fields as unknown would only bury that.
        return None;
    }
    at.fields(root, &["apiVersion", "kind", "metadata", "spec", "status"]);
    let metadata: Metadata = at.field(root, "metadata", None);
    if !at.sound(&["kind"]) {
        return None;
    }
    if kind == Kind::Autoscaler && metadata.name != AUTOSCALER_NAME {
        at.key("metadata", |at| {
            at.problem_at("name", "a cluster has one Autoscaler, and its name is \"default\"")
        });
    }

    let node = document.get("spec");
    let spec = at.key("spec", |at| Spec::read(kind, node, at));
    let json = node.map_or_else(|| json!({}), |node| kind.shape().normalize(node));
    if json!([json, metadata.labels, metadata.annotations]).to_string().len() > MAX_OBJECT_BYTES {
        at.problem_at("spec", format!("the object is larger than {} KiB", MAX_OBJECT_BYTES >> 10));
    }
    if node.is_some_and(|node| node.depth() > MAX_SPEC_DEPTH) {
        at.problem_at("spec", format!("nested more than {MAX_SPEC_DEPTH} levels deep"));
    }
    let cluster = metadata.cluster.clone().unwrap_or_else(|| default_cluster.to_owned());
    if let Spec::Check(check) = &spec
        && check.promoted.as_ref().is_some_and(|from| from.cluster == cluster && from.namespaces.is_empty())
    {
        let message = "this is the Check's own cluster; name another, or the namespaces to promote from";
        at.key("spec", |at| at.key("promoted", |at| at.problem_at("cluster", message)));
    }
    let key = Key { cluster, kind, name: metadata.name.clone() };
    at.key("metadata", |at| at.sound(&["name", "cluster"])).then_some(Manifest { key, metadata, spec, json })
}

/// The objects of a file's document: itself, or the items of a JSON array or of a `kind: List`.
pub fn objects_of(document: &Node) -> &[Node] {
    let is_list = document.text_at(&["kind"]) == Some("List");
    let items = if is_list { document.get("items") } else { None };
    match &items.unwrap_or(document).value {
        Value::List(items) => items,
        _ => std::slice::from_ref(document),
    }
}
