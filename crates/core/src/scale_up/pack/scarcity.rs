//! Turns to larger bins when a limit on their number would leave items out.

use super::{Bin, BinKind, Item, Quota, pack, price, score};
use crate::spec::Expander;

/// What is added to each bin's price in turn, as multiples of the dearest that was first chosen.
const FEES: [f64; 3] = [0.25, 4.0, 1000.0];

/// Like [`pack`], for kinds of many sizes that share their limits.
pub fn pack_within_limits(
    items: &[Item],
    kinds: &[BinKind],
    quota: &Quota,
    expanders: &[Expander],
) -> Vec<Bin> {
    let mut best = pack(items, kinds, quota, expanders);
    let wanted: u32 = items.iter().filter(|item| item.allowed.contains(&true)).map(|item| item.count).sum();
    let dearest = best.iter().map(|bin| price(&kinds[bin.kind])).fold(0.0, f64::max);
    for fee in FEES {
        if score(&best, kinds).housed == wanted || !uses_up_a_count(&best, kinds, quota) {
            break;
        }
        let with_fee = |kind: &BinKind| BinKind { price: kind.price + fee * dearest, ..kind.clone() };
        let fewer = pack(items, &Vec::from_iter(kinds.iter().map(with_fee)), quota, expanders);
        if score(&fewer, kinds) > score(&best, kinds) {
            best = fewer;
        }
    }
    best
}

fn uses_up_a_count(bins: &[Bin], kinds: &[BinKind], quota: &Quota) -> bool {
    let mut left = quota.clone();
    for bin in bins {
        left.spend(kinds[bin.kind].group, kinds[bin.kind].footprint, bin.copies);
    }
    bins.iter().any(|bin| left.nodes == 0 || left.by_group[kinds[bin.kind].group] == 0)
}
