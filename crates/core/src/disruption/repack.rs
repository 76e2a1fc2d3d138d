//! Searches for the cheapest set of bins for items that already have one.
//!
//! This is simulated annealing over ruin and repair. A step closes or opens a few bins, lifts the guests
//! out of a few others, and puts every lifted item back as well as it can. An item only ever leaves a bin
//! that closes. One that finds no place is left out at a penalty, which starts near what the item is
//! worth and ends above the price of its old bin, so the search can cross packings that almost work.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// How often a step changes which bins are open.
const RESHAPE_RATE: f64 = 0.35;
/// How often a place is overlooked, so that repairs differ.
const BLINK_RATE: f64 = 0.05;
const BLIND_DRAWS: usize = 12;
/// At the start and at the end, as shares of the median price of a bin.
const HEAT: (f64, f64) = (0.06, 0.008);
/// At the start and at the end, as multiples of an item's worth.
const PENALTY: (f64, f64) = (1.0, 2.5);

/// Items that are interchangeable.
pub struct Kind {
    /// CPU and memory come first.
    pub size: Vec<i64>,
    /// An estimate of what one costs to house.
    pub worth: f64,
    /// By bin.
    pub allowed: Vec<bool>,
    /// Kinds that may not be guests of the same bin, perhaps itself.
    pub clashes: Vec<usize>,
}

pub struct Item {
    pub kind: usize,
    /// `None` if it must find another in any case.
    pub home: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is open, and stays so.
    Fixed,
    /// It is open, and may be closed.
    Candidate,
    /// It is closed, and may be opened. Those of one `make` are alike, and stand side by side.
    Spare { make: usize },
}

pub struct Bin {
    pub role: Role,
    /// With its own items in it.
    pub free: Vec<i64>,
    pub price: f64,
    /// What it costs to turn its own items out.
    pub closing_cost: f64,
    /// An index into [`Problem::surplus`].
    pub group: Option<usize>,
}

pub struct Problem {
    pub kinds: Vec<Kind>,
    pub items: Vec<Item>,
    pub bins: Vec<Bin>,
    /// By group, how many more bins may be closed than opened.
    pub surplus: Vec<i64>,
    pub max_opened: usize,
}

#[derive(Clone)]
pub struct Packing {
    /// By bin.
    pub is_open: Vec<bool>,
    /// By item, the bin that it is a guest of.
    pub guest_of: Vec<Option<usize>>,
}

#[derive(Clone, Copy)]
enum Change {
    Lifted { item: usize, bin: usize },
    Put { item: usize },
    Switched { bin: usize },
}

/// How many bins one step closes, reopens and buys.
#[derive(Clone, Copy)]
struct Reshape {
    close: usize,
    reopen: usize,
    buy: usize,
}

const fn reshape(close: usize, reopen: usize, buy: usize) -> Reshape {
    Reshape { close, reopen, buy }
}

const RESHAPES: [Reshape; 12] = [
    reshape(1, 0, 0),
    reshape(1, 0, 0),
    reshape(1, 0, 1),
    reshape(1, 0, 1),
    reshape(1, 0, 4),
    reshape(2, 0, 1),
    reshape(3, 0, 2),
    reshape(0, 0, 1),
    reshape(0, 1, 0),
    reshape(1, 1, 0),
    reshape(1, 1, 0),
    reshape(2, 1, 1),
];

struct Search<'a> {
    problem: &'a Problem,
    random: Xoshiro256PlusPlus,
    /// By bin, the items whose home it is.
    own: Vec<Vec<usize>>,
    packing: Packing,
    guests: Vec<Vec<usize>>,
    free: Vec<Vec<i64>>,
    /// The items that have no place.
    pool: Vec<usize>,
    surplus: Vec<i64>,
    opened: usize,
    cost: f64,
    /// Of the step under way.
    changes: Vec<Change>,
    work: usize,
}

