//! Orders the writes to pods, so that a namespace in which they hang holds up no other.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use slipway_core::cluster::{Name, Pod};

const MAX_PER_NAMESPACE: usize = 32;
const MAX_IN_ALL: usize = 128;

struct Lane<W> {
    waiting: VecDeque<(Arc<Pod>, W)>,
    /// By UID.
    in_flight: HashSet<Name>,
}

pub struct WriteQueue<W> {
    /// By namespace.
    lanes: BTreeMap<Name, Lane<W>>,
    in_flight: usize,
}

impl<W> Default for WriteQueue<W> {
    fn default() -> Self {
        WriteQueue { lanes: BTreeMap::new(), in_flight: 0 }
    }
}

impl<W> WriteQueue<W> {
    /// Takes these in place of all that wait, the most urgent first.
    pub fn replace(&mut self, writes: impl IntoIterator<Item = (Arc<Pod>, W)>) {
        self.lanes.retain(|_, lane| !lane.in_flight.is_empty());
        for lane in self.lanes.values_mut() {
            lane.waiting.clear();
        }
        for (pod, write) in writes {
            let new = || Lane { waiting: VecDeque::new(), in_flight: HashSet::new() };
            self.lanes.entry(pod.namespace.clone()).or_insert_with(new).waiting.push_back((pod, write));
        }
    }

    pub fn is_in_flight(&self, pod: &Pod) -> bool {
        self.lanes.get(&pod.namespace).is_some_and(|lane| lane.in_flight.contains(&pod.uid))
    }

    /// The next write of the namespace that has the fewest under way.
    pub fn begin_next(&mut self) -> Option<(Arc<Pod>, W)> {
        if self.in_flight >= MAX_IN_ALL {
            return None;
        }
        let lanes = self.lanes.values_mut();
        let open = lanes.filter(|lane| !lane.waiting.is_empty() && lane.in_flight.len() < MAX_PER_NAMESPACE);
        let lane = open.min_by_key(|lane| lane.in_flight.len())?;
        let (pod, write) = lane.waiting.pop_front()?;
        self.in_flight += usize::from(lane.in_flight.insert(pod.uid.clone()));
        Some((pod, write))
    }

    pub fn finish(&mut self, pod: &Pod) {
        if let Some(lane) = self.lanes.get_mut(&pod.namespace) {
            self.in_flight -= usize::from(lane.in_flight.remove(&pod.uid));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn writes(namespace: &str, count: usize) -> impl Iterator<Item = (Arc<Pod>, ())> {
        (0..count).map(move |n| {
            let uid = format!("{namespace}-{n}").into();
            (Arc::new(Pod { namespace: namespace.into(), uid, ..Pod::default() }), ())
        })
    }

    #[test]
    fn writes_that_hang_in_one_namespace_leave_room_for_the_others() {
        let mut queue = WriteQueue::default();
        queue.replace(writes("hangs", 500));
        let hanging: Vec<_> = std::iter::from_fn(|| queue.begin_next()).collect();
        assert_eq!(hanging.len(), MAX_PER_NAMESPACE);

        queue.replace(writes("hangs", 500).skip(MAX_PER_NAMESPACE).chain(writes("shop", 1)));
        assert_eq!(&*queue.begin_next().unwrap().0.namespace, "shop");
        assert!(queue.begin_next().is_none());

        assert!(queue.is_in_flight(&hanging[0].0));
        queue.finish(&hanging[0].0);
        assert!(!queue.is_in_flight(&hanging[0].0) && queue.begin_next().is_some());
    }
}
