//! A board goes back to a checkpoint whole.

use std::sync::Arc;

use slipway_core::cluster::{Needs, Node};
use slipway_core::fit::{Board, Probe};

use crate::world::{World, needs, one_per_node};

#[test]
fn a_rollback_undoes_every_kind_of_change_even_one_committed_inside_it() {
    let mut world = World::default();
    world.group("main", 4, 16, "");
    let first = world.launch("main", "a");
    world.launch("main", "a");
    let lonely = Needs { anti_affinity: one_per_node("web"), ..needs(1000, 64) };
    world.pods("web", 1, lonely.clone(), Some(&first));
    world.pods("web", 1, lonely, None);
    let pod = |is_waiting| world.cluster.pods.values().find(|pod| pod.is_waiting() == is_waiting).unwrap();
    let (running, waiting) = (pod(false), pod(true));
    let state = |board: &Board<'_>| {
        let probe = Probe::new(board, waiting);
        Vec::from_iter(board.slots().iter().map(|slot| (slot.free.cpu, probe.fits(slot))))
    };

    let mut board = Board::new(&world.cluster);
    let outer = board.checkpoint();
    board.remove(running, 0);
    let inner = board.checkpoint();
    let added = board.add(board.slots()[0].named("added"));
    board.place(running, added);
    board.replace_node(1, Arc::new(Node { cordoned: true, ..(*board.slots()[1].node).clone() }));
    board.commit(inner);
    assert_eq!(state(&board), [(4000, true), (4000, false), (3000, false)]);

    board.rollback(outer);
    assert_eq!(state(&board), [(3000, false), (4000, true)]);
    assert_eq!(board.find("added"), None);
}
