//! Packs classes of items into the cheapest set of bins, across all kinds of bin at once.

mod dominance;
mod guided;
mod scarcity;
mod values;

pub use scarcity::pack_within_limits;

use std::cmp::Reverse;

use super::quota::Quota;
use crate::spec::Expander;

/// CPU, memory, pods and storage. Any further dimension is an extended resource.
const USUAL_DIMENSIONS: usize = 4;
/// With more, value correction has time for too few passes to do better than the guided one.
const MANY_ITEMS: usize = 100;

pub struct Item {
    pub size: Vec<i64>,
    pub count: u32,
    /// By kind of bin.
    pub allowed: Vec<bool>,
    /// Items that may not share its bin, perhaps itself.
    pub clashes: Vec<usize>,
}

#[derive(Clone)]
pub struct BinKind {
    pub group: usize,
    /// CPU and memory come first.
    pub space: Vec<i64>,
    pub price: f64,
    pub priority: i32,
    /// What it counts against the limits on CPU and memory.
    pub footprint: [i64; 2],
}

#[derive(Clone, Debug, Default)]
pub struct Bin {
    pub kind: usize,
    /// Each item, with how many of it.
    pub items: Vec<(usize, u32)>,
    pub copies: u32,
    value: f64,
    waste: f64,
}

impl Bin {
    /// Returns how many of the item it has now.
    fn add(&mut self, item: usize) -> u32 {
        if let Some((_, count)) = self.items.iter_mut().find(|(placed, _)| *placed == item) {
            *count += 1;
            return *count;
        }
        self.items.push((item, 1));
        1
    }

    fn pods(&self) -> u32 {
        self.items.iter().map(|(_, count)| count).sum()
    }
}

pub fn pack(items: &[Item], kinds: &[BinKind], quota: &Quota, expanders: &[Expander]) -> Vec<Bin> {
    let is_ranked = expanders.contains(&Expander::Priority)
        && kinds.iter().any(|kind| kind.priority != kinds[0].priority);
    if !weighs_cost_first(expanders) {
        return values::pack(items, kinds, quota, expanders);
    }
    let useful = dominance::unbeaten(items, kinds);
    let narrowed = |item: &Item| Item {
        size: item.size.clone(),
        count: item.count,
        allowed: useful.iter().map(|kind| item.allowed[*kind]).collect(),
        clashes: item.clashes.clone(),
    };
    let items: Vec<Item> = items.iter().map(narrowed).collect();
    let kinds: Vec<BinKind> = useful.iter().map(|kind| kinds[*kind].clone()).collect();
    let bins = if is_ranked {
        values::pack(&items, &kinds, quota, expanders)
    } else {
        pack_for_cost(&items, &kinds, quota, expanders)
    };
    bins.into_iter().map(|bin| Bin { kind: useful[bin.kind], ..bin }).collect()
}

/// Value correction finds tight fillings of few sizes, and the guided pass the right kinds for many.
fn pack_for_cost(items: &[Item], kinds: &[BinKind], quota: &Quota, expanders: &[Expander]) -> Vec<Bin> {
    if items.len() > MANY_ITEMS && !items.iter().any(is_rare) {
        let counts = items.iter().map(|item| if item.allowed.contains(&true) { item.count } else { 0 });
        if let Some(bins) = guided::pack(items, counts.collect(), kinds, quota.clone()) {
            return bins;
        }
    }
    let first = values::pack(items, kinds, quota, expanders);
    match repack_usual_bins(&first, items, kinds, quota.clone()) {
        Some(second) if score(&second, kinds) > score(&first, kinds) => second,
        Some(_) | None => first,
    }
}

fn is_rare(item: &Item) -> bool {
    item.size.iter().skip(USUAL_DIMENSIONS).any(|size| *size > 0)
}

/// Keeps the bins that have an item with an extended resource, and packs what is in the others again.
fn repack_usual_bins(bins: &[Bin], items: &[Item], kinds: &[BinKind], mut quota: Quota) -> Option<Vec<Bin>> {
    let (mut kept, mut counts) = (Vec::new(), vec![0; items.len()]);
    for bin in bins {
        if bin.items.iter().any(|(item, _)| is_rare(&items[*item])) {
            quota.spend(kinds[bin.kind].group, kinds[bin.kind].footprint, bin.copies);
            kept.push(bin.clone());
            continue;
        }
        for (item, count) in &bin.items {
            counts[*item] += count * bin.copies;
        }
    }
    kept.extend(guided::pack(items, counts, kinds, quota)?);
    Some(kept)
}

fn weighs_cost_first(expanders: &[Expander]) -> bool {
    let first = expanders.iter().find(|expander| **expander != Expander::Priority);
    first.is_none_or(|first| *first == Expander::LowestCost)
}

/// The higher is better: more items housed, and then a lower price.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    housed: u32,
    /// In millionths of a dollar.
    cost: Reverse<i64>,
}

fn score(bins: &[Bin], kinds: &[BinKind]) -> Score {
    let housed = bins.iter().map(|bin| bin.pods() * bin.copies).sum();
    Score { housed, cost: Reverse((cost(bins, kinds) * 1e6).round() as i64) }
}

fn cost(bins: &[Bin], kinds: &[BinKind]) -> f64 {
    bins.iter().map(|bin| price(&kinds[bin.kind]) * f64::from(bin.copies)).sum()
}

/// Free nodes still have an order among themselves.
fn price(kind: &BinKind) -> f64 {
    kind.price.max(1e-6)
}
