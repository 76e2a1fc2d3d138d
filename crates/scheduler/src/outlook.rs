//! Whether a gated pod would find a node. No scheduler looks at it until its gate has gone.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slipway_agent::View;
use slipway_api::json::word;
use slipway_api::pb::{self, status::Detail};
use slipway_core::cluster::{Name, Needs, Node, Pod};
use slipway_core::fit::{Board, Probe, Slot};
use slipway_core::schema::Labels;
use slipway_core::spec::Kind;
use slipway_core::taint::Taint;

const LIFETIME: Duration = Duration::from_secs(10);

/// All that `fit` reads of a pod. Its namespace and labels decide which affinity terms apply.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    needs: Arc<Needs>,
    claims: Vec<Name>,
    namespace: Name,
    labels: Arc<Labels>,
}

/// Answers that are kept for a while, since each takes a look at every node.
#[derive(Default)]
pub struct Outlooks(HashMap<Key, (Option<String>, Instant)>);

impl Outlooks {
    pub fn drop_expired(&mut self) {
        self.0.retain(|_, (_, at)| at.elapsed() < LIFETIME);
    }

    pub fn obstacle<'c>(
        &mut self,
        view: &View<'_>,
        board: &LazyCell<Board<'c>, impl FnOnce() -> Board<'c>>,
        pod: &Arc<Pod>,
    ) -> Option<String> {
        let key = Key {
            needs: pod.needs.clone(),
            claims: pod.claims.clone(),
            namespace: pod.namespace.clone(),
            labels: pod.labels.clone(),
        };
        let (found, _) = self.0.entry(key).or_insert_with(|| (obstacle(view, board, pod), Instant::now()));
        found.clone()
    }
}

fn new_node(shape: &pb::NodeShape) -> Slot {
    let taint = |taint: &pb::Taint| {
        Some(Taint::new(taint.key(), taint.value(), word("TaintEffect", taint.effect).parse().ok()?))
    };
    let node = Node {
        labels: shape.labels.clone(),
        taints: shape.taints.iter().filter_map(taint).collect(),
        allocatable: shape.available.iter().collect(),
        ..Node::default()
    };
    Slot::new(Arc::new(node), Arc::default()).named("(new node)")
}

/// Why no node and no group could take the pod, if none could.
fn obstacle(view: &View<'_>, board: &Board<'_>, pod: &Arc<Pod>) -> Option<String> {
    let probe = Probe::new(board, pod);
    if pod.needs.unmodelled.is_some() || board.slots().iter().any(|slot| probe.fits(slot)) {
        return None;
    }
    let mut reasons = Vec::new();
    for group in view.desired.resources(Kind::NodeGroup) {
        let Some(Detail::NodeGroup(status)) = group.status.as_ref().and_then(|status| status.detail.as_ref())
        else {
            continue;
        };
        // Only a summary of what a fleet can launch is published.
        if status.fleet.is_some() {
            return None;
        }
        let mut first_misfit = None;
        for shape in &status.shapes {
            match probe.check(&new_node(shape)) {
                Ok(()) => return None,
                Err(misfit) => first_misfit = first_misfit.or(Some(misfit)),
            }
        }
        reasons.extend(first_misfit.map(|misfit| format!("{}: {misfit}", group.meta().name)));
    }
    let on_a_node = || {
        board
            .slots()
            .iter()
            .find_map(|slot| Some(format!("{}: {}", slot.node.name, probe.check(slot).err()?)))
    };
    let detail = if reasons.is_empty() {
        on_a_node().unwrap_or_else(|| "there are none".into())
    } else {
        slipway_core::text::list(&reasons, 3)
    };
    Some(format!("no node or group could take this pod ({detail})"))
}
