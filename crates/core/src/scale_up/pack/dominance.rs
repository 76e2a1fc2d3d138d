//! Leaves out the kinds of bin that another of the same group beats, such as its twins in other zones.

use super::{BinKind, Item};

/// The places among `kinds` of those that no other beats, in order. Of equals the first is kept.
pub(super) fn unbeaten(items: &[Item], kinds: &[BinKind]) -> Vec<usize> {
    let beats = |ours: usize, theirs: usize| {
        let (a, b) = (&kinds[ours], &kinds[theirs]);
        a.group == b.group
            && a.space.iter().zip(&b.space).all(|(a, b)| a >= b)
            && a.footprint.iter().zip(&b.footprint).all(|(a, b)| a <= b)
            && items.iter().all(|item| item.allowed[ours] || !item.allowed[theirs])
    };
    let mut by_price: Vec<usize> =
        (0..kinds.len()).filter(|kind| items.iter().any(|item| item.allowed[*kind])).collect();
    by_price.sort_by(|a, b| kinds[*a].price.total_cmp(&kinds[*b].price));
    let mut kept: Vec<usize> = Vec::new();
    for kind in by_price {
        if !kept.iter().rev().any(|cheaper| beats(*cheaper, kind)) {
            kept.push(kind);
        }
    }
    kept.sort_unstable();
    kept
}
