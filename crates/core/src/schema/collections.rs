//! Optional values, lists and maps.

use std::collections::BTreeMap;

use super::{Field, Reader, Shape, found};
use crate::document::{Node, Value};
use crate::names::{self, Verdict};

const MAX_ITEMS: usize = 1000;

/// A map whose keys are Kubernetes qualified names.
pub type Labels = BTreeMap<String, String>;

impl<T: Field> Field for Option<T> {
    type Leaf = T::Leaf;

    fn shape() -> Shape {
        Shape::Optional(Box::new(T::shape()))
    }

    fn read(node: Option<&Node>, at: &mut Reader) -> Self {
        node.map(|node| T::read(Some(node), at))
    }

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&T::Leaf) -> Verdict) {
        if let Some(value) = self {
            value.audit(at, rule);
        }
    }
}

/// A collection with a default, for which "empty" and "left out" therefore differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Given<T>(pub T);

impl<T: Field> Field for Given<T> {
    type Leaf = T::Leaf;

    fn shape() -> Shape {
        Shape::Given(Box::new(T::shape()))
    }

    fn read(node: Option<&Node>, at: &mut Reader) -> Self {
        Given(T::read(node, at))
    }

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&T::Leaf) -> Verdict) {
        self.0.audit(at, rule);
    }
}

fn within_limit<'a, T>(items: &'a [T], at: &mut Reader) -> &'a [T] {
    if items.len() <= MAX_ITEMS {
        return items;
    }
    at.problem(format!("has {} entries; the limit is {MAX_ITEMS}", items.len()));
    &[]
}

impl<T: Field> Field for Vec<T> {
    type Leaf = T::Leaf;

    fn shape() -> Shape {
        Shape::List(Box::new(T::shape()))
    }

    fn read(node: Option<&Node>, at: &mut Reader) -> Self {
        let Some(node) = node else { return Vec::new() };
        if !matches!(node.value, Value::List(_)) {
            at.problem(format!("expected a list, found {}", found(node)));
        }
        let items = within_limit(node.items(), at).iter().enumerate();
        items.map(|(index, item)| at.item(index, |at| T::read(Some(item), at))).collect()
    }

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&T::Leaf) -> Verdict) {
        for (index, item) in self.iter().enumerate() {
            at.item(index, |at| item.audit(at, rule));
        }
    }
}

impl<T: Field> Field for BTreeMap<String, T> {
    type Leaf = T::Leaf;

    fn shape() -> Shape {
        Shape::Map(Box::new(T::shape()))
    }

    fn read(node: Option<&Node>, at: &mut Reader) -> Self {
        let entries = at.entries(node);
        let read = |entry: &crate::document::Entry, at: &mut Reader| {
            at.verdict(names::label_key(&entry.key));
            T::read(Some(&entry.node), at)
        };
        within_limit(entries, at).iter().map(|e| (e.key.clone(), at.key(&e.key, |at| read(e, at)))).collect()
    }

    fn audit(&self, at: &mut Reader, rule: &dyn Fn(&T::Leaf) -> Verdict) {
        for (key, value) in self {
            at.key(key, |at| value.audit(at, rule));
        }
    }
}
