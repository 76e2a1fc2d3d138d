//! A pass that keeps taking the bin which lowers the [`Bound`] of what is left most for its price.
//!
//! Among many kinds of bin the bound picks out the few that are worth filling, so the work hardly grows
//! with their number. It knows only CPU and memory, so it is not for items that need anything rarer.

use super::{Bin, BinKind, Item, Quota, cost, price};
use crate::scale_up::bound::{Amounts, Bound};

/// So many kinds are filled for each bin that is taken, and only one after this many item evaluations.
const TRIES: usize = 8;
const HURRY_AT: usize = 12_000_000;
/// At this many it gives up.
const WORK_LIMIT: usize = 4 * HURRY_AT;
/// A filling is repeated while it stays this close to what it was worth at first.
const TOLERANCE: f64 = 0.998;
/// One for each pass.
const STYLES: [Style; 3] = [
    Style { skew: 2.0, small_share: 0.2 },
    Style { skew: 2.0, small_share: 0.4 },
    Style { skew: 3.0, small_share: 0.0 },
];
/// No further pass follows one that costs at most this many times the bound.
const NEAR_ENOUGH: f64 = 1.01;
/// Where the count of pods stands among the dimensions.
const PODS: usize = 2;

#[derive(Clone, Copy, Default)]
struct Style {
    /// How much an uneven use of CPU and memory counts against an item.
    skew: f64,
    /// The share of a bin's usual number of items that is first taken from the smallest. Were those all saved
    /// for the end, the largest bins would run out of pods before they were full.
    small_share: f64,
}

#[derive(Clone)]
struct Pass<'a> {
    items: &'a [Item],
    kinds: &'a [BinKind],
    bound: &'a Bound,
    style: Style,
    left: Vec<u32>,
    /// The items of which some are left, the dearest first.
    open: Vec<usize>,
    /// The sum of what is left, by dimension.
    demand: Vec<i64>,
    quota: Quota,
    work: usize,
}

/// A way to end a pass early: its first `kept` bins, and one `last` bin for all that they leave.
struct Shortcut {
    total_price: f64,
    kept: usize,
    last: Bin,
}

fn amounts(size: &[i64]) -> Amounts {
    [size[0] as f64, size[1] as f64]
}

/// Houses `counts` of each item, or returns `None`.
pub(super) fn pack(items: &[Item], counts: Vec<u32>, kinds: &[BinKind], quota: Quota) -> Option<Vec<Bin>> {
    let mut open: Vec<usize> = (0..items.len()).filter(|item| counts[*item] > 0).collect();
    let is_of_use = |index: usize| {
        quota.allows(kinds[index].group, kinds[index].footprint) > 0
            && open.iter().any(|item| items[*item].allowed[index])
    };
    let usable = (0..kinds.len()).filter(|index| is_of_use(*index)).map(|index| &kinds[index]);
    let bound = Bound::new(usable.map(|kind| (amounts(&kind.space), price(kind))));
    let worth = |item: &usize| bound.of(amounts(&items[*item].size));
    open.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    let total = |dimension: usize| {
        let sizes = open.iter().map(|item| items[*item].size[dimension].saturating_mul(counts[*item].into()));
        sizes.fold(0, i64::saturating_add)
    };
    let demand: Vec<i64> = (0..kinds.first()?.space.len()).map(total).collect();
    let near_enough = bound.of(amounts(&demand)) * NEAR_ENOUGH;
    let start = Pass {
        items,
        kinds,
        bound: &bound,
        style: Style::default(),
        left: counts,
        open,
        demand,
        quota,
        work: 0,
    };
    let (mut best, mut work): (Option<Vec<Bin>>, _) = (None, 0);
    for style in STYLES {
        let mut pass = Pass { style, ..start.clone() };
        let bins = pass.run()?;
        work += pass.work;
        let is_last = cost(&bins, kinds) <= near_enough || work + pass.work > HURRY_AT;
        if best.as_ref().is_none_or(|best| cost(&bins, kinds) < cost(best, kinds)) {
            best = Some(bins);
        }
        if is_last {
            break;
        }
    }
    best
}