pub struct Found {
    /// The cheapest that leaves no item out.
    pub best: Option<Packing>,
    /// By how much it is cheaper than the bins as they are.
    pub gain: f64,
    /// How many places were tried.
    pub work: usize,
}

/// The same problem and number of steps always give the same answer.
pub fn repack(problem: &Problem, steps: usize) -> Found {
    let mut search = Search::new(problem);
    let mut best = search.pool.is_empty().then(|| (search.cost, search.packing.clone()));
    let mut prices: Vec<f64> =
        problem.bins.iter().map(|bin| bin.price).filter(|price| *price > 0.0).collect();
    prices.sort_by(f64::total_cmp);
    let usual_price = prices.get(prices.len() / 2).copied().unwrap_or(1.0);
    let can_get_cheaper = problem.bins.iter().any(|bin| bin.role != Role::Fixed);
    let steps = if problem.bins.is_empty() { 0 } else { steps };
    for step in 0..steps {
        let progress = step as f64 / steps as f64;
        let (pool, cost) = (search.pool.clone(), search.cost);
        let before = cost + search.penalty(progress);
        search.step();
        let is_allowed = search.opened <= problem.max_opened && search.surplus.iter().all(|left| *left >= 0);
        if is_allowed
            && search.pool.is_empty()
            && best.as_ref().is_none_or(|(least, _)| search.cost < least - 1e-9)
        {
            best = Some((search.cost, search.packing.clone()));
            if !can_get_cheaper {
                break;
            }
        }
        let leeway = -usual_price * between(HEAT, progress) * search.random.random::<f64>().ln();
        if !is_allowed || search.cost + search.penalty(progress) > before + leeway {
            search.undo();
            (search.pool, search.cost) = (pool, cost);
        }
        search.changes.clear();
    }
    Found {
        gain: best.as_ref().map_or(0.0, |(cost, _)| -cost),
        best: best.map(|(_, packing)| packing),
        work: search.work,
    }
}

fn between((start, end): (f64, f64), progress: f64) -> f64 {
    start * (end / start).powf(progress)
}

fn has_room(free: &[i64], size: &[i64]) -> bool {
    size.iter().zip(free).all(|(size, free)| *size == 0 || size <= free)
}

fn take_room(free: &mut [i64], size: &[i64]) {
    for (free, size) in free.iter_mut().zip(size) {
        *free -= size;
    }
}

impl<'a> Search<'a> {
    fn new(problem: &'a Problem) -> Search<'a> {
        let Problem { items, bins, .. } = problem;
        let (mut own, mut pool) = (vec![Vec::new(); bins.len()], Vec::new());
        for (index, item) in items.iter().enumerate() {
            match item.home {
                Some(home) => own[home].push(index),
                None => pool.push(index),
            }
        }
        let is_open = bins.iter().map(|bin| !matches!(bin.role, Role::Spare { .. })).collect();
        Search {
            problem,
            random: Xoshiro256PlusPlus::seed_from_u64(1),
            own,
            packing: Packing { is_open, guest_of: vec![None; items.len()] },
            guests: vec![Vec::new(); bins.len()],
            free: bins.iter().map(|bin| bin.free.clone()).collect(),
            pool,
            surplus: problem.surplus.clone(),
            opened: 0,
            cost: 0.0,
            changes: Vec::new(),
            work: 0,
        }
    }

    fn kind(&self, item: usize) -> &'a Kind {
        &self.problem.kinds[self.problem.items[item].kind]
    }

    fn penalty(&self, progress: f64) -> f64 {
        let (factor, ultimatum) = (between(PENALTY, progress), progress.powi(8));
        let of_item = |item: &usize| {
            let home = self.problem.items[*item].home.map_or(0.0, |home| self.problem.bins[home].price);
            self.kind(*item).worth * factor + home * ultimatum
        };
        self.pool.iter().map(of_item).sum()
    }

