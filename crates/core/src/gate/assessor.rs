//! Judges each kind of pod once per sweep.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::{Assessment, Judge};
use crate::cluster::{Name, Pod};

/// All that an assessment depends on. The index shares these parts between the pods of one controller,
/// so equal addresses are a quick way to find equal pods.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    addresses: [usize; 4],
    namespace: Name,
    containers_digest: Option<Name>,
    can_be_held: bool,
    is_placed: bool,
}

#[non_exhaustive]
pub struct Assessor<'a> {
    pub judge: Judge<'a>,
    known: HashMap<Key, Rc<Assessment>>,
}

impl<'a> Assessor<'a> {
    pub fn new(judge: Judge<'a>) -> Assessor<'a> {
        Assessor { judge, known: HashMap::new() }
    }

    pub fn assess(&mut self, pod: &'a Pod) -> Rc<Assessment> {
        let Some(owner) = &pod.owner else { return Rc::new(self.judge.assess(pod)) };
        let key = Key {
            addresses: [
                Arc::as_ptr(owner).addr(),
                Arc::as_ptr(&pod.labels).addr(),
                Arc::as_ptr(&pod.annotations).addr(),
                Arc::as_ptr(&pod.containers).addr(),
            ],
            namespace: pod.namespace.clone(),
            containers_digest: pod.containers_digest.clone(),
            can_be_held: self.judge.can_hold(pod),
            is_placed: pod.node.is_some(),
        };
        self.known.entry(key).or_insert_with(|| Rc::new(self.judge.assess(pod))).clone()
    }
}
