//! Which nodes have a canary, and why the others have none.

use std::collections::HashMap;
use std::sync::Arc;

use super::{is_canary_pod, needs};
use crate::cluster::{Cluster, Name, Node, Phase, Pod};
use crate::fit::{Board, Probe, admits};
use crate::fleet::taints::is_departing;
use crate::spec::CanarySpec;

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// Its pod runs, and can be probed.
    Covered(Arc<Pod>),
    /// The canary belongs there and is not running. That is no failure of the node.
    Missing(String),
    /// The spec selects the node, and a taint keeps the canary off it.
    Repelled(String),
    /// The node is on its way out, or the spec does not select it.
    Irrelevant,
}

pub fn places(name: &str, spec: &CanarySpec, cluster: &Cluster) -> Vec<(Arc<Node>, Place)> {
    let wanted = Arc::new(Pod { needs: Arc::new(needs(spec)), ..Pod::default() });
    let mut pods: HashMap<&Name, &Arc<Pod>> = HashMap::new();
    for pod in
        cluster.pods.values().filter(|pod| is_canary_pod(pod, name, spec) && pod.phase != Phase::Finished)
    {
        if let Some(node) = &pod.node
            && pods.get(node).is_none_or(|other| other.deleted.is_some())
        {
            pods.insert(node, pod);
        }
    }
    // Built only when some node lacks its pod.
    let board = std::cell::LazyCell::new(|| Board::new(cluster));
    let place = |node: &Node| match (admits(&wanted.needs, node), pods.get(&node.name)) {
        _ if is_departing(node) => Place::Irrelevant,
        (_, Some(pod)) if pod.deleted.is_some() => Place::Missing("its pod is being replaced".into()),
        (Ok(()) | Err(crate::fit::Misfit::Taint(_)), Some(pod))
            if pod.phase == Phase::Running && pod.ip.is_some() =>
        {
            Place::Covered((*pod).clone())
        }
        (Ok(()), Some(_)) => Place::Missing("its pod is starting".into()),
        (Ok(()), None) => {
            let misfit = board
                .find(&node.name)
                .and_then(|slot| Probe::new(&board, &wanted).check(&board.slots()[slot]).err());
            Place::Missing(
                misfit.map_or_else(|| "its pod has not been placed".into(), |misfit| misfit.to_string()),
            )
        }
        (Err(misfit @ crate::fit::Misfit::Taint(_)), _) => Place::Repelled(misfit.to_string()),
        (Err(_), _) => Place::Irrelevant,
    };
    cluster.sorted_nodes().into_iter().map(|node| (node.clone(), place(node))).collect()
}
