//! The agent's copy of the cluster, which its watches keep a little behind.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slipway_core::cluster::{Cluster, Name, Table};
use slipway_core::time::{Timestamp, after};

use crate::agenda::earliest;
use crate::fault::{Outage, Watch};
use crate::world::env::Env;
use crate::world::kube::api::Change;

const LATENCY: Duration = Duration::from_millis(5);
/// The agent takes a watch that has been silent for this long to be stale.
pub const STALE_AFTER: Duration = Duration::from_secs(35);

pub struct Index {
    pub cluster: Cluster,
    /// The changes on their way through each watch, with when they arrive.
    queues: BTreeMap<Watch, VecDeque<(Timestamp, Change)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    None,
    Some,
    /// The scheduler has refused a pod.
    NewDemand,
}

fn put<T>(table: &mut Table<T>, key: &Name, object: Option<Arc<T>>) {
    match object {
        Some(object) => table.insert(key.clone(), object),
        None => table.remove(key),
    };
}

impl Index {
    pub fn new(cluster: Cluster) -> Index {
        Index { cluster, queues: BTreeMap::new() }
    }

    pub fn send(&mut self, change: Change, env: &mut Env) {
        let watch = match change {
            Change::Pod { .. } => Watch::Pods,
            Change::Node { .. } => Watch::Nodes,
            Change::Controller { .. } | Change::Budget { .. } => Watch::Owners,
        };
        let mut arrival = after(env.now, LATENCY);
        if env.has(&Outage::WatchLags(watch)) {
            arrival = env.in_seconds(2..=15);
        }
        self.queues.entry(watch).or_default().push_back((arrival, change));
    }

    pub fn next_due(&self, env: &Env) -> Option<Timestamp> {
        let open = self.queues.iter().filter(|(watch, _)| !env.has(&Outage::WatchIsSilent(**watch)));
        earliest(open.map(|(_, queue)| queue.front().map(|(arrival, _)| *arrival)))
    }

    pub fn receive(&mut self, env: &Env) -> News {
        let mut news = News::None;
        for (watch, queue) in &mut self.queues {
            if env.has(&Outage::WatchIsSilent(*watch)) {
                continue;
            }
            while let Some((_, change)) = queue.pop_front_if(|(arrival, _)| *arrival <= env.now) {
                news = news.max(apply(&mut self.cluster, change));
            }
        }
        news
    }
}

fn apply(cluster: &mut Cluster, change: Change) -> News {
    match change {
        Change::Pod { old, new } => {
            let was_refused = old.as_ref().is_some_and(|pod| pod.unschedulable);
            let is_refused = new.as_ref().is_some_and(|pod| pod.unschedulable);
            if let Some(pod) = old.or(new.clone()) {
                put(&mut cluster.pods, &pod.uid, new);
            }
            if is_refused && !was_refused {
                return News::NewDemand;
            }
        }
        Change::Node { old, new } => {
            if let Some(node) = old.or(new.clone()) {
                put(&mut cluster.nodes, &node.name, new);
            }
        }
        Change::Controller { uid, new } => put(&mut cluster.controllers, &uid, new),
        Change::Budget { key, new } => put(&mut cluster.budgets, &key, new),
    }
    News::Some
}
