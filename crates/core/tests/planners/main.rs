//! The planners, on plain data.
#![allow(clippy::unwrap_used)]

mod balancing;
mod bills;
mod budgets;
mod checkpoints;
mod consolidation;
mod drain_rules;
mod drain_steps;
mod engine;
mod fences;
mod fleets;
mod growth;
mod launches;
mod learning;
mod move_reports;
mod nominations;
mod notices;
mod outdated;
mod own_work;
mod prewarming;
mod prices;
mod proofs;
mod protection;
mod refusals;
mod rig;
mod settings;
mod settling;
mod shop;
mod shrinking;
mod stuck;
mod surge;
mod trials;
mod verdicts;
mod waiting;
mod world;
