//! Holds effects back until the memory that records them is saved, so that a successor knows of each.

use std::sync::Arc;
use std::time::Duration;

use super::Effect;
use crate::fleet::Memory;
use crate::time::{Timestamp, Wake, after};

const RETRY: Duration = Duration::from_secs(1);

struct Save {
    memory: Arc<Memory>,
    effects: Vec<Effect>,
}

struct Failure {
    at: Timestamp,
    error: String,
}

pub struct Saver {
    saved: Arc<Memory>,
    under_way: Option<Save>,
    /// Effects that only a later save will record.
    waiting: Vec<Effect>,
    failure: Option<Failure>,
}

impl Saver {
    pub fn new(saved: Memory) -> Saver {
        Saver { saved: Arc::new(saved), under_way: None, waiting: Vec::new(), failure: None }
    }

    pub fn saved(&self) -> &Memory {
        &self.saved
    }

    pub fn hold(&mut self, effect: Effect) {
        self.waiting.push(effect);
    }

    /// While saves fail, what the autoscaler is doing about it.
    pub fn trouble(&self) -> Option<String> {
        let Failure { error, .. } = self.failure.as_ref()?;
        Some(format!("starts nothing while it cannot record it: {error}"))
    }

    /// Returns a save if one is due, or else the effects that need none.
    pub fn flush(&mut self, memory: &Memory, now: Timestamp, wake: &mut Wake) -> Vec<Effect> {
        let must_wait = self.under_way.is_some()
            || self.failure.as_ref().is_some_and(|failure| !wake.reached(after(failure.at, RETRY), now));
        if must_wait {
            return Vec::new();
        }
        let effects = std::mem::take(&mut self.waiting);
        // A save that failed may have been stored all the same.
        if self.failure.is_none() && *self.saved == *memory {
            return effects;
        }
        let memory = Arc::new(memory.clone());
        self.under_way = Some(Save { memory: memory.clone(), effects });
        vec![Effect::Save(memory)]
    }

    /// Returns the effects that may now start.
    pub fn settle(&mut self, result: Result<(), String>, now: Timestamp) -> Vec<Effect> {
        let Some(Save { memory, effects }) = self.under_way.take() else { return Vec::new() };
        match result {
            Ok(()) => {
                self.saved = memory;
                self.failure = None;
                effects
            }
            Err(error) => {
                self.failure = Some(Failure { at: now, error });
                self.waiting.splice(..0, effects);
                Vec::new()
            }
        }
    }
}