    fn step(&mut self) {
        let mut shape = reshape(0, 0, 0);
        if self.random.random_bool(RESHAPE_RATE) {
            shape = RESHAPES[self.random.random_range(0..RESHAPES.len())];
        }
        for _ in 0..shape.reopen {
            self.reopen_one();
        }
        for _ in 0..shape.close {
            self.close_one();
        }
        for _ in 0..self.random.random_range(1..=2) {
            if let Some(bin) = self.pick(|search, bin| !search.guests[bin].is_empty()) {
                self.lift_guests(bin);
            }
        }
        self.sort_pool();
        let open: Vec<usize> = (0..self.guests.len()).filter(|bin| self.packing.is_open[*bin]).collect();
        self.work += 2 * self.guests.len();
        self.house(&open);
        for _ in 0..shape.buy {
            let Some(bin) = self.best_spare() else { break };
            self.switch(bin);
            self.house(&[bin]);
        }
    }

    /// Any of the bins that are `wanted`. A few blind draws nearly always find one.
    fn pick(&mut self, wanted: impl Fn(&Search<'_>, usize) -> bool) -> Option<usize> {
        let count = self.guests.len();
        for _ in 0..BLIND_DRAWS {
            let bin = self.random.random_range(0..count);
            if wanted(self, bin) {
                return Some(bin);
            }
        }
        let first = self.random.random_range(0..count);
        (first..count).chain(0..first).find(|bin| wanted(self, *bin))
    }

    fn close_one(&mut self) {
        let may_close = |search: &Search<'_>, bin: usize| {
            search.packing.is_open[bin] && search.problem.bins[bin].role != Role::Fixed
        };
        let Some(bin) = self.pick(may_close) else { return };
        self.lift_guests(bin);
        self.switch(bin);
        self.pool.extend(&self.own[bin]);
    }

