//! Sequential value correction, a heuristic for cutting stock.
//!
//! Each item has a value: an estimate of what it costs to house. A pass keeps taking the bin whose
//! filling is worth most for its price. Items that ended up in poorly used bins then gain value, so
//! that the next pass serves them earlier. The cheapest pass wins.

use std::cmp::Ordering;

use super::{Bin, BinKind, Item, Quota, price, score, weighs_cost_first};
use crate::spec::Expander;

const MAX_PASSES: usize = 40;
/// No further pass starts after this many item evaluations. It counts work and not time, so that
/// the same input always gives the same plan.
const WORK_LIMIT: usize = 2_000_000;
/// A pass that is still going at this many finishes by choosing from a shortlist of the most valuable items.
const HURRY_AT: usize = 2 * WORK_LIMIT;
const SHORTLIST: usize = 32;
/// With this few classes, each is tried as the first item of a bin.
const FEW_CLASSES: usize = 16;

/// What the pods of one item have cost in a pass, and how many of them it has housed.
#[derive(Clone, Copy, Default)]
struct Paid {
    cost: f64,
    pods: f64,
}

struct Packer<'a> {
    items: &'a [Item],
    kinds: &'a [BinKind],
    expanders: &'a [Expander],
    values: Vec<f64>,
    work: usize,
}

pub(super) fn pack(items: &[Item], kinds: &[BinKind], quota: &Quota, expanders: &[Expander]) -> Vec<Bin> {
    let share = |item: &Item, kind: &BinKind| {
        item.size
            .iter()
            .zip(&kind.space)
            .map(|(size, space)| *size as f64 / *space.max(&1) as f64)
            .fold(0.0, f64::max)
    };
    let first_value = |item: &Item| {
        let costs = kinds
            .iter()
            .zip(&item.allowed)
            .filter(|(_, allowed)| **allowed)
            .map(|(kind, _)| price(kind) * share(item, kind));
        costs.reduce(f64::min).unwrap_or(0.0).max(1e-9)
    };
    let mut packer =
        Packer { items, kinds, expanders, values: items.iter().map(first_value).collect(), work: 0 };
    let mut latest = packer.pass(quota.clone());
    let mut best = latest.clone();
    let passes = if weighs_cost_first(expanders) && items.len() > 1 { MAX_PASSES } else { 1 };
    for _ in 1..passes {
        if packer.work > WORK_LIMIT {
            break;
        }
        packer.correct(&latest);
        latest = packer.pass(quota.clone());
        if score(&latest, kinds) > score(&best, kinds) {
            best.clone_from(&latest);
        }
    }
    best
}