impl Pass<'_> {
    fn run(&mut self) -> Option<Vec<Bin>> {
        let (mut bins, mut spent) = (Vec::new(), 0.0);
        // The best bins for their price may leave a rest that costs more than one larger bin would have.
        let mut shortcut: Option<Shortcut> = None;
        while !self.open.is_empty() {
            if let Some(last) = self.bin_for_the_rest() {
                let total = spent + price(&self.kinds[last.kind]);
                if shortcut.as_ref().is_none_or(|best| total < best.total_price) {
                    shortcut = Some(Shortcut { total_price: total, kept: bins.len(), last });
                }
            }
            let Some(mut bin) = self.best_bin() else { break };
            let first_worth = self.worth(&bin);
            while bin.copies == 0 || (self.can_repeat(&bin) && self.worth(&bin) >= first_worth * TOLERANCE) {
                self.take(&bin);
                bin.copies += 1;
            }
            self.open.retain(|item| self.left[*item] > 0);
            spent += price(&self.kinds[bin.kind]) * f64::from(bin.copies);
            bins.push(bin);
        }
        match shortcut {
            Some(Shortcut { total_price, kept, last }) if total_price < spent || !self.open.is_empty() => {
                bins.truncate(kept);
                bins.push(last);
                Some(bins)
            }
            Some(_) | None => self.open.is_empty().then_some(bins),
        }
    }

    fn may_buy(&self, kind: usize) -> bool {
        self.quota.allows(self.kinds[kind].group, self.kinds[kind].footprint) > 0
    }

    /// The cheapest that takes all that is left.
    fn bin_for_the_rest(&self) -> Option<Bin> {
        let takes_all = |kind: &usize| {
            self.demand.iter().zip(&self.kinds[*kind].space).all(|(needed, space)| *needed <= *space.max(&0))
                && self.may_buy(*kind)
                && self.open.iter().all(|item| self.items[*item].allowed[*kind])
        };
        let by_price = |a: &usize, b: &usize| self.kinds[*a].price.total_cmp(&self.kinds[*b].price);
        let kind = (0..self.kinds.len()).filter(takes_all).min_by(by_price)?;
        let clashes = |item: &usize| {
            self.items[*item].clashes.iter().any(|other| self.left[*other] > u32::from(other == item))
        };
        if self.open.iter().any(clashes) {
            return None;
        }
        let items = self.open.iter().map(|item| (*item, self.left[*item])).collect();
        Some(Bin { kind, items, copies: 1, ..Bin::default() })
    }

    /// It has the dearest item that is left, since that has the fewest places.
    fn best_bin(&mut self) -> Option<Bin> {
        if self.work >= WORK_LIMIT {
            return None;
        }
        let first = *self.open.first()?;
        let takers =
            (0..self.kinds.len()).filter(|kind| self.items[first].allowed[*kind] && self.may_buy(*kind));
        let mut promises: Vec<(f64, usize)> = takers.map(|kind| (self.promise(kind), kind)).collect();
        promises.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut best: Option<(f64, Bin)> = None;
        for (promise, kind) in promises.into_iter().take(if self.work < HURRY_AT { TRIES } else { 1 }) {
            if best.as_ref().is_some_and(|(most, _)| promise <= *most) {
                break;
            }
            let bin = self.fill(kind, first);
            let worth = self.worth(&bin);
            if best.as_ref().is_none_or(|(most, _)| worth > *most) {
                best = Some((worth, bin));
            }
        }
        best.map(|(_, bin)| bin)
    }

    /// What a bin of this kind would be worth if it were full of items of the usual size.
    fn promise(&self, kind: usize) -> f64 {
        let (kind, demand) = (&self.kinds[kind], amounts(&self.demand));
        let share = kind.space[PODS] as f64 / self.demand[PODS].max(1) as f64;
        let room = [0, 1].map(|side| (kind.space[side] as f64).min(demand[side] * share));
        self.bound.relief(demand, room) / price(kind)
    }

    /// 1 for a bin that a perfect packing could have.
    fn worth(&self, bin: &Bin) -> f64 {
        let total = |side: usize| {
            bin.items.iter().map(|&(item, count)| self.items[item].size[side] as f64 * f64::from(count)).sum()
        };
        self.bound.relief(amounts(&self.demand), [0, 1].map(total)) / price(&self.kinds[bin.kind])
    }

    /// Adds, one at a time, the item that brings what is free nearest to nothing. So large items go first,
    /// and most small ones are saved for the gaps.
    fn fill(&mut self, kind: usize, first: usize) -> Bin {
        let space = &self.kinds[kind].space;
        let scale = amounts(space).map(|amount| 1.0 / amount.max(1.0));
        let mut open = self.open.clone();
        open.retain(|item| self.items[*item].allowed[kind]);
        let (mut free, mut bin) = (space.clone(), Bin { kind, ..Bin::default() });
        let mut next = Some(first);
        let mut small_ones = self.small_ones_for(kind);
        while let Some(item) = next {
            let is_used_up = bin.add(item) == self.left[item];
            let Item { size, clashes, .. } = &self.items[item];
            for (free, size) in free.iter_mut().zip(size) {
                *free -= size;
            }
            self.work += open.len();
            let mut nearest = f64::INFINITY;
            next = None;
            open.retain(|&other| {
                let size = &self.items[other].size;
                let fits = size.iter().zip(&free).all(|(size, free)| *size == 0 || size <= free);
                if !fits || (other == item && is_used_up) || clashes.contains(&other) {
                    return false;
                }
                let [cpu, memory] = [0, 1].map(|side| (free[side] - size[side]) as f64 * scale[side]);
                let distance = cpu + memory + self.style.skew * (cpu - memory).abs();
                if distance < nearest {
                    (nearest, next) = (distance, Some(other));
                }
                true
            });
            if small_ones > 0 {
                small_ones -= 1;
                next = open.last().copied();
            }
        }
        bin
    }

    fn small_ones_for(&self, kind: usize) -> u32 {
        let share = self.bound.of(amounts(&self.kinds[kind].space)) / self.bound.of(amounts(&self.demand));
        (self.style.small_share * share.min(1.0) * self.demand[PODS] as f64) as u32
    }

    fn can_repeat(&self, bin: &Bin) -> bool {
        self.may_buy(bin.kind) && bin.items.iter().all(|&(item, count)| self.left[item] >= count)
    }

    fn take(&mut self, bin: &Bin) {
        self.quota.spend(self.kinds[bin.kind].group, self.kinds[bin.kind].footprint, 1);
        for &(item, count) in &bin.items {
            self.left[item] -= count;
            for (demand, size) in self.demand.iter_mut().zip(&self.items[item].size) {
                *demand -= size * i64::from(count);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_items_are_shared_out_so_that_large_bins_do_not_run_out_of_pods() {
        let item = |cpu: i64, count| Item {
            size: vec![cpu, cpu * 4, 1],
            count,
            allowed: vec![true, true],
            clashes: Vec::new(),
        };
        let kind = |cores: i64, price| BinKind {
            group: 0,
            space: vec![cores * 1000, cores * 4000, 100],
            price,
            priority: 0,
            footprint: [1, 1],
        };
        let (items, kinds) = ([item(4000, 400), item(250, 800)], [kind(100, 100.0), kind(10, 13.0)]);
        let counts = items.iter().map(|item| item.count).collect();

        let bins = pack(&items, counts, &kinds, Quota::of_groups(vec![9999])).expect("all fit");

        assert!(cost(&bins, &kinds) <= 1800.0 * 1.02, "{}", cost(&bins, &kinds));
    }
}