    fn reopen_one(&mut self) {
        let items = &self.problem.items;
        let wanted = self.pool.choose(&mut self.random).and_then(|item| items[*item].home);
        let is_closed = |search: &Search<'_>, bin: usize| {
            !search.packing.is_open[bin] && search.problem.bins[bin].role == Role::Candidate
        };
        let bin =
            if wanted.is_some() && self.random.random_bool(0.5) { wanted } else { self.pick(is_closed) };
        let Some(bin) = bin else { return };
        for item in self.own[bin].clone() {
            if let Some(host) = self.packing.guest_of[item] {
                self.lift_guests(host);
            }
        }
        self.pool.retain(|item| items[*item].home != Some(bin));
        self.switch(bin);
    }

    /// Largest first, give or take.
    fn sort_pool(&mut self) {
        let by_cpu = self.random.random_bool(0.33);
        let mut keyed = Vec::with_capacity(self.pool.len());
        for &item in &self.pool {
            let kind = &self.problem.kinds[self.problem.items[item].kind];
            let size = if by_cpu { kind.size[0] as f64 } else { kind.worth };
            keyed.push((size * self.random.random_range(1.0..1.5), item));
        }
        keyed.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        self.pool = keyed.into_iter().map(|(_, item)| item).collect();
    }

    /// Puts each item of the pool where it uses up CPU and memory most evenly.
    fn house(&mut self, bins: &[usize]) {
        // Most bins of a good packing are too full for any item.
        let least =
            [0, 1].map(|side| self.pool.iter().map(|item| self.kind(*item).size[side]).min().unwrap_or(0));
        let bins: Vec<usize> =
            bins.iter().copied().filter(|bin| has_room(&self.free[*bin], &least)).collect();
        let mut homeless_kinds = Vec::new();
        for item in std::mem::take(&mut self.pool) {
            if homeless_kinds.contains(&self.problem.items[item].kind) {
                self.pool.push(item);
                continue;
            }
            self.work += bins.len();
            let kind = self.kind(item);
            let (mut best, mut has_a_place): (Option<(f64, usize)>, _) = (None, false);
            for &bin in &bins {
                let free = &self.free[bin];
                if !has_room(free, &kind.size) || !kind.allowed[bin] || self.clashes(kind, bin) {
                    continue;
                }
                has_a_place = true;
                let cpu = (kind.size[0] + 1) as f64 * free[1].max(1) as f64;
                let memory = (kind.size[1] + 1) as f64 * free[0].max(1) as f64;
                let evenness = cpu.min(memory) / cpu.max(memory);
                if best.is_none_or(|(most, _)| evenness > most) && !self.random.random_bool(BLINK_RATE) {
                    best = Some((evenness, bin));
                }
            }
            if !has_a_place {
                homeless_kinds.push(self.problem.items[item].kind);
            }
            match best {
                Some((_, bin)) => self.put(item, bin),
                None => self.pool.push(item),
            }
        }
    }

    fn clashes(&self, kind: &Kind, bin: usize) -> bool {
        !kind.clashes.is_empty()
            && self.guests[bin].iter().any(|guest| kind.clashes.contains(&self.problem.items[*guest].kind))
    }

    /// The closed spare that takes the most worth out of the pool for its price, give or take.
    fn best_spare(&mut self) -> Option<usize> {
        let (mut best, mut last_make): (Option<(f64, usize)>, _) = (None, None);
        for (index, bin) in self.problem.bins.iter().enumerate() {
            let Role::Spare { make } = bin.role else { continue };
            if self.pool.is_empty() || self.packing.is_open[index] || last_make.replace(make) == Some(make) {
                continue;
            }
            let (mut free, mut worth) = (bin.free.clone(), 0.0);
            for kind in self.pool.iter().map(|item| self.kind(*item)) {
                if kind.allowed[index] && has_room(&free, &kind.size) {
                    take_room(&mut free, &kind.size);
                    worth += kind.worth;
                }
            }
            self.work += self.pool.len();
            let bargain = worth / bin.price.max(1e-9) * self.random.random_range(1.0..1.5);
            if worth > 0.0 && best.is_none_or(|(most, _)| bargain > most) {
                best = Some((bargain, index));
            }
        }
        best.map(|(_, bin)| bin)
    }

    fn lift_guests(&mut self, bin: usize) {
        while let Some(&item) = self.guests[bin].last() {
            self.take_out(item);
            self.pool.push(item);
            self.changes.push(Change::Lifted { item, bin });
        }
    }

    fn put(&mut self, item: usize, bin: usize) {
        self.put_in(item, bin);
        self.changes.push(Change::Put { item });
    }

    fn switch(&mut self, bin: usize) {
        self.flip(bin);
        self.changes.push(Change::Switched { bin });
    }

    fn undo(&mut self) {
        while let Some(change) = self.changes.pop() {
            match change {
                Change::Lifted { item, bin } => self.put_in(item, bin),
                Change::Put { item } => self.take_out(item),
                Change::Switched { bin } => self.flip(bin),
            }
        }
    }

    fn put_in(&mut self, item: usize, bin: usize) {
        let size = &self.kind(item).size;
        take_room(&mut self.free[bin], size);
        self.guests[bin].push(item);
        self.packing.guest_of[item] = Some(bin);
    }

    /// It is the last guest to have come.
    fn take_out(&mut self, item: usize) {
        let Some(bin) = self.packing.guest_of[item].take() else { return };
        let size = &self.kind(item).size;
        for (free, size) in self.free[bin].iter_mut().zip(size) {
            *free += size;
        }
        self.guests[bin].pop();
    }

    fn flip(&mut self, index: usize) {
        let bin = &self.problem.bins[index];
        let is_open = !self.packing.is_open[index];
        self.packing.is_open[index] = is_open;
        let sign = if is_open { 1 } else { -1 };
        self.cost += f64::from(sign) * (bin.price - bin.closing_cost);
        if let Some(group) = bin.group {
            self.surplus[group] += i64::from(sign);
        }
        if matches!(bin.role, Role::Spare { .. }) {
            self.opened = self.opened.saturating_add_signed(sign as isize);
        }
    }
}
