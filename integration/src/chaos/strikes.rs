//! When faults begin and end.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::faults::{Fault, Undo};
use super::stage::Stage;
use super::stalls::NOTICE_WITHIN;

/// Users go on for this long into a long fault, and then wait for what they have asked.
const LAST_DEMANDS: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(50);

/// What the threads of a run share.
pub struct Signals {
    pub is_over: AtomicBool,
    pub are_users_waiting: AtomicBool,
    /// When a fault last began or ended.
    pub last_upset: Mutex<Instant>,
}

impl Default for Signals {
    fn default() -> Signals {
        Signals { is_over: false.into(), are_users_waiting: false.into(), last_upset: Instant::now().into() }
    }
}

/// A fault that is still in force.
struct Lasting<'a> {
    part: String,
    until: Instant,
    undo: Undo<'a>,
}

pub struct Striker<'a> {
    stage: &'a Stage,
    signals: &'a Signals,
    tell: &'a dyn Fn(&str),
    lasting: Vec<Lasting<'a>>,
    /// How often each fault has struck.
    pub struck: BTreeMap<String, u32>,
}

impl<'a> Striker<'a> {
    pub fn new(stage: &'a Stage, signals: &'a Signals, tell: &'a dyn Fn(&str)) -> Striker<'a> {
        Striker { stage, signals, tell, lasting: Vec::new(), struck: BTreeMap::new() }
    }

    /// Every fault comes once before any comes again. They overlap, but no part suffers two at once.
    pub fn strike_briefly(&mut self, count: u32, random: &mut StdRng) {
        let mut deck = Vec::new();
        for _ in 0..count {
            if deck.is_empty() {
                deck = Fault::brief();
                deck.shuffle(random);
            }
            let (fault, choice) = (deck.pop().unwrap(), random.random_range(0..2));
            let [gap, length] =
                [3500, 8000].map(|most| Duration::from_millis(random.random_range(500..most)));
            self.pass(gap);
            while !self.is_over() && !self.begin(fault, choice, length) {
                self.pass(TICK);
            }
        }
        self.await_calm();
    }

    pub fn strike_for_long(&mut self, fault: Fault, random: &mut StdRng) {
        if self.is_over() {
            return;
        }
        self.begin(fault, random.random_range(0..2), NOTICE_WITHIN + LAST_DEMANDS * 2);
        self.pass(LAST_DEMANDS);
        self.signals.are_users_waiting.store(true, Ordering::Relaxed);
        self.await_calm();
        self.signals.are_users_waiting.store(false, Ordering::Relaxed);
    }

    fn is_over(&self) -> bool {
        self.signals.is_over.load(Ordering::Relaxed)
    }

    /// Returns false while the fault's part is busy.
    fn begin(&mut self, fault: Fault, choice: usize, length: Duration) -> bool {
        let busy: HashSet<&str> = self.lasting.iter().map(|fault| fault.part.as_str()).collect();
        let Some((part, undo)) = fault.begin(self.stage, choice, &busy) else { return false };
        *self.signals.last_upset.lock() = Instant::now();
        (self.tell)(&format!("{fault:?}: {part}, for {length:?}"));
        let name = if length > NOTICE_WITHIN { format!("Long{}", fault.name()) } else { fault.name() };
        *self.struck.entry(name).or_default() += 1;
        self.lasting.push(Lasting { part, until: Instant::now() + length, undo });
        true
    }

    /// Lets time pass, and undoes the faults whose time is up. Once the run is over, that is all of them.
    fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        loop {
            let is_over = self.is_over();
            for fault in self.lasting.extract_if(.., |fault| is_over || fault.until <= Instant::now()) {
                *self.signals.last_upset.lock() = Instant::now();
                (fault.undo)();
            }
            if is_over || Instant::now() >= end {
                return;
            }
            std::thread::sleep(TICK);
        }
    }

    fn await_calm(&mut self) {
        while !self.lasting.is_empty() {
            self.pass(TICK);
        }
    }
}