impl Packer<'_> {
    fn pass(&mut self, mut quota: Quota) -> Vec<Bin> {
        let mut left: Vec<u32> = self.items.iter().map(|item| item.count).collect();
        // A filling only gets worse as items run out, so each is redone only when it would be chosen.
        let mut offers: Vec<Bin> =
            (0..self.kinds.len()).filter_map(|kind| self.best_filling(kind, &left)).collect();
        let mut bins = Vec::new();
        while let Some(at) = (0..offers.len()).rev().max_by(|&a, &b| self.compare(&offers[a], &offers[b])) {
            let kind = &self.kinds[offers[at].kind];
            let allowed = quota.allows(kind.group, kind.footprint);
            let copies =
                offers[at].items.iter().map(|&(item, count)| left[item] / count).fold(allowed, u32::min);
            if copies > 0 {
                for &(item, count) in &offers[at].items {
                    left[item] -= count * copies;
                }
                quota.spend(kind.group, kind.footprint, copies);
                bins.push(Bin { copies, ..offers[at].clone() });
            }
            match self.best_filling(offers[at].kind, &left) {
                Some(next) if allowed > copies => offers[at] = next,
                Some(_) | None => {
                    offers.remove(at);
                }
            }
        }
        bins
    }

    /// `Greater` when `a` is the better bin.
    fn compare(&self, a: &Bin, b: &Bin) -> Ordering {
        let (kind_a, kind_b) = (&self.kinds[a.kind], &self.kinds[b.kind]);
        let by = |expander: &Expander| match expander {
            Expander::LowestCost => (a.value / price(kind_a)).total_cmp(&(b.value / price(kind_b))),
            Expander::LeastWaste => b.waste.total_cmp(&a.waste),
            Expander::MostPods => a.pods().cmp(&b.pods()),
            Expander::Priority => kind_a.priority.cmp(&kind_b.priority),
        };
        self.expanders
            .iter()
            .chain([&Expander::LowestCost])
            .map(by)
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    }

    fn best_filling(&mut self, kind: usize, left: &[u32]) -> Option<Bin> {
        let open: Vec<usize> =
            (0..self.items.len()).filter(|&item| left[item] > 0 && self.items[item].allowed[kind]).collect();
        let by_value = open.iter().copied().max_by(|&a, &b| self.values[a].total_cmp(&self.values[b]));
        let firsts = if open.len() <= FEW_CLASSES { open.clone() } else { by_value.into_iter().collect() };
        firsts
            .into_iter()
            .rev()
            .map(|first| self.fill(kind, first, open.clone(), left))
            .max_by(|a, b| a.value.total_cmp(&b.value))
    }

    /// Adds, one at a time, the item that is worth most for the share that it takes of what is free.
    fn fill(&mut self, kind: usize, first: usize, mut open: Vec<usize>, left: &[u32]) -> Bin {
        let space = &self.kinds[kind].space;
        let (mut free, mut bin) = (space.clone(), Bin { kind, ..Bin::default() });
        let mut next = Some(first);
        // The items that are not on the shortlist yet. The most valuable is last.
        let mut reserve = Vec::new();
        if self.work > HURRY_AT {
            reserve = std::mem::take(&mut open);
            reserve.sort_by(|&a, &b| self.values[a].total_cmp(&self.values[b]));
        }
        while let Some(item) = next {
            let count = bin.add(item);
            bin.value += self.values[item];
            for (free, size) in free.iter_mut().zip(&self.items[item].size) {
                *free -= size;
            }
            let (used_up, clashes) = (count == left[item], &self.items[item].clashes);
            let fits = |other: usize| {
                self.items[other].size.iter().zip(&free).all(|(size, free)| *size == 0 || size <= free)
            };
            let is_allowed = |other: &usize| !((*other == item && used_up) || clashes.contains(other));
            open.retain(|other| is_allowed(other) && fits(*other));
            if !clashes.is_empty() || (used_up && item == first) {
                reserve.retain(is_allowed);
            }
            while open.len() < SHORTLIST
                && let Some(other) = reserve.pop()
            {
                // What does not fit now never will.
                if fits(other) {
                    open.push(other);
                }
            }
            self.work += open.len();
            let worth = |other: usize| {
                let shares = self.items[other]
                    .size
                    .iter()
                    .zip(&free)
                    .map(|(size, free)| *size as f64 / *free.max(&1) as f64);
                self.values[other] / shares.fold(1e-12, f64::max)
            };
            next = open
                .iter()
                .map(|&other| (other, worth(other)))
                .rev()
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map(|(other, _)| other);
        }
        bin.waste =
            free.iter().zip(space).take(2).map(|(free, space)| *free as f64 / *space.max(&1) as f64).sum();
        bin
    }

    /// Moves each item's value towards its share of the price of the bins that it went into.
    fn correct(&mut self, bins: &[Bin]) {
        let mut paid = vec![Paid::default(); self.items.len()];
        for bin in bins {
            for &(item, count) in &bin.items {
                let pods = f64::from(count * bin.copies);
                paid[item].cost += pods * price(&self.kinds[bin.kind]) * self.values[item] / bin.value;
                paid[item].pods += pods;
            }
        }
        for (value, Paid { cost, pods }) in self.values.iter_mut().zip(paid) {
            if pods > 0.0 {
                *value = (*value + cost / pods) / 2.0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hurried_pass_still_pairs_items_that_need_cpu_with_those_that_need_memory() {
        let sizes = [[250, 512], [500, 4096], [2000, 2048], [1000, 6144], [3000, 3072], [1500, 14336]];
        let item = |n: i64| {
            let [cpu, memory] = sizes[n as usize % sizes.len()];
            let size = vec![cpu * (50 + n * 7 % 60) / 100, memory * (50 + n * 13 % 59) / 100];
            Item { size, count: 20, allowed: vec![true], clashes: vec![] }
        };
        let items: Vec<Item> = (0..200).map(item).collect();
        let kinds =
            [BinKind { group: 0, space: vec![32_000, 128_000], price: 1.0, priority: 0, footprint: [1, 1] }];
        let bins_after = |work: usize| {
            let values = items.iter().map(|item| (item.size[0] * 4).max(item.size[1]) as f64).collect();
            let mut packer = Packer { items: &items, kinds: &kinds, expanders: &[], values, work };
            let bins = packer.pass(Quota::of_groups(vec![9999]));
            bins.iter().map(|bin| bin.copies).sum::<u32>()
        };
        let (at_leisure, hurried) = (bins_after(0), bins_after(HURRY_AT + 1));
        assert!(hurried * 100 <= at_leisure * 103, "{hurried} bins, against {at_leisure}");
    }

    #[test]
    fn a_first_pass_over_very_many_sizes_keeps_to_its_limit_and_still_packs_tightly() {
        let item = |n: i64| Item {
            size: vec![100 + n % 1900, 100 + n * 7 % 3900],
            count: 1,
            allowed: vec![true],
            clashes: vec![],
        };
        let items: Vec<Item> = (0..4000).map(item).collect();
        let kinds =
            [BinKind { group: 0, space: vec![32_000, 128_000], price: 1.0, priority: 0, footprint: [1, 1] }];
        let values = items.iter().map(|item| item.size[0] as f64).collect();
        let mut packer = Packer { items: &items, kinds: &kinds, expanders: &[], values, work: 0 };
        let bins = packer.pass(Quota::of_groups(vec![9999]));

        assert!(packer.work < HURRY_AT + WORK_LIMIT, "{}", packer.work);
        let mut housed: Vec<usize> = bins.iter().flat_map(|bin| &bin.items).map(|(item, _)| *item).collect();
        housed.sort_unstable();
        assert_eq!(housed, Vec::from_iter(0..items.len()));
        let cpu = |bin: &Bin| bin.items.iter().map(|(item, _)| items[*item].size[0]).sum::<i64>();
        assert!(bins.iter().all(|bin| cpu(bin) <= 32_000));
        assert!(bins.len() as i64 <= bins.iter().map(cpu).sum::<i64>() / 32_000 * 105 / 100);
    }
}
