//! The gate's invariant, in terms that share no code with the gate: a pod starts only on something
//! recorded about its own revision. Here a revision is an image, and a workload is its `tier`.

use std::collections::{BTreeMap, BTreeSet};

pub type Word = &'static str;
pub const TIERS: [Word; 3] = ["hook", "web", "worker"];
pub const CHECKS: [Word; 2] = ["a", "b"];

#[derive(Clone, Debug)]
pub struct Gate {
    /// `None` covers all.
    pub tier: Option<Word>,
    pub checks: Vec<Word>,
    pub enforces: bool,
}

/// A pod, or a workload that wants none.
pub struct Sighting {
    pub tier: Word,
    pub image: Word,
    /// It ran, or stood idle, with this very image in its template when a Gate was last written.
    pub predates_gates: bool,
}

#[derive(Default)]
pub struct Model {
    pub gates: BTreeMap<Word, Gate>,
    /// By tier and check: the agent has seen it enforced.
    once_enforced: BTreeSet<(Word, Word)>,
    /// These three are by image and check.
    pub approved: BTreeSet<(Word, Word)>,
    pub rejected: BTreeSet<(Word, Word)>,
    adopted: BTreeSet<(Word, Word)>,
    ever_held: BTreeSet<(Word, Word)>,
    /// By image, tier and check: it was released before that check applied to it.
    excused: BTreeSet<(Word, Word, Word)>,
}

fn enforced(gates: &BTreeMap<Word, Gate>, tier: Word) -> BTreeSet<Word> {
    let covering = gates.values().filter(|gate| gate.enforces && gate.tier.is_none_or(|only| only == tier));
    covering.flat_map(|gate| gate.checks.iter().copied()).collect()
}

impl Model {
    fn is_cleared(&self, image: Word, check: Word) -> bool {
        self.approved.contains(&(image, check)) || self.adopted.contains(&(image, check))
    }

    fn lacks(&self, tier: Word, image: Word) -> Vec<Word> {
        let is_excused =
            |check| self.excused.contains(&(image, tier, check)) && !self.rejected.contains(&(image, check));
        enforced(&self.gates, tier)
            .into_iter()
            .filter(|check| !self.is_cleared(image, check) && !is_excused(check))
            .collect()
    }

    pub fn may_start(&self, tier: Word, image: Word) -> bool {
        self.lacks(tier, image).is_empty()
    }

    pub fn must_start(&self, tier: Word, image: Word) -> bool {
        enforced(&self.gates, tier).iter().all(|check| self.approved.contains(&(image, check)))
    }

    pub fn say_no(&mut self, image: Word, check: Word) {
        self.approved.remove(&(image, check));
        self.adopted.remove(&(image, check));
        self.rejected.insert((image, check));
    }

    pub fn revoke(&mut self, image: Word) {
        self.excused.retain(|(excused, ..)| *excused != image);
    }

    /// What a live agent may conclude from the workloads as they are.
    pub fn look(&mut self, pods: &[Sighting], idle: &[Sighting]) {
        for Sighting { tier, image, .. } in pods.iter().chain(idle).filter(|found| found.predates_gates) {
            let is_rejected = self.rejected.iter().any(|(rejected, _)| rejected == image);
            for check in enforced(&self.gates, tier) {
                let is_new = !self.once_enforced.contains(&(tier, check));
                if is_new && !is_rejected && !self.ever_held.contains(&(image, check)) {
                    self.adopted.insert((image, check));
                }
            }
        }
        for tier in TIERS {
            self.once_enforced.extend(enforced(&self.gates, tier).into_iter().map(|check| (tier, check)));
        }
        for Sighting { tier, image, .. } in pods.iter().chain(idle) {
            if !enforced(&self.gates, tier).is_empty() && self.may_start(tier, image) {
                let never_held = CHECKS.into_iter().filter(|check| !self.ever_held.contains(&(image, check)));
                self.excused.extend(never_held.map(|check| (*image, *tier, check)));
            }
        }
        for Sighting { tier, image, .. } in pods {
            let lacking = self.lacks(tier, image);
            self.ever_held.extend(lacking.into_iter().map(|check| (*image, check)));
        }
    }
}
