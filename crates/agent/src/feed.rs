//! Turns the events of one watch into changes of a table, which other watches may share.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use kube::runtime::watcher::Event;
use slipway_core::cluster::{Name, Table};

use crate::wire::{Interner, Watched, Wire};

pub enum Step<T> {
    Put(Name, T),
    Remove(Name),
    /// A list has ended.
    Sweep,
    Nothing,
}

pub struct Feed<W> {
    interner: Interner,
    /// This watch's objects, each with the list that last showed it. An object deleted during a
    /// relist gets no event, so what the new list lacks is swept at its end.
    keys: HashMap<Name, u32>,
    /// How many lists have begun, which is also the number of the latest.
    lists: u32,
    wire: PhantomData<fn(W)>,
}

impl<W> Default for Feed<W> {
    fn default() -> Self {
        Feed { interner: Interner::default(), keys: HashMap::new(), lists: 0, wire: PhantomData }
    }
}

impl<W: Wire> Feed<W> {
    /// The slow part, which needs no lock on the table.
    pub fn prepare(&mut self, event: Event<Watched<W>>) -> Step<W::Reduced> {
        match event {
            Event::Init => {
                self.lists = self.lists.wrapping_add(1);
                Step::Nothing
            }
            Event::Apply(Watched { key, wire, .. }) | Event::InitApply(Watched { key, wire, .. }) => {
                match wire {
                    Ok(wire) => {
                        let reduced = wire.reduce(&mut self.interner);
                        Step::Put(W::own_key(&reduced).unwrap_or(key), reduced)
                    }
                    Err(why) => {
                        tracing::warn!("{key} cannot be read: {why}");
                        Step::Nothing
                    }
                }
            }
            Event::Delete(object) => Step::Remove(object.key),
            Event::InitDone => Step::Sweep,
        }
    }

    /// `None` if nothing has changed, and otherwise whether a pod has begun to wait for a node.
    pub fn apply(&mut self, step: Step<W::Reduced>, table: &mut Table<W::Reduced>) -> Option<bool> {
        match step {
            Step::Put(key, now) => {
                self.keys.insert(key.clone(), self.lists);
                let before = table.get(&key).map(|before| &**before);
                // An object that a relist shows unchanged keeps its memory.
                if before == Some(&now) {
                    return None;
                }
                let began_to_wait = W::began_to_wait(before, &now);
                table.insert(key, Arc::new(now));
                Some(began_to_wait)
            }
            Step::Remove(key) => {
                self.keys.remove(&key);
                table.remove(&key);
                Some(false)
            }
            Step::Sweep => {
                for (key, _) in self.keys.extract_if(|_, list| *list != self.lists) {
                    table.remove(&key);
                }
                Some(false)
            }
            Step::Nothing => None,
        }
    }
}
